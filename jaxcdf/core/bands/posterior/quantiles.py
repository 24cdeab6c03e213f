"""The band for quantiles: the fit's own, with y and the level moved and the tails extended."""

import numpy as np
from jax import Array

from jaxcdf.core.estimators.auto.support import Support
from jaxcdf.core.numerics.arrays import cummax, invert_permutation, reverse_cummin
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.types import Points

from .config import BAND
from .critical_values import Tests
from .fit_posterior import Posterior
from .jobs import Bounds, Quantity
from .sections import LevelTable, make_section, read_table, tabulate_levels

_MIN_TAIL_ROWS = 0.5  # the fit's quantiles are used as far as this many rows from either end
_TAIL_FOLDS = 2.0  # a tail's scale is measured over a factor of e to this power in probability


def _lower_tail(tail: Array, reach: Array) -> Array:
    """Return the least fraction of rows that a tail of that mass holds, by the likelihood ratio."""
    variance = tail * (1 - tail)
    return (
        tail - reach * xp.sqrt(variance) + (1 - 2 * tail) * xp.minimum(reach**2, 9 * variance) / 6
    )


def _round_to_atoms(distance: Array, support: Support) -> Array:
    """Return the nearest multiple of the smallest gap between the values of a discrete y."""
    gaps = xp.where(xp.isfinite(support.atoms[1:]), xp.diff(xp.nan_to_num(support.atoms)), xp.inf)
    gap = xp.where(xp.isfinite(gaps.min()), gaps.min(), 1)
    return xp.where(support.is_discrete, xp.round(distance / gap) * gap, distance)


class Quantiles(Quantity):
    q: Array

    def locate(self, posterior: Posterior, points: Points) -> LevelTable:
        return tabulate_levels(make_section(posterior, points))

    def count_tests(self, local: LevelTable) -> Tests:
        q = xp.sort(self.q)[:, None]
        shares = read_table(q, local.levels, local.shares)
        shares /= xp.sqrt(xp.square(shares).sum(axis=0))
        return local.count_tests(q, shares, xp.ones_like(q[1:]))

    def compute_bounds(self, local: LevelTable, z: Array, centre: Array) -> Bounds:
        """The leading axis of each array has the lower edge and then the upper one."""
        section, posterior, q = local.section, local.section.posterior, self.q[:, None]
        sides, knots = np.array([-1, 1], q.dtype)[:, None, None], section.residuals + 0 * z
        tables = xp.array([(knots, *local.split_margin(z, side)) for side in (-1, 1)])
        origins, shifts, reach = read_table(q, local.levels, tables).swapaxes(0, 1)
        tails = xp.where(sides > 0, 1 - q, q)
        floor = xp.clip(_MIN_TAIL_ROWS * posterior.pooled_variance, 1e-6, 0.05)
        # Two further levels on each side, which are not shifted, measure the scale of the tail.
        anchors = floor * np.exp([0.0, _TAIL_FOLDS])[:, None].astype(q.dtype) + 0 * reach[:, :1]
        outer = xp.concatenate(
            [xp.clip(_lower_tail(tails, reach), floor, 1 - floor), anchors], axis=1
        )
        origins, shifts = (
            xp.concatenate([a, 0 * anchors], axis=1).reshape(-1, len(z)) for a in (origins, shifts)
        )
        levels = xp.where(sides > 0, 1 - outer, outer).reshape(shifts.shape)
        values = section.shift(origins, shifts).quantile(levels).reshape(outer.shape)

        # Past what the rows can show, the tail may be that of a generalised Pareto distribution.
        spacing = xp.maximum(
            abs(values[:, -2:-1] - values[:, -1:]), posterior.outer_spacings[:, None, None]
        )
        ratio = xp.maximum((reach**2 / 2 + 2 * floor) / xp.maximum(tails, 1e-30), 1)
        extension = spacing / _TAIL_FOLDS * (ratio**BAND.tail_shape - 1) / BAND.tail_shape
        edges = values[:, :-2] + sides * _round_to_atoms(extension, section.mixture.support)
        edges = posterior.lattice.round_down(edges + posterior.lattice.step / 2)

        order, end = xp.argsort(self.q), section.follow_up_end
        lower = cummax(edges[0, order])[invert_permutation(order)]
        upper = reverse_cummin(edges[1, order])[invert_permutation(order)]
        return xp.minimum(lower, end), xp.where(upper > end, xp.inf, upper)
