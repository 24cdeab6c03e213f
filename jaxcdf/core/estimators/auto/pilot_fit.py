"""Fitting the models of the pilot, and weighting them."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.cycles import Cycles, fit_cycles
from jaxcdf.core.numerics.arrays import average, matmul, safe_divide, set_at, softmax
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import (
    apply_unless,
    cond,
    scan,
    sequential_map,
    tree_take,
    tree_where,
)
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.sample import Sample

from .config import MixtureConfig, OptimismConfig
from .link import Link, make_links
from .location_scale import (
    Design,
    LocationScale,
    Predictor,
    Problem,
    compute_laplace_score,
    fit_location_scale,
    make_initial_fit,
)
from .log_linear import SHAPE_NODES
from .multivariate import MultivariateDesign
from .pilot import ATOMS, ATOMS_ALONG_X, IDENTITY, POWER, UNADJUSTED, Pilot
from .residual_distribution import CLASS_COUNT, Classes, Shape, fit_shape, make_default_shape
from .support import Support, find_support

_MODELS = np.arange(ATOMS_ALONG_X + 1, dtype="int32")
_INDEXED_MASK = np.isin(_MODELS, [UNADJUSTED, ATOMS_ALONG_X])  # they have no curves of their own


class _Responses(NamedTuple):
    """What the models are fitted to, with each array stored once."""

    values: Float[Array, "3 rows"]  # y under each link, and the positions of the atoms
    log_jacobians: Float[Array, "2 rows"]
    weights: Float[Array, "2 rows"]  # without the atoms' rows, and with them

    def select(self, model: Array) -> tuple[RowValues, RowValues, RowValues]:
        indices = xp.array([[0, 1, 0, 2, 2], [0, 1, 0, 0, 0], [0, 0, 0, 1, 1]])
        value, link, weight = indices[:, model]
        return self.values[value], self.log_jacobians[link], self.weights[weight]


class _Curves(NamedTuple):
    """The held-out locations in `fit` exclude the cycles."""

    fit: LocationScale
    cycles: Cycles
    periodic: RowValues
    shape_index: RowValues  # the location along which a shape may change

    @classmethod
    def from_fit(
        cls, fit: LocationScale, cycles: Cycles, periodic: RowValues, problem: Problem
    ) -> "_Curves":
        """A held-out mean falls as its own row rises, which a shape would take for a trend."""
        residuals = xp.clip(problem.y - fit.held_out[0], -10, 10)
        mean_influence = residuals * safe_divide(problem.weight, problem.weight.sum())
        return cls(fit, cycles, periodic, fit.held_out[0] + periodic + mean_influence)

    def add_cycles(self) -> LocationScale:
        """Return stacked fits whose held-out locations include the cycles."""

        def add(held_out: Array) -> Array:
            return set_at(held_out, np.s_[:, 0], held_out[:, 0] + self.periodic)

        return self.fit._replace(
            held_out=apply_unless(self.cycles.counts == 0, add, self.fit.held_out)
        )


def _fit_curves(
    design: Design, x: RowValues, responses: _Responses, effects: Array, model_mask: Array
) -> _Curves:
    """A model outside `model_mask` reuses the first model's fit, as the index of its shape."""
    ordered = xp.sort(xp.where(responses.weights[1] > 0, x, xp.inf))
    distinct_count = 1 + ((ordered[1:] > ordered[:-1]) & (ordered[1:] < xp.inf)).sum()

    def fit_model(first: _Curves, model: Array) -> tuple[_Curves, _Curves]:
        def fit(_: PyTree) -> _Curves:
            y, _, weight = responses.select(model)
            cycles = fit_cycles(x, y, weight * ~xp.isnan(x), distinct_count)
            periodic = cycles.evaluate(x)
            problem = Problem(y - periodic, weight, model == ATOMS, effects)
            return _Curves.from_fit(fit_location_scale(design, problem), cycles, periodic, problem)

        fitted = cond(model_mask[model], fit, first)
        return cond(model == IDENTITY, lambda _: fitted, first), fitted

    zeros = xp.zeros_like(responses.values[IDENTITY])
    initial = _Curves(
        make_initial_fit(design, zeros, zeros[0]), Cycles.make_empty(zeros.dtype), zeros, zeros
    )
    return scan(fit_model, initial, _MODELS)[1]


