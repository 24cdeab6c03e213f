"""Estimators and a band method as a user would write them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri

from jaxcdf import core


class Normal(core.Distribution):
    location: jax.Array
    scale: jax.Array

    def cdf(self, t):
        return ndtr((t - self.location) / self.scale)

    def quantile(self, q):
        return self.location + self.scale * ndtri(q)

    def mean(self):
        return self.location


class LocalNormalFit(core.Fitted):
    """It ignores `leave_out`."""

    x: jax.Array
    y: jax.Array
    weight: jax.Array
    bandwidth: jax.Array
    noise_scale: jax.Array

    def at(self, point, leave_out=None):
        weight = self.weight * jnp.exp(-0.5 * ((self.x - point[0]) / self.bandwidth) ** 2)
        return Normal(jnp.average(self.y, weights=weight), self.noise_scale)


@dataclasses.dataclass(frozen=True)
class LocalNormal(core.Estimator):
    """A kernel-weighted mean with normal noise. Its fields are in the units of x and of y."""

    bandwidth: float = 0.1
    noise_scale: float = 1.0
    name = "local_normal"

    def fit(self, sample, tuning):
        fields = jnp.asarray(self.bandwidth), jnp.asarray(self.noise_scale)
        return LocalNormalFit(sample.x[0], sample.y, sample.weight, *fields)


@dataclasses.dataclass(frozen=True)
class Margin(core.BandMethod):
    half_width: float = 0.1
    name = "margin"

    def edges(self, pipeline, request):
        estimate = request.estimate(pipeline.fitted)
        return core.Edges.of(estimate, estimate - self.half_width, estimate + self.half_width)
