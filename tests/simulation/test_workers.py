"""Replicates that run in NumPy give the same results in any number of processes."""

import os

import jax
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxcdf
from jaxcdf.simulation import workers

CONFIG = {"model": "sine", "n": 60, "estimator": "auto", "replicates": 4, "bandwidth": 0.5}


def test_short_run_starts_no_process():
    count = workers.count_workers(99)
    assert workers.map_in_workers(os.getpid, [()] * 3, count) == [os.getpid()] * 3


@pytest.mark.slow
def test_workers_are_other_processes_on_the_cpu_at_the_callers_precision():
    def describe_process(index):
        return index, os.getpid(), jax.config.jax_platforms, jax.numpy.zeros(1)

    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            results = workers.map_in_workers(describe_process, [(k,) for k in range(5)], 2)
        indices, process_ids, platforms, arrays = zip(*results, strict=True)
        assert indices == tuple(range(5)) and os.getpid() not in process_ids
        assert set(platforms) == {"cpu"} and np.concatenate(arrays).dtype == dtype


@pytest.mark.slow
def test_two_workers_match_one(monkeypatch):
    config = CONFIG | {"statistics": {"median": lambda key, x, y, fit: fit.quantile(0.0, 0.5)}}
    expected = jaxcdf.simulate(config, quiet=True).replicates
    monkeypatch.setattr(workers, "_MIN_PARALLEL_REPLICATES", 1)
    monkeypatch.setattr(workers, "count_cores", lambda: 2)
    assert np.isfinite(expected["median"]).all()
    assert_frame_equal(jaxcdf.simulate(config, quiet=True).replicates, expected, rtol=1e-9)
