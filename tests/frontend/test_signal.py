"""Fine structure and cycles are kept, whether or not the noise is serially correlated."""

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

import jaxcdf

TIME = np.arange(1500.0)
SIGNALS = {
    "peaks": sum(6 * np.exp(-(((TIME - c) / 9) ** 2)) for c in (100, 420, 500, 930, 1300)),
    "steps": np.array([0, 6, 1, -5, 3, -4])[(TIME // 250).astype(int)],
    "chirp": 8 * np.sin(3000 / (TIME + 120)),
    "fast cycle": 3 * np.sin(2 * np.pi * TIME / 5.3) + TIME / 300,
    "two cycles": 3 * np.sin(2 * np.pi * TIME / 24) + 2 * (TIME % 7 >= 5),
    "slow and fast": 4 * np.sin(TIME / 100) + 3 * np.cos(2 * np.pi * TIME / 12),
}


@pytest.mark.parametrize("autocorrelation", [0, 0.5])
@pytest.mark.parametrize("name", SIGNALS)
def test_clear_signal_is_retained(name, autocorrelation):
    noise = lfilter([0.5], [1, -autocorrelation], np.random.default_rng(0).normal(size=len(TIME)))
    fit = jaxcdf.fit(TIME, SIGNALS[name] + noise)
    assert np.std(fit.mean(TIME) - SIGNALS[name]) < 0.3 * np.std(SIGNALS[name])
    assert autocorrelation == 0 or "serial" in fit.summary()


def test_cycle_is_resolved_at_random_x_and_reported():
    rng = np.random.default_rng(0)
    x, at = rng.uniform(0, 900, 3000), np.linspace(10, 890, 500)
    fit = jaxcdf.fit(x, np.sin(2 * np.pi * x / 3) + rng.normal(size=3000))
    assert np.std(fit.mean(at) - np.sin(2 * np.pi * at / 3)) < 0.1
    assert "300 across the range" in fit.summary()


def test_noise_has_no_cycle():
    for rng in map(np.random.default_rng, range(20)):
        noise = lfilter([1], [1, -rng.uniform(0, 0.95)], rng.standard_t(3, size=400))
        assert "cycles" not in jaxcdf.fit(TIME[:400], noise).summary()


@pytest.mark.parametrize("signal", [0, np.arange(30_000) // 7000 % 2], ids=["flat", "steps"])
def test_long_independent_series_with_an_atom_is_not_serial(signal):
    y = np.maximum(signal + np.random.default_rng(0).standard_t(3, 30_000), 0)
    assert "serial" not in jaxcdf.fit(np.arange(30_000), y).summary()


def test_probability_of_an_atom_follows_a_fast_cycle():
    rng = np.random.default_rng(0)
    x, at = rng.random(4000), np.linspace(0.1, 0.9, 300)
    fit = jaxcdf.fit(x, np.maximum(np.sin(250 * x) + rng.normal(size=4000), 0))
    assert np.std(fit.cdf(at, 0) - stats.norm.cdf(-np.sin(250 * at))) < 0.04
