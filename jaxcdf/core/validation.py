"""Argument checks, shared by every interface. Traced values pass unchecked."""

import difflib
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.numerics.arrays import invert_permutation
from jaxcdf.core.numerics.backend import asarray, is_traced, numpy_if_concrete, xp
from jaxcdf.core.numerics.types import AnyArray, Numbers, Points, RowIndices, RowMask

from .sample import Marks, Sample

Choice = TypeVar("Choice")
MAX_COLUMNS = 8


def suggest_choice(value: object, choices: Iterable[object]) -> str:
    """Return the end of an error message: the closest choice if there is one, then all choices."""
    names = [str(choice) for choice in choices]
    by_casefold = {name.casefold(): name for name in names}
    matches = difflib.get_close_matches(str(value).casefold(), by_casefold, n=1)
    hint = f"Did you mean {by_casefold[matches[0]]!r}? " if matches else ""
    listing = ", ".join(repr(name[:40]) for name in names[:20])
    return f"{hint}The choices are {listing}{', ...' * (len(names) > 20)}."


def check_choice(name: str, value: Choice, choices: Iterable[object]) -> Choice:
    choices = list(choices)
    if not isinstance(value, str | numbers.Integral) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. {suggest_choice(value, choices)}")
    return value


def check_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}; got {value!r}")
    return int(value)


def check_values(
    name: str, values: Numbers, predicate: Callable, rule: str, is_fraction: bool = False
) -> None:
    if is_traced(values):
        return
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be {rule}; got {values!r}") from None
    invalid = array[~predicate(array)]
    if invalid.size:
        first = invalid.flat[0]
        hint = f". Did you mean {first / 100:g}?" if is_fraction and 1 < first < 100 else ""
        raise ValueError(f"{name} must be {rule}; got {first:g}{hint}")


def check_condition(condition: Any, message: str) -> None:
    if not is_traced(condition) and not condition:
        raise ValueError(message)


def check_finite(name: str, values: Numbers) -> None:
    check_values(name, values, np.isfinite, "finite")


def check_scalar(name: str, value: Any) -> Any:
    check_finite(name, value)
    if np.ndim(value):
        raise ValueError(f"{name} must be one number; got shape {np.shape(value)}")
    return value


def check_positive(name: str, values: Numbers) -> None:
    check_values(name, values, lambda a: np.isfinite(a) & (a > 0), "positive and finite")


def check_probability(name: str, values: Numbers) -> None:
    check_values(name, values, lambda a: (a > 0) & (a < 1), "strictly between 0 and 1", True)


def read_bounds(bounds: Any, y: AnyArray) -> tuple[float, float]:
    """None stands for no bound at that end."""
    try:
        pairs = zip(bounds, (-np.inf, np.inf), strict=True)
        lower, upper = (default if bound is None else float(bound) for bound, default in pairs)
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be two fixed numbers, or None; got {bounds!r}") from None
    if not lower < upper:
        raise ValueError(f"bounds must increase; got {bounds!r}")
    if not is_traced(y) and (count := np.count_nonzero((y < lower) | (y > upper))):
        raise ValueError(
            f"y has {count:,} values outside bounds={bounds!r}; its range is {np.min(y):g} to "
            f"{np.max(y):g}"
        )
    return lower, upper


def check_trim(trim: Numbers) -> None:
    check_values("trim", trim, lambda a: (a >= 0) & (a < 0.5), "at least 0 and below 0.5", True)


def check_sample_weight(weights: AnyArray) -> None:
    rule = "finite and not negative"
    check_values("sample_weight", weights, lambda a: np.isfinite(a) & (a >= 0), rule)
    check_condition(weights.any(), "sample_weight is zero for every row")


def check_row_count(name: str, values: AnyArray, row_count: int) -> None:
    if values.shape != (row_count,):
        raise ValueError(f"{name} has shape {values.shape}, but x has {row_count} rows")


def count_rows(sample: Sample) -> int:
    """Return the number of valid rows for a limit check, or of all rows if that is traced."""
    return sample.size if is_traced(sample) else int(sample.n)


def check_column_count(count: int, maximum: int = MAX_COLUMNS) -> None:
    if not 1 <= count <= maximum:
        raise ValueError(f"x has {count} columns; the limit is {maximum}, and the minimum is 1")


