"""Several covariates as cells, and the features that the smooth models read from them.

A cell is a category's index among its levels, or a fractional index into a numeric column's nodes.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.grid import NODES, Grid, GridIndex, find_most_uniform_warp, make_grid
from jaxcdf.core.numerics.arrays import hash_integers, safe_divide, searchsorted, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, sequential_map, vmap
from jaxcdf.core.numerics.types import PyTreeDataclass, RowValues
from jaxcdf.core.sample import Sample, get_distinct
from jaxcdf.core.smoothing.local_polynomial import Smoother

Cells = Float[Array, "columns rows"]
# Two cells follow those of the levels: a value that no row has, and a missing value that some have.
UNKNOWN, CELL_COUNT = 1022, 1024
TERM_COUNT = 9  # of each column in an additive model; the last marks a missing value
TERM_DECAY = np.arange(1, TERM_COUNT) ** -1.5
_EMBEDDING_SIZE = 16
_MAX_EXTRAPOLATION = 200  # in node spacings, by which every curve has levelled off


class Features(NamedTuple):
    coordinates: Float[Array, "rows coordinates"]  # within about half a unit of zero
    terms: Float[Array, "rows columns terms"]


@functools.cache
def make_level_vectors() -> np.ndarray:
    """Return a unit vector for each cell: orthogonal ones, and then nearly orthogonal ones."""
    indices = np.arange(CELL_COUNT * _EMBEDDING_SIZE).reshape(CELL_COUNT, -1)
    vectors = np.where(hash_integers(indices) >> 31, 1, -1) / np.sqrt(_EMBEDDING_SIZE)
    vectors[:_EMBEDDING_SIZE], vectors[UNKNOWN] = np.eye(_EMBEDDING_SIZE), 0
    return vectors


def _tabulate_numeric(warps: Array, quantile_index: GridIndex) -> Float[Array, "nodes entries"]:
    """Return a line and cosines at the nodes, and then a coordinate that is nearly uniform."""
    warped = warps[find_most_uniform_warp(xp.sort(vmap(quantile_index.interpolate, warps)))]
    linear = safe_divide(warps[0] - warps[0].mean(), warps[0].std())
    frequencies = np.pi * np.arange(1, len(TERM_DECAY), dtype=warps.dtype)
    cosines = xp.cos(frequencies * (0.05 + 0.9 * warped[:, None])) * TERM_DECAY[:-1].astype(
        warps.dtype
    )
    return xp.column_stack([linear, cosines, 0 * linear, warped - 0.5, 0 * linear])


def _tabulate_circular() -> Float[np.ndarray, "nodes entries"]:
    """Return harmonics at the nodes, and then two coordinates on a circle."""
    orders = np.arange(len(TERM_DECAY))
    phases = np.linspace(0, 1, NODES)[:, None] * (1 + orders // 2) + orders % 2 / 4
    harmonics = np.cos(2 * np.pi * phases)
    terms = np.sqrt(2) * harmonics * TERM_DECAY[orders // 2 * 2]
    return np.column_stack([terms, np.zeros(NODES), harmonics[:, :2] / 4])


def _summarize_column(
    x: RowValues, is_unordered: Array, is_circular: Array
) -> tuple[Grid, Array, Array]:
    """Return a grid, a table and the first levels. Absent values are infinite in `x`."""
    distinct = get_distinct(xp.sort(x))
    grid, warps = make_grid(distinct)
    ranks = np.linspace(0, 1, NODES, dtype=x.dtype) * (xp.isfinite(distinct).sum() - 1)
    table = _tabulate_numeric(warps, grid.locate(take(distinct, xp.round(ranks).astype("int32"))))
    table = xp.where(is_circular, _tabulate_circular().astype(x.dtype), table)
    indicators = np.eye(*table.shape, dtype=x.dtype) * (np.arange(table.shape[1]) < len(TERM_DECAY))
    special = np.outer([0, 1], np.arange(table.shape[1]) == TERM_COUNT - 1).astype(x.dtype)
    table = xp.concatenate([xp.where(is_unordered, indicators, table), special])
    levels = xp.where(is_unordered, distinct[:UNKNOWN], xp.inf)
    return grid, table, xp.pad(levels, (0, UNKNOWN - len(levels)), constant_values=np.inf)


class Columns(PyTreeDataclass):
    """Each array is stacked over the columns."""

    grids: Grid
    # The terms and two coordinates at each node, at an unknown value and at a missing one.
    tables: Float[Array, "columns nodes entries"]
    levels: Float[Array, "columns levels"]
    has_missing: Array
    form: Smoother  # of which only the kinds and the periods are set

    @classmethod
    def from_sample(cls, sample: Sample, form: Smoother) -> Self:
        valid_mask = sample.weight > 0

        def summarize(x: RowValues, *flags: Array) -> PyTree:
            return _summarize_column(xp.where(valid_mask, x, xp.inf), *flags)

        grids, tables, levels = sequential_map(
            summarize, sample.x, form.unordered_mask, form.circular_mask
        )
        return cls(
            grids, tables, levels, (xp.isnan(sample.recorded_x) & valid_mask).any(axis=1), form
        )

    def locate(self, x: Float[Array, "columns rows"]) -> Cells:
        def locate_column(column: PyTree, period: Array, is_unordered: Array, x: Array) -> Array:
            (grid, levels, has_missing), missing_mask = column, xp.isnan(x)
            x = xp.where(missing_mask, 0, x)

            def locate_number(_: Array) -> Array:
                position = grid.locate(x).position
                return xp.clip(position, -_MAX_EXTRAPOLATION, NODES + _MAX_EXTRAPOLATION)

            def locate_level(_: Array) -> Array:
                index = searchsorted(levels[:-1], x, "left")
                return xp.where(take(levels, index) == x, index, UNKNOWN).astype(x.dtype)

            cells = cond(is_unordered, locate_level, cond(~is_unordered, locate_number, x))
            cells = cond(period > 0, lambda _: x / period % 1 * (NODES - 1), cells)
            return xp.where(missing_mask, (UNKNOWN + has_missing).astype(x.dtype), cells)

        columns = self.grids, self.levels, self.has_missing
        return sequential_map(
            locate_column,
            columns,
            np.array(self.form.periods or [0] * len(x), x.dtype),
            self.form.unordered_mask,
            x,
        )

    def get_positions(self, cells: Cells) -> Cells:
        """Return each number's position in [0, 1] or category's cell, and NaN for no value."""
        is_unordered = self.form.unordered_mask[:, None]
        positions = xp.where(is_unordered, cells, xp.clip(cells / (NODES - 1), 0, 1))
        return xp.where(
            xp.where(is_unordered, cells == UNKNOWN, cells >= UNKNOWN), np.nan, positions
        )

    def get_level_codes(self, cells: Cells) -> Array:
        return cells[np.flatnonzero(self.form.unordered_mask)].astype("int32")

    def interpolate_tables(
        self, cells: Cells, columns: Array
    ) -> Float[Array, "rows columns entries"]:
        """Return the entries at the cells of those columns, levelling off past their nodes."""
        cells, is_special = cells.T, cells.T >= UNKNOWN
        is_label = take(xp.asarray(self.form.unordered_mask), columns) | is_special
        node = xp.where(is_special, cells - UNKNOWN + NODES, xp.clip(cells, 0, NODES - 2)).astype(
            "int32"
        )
        fraction = xp.where(is_label, 0, cells - node.astype(cells.dtype))
        rows = xp.pad(self.tables.reshape(-1, self.tables.shape[2]), ((0, 1), (0, 0)))
        return GridIndex(node + self.tables.shape[1] * columns, fraction[..., None]).interpolate(
            rows
        )

    @property
    def coordinate_columns(self) -> np.ndarray:
        """The column to which each coordinate of the features belongs."""
        numeric = np.flatnonzero(~self.form.unordered_mask)
        circular = np.flatnonzero(self.form.circular_mask)
        unordered = np.flatnonzero(self.form.unordered_mask).repeat(_EMBEDDING_SIZE)
        return np.concatenate([numeric, numeric, circular, unordered])

    def make_features(self, cells: Cells) -> Features:
        entries = self.interpolate_tables(cells, xp.arange(len(cells), dtype="int32"))
        numeric = np.flatnonzero(~self.form.unordered_mask)
        circular = np.flatnonzero(self.form.circular_mask)
        # Two levels are as far apart as the ends of half of a numeric column's range.
        vectors = xp.asarray(make_level_vectors() / np.sqrt(8), cells.dtype)
        levels = take(vectors, self.get_level_codes(cells).T)
        parts = (
            entries[:, numeric, TERM_COUNT],
            entries[:, numeric, TERM_COUNT - 1] / 2,
            entries[:, circular, TERM_COUNT + 1],
            levels.reshape(len(levels), -1),
        )
        return Features(xp.concatenate(parts, axis=1), entries[..., :TERM_COUNT])

    @property
    def linear_mask(self) -> np.ndarray:
        """The terms that share a column's linear variance, as opposed to its nonlinear one."""
        orders = np.arange(TERM_COUNT)
        is_first = orders <= self.form.circular_mask[:, None]
        return self.form.unordered_mask[:, None] | is_first | (orders == TERM_COUNT - 1)
