"""The criterion's terms in O(n log n), for kernels that are polynomials on their support.

Inside row i's window, the weight of row k is P_i · φ_k, where φ_k holds the powers of X_k. With c_k
the fraction of responses at or above Y_k, the squared residuals sum to a quadratic form in P_i and
M = Σ_k Σ_l φ_k φ_l' min(c_k, c_l). As the window slides, each row enters M once and leaves it
once. docs/method.md has the derivation.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcdf.core.numerics import polynomial
from jaxcdf.core.numerics.arrays import (
    bisect,
    integer_cumsum,
    invert_permutation,
    safe_divide,
    searchsorted,
    segment_cumsum,
    take,
)
from jaxcdf.core.numerics.control_flow import fori_loop, get_parallel_loop_count, scan, while_loop
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.numerics.types import RowIndices, RowMask, RowValues
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.local_polynomial import Smoother, widen_bandwidths

from .sweep import compute_sweep_errors

_ARRAYS_PER_PARTITION = 4


class _RangeSums(NamedTuple):
    """Sums for row k with the bounds (a, b, c, d). `tail` decreases as the rank increases."""

    before: Array  # Σ values_l min(tail_k, tail_l) over l in [a, k)
    after: Array  # the same over [k, b)
    above: Array  # Σ values_l tail_l over l in [c, d) of higher rank
    not_above: Array  # Σ values_l over the rest of [c, d)


def _compute_range_sums(
    values: Array, tail: RowValues, rank: RowIndices, start: RowIndices, bounds: tuple[Array, ...]
) -> _RangeSums:
    """Sum over ranges of x, split at each row's own y, in the log n passes of a wavelet matrix.

    Each pass partitions the rows stably by one bit of their rank. A range stays contiguous among
    the rows that share its owner's bits so far, and the rows that leave it are all above the owner
    or all below. Row k's bounds lie in the segment from `start[k]`, whose size sets the rounding.
    """
    # A sentinel row of zeros stays last, and replaces every sum that is not to be added: plain
    # gathers are several times faster than masked ones.
    sentinel = len(rank)
    bit_count, index = max(1, (sentinel - 1).bit_length()), jnp.arange(sentinel + 1, dtype="int32")
    values, tail = jnp.pad(values, ((0, 1), (0, 0))), jnp.pad(tail, (0, 1))
    rank = jnp.pad(rank, (0, 1), constant_values=2**bit_count - 1)

    def add_ranges(totals: Any, sums: Array, ends: Any, is_lower: Array, tail: Array) -> _RangeSums:
        """Add the rows between `ends`, which are all lower than their owner or all higher."""
        a, b, c, d, k = (jnp.where(end > ends[0], end - 1, sentinel) for end in ends[1:])
        spans = [(a, k), (k, b)]
        for mask in (~is_lower, is_lower):
            spans.append((jnp.where(mask, c, sentinel), jnp.where(mask, d, sentinel)))
        spans, factor = lax.optimization_barrier((spans, jnp.where(is_lower, tail, 1)[:, None]))
        terms = zip(totals, spans, (factor, factor, 1, 1), strict=True)
        return _RangeSums(*(t + f * (take(sums, j) - take(sums, i)) for t, (i, j), f in terms))

    def partition(step: Array, state: PyTree) -> PyTree:
        origin, rank, tail, values, ends, totals = state
        bits = (rank >> (bit_count - 1 - step).astype(rank.dtype)) & 1
        one_counts = jnp.pad(integer_cumsum(bits), (1, 0))
        first_one = sentinel + 1 - one_counts[-1]

        def move_index(old: Array, is_one: Array) -> Array:
            count = take(one_counts, old)
            return jnp.where(is_one, first_one + count, old - count)

        source, is_one = invert_permutation(move_index(index, bits == 1)), index >= first_one
        origin, rank, tail, values, *ends = (
            take(field, source) for field in (origin, rank, tail, values, *ends)
        )
        staying = [move_index(end, is_one) for end in ends]
        leaving = [move_index(end, ~is_one) for end in (*ends, source)]
        sums = segment_cumsum(values * jnp.where(is_one, tail, 1)[:, None], staying[0] == index)
        totals = add_ranges([take(total, source) for total in totals], sums, leaving, is_one, tail)
        return origin, rank, tail, values, staying, totals

    ends = [jnp.pad(end, (0, 1), constant_values=sentinel) for end in (start, *bounds)]
    initial = index, rank, tail, values, ends, _RangeSums(*[jnp.zeros_like(values)] * 4)
    origin, _, tail, values, ends, totals = fori_loop(bit_count, partition, initial)
    tied_sums = segment_cumsum(values, ends[0] == index)  # the remaining rows tie with their owner
    totals = add_ranges(totals, tied_sums, [*ends, index], index >= 0, tail)
    inverse = invert_permutation(origin)[:sentinel]
    return _RangeSums(*(take(total, inverse) for total in totals))


class _Windows(NamedTuple):
    """The rows in order of x, with their windows [low, high)."""

    x: RowValues
    weight: RowValues
    rank: RowIndices
    tail: RowValues  # c
    inverse_h: RowValues
    low: RowIndices
    high: RowIndices
    low_on_entry: RowIndices  # the window's lower end when the row enters it
    high_on_exit: RowIndices
    distinct_count: RowIndices  # of x among the other rows of the window
    exact_mask: RowMask  # false where the window was altered to keep the ends monotone
    empty_mask: RowMask


def _find_windows(sample: Sample, smoother: Smoother) -> _Windows:
    size, index = sample.size, jnp.arange(sample.size, dtype=jnp.int32)
    fields = sample.x[0], sample.weight, sample.tie_end, sample.upper_tail, sample.nearest_x
    x, weight, rank, tail, nearest_x = (take(field, sample.x_order) for field in fields)
    h = jnp.broadcast_to(widen_bandwidths(sample, smoother, x, extra=1), x.shape)
    standardize, valid_mask = smoother.kernel.standardiser(lax.stop_gradient(h)), index < sample.n
    # Where h is the spacing of a lattice, rounding leaves tiny weights at the window's edge. They
    # change nothing, but would fail every row's error bound.
    edge = 1 - (smoother.kernel.power != 0) * (1e-12 if x.dtype == jnp.float64 else 1e-5)

    def is_inside(other: Array) -> Array:
        return (other < sample.n) & (jnp.abs(standardize(take(x, other) - x)) <= edge)

    def count_at_most(bound: Array) -> Array:
        return jnp.cumsum(jnp.bincount(bound, length=size), dtype=jnp.int32)

    low = bisect(lambda k: (k >= index) | (valid_mask & is_inside(k)), size, x.shape)
    high = bisect(lambda k: (k > index) & ~is_inside(k), size, x.shape)
    exact_mask = valid_mask
    if smoother.neighbours is not None:
        monotone = lax.cummax(low), lax.cummax(high)
        exact_mask = valid_mask & (monotone[0] == low) & (monotone[1] == high)
        low, high = monotone
    is_new_value = (index == 0) | ~valid_mask | (x != jnp.roll(x, 1))
    value_count = jnp.cumsum(is_new_value, dtype=jnp.int32)
    is_unique = is_new_value & jnp.roll(is_new_value, -1)
    distinct_count = take(value_count, high - 1) - take(value_count, low) + 1 - is_unique
    ends = low, high, take(low, count_at_most(high)), take(high, count_at_most(low) - 1)
    empty_mask = smoother.kernel.shape(standardize(nearest_x - x)) == 0
    return _Windows(x, weight, rank, tail, 1 / h, *ends, distinct_count, exact_mask, empty_mask)


def _partition_rows(windows: _Windows, partition: Array, count: int) -> tuple[Array, Array]:
    """Return each row's segment [start, end). Each window is inside one in some partition."""
    size = len(windows.x)
    index = jnp.arange(size, dtype=jnp.int32)
    steps = jnp.clip(jnp.diff(windows.x, prepend=windows.x[:1]) * windows.inverse_h, 0, 2)
    width = 2.02 * count / (count - 1)
    segment = jnp.floor(jnp.cumsum(lax.stop_gradient(steps)) / width + partition / count)
    # A boundary that no window crosses gives each isolated cluster its own centre and scale.
    is_uncrossed = (windows.low == index) & (jnp.roll(windows.high, 1) == index)
    is_start = (index == 0) | (segment != jnp.roll(segment, 1)) | is_uncrossed
    start = lax.cummax(jnp.where(is_start, index, 0))
    return start, lax.cummin(jnp.where(jnp.roll(is_start, -1), index + 1, size), reverse=True)


