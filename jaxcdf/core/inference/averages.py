"""The distribution of y if every row had one value of a column, by augmented weighting.

It is the fit's CDF averaged over the rows, plus the held-out residuals of the rows that have the
value, each divided by its propensity. It is consistent if either of the two models is.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jaxcdf.core.censoring import CENSORING
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.estimators.queries import query_pairs, query_table
from jaxcdf.core.numerics.arrays import average, matmul, safe_divide, segment_sum
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.compilation import numpy_or_jit_with
from jaxcdf.core.numerics.control_flow import cond, scan, sequential_map
from jaxcdf.core.numerics.types import RowIndices, RowValues
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.sample import Sample

from .config import INFERENCE
from .rows import GROUP_COUNT, assign_groups, fit_columns, list_other_columns


class Average(NamedTuple):
    cdf: Float[Array, " knots"]
    influences: Float[Array, "knots groups"]
    weight: RowValues  # the inverse propensity of the rows that have the value, summing to one
    row_masses: Float[Array, " knots"]  # what one more row that is still at risk would weigh
    group_count: Array  # the effective number
    end: Array  # of the follow-up
    rare_fraction: Array  # of the rows, at whose other columns the value is rare


def _find_rows(sample: Sample, values: Array, column: int) -> Bool[Array, "2 rows"]:
    return (sample.recorded_x[column] == values[:, None]) & (sample.weight > 0)


@numpy_or_jit_with("column")
def estimate_propensities(
    pipeline: Pipeline, values: Array, *, column: int
) -> Float[Array, "2 rows"]:
    """Return each row's held-out probability of each value, given its other columns."""
    sample, others = pipeline.all_rows, list_other_columns(pipeline.form, [column])
    masks = _find_rows(sample, values, column)
    indicators = masks.astype(sample.y.dtype)
    if not others:
        return xp.ones_like(indicators) * average(indicators, sample.weight)[:, None]
    has_third_value = (~masks.any(axis=0) & (sample.weight > 0)).any()

    def estimate(previous: RowValues, item: PyTree) -> tuple[RowValues, RowValues]:
        def fit(_: RowValues) -> RowValues:
            rows = sample._replace(y=item[0], marks=sample.marks._replace(event=None))
            estimator = Auto().with_support(None, True)
            fitted, points = fit_columns(rows, pipeline.form, others, estimator)
            return query_pairs(fitted, points, 0 * item[0], sample.row, statistic="sf")

        return (cond(item[1] | has_third_value, fit, 1 - previous),) * 2

    return scan(estimate, indicators[0], (indicators, np.array([True, False])))[1]


def _add_residuals(
    sample: Sample,
    knots: Array,
    table: Float[Array, "knots rows"],
    survival_at_y: RowValues,
    weight: RowValues,
    groups: RowIndices,
) -> tuple[Array, Array, Array]:
    """Return the CDF, the groups' influences on it, and the probability of follow-up.

    `table` has the fit's survival. Without censoring, a residual is 1{y > t} less that. With it,
    each step of the residual is divided by the probability of being followed that far.
    """
    y, uniform = sample.y, sample.weight / sample.weight.sum()
    is_censored = False if sample.marks.event is None else ~sample.marks.event

    def add_knot(state: PyTree, item: PyTree) -> tuple[PyTree, PyTree]:
        (residuals, previous, at_risk, follow_up), (knot, survival) = state, item
        survival = xp.where(survival < previous, survival, previous)  # which replaces a NaN too
        ratio, remains = safe_divide(survival, previous), y > knot
        imputed = xp.minimum(safe_divide(survival, survival_at_y, 1), 1) * (at_risk & is_censored)
        survives = xp.where(remains, 1, imputed)
        residuals = residuals * ratio + (survives - at_risk * ratio) / follow_up
        plug_in, correction = matmul(uniform, survival), matmul(weight, residuals)
        influence = uniform * (plug_in - survival) + weight * (correction - residuals)
        result = 1 - plug_in - correction, segment_sum(influence, groups, GROUP_COUNT), follow_up
        follow_up = follow_up * safe_divide(matmul(weight, remains), matmul(weight, survives), 1)
        follow_up = xp.maximum(follow_up, CENSORING.min_divisor)
        return (residuals, survival, remains, follow_up), result

    ones = xp.ones_like(y)
    return scan(add_knot, (0 * ones, ones, ones > 0, ones[0]), (knots, table))[1]


def estimate_averages(
    pipeline: Pipeline, values: Array, propensities: Array, knots: Array, column: int
) -> Average:
    """The result is stacked over the two `values`."""
    sample, groups, fitted = pipeline.all_rows, assign_groups(pipeline), pipeline.fitted_with_rows
    x, y, rows = sample.recorded_x.T, sample.y, sample.row
    thresholds = xp.column_stack([y, xp.broadcast_to(knots, (len(y), len(knots)))])
    held_out = query_pairs(fitted, x, thresholds, rows, statistic="sf").T

    def estimate(value: Array, mask: Array, propensity: RowValues) -> Average:
        points = xp.where(np.arange(x.shape[1]) == column, value, x)
        table = query_table(fitted.without_rows(), points, knots, statistic="sf").T
        propensity = propensity / average(mask.astype(y.dtype), sample.weight)
        weight = sample.weight * mask / xp.maximum(propensity, INFERENCE.min_propensity)
        weight /= weight.sum()
        table = xp.where(mask, held_out[1:], table)
        cdf, influences, follow_up = _add_residuals(
            sample, knots, table, held_out[0], weight, groups
        )
        last = xp.where(mask, y, -xp.inf).max()
        is_open = False if sample.marks.event is None else mask & (y == last) & ~sample.marks.event
        return Average(
            cdf,
            influences,
            weight,
            matmul(weight, weight) / follow_up,
            1 / xp.square(segment_sum(weight, groups, GROUP_COUNT)).sum(),
            xp.where(xp.any(is_open), last, xp.inf),
            average((propensity < INFERENCE.rare_propensity).astype(y.dtype), sample.weight),
        )

    return sequential_map(estimate, values, _find_rows(sample, values, column), propensities)
