"""The shortcuts that large jobs take give what the plain way gives."""

import subprocess
import sys
from pathlib import Path

import card
import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcdf
from jaxcdf import core
from jaxcdf.core.cross_validation import tuning
from jaxcdf.core.cross_validation.search import SearchConfig
from jaxcdf.core.estimators.auto import estimator
from jaxcdf.core.estimators.auto.columns import Columns
from jaxcdf.core.estimators.auto.config import AutoConfig, LocationScaleConfig
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.estimators.auto.gaussian_process import Covariance, Hyperparameters
from jaxcdf.core.numerics.backend import use_numpy
from jaxcdf.core.sample import make_sample


@pytest.mark.slow
@pytest.mark.parametrize("job", card.JOBS)
def test_each_job_fits_a_16_gb_gpu(job):
    with card.branches():
        assert card.gibibytes(card.JOBS[job]()) < 11  # JAX takes three quarters of the card


@pytest.mark.slow
@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12), reason="its CPU compiler fuses less, and gives 2,036 steps"
)
def test_search_on_a_gpu_takes_few_steps():
    assert 100 < card.search_launches(*card.skewed_data(30_000)) < 2000


def test_launches_are_counted_for_each_loop_iteration():
    def count(iterations):
        loop = jax.jit(lambda v: jax.lax.fori_loop(0, iterations, lambda _, v: v @ v, v))
        return card.launches(loop.lower(np.eye(300)))

    assert 100 <= count(110) - count(10) <= 600


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0.0, 2.0])
def test_sketch_leads_to_the_same_bandwidth_with_fewer_scores(monkeypatch, signal):
    rng = np.random.default_rng(1)
    x = rng.lognormal(size=6000)
    y = signal * np.log(x) + rng.normal(size=6000)
    exact = jaxcdf.fit(x, y, degree=1).cv
    monkeypatch.setattr(tuning, "SEARCH", SearchConfig(min_sketched_rows=5000))
    guided = jaxcdf.fit(x, y, degree=1).cv
    assert guided.bandwidth == exact.bandwidth and len(guided.scores) < len(exact.scores)


@pytest.mark.slow
def test_query_that_reads_only_its_windows_matches_loops():
    rng = np.random.default_rng(2)
    x = rng.uniform(size=17_000)
    y = (np.sin(6 * x) + rng.normal(size=17_000)).round(1)
    fit = jaxcdf.fit(x, y, bandwidth=0.01)
    left_out = fit.pit()
    for i in (*range(5), x.argmin(), x.argmax(), y.argmax()):
        others = np.arange(len(x)) != i
        w = oracle.weights(x[others], 0.01, x[i])
        highest = max(w[y[others] <= t].sum() for t in np.unique(y[y <= y[i]]))
        assert_allclose(left_out[i], np.clip(highest, 0, 1), atol=1e-10)


@pytest.mark.parametrize("fraction", [1, 0.02])
def test_subsampled_start_is_as_accurate_as_the_full_sample(fraction):
    """At the small share, nearly all rows are an atom that the trend does not use."""
    rng, at = np.random.default_rng(3), np.linspace(0.02, 0.98, 50)
    x = rng.uniform(size=40_000)
    y = (20 + 5 * np.sin(9 * x) + (0.2 + x) * rng.normal(size=len(x))) * (
        rng.random(len(x)) < fraction
    )
    truth = 20 + 5 * np.sin(9 * at) + (0.2 + at) * stats.norm.ppf(0.8)

    def error(**fields):
        config = AutoConfig(location_scale=LocationScaleConfig(**fields))
        fit = jaxcdf.fit(x, y, estimator=Auto(config))
        levels = 1 - 0.2 * fit.sf(at, 0)
        return np.abs(np.diag(fit.quantile(at, levels)) - truth).mean()

    exact = error()
    assert exact != error(subsample_rows=2000) < 1.15 * exact < 0.05 / fraction**0.5


