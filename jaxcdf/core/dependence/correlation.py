"""Moment estimates of the correlations, from the residuals of an additive series pilot.

The moments allow for what the pilot absorbs. docs/method.md has the steps.
"""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.grid import NODES, GridIndex, find_most_uniform_warp, make_grid
from jaxcdf.core.numerics.arrays import (
    average,
    compute_ecdf,
    cummax,
    matmul,
    safe_divide,
    segment_sum,
    smoothstep,
)
from jaxcdf.core.numerics.backend import stop_gradient, xp
from jaxcdf.core.numerics.compilation import numpy_or_jit
from jaxcdf.core.numerics.control_flow import fori_loop, scan, sequential_map, tree_take
from jaxcdf.core.numerics.linalg import cholesky, invert_lower
from jaxcdf.core.numerics.types import RowValues, Scalar
from jaxcdf.core.sample import Sample, get_distinct

from .design_effects import DEPENDENCE, ClusterPairs, Dependence, Pairs, make_pairs
from .signal import compress_response, find_signal

_MIN_SERIES_LENGTH = 8
_MEDIAN_CHI_SQUARE = 0.455
_FREQUENCIES = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128])  # the other terms are interpolated
_LOCAL_TERMS = np.s_[2:9]  # those that vary about as fast as a window's weights


def compute_serial_z(series: Array, valid_mask: Array) -> Array:
    """Return the z statistic by which adjacent rows differ less than rows two to five apart.

    Its mean is zero for any iid noise. Differences are clipped, so a jump has little influence.
    """
    lags = 2, 3, 4, 5

    def get_differences(lag: int) -> tuple[Array, Array]:
        return abs(series[lag:] - series[:-lag]), valid_mask[lag:] * valid_mask[:-lag]

    def get_squares(lag: int) -> tuple[Array, Array]:
        differences, mask = get_differences(lag)
        return xp.square(xp.minimum(differences, max_difference)), mask

    max_difference = 3 * average(*get_differences(1))
    (lag_1, mask), (lag_2, _) = get_squares(1), get_squares(2)
    excess = sum(average(*get_squares(lag)) for lag in lags) / len(lags) - average(lag_1, mask)
    # Around a cycle of four rows each row's own contribution cancels, as it does in the excess.
    cycles = xp.square(lag_1[:-2] + lag_1[2:] - lag_2[:-1] - lag_2[1:])
    variance = average(cycles, mask[:-2] * mask[2:]) / 4 * (1 + 1 / len(lags))
    return excess / xp.sqrt(variance / valid_mask.sum() + 1e-30)


class _Basis(NamedTuple):
    """A parabola and then cosines of one column, orthonormal under the rows' weights."""

    grid_index: GridIndex
    table: Float[Array, "nodes terms"]
    norms: Float[Array, " terms"]  # near zero for a term that the earlier ones span
    ecdf: RowValues

    @property
    def orders(self) -> np.ndarray:
        return np.arange(self.norms.shape[-1])

    @classmethod
    def from_column(cls, x: RowValues, weight: RowValues) -> "_Basis":
        grid, warps = make_grid(get_distinct(xp.sort(xp.where(weight > 0, x, xp.inf))))
        node, fraction = grid.locate(x)
        u, fraction = warps[find_most_uniform_warp(warps)][:, None], xp.clip(fraction, 0, 1)
        count = DEPENDENCE.term_count * (1 + (len(x) > DEPENDENCE.min_rows_for_double_terms))
        cosines = xp.cos(np.pi * np.arange(3, count, dtype=u.dtype) * u)
        terms = xp.concatenate([xp.ones_like(u), 2 * u - 1, xp.square(2 * u - 1), cosines], axis=1)
        products = xp.stack([xp.square(1 - fraction), fraction * (1 - fraction), fraction**2])
        left_left, left_right, right_right = segment_sum((products * weight).T, node, NODES - 1).T
        left, right = terms[:-1].T, terms[1:].T
        gram = matmul(left * left_left + right * left_right, left.T)
        gram += matmul(left * left_right + right * right_right, right.T)
        inverse = invert_lower(cholesky(gram, xp.finfo(u.dtype).eps ** 0.55 * gram[0, 0], 0))
        norms, table = (matmul(inverse, gram) * inverse).sum(axis=1), matmul(terms, inverse.T)
        return cls(GridIndex(node, fraction), table, norms, compute_ecdf(x, weight > 0))

    def project(self, weighted: RowValues) -> Array:
        right = weighted * self.grid_index.fraction
        terms = xp.stack([weighted - right, right], axis=1)
        sums = segment_sum(terms, self.grid_index.node, NODES - 1)
        return matmul(sums[:, 0], self.table[:-1]) + matmul(sums[:, 1], self.table[1:])

    def evaluate(self, coefficients: Array) -> RowValues:
        return self.grid_index.interpolate(matmul(self.table, coefficients), 0)


