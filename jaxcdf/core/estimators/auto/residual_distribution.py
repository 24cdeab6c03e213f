"""The distribution of the standardised residuals, as a smooth function Q of the normal score w.

Spacings between quantiles are independent, so log Q' is fitted to them by gamma regression. A
constant is the normal distribution, a line is skewness, and a parabola is heavy or light tails.
"""

import functools
import itertools
import statistics
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.grid import locate
from jaxcdf.core.numerics.arrays import (
    average,
    cummax,
    matmul,
    safe_divide,
    searchsorted,
    segment_sum,
    soft_clip,
    softmax,
    standardize,
    take,
)
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import fori_loop
from jaxcdf.core.numerics.types import RowIndices, RowValues

from .config import ShapeConfig
from .log_linear import SHAPE_NODES, average_ridge_fits, fit_log_linear

CLASS_COUNT = 96
_SCORES = np.sinh(np.linspace(-1, 1, CLASS_COUNT - 1) * np.arcsinh(6))  # between the classes
_TAILS = np.array([statistics.NormalDist().cdf(-abs(w)) for w in _SCORES])
_MASSES = np.r_[_TAILS[0], abs(np.diff(_TAILS)), _TAILS[-1]]
_MIDPOINTS, _STEPS = (_SCORES[1:] + _SCORES[:-1]) / 2, np.diff(_SCORES)
_HISTOGRAM_BINS, _MAX_RESIDUAL = 4096, 1e4
_COSINE_COUNT, _COSINE_DECAY = 24, 2.5
_MIN_DENSITY = 1e-4  # so that an outlier cannot decide the mixture weights


class Classes(NamedTuple):
    """Rows that are already assigned to classes, as atoms are."""

    labels: RowIndices
    positions: Float[Array, " classes"]  # along y

    def standardize_positions(self, weight: RowValues) -> RowValues:
        return standardize(take(self.positions, self.labels), weight)


class Shape(NamedTuple):
    nodes: Float[Array, " nodes"]
    knots: Array  # standardised residuals, between the classes
    table: Float[Array, "nodes classes"]  # normal scores at the knots, or the atoms' probabilities
    degrees_of_freedom: Float[Array, " 2"]  # of the marginal, and of its change along the nodes


class Marginal(NamedTuple):
    knots: Array
    masses: Float[Array, " classes"]
    degrees_of_freedom: Array

    @property
    def widths(self) -> Array:
        return xp.pad(xp.diff(self.knots), 1, "edge")

    def compute_stretch(self, config: ShapeConfig) -> Array:
        """Return a factor for each class, which exceeds one only in a valley between modes."""
        density = self.masses / self.widths
        lower_peak = xp.minimum(cummax(density), cummax(density[::-1])[::-1])
        depth = safe_divide(lower_peak, config.valley_ratio * density, 1)
        return xp.clip(depth, 1, config.max_valley_stretch)


def _make_histogram(z: RowValues, weight: RowValues) -> tuple[Array, Array]:
    """Return bin edges and the empirical CDF at them, without a sort."""
    v = xp.where(weight > 0, xp.arcsinh(xp.clip(z, -_MAX_RESIDUAL, _MAX_RESIDUAL)), 0)
    low, span = v.min(), xp.ptp(v)
    index = xp.clip(safe_divide(v - low, span) * _HISTOGRAM_BINS, 0, _HISTOGRAM_BINS - 1)
    sums = xp.pad(xp.cumsum(segment_sum(weight, index.astype(xp.int32), _HISTOGRAM_BINS)), (1, 0))
    edges = xp.sinh(low + span * np.linspace(0, 1, _HISTOGRAM_BINS + 1, dtype=z.dtype))
    return edges, safe_divide(sums, sums[-1])


@functools.cache
def _make_priors(config: ShapeConfig) -> tuple[np.ndarray, np.ndarray]:
    skews, kurtoses = config.skew_deviations, config.kurtosis_deviations
    decay = (np.arange(3, 3 + _COSINE_COUNT) / 3) ** -_COSINE_DECAY
    priors = [np.r_[10, *pair, 0 * decay] for pair in itertools.product(skews, kurtoses)]
    priors += [
        np.r_[10, skews[-1], kurtoses[-1], size * decay] for size in config.cosine_deviations
    ]
    return np.array(priors), np.zeros(len(priors))


