"""Queries of a fit at many points. Where there is no estimate, the result is NaN."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.backend import call_in_numpy, dispatch, xp
from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.types import Point, Points

from .base import Distribution, Fitted

Statistic = Literal[
    "cdf", "raw", "sf", "raw_sf", "quantile", "density", "log_density", "z_score", "crps"
]
PointMethod = Literal["slope", "end", "weights", "design_density", "window_rows"]
_JAX_ONLY = {"density", "log_density", "slope", "crps"}  # derivatives, and a large quadrature
SHORTFALL_NODES = 1024
_VALUES_PER_MEAN = 64  # the cost of a mean, in values of t or q


def _make_query(function: Callable[..., Array]) -> Callable[..., Array]:
    """Use NumPy if the fit supports it, since compiling takes as long as a million points."""
    static_names = inspect.getfullargspec(function).kwonlyargs
    jitted = jit(*static_names)(function)

    def query_concrete(fitted: Fitted, points: Points, *args: PyTree, **names: str) -> Array:
        if not fitted.broadcasts or _JAX_ONLY.intersection(names.values()):
            local = fitted if "method" in names else fitted.near(points)
            return jitted(local, points, *args, **names)
        bound = functools.partial(function, **names)
        return call_in_numpy(bound, fitted, points, *args, dtype=points.dtype)

    return dispatch(staged=jitted, concrete=query_concrete)


def _evaluate(distribution: Distribution, statistic: Statistic, values: Array) -> Array:
    valid_mask = (values > 0) & (values <= 1) if statistic == "quantile" else ~xp.isnan(values)
    result = distribution.or_nan(getattr(distribution, statistic)(values))
    return xp.where(valid_mask, result, np.nan)


@_make_query
def query_table(
    fitted: Fitted, points: Points, values: Array, *, statistic: Statistic
) -> Float[Array, "points values"]:
    def evaluate_point(point: Point) -> Array:
        # A `point` with a trailing batch axis needs `values` to broadcast against it.
        return _evaluate(fitted.at(point), statistic, values.reshape(-1, *[1] * (point.ndim - 1)))

    return fitted.map(evaluate_point, points, len(values))


@_make_query
def query_pairs(
    fitted: Fitted, points: Points, values: Array, leave_out: Any = None, *, statistic: Statistic
) -> Float[Array, "points ..."]:
    """Evaluate each point's distribution at that point's row of `values`."""

    def evaluate_pair(item: tuple[Point, Array, Array | None]) -> Array:
        point, point_values, row = item
        return _evaluate(fitted.at(point, row), statistic, point_values)

    return fitted.map(evaluate_pair, (points, values, leave_out), values[0].size)


@_make_query
def query_mean(fitted: Fitted, points: Points) -> Float[Array, " points"]:
    def evaluate_point(point: Point) -> Array:
        distribution = fitted.at(point)
        return distribution.or_nan(distribution.mean())

    return fitted.map(evaluate_point, points, _VALUES_PER_MEAN * fitted.broadcasts)


@_make_query
def query_shortfall(
    fitted: Fitted, points: Points, q: Array, is_upper: Array
) -> Float[Array, "points q"]:
    """Average the quantiles beyond each q, at nodes that are dense where they are steep."""
    fractions = np.linspace(0, 1, 2 * SHORTFALL_NODES + 1, dtype=q.dtype) ** 2
    tails = xp.where(is_upper, 1 - q, q)[:, None] * fractions[1::2]
    levels = xp.where(is_upper, xp.minimum(1 - tails, 1 - xp.finfo(q.dtype).epsneg), tails)

    def evaluate_point(point: Point) -> Array:
        batch_axes = [1] * (point.ndim - 1)
        quantiles = _evaluate(fitted.at(point), "quantile", levels.reshape(-1, *batch_axes))
        masses = np.diff(fractions[::2]).reshape(-1, *batch_axes)
        return (quantiles.reshape(*levels.shape, *point.shape[1:]) * masses).sum(axis=1)

    return fitted.map(evaluate_point, points, levels.size)


@_make_query
def query_method(fitted: Fitted, points: Points, *, method: PointMethod) -> Array:
    return fitted.map(getattr(fitted, method), points)
