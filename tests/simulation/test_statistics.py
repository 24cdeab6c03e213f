"""Simulations without a band, and directories that take further values of a setting."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jaxcdf
from jaxcdf import core
from jaxcdf.simulation import execution

CONFIG = {"model": "sine", "n": 40, "replicates": 6, "x": [0.0, 0.5], "bandwidth": 0.5, "bands": []}


@pytest.mark.slow
def test_errors_without_a_band_are_those_with_one(tmp_path):
    config = CONFIG | {"targets": ["cdf", "mean"], "degree": [0, 1]}
    results = jaxcdf.simulate(config, tmp_path)
    expected = jaxcdf.simulate(config, bands=["certainty"]).coverage
    columns = ["degree", "target", "x", "ise", "bias", "variance"]
    assert_frame_equal(results.coverage[columns], expected[columns])
    assert "coverage" not in results.coverage and results.pointwise.empty
    assert "ise" in repr(results) and "ise" in results.to_latex()
    assert len(results.replicates) == 24 and len(results.paired(0, 1, by="degree")) == 2


def test_statistics_see_each_sample_and_its_fit_and_may_fail_alone():
    statistics = {
        "compiled": lambda key, x, y, fitted: fitted.mean(0.2) - y.mean(),
        "host": jaxcdf.on_host(lambda rng, x, y, fitted: float(fitted.mean(0.2)) - np.mean(y)),
        "vector": lambda key, x, y, fitted: y,
    }
    results = jaxcdf.simulate(CONFIG, statistics=statistics)
    x, y = results.sample(3).to_numpy().T
    expected = jaxcdf.fit(x, y, bandwidth=0.5).mean(0.2) - y.mean()
    assert_allclose(results.replicates.loc[3, ["compiled", "host"]].astype(float), expected)
    summary = results.statistics.set_index("statistic")
    assert_allclose(summary.loc["host", "mean"], results.replicates.host.mean())
    assert summary.failures.tolist() == [0, 0, 6] and "one number" in summary.message["vector"]


def test_statistics_need_no_truth():
    model = jaxcdf.Model("noise", lambda key, n: tuple(jax.random.normal(key, (2, n))))

    def compute_pvalue(key, x, y, fitted):
        return core.test_hypothesis(fitted, "no_effect", key=key, resamples=99).pvalue

    results = jaxcdf.simulate(CONFIG, model=model, replicates=40, statistics=[compute_pvalue])
    assert results.coverage.empty and 0.35 < results.replicates.compute_pvalue.mean() < 0.65


@pytest.mark.slow
def test_finished_directory_takes_further_values_and_keeps_its_chunks(tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "data" / "format-1", out := tmp_path / "out")
    config = json.loads((out / "record.json").read_text())["config"]
    before = {path: path.read_bytes() for path in out.glob("chunks/*/*")}
    larger = config | {"bandwidth": [0.9, *config["bandwidth"]]}
    extended = jaxcdf.simulate(larger, out)
    assert {path: path.read_bytes() for path in before} == before
    assert sorted(path.name for path in out.glob("chunks/*")) == ["0000", "0001"]
    columns = ["bandwidth", "x", "coverage", "width"]
    assert_frame_equal(extended.coverage[columns], jaxcdf.simulate(larger).coverage[columns])
    assert_frame_equal(jaxcdf.simulate(larger, out).coverage, extended.coverage)
    with pytest.raises(ValueError, match="differs in bandwidth"):
        jaxcdf.simulate(config, out)


@pytest.mark.slow
def test_long_run_compiles_the_default_and_matches_a_short_one(monkeypatch, compilations):
    config = CONFIG | {"estimator": "auto", "n": 100, "targets": ["mean"]}
    short = jaxcdf.simulate(config).replicates
    limited = dataclasses.replace(execution.get_device_config(), max_numpy_replicates=5)
    monkeypatch.setattr(execution, "get_device_config", lambda: limited)
    compilations.clear()
    assert_frame_equal(jaxcdf.simulate(config).replicates, short, rtol=1e-5)
    assert any("_score_chunk" in event["fun_name"] for event in compilations)
