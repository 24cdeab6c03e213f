"""`core.fit` returns an immutable pytree that passes through JAX's transformations."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
from custom_methods import LocalNormal, Margin
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxcdf
from jaxcdf import core
from jaxcdf.core.cross_validation import tuning

pytestmark = pytest.mark.usefixtures("float64")
RNG = np.random.default_rng(0)
X, COLUMNS = RNG.uniform(size=150), RNG.uniform(size=(150, 2))
Y = np.sin(4 * X) + 0.3 * RNG.normal(size=150)
AT, T, Q = np.array([0.2, 0.5, 0.8]), np.array([0.1, 0.7]), np.array([0.1, 0.5, 0.9])
BOOTSTRAP_WEIGHTS = RNG.multinomial(150, np.full(150, 1 / 150), size=2).astype(float)


def query_all(fitted, at=AT):
    return fitted.cdf(at, T), fitted.quantile(at, Q), fitted.mean(at), fitted.log_density(at, 0.6)


def assert_trees_close(actual, expected, atol=1e-9):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol), actual, expected)


def test_fit_matches_the_papers_formula():
    weights = np.array([oracle.weights(X, 0.2, point) for point in AT])
    fitted = core.fit(X, Y, 0.2)
    assert_allclose(fitted.mean(AT), weights @ Y)
    assert_allclose(fitted.cdf(AT, T), weights @ (Y[:, None] <= T), atol=1e-12)
    assert fitted.quantile(AT[:, None], Q).shape == (3, 1, 3)


def test_missing_bandwidth_is_cross_validated():
    for trim in (0.0, 0.1):
        h = core.select_bandwidth(X, Y, trim=trim).bandwidth
        assert core.fit(X, Y, trim=trim).bandwidth == h
    assert_array_equal(core.mean(X, Y, None, AT), core.fit(X, Y).mean(AT))


def test_scalar_bandwidth_serves_every_column():
    at = COLUMNS[:3]
    assert_array_equal(core.mean(COLUMNS, Y, 0.4, at), core.mean(COLUMNS, Y, [0.4, 0.4], at))
    assert core.cv_score(COLUMNS, Y, 0.4) == core.cv_score(COLUMNS, Y, [0.4, 0.4])
    assert_array_equal(jaxcdf.fit(COLUMNS, Y, bandwidth=0.4).bandwidth, [0.4, 0.4])


@pytest.mark.parametrize("estimator", ["local_polynomial", "adjusted_nw", "auto", LocalNormal()])
def test_fit_passes_into_jit_and_through_pickle(estimator):
    fitted = core.fit(X, Y, 0.3, estimator=estimator)
    expected = fitted.quantile(AT, Q)
    assert isinstance(expected, jax.Array)
    assert_allclose(jax.jit(lambda f: f.quantile(AT, Q))(fitted), expected, atol=1e-9)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).quantile(AT, Q), expected)


def test_queries_under_jit_leave_the_fit_unchanged():
    fitted = core.fit(X, Y, estimator=LocalNormal())
    leaves = jax.tree.leaves(fitted)
    traced = jax.jit(lambda scale: scale * fitted.bandwidth)(1.0)
    assert fitted.bandwidth == pytest.approx(traced)  # a cached tracer would raise here
    assert list(map(id, jax.tree.leaves(fitted))) == list(map(id, leaves))
    for value in (fitted, fitted.pipeline, fitted.pipeline.tuning):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)


def test_search_runs_once_and_only_if_the_estimator_reads_it(monkeypatch):
    calls, select = [], tuning.select_bandwidths
    monkeypatch.setattr(tuning, "select_bandwidths", lambda *a: calls.append(1) or select(*a))

    class ReadsTwice(core.Estimator):
        def fit(self, sample, tuning):
            assert isinstance(sample, core.Sample) and isinstance(tuning, core.Tuning)
            bandwidth = (tuning.smoother.h[0] + tuning.smoother.h[0]) / 2
            return LocalNormal(bandwidth).fit(sample, tuning)

    for estimator in ("auto", LocalNormal()):
        core.compute_band(core.fit(X, Y, estimator=estimator), AT)
    assert not calls
    fitted = core.fit(X, Y, estimator=ReadsTwice())
    assert fitted.bandwidth > 0 and np.isfinite(fitted.mean(AT)).all() and len(calls) == 1


@pytest.mark.parametrize(
    ("estimator", "h"),
    [
        ("local_polynomial", 0.3),
        pytest.param("local_polynomial", None, marks=pytest.mark.slow),
        pytest.param("auto", None, marks=pytest.mark.slow),
    ],
)
def test_vmap_over_bootstrap_weights_matches_separate_fits(estimator, h):
    def fit_resample(weight):
        return core.fit(X, Y, h, estimator=estimator, sample_weight=weight)

    def query(fitted):
        return fitted.quantile(AT, Q), fitted.log_density(AT, 0.6, y_bandwidth=h or 0.1)

    batch = jax.jit(jax.vmap(fit_resample))(BOOTSTRAP_WEIGHTS)
    with pytest.raises(ValueError, match=r"batch of fits of shape \(2,\)"):
        batch.mean(AT)
    second = jax.tree.map(lambda leaf: leaf[1], batch)
    assert_trees_close(query(second), query(fit_resample(BOOTSTRAP_WEIGHTS[1])), 1e-6)
    expected = [fit_resample(weight).mean(AT) for weight in BOOTSTRAP_WEIGHTS]
    assert_allclose(jax.jit(jax.vmap(lambda fitted: fitted.mean(AT)))(batch), expected, atol=1e-6)


@pytest.mark.slow
def test_default_with_several_covariates_under_jit_matches_numpy_and_the_truth():
    x, kinds = np.c_[COLUMNS, X > 0.5], ("continuous", "continuous", "unordered")
    location = np.sin(3 * x[:, 0]) + x[:, 1] + x[:, 2]
    y = location + 0.2 * np.random.default_rng(1).normal(size=len(x))

    def fit_and_query(x, y):
        return query_all(core.fit(x, y, estimator="auto", kinds=kinds), x[:40])

    actual = jax.jit(fit_and_query)(x, y)
    assert_trees_close(actual, fit_and_query(x, y), 1e-5)
    assert np.abs(actual[1] - location[:40, None] - 0.2 * stats.norm.ppf(Q)).mean() < 0.07


def test_default_log_density_is_the_slope_of_the_cdf_and_finite_in_the_tails():
    fitted = core.fit(X, np.exp(Y), estimator="auto", bounds=(0, None))
    t = fitted.quantile(AT, 0.7)
    slopes = (fitted.pit(AT, t + 1e-6) - fitted.pit(AT, t - 1e-6)) / 2e-6
    assert_allclose(np.exp(fitted.log_density(AT, t)), slopes, rtol=1e-5)
    far = fitted.log_density(0.5, np.array([1e3, 1e4, -1.0]))
    assert -800 > far[0] > far[1] > -np.inf == far[2]


def test_kernel_log_density_is_a_normal_mixture():
    y, weights = np.array([0.4, 0.9, 30.0]), [oracle.weights(X, 0.2, x, degree=0) for x in AT]
    expected = special.logsumexp(stats.norm.logpdf(y[:, None], Y, 0.1), axis=1, b=weights)
    assert_allclose(core.fit(X, Y, 0.2, degree=0).log_density(AT, y, y_bandwidth=0.1), expected)


@pytest.mark.slow
def test_compute_band_matches_the_front_end_for_each_method():
    fitted, fit = core.fit(X, Y, 0.25), jaxcdf.fit(X, Y, bandwidth=0.25)
    for method in (core.Calibrated(0.9), core.Certainty(), core.Envelope(resamples=5), Margin()):
        band = core.compute_band(fitted, AT, q=0.5, method=method)
        assert_allclose(band.upper, fit.quantile_band(AT, 0.5, method=method).upper, rtol=1e-9)
    default = core.compute_band(core.fit(X, Y, estimator="auto"), AT, t=T)
    assert_allclose(default.lower, jaxcdf.fit(X, Y).cdf_band(AT, T).lower, atol=1e-6)


def test_compute_band_rejects_invalid_arguments():
    def compute_weighted_band(weight):
        fitted = core.fit(X, Y, 0.3, sample_weight=weight)
        return core.compute_band(fitted, AT, method=lambda *_, **__: (AT, AT, AT))

    with pytest.raises(ValueError, match="cannot be given the fit's sample_weight"):
        jax.jit(compute_weighted_band)(BOOTSTRAP_WEIGHTS[0])
    with pytest.raises(ValueError, match=r"result of core\.fit; got Fit"):
        core.compute_band(jaxcdf.fit(X, Y), AT)


def check_shard_map(estimator):
    samples = np.stack([Y, -Y, Y + X, Y * X])

    def compute_quantiles(y):
        return core.fit(X, y, estimator=estimator).quantile(AT, Q)

    mesh, spec = Mesh(np.array(jax.devices()), "samples"), PartitionSpec("samples")
    sharded = jax.shard_map(jax.vmap(compute_quantiles), mesh=mesh, in_specs=spec, out_specs=spec)
    actual = jax.jit(sharded)(samples)
    assert len(actual.sharding.device_set) == 4
    assert_allclose(actual, [compute_quantiles(y) for y in samples], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["local_polynomial", "auto"])
def test_shard_map_on_four_devices_matches_separate_fits(estimator):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_ENABLE_X64": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(oracle.__file__).parent), *sys.path]),
    }
    assert subprocess.run([sys.executable, __file__, estimator], env=environment).returncode == 0


if __name__ == "__main__":
    check_shard_map(sys.argv[1])
