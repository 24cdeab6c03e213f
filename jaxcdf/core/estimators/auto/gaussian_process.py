"""Gaussian process regression, tuned by its marginal likelihood.

The covariance is a Matérn 3/2 kernel with a length for each column, plus an additive part.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.arrays import bound_prefix_length, matmul, segment_sum
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import apply_batches, cond, fori_loop, sum_batches, tree_take
from jaxcdf.core.numerics.linalg import (
    cholesky,
    compute_gram,
    dense_matmul,
    invert_from_factor,
    invert_lower,
    multiply_lower,
    solve_lower,
    take_rprop_step,
)
from jaxcdf.core.numerics.types import Matrix, Point, RowValues, Scalar

from .columns import Cells, Columns, Features
from .config import GaussianProcessConfig, RoundConfig

_MIN_PRECISION = 1e-15  # of a row of weight zero


class Hyperparameters(NamedTuple):
    """The logarithms of each column's inverse squared length, and of the variances."""

    inverse_lengths: Point
    linear: Point
    nonlinear: Point
    amplitude: Array
    noise: Array  # relative to what the precisions imply

    @classmethod
    def make_prior_mean(cls, column_count: int, dtype: np.dtype) -> "Hyperparameters":
        ones, offset = xp.ones(column_count, dtype), -np.log(column_count)
        variances = ones * (offset - 1), ones * (offset - 3), -ones[0], 0 * ones[0]
        return cls(ones * (1.5 + offset), *variances)

    @classmethod
    def from_vector(cls, vector: Array) -> "Hyperparameters":
        return cls(*vector[:-2].reshape(3, -1), *vector[-2:])


class TuningData(NamedTuple):
    features: Features
    y: Array
    precision: Array


class Rows(NamedTuple):
    cells: Cells
    y: RowValues
    precision: RowValues


class Covariance(NamedTuple):
    hyperparameters: Hyperparameters
    columns: Columns

    def _scale_coordinates(self, features: Features) -> Array:
        inverse_lengths = self.hyperparameters.inverse_lengths[self.columns.coordinate_columns]
        return features.coordinates * xp.sqrt(3 * xp.exp(inverse_lengths))

    def _scale_terms(self, features: Features) -> Array:
        _, linear, nonlinear, _, _ = self.hyperparameters
        variances = xp.where(self.columns.linear_mask, linear[:, None], nonlinear[:, None])
        terms = (features.terms * xp.exp(variances / 2)).reshape(len(features.terms), -1)
        return xp.column_stack([terms, xp.ones_like(terms[:, 0])])  # the last is the intercept

    def compute(self, left: Features, right: Features) -> tuple[Array, Array, Array]:
        """Return the covariance, its Matérn part, and that part's exponential factor."""
        a, b = self._scale_coordinates(left), self._scale_coordinates(right)
        a_norms, b_norms = xp.square(a).sum(axis=1), xp.square(b).sum(axis=1)
        squared_distances = dense_matmul(
            xp.column_stack([-2 * a, a_norms, xp.ones_like(a_norms)]),
            xp.column_stack([b, xp.ones_like(b_norms), b_norms]).T,
        )
        matern = xp.sqrt(xp.maximum(squared_distances, 1e-12))
        decay = xp.exp(self.hyperparameters.amplitude - matern)
        matern += 1
        matern *= decay
        covariance = dense_matmul(self._scale_terms(left), self._scale_terms(right).T)
        covariance += matern
        return covariance, matern, decay

    def compute_variance(self, features: Features) -> Array:
        terms = self._scale_terms(features)
        return xp.square(terms).sum(axis=1) + xp.exp(self.hyperparameters.amplitude)

    def compute_whitening(self, inducing: Features, mask: Array) -> Matrix:
        """Return the inverse factor of the covariance of the points in `mask`."""
        matrix = self.compute(inducing, inducing)[0] * (mask & mask[:, None])
        return invert_lower(cholesky(matrix, (~mask).astype(matrix.dtype))) * mask

    def compute_loss_gradient(
        self, features: Features, y: Array, precision: Array, penalty: Scalar = 0
    ) -> Array:
        """Return the gradient of the negative log marginal likelihood, as one vector.

        The log determinant counts 1 + `penalty` times in the entries of the columns.
        """
        covariance, matern, decay = self.compute(features, features)
        floored = xp.where(precision > 0, precision, _MIN_PRECISION)
        noise = xp.exp(self.hyperparameters.noise) / floored
        cotangent = invert_from_factor(cholesky(covariance, noise))
        alpha = matmul(cotangent, y)
        amplitude = matmul(cotangent.ravel(), matern.ravel()) - matmul(alpha, matmul(matern, alpha))
        noise = ((xp.diagonal(cotangent) - alpha**2) * noise * (precision > 0)).sum()
        cotangent *= 1 + penalty
        cotangent -= xp.outer(alpha, alpha)

        a, weights = self._scale_coordinates(features), cotangent * decay
        lengths = (a * dense_matmul(weights, a)).sum(axis=0) - dense_matmul(weights.sum(1), a * a)
        lengths = segment_sum(
            lengths, self.columns.coordinate_columns, len(self.columns.form.kinds)
        )
        terms = self._scale_terms(features)[:, :-1]
        additive = (terms * dense_matmul(cotangent, terms)).sum(axis=0).reshape(len(lengths), -1)
        linear = (additive * self.columns.linear_mask).sum(axis=1)
        return xp.hstack([lengths, linear, additive.sum(axis=1) - linear, amplitude, noise]) / 2


