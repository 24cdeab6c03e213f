"""The correction: a local linear estimate of the distribution of the pilot's held-out PIT values.

With G(u|x) = P(U ≤ u | x), the corrected CDF is G(F₀(t|x) | x). Each stage estimates G along two
coordinates on a lattice of nodes, and the stages are composed. docs/method.md has the equations.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jaxcdf.core.grid import GridIndex
from jaxcdf.core.numerics.arrays import (
    cummax,
    get_nonzero_superset,
    matmul,
    safe_divide,
    searchsorted,
    segment_sum,
    take,
)
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import cond, map_batches, scan, sequential_map, tree_take
from jaxcdf.core.numerics.types import Point, PyTreeDataclass, RowValues
from jaxcdf.core.smoothing.local_polynomial import Smoother

from .config import CorrectionConfig
from .location_scale import Predictor
from .monotone_spline import MonotoneSpline

SCORES = np.sinh(np.linspace(-1, 1, 41) * np.arcsinh(2)) * 2  # the normal scores of G's levels
_LEVELS = np.array([statistics.NormalDist().cdf(score) for score in SCORES])
_MASSES = np.diff(_LEVELS, prepend=0, append=1)
_KNOTS = np.r_[SCORES[0] - 1, SCORES, SCORES[-1] + 1]
# 1{U ≤ u} - u, for each class of U and each level u.
_RESIDUALS = (np.arange(len(SCORES) + 1)[:, None] <= np.arange(len(SCORES))) - _LEVELS
# The held-out score uses these levels, each standardised as in the Anderson-Darling statistic.
_SCORED = np.s_[7:34:2]
_STANDARDIZED = (_RESIDUALS / np.sqrt(_LEVELS * (1 - _LEVELS)))[:, _SCORED]


@functools.cache
def _get_null_variance() -> float:
    """Return the variance of the agreement for each degree of freedom, if U is uniform."""
    return float(np.sqrt(2) * np.square((_STANDARDIZED.T * _MASSES) @ _STANDARDIZED).sum())


class Stage(NamedTuple):
    axes: Int[Array, " 2"]  # indices of the coordinates
    shifts: Float[Array, "first second levels"]  # G(u|x) - u
    variances: Float[Array, "first second 1"]  # of those, over u (1 - u)
    shrinkage: Array  # zero if the stage is unused
    degrees_of_freedom: Array
    # Each row's score before this stage and its weight in its own estimate, for `leave_out`.
    held_out: Float[Array, "2 rows"]


def _locate_nodes(position: Array, is_unordered: Array, count: int) -> GridIndex:
    """Categories beyond `count` share nodes. The fraction is NaN if the position is."""
    scaled = xp.where(is_unordered, position % count, position * (count - 1))
    node = xp.clip(xp.nan_to_num(scaled).astype("int32"), 0, max(count - 2, 0))
    return GridIndex(node, scaled - node.astype(scaled.dtype))


def _locate_pair(positions: Array, mask: Array, axes: Array, shape: tuple[int, ...]) -> list:
    return [_locate_nodes(positions[axes[k]], mask[axes[k]], shape[k]) for k in range(2)]


def _interpolate_nodes(table: Float[Array, "first second k"], indices: list[GridIndex]) -> Array:
    """A point without a position gets zero, and so keeps the pilot."""
    (first, second), count, rows = indices, table.shape[1], table.reshape(-1, table.shape[2])

    def interpolate(column: Array) -> Array:
        low, high = (take(rows, (first.node + k) * count + column) for k in range(2))
        return low + first.fraction[..., None] * (high - low)

    values = interpolate(second.node)
    if count > 1:
        values += second.fraction[..., None] * (interpolate(second.node + 1) - values)
    return xp.nan_to_num(values)


def _compute_knot_values(shifts: Array, indices: list[GridIndex], held_out: Any) -> Array:
    """Return the corrected score at each knot, along the last axis."""
    dtype, shift = shifts.dtype, _interpolate_nodes(shifts, indices)
    levels = _LEVELS.astype(dtype)
    if held_out is not None:
        score, leverage = held_out[..., None]
        shift -= leverage * ((score <= SCORES.astype(dtype)) - levels)
    # Rearranging from the middle outwards keeps the noise of one tail out of the other.
    middle, values = len(SCORES) // 2, xp.clip(levels + shift, 0, 1)
    lower = -cummax(-values[..., middle::-1], values.ndim - 1)
    upper = cummax(values[..., middle:], values.ndim - 1)
    values = xp.concatenate([lower[..., :0:-1], upper], axis=-1)
    # A small fraction of the pilot keeps the density positive.
    below, above = (
        0.999 * a + 0.001 * b for a, b in ((values, levels), (1 - values, levels[::-1]))
    )
    scores = special.ndtri(xp.minimum(below, above)) * xp.where(below < above, 1, -1).astype(dtype)
    scores += np.linspace(-1, 1, len(SCORES), dtype=dtype) * 1e-4
    return xp.concatenate([scores[..., :1] - 1, scores, scores[..., -1:] + 1], axis=-1)


def make_spline(values: Float[Array, "... knots"]) -> MonotoneSpline:
    """Return the map from the score before a stage to the score after it."""
    offsets = xp.arange(values.size // len(_KNOTS), dtype="int32") * len(_KNOTS)
    offsets, knots = offsets.reshape(values.shape[:-1]), xp.asarray(_KNOTS, values.dtype)
    return MonotoneSpline(knots, lambda index: take(values.ravel(), offsets + index))


class Correction(PyTreeDataclass):
    stages: Stage  # stacked
    unordered_mask: Bool[Array, " coordinates"]

    def compute_knot_values(self, point: Point, predictor: Predictor, row: Array | None) -> Array:
        """Return the values of each stage's spline at a point, without the sample's row `row`."""
        used_mask, mask = xp.asarray(self.stages.shrinkage) > 0, xp.asarray(self.unordered_mask)
        shape = len(used_mask), *point.shape[1:], len(_KNOTS)

        def compute_stages(unused: Array) -> Array:
            positions = predictor.get_positions(point)

            def compute_stage(index: Array) -> Array:
                def compute(_: Array) -> Array:
                    stage = tree_take(self.stages, index)
                    indices = _locate_pair(positions, mask, stage.axes, stage.shifts.shape)
                    held_out = None if row is None else stage.held_out[:, row]
                    return _compute_knot_values(stage.shifts, indices, held_out)

                return cond(used_mask[index], compute, unused[0])

            return sequential_map(compute_stage, np.arange(len(used_mask), dtype="int32"))

        return cond(used_mask[0], compute_stages, xp.broadcast_to(xp.zeros((), point.dtype), shape))

    def compute_variance(self, point: Point, predictor: Predictor) -> Array:
        """Return the inverse of the effective number of rows behind the correction at a point."""
        total, mask = xp.zeros_like(point[0]), xp.asarray(self.unordered_mask)
        if not len(self.stages.shrinkage):
            return total
        positions = predictor.get_positions(point)

        def add_stage(total: Array, stage: Stage) -> tuple[Array, None]:
            indices = _locate_pair(positions, mask, stage.axes, stage.shifts.shape)
            return total + _interpolate_nodes(stage.variances, indices)[..., 0], None

        return scan(add_stage, total, self.stages)[0]

    def drop_unused_stages(self) -> "Correction":
        """Without any stage, a slope compiles three times as fast."""
        indices = get_nonzero_superset(self.stages.shrinkage)
        return self.replace(stages=tree_take(self.stages, indices))

    def without_rows(self) -> "Correction":
        return self.replace(stages=self.stages._replace(held_out=self.stages.held_out[..., :0]))


class _Bins(NamedTuple):
    counts: Float[Array, "first second classes"]
    squares: Float[Array, "first second 2"]  # of the weights, and of the weighted residuals
    unordered_mask: Array
    circular_mask: Array


def _sum_terms(bins: _Bins, terms: np.ndarray) -> Array:
    """Return the weight at each node, and then its sums of the classes' `terms`."""
    return matmul(bins.counts, np.c_[np.ones(len(terms)), terms].astype(bins.counts.dtype))


