"""Bands for the mean and for its slope, whose errors are linear in those of the fit."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxcdf.core.estimators.auto.mixture import Mixture
from jaxcdf.core.estimators.auto.residual_distribution import CLASS_COUNT
from jaxcdf.core.numerics.arrays import cummax, safe_divide
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import sequential_map
from jaxcdf.core.numerics.types import Points, Scalar

from .config import BAND
from .critical_values import Tests
from .errors import Errors
from .fit_posterior import Posterior
from .jobs import Bounds, Quantity
from .sections import Section, make_section

_STEP = 0.05  # of the residual, over which the slope of y is taken


class _Moments(NamedTuple):
    mean: Array
    variance: Array
    skew: Array  # the third central moment over the variance

    @classmethod
    def from_masses(cls, values: Array, masses: Array) -> "_Moments":
        mean = (masses * values).sum(axis=0)
        variance, third = ((masses * (values - mean) ** k).sum(axis=0) for k in (2, 3))
        return cls(mean, variance, safe_divide(third, variance))


class _MeanError(NamedTuple):
    errors: Errors
    parts: Float[Array, "3 points"]  # the deviations from the location, the scale and the level
    margins: Float[Array, "2 points"]
    skews: Float[Array, "2 points"]  # what each unit of z² adds to a margin
    is_bounded: Bool[Array, " points"]

    @property
    def degrees_of_freedom(self) -> Array:
        return self.errors.degrees_of_freedom

    @property
    def deviation(self) -> Array:
        return xp.sqrt(xp.square(self.parts).sum(axis=0))


def _compute_knot_masses(section: Section) -> Array:
    """The rows say nothing of the tails beyond them, so those get no mass."""
    floor = xp.minimum(section.posterior.pooled_variance / 4, 0.01)
    cdf = xp.clip(special.ndtr(section.read_scores()[1]), floor, 1 - floor)
    masses = xp.diff((cdf[1:] + cdf[:-1]) / 2, axis=0, prepend=cdf[:1], append=cdf[-1:]) + 1e-20
    return masses / masses.sum(axis=0)


def _compute_class_moments(mixture: Mixture, continuous_mean: Array, limit: Scalar) -> _Moments:
    """Return the moments of the atoms, with the continuous part as one more."""
    support, classes = mixture.support, xp.arange(CLASS_COUNT)[:, None]
    atoms = xp.minimum(xp.where(xp.isfinite(support.atoms), support.atoms, 0), limit)[:, None]
    values = xp.where(classes < CLASS_COUNT - 1, atoms, continuous_mean)
    moments = _Moments.from_masses(values, mixture.masses.get_entry(classes))
    # A constant y may yet take a second value, which is taken to be zero, or else one.
    is_constant = support.is_discrete & ~xp.isfinite(support.atoms[1])
    distance = xp.where(atoms[0] == 0, support.unit, -atoms[0])
    return moments._replace(skew=xp.where(is_constant, distance, moments.skew))


def _linearize_mean(section: Section, horizon: Array | None) -> _MeanError:
    component, errors, r = section.posterior.component, section.errors, section.residuals
    limit, mass = np.inf if horizon is None else horizon, section.mixture.continuous_mass
    masses = _compute_knot_masses(section)
    below, y, above = (xp.minimum(section.restore(r + k * _STEP), limit) for k in (-1, 0, 1))
    slopes = masses * (above - below) / (2 * _STEP)
    location, scale = slopes.sum(axis=0), (slopes * (r - component.pivot)).sum(axis=0)
    within = _Moments.from_masses(y, masses)
    between = _compute_class_moments(section.mixture, within.mean, limit)

    # Censoring after the horizon costs nothing.
    dilution = cummax(xp.where(below < limit, component.dilution[:, None], 1))
    diluted = (masses * dilution * (y - within.mean) ** 2).sum(axis=0)
    unexplained = xp.maximum(diluted - component.compute_variance(location, scale), 0)
    atom_variance = xp.square(errors.atoms.deviation)
    level_variance = (
        mass**2 * unexplained * errors.shape_variance
        + between.variance * atom_variance
        + (mass * diluted + between.variance) * errors.local_variance
        + mass * unexplained * errors.misfit_variance
    )
    parts = mass * location * errors.location.deviation, mass * scale * errors.scale.deviation
    scale_margins = abs(scale) * xp.where(
        scale > 0, errors.scale.margins, errors.scale.margins[::-1]
    )
    margins = mass * (location * errors.location.margins + scale_margins)
    skews = xp.stack([mass * within.skew * errors.shape_variance, between.skew * atom_variance])
    return _MeanError(
        errors,
        xp.stack([*parts, xp.sqrt(level_variance + 1e-30)]),
        margins + xp.sqrt(between.variance + 1e-30) * errors.atoms.margins,
        xp.stack([xp.maximum(side * skews, 0).sum(axis=0) for side in (-1, 1)]) / 3,
        errors.is_bounded & (limit <= section.follow_up_end),
    )


class Mean(Quantity):
    horizon: Array | None

    def locate(self, posterior: Posterior, points: Points) -> _MeanError:
        return _linearize_mean(make_section(posterior, points), self.horizon)

    def count_tests(self, local: _MeanError) -> Tests:
        correlation = local.errors.correlate_neighbours(xp.square(local.parts / local.deviation))
        return Tests(correlation, xp.zeros_like(correlation), local.is_bounded)

    def compute_bounds(self, local: _MeanError, z: Array, centre: Array) -> Bounds:
        """A skewed y lengthens one side, as in Wilson's interval."""
        skews = z * z * local.skews
        lower, upper = (
            xp.hypot(BAND.mean_factor * z * local.deviation, skews) + skews + local.margins
        )
        return centre - lower, centre + upper


