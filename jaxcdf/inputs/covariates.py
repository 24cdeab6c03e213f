"""The covariates of a fit: reading them, and reading queries and bandwidths in their units."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcdf.core.validation import check_bandwidths, check_choice
from jaxcdf.diagnostics import warning_filter_lock

from .columns import Column, ColumnLike, Table, get_column_names, read_column, select_column
from .scales import Categorical, Continuous, Scale, are_labels_repeated


class Query(NamedTuple):
    points: np.ndarray  # (m, columns), NaN where a value is missing
    shape: tuple[int, ...]
    columns: list[np.ndarray]  # each column as the user wrote it, flat


def _split_columns(source: ColumnLike, argument: str) -> list[Column]:
    """The columns along the last axis of an array."""
    if isinstance(source, list | tuple):  # rows may mix numbers and labels
        source = np.asarray(source, object)
    source = source if isinstance(source, np.ndarray) else np.asarray(source)
    return [read_column(source[..., k], argument) for k in range(source.shape[-1])]


def read_covariates(x: ColumnLike, data: Table) -> tuple[list[Column], bool]:
    """The columns that `x` holds or names, and whether it is a single vector."""
    names = get_column_names(data) or []
    if isinstance(x, str) or (isinstance(x, int) and names):
        return [select_column(data, x, "x")], True
    if isinstance(x, list | tuple) and data is not None and all(isinstance(n, str) for n in x):
        return [select_column(data, name, "x") for name in x], False
    if (table_names := get_column_names(x)) is not None:
        return [select_column(x, name, "x") for name in table_names], False
    column = read_column(x, "x")
    if column.values.ndim == 1:
        return [column], True
    if column.values.ndim != 2:
        raise ValueError(f"x must be a vector or an n x d array; got shape {column.values.shape}")
    return [part._replace(name=f"x{k}") for k, part in enumerate(_split_columns(x, "x"))], False


def _check_labels(values: np.ndarray, argument: str) -> None:
    """Reject text that would lose its meaning as categories: dates, or a label for each row."""
    import pandas as pd  # deferred: numeric arrays never need it

    from . import dates

    with warning_filter_lock:
        labels = pd.Series([str(label).strip() for label in dict.fromkeys(values)], dtype=object)
        is_date = dates.match_dates(labels)
    if is_date.mean() > 0.5:
        raise ValueError(
            f"{argument} holds dates as text, such as {labels[is_date].iloc[0]!r}. Convert it with "
            "pandas.to_datetime, or to a categorical type."
        )
    if not are_labels_repeated(len(labels), len(values)):
        raise ValueError(
            f"{argument} holds {len(labels):,} distinct texts in {len(values):,} rows, such as "
            f"{labels[0]!r}. Convert it to numbers, or to a categorical type."
        )


@dataclasses.dataclass(frozen=True)
class Covariates:
    axes: tuple[Scale, ...]
    is_vector: bool  # x was one vector, not a table of one column
    accepts_unseen: bool = False  # whether a query may have a level that no row has

    @classmethod
    def from_columns(
        cls, columns: list[Column], is_vector: bool, row_mask: np.ndarray
    ) -> "Covariates":
        def axis(column: Column) -> Scale:
            mask = row_mask & ~column.missing
            labels = column.levels is not None or column.values.dtype.kind in "Ob" or not mask.any()
            argument = "x" if is_vector else f"x column {column.name!r}"
            if is_vector and column.levels is None and column.values.dtype.kind == "O":
                # Text among numbers is an error, which the continuous scale reports by position.
                labels = all(isinstance(value, str | bytes) for value in column.values[mask])
                if labels:
                    _check_labels(column.values[mask], argument)
            return (Categorical if labels else Continuous).from_column(column, mask, argument)

        return cls(tuple(map(axis, columns)), is_vector)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(axis.kind for axis in self.axes)

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes]

    def get_index(self, name: object, argument: str = "column") -> int:
        return self.names.index(check_choice(argument, str(name), self.names))

    @property
    def periods(self) -> tuple[float, ...]:
        """The encoded period of each column, or nothing if none is circular."""
        periods = tuple(a.period / a.scale if isinstance(a, Continuous) else 0.0 for a in self.axes)
        return periods if any(periods) else ()

    def with_periods(self, period: ColumnLike) -> "Covariates":
        if not isinstance(period, Mapping) and len(self.axes) > 1:
            raise ValueError(
                f"With several covariates, period must be a dict by name; got {period!r}"
            )
        axes = list(self.axes)
        periods = period if isinstance(period, Mapping) else {self.names[0]: period}
        for name, length in periods.items():
            column = self.get_index(name, "period column")
            if not isinstance(axis := axes[column], Continuous):
                raise ValueError(f"period needs a continuous column, but {name!r} holds categories")
            axes[column] = axis.with_period(length)
        return dataclasses.replace(self, axes=tuple(axes))

    def check_variation(self, x: np.ndarray) -> None:
        """Refuse encoded data, (columns, n), in which no column has two values."""
        if not (np.fmin.reduce(x, axis=1) < np.fmax.reduce(x, axis=1)).any():
            raise ValueError(f"x is constant: {self.names[0]!r} has one value in all the rows used")

    def check_rank(self, x: np.ndarray) -> None:
        """Refuse constant and collinear columns of the encoded data, (columns, n)."""
        for axis, values in zip(self.axes, x, strict=True):
            if values.min() == values.max():
                raise ValueError(f"x is constant: {axis.name!r} has one value in all the rows used")
        continuous = [k for k, kind in enumerate(self.kinds) if kind == "continuous"]
        if len(continuous) < 2:
            return
        centred = x[continuous] - x[continuous].mean(axis=1, keepdims=True)
        centred /= np.linalg.norm(centred, axis=1, keepdims=True)
        sizes, directions = np.linalg.eigh(centred @ centred.T)
        if sizes[0] < 1e-10:
            collinear = [
                self.names[continuous[k]] for k in np.flatnonzero(abs(directions[:, 0]) > 1e-4)
            ]
            raise ValueError(
                f"x has collinear columns: {', '.join(map(repr, collinear))}. Drop one."
            )

    def read_query(self, x: ColumnLike) -> Query:
        count = len(self.axes)
        if (names := get_column_names(x)) is not None:
            known = {str(name): name for name in names}
            columns = [select_column(x, known.get(axis.name, axis.name), "x") for axis in self.axes]
        elif count == 1 and (self.is_vector or np.ndim(x) < 2):
            columns = [read_column(x, "x")]
        elif np.shape(np.asarray(x, object))[-1:] == (count,):
            columns = _split_columns(x, "x")
        else:
            raise ValueError(f"x must be a frame, or an array with a last axis for {self.names}")
        encoded = [
            axis.encode(column, "x", self.accepts_unseen)
            if isinstance(axis, Categorical)
            else axis.encode(column, "x")
            for axis, column in zip(self.axes, columns, strict=True)
        ]
        try:
            encoded = list(np.broadcast_arrays(*encoded))
        except ValueError:
            raise ValueError("x has columns of different lengths") from None
        points, shape = np.stack(encoded, axis=-1).reshape(-1, count), encoded[0].shape
        if np.isinf(points).any():
            raise ValueError("x has an infinite value")
        query_columns = [
            _restore_query_column(
                axis, np.broadcast_to(column.values, shape).ravel(), encoded_values
            )
            for axis, column, encoded_values in zip(self.axes, columns, points.T, strict=True)
        ]
        return Query(points, shape, query_columns)

    def decode(self, points: np.ndarray) -> ColumnLike:
        """Points in the user's units: a vector for one covariate, else a dict of columns."""
        columns = {axis.name: axis.decode(v) for axis, v in zip(self.axes, points.T, strict=True)}
        return columns if len(columns) > 1 else columns[self.axes[0].name]

    def encode_bandwidths(
        self, bandwidth: ColumnLike, is_censored: bool
    ) -> tuple[np.ndarray, bool]:
        """Bandwidths as rows of a matrix, and whether they are a grid to search."""
        if isinstance(bandwidth, Mapping):
            parts = [_get_bandwidth(bandwidth, name) for name in self.names]
        elif len(self.axes) == 1 or isinstance(bandwidth, numbers.Real):
            parts = [bandwidth] * len(self.axes)
        elif np.shape(array := np.asarray(bandwidth, object))[-1:] == (len(self.axes),):
            parts = list(np.moveaxis(array, -1, 0))
        else:
            raise ValueError(f"bandwidth needs one value for each of {self.names}")
        lengths = [a.encode_length(p, "bandwidth") for a, p in zip(self.axes, parts, strict=True)]
        h = np.stack(lengths, axis=-1)
        if not h.size:
            raise ValueError("bandwidth is an empty grid")
        scales = [axis.scale if isinstance(axis, Continuous) else 1 for axis in self.axes]
        check_bandwidths("bandwidth", h * scales, self.kinds, is_censored)
        return h.reshape(-1, len(self.axes)), h.ndim > 1

    def decode_bandwidths(self, h: np.ndarray) -> ColumnLike:
        """The inverse: a last axis of columns, which one covariate does without."""
        parts = [axis.decode_length(h[..., k]) for k, axis in enumerate(self.axes)]
        if len(parts) == 1:
            return parts[0][()] if np.ndim(parts[0]) or parts[0].dtype != float else float(parts[0])
        kind = float if all(part.dtype == float for part in parts) else object
        rows = zip(*(part.flat for part in parts), strict=True)
        return np.array(list(rows), kind).reshape(h.shape)


def _get_bandwidth(bandwidths: Mapping[str, ColumnLike], name: str) -> ColumnLike:
    if name not in bandwidths:
        raise ValueError(f"bandwidth has no entry for {name!r}; it has {list(bandwidths)}")
    return bandwidths[name]


def _restore_query_column(
    axis: Scale, values: np.ndarray, encoded_values: np.ndarray
) -> np.ndarray:
    """Text dates and zoned times become the axis's own type; a missing value stays missing."""
    missing = np.isnan(encoded_values)
    if (
        isinstance(axis, Continuous)
        and axis.is_temporal
        and (axis.timezone or values.dtype == object)
    ):
        values = axis.decode(np.nan_to_num(encoded_values))
    return np.where(missing, np.array(None), values.astype(object)) if missing.any() else values