def _smooth_quantiles(observed: Array, row_count: Array, config: ShapeConfig) -> Marginal:
    dtype = observed.dtype
    w, steps, masses = (array.astype(dtype) for array in (_MIDPOINTS, _STEPS, _MASSES))
    rows_beyond = row_count * np.minimum(_TAILS[1:], _TAILS[:-1]).astype(dtype)
    # The last spacing at each end is excluded, since one outlier would set it.
    counts = xp.where(rows_beyond > xp.minimum(1.5, row_count / 8), row_count * masses[1:-1], 0)
    max_w = xp.where(counts > 0, w, 0).max()
    clipped = xp.clip(w, -max_w, max_w)
    bounded, frequencies = soft_clip(clipped, 4), np.arange(3, 3 + _COSINE_COUNT, dtype=dtype)
    cosines = xp.cos(np.pi * frequencies * (bounded[:, None] + 3) / 6)
    basis = xp.column_stack([xp.ones_like(w), clipped, bounded**2 - 1, cosines])
    gram, slopes = matmul(basis.T * counts, basis), xp.maximum(xp.diff(observed), 0) / steps
    # A spacing above this multiple of the fit is a gap in the support, and is not smoothed.
    max_ratio = 1 + safe_divide(4, xp.sqrt(counts)) + safe_divide(5, counts)

    def take_newton_step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        response = state[0] + xp.minimum(slopes * xp.exp(-state[0]), max_ratio) - 1
        target = matmul(counts * response, basis)
        coefficients, degrees_of_freedom = average_ridge_fits(gram, target, *_make_priors(config))
        return xp.clip(matmul(basis, coefficients), -12, 12), degrees_of_freedom

    kernel = xp.exp(-8 * xp.square(clipped[:, None] - w)) * counts
    initial = xp.log(average(xp.minimum(slopes, 30), kernel) + 1e-3), xp.zeros((), dtype)
    log_slopes, degrees_of_freedom = fori_loop(5, take_newton_step, initial)
    # Past the data, log Q' continues its change over the last unit of w.
    inner_w = np.sign(w)[:, None] * xp.maximum(max_w - 1, 0)
    inner = matmul(softmax(-50 * xp.square(w - inner_w)), log_slopes)
    trend = xp.clip(log_slopes - inner, -1.5, 1)
    extent = xp.where(trend > 0, config.tail_growth_range, config.tail_decay_range)
    smoothed = xp.exp(log_slopes + trend * soft_clip(abs(w - clipped), extent))
    gaps = xp.where(rows_beyond > 5, xp.maximum(slopes - max_ratio * smoothed, 0), 0)
    increments = xp.maximum((smoothed + gaps) * steps, 1e-5)
    quantiles = xp.pad(xp.cumsum(increments), (1, 0))
    errors = observed - quantiles
    offset = average(errors[1:] + errors[:-1], counts * steps / increments) / 2
    return Marginal(quantiles + offset, xp.asarray(masses), degrees_of_freedom + (gaps > 0).sum())


def _resolve_valleys(
    smoothed: Marginal, edges: Array, ecdf: Array, row_count: Array, config: ShapeConfig
) -> Marginal:
    """Q is too steep to smooth across a valley, so classes move there and follow the counts."""
    dtype, stretch = smoothed.knots.dtype, smoothed.compute_stretch(config)[1:-1]
    lengths = xp.pad(xp.cumsum(stretch), (1, 0))
    index = locate(lengths, np.linspace(0, 1, CLASS_COUNT - 1, dtype=dtype) * lengths[-1])
    knots, scores = (index.interpolate(a, 0) for a in (smoothed.knots, xp.asarray(_SCORES, dtype)))
    from_below = xp.diff(special.ndtr(scores), prepend=0, append=1)
    from_above = -xp.diff(special.ndtr(-scores), prepend=1, append=0)
    masses = xp.where(xp.pad(scores, (0, 1), "edge") < 0, from_below, from_above)
    observed = xp.diff(locate(edges, knots).interpolate(ecdf, 0), prepend=0, append=1)
    distances = (np.arange(CLASS_COUNT) - np.arange(CLASS_COUNT)[:, None]) / config.valley_bandwidth
    kernel, strength = np.exp(-(distances**2) / 2).astype(dtype), xp.clip(stretch.max() - 1, 0, 1)

    def correct_masses(_: Array, masses: Array) -> Array:
        actual, expected = (row_count * matmul(kernel, a) + 1 for a in (observed, masses))
        return masses * (1 + strength * (actual / expected - 1))

    masses = fori_loop(3, correct_masses, masses)
    added = strength * CLASS_COUNT / config.valley_bandwidth / 8
    return Marginal(knots, masses / masses.sum(), smoothed.degrees_of_freedom + added)


