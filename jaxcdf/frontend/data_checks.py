"""Checks of a fit's rows: serial correlation, duplicates and negative durations."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxcdf.core.dependence.correlation import compute_serial_z, estimate_dependence
from jaxcdf.core.dependence.signal import compress_response, find_signal
from jaxcdf.core.numerics.arrays import hash_integers
from jaxcdf.core.numerics.backend import asarray, call_in_numpy
from jaxcdf.core.sample import Sample, make_sample
from jaxcdf.diagnostics import DuplicateRowsWarning, NegativeDurationWarning, warn
from jaxcdf.inputs.covariates import Covariates
from jaxcdf.inputs.scales import Continuous

from .dataset import Dataset


@dataclasses.dataclass(frozen=True)
class DataCheckConfig:
    # Pairs of a block length and the z above which the blocks' means are serially correlated. Long
    # blocks show a weak long-range correlation. Under 1% of iid samples exceed one of these.
    serial_thresholds: tuple[tuple[int, float], ...] = ((1, 2.9), (4, 3.4), (16, 3.4))
    min_blocks: int = 40
    max_tested_rows: int = 2**16  # they detect a correlation of 0.02 in a fraction of a second
    min_regular_fraction: float = 0.7  # of the steps of x that equal the median, as on working days
    min_roughness: float = 0.3  # third over first differences: 3.2 for white noise, 0 for a curve
    min_remainder: float = 0.02  # of the first differences, after the cycles are removed
    min_duplicate_fraction: float = 0.03  # fewer change no band by 2%, and most surveys have some
    min_duplicate_values: int = 3  # of y; with fewer, the repeats are an atom
    max_negative_fraction: float = 0.2  # of distinct y; with more, y has another scale, such as log


DATA_CHECKS = DataCheckConfig()


def _is_regular(values: np.ndarray) -> bool:
    median = np.median(values)
    return bool(np.mean(abs(values - median) < median / 10) >= DATA_CHECKS.min_regular_fraction)


def _is_evenly_spaced(x: np.ndarray) -> bool:
    """Several series may share the same steps."""
    values, counts = np.unique(x, return_counts=True)
    return len(values) > 1 and _is_regular(np.diff(values)) and _is_regular(counts)


def _get_present_x(sample: Sample) -> np.ndarray:
    """Return the first column in order. Its missing values are placeholders at the start."""
    missing = sample.marks.missing
    return np.asarray(sample.sorted_x)[
        0 if missing is None else missing[: sample.n, 0].sum() : sample.n
    ]


def find_date_column(covariates: Covariates) -> int | None:
    dated = (isinstance(axis, Continuous) and axis.is_temporal for axis in covariates.axes)
    return next((column for column, is_dated in enumerate(dated) if is_dated), None)


def set_time_order(sample: Sample, column: int) -> Sample:
    """Return the sample with the ranks of that column's distinct values as its time."""
    values = np.asarray(sample.x[column])
    time = asarray(np.searchsorted(np.unique(values[: sample.n]), values).astype("int32"))
    return sample._replace(marks=sample.marks._replace(time=time))


def _has_noise(sample: Sample, order: np.ndarray) -> bool:
    """Without noise, the residuals of a curve or of a cycle are only bias."""

    def measure_differences(values: Any, degree: int) -> float:
        return np.quantile(abs(np.diff(values[order], degree)), 0.75)

    y, signal = call_in_numpy(lambda rows: (compress_response(rows), find_signal(rows)), sample)
    first, third = (measure_differences(sample.y, degree) for degree in (1, 3))
    remainder, total = (measure_differences(values, 1) for values in (y - signal.values, y))
    is_rough = third > DATA_CHECKS.min_roughness * first
    return bool(is_rough and remainder > DATA_CHECKS.min_remainder * total)


