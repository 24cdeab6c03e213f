"""Bands for two averaged distributions and their difference, by a multiplier bootstrap."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.bands.base import DEFAULT_LEVEL, BandMethod, Target, check_level
from jaxcdf.core.bands.posterior.critical_values import convert_to_student
from jaxcdf.core.numerics.arrays import cummax, matmul, safe_divide, searchsorted, segment_sum, take
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.compilation import numpy_or_jit_with
from jaxcdf.core.numerics.control_flow import sequential_map, tree_take
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import REAL_LINE, Edges, enclose_estimate
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.step_function import relax_level
from jaxcdf.core.validation import check_choice

from .averages import Average, estimate_averages
from .config import INFERENCE
from .rows import GROUP_COUNT

_KNOT_LEVELS = np.array([statistics.NormalDist().cdf(z) for z in np.sinh(np.linspace(-2, 2, 126))])
_DRAW_COUNT = 2000  # and as many of the opposite sign
_EDGE_SCORE = 1.645  # draws are scaled so that the edges are at this normal score among them


class Contrast(NamedTuple):
    """The result of `estimate_contrast`.

    Attributes
    ----------
    difference, value, reference : Edges
        The band for the first averaged distribution minus the second, and those for each.
    rare_fraction : jax.Array
        The fraction of the rows at whose other columns one of the two values is rare.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.Contrast._fields[:3]
    ('difference', 'value', 'reference')
    """

    difference: Edges
    value: Edges
    reference: Edges
    rare_fraction: Array


def _make_knots(sample: Sample, extra: Array) -> Array:
    """Return `extra` among responses that are dense in the tails, including both extremes."""
    ranks = xp.round(np.r_[0, _KNOT_LEVELS, 1].astype(extra.dtype) * (sample.n - 1))
    return xp.sort(xp.concatenate([sample.get_order_statistic(ranks.astype("int32")), extra]))


def _read_quantiles(y: RowValues, weight: RowValues, knots: Array, q: Array, cdfs: Array) -> Array:
    """Between two knots, the mass is spread as the weighted responses are.

    The first knot is minus infinity, and so is a quantile that a draw puts below every row.
    """
    cumulative = xp.cumsum(weight)
    positions = xp.pad(cumulative, (1, 0))[searchsorted(y, knots)]

    def invert(level: Array) -> Array:
        index = (cdfs < level).sum(axis=1)
        above = xp.clip(index, 1, len(knots) - 1)
        low, high = (xp.take_along_axis(cdfs, k[:, None], 1)[:, 0] for k in (above - 1, above))
        excess = safe_divide(high - level, high - low) * (positions[above] - positions[above - 1])
        values = take(y, searchsorted(cumulative[:-1], positions[above] - excess, "left"))
        return xp.where(index == len(knots), xp.inf, xp.where(index == 0, -xp.inf, values))

    return sequential_map(invert, relax_level(q)).T


def _read_mean(y: RowValues, weight: RowValues, knots: Array, horizon: Array, cdfs: Array) -> Array:
    """The mass between two knots is at the weighted mean of the responses there."""
    bins, y = searchsorted(knots[:-1], y, "left"), xp.minimum(y, horizon)
    sums, totals = (segment_sum(a * weight, bins, len(knots)) for a in (y, 1))
    means = xp.where(totals > 0, safe_divide(sums, totals), xp.minimum(knots, horizon))
    return (means[-1] - matmul(cdfs[:, :-1], xp.diff(means)))[:, None]


def _compute_critical_value(draws: Array, level: Array, is_joint: Array) -> Array:
    """The first of the `draws` is the estimate."""
    errors = xp.nan_to_num(draws[1:] - draws[0], posinf=0, neginf=0)
    deviations = xp.sqrt(xp.square(errors).mean(axis=0))
    joint = xp.quantile(safe_divide(abs(errors), deviations).max(axis=1), level)
    tails = (1 - level) / 2 / xp.array([1, draws.shape[1]], draws.dtype)
    return xp.clip(joint * is_joint, *-special.ndtri(tails))


def _make_edges(
    evaluate: Callable[[Array], Array], degrees: Array, limits: Any, level: Array, is_joint: Array
) -> Edges:
    """`evaluate(factor)` gives the estimate and then the draws, with their errors times that."""
    z = _compute_critical_value(evaluate(xp.ones_like(level)), level, is_joint)
    draws = evaluate(convert_to_student(z, degrees) / _EDGE_SCORE)
    index = round(2 * _DRAW_COUNT * statistics.NormalDist().cdf(-_EDGE_SCORE))
    lower, upper = (
        side * xp.sort(xp.where(xp.isnan(draws), -xp.inf, side * draws), axis=0)[index]
        for side in (1, -1)
    )
    estimate = xp.where(xp.isfinite(draws[0]), draws[0], np.nan)
    # With one cluster or two, nothing bounds the variation between them.
    lower, upper = (xp.where(degrees > 1, edge, np.nan) for edge in (lower, upper))
    edges = enclose_estimate(estimate[None], lower[None], upper[None], limits, censored=True)
    return tree_take(edges, 0)


@numpy_or_jit_with("column", "target")
def _compute_contrast(
    pipeline: Pipeline,
    values: Array,
    propensities: Array,
    at: Array,
    normals: Float[Array, "draws groups"],
    *claim: Array,
    column: int,
    target: Target,
) -> Contrast:
    sample, is_mean = pipeline.all_rows, target is Target.MEAN
    extra = at[:1] - xp.inf if target is Target.QUANTILE else xp.minimum(at, sample.y_range[1])
    is_sufficient = target is Target.CDF and sample.marks.event is None
    knots = xp.sort(extra) if is_sufficient else _make_knots(sample, extra)
    averages = estimate_averages(pipeline, values, propensities, knots, column)
    normals = xp.concatenate([0 * normals[:1], normals, -normals])

    def make_evaluator(average: Average, index: int) -> Callable[[Array], Array]:
        bias_factor = xp.sqrt(average.group_count / xp.maximum(average.group_count - 1, 1))
        errors = matmul(normals[:, :GROUP_COUNT], average.influences.T) * bias_factor
        pseudo_rows = INFERENCE.pseudo_rows[is_mean] * normals[:, GROUP_COUNT + index, None]
        errors += pseudo_rows * average.row_masses
        # The other rows count only between two knots where this group has none.
        rows = sample.y, average.weight + 1e-4 * sample.weight / sample.weight.sum()

        def evaluate(factor: Array) -> Array:
            cdfs = average.cdf + factor * errors
            if is_mean:
                return xp.where(at > average.end, np.nan, _read_mean(*rows, knots, at[0], cdfs))
            cdfs = xp.clip(cummax(cdfs, axis=1), 0, 1)
            if target is Target.CDF:
                return xp.where(at > average.end, np.nan, cdfs[:, searchsorted(knots, extra) - 1])
            quantiles = _read_quantiles(*rows, knots, at, cdfs)
            return xp.where(quantiles > average.end, xp.inf, quantiles)

        return evaluate

    first, second = (make_evaluator(tree_take(averages, k), k) for k in range(2))
    degrees = averages.group_count - 1
    limits = (-1, 1) if target is Target.CDF else REAL_LINE
    return Contrast(
        _make_edges(lambda factor: first(factor) - second(factor), degrees.min(), limits, *claim),
        _make_edges(first, degrees[0], target.limits, *claim),
        _make_edges(second, degrees[1], target.limits, *claim),
        averages.rare_fraction.max(),
    )


@functools.cache
def _draw_normals() -> np.ndarray:
    """A band is a function of the data alone, so its draws are fixed."""
    return (
        np.random.RandomState(0).standard_normal((_DRAW_COUNT, GROUP_COUNT + 2)).astype("float32")
    )


@dataclasses.dataclass(frozen=True)
class DoublyRobust(BandMethod):
    level: float = DEFAULT_LEVEL
    simultaneous: str = "all"

    name = "doubly robust"

    def __post_init__(self) -> None:
        check_level(self.level)
        check_choice("simultaneous", self.simultaneous, ("all", "none"))

    @property
    def claim(self) -> str:
        return (
            f"{100 * self.level:g}% band, {'joint' if self.simultaneous == 'all' else 'pointwise'}"
        )

    def compute_contrast(
        self,
        pipeline: Pipeline,
        column: int,
        values: Array,
        propensities: Array,
        target: Target,
        at: Any,
    ) -> Contrast:
        """`values` are the value and the reference. `at` is a vector of t, of q, or the horizon."""
        at, normals, level = map(pipeline.sample.cast, (at, _draw_normals(), self.level))
        arrays = values, propensities, at, normals, level, np.bool_(self.simultaneous == "all")
        return _compute_contrast(pipeline, *arrays, column=column, target=target)
