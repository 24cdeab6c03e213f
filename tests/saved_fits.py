"""One fit of each kind that a file can hold. `python tests/saved_fits.py DIRECTORY` saves them."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxcdf

ROW_COUNT = 120


def make_table(row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    age, noise, limit = rng.uniform(1, 9, row_count), *rng.normal(size=(2, row_count))
    y = np.exp(np.sin(age) / 2 + noise / 4)
    hours = pd.to_timedelta(np.round(age * 1000), "h")
    return pd.DataFrame(
        {
            "age": age,
            "incomplete": np.where(limit > 1, np.nan, age),
            "date": pd.Timestamp("2024-01-01", tz="Europe/Paris") + hours,
            "hour": rng.uniform(0, 24, row_count),
            "site": rng.choice(["north", "=south", "é"], row_count),
            "band": pd.cut(age, [0, 3, 6, 9]),
            "treated": limit > 0,
            "y": y,
            "count": rng.poisson(3 * y),
            "floored": np.maximum(y - 0.8, 0),
            "branches": np.where(limit > 0, age, -age) + noise / 4,
            "time": np.minimum(y, np.exp(limit + 0.7)),
            "event": y <= np.exp(limit + 0.7),
            "weight": rng.uniform(0.5, 2, row_count),
            "school": rng.integers(0, 15, row_count),
        }
    )


# Each has x, y, the options of the fit, and whether its rows are saved.
KINDS = {
    "weights": ("age", "y", {"sample_weight": "weight", "bounds": (0, None)}, False),
    "clusters": ("age", "floored", {"cluster": "school"}, False),
    "corrected": ("age", "branches", {"dtype": "float32"}, False),
    "dates": ("date", "count", {"serial": True}, False),
    "missing": ("incomplete", "y", {}, False),
    "censored": ("age", "time", {"event": "event"}, False),
    "table": (
        ["incomplete", "hour", "site", "band", "treated"],
        "y",
        {"period": {"hour": 24}},
        False,
    ),
    "rows": ("incomplete", "y", {}, True),
    "paper": ("age", "y", {"kernel": "biweight"}, True),
    "adjusted": ("age", "y", {"estimator": "adjusted_nw", "bandwidth": 2}, True),
}


def make_fit(kind, row_count=ROW_COUNT):
    x, y, options, _ = KINDS[kind]
    return jaxcdf.fit(x, y, data=make_table(row_count), **options)


def compute_results(fit, kind):
    """Return estimates, and separately bands, at new rows and on the default grids."""
    new = make_table(7)
    with warnings.catch_warnings(action="ignore", category=jaxcdf.JaxcdfWarning):
        estimates = [
            fit.quantile(new),
            fit.cdf(fit.x_grid(3), [0, 1, 2]),
            fit.z_score(new, new[KINDS[kind][1]]),
        ]
        estimates += [] if fit.horizon or KINDS[kind][3] else [fit.mean()]
        band = fit.quantile_band(new, 0.4)
    return np.concatenate([np.ravel(part) for part in estimates]), np.r_[band.lower, band.upper]


if __name__ == "__main__":
    for name, (*_, include_data) in KINDS.items():
        fitted = make_fit(name)
        fitted.save(Path(sys.argv[1], f"{name}.jaxcdf"), include_data)
        np.save(Path(sys.argv[1], f"{name}.npy"), compute_results(fitted, name)[0])
