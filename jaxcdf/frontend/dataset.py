"""The rows of a fit with their scales, through which every query passes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from jaxcdf.core.bands.base import Units
from jaxcdf.core.numerics.backend import use_numpy, xp
from jaxcdf.core.sample import Sample, drop_all_rows, rescale_sample, wrap_columns
from jaxcdf.core.validation import (
    check_broadcast,
    check_integer,
    check_probability,
    get_narrowest_float,
    snap_thresholds,
)
from jaxcdf.diagnostics import ExtrapolationWarning, UnseenLevelWarning, warn
from jaxcdf.inputs.columns import Column, ColumnLike, read_column
from jaxcdf.inputs.covariates import Covariates, Query
from jaxcdf.inputs.scales import UNSEEN_CODE, Continuous, Scale

from .marginals import Marginal
from .neighbourhood import Neighbourhood
from .x_grid import GridMaker

CENTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
QUARTILES = (0.25, 0.5, 0.75)
_MAX_DISPLAYED_POINTS = 4
_RANGE_MARGIN = 0.02  # of the range: new rows from the same source fall this far outside it


def select_display_indices(count: int) -> np.ndarray:
    """Return the indices of the few points, of `count` in order, that a figure shows."""
    if count <= _MAX_DISPLAYED_POINTS:
        return np.arange(count)
    return np.rint(np.array([0.1, 0.5, 0.9]) * (count - 1)).astype(int)


def read_levels(q: ColumnLike) -> np.ndarray:
    levels = Continuous("q").encode_length(CENTILES if q is None else q, "q")
    check_probability("q", levels)
    return levels


@dataclasses.dataclass(frozen=True)
class _Units(Units):
    """Lengths along dates are durations. A time itself is in seconds since the first row."""

    first: Scale | None = None

    def encode_x_length(self, length: PyTree, name: str) -> PyTree:
        assert self.first is not None
        return self.first.encode_length(length, name)


class Overview(NamedTuple):
    """What takes the place of the rows in a fit that was saved without them."""

    x: list[Marginal]
    y: Marginal
    has_missing: np.ndarray  # for each covariate
    moved_lines: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    sample: Sample
    covariates: Covariates
    y_axis: Continuous
    used_mask: np.ndarray  # which rows of the input are in the sample
    dropped: int  # the number of rows with a missing value
    stored_overview: Overview | None = None  # if it is set, the arrays of rows are empty

    @property
    def has_rows(self) -> bool:
        return self.stored_overview is None

    def check_rows(self, subject: str) -> None:
        if not self.has_rows:
            raise ValueError(
                f"{subject} needs the training rows, but this fit was saved without them. Use the "
                "original fit, or save that with include_data=True."
            )

    @functools.cached_property
    def overview(self) -> Overview:
        if self.stored_overview is not None:
            return self.stored_overview
        (x, y), axes = self.get_rows(), self.covariates.axes
        marginals = [
            Marginal.from_values(self.get_present_values(k), a) for k, a in enumerate(axes)
        ]
        return Overview(
            marginals, Marginal.from_values(y, self.y_axis), np.isnan(x).any(axis=0), {}
        )

    def drop_rows(self) -> "Dataset":
        overview = self.overview._replace(moved_lines=self._make_grid_maker().collect_moved_lines())
        sample, used_mask = drop_all_rows(self.sample), self.used_mask[:0]
        return dataclasses.replace(
            self, sample=sample, used_mask=used_mask, stored_overview=overview
        )

    @property
    def n(self) -> int:
        return int(self.sample.n)

    @property
    def is_censored(self) -> bool:
        return self.sample.marks.event is not None

    @property
    def censored_mask(self) -> np.ndarray:
        event = self.sample.marks.event
        return (
            np.zeros(self.sample.size, bool)[: self.n]
            if event is None
            else ~np.asarray(event)[: self.n]
        )

    @property
    def slope_units(self) -> np.ndarray:
        """The user's slope along each continuous column over the sample's; for dates, per day."""
        axes = (axis for axis in self.covariates.axes if isinstance(axis, Continuous))
        return self.y_axis.scale / np.array(
            [a.scale / (86400 if a.is_temporal else 1) for a in axes]
        )

    def encode_horizon(self, horizon: float | None) -> PyTree:
        return None if horizon is None else self.encode_thresholds(horizon)

    @property
    def units(self) -> Units:
        axes, y = self.covariates.axes, self.y_axis
        affine = [
            (0 if a.is_temporal else a.origin, a.scale) if isinstance(a, Continuous) else (0, 1)
            for a in axes
        ]
        origins, scales = np.array(affine, float).T
        return _Units(origins, scales, float(y.origin), y.scale, axes[0])

    def remove_scaling(self) -> "Dataset":
        """Return the same rows in the user's units. Scales are powers of two, so it is exact."""
        x_scale, y_scale = self.sample.cast(self.units.x_scale), self.y_axis.scale
        axes = tuple(
            dataclasses.replace(axis, scale=1.0) if isinstance(axis, Continuous) else axis
            for axis in self.covariates.axes
        )
        return dataclasses.replace(
            self,
            sample=rescale_sample(self.sample, x_scale, y_scale),
            covariates=dataclasses.replace(self.covariates, axes=axes),
            y_axis=dataclasses.replace(self.y_axis, scale=1.0),
        )

    def get_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The encoded covariates (n, columns), NaN if missing, and responses, in order of y."""
        return np.asarray(self.sample.recorded_x).T[: self.n], np.asarray(self.sample.y)[: self.n]

    def get_present_values(self, column: int) -> np.ndarray:
        """The encoded values of a covariate that are not missing."""
        values, missing = np.asarray(self.sample.x[column, : self.n]), self.sample.marks.missing
        return values if missing is None else values[~missing[: self.n, column]]

    @property
    def accepts_missing(self) -> bool:
        """Whether the fit has a distribution where a covariate is missing."""
        is_spline = self.covariates.kinds == ("continuous",) and not self.covariates.periods
        has_missing = self.sample.marks.missing is not None
        return self.covariates.accepts_unseen and (has_missing or not is_spline)

    def to_input_order(self, values: PyTree) -> np.ndarray:
        """The sample's values in the order of the input, with NaN for rows that were not used."""
        result = np.full(len(self.used_mask), np.nan)
        result[np.flatnonzero(self.used_mask)[self.sample.row[: self.n]]] = values[: self.n]
        return result

    def _make_grid_maker(self) -> GridMaker:
        x, _, _, moved_lines = self.overview
        return GridMaker(self.covariates, x, self.n, self.neighbourhood, moved_lines)

    def make_x_grid(self, *options: Any) -> ColumnLike:
        return self.covariates.decode(self._make_grid_maker().make_points(*options))

    def select_typical_x(self) -> ColumnLike:
        """Low, middle and high round values of a covariate, or all of them if it has few."""
        points = self._make_grid_maker().make_points()
        pairs = zip(self.overview.x, points[select_display_indices(len(points))].T, strict=True)
        return self.covariates.decode(np.transpose([marginal.round(x) for marginal, x in pairs]))

    def make_t_grid(self, size: int = 100) -> np.ndarray:
        values = np.unique(self.get_rows()[1]) if self.has_rows else self.overview.y.values
        if len(values) > check_integer("size", size) or not len(values):
            low, high = self.overview.y.wide_range
            values = np.linspace(low, high, size)
        return self.y_axis.decode(values)

    def read_query(self, x: ColumnLike) -> Query:
        query = self.covariates.read_query(self.make_x_grid() if x is None else x)
        return query._replace(points=self.sample.cast(query.points))

    @functools.cached_property
    def x_limits(self) -> np.ndarray:
        """The minimum and the maximum of each encoded covariate, of shape (2, columns)."""
        if not self.has_rows:
            return np.nan_to_num([marginal.limits for marginal in self.overview.x]).T
        x = np.asarray(self.sample.x, float)[:, : self.n]
        return np.array([x.min(axis=1), x.max(axis=1)])

    @functools.cached_property
    def neighbourhood(self) -> Neighbourhood | None:
        if not self.has_rows:
            return None
        unordered_mask = np.equal(self.covariates.kinds, "unordered")
        return Neighbourhood(np.asarray(self.sample.x, float).T[: self.n], unordered_mask)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _warn_if_newly_missing(self, query: Query) -> None:
        mask = np.isnan(query.points).any(axis=0) & self.accepts_missing
        if mask.any() and (mask := mask & ~self.overview.has_missing).any():
            warn(
                f"x lacks {self.covariates.names[mask.argmax()]!r}, which every row of the fit "
                "has. It is predicted as a new draw from those values.",
                UnseenLevelWarning,
            )

    def warn_if_outside(self, query: Query) -> None:
        self._warn_if_newly_missing(query)
        points, (low, high) = query.points, self.x_limits
        margin = _RANGE_MARGIN * (high - low)
        if periods := self.covariates.periods:
            with use_numpy():
                points = np.asarray(wrap_columns(xp.asarray(points.T), low, periods)).T
        is_unseen = np.equal(self.covariates.kinds, "unordered") & (points == UNSEEN_CODE)
        points = np.where(is_unseen, np.nan, points)
        outside_mask = ((points < low - margin) | (points > high + margin)).any(axis=1)
        if outside_mask.any():
            warn(
                f"{outside_mask.sum():,} of {outside_mask.size:,} x lie outside the range of the "
                "data. Their estimates are extrapolated from its edge.",
                ExtrapolationWarning,
            )
        elif self.neighbourhood and (far_mask := self.neighbourhood.find_far_points(points)).any():
            warn(
                f"{far_mask.sum():,} of {far_mask.size:,} x lie far from every row, although "
                "within the range of each covariate. Their estimates are extrapolated.",
                ExtrapolationWarning,
            )

    def _encode_responses(self, column: Column, argument: str, *precisions: np.dtype) -> np.ndarray:
        """Values on the scale of y, which equal a response if they do at the lowest precision."""
        axis, encoded = self.y_axis, self.y_axis.encode(column, argument)
        precision = get_narrowest_float(axis.precision, column.values.dtype, *precisions)
        if precision.itemsize < 8 and not axis.origin:
            y = self.get_rows()[1] if self.has_rows else np.r_[-np.inf, self.overview.y.values]
            t, y = encoded * axis.scale, y * axis.scale
            encoded = snap_thresholds(t, y, precision=precision) / axis.scale
        with np.errstate(over="ignore"):
            return self.sample.cast(encoded)

    def encode_levels(self, q: np.ndarray) -> np.ndarray:
        limits = np.finfo(self.sample.y.dtype)
        max_level = np.where(q < 1, 1 - float(limits.epsneg), 1)
        return self.sample.cast(np.clip(q, limits.tiny, max_level))

    def read_t(self, t: ColumnLike) -> Column:
        column = read_column(self.make_t_grid() if t is None else t, "t")
        if column.missing.any():
            raise ValueError("t has a missing value")
        return column

    def encode_thresholds(self, t: ColumnLike, *precisions: np.dtype) -> np.ndarray:
        return self._encode_responses(self.read_t(t), "t", *precisions)

    def read_paired_responses(
        self, query: Query, y: ColumnLike
    ) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the encoded responses, and the shape to which they broadcast with `query`."""
        responses = self._encode_responses(read_column(y, "y"), "y")
        return responses, check_broadcast(x=query.shape, y=responses.shape)