def _refine_best_model(
    design: MultivariateDesign,
    curves: _Curves,
    responses: _Responses,
    effects: Array,
    model_mask: Array,
    is_discrete: Array,
) -> tuple[Predictor, _Curves]:
    """Boost the model of the best held-out score. The indexed models follow its location."""
    values = sequential_map(lambda model: responses.select(model)[0], _MODELS) - curves.periodic
    locations, log_scales = curves.fit.held_out[:UNADJUSTED].swapaxes(0, 1)
    scores = compute_laplace_score(values[:UNADJUSTED] - locations, log_scales)
    scores = matmul(scores + responses.log_jacobians, responses.weights[0])
    model = xp.where(is_discrete, ATOMS, (scores[POWER] > scores[IDENTITY]) & model_mask[POWER])
    best, mask = tree_take(curves, model), (model == _MODELS) | _INDEXED_MASK
    problem = Problem(values[model], responses.select(model)[2], is_discrete, effects)
    fit, ensembles = design.refine(best.fit, problem)
    best = _Curves.from_fit(fit, best.cycles, best.periodic, problem)
    curves = sequential_map(lambda is_refined, old: tree_where(is_refined, best, old), mask, curves)
    residuals = values - curves.fit.held_out[:, 0]
    arguments = ensembles, mask, residuals, responses.select(model)[2], model_mask
    return design.make_predictor(curves.fit.curves, *arguments), curves


def _fit_shapes(
    design: Design,
    responses: _Responses,
    fits: LocationScale,
    locations: Array,
    atoms: Classes,
    model_mask: Array,
) -> tuple[Shape, Float[Array, "models rows"]]:
    """Return each model's shape, and each row's log likelihood under it."""

    def fit_model(model: Array, curves: Array, location: Array, effect: Array) -> PyTree:
        y, log_jacobian, weight = responses.select(model)
        weight, is_atomic = weight / effect, model >= ATOMS
        arguments = location, weight, SHAPE_NODES
        indices = design.make_location_index(*arguments), design.make_shape_index(*arguments)
        nodes, index = tree_where(model == ATOMS, *indices)

        def fit(_: PyTree) -> tuple[Shape, Array]:
            location, log_scale = cond(model >= UNADJUSTED, xp.zeros_like, curves)
            z, config = (y - location) * xp.exp(-log_scale), design.config.shape
            shape, log_density = fit_shape(z, weight, nodes, index, atoms, is_atomic, config)
            return shape, log_density - log_scale + log_jacobian

        default = make_default_shape(nodes, is_atomic), xp.zeros_like(y)
        return cond(model_mask[model], fit, default)

    effects = fits.design_effects[IDENTITY, np.array([1, 1, 0, 0, 0])]
    return sequential_map(fit_model, _MODELS, fits.held_out, locations, effects)


def _weight_components(
    log_likelihoods: Array, degrees: Array, weight: RowValues, mask: Array, config: MixtureConfig
) -> Array:
    """Weight the components by their penalised likelihoods and the variance of the differences."""
    offsets = [config.identity_penalty, 0, config.unadjusted_penalty * weight.sum()]
    totals = matmul(log_likelihoods, weight) - config.complexity_penalty * degrees
    totals = xp.where(mask, totals - xp.array(offsets, weight.dtype), -xp.inf)
    differences = log_likelihoods - log_likelihoods[xp.argmax(totals)]
    centred = xp.clip(differences - average(differences, weight)[:, None], -4, 4)
    variance = matmul(xp.square(centred), weight)
    # The mean of a logistic function of a normal variable, in MacKay's approximation.
    weights = softmax((totals - totals.max()) / xp.sqrt(1 + variance * np.pi / 8))
    weights = xp.where(weights > config.min_weight, weights, 0)
    return weights / weights.sum()


