"""The location and the scale of y, fitted alternately by Newton steps on an estimated score."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.arrays import (
    average,
    bound_segment_count,
    invert_permutation,
    safe_divide,
    segment_sum,
    set_at,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, fori_loop, tree_take
from jaxcdf.core.numerics.types import (
    Point,
    PyTreeDataclass,
    RowIndices,
    RowMask,
    RowValues,
    Scalar,
    static_field,
)

from .config import AutoConfig, LocationScaleConfig
from .influence import compute_influence
from .log_rank import compute_log_rank_influence

_MEAN_ABSOLUTE_TO_SD = 1.27
_SPACING_LEVELS = np.linspace(0.02, 0.98, 13)
_MIN_SPACING_RATIO = 1.1  # beyond the sampling variation of a ratio of two spacings


class Step(NamedTuple):
    """One refit. They alternate, starting with the scale."""

    is_location: Array
    is_first: Array
    location: RowValues  # the current estimate


class CurveFit(NamedTuple):
    curves: PyTree
    values: RowValues
    variance: RowValues


class Predictor(PyTreeDataclass):
    """The part of a design that evaluates its curves at new points."""

    def bind(self, point: Point) -> Callable[[PyTree, Array], Float[Array, " 2"]]:
        """Return a function of a model's curves and index, for the location and the log scale."""
        raise NotImplementedError

    def get_positions(self, point: Point) -> Point:
        """Return the coordinates of the correction."""
        raise NotImplementedError

    def accepts(self, point: Point) -> Array:
        return xp.isfinite(point).all(axis=0)

    def get_shape_index(self, location: Array, point: Point) -> Array:
        """Return the coordinate along which the shape changes."""
        return location

    @property
    def cost(self) -> int:
        return 16


class Design(PyTreeDataclass):
    """What the fit needs of the covariates, whatever their number."""

    config: AutoConfig = static_field()
    predictor: Predictor
    groups: RowIndices  # the rank of each row's x among the distinct ones
    # The rows of clear features in a series, to which no design effect applies.
    feature_mask: RowMask | None = dataclasses.field(default=None, kw_only=True)

    @property
    def max_leverage(self) -> float:
        return self.config.location_scale.max_leverage

    @property
    def round_count(self) -> int:
        """How many times the scale is fitted. The location is fitted in between."""
        return len(self.config.location_scale.min_scales)

    @property
    def positions(self) -> Float[Array, "columns rows"]:
        """The coordinates of the correction at each row."""
        raise NotImplementedError

    def find_interior_groups(self, count: int) -> Array | bool:
        """Return a mask of the groups from 1 to `count` whose two neighbours are close in x."""
        return True

    def make_constant_curves(self, log_scale: Array) -> PyTree:
        raise NotImplementedError

    def subsample(self, weight: RowValues) -> "tuple[Array, Array, Design] | None":
        """Return the indices, weights and design of a subsample, if that saves time."""
        return None

    def predict_rows(self, curves: PyTree) -> Float[Array, "2 rows"]:
        """Only a design that subsamples needs this."""
        raise NotImplementedError

    def estimate_initial_location(self, y: RowValues, weight: RowValues) -> RowValues:
        return xp.zeros_like(y)

    def smooth(self, curves: PyTree, y: RowValues, precision: RowValues, step: Step) -> CurveFit:
        """Refit one of the curves to responses of known precision."""
        raise NotImplementedError

    def make_shape_index(self, location: Array, weight: Array, count: int) -> tuple[Array, Array]:
        """Return `count` nodes of the shape's coordinate, and its value at each row."""
        return self.make_location_index(location, weight, count)

    def make_location_index(
        self, location: Array, weight: Array, count: int
    ) -> tuple[Array, Array]:
        """Return `count` nodes along the location, and its value at each row."""
        mean, min_radius = average(location, weight), self.config.gaussian_process.min_index_radius
        radius = 3 * xp.sqrt(average(xp.square(location - mean), weight) + 1e-12)
        centred = xp.clip(xp.where(weight > 0, location - mean, 0), -radius, radius)
        ends = xp.minimum(centred.min(), -min_radius), xp.maximum(centred.max(), min_radius)
        nodes = xp.linspace(*ends, count, dtype=location.dtype)
        return mean + nodes - nodes[xp.argmin(abs(nodes))], location


class LocationScale(NamedTuple):
    """An axis of length two has the location, and then the log scale."""

    curves: PyTree
    held_out: Float[Array, "2 rows"]  # the leave-one-out value at each row
    degrees_of_freedom: Float[Array, " 2"]
    design_effects: Float[Array, " 2"]


