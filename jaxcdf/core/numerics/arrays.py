"""Array primitives for both backends, each in its fastest form."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from .backend import is_numpy_active, is_traced, numpy_if_concrete, xp
from .control_flow import fori_loop, scan
from .device import get_device_config
from .types import AnyArray, RowIndices, RowMask, RowValues, Scalar

BLOCK = 32


def matmul(left: AnyArray, right: AnyArray) -> Array:
    """Multiply matrices without a GPU's rounding to TF32."""
    if is_numpy_active():
        return xp.matmul(left, right)
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def take(values: Array, index: AnyArray) -> Array:
    """Return `values[index]` for indices that are in range and not negative."""
    if is_numpy_active():
        return values.take(index, axis=0)
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def set_at(values: AnyArray, index: Any, update: Scalar) -> Any:
    """Return `values.at[index].set(update)`."""
    if is_traced(values, index, update):
        return jnp.asarray(values).at[index].set(update)
    copy = np.array(values)
    copy[index] = update
    return copy


def invert_permutation(order: AnyArray) -> Any:
    return set_at(order, order, np.arange(len(order), dtype=order.dtype))


def lexsort(key: RowValues, *tie_breakers: AnyArray) -> RowIndices:
    """Return the order by `key`, with ties ordered by the last of `tie_breakers` first."""
    if is_numpy_active():
        order = xp.argsort(key)  # ten times faster than a sort on several keys
        ordered = key[order]
        if not ((ordered[1:] == ordered[:-1]) & (ordered[1:] < np.inf)).any():
            return xp.r_[order[ordered < np.inf], xp.flatnonzero(~(key < np.inf))].astype("int32")
    return xp.lexsort((*tie_breakers, key)).astype("int32")


def get_nonzero_superset(values: Array) -> np.ndarray:
    """Return indices that include every nonzero value. JAX's static shapes need all indices."""
    return np.flatnonzero(values) if is_numpy_active() else np.arange(len(values))


def safe_divide(numerator: Scalar, denominator: Scalar, default: float = 0.0) -> Array:
    """Divide where `denominator` is positive, and return `default` with finite gradients else."""
    mask = denominator > 0
    if is_numpy_active() and (mask is np.True_ or np.count_nonzero(mask) == np.size(mask)):
        return xp.divide(numerator, denominator)
    return xp.where(mask, numerator / xp.where(mask, denominator, 1), default)


def split_blocks(values: Array) -> Array:
    """Reshape a vector into rows of `BLOCK` entries, padded with zeros."""
    return jnp.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)


def blocked_cumsum(values: Array) -> Array:
    """`cumsum` of a vector by triangular matrix products, several times faster on a CPU."""
    size = len(values)
    if size <= 4 * BLOCK:
        return matmul(values, np.triu(np.ones((size, size), values.dtype)))
    within = matmul(split_blocks(values), np.triu(np.ones((BLOCK, BLOCK), values.dtype)))
    offsets = jnp.pad(blocked_cumsum(within[:-1, -1]), (1, 0))
    return (within + offsets[:, None]).ravel()[:size]


def _is_loop_faster(values: Array) -> bool:
    """Return whether a loop over a vector, which `vmap` widens, beats XLA's cumulative ops."""
    is_short = values.ndim == 1 and len(values) <= 4 * BLOCK
    return is_short and get_device_config().prefers_loops


def _accumulate(combine: Callable[[Array, Array], Array], values: Array, initial: float) -> Array:
    def accumulate_one(total: Array, value: Array) -> tuple[Array, Array]:
        return (combine(total, value),) * 2

    return scan(accumulate_one, jnp.full_like(values[0], initial), values)[1]


def cumsum(values: Array) -> Array:
    return _accumulate(jnp.add, values, 0) if _is_loop_faster(values) else blocked_cumsum(values)


def cummax(values: Array, axis: int = 0) -> Array:
    if is_numpy_active():
        return xp.maximum.accumulate(values, axis=axis)
    if _is_loop_faster(values):
        return _accumulate(jnp.maximum, values, -jnp.inf)
    return lax.cummax(values, axis)


def reverse_cummin(values: Array) -> Array:
    """Return the minimum of each entry and all later ones along the first axis."""
    return -cummax(-values[::-1])[::-1]


def _blocked_segment_cumsum(values: Array, is_start: Array) -> Array:
    padded = jnp.pad(values, ((0, -len(values) % BLOCK), (0, 0)))
    blocks, index = padded.reshape(-1, BLOCK, values.shape[1]), np.arange(BLOCK, dtype="int32")
    is_earlier = index <= index[:, None]
    start = jnp.where(split_blocks(is_start)[:, None] & is_earlier, index, -1).max(axis=2)
    sums = matmul((is_earlier & (index >= start[..., None])).astype(values.dtype), blocks)
    if len(blocks) > 1:
        offsets = _blocked_segment_cumsum(sums[:-1, -1], start[:-1, -1] >= 0)
        sums += jnp.where(start[..., None] < 0, jnp.pad(offsets, ((1, 0), (0, 0)))[:, None], 0)
    return sums.reshape(-1, values.shape[1])[: len(values)]


