"""The statistical studies, printed as Markdown tables.

    python benchmarks/accuracy.py [--out FOLDER] [SECTION ...]

Experiments are stored under the folder, so an interrupted study resumes.
"""

import functools
import warnings
from pathlib import Path

import jax
import numpy as np
from harness import parse_sections, print_header, print_row

import jaxcdf

TARGETS = ["cdf", "quantile", "mean"]
paper_fit = functools.partial(jaxcdf.fit, estimator="local_polynomial")


def summarise_coverage(table):
    return (
        f"{table[table.x.notna()].coverage.min():.3f} / {table[table.x.isna()].coverage.min():.3f}"
    )


def report_by_target(table, names):
    print_header(*names, *TARGETS)
    for key, rows in table.groupby(names, sort=False):
        print_row(*key, *(summarise_coverage(rows[rows.target == target]) for target in TARGETS))


def width(out):
    config = {
        "model": "sine",
        "n": 100,
        "replicates": 4000,
        "x": [0, 0.7],
        "bands": [{}, {"method": "envelope"}],
    }
    table = jaxcdf.simulate(config, out / "width").coverage
    print_header("x", "calibrated: coverage, width", "envelope: coverage, width", "ratio of widths")
    for x, pair in table.groupby("x"):
        print_row(
            x,
            *(f"{r.coverage:.3f}, {r.width:.3f}" for r in pair.itertuples()),
            f"{pair.width.iloc[0] / pair.width.iloc[1]:.3f}",
        )


def pointwise(out):
    config = {"model": ["sine", "skewed", "poisson"], "n": 200, "replicates": 1000}
    bands = [{"simultaneous": "none"}]
    table = jaxcdf.simulate(config, out / "pointwise", targets=TARGETS, bands=bands).pointwise
    print_header("model", *TARGETS)
    for model, rows in table.groupby("model", sort=False):
        print_row(
            model, *(f"{rows[rows.target == target].coverage.min():.3f}" for target in TARGETS)
        )


def covariates(out):
    config = {"model": ["plane_additive", "plane_interaction"], "n": 400, "replicates": 1000}
    report_by_target(
        jaxcdf.simulate(config, out / "covariates", targets=TARGETS).coverage, ["model", "n"]
    )

    rng, at, t = np.random.default_rng(0), np.linspace(0.1, 0.9, 17), np.linspace(-2, 2, 41)
    errors = []
    for _ in range(30):
        x, z, noise = rng.uniform(size=1500), rng.uniform(size=1500), rng.normal(0, 0.4, 1500)
        y = np.sin(6 * x) + noise
        truth = jax.scipy.special.ndtr((t - np.sin(6 * at)[:, None]) / 0.4)
        without_noise = paper_fit(x, y).cdf(at, t)
        with_noise = paper_fit(np.c_[x, z], y).cdf(np.c_[at, rng.uniform(size=17)], t)
        errors.append(
            [
                np.mean((estimate - np.asarray(truth)) ** 2)
                for estimate in (without_noise, with_noise)
            ]
        )
    without_noise, with_noise = np.mean(errors, axis=0)
    ratio = with_noise / without_noise
    print(f"\nAn irrelevant covariate at n = 1,500 costs {ratio:.2f}x in squared error.")


def refinement(_):
    print_header("n", "6 points: median excess", "refined: median", "90th percentile", "largest")
    for n in (100, 300, 1000):
        excess = []
        for rng in map(np.random.default_rng, range(30)):
            x = rng.uniform(size=n)
            y = np.sin(6 * x) + rng.normal(0, 0.5, n)
            finest = jaxcdf.fit(x, y, bandwidth=np.geomspace(0.02, 2, 1000)).cv.score
            cv = jaxcdf.fit(x, y, bandwidth=np.geomspace(0.02, 2, 6), refine=True).cv
            excess.append([cv.scores.min() / finest - 1, cv.score / finest - 1])
        coarse, refined = np.transpose(excess)
        print_row(
            n, *(f"{v:.0e}" for v in (np.median(coarse), *np.quantile(refined, [0.5, 0.9, 1])))
        )


SECTIONS = (
    width,
    pointwise,
    refinement,
    covariates,
)

if __name__ == "__main__":
    chosen, out = parse_sections(__doc__, SECTIONS, "out", type=Path, default=Path("results"))
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    for section in chosen:
        section(out)
