"""Distributions on which bands are judged, each with its true values at some points."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from truths import Truth

from jaxcdf.simulation.models import (
    MARKED_MODELS,
    MODELS,
    make_autoregressive_model,
    make_clustered_model,
    make_survival_model,
)

CENTILES = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])
POINT_COUNT = 17
_LEVELS = stats.norm.cdf(np.linspace(-3.7, 3.7, 38))  # a CDF is checked at these true quantiles
_MAX_THRESHOLDS = 128

# Each has its number of covariates, which are uniform on [-1, 1], and the distribution of y.
TABLES = {
    "additive": (3, lambda x: stats.norm(np.sin(3 * x[0]) + x[1] ** 2 + x[2], 0.5)),
    "product": (3, lambda x: stats.t(5, x[0] * x[1] + np.sin(2 * x[2]), 0.4)),
    "gamma": (3, lambda x: stats.gamma(4, 0, np.exp(x[0] / 2 + x[1] ** 2 / 2) / 4)),
    "sparse_ten": (10, lambda x: stats.norm(np.sin(2 * x[0]) + x[1], 0.5 * np.exp(x[2] / 3))),
    "ridge": (2, lambda x: stats.gumbel_r(np.tanh(2 * x[0] + x[1]), 0.4)),
    "counts": (4, lambda x: stats.poisson(np.exp(2 + x[0] / 2 + x[1] * x[2] / 2))),
    "dense_six": (6, lambda x: stats.skewnorm(4, x.sum(axis=0) / 2 + x[0] * x[1] / 2, 0.8)),
    "bowl": (5, lambda x: stats.lognorm(0.4, np.hypot(x[0], x[1] + 1.5), 1 + x[2] / 4)),
}
MARKED = MARKED_MODELS | {
    "eight_clusters": make_clustered_model("", 8, 0.6, x_varies=True),
    "weak_autoregressive": make_autoregressive_model("", 0.3),
    "mostly_censored": make_survival_model("", 1.3),
}


class Case(NamedTuple):
    draw: Callable[[int, int], dict]  # from a seed and a row count to the arguments of `fit`
    points: Any
    t: np.ndarray
    cdf: np.ndarray
    quantiles: np.ndarray
    mean: np.ndarray  # NaN if it is not finite
    horizon: float | None = None


def get_fit_keywords(model, marks):
    """As a user would give them, who leaves an evenly spaced x to the default test."""
    serial = True if model.name == "yesterday" else None
    return {"cluster": marks.cluster, "event": marks.event, "serial": serial}


def _select_thresholds(quantiles):
    t = np.unique(quantiles)
    return t[np.linspace(0, len(t) - 1, min(len(t), _MAX_THRESHOLDS)).astype(int)]


def _make_model_case(model):
    points = np.array(model.x, float)
    if points.ndim == 1 and model.name != "tied_x":
        points = np.interp(np.linspace(0, len(points) - 1, POINT_COUNT), range(len(points)), points)
    t = _select_thresholds(jax.vmap(lambda x: model.quantile(x, jnp.asarray(_LEVELS)))(points))

    def evaluate(x):
        return model.cdf(x, jnp.asarray(t)), model.quantile(x, jnp.asarray(CENTILES)), model.mean(x)

    @functools.partial(jax.jit, static_argnums=1)
    def draw_arrays(seed, row_count):
        return model.observe(jax.random.fold_in(jax.random.key(row_count), seed), row_count)

    def draw(seed, row_count):
        with jax.enable_x64(True):
            x, y, marks = jax.device_get(draw_arrays(seed, row_count))
        return {"x": x, "y": y} | get_fit_keywords(model, marks)

    return Case(draw, points, t, *jax.device_get(jax.vmap(evaluate)(points)), model.horizon)


def _make_table_case(column_count, distribution):
    """The points are a line along the first column, and eight scattered ones."""
    rng = np.random.default_rng(column_count)
    line = np.tile(rng.uniform(-0.5, 0.5, column_count), (POINT_COUNT, 1))
    line[:, 0] = np.linspace(-0.8, 0.8, POINT_COUNT)
    points = np.r_[line, rng.uniform(-0.8, 0.8, (8, column_count))]
    truth = distribution(points.T[..., None])
    t = _select_thresholds(truth.ppf(_LEVELS))

    def draw(seed, row_count):
        rng = np.random.default_rng([seed, row_count])
        x = rng.uniform(-1, 1, (row_count, column_count))
        return {"x": x, "y": distribution(x.T).rvs(row_count, rng)}

    return Case(draw, points, t, truth.cdf(t), truth.ppf(CENTILES), truth.mean()[:, 0])


def _make_generated_case(truth):
    def draw(seed, row_count):
        x, y, weights = truth.draw(np.random.default_rng([seed, row_count]), row_count)
        return {"x": x, "y": y, "sample_weight": weights}

    u = np.linspace(0.05, 0.95, POINT_COUNT)
    level, latent = np.zeros(len(u), int), 8 * np.sinh(np.linspace(-3, 3, 40_001))
    cdf = truth.compute_cdf(u, level, latent)
    centiles, grid = (
        np.array([np.interp(q, row, latent) for row in cdf]) for q in (CENTILES, _LEVELS)
    )
    t, upper_ends = truth.record(_select_thresholds(grid))
    mean = np.diff(cdf, prepend=0) @ truth.record(latent)[0]
    if truth.record_kind == "positive" and "heavy" in str(truth):
        mean *= np.nan
    points = truth.make_covariates(u, level)
    return Case(
        draw, points, t, truth.compute_cdf(u, level, upper_ends), truth.record(centiles)[0], mean
    )


@functools.cache
def make_case(name):
    """`name` is that of a built-in model or of one of `TABLES`, or a seed of the generator."""
    if name in TABLES:
        return _make_table_case(*TABLES[name])
    with jax.enable_x64(True):
        model = (MODELS | MARKED).get(name)
        return _make_model_case(model) if model else _make_generated_case(Truth(int(name)))