def _make_bases(sample: Sample, weight: RowValues) -> _Basis:
    columns = list(sample.x)
    if len(columns) <= DEPENDENCE.max_interacting_columns:
        centred = [x - average(x, weight) for x in columns]
        columns += [a * b for a, b in itertools.combinations(centred, 2)]
    return sequential_map(lambda x: _Basis.from_column(x, weight), xp.stack(columns))


def _backfit(
    bases: _Basis, weight: RowValues, y: RowValues, components: Array, penalties: Array
) -> tuple[Array, Array]:
    """Refit each column once, keeping the leading terms that exceed their penalties in sum."""

    def refit_column(residuals: RowValues, item: PyTree) -> tuple[RowValues, PyTree]:
        basis, component, penalty = item
        coefficients = basis.project(weight * (residuals + component))
        term_mask = basis.orders <= xp.argmax(xp.cumsum(coefficients**2 - penalty))
        refitted = basis.evaluate(coefficients * term_mask)
        return residuals + component - refitted, (refitted, term_mask)

    return scan(refit_column, y - components.sum(axis=0), (bases, components, penalties))[1]


class _Moments(NamedTuple):
    """The expectations of the pairs' sums."""

    pairs: Pairs
    weight: RowValues  # sums to the effective sample size
    capped_weight: RowValues
    pair_counts: Float[Array, " classes"]
    null_variances: Float[Array, " classes"]  # of each class's sum, for independent rows
    term_sums: Float[Array, "columns terms classes"]  # they set each coefficient's variance
    absorbed: Float[Array, "columns terms classes"]  # what fitting a term removes from the sums

    @classmethod
    def from_bases(cls, pairs: Pairs, weight: RowValues, bases: _Basis) -> "_Moments":
        capped = pairs.cap_weights(weight)
        rows = [np.interp(bases.orders, _FREQUENCIES, unit) for unit in np.eye(len(_FREQUENCIES))]
        interpolation = np.array(rows, weight.dtype).T

        def sum_terms(ecdf: RowValues) -> list[Array]:
            cosines = xp.cos(np.pi * _FREQUENCIES.astype(ecdf.dtype)[:, None] * ecdf)
            cosines -= (average(cosines, weight) * (_FREQUENCIES > 0))[:, None]
            squares = matmul(cosines * cosines, weight)[:, None] + 1e-6
            sums = pairs.sum_products(cosines * weight)
            absorbed = sums if capped is weight else pairs.sum_products(cosines * capped)
            return [matmul(interpolation, values / squares) for values in (sums, absorbed)]

        counts, squares = pairs.sum_products(xp.stack([capped, capped * capped]))
        counts = xp.where(counts > 1e-4 * weight.sum(), counts, 0)  # the rest is rounding error
        variances = xp.where(counts > 0, 2 * squares, 0)
        return cls(pairs, weight, capped, counts, variances, *sequential_map(sum_terms, bases.ecdf))

    def compute_term_effects(self, correlations: Array) -> Array:
        return xp.maximum(1 + matmul(self.term_sums, correlations), 0.1)

    def find_allowed_terms(self) -> Array:
        """Return a mask of the terms that leave enough rows and shared variation to estimate."""
        products = 2 * self.term_sums[..., 0] * self.absorbed[..., 0]
        absorbed = abs(safe_divide(products, self.null_variances[0]))
        absorbed, column_count = xp.cumsum(absorbed, axis=1) - absorbed[:, :1], len(absorbed)
        order, row_count = np.arange(absorbed.shape[1]), self.weight.sum()
        mask = order * column_count * DEPENDENCE.rows_per_term <= row_count
        mask &= (order < DEPENDENCE.term_count) | (row_count > DEPENDENCE.min_rows_for_double_terms)
        return (absorbed * column_count <= self.pairs.max_absorbed) & mask

    def solve(self, residuals: RowValues, fitted_terms: Array) -> tuple[Array, Array]:
        """Return the correlations and the variance of the noise that leaves such residuals."""
        sums = self.pairs.sum_products((residuals * self.capped_weight)[None])[0]
        squares, row_count = matmul(residuals * residuals, self.weight), self.weight.sum()

        def update(correlations: Array) -> tuple[Array, Array]:
            effects = self.compute_term_effects(correlations) * fitted_terms
            variance = squares / xp.maximum(row_count - effects.sum(), row_count / 4)
            absorbed = (effects[..., None] * self.absorbed).sum(axis=(0, 1)) * (variance > 1e-12)
            correlations = safe_divide(safe_divide(sums, variance) + absorbed, self.pair_counts)
            # The initial monotone sequence estimator of Geyer (1992).
            return xp.clip(-cummax(-correlations), 0, 1), variance

        initial, _ = update(xp.zeros_like(sums))
        errors = xp.sqrt(xp.cumsum(self.null_variances))
        z = safe_divide(xp.cumsum(initial * self.pair_counts), errors).max()
        correlations, variance = update(fori_loop(4, lambda _, old: update(old)[0], initial))
        return correlations * smoothstep(z / DEPENDENCE.half_weight_z - 1), variance

    def compute_local_excess(self, residuals: RowValues, ecdf: RowValues) -> Scalar:
        """Return how much more a cluster's pairs correlate if close in x, less a standard error."""
        pairs, count, weight = self.pairs, DEPENDENCE.zone_count, self.capped_weight
        if not isinstance(pairs, ClusterPairs):
            return 0.0
        zones = xp.minimum(ecdf * count, count - 1).astype("int32")
        local_pairs = ClusterPairs(pairs.labels * count + zones, pairs.label_count * count)
        terms = xp.stack([residuals, xp.ones_like(residuals), weight]) * weight
        sums, counts, squares = local_pairs.sum_products(terms)
        overall = safe_divide(pairs.sum_products(terms[:1])[0], self.pair_counts)
        variance = average(residuals**2, self.weight)
        excess = safe_divide(safe_divide(sums, counts) - overall, variance)
        error = safe_divide(xp.sqrt(2 * abs(squares)), counts, 1)
        return xp.maximum(excess - error, 0) * (self.pair_counts > 0)


