"""`jaxcdf.fit`: from a user's columns to a fitted conditional distribution."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxcdf.core.cross_validation.criterion import DEFAULT_TRIM
from jaxcdf.core.cross_validation.refinement import Optimizer
from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.estimators.auto.config import SupportConfig
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.estimators.base import Estimator
from jaxcdf.core.estimators.local_polynomial import GuardedPolynomial, LocalPolynomial
from jaxcdf.core.numerics.types import is_custom
from jaxcdf.core.pipeline import Pipeline, as_estimator, state_support
from jaxcdf.core.results import Status
from jaxcdf.core.sample import wrap_sample
from jaxcdf.core.smoothing.kernels import KernelLike
from jaxcdf.core.smoothing.local_polynomial import make_smoother
from jaxcdf.core.validation import check_choice, check_column_count, check_trim, read_rows
from jaxcdf.diagnostics import BandwidthWarning, MissingDataWarning, show_elapsed_time, warn
from jaxcdf.inputs.columns import (
    Column,
    ColumnLike,
    Table,
    get_column_names,
    read_column,
    select_column,
)
from jaxcdf.inputs.covariates import Covariates, read_covariates
from jaxcdf.inputs.scales import Continuous

from .cross_validation import BOUNDARY_MESSAGES
from .data_checks import (
    detect_serial_correlation,
    find_date_column,
    set_time_order,
    warn_if_duplicated,
    warn_if_negative,
)
from .dataset import Dataset
from .docstrings import frontend_function
from .execution import MAX_ROWS, call_core, make_padded_sample
from .fit import Fit

MIN_ROWS = 3
_PAIRS_PER_ROW = 1000  # about what a row costs the default estimator
_BOUNDARY_CAUSES = {
    Status.AT_LOWER_END: "Y varies quickly with x, or rows that share an x are alike.",
    Status.AT_UPPER_END: "One polynomial over all x fits best; y may not depend on x.",
}


def _read_vector(source: ColumnLike, data: Table, argument: str, row_count: int) -> Column:
    is_name = isinstance(source, str) or (isinstance(source, int) and get_column_names(data))
    if argument == "cluster" and isinstance(source, list | tuple):
        source = np.fromiter(source, object)  # a label may be a tuple itself
    column = select_column(data, source, argument) if is_name else read_column(source, argument)
    if column.values.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{argument} has shape {column.values.shape}, but x has length {row_count}"
        )
    if column.values.dtype.kind in "mM" and argument != "cluster":
        raise ValueError(f"{argument} must hold numbers; convert its times to a unit such as days")
    return column._replace(values=column.values.ravel(), missing=column.missing.ravel())


def _encode_covariates(
    columns: list[Column],
    is_vector: bool,
    mask: np.ndarray,
    estimator: Estimator,
    period: ColumnLike,
) -> tuple[Covariates, np.ndarray]:
    covariates = Covariates.from_columns(columns, is_vector, mask)
    covariates = covariates if period is None else covariates.with_periods(period)
    pairs = zip(covariates.axes, columns, strict=True)
    encoded = np.stack(
        [a.encode(c._replace(missing=c.missing | ~mask), "x")[mask] for a, c in pairs]
    )
    (covariates.check_variation if estimator.takes_missing else covariates.check_rank)(encoded)
    return dataclasses.replace(covariates, accepts_unseen=estimator.takes_missing), encoded


def _read_dataset(
    x: ColumnLike,
    y: ColumnLike,
    data: Table,
    serial: object,
    dtype: str,
    estimator: Estimator,
    period: ColumnLike,
    **sources: ColumnLike,
) -> Dataset:
    """`sources` has `sample_weight`, `cluster` and `event`. Unusable rows are dropped."""
    columns, is_vector = read_covariates(x, data)
    check_column_count(len(columns), estimator.most_columns)
    row_count = len(columns[0].values)
    if row_count > MAX_ROWS:
        raise ValueError(f"x has {row_count:,} rows; the limit is {MAX_ROWS:,}")
    if any(column.values.shape != (row_count,) for column in columns):
        raise ValueError("x has columns of different lengths")
    response, weight = _read_vector(y, data, "y", row_count), np.ones(row_count)
    extras = {k: _read_vector(v, data, k, row_count) for k, v in sources.items() if v is not None}
    if "sample_weight" in extras:
        weight = Continuous("sample_weight").encode(extras["sample_weight"], "sample_weight")
    required = [response, *extras.values(), *([] if estimator.takes_missing else columns)]
    missing = np.any([column.missing for column in required], axis=0)
    mask = ~missing & (weight != 0)
    if (count := (mask & ~np.all([column.missing for column in columns], axis=0)).sum()) < MIN_ROWS:
        raise ValueError(
            f"x and y need at least {MIN_ROWS} complete rows of positive sample_weight; got {count}"
        )
    covariates, encoded = _encode_covariates(columns, is_vector, mask, estimator, period)
    y_axis = Continuous.from_column(response, mask, "y")
    cluster, event = extras["cluster"].values[mask] if "cluster" in extras else None, None
    if "event" in extras:
        event = Continuous("event").encode(extras["event"]._replace(levels=None), "event")[mask]
    arrays = encoded, y_axis.encode(response, "y")[mask], weight[mask]
    marks = cluster, False if serial is None else serial, event
    names = [repr(axis.name) for axis in (*covariates.axes, y_axis)]
    rows = read_rows(
        *arrays, *marks, np.dtype(dtype), names, "leave dtype at float64", estimator.takes_missing
    )
    sample = make_padded_sample(*rows)._replace(response_unit=1 / y_axis.scale)
    if serial and (date_column := find_date_column(covariates)) is not None:
        sample = set_time_order(sample, date_column)
    elif serial is None and cluster is None:
        sample = call_core(detect_serial_correlation, sample, covariates)
    sample = wrap_sample(sample, covariates.periods)
    return Dataset(sample, covariates, y_axis, mask, int(missing.sum()))


def _read_rule(
    data: Dataset, bandwidth: ColumnLike, trim: float, refine: Any, has_event: bool
) -> Rule:
    check_trim(trim)
    is_optimizer = hasattr(refine, "update")
    if not is_optimizer and refine not in (True, False, None):
        raise ValueError(f"refine must be True, False or an optax optimiser; got {refine!r}")
    rule = Rule(trim=trim, refine=bool(refine), optimizer=refine if is_optimizer else None)
    if bandwidth is None or isinstance(bandwidth, str):
        check_choice("bandwidth", "cv" if bandwidth is None else bandwidth, ["cv"])
        return rule
    grid, is_grid = data.covariates.encode_bandwidths(bandwidth, has_event)
    grid = data.sample.cast(grid)
    return rule.replace(grid=grid) if is_grid or refine else Rule(h=grid[0])


def _check_selection(pipeline: Pipeline) -> None:
    selection = pipeline.stages.get("selection")
    status = Status(int(selection.status)) if selection else Status.OK
    if status is Status.NOT_FINITE:
        raise ValueError("No bandwidth has a finite score: check the range of x and the weights")
    if pipeline.rule.grid is None and status in BOUNDARY_MESSAGES:
        warn(f"{BOUNDARY_MESSAGES[status]} {_BOUNDARY_CAUSES[status]}", BandwidthWarning)


def choose_estimator_name(*kernel_options: object) -> str:
    """Return the paper's estimator if any of its options is set, and otherwise the default."""
    return Auto.name if all(option is None for option in kernel_options) else LocalPolynomial.name


