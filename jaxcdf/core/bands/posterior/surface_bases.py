"""The curves of several covariates: the Gaussian process, and the additive scale."""

import math

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.estimators.auto.additive_scale import AdditiveScale, make_scale_priors
from jaxcdf.core.estimators.auto.columns import (
    CELL_COUNT,
    UNKNOWN,
    Columns,
    Features,
    make_level_vectors,
)
from jaxcdf.core.estimators.auto.config import DEFAULT_CONFIG
from jaxcdf.core.estimators.auto.gaussian_process import Covariance, Hyperparameters
from jaxcdf.core.estimators.auto.level_effects import estimate_effect_variances
from jaxcdf.core.estimators.auto.surfaces import MultivariatePredictor, Surfaces
from jaxcdf.core.grid import Grid, is_near_nodes
from jaxcdf.core.numerics.arrays import bound_prefix_length, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import sequential_map, tree_take
from jaxcdf.core.numerics.linalg import multiply_lower
from jaxcdf.core.numerics.types import Matrix, RowIndices

from .config import BAND
from .regression import Basis, Priors, Rows

_AMPLITUDES = np.array([1.0, 2.0, 4.0, 8.0])  # times that of the process, which few rows tuned


class _SurfaceBasis(Basis):
    columns: Columns
    level_deviations: Float[Array, "categories cells"]
    tree_variance: Array

    def compute_extra_loadings(self, x: Array) -> Array:
        codes = self.columns.get_level_codes(self.columns.locate(x))
        offsets = CELL_COUNT * np.arange(len(codes), dtype="int32")[:, None]
        deviations = take(self.level_deviations.ravel(), offsets + codes)
        vectors = take(xp.asarray(make_level_vectors(), x.dtype), codes.T)
        return (deviations.T[..., None] * vectors).reshape(x.shape[1], -1)

    def get_node_spacings(self, x: Array) -> Array:
        return sequential_map(Grid.get_spacing, self.columns.grids, x)

    def covers(self, x: Array) -> Array:
        cells = self.columns.locate(x)
        is_label = self.columns.form.unordered_mask[:, None] | (cells >= UNKNOWN)
        return ((cells != UNKNOWN) & (is_label | is_near_nodes(cells))).all(axis=0)


class ProcessBasis(_SurfaceBasis):
    hyperparameters: Hyperparameters
    inducing: Features
    whitening: Matrix

    def compute_terms(self, x: Array, location: Array) -> tuple[Array, Array]:
        covariance = Covariance(self.hyperparameters, self.columns)
        features = self.columns.make_features(self.columns.locate(x))
        terms = multiply_lower(self.whitening, covariance.compute(features, self.inducing)[0].T).T
        omitted = covariance.compute_variance(features) - xp.square(terms).sum(axis=1)
        return terms, xp.maximum(omitted, 0) + self.tree_variance

    def make_priors(self, total_precision: Array) -> Priors:
        deviations = np.outer(_AMPLITUDES, np.ones(len(self.whitening))).astype(
            self.whitening.dtype
        )
        return Priors(deviations, np.zeros(len(deviations), deviations.dtype))


class AdditiveBasis(_SurfaceBasis):
    scale: AdditiveScale

    def compute_terms(self, x: Array, location: Array) -> tuple[Array, Array]:
        terms = self.scale.make_terms(self.columns, self.columns.locate(x), location)
        return terms, xp.full_like(location, self.tree_variance)

    def make_priors(self, total_precision: Array) -> Priors:
        counts = len(self.scale.selected), len(self.columns.form.kinds)
        deviations, log_odds = (
            a.astype(total_precision.dtype) for a in make_scale_priors(*counts, DEFAULT_CONFIG)
        )
        return Priors(deviations[1:], log_odds[1:])  # the first is a constant


def _estimate_level_deviations(columns: Columns, effects: Array, rows: Rows) -> Array:
    """Return the posterior deviation of each level's effect, with a high prior variance."""

    def estimate(effects: Array, codes: RowIndices) -> Array:
        terms = rows.precision, rows.final_residuals[:, 0]
        totals, sums = (segment_sum(term, codes, CELL_COUNT) for term in terms)
        return xp.sqrt(estimate_effect_variances(totals, sums + effects * totals, 1))

    codes = columns.get_level_codes(columns.locate(rows.x))
    return sequential_map(estimate, effects, codes) if len(codes) else effects


def make_surface_basis(
    predictor: MultivariatePredictor, stacked: Surfaces, model: Array, curve: int, rows: Rows
) -> Basis:
    curves, is_refined = tree_take((stacked, predictor.refined_mask), model)
    columns, ensemble = predictor.columns, tree_take(predictor.ensembles, curve)
    noise_variance = (rows.precision > 0).sum().astype(rows.x.dtype) / rows.precision.sum()
    shared = (
        columns,
        _estimate_level_deviations(columns, curves.level_effects[curve], rows),
        -xp.expm1(2 * ensemble.log_error_ratio) * noise_variance * is_refined,
    )
    if curve:
        return AdditiveBasis(*shared, curves.scale)
    # Tuning can switch off a column whose effect is too weak to detect.
    prior = Hyperparameters.make_prior_mean(len(rows.x), rows.x.dtype)
    floor = jax.tree.map(
        lambda value: value + xp.log(BAND.min_signal / rows.precision.sum()), prior
    )
    floor = floor._replace(
        inverse_lengths=prior.inverse_lengths + math.log(BAND.min_inverse_length)
    )
    hyperparameters = jax.tree.map(xp.logaddexp, curves.process.hyperparameters, floor)
    mask = (stacked.process.coefficients != 0).any(axis=0)
    mask = xp.arange(len(mask)) <= xp.where(mask, xp.arange(len(mask)), 0).max()
    inducing, mask = tree_take((predictor.inducing, mask), np.s_[: bound_prefix_length(mask)])
    whitening = Covariance(hyperparameters, columns).compute_whitening(inducing, mask)
    return ProcessBasis(*shared, hyperparameters, inducing, whitening)
