"""Joint 95% bands beside those of mgcv and qgam, which are told that the mean is additive.

    python benchmarks/band_peers.py [--samples N]

It needs Rscript on the path, with both packages. Each sample has 1,000 rows.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import format_seconds, parse_sections, print_header, print_row
from scipy import stats

import jaxcdf

NOISE = stats.norm(0, 0.5)
# Each has its number of covariates, which are uniform on [0, 1], and its mean.
MODELS = {
    "wave": (1, lambda x: np.sin(2 * np.pi * x[0])),
    "peak": (1, lambda x: x[0] + np.exp(-((x[0] - 0.5) ** 2) / 0.0018)),
    "additive": (3, lambda x: np.sin(2 * np.pi * x[0]) + 4 * (x[1] - 0.5) ** 2 + x[2] - 0.5),
}
JOBS = ("wave", "mgcv"), ("peak", "mgcv"), ("additive", "mgcv"), ("additive", "qgam")


def run_jaxcdf(rows, points, peer):
    start = time.perf_counter()
    fit = jaxcdf.fit(list(points), "y", data=rows)
    band = fit.mean_band(points) if peer == "mgcv" else fit.quantile_band(points, 0.9)
    return np.c_[band.lower, band.upper, np.full(len(points), time.perf_counter() - start)]


def run_peer(samples, points, peer):
    with tempfile.TemporaryDirectory() as directory:
        points.to_csv(Path(directory, "points.csv"), index=False)
        for index, rows in enumerate(samples):
            rows.to_csv(Path(directory, f"{index}.train"), index=False)
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), directory, peer], check=True)
        return [np.loadtxt(Path(directory, f"{index}.band")) for index in range(len(samples))]


def summarise_bands(bands, expected):
    lower, upper, seconds = np.transpose(bands, (2, 0, 1))
    count = ((lower <= expected) & (expected <= upper)).all(axis=1).sum()
    return (
        f"{count}/{len(bands)}",
        f"{np.mean(upper - lower):.3f}",
        format_seconds(np.median(seconds)),
    )


def compare(sample_count):
    print_header("model", "peer", *["covered", "width", "time"], *["its coverage", "width", "time"])
    for name, peer in JOBS:
        (column_count, mean), rng = MODELS[name], np.random.default_rng(0)
        names, samples = [f"x{k}" for k in range(column_count)], []
        points = pd.DataFrame(0.5, range(49), names).assign(x0=np.linspace(0.02, 0.98, 49))
        for _ in range(sample_count if column_count == 1 else sample_count // 5):
            x = rng.uniform(size=(1000, column_count))
            samples.append(
                pd.DataFrame(x, columns=names).assign(y=mean(x.T) + NOISE.rvs(1000, rng))
            )
        expected = mean(points.to_numpy().T) + NOISE.ppf(0.5 if peer == "mgcv" else 0.9)
        ours = [run_jaxcdf(rows, points, peer) for rows in samples]
        theirs = run_peer(samples, points, peer)
        print_row(name, peer, *summarise_bands(ours, expected), *summarise_bands(theirs, expected))


if __name__ == "__main__":
    compare(parse_sections(__doc__, [compare], "samples", type=int, default=100)[1])