@pytest.mark.usefixtures("float64")
def test_evidence_gradient_matches_finite_differences():
    rng, kinds = np.random.default_rng(4), ("continuous", "unordered", "continuous")
    coordinates = np.c_[rng.uniform(size=30), rng.integers(0, 3, 30), rng.uniform(size=30)]
    y, precision, flat = rng.normal(size=30), rng.uniform(1, 9, 30), rng.normal(size=11) / 2
    with use_numpy():
        sample = make_sample(coordinates.T, y, precision)
        columns = Columns.from_sample(sample, core.Smoother(kinds=kinds, periods=(0, 0, 1)))
        points = columns.make_features(columns.locate(coordinates.T))

    def loss(flat):
        hyper = Hyperparameters.from_vector(flat)
        total = Covariance(hyper, columns).compute(points, points)[0]
        return -stats.multivariate_normal(
            cov=total + np.diag(np.exp(hyper.noise) / precision)
        ).logpdf(y)

    with use_numpy():
        covariance = Covariance(Hyperparameters.from_vector(flat), columns)
        actual = covariance.compute_loss_gradient(points, y, precision)
        expected = [(loss(flat + step) - loss(flat - step)) / 2e-5 for step in 1e-5 * np.eye(11)]
    assert_allclose(actual, expected, atol=1e-5)


def test_groups_of_any_size_compile_nothing_new(compilations):
    rng = np.random.default_rng(5)
    for n in (100, 57, 333, 2900):
        before = len(compilations)
        x = rng.uniform(size=n)
        fit = jaxcdf.fit(x, np.exp(x + rng.normal(size=n)))
        fit.quantile_band(q=0.5), fit.cdf(x, 1), fit.z_score(), fit.mean(x[: n // 2])
        assert n == 100 or len(compilations) == before


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["auto", "local_polynomial"])
def test_float32_is_close_to_float64(estimator):
    x, y, _ = oracle.make_edge_case_data(3, 200)
    single, double = (jaxcdf.fit(x, y, estimator=estimator, dtype=d) for d in ("float32", float))
    at = np.array([0.3, 0.8, 2.0])
    actual_values, reference_values = (fit.cdf_band(at, y[:9]) for fit in (single, double))
    assert 0 < abs(actual_values.estimate - reference_values.estimate).max() < 1e-4
    assert_allclose(actual_values.upper, reference_values.upper, atol=1e-3)
    assert_allclose(single.quantile(at), double.quantile(at), atol=1e-4)


def test_float32_rejects_values_that_it_would_merge():
    with pytest.raises(ValueError, match="'x' collapse in float32"):
        jaxcdf.fit(1e9 + np.arange(50), np.arange(50) % 7, dtype="float32")
    with pytest.raises(ValueError, match="dtype"):
        jaxcdf.fit(np.arange(50), np.arange(50) % 7, dtype="float16")


def test_core_gives_jax_arrays_when_it_runs_by_numpy():
    x, y, _ = oracle.make_edge_case_data(3, 200)
    actual = core.quantile(x, y, None, x[:3], 0.5, estimator="auto")
    assert isinstance(actual, jax.Array) and actual.dtype == "float32"


def test_only_a_large_default_fit_on_a_gpu_is_compiled(monkeypatch):
    class CompiledError(Exception):
        pass

    def compile_fit(*_, **__):
        raise CompiledError

    monkeypatch.setattr(estimator, "_fit_staged", compile_fit)
    x, y = np.random.default_rng(0).random((2, 2**21 + 1))
    with card.branches():
        assert jaxcdf.fit(x[:100], y[:100]).n == 100
        with pytest.raises(CompiledError):
            core.fit(x, y, estimator="auto")


@pytest.mark.slow
def test_gpu_suite_passes_on_the_device_that_there_is():
    script = Path(card.__file__).with_name("gpu.py")
    completed = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert completed.returncode == 0 and completed.stdout.count("passed") >= 3, completed.stderr
