"""The rows as tests and contrasts read them: in independent groups, and given some columns."""

from collections.abc import Sequence

import numpy as np

from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.estimators.base import Estimator, Fitted
from jaxcdf.core.numerics.arrays import invert_permutation
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.types import Points, RowIndices
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.sample import Sample, replace_rows
from jaxcdf.core.smoothing.local_polynomial import Smoother
from jaxcdf.core.validation import fill_missing

from .config import INFERENCE

GROUP_COUNT = 512  # more clusters or rows are merged into these, which stay independent


def assign_groups(pipeline: Pipeline) -> RowIndices:
    """Return the unit that is resampled: a cluster, a block of time, or else a row."""
    sample, dependence = pipeline.all_rows, pipeline.tuning.dependence
    marks = sample.marks
    if marks.time is None or dependence is None:
        labels = invert_permutation(sample.x_order) if marks.cluster is None else marks.cluster
        return labels % GROUP_COUNT
    span = xp.where(sample.weight > 0, marks.time, 0).max() + 1
    count = span // (INFERENCE.lags_per_block * (dependence.max_lag + 1))
    count = xp.clip(count, INFERENCE.min_blocks, GROUP_COUNT)
    return xp.minimum(marks.time / span * count, count - 1).astype("int32")


def list_other_columns(form: Smoother, columns: Sequence[int]) -> list[int]:
    return [column for column in range(len(form.kinds)) if column not in columns]


def select_columns(sample: Sample, form: Smoother, columns: list[int]) -> tuple[Sample, Smoother]:
    """Return the sample with those columns alone, in the same order of rows."""
    x, missing = fill_missing(sample.recorded_x[np.array(columns)], sample.weight > 0)
    periods = tuple(form.periods[column] for column in columns) if form.periods else ()
    kinds = tuple(form.kinds[column] for column in columns)
    selected = sample._replace(x=x, marks=sample.marks._replace(missing=missing))
    return selected, Smoother(kinds=kinds, periods=periods if any(periods) else ())


def fit_columns(
    sample: Sample, form: Smoother, columns: list[int], estimator: Estimator
) -> tuple[Fitted, Points]:
    """Fit y on those columns. Also return each row's point, for its held-out estimate."""
    selected, form = select_columns(sample, form, columns)
    pipeline = Pipeline(replace_rows(selected), estimator, form, Rule())
    return pipeline.fitted_with_rows, selected.recorded_x.T
