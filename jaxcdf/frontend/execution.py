"""Calling the core: in float64, at a few shapes, in chunks that can be interrupted."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcdf.core.bands.base import BandMethod
from jaxcdf.core.bands.posterior.method import Calibrated
from jaxcdf.core.censoring import compute_censoring_weights
from jaxcdf.core.estimators.queries import query_method
from jaxcdf.core.numerics.arrays import invert_permutation, pad_edge, round_up_size
from jaxcdf.core.numerics.backend import is_staged
from jaxcdf.core.numerics.compilation import pin_settings
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import Edges
from jaxcdf.core.sample import Marks, Sample, make_sample
from jaxcdf.diagnostics import (
    EmptyWindowWarning,
    FollowUpWarning,
    make_progress_bar,
    show_elapsed_time,
    warn,
)
from jaxcdf.inputs.covariates import Query

from .dataset import Dataset

MAX_ROWS = 10_000_000
MAX_RESULTS = 100_000_000
MAX_PAIRS = 10**12  # query points times rows; about an hour on a CPU
_MAX_SMALL_ROWS = 4096  # up to here, compiling costs more than computing on padding


def _round_up_point_count(count: int, row_count: int) -> int:
    is_small = row_count <= _MAX_SMALL_ROWS
    return round_up_size(count, 1, 16) if is_small else round_up_size(count, 8, 1)


def pad_points(points: np.ndarray, row_count: int) -> np.ndarray:
    return pad_edge(points, _round_up_point_count(len(points), row_count))


def pad_values(values: np.ndarray) -> np.ndarray:
    return pad_edge(values.ravel(), round_up_size(values.size, 1, 8) * bool(values.size))


def make_padded_sample(x: np.ndarray, y: np.ndarray, weight: np.ndarray, marks: Marks) -> Sample:
    size = round_up_size(len(y), 8 if len(y) < 2**15 else 32, 64)
    rows, weight = pad_edge(np.arange(len(y)), size), np.pad(weight, (0, size - len(y)))
    return make_sample(x[:, rows], y[rows], weight, jax.tree.map(lambda a: a[rows], marks))


def _fetch_leaf(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def call_core(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with float64 enabled, and fetch its result before that scope ends."""
    if is_staged():
        raise ValueError("A fit cannot be made or used under jit. Use jaxcdf.core.fit there.")
    with pin_settings(enable_x64=True):
        return jax.tree.map(_fetch_leaf, function(*args))


def check_query_size(point_count: int, value_count: int, row_count: int) -> None:
    if point_count * value_count > MAX_RESULTS:
        raise ValueError(
            f"{point_count:,} x by {value_count:,} values exceeds the limit of {MAX_RESULTS:,} "
            "results. For F(y[i] | x[i]) pair by pair, use pit."
        )
    if point_count * row_count > MAX_PAIRS * get_device_config().query_limit_factor:
        raise ValueError(
            f"{point_count:,} x on {row_count:,} rows (over all resamples) exceeds the limit of "
            f"{MAX_PAIRS:.0e} pairs. Ask for fewer x."
        )


def _map_chunks(function: Callable[..., Any], cost: int, arrays: list[np.ndarray]) -> np.ndarray:
    # Sorted points in small chunks have windows that hold few rows of a large sample.
    count, order = len(arrays[0]), np.argsort(arrays[0][:, 0])
    max_size = 4096 if cost <= _MAX_SMALL_ROWS else 1024
    size = min(count, max_size, max(16, get_device_config().pairs_per_call // cost))
    size, results = _round_up_point_count(size, cost), []
    with make_progress_bar("Estimating", "points", count) as bar:
        for start in range(0, count, size):
            rows = order[start : start + size]
            padded = (array[pad_edge(rows, size)] for array in arrays)
            results.append(call_core(function, *padded)[: len(rows)])
            bar.update(len(rows))
    return np.concatenate(results)[invert_permutation(order)]


def _warn_if_nan(estimates: np.ndarray, is_censored: bool) -> None:
    nan_mask = np.isnan(estimates)
    if is_censored and nan_mask.any():
        warn(
            f"{nan_mask.sum():,} of {nan_mask.size:,} estimates are NaN: they lie past the "
            "follow-up of the rows near their x.",
            FollowUpWarning,
        )
    elif (empty_mask := nan_mask.all(axis=1)).any():
        warn(
            f"{empty_mask.sum():,} of {empty_mask.size:,} x have no data within the bandwidth, so "
            "their estimates are NaN. Pass neighbours= to fit to widen such windows.",
            EmptyWindowWarning,
        )


def map_points(
    function: Callable[..., Any],
    cost: int,
    arrays: Sequence[Any],
    width: int,
    is_censored: bool,
    accepts_missing: bool = False,
) -> np.ndarray:
    """Return `width` results for each point of `arrays[0]`; NaN where a required input is NaN."""
    check_query_size(len(arrays[0]), width, cost)
    valid_mask = np.ones(len(arrays[0]), bool)
    for array in arrays[accepts_missing:]:
        valid_mask &= ~np.isnan(array).any(axis=tuple(range(1, array.ndim)))
    results = np.full((len(valid_mask), width), np.nan)
    if valid_mask.any() and width:
        values = _map_chunks(function, cost + width, [array[valid_mask] for array in arrays])
        results[valid_mask] = values.reshape(len(values), -1)[:, :width]
        _warn_if_nan(results[valid_mask], is_censored)
    return results


def compute_band_curves(
    compute: Callable[[np.ndarray], Edges],
    method: BandMethod,
    datasets: Sequence[Dataset],
    query: Query,
    value_shape: tuple[int, ...],
    limits: tuple[float, float],
) -> list[np.ndarray]:
    """Call `compute` on the indices of the sorted distinct points, and scatter its result."""
    points, width, row_count = query.points, math.prod(value_shape), sum(d.n for d in datasets)
    cost = row_count * (1 + (method.option("resamples") or 0))
    check_query_size(len(points), width, cost)
    accepts_missing = isinstance(method, Calibrated) and all(d.accepts_missing for d in datasets)
    valid = np.flatnonzero(~np.isnan(points).any(axis=1) | accepts_missing)
    curves = [np.full((len(points), width), fill) for fill in (np.nan, *limits)]
    if len(valid) and width:
        _, first, inverse = np.unique(points[valid], True, True, axis=0)
        indices = pad_points(valid[first], row_count) if method.ignores_repeats else valid[first]
        with show_elapsed_time("Computing the band", len(first) * cost):
            edges = call_core(compute, indices)
        for curve, values in zip(curves, edges.curves, strict=True):
            curve[valid] = values.reshape(len(values), -1)[inverse.ravel(), :width]
        _warn_if_nan(curves[0][valid], any(data.is_censored for data in datasets))
    return [curve.reshape(query.shape + value_shape) for curve in curves]


def find_default_horizon(data: Dataset, pipeline: Pipeline) -> float:
    """Return a round time that the follow-up reaches well at most x, and at all of the grid."""
    points = pad_points(data.read_query(None).points, data.n)
    ends = call_core(lambda: query_method(pipeline.fitted, points, method="end"))
    horizon = min(call_core(compute_censoring_weights, data.sample).common_horizon, ends.min())
    minimum, horizon = data.y_axis.decode(np.array([data.sample.y[0], horizon]))
    step = 10 ** (np.floor(np.log10(abs(horizon - minimum) or 1)) - 1)
    return float(f"{np.floor(horizon / step + 1e-9) * step:.12g}")
