"""The exact leave-one-out criterion, by the fastest algorithm that applies."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from jaxcdf.core.censoring import (
    compute_censoring_weights,
    compute_kaplan_meier_errors,
    compute_product_limit,
)
from jaxcdf.core.numerics.arrays import blocked_cumsum, take
from jaxcdf.core.numerics.backend import numpy_if_concrete, xp
from jaxcdf.core.numerics.compilation import jit, pin_numerics
from jaxcdf.core.numerics.control_flow import get_parallel_loop_count, map_batches
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.numerics.types import Point, RowValues, Scalar
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.local_polynomial import Smoother, fit_locally
from jaxcdf.core.validation import check_trim, count_rows

from .rank_sums import compute_rank_sum_errors
from .sweep import compute_sweep_errors

Algorithm = Literal["direct", "sweep", "rank_sums"]
DEFAULT_TRIM = 0.025
_MAX_SWEPT_ROWS = 4500  # above it, rank sums are faster than the sweep
_MAX_QUADRATIC_ROWS = {"sweep": 200_000, "direct": 50_000}  # about an hour on a CPU


def choose_algorithm(size: int, smoother: Smoother, is_iid: bool = True) -> Algorithm:
    if not smoother.is_univariate or type(smoother) is not Smoother:
        return "direct"
    is_large = is_iid and size > _MAX_SWEPT_ROWS
    return "rank_sums" if smoother.kernel.power is not None and is_large else "sweep"


def check_search_size(row_count: int, algorithm: Algorithm) -> None:
    limit = _MAX_QUADRATIC_ROWS.get(algorithm, math.inf) * get_device_config().search_limit_factor
    if row_count > limit:
        raise ValueError(
            f"Cross-validation takes quadratic time with these settings and is limited to "
            f"{limit:,} rows; got {row_count:,}. Fix the bandwidth, select it on a subsample, or "
            "use one covariate, a local polynomial and the epanechnikov, biweight, triweight or "
            "uniform kernel."
        )


@numpy_if_concrete
def weight_terms(sample: Sample, smoother: Smoother, trim: Scalar) -> tuple[Sample, RowValues]:
    """Return the sample as the criterion reads it, and each term's weight: zero if trimmed."""
    check_trim(trim)
    if sample.size < 2:
        raise ValueError("x needs at least two rows to leave one out")
    weight = term_weights = xp.asarray(sample.weight)
    trimmed_count = xp.floor(trim * sample.n).astype("int32")
    for column in (k for k in smoother.continuous_columns if not smoother.circular_mask[k]):
        x = xp.asarray(sample.x)[column]
        ordered = xp.sort(xp.where(weight > 0, x, xp.inf)) if column else sample.sorted_x
        low, high = take(ordered, xp.stack([trimmed_count, sample.n - 1 - trimmed_count]))
        term_weights = term_weights * ((x >= low) & (x <= high) | (trimmed_count == 0))
    term_weights = term_weights / (term_weights * (weight.sum() - weight)).sum()
    if sample.marks.event is not None:
        censoring_weights, horizons, _ = map(sample.cast, compute_censoring_weights(sample))
        term_weights *= censoring_weights
        sample = sample._replace(
            marks=sample.marks._replace(horizon=horizons),
            empty_window_error=sample.cast(compute_kaplan_meier_errors(sample, horizons)),
        )
    return sample, sample.cast(term_weights)


def weight_all_terms(sample: Sample, smoother: Smoother, trim: Scalar) -> tuple[Sample, RowValues]:
    """`weight_terms`, after checking that every term can be computed in reasonable time."""
    algorithm = choose_algorithm(sample.size, smoother, sample.marks.is_iid)
    check_search_size(count_rows(sample), algorithm)
    return weight_terms(sample, smoother, trim)


