"""The lattice, atoms and bounds of y."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcdf
from jaxcdf import core

RNG = np.random.default_rng(0)
X, AT, Q = RNG.random(3000), np.array([0.2, 0.7]), np.linspace(0.02, 0.98, 25)
COUNTS, NOISE = RNG.poisson(6 + 8 * X), RNG.normal(size=3000)


@pytest.mark.parametrize(
    "record",
    [
        lambda k: k,
        lambda k: k - 40,
        lambda k: 5 * k + 1002,
        lambda k: np.round(k / 10 + 3, 1),
        lambda k: np.float32(k / 10),
        lambda k: k * np.pi + np.e,
        np.log1p,
    ],
)
def test_cdf_and_quantiles_describe_the_recorded_values(record):
    fit, counts = jaxcdf.fit(X, record(COUNTS)), np.arange(3, 18)
    expected = stats.poisson.cdf(counts, 6 + 8 * AT[:, None])
    assert_allclose(fit.cdf(AT, record(counts)), expected, atol=0.035)
    distances = abs(fit.quantile(AT, Q)[..., None] - record(np.arange(40)))
    assert distances.min(axis=-1).max() < 1e-6
    assert_allclose(fit.quantile(AT[0], fit.cdf(AT[0], record(counts))), record(counts), atol=1e-6)


def test_decimal_quantiles_equal_the_recorded_floats():
    y = np.round(1 + X + 0.3 * NOISE, 1)
    quantiles = jaxcdf.fit(X, y).quantile(AT, Q)
    assert_array_equal(quantiles, np.round(quantiles, 1))


def test_fine_lattice_is_continuous_unless_stated():
    y = np.round(50 + 20 * X + 15 * NOISE)
    smooth, stepped = (jaxcdf.fit(X, y, discrete=discrete) for discrete in (None, True))
    assert (smooth.quantile(AT, Q) % 1 > 0).all() and (stepped.quantile(AT, Q) % 1 == 0).all()
    assert_allclose(stepped.cdf(AT, 60), smooth.cdf(AT, 60.5))
    assert "in steps of 1" in stepped.summary() and "continuous" in smooth.summary()
    assert (jaxcdf.fit(X, COUNTS // 3, discrete=False).quantile(AT, Q) % 1 > 0).all()


def test_bounds_are_inferred_only_where_the_data_crowd():
    crowded = jaxcdf.fit(X[:300], 100 * stats.beta(5, 0.8).ppf(stats.norm.cdf(NOISE[:300])))
    assert crowded.quantile(AT, 1 - 1e-9).max() <= 100 and "at most 100" in crowded.summary()
    central = jaxcdf.fit(X[:300], 0.5 + 0.08 * NOISE[:300])
    assert (central.sf(AT, 1.01) > 0).all() and "bounds" not in central.summary()


def test_stated_bounds_hold_for_estimates_and_bands():
    x, y = X[:40], 2 + 5 * stats.norm.cdf(NOISE[:40])
    fit = jaxcdf.fit(x, y, bounds=(2, 7))
    band = fit.quantile_band(AT, [0.001, 0.999])
    assert band.lower.min() == 2 and band.upper.max() == 7
    assert_array_equal(fit.cdf(AT, [2, 7]), [[0, 1]] * 2)
    assert "at least 2 and at most 7" in fit.summary()
    fitted = core.fit(x, y, estimator="auto", bounds=(2, 7))
    assert_allclose(fitted.quantile(AT, Q), fit.quantile(AT, Q), atol=1e-3)
    assert jaxcdf.fit(x, y - y.min(), bounds=(None, None)).cdf(0.5, -0.1) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, 1)}, "values outside bounds"),
        ({"bounds": (9, -9)}, "bounds must increase"),
        ({"bounds": 3}, "bounds must be two"),
        ({"discrete": "yes"}, "discrete must be True"),
        ({"discrete": True}, "evenly spaced values of y, or at most 48"),
        ({"discrete": True, "degree": 1}, 'need estimator="auto"'),
    ],
)
def test_invalid_support_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxcdf.fit(X[:100], NOISE[:100], **options)


def test_censored_fit_keeps_atoms_of_the_event_times():
    rng = np.random.default_rng(1)
    time = np.choose(rng.choice(3, 3000, p=[0.5, 0.3, 0.2]), [rng.exponential(10, 3000), 3, 8])
    end = rng.uniform(0, 15, 3000)
    fit, t = jaxcdf.fit(X, np.minimum(time, end), event=time <= end), np.array([2.9, 3, 7.9, 8])
    assert_allclose(fit.sf(0.5, t), 0.5 * np.exp(-t / 10) + [0.5, 0.2, 0.2, 0], atol=0.05)
