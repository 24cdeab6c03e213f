"""The fit at a batch of points, and how its errors act along y. Points are on the last axis.

Three errors add up: of the location, of the scale, and of the level that the CDF has at each y.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.estimators.auto.corrected import CorrectedMixture
from jaxcdf.core.estimators.auto.estimator import AutoFit
from jaxcdf.core.estimators.auto.mixture import Mixture, MixtureComponent
from jaxcdf.core.estimators.base import Distribution
from jaxcdf.core.estimators.follow_up import CensoredDistribution, CensoredFit
from jaxcdf.core.numerics.arrays import cummax, safe_divide
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import tree_take, vmap
from jaxcdf.core.numerics.types import Points
from jaxcdf.core.results import REAL_LINE

from .config import BAND
from .critical_values import Tests, count_new_tests
from .errors import Errors, compute_errors
from .fit_posterior import Posterior
from .residuals import KNOT_INDICES, MAX_SCORE

Table = Float[Array, "knots points"]


def read_table(at: Array, knots: Table, tables: Float[Array, "... knots points"]) -> Array:
    """Interpolate at each point. Where knots tie, the first of their values is taken."""
    knot_count, point_count = knots.shape
    row = xp.clip((knots[:, None] < at).sum(axis=0), 1, knot_count - 1)
    index, flat = row * point_count + xp.arange(point_count), tables.reshape(*tables.shape[:-2], -1)
    low, high = knots.ravel()[index - point_count], knots.ravel()[index]
    first, last = flat[..., index - point_count], flat[..., index]
    return first + xp.clip(safe_divide(at - low, high - low), 0, 1) * (last - first)


class Section(NamedTuple):
    posterior: Posterior
    distribution: Distribution  # past any follow-up too
    follow_up_end: Array
    mixture: Mixture
    component: MixtureComponent
    errors: Errors

    @property
    def degrees_of_freedom(self) -> Array:
        return self.errors.degrees_of_freedom

    @property
    def residuals(self) -> Float[Array, "knots 1"]:
        return self.component.knots[KNOT_INDICES][:, None]

    def read_scores(self, offset: int = 0) -> tuple[Array, Table]:
        """Return the knots that many further on, and the component's normal scores there."""
        indices = np.clip(KNOT_INDICES + offset, 0, KNOT_INDICES[-1])[:, None]
        return self.component.knots[indices], self.component.scores.get_entry(indices)

    def standardize(self, y: Array) -> Array:
        return (self.component.link.forward(y) - self.component.location) / self.component.scale

    def restore(self, residuals: Array) -> Array:
        component = self.component
        return component.link.inverse(component.location + component.scale * residuals)

    def shift(self, residuals: Array, shifts: Array) -> Distribution:
        """Return the distribution with its continuous part moved by `shifts` from `residuals`."""
        old, new = self.restore(residuals), self.restore(residuals + shifts)
        ends = np.array(REAL_LINE, old.dtype)

        def shift_component(component: MixtureComponent) -> MixtureComponent:
            change = component.link.forward(new) - component.link.forward(old)
            bounds = xp.where(self.mixture.support.is_atomic_bound, component.bounds, ends)
            return component.replace(location=component.location + change, bounds=bounds)

        support = self.mixture.support
        support = support.replace(bounds=xp.where(support.is_atomic_bound, support.bounds, ends))
        mixture = self.mixture.replace(
            components=vmap(shift_component, self.mixture.components), support=support
        )
        is_corrected = isinstance(self.distribution, CorrectedMixture)
        return self.distribution.replace(pilot=mixture) if is_corrected else mixture


def make_section(posterior: Posterior, points: Points) -> Section:
    x, fit = xp.asarray(points).T, posterior.fitted
    distribution = fit.at(x)
    end = distribution.end()
    if isinstance(fit, CensoredFit) and isinstance(distribution, CensoredDistribution):
        fit, distribution = fit.inner, distribution.inner
    mixture = distribution.pilot if isinstance(distribution, CorrectedMixture) else distribution
    assert isinstance(fit, AutoFit) and isinstance(mixture, Mixture)
    component = tree_take(mixture.components, posterior.component_index)
    errors = compute_errors(posterior, fit, x, mixture, component)
    return Section(posterior, distribution, end, mixture, component, errors)


