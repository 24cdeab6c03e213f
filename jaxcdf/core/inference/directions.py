"""The functions of x along which a test looks, and those that its null allows."""

import itertools
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.estimators.auto.columns import Columns
from jaxcdf.core.estimators.auto.gaussian_process import Covariance, Hyperparameters
from jaxcdf.core.numerics.arrays import (
    average,
    matmul,
    safe_divide,
    searchsorted,
    standardize,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import tree_take
from jaxcdf.core.numerics.linalg import cholesky, compute_gram, decompose_symmetric, invert_lower
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.sample import Sample, get_distinct, space_ranks
from jaxcdf.core.smoothing.local_polynomial import Smoother

from .config import INFERENCE
from .rows import select_columns

Terms = Float[Array, "rows terms"]
_MAX_INTERACTING = 6  # of the tested columns, and of the components of the others


def orthonormalize(terms: Terms, ridge: Array | float = 0.0) -> Terms:
    """Orthonormalise in order. A term whose remainder is far below `ridge` becomes nearly zero."""
    return matmul(terms, invert_lower(cholesky(compute_gram(terms.T), ridge + 1e-20)).T)


def remove_projection(basis: Terms, values: Array) -> Array:
    return values - matmul(basis, matmul(basis.T, values))


def rank_distinct(x: RowValues, weight: RowValues) -> RowValues:
    """Return positions in (0, 1) that are evenly spaced over the distinct values."""
    distinct = get_distinct(xp.sort(xp.where(weight > 0, x, xp.inf)))
    return ((searchsorted(distinct, x) - 0.5) / xp.isfinite(distinct).sum()).astype(x.dtype)


def make_components(sample: Sample, form: Smoother, columns: list[int]) -> Terms:
    """Return the leading principal components of the default's prior covariance in `columns`."""
    if not columns:
        return xp.zeros((sample.size, 0), sample.y.dtype)

    def count_components(row_count: Array | int) -> Array:
        return INFERENCE.components_per_root_row * row_count**0.5 + len(columns)

    count = min(int(count_components(sample.size)), INFERENCE.max_components + len(columns))
    sample, form = select_columns(sample, form, columns)
    described = Columns.from_sample(sample, form)
    features = described.make_features(described.locate(sample.recorded_x))
    ranks, mask = space_ranks(sample.n, 2 * count)
    inducing = tree_take(features, take(sample.x_order, ranks))
    prior = Covariance(Hyperparameters.make_prior_mean(len(columns), sample.y.dtype), described)
    terms = matmul(prior.compute_whitening(inducing, mask), prior.compute(inducing, features)[0])
    terms -= average(terms, sample.weight)[:, None]
    variances, vectors = decompose_symmetric(compute_gram(terms * xp.sqrt(sample.weight)))
    variances, vectors = variances[: -count - 1 : -1], vectors[:, : -count - 1 : -1]
    is_used = np.arange(count) < xp.minimum(count_components(sample.n), sample.n / 3)
    is_used &= variances > xp.finfo(terms.dtype).eps ** 0.5 * variances[0]
    return matmul(terms.T, vectors) * xp.sqrt(safe_divide(is_used * sample.weight.sum(), variances))


class Directions(NamedTuple):
    lines: Terms  # the standardised columns
    interactions: Terms
    terms: Terms  # a constant, the lines, their cosines and the interactions
    blocks: np.ndarray  # masks of the terms that are tested together, from the widest window


def make_directions(
    sample: Sample, form: Smoother, columns: tuple[int, ...], components: Terms
) -> Directions:
    x, weight = sample.x[np.array(columns)], sample.weight
    lines, count = standardize(x, weight).T, max(INFERENCE.max_cosines // len(columns), 2)
    orders = np.arange(1, count + 1)
    ranks = xp.stack([rank_distinct(column, weight) for column in x], axis=1)
    cosines = 2**0.5 * xp.cos(np.pi * orders[:, None].astype(x.dtype) * ranks[:, None])
    cosines *= (orders * len(columns) <= sample.n // INFERENCE.rows_per_cosine)[:, None]
    leading, partners = (list(a[:, :_MAX_INTERACTING].T) for a in (lines, components))
    pairs = [*itertools.combinations(leading, 2), *itertools.product(leading, partners)]
    interactions = xp.column_stack([lines[:, :0], *(a * b for a, b in pairs)])
    terms = [xp.ones_like(weight), lines, cosines.reshape(sample.size, -1), interactions]

    # The order of categories means nothing, so their terms are tested only all together.
    term_orders = np.where(form.unordered_mask[list(columns)], count, np.c_[0 : count + 1])
    term_orders = np.r_[0, term_orders.ravel(), np.full(len(pairs), count + 1)]
    max_orders = np.unique(np.minimum([0, *2 ** np.arange(1, count.bit_length() + 1)], count))
    blocks = np.vstack([term_orders <= max_orders[:, None], term_orders > count])
    return Directions(lines, interactions, xp.column_stack(terms), blocks)
