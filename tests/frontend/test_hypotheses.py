"""Hypothesis tests: their size, their power, and their agreement with classical tests."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxcdf
from jaxcdf import core

LINE = core.Family(lambda p, x, t: norm.cdf(t, p[0] + p[1] * x, p[2]), [0, 0, 30])


def compute_pvalue(hypothesis, x, y, column=None, **options):
    fitted = core.fit(x, y, 1.0, **options)
    return float(core.test_hypothesis(fitted, hypothesis, column=column, resamples=199).pvalue)


def draw_clusters(rng, x):
    labels = (30 * x).astype(int)
    return {"y": rng.normal(size=30)[labels] + rng.normal(size=len(x)), "cluster": labels}


def draw_censored(rng, x):
    times, limits = rng.weibull(1.5, len(x)), rng.exponential(np.exp(1 - 2 * x))
    return {"y": np.minimum(times, limits), "event": times <= limits}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hypothesis", "draw"),
    [
        ("no_effect", lambda rng, x: {"y": rng.poisson(1, len(x))}),
        ("no_effect", lambda rng, x: {"y": rng.random(len(x)), "sample_weight": 0.1 + x}),
        ("no_effect", draw_clusters),
        ("no_effect", draw_censored),
        ("linear", lambda rng, x: {"y": 1e3 * x + np.exp(2 * x) * (rng.gamma(4, size=len(x)) - 4)}),
        ("decreasing", lambda rng, x: {"y": rng.standard_t(2, len(x))}),
    ],
)
def test_pvalues_are_uniform_under_the_null(hypothesis, draw):
    rng = np.random.default_rng(0)
    pvalues = [compute_pvalue(hypothesis, x, **draw(rng, x)) for x in rng.random((50, 120))]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.005


def test_resamples_follow_serial_noise():
    rng, x = np.random.default_rng(0), np.arange(400.0)
    series = [np.convolve(rng.normal(size=439), 0.8 ** np.arange(40), "valid") for _ in range(12)]
    assert np.median([compute_pvalue("no_effect", x, y) for y in series]) < 0.01
    assert np.median([compute_pvalue("no_effect", x, y, serial=True) for y in series]) > 0.2


@pytest.mark.parametrize(
    ("hypothesis", "feature", "draw"),
    [
        ("no_effect", "location", lambda x, noise: x + noise),
        ("no_effect", "spread", lambda x, noise: 4**x * noise),
        ("no_effect", "location", lambda x, noise: np.sin(40 * x) + noise),
        ("linear", "mean", lambda x, noise: 5 * x * x + noise),
        ("increasing", None, lambda x, noise: 9 * x - 4 * (x > 0.5) + noise),
        ("increasing", "lower tail", lambda x, noise: x + 6**x * noise),
    ],
)
def test_alternatives_are_rejected_and_named(hypothesis, feature, draw):
    rng = np.random.default_rng(1)
    x = rng.random(500)
    result = jaxcdf.fit(x, draw(x, rng.normal(size=500))).test_hypothesis(hypothesis)
    assert result.pvalue <= 0.01 and feature in (None, result.feature)


@pytest.fixture(scope="module")
def table_fit():
    rng, n = np.random.default_rng(2), 400
    age = rng.uniform(20, 80, n)
    table = {"age": age, "dose": age / 20 + rng.normal(size=n), "site": rng.choice(list("abc"), n)}
    y = np.sin(age / 8) + (table["site"] == "b") + rng.normal(0, 0.7, n)
    return jaxcdf.fit(pd.DataFrame(table).mask(np.eye(n, 3, 1, bool)), y)


def test_a_column_is_tested_given_the_others(table_fit):
    test = table_fit.test_hypothesis
    assert test("no_effect", column="dose").pvalue > 0.05 < test("linear", column="dose").pvalue
    assert test("no_effect", column="site").pvalue == test("linear", column="age").pvalue == 0.001
    assert test("increasing", column="age").pvalue < 0.01 < test("increasing", column="dose").pvalue
    assert test("linear").plot().get_xlabel() == "age"


def test_result_reads_like_that_of_scipy_and_follows_its_seed():
    x, y = np.random.default_rng(3).random((2, 80))
    fit = jaxcdf.fit(x, y)
    result = fit.test_hypothesis("no_effect", resamples=99)
    statistic, pvalue = result
    assert (statistic, pvalue) == (result.statistic, result[1])
    assert pvalue == pytest.approx((1 + np.sum(result.null_distribution >= statistic)) / 100)
    assert tuple(fit.test_hypothesis("no_effect", resamples=99)) == tuple(result)
    assert fit.test_hypothesis("no_effect", resamples=99, seed=1).statistic != statistic
    rescaled = jaxcdf.fit(1e6 * x[::-1] - 5, np.exp(y[::-1]), bandwidth=1e6)
    assert_allclose(list(rescaled.test_hypothesis("no_effect", resamples=99)), list(result))


def test_family_is_fitted_by_maximum_likelihood_in_the_units_of_the_data():
    rng = np.random.default_rng(4)
    x = rng.uniform(0, 1000, 300)
    y = 20 + x / 50 + rng.normal(0, 3, 300)
    result, line = jaxcdf.fit(x, y).test_hypothesis(LINE), stats.linregress(x, y)
    expected = line.intercept, line.slope, np.std(y - line.intercept - line.slope * x)
    assert_allclose(result.parameters, expected, rtol=2e-3)
    assert result.pvalue > 0.05
    assert jaxcdf.fit(x, y + 15 * rng.exponential(size=300)).test_hypothesis(LINE).pvalue < 0.01
    with pytest.raises(ValueError, match="initial parameters"):
        jaxcdf.fit(x, y).test_hypothesis(core.Family(LINE.cdf, [1e9, 0, 1]))


def test_discrete_family_detects_overdispersion():
    rng = np.random.default_rng(5)
    family = core.Family(lambda p, x, t: poisson.cdf(t, jnp.exp(p[0] + p[1] * x)), [0, 0])
    x = rng.random(300)
    mixed = rng.poisson(np.exp(1 + x) * rng.gamma(3, 1 / 3, 300))
    assert jaxcdf.fit(x, rng.poisson(np.exp(1 + x))).test_hypothesis(family).pvalue > 0.05
    assert jaxcdf.fit(x, mixed).test_hypothesis(family).feature == "spread"


def test_unsupported_combinations_name_their_cause(table_fit):
    x = np.linspace(0, 1, 40)
    censored = jaxcdf.fit(x, **draw_censored(np.random.default_rng(0), x))
    for fit, arguments, message in (
        (table_fit, ["monotone"], "Unknown hypothesis"),
        (table_fit, ["no_effect", "Dose"], "Did you mean 'dose'"),
        (table_fit, ["increasing"], "needs a column"),
        (table_fit, ["linear", "site"], "ordered categories"),
        (table_fit, [LINE, "age"], "column must be None"),
        (table_fit, [LINE.cdf], "core.Family"),
        (censored, ["linear"], "Censored rows"),
    ):
        with pytest.raises(ValueError, match=message):
            fit.test_hypothesis(*arguments)


@pytest.mark.usefixtures("float64")
def test_core_under_jit_and_vmap_matches_the_front_end():
    x, y = np.random.default_rng(6).random((2, 2, 60))

    def test_all(x, y):
        fitted = core.fit(x, y, 0.5)
        return jnp.array(
            [core.test_hypothesis(fitted, null) for null in ("no_effect", "increasing")]
        )

    fit = jaxcdf.fit(x[1], y[1])
    expected = [list(fit.test_hypothesis(null)) for null in ("no_effect", "increasing")]
    assert_allclose(jax.jit(jax.vmap(test_all))(x, y)[1], expected, rtol=1e-6)


@pytest.mark.usefixtures("float64")
def test_cramer_von_mises_statistic_matches_quadrature():
    x, y = np.random.default_rng(7).random((2, 30))
    at, u = np.array([0.3, 0.6]), (np.arange(200_000) + 0.5) / 200_000
    integrals = []
    for point in at:
        weights = oracle.weights(x, 0.3, point)
        integrals.append(
            integrate.trapezoid(((y <= stats.norm.ppf(u, point)[:, None]) @ weights - u) ** 2, u)
        )
    actual = core.compute_cramer_von_mises(x, y, 0.3, at, lambda x, t: norm.cdf(t, x))
    assert_allclose(actual, 30 * 0.3**0.5 * np.mean(integrals), rtol=1e-4)