def _estimate_min_variance(
    sample: Sample, pairs: Pairs, basis: _Basis, y: RowValues, term_mask: Array
) -> Scalar:
    """Return the variance of the high-frequency coefficients of serial noise, and otherwise zero.

    The full pilot can absorb nearly all of a long moving average, which its residuals then hide.
    """
    if sample.marks.time is None or sample.size < _MIN_SERIES_LENGTH:
        return 0.0
    coefficients = basis.project(sample.kish_weight * y) * term_mask
    valid_mask = (sample.weight > 0).astype(y.dtype)
    residuals = (y - basis.evaluate(coefficients)) * valid_mask
    sums, counts = pairs.sum_by_label(xp.stack([residuals, valid_mask]))
    z = compute_serial_z(safe_divide(sums, counts), xp.sign(counts))
    orders = basis.orders
    mask = term_mask & (orders >= DEPENDENCE.scale_term_count) & (orders < DEPENDENCE.term_count)
    median = xp.sort(xp.where(mask, coefficients**2, xp.inf))[mask.sum() // 2]
    variance = xp.where(mask.any(), median / _MEDIAN_CHI_SQUARE, 0)
    return variance * smoothstep(z - DEPENDENCE.serial_z)


def _standardize(basis: _Basis, weight: RowValues, residuals: RowValues) -> RowValues:
    terms = basis.project(weight * abs(residuals)) * (basis.orders < DEPENDENCE.scale_term_count)
    scale = xp.maximum(basis.evaluate(terms), average(abs(residuals), weight) / 5)
    limit = DEPENDENCE.residual_clip
    return xp.clip(safe_divide(residuals, scale), -limit, limit)


@numpy_or_jit
def _estimate(sample: Sample) -> tuple[Dependence, RowValues]:
    weight, y, pairs = sample.kish_weight, compress_response(sample), make_pairs(sample.marks)
    if not isinstance(pairs, ClusterPairs):
        y -= find_signal(sample).values
    bases = _make_bases(sample, weight)
    moments, first_basis = _Moments.from_bases(pairs, weight, bases), tree_take(bases, 0)
    allowed_mask, zeros = moments.find_allowed_terms(), xp.zeros_like(bases.ecdf)
    # Every column has the constant term, which counts only for the first.
    norms = bases.norms * ((bases.orders > 0) | (np.arange(len(zeros)) == 0)[:, None])
    min_variance = _estimate_min_variance(sample, pairs, first_basis, y, allowed_mask[0])

    def refit_pilot(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        penalties = xp.where(allowed_mask, state[2], xp.inf)
        components, term_mask = _backfit(bases, weight, y, state[0], penalties)
        correlations, variance = moments.solve(y - components.sum(axis=0), norms * term_mask)
        variances = xp.maximum(variance * moments.compute_term_effects(correlations), min_variance)
        return components, term_mask, DEPENDENCE.term_penalty * variances * norms

    initial = zeros, allowed_mask, xp.zeros_like(norms)
    components, term_mask, _ = fori_loop(DEPENDENCE.round_count, refit_pilot, initial)
    z = _standardize(first_basis, weight, y - components.sum(axis=0))

    def correlate(feature: RowValues) -> Array:
        penalties = xp.where(term_mask, -1, xp.inf).astype(y.dtype)  # they select the same terms
        feature -= _backfit(bases, weight, feature, zeros, penalties)[0].sum(axis=0)
        correlations = moments.solve(feature, norms * term_mask)[0]
        return xp.minimum(correlations + moments.compute_local_excess(feature, bases.ecdf[0]), 1)

    features = [z, z > 0, z < -DEPENDENCE.tail_threshold, z > DEPENDENCE.tail_threshold, abs(z)]
    features += [] if sample.marks.event is None else [sample.marks.event]
    stacked = xp.stack(features).astype(y.dtype)
    linear, median, low, high, magnitude, *of_events = sequential_map(correlate, stacked)
    correlations = xp.stack([linear, xp.maximum(median, (low + high) / 2)])
    correlations = xp.maximum(correlations, of_events[0]) if of_events else correlations
    maximum = correlations.max(axis=0)
    correlations = xp.concatenate([correlations, xp.maximum(magnitude, correlations[1])[None]])
    unit_count = pairs.count_independent_units(moments.capped_weight, maximum)
    # A term that is constant within each unit uses up one unit.
    sums = moments.term_sums
    constancy = safe_divide(sums[..., 0], sums[0, 0, 0], 1) * norms * term_mask
    used_count = xp.clip(xp.square(constancy).sum(), 1, xp.maximum(unit_count / 2, 1))
    local_sums = sums[: len(sample.x), _LOCAL_TERMS].mean(axis=1)
    local_effects = xp.maximum(1 + matmul(local_sums, correlations.T), 1)
    degrees_of_freedom = xp.maximum(unit_count - used_count, 0)
    max_lag = pairs.find_max_lag(maximum)
    return Dependence(correlations, local_effects, degrees_of_freedom, max_lag), z


def estimate_dependence(sample: Sample) -> tuple[Dependence, RowValues]:
    """Also return the pilot's standardised residuals. Neither result has a derivative."""
    dependence, residuals = _estimate(stop_gradient(sample))
    return jax.tree.map(sample.cast, dependence)._replace(max_lag=dependence.max_lag), residuals
