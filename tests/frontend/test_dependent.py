"""Clustered and serial rows through `fit`. benchmarks/marks.py has the full study."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import jaxcdf

N, AT = 500, np.linspace(-0.8, 0.8, 9)
EVEN, LABELS = np.linspace(-1, 1, N), np.arange(N) // 10
QUICK = {"bandwidth": 0.5}  # the band does not depend on the estimator


def make_clustered_data(rng, x=None):
    x = rng.uniform(-1, 1, 50)[LABELS] if x is None else x
    return x, np.sin(2 * x) + 0.8 * rng.normal(size=50)[LABELS] + 0.6 * rng.normal(size=N)


def make_serial_data(rng, shocks=1, autocorrelation=0.0):
    noise = lfilter(np.ones(shocks), [1, -autocorrelation], rng.normal(size=N + 50))[50:]
    return EVEN, np.sin(2 * EVEN) + noise * np.sqrt((1 - autocorrelation**2) / shocks)


def get_width(band):
    return np.mean(band.upper - band.lower)


def covers_truth(band):
    return ((band.lower <= np.sin(2 * AT)) & (np.sin(2 * AT) <= band.upper)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "call_options"),
    [
        (make_clustered_data, {"cluster": LABELS}),
        (lambda rng: make_clustered_data(rng, rng.uniform(-1, 1, N)), {"cluster": LABELS}),
        (lambda rng: make_serial_data(rng, autocorrelation=0.7), {}),
        (lambda rng: make_serial_data(rng, shocks=10), {}),
    ],
    ids=["schools", "panel", "autoregressive", "moving average"],
)
def test_band_covers_with_bounded_width(draw, call_options):
    fits = (jaxcdf.fit(*draw(np.random.default_rng(k)), **call_options, **QUICK) for k in range(20))
    bands = [fit.quantile_band(AT, 0.5) for fit in fits]
    assert sum(map(covers_truth, bands)) >= 18 and np.median(list(map(get_width, bands))) < 2.5


@pytest.mark.slow
def test_cluster_labels_barely_widen_a_band_of_independent_rows():
    options, is_detected = ({"serial": False}, {}, {"serial": True}, {"cluster": LABELS}), []
    for seed in range(6):
        x, y = make_serial_data(np.random.default_rng(seed))
        is_detected.append(
            [get_width(jaxcdf.fit(x, y, **o, **QUICK).quantile_band(AT, 0.5)) for o in options]
        )
    assert (np.mean(is_detected, axis=0) / np.mean(is_detected, axis=0)[0]).max() < 1.1


def test_few_clusters_give_a_wide_band():
    x, y = make_serial_data(np.random.default_rng(0))
    fits = [jaxcdf.fit(x, y, cluster=np.arange(N) % count, **QUICK) for count in (1, 2, 5, 50)]
    one, two, five, fifty = (get_width(fit.quantile_band(AT, 0.5)) for fit in fits)
    assert one == two == np.inf and five > 1.5 * fifty and "no band" in fits[1].summary()


def test_labels_of_any_type_and_rows_in_any_order_give_the_same():
    x, y = make_clustered_data(np.random.default_rng(0))
    baseline = jaxcdf.fit(x, y, cluster=LABELS, **QUICK).quantile_band(AT, 0.5).upper
    frame = pd.DataFrame({"x": x, "y": y, "school": [f"s{k}" for k in LABELS]}).sample(
        N, random_state=0
    )
    codes = frame.index // 10
    tuples, dates = [(k % 7, str(k // 7)) for k in codes], pd.to_datetime(codes, unit="D")
    for labels in ("school", frame.school.astype("category"), tuples, dates, codes * 2**55):
        fit = jaxcdf.fit("x", "y", data=frame, cluster=labels, **QUICK)
        assert_allclose(fit.quantile_band(AT, 0.5).upper, baseline)
    assert "clusters   50, within which rows have a correlation of about 0.6" in fit.summary()
    with pytest.warns(jaxcdf.MissingDataWarning):
        assert jaxcdf.fit(x, y, cluster=[None, *LABELS[1:]], **QUICK).n == N - 1


def test_row_is_scored_without_its_cluster():
    x, y = make_clustered_data(np.random.default_rng(0))
    cluster_mask, other_mask = LABELS == 3, LABELS != 3
    without = jaxcdf.fit(x[other_mask], y[other_mask], **QUICK).pit(
        x[cluster_mask], y[cluster_mask]
    )
    assert_allclose(jaxcdf.fit(x, y, cluster=LABELS, **QUICK).pit()[cluster_mask], without)


def test_serial_noise_on_shuffled_dates_is_detected_and_not_overfitted():
    x, y = make_serial_data(np.random.default_rng(0), autocorrelation=0.7)
    days, order = pd.date_range("2020-01-01", periods=N), np.random.default_rng(1).permutation(N)
    fit, naive = (
        jaxcdf.fit(days[order], y[order], serial=call_options) for call_options in (None, False)
    )
    assert "serial" in fit.summary() and "serial" not in naive.summary()
    errors = [np.std(f.mean(days) - np.sin(2 * x)) for f in (fit, naive)]
    assert errors[0] < errors[1] / 2 and fit.bandwidth > 5 * naive.bandwidth


@pytest.mark.parametrize(
    "curve", [np.zeros(N), 30 * np.sin(20 * EVEN), 10.0 * (EVEN > 0.1), 50 * abs(EVEN)]
)
@pytest.mark.parametrize("noise", [0, 1])
def test_smooth_trend_is_not_detected_as_serial_noise(curve, noise):
    y = curve + noise * np.random.default_rng(0).exponential(size=N)
    assert "serial" not in jaxcdf.fit(EVEN, y, **QUICK).summary()


def test_serial_noise_is_detected_in_a_long_series():
    shocks = np.random.default_rng(0).normal(size=70_001)
    for fraction, is_detected in ((0, False), (0.1, True)):
        fit = jaxcdf.fit(np.arange(70_000), shocks[1:] + fraction * shocks[:-1], **QUICK)
        assert ("serial" in fit.summary()) == is_detected


def test_halves_of_a_panel_do_not_differ_and_the_papers_band_widens():
    is_detected = []
    for rng in map(np.random.default_rng, range(6)):
        halves = [make_clustered_data(rng, rng.uniform(-1, 1, N)) for _ in range(2)]
        fits = [jaxcdf.fit(*half, cluster=LABELS, **QUICK) for half in halves]
        band = jaxcdf.difference_band(*fits, AT, q=0.5)
        is_detected.append(((band.lower > 0) | (band.upper < 0)).any())
    assert not any(is_detected)
    x, y = make_serial_data(rng)
    copied = jaxcdf.fit(x[LABELS * 10], y[LABELS * 10], cluster=LABELS, **QUICK)
    single = jaxcdf.fit(x[::10], y[::10], **QUICK)
    widths = [get_width(fit.mean_band(AT, method="certainty")) for fit in (copied, single)]
    assert_allclose(*widths, rtol=0.15)  # ten copies of a row are worth one