def _compute_segment_errors(
    windows: _Windows, start: RowIndices, end: RowIndices, smoother: Smoother
) -> tuple[RowValues, RowValues]:
    """Return each row's term, and its condition number."""
    power, degree = smoother.kernel.power or 0, smoother.degree
    term_count, is_start = 2 * power + degree + 1, start == jnp.arange(len(start), dtype=jnp.int32)
    low, low_on_entry = jnp.maximum(windows.low, start), jnp.maximum(windows.low_on_entry, start)
    high, high_on_exit = jnp.minimum(windows.high, end), jnp.minimum(windows.high_on_exit, end)

    def sum_before_window(sums: Array) -> Array:
        return jnp.where((low > start)[:, None], take(sums, jnp.maximum(low - 1, 0)), 0)

    left = take(windows.x, start)
    half_width = (take(windows.x, end - 1) - left) / 2
    z = safe_divide(windows.x - left - half_width, half_width)
    one = jnp.ones_like(z)
    powers = jnp.stack(polynomial.list_monomials([z], term_count + degree - 1, one), axis=1)
    powers *= windows.weight[:, None]
    phi, tail = powers[:, :term_count], windows.tail[:, None]
    power_sums = segment_cumsum(powers, is_start)
    window_sums = take(power_sums, high - 1) - sum_before_window(power_sums) - powers

    scale, kernel = jnp.square(half_width * windows.inverse_h), [one]
    for _ in range(power):
        kernel = polynomial.multiply(kernel, [1 - scale * z * z, 2 * scale * z, -scale])
    moments = [
        jnp.asarray(sum(c * window_sums[:, j + k] for k, c in enumerate(kernel)))
        for j in range(2 * degree + 1)
    ]
    gram, target = polynomial.make_hankel(moments), polynomial.list_monomials([z], degree, one)
    coefficients, pivots = polynomial.solve(gram, target, windows.distinct_count)
    p = jnp.stack(polynomial.multiply(kernel, coefficients), axis=1)

    bounds = low_on_entry, high_on_exit, low, high
    ranges = _compute_range_sums(phi, windows.tail, windows.rank, start, bounds)
    changes = jnp.hstack([2 * ranges.before + tail * phi, 2 * ranges.after - tail * phi])

    def add_matrix_row(form: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        sums = segment_cumsum(columns[0][:, None] * changes, is_start)
        matrix_row = take(sums, high - 1)[:, :term_count] - sum_before_window(sums)[:, term_count:]
        return form + columns[1] * (matrix_row * p).sum(axis=1), None

    form, _ = scan(add_matrix_row, 0 * one, (phi.T, p.T))
    diagonal = 1 + (p * phi).sum(axis=1)  # subtracting it makes the row's own weight -1
    cross = (p * (ranges.above + tail * ranges.not_above)).sum(axis=1)
    total = (form - 2 * diagonal * cross + diagonal**2 * windows.tail) * windows.weight.sum()
    errors = total - windows.weight * jnp.square((p * ranges.not_above).sum(axis=1) - diagonal)

    mass = take(power_sums[:, 0], end - 1)
    condition = jnp.square(mass * jnp.abs(p).sum(axis=1))
    for term, pivot in enumerate(pivots):
        cancellation = safe_divide(mass * sum(map(jnp.abs, kernel)), pivot, jnp.inf)
        condition += jnp.where(term < windows.distinct_count, cancellation, 0)
    is_contained = (low == windows.low) & (high == windows.high)
    is_valid = windows.exact_mask & (windows.distinct_count > 0) & is_contained
    return errors, lax.stop_gradient(jnp.where(is_valid, condition, jnp.inf))


def compute_rank_sum_errors(sample: Sample, smoother: Smoother, row_mask: RowMask) -> RowValues:
    """Return the terms of `compute_sweep_errors` in `row_mask`, sweeping ill-conditioned rows."""
    windows, dtype = _find_windows(sample, smoother), sample.x.dtype
    is_float32 = dtype != jnp.float64
    partition_count = 4 if is_float32 or smoother.neighbours is not None else 2
    # Rounding errors average out over the rows, so each may be larger in a larger sample.
    max_condition = (1e-3 if is_float32 else 1e-10) * math.sqrt(sample.size) / jnp.finfo(dtype).eps
    required_mask = take(row_mask, sample.x_order) & ~windows.empty_mask
    batch_size = get_parallel_loop_count(_ARRAYS_PER_PARTITION * sample.size, partition_count)

    def compute_errors(partition: Array) -> tuple[Array, Array]:
        segments = _partition_rows(windows, partition, partition_count)
        return _compute_segment_errors(windows, *segments, smoother)

    def try_partitions(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, best_errors, min_condition = state
        if batch_size == 1:
            results = [compute_errors(first)]
        else:
            batch = jax.vmap(compute_errors)(first + jnp.arange(batch_size, dtype=dtype))
            results = list(zip(*batch, strict=True))
        for errors, condition in results:
            best_errors = jnp.where(condition < min_condition, errors, best_errors)
            min_condition = jnp.fmin(condition, min_condition)
        return first + batch_size, best_errors, min_condition

    def is_incomplete(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < partition_count) & (required_mask & (state[2] > max_condition)).any()

    initial = jnp.zeros((), dtype), jnp.zeros_like(windows.x), jnp.full_like(windows.x, jnp.inf)
    if batch_size == partition_count:
        _, errors, condition = try_partitions(initial)
    else:
        _, errors, condition = while_loop(is_incomplete, try_partitions, initial)
    inverse = invert_permutation(sample.x_order)
    errors = take(errors, inverse)
    errors = jnp.where(take(windows.empty_mask, inverse), sample.empty_window_error, errors)
    fallback_mask = take(required_mask & (condition > max_condition), inverse)
    counts, width = jnp.cumsum(fallback_mask, dtype=jnp.int32), get_device_config().fallback_rows

    def sweep_batch(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, errors = state
        ranks = jnp.minimum(start + jnp.arange(width, dtype=jnp.int32), counts[-1] - 1)
        rows = searchsorted(counts, ranks)
        return start + width, errors.at[rows].set(compute_sweep_errors(sample, smoother, rows))

    return while_loop(lambda state: state[0] < counts[-1], sweep_batch, (0 * counts[0], errors))[1]
