"""One test for every null: the largest of several smooth statistics, under changes of sign."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.numerics.arrays import matmul, safe_divide, standardize
from jaxcdf.core.numerics.backend import numpy_if_concrete, xp
from jaxcdf.core.numerics.compilation import numpy_or_jit, numpy_or_jit_with
from jaxcdf.core.numerics.control_flow import map_batches
from jaxcdf.core.numerics.types import RowIndices
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.local_polynomial import Smoother
from jaxcdf.core.validation import check_choice, check_integer

from .config import INFERENCE
from .directions import make_components, make_directions
from .evidence import Evidence, collect_evidence, collect_family_evidence, collect_slope_evidence
from .family import Family, fit_family
from .rows import GROUP_COUNT, assign_groups, list_other_columns
from .scores import Levels, compute_levels_given

DEFAULT_RESAMPLES, MAX_TEST_RESAMPLES = 999, 100_000
_SLOPE_SIGNS = {"increasing": 1, "decreasing": -1}
HYPOTHESES = "no_effect", "linear", *_SLOPE_SIGNS


class Outcome(NamedTuple):
    statistic: Array
    pvalue: Array
    null_distribution: Float[Array, " resamples"]
    score_index: Array  # of the score that shows the departure
    residuals: Float[Array, "rows scores"]
    weight: Array  # zero for a row that lacks a tested column
    groups: RowIndices
    parameters: PyTree = None  # of a family


@numpy_if_concrete
def _unpack_signs(words: Array) -> Array:
    bits = (words >> np.arange(32, dtype="uint32")) & 1
    return 2 * bits.astype("int8").reshape(len(words), GROUP_COUNT) - 1


def _calibrate(
    evidence: Evidence, signs: Array, weight: Array, groups: RowIndices, slope_sign: int = 0
) -> Outcome:
    """Slopes of `slope_sign` are no evidence."""
    contributions, observed = evidence.sums
    direction_count, score_count = observed.shape
    flat = contributions.swapaxes(1, 2).reshape(-1, GROUP_COUNT)
    blocks = xp.asarray(evidence.blocks, flat.dtype)

    def sum_squares(totals: Array) -> Array:
        squares = xp.square(xp.minimum(slope_sign * totals, 0) if slope_sign else totals)
        return matmul(blocks, squares.reshape(direction_count, -1)).reshape(-1, *totals.shape[1:])

    def resample(signs: Array) -> Array:
        return sum_squares(matmul(flat, signs.astype(flat.dtype)))

    resampled = map_batches(resample, signs, GROUP_COUNT + len(flat))
    sums = xp.vstack([sum_squares(observed.ravel()), resampled])
    mean = resampled.mean(axis=0)
    # Wilson and Hilferty's cube root makes each sum about standard normal.
    variance = safe_divide(resampled.var(axis=0), 9 * mean**2)
    z = safe_divide(xp.cbrt(safe_divide(sums, mean)) - 1 + variance, xp.sqrt(variance))
    penalties = np.add.outer(np.sign(np.arange(len(blocks))), np.sign(np.arange(score_count)))
    is_informative = (variance > 1e-6) & (mean > xp.finfo(flat.dtype).eps ** 0.5)
    z = xp.where(is_informative, z - INFERENCE.penalty * penalties.ravel().astype(z.dtype), -xp.inf)
    maxima = xp.where(xp.isnan(flat).any(), np.nan, z.max(axis=1))
    pvalue = (maxima >= maxima[0] - 1e-5).mean(dtype=z.dtype)
    pvalue = xp.where(xp.isnan(maxima[0]), np.nan, pvalue)
    # The cube root compresses a large departure, so the sums themselves say which score has it.
    score_index = xp.argmax(sums[0] - mean) % score_count
    return Outcome(maxima[0], pvalue, maxima[1:], score_index, evidence.residuals, weight, groups)


def _exclude_missing(sample: Sample, columns: tuple[int, ...]) -> Sample:
    missing = sample.marks.missing
    is_present = True if missing is None else ~missing[:, np.array(columns)].any(axis=1)
    return sample._replace(weight=sample.weight * is_present)


@numpy_or_jit_with("hypothesis", "columns")
def _test_named_null(
    pipeline: Pipeline, signs: Array, *, hypothesis: str, columns: tuple[int, ...]
) -> Outcome:
    form, groups = pipeline.form, assign_groups(pipeline)
    others, sample = list_other_columns(form, columns), _exclude_missing(pipeline.sample, columns)
    components, weight = make_components(pipeline.sample, form, others), sample.weight
    allowed = xp.column_stack([xp.ones_like(weight), components])
    if hypothesis in _SLOPE_SIGNS:
        scores = compute_levels_given(pipeline, others).compute_scores(is_rising=True)
        evidence = collect_slope_evidence(scores, weight, allowed, sample.x[columns[0]], groups)
        return _calibrate(evidence, signs, weight, groups, _SLOPE_SIGNS[hypothesis])
    directions = make_directions(sample, form, columns, components)
    if hypothesis == "linear":
        # The slope of a single column may change with the others.
        varying = directions.interactions[:, : None if len(columns) == 1 else 0]
        allowed = xp.column_stack([allowed, directions.lines, varying])
        scores = standardize(sample.y, weight)[:, None]
    else:
        scores = compute_levels_given(pipeline, others).compute_scores()
    evidence = collect_evidence(scores, weight, allowed, directions, groups)
    return _calibrate(evidence, signs, weight, groups)


@numpy_or_jit
def _test_family(
    pipeline: Pipeline, sample: Sample, levels: Levels, gradients: Array, signs: Array
) -> Outcome:
    form, groups, weight = pipeline.form, assign_groups(pipeline), sample.weight
    directions = make_directions(sample, form, tuple(range(len(form.kinds))), gradients[:, :0])
    scores = levels.censor(sample).compute_scores()
    evidence = collect_family_evidence(scores, weight, gradients, directions, groups)
    return _calibrate(evidence, signs, weight, groups)


def select_tested_columns(
    pipeline: Pipeline, hypothesis: str | Family, column: int | None
) -> tuple[int, ...]:
    """Reject a combination that has no test."""
    form, everything = pipeline.form, tuple(range(len(pipeline.form.kinds)))
    if isinstance(hypothesis, Family):
        if column is not None:
            raise ValueError("A family is tested along every column, so column must be None")
        return everything
    if callable(hypothesis):
        raise ValueError("A parametric null is given as core.Family(cdf, initial)")
    if check_choice("hypothesis", hypothesis, HYPOTHESES) == "no_effect":
        return everything if column is None else (column,)
    if pipeline.sample.marks.event is not None:
        raise ValueError(
            f'Censored rows have no test of {hypothesis!r}; use "no_effect" or a family'
        )
    if hypothesis in _SLOPE_SIGNS and column is None and len(everything) > 1:
        raise ValueError(f"With several covariates, the test of {hypothesis!r} needs a column")
    ordered = tuple(np.flatnonzero(~form.unordered_mask & ~form.circular_mask).tolist())
    columns = ordered if column is None else (column,)
    if not columns or columns[0] not in ordered:
        raise ValueError(
            f"The test of {hypothesis!r} needs a column of numbers or of ordered categories, "
            "without a period"
        )
    return columns


def run_test(
    pipeline: Pipeline, hypothesis: str | Family, column: int | None, key: Array, resamples: int
) -> Outcome:
    columns = select_tested_columns(pipeline, hypothesis, column)
    if check_integer("resamples", resamples, 19) > MAX_TEST_RESAMPLES:
        raise ValueError(f"resamples must be at most {MAX_TEST_RESAMPLES:,}; got {resamples:,}")
    # Unpacked bits take a tenth of the time of `jax.random.rademacher`.
    signs = _unpack_signs(jax.random.bits(key, (resamples, GROUP_COUNT // 32, 1), "uint32"))
    # The null has its own fit, so the compiled program need not depend on this one.
    pipeline = Pipeline(
        pipeline.all_rows,
        pipeline.estimator if type(pipeline.estimator) is Auto else Auto(),
        Smoother(kinds=pipeline.form.kinds, periods=pipeline.form.periods),
        Rule(),
        {"dependence": pipeline.tuning.dependence},
    )
    if not isinstance(hypothesis, Family):
        return _test_named_null(pipeline, signs, hypothesis=hypothesis, columns=columns)
    sample = _exclude_missing(pipeline.sample, columns)
    parameters, levels, gradients = fit_family(hypothesis, sample)
    return _test_family(pipeline, sample, levels, gradients, signs)._replace(parameters=parameters)
