"""The uncertainty of the default fit, from one pass over its rows. The result holds no rows."""

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.dependence.design_effects import MEAN, SIZE, Dependence
from jaxcdf.core.estimators.auto.config import AutoConfig, SupportConfig
from jaxcdf.core.estimators.auto.estimator import AutoFit
from jaxcdf.core.estimators.auto.pilot import ATOMS, POWER, Pilot
from jaxcdf.core.estimators.auto.residual_distribution import CLASS_COUNT
from jaxcdf.core.estimators.auto.spline import UnivariatePredictor
from jaxcdf.core.estimators.auto.support import Lattice, Support, get_outer_values
from jaxcdf.core.estimators.auto.surfaces import MultivariatePredictor
from jaxcdf.core.estimators.auto.weights import normalize_weights
from jaxcdf.core.estimators.base import Fitted
from jaxcdf.core.estimators.follow_up import CensoredFit
from jaxcdf.core.grid import NODES
from jaxcdf.core.numerics.arrays import get_nonzero_superset, matmul, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.compilation import numpy_or_jit_with
from jaxcdf.core.numerics.control_flow import cond, sequential_map, tree_take
from jaxcdf.core.numerics.types import PyTreeDataclass
from jaxcdf.core.results import REAL_LINE
from jaxcdf.core.sample import Sample

from .config import BAND
from .regression import Basis, CurvePosterior, Rows, fit_curve_posterior
from .residuals import Component, Residuals, Responses
from .spline_basis import SplineBasis
from .surface_bases import make_surface_basis

MIN_DEGREES_OF_FREEDOM = 1.5  # with two clusters, nothing bounds the variation between them


class Posterior(PyTreeDataclass):
    fitted: Fitted  # of the variable that rounds to y
    component_index: Array  # in its mixture, of the main location-scale model
    component: Component
    locations: CurvePosterior  # stacked: that model's first, and the atoms' last
    scale: CurvePosterior
    atom_variance: Array  # of one row, around the location of the atoms
    unresolved_variance: Array  # of detail in the location that the fit takes for noise
    pooled_variance: Array  # the inverse of the effective number of rows behind the shape
    shape_degrees: Array  # of its change along x
    degrees_of_freedom: Array  # of the estimated dependence
    lattice: Lattice
    is_stepped: Array
    limits: Float[Array, " 2"]  # which no edge passes
    outer_spacings: Float[Array, " 2"]  # between the outer rows at each end of a discrete y


def _make_basis(pilot: Pilot, model: Array, curve: int, rows: Rows) -> Basis:
    predictor, stacked = pilot.predictor, pilot.location_scales.curves
    if isinstance(predictor, MultivariatePredictor):
        return make_surface_basis(predictor, stacked, model, curve, rows)
    assert isinstance(predictor, UnivariatePredictor)
    curves = tree_take(stacked, model)
    size_class = max((len(rows.precision) - 1).bit_length() - 5, 2)
    return SplineBasis(
        predictor.grid,
        take(predictor.warps, curves.warp[curve]),
        curves.values[curve],
        tree_take(pilot.cycles, model),
        (curve == 0) / xp.sqrt(rows.precision.sum()),
        xp.zeros((NODES, 2), rows.x.dtype),
        min(BAND.curves[curve].max_cosines, 16 * size_class),
        curve,
    )


def _find_limits(sample: Sample, support: Support, config: SupportConfig) -> Array:
    """Return the stated bounds, or else both values of a binary y, or a minimum of exactly zero."""
    if config.bounds is not None:
        return xp.array(config.bounds, sample.y.dtype) * support.unit
    extremes, outcomes = xp.stack(sample.y_range), xp.stack([0 * support.unit, support.unit])
    is_binary = support.is_discrete & ~xp.isfinite(support.atoms[2])
    extremes = xp.where(
        is_binary & (extremes[:, None] == outcomes).any(axis=1).all(), outcomes, extremes
    )
    is_limit = is_binary & (extremes[0] < extremes[1]) | (extremes == 0) & np.array([True, False])
    return xp.where(is_limit, extremes, np.array(REAL_LINE, extremes.dtype))


