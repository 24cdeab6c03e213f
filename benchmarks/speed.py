"""The time and memory of jaxcdf's own jobs, as Markdown tables. `speed_peers.py` has the peers.

python benchmarks/speed.py [SECTION ...]
"""

import functools
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from harness import (
    DESIGNS,
    PAPER_EXPERIMENT,
    format_seconds,
    make_data,
    make_table,
    parse_sections,
    print_header,
    print_row,
    time_in_new_process,
    time_once,
    time_warm,
)

import jaxcdf
from jaxcdf import core

AT, T, Q = np.linspace(0.05, 0.95, 100), np.linspace(-2, 2, 100), np.array([0.25, 0.5, 0.75])
POINTS = np.c_[AT, 0 * AT + 0.5, 0 * AT]
KINDS = "continuous", "continuous", "unordered"


def time_least(job, repeats=2):
    return min(time_once(job) for _ in range(repeats))


def list_features(table, directory):
    """Map each name to its call through `fit`, and to that through the core if there is one."""
    x, y, path = table[["x0", "x1", "level"]], table.y, Path(directory, "fit.jaxcdf")
    matrix, at = x.to_numpy(float), dict(zip(x, POINTS.T, strict=True))
    make_fit = functools.partial(jaxcdf.fit, x, y)
    make_fitted = functools.partial(core.fit, matrix, y.to_numpy(), estimator="auto", kinds=KINDS)
    fit, fitted = make_fit(), make_fitted()
    return {
        "a fit": (lambda: make_fit().n, make_fitted),
        "quartiles at 100 x": (lambda: fit.quantile(at, Q), lambda: fitted.quantile(POINTS, Q)),
        "their band": (
            lambda: fit.quantile_band(at, Q).upper,
            lambda: core.compute_band(fitted, POINTS, q=Q),
        ),
        "the slope at 100 x": (lambda: fit.slope(at), lambda: fitted.slope(POINTS)),
        "the shortfall at 100 x": (
            lambda: fit.compute_shortfall(at, 0.95),
            lambda: fitted.compute_shortfall(POINTS, 0.95),
        ),
        "each row's held-out PIT": (fit.pit, fitted.pit),
        "a test of one column": (
            lambda: fit.test_hypothesis("no_effect", "x1").pvalue,
            lambda: core.test_hypothesis(fitted, "no_effect", column=1),
        ),
        "a contrast of quartiles": (
            lambda: fit.estimate_contrast("level", q=Q).upper,
            lambda: core.estimate_contrast(fitted, 2, 0, 1, q=Q),
        ),
        "saving and loading": (lambda: fit.save(path) or jaxcdf.load_fit(path).n, None),
    }


def features():
    """`fit` stores a band's posterior and a contrast's propensities, and the core does not."""
    print_header("job", "rows", "`fit`, first", "later", "the core, first", "later")
    for row_count in (1000, 30_000):
        with tempfile.TemporaryDirectory() as directory, jax.enable_x64(True):
            for name, jobs in list_features(make_table(row_count, 2, 2), directory).items():
                times = [time_once(job) for job in filter(None, jobs) for _ in range(2)]
                print_row(name, f"{row_count:,}", *map(format_seconds, times))


def scaling():
    print_header("rows", "numeric columns", "categories", "quantiles", "time", "peak GiB")
    shapes = [(rows, 1, 0, 7) for rows in (1000, 100_000, 1_000_000)]
    shapes += [(10_000, 5, 10, 7), (100_000, 5, 10, 7), (10_000, 50, 10, 7), (10_000, 5, 100, 7)]
    for *shape, count in [*shapes, (10_000, 5, 10, 70)]:
        setup = f"import jaxcdf, numpy; from harness import make_table; d = make_table{(*shape,)}"
        band = f"quantile_band(q=numpy.linspace(0.03, 0.97, {count}))"
        job = f"jaxcdf.fit(list(d)[1:], 'y', data=d).{band}"
        _, seconds, peak = time_in_new_process(setup, job)
        print_row(f"{shape[0]:,}", *shape[1:], count, format_seconds(seconds), f"{peak:.2f}")