def _make_kernel(bins: _Bins, axis: int, window: Array) -> tuple[Array, ...]:
    """Return the kernel between the nodes, and its products with u and with u²."""
    count, is_unordered = bins.counts.shape[axis], bins.unordered_mask[axis]
    lags = (np.arange(1 - count, count) / max(count - 1, 1)).astype(window.dtype)
    lags = lags - bins.circular_mask[axis] * np.round(lags)
    u = xp.where(is_unordered, (lags != 0).astype(window.dtype) / 2, lags) / window
    kernel, u = xp.exp(xp.maximum(-u * u / 2, -30)), u * ~is_unordered
    indices = np.arange(count - 1, 2 * count - 1) - np.arange(count)[:, None]
    return tuple(take(values, indices) for values in (kernel, kernel * u, kernel * u * u))


def _smooth(bins: _Bins, sums: Array, window: Array, ridge: float) -> tuple[Array, Array]:
    """Return the local linear estimate along the first axis, and the leverage of a unit weight."""
    k0, k1, k2 = _make_kernel(bins, 0, window)
    t0, t1 = (matmul(k, sums.reshape(len(k), -1)).reshape(sums.shape) for k in (k0, k1))
    s0, s1, s2 = t0[..., 0] + ridge, t1[..., 0], matmul(k2, sums[..., 0]) + ridge
    determinant = s0 * s2 - s1 * s1
    leverage, slope = s2 / determinant, s1 / determinant
    return leverage[..., None] * t0[..., 1:] - slope[..., None] * t1[..., 1:], leverage


