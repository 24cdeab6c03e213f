"""What the default grids need of each column. It holds no row, so a saved fit can keep it."""

from typing import NamedTuple

import numpy as np

from jaxcdf.inputs.scales import Continuous, Scale

MAX_LISTED_VALUES = 100
_LEVELS = np.array([0.05, 0.1, 0.5, 0.9, 0.95])
_CHART_KNOTS, _MAX_CHART_SPANS = 17, 10
_DAY = 86400


def find_inliers(values: np.ndarray, spans: float) -> np.ndarray:
    """Return a mask of the values within `spans` times the central 90% range of its midpoint."""
    low, high = np.quantile(values, [0.05, 0.95]) if len(values) else (0, 0)
    return (np.abs(values - (low + high) / 2) <= spans * (high - low)) | (low == high)


def _interpolate_between(ordered: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Read sorted values at fractional indices, which are kept away from the whole ones."""
    indices = np.floor(positions) + np.clip(positions % 1, 0.25, 0.75)
    return np.interp(indices, np.arange(len(ordered)), ordered)


class Marginal(NamedTuple):
    """All values are encoded, and NaN if no row has one."""

    values: np.ndarray  # the distinct ones, if they are labels or few and repeated; else empty
    limits: np.ndarray  # the minimum and the maximum
    central_range: np.ndarray  # of 90% of the rows
    wide_range: np.ndarray  # of nearly all distinct values
    chart_knots: np.ndarray  # over all but far outliers, half by distance and half by rank
    centiles: np.ndarray  # the 10th, 50th and 90th; for labels without an order, the mode
    step: float  # a round unit

    @classmethod
    def from_values(cls, x: np.ndarray, axis: Scale) -> "Marginal":
        ordered = np.sort(x.astype(float)) if len(x) else np.array([np.nan])
        distinct, counts = np.unique(ordered, return_counts=True)
        is_listed = len(distinct) <= min(MAX_LISTED_VALUES, len(x) // 2) or len(distinct) == 1
        quantiles = _interpolate_between(ordered, _LEVELS * (len(ordered) - 1))
        limits, inner = ordered[[0, -1]], max(1, len(distinct) // 1000)
        inliers = distinct[find_inliers(distinct, _MAX_CHART_SPANS)] if len(x) else distinct
        positions = np.linspace(0, 1, len(inliers)) + (inliers - inliers[0]) / (
            np.ptp(inliers) or 1
        )
        ranks = np.interp(np.linspace(0, 2, _CHART_KNOTS)[1:-1], positions, np.arange(len(inliers)))
        central_range = quantiles[[0, -1]] if quantiles[0] < quantiles[-1] else limits
        marginal = cls(
            distinct[: None if is_listed or axis.kind != "continuous" else 0],
            limits,
            central_range,
            _interpolate_between(distinct, np.array([inner, len(distinct) - 1.5 - inner]) + 0.25),
            np.r_[inliers[0], _interpolate_between(inliers, ranks), inliers[-1]],
            distinct[[counts.argmax()] * 3] if axis.kind == "unordered" else quantiles[1:-1],
            _choose_step(np.ptp(central_range), axis),
        )
        return marginal._replace(centiles=marginal.round(marginal.centiles))

    def round(self, x: np.ndarray) -> np.ndarray:
        """Return the nearest listed values, or else round ones within the limits."""
        if len(self.values):
            return self.values[abs(x[:, None] - self.values).argmin(axis=1)]
        return np.clip(np.round(x / self.step) * self.step, *self.limits)


def _choose_step(span: float, axis: Scale) -> float:
    """Return a power of ten of the user's units, or of days, which is at most 1% of `span`."""
    if not isinstance(axis, Continuous) or not span > 0:
        return 1.0
    unit = (_DAY if axis.is_temporal and span * axis.scale > 10 * _DAY else 1) / axis.scale
    exponent = np.floor(np.log10(span / unit)) - 2
    return float(unit * 10 ** (max(exponent, 0) if unit * axis.scale == _DAY else exponent))
