"""Smoothing in y, the scores and refinement: values against loops, and gradients against steps."""

import jax
import numpy as np
import optax
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxcdf
from jaxcdf import core

pytestmark = pytest.mark.usefixtures("float64")
RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, 40)
Y = np.sin(3 * X) + 0.3 * RNG.normal(size=40)
Q = np.array([1e-6, 0.3, 0.9])


def assert_gradient_matches_steps(function, *args, step=1e-6, rtol=1e-5):
    function, rng = jax.jit(function), np.random.default_rng(1)
    slopes = jax.jit(jax.grad(function, range(len(args))))(*args)
    for k, (arg, slope) in enumerate(zip(args, slopes, strict=True)):
        direction = rng.normal(size=np.shape(arg))
        ends = [function(*args[:k], arg + s * direction, *args[k + 1 :]) for s in (step, -step)]
        assert abs(ends[0] - ends[1]) > 0
        assert_allclose(np.sum(slope * direction), (ends[0] - ends[1]) / (2 * step), rtol=rtol)


@pytest.mark.parametrize("g", [1e-4, 0.2, 50.0])
def test_smoothed_cdf_is_a_mixture_that_the_quantile_inverts(g):
    t = core.quantile(X, Y, 0.5, 0.9, Q, y_bandwidth=g)
    assert_allclose(norm.cdf((t[:, None] - Y) / g) @ oracle.weights(X, 0.5, 0.9), Q, atol=1e-10)
    assert_allclose(core.cdf(X, Y, 0.5, 0.9, t, y_bandwidth=g), Q, atol=1e-10)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("g", [1e-3, 0.03, 0.2])
def test_smoothed_quantile_is_the_smallest_root_with_negative_weights(g, raw):
    t, q = np.linspace(-3, 3, 12_001), np.linspace(0.02, 0.98, 49)
    at, options = np.array([-1.1, -1, 1, 1.2]), {"y_bandwidth": g, "raw": raw, "degree": 2}
    cdf = np.asarray(core.cdf(X, Y, 0.6, at, t, **options))
    assert (np.diff(cdf).min() < -1e-6) == raw
    expected = t[(cdf[:, None] >= q[:, None]).argmax(axis=-1)]
    assert_allclose(core.quantile(X, Y, 0.6, at, q, **options), expected, atol=5e-4)


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"raw": False}], ids=str)
def test_smoothed_density_is_the_derivative_of_smoothed_cdf(options):
    def call(function, t):
        return function(X, Y, 0.5, 1.0, t, y_bandwidth=0.1, **options)

    t = np.linspace(-1, 1.5, 26)
    expected = (call(core.cdf, t + 1e-6) - call(core.cdf, t - 1e-6)) / 2e-6
    assert (expected.min() < -0.01) == options.get("raw", True)
    assert_allclose(call(core.density, t), expected, atol=1e-7)


def compute_central_differences(function, values, step=1e-7):
    steps = step * np.eye(len(values))
    return np.array([function(values + s) - function(values - s) for s in steps]) / (2 * step)


TIED_SCORES = {
    "crps": lambda y: core.crps(X, y, 0.5, degree=0).sum(),
    "crps_of_pair": lambda y: core.crps(X, y, 0.5, 0.1, 0.5, degree=0),
    "density": lambda y: core.density(X, y, 0.5, 0.1, 0.3, degree=0, y_bandwidth=0.2, raw=False),
    "restricted_mean": lambda y: core.mean(X, y, 0.5, 0.1, degree=0, horizon=0.7),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TIED_SCORES)
def test_gradient_at_tied_y_is_the_central_difference(name):
    function, y = jax.jit(TIED_SCORES[name]), np.round(2 * Y) / 2
    assert_allclose(jax.grad(function)(y), compute_central_differences(function, y), atol=1e-6)


def test_quantile_gradient_is_shared_among_tied_rows_by_weight():
    y = np.round(2 * Y) / 2
    median, gradient = jax.value_and_grad(lambda y: core.quantile(X, y, 0.5, 0.1, 0.5, degree=0))(y)
    tied_weights = oracle.weights(X, 0.5, 0.1, degree=0) * (y == median)
    assert_allclose(gradient, tied_weights / tied_weights.sum(), atol=1e-12)


@pytest.mark.parametrize("degree", [0, 1])
def test_crps_gradient_at_zero_weight_is_the_one_sided_derivative(degree):
    function = jax.jit(lambda w: core.crps(X, Y, 2.0, 0.0, 0.5, degree=degree, sample_weight=w))
    weights = 1.0 * (np.arange(40) % 3 > 0) * (Y.min() < Y) * (Y.max() > Y)
    expected = [(function(weights + s) - function(weights)) / 1e-7 for s in 1e-7 * np.eye(40)]
    assert_allclose(jax.grad(function)(weights), expected, atol=1e-6)


@pytest.mark.slow
def test_smoothed_estimates_have_gradients_in_everything():
    def both(x, y, h, at, value, g):
        call_options = x, y, h, at, value
        return core.quantile(*call_options, y_bandwidth=g) + 3 * core.cdf(
            *call_options, y_bandwidth=g
        )

    assert_gradient_matches_steps(both, X, Y, 0.5, 0.2, 0.4, 0.2)


def test_scores_leave_each_row_out():
    grid, expected = np.sort(Y), []
    for i in range(40):
        w = oracle.weights(X, 0.5, X[i], sample_weight=1.0 * (np.arange(40) != i))
        squares = (oracle.proper_cdf(w, Y, grid) - (grid >= Y[i])) ** 2
        residual = Y[i] - oracle.quantile(w, Y, [0.3])[0]
        expected.append(
            [w @ (Y[i] >= Y), squares[:-1] @ np.diff(grid), max(0.3 * residual, -0.7 * residual)]
        )
    actual = core.pit(X, Y, 0.5), core.crps(X, Y, 0.5), core.pinball(X, Y, 0.5, q=0.3)
    assert_allclose(np.transpose(actual), expected, atol=1e-12)
    assert_allclose(core.crps(X[1:], Y[1:], 0.5, X[0], Y[0]), expected[0][1])
    with pytest.raises(ValueError, match="both at and t"):
        core.crps(X, Y, 0.5, at=0.1)


@pytest.mark.slow
def test_scores_have_gradients():
    def loss(x, h):
        return core.crps(x, Y, h).mean() + core.pinball(x, Y, h, y_bandwidth=0.2).mean()

    assert_gradient_matches_steps(loss, X, 0.5)


@pytest.mark.slow
def test_refined_bandwidth_has_the_gradient_of_the_minimum():
    def refined(x, w):
        return core.refine_bandwidth(x, Y, 0.3, kernel="gaussian", degree=0, sample_weight=w)

    assert_gradient_matches_steps(refined, X, np.ones(40), step=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_equal_optimiser_does_not_recompile(compilations):
    def refined(rate):
        return float(
            core.refine_bandwidth(X, Y, 2.0, optimizer=optax.adam(rate), steps=3, degree=0)
        )

    first = refined(0.1)
    compilations.clear()
    assert refined(0.1) == first and not compilations
    assert refined(0.2) < first


def test_numpy_kernel_matches_its_jax_equivalent():
    kernel = jaxcdf.on_host(oracle.KERNELS["epanechnikov"])
    assert_allclose(
        core.weights(X, 0.5, 0.1, kernel=kernel), oracle.weights(X, 0.5, 0.1), atol=1e-8
    )
