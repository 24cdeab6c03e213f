"""The errors of the fit at a batch of points, which are on the last axis."""

import math
from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Float

from jaxcdf.core.estimators.auto.estimator import AutoFit
from jaxcdf.core.estimators.auto.mixture import Mixture, MixtureComponent
from jaxcdf.core.estimators.auto.pilot import UNADJUSTED
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import sequential_map, tree_take

from .config import BAND
from .fit_posterior import MIN_DEGREES_OF_FREEDOM, Posterior
from .regression import Error


class Errors(NamedTuple):
    location: Error  # in units of the scale
    scale: Error  # of its logarithm
    atoms: Error  # of their probabilities p, over the root of p (1 - p)
    # These three are inverse numbers of rows.
    shape_variance: Float[Array, " points"]
    local_variance: Float[Array, " points"]  # of the correction and the unadjusted component
    misfit_variance: Float[Array, " points"]  # of a change of shape that the fit has left out
    degrees_of_freedom: Float[Array, " points"]  # of all these variances
    is_bounded: Bool[Array, " points"]

    @property
    def directions(self) -> tuple[Array, Array, Array]:
        """Of the location, the scale and the level, which is taken to change as the location."""
        return self.location.direction, self.scale.direction, self.location.direction

    def correlate_neighbours(self, squared_shares: Float[Array, "3 points"]) -> Array:
        """Return the correlation of a sum of those three with itself at the previous point."""
        correlations = [(a * xp.roll(a, 1, axis=0)).sum(axis=1) for a in self.directions]
        return (squared_shares * xp.stack(correlations)).sum(axis=0)


def _standardize(error: Error, factor: Array, added_variance: Array) -> Error:
    deviation = xp.sqrt(xp.square(error.deviation * factor) + added_variance + 1e-30)
    return error._replace(deviation=deviation, margins=error.margins * factor)


def compute_errors(
    posterior: Posterior, fit: AutoFit, x: Array, mixture: Mixture, component: MixtureComponent
) -> Errors:
    errors = sequential_map(lambda c: c.evaluate(x, component.location), posterior.locations)
    location, atoms = tree_take(errors, 0), tree_take(errors, -1)
    scale, mass = posterior.scale.evaluate(x, component.location), mixture.continuous_mass
    factor = 1 / component.scale
    variance = xp.square(location.deviation * factor)
    degrees = posterior.locations.degrees_of_freedom[0]
    leverage = variance * posterior.component.informations[0]
    # Where the rows are sparse, the variance rests on the prior, which is itself uncertain.
    excess = xp.square(xp.maximum(leverage - degrees * posterior.pooled_variance, 0))
    inflation = BAND.sparse_inflation / (degrees + BAND.sparse_degrees) * excess / (1 + excess)
    inverse_degrees = xp.square(scale.deviation) * mass + 1 / xp.maximum(
        posterior.degrees_of_freedom, 1
    )
    location = _standardize(location, factor, inflation * variance + posterior.unresolved_variance)
    # The scale is that of held-out residuals, which include the location's error.
    excess_scale = BAND.scale_excess * xp.log1p(xp.square(location.deviation))
    # The unadjusted component has no location, so it makes that error in its levels. For normal
    # noise, the median's band is then as wide.
    unadjusted = fit.pilot.weights[UNADJUSTED]
    local_variance = fit.correction.compute_variance(x, fit.pilot.predictor)
    local_variance += unadjusted * leverage * 2 / math.pi
    return Errors(
        location._replace(deviation=location.deviation * xp.sqrt(1 - unadjusted + 1e-6)),
        scale._replace(margins=scale.margins + xp.stack([excess_scale, 0 * excess_scale])),
        _standardize(atoms, posterior.atom_variance**-0.5, posterior.unresolved_variance),
        posterior.pooled_variance + leverage * posterior.shape_degrees / xp.maximum(degrees, 1),
        local_variance,
        BAND.misfit_factor * xp.square(scale.shape_misfit) * mass,
        1 / (inverse_degrees + 1e-3),
        mixture.exists()
        & posterior.scale.basis.covers(x)
        & (posterior.degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM),
    )
