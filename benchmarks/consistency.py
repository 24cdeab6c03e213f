"""The default's squared error in F over the paper's estimator's, on generated truths.

    python benchmarks/consistency.py [--first SEED] [--count N]

Seeds below 3000 were looked at in tuning. The paper's errors are stored under results/.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from truths import Truth

import jaxcdf

SIZES = (300, 3000, 30_000)
MAX_RATIO = 1.5


def compute_errors(seed, estimator):
    """Return the mean squared error at each size."""
    truth, errors, bandwidth = Truth(seed), [], None
    at, t, expected = truth.draw_test_set(np.random.default_rng([seed, 0]))
    for n in SIZES:
        x, y, weights = truth.draw(np.random.default_rng([seed, n]), n)
        fit = jaxcdf.fit(x, y, sample_weight=weights, estimator=estimator, bandwidth=bandwidth)
        # An empty window has no estimate, and is scored as the marginal CDF.
        actual = fit.cdf(at, t)
        actual = np.where(np.isnan(actual), np.mean(y[:, None] <= t, axis=0), actual)
        errors.append(float(np.mean((actual - expected) ** 2)))
        if estimator != "auto" and truth.level_count > 1 and n == SIZES[1]:
            # The search with a category takes quadratic time, so the last size extrapolates it.
            bandwidth = fit.bandwidth * 10 ** np.array([-0.2, -0.4])
    return errors


def load_paper_errors(seed):
    path = Path(f"results/consistency/{seed}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute_errors(seed, "local_polynomial")))
    return json.loads(path.read_text())


def report(seeds):
    errors = np.array([compute_errors(seed, "auto") for seed in seeds])
    ratios = errors / [load_paper_errors(seed) for seed in seeds]
    print_header("rows", "median ratio", "90th centile", "largest", f"at most {MAX_RATIO}")
    for n, column in zip(SIZES, ratios.T, strict=True):
        quantiles = (f"{ratio:.2f}" for ratio in np.quantile(column, [0.5, 0.9, 1]))
        print_row(f"{n:,}", *quantiles, f"{np.mean(column <= MAX_RATIO):.1%}")
    print("\nSeeds whose error rises with n:", seeds[(np.diff(errors) >= 0).any(axis=1)].tolist())
    print_header("seed", "truth", *(f"n = {n:,}" for n in SIZES))
    for k in np.argsort(-ratios.max(axis=1))[:10]:
        print_row(seeds[k], Truth(seeds[k]), *(f"{ratio:.2f}" for ratio in ratios[k]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=3000)
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    report(arguments.first + np.arange(arguments.count))
