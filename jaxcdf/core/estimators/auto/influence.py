"""The influence of a residual on the location or the log scale, from an estimated score."""

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.numerics.arrays import average, matmul, safe_divide, soft_clip
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import apply_batches, cond, sum_batches
from jaxcdf.core.numerics.types import RowValues

from .config import LocationScaleConfig

# The estimated score adds a sigmoid at each of these standardised residuals.
_SIGMOID_CENTRES, _SIGMOID_WIDTH = np.array([-1.5, -0.75, 0.0, 0.75, 1.5]), 0.5
_SIGMOID_OFFSETS = np.exp(2 * _SIGMOID_CENTRES / _SIGMOID_WIDTH)[:, None]
_TERM_COUNT, _ELEMENTS_PER_ROW = len(_SIGMOID_CENTRES) + 1, 32


def compute_influence(
    z: RowValues,
    weight: RowValues,
    is_location: Array,
    is_fixed: Array,
    config: LocationScaleConfig,
) -> tuple[RowValues, Array]:
    """Return each residual's influence on the location or the log scale, and the information.

    The score is the minimum-variance combination of a few bounded functions (Cox, 1985), so a sharp
    edge or a narrow mode locates y better than its mean. With `is_fixed` it is the first alone.
    """
    z, row_count = xp.clip(z, -1e3, 1e3), weight.sum()

    def get_location_score(_: PyTree) -> tuple[Array, Array]:
        score = soft_clip(z, config.residual_clip)
        return score, 1 - xp.square(score / config.residual_clip)

    def get_scale_score(_: PyTree) -> tuple[Array, Array]:
        """Student's t, or with `is_fixed` nearly the logarithm of |z|."""
        squares = xp.minimum(z * z, 100) + xp.where(is_fixed, 0.003, 6).astype(z.dtype)
        return 3 * xp.log(squares), 6 * z / squares * (z * z < 100)

    def make_terms(score: Array, exponential: Array) -> Array:
        """Each sigmoid is a tanh, and they share one exponential."""
        offsets = _SIGMOID_OFFSETS.astype(z.dtype)
        return xp.vstack(
            [score, _SIGMOID_WIDTH * (exponential - offsets) / (exponential + offsets)]
        )

    def sum_moments(batch: PyTree, mask: Array) -> Array:
        """The rows are the terms' products, their sums, and their derivatives' sums."""
        *arguments, derivative, direction, weight = batch
        terms = make_terms(*arguments)
        derivatives = xp.vstack([derivative, 1 - xp.square(terms[1:] / _SIGMOID_WIDTH)])
        weight = weight * mask
        sums = matmul(terms, weight), matmul(derivatives, direction * weight)
        return xp.vstack([matmul(terms * weight, terms.T), *sums])

    unset = cond(~is_location, get_scale_score, (z, z))
    score, derivative = cond(is_location, get_location_score, unset)
    arguments = score - average(score, weight), xp.exp(xp.clip(z * (2 / _SIGMOID_WIDTH), -60, 60))
    items = *arguments, derivative, xp.where(is_location, 1, z), weight
    zeros = xp.zeros((_TERM_COUNT + 2, _TERM_COUNT), z.dtype)
    moments = safe_divide(sum_batches(sum_moments, zeros, items, _ELEMENTS_PER_ROW), row_count)
    means, slopes = moments[-2:]
    covariance = moments[:-2] - xp.outer(means, means)
    ridge = xp.where(is_location, config.location_ridge, config.scale_ridge)
    ridge = xp.where(is_fixed, 1e6, safe_divide(ridge, row_count, 1))
    penalty = xp.diag(xp.where(np.arange(_TERM_COUNT) > 0, ridge, 1e-6))
    coefficients = xp.linalg.solve(covariance + penalty, slopes)
    slope = (coefficients * slopes).sum()
    variance = safe_divide((coefficients * matmul(covariance, coefficients)).sum(), slope**2, 1)
    coefficients = safe_divide(coefficients, slope)
    influence = apply_batches(
        lambda batch: matmul(coefficients, make_terms(*batch)), arguments, _ELEMENTS_PER_ROW
    )
    return influence - matmul(coefficients, means), 1 / xp.clip(variance, 0.02, 50)
