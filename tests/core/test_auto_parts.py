"""The default estimator's numerical parts, against their textbook forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.interpolate import make_smoothing_spline

from jaxcdf.core.estimators.auto import kalman
from jaxcdf.core.estimators.auto.config import ShapeConfig
from jaxcdf.core.estimators.auto.log_linear import average_ridge_fits
from jaxcdf.core.estimators.auto.residual_distribution import fit_marginal

pytestmark = pytest.mark.usefixtures("float64")
RNG = np.random.default_rng(0)
U = np.r_[0, np.sort(RNG.uniform(size=38)), 1]
Y, PRECISION = np.sin(5 * U) + 0.2 * RNG.normal(size=40), RNG.uniform(5, 50, 40)


def run_kalman_smoother(rate, is_cubic, start, precision=PRECISION, jump=0 * U):
    columns = (part[:, None] for part in (np.diff(U, append=1), jump, np.full(40, rate)))
    flags = np.array([[is_cubic], [not is_cubic]], float)
    actual = kalman.run_kalman_smoother(
        kalman.StateSpaceModel(*columns, *flags, tuple(np.array(start)[:, None])), Y, precision
    )
    return [np.squeeze(part) for part in actual]


def test_cubic_family_is_scipys_smoothing_spline():
    expected = make_smoothing_spline(U, Y, w=PRECISION, lam=1 / 300)(U)
    assert_allclose(run_kalman_smoother(300.0, True, [1e7, 1e7, 0])[1], expected, atol=1e-5)


def test_quintic_family_with_a_jump_and_gaps_is_a_gaussian_process():
    s, t = np.minimum(U, U[:, None]), np.maximum(U, U[:, None])
    prior = (
        900 * s**3 * (s * s - 5 * s * t + 10 * t * t) / 120
        + 2
        + 3 * s * t
        + (s * t) ** 2
        + 0.7 * (s > U[20])
    )
    observed = np.arange(40) % 4 > 0
    total = prior[observed][:, observed] + np.diag(1 / PRECISION[observed])
    gain = np.linalg.solve(total, prior[observed]).T
    evidence, mean, variance = run_kalman_smoother(
        900.0, False, [2.0, 3, 4], PRECISION * observed, 0.7 * np.eye(40)[20]
    )
    assert_allclose(mean, gain @ Y[observed], atol=1e-9)
    assert_allclose(variance, np.diag(prior - gain @ prior[observed]), atol=1e-9)
    constant = np.log(PRECISION[observed] / (2 * np.pi)).sum() / 2
    assert_allclose(evidence + constant, stats.multivariate_normal(cov=total).logpdf(Y[observed]))


def test_ridges_are_averaged_by_their_evidence():
    design, deviations = np.vander(U, 4), np.array([[0.1, 0.1, 3, 3], [9, 9, 9, 9], [3, 5, 3, 1]])
    totals = [design * d**2 @ design.T + np.eye(40) for d in deviations]
    probabilities = np.array([stats.multivariate_normal(cov=total).pdf(Y) for total in totals]) * [
        1,
        2,
        1,
    ]
    fits = [
        d**2 * (design.T @ np.linalg.solve(total, Y))
        for d, total in zip(deviations, totals, strict=True)
    ]
    actual, _ = average_ridge_fits(design.T @ design, Y @ design, deviations, np.log([1, 2, 1]))
    assert_allclose(actual, probabilities @ fits / probabilities.sum(), rtol=1e-8)


@pytest.mark.parametrize(
    "distribution", [stats.norm(), stats.t(3), stats.expon(-0.7), stats.uniform(-2, 4)]
)
def test_residual_distribution_recovers_known_tails(distribution):
    z = distribution.ppf((np.arange(4000) + 0.5) / 4000)
    knots, masses, _ = jax.jit(fit_marginal, static_argnums=2)(z, np.ones(4000), ShapeConfig())
    below = np.cumsum(masses)[:-1]
    inner = (below > 0.005) & (below < 0.995)
    assert_allclose(
        stats.norm.ppf(distribution.cdf(knots[inner])), stats.norm.ppf(below[inner]), atol=0.12
    )
