"""The rows' held-out residuals, as working responses for the curves of the fit."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.estimators.auto.config import AutoConfig
from jaxcdf.core.estimators.auto.estimator import AutoFit
from jaxcdf.core.estimators.auto.location_scale import Problem, Step, WorkingResponse, linearize
from jaxcdf.core.estimators.auto.pilot import ATOMS
from jaxcdf.core.estimators.auto.residual_distribution import CLASS_COUNT, Classes
from jaxcdf.core.grid import locate
from jaxcdf.core.numerics.arrays import (
    average,
    cummax,
    matmul,
    safe_divide,
    searchsorted,
    segment_sum,
    take,
)
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import tree_take
from jaxcdf.core.numerics.types import RowMask, RowValues, Scalar
from jaxcdf.core.sample import Sample

from .config import BAND
from .regression import CLUSTER_GROUPS, Rows

KNOT_INDICES = np.arange(0, CLASS_COUNT, 2, dtype="int32")  # of the shape's, at which it is read
MAX_SCORE, _MAX_RESIDUAL = 4.5, 3.0


class Responses(NamedTuple):
    observed: WorkingResponse
    final: WorkingResponse  # for the residuals from the whole fit, which imputes censored rows


class Component(NamedTuple):
    """What one row says of the main location-scale model."""

    informations: Float[Array, " 2"]  # on the location at `pivot`, and on the log scale
    pivot: Array  # the residual whose error is uncorrelated with that of the scale
    dilution: Float[Array, " knots"]  # the factor by which censoring raises a level's variance

    def compute_variance(self, location: Scalar, scale: Array) -> Array:
        """Return that of a combination of the two errors."""
        return location**2 / self.informations[0] + scale**2 / self.informations[1]


class Residuals(NamedTuple):
    sample: Sample
    fit: AutoFit
    weight: RowValues
    config: AutoConfig

    def _reorder(self, values: Array) -> Array:
        """A censored fit has sorted the rows again."""
        return xp.asarray(values)[..., take(self.fit.sample_indices, self.sample.row)]

    def get_held_out(self, model: Scalar) -> Float[Array, "2 rows"]:
        return self._reorder(xp.asarray(self.fit.pilot.location_scales.held_out)[model])

    @property
    def scores(self) -> RowValues:
        return self._reorder(self.fit.scores)

    def linearize_component(self, model: Array, weight: RowValues, curve: int) -> Responses:
        pilot = self.fit.pilot
        config = self.config.location_scale
        held_out = self.get_held_out(model)
        link, shape = tree_take((pilot.links, pilot.shapes), model)
        y = xp.where(weight > 0, xp.clip(link.forward(self.sample.y), -1e12, 1e12), 0)
        # The residual that would give this model the score that a row has under the whole fit.
        residuals = locate(shape.table.mean(axis=0)[:-1], self.scores).interpolate(shape.knots, 0)
        has_atoms = xp.isfinite(pilot.support.atoms[0])
        equivalent = xp.where(has_atoms, y, held_out[0] + xp.exp(held_out[1]) * residuals)
        step = Step(xp.array(curve == 0), xp.array(False), held_out[0])

        def linearize_at(y: RowValues, event: RowMask | None) -> WorkingResponse:
            problem = Problem(y, weight, np.False_, xp.ones(2, y.dtype), event)
            return linearize(problem, held_out, step, problem.get_min_scales(config)[-1], config)

        return Responses(linearize_at(y, self.sample.marks.event), linearize_at(equivalent, None))

    def estimate_atom_variance(self, atoms: Classes) -> Array:
        """Half a row keeps it positive if all rows have one value."""
        residuals = atoms.standardize_positions(self.weight) - self.get_held_out(ATOMS)[0]
        return average(residuals**2, self.weight) + 0.5 / self.weight.sum()

    def linearize_atoms(self, atoms: Classes, variance: Array) -> Responses:
        sample, weight, location = self.sample, self.weight, self.get_held_out(ATOMS)[0]
        if sample.marks.event is not None:
            weight = weight * (sample.marks.event | (sample.y == sample.y_range[1]))
        positions = atoms.standardize_positions(self.weight)
        return Responses(
            WorkingResponse(positions, weight / variance, positions - location),
            WorkingResponse(location + xp.sqrt(variance) * self.scores, self.weight, self.scores),
        )

    def make_rows(self, model: Array, curve: int, responses: Responses) -> Rows:
        pilot, x, held_out = self.fit.pilot, self.sample.recorded_x, self.get_held_out(model)
        (observed, final), cluster = responses, self.sample.marks.cluster
        periodic = tree_take(pilot.cycles, model).evaluate(x[pilot.cycle_column])
        precision = observed.precision / pilot.location_scales.design_effects[model, curve]
        z = xp.clip(self.scores, -_MAX_RESIDUAL, _MAX_RESIDUAL)
        hermite = z * (z * z - 3) / 6**0.5, z * z * (z * z - 6) / 24**0.5
        residuals = xp.stack([final.values - held_out[curve], *hermite])
        # An outlier would pass for a break.
        limit = _MAX_RESIDUAL * xp.sqrt(safe_divide(self.weight, observed.precision))
        clipped = xp.clip(observed.values - held_out[curve], -limit, limit)
        weight = final.precision * precision.sum() / final.precision.sum()
        return Rows(
            x,
            held_out[0] - periodic,
            precision,
            held_out[curve] + clipped - periodic * (curve == 0),
            # The shape absorbs a constant.
            ((residuals - average(residuals, weight)[:, None]) * weight).T,
            precision * (observed.values - held_out[curve]),
            None if cluster is None else cluster % CLUSTER_GROUPS,
        )

    def _compute_dilution(self, model: Array, z: RowValues) -> Array:
        """Return Greenwood's variance of the pooled residuals over that of complete rows."""
        shape = tree_take(self.fit.pilot.shapes, model)
        knots, scores = shape.knots[KNOT_INDICES], shape.table.mean(axis=0)[KNOT_INDICES]
        if self.sample.marks.event is None:
            return xp.ones_like(knots)
        counts = segment_sum(self.weight, searchsorted(knots, z), len(knots) + 1)
        at_risk = (xp.cumsum(counts[::-1])[::-1][1:] + 1) / self.weight.sum()
        survival = special.ndtr(-xp.clip(scores, -MAX_SCORE, MAX_SCORE))
        odds = xp.diff(1 / survival, prepend=1) + 1e-6
        return xp.cumsum(odds * cummax(xp.maximum(survival / at_risk, 1))) / xp.cumsum(odds)

    def describe_component(
        self, model: Array, row_count: Array, location: WorkingResponse, scale: WorkingResponse
    ) -> Component:
        """With skewed noise, the scores of the location and the scale are correlated."""
        held_out = self.get_held_out(model)
        scores = xp.sqrt(xp.stack([location.precision, scale.precision]))
        scores *= xp.stack([location.values, scale.values]) - held_out
        products = matmul(scores, scores.T)
        correlation = xp.clip(
            safe_divide(products[0, 1], xp.sqrt(products[0, 0] * products[1, 1])), -0.8, 0.8
        )
        totals = matmul(location.precision, xp.exp(2 * held_out[1])), scale.precision.sum()
        prior_rows, prior_information = BAND.scale_information_prior
        total = totals[1] * (1 - correlation**2) + prior_rows * prior_information
        return Component(
            xp.stack([totals[0] / row_count, total / (row_count + prior_rows)]),
            correlation * xp.sqrt(totals[1] / totals[0]),
            self._compute_dilution(model, location.z),
        )

    def estimate_unresolved_variance(self) -> Array:
        """Return the correlation of the scores of rows that are adjacent in x, beyond chance."""
        columns = (
            xp.clip(self.scores, -_MAX_RESIDUAL, _MAX_RESIDUAL),
            self.sample.x[0],
            self.weight > 0,
        )
        scores, x, valid_mask = tree_take(columns, self.sample.x_order)
        total = count = xp.zeros((), scores.dtype)
        for lag in (1, 2):
            mask = (valid_mask[lag:] & (x[lag:] > x[:-lag])).astype(scores.dtype)
            total, count = total + matmul(scores[lag:] * mask, scores[:-lag]), count + mask.sum()
        return xp.maximum(safe_divide(total - BAND.unresolved_z * xp.sqrt(count), count), 0)
