"""Calls leave no process-wide state changed, even when threads overlap."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxcdf
from jaxcdf.core.numerics.backend import limit_blas_threads
from jaxcdf.diagnostics import make_progress_bar, suppress_warnings
from jaxcdf.sklearn import DistributionRegressor

X, Y = np.random.default_rng(0).uniform(size=(2, 100))


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_thread_switches")
def test_concurrent_queries_preserve_warning_filters():
    model = DistributionRegressor().fit(X[:, None], Y)
    dated_fit = jaxcdf.fit(pd.date_range("2024-01-01", periods=100), Y)
    jobs = [lambda: model.predict([[9.0]]), lambda: dated_fit.mean("2024-02-01")]
    jobs[1]()
    expected = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: job(), jobs * 30))
    assert warnings.filters == expected


def test_suppression_does_not_hide_warnings_of_other_threads():
    fit = jaxcdf.fit(X, Y)
    with suppress_warnings(jaxcdf.JaxcdfWarning), ThreadPoolExecutor(1) as pool:
        fit.mean(9.0)
        with pytest.raises(jaxcdf.ExtrapolationWarning):
            pool.submit(fit.mean, 9.0).result()


def test_blas_limit_survives_an_interleaved_threadpool_limits():
    with ThreadPoolExecutor(1) as pool, threadpool_limits(2, "blas"):
        expected = pool.submit(get_blas_thread_counts).result()
        with limit_blas_threads():
            other_limit = pool.submit(threadpool_limits, 1, "blas").result()
        pool.submit(other_limit.restore_original_limits).result()
        assert get_blas_thread_counts() == expected


def test_progress_bar_starts_no_thread():
    with make_progress_bar("Estimating", "points", 10) as bar:
        bar.update()
    assert "TMonitor" not in {type(thread).__name__ for thread in threading.enumerate()}
