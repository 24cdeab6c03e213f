"""The error of a curve if it has a jump or a kink, wherever the data make one plausible."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.grid import NODES
from jaxcdf.core.numerics.arrays import get_nonzero_superset, matmul, safe_divide, smoothstep
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, tree_take

from .config import BAND, CurveConfig

_JUMP_NODES = np.arange(1, NODES, dtype="int32")
_KINK_NODES = np.arange(4, NODES - 4, 4, dtype="int32")
_BREAK_NODES = np.r_[_JUMP_NODES, _KINK_NODES]
_IS_JUMP = np.arange(len(_BREAK_NODES)) < len(_JUMP_NODES)


class BreakTests(NamedTuple):
    """A smooth curve, and each break that is added to it in turn. They are stacked over priors."""

    log_evidence: Array
    mean: Float[Array, " nodes"]
    root: Float[Array, "terms factors"]  # of the covariance of the coefficients
    absorbed: Float[Array, "factors breaks"]  # the smooth curve's fit to each break
    sizes: Float[Array, " breaks"]
    gains: Float[Array, " breaks"]  # in log likelihood


def _make_break_shapes(u: Array, breaks: np.ndarray, offset: int = 0) -> Array:
    """Return those breaks at the nodes, with each jump moved by `offset` nodes."""
    nodes = _BREAK_NODES[breaks]
    jumps = np.arange(NODES)[:, None] >= nodes + offset
    return xp.where(_IS_JUMP[breaks], jumps.astype(u.dtype), abs(u[:, None] - u[nodes]))


def compute_break_tests(
    u: Array, table: Array, roots: Array, log_priors: Array, precision: Array, sums: Array
) -> BreakTests:
    """`table` has the terms at the nodes, whose rows have that `precision` and weighted sum."""
    shapes = _make_break_shapes(u, np.arange(len(_IS_JUMP)))
    whitened = matmul(matmul(sums, table), roots)
    mean = matmul((roots * whitened[:, None]).sum(axis=2), table.T)
    absorbed = matmul(roots.mT, matmul(table.T * precision, shapes))
    total = matmul(precision, shapes * shapes)
    information = total - xp.square(absorbed).sum(axis=1)
    information *= information > xp.finfo(sums.dtype).eps ** 0.7 * total
    scores = matmul(sums - precision * mean, shapes)
    sizes, evidence = safe_divide(scores, information), xp.square(whitened).sum(axis=1) / 2
    return BreakTests(evidence + log_priors, mean, roots, absorbed, sizes, sizes * scores / 2)


def compute_allowance(
    tests: BreakTests, u: Array, table: Array, fitted: Array, config: CurveConfig
) -> Float[Array, "nodes 2"]:
    """Return the hull of the plausible curves with a break, below and above the fitted one.

    That prior is used which explains most with a break.
    """
    penalties = np.where(_IS_JUMP, config.jump_penalty, config.kink_penalty).astype(u.dtype)
    totals = tests.log_evidence + (tests.gains - penalties).max(axis=1)
    best = tree_take(tests, xp.argmax(totals))
    gains, significance = best.gains - penalties, smoothstep(best.gains - BAND.min_break_gain)
    strength = smoothstep(totals.max() - tests.log_evidence.max())

    def compute_hull(_: Array) -> Array:
        breaks = get_nonzero_superset(significance)
        distances = xp.square((u[_BREAK_NODES[breaks]] - u[:, None]) / BAND.break_radius)
        rivals = (gains[:, None] * (distances[_BREAK_NODES] < 4)).max(axis=0)
        excess = gains[breaks] - xp.maximum(0.9 * rivals - BAND.rival_evidence, 0)
        # A jump is known only to within a node on either side, and a break acts only near itself.
        weights = significance[breaks] * smoothstep(excess) * xp.exp(-distances / 4)
        shapes = xp.stack([_make_break_shapes(u, breaks, offset) for offset in (-1, 1)])
        absorbed = matmul(table, matmul(best.root, best.absorbed[:, breaks]))
        errors = (
            best.sizes[breaks] * (shapes - absorbed) + (best.mean - fitted)[:, None]
        ) * weights
        hull = xp.stack([-errors.min(axis=(0, 2)), errors.max(axis=(0, 2))])
        # The band around such a curve is narrower, so the smooth one already covers part of it.
        deviations = xp.sqrt(xp.square(matmul(table, tests.root[0])).sum(axis=1))
        hull = xp.maximum(hull - BAND.covered_deviations * deviations, 0)
        nodes = get_nonzero_superset(hull.sum(axis=0))
        bumps = xp.exp(-xp.square((u - u[nodes, None]) / BAND.break_radius))
        return strength * (hull[:, nodes, None] * bumps).max(axis=1, initial=0).T

    return cond(strength * significance.max() > 0, compute_hull, xp.zeros((len(u), 2), u.dtype))


def limit_allowance(allowance: Array, fitted: Array, precision: Array, sums: Array) -> Array:
    """Rows at a node bound the curve there, wherever a break lies in the gaps around them."""
    means, errors = safe_divide(sums, precision), safe_divide(1, xp.sqrt(precision))
    nodes = np.clip(np.arange(NODES) + np.c_[-1:2], 0, NODES - 1)
    limits = (abs(means[nodes] - fitted) + BAND.node_errors * errors[nodes]) * (
        precision[nodes] > 0
    )
    return xp.minimum(allowance, xp.where(precision > 0, limits.max(axis=0), xp.inf)[:, None])
