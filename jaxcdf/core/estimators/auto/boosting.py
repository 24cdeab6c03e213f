"""Gradient-boosted trees on the residuals of a smooth curve, judged by cross-validation.

Each fold has its own trees, and a new point gets their average. docs/method.md has the steps.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from jaxcdf.core.grid import NODES
from jaxcdf.core.numerics.arrays import (
    average,
    hash_integers,
    matmul,
    safe_divide,
    segment_sum,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, fori_loop, scan, sequential_map, tree_take
from jaxcdf.core.numerics.types import PyTreeDataclass, RowIndices, RowValues, static_field

from .columns import CELL_COUNT, UNKNOWN, Cells, Columns
from .config import BoostingConfig

_CODES_PER_NODE = 4
_MAX_CODE = _CODES_PER_NODE * (NODES - 1)
_BLEND_WEIGHTS = np.linspace(0, 1, 11)


class Codes(PyTreeDataclass):
    """Cells as integers. A round's bin is the top bits of (multiplier * code + offset) mod 2³²."""

    values: Int[Array, "columns rows"]
    unordered_mask: Array
    circular_mask: Array
    bin_count: int = static_field()

    @classmethod
    def from_cells(cls, cells: Cells, columns: Columns, bin_count: int) -> "Codes":
        is_label = columns.form.unordered_mask[:, None] | (cells >= UNKNOWN)
        numbers = xp.round(_CODES_PER_NODE * xp.clip(cells, 0, NODES - 1))
        masks = xp.asarray(columns.form.unordered_mask), xp.asarray(columns.form.circular_mask)
        return cls(xp.where(is_label, cells, numbers).astype("uint16"), *masks, bin_count)

    def make_bins(self, columns: Array, round_index: Array) -> Int[Array, "... rows"]:
        """Shift numbers, rotate circles and shuffle labels, differently in each round."""
        count, keys = self.bin_count, 2 * (round_index * CELL_COUNT + columns[..., None])
        first, second, width = hash_integers(keys), hash_integers(keys + 1), 2**32 // count
        is_unordered = take(self.unordered_mask, columns)[..., None]
        is_circular = take(self.circular_mask, columns)[..., None]
        slope = (count - 1 + is_circular).astype("uint32") * np.uint32(width // _MAX_CODE)
        multiplier = xp.where(is_unordered, second, slope)
        offset = xp.where(is_unordered | is_circular, first, first % np.uint32(width))
        codes = take(self.values, columns)
        bins = ((multiplier * codes + offset) >> (width.bit_length() - 1)).astype("int8")
        # A missing number is in an end bin in half of the rounds, where one split separates it.
        missing_bin = xp.clip((second % (2 * count)).astype("int32") - count // 2, 0, count - 1)
        return xp.where((codes >= UNKNOWN) & ~is_unordered, missing_bin.astype("int8"), bins)


class Trees(NamedTuple):
    """One round. The splits are stored level by level."""

    columns: Int[Array, " slots"]
    slots: Int[Array, "folds splits"]  # indices into `columns`
    thresholds: Int[Array, "folds splits"]  # the last bin that goes left
    leaves: Float[Array, "folds leaves"]


def _descend(bins: Array, slots: Array, thresholds: Array, nodes: Array) -> Array:
    """Return each row's child node. Nodes are numbered across all trees within a level."""
    row_count = bins.shape[-1]
    indices = take(slots.ravel().astype(nodes.dtype) * row_count, nodes)
    indices += xp.arange(row_count, dtype=nodes.dtype)
    return nodes + nodes + (take(bins.ravel(), indices) > take(thresholds.ravel(), nodes))


def _make_roots(tree_count: int, row_count: int) -> Array:
    return xp.broadcast_to(xp.arange(tree_count)[:, None], (tree_count, row_count))


class Ensemble(NamedTuple):
    """The refined curve is `factor` times the smooth one, plus the result of `predict`."""

    trees: Trees  # stacked over blocks and their rounds
    block_count: Array  # of those that are used
    factor: Array
    intercept: Array
    log_error_ratio: Array  # of a new point's error to that of a held-out row

    @classmethod
    def make_unused(cls, column_count: int, dtype: np.dtype, config: BoostingConfig) -> "Ensemble":
        shape, leaf_count = (config.max_blocks, config.block_rounds), 2**config.trees.depth
        splits = xp.zeros((*shape, config.fold_count, leaf_count - 1), "int8")
        trees = Trees(
            xp.zeros((*shape, min(column_count, config.max_columns)), "int32"),
            splits,
            splits,
            xp.zeros((*shape, config.fold_count, leaf_count), dtype),
        )
        zero = xp.zeros((), dtype)
        return cls(trees, xp.zeros((), "int32"), zero + 1, zero, zero)

    def predict(self, codes: Codes) -> RowValues:
        block_count, round_count, fold_count, leaf_count = self.trees.leaves.shape
        rounds, row_count = np.arange(round_count, dtype="int32"), codes.values.shape[1]

        def add_block(index: Array, total: RowValues) -> RowValues:
            trees = tree_take(self.trees, index)
            bins = codes.make_bins(trees.columns, (index * round_count + rounds)[:, None, None])
            slots = trees.slots + rounds[:, None, None] * trees.columns.shape[1]
            nodes = _make_roots(round_count * fold_count, row_count)
            for size in 2 ** np.arange(leaf_count.bit_length() - 1):
                level = np.s_[..., size - 1 : 2 * size - 1]
                nodes = _descend(bins, slots[level], trees.thresholds[level], nodes)
            return total + take(trees.leaves.ravel(), nodes).sum(axis=0) / fold_count

        def add_if_used(index: Array, total: RowValues) -> RowValues:
            return cond(index < self.block_count, lambda old: add_block(index, old), total)

        return fori_loop(block_count, add_if_used, xp.full(row_count, self.intercept))


class Training(NamedTuple):
    """The rows, shuffled, with those of weight zero last."""

    codes: Codes
    folds: RowIndices
    weight: RowValues


def _find_splits(
    offsets: Array, nodes: Array, terms: list[Array], shape: tuple[int, int, int], ridge: float
) -> tuple[Array, Array, Array]:
    """Return each node's best slot and threshold, and its gain.

    The histograms have the shape (bins, nodes, slots), in which `offsets` are those of node zero.
    """
    indices = (nodes[:, None] * shape[2] + offsets).ravel()
    triangle = np.tri(shape[0], dtype=terms[0].dtype)  # faster than `cumsum` along a first axis
    sums, totals = (
        matmul(triangle, segment_sum(term, indices, math.prod(shape)).reshape(shape[0], -1))
        for term in terms
    )
    gains = xp.square(sums[-1] - sums) / (totals[-1] + ridge - totals)
    gains += xp.square(sums) / (totals + ridge)
    by_slot = (gains.max(axis=0) - gains[-1]).reshape(shape[1:])
    slots = xp.argmax(by_slot, axis=1)
    thresholds = xp.argmax(gains[:, xp.arange(shape[1]) * shape[2] + slots], axis=0)
    return slots, thresholds.astype("int8"), by_slot.max(axis=1)


def _grow_trees(
    data: Training,
    gradients: Array,
    curvatures: Array,
    columns: Array,
    index: Array,
    config: BoostingConfig,
) -> tuple[Trees, Array, Array]:
    """Return a tree for each fold, its value at each row, and the gain of each of `columns`."""
    (fold_count, row_count), bins = gradients.shape, data.codes.make_bins(columns, index)
    size, rows = min(row_count, config.max_split_rows), np.s_[:]
    if size < row_count:
        spare_count = xp.maximum((data.weight > 0).sum() - size, 0).astype("uint32")
        rows = (hash_integers(index) % (spare_count + 1)).astype("int32") + xp.arange(size)
    terms = [a[:, None, rows].repeat(len(columns), axis=1).ravel() for a in (gradients, curvatures)]
    nodes, splits = _make_roots(fold_count, row_count), []
    column_gains = xp.zeros(len(columns), gradients.dtype)
    for level in range(config.trees.depth):
        shape = data.codes.bin_count, fold_count << level, len(columns)
        offsets = bins[:, rows].astype(nodes.dtype) * math.prod(shape[1:]) + np.c_[: len(columns)]
        slots, thresholds, gains = _find_splits(offsets, nodes[:, rows], terms, shape, config.ridge)
        nodes = _descend(bins, slots, thresholds, nodes)
        splits.append(xp.stack([slots.astype("int8"), thresholds]).reshape(2, fold_count, -1))
        column_gains += segment_sum(gains, slots, len(columns))
    sums, totals = (
        segment_sum(a.ravel(), nodes.ravel(), fold_count << config.trees.depth)
        for a in (gradients, curvatures)
    )
    leaves = config.trees.learning_rate * sums / (totals + config.ridge)
    slots, thresholds = xp.concatenate(splits, axis=2)
    trees = Trees(columns, slots, thresholds, leaves.reshape(fold_count, -1))
    return trees, take(leaves, nodes), column_gains


def _compute_huber_loss(z: Array, limit: Array) -> Array:
    clipped = xp.clip(z, -limit, limit)
    return clipped * (z - clipped / 2)


class _State(NamedTuple):
    residuals: Float[Array, "folds rows"]
    shares: Float[Array, " columns"]  # of the gain, averaged over the rounds that offered each
    best_residuals: Float[Array, "folds rows"]
    best_loss: Array
    best_count: Array  # of blocks


def _boost(
    data: Training, residuals: RowValues, limit: Array, config: BoostingConfig
) -> tuple[Trees, Array, RowValues, Array]:
    """Return the trees, and the number of blocks that predicts best.

    Also return its held-out residuals, and the mean absolute deviation between the folds' sums.
    """
    column_count, dtype = len(data.codes.values), residuals.dtype
    training_mask = data.folds != np.arange(config.fold_count)[:, None]
    curvatures = training_mask * data.weight
    unused = tree_take(Ensemble.make_unused(column_count, dtype, config).trees, 0)

    def compute_loss(residuals: RowValues) -> Array:
        return average(_compute_huber_loss(residuals, limit), data.weight)

    def run_round(state: _State, index: Array) -> tuple[_State, Trees]:
        # Columns are drawn without replacement, the more often the more they gained.
        bits = hash_integers(index * CELL_COUNT + xp.arange(column_count)) >> 8
        uniform = (bits.astype(dtype) + 1) / (2**24 + 2)
        priorities = -xp.log(uniform) / state.shares**config.share_exponent
        columns = xp.argsort(priorities)[: config.max_columns].astype("int32")
        gradients = xp.clip(state.residuals, -limit, limit) * curvatures
        trees, values, gains = _grow_trees(data, gradients, curvatures, columns, index, config)
        shares = safe_divide(gains, gains.sum()) + 1 / column_count / len(columns)
        changes = segment_sum(shares - take(state.shares, columns), columns, column_count)
        state = state._replace(residuals=state.residuals - values)
        return state._replace(shares=state.shares + changes / 2), trees

    def run_block(state: _State, index: Array) -> tuple[_State, Trees]:
        def run(_: PyTree) -> tuple[_State, Trees]:
            rounds = index * config.block_rounds + xp.arange(config.block_rounds, dtype="int32")
            new, trees = scan(run_round, state, rounds)
            held_out = (new.residuals * ~training_mask).sum(axis=0)
            loss = compute_loss(held_out)
            is_better = loss < state.best_loss * (1 - config.min_improvement)
            best = new._replace(best_residuals=new.residuals, best_loss=loss, best_count=index + 1)
            return cond(is_better, lambda _: best, new), trees

        is_running = index <= state.best_count * (1 + config.idle_fraction)
        return cond(is_running, run, (state, unused))

    tiled, shares = xp.tile(residuals, (config.fold_count, 1)), xp.full(column_count, 0.25, dtype)
    state = _State(tiled, shares, tiled, compute_loss(residuals), xp.zeros((), "int32"))
    state, trees = scan(run_block, state, np.arange(config.max_blocks, dtype="int32"))
    held_out = (state.best_residuals * ~training_mask).sum(axis=0)
    count = config.fold_count - 1
    deviations = abs(state.best_residuals - (state.best_residuals.sum(axis=0) - held_out) / count)
    deviations = (deviations * training_mask).sum(axis=0) / math.sqrt(count * (count - 1))
    return trees, state.best_count, held_out, average(deviations, data.weight)


def fit_ensemble(
    data: Training, y: RowValues, smooth: RowValues, effect: Array, config: BoostingConfig
) -> tuple[Ensemble, RowValues]:
    """Refine the held-out values `smooth`, if that helps. Also return the new ones."""
    weight, magnitudes = data.weight, abs(y - smooth)
    typical = average(xp.minimum(magnitudes, 4 * average(magnitudes, weight)), weight)
    limit = config.huber_limit * typical

    def estimate_centre(residuals: RowValues, centre: Array) -> Array:
        def take_step(_: Array, centre: Array) -> Array:
            return centre + average(xp.clip(residuals - centre, -limit, limit), weight)

        return fori_loop(4, take_step, centre)

    # The trees could not undo the smooth curve's noise, so they start from a fraction of it.
    offset, mean = estimate_centre(y - smooth, 0 * limit), average(smooth, weight)
    fraction = config.trees.smooth_fraction
    start = fraction * smooth
    intercept = estimate_centre(y - start, offset + (1 - fraction) * mean)
    trees, block_count, residuals, deviation = _boost(data, y - start - intercept, limit, config)

    def compute_losses(blend: Array) -> RowValues:
        blended = (1 - blend) * (y - smooth - offset) + blend * residuals
        return _compute_huber_loss(blended, limit)

    blends = xp.asarray(_BLEND_WEIGHTS, y.dtype)
    losses = sequential_map(lambda blend: average(compute_losses(blend), weight), blends)
    blend = blends[xp.argmin(losses)]
    gains = weight * (compute_losses(blends[0]) - compute_losses(blend))
    z = safe_divide(gains.sum(), xp.sqrt(effect * xp.square(gains).sum())) * (block_count > 0)
    blend *= 1 - (config.min_z / xp.maximum(z, config.min_z)) ** 4
    values = (1 - blend) * smooth + blend * (y - residuals)
    # A held-out row has one fold's trees. A new point has their mean, which lacks their variance.
    ratio = safe_divide(blend * deviation, average(abs(y - values), weight))
    ensemble = Ensemble(
        trees._replace(leaves=blend * trees.leaves),
        block_count * (blend > 0),
        1 - blend * (1 - fraction),
        blend * intercept,
        xp.log1p(-xp.minimum(ratio**2, 0.5)) / 2,
    )
    return ensemble, values
