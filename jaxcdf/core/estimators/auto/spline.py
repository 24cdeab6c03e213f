"""One continuous covariate: a Bayesian average of smoothing splines on binned rows."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.grid import (
    NODES,
    WARPS,
    Grid,
    GridIndex,
    find_most_uniform_warp,
    locate,
    make_grid,
)
from jaxcdf.core.numerics.arrays import (
    average,
    invert_permutation,
    matmul,
    safe_divide,
    searchsorted,
    segment_sum,
    set_at,
    softmax,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import apply_unless, cond, tree_take, vmap
from jaxcdf.core.numerics.types import Point, RowIndices, RowValues
from jaxcdf.core.sample import Sample, space_ranks

from .config import DEFAULT_CONFIG, AutoConfig, SplineConfig
from .kalman import StateSpaceModel, run_kalman_smoother
from .location_scale import CurveFit, Design, Predictor, Step, rank_groups

_WINDOWS = np.geomspace(0.7, 0.002, 16)  # fractions of the warped range; the first is infinite
_MIN_CURVATURE = 1e-4
# A line or a parabola whose coefficient has this variance has about unit variance on [0, 1].
_SLOPE_VARIANCE, _CURVATURE_VARIANCE = 24.0, 400.0
# The families are a cubic and a quintic spline on each warp, and two adaptive cubic splines: one
# jumps where the previous fit was steepest, and one bends where that fit bent.
_JUMP_FAMILY = 2 * len(WARPS)
_ORDERS = np.array([2] * len(WARPS) + [3] * len(WARPS) + [2, 2])
# The candidates are a constant, and then each family at each window.
_FAMILIES = np.r_[0, np.arange(len(_ORDERS)).repeat(len(_WINDOWS))].astype("int32")
_AMPLITUDES = np.r_[0, np.ravel(np.r_[np.inf, _WINDOWS[1:]] ** (-2.0 * _ORDERS[:, None]))]


class Spline(NamedTuple):
    values: Float[Array, "... nodes"]
    warp: Array  # the index in `WARPS` of the highest posterior probability


def _compute_profiles(u: Array, values: Array, config: SplineConfig) -> Float[Array, "2 nodes"]:
    """Return where a curve is steepest and where it bends, each with a maximum of one."""
    step = xp.diff(u, append=2 * u[-1] - u[-2])
    slope = safe_divide(xp.diff(values), step[:-1])
    change = xp.diff(slope, prepend=slope[0], append=slope[-1])
    curvature = safe_divide(change, step + xp.roll(step, 1))
    slope = xp.pad(slope - average(slope, step[:-1]), (0, 1))
    slope, curvature = (xp.square(safe_divide(a, abs(a).max())) for a in (slope, curvature))
    squared_distances = xp.square(u - u[:, None])
    local_max = (slope * (squared_distances < config.jump_radius**2)).max(axis=1)
    kernel = xp.square(xp.maximum(config.curvature_radius**2 - squared_distances, 0))
    curvature = safe_divide(matmul(kernel, curvature * step), matmul(kernel, step))
    curvature = safe_divide(curvature, curvature.max(), 1) ** 1.5 + _MIN_CURVATURE
    return xp.stack([safe_divide(slope, local_max) ** 4 * local_max**3, curvature])


def _compute_log_odds(warps: Array, profiles: Array, step: Step, config: SplineConfig) -> Array:
    default_warp = xp.where(step.is_location, 0, find_most_uniform_warp(warps))
    by_warp = (np.arange(len(WARPS)) == default_warp) * np.log(config.default_warp_odds)
    peak_counts = abs(xp.diff(profiles**0.4, prepend=0, append=0)).sum(axis=1) / 2
    adaptive = -np.array([config.jump_penalty, config.curvature_penalty]) * peak_counts
    adaptive = xp.where(step.is_location & ~step.is_first, adaptive, -xp.inf)
    window_counts = xp.maximum(1 / _WINDOWS - config.free_window_count * step.is_location, 0)
    by_family = xp.concatenate([by_warp, by_warp, adaptive])
    splines = by_family[:, None] - config.detail_penalty * window_counts
    return xp.append(np.log(config.constant_odds), splines.ravel()).astype(warps.dtype)


def _make_candidates(
    warps: Array, profile_warp: Array, profiles: Array, signal: Array
) -> StateSpaceModel:
    def expand(by_family: Array) -> Array:
        return xp.take(by_family.T, _FAMILIES, axis=1)

    steps = xp.diff(xp.vstack([warps, warps, profile_warp, profile_warp]), append=1)
    family = np.arange(len(_ORDERS))[:, None]
    jumps = (family == _JUMP_FAMILY) * (4 * signal * safe_divide(profiles[0], profiles[0].sum()))
    rates = safe_divide(profiles[1], average(profiles[1], steps[-1]))
    rates, amplitude = xp.where(family > _JUMP_FAMILY, rates, 1), _AMPLITUDES.astype(warps.dtype)
    is_cubic, is_quintic = np.equal(_ORDERS[_FAMILIES], np.array([[2], [3]])).astype(warps.dtype)
    curvature = is_quintic * (_CURVATURE_VARIANCE * signal + amplitude / 10)
    slope = _SLOPE_VARIANCE * signal * (np.arange(len(_FAMILIES)) > 0)
    slope += curvature / 4 + is_cubic * amplitude / 10
    by_node = expand(steps), expand(jumps), expand(rates) * amplitude
    return StateSpaceModel(
        *by_node, is_cubic, is_quintic, (4 * signal + slope / 4, slope, curvature)
    )


class UnivariatePredictor(Predictor):
    grid: Grid
    warps: Float[Array, "warps nodes"]

    def bind(self, point: Point) -> Callable[[Spline, Array], Array]:
        index = self.grid.locate(point[0])
        return lambda curves, _: vmap(index.interpolate, curves.values)

    def get_positions(self, point: Point) -> Point:
        return xp.clip(self.grid.locate(point).position / (NODES - 1), 0, 1)

    def get_shape_index(self, location: Array, point: Point) -> Array:
        return self.grid.direction * point[0]


class UnivariateDesign(Design):
    """Its curves are one `Spline`, with the location and the log scale on a leading axis."""

    predictor: UnivariatePredictor
    grid_index: GridIndex
    x_order: RowIndices

    @classmethod
    def from_sample(cls, sample: Sample, config: AutoConfig = DEFAULT_CONFIG) -> Self:
        (grid, warps), order = make_grid(sample.distinct_x), sample.x_order
        groups, grid_index = rank_groups(sample.x, order), grid.locate(sample.x[0])
        return cls(config, UnivariatePredictor(grid, warps), groups, grid_index, order)

    @property
    def positions(self) -> Array:
        return xp.clip(self.grid_index.position[None] / (NODES - 1), 0, 1)

    def make_constant_curves(self, log_scale: Array) -> Spline:
        values = xp.outer(xp.stack([0 * log_scale, log_scale]), xp.ones(NODES, log_scale.dtype))
        return Spline(values, xp.zeros(2, xp.int32))

    def subsample(self, weight: RowValues) -> tuple[Array, Array, Self] | None:
        size = self.config.location_scale.subsample_rows
        if len(weight) <= 3 * size:
            return None
        valid_counts = xp.cumsum(take(weight, self.x_order) > 0, dtype="int32")
        ranks, distinct_mask = space_ranks(xp.maximum(valid_counts[-1], 1), size)
        rows, order = take(self.x_order, searchsorted(valid_counts[:-1], ranks)), xp.arange(size)
        groups = rank_groups(take(self.groups, rows)[None], order)
        grid_index, feature_mask = tree_take((self.grid_index, self.feature_mask), rows)
        design = self.replace(groups=groups, grid_index=grid_index, feature_mask=feature_mask)
        return rows, take(weight, rows) * distinct_mask, design.replace(x_order=order)

    def predict_rows(self, curves: Spline) -> Array:
        return vmap(self.grid_index.interpolate, curves.values)

    def estimate_initial_location(self, y: RowValues, weight: RowValues) -> RowValues:
        """Return the median of each row's four neighbours, reflected at the ends."""
        valid_mask = take(weight, self.x_order) > 0
        rank, last = xp.maximum(xp.cumsum(valid_mask, dtype=xp.int32) - 1, 0), valid_mask.sum() - 1
        ordered = segment_sum(xp.where(valid_mask, take(y, self.x_order), 0), rank, len(y))
        neighbours = abs(rank + np.array([-2, -1, 1, 2], "int32")[:, None])
        a, b, c, d = take(ordered, abs(last - abs(last - neighbours)) % len(y))
        low = xp.maximum(xp.minimum(a, b), xp.minimum(c, d))
        high = xp.minimum(xp.maximum(a, b), xp.maximum(c, d))
        return take((low + high) / 2, invert_permutation(self.x_order))

    def _average_candidates(
        self, previous: Spline, y: Array, precision: Array, signal: Array, step: Step
    ) -> tuple[Spline, Array]:
        """Return the posterior mean and variance, from centred bins whose precisions sum to one."""
        config, warps = self.config.spline, self.predictor.warps
        warp = warps[previous.warp]
        profiles = cond(
            step.is_location & ~step.is_first,
            lambda _: _compute_profiles(warp, previous.values, config),
            xp.ones_like(warps[:2]),
        )
        candidates = _make_candidates(warps, warp, profiles, signal)
        evidence, *moments = run_kalman_smoother(candidates, y, precision)
        finite_mask = xp.isfinite(evidence + sum(moment.sum(axis=0) for moment in moments))
        log_odds = _compute_log_odds(warps, profiles, step, config)
        posterior = softmax(xp.where(finite_mask, evidence + log_odds, -xp.inf))
        moments = [
            apply_unless(finite_mask, lambda a: xp.where(finite_mask, a, 0), moment)
            for moment in moments
        ]
        mean, variance = (matmul(moment, posterior) for moment in moments)
        by_family = posterior[1:].reshape(len(_ORDERS), -1).sum(axis=1)
        by_warp = by_family[:_JUMP_FAMILY].reshape(2, -1).sum(axis=0)
        by_warp += by_family[_JUMP_FAMILY:].sum() * (np.arange(len(WARPS)) == previous.warp)
        return Spline(mean, xp.argmax(by_warp).astype("int32")), xp.maximum(variance, 0)

    def smooth(self, curves: Spline, y: RowValues, precision: RowValues, step: Step) -> CurveFit:
        curve, index = 1 - step.is_location, self.grid_index
        previous = Spline(curves.values[curve], curves.warp[curve])
        # Binning the residuals from the previous fit keeps a steep trend out of each bin.
        terms = (precision, precision * (y - index.interpolate(previous.values)))
        bins = index.nearest
        precisions, sums = (segment_sum(term, bins, NODES) for term in terms)
        total = xp.maximum(precisions.sum(), 1e-9)
        fractions, means = precisions / total, previous.values + safe_divide(sums, precisions)
        centre, unit = average(means, fractions), total**-0.5
        means = (means - centre) / unit
        min_signal = self.config.spline.min_signal * (precision > 0).sum().astype(y.dtype) + 1
        signal = xp.maximum((fractions * means**2).sum() - (fractions > 0).sum(), min_signal)
        spline, variance = self._average_candidates(previous, means, fractions, signal, step)
        values = centre + unit * spline.values
        warps = set_at(curves.warp, curve, spline.warp)
        curves = Spline(set_at(curves.values, curve, values), warps)
        return CurveFit(curves, index.interpolate(values), index.interpolate(variance, 0) / total)

    def make_shape_index(self, location: Array, weight: Array, count: int) -> tuple[Array, Array]:
        nodes = self.predictor.grid.nodes
        indices = np.linspace(0, NODES - 1, count, dtype=nodes.dtype)
        index = locate(xp.arange(NODES, dtype=nodes.dtype), xp.asarray(indices))
        return index.interpolate(nodes, 0), self.grid_index.interpolate(nodes)
