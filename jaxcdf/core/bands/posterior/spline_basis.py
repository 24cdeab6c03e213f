"""The curves of one covariate: smoothing splines as a parabola and a cosine series."""

import functools

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.cycles import Cycles
from jaxcdf.core.grid import NODES, Grid, is_near_nodes
from jaxcdf.core.numerics.arrays import matmul, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import sequential_map
from jaxcdf.core.numerics.types import Scalar, static_field

from .breaks import compute_allowance, compute_break_tests, limit_allowance
from .config import BAND, CurveConfig
from .regression import CLUSTER_GROUPS, Basis, Moments, Priors, Rows, compute_root

_WINDOW_COUNT, _RANK_WINDOW_COUNT, _RANK_COSINE_COUNT = 12, 4, 20
_WIDE_PRIOR = 10.0  # of the standardised curve's intercept and slope
_BREAK_PRIOR_FACTORS = 2.5 ** -np.arange(4)  # a break explains what a rough curve otherwise would


@functools.cache
def _make_priors(cosine_count: int, max_window: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the terms' deviations for a unit precision, and those of the unpenalised terms.

    The m-th derivative of a spline of order m is white noise (Wahba, 1978). Each prior has at least
    a smooth spline of the ranks, since a warp may crowd most of the rows together.
    """

    def make_spline(windows: np.ndarray, order: Scalar, count: int) -> np.ndarray:
        return 2**0.5 / np.outer(windows, np.pi * np.arange(1, count + 1)) ** order

    windows = np.geomspace(2 * max_window, 0.3 / cosine_count, _WINDOW_COUNT)
    rank_windows = np.geomspace(max_window, 0.3 / _RANK_COSINE_COUNT, _RANK_WINDOW_COUNT + 1)
    orders = np.repeat([2, 3, 2], [_WINDOW_COUNT, _WINDOW_COUNT, _RANK_WINDOW_COUNT])
    windows = np.r_[windows, windows, rank_windows[1:]]
    rank_windows = np.pad(rank_windows, (2 * _WINDOW_COUNT - 1, 0), "edge")
    penalised = np.c_[
        np.zeros((len(orders), 2)),
        windows**-orders / orders / (orders - 1),
        make_spline(windows, orders[:, None], cosine_count),
        make_spline(rank_windows, 2, _RANK_COSINE_COUNT),
    ]
    return penalised, _WIDE_PRIOR * (np.arange(penalised.shape[1]) < orders[:, None])


class SplineBasis(Basis):
    grid: Grid
    warp: Float[Array, " nodes"]
    fitted: Float[Array, " nodes"]
    cycles: Cycles
    cycle_deviation: Array
    allowance: Float[Array, "nodes 2"]
    cosine_count: int = static_field()
    curve: int = static_field()  # zero for the location, and one for the scale

    @property
    def config(self) -> CurveConfig:
        return BAND.curves[self.curve]

    def _make_terms(self, u: Array, ranks: Array) -> Array:
        """Return a parabola and cosines of the warp u, and then cosines of the nodes' ranks."""

        def make_cosines(values: Array, count: int) -> Array:
            orders = np.arange(1, count + 1, dtype=u.dtype)
            return xp.cos(np.pi * orders * xp.clip(values, 0, 1)[:, None])

        cosines = make_cosines(u, self.cosine_count), make_cosines(ranks, _RANK_COSINE_COUNT)
        return xp.column_stack([xp.ones_like(u), u - 0.5, xp.square(u - 0.5), *cosines])

    def _tabulate_terms(self) -> Float[Array, "nodes terms"]:
        return self._make_terms(self.warp, xp.linspace(0, 1, NODES, dtype=self.warp.dtype))

    def compute_terms(self, x: Array, location: Array) -> tuple[Array, Array]:
        index = self.grid.locate(x[0])
        terms = self._make_terms(index.interpolate(self.warp, NODES), index.position / (NODES - 1))
        return terms, xp.zeros_like(location)

    def make_priors(self, total_precision: Array) -> Priors:
        penalised, unpenalised = (
            a.astype(total_precision.dtype)
            for a in _make_priors(self.cosine_count, self.config.max_window)
        )
        return Priors(
            penalised / xp.sqrt(total_precision) + unpenalised,
            np.zeros(len(penalised), penalised.dtype),
        )

    def compute_extra_loadings(self, x: Array) -> Array:
        return self.cycle_deviation * self.cycles.make_error_terms(x[0])

    def covers(self, x: Array) -> Array:
        return is_near_nodes(self.grid.locate(x[0]).position)

    def get_node_spacings(self, x: Array) -> Array:
        return self.grid.get_spacing(x)

    def summarize(self, rows: Rows) -> Moments:
        table, index, influences = self._tabulate_terms(), self.grid.locate(rows.x[0]), None
        nodes = index.nearest
        # Moving each row along the fit to its node keeps a steep trend out of the bin.
        response = rows.response + take(self.fitted, nodes) - index.interpolate(self.fitted)
        columns = rows.precision, rows.precision * response, *rows.final_residuals.T
        sums = xp.stack([segment_sum(column, nodes, NODES) for column in columns], axis=1)
        if rows.cluster is not None:
            bins = nodes * CLUSTER_GROUPS + rows.cluster
            by_node = segment_sum(rows.influence, bins, NODES * CLUSTER_GROUPS)
            influences = matmul(table.T, by_node.reshape(NODES, -1))
        gram, targets = matmul(table.T * sums[:, 0], table), matmul(table.T, sums[:, 1:])
        return Moments(gram, targets, influences, sums[:, :2])

    def get_allowance(self, x: Array) -> Array:
        index = self.grid.locate(x[0])
        return xp.stack([index.interpolate(side, 0) for side in self.allowance.T])

    def allow_for_breaks(self, moments: Moments, deviations: Array) -> "SplineBasis":
        assert moments.node_sums is not None
        table, (precision, sums) = self._tabulate_terms(), moments.node_sums.T
        factors = np.where(np.arange(len(deviations)) > 2, _BREAK_PRIOR_FACTORS[:, None], 1)
        priors = deviations * factors.astype(table.dtype)
        roots = sequential_map(functools.partial(compute_root, moments.gram), priors)
        log_priors = xp.log(xp.diagonal(roots, axis1=1, axis2=2) / priors).sum(axis=1)
        tests = compute_break_tests(self.warp, table, roots, log_priors, precision, sums)
        allowance = compute_allowance(tests, self.warp, table, self.fitted, self.config)
        return self.replace(allowance=limit_allowance(allowance, self.fitted, precision, sums))