class UnsupportedTableError(ValueError):
    """The default estimator fits this table, but a method that is built on windows cannot."""


def check_kernel_sample(sample: Sample, subject: str) -> None:
    if len(sample.x) > MAX_COLUMNS:
        raise UnsupportedTableError(
            f"{subject} is limited to {MAX_COLUMNS} columns, but x has {len(sample.x)}"
        )
    if count_rows(sample) < 2 < sample.size:
        raise UnsupportedTableError(
            f"{subject} needs at least 2 rows of positive weight with no missing covariate; "
            f"got {sample.n}"
        )


def read_periods(periods: Sequence[Any], kinds: tuple[str, ...]) -> tuple[float, ...]:
    """Return a period or zero for each column, or nothing if every entry is None."""
    if len(periods) != len(kinds):
        raise ValueError(f"period has {len(periods)} entries, but x has {len(kinds)} columns")
    for period, kind in zip(periods, kinds, strict=True):
        if period is not None:
            check_condition(not is_traced(period), "period must be fixed, and cannot be traced")
            check_positive("period", check_scalar("period", period))
            check_condition(
                kind == "continuous", "period needs a continuous column, not a category"
            )
    lengths = tuple(0.0 if period is None else float(period) for period in periods)
    return lengths if any(lengths) else ()


def check_bandwidths(name: str, h: AnyArray, kinds: tuple[str, ...], is_censored: bool) -> None:
    """Check a last axis of columns. An infinite bandwidth drops its column.

    With a single column that is valid only for censored rows, where it gives Kaplan-Meier.
    """
    for column, kind in enumerate(kinds):
        values = h[..., column]
        if kinds == ("continuous",) and not is_censored:
            check_positive(name, values)
        elif kind == "continuous":
            check_values(name, values, lambda a: a > 0, "positive")
        else:
            check_values(name, values, lambda a: (a >= 0) & (a <= 1), "in [0, 1] for a category")


def _check_float32_resolution(name: str, column: np.ndarray, remedy: str) -> None:
    """Reject distinct values that float32 merges, other than at random in a large sample."""
    distinct = np.unique(column)
    rounded_count = len(np.unique(distinct.astype(np.float32)))
    if rounded_count == len(distinct):
        return
    low, high = np.quantile(distinct.astype(float), [0.25, 0.75])
    is_coarse = np.spacing(np.float32(max(abs(low), abs(high)))) > 1e-5 * (high - low)
    if is_coarse or rounded_count < 0.9 * len(distinct):
        raise ValueError(
            f"Distinct values of {name} collapse in float32. Subtract an offset from them, or "
            f"{remedy}."
        )


def check_broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape to which the named shapes broadcast."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        description = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"{description}, which do not broadcast together") from None


@numpy_if_concrete
def broadcast_pairs(
    points: Points, point_shape: tuple[int, ...], responses: AnyArray
) -> tuple[Points, Array]:
    """Broadcast points of `point_shape` against responses, and flatten both."""
    shape, column_count = np.broadcast_shapes(point_shape, responses.shape), points.shape[1]
    points = xp.broadcast_to(points.reshape(*point_shape, column_count), (*shape, column_count))
    return points.reshape(-1, column_count), xp.broadcast_to(responses, shape).ravel()


def get_narrowest_float(*dtypes: np.dtype) -> np.dtype:
    """Return the least precise floating type among `dtypes`, or float64 if there is none."""
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return max([*floats, np.dtype(float)], key=lambda dtype: float(jnp.finfo(dtype).eps))


@numpy_if_concrete
def snap_thresholds(t: AnyArray, sorted_y: AnyArray, *, precision: np.dtype) -> AnyArray:
    """Move each t onto the greatest response that equals it at `precision`, if there is one.

    float32(0.1) is above 0.1 and float32(0.7) is below 0.7, so either side could lose an atom.
    """
    if precision.itemsize >= sorted_y.dtype.itemsize:
        return t
    sorted_y = xp.asarray(sorted_y)
    rounded_y, rounded_t = (xp.asarray(a).astype(precision).astype(t.dtype) for a in (sorted_y, t))
    index = xp.searchsorted(rounded_y, rounded_t, side="right") - 1
    return xp.where((rounded_y[index] == rounded_t) & xp.isfinite(rounded_t), sorted_y[index], t)