def _make_latent_fit(fit: AutoFit, model: Array) -> tuple[AutoFit, Array]:
    """Return the fit without its lattice and with `model` in its mixture, and that one's index."""
    pilot, support = fit.pilot, fit.pilot.support
    lattice = support.lattice._replace(numerator=0 * support.lattice.numerator)
    weights = pilot.weights + 1e-20 * (np.arange(len(pilot.weights)) == model).astype(
        pilot.weights.dtype
    )
    support = support.replace(lattice=lattice, bounds=support.continuous_bounds)
    latent = fit.replace(pilot=pilot.replace(support=support, weights=weights)).without_rows()
    return latent, xp.argmax(get_nonzero_superset(weights) == model)


@numpy_or_jit_with("config")
def compute_posterior(
    fitted: Fitted, sample: Sample, dependence: Dependence | None, *, config: AutoConfig
) -> Posterior:
    """`fitted` is the default estimator's fit of `sample`, with its rows."""
    fit = fitted.inner if isinstance(fitted, CensoredFit) else fitted
    assert isinstance(fit, AutoFit)
    pilot, support, weight = fit.pilot, fit.pilot.support, normalize_weights(sample, config.weights)
    residuals = Residuals(sample, fit, weight, config)
    atoms = support.classify_rows(sample.y, sample.weight)
    continuous_weight = weight * (support.is_discrete | (atoms.labels == CLASS_COUNT - 1))
    # Under a power the errors vanish at a bound of y, as the true ones do.
    main, row_count = (pilot.weights[POWER] > 0).astype("int32"), continuous_weight.sum()
    location, scale = (residuals.linearize_component(main, continuous_weight, k) for k in (0, 1))
    component = residuals.describe_component(main, row_count, location.observed, scale.observed)
    precision = (
        scale.observed.precision
        * component.informations[1]
        * row_count
        / scale.observed.precision.sum()
    )
    scale = scale._replace(observed=scale.observed._replace(precision=precision))
    atom_variance = residuals.estimate_atom_variance(atoms)
    local_effects = pilot.location_scales.design_effects
    effects, degrees_of_freedom = xp.ones(3, weight.dtype), xp.array(np.inf, weight.dtype)
    if dependence is not None:
        effects = dependence.compute_effects(sample, weight[None])[0]
        degrees_of_freedom = dependence.degrees_of_freedom

    def fit_curve(model: Array, curve: int, responses: Responses) -> CurvePosterior:
        rows = residuals.make_rows(model, curve, responses)
        shared_effect = effects[(MEAN, SIZE)[curve]] / local_effects[model, curve]
        return fit_curve_posterior(_make_basis(pilot, model, curve, rows), rows, shared_effect)

    def fit_location(is_atomic: Array) -> CurvePosterior:
        responses = cond(
            is_atomic, lambda _: residuals.linearize_atoms(atoms, atom_variance), location
        )
        return fit_curve(xp.where(is_atomic, ATOMS, main), 0, responses)

    has_atoms = xp.isfinite(support.atoms[0])
    slots = get_nonzero_superset(xp.array([True, has_atoms & ~support.is_discrete]))
    latent, component_index = _make_latent_fit(fit, main)
    return Posterior(
        fitted=fitted.replace(inner=latent) if isinstance(fitted, CensoredFit) else latent,
        component_index=component_index,
        component=component,
        locations=sequential_map(fit_location, xp.array([support.is_discrete, has_atoms])[slots]),
        scale=fit_curve(main, 1, scale),
        atom_variance=xp.where(has_atoms, atom_variance, xp.inf),
        unresolved_variance=residuals.estimate_unresolved_variance() * (dependence is None),
        pooled_variance=local_effects[main, 1] / row_count,
        shape_degrees=matmul(pilot.weights, pilot.shapes.degrees_of_freedom[:ATOMS, 1]),
        degrees_of_freedom=degrees_of_freedom,
        lattice=support.lattice,
        is_stepped=support.is_discrete | (support.lattice.step > 0),
        limits=_find_limits(sample, support, config.support),
        outer_spacings=abs(get_outer_values(sample, 0) - get_outer_values(sample, 4))
        * support.is_discrete,
    )
