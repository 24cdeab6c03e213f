"""Circular covariates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcdf
from jaxcdf import core

RNG = np.random.default_rng(0)
HOUR = RNG.uniform(0, 24, 400)


def compute_mean(hour):
    return 2 * np.sin(2 * np.pi * np.asarray(hour) / 24)


Y = compute_mean(HOUR) + 0.5 * RNG.normal(size=400)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["auto", "local_polynomial", "adjusted_nw"])
def test_estimate_is_periodic_and_continuous(estimator):
    fit = jaxcdf.fit(HOUR, Y, period=24, estimator=estimator)
    assert_allclose(fit.cdf([-23, 49], [0, 1]), fit.cdf([1, 1], [0, 1]), atol=1e-9)
    assert_allclose(fit.mean(23.9999), fit.mean(0), atol=1e-3)
    assert_allclose(fit.mean(np.arange(24)), compute_mean(np.arange(24)), atol=0.3)


@pytest.mark.usefixtures("float64")
def test_paper_estimator_matches_a_sample_repeated_in_three_periods():
    at, t = np.array([0.2, 12, 23.5]), np.array([-1.0, 0.5])
    expected = core.cdf(np.r_[HOUR - 24, HOUR, HOUR + 24], np.tile(Y, 3), 3.0, at, t)
    assert_allclose(core.cdf(HOUR + 48, Y, 3.0, at, t, period=24), expected, atol=1e-10)


def test_band_wraps_around_and_holds_the_truth():
    at = np.array([0, 6, 12, 18, 24 - 1e-6])
    band = jaxcdf.fit(HOUR, Y, period=24).mean_band(at)
    assert_allclose([band.lower[0], band.upper[0]], [band.lower[-1], band.upper[-1]], atol=1e-3)
    assert ((band.lower < compute_mean(at)) & (compute_mean(at) < band.upper)).all()
    assert (band.upper - band.lower)[0] < np.ptp(Y) / 5


@pytest.mark.parametrize("period", [365.25, pd.Timedelta(days=365.25)])
def test_dates_of_several_years_share_one_season(period):
    days = np.random.default_rng(1).integers(0, 3650, 400)
    dates, site = np.datetime64("2010-01-01") + days, np.where(days % 2, "a", "b")
    y = compute_mean(days / 365.25 * 24) + Y - compute_mean(HOUR)
    fit = jaxcdf.fit({"day": dates, "site": site}, y, period={"day": period})
    assert_allclose(fit.mean({"day": np.datetime64("2031-04-02"), "site": "a"}), 2, atol=0.2)
    assert "day 365.25 days" in fit.summary()


@pytest.mark.parametrize(
    ("period", "message"),
    [
        (24, "must be a dict by name"),
        ({"huor": 24}, "Did you mean 'hour'"),
        ({"hour": -1}, "period must be positive"),
        ({"site": 2}, "'site' holds categories"),
    ],
)
def test_invalid_period_is_refused(period, message):
    with pytest.raises(ValueError, match=message):
        jaxcdf.fit({"hour": HOUR, "site": HOUR > 5}, Y, period=period)