def _estimate_optimism(row_count: Array, column_count: int, config: OptimismConfig) -> Array:
    min_rows, inflation = config.small_sample
    small_sample_term = inflation * xp.square(min_rows / xp.maximum(row_count, min_rows))
    return xp.minimum(
        small_sample_term + config.per_column * (column_count - 1) / row_count, config.maximum
    )


def _make_responses(
    design: Design, y: RowValues, weight: RowValues, support: Support, atoms: Classes
) -> tuple[Link, _Responses]:
    continuous_weight = xp.where(support.is_discrete | (atoms.labels == CLASS_COUNT - 1), weight, 0)
    links, values, log_jacobians = make_links(
        design, y, continuous_weight, support.continuous_bounds
    )
    positions = atoms.standardize_positions(weight)
    weights = xp.stack([continuous_weight, weight])
    return links, _Responses(xp.vstack([values, positions]), log_jacobians, weights)


def _choose_atom_model(
    shapes: Shape, log_likelihoods: Array, weight: RowValues, config: MixtureConfig
) -> Array:
    """Their location resolves finer structure, and x resolves changes that leave it as it is."""
    scores = matmul(log_likelihoods[ATOMS:], weight)
    scores -= config.complexity_penalty * shapes.degrees_of_freedom[ATOMS:, 1]
    return xp.where(scores[1] > scores[0], ATOMS_ALONG_X, ATOMS).astype("int32")


def fit_pilot(
    sample: Sample, design: Design, weight: RowValues, effects: Array, column: int | None
) -> tuple[Pilot, RowValues]:
    """Also return y with its ties jittered. Cycles are sought along `column`."""
    config = design.config
    support, y = find_support(sample, config.support)
    atoms = support.classify_rows(sample.y, sample.weight)
    links, responses = _make_responses(design, y, weight, support, atoms)
    has_power = (links.power[POWER] < 1) & ~support.is_discrete
    has_atoms, continuous_weight = xp.isfinite(support.atoms[0]), responses.weights[0]

    curve_mask = xp.array([True, has_power, False, has_atoms, False])
    x = sample.recorded_x[column or 0] * (column is not None)
    predictor, curves = design.predictor, _fit_curves(design, x, responses, effects, curve_mask)
    if isinstance(design, MultivariateDesign):
        arguments = responses, effects, curve_mask, support.is_discrete
        predictor, curves = _refine_best_model(design, curves, *arguments)
    fits, cycles, shape_index = curves.add_cycles(), curves.cycles, curves.shape_index
    del curves  # which frees three arrays of rows for each model

    noise_scale = xp.exp(average(fits.held_out[IDENTITY, 1], continuous_weight))
    is_weak = noise_scale * config.mixture.max_unadjusted_spread >= 1
    mask = xp.array([True, has_power, is_weak & ~support.is_discrete, has_atoms, has_atoms])
    shapes, log_likelihoods = _fit_shapes(design, responses, fits, shape_index, atoms, mask)
    location_effect, scale_effect = fits.design_effects[IDENTITY]
    weights = _weight_components(
        log_likelihoods[:ATOMS],
        shapes.degrees_of_freedom[:ATOMS].sum(axis=1),
        continuous_weight / scale_effect,
        mask[:ATOMS],
        config.mixture,
    )
    log_densities = log_likelihoods[xp.argmax(weights)]
    pilot = Pilot(
        predictor,
        support.drop_fine_lattice(log_densities, continuous_weight, config.support),
        tree_take(links, np.array([IDENTITY, POWER, IDENTITY])),
        fits,
        shapes,
        xp.where(xp.isfinite(sample.weight).all(), weights, xp.nan),
        _choose_atom_model(shapes, log_likelihoods, weight / location_effect, config.mixture),
        _estimate_optimism(weight.sum(), len(sample.x), config.optimism),
        cycles,
        column or 0,
    )
    return pilot, y
