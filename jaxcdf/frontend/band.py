"""A band, as `fit` returns it."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict

import jax
import numpy as np

from jaxcdf.core.bands.base import BandMethod, Request, Target
from jaxcdf.core.bands.custom import MethodLike
from jaxcdf.core.bands.paper import Certainty
from jaxcdf.core.results import REAL_LINE, Edges
from jaxcdf.core.validation import check_choice
from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.inputs.covariates import Query
from jaxcdf.output.tables import format_value, make_long_frame, write_csv

from .dataset import Dataset, read_levels
from .docstrings import with_frontend_docs
from .execution import compute_band_curves, pad_values
from .methods.base import FitBase

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase

Subject = Literal[
    "cdf",
    "sf",
    "quantile",
    "mean",
    "slope",
    "difference",
    "sf difference",
    "quantile difference",
    "mean difference",
]

DIFFERENCES: dict[str, Subject] = {
    "cdf": "difference",
    "sf": "sf difference",
    "quantile": "quantile difference",
    "mean": "mean difference",
}
_COMPLEMENTS: dict[Subject, Subject] = {
    "cdf": "sf",
    "sf": "cdf",
    "difference": "sf difference",
    "sf difference": "difference",
}


@with_frontend_docs
@dataclasses.dataclass(frozen=True, eq=False)
class Band:
    """An estimate with its lower and upper edges, as the band methods of a fit return it.

    A band pickles, for use with the same release. It then holds its fit, and so the data.

    Attributes
    ----------
    estimate, lower, upper : numpy.ndarray
        Each of shape x.shape, plus that of t or q.
    target : str
        What the band is for, such as "cdf", "quantile" or "mean".
    fit : Fit
        The fit that made it.
    horizon : float or None
        If it is set, the mean is that of min(Y, horizon).

    Examples
    --------
    {engel}
    >>> band = fit.quantile_band([600, 1000], q=[0.25, 0.75])
    >>> band.claim, band.lower.shape
    ('95% band, at all x at once', (2, 2))
    """

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    target: Subject
    fit: object  # a `Fit`
    _values: np.ndarray  # t, q, or the columns of a slope
    _method: BandMethod
    _query: Query
    _data: Dataset
    _is_stepped: bool  # whether the estimate is a step function of t
    horizon: float | None

    @property
    def method(self) -> str:
        """The name of the method that made it."""
        return self._method.label

    @property
    def level(self) -> float | None:
        """Its confidence level, or None for the paper's bands."""
        return self._method.option("level")

    @property
    def simultaneous(self) -> str | None:
        """What it holds for at once: "all", "each_x" or "none". The paper's bands have None."""
        return self._method.option("simultaneous")

    @property
    def x(self) -> ColumnLike:
        """Its points, or for several covariates a dict of their columns."""
        columns = [column.reshape(self._query.shape) for column in self._query.columns]
        names = self._data.covariates.names
        return dict(zip(names, columns, strict=True)) if names[1:] else columns[0]

    @property
    def _value_name(self) -> str | None:
        """The name of its values."""
        slope = "along" if self._values.ndim else None
        return {"quantile": "q", "mean": None, "slope": slope}.get(self.target.split()[0], "t")

    @property
    def t(self) -> np.ndarray | None:
        """Its thresholds, or None if it is for quantiles or the mean."""
        return self._values if self._value_name == "t" else None

    @property
    def q(self) -> np.ndarray | None:
        """The probabilities of its quantiles, or None if it is for something else."""
        return self._values if self._value_name == "q" else None

    @property
    def claim(self) -> str:
        """What it promises, in words."""
        return self._method.claim

    @property
    def _restriction(self) -> str:
        return "" if self.horizon is None else f" restricted to {format_value(self.horizon)}"

    def __repr__(self) -> str:
        widths = (self.upper - self.lower).ravel()
        finite = widths[np.isfinite(widths)]
        width = f"median width {np.median(finite):.3g}" if len(finite) else "no finite width"
        width += f", {len(widths) - len(finite)} unbounded" if len(finite) < len(widths) else ""
        size = f"shape {self.lower.shape}, {width}"
        return f"<Band for the {self.target}{self._restriction}: {self.claim}; {size}>"

    @with_frontend_docs
    def complement(self) -> Self:
        """From a band for the CDF, the band for P(Y > t | x).

        Returns
        -------
        Band
            One minus each value, with the edges swapped.

        Examples
        --------
        {engel}
        >>> fit.cdf_band(1000, [500, 700]).complement().estimate.round(2)
        array([0.96, 0.28])
        """
        if self.target not in _COMPLEMENTS:
            raise ValueError(f"complement needs a band for probabilities; got the {self.target}")
        total, target = "difference" not in self.target, _COMPLEMENTS[self.target]
        estimate, lower, upper = total - self.estimate, total - self.upper, total - self.lower
        return dataclasses.replace(self, target=target, estimate=estimate, lower=lower, upper=upper)

    @with_frontend_docs
    def to_frame(self) -> "pd.DataFrame":
        """The band as a long table.

        Returns
        -------
        pandas.DataFrame
            With the columns x, then t or q where there is one, then estimate, lower and upper.

        Examples
        --------
        {engel}
        >>> fit.mean_band([600, 1000]).to_frame().round(0)
              x  estimate  lower  upper
        0   600     413.0  401.0  425.0
        1  1000     648.0  630.0  670.0
        """
        edges = {"estimate": self.estimate, "lower": self.lower, "upper": self.upper}
        columns = self._query.columns
        names = self._data.covariates.names[: len(columns)]
        return make_long_frame(names, columns, self._value_name, self._values, edges)

    @with_frontend_docs
    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as CSV, so that no spreadsheet runs a name in it as a formula.

        Parameters
        ----------
        path : str or path
            The file to write.

        Returns
        -------
        None

        Examples
        --------
        {engel}
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.mean_band().to_csv(path := pathlib.Path(directory, "mean.csv"))
        ...     print(path.read_text().splitlines()[0])
        x,estimate,lower,upper
        """
        write_csv(self.to_frame(), path)

    @with_frontend_docs
    def plot(self, ax: "Axes | FigureBase | None" = None) -> "Axes":
        """Draw the band, in panels if its curves would overlap.

        With up to eight thresholds and at least as many x, a band for the CDF is drawn against x.
        Otherwise it is drawn against t.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or Figure, optional
            Axes to keep everything on, or a figure to fill. By default a new figure is made.

        Returns
        -------
        matplotlib.axes.Axes
            The first panel, whose `figure` has them all.

        Examples
        --------
        {engel}
        >>> fit.quantile_band(q=0.5).plot().get_title()
        '95% band, at all x at once'
        """
        from .plotting import plot_band

        return plot_band(ax, self)


class BandOptions(TypedDict, total=False):
    method: Annotated[MethodLike, "calibrated"]
    level: Annotated[float | None, None]
    simultaneous: Annotated[str | None, None]
    seed: Annotated[int | None, None]
    resamples: Annotated[int | None, None]
    x_unit: Annotated[ColumnLike, None]
    y_range: Annotated[tuple[float, float] | None, None]


def read_target(
    t: ColumnLike, q: ColumnLike, target: str | None, horizon: Any, choices: Iterable[str]
) -> Target:
    """Return what a comparison is of. The target "sf" is computed from the CDF."""
    implied = [name for name, value in ((Target.CDF, t), (Target.QUANTILE, q)) if value is not None]
    if target is not None:
        implied.append(Target(check_choice("target", target, choices).replace("sf", "cdf")))
    if len(set(implied)) > 1:
        raise ValueError('Give one of t for the CDF, q for quantiles, and target="mean"')
    if horizon is not None and Target.MEAN not in implied:
        raise ValueError('horizon applies only to target="mean"')
    return implied[0] if implied else Target.CDF


def make_band(
    fit: FitBase,
    source: FitBase,
    target: Target,
    query: Query,
    at: ColumnLike,
    method: BandMethod,
    seed: int,
) -> Band:
    """`source` is `fit`, or its unscaled copy. `at` is t, q, or the horizon of the mean."""
    data = source._data
    values, encoded, horizon = np.zeros(()), None, at if target is Target.MEAN else None
    if target is Target.CDF:
        values, encoded = data.read_t(at).to_decimals().astype(float), data.encode_thresholds(at)
    elif target is Target.QUANTILE:
        values = read_levels(at)
        encoded = data.encode_levels(values)
    if encoded is not None:
        encoded = pad_values(encoded) if method.ignores_repeats else encoded.ravel()
    get_key, limit = functools.partial(jax.random.key, seed), data.encode_horizon(horizon)

    def compute(rows: np.ndarray) -> Edges:
        request = Request(target, query.points[rows], encoded, get_key, data.units, limit)
        return method.edges(source._store_stages(method.prepare), request)

    curves = compute_band_curves(compute, method, [data], query, values.shape, target.limits)
    estimate, lower, upper = curves if target is Target.CDF else map(data.y_axis.decode, curves)
    is_stepped = source._pipeline.fitted.is_stepped or isinstance(method, Certainty)
    details = values, method, query, data, is_stepped, horizon
    return Band(estimate, lower, upper, target.value, fit, *details)


def make_slope_band(fit: FitBase, query: Query, horizon: float | None, method: BandMethod) -> Band:
    data, columns = fit._data, np.array(fit._pipeline.form.continuous_columns, "int32")
    if not len(columns):
        raise ValueError("A slope needs a continuous covariate, but every column is categorical")
    names, limit = np.array(data.covariates.names, object)[columns], data.encode_horizon(horizon)
    names = names.reshape(()) if len(data.covariates.names) == 1 else names

    def compute(rows: np.ndarray) -> Edges:
        request = Request(Target.SLOPE, query.points[rows], columns, None, data.units, limit)
        return method.edges(fit._store_stages(method.prepare), request)

    curves = compute_band_curves(compute, method, [data], query, names.shape, REAL_LINE)
    estimate, lower, upper = (curve * data.slope_units.reshape(names.shape) for curve in curves)
    return Band(estimate, lower, upper, "slope", fit, names, method, query, data, False, horizon)
