"""The posterior of one curve of the fit, as a Bayesian linear regression on a basis."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.estimators.auto.log_linear import solve_ridge_fits
from jaxcdf.core.numerics.arrays import matmul, softmax
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import sum_batches
from jaxcdf.core.numerics.linalg import cholesky, compute_gram, dense_matmul, invert_lower
from jaxcdf.core.numerics.types import AnyArray, Matrix, PyTreeDataclass, RowIndices, RowValues

from .config import BAND

CLUSTER_GROUPS = 128  # more clusters are merged into these, which stay independent


class Rows(NamedTuple):
    """A Newton step for the curve is a weighted regression on `response`."""

    x: Float[Array, "columns rows"]
    location: RowValues
    precision: RowValues
    response: RowValues
    # Weighted, and from the whole fit: in this curve, and then in skewness and in kurtosis.
    final_residuals: Float[Array, "rows 3"]
    influence: RowValues  # the held-out residual times its precision without a design effect
    cluster: RowIndices | None


class Moments(NamedTuple):
    """Sums over the rows of the terms times each other, and times the fields of `Rows`."""

    gram: Matrix
    targets: Float[Array, "terms 4"]  # the response, and the final residuals
    cluster_influences: Float[Array, "terms groups"] | None
    node_sums: Float[Array, "nodes 2"] | None = None  # of the precision and the weighted response


class Priors(NamedTuple):
    deviations: Float[AnyArray, "priors terms"]
    log_odds: Float[AnyArray, " priors"]


class Basis(PyTreeDataclass):
    def compute_terms(
        self, x: Array, location: Array
    ) -> tuple[Float[Array, "points terms"], Array]:
        """Also return the prior variance that the terms cannot represent."""
        raise NotImplementedError

    def make_priors(self, total_precision: Array) -> Priors:
        raise NotImplementedError

    def compute_extra_loadings(self, x: Array) -> Float[Array, "points factors"]:
        """Return those of the errors in the parts of the curve that are fitted separately."""
        raise NotImplementedError

    def covers(self, x: Array) -> Array:
        """Return whether each point is near enough to the rows to have a bound."""
        raise NotImplementedError

    def get_node_spacings(self, x: Array) -> Float[Array, "columns points"]:
        raise NotImplementedError

    def allow_for_breaks(self, moments: Moments, deviations: Array) -> "Basis":
        return self

    def get_allowance(self, x: Array) -> Float[Array, "2 points"]:
        """Return how far below and above the fit a plausible break would put the curve."""
        return xp.zeros((2, x.shape[1]), x.dtype)

    def summarize(self, rows: Rows) -> Moments:
        def sum_products(part: Rows, mask: Array) -> Moments:
            terms = self.compute_terms(part.x.T, part.location)[0].T * mask
            weighted = xp.column_stack([part.precision * part.response, part.final_residuals])
            influences = None
            if part.cluster is not None:
                members = part.cluster[:, None] == np.arange(CLUSTER_GROUPS)
                influences = dense_matmul(terms, members * part.influence[:, None])
            gram = compute_gram(terms * xp.sqrt(part.precision))
            return Moments(gram, dense_matmul(terms, weighted), influences)

        count, dtype = self.make_priors(rows.precision.sum()).deviations.shape[1], rows.x.dtype
        gram, targets, groups = (xp.zeros((count, k), dtype) for k in (count, 4, CLUSTER_GROUPS))
        zeros = Moments(gram, targets, None if rows.cluster is None else groups)
        return sum_batches(sum_products, zeros, rows._replace(x=rows.x.T), count // 2 + 1)


class Error(NamedTuple):
    """The true curve minus the fitted one, at some points."""

    deviation: Float[Array, " points"]
    direction: Float[Array, "points factors"]  # unit vectors, whose products are correlations
    margins: Float[Array, "2 points"]  # the bias that is allowed downwards and upwards
    shape_misfit: Float[Array, " points"]  # the smoothed skewness and kurtosis of the scores


class CurvePosterior(NamedTuple):
    basis: Basis
    root: Matrix  # of the coefficients' covariance
    cluster_root: Matrix | None  # the same from the clusters' own variation
    shifts: Float[Array, "terms 3"]  # the smoothed residuals, which estimate the fit's bias
    degrees_of_freedom: Array
    shared_variance: Array  # of a level that all dependent rows share

    def evaluate(self, x: Array, location: Array) -> Error:
        terms, omitted = self.basis.compute_terms(x, location)
        extra = self.basis.compute_extra_loadings(x)
        shared = xp.broadcast_to(xp.sqrt(self.shared_variance), (len(terms), 1))
        loadings = xp.concatenate([dense_matmul(terms, self.root), extra, shared], axis=1)
        variance = xp.square(loadings).sum(axis=1)
        if self.cluster_root is not None:
            robust = xp.concatenate(
                [dense_matmul(terms, self.cluster_root), extra, 0 * shared], axis=1
            )
            is_larger = xp.square(robust).sum(axis=1) > variance
            loadings = xp.where(is_larger[:, None], robust, loadings)
            variance = xp.square(loadings).sum(axis=1)
        shift, *shape_shifts = matmul(terms, self.shifts).T
        margins = BAND.shift_fraction * xp.stack([-shift, shift]) + self.basis.get_allowance(x)
        deviation = xp.sqrt(variance + omitted + BAND.shift_variance * shift**2)
        return Error(
            deviation, loadings / xp.sqrt(variance)[:, None], margins, xp.hypot(*shape_shifts)
        )


def compute_root(gram: Matrix, deviations: Array) -> Matrix:
    """Return the upper triangular root of the posterior covariance."""
    return invert_lower(cholesky(gram, deviations**-2, 100 * xp.finfo(gram.dtype).eps)).T


def _merge_priors(moments: Moments, priors: Priors) -> Array:
    """Return one prior that shrinks each term as the priors do on average, weighted by evidence."""
    deviations = xp.maximum(priors.deviations, 1e-12)
    _, evidence, degrees = solve_ridge_fits(moments.gram, moments.targets[:, 0], deviations)
    # Too smooth a prior loses coverage, and too rough a one only some width.
    log_weights = evidence + xp.log(degrees + 1e-3) + priors.log_odds
    weights = softmax(xp.where(xp.isfinite(log_weights), log_weights, -xp.inf))
    retained = 1 / (1 + deviations**2 * xp.diagonal(moments.gram))
    return xp.sqrt(matmul(weights, deviations**2 * retained) / matmul(weights, retained))


def _compute_cluster_root(root: Matrix, influences: Array, deviations: Array) -> Matrix:
    """Keep the prior's part of the covariance, and replace the noise's by the clusters' sums."""
    count = (abs(influences).sum(axis=0) > 0).sum().astype(root.dtype)
    noise = compute_gram(dense_matmul(root.T, influences)) * count / xp.maximum(count - 1, 1)
    covariance = compute_gram(root.T / deviations) + noise
    shift = xp.finfo(root.dtype).eps ** 0.6 * xp.trace(covariance) / len(root)
    # An upper factor keeps the product triangular, which halves its size in a saved fit.
    return dense_matmul(root, cholesky(covariance[::-1, ::-1], shift, 0)[::-1, ::-1])


def fit_curve_posterior(basis: Basis, rows: Rows, shared_effect: Array) -> CurvePosterior:
    """`shared_effect` is the design effect of a mean over all rows, relative to the local one."""
    moments, total = basis.summarize(rows), rows.precision.sum()
    deviations = _merge_priors(moments, basis.make_priors(total))
    root, cluster_root = compute_root(moments.gram, deviations), None
    if moments.cluster_influences is not None:
        cluster_root = _compute_cluster_root(root, moments.cluster_influences, deviations)
    return CurvePosterior(
        basis.allow_for_breaks(moments, deviations),
        root,
        cluster_root,
        matmul(root, matmul(root.T, moments.targets[:, 1:])),
        len(root) - xp.square(root / deviations[:, None]).sum(),
        xp.maximum(shared_effect - 1, 0) / total,
    )