class _Posterior(NamedTuple):
    coefficients: Array  # of the covariances with the inducing points
    values: RowValues
    variance: RowValues
    log_evidence: Array  # relative to noise alone


def _solve(covariance: Covariance, inducing: Features, mask: Array, rows: Rows) -> _Posterior:
    """Solve by the subset of regressors (Rasmussen and Williams, 2006, section 8.3.1)."""
    whitening = covariance.compute_whitening(inducing, mask)
    cost = len(mask) // 2 + 1

    def compute_cross(cells: Array) -> Array:
        return covariance.compute(covariance.columns.make_features(cells.T), inducing)[0]

    def sum_products(batch: PyTree, row_mask: Array) -> tuple[Matrix, Array]:
        cells, y, precision = batch
        root = xp.sqrt(precision) * row_mask
        basis = multiply_lower(whitening, (compute_cross(cells) * root[:, None]).T)
        return compute_gram(basis), dense_matmul(basis, root * y)

    items = rows.cells.T, rows.y, rows.precision
    zeros = xp.zeros_like(whitening), xp.zeros_like(whitening[0])
    gram, target = sum_batches(sum_products, zeros, items, cost)
    factor = cholesky(gram, 1)
    whitened, root_covariance = solve_lower(factor, target), solve_lower(factor, whitening)
    coefficients = dense_matmul(whitened, root_covariance)

    def evaluate(cells: Array) -> tuple[Array, Array]:
        cross = compute_cross(cells)
        variance = xp.square(multiply_lower(root_covariance, cross.T)).sum(axis=0)
        return dense_matmul(cross, coefficients), variance

    values, variance = apply_batches(evaluate, rows.cells.T, cost)
    evidence = xp.square(whitened).sum() / 2 - xp.log(xp.diagonal(factor)).sum()
    return _Posterior(coefficients, values, variance, evidence)


