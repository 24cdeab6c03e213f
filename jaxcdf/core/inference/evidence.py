"""What each group of rows contributes against a null, along each direction and for each score."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.numerics.arrays import compute_mid_ranks, matmul, safe_divide, segment_sum
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import sequential_map
from jaxcdf.core.numerics.types import AnyArray, RowIndices, RowValues

from .config import INFERENCE
from .directions import Directions, Terms, orthonormalize, remove_projection
from .rows import GROUP_COUNT

Scores = Float[Array, "rows scores"]
_WINDOW_COUNTS = 1, 2, 4, 8  # that fit side by side along a column
_MIN_WINDOW_ROWS = 10  # beyond twice the number of terms that are adjusted for


class Evidence(NamedTuple):
    # The groups' contributions, and their totals.
    sums: tuple[Float[Array, "directions groups scores"], Float[Array, "directions scores"]]
    blocks: AnyArray  # masks of the directions that are tested together
    residuals: Scores  # of the rows under the null


def _sum_by_group(
    direction: RowValues, residuals: Scores, basis: Terms, groups: RowIndices
) -> tuple[Array, Array]:
    """Return the contributions and their total, reduced as the projection reduces their variance.

    That factor is the one of Bell and McCaffrey (2002), pooled over the groups.
    """
    contributions = segment_sum(direction[:, None] * residuals, groups, GROUP_COUNT)
    absorbed = xp.square(segment_sum(direction[:, None] * basis, groups, GROUP_COUNT)).sum()
    retained = xp.maximum(1 - safe_divide(absorbed, matmul(direction, direction)), 0)
    return contributions, contributions.sum(axis=0) * xp.sqrt(retained)


def _orthonormalize_directions(terms: Terms, weight: RowValues, basis: Terms) -> Terms:
    terms = remove_projection(basis, terms * xp.sqrt(weight)[:, None])
    return orthonormalize(terms, INFERENCE.direction_ridge * weight.sum())


def collect_evidence(
    scores: Scores, weight: RowValues, allowed: Terms, directions: Directions, groups: RowIndices
) -> Evidence:
    """The null is that the mean of each score is a combination of the `allowed` terms."""
    root = xp.sqrt(weight)[:, None]
    basis = orthonormalize(allowed * root)
    residuals = remove_projection(basis, scores * root)
    terms = _orthonormalize_directions(directions.terms, weight, basis)
    sums = sequential_map(lambda term: _sum_by_group(term, residuals, basis, groups), terms.T)
    return Evidence(sums, directions.blocks, safe_divide(residuals, root))


def collect_family_evidence(
    scores: Scores, weight: RowValues, gradients: Terms, directions: Directions, groups: RowIndices
) -> Evidence:
    """Each row's contribution is adjusted for the gradient of its log likelihood (Newey, 1985)."""
    root = xp.sqrt(weight)[:, None]
    basis = orthonormalize(gradients * root)
    # The adjustment absorbs part of each row's variance, and of each group's.
    row_factors = xp.maximum(1 - xp.square(basis).sum(axis=1, keepdims=True), 0.1) ** -0.5
    group_count = xp.sign(segment_sum(weight, groups, GROUP_COUNT)).sum()
    absorbed = xp.square(basis).sum() / group_count

    def sum_direction(term: RowValues) -> tuple[Array, Array]:
        adjusted = remove_projection(basis, term[:, None] * scores) * root
        total = adjusted.sum(axis=0) * xp.sqrt(xp.maximum(1 - absorbed, 0))
        return segment_sum(adjusted * row_factors, groups, GROUP_COUNT), total

    terms = _orthonormalize_directions(directions.terms, weight, basis[:, :0])
    return Evidence(sequential_map(sum_direction, terms.T), directions.blocks, scores)


def collect_slope_evidence(
    scores: Scores, weight: RowValues, allowed: Terms, x: RowValues, groups: RowIndices
) -> Evidence:
    """Return the studentised slope along x in each window, adjusted for the `allowed` terms."""
    ranks = compute_mid_ranks(x, weight > 0)
    counts = np.repeat(_WINDOW_COUNTS, 2 * np.array(_WINDOW_COUNTS) - 1)
    starts = np.concatenate([np.arange(2 * count - 1) / 2 / count for count in _WINDOW_COUNTS])

    def project(mask: Array, *arrays: Array) -> tuple[Array, ...]:
        root = xp.sqrt(weight * mask)[:, None]
        basis = orthonormalize(allowed * root)
        return basis, *(remove_projection(basis, values * root) for values in arrays)

    def sum_window(start: Array, end: Array) -> tuple[Array, Array]:
        mask = (ranks >= start) & (ranks <= end) & (weight > 0)
        basis, direction, residuals = project(mask, ranks[:, None], scores)
        contributions, totals = _sum_by_group(direction[:, 0], residuals, basis, groups)
        # A score or an x that is constant in the window leaves only rounding error.
        variances = xp.square(contributions).sum(axis=0) + 1e-6 * mask.sum() * (end - start) ** 2
        is_used = mask.sum() >= 2 * xp.square(basis).sum() + _MIN_WINDOW_ROWS
        factors = safe_divide(is_used | (end - start == 1), xp.sqrt(variances))
        return contributions * factors, totals * factors

    sums = sequential_map(sum_window, *np.array([starts, starts + 1 / counts], x.dtype))
    residuals = safe_divide(project(weight > 0, scores)[1], xp.sqrt(weight)[:, None])
    return Evidence(sums, counts == np.c_[list(_WINDOW_COUNTS)], residuals)