class LevelTable(NamedTuple):
    """The errors of F over the root of F (1 - F), at the knots or at the atoms of a discrete y."""

    section: Section
    levels: Table
    shares: Float[Array, "3 knots points"]  # the correlations of the total with its three parts
    level_deviations: Table
    atom_factors: Table  # on the errors of the atoms
    peak_density: Float[Array, " points"]  # of the residual

    @property
    def degrees_of_freedom(self) -> Array:
        return self.section.degrees_of_freedom

    def count_tests(self, levels: Array, shares: Array, weights: Array) -> Tests:
        """`levels` are sorted, and `weights` say how much each step between them counts."""
        steps = xp.diff(special.ndtri(xp.clip(levels, 1e-6, 1 - 1e-6)), axis=0) / BAND.level_length
        location, scale, level = shares[:, 1:] * shares[:, :-1]
        counts = count_new_tests(location + scale + level * xp.exp(-steps * steps / 2)) * weights
        correlation = self.section.errors.correlate_neighbours(xp.square(shares).mean(axis=1))
        return Tests(correlation, counts.sum(axis=0), self.section.errors.is_bounded)

    def split_margin(self, z: Array, side: int) -> tuple[Table, Table]:
        """Return the changes of the residual and the level that move y furthest towards `side`."""
        errors, (location, scale, level) = self.section.errors, z * self.shares
        r, index = self.section.residuals - self.section.posterior.component.pivot, int(side > 0)
        log_factor = side * scale * errors.scale.deviation
        log_factor += xp.where(side * r > 0, errors.scale.margins[1], -errors.scale.margins[0])
        shift = side * (location * errors.location.deviation + errors.location.margins[index])
        reach = level * self.level_deviations + self.atom_factors * errors.atoms.margins[index]
        return shift + r * xp.expm1(xp.minimum(log_factor, 10)), xp.maximum(reach, 0)


def tabulate_levels(section: Section) -> LevelTable:
    mixture, errors, component = section.mixture, section.errors, section.posterior.component
    support, mass, r = mixture.support, mixture.continuous_mass, section.residuals
    atoms = cummax(xp.where(xp.isfinite(support.atoms), support.atoms, -xp.inf))[: len(r), None]
    y = xp.where(support.is_discrete, atoms, section.restore(r))

    (low, below), (_, scores), (high, above) = map(section.read_scores, (-2, 0, 2))
    scores = xp.clip(scores, -MAX_SCORE, MAX_SCORE)
    density = (above - below) / (high - low) * xp.exp(-scores * scores / 2) / math.sqrt(2 * math.pi)
    cdf = special.ndtr(scores)
    total = xp.clip(mixture.sum_atoms_through(y) + mass * cdf, 1e-6, 1 - 1e-6)
    # The fraction of an indicator's variance that is within the continuous part.
    within = xp.minimum(mass * cdf * (1 - cdf) / (total * (1 - total)), 1)
    # The part of a pooled level's variance that the location and the scale already count.
    explained = density**2 * component.compute_variance(1, r - component.pivot) / (cdf * (1 - cdf))
    dilution = component.dilution[:, None]
    unexplained = xp.maximum(dilution - explained, BAND.min_unexplained)
    variances = (
        within * mass * unexplained * errors.shape_variance
        + (1 - within) * xp.square(errors.atoms.deviation)
        + dilution * errors.local_variance
        + errors.misfit_variance
    )
    sensitivity = mass * density / xp.sqrt(total * (1 - total))
    parts = xp.stack(
        [
            sensitivity * errors.location.deviation,
            sensitivity * (r - component.pivot) * errors.scale.deviation,
            xp.sqrt(variances + 1e-20),
        ]
    )
    shares = parts / xp.sqrt(xp.square(parts).sum(axis=0))
    levels = cummax(section.distribution.cdf(y))
    return LevelTable(
        section, levels, shares, parts[2], xp.sqrt(1 - within + 1e-20), density.max(axis=0)
    )
