"""What the GPU's branches would need, from compiling them on a CPU. It is a proxy, and no timing.

python benchmarks/card.py [memory] [kernels]
"""

import contextlib
import functools
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from harness import make_data, parse_sections, print_header, print_row

import jaxcdf
from jaxcdf import core
from jaxcdf.core.cross_validation import sketch, tuning
from jaxcdf.core.numerics.backend import use_numpy
from jaxcdf.simulation import execution
from jaxcdf.simulation.config import load_config
from jaxcdf.simulation.scenarios import make_scenarios

UNKNOWN_TRIPS = 2  # of a loop that the data end, such as that over batches of doubtful rows
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_BRANCHES = jax.make_user_context()  # which keeps their traces apart from the usual ones
AT, T, Q = np.linspace(0, 1, 1000), np.linspace(-2, 2, 100), np.linspace(0.1, 0.9, 7)


@contextlib.contextmanager
def branches(backend="gpu"):
    with (
        mock.patch.object(jax, "default_backend", lambda: backend),
        _BRANCHES(backend),
        jax.enable_x64(True),
    ):
        yield


def gibibytes(lowered):
    used = lowered.compile().memory_analysis()
    return sum(getattr(used, f"{k}_size_in_bytes") for k in ("temp", "argument", "output")) / 2**30


def launches(lowered):
    """Instructions run one after another, with each loop's body counted for each of its trips."""
    text = lowered.compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def of_line(line):
        kind = re.search(r" ([a-z-]+)\(", line)[1]
        # A CPU may run a scatter as a loop, where a GPU has one kernel for it.
        if kind not in ("while", "conditional", "call") or re.search(
            r'op_name="[^"]*scatter', line
        ):
            return kind not in NO_KERNEL
        inner = [of_body(name) for name in re.findall(r"%[\w.-]+", line)[1:] if name in bodies]
        iterations = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
        return sum(inner) * (
            int(iterations[1]) if iterations else UNKNOWN_TRIPS if kind == "while" else 1
        )

    @functools.cache
    def of_body(name):
        return sum(map(of_line, bodies[name].splitlines()))

    return of_body(re.search(r"^ENTRY (%\S+)", text, re.M)[1])


def in_core(function, n, columns=()):
    x, y = (jax.ShapeDtypeStruct(shape, float) for shape in ((n, *columns), (n,)))
    return lambda: jax.jit(function).lower(x, y)


def chunk(config, **settings):
    """The program of a whole chunk, for the config's last cell."""

    def lower():
        config_of_one = load_config(config, replicates=1, **settings)
        runner = execution.Runner(make_scenarios(*config_of_one)[-1], 0, None, np.inf)
        stopped = mock.patch.object(execution, "_jitted_score_chunk", side_effect=InterruptedError)
        with stopped as score, contextlib.suppress(InterruptedError):
            runner.run(0, 1)
        return jax.jit(execution._score_chunk, static_argnums=0).lower(*score.call_args.args)

    return lower


def envelope(x, y):
    return core.envelope_band(jax.random.key(0), x, y, 0.1, AT, T, resamples=1000)


def score_training_rows(x, y):
    return core.crps(x, y, 0.1, x, y)


def small(model, n, method="certainty", **settings):
    return chunk({"model": model, "n": n, "bands": [{"method": method}]}, **settings)


JOBS = {
    "a search, n = 1,000,000": in_core(core.select_bandwidth, 10**6),
    "a search with three covariates, n = 50,000": in_core(core.select_bandwidth, 50_000, (3,)),
    "the CDF at 1,000 x, n = 1,000,000": in_core(lambda x, y: core.cdf(x, y, 0.1, AT, T), 10**6),
    "the score of every row, n = 100,000": in_core(score_training_rows, 10**5),
    "an envelope of 1,000 resamples at 1,000 x, n = 10,000": in_core(envelope, 10**4),
    "a chunk of `configs/paper.toml`": chunk(Path(__file__).parents[1] / "configs/paper.toml"),
    "a chunk with `adjusted_nw`, n = 1,000": small("sine", 1000, estimator="adjusted_nw"),
    "a search with the Gaussian kernel, n = 200,000": in_core(
        functools.partial(core.select_bandwidth, kernel="gaussian"), 200_000
    ),
    "a chunk of `plane_additive` with the default estimator and band, n = 1,000": small(
        "plane_additive", 1000, "calibrated", estimator="auto"
    ),
    "default quantiles and their band at 1,000 x, n = 1,000,000": in_core(
        lambda x, y: core.calibrated_band(x, y, 0.1, AT, q=Q, estimator="auto"), 10**6
    ),
}


def memory(name_filter):
    print_header("job", "GiB")
    for name, lower in JOBS.items():
        if name_filter in name:
            with branches():
                print_row(name, f"{gibibytes(lower()):.1f}")


def search_launches(x, y):
    """Those of the whole search of `fit`. Its scores come from the CPU's branches."""
    counts = []

    def counted(module, name):
        real = getattr(module, name)
        staged, count = jax.jit(real.__wrapped__), {}

        def call(*args):
            shapes = str(jax.tree.map(np.shape, args))
            with use_numpy(False):  # the search that calls this runs in NumPy
                count[shapes] = count.get(shapes) or launches(staged.lower(*args))
            counts.append(count[shapes])
            with branches("cpu"):
                return real(*args)

        return mock.patch.object(module, name, call)

    with branches(), counted(tuning, "compute_scores"), counted(sketch, "_compute_bin_errors"):
        jaxcdf.fit(x, y, estimator="local_polynomial")
    return sum(counts)


def skewed_data(n):
    logs, noise = np.random.default_rng(1).normal(size=(2, n))
    return np.exp(logs), logs + noise / 2


def kernels(_):
    print_header("rows", "uniform x", "log-normal x")
    for n in (3000, 30_000, 1_000_000):
        samples = make_data(n), skewed_data(n)
        print_row(f"{n:,}", *(f"{search_launches(*sample):,}" for sample in samples))


if __name__ == "__main__":
    chosen, name_filter = parse_sections(__doc__, (memory, kernels), "only", default="")
    for section in chosen:
        section(name_filter)
