"""Distributions that are known only up to the end of follow-up, and their restricted means."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.censoring import CENSORING
from jaxcdf.core.grid import locate
from jaxcdf.core.numerics.arrays import safe_divide, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.compilation import jit_methods
from jaxcdf.core.numerics.control_flow import sequential_map, vmap
from jaxcdf.core.numerics.types import Point, RowValues, static_field
from jaxcdf.core.sample import Sample, wrap_columns

from .base import QUERY_METHODS, Distribution, Fitted

_NODE_COUNT, _END_STEPS = 24, 1000


@jit_methods(*QUERY_METHODS)
class CensoredDistribution(Distribution):
    """Every statistic past `follow_up_end` is NaN."""

    inner: Distribution
    follow_up_end: Array

    def end(self) -> Array:
        return self.follow_up_end

    def exists(self) -> Array:
        return self.inner.exists()

    def cdf(self, t: Array) -> Array:
        return self.up_to_end(t, self.inner.cdf(t))

    def raw(self, t: Array) -> Array:
        return self.up_to_end(t, self.inner.raw(t))

    def sf(self, t: Array) -> Array:
        return self.up_to_end(t, self.inner.sf(t))

    def raw_sf(self, t: Array) -> Array:
        return self.up_to_end(t, self.inner.raw_sf(t))

    def density(self, t: Array) -> Array:
        return self.up_to_end(t, self.inner.density(t))

    def z_score(self, y: Array) -> Array:
        return self.up_to_end(y, self.inner.z_score(y))

    def quantile(self, q: Array) -> Array:
        t = self.inner.quantile(q)
        return self.up_to_end(t, t)

    def mean(self) -> Array:
        return xp.full_like(self.follow_up_end, xp.nan)

    def atoms(self) -> tuple[Array, Array]:
        return self.inner.atoms()

    def raw_atoms(self) -> tuple[Array, Array]:
        return self.inner.raw_atoms()


@jit_methods("at")
class CensoredFit(Fitted):
    """A fit that ends, at each point, at the longest time observed near that point."""

    inner: Fitted
    nodes: Float[Array, "columns nodes"]
    follow_up_ends: Float[Array, "columns nodes"]
    max_y: Array
    periods: tuple[float, ...] = static_field()

    @classmethod
    def from_sample(
        cls, inner: Fitted, sample: Sample, periods: tuple[float, ...]
    ) -> "CensoredFit":
        valid_mask, last = sample.weight > 0, sample.n - 1
        ranks = (xp.linspace(0, 1, _NODE_COUNT) * last).astype("int32")
        radius = xp.maximum(CENSORING.neighbour_fraction * sample.n, CENSORING.min_neighbours)
        offsets = radius.astype("int32") * np.arange(-1, 2)

        def tabulate_column(x: RowValues) -> tuple[Array, Array]:
            ordered = xp.sort(xp.where(valid_mask, x, xp.inf))

            def find_end(rank: Array) -> Array:
                low, centre, high = take(ordered, xp.clip(rank + offsets, 0, last))
                tie_mask, window_mask = valid_mask & (x == centre), (x >= low) & (x <= high)
                mask = xp.where(tie_mask.sum() > offsets[-1], tie_mask, valid_mask & window_mask)
                return xp.where(mask, sample.y, -xp.inf).max()

            nodes = (take(ordered, ranks) + take(ordered, ranks + (ranks > 0) * (ranks < last))) / 2
            return nodes, sequential_map(find_end, ranks)

        # The nodes lie between rows and the ends are rounded up, so that the fit holds no row.
        (nodes, ends), (min_y, max_y) = sequential_map(tabulate_column, sample.x), sample.y_range
        step = (max_y - min_y) / _END_STEPS
        ends = max_y - step * xp.floor(safe_divide(max_y - ends, step) * (1 - 1e-6))
        return cls(inner, nodes, ends, max_y, periods)

    def at(self, point: Point, leave_out: Array | None = None) -> CensoredDistribution:
        def interpolate_end(nodes: Array, ends: Array, x: Array) -> Array:
            end = locate(nodes, xp.nan_to_num(x)).interpolate(ends, 0)
            return xp.where(xp.isnan(x), self.max_y, end)

        inner = self.inner.at(point, leave_out)
        wrapped = wrap_columns(point, self.nodes[:, 0], self.periods)
        end = vmap(interpolate_end, self.nodes, self.follow_up_ends, wrapped).min(axis=0)
        is_complete = inner.cdf(end) > 1 - CENSORING.negligible_survival
        return CensoredDistribution(inner, xp.where(is_complete, self.max_y, end))

    def without_rows(self) -> "CensoredFit":
        return self.replace(inner=self.inner.without_rows())

    def describe(self) -> dict[str, str]:
        return self.inner.describe()

    @property
    def column_gains(self) -> Array | None:
        return self.inner.column_gains

    @property
    def is_stepped(self) -> bool:
        return self.inner.is_stepped

    @property
    def broadcasts(self) -> bool:
        return self.inner.broadcasts

    @property
    def cost(self) -> int:
        return self.inner.cost


class _RestrictedDistribution(Distribution):
    inner: Distribution
    horizon: Array

    def exists(self) -> Array:
        return self.inner.exists() & (self.horizon <= self.inner.end())

    def atoms(self) -> tuple[Array, Array]:
        values, masses = self.inner.atoms()
        return jnp.minimum(values, self.horizon), masses

    def mean(self) -> Array:
        values, masses = self.atoms()
        return values[-1] + (masses * (values - values[-1])).sum()

    def crps(self, y: Array) -> Array:
        return super().crps(jnp.minimum(y, self.horizon))


class _RestrictedFit(Fitted):
    inner: Fitted
    horizon: Array

    def at(self, point: Point, leave_out: Array | None = None) -> Distribution:
        return _RestrictedDistribution(self.inner.at(point, leave_out), self.horizon)

    def slope(self, point: Point) -> Point:
        return self.at(point).or_nan(super().slope(point))

    @property
    def cost(self) -> int:
        return 4 * self.inner.cost


def restrict_fit(fitted: Fitted, horizon: Array | None) -> Fitted:
    """Return the fit of min(Y, horizon), for its mean and its CRPS."""
    return fitted if horizon is None else _RestrictedFit(fitted, horizon)
