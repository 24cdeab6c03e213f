"""The joint coverage and the width of the calibrated bands, printed as Markdown tables.

    python benchmarks/bands.py [--samples N] [SECTION ...]

Every band comes from the public call with default settings. Each block of samples is stored under
results/bands, so a later run adds to it. Delete that directory after changing the code.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import warnings
import zlib
from pathlib import Path

import jax
import numpy as np
from band_cases import CENTILES, MARKED, TABLES, make_case
from figures import save_dot_plot
from harness import parse_sections, print_header, print_row

import jaxcdf
from jaxcdf.simulation import MODELS

jax.config.update("jax_enable_x64", True)  # for the true values

SIZES, LEVELS = (100, 500, 2000), (0.95, 0.8)
TARGETS = ("CDF", "median", "seven centiles", "mean")
BREAKS = ("kink", "jump", "spike", "hinge", "threshold")
SMOOTH = [name for name in MODELS if name not in BREAKS and "plane" not in name]
GENERATOR_SEEDS = range(5000, 5030)
BLOCK_SIZE = 10


def contains(band, expected):
    return not ((band.lower > expected + 1e-9) | (band.upper < expected - 1e-9)).any()


def fit_sample(name, seed, row_count):
    """Each case has its own seeds, so that their errors are independent."""
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    return jaxcdf.fit(**make_case(name).draw(zlib.crc32(name.encode()) // 2 + seed, row_count))


def evaluate_sample(name, row_count, seed):
    """Return, for each target, whether each level's band covers, and the first one's width."""
    case, fit = make_case(name), fit_sample(name, seed, row_count)
    jobs = (
        (fit.cdf_band, case.t, case.cdf),
        (fit.quantile_band, 0.5, case.quantiles[:, len(CENTILES) // 2]),
        (fit.quantile_band, CENTILES, case.quantiles),
        (fit.mean_band, case.horizon, case.mean),
    )
    results = []
    for method, values, expected in jobs:
        bands = [method(case.points, values, level=level) for level in LEVELS]
        width = np.median(bands[0].upper - bands[0].lower)
        results.append([*(contains(band, expected) for band in bands), width])
    return results


def load_or_run_block(job):
    name, row_count, start = job
    path = Path(f"results/bands/{name}-{row_count}-{start}.npy")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, [evaluate_sample(name, row_count, start + k) for k in range(BLOCK_SIZE)])
    return np.load(path)


def measure(names, sizes, sample_count):
    """Return the means over the samples, of shape (names, sizes, targets, levels and width)."""
    starts = range(0, max(sample_count, 1), BLOCK_SIZE)
    jobs = [(name, n, start) for start in starts for name in names for n in sizes]
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count(), context) as pool:
        blocks = np.array(list(pool.map(load_or_run_block, jobs, chunksize=len(sizes))))
    return blocks.reshape(len(starts), len(names), len(sizes), *blocks.shape[1:]).mean(axis=(0, 3))


def format_fractions(fractions):
    return " ".join(f"{fraction:.3f}".removeprefix("0") for fraction in fractions)


def report(section, names, sizes, sample_count):
    results = measure(names, sizes, sample_count)
    labels = [f"{n:,} rows" for n in sizes]
    series = (dict(zip(labels, values, strict=True)) for values in results[..., 0].T)
    panels = dict(zip(TARGETS, series, strict=True))
    save_dot_plot(f"coverage-{section}", names, panels, "joint coverage of a 95% band", LEVELS[0])
    print_header("model, with a figure for each n", *TARGETS)
    for name, result in zip(names, results, strict=True):
        print_row(name, *map(format_fractions, result[..., 0].T))
    for index, level in enumerate(LEVELS):
        print_row(f"average at {level}", *map(format_fractions, results[..., index].mean(axis=0).T))


def smooth(sample_count):
    report("smooth", SMOOTH, SIZES, sample_count)


def breaks(sample_count):
    report("breaks", BREAKS, SIZES[1:], sample_count)


def tables(sample_count):
    report("tables", list(TABLES), SIZES, sample_count)


def marks(sample_count):
    report("marks", list(MARKED), SIZES[1:], sample_count)


def generator(sample_count):
    results = measure(list(map(str, GENERATOR_SEEDS)), SIZES, sample_count)[..., 0]
    print_header("with a figure for each n", *TARGETS)
    print_row("average", *map(format_fractions, results.mean(axis=0).T))
    print_row("truths at 0.9 or more", *map(format_fractions, (results > 0.899).mean(axis=0).T))


def differences(sample_count):
    """Between samples of 500 and 200 rows, from two models that have the same points."""
    print_header("first, second", *TARGETS[::2], "mean")
    for names in (("heteroscedastic", "skewed"), ("bump", "heavy"), ("poisson", "binary")):
        (first, second), covered = map(make_case, names), []
        cdf = np.array(jax.vmap(MODELS[names[1]].cdf, (0, None))(first.points, first.t))
        for seed in range(sample_count):
            fits = fit_sample(names[0], seed, 500), fit_sample(names[1], seed, 200)
            make_band = functools.partial(jaxcdf.difference_band, *fits, first.points)
            covered.append(
                [
                    contains(make_band(first.t), first.cdf - cdf),
                    contains(make_band(q=CENTILES), first.quantiles - second.quantiles),
                    contains(make_band(target="mean"), first.mean - second.mean),
                ]
            )
        print_row(", ".join(names), *format_fractions(np.mean(covered, axis=0)).split())


def slopes(sample_count):
    print_header("model", "coverage of the slope at n = 500")
    for name in ("sine", "heteroscedastic", "skewed", "weak_signal", "wiggly", "poisson"):
        points = make_case(name).points
        expected = np.array(jax.vmap(jax.grad(MODELS[name].mean))(points))
        bands = (fit_sample(name, seed, 500).slope_band(points) for seed in range(sample_count))
        print_row(name, format_fractions([np.mean([contains(b, expected) for b in bands])]))


if __name__ == "__main__":
    sections = smooth, breaks, tables, marks, generator, differences, slopes
    chosen, count = parse_sections(__doc__, sections, "samples", type=int, default=1000)
    for section in chosen:
        section(count)