def _compute_direct_errors(sample: Sample, smoother: Smoother, rows: Array) -> Array:
    """Return the terms of `compute_sweep_errors` from each row's weights, for any smoother."""
    index, event, horizon = jnp.arange(sample.size), sample.marks.event, sample.marks.horizon

    def compute_error(row: Array) -> Array:
        fit = fit_locally(sample, smoother, take(sample.x.T, row), take(sample.row, row))
        cdf, held_out_weight = blocked_cumsum(fit.weights), take(sample.weight, row)
        weights = sample.tie_weight - (index == take(sample.tie_end, row)) * held_out_weight
        if event is not None and horizon is not None:
            cdf = 1 - jnp.minimum(compute_product_limit(1 - cdf, event)[0], 1)
            weights *= sample.y < take(horizon, row)
        error = (weights * (cdf - (index >= row)) ** 2).sum()
        return jnp.where(fit.is_nonempty, error, take(sample.empty_window_error, row))

    return map_batches(compute_error, rows, sample.size * smoother.term_count)


@pin_numerics()  # its derivative is traced after the public call has returned
def _sum_terms(
    algorithm: Algorithm, sample: Sample, smoother: Smoother, term_weights: RowValues, rows: Array
) -> Array:
    weights = take(term_weights, rows)
    if algorithm == "rank_sums":
        errors = compute_rank_sum_errors(sample, smoother, weights > 0)
    else:
        compute = compute_sweep_errors if algorithm == "sweep" else _compute_direct_errors
        errors = compute(sample, smoother, rows)
    return (weights * jnp.where((weights > 0) | jnp.isfinite(errors), errors, 0)).sum()


# Reverse mode would store every step of a sweep. One forward tangent gives the derivative in h.
_sum_terms_forward = jax.custom_jvp(_sum_terms, nondiff_argnums=(0,))


@functools.partial(_sum_terms_forward.defjvp, symbolic_zeros=True)
def _differentiate_sum(algorithm: Algorithm, primals: PyTree, tangents: PyTree) -> PyTree:
    sample, smoother, term_weights, rows = primals

    def is_zero(tangent: object) -> bool:
        return isinstance(tangent, jax.custom_derivatives.SymbolicZero)

    def instantiate(primal: Array, tangent: Array) -> Array:
        return jax.custom_derivatives.zero_from_primal(primal) if is_zero(tangent) else tangent

    if not all(map(is_zero, jax.tree.leaves((tangents[0], tangents[2])))):
        dense_tangents = jax.tree.map(instantiate, primals, tangents)
        return jax.jvp(functools.partial(_sum_terms, "direct"), primals, dense_tangents)
    value, derivative = jax.jvp(
        lambda h: _sum_terms(algorithm, sample, smoother.replace(h=h), term_weights, rows),
        (smoother.h,),
        (jnp.ones_like(smoother.h),),
    )
    return value, derivative * tangents[1].h[0]


@jit("algorithm")
def compute_scores(
    sample: Sample,
    smoother: Smoother,
    term_weights: RowValues,
    rows: Array | None = None,
    algorithm: Algorithm | None = None,
) -> Float[Array, " bandwidths"]:
    """Return the criterion at each row of `smoother.h`, or the part that `rows` contribute."""
    algorithm = algorithm or choose_algorithm(sample.size, smoother, sample.marks.is_iid)
    scored_rows = jnp.arange(sample.size, dtype=jnp.int32) if rows is None else rows
    sum_terms = _sum_terms if algorithm == "direct" else _sum_terms_forward

    def compute_score(h: Point) -> Array:
        score = sum_terms(algorithm, sample, smoother.replace(h=h), term_weights, scored_rows)
        conditions = [h[column] > 0 for column in smoother.continuous_columns] + [(h >= 0).all()]
        return jnp.where(jnp.stack(conditions).all(), score, jnp.nan)

    elements, count = len(scored_rows) * (8 if algorithm == "rank_sums" else 4), len(smoother.h)
    if count == 1:
        return compute_score(smoother.h[0])[None]
    is_serial = algorithm == "rank_sums" and get_parallel_loop_count(elements, count) == 1
    if algorithm == "direct" or is_serial:
        return lax.map(compute_score, smoother.h)
    return map_batches(compute_score, smoother.h, elements)
