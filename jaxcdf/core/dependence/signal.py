"""The parts of a series that stationary noise cannot produce: cycles, and localised features.

They are removed before its correlations are estimated, which would otherwise count them as noise.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.cycles import fit_cycles
from jaxcdf.core.numerics.arrays import average, safe_divide, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import scan
from jaxcdf.core.numerics.types import RowMask, RowValues
from jaxcdf.core.sample import Sample

from .design_effects import DEPENDENCE

_TAPS = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)  # of the cubic B-spline


class Signal(NamedTuple):
    values: RowValues  # on the scale of `compress_response`
    feature_mask: RowMask


def compress_response(sample: Sample) -> RowValues:
    low, median, high = sample.get_order_statistic(np.array([1, 5, 9], "int32") * sample.n // 10)
    y = xp.where(sample.weight > 0, sample.y - median, 0)
    return xp.arcsinh(safe_divide(y, xp.where(high > low, 2 * (high - low), abs(y).max())))


def _shift(series: Array, lag: Array | int, count: Array) -> Array:
    """Return the series `lag` steps later, reflected at the ends of its `count` valid entries."""
    index = abs(xp.arange(len(series)) + lag)
    return series[xp.clip(count - 1 - abs(count - 1 - index), 0, len(series) - 1)]


def _compute_moving_sum(series: Array, radius: Array | int) -> Array:
    sums, index = xp.pad(xp.cumsum(series), (1, 0)), xp.arange(len(series))
    return sums[xp.minimum(index + radius + 1, len(series))] - sums[xp.maximum(index - radius, 0)]


def _find_features(series: RowValues, valid_mask: RowValues) -> Signal:
    """Return the wavelet details of the running median that stand out from others of their scale.

    Stationary noise has one variance at each scale (Johnstone and Silverman, 1997).
    """
    count, lag_count = valid_mask.sum().astype("int32"), DEPENDENCE.min_lags_per_series
    median = xp.sort(xp.stack([_shift(series, k, count) for k in range(-2, 3)], axis=1))[:, 2]
    steps = abs(_shift(series, 1, count) - series) * valid_mask
    steps = xp.minimum(steps, DEPENDENCE.residual_clip * average(steps, valid_mask))

    def add_scale(state: tuple[RowValues, RowValues, Signal], lag: Array) -> tuple[PyTree, None]:
        fine, was_feature, (values, feature_mask) = state
        coarse = sum(tap * _shift(fine, k * lag, count) for k, tap in enumerate(_TAPS, -2))
        radius = xp.maximum(DEPENDENCE.noise_radius, 2 * lag)
        noise = safe_divide(
            _compute_moving_sum(steps, radius), _compute_moving_sum(valid_mask, radius)
        )
        ratios = safe_divide(abs(fine - coarse), noise) * valid_mask
        typical = xp.sort(xp.where(ratios > 0, ratios, xp.inf))[(ratios > 0).sum() // 2]
        # As in Student's t, the threshold rises as fewer details are left to estimate the median.
        typical *= 1 + (lag * lag_count / xp.maximum(count, 1)).astype(series.dtype)
        # A feature goes on to coarser scales at a lower threshold, as in hysteresis.
        thresholds = xp.where(was_feature > 0, *DEPENDENCE.feature_ratios) * typical
        is_feature = (ratios > thresholds.astype(series.dtype)) * valid_mask
        is_feature *= lag <= count // lag_count
        mask = _compute_moving_sum(is_feature, 4 * lag) > 0.5
        is_strong = is_feature * (ratios > DEPENDENCE.feature_ratios[1] * typical)
        core_mask = _compute_moving_sum(is_strong, lag) > 0.5
        return (
            coarse,
            is_feature,
            Signal(values + (fine - coarse) * mask, feature_mask | core_mask),
        ), None

    lags = 2 ** np.arange(max(len(series) // lag_count, 1).bit_length(), dtype="int32")
    return scan(add_scale, (median, 0 * series, Signal(0 * series, valid_mask < 0)), lags)[0][2]


def find_signal(sample: Sample) -> Signal:
    """The sample must have `marks.time`."""
    valid_mask, size = (sample.weight > 0).astype(sample.y.dtype), sample.size
    assert sample.marks.time is not None
    # Rows of weight zero can lie anywhere in time, so the valid ones are ranked again.
    counts = xp.cumsum(segment_sum(valid_mask, sample.marks.time, size) > 0, dtype="int32")
    ranks = xp.maximum(take(counts, sample.marks.time) - 1, 0)
    sums, totals = (segment_sum(a, ranks, size) for a in (compress_response(sample), valid_mask))
    series, mask = safe_divide(sums, totals), xp.sign(totals)
    time = xp.arange(size, dtype=series.dtype)
    periodic = fit_cycles(time, series, mask, mask.sum()).evaluate(time)
    features, feature_mask = _find_features(series - periodic, mask)
    return Signal(take(periodic + features, ranks) * valid_mask, take(feature_mask, ranks))