class _SlopeError(NamedTuple):
    """Each array has an axis of columns, and then one of points."""

    deviation: Array
    bias: Array
    correlation: Array
    is_bounded: Array
    degrees_of_freedom: Array


class Slope(Quantity):
    """The error of the mean, differenced over about two nodes of each column."""

    columns: Array
    horizon: Array | None

    def locate(self, posterior: Posterior, points: Points) -> _SlopeError:
        spacings = posterior.scale.basis.get_node_spacings(xp.asarray(points).T)

        def differentiate(column: Array) -> _SlopeError:
            def take_difference(values: Array) -> Array:
                return (values[..., len(step) :] - values[..., : len(step)]) / (2 * step)

            step = spacings[column]
            offsets = step[:, None] * (np.arange(points.shape[1]) == column)
            section = make_section(posterior, xp.concatenate([points - offsets, points + offsets]))
            error = _linearize_mean(section, self.horizon)
            pairs = zip(error.parts, error.errors.directions, strict=True)
            loadings = take_difference(xp.concatenate([part * units.T for part, units in pairs]))
            deviation = xp.sqrt(xp.square(loadings).sum(axis=0) + 1e-30)
            units = loadings / deviation
            return _SlopeError(
                deviation,
                take_difference(error.margins[1] - error.margins[0]) / 2,
                (units * xp.roll(units, 1, axis=1)).sum(axis=0),
                error.is_bounded.reshape(2, -1).all(axis=0),
                error.degrees_of_freedom[: len(step)],
            )

        return sequential_map(differentiate, self.columns)

    def count_tests(self, local: _SlopeError) -> Tests:
        correlation = local.correlation.mean(axis=0)
        extra_count = xp.full_like(correlation, len(self.columns) - 1)
        return Tests(correlation, extra_count, local.is_bounded.all(axis=0))

    def compute_bounds(self, local: _SlopeError, z: Array, centre: Array) -> Bounds:
        margin = BAND.slope_factor * z * local.deviation
        return centre + local.bias - margin, centre + local.bias + margin
