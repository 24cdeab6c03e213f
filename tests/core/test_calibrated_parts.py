"""The calibrated band against its oracle, and its parts against simulation and general solvers."""

import band_oracle
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxcdf import core
from jaxcdf.core.bands.posterior import breaks, critical_values
from jaxcdf.core.bands.posterior.cdf import raise_level
from jaxcdf.core.bands.posterior.config import BAND
from jaxcdf.core.bands.posterior.regression import compute_root
from jaxcdf.core.bands.posterior.sections import read_table
from jaxcdf.core.numerics.backend import use_numpy


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("noise", "seed"), [(stats.norm(), 2), (stats.gumbel_r(), 0)])
def test_band_is_its_oracle(noise, seed):
    rng, at = np.random.default_rng(seed), np.array([0.05, 0.31, 0.6, 0.9])
    x = rng.uniform(size=250)
    model = core.fit(x, 6 * x - 3 + (0.3 + 0.1 * x) * noise.rvs(250, rng), estimator="auto")
    method = core.Calibrated(0.9, "none")
    bands = (core.compute_band(model, at, q=q, method=method) for q in (None, 0.75))
    for band, expected in zip(bands, band_oracle.compute_edges(model, at, 0.75, 0.9), strict=True):
        errors = abs(np.array([band.lower, band.upper]) - expected) / (band.upper - band.lower)
        assert errors.max() < 0.005


def test_break_sizes_and_gains_are_those_of_generalised_least_squares():
    rng, u = np.random.default_rng(0), np.linspace(0, 1, 256)
    terms, deviations = np.cos(np.pi * np.outer(u, range(8))), 2.0 ** -np.arange(8)
    precision, y = rng.uniform(1, 9, 256), (u > 0.4) + rng.normal(size=256)
    with use_numpy():
        root = compute_root(terms.T * precision @ terms, deviations)
        tests = breaks.compute_break_tests(u, terms, root[None], 0, precision, precision * y)
    inverse = np.linalg.inv(terms * deviations**2 @ terms.T + np.diag(1 / precision))
    for index, shape in ((99, u > u[99]), (255 + 9, abs(u - u[40]))):
        size = shape @ inverse @ y / (shape @ inverse @ shape)
        expected = size, size * (shape @ inverse @ y) / 2
        assert_allclose([tests.sizes[0, index], tests.gains[0, index]], expected, rtol=1e-6)


def test_critical_values_match_a_simulation_of_the_maximum():
    rng, u = np.random.default_rng(0), np.linspace(0, 1, 30)
    loadings = np.exp(-np.square((u[:, None] - np.linspace(-0.3, 1.3, 60)) / 0.15))
    loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
    errors = abs(rng.normal(size=(20_000, 60)) @ loadings.T)
    correlation = (loadings * np.roll(loadings, 1, axis=0)).sum(axis=1)
    tests = critical_values.Tests(correlation, np.zeros(30), np.ones(30, bool))
    with use_numpy():
        pointwise, each_x, joint = (
            critical_values.compute_critical_value(tests, np.float64(0.95), scope)
            for scope in critical_values.Scope
        )
    assert_allclose([pointwise, each_x], stats.norm.ppf(0.975))
    covered = (errors <= joint / BAND.joint_factor).all(axis=1)
    assert covered.mean() == pytest.approx(0.95, abs=0.006)


@pytest.mark.parametrize("degrees_of_freedom", [4, 10, 100])
def test_student_quantile_is_close_to_scipys(degrees_of_freedom):
    z = np.array([1.0, 2.0, 3.0])
    with use_numpy():
        actual = critical_values.convert_to_student(z, degrees_of_freedom)
    assert_allclose(actual, stats.t.ppf(stats.norm.cdf(z), degrees_of_freedom), rtol=0.03)


@pytest.mark.parametrize("row_count", [20, 300])
def test_bound_on_a_probability_has_its_binomial_level(row_count):
    counts, probabilities = np.arange(row_count + 1), np.geomspace(1e-3, 0.5, 200)[:, None]
    with use_numpy():
        bound = raise_level(counts / row_count, 1.96 * row_count**-0.5)
    misses = (stats.binom.pmf(counts, row_count, probabilities) * (bound < probabilities)).sum(1)
    assert 0.025 < misses.max() < 0.08
    assert misses[probabilities[:, 0] > 5 / row_count].mean() == pytest.approx(0.025, abs=0.004)


@pytest.mark.parametrize("in_numpy", [True, False])
def test_table_takes_the_first_value_where_its_knots_tie(in_numpy):
    knots, values = np.c_[[0.0, 1, 1, 3]], np.c_[[0.0, 2, 5, 6]]
    with use_numpy(in_numpy):
        actual = read_table(np.c_[[-np.inf, 0.5, 1, 2, np.inf]], knots, values)
    assert_allclose(actual[:, 0], [0, 1, 2, 5.5, 6])
