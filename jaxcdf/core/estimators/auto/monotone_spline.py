"""The rational quadratic spline of Gregory and Delbourgo (1982), continued as a line at each end.

It is monotone, has a continuous slope and has a closed-form inverse.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxcdf.core.numerics.arrays import bisect, safe_divide, searchsorted, take
from jaxcdf.core.numerics.backend import xp


def clip_to_unit(values: Array) -> Array:
    """Unlike `clip`, this has the derivative one at both ends."""
    return xp.where((values >= 0) & (values <= 1), values, xp.clip(values, 0, 1))


class _Segment(NamedTuple):
    knot: Array
    width: Array
    value: Array
    secant: Array
    start_slope: Array  # relative to the secant
    excess: Array  # the sum of the relative slopes at both ends, minus two


class MonotoneSpline(NamedTuple):
    knots: Array
    get_value: Callable[[Array], Array]  # at the knot of an index; it may differ between points

    def _get_segment(self, k: Array) -> _Segment:
        indices = xp.maximum(k - 1, 0), k, k + 1, xp.minimum(k + 2, len(self.knots) - 1)
        knots, values = [take(self.knots, j) for j in indices], list(map(self.get_value, indices))
        before, secant, after = (
            safe_divide(values[j + 1] - values[j], knots[j + 1] - knots[j]) for j in range(3)
        )
        start, end = (xp.where(a > 0, 2 * a / (a + secant), 1) for a in (before, after))
        return _Segment(knots[1], knots[2] - knots[1], values[1], secant, start, start + end - 2)

    def evaluate(self, z: Array) -> Array:
        segment = self._get_segment(searchsorted(self.knots[1:-1], z))
        u = clip_to_unit(fraction := (z - segment.knot) / segment.width)
        rise = (u * u + segment.start_slope * u * (1 - u)) / (1 + segment.excess * u * (1 - u))
        return segment.value + segment.secant * segment.width * (rise + fraction - u)

    def invert(self, value: Array) -> Array:
        """`value` must have the shape of the result."""
        k = bisect(lambda k: self.get_value(k + 1) > value, len(self.knots) - 2, value.shape)
        knot, width, start_value, secant, start_slope, excess = self._get_segment(k)
        rise = clip_to_unit(fraction := (value - start_value) / (secant * width))
        b = start_slope - rise * excess
        u = 2 * rise / (b + xp.sqrt(xp.maximum(b * b + 4 * rise * (1 - b), 1e-12)))
        return knot + width * (u + fraction - rise)
