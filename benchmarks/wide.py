"""The default on small and wide tables.

python benchmarks/wide.py [small] [irrelevant] [--samples N]
"""

import warnings

import numpy as np
from harness import parse_sections, print_header, print_row
from scipy import stats
from tables import LEVELS

import jaxcdf

MEANS = {
    "none": lambda x: 0 * x[:, 0],
    "sparse": lambda x: 2 * x[:, 0] + np.sin(2 * x[:, min(1, x.shape[1] - 1)]),
    "dense": lambda x: 2 * x.sum(axis=1) / np.sqrt(x.shape[1]),
    "product": lambda x: 2 * x[:, 0] * x[:, 1] + 2 * (x[:, 2] > 0),
}


def draw(rng, model, row_count, column_count):
    x = rng.normal(size=(row_count, column_count))
    return x, MEANS[model](x) + rng.normal(size=row_count)


def measure_interval(rng, model, row_count, column_count):
    """Return the probability that a new row is within the fit's 90% interval."""
    fit = jaxcdf.fit(*draw(rng, model, row_count, column_count))
    at = rng.normal(size=(400, column_count))
    return np.diff(
        stats.norm.cdf(fit.quantile(at, [0.05, 0.95]) - MEANS[model](at)[:, None])
    ).mean()


def small(sample_count):
    print_header("rows", "columns", "mean of y", "least", "mean", "under 70%")
    for shape in [(30, 1), (30, 3), (30, 10)]:
        for model in ("none", "sparse", "dense"):
            generators = map(np.random.default_rng, range(sample_count))
            held = np.array([measure_interval(rng, model, *shape) for rng in generators])
            print_row(*shape, model, f"{held.min():.1%}", f"{held.mean():.1%}", np.sum(held < 0.7))


def irrelevant(sample_count):
    print_header("rows", "mean of y", "loss with twenty irrelevant columns over that without")
    for row_count in (300, 1000, 5000):
        for model in list(MEANS)[1:]:
            losses = np.zeros(2)
            for rng in map(np.random.default_rng, range(max(1, sample_count // 40))):
                x, y = draw(rng, model, row_count + 2000, 4)
                for k, table in enumerate([x, np.c_[x, rng.normal(size=(len(x), 20))]]):
                    fit = jaxcdf.fit(table[2000:], y[2000:])
                    losses[k] += fit.pinball(table[:2000], y[:2000], LEVELS).mean()
            print_row(f"{row_count:,}", model, f"{losses[1] / losses[0]:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    sections, count = parse_sections(__doc__, [small, irrelevant], "samples", type=int, default=200)
    for section in sections:
        section(count)
