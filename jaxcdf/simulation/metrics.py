"""The coverage, width and error of one replicate's band, in JAX or in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.bands.base import Target
from jaxcdf.core.numerics.arrays import get_previous_float, safe_divide
from jaxcdf.core.numerics.backend import numpy_if_concrete, xp
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.sample import Marks

from .scenarios import Truth

_BIAS_LEVELS = np.linspace(0.1, 0.9, 5)  # a CDF's bias and variance are taken at these true values
_MARGIN_RANGES = 10  # ranges of t past its ends, which represent infinity

Curves: TypeAlias = tuple[Array, Array, Array]  # the estimate and the edges
Metrics: TypeAlias = dict[str, Array]


class SimulatedSample(NamedTuple):
    """The last three fields are None unless the CDF is a target."""

    x: Float[Array, "columns rows"]
    y: RowValues
    marks: Marks
    key: Array  # for resampling
    steps: Any = None  # minus infinity, then every t at which a band can jump
    cdf_at_steps: Any = None  # of shape (points, steps)
    cdf_before_next: Any = None  # just below the next step


@numpy_if_concrete
def list_step_limits(steps: Array) -> Array:
    """Return each step and the value just below the next, so that any band is checked exactly."""
    t, margin = steps[1:], _MARGIN_RANGES * (steps[-1] - steps[1] + 1)
    starts = xp.concatenate([t[:1] - margin, t])
    ends = xp.concatenate([xp.maximum(get_previous_float(t), starts[:-1]), t[-1:] + margin])
    return xp.stack([starts, ends], axis=1).ravel()


def _take_grid(band: Curves, data: SimulatedSample, truth: Truth) -> list[Array]:
    index = xp.searchsorted(data.steps, truth.t, side="right") - 1
    return [curve[:, index] for curve in band]


def _score_cdf(band: Curves, before: Curves | None, data: SimulatedSample, truth: Truth) -> Metrics:
    tolerance = 1e-12 if data.steps.dtype == np.float64 else 1e-6  # the truth is rounded too

    def contains(lower: Array, upper: Array, exact: Array) -> Array:
        return (lower <= exact + tolerance) & (upper >= exact - tolerance)

    covered = contains(*band[1:], data.cdf_at_steps)
    if before is not None:
        covered &= contains(*before[1:], data.cdf_before_next)
    is_repeat = xp.pad(data.steps[1:] <= data.steps[:-1], (0, 1))
    estimate, lower, upper = _take_grid(band, data, truth)
    errors, mask = estimate - truth.cdf, (truth.cdf > 0.05) & (truth.cdf < 0.95)
    nearest = abs(truth.cdf[..., None] - _BIAS_LEVELS.astype(errors.dtype)).argmin(axis=1)
    observable_errors = errors if data.marks.event is None else xp.nan_to_num(errors)
    return {
        "covered": (covered | is_repeat).all(axis=1),
        "pointwise": contains(lower, upper, truth.cdf),
        "width": safe_divide(((upper - lower) * mask).sum(axis=1), mask.sum(axis=1), xp.nan),
        "error": xp.trapezoid(xp.square(observable_errors), truth.t, axis=1),
        "deviation": xp.take_along_axis(errors, nearest, axis=1),
    }


def _score_curve(band: Curves, exact: Array) -> Metrics:
    estimate, lower, upper, exact = (a.reshape(len(exact), -1) for a in (*band, exact))
    covered = (lower <= exact) & (upper >= exact)
    return {
        "covered": covered.all(axis=1),
        "pointwise": covered,
        "width": (upper - lower).mean(axis=1),
        "error": xp.square(estimate - exact).mean(axis=1),
        "deviation": estimate - exact,
    }


@numpy_if_concrete
def compute_coverage_metrics(
    target: Target,
    bands: list[tuple[Curves, Curves | None]],
    failed_mask: Array,
    is_valid: Any,
    data: SimulatedSample,
    truth: Truth,
    keeps_edges: bool,
) -> Metrics:
    """Score a band for each x and a joint one, which may be the same.

    Each comes with its CDF just before the next step, if that is to be checked too. Where
    `is_valid` is false, nothing counts as covered.
    """
    if target is Target.CDF:
        scores = [_score_cdf(band, before, data, truth) for band, before in bands]
    else:
        scores = [_score_curve(band, getattr(truth, target)) for band, _ in bands]
    each, joint, curves = scores[0], scores[-1], bands[-1][0]
    valid_mask = xp.broadcast_to(is_valid, failed_mask.shape)
    metrics = each | {
        "covered": each["covered"] & valid_mask,
        "pointwise": each["pointwise"] & valid_mask[:, None],
        "failed": failed_mask | ~valid_mask,
        "joint_covered": (joint["covered"] & valid_mask).all(),
        "joint_width": joint["width"],
    }
    if keeps_edges:
        edges = _take_grid(curves, data, truth) if target is Target.CDF else curves
        metrics["edges"] = xp.stack(edges)
    return metrics


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def apply_measure(measure: Callable, edges: np.ndarray, exact: np.ndarray) -> tuple[float, str]:
    """Return a custom measure of one band, or NaN and the error message."""
    if np.isnan(edges[1:]).any():
        return np.nan, ""
    try:
        return float(np.asarray(measure(*edges.copy(), exact.copy())).item()), ""
    except Exception as error:
        return np.nan, format_error(error)
