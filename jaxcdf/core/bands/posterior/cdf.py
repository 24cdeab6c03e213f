"""The band for the CDF: the fit's own, with y and the level each moved."""

from jax import Array

from jaxcdf.core.numerics.arrays import cummax, reverse_cummin
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.types import Points

from .config import BAND
from .critical_values import Tests
from .fit_posterior import Posterior
from .jobs import Bounds, Quantity
from .sections import LevelTable, Table, make_section, read_table, tabulate_levels

_TEMPER = 2 / 3  # makes Wilson's bound agree with the likelihood ratio's to second order
_MIN_TESTED_ROWS = 5  # with fewer rows in a tail, a test there seldom rejects
_MAX_EDGE_MASS = 0.4  # a location error as large as the noise leaves no density discontinuity


def raise_level(level: Array, reach: Array) -> Array:
    """Return the upper bound of a probability. `reach` is z over the root of the row count."""
    k = xp.square(xp.minimum(reach, 100))
    a, b = 1 + k * _TEMPER**2, k * _TEMPER * (1 - 2 * level)
    rise = (b + xp.sqrt(b * b + 4 * a * k * level * (1 - level) + 1e-30)) / (2 * a)
    return xp.minimum(level + rise, 1)


def _raise_cdf(cdf: Array, levels: Table, reach: Table, min_margin: Array) -> Array:
    levels = xp.pad(levels, ((1, 1), (0, 0)), constant_values=((0, 1), (0, 0)))
    # A bound at a greater y holds here too, which matters where few censored rows remain.
    raised = reverse_cummin(raise_level(levels, xp.pad(reach, ((1, 1), (0, 0)), "edge")))
    return xp.maximum(read_table(cdf, levels, raised), cdf + min_margin)


def _compute_min_margin(table: LevelTable, z: Array) -> Array:
    """Return the mass that either side of a tail may lose, as at a density discontinuity."""
    errors = table.section.errors
    variance = errors.shape_variance + errors.local_variance + errors.misfit_variance
    edge_mass = xp.minimum(table.peak_density * errors.location.deviation, _MAX_EDGE_MASS)
    margin = xp.maximum(BAND.edge_rows * z * z * variance, BAND.edge_mass_factor * z * edge_mass)
    return margin * table.section.mixture.continuous_mass


class Cdf(Quantity):
    t: Array

    def locate(self, posterior: Posterior, points: Points) -> LevelTable:
        return tabulate_levels(make_section(posterior, points))

    def count_tests(self, local: LevelTable) -> Tests:
        counts = (
            xp.minimum(local.levels, 1 - local.levels) / local.section.posterior.pooled_variance
        )
        weights = xp.minimum(xp.minimum(counts[1:], counts[:-1]) / _MIN_TESTED_ROWS, 1)
        return local.count_tests(local.levels, local.shares, weights)

    def compute_bounds(self, local: LevelTable, z: Array, centre: Array) -> Bounds:
        section, requested = local.section, self.t[:, None]
        lattice, end, knots = section.posterior.lattice, section.follow_up_end, section.residuals
        t = lattice.round_down(xp.minimum(requested, end + 0 * z)) + lattice.step / 2
        (up, lower_reach), (down, upper_reach) = (local.split_margin(z, side) for side in (1, -1))
        residuals = xp.clip(section.standardize(t), -1e15, 1e15)
        moved = cummax(knots + up), reverse_cummin(knots + down)
        origins, shifts = xp.concatenate(
            [read_table(residuals, r, xp.stack([knots + 0 * r, r - knots])) for r in moved], axis=1
        )
        low, high = xp.split(section.shift(origins, shifts).cdf(xp.concatenate([t, t])), 2)
        margin = _compute_min_margin(local, z)
        lower = 1 - _raise_cdf(1 - low, 1 - local.levels[::-1], lower_reach[::-1], margin)
        upper = xp.where(requested > end, 1, _raise_cdf(high, local.levels, upper_reach, margin))
        minimum, maximum = section.posterior.limits
        return xp.where(requested >= maximum, 1, lower), xp.where(requested < minimum, 0, upper)