def has_serial_correlation(sample: Any) -> bool:
    """Test the noise of a sample that has `marks.time`, or of its central rows if it is long."""
    time, size = sample.marks.time[: sample.n], DATA_CHECKS.max_tested_rows
    order = np.lexsort((hash_integers(np.arange(len(time))), time))
    if len(order) > size:
        rows = order[(len(order) - size) // 2 :][:size]
        marks = jax.tree.map(lambda column: column[rows], sample.marks)
        marks = marks._replace(time=marks.time - marks.time[0])
        sample = make_sample(sample.x[:, rows], sample.y[rows], sample.weight[rows], marks)
        return has_serial_correlation(sample)
    series = np.bincount(time, estimate_dependence(sample)[1][: sample.n]) / np.sqrt(
        np.bincount(time)
    )
    for length, threshold in DATA_CHECKS.serial_thresholds:
        means = series[: len(series) // length * length].reshape(-1, length).mean(axis=1)
        is_testable = len(means) >= DATA_CHECKS.min_blocks
        if is_testable and call_in_numpy(compute_serial_z, means, np.ones(len(means))) > threshold:
            return _has_noise(sample, order)
    return False


def detect_serial_correlation(sample: Sample, covariates: Covariates) -> Sample:
    """Set `marks.time` if x is time or evenly spaced, and the noise is serially correlated."""
    column = find_date_column(covariates)
    if sample.n < DATA_CHECKS.min_blocks:
        return sample
    if column is None and covariates.kinds == ("continuous",):
        column = 0 if _is_evenly_spaced(_get_present_x(sample)) else None
    if column is None:
        return sample
    ordered = set_time_order(sample, column)
    return ordered if has_serial_correlation(ordered) else sample


def _count_equal_pairs(labels: np.ndarray) -> float:
    counts = np.unique(labels, return_counts=True)[1]
    return float(counts @ (counts - 1) / 2)


def _estimate_expected_duplicates(x: np.ndarray, y: np.ndarray) -> float:
    """The expected pairs of equal rows, from how often y is equal at different values of x."""
    group = np.unique(x if x.shape[1] > 1 else x[:, 0], return_inverse=True, axis=0)[1].ravel()
    value, rows = np.unique(y, return_inverse=True)[1], len(y)
    same_x, equal = _count_equal_pairs(group), _count_equal_pairs(group * rows + value)
    overall_rate = (_count_equal_pairs(value) - equal) / max(rows * (rows - 1) / 2 - same_x, 1)
    merged = [(group + shift) // 2 for shift in (0, 1)]  # each x with the one on either side
    adjacent_count = sum(_count_equal_pairs(both * rows + value) - equal for both in merged)
    adjacent_pairs = sum(_count_equal_pairs(both) - same_x for both in merged)
    return same_x * max(overall_rate, adjacent_count / max(adjacent_pairs, 1))


def warn_if_duplicated(data: Dataset) -> None:
    x, y = data.get_rows()  # in which equal rows are neighbours
    x = np.nan_to_num(x, nan=np.inf)
    repeats = np.r_[False, (y[1:] == y[:-1]) & (x[1:] == x[:-1]).all(axis=1)]
    if (cluster := data.sample.marks.cluster) is not None:  # whose rows may well be the same
        repeats[1:] &= np.diff(cluster[: data.n]) != 0
    if (
        repeats.mean() < DATA_CHECKS.min_duplicate_fraction
        or len(np.unique(y[repeats])) < DATA_CHECKS.min_duplicate_values
    ):
        return
    expected = _estimate_expected_duplicates(x, y)
    if _count_equal_pairs(np.cumsum(~repeats)) > 1.5 * expected + 4 * np.sqrt(expected):
        position = np.flatnonzero(data.used_mask)[np.asarray(data.sample.row)[: data.n]]
        copy = np.flatnonzero(repeats)[position[repeats].argmin()]
        warn(
            f"{repeats.sum():,} of {data.n:,} rows are exact duplicates of others, as row "
            f"{position[copy]} is of row {position[copy - 1]} (counting from 0). If they are "
            "copies, drop them: they narrow the bands, and the paper's bandwidth too.",
            DuplicateRowsWarning,
        )


def warn_if_negative(data: Dataset) -> None:
    y = data.y_axis.decode(data.get_rows()[1])
    if 0 < np.mean(np.unique(y) < 0) <= DATA_CHECKS.max_negative_fraction:
        row = np.nanargmin(data.to_input_order(y))
        warn(
            f"event is given, but {data.y_axis.name} is negative in {np.sum(y < 0):,} of "
            f"{data.n:,} rows; the minimum is {y[0]:g}, in row {row} (counting from 0). If these "
            "are durations, correct or drop those rows: they count as times before the start.",
            NegativeDurationWarning,
        )