@frontend_function
def fit(
    x: ColumnLike,
    y: ColumnLike,
    *,
    data: Table = None,
    bandwidth: ColumnLike = None,
    refine: "bool | Optimizer" = None,
    trim: float | None = None,
    degree: int | None = None,
    kernel: KernelLike | None = None,
    sample_weight: ColumnLike = None,
    neighbours: int | None = None,
    estimator: str | Estimator | None = None,
    cluster: ColumnLike = None,
    serial: bool | None = None,
    event: ColumnLike = None,
    bounds: tuple[float | None, float | None] | None = None,
    discrete: bool | None = None,
    period: ColumnLike = None,
    dtype: DTypeLike = "float64",
) -> Fit:
    """Estimate the distribution of y given x.

    Columns may be arrays, lists or series, and are matched by position, never by index. The default
    estimator takes a missing covariate as a value of its own. Any other missing value drops its
    row, with a `MissingDataWarning`. Setting `bandwidth`, `trim`, `degree`, `kernel` or
    `neighbours`, or turning on `refine`, selects the paper's estimator.

    Parameters
    ----------
    x : array-like, frame, str or list of str
        The covariate, or up to 200 of them; the paper's estimator takes eight. Numbers, dates and
        durations are continuous, and text, booleans and categoricals are categories.
    y : array-like or str
        The responses, which are numbers.
    data : table or dict, optional
        A pandas, polars or pyarrow table. The columns may then be given by name.
    bandwidth : "cv", float or array-like, optional
        The paper's bandwidth in the units of x, or a grid to search. By default it is cross-
        validated.
    refine : bool or optax.GradientTransformation, optional
        Whether to descend from the grid's minimum, or the optimiser to do it with.
    trim : float, optional
        The fraction of rows at each end of x that the criterion does not score, 0.025 by default.
    degree : {0, 1, 2}, optional
        The degree of the local polynomial, 1 by default.
    kernel : str or callable, optional
        "epanechnikov" (the default), "biweight", "triweight", "triangular", "tricube", "uniform",
        "gaussian", or a function of u in JAX or through `on_host`.
    sample_weight : array-like or str, optional
        Sampling weights. Their scale does not matter, and a row of weight zero is absent.
    neighbours : int, optional
        Widen each window until it holds this many rows.
    estimator : str or core.Estimator, optional
        "auto" (the default), "local_polynomial" (the paper's), "adjusted_nw" or "preadjusted".
    cluster : array-like or str, optional
        Labels. Rows with the same label may be dependent.
    serial : bool, optional
        Whether the rows are in time order and their noise may persist. By default that is tested
        for where x is time or evenly spaced.
    event : array-like or str, optional
        False or 0 where y is censored on the right.
    bounds : (float or None, float or None), optional
        The limits of y for the default estimator, with None for no limit at that end.
    discrete : bool, optional
        Whether the default estimator describes the recorded values of y, or a continuous
        variable that was rounded to them. Both options are inferred unless given.
    period : float, duration or dict, optional
        The period of a circular covariate, such as 24 for the hour; for several covariates, a dict
        by name. For dates, a number is a count of days.
    dtype : {"float64", "float32"}
        The precision of the rows, and of what is compiled for the device. JAX's own configuration
        is left as it is.

    Returns
    -------
    Fit
        The fitted distribution, with its quantiles, bands and charts.

    References
    ----------
    {paper}

    Examples
    --------
    {engel}
    >>> fit.quantile([500, 1000], 0.5).round()
    array([351., 649.])
    """
    if estimator is None:
        kernel_options = bandwidth, refine or None, trim, degree, kernel, neighbours
        estimator = choose_estimator_name(*kernel_options)
    is_paper = estimator == LocalPolynomial.name
    estimator = GuardedPolynomial() if is_paper else as_estimator(estimator)
    dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    check_choice("dtype", dtype, ("float64", "float32"))
    extras = {"sample_weight": sample_weight, "cluster": cluster, "event": event}
    rows = _read_dataset(x, y, data, serial, dtype, estimator, period, **extras)
    if bounds is not None and rows.y_axis.origin:
        raise ValueError("bounds needs y as numbers below 2**53; convert it to floats")
    estimator = state_support(estimator, rows.get_rows()[1] * rows.y_axis.scale, bounds, discrete)
    if is_custom(estimator):  # its fields are in the user's units, as they are in the core
        rows = rows.remove_scaling()
    form = make_smoother(
        rows.covariates.kinds,
        degree,
        kernel,
        neighbours,
        estimator.most_columns,
        rows.covariates.periods,
    )
    trim = DEFAULT_TRIM if trim is None else trim
    rule = _read_rule(rows, bandwidth, trim, refine, event is not None)
    if rows.dropped:
        count = f"{rows.dropped:,} of {len(rows.used_mask):,}"
        warn(f"Dropped {count} rows with a missing value.", MissingDataWarning)
    warn_if_duplicated(rows)
    if event is not None:
        warn_if_negative(rows)
    cost = 0 if isinstance(estimator, LocalPolynomial) else rows.n * _PAIRS_PER_ROW
    with show_elapsed_time("Fitting", cost):
        pipeline = call_core(Pipeline.run, Pipeline(rows.sample, estimator, form, rule))
    _check_selection(pipeline)
    if discrete and not pipeline.fitted.is_stepped:
        raise ValueError(
            f"discrete=True needs evenly spaced values of y, or at most {SupportConfig.max_atoms} "
            f"distinct ones; got {len(np.unique(rows.get_rows()[1])):,}"
        )
    return Fit(rows, pipeline)