def compilation():
    def compute_upper(x, y):
        return core.compute_band(core.fit(x, y, estimator="auto"), AT, q=Q).upper

    print_header("the default and its band, at 1,000 rows", "first", "later")
    for name, function in (("a plain call", compute_upper), ("`jit`", jax.jit(compute_upper))):
        job = functools.partial(function, *np.float32(make_data(1000)))
        print_row(name, format_seconds(time_once(job)), format_seconds(time_least(job, 5)))


def paper():
    queries = {
        "the CDF at 100 t": lambda fit: fit.cdf(AT, T),
        "the quartiles": lambda fit: fit.quantile(AT, Q),
        "the certainty band": lambda fit: fit.cdf_band(AT, T, method="certainty").upper,
        "an envelope of 5": lambda fit: fit.cdf_band(AT, T, method="envelope", resamples=5).upper,
    }
    fits = [jaxcdf.fit(*make_data(n), bandwidth=0.05) for n in (1000, 10_000, 100_000)]
    print_header("query at 100 x", "1,000 rows, first", "1,000", "10,000", "100,000")
    for name, query in queries.items():
        jobs = [functools.partial(query, fit) for fit in fits]
        print_row(name, *map(format_seconds, (time_once(jobs[0]), *time_warm(*jobs, budget=0))))
    print_header("the search", "rows", "first call", "peak GiB")
    searches = [(1000, "refine=True"), (1000, "estimator='adjusted_nw'")]
    searches += [(20_000, "kernel='tricube'"), (20_000, "degree=1"), (10**6, "degree=1")]
    for row_count, option in searches:
        job = f"jaxcdf.fit(*make_data({row_count}), {option})"
        _, seconds, peak = time_in_new_process("import jaxcdf", job)
        print_row(f"`{option}`", f"{row_count:,}", format_seconds(seconds), f"{peak:.2f}")


def precision():
    """The most by which float32 moves the paper's estimates, over the designs."""
    print_header("rows", "CDF", "quartiles", "mean")
    for n in (1000, 100_000):
        errors = []
        for x, y in (make_data(n, design) for design in DESIGNS):
            fits = [jaxcdf.fit(x, y, bandwidth=0.05, dtype=dtype) for dtype in (np.float32, float)]
            at = np.sort(x)[n // 20 : -n // 20 : n // 50]
            results = [(f.cdf(at, T), f.quantile(at, Q), f.mean(at)) for f in fits]
            errors.append([np.nanmax(abs(a - b)) for a, b in zip(*results, strict=True)])
        print_row(f"{n:,}", *(f"{error:.0e}" for error in np.max(errors, axis=0)))


def commands():
    def report(name, command, directory):
        arguments = [sys.executable, "-m", "jaxcdf", *command.split()]
        options = {"env": os.environ | {"XDG_CACHE_HOME": directory}, "cwd": directory}
        job = functools.partial(subprocess.run, arguments, check=True, capture_output=True)
        print_row(name, *(format_seconds(time_once(lambda: job(**options))) for _ in range(2)))

    print_header("command", "first run", "later runs")
    with tempfile.TemporaryDirectory() as directory:
        report("`jaxcdf demo`", "demo", directory)
    for row_count, column_count in ((1000, 1), (100_000, 1), (1000, 3), (30_000, 3)):
        with tempfile.TemporaryDirectory() as directory:
            make_table(row_count, column_count).to_csv(Path(directory, "d.csv"), index=False)
            size = f"{row_count:,} rows by {column_count}"
            columns = " ".join(f"--x x{k}" for k in range(column_count))
            report(f"`jaxcdf fit`, {size}", f"fit d.csv --y y --out . {columns}", directory)
            report(f"`jaxcdf predict`, {size}", "predict fit.jaxcdf d.csv", directory)


def simulations():
    print_header("experiment", "replicates", "first run", "a later one")
    default = {"model": "sine", "n": 200, "estimator": "auto"}
    for name, config, count in (("paper", PAPER_EXPERIMENT, 10_000), ("default", default, 200)):
        job = f"jaxcdf.simulate({config}, replicates={count}, quiet=True)"
        _, first, _, later = time_in_new_process("import jaxcdf", job, repeats=1)
        print_row(name, f"{count:,}", format_seconds(first), format_seconds(later))


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    sections = features, scaling, compilation, paper, precision, commands, simulations
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    for section in parse_sections(__doc__, sections)[0]:
        section()
