"""Random effects of the levels of each categorical column, shrunk by how much they differ."""

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.arrays import matmul, safe_divide, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import scan
from jaxcdf.core.numerics.types import RowValues

from .columns import CELL_COUNT


def sum_level_effects(effects: Float[Array, "categories levels"], codes: Array) -> RowValues:
    offsets = CELL_COUNT * np.arange(len(codes), dtype="int32")[:, None]
    return take(effects.ravel(), offsets + codes).sum(axis=0)


def estimate_effect_variances(precisions: Array, sums: Array, error_count: float) -> Array:
    """Return each level's posterior variance, from its precision and its weighted sum.

    The prior's is that of DerSimonian and Laird (1986), plus `error_count` standard errors.
    """
    count = xp.sign(precisions).sum()
    excess = matmul(sums, safe_divide(sums, precisions)) - count + error_count * xp.sqrt(2 * count)
    prior_variance = safe_divide(xp.maximum(excess, 0), precisions.sum())
    return prior_variance / (1 + prior_variance * precisions)


def fit_level_effects(
    previous: Float[Array, "categories levels"], codes: Array, residuals: Array, precision: Array
) -> tuple[Array, RowValues]:
    """Refit each column's effects, which `residuals` exclude. Also return each row's variance."""

    def refit_column(state: tuple[RowValues, RowValues], column: PyTree) -> tuple[PyTree, Array]:
        effects, levels = column
        residuals = state[0] + take(effects, levels)
        totals, sums = (
            segment_sum(a, levels, CELL_COUNT) for a in (precision, precision * residuals)
        )
        variances = estimate_effect_variances(totals, sums, -2)
        effects = sums * variances
        return (residuals - take(effects, levels), state[1] + take(variances, levels)), effects

    state = residuals, xp.zeros_like(residuals)
    if not len(codes):
        return previous, state[1]
    (_, variance), effects = scan(refit_column, state, (previous, codes))
    return effects, variance
