"""An adjusted contrast, as `Fit.estimate_contrast` returns it."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxcdf.core.bands.base import Target
from jaxcdf.core.inference.averages import estimate_propensities
from jaxcdf.core.inference.config import INFERENCE
from jaxcdf.core.inference.contrast import DoublyRobust
from jaxcdf.core.results import Edges
from jaxcdf.diagnostics import FollowUpWarning, OverlapWarning, warn
from jaxcdf.inputs.columns import ColumnLike, read_column
from jaxcdf.inputs.covariates import Query
from jaxcdf.output.tables import format_value

from .band import DIFFERENCES, Band, read_target
from .dataset import QUARTILES, Dataset, read_levels
from .docstrings import with_frontend_docs
from .execution import call_core, check_query_size
from .methods.base import FitBase

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase

MAX_CONTRAST_VALUES = 1000


@with_frontend_docs
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AveragedBand(Band):
    """A `Band` for a distribution that is averaged over the rows, or for a difference of two.

    It has the shape of t or q, and its `x` is None.

    Attributes
    ----------
    label : str
        The value of the column that it is for, or the two that it compares.
    value, reference : AveragedBand or None
        For a difference, the bands of its two sides.

    Examples
    --------
    {trial}
    >>> band = fit.estimate_contrast("treated", q=0.5)
    >>> band.label, band.reference.label
    ('treated = True minus False', 'treated = False')
    """

    label: str
    value: "AveragedBand | None" = None
    reference: "AveragedBand | None" = None

    @property
    def x(self) -> None:
        """It has no points."""
        return None

    def complement(self) -> Self:
        """From a band for the CDF, the band for P(Y > t), with its two sides likewise."""
        value, reference = (side and side.complement() for side in (self.value, self.reference))
        return dataclasses.replace(super().complement(), value=value, reference=reference)

    @with_frontend_docs
    def plot(self, ax: "Axes | FigureBase | None" = None) -> "Axes":
        """Draw the band against t or q. A difference has its two sides in a panel beside it.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or Figure, optional
            Axes for this band alone, or a figure to fill. By default a new figure is made.

        Returns
        -------
        matplotlib.axes.Axes
            The panel of this band.

        Examples
        --------
        {trial}
        >>> fit.estimate_contrast("treated", q=[0.25, 0.5, 0.75]).plot().get_xlabel()
        'q'
        """
        from .plotting import plot_averaged_band

        return plot_averaged_band(ax, self)


def _encode_compared_values(data: Dataset, column: int, reference: Any, value: Any) -> np.ndarray:
    axis, present = data.covariates.axes[column], np.unique(data.get_present_values(column))
    if reference is None and value is None and len(present) == 2:
        return present[::-1]
    if reference is None or value is None:
        raise ValueError(
            f"Give both reference and value, or neither for a column of two values; {axis.name!r} "
            f"has {len(present):,}"
        )
    encoded = []
    for name, given in (("value", value), ("reference", reference)):
        code = data.sample.cast(axis.encode(read_column(given, name), name))
        if code.ndim or code not in present:
            raise ValueError(
                f"{name} must be one value that rows have in {axis.name!r}; got {given!r}"
            )
        encoded.append(code)
    if encoded[0] == encoded[1]:
        raise ValueError(f"reference and value must differ; both are {value!r}")
    return np.array(encoded)


def _get_propensities(fit: FitBase, column: int, codes: np.ndarray) -> np.ndarray:
    """They take most of the time, so the fit stores them for contrasts of other targets."""
    name = f"propensities {column} {codes.tolist()}"
    if name not in fit._pipeline.stages:
        fit._store_stages(
            lambda p: p.with_stages({name: estimate_propensities(p, codes, column=column)})
        )
    return fit._pipeline.stages[name]


def _warn_if_unreliable(estimate: np.ndarray, rare_fraction: float, label: str) -> None:
    if rare_fraction > INFERENCE.max_rare_fraction:
        warn(
            f"The groups of {label} barely overlap: at the other covariates of {rare_fraction:.0%} "
            f"of the rows, one group has under {INFERENCE.rare_propensity:.0%} of its overall "
            "frequency. The contrast there is extrapolated, and its band may be too narrow.",
            OverlapWarning,
        )
    if nan_count := np.isnan(estimate).sum():
        warn(
            f"{nan_count:,} of {estimate.size:,} estimates are NaN: they lie past the follow-up of "
            "one group.",
            FollowUpWarning,
        )


def make_contrast(
    fit: FitBase,
    column: str,
    compared: tuple[Any, Any],
    t: ColumnLike,
    q: ColumnLike,
    target: str | None,
    horizon: float | None,
    method: DoublyRobust,
) -> AveragedBand:
    """`compared` has the reference and the value."""
    data = fit._data
    data.check_rows("estimate_contrast")
    index = data.covariates.get_index(column)
    kind = read_target(t, q, target, horizon, DIFFERENCES)
    codes = _encode_compared_values(data, index, *compared)
    if kind is Target.CDF:
        values, at = data.read_t(t).to_decimals().astype(float), data.encode_thresholds(t)
    elif kind is Target.QUANTILE:
        values = at = read_levels(QUARTILES if q is None else q)
    else:
        values, horizon = np.zeros(()), fit._read_horizon(horizon)
        at = np.array(np.inf) if horizon is None else data.encode_horizon(horizon)
    if not 1 <= at.size <= MAX_CONTRAST_VALUES:
        raise ValueError(f"A contrast takes 1 to {MAX_CONTRAST_VALUES:,} t or q; got {at.size:,}")
    check_query_size(data.n, 1, fit._pipeline.fitted.cost)
    arguments = index, codes, _get_propensities(fit, index, codes), kind, at.ravel()
    result = call_core(method.compute_contrast, fit._pipeline, *arguments)
    query = Query(np.zeros((1, 0)), (), [])
    details = fit, values, method, query, data, fit._pipeline.fitted.is_stepped, horizon

    def make_band(edges: Edges, label: str, *sides: AveragedBand) -> AveragedBand:
        curves = np.reshape(edges.curves, (3, *values.shape))
        if kind is not Target.CDF:
            curves = curves * data.y_axis.scale if sides else data.y_axis.decode(curves)
        subject = DIFFERENCES[kind.value] if sides else kind.value
        estimate, lower, upper = map(np.asarray, curves)
        return AveragedBand(estimate, lower, upper, subject, *details, label, *sides)

    value, reference = map(format_value, data.covariates.axes[index].decode(codes))
    name = data.covariates.names[index]
    _warn_if_unreliable(result.difference.estimate, float(result.rare_fraction), repr(name))
    sides = (
        make_band(result.value, f"{name} = {value}"),
        make_band(result.reference, f"{name} = {reference}"),
    )
    band = make_band(result.difference, f"{name} = {value} minus {reference}", *sides)
    return band.complement() if target == "sf" else band