def _encode_clusters(labels: Any, valid_mask: RowMask) -> Any:
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=len(labels))[1].astype("int32")
    check_condition(~((labels != labels) & valid_mask).any(), "cluster has a missing label")
    if labels.dtype.kind == "O":  # objects are hashable, but may not be comparable
        codes: dict[object, int] = {}
        return np.array([codes.setdefault(label, len(codes)) for label in labels], "int32")
    return np.unique(labels, return_inverse=True)[1].astype("int32")


def _encode_events(event: Any, valid_mask: RowMask) -> RowMask | None:
    is_concrete, event_mask = not is_traced(event, valid_mask), event != 0
    values = event[valid_mask] if is_concrete else event
    check_values("event", values, lambda a: (a == 0) | (a == 1), "1 for an event, or 0 if censored")
    if is_concrete and not values.any():
        raise ValueError(f"event is 0 in every row, so all {len(values):,} rows are censored")
    return None if is_concrete and values.all() else event_mask


def get_unweighted_rows(sample: Sample, consumer: str) -> RowIndices:
    """Return the valid rows in the order of the input, for a `consumer` that takes no weights."""
    rows = invert_permutation(sample.row)
    if is_traced(sample):
        return rows
    rows = rows[sample.weight[rows] > 0]
    message = f"{consumer} cannot be given the fit's sample_weight"
    check_condition(np.ptp(sample.weight[rows]) <= 1e-8, message)
    return rows


def read_marks(weights: Any, cluster: Any, serial: object, event: Any) -> Marks:
    """Validate and encode those keywords. `event` is dropped if no row is censored."""
    if not isinstance(serial, bool | np.bool_):
        raise ValueError(f"serial must be True or False; got {serial!r}")
    if serial and cluster is not None:
        raise ValueError(
            "Give cluster or serial, not both. A cluster's rows may depend on each other in any "
            "way, over time too. If clusters are periods that persist, use serial alone."
        )
    if cluster is not None:
        check_row_count("cluster", asarray(cluster), len(weights))
        cluster = _encode_clusters(asarray(cluster), weights > 0)
    if event is not None:
        check_row_count("event", asarray(event), len(weights))
        event = _encode_events(asarray(event), weights > 0)
    time = asarray(np.arange(len(weights), dtype="int32")) if serial else None
    return Marks(cluster, event, time)


@numpy_if_concrete
def fill_missing(x: Any, valid_mask: RowMask) -> tuple[Any, Any]:
    """Replace NaN by its column's minimum, and return a mask of those entries if there are any.

    One traced column has no such mask, which would double the cost of compiling its fit.
    """
    if len(x) == 1 if is_traced(x) else not np.isnan(x).any():
        return x, None
    missing = xp.isnan(x)
    minima = xp.where(missing | ~valid_mask, xp.inf, x).min(axis=1, keepdims=True)
    return xp.where(missing, xp.where(minima < xp.inf, minima, 0), x), missing.T


def read_rows(
    x: Any,
    y: Any,
    weight: Any,
    cluster: Any,
    serial: object,
    event: Any,
    dtype: np.dtype,
    names: Sequence[str],
    precision_remedy: str,
    takes_missing: bool,
) -> tuple[Any, Any, Any, Marks]:
    """Validate rows and cast them for `make_sample`. `names` label x's columns, and then y."""
    check_row_count("y", y, x.shape[1])
    check_row_count("sample_weight", weight, x.shape[1])
    check_sample_weight(weight)
    x, missing = fill_missing(x, weight > 0) if takes_missing else (x, None)
    if not is_traced(weight):
        for name, values in zip(names, [*x, y], strict=True):
            if not is_traced(values):
                check_finite(name, values[weight > 0])
                if dtype == np.float32 and values.dtype != dtype:
                    _check_float32_resolution(name, values[weight > 0], precision_remedy)
        weight = weight / weight.max()
    x, y, weight = (array.astype(dtype) for array in (x, y, weight))
    return x, y, weight, read_marks(weight, cluster, serial, event)._replace(missing=missing)
