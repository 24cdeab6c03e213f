"""The criterion's terms by a sweep in order of y: O(n) time per row, for any kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcdf.core.censoring import compute_survival_factor, get_min_at_risk
from jaxcdf.core.numerics import polynomial
from jaxcdf.core.numerics.arrays import take
from jaxcdf.core.numerics.control_flow import (
    fold_prefix,
    get_parallel_loop_count,
    pack_pairs,
    unpack_pairs,
)
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.numerics.types import Scalar
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.local_polynomial import Smoother, widen_bandwidths

_STATE_ARRAY_COUNT = 2


class _Row(NamedTuple):
    x: Array
    weight: Array
    tie_weight: Array
    rank: Array
    group: Array
    y: Array
    event: Array


def _fold_rows(
    add_row: Callable[[Any, _Row], Any], initial: Any, sample: Sample, lane_count: int
) -> list[Array]:
    """Fold the rows in order of y, enough per step that XLA fuses them into one wide loop.

    The rows are split into lanes, which run in parallel along the first axis of the state.
    """
    step_count = -(-sample.size // (lane_count * get_device_config().sweep_unroll))
    unroll, marks = -(-sample.size // (lane_count * step_count)), sample.marks
    rank = jnp.arange(sample.size)
    fields = [sample.x[0], sample.weight, sample.tie_weight, rank]
    if not marks.is_iid:  # the rank is the placeholder of an absent field
        fields += [rank if a is None else a for a in (marks.group, sample.y, marks.event)]
    rows = jnp.stack(fields, axis=1, dtype=sample.y.dtype)
    padding = rows[-1].at[1:].set(0).at[3:5].set(-1)
    rows = jnp.concatenate([rows, jnp.tile(padding, (-sample.size % (lane_count * unroll), 1))])

    @jax.jit  # traced once, not once for each unrolled row
    def add_fields(state: list[Array], row: Array) -> list[Array]:
        return add_row(state, _Row(*row, *[row[3]] * (len(_Row._fields) - len(row))))

    def add_block(packed: list[Array], block: Array) -> list[Array]:
        state = unpack_pairs(packed)
        for index in range(unroll):
            state = add_fields(state, lax.index_in_dim(block, index, keepdims=False))
        return pack_pairs(*state)

    blocks = rows.reshape(lane_count, -1, unroll, len(fields), 1)
    blocks, count = jnp.moveaxis(blocks, 0, -2), sample.valid_indices[-1] // unroll + 1
    return unpack_pairs(fold_prefix(add_block, pack_pairs(*initial), blocks, count))


def compute_sweep_errors(sample: Sample, smoother: Smoother, rows: Array) -> Array:
    """For each i of `rows`, sum weight_j (1{Y_i <= Y_j} - F_-i(Y_j | X_i))² over j != i."""
    x, weight, marks = take(sample.x[0], rows), take(sample.weight, rows), sample.marks
    rank, tie_end = rows.astype(x.dtype), take(sample.tie_end, rows).astype(x.dtype)
    group = rank if marks.group is None else take(marks.group, rows).astype(x.dtype)
    h = widen_bandwidths(sample, smoother, x, extra=1)
    standardize = smoother.kernel.standardiser(h)
    # Powers are taken about the nearest neighbour: a window of one distinct x then has exactly
    # zero variance, and a narrow one loses nothing to cancellation.
    origin, scale = take(sample.nearest_x, rows), 1 / h if smoother.degree > 1 else 1
    nearest = lax.stop_gradient(standardize(origin - x))

    def compute_kernel(row: _Row) -> Array:
        return smoother.kernel.relative(standardize(row.x - x), nearest) * row.weight

    def add_moments(moments: list[Array], row: _Row) -> list[Array]:
        term = jnp.where(smoother.are_dependent(group, row.group), 0, compute_kernel(row))
        updated = []
        for moment in moments:
            updated.append(moment + term)
            term *= (row.x - origin) * scale
        return updated

    max_lanes = -(-sample.size // get_device_config().sweep_unroll) if marks.event is None else 1
    lane_count = get_parallel_loop_count(_STATE_ARRAY_COUNT * len(rows), max_lanes)
    fold = functools.partial(_fold_rows, sample=sample, lane_count=lane_count)
    zero = jnp.tile(jnp.zeros_like(x * h), (lane_count, 1))
    moments = [lanes.sum(axis=0) for lanes in fold(add_moments, [zero] * (2 * smoother.degree + 1))]
    target = polynomial.list_monomials([(x - origin) * scale], smoother.degree, jnp.ones_like(x))
    coefficients, pivots = polynomial.solve(polynomial.make_hankel(moments), target)

    def compute_local_weight(row: _Row, if_left_out: Scalar) -> Array:
        value = compute_kernel(row) * polynomial.evaluate(coefficients, (row.x - origin) * scale)
        return jnp.where(smoother.are_dependent(group, row.group), if_left_out, value)

    def get_threshold_weight(row: _Row) -> Array:
        return jnp.where(tie_end == row.rank, row.tie_weight - weight, row.tie_weight)

    def add_residual(state: tuple[Array, Array], row: _Row) -> tuple[Array, Array]:
        indicator_step = -1 if marks.group is None else jnp.where(rank == row.rank, -1, zero)
        residual = state[0] + compute_local_weight(row, indicator_step)
        return residual, state[1] + get_threshold_weight(row) * residual * residual

    def add_censored(state: tuple[Array, Array, Array], row: _Row) -> tuple[Array, Array, Array]:
        at_risk, survival, total = state
        remaining = at_risk - compute_local_weight(row, 0)
        remaining = jnp.where(jnp.minimum(at_risk, remaining) > get_min_at_risk(x), remaining, 0)
        survival *= compute_survival_factor(at_risk, remaining, row.event)
        residual = jnp.minimum(survival, 1) - (row.rank < rank)
        total += jnp.where(row.y < horizon, get_threshold_weight(row), 0) * residual**2
        return remaining, survival, total

    if marks.horizon is None:
        initial = zero
        if lane_count > 1:  # each lane starts from the sum over the earlier lanes
            increments = fold(add_residual, (zero, zero))[0]
            initial = jnp.cumsum(increments, axis=0) - increments
        errors = fold(add_residual, (initial, zero))[-1].sum(axis=0)
    else:
        horizon = take(marks.horizon, rows)
        errors = fold(add_censored, (zero + 1, zero + 1, zero))[-1][0]
    return jnp.where(pivots[0] > 0, errors, take(sample.empty_window_error, rows))