def rank_groups(x: Float[Array, "columns rows"], order: RowIndices) -> RowIndices:
    ordered = take(x.T, order)
    is_new = xp.pad((ordered[1:] != ordered[:-1]).any(axis=1), (1, 0))
    return take(xp.cumsum(is_new, dtype=xp.int32), invert_permutation(order))


def estimate_robust_scale(residuals: Array, weights: Array, min_scale: Scalar) -> Array:
    """Return the winsorized mean absolute residual as a standard deviation; 1 without weight."""
    magnitudes = xp.maximum(abs(residuals), min_scale)
    geometric_mean = xp.exp(average(xp.log(magnitudes), weights))
    winsorized = xp.minimum(magnitudes, 10 * geometric_mean)
    return _MEAN_ABSOLUTE_TO_SD * average(winsorized, weights) + (weights.sum() == 0)


def compute_laplace_score(residuals: Array, log_scale: Array) -> Array:
    """Return the log density of a Laplace distribution, less a constant, bounded for outliers."""
    return -(2**0.5) * xp.minimum(abs(residuals) * xp.exp(-log_scale), 10) - log_scale


def estimate_spacing(ordered: Array, count: Array) -> Array:
    """Return the geometric mean gap between quantiles of the first `count` sorted values."""
    quantiles = take(ordered, (_SPACING_LEVELS.astype(ordered.dtype) * count).astype("int32"))
    return xp.exp(xp.log(xp.diff(xp.where(count > 0, quantiles, 0)) + 1e-30).mean())


def is_adjustment_harmful(unadjusted_spacing: Array, adjusted_spacing: Array) -> Array:
    """Return whether removing a trend raises the entropy of y, as it does for fixed modes."""
    return _MIN_SPACING_RATIO * unadjusted_spacing < adjusted_spacing


def _estimate_tie_effects(residuals: RowValues, weight: RowValues, design: Design) -> Array:
    """Return the design effects, for the location and for the rest, of rows that share their x.

    Second differences of the groups' means have no trend. Their variance beyond the variance within
    groups is shared by a group's rows, as in a school, or in duplicated rows.
    """
    valid, size = (weight > 0).astype(weight.dtype), bound_segment_count(design.groups) + 2
    counts, sums, squares = (
        segment_sum(valid * term, design.groups, size) for term in (1, residuals, residuals**2)
    )
    group_count, row_count = (counts > 0).sum(), counts.sum()
    means, inverse = safe_divide(sums, counts), safe_divide(1, counts)
    within = safe_divide(xp.maximum(squares - sums * means, 0).sum(), row_count - group_count)
    contrasts = xp.square(means[1:-1] - (means[2:] + means[:-2]) / 2) / 1.5
    variances = (inverse[1:-1] + (inverse[2:] + inverse[:-2]) / 4) / 1.5
    triple_mask = (counts[1:-1] * counts[2:] * counts[:-2] > 0) & design.find_interior_groups(
        size - 2
    )
    precision = safe_divide(triple_mask, variances)
    mask = xp.sign(precision)
    total = estimate_robust_scale(xp.sqrt(contrasts * precision + 1e-30), mask, 1e-15) ** 2
    null_bound = within * (1 + 3 / xp.sqrt(xp.maximum(group_count, 1).astype(weight.dtype)))
    between = xp.maximum(safe_divide(total - null_bound, average(precision, mask)), 0)
    is_noise = group_count >= design.config.location_scale.min_tie_groups
    correlation = safe_divide(between, between + within) * (is_noise | (within < 1e-3 * between))
    correlations = xp.stack([correlation, correlation**2]) * (row_count > 0)
    return 1 + (average(counts, counts) - 1) * correlations


def make_initial_fit(design: Design, location: RowValues, log_scale: Array) -> LocationScale:
    held_out = xp.stack([location, xp.full_like(location, log_scale)])
    zeros = xp.zeros(2, location.dtype)
    return LocationScale(design.make_constant_curves(log_scale), held_out, zeros, zeros + 1)


class Problem(NamedTuple):
    """Standardised y, with weights that sum to the effective sample size.

    Discrete y has no score to estimate, and gets a constant scale.
    """

    y: RowValues
    weight: RowValues
    is_discrete: Any
    min_effects: Float[Array, " 2"]
    event: RowMask | None = None

    @property
    def uncensored_weight(self) -> RowValues:
        return self.weight if self.event is None else self.weight * self.event

    def get_min_scales(self, config: LocationScaleConfig) -> Array:
        min_scales = np.maximum(config.min_scales, 30 * xp.finfo(self.y.dtype).eps)
        return xp.where(self.is_discrete, 0.5, min_scales.astype(self.y.dtype))