def _score_windows(
    bins: _Bins, effect: Array, ridge: float, *windows: tuple[float, ...]
) -> list[Array]:
    """Return the rows' agreement with their held-out estimates, those estimates' norm, and a z.

    Each is for every pair of `windows`. The estimate is local constant along the second axis.
    """
    sums = _sum_terms(bins, _STANDARDIZED)
    first_windows, second_windows = (np.array(values, sums.dtype) for values in windows)
    totals, observed = sums[..., 0].ravel(), sums[..., 1:].ravel()

    def score_pair(smoothed: Array, window: Array) -> tuple[Array, ...]:
        estimates, leverage = _smooth(bins, smoothed, window, ridge)
        degrees_of_freedom, diagonal = matmul(leverage.ravel(), bins.squares.reshape(-1, 2))
        # A design effect counts each row's dependent neighbours as part of that row.
        agreement = matmul(observed, estimates.ravel()) - effect * diagonal
        norm = matmul(totals, xp.square(estimates).reshape(len(totals), -1)).sum()
        variance = _get_null_variance() * xp.maximum(degrees_of_freedom, 1)
        return agreement, norm, agreement / (effect * xp.sqrt(variance))

    def score_second(window: Array) -> tuple[Array, ...]:
        smoothed = matmul(_make_kernel(bins, 1, window)[0], sums)
        return sequential_map(functools.partial(score_pair, smoothed), first_windows)

    return [scores.T.ravel() for scores in sequential_map(score_second, second_windows)]


@functools.cache
def _make_class_kernels(widths: tuple[float, ...]) -> np.ndarray:
    """Return normal kernels between the classes, scaled so that a uniform U stays uniform."""
    indices = np.arange(len(_MASSES))
    kernels = np.exp(-np.square((indices - indices[:, None]) / np.reshape(widths, (-1, 1, 1))) / 2)
    factors = np.ones((len(widths), len(_MASSES), 1))
    for _ in range(200):
        factors = np.sqrt(factors * _MASSES[:, None] / (kernels @ factors))
    return factors * kernels * factors.mT / _MASSES[:, None]


