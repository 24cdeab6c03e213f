"""Models whose rows are dependent or censored, in the runner."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcdf
from jaxcdf.simulation import MARKED_MODELS
from jaxcdf.simulation.replicate import make_replicate_key

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", MARKED_MODELS)
def test_models_truth_is_that_of_its_samples(name):
    model, keys = MARKED_MODELS[name], jax.random.split(jax.random.key(0), 400)

    def levels(key):
        return jax.vmap(lambda x, y: model.cdf(x, y[None]))(*model.sample(key, 60))

    assert_allclose(np.quantile(jax.jit(jax.vmap(levels))(keys), [0.1, 0.6]), [0.1, 0.6], atol=0.02)


@pytest.mark.slow
def test_replicate_is_what_fit_makes_of_the_recorded_rows(tmp_path):
    model = dataclasses.replace(MARKED_MODELS["survival"], cluster=lambda key, n: np.arange(n) // 4)
    config = {"n": 64, "replicates": 1, "x": [0.0], "targets": ["mean"], "bandwidth": 0.9}
    table = jaxcdf.simulate(config, tmp_path, model=model, quiet=True).coverage
    x, y, marks = model.observe(jax.random.split(make_replicate_key(np.uint32(0), 64, 0))[0], 64)
    fit = jaxcdf.fit(x, y, cluster=marks.cluster, event=marks.event, bandwidth=0.9)
    band = fit.mean_band(0.0, horizon=1)
    assert_allclose(table.ise[0], (band.estimate - model.mean(0.0)) ** 2, rtol=1e-6)
    assert_allclose(table.width[0], band.upper - band.lower, rtol=1e-6)
    with pytest.raises(ValueError, match="survival"):  # other marks are another model
        jaxcdf.simulate(config, tmp_path, model="survival", quiet=True)


def test_papers_bands_are_rejected_for_a_censored_model():
    with pytest.raises(ValueError, match="censored"):
        jaxcdf.simulate(
            {"model": "survival", "n": 64, "replicates": 1, "bands": [{"method": "certainty"}]}
        )
