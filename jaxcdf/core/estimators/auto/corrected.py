"""The pilot's distribution at a point, composed with the stages of the correction."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jaxcdf.core.estimators.base import QUERY_METHODS, Distribution
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.compilation import jit_methods
from jaxcdf.core.numerics.control_flow import cond, scan

from .correction import make_spline
from .mixture import Mixture
from .monotone_spline import MonotoneSpline

_MEAN_LEVELS = (1 + np.tanh(np.linspace(-6, 6, 97))) / 2


@jit_methods(*QUERY_METHODS)
class CorrectedMixture(Distribution):
    pilot: Mixture
    knot_values: Float[Array, "stages ... knots"]
    stage_mask: Bool[Array, " stages"]  # the used stages come first

    def _apply(self, method: Callable[..., Array], score: Array, direction: int = 1) -> Array:
        def apply_stage(score: Array, stage: PyTree) -> tuple[Array, None]:
            return cond(stage[1], lambda old: method(make_spline(stage[0]), old), score), None

        score += xp.zeros(self.knot_values.shape[1:-1], score.dtype)
        return scan(
            apply_stage, score, (self.knot_values[::direction], self.stage_mask[::direction])
        )[0]

    def _map_probability(self, probability: Array, transform: Callable[[Array], Array]) -> Array:
        def apply(probability: Array) -> Array:
            mask = (probability > 0) & (probability < 1)
            score = transform(special.ndtri(xp.where(mask, probability, 0.5)))
            return xp.where(mask, special.ndtr(score), probability)

        probability = probability + xp.zeros(self.knot_values.shape[1:-1], probability.dtype)
        return cond(self.stage_mask[0], apply, probability)

    def _correct_score(self, score: Array) -> Array:
        return self._apply(MonotoneSpline.evaluate, score)

    def _correct_cdf(self, cdf: Array) -> Array:
        return self._map_probability(cdf, self._correct_score)

    def exists(self) -> Array:
        return self.pilot.exists()

    def cdf(self, t: Array) -> Array:
        return self._correct_cdf(self.pilot.cdf(t))

    def sf(self, t: Array) -> Array:
        return self._map_probability(self.pilot.sf(t), lambda score: -self._correct_score(-score))

    raw_sf = sf

    def quantile(self, q: Array) -> Array:
        level = self._map_probability(
            q, lambda score: self._apply(MonotoneSpline.invert, score, -1)
        )
        return self.pilot.quantile(level)

    def z_score(self, y: Array) -> Array:
        score = self.pilot.z_score(y)
        is_finite = xp.isfinite(score)
        return xp.where(is_finite, self._correct_score(xp.where(is_finite, score, 0)), score)

    def log_density(self, t: Array) -> Array:
        def add_log_slope(log_density: Array) -> Array:
            score = xp.clip(self.pilot.z_score(t), -1e4, 1e4)
            corrected, slope = jax.jvp(self._correct_score, (score,), (xp.ones_like(score),))
            return log_density + xp.log(slope) + (score - corrected) * (score + corrected) / 2

        return cond(self.stage_mask[0], add_log_slope, self.pilot.log_density(t))

    def density(self, t: Array) -> Array:
        return xp.exp(self.log_density(t))

    def mean(self) -> Array:
        """The mean changes by the integral of F₀ - F, for which midpoints are exact at atoms."""

        def add_change(mean: Array) -> Array:
            levels = xp.asarray(_MEAN_LEVELS, mean.dtype).reshape(-1, *[1] * mean.ndim)
            t = self.pilot.quantile(levels)
            cdf = self.pilot.cdf((t[1:] + t[:-1]) / 2)
            return mean + ((cdf - self._correct_cdf(cdf)) * xp.diff(t, axis=0)).sum(axis=0)

        return cond(self.stage_mask[0], add_change, self.pilot.mean())

    def atoms(self) -> tuple[Array, Array]:
        def correct_masses(masses: Array) -> Array:
            return xp.diff(self._correct_cdf(xp.minimum(xp.cumsum(masses), 1)), prepend=0)

        values, masses = self.pilot.atoms()
        return values, cond(self.stage_mask[0], correct_masses, masses)