def _estimate_shifts(
    bins: _Bins, windows: Array, factor: Array, effect: Array, config: CorrectionConfig
) -> tuple[Array, Array]:
    """Return G(u|x) - u, smoothed in u and shrunk by `factor`, and the leverage."""
    dtype, deviations = bins.counts.dtype, np.eye(len(_MASSES)) - _MASSES
    sums = matmul(_make_kernel(bins, 1, windows[1])[0], _sum_terms(bins, deviations))
    masses, leverage = _smooth(bins, sums, windows[0], config.ridge)
    kernels, totals = _make_class_kernels(config.class_widths), bins.counts.sum(axis=2)
    # In this chi-square loss, the outer classes would dominate without a floor on their masses.
    scales = 1 / np.maximum(_MASSES, _MASSES.mean())
    self_terms = ((deviations @ kernels) * deviations * scales).sum(axis=2)
    diagonal_weights = leverage * safe_divide(bins.squares[..., 0], totals)
    diagonal_counts = (diagonal_weights[..., None] * bins.counts).sum(axis=(0, 1))
    observed = matmul(bins.counts, (deviations * scales).astype(dtype))

    def compute_gain(kernel: Array, self_term: Array) -> Array:
        smoothed = matmul(masses, kernel)
        agreement = (observed * smoothed).sum() - effect * matmul(diagonal_counts, self_term)
        return 2 * agreement - (totals * matmul(smoothed**2, scales.astype(dtype))).sum()

    gains = sequential_map(compute_gain, kernels.astype(dtype), self_terms.astype(dtype))
    cumulative = xp.asarray(kernels @ _RESIDUALS, dtype)[xp.argmax(gains)]
    # Both would blur a sharp edge, so they may move the estimate by one standard error only.
    raw = matmul(masses, _RESIDUALS.astype(dtype))
    cdf = xp.clip(raw + _LEVELS.astype(dtype), 0, 1)
    error = xp.sqrt(effect * leverage[..., None] * cdf * (1 - cdf))
    return xp.clip(factor * matmul(masses, cumulative), raw - error, raw + error), leverage


def _select_pair(
    screen: Callable[[Array], Array], unordered_mask: Array, config: CorrectionConfig
) -> Array:
    """Return the pair of coordinates that `screen` scores highest."""
    columns = xp.arange(len(unordered_mask), dtype="int32")
    if len(columns) > config.max_paired_columns:
        scores = sequential_map(screen, xp.stack([columns, columns], axis=1))
        columns = xp.sort(columns[xp.argsort(-scores)[: config.max_paired_columns]])
    # A continuous coordinate comes first in its pair, where the estimate is local linear.
    columns = columns[xp.argsort(unordered_mask[columns], stable=True)]
    pairs = columns[np.array(list(itertools.combinations(range(len(columns)), 2)) or [(0, 0)])]
    return pairs[xp.argmax(sequential_map(screen, pairs)) if len(pairs) > 1 else 0]


