"""The transformations of y on which a location and a scale are fitted: y, and a Box-Cox power."""

import functools

import numpy as np
from jax import Array

from jaxcdf.core.numerics.arrays import average, safe_divide, searchsorted, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, sequential_map, tree_take
from jaxcdf.core.numerics.types import PyTreeDataclass, RowValues

from .location_scale import Design, estimate_robust_scale


class Link(PyTreeDataclass):
    """A standardised power of y, or of its odds between two bounds.

    Past the data it continues as a logarithm, and as a line.
    """

    power: Array
    origin: Array
    inverse_span: Array  # of the bounds, or zero without an upper one
    linear_start: Array  # where the line begins, from the origin
    log_end: Array  # where the logarithm ends, as the log of a fraction of `linear_start`
    centre: Array
    scale: Array

    @classmethod
    def from_arrays(cls, y: RowValues, weight: RowValues, bounds: Array, power: Array) -> "Link":
        """y is sorted, apart from its jitter. Powers start at the lower bound, or else at zero."""
        cumulative, minimum = xp.cumsum(weight), xp.where(weight > 0, y, xp.inf).min()
        levels = np.array([0.1, 0.5, 0.9, 0.999], y.dtype) * cumulative[-1]
        # Between two rows, so that the fit holds no response.
        ranks = xp.minimum(
            levels * (1 - 1e-6) + np.array([[0], [1]], y.dtype), cumulative[-1] * (1 - 1e-6)
        )
        quantiles = take(y, searchsorted(cumulative[:-1], ranks)).mean(axis=0)
        origin, zero = xp.where(xp.isfinite(bounds[0]), bounds[0], 0), xp.zeros((), y.dtype)
        is_bounded = (minimum > origin) & xp.isfinite(minimum)
        inverse_span = safe_divide(1, bounds[1] - origin) * is_bounded
        link = cls(
            xp.where(is_bounded, power, 1), origin, inverse_span, zero + 1, zero, zero, zero + 1
        )
        start = xp.where(is_bounded, 2 * link._compute_odds(quantiles[3]), 1)
        log_end = xp.log(xp.where(is_bounded, xp.clip((minimum - origin) / start / 2, 1e-30, 1), 1))
        link = link.replace(linear_start=start, log_end=log_end)
        low, median, high = link.forward(quantiles[:3])
        scale = xp.where(high > low, (high - low) / 2.56, xp.maximum(abs(median), 1) * 1e-3)
        return link.replace(centre=median, scale=scale)

    def _compute_complement(self, y: Array) -> Array:
        return xp.maximum(1 - (y - self.origin) * self.inverse_span, xp.finfo(y.dtype).eps)

    def _compute_odds(self, y: Array) -> Array:
        return (y - self.origin) / self._compute_complement(y)

    def _compute_logs(self, y: Array) -> tuple[Array, Array, Array]:
        ratio = self._compute_odds(y) / self.linear_start
        log = xp.log(xp.where(ratio < 1, xp.maximum(ratio, 1e-30), 1))
        return ratio, log, xp.where(log > self.log_end, log, self.log_end)

    def log_jacobian(self, y: Array) -> Array:
        _, log, clipped = self._compute_logs(y)
        powered = self.power * clipped - log - xp.log(self.linear_start)
        powered -= 2 * xp.log(self._compute_complement(y))
        return xp.where(self.power < 1, powered, 0) - xp.log(self.scale)

    def forward(self, y: Array) -> Array:
        (ratio, log, clipped), power = self._compute_logs(y), self.power
        powered = xp.expm1(power * clipped) / power + (log - clipped) * xp.exp(power * self.log_end)
        powered += xp.where(ratio < 1, 0, ratio - 1)
        return (xp.where(power < 1, powered, y) - self.centre) / self.scale

    def inverse(self, value: Array) -> Array:
        value, power = value * self.scale + self.centre, self.power
        at_log_end = xp.expm1(power * self.log_end) / power
        log = xp.log1p(xp.maximum(power * xp.clip(value, at_log_end, 0), -1 + 1e-7)) / power
        log += xp.minimum(value - at_log_end, 0) * xp.exp(-power * self.log_end)
        odds = self.linear_start * (xp.exp(xp.maximum(log, -69)) + xp.maximum(value, 0))
        return xp.where(power < 1, self.origin + odds / (1 + odds * self.inverse_span), value)


def make_links(design: Design, y: Array, weight: Array, bounds: Array) -> tuple[Link, Array, Array]:
    """Return the identity and the most likely power, stacked; y under each; and log Jacobians."""
    powers = np.array([1, *design.config.mixture.powers], y.dtype)
    links = sequential_map(functools.partial(Link.from_arrays, y, weight, bounds), powers)
    y = xp.where(weight > 0, y, links.centre[0])

    def transform(link: Link) -> tuple[Array, Array]:
        return xp.clip(link.forward(y), -1e12, 1e12), link.log_jacobian(y)

    def compute_log_likelihood(link: Link) -> Array:
        values, log_jacobian = transform(link)
        residuals = values - design.estimate_initial_location(values, weight)
        scale = estimate_robust_scale(residuals, weight, 1e-12)
        return average(log_jacobian, weight) - xp.log(scale)

    def select_power(_: Array) -> Array:
        likelihoods = sequential_map(compute_log_likelihood, tree_take(links, np.s_[1:]))
        return xp.argmax(likelihoods).astype("int32")

    best = cond(links.power[1] < 1, select_power, xp.zeros((), "int32"))
    selected = tree_take(links, xp.array([0, 1 + best]))
    return selected, *sequential_map(transform, selected)