class WorkingResponse(NamedTuple):
    """A Newton step for one curve is a weighted regression on `values`."""

    values: RowValues
    precision: RowValues
    z: RowValues  # the standardised residuals


def linearize(
    problem: Problem, held_out: Array, step: Step, min_scale: Array, config: LocationScaleConfig
) -> WorkingResponse:
    residuals, weight = problem.y - step.location, problem.weight
    scale = xp.maximum(xp.exp(held_out[1]), min_scale)
    scale *= estimate_robust_scale(residuals / scale, problem.uncensored_weight, min_scale / scale)
    scale = xp.maximum(scale, min_scale)
    floored = xp.where(residuals < 0, -1, 1) * xp.maximum(abs(residuals), min_scale)
    z = xp.where(step.is_location, residuals, floored) / scale
    influence, information = (
        compute_influence(z, weight, step.is_location, step.is_first | problem.is_discrete, config)
        if problem.event is None
        else compute_log_rank_influence(z, weight, problem.event, step.is_location)
    )
    # Where one row has nearly all of the weight, a longer step would overflow the scale.
    influence = xp.where(step.is_location, influence, xp.clip(influence, -30, 30))
    unit = xp.where(step.is_location, scale, 1)
    values = xp.where(step.is_location, step.location, xp.log(scale)) + unit * influence
    return WorkingResponse(values, weight * information / unit**2, z)


def refit_curve(
    design: Design, problem: Problem, index: Array, fit: LocationScale
) -> LocationScale:
    """Take the step of that index."""
    step, curve = Step(index % 2 == 1, index < 2, fit.held_out[0]), 1 - index % 2
    config = design.config.location_scale
    min_scale = problem.get_min_scales(config)[index // 2]
    response, precision, z = linearize(problem, fit.held_out, step, min_scale, config)

    def add_tie_effects(effects: Array) -> Array:
        limit = 10 * xp.exp(fit.held_out[1])
        winsorized = step.location + xp.clip(problem.y - step.location, -limit, limit)
        values = xp.where(step.is_first, winsorized, xp.clip(z, -5, 5))
        return xp.maximum(_estimate_tie_effects(values, problem.weight, design), effects)

    has_ties = segment_sum(xp.sign(problem.weight), design.groups, len(z)).max() > 1
    effects = cond(has_ties, add_tie_effects, xp.maximum(problem.min_effects, 1))
    row_effects = effects[curve]
    if design.feature_mask is not None:
        row_effects = xp.where(design.feature_mask & step.is_location, 1, row_effects)
    curves, values, variance = design.smooth(fit.curves, response, precision / row_effects, step)
    # With the row's undivided precision, this leaves out its duplicates too.
    leverage = xp.minimum(variance * precision, design.max_leverage)
    held_out = values - leverage / (1 - leverage) * (response - values)
    degrees_of_freedom = set_at(fit.degrees_of_freedom, curve, (leverage / row_effects).sum())
    return LocationScale(curves, set_at(fit.held_out, curve, held_out), degrees_of_freedom, effects)


def fit_location_scale(design: Design, problem: Problem) -> LocationScale:
    min_scales = problem.get_min_scales(design.config.location_scale)
    step_count = 2 * design.round_count - 1
    if subsample := design.subsample(problem.weight):
        # One Newton step from a consistent start is efficient, so only the last round needs all.
        rows, weight, subdesign = subsample
        weight *= safe_divide(weight.sum(), xp.square(weight).sum())
        y, event = tree_take((problem.y, problem.event), rows)
        initial = fit_location_scale(subdesign, problem._replace(y=y, weight=weight, event=event))
        initial = initial._replace(held_out=design.predict_rows(initial.curves))
        first_step = step_count - 2
    else:
        location = design.estimate_initial_location(problem.y, problem.uncensored_weight)
        scale = estimate_robust_scale(
            problem.y - location, problem.uncensored_weight, min_scales[0]
        )
        initial, first_step = make_initial_fit(design, location, xp.log(scale)), 0

    def take_step(count: Array, fit: LocationScale) -> LocationScale:
        index = first_step + count
        refit = functools.partial(refit_curve, design, problem, index)
        return cond((index % 2 == 1) | ~problem.is_discrete, refit, fit)

    return fori_loop(step_count - first_step, take_step, initial)