def fit_marginal(z: RowValues, weight: RowValues, config: ShapeConfig) -> Marginal:
    """Fit standardised residuals, with weights that sum to the effective sample size."""
    row_count, (edges, ecdf) = xp.maximum(weight.sum(), 2), _make_histogram(z, weight)
    levels = np.where(_SCORES < 0, _TAILS, 1 - np.maximum(_TAILS, 1e-7)).astype(z.dtype)
    observed = locate(ecdf, xp.asarray(levels)).interpolate(edges, 0)
    smoothed = _smooth_quantiles(observed, row_count, config)
    return _resolve_valleys(smoothed, edges, ecdf, row_count, config)


def _compute_normal_scores(probabilities: Float[Array, "nodes classes"]) -> Array:
    """Return the normal score after each class, from the smaller and more precise tail."""
    triangle = np.triu(np.ones((CLASS_COUNT, CLASS_COUNT), probabilities.dtype))
    below, above = matmul(probabilities, triangle), matmul(probabilities, 1 - triangle)
    scores = special.ndtri(xp.maximum(xp.minimum(below, above), 1e-36))
    scores = cummax(xp.where(below < above, scores, -scores), axis=1)
    return scores + np.linspace(-1, 1, CLASS_COUNT, dtype=probabilities.dtype) * 1e-4


def _position_classes(marginal: Marginal, config: ShapeConfig) -> Array:
    """Place the classes along y with the valleys stretched, so each mode changes as a whole."""
    widths = marginal.widths * marginal.compute_stretch(config)
    positions, cdf = xp.cumsum(widths) - widths / 2, xp.cumsum(marginal.masses)
    low, high = (positions[(cdf < level).sum()] for level in (0.1, 0.9))
    return soft_clip((positions - (low + high) / 2) / (high - low), 2.5)


def make_default_shape(nodes: Array, is_atomic: Array) -> Shape:
    """Return the normal distribution, or with `is_atomic` no atoms."""
    scores = xp.asarray(np.r_[_SCORES, 0], nodes.dtype)
    row = xp.where(is_atomic, np.arange(CLASS_COUNT) == CLASS_COUNT - 1, scores)
    return Shape(nodes, scores[:-1], xp.tile(row, (len(nodes), 1)), xp.zeros(2, nodes.dtype))


def fit_shape(
    z: RowValues,
    weight: RowValues,
    nodes: Array,
    index: RowValues,
    atoms: Classes,
    is_atomic: Array,
    config: ShapeConfig,
) -> tuple[Shape, RowValues]:
    """Return the shape along `index`, or the atoms' probabilities, and each row's log density."""
    marginal = fit_marginal(z, weight, config)
    labels = xp.where(is_atomic, atoms.labels, searchsorted(marginal.knots, z))
    bins = locate(nodes, index).nearest * CLASS_COUNT + labels
    counts = segment_sum(weight, bins, SHAPE_NODES * CLASS_COUNT).reshape(SHAPE_NODES, CLASS_COUNT)
    masses = xp.where(is_atomic, safe_divide(counts.sum(axis=0), counts.sum()), marginal.masses)
    positions = xp.where(is_atomic, atoms.positions, _position_classes(marginal, config))
    probabilities, change_degrees = fit_log_linear(counts, masses, positions, config)
    density = take(probabilities.ravel(), bins) / xp.where(
        is_atomic, 1, take(marginal.widths, labels)
    )
    table = xp.where(is_atomic, probabilities, _compute_normal_scores(probabilities))
    degrees_of_freedom = xp.stack([marginal.degrees_of_freedom, change_degrees])
    return Shape(nodes, marginal.knots, table, degrees_of_freedom), xp.log(density + _MIN_DENSITY)
