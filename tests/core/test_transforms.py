import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import jaxcdf
from jaxcdf import core

X, Y, _ = oracle.make_edge_case_data(1, 40)
AT, T, Q = np.array([0.3, 0.62, 2.03]), np.array([-0.25, 0.55]), np.array([0.31, 0.52])
KEY = jax.random.key(0)
CALLS = {
    "weights": lambda x, y, h: core.weights(x, h, AT),
    "cdf": lambda x, y, h: core.cdf(x, y, h, AT, T),
    "pit": lambda x, y, h: core.pit(x, y, h, AT[:2], T),
    "quantile": lambda x, y, h: core.quantile(x, y, h, AT, Q),
    "mean": lambda x, y, h: core.mean(x, y, h, AT),
    "slope": lambda x, y, h: core.slope(x, y, h, AT),
    "density": lambda x, y, h: core.density(x, y, h, AT, T),
    "design_density": lambda x, y, h: core.design_density(x, h, AT),
    "draw": lambda x, y, h: core.draw(KEY, x, y, h, AT),
    "cv_score": lambda x, y, h: core.cv_score(x, y, h, trim=0.05),
    "select": lambda x, y, h: (
        core.select_bandwidth(x, y, h * jnp.arange(1, 4, dtype=x.dtype)).score
    ),
    "search": lambda x, y, h: core.select_bandwidth(x, y * h).score,
    "refine": lambda x, y, h: core.refine_bandwidth(x, y, h, steps=2),
    "certainty": lambda x, y, h: core.certainty_band(x, y, h, AT, q=Q).lower,
    "envelope": lambda x, y, h: core.envelope_band(KEY, x, y, h, AT, resamples=4).upper,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_jit_and_vmap_agree_with_a_plain_call(name, compilations):
    call, (x, y) = CALLS[name], np.float32([X, Y])
    xs, ys, hs = np.stack([x, x[::-1]]), np.stack([y, -y]), np.float32([0.43, 0.71])
    batched = jax.jit(jax.vmap(call))
    batch_result = np.asarray(batched(xs, ys, hs))
    assert batch_result.dtype == "float32"
    assert_allclose(batch_result[0], call(x, y, hs[0]), rtol=1e-3, atol=1e-5)
    compilations.clear()
    assert_allclose(batch_result[1], call(xs[1], ys[1], hs[1]), rtol=1e-3, atol=1e-5)
    assert not compilations, "new data or a new h compiled again"


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_debugging_switches_and_shard_map_change_nothing(name):
    call, (x, y), h = CALLS[name], np.float32([X, Y]), np.float32(0.43)
    expected = np.asarray(call(x, y, h))
    split = PartitionSpec("samples")
    sharded = jax.shard_map(
        lambda x, y: call(x[0], y[0], h)[None],
        mesh=Mesh(np.array(jax.devices()[:1]), "samples"),
        in_specs=split,
        out_specs=split,
    )
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        assert_allclose(call(x, y, h), expected, rtol=1e-3, atol=1e-5)
        assert_allclose(jax.jit(sharded)(x[None], y[None])[0], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_default_and_its_band_under_every_transformation_agree_with_a_plain_call():
    """One program serves them all, since it is large. A plain call works in float64."""

    def call(x, y):
        fitted = core.fit(x, y, estimator="auto")
        return fitted.quantile(AT, Q), core.compute_band(fitted, AT, T).upper

    xs, ys = np.float32([X, X[::-1], X]), np.float32([Y, -Y, np.r_[np.nan, Y[1:]]])
    mesh, split = Mesh(np.array(jax.devices()[:1]), "samples"), PartitionSpec("samples")
    sharded = jax.shard_map(jax.vmap(call), mesh=mesh, in_specs=split, out_specs=split)
    with jax.numpy_rank_promotion("raise"):
        quantiles, upper = jax.jit(sharded)(xs, ys)
    assert quantiles.dtype == upper.dtype == "float32" and np.isnan(quantiles[2]).all()
    for index in (0, 1):
        expected = call(xs[index], ys[index])
        assert_allclose(quantiles[index], expected[0], atol=2e-3)
        assert_allclose(upper[index], expected[1], atol=5e-3)


WEIGHT = np.arange(40) % 3 * 1.0
WEIGHTED = {
    "mean": lambda w: core.mean(X, Y, 0.6, 0.4, sample_weight=w),
    "gaussian": lambda w: core.mean(X, Y, 0.2, X[0], sample_weight=w, kernel="gaussian"),
    "tilted": lambda w: core.mean(X, Y, 0.6, 0.4, sample_weight=w, estimator="adjusted_nw"),
    "cdf": lambda w: core.cdf(X, Y, 0.6, 0.4, 0.85, sample_weight=w),
    "proper": lambda w: core.cdf(X, Y, 0.6, 0.4, Y, raw=False, degree=0, sample_weight=w)[
        abs(Y - 0.8) < 0.25
    ].sum(),
    "criterion": lambda w: core.cv_score(X, Y, 1.7, sample_weight=w),
}


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", WEIGHTED)
def test_gradient_at_a_weight_of_zero_is_that_rows_influence(name):
    call = WEIGHTED[name]
    expected = [(call(WEIGHT + 1e-7 * unit) - call(WEIGHT)) / 1e-7 for unit in np.eye(40)]
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        assert_allclose(jax.jit(jax.grad(call))(WEIGHT), expected, atol=1e-6)


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_traced_counts_of_zero_equal_absent_rows():
    def everything(x, y, w):
        call_options = {"sample_weight": w}
        return (
            core.select_bandwidth(x, y, trim=0.05, **call_options).score,
            core.quantile(x, y, 0.6, AT, np.array([1e-9, 0.5, 1 - 1e-9]), **call_options),
            core.density(x, y, 0.6, AT, T, **call_options),
            core.envelope_band(KEY, x, y, 0.6, AT, resamples=3, **call_options).upper,
        )

    y = np.where(WEIGHT > 0, Y, np.resize([-50, 0.3, 1e300, np.nan, 50], 40))
    actual = jax.jit(lambda w: everything(X, y, w))(WEIGHT)
    for actual_values, absent in zip(
        actual, everything(*(v[WEIGHT > 0] for v in (X, Y, WEIGHT))), strict=True
    ):
        assert_allclose(actual_values, absent, rtol=1e-9)


def test_misspelt_keyword_names_the_function_and_the_right_one():
    with pytest.raises(TypeError, match=r"cdf\(\) has no keyword 'kernal'. Did you mean 'kernel'"):
        core.cdf(X, Y, 0.4, AT, T, kernal="gaussian")
    with pytest.raises(ValueError, match=r"fit\(\).*Did you mean 'neighbours'"):
        jaxcdf.fit(X, Y, neighbors=5)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_dtype_follows_the_input_and_constants_work_under_jit():
    assert core.cdf(*np.float32([X, Y]), 0.4, AT, T).dtype == "float32"
    assert core.cv_score(*np.float32([X, Y]), 0.4).dtype == "float32"
    assert core.select_bandwidth(*np.float32([X, Y])).bandwidth.dtype == "float32"
    band = jax.eval_shape(lambda level: core.calibrated_band(X, Y, 0.4, AT, q=Q, level=level), 0.9)
    assert band.upper.dtype == "float64" and band.status.shape == (3,)


def test_new_key_does_not_recompile(compilations):
    keys = list(jax.random.split(KEY))
    first = core.envelope_band(keys[0], X, Y, 0.4, AT, T, resamples=3)
    compilations.clear()
    second = core.envelope_band(keys[1], X, Y, 0.4, AT, T, resamples=3)
    assert not compilations
    assert not np.array_equal(first.upper, second.upper)


def test_gradient_of_the_mean_in_x_is_the_slope_of_a_line():
    assert_allclose(jax.grad(lambda at: core.mean(X, 3 * X, 0.4, at))(0.5), 3, rtol=1e-4)


def test_problems_in_traced_data_become_statuses():
    y = np.r_[np.nan, Y[1:]]
    assert jax.jit(core.select_bandwidth)(X, y, AT).status == core.Status.NOT_FINITE
    assert np.isnan(jax.jit(core.cdf)(X, y, 0.4, AT, T)).all()
    assert np.isnan(jax.jit(core.cdf)(X, Y, -0.4, AT, T)).all()
    assert np.isnan(jax.jit(core.cv_score)(X, Y, -0.4))
    band = core.certainty_band(X, Y, 0.1, [0.3, 9.0], T)
    assert band.status.tolist() == [core.Status.OK, core.Status.EMPTY_WINDOW]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: core.mean(X, Y[1:], 0.4, AT), "y has shape"),
        (lambda: core.mean(X, Y, 0.0, AT), "h must be positive"),
        (lambda: core.mean(np.r_[np.inf, X[1:]], Y, 0.4, AT), "x must be finite"),
        (lambda: core.quantile(X, Y, 0.4, AT, 1.0), "q must be"),
        (lambda: core.select_bandwidth(0 * X, Y), "x is constant"),
        (lambda: core.mean(X + 1e9, Y, 0.4, AT), "x collapse in float32"),
        (lambda: core.mean(10**18 + np.arange(40), Y, 4, AT), "x collapse in float32"),
        (lambda: core.mean(X, 1 + Y * 1e-9, 0.4, AT), "y collapse in float32"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_core_preserves_jax_config_and_imports_no_plotting_or_frames():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxcdf
jaxcdf.fit([0, 1, 2, 3], [1, 0, 2, 5], bandwidth=2).mean(1)
assert dict(jax.config.values) == before
assert jax.numpy.ones(1).dtype == "float32"
assert not {"pandas", "matplotlib", "narwhals", "optax"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
