"""Censored rows through `fit`. benchmarks/marks.py has the full study."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.survfunc import SurvfuncRight

import jaxcdf
from jaxcdf import FollowUpWarning

N, AT, T = 500, np.linspace(-0.8, 0.8, 9), np.array([0.1, 0.3, 0.6])
RATE = np.exp(AT)[:, None]


def make_censored_data(seed, end=np.inf, integer_times=False):
    """Exponential times, of which some 45% are censored, the more so at a low x."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, N)
    time = rng.exponential(np.exp(-x))
    censoring_time = np.minimum(rng.exponential(1.2 + 0.5 * x), end)
    time, censoring_time = (np.ceil(v * 5) if integer_times else v for v in (time, censoring_time))
    return {"x": x, "y": np.minimum(time, censoring_time), "event": time <= censoring_time}


@pytest.fixture(scope="module")
def study():
    return jaxcdf.fit("x", "y", data=make_censored_data(0, end=1.0), event="event")


@pytest.mark.slow
def test_default_recovers_the_survival_curve_of_continuous_and_integer_times():
    for integer_times, t in ((False, T), (True, np.array([1, 2, 4]))):
        actual = np.mean(
            [
                jaxcdf.fit(**make_censored_data(k, integer_times=integer_times)).sf(AT, t)
                for k in range(4)
            ],
            axis=0,
        )
        assert_allclose(actual, np.exp(-RATE * t / (5 if integer_times else 1)), atol=0.05)


@pytest.mark.slow
def test_bands_cover_with_bounded_width():
    truths = (
        np.exp(-RATE * T),
        np.log(4 / 3) / RATE[:, 0],
        -np.expm1(-0.6 * RATE[:, 0]) / RATE[:, 0],
    )
    covered, widths = [], []
    for seed in range(20):
        fit = jaxcdf.fit(**make_censored_data(seed, end=2.0), bandwidth=0.6, degree=0)
        bands = fit.sf_band(AT, T), fit.quantile_band(AT, 0.25), fit.mean_band(AT, horizon=0.6)
        covered.append(
            [((b.lower <= f) & (f <= b.upper)).all() for b, f in zip(bands, truths, strict=True)]
        )
        widths.append([np.mean(b.upper - b.lower) for b in bands])
    assert (
        np.sum(covered, axis=0).min() >= 17
        and (np.median(widths, axis=0) < [0.35, 0.6, 0.15]).all()
    )


def test_band_width_matches_greenwood_when_x_is_irrelevant():
    rng = np.random.default_rng(0)
    x, (time, censoring_time) = rng.integers(0, 2, 2 * N), rng.exponential(size=(2, 2 * N))
    y, event = np.minimum(time, censoring_time), time <= censoring_time
    reference_values = SurvfuncRight(y[x == 0], event[x == 0])
    k = np.searchsorted(reference_values.surv_times, [0.3, 0.9])
    fit = jaxcdf.fit(x, y, event=event, bandwidth=0.6, degree=0)
    band = fit.sf_band(0, reference_values.surv_times[k], simultaneous="none")
    assert_allclose(band.estimate, reference_values.surv_prob[k])
    assert_allclose(band.upper - band.lower, 2 * 2.1 * reference_values.surv_prob_se[k], rtol=0.2)


@pytest.mark.slow
def test_past_the_follow_up_there_is_no_estimate_but_still_a_bound(study):
    with pytest.warns(FollowUpWarning, match="past the follow-up"):
        curve, median = study.sf_band(AT, [0.9, 1.5]), study.quantile_band(AT, 0.95)
        mean = study.mean_band(AT, horizon=3)
    assert np.isfinite(curve.estimate[:, 0]).all() and np.isnan(curve.estimate[:, 1]).all()
    assert (curve.lower[:, 1] == 0).all() and (curve.upper[:, 1] <= curve.upper[:, 0]).all()
    assert np.isnan(median.estimate).all() and np.isinf(median.upper).all()
    assert (median.lower > 0.4).all()
    exact = -np.expm1(-3 * RATE[:, 0]) / RATE[:, 0]
    assert np.isnan(mean.estimate).all() and ((mean.lower < exact) & (exact < mean.upper)).all()


def test_restricted_mean_is_reported(study):
    with pytest.warns(FollowUpWarning, match=r"min\(y, 1\)"):
        assert_allclose(study.mean(AT), -np.expm1(-RATE[:, 0]) / RATE[:, 0], atol=0.07)
    assert study.horizon == 1 and "restricted to 1," in study.summary()
    assert "restricted to 0.5" in repr(study.mean_band(AT, horizon=0.5))


def test_training_rows_score_like_uncensored_new_rows():
    rng = np.random.default_rng(9)
    x, fit = rng.uniform(-1, 1, N), jaxcdf.fit(**make_censored_data(0), bandwidth=0.6, degree=0)
    new = fit.crps(x, rng.exponential(np.exp(-x)), horizon=0.8).mean()
    assert fit.crps(horizon=0.8).mean() == pytest.approx(new, rel=0.1)


def test_figures_mark_unidentified_values(study):
    ax = study.plot_survival(AT, np.linspace(0, 1.5, 7).tolist() * 2)
    assert "past the follow-up" in [text.get_text() for text in ax.get_legend().get_texts()]
    ax = study.plot(AT)
    assert "follow-up" in ax.get_title() and "+ censored" in [text.get_text() for text in ax.texts]


def test_empty_window_is_not_drawn_as_censoring():
    fits = [
        jaxcdf.fit(*list(make_censored_data(k).values())[:2], bandwidth=0.6, degree=0)
        for k in (0, 1)
    ]
    with pytest.warns(jaxcdf.EmptyWindowWarning):
        ax = jaxcdf.difference_band(*fits, [0, 0.5, 9], 0.3).plot()
    assert len(ax.get_legend().get_texts()) == 1


def test_all_events_equal_uncensored_rows():
    rows = make_censored_data(0) | {"event": np.ones(N, bool)}
    fits = jaxcdf.fit(**rows), jaxcdf.fit(rows["x"], rows["y"])
    assert fits[0].horizon is None and fits[0].summary() == fits[1].summary()


def test_methods_without_censoring_support_reject_events():
    def blind(key, x, y, h, at, *, t=None, q=None, level):
        return at, at, at

    fit = jaxcdf.fit(**make_censored_data(0), bandwidth=0.6, degree=0)
    for method, message in (("envelope", "no formula for censored"), (blind, "a keyword event")):
        with pytest.raises(ValueError, match=message):
            fit.cdf_band(AT, T, method=method)
    with pytest.raises(ValueError, match="cannot fit censored"):
        jaxcdf.fit(**make_censored_data(0), estimator=jaxcdf.core.Estimator())


def test_survival_band_is_narrow_at_the_start_of_follow_up():
    rng = np.random.default_rng(9)  # where the fit mixes the times and a power of them
    x = rng.random(1000)
    times, limits = rng.weibull(1.3, 1000) * (1 + x), rng.uniform(0.3, 1.8, 1000)
    fit = jaxcdf.fit(x, np.minimum(times, limits), event=times <= limits)
    assert 0.98 < fit.sf_band(0.5, 0.01).lower < np.exp(-((0.01 / 1.5) ** 1.3))
