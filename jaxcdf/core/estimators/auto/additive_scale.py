"""The log scale as a sum of terms in a few columns, their products and the location."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Int

from jaxcdf.core.numerics.arrays import average, matmul, safe_divide, set_at, soft_clip, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import sequential_map
from jaxcdf.core.numerics.types import RowValues

from .columns import TERM_COUNT, TERM_DECAY, Cells, Columns
from .config import AutoConfig
from .log_linear import average_ridge_fits


class AdditiveScale(NamedTuple):
    selected: Int[Array, " selected"]  # indices of columns
    coefficients: Array  # of their terms, their pairs' products, the location's terms, a constant

    @classmethod
    def make_constant(
        cls, log_scale: Array, column_count: int, config: AutoConfig
    ) -> "AdditiveScale":
        count = min(column_count, config.gaussian_process.max_scale_columns)
        term_count = count * TERM_COUNT + math.comb(count, 2) + len(TERM_DECAY)
        return cls(xp.arange(count, dtype="int32"), xp.pad(log_scale[None], (term_count, 0)))

    def make_terms(self, columns: Columns, cells: Cells, location: RowValues) -> Array:
        u, dtype = (soft_clip(location, 2.5)[:, None] + 2.5) / 5, location.dtype
        cosines = 2 * xp.cos(np.pi * np.arange(1, TERM_COUNT, dtype=dtype) * u)
        terms = columns.interpolate_tables(take(cells, self.selected), self.selected)[
            ..., :TERM_COUNT
        ]
        # A column's linear term, or the contrast of its first two levels.
        is_unordered = take(xp.asarray(columns.form.unordered_mask), self.selected)
        leading = soft_clip(terms[..., 0] - is_unordered * terms[..., 1], 3)
        first, second = np.triu_indices(len(self.selected), 1)
        products = leading[:, first] * leading[:, second]
        parts = terms.reshape(len(u), -1), products, cosines * TERM_DECAY.astype(dtype)
        return xp.column_stack([*parts, xp.ones_like(u)])

    def predict(self, columns: Columns, cells: Cells, location: RowValues) -> RowValues:
        return matmul(self.make_terms(columns, cells, location), self.coefficients)


def make_scale_priors(
    count: int, total_count: int, config: AutoConfig
) -> tuple[np.ndarray, np.ndarray]:
    """The scale follows none, one or all of `count` columns, or all and their products.

    Each of these is tried with and without the location.
    """
    sizes, pair_count = config.gaussian_process.scale_prior_deviations, math.comb(count, 2)
    subsets = np.vstack([np.zeros(count), np.eye(count), np.full((2, count), count**-0.5)])
    products = np.zeros((len(subsets), pair_count))
    products[-1] = max(pair_count, 1) ** -0.5
    subsets = np.hstack([subsets.repeat(TERM_COUNT, axis=1), products])
    deviations = [
        np.r_[subset * size, np.full(len(TERM_DECAY), uses_location * size), 10]
        for subset, uses_location, size in itertools.product(subsets, (0, 1), sizes)
    ]
    # Columns that were selected from many pay for that selection.
    of_all = np.full(2, count * np.log(count / total_count) - np.log(2))
    log_odds = np.repeat(np.r_[0, np.full(count, -np.log(total_count)), of_all], 2 * len(sizes))
    log_odds[0] += np.log(config.spline.constant_odds)
    return np.array(deviations), log_odds


def _select_columns(
    columns: Columns, cells: Cells, y: RowValues, precision: RowValues, config: AutoConfig
) -> Array:
    """Return the columns of greatest evidence, each on its own, for centred y."""
    variance = config.gaussian_process.scale_prior_deviations[0] ** 2

    def compute_evidence(index: Array, column: RowValues) -> Array:
        terms = columns.interpolate_tables(column[None], index[None])[:, 0, :TERM_COUNT].T
        ratios = variance * matmul(xp.square(terms - average(terms, precision)[:, None]), precision)
        squares = variance * xp.square(matmul(terms, precision * y))
        return (squares / (1 + ratios) - xp.log1p(ratios)).sum()

    evidence = sequential_map(compute_evidence, xp.arange(len(cells), dtype="int32"), cells)
    return xp.argsort(-evidence)[: config.gaussian_process.max_scale_columns].astype("int32")


def fit_additive_scale(
    scale: AdditiveScale,
    columns: Columns,
    cells: Cells,
    location: RowValues,
    y: RowValues,
    precision: RowValues,
    config: AutoConfig,
) -> tuple[AdditiveScale, RowValues, RowValues]:
    """Refit `scale`. Also return its values at the rows, and their variance."""
    mean = average(y, precision)
    if len(scale.selected) < len(cells):
        scale = scale._replace(
            selected=_select_columns(columns, cells, y - mean, precision, config)
        )
    terms = scale.make_terms(columns, cells, location)
    gram, target = matmul(terms.T * precision, terms), matmul(precision * (y - mean), terms)
    priors = make_scale_priors(len(scale.selected), len(cells), config)
    coefficients, degrees_of_freedom = average_ridge_fits(gram, target, *priors)
    coefficients = set_at(coefficients, -1, coefficients[-1] + mean)
    variance = xp.full_like(y, safe_divide(degrees_of_freedom, precision.sum()))
    return scale._replace(coefficients=coefficients), matmul(terms, coefficients), variance
