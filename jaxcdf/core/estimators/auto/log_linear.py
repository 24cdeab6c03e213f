"""How the probabilities of classes of y change along x: a log-linear model with given margins.

log P(class j | x) = a_j + Σ β_kl φ_k(x) ψ_l(y_j), up to a constant. The a_j preserve the margin.
"""

import functools

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.arrays import average, matmul, safe_divide, set_at, soft_clip, softmax
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import fori_loop, while_loop
from jaxcdf.core.numerics.linalg import solve_shifted
from jaxcdf.core.numerics.types import AnyArray, Matrix

from .config import ShapeConfig

SHAPE_NODES = 64
_TERM_COUNTS = (30, 12, 8, 6, 4, 4)  # functions of x for each function of y
_DECAY_IN_X, _DECAY_IN_Y = 2.5, 1.5  # exponents of the prior standard deviations
_MAX_NEWTON_STEPS, _MIN_STEP, _NEWTON_TOLERANCE, _SINKHORN_STEPS = 20, 1 / 32, 0.2, 8


def solve_ridge_fits(gram: Matrix, target: Array, deviations: Array) -> tuple[Array, Array, Array]:
    """Return each prior's coefficients, log evidence and degrees of freedom.

    Each row of `deviations` has one prior's standard deviations.
    """
    deviations = xp.maximum(deviations, 1e-12)
    jitter = xp.diagonal(gram) * (100 * xp.finfo(gram.dtype).eps)
    coefficients, pivots = solve_shifted(gram, deviations**-2 + jitter, target)
    pivots *= deviations
    log_evidence = matmul(coefficients, target) / 2 - xp.log(pivots).sum(axis=1)
    return coefficients, log_evidence, (1 - pivots**-2).sum(axis=1)


def average_ridge_fits(
    gram: Matrix, target: Array, deviations: AnyArray, log_odds: AnyArray
) -> tuple[Array, Array]:
    """Return the coefficients and degrees of freedom, averaged over the priors by evidence."""
    coefficients, log_evidence, degrees = solve_ridge_fits(
        gram, target, xp.asarray(deviations, gram.dtype)
    )
    posterior = softmax(log_evidence + log_odds.astype(gram.dtype))
    return matmul(posterior, coefficients), matmul(posterior, degrees)


@functools.cache
def _list_terms() -> np.ndarray:
    """Return, for each coefficient, the index of its function of y and of its function of x."""
    return np.array(np.nonzero(np.arange(_TERM_COUNTS[0]) < np.c_[list(_TERM_COUNTS)]), "int32")


@functools.cache
def _make_priors(config: ShapeConfig) -> tuple[np.ndarray, np.ndarray]:
    (y_terms, x_terms), smallest = _list_terms(), config.linear_change_deviations[0]
    priors = [
        (linear, cosine, config.constant_log_odds * (linear == smallest and not k), k)
        for linear in config.linear_change_deviations
        for k, cosine in enumerate(config.cosine_change_deviations)
        if not k or linear / 200 < cosine < 60 * linear
    ]
    linear, cosine, log_odds, rank = np.array(priors).T[..., None]
    deviations = np.where(x_terms == 1, linear, cosine / np.maximum(x_terms - 1, 1) ** _DECAY_IN_X)
    deviations = np.where(x_terms == 0, 30, deviations / np.maximum(y_terms, 1) ** _DECAY_IN_Y)
    return deviations, (log_odds - config.change_penalty * rank)[:, 0]


@functools.cache
def _make_x_basis(dtype: np.dtype) -> np.ndarray:
    u = np.linspace(0, 1, SHAPE_NODES)[:, None]
    cosines = np.cos(np.pi * np.arange(2, _TERM_COUNTS[0]) * (0.05 + 0.9 * u))
    return np.column_stack([u**0, 2 * u - 1, cosines]).astype(dtype)


def _make_y_basis(positions: Array, margin: Array) -> Array:
    centred = positions - average(positions, margin)
    u = soft_clip(safe_divide(centred, 3 * xp.sqrt(average(centred**2, margin))), 1)[:, None]
    cosines = xp.cos(np.pi * np.arange(2, len(_TERM_COUNTS) + 1, dtype=u.dtype) * (u + 1) / 2)
    return xp.column_stack([3 * u, cosines])