def _fit_stage(
    positions: Float[Array, "coordinates rows"],
    masks: Bool[Array, "2 coordinates"],
    scores: RowValues,
    weight: RowValues,
    effect: Array,
    config: CorrectionConfig,
) -> Stage:
    dtype, mask, shape = scores.dtype, masks[0], _get_shape(len(positions), config)
    classes = searchsorted(xp.asarray(SCORES, dtype), scores, "left")
    norms = take(xp.asarray(np.square(_STANDARDIZED).sum(axis=1), dtype), classes)

    def make_bins(axes: Array, shape: tuple[int, int]) -> tuple[_Bins, Array, Array]:
        first, second = _locate_pair(positions, mask, axes, shape)
        index, size = first.nearest * shape[1] + second.nearest, shape[0] * shape[1]
        present = weight * ~xp.isnan(first.fraction + second.fraction)
        counts = segment_sum(present, index * len(_RESIDUALS) + classes, size * len(_RESIDUALS))
        squares = xp.stack([present**2, present**2 * norms], axis=1)
        sums = segment_sum(squares, index, size).reshape(*shape, 2)
        return _Bins(counts.reshape(*shape, -1), sums, *masks[:, axes]), index, present

    def screen(axes: Array) -> Array:
        bins, windows = make_bins(axes, config.screening_shape)[0], config.screening_windows
        return _score_windows(bins, effect, config.ridge, windows, windows)[2].max()

    axes = _select_pair(screen, mask, config)
    bins, index, present = make_bins(axes, shape)
    windows = config.windows, config.second_windows[: shape[1]]
    agreement, norm, z = _score_windows(bins, effect, config.ridge, *windows)
    min_z = config.min_z + config.z_per_log_pair * math.log(max(math.comb(len(mask), 2), 1))
    factors = xp.clip(safe_divide(agreement, norm), 0, 1)
    gates = 1 - (min_z / xp.maximum(z, min_z)) ** 4
    shrinkage = factors * gates
    best = xp.argmax(shrinkage * (2 * agreement - shrinkage * norm))

    def estimate(_: Stage) -> Stage:
        pair = xp.array(list(itertools.product(*windows)), dtype)[best]
        shifts, leverage = _estimate_shifts(bins, pair, factors[best], effect, config)
        leverages = take(leverage.ravel(), index) * present
        held_out = xp.stack([scores, shrinkage[best] * leverages])
        tables = gates[best] * shifts, gates[best] * effect * leverage[..., None]
        return Stage(axes, *tables, shrinkage[best], leverages.sum(), held_out)

    return cond(shrinkage[best] > 0, estimate, _make_unused_stage(scores, shape))


def _get_shape(coordinate_count: int, config: CorrectionConfig) -> tuple[int, int]:
    return config.univariate_shape if coordinate_count == 1 else config.multivariate_shape


def _make_unused_stage(scores: RowValues, shape: tuple[int, int]) -> Stage:
    shifts, zero = xp.zeros((*shape, len(SCORES)), scores.dtype), xp.zeros((), scores.dtype)
    held_out = xp.zeros((2, len(scores)), scores.dtype)
    return Stage(xp.zeros(2, "int32"), shifts, shifts[..., :1], zero, zero, held_out)


def fit_correction(
    positions: Float[Array, "coordinates rows"],
    form: Smoother,
    scores: RowValues,
    weight: RowValues,
    effect: Array,
    config: CorrectionConfig,
) -> tuple[Correction, RowValues]:
    """Fit the pilot's held-out normal `scores`. Stages stop at the first that predicts nothing.

    Also return the scores that the last stage was given.
    """
    unused = _make_unused_stage(scores, _get_shape(len(positions), config))
    masks = xp.array([form.unordered_mask, form.circular_mask])

    def add_stage(state: PyTree, _: Array) -> tuple[PyTree, Stage]:
        previous, scores, is_first = state

        def transform_row(row: PyTree) -> Array:
            indices = _locate_pair(row[0], masks[0], previous.axes, previous.shifts.shape)
            values = _compute_knot_values(previous.shifts, indices, row[1])
            return make_spline(values).evaluate(row[1][0])

        def transform_scores(_: RowValues) -> RowValues:
            return map_batches(transform_row, (positions.T, previous.held_out.T), 4 * len(_KNOTS))

        def fit(_: PyTree) -> tuple[Stage, RowValues]:
            current = cond(~is_first, transform_scores, scores)
            return _fit_stage(positions, masks, current, weight, effect, config), current

        stage, current = cond(is_first | (previous.shrinkage > 0), fit, (unused, scores))
        return (stage, current, is_first & False), stage

    state, stages = scan(add_stage, (unused, scores, xp.array(True)), np.arange(config.stage_count))
    return Correction(stages, masks[0]), state[1]
