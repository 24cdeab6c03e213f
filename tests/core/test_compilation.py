"""Compiled programs give correct values, on the selected device and at full precision."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.special
from numpy.testing import assert_allclose

from jaxcdf import core
from jaxcdf.core.numerics import device
from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.types import PyTreeDataclass
from jaxcdf.simulation import MARKED_MODELS


def check_the_functions_that_we_use():
    values = np.linspace(0.001, 0.999, 999)
    for name in ["exp", "expm1", "log", "log1p", "sqrt", "sin", "erf", "ndtri"]:
        actual_values, reference_values = (
            (jnp, np) if hasattr(np, name) else (jax.scipy.special, scipy.special)
        )
        actual = jit()(functools.partial(getattr(actual_values, name)))(values)
        assert_allclose(
            actual, getattr(reference_values, name)(values), rtol=1e-9, atol=1e-12, err_msg=name
        )


def check_a_users_kernel():
    x, at = np.linspace(0, 4, 60), np.linspace(0, 4, 10)
    k = np.pi / 2 - np.arctan(((x - at[:, None]) / 0.3) ** 2)
    w = core.weights(x, 0.3, at, degree=0, kernel=lambda u: jnp.pi / 2 - jnp.arctan(u * u))
    assert_allclose(w, k / k.sum(axis=1, keepdims=True), atol=1e-9)


def check_the_criterion():
    x, y, _ = oracle.make_edge_case_data(3)
    assert_allclose(core.cv_score(x, y, 0.47), oracle.cv_score(x, y, 0.47), rtol=1e-9)


def check_product_followed_by_sum():
    """jaxlib 0.10.2 gives wrong values past row 16,384."""
    rows, matrix = np.random.default_rng(0).normal(size=(20_000, 3)), np.tri(3)
    compute_norms = jax.jit(jax.vmap(lambda row, m: jnp.sum((m @ row) ** 2), (0, None)))
    assert_allclose(compute_norms(rows, matrix), np.square(rows @ matrix.T).sum(1), rtol=1e-9)


# Forcing eight lanes exposes the wrong arctan of jaxlib 0.11 on a CPU without AVX-512.
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--xla_backend_extra_options=-force-vector-width=8"])
def test_optimised_programs_match_reference_values(optimised, flags):
    environment = optimised | {
        "XLA_FLAGS": flags,
        "JAX_ENABLE_X64": "1",
        "PYTHONPATH": str(Path(oracle.__file__).parent),
    }
    assert subprocess.run([sys.executable, __file__], env=environment).returncode == 0


def test_default_device_selects_the_profile(monkeypatch):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not device.get_device_config().prefers_loops
    for selection in (cpu, "cpu"):
        with jax.default_device(selection):
            assert device.get_device_config() is device.CPU and device.get_devices()[0] == cpu


def test_no_product_allows_tf32():
    def draw(key):
        return MARKED_MODELS["moving_average"].sample(key, 50)

    def project(x):
        return core.mean(
            x, x, 0.5, 0.0, kernel=lambda u: jnp.exp(-(u[..., None] ** 2) @ jnp.ones(1))
        )

    for function, argument in ((draw, jax.random.key(0)), (project, np.linspace(-1, 1, 50))):
        text = jax.jit(function).lower(argument).as_text()
        products = re.findall(r"stablehlo.(?:dot_general|convolution).*", text)
        assert products and all("HIGHEST" in product for product in products)


def test_classes_with_the_same_fields_never_share_a_program():
    class Base(PyTreeDataclass):
        value: float

    kinds = [type(f"Times{k}", (Base,), {"factor": k}) for k in range(60)]
    assert jax.tree.structure(kinds[0](1.0)) != jax.tree.structure(kinds[1](1.0))
    scale = jax.jit(lambda node: node.value * node.factor)
    assert [scale(kind(1.0)) for kind in kinds] == list(range(60))


if __name__ == "__main__":
    check_the_functions_that_we_use()
    check_a_users_kernel()
    check_the_criterion()
    check_product_followed_by_sum()
