"""The upper tail keeps its relative precision where the CDF rounds to one."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcdf
from jaxcdf import core

pytestmark = pytest.mark.usefixtures("float64")
RNG = np.random.default_rng(0)
X = RNG.uniform(size=200)
Y = 10 * X + 0.3 * RNG.normal(size=200)


@pytest.mark.parametrize(
    "y", [Y, np.maximum(Y, 2), np.round(5 * Y + 10)], ids=["plain", "atom", "count"]
)
def test_default_sf_matches_its_z_score_in_the_far_tail(y):
    fit = jaxcdf.fit(X, y)
    t = np.ceil(fit.quantile(0.5, 0.5) + np.geomspace(0.01, 1e4, 80))
    sf, z = fit.sf(0.5, t), fit.z_score(0.5, t)
    assert_allclose(sf + fit.cdf(0.5, t), 1, atol=1e-12)
    in_tail = (z > 9) & (z < 30)
    assert in_tail.any()
    # The z-score of a count includes half of its own mass.
    expected = (fit.sf(0.5, t - 1e-9) + sf) / 2
    assert_allclose(stats.norm.isf(expected[in_tail]), z[in_tail], rtol=0.02)
    band = fit.sf_band(0.5, t)
    assert_allclose(band.estimate, sf, rtol=1e-12)
    assert ((band.lower <= sf) & (sf <= band.upper)).all()


@pytest.mark.parametrize("raw", [True, False])
def test_kernel_sf_is_the_weight_above_t(raw):
    options = {"degree": 0, "kernel": "gaussian"}
    weights, t = stats.norm.pdf(X, 0.1, 0.04), np.linspace(-1, 11, 25)
    expected = (t[:, None] < Y) @ weights / weights.sum()
    assert 0 < expected[expected > 0].min() < 1e-50
    assert_allclose(core.sf(X, Y, 0.04, 0.1, t, raw=raw, **options), expected, rtol=1e-9)
    assert_allclose(
        jaxcdf.fit(X, Y, bandwidth=0.04, **options).sf(0.1, t, raw), expected, rtol=1e-9
    )


@pytest.mark.parametrize("raw", [True, False])
def test_smoothed_sf_is_a_mixture_of_normal_tails(raw):
    t = np.linspace(0, 8, 17)
    expected = stats.norm.sf(t[:, None], Y, 0.2) @ oracle.weights(X, 0.1, 0.1, degree=0)
    actual = core.sf(X, Y, 0.1, 0.1, t, degree=0, y_bandwidth=0.2, raw=raw)
    assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("t_count", [5, 200])
@pytest.mark.parametrize("event", [None, np.arange(60) % 4 > 0], ids=["complete", "censored"])
def test_sf_complements_cdf_with_negative_weights_and_ties(raw, t_count, event):
    x, y, _ = oracle.make_edge_case_data(1)
    args = x, y, 0.5, [0.0, 1.0, 1.3, 9.0], np.linspace(-2.5, 2.5, t_count)
    options = {"raw": raw, "event": event}
    assert_allclose(core.sf(*args, **options), 1 - core.cdf(*args, **options), atol=1e-12)