class GaussianProcess(NamedTuple):
    hyperparameters: Hyperparameters
    intercept: Array
    coefficients: Float[Array, " inducing"]
    degrees_of_freedom: Array

    @classmethod
    def make_prior(cls, count: int, column_count: int, dtype: np.dtype) -> "GaussianProcess":
        prior, zeros = Hyperparameters.make_prior_mean(column_count, dtype), xp.zeros(count, dtype)
        return cls(prior, zeros[0], zeros, zeros[0])

    def predict(self, columns: Columns, features: Features, inducing: Features) -> RowValues:
        used = np.s_[: bound_prefix_length(self.coefficients != 0)]
        cross = Covariance(self.hyperparameters, columns).compute(
            features, tree_take(inducing, used)
        )
        return self.intercept + matmul(cross[0], self.coefficients[used])

    def tune(
        self,
        columns: Columns,
        data: TuningData,
        is_first: Array,
        effort: RoundConfig,
        config: GaussianProcessConfig,
    ) -> "GaussianProcess":
        """Maximise the posterior by Rprop. The noise is free at first, while it holds signal."""
        dtype = data.y.dtype
        data = tree_take(data, np.s_[: bound_prefix_length(data.precision > 0)])
        column_count = len(columns.form.kinds)
        prior_mean = xp.hstack(Hyperparameters.make_prior_mean(column_count, dtype))
        is_noise = np.arange(len(prior_mean)) == len(prior_mean) - 1
        prior_scale = xp.where(is_noise, xp.where(is_first, 4, 0.3), config.hyperprior_scale)

        penalty = (
            config.determinant_penalty * column_count / xp.maximum(xp.sign(data.precision).sum(), 1)
        )

        def take_step(state: PyTree) -> PyTree:
            vector, rprop_state = state
            gradient = Covariance(
                Hyperparameters.from_vector(vector), columns
            ).compute_loss_gradient(*data, penalty)
            # The prior of a column's entry is centred near that entry's mean over the columns.
            deviations = vector - prior_mean
            shared = deviations[:-2].reshape(3, -1).sum(axis=1) / (column_count + 1)
            shared = xp.pad(shared.repeat(column_count), (0, 2))
            gradient += (deviations - shared) / prior_scale.astype(dtype) ** 2
            step, rprop_state = take_rprop_step(xp.nan_to_num(gradient), rprop_state)
            return xp.clip(vector + step, prior_mean - 12, prior_mean + 9), rprop_state

        noise = xp.where(is_first, -1.5, 0).astype(dtype)
        vector = xp.hstack(self.hyperparameters._replace(noise=noise))
        state = (
            vector,
            (
                xp.where(is_first, 0.6, effort.step_size) * xp.ones_like(vector),
                xp.zeros_like(vector),
            ),
        )
        count = xp.where(is_first, config.initial_steps, effort.steps)
        state = fori_loop(
            max(config.initial_steps, effort.steps),
            lambda k, old: cond(k < count, take_step, old),
            state,
        )
        return self._replace(hyperparameters=Hyperparameters.from_vector(state[0]))

    def fit(
        self,
        columns: Columns,
        inducing: Features,
        distinct_count: Array,
        rows: Rows,
        config: GaussianProcessConfig,
    ) -> tuple["GaussianProcess", RowValues, RowValues]:
        """Return the posterior, averaged with a constant by their evidence, and its row moments."""
        count = xp.maximum(
            config.inducing_points_per_degree * self.degrees_of_freedom, config.min_inducing_points
        )
        mask = xp.arange(len(self.coefficients)) < xp.minimum(count, distinct_count)
        used, log_noise = np.s_[: bound_prefix_length(mask)], self.hyperparameters.noise
        scaled = rows._replace(precision=rows.precision * xp.exp(-log_noise))
        covariance = Covariance(self.hyperparameters, columns)
        fit = _solve(covariance, tree_take(inducing, used), mask[used], scaled)
        squares, total = (rows.precision * rows.y**2).sum(), 1 + scaled.precision.sum()
        correction = (
            xp.expm1(-log_noise) * squares + (rows.precision > 0).sum() * log_noise - xp.log(total)
        )
        penalty = config.tuning_penalty + config.tuning_penalty_per_column * len(rows.cells)
        probability = special.expit(fit.log_evidence - correction / 2 - penalty)
        variance = (probability * fit.variance + (1 - probability) / total) * xp.exp(-log_noise)
        coefficients = xp.pad(
            probability * fit.coefficients, (0, len(mask) - len(fit.coefficients))
        )
        process = self._replace(
            coefficients=coefficients, degrees_of_freedom=matmul(variance, rows.precision)
        )
        return process, probability * fit.values, variance
