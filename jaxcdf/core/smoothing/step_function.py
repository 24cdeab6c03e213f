"""The step function that one vector of weights defines on the sorted responses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcdf.core.numerics.arrays import (
    BLOCK,
    cummax,
    cumsum,
    searchsorted,
    segment_sum,
    split_blocks,
    take,
)
from jaxcdf.core.numerics.types import RowMask, RowValues
from jaxcdf.core.sample import Sample

_MAX_BLOCK_SEARCHES = 64


def _get_tolerance(values: Array) -> float:
    """Rounding in a cumulative sum must not decide whether it has reached 1/2, or 1."""
    return (256 if values.dtype == jnp.float64 else 8) * float(jnp.finfo(values.dtype).eps)


def relax_level(level: Array) -> Array:
    """Lower a probability by the rounding error of a cumulative sum."""
    return level * (1 - _get_tolerance(level))


def _take_after(count: Array, cumulative: Array, initial: float = 0) -> Array:
    """Return a cumulative quantity after `count` entries, or `initial` if `count` is zero."""
    return jnp.where(count > 0, take(cumulative, jnp.maximum(count - 1, 0)), initial)


def _compute_prefix_max(values: Array, count: Array, initial: float) -> Array:
    """Return the maximum of `initial` and the first `count` values."""
    if count.size * 4 > len(values):
        return _take_after(count, cummax(values), initial)
    # For few queries, block maxima and then one block each beat a full cumulative maximum.
    blocks = split_blocks(values)
    block = jnp.minimum(count // BLOCK, len(blocks) - 1)
    in_prefix = jnp.arange(BLOCK) < (count - block * BLOCK)[..., None]
    within = jnp.where(in_prefix, take(blocks, block), initial).max(axis=-1)
    return jnp.maximum(_take_after(block, lax.cummax(blocks.max(axis=1)), initial), within)


@jax.custom_jvp
def _use_raw_gradient(monotone: Array, raw: Array) -> Array:
    """Return `monotone`, with the gradient of `raw` wherever the two are equal.

    A row of weight zero ties with the previous row, and a maximum would split their gradient.
    """
    return monotone


@_use_raw_gradient.defjvp
def _select_tangent(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    monotone, raw = primals
    is_equal = abs(raw - monotone) <= _get_tolerance(raw)
    return monotone, jnp.where(is_equal, tangents[1], tangents[0])


def _sum_over_ties(support: RowValues, values: RowValues) -> RowValues:
    run = jnp.pad(jnp.cumsum(support[1:] != support[:-1], dtype="int32"), (1, 0))
    return take(segment_sum(values, run, len(run)), run)


def _compute_tie_fractions(support: RowValues, weights: RowValues) -> RowValues:
    """Return each row's fraction of its run's weight; equal fractions if that weight is zero."""
    weights = jnp.where(_sum_over_ties(support, weights) == 0, 1, lax.stop_gradient(weights))
    return weights / _sum_over_ties(support, weights)


def distribute_tied_masses(support: RowValues, weights: RowValues, masses: RowValues) -> Array:
    """Return `masses`, with the total of each run of ties distributed over its rows."""
    return _compute_tie_fractions(support, weights) * _sum_over_ties(support, masses)


@jax.custom_jvp
def _pool_tied_gradients(support: RowValues, weights: RowValues) -> RowValues:
    """Return `support`, differentiated as the weighted mean of each run of ties.

    A run has one jump, on its last row, which would otherwise get the whole gradient.
    """
    return support + 0 * weights  # JAX needs it batched wherever its tangent is


@_pool_tied_gradients.defjvp
def _average_tied_tangents(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    pooled = _sum_over_ties(primals[0], _compute_tie_fractions(*primals) * tangents[0])
    return _pool_tied_gradients(*primals), pooled


class StepFunction(NamedTuple):
    """Its methods take the count of responses at or below t, from `searchsorted(support, t)`."""

    support: RowValues
    masses: RowValues  # may be negative
    sums: RowValues
    jump_mask: RowMask  # true at the last row of each run of ties

    @classmethod
    def from_weights(cls, sample: Sample, weights: RowValues) -> "StepFunction":
        return cls(sample.y, weights, cumsum(weights), sample.tie_end == jnp.arange(sample.size))

    def _compute_tail_sums(self) -> RowValues:
        """Return the mass after each row, summed from the nearer end to avoid cancellation."""
        from_top = jnp.pad(cumsum(self.masses[::-1])[::-1][1:], (0, 1))
        return jnp.where(self.sums < 0.5, 1 - self.sums, from_top)

    def _clip_at_jumps(self, sums: RowValues, initial: float) -> RowValues:
        return jnp.clip(jnp.where(self.jump_mask, sums, initial), 0, 1)

    def raw_cdf(self, count: Array) -> Array:
        return _take_after(count, self.sums)

    def raw_sf(self, count: Array) -> Array:
        return _take_after(count, self._compute_tail_sums(), 1)

    def cdf(self, count: Array) -> Array:
        """Return the cumulative maximum of `raw_cdf` over the jumps, within [0, 1]."""
        cdf = _compute_prefix_max(self._clip_at_jumps(self.sums, 0), count, 0)
        cdf = _use_raw_gradient(cdf, self.raw_cdf(count))
        return jnp.where((cdf > 1 - _get_tolerance(cdf)) | (count == len(self.support)), 1, cdf)

    def sf(self, count: Array) -> Array:
        """Return the cumulative minimum of `raw_sf` over the jumps, within [0, 1]."""
        tail_sums = self._compute_tail_sums()
        sf = 0 - _compute_prefix_max(-self._clip_at_jumps(tail_sums, 1), count, -1)
        return _use_raw_gradient(sf, _take_after(count, tail_sums, 1))

    def compute_atoms(self) -> tuple[RowValues, RowValues]:
        """Return the support and the jumps of `cdf`, each on the last row of its run of ties."""
        cdf = _use_raw_gradient(cummax(self._clip_at_jumps(self.sums, 0)), self.sums)
        jumps = jnp.diff(cdf, prepend=0)
        # A difference of sums has an absolute error, which would exceed the far upper tail.
        is_unchanged = abs(jumps - self.masses) <= _get_tolerance(jumps)
        exact = jnp.where(is_unchanged, jnp.maximum(self.masses, 0), jumps)
        masses = lax.stop_gradient(exact) + (jumps - lax.stop_gradient(jumps))
        return _pool_tied_gradients(self.support, self.masses), masses

    def quantile(self, level: Array) -> Array:
        """Return the smallest response at which `raw_cdf` reaches `level`, in (0, 1]."""
        level, at_jumps = relax_level(level), self._clip_at_jumps(self.sums, 0)
        if level.size > _MAX_BLOCK_SEARCHES:  # a block for each would take 0.5 kB a level
            row = searchsorted(cummax(at_jumps), level, "left")
        else:
            blocks, level = split_blocks(at_jumps), level[..., None]
            block_count = (lax.cummax(blocks.max(axis=1)) < level).sum(axis=-1)
            block = jnp.minimum(block_count, len(blocks) - 1)
            offset = jnp.where(take(blocks, block) >= level, jnp.arange(BLOCK), BLOCK).min(axis=-1)
            row = block * BLOCK + offset
        support = _pool_tied_gradients(self.support, self.masses)
        return take(support, jnp.minimum(row, len(support) - 1))