def fit_log_linear(
    counts: Float[Array, "nodes classes"], margin: Array, positions: Array, config: ShapeConfig
) -> tuple[Float[Array, "nodes classes"], Array]:
    """Return the probabilities and the degrees of freedom. `positions` order the classes in y."""
    row_counts, class_counts = counts.sum(axis=1), counts.sum(axis=0)
    phi, psi = _make_x_basis(counts.dtype), _make_y_basis(positions, margin)
    (y_terms, x_terms), tiny = _list_terms(), xp.finfo(counts.dtype).tiny

    def match_margin(beta: Array, base: Array, totals: Array, steps: int) -> tuple[Array, Array]:
        """Return exp(a_j) and the probabilities, by Sinkhorn's scaling towards `totals`."""
        table = xp.zeros((_TERM_COUNTS[0], len(_TERM_COUNTS)), counts.dtype)
        logits = matmul(matmul(phi, set_at(table, (x_terms, y_terms), beta)), psi.T)
        logits -= xp.where(class_counts > 0, logits, -1e9).max(axis=1, keepdims=True)
        odds = xp.exp(xp.clip(logits, -30, 10))

        def rescale(_: Array, base: Array) -> Array:
            base = totals / (matmul(row_counts / (matmul(odds, base) + tiny), odds) + tiny)
            return base / (base.max() + tiny)

        base = fori_loop(steps, rescale, base)
        return base, odds * base / (matmul(odds, base)[:, None] + tiny)

    def compute_log_likelihood(probabilities: Array) -> Array:
        return (counts * xp.log(probabilities + 1e-30)).sum()

    def take_newton_step(state: PyTree) -> PyTree:
        beta, base, probabilities, _, remaining_steps = state
        expected = probabilities * row_counts[:, None]
        centred = psi.T.copy() - matmul(probabilities, psi)[..., None]
        covariance = matmul(centred * expected[:, None], centred.mT)
        covariance = covariance.swapaxes(0, 1)[..., y_terms] * phi[:, x_terms]
        gram = matmul(phi.T, covariance)[y_terms, x_terms]
        gradient = matmul(phi.T, matmul(counts - expected, psi))[x_terms, y_terms]
        target = gradient + matmul(gram, beta)
        updated, degrees_of_freedom = average_ridge_fits(gram, target, *_make_priors(config))
        step = updated - beta
        slope, curvature = (step * gradient).sum(), (step * matmul(gram, step)).sum()
        # The prior may lower the likelihood. A larger fall is an overshoot, as with a rare class.
        minimum = (
            compute_log_likelihood(probabilities) + 2 * xp.minimum(slope - curvature / 2, 0) - 1
        )

        def halve_step(trial: PyTree) -> PyTree:
            fraction = trial[0] / 2
            matched = match_margin(beta + fraction * step, base, class_counts, _SINKHORN_STEPS)
            return (
                fraction,
                *matched,
                (compute_log_likelihood(matched[1]) < minimum) & (fraction > _MIN_STEP),
            )

        trial = xp.full_like(slope, 2), base, probabilities, xp.array(True)
        trial = while_loop(lambda old: old[-1], halve_step, trial)
        degrees_of_freedom -= len(_TERM_COUNTS)
        return (
            beta + trial[0] * step,
            *trial[1:3],
            degrees_of_freedom,
            (remaining_steps - 1) * (curvature > _NEWTON_TOLERANCE),
        )

    has_rows, zeros = row_counts.sum() > 0, xp.zeros(len(x_terms), counts.dtype)
    state = (
        zeros,
        *match_margin(zeros, margin, class_counts, 1),
        zeros[0],
        has_rows * np.int32(_MAX_NEWTON_STEPS),
    )
    state = while_loop(lambda old: old[-1] > 0, take_newton_step, state)
    beta, base, _, degrees_of_freedom, _ = state
    _, probabilities = match_margin(beta, base, margin * row_counts.sum(), 4 * _SINKHORN_STEPS)
    return xp.where(has_rows, probabilities, margin), xp.maximum(degrees_of_freedom, 0)
