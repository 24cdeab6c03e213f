"""Batched LAPACK calls and FFTs wait on XLA's pool from inside it, so threads must not share it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcdf
from jaxcdf.core.numerics import linalg
from jaxcdf.simulation import devices

FACTORS = np.random.default_rng(0).normal(size=(3, 5, 9))
GRAMS = FACTORS @ FACTORS.mT


@pytest.mark.usefixtures("float64")
def test_factorisations_are_sequential_on_a_cpu():
    def inverses(gram):
        shifted = linalg.solve_shifted(gram, jnp.zeros((2, 5)), jnp.eye(5))[0][1]
        return linalg.invert_from_factor(linalg.cholesky(gram, jitter=0)), shifted

    batched = jax.jit(jax.vmap(inverses))
    for actual in batched(GRAMS):
        assert_allclose(actual, np.linalg.inv(GRAMS), rtol=1e-9)
    if jax.default_backend() == "cpu":
        text = batched.lower(GRAMS).as_text()
        assert set(re.findall(r'num_batch_dims = "(\d)"', text)) == {"0"}


@pytest.mark.parametrize(
    ("step", "runs"),
    [
        (jnp.sin, 2),
        (lambda y: jnp.linalg.cholesky(jnp.outer(y, y) + jnp.eye(len(y))), 1),
        (lambda y: abs(jnp.fft.rfft(y)), 1),
    ],
    ids=["plain", "cholesky", "fft"],
)
def test_users_stage_runs_alone_if_it_could_block(step, runs, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU's simulations have threads")
    calls, real = [], jax.stages.Compiled.__call__

    def counted(program, *args):
        calls.append(program)
        return real(program, *args)

    def band(key, x, y, h, at, *, level):
        return [step(y).mean() + side + 0 * at for side in (0, -1, 1)]

    monkeypatch.setattr(devices, "_count_threads", lambda: 2)
    monkeypatch.setattr(jax.stages.Compiled, "__call__", counted)
    config = {"model": "sine", "n": 16, "x": [0.0], "targets": ["mean"], "bandwidth": 0.9}
    table = jaxcdf.simulate(config, replicates=3, bands=[band], quiet=True).coverage
    assert_allclose(table.width, 2)
    assert calls.count(calls[-1]) == runs
