"""A fit whose atoms are each convolved with a normal kernel in y, which makes it differentiable."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr
from jaxtyping import PyTree

from jaxcdf.core.numerics.arrays import matmul, safe_divide, take
from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.control_flow import map_batches, sequential_map, tree_take, while_loop
from jaxcdf.core.numerics.types import Point, static_field
from jaxcdf.core.sample import Sample, space_ranks
from jaxcdf.core.smoothing.step_function import distribute_tied_masses, relax_level

from .base import Distribution, Fitted

_KERNEL_RADIUS = 38.0  # in bandwidths; beyond it the normal tail underflows in float64
_RELATIVE_BANDWIDTHS = np.geomspace(0.003, 1.0, 24)  # candidates, as fractions of the spread of y
_MAX_HELD_OUT_ROWS = 512


def _compute_normal_pdf(z: Array) -> Array:
    return jnp.exp(-0.5 * z * z) * (2 * np.pi) ** -0.5


class _NormalMixture(NamedTuple):
    """Its methods take one t or q. The masses may be negative."""

    means: Array
    masses: Array
    scale: Array

    def cdf(self, t: Array) -> Array:
        return matmul(ndtr((t - self.means) / self.scale), self.masses)

    def sf(self, t: Array) -> Array:
        return matmul(ndtr((self.means - t) / self.scale), self.masses)

    def density(self, t: Array) -> Array:
        return matmul(_compute_normal_pdf((t - self.means) / self.scale), self.masses) / self.scale

    def log_density(self, t: Array) -> Array:
        exponents = -0.5 * jnp.square((t - self.means) / self.scale)
        shift = lax.stop_gradient(jnp.where(self.masses > 0, exponents, -jnp.inf).max())
        total = matmul(jnp.exp(jnp.where(self.masses > 0, exponents - shift, 0)), self.masses)
        return shift + jnp.log(total / (self.scale * np.sqrt(2 * np.pi).item()))

    def _compute_safe_step(self, t: Array, radius: Array, q: Array) -> tuple[Array, Array]:
        """Return a step of at most `radius` over which `cdf` stays below q, and the Newton step."""
        start, end = ((value - self.means) / self.scale for value in (t, t + radius))
        probabilities, slope = ndtr(start), self.density(t)
        gap = jnp.maximum(q - (probabilities * self.masses).sum(), 0)
        max_rise = ((ndtr(end) - probabilities) * jnp.maximum(self.masses, 0)).sum()
        # The second derivative of each component is largest one standard deviation from its mean.
        distance = jnp.maximum(jnp.maximum(start, -end), 1)
        max_curvature = (distance * _compute_normal_pdf(distance) * abs(self.masses)).sum()
        scaled_slope = slope * self.scale
        denominator = scaled_slope + jnp.hypot(scaled_slope, jnp.sqrt(2 * max_curvature * gap))
        parabola_root = safe_divide(2 * gap * self.scale, denominator, jnp.inf)
        step = jnp.where(max_rise < gap, radius, jnp.minimum(parabola_root, radius))
        return step * (gap > 0), jnp.where(gap > 0, safe_divide(gap, slope, jnp.inf), 0)

    def find_first_root(self, q: Array) -> Array:
        """Return the least t at which `cdf` reaches q.

        With negative masses there may be several roots, and bracketing can select any of them. This
        moves from the left, by steps over which an upper bound on `cdf` stays below q.
        """
        margin = _KERNEL_RADIUS * self.scale
        low, high = self.means[0] - margin, self.means[-1] + margin
        eps = jnp.finfo(q.dtype).eps

        def take_step(state: PyTree) -> PyTree:
            t, radius, _ = state
            step, newton_step = self._compute_safe_step(t, radius, q)
            tolerance = 2 * eps * (abs(t) + self.scale)
            is_running = (jnp.minimum(newton_step, radius) > tolerance) & (t < high)
            return t + step, jnp.where(step < radius, radius / 2, radius * 2), is_running

        return while_loop(lambda state: state[2], take_step, (low, (high - low) / 4, low < high))[0]

    def quantile(self, q: Array) -> Array:
        """A final Newton step of length zero carries the implicit derivative of the root."""
        t = _NormalMixture.find_first_root(*lax.stop_gradient((self, relax_level(q))))
        residual = self.cdf(t) - q
        slope = lax.stop_gradient(self.density(t))
        return t - safe_divide(residual - lax.stop_gradient(residual), slope)


class _SmoothedDistribution(Distribution):
    inner: Distribution
    mixture: _NormalMixture
    is_raw: bool = static_field()

    def exists(self) -> Array:
        return self.inner.exists()

    def _map(self, function: Callable[[Array], Array], values: Array) -> Array:
        """Take one value at a time, so that a batch of points shares each kernel evaluation."""
        results = sequential_map(jax.checkpoint(function, prevent_cse=False), values.ravel())
        return results.reshape(values.shape)

    def _map_probability(self, function: Callable[[Array], Array], t: Array) -> Array:
        probability = self._map(function, t)
        return self.inner.up_to_end(t, probability if self.is_raw else jnp.clip(probability, 0, 1))

    def cdf(self, t: Array) -> Array:
        return self._map_probability(self.mixture.cdf, t)

    def sf(self, t: Array) -> Array:
        return self._map_probability(self.mixture.sf, t)

    def density(self, t: Array) -> Array:
        return self.inner.up_to_end(t, self._map(self.mixture.density, t))

    def log_density(self, t: Array) -> Array:
        return self.inner.up_to_end(t, self._map(self.mixture.log_density, t))

    def quantile(self, q: Array) -> Array:
        t = self._map(self.mixture.quantile, q)
        return self.inner.up_to_end(t, t)


class SmoothedFit(Fitted):
    """`is_raw` selects the atoms of the raw CDF, and otherwise those of the proper one."""

    inner: Fitted
    y_bandwidth: Array
    is_raw: bool = static_field()

    def at(self, point: Array, leave_out: Array | None = None) -> Distribution:
        inner = self.inner.at(point, leave_out)
        means, masses = inner.raw_atoms()
        if not self.is_raw:
            masses = distribute_tied_masses(means, masses, inner.atoms()[1])
        mixture = _NormalMixture(means, masses, self.y_bandwidth)
        return _SmoothedDistribution(inner, mixture, self.is_raw)

    @property
    def cost(self) -> int:
        return self.inner.cost


@jit()
def select_y_bandwidth(fitted: Fitted, sample: Sample) -> Array:
    """Return the bandwidth in y of maximum leave-one-out likelihood, floored against outliers."""
    low, high = sample.get_order_statistic(jnp.array([1, 9]) * sample.n // 10)
    span = jnp.where(high > low, high - low, jnp.ptp(take(sample.y, sample.valid_indices)))
    span = jnp.where(span > 0, span, 1)
    bandwidths = span * jnp.asarray(_RELATIVE_BANDWIDTHS, span.dtype)

    def compute_log_likelihoods(item: tuple[Point, Array, Array]) -> Array:
        point, y, row = item
        means, masses = fitted.at(point, row).atoms()
        kernels = _compute_normal_pdf((y - means) / bandwidths[:, None])
        densities = matmul(kernels, masses) / bandwidths
        return jnp.log(densities * span + safe_divide(1, jnp.sqrt(sample.n.astype(span.dtype))))

    ranks, distinct_mask = space_ranks(sample.n, min(_MAX_HELD_OUT_ROWS, sample.size))
    weight = sample.weight * (1 if sample.marks.event is None else sample.marks.event)
    columns = sample.recorded_x.T, sample.y, sample.row, weight
    *items, weight = tree_take(columns, take(sample.x_order, ranks))
    log_likelihoods = map_batches(compute_log_likelihoods, items, len(bandwidths) * sample.size)
    return bandwidths[jnp.argmax(matmul(weight * distinct_mask, log_likelihoods))]
