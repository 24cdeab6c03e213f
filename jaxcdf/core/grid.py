"""The nodes on which curves along one covariate are stored, and the warps of that covariate."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Float

from jaxcdf.core.numerics.arrays import average, cummax, safe_divide, searchsorted, soft_clip, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import apply_unless
from jaxcdf.core.numerics.types import PyTreeDataclass, RowValues

NODES = 256
_MAX_EXTRAPOLATION = 12  # how far a curve continues past the last node, in node spacings
_OUTER_FRACTION = 0.02  # of the distinct x at each end, excluded from their span
_MAX_GAP = 0.3  # the length at which a gap counts, relative to the sum of as many typical gaps
WARPS = (
    "linear",
    "square-root",
    "logarithmic",
    "logarithmic",
    "square-root",
    "logarithmic",
    "centre-stretching",
    "gap-closing",
)


class GridIndex(NamedTuple):
    """Fractional indices into sorted nodes."""

    node: Array  # the preceding node
    fraction: Array  # of the distance to the next node

    @property
    def position(self) -> Array:
        return self.node.astype(self.fraction.dtype) + self.fraction

    @property
    def nearest(self) -> Array:
        return self.node + (self.fraction > 0.5001)  # not 0.5, where x on a lattice would tie

    def interpolate(self, values: Array, extrapolation: float = _MAX_EXTRAPOLATION) -> Array:
        """Interpolate along the first axis, and level off beyond the end nodes."""
        inside_mask = (self.fraction >= 0) & (self.fraction <= 1)

        def level_off(fraction: Array) -> Array:
            clipped = xp.clip(fraction, 0, 1)
            excess = soft_clip(fraction - clipped, extrapolation) if extrapolation else 0
            return xp.where(inside_mask, fraction, clipped + excess)

        fraction, low = apply_unless(inside_mask, level_off, self.fraction), take(values, self.node)
        return low + fraction * (take(values[1:], self.node) - low)


def locate(nodes: Array, x: Array) -> GridIndex:
    node = searchsorted(nodes[1:-1], x)
    low, high = take(nodes, node), take(nodes, node + 1)
    return GridIndex(node, safe_divide(x - low, high - low))


def is_near_nodes(position: Array) -> Array:
    """Return whether a fractional index is short of where the curves have levelled off."""
    return (position > -_MAX_EXTRAPOLATION) & (position < NODES - 1 + _MAX_EXTRAPOLATION)


class Grid(PyTreeDataclass):
    """Nodes that increase towards the longer tail of x, so that negating x changes nothing."""

    direction: Array
    nodes: Float[Array, " nodes"]  # of `direction * x`

    def locate(self, x: Array) -> GridIndex:
        return locate(self.nodes, self.direction * x)

    def get_spacing(self, x: Array) -> Array:
        """Return the distance between the nodes on either side of x, or one if there is none."""
        spacing = take(xp.diff(self.nodes), self.locate(x).node)
        return xp.where(spacing > 0, spacing, 1)


def _compress_outliers(x: Array, low: Array, high: Array) -> Array:
    """Return (x - low) / (high - low), with far outliers compressed to within a few units."""
    scaled = safe_divide(x - low, high - low)
    excess = scaled - xp.clip(scaled, -1, 2)
    return xp.clip(scaled, -1, 2) + xp.sign(excess) * soft_clip(xp.log1p(abs(excess)), 4)


def scale_to_unit(values: Array) -> Array:
    return safe_divide(values - values[..., :1], values[..., -1:] - values[..., :1])


def make_grid(distinct_x: RowValues) -> tuple[Grid, Float[Array, "warps nodes"]]:
    """Return a grid, and its warps onto [0, 1]. `distinct_x` is sorted and padded with infinity.

    Half of the nodes follow the ranks, and half the distances, with long gaps shortened.
    """
    count, index = xp.isfinite(distinct_x).sum(), xp.arange(len(distinct_x))
    x = take(distinct_x, xp.minimum(index, count - 1))
    rank = (index / xp.maximum(count - 1, 1)).astype(x.dtype)
    levels = xp.array([_OUTER_FRACTION, 0.25, 0.5, 0.75, 1 - _OUTER_FRACTION], x.dtype)
    quantiles = locate(rank, levels).interpolate(x, 0)
    gaps = xp.pad(xp.diff(_compress_outliers(x, quantiles[0], quantiles[-1])), (1, 0))
    typical_gap = xp.exp(average(xp.log(xp.where(gaps > 0, gaps, 1)), (gaps > 0).astype(x.dtype)))
    gaps = xp.minimum(gaps, _MAX_GAP * typical_gap * count.astype(x.dtype))
    distance = scale_to_unit(cummax(xp.cumsum(gaps)))
    node_index = locate((rank + distance) / 2, xp.linspace(0, 1, NODES, dtype=x.dtype))
    nodes, closed = (node_index.interpolate(values, 0) for values in (x, distance))
    skew = quantiles[0] + quantiles[-1] - 2 * quantiles[2]
    is_flipped = skew < -1e-6 * (quantiles[-1] - quantiles[0])
    nodes, quantiles, closed = (
        xp.where(is_flipped, -a[::-1], a) for a in (nodes, quantiles, closed)
    )
    third = xp.where(is_flipped, -take(x, xp.maximum(count - 3, 0)), x[min(2, len(x) - 1)])
    values = xp.concatenate([nodes[:1], third[None], quantiles[1:], nodes])
    scaled = scale_to_unit(_compress_outliers(values, quantiles[0], quantiles[-1]))
    (_, offset, lower_quartile, median, upper_quartile, _), u = xp.split(scaled, [6])
    warps = [
        u,
        xp.sqrt(u + 0.005),
        xp.log(u + 0.1),
        xp.log(u + xp.clip(offset / 2, 1e-6, 0.01)),
        -xp.sqrt(1.005 - u),
        -xp.log(1.1 - u),
        xp.arcsinh((u - median) / xp.maximum((upper_quartile - lower_quartile) / 2, 1e-6)),
        closed,
    ]
    return Grid(xp.where(is_flipped, -1, 1).astype(x.dtype), nodes), scale_to_unit(xp.stack(warps))


def find_most_uniform_warp(warps: Float[Array, "warps nodes"]) -> Array:
    uniform = xp.linspace(0, 1, NODES, dtype=warps.dtype)
    return xp.argmin(xp.square(warps - uniform).sum(axis=1))
