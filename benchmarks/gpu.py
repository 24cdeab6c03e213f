"""Check a GPU's results against the CPU's, and time the main jobs there.

    python benchmarks/gpu.py

Without a GPU it runs small sizes on the CPU. It exits with an error if any check fails.
"""

import functools
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from harness import format_seconds, make_data, print_header, print_row, time_once

import jaxcdf
from jaxcdf import core

HAS_GPU = jax.default_backend() != "cpu"
AT, T, Q = np.linspace(0.1, 0.9, 17), np.linspace(-1.5, 1.5, 9), np.array([0.1, 0.5, 0.9])
TOLERANCES = {"float64": 1e-5, "float32": 2e-2}  # of an estimate, for a y of about unit size
DTYPES = list(TOLERANCES)[not HAS_GPU :]  # on a CPU, the tests already compare float64
PAPER_CONFIG = Path(__file__).parents[1] / "configs" / "paper.toml"
failures = []


def report_check(name, error, tolerance):
    passed = error <= tolerance
    failures.extend([name] * (not passed))
    print_row(name, f"differs by {error:.1e}", "passed" if passed else f"over {tolerance:g}")


def report_time(name, job):
    cold, warm = time_once(job), time_once(job)
    print_row(name, f"{format_seconds(warm)} warm", f"{format_seconds(cold)} cold")


def compare(name, function, samples):
    """Compare `function` under `jit` and `vmap` on the device with plain CPU calls in float64.

    Return the compiled function. The error is the median over the samples, since rounding can tip
    a discrete choice in one of them.
    """
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = [np.ravel(function(*sample)) for sample in samples[:5]]
    compiled = jax.jit(jax.vmap(function))
    for dtype in DTYPES:
        with jax.enable_x64(dtype == "float64"):
            results = np.array(compiled(*samples.astype(dtype).swapaxes(0, 1)))
        errors = [abs(np.ravel(a) - b).max() for a, b in zip(results, expected, strict=False)]
        report_check(f"{name} in {dtype}", np.median(errors), TOLERANCES[dtype])
    return compiled


def make_samples(count, row_count):
    return np.array([make_data(row_count, seed=seed) for seed in range(count)])


def check_paper():
    def estimate(x, y):
        band = core.certainty_band(x, y, 0.15, AT, T)
        parts = *band.curves, core.mean(x, y, 0.15, AT), core.cv_score(x, y, 0.15)
        return jax.numpy.concatenate([part.ravel() for part in parts])

    compare("the paper's estimator", estimate, make_samples(5, 10_000 if HAS_GPU else 200))
    row_count, count = (1_000_000, 100_000) if HAS_GPU else (500, 20)
    grid = np.geomspace(0.002, 0.5, 32)
    search = functools.partial(core.cv_score, *make_data(row_count), grid)
    with jax.enable_x64(True):
        report_time(f"32 exact bandwidths at {row_count:,} rows", search)
    run = functools.partial(jaxcdf.simulate, PAPER_CONFIG, n=100, replicates=count, quiet=True)
    report_time(f"{count:,} replicates of the paper's experiment", run)


def check_default():
    def estimate(x, y):
        band = core.compute_band(core.fit(x, y, estimator="auto"), AT, q=Q)
        return jax.numpy.stack(band.curves)

    samples = make_samples(*((1000, 1000) if HAS_GPU else (3, 200)))
    compiled = compare("the default and its band", estimate, samples)
    with jax.enable_x64(DTYPES[0] == "float64"):
        seconds = time_once(lambda: compiled(*samples.astype(DTYPES[0]).swapaxes(0, 1)))
    name = f"{len(samples):,} default fits with bands at {samples.shape[2]:,} rows"
    print_row(name, f"{format_seconds(seconds)} warm", "")


def check_resuming():
    """A GPU adds the terms of a scatter in any order, which must not reach the tables."""
    count = 4400 if HAS_GPU else 4  # a shorter run would use NumPy
    config = {"model": "sine", "n": 200, "estimator": "auto", "replicates": count, "quiet": True}
    with tempfile.TemporaryDirectory() as directory:
        jaxcdf.simulate({}, directory, **config | {"replicates": count // 2 + 1})
        tables = [jaxcdf.simulate({}, out, **config).coverage for out in (directory, None)]
    resumed, whole = (table[["coverage", "width", "ise"]].to_numpy() for table in tables)
    report_check("a resumed simulation", (abs(resumed - whole) / (whole + 1e-30)).max(), 2e-8)


if __name__ == "__main__":
    print_header(f"on {jax.devices()[0].device_kind}, with JAX {jax.__version__}", "result", "")
    check_paper()
    check_default()
    check_resuming()
    sys.exit(f"These checks failed: {', '.join(failures)}" if failures else 0)