def segment_cumsum(values: Float[Array, "rows terms"], is_start: RowMask) -> Array:
    """Return cumulative sums over the rows that restart wherever `is_start` is set."""
    if not get_device_config().prefers_loops:
        return _blocked_segment_cumsum(values, is_start)

    def add_row(previous: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (row[0] + jnp.where(row[1], 0, previous),) * 2

    return scan(add_row, jnp.zeros_like(values[0]), (values, is_start))[1]


def integer_cumsum(values: Array) -> Array:
    if not get_device_config().prefers_loops:
        return jnp.cumsum(values, dtype=values.dtype)
    return segment_cumsum(values[:, None], jnp.zeros(len(values), bool))[:, 0]


def widen_interval(interval: tuple[Array, Array], lowers: Array, uppers: Array) -> PyTree:
    """Return the hull of an interval and a batch of intervals."""

    def include(hull: PyTree, other: PyTree) -> tuple[PyTree, None]:
        return (jnp.minimum(hull[0], other[0]), jnp.maximum(hull[1], other[1])), None

    if get_device_config().prefers_loops:  # ten times faster than `min` over the leading axis
        return scan(include, interval, (lowers, uppers), unroll=10)[0]
    return include(interval, (lowers.min(axis=0), uppers.max(axis=0)))[0]


def bisect(predicate: Callable[[Array], Array], size: int, shape: tuple[int, ...] = ()) -> Array:
    """Return the first index in [0, size) at which a monotone predicate holds, or `size`."""
    bit_count = size.bit_length()

    def set_bit(step: Array, index: Array) -> Array:
        candidate = index + (1 << (bit_count - 1 - step)).astype(index.dtype)
        is_past = (candidate > size) | predicate(xp.minimum(candidate, size) - 1)
        return xp.where(is_past, index, candidate)

    return fori_loop(bit_count, set_bit, xp.zeros(shape, "int32"))


def searchsorted(ordered: Array, values: Array, side: Literal["left", "right"] = "right") -> Array:
    """Unlike NumPy's, by default this counts the entries that are at most each value."""
    if is_numpy_active():
        return xp.searchsorted(ordered, values, side)
    compare = jnp.greater if side == "right" else jnp.greater_equal
    return bisect(lambda k: compare(take(ordered, k), values), len(ordered), values.shape)


def compute_ecdf(values: RowValues, valid_mask: RowMask) -> RowValues:
    """Return the fraction of the valid values that are at most each value."""
    ordered = xp.sort(xp.where(valid_mask, values, xp.inf))
    return (searchsorted(ordered, values) / valid_mask.sum()).astype(values.dtype)


def compute_mid_ranks(values: RowValues, valid_mask: RowMask) -> RowValues:
    """Return each value's rank among the valid values, in [0, 1], with ties at their mean."""
    return (compute_ecdf(values, valid_mask) + 1 - compute_ecdf(-values, valid_mask)) / 2


@numpy_if_concrete
def get_previous_float(t: Array) -> Array:
    precision = np.finfo(t.dtype)
    return t - xp.maximum(abs(t) * precision.eps, precision.tiny**0.5)


def standardize(values: Array, weight: RowValues) -> Array:
    """Along the last axis. An entry of weight zero becomes zero."""
    centred = xp.where(weight > 0, values - average(values, weight)[..., None], 0)
    return safe_divide(centred, xp.sqrt(average(centred**2, weight))[..., None])


def softmax(values: Array) -> Array:
    weights = xp.exp(values - values.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def average(values: Array, weights: Array) -> Array:
    """Return the weighted mean along the last axis, or zero if the weights sum to zero."""
    if is_numpy_active() and weights.ndim == 1 and values.shape[-1:] == weights.shape:
        return safe_divide(values @ weights, weights.sum())
    return safe_divide((values * weights).sum(axis=-1), weights.sum(axis=-1))


def soft_clip(values: Array, limit: Scalar) -> Array:
    return xp.tanh(values / limit) * limit


def smoothstep(values: Array) -> Array:
    """Rise from zero at -1 to one at 1, with a continuous derivative."""
    fraction = xp.clip((values + 1) / 2, 0, 1)
    return fraction * fraction * (3 - 2 * fraction)


def segment_sum(values: Array, segment_ids: AnyArray, segment_count: int) -> Array:
    if is_numpy_active() and values.ndim == 1:
        return xp.bincount(segment_ids, values, segment_count)
    if is_numpy_active():
        columns = values.reshape(len(segment_ids), -1).T
        sums = [xp.bincount(segment_ids, column, segment_count) for column in columns]
        return xp.stack(sums, axis=1).reshape(segment_count, *values.shape[1:])
    zeros = jnp.zeros((segment_count, *values.shape[1:]), values.dtype)
    return zeros.at[segment_ids].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def bound_segment_count(segment_ids: RowIndices) -> int:
    """Return an upper bound on the number of segments, which is exact in NumPy."""
    return int(segment_ids.max()) + 1 if is_numpy_active() else len(segment_ids)


def bound_prefix_length(mask: Array) -> int:
    """Return the length of a prefix that holds every true entry, which is short in NumPy."""
    return int(np.flatnonzero(mask).max(initial=0)) + 1 if is_numpy_active() else len(mask)


def hash_integers(values: AnyArray) -> Any:
    """Return 32 pseudorandom bits for each integer."""
    hashes = values.astype("uint32") + np.uint32(1)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        hashes = hashes * np.uint32(factor)
        hashes ^= hashes >> 15
    return hashes


def round_up_size(size: int, sizes_per_octave: int, min_size: int) -> int:
    """Round up to one of a few sizes, so that similar jobs share a compiled program."""
    if size <= min_size:
        return min_size
    step = max(min_size // 2, (1 << ((size - 1).bit_length() - 1)) // sizes_per_octave, 1)
    return -(-size // step) * step


def pad_edge(values: np.ndarray, size: int) -> np.ndarray:
    """Repeat the last entry, which changes neither an estimate nor a joint band."""
    return values[np.minimum(np.arange(size), len(values) - 1)]
