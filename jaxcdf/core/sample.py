"""The data, sorted once into the form that every estimator reads."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxcdf.core.numerics.arrays import (
    hash_integers,
    invert_permutation,
    lexsort,
    safe_divide,
    take,
)
from jaxcdf.core.numerics.backend import asarray, numpy_if_concrete, xp
from jaxcdf.core.numerics.control_flow import tree_take
from jaxcdf.core.numerics.types import Point, RowIndices, RowMask, RowValues, Scalar


class Marks(NamedTuple):
    """The optional columns of a `Sample`, in the order of its rows. An absent one is None.

    Attributes
    ----------
    cluster : array of shape (rows,)
        Integer codes below the number of rows.
    event : array of shape (rows,)
        False where y is censored on the right.
    time : array of shape (rows,)
        The rank in time, if the noise may be serially correlated. Rows of one date share it.
    horizon : array of shape (rows,)
        The threshold below which the criterion scores a censored fit.
    missing : array of shape (rows, columns)
        True where a covariate is missing, and `Sample.x` holds a placeholder.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.Marks().is_iid
    True
    """

    cluster: RowIndices | None = None
    event: RowMask | None = None
    time: RowIndices | None = None
    horizon: RowValues | None = None
    missing: Bool[Array, "rows columns"] | None = None

    @property
    def group(self) -> RowIndices | None:
        """The label that dependent rows share, or nearly share."""
        return self.time if self.cluster is None else self.cluster

    @property
    def is_iid(self) -> bool:
        """Whether the rows are independent and uncensored."""
        return self.group is None and self.event is None


class Sample(NamedTuple):
    """The rows that an `Estimator` is given, in order of y. Padding has weight zero.

    Attributes
    ----------
    x : array of shape (columns, rows)
        The covariates.
    y, weight : array of shape (rows,)
        The responses, and the sample weights, whose mean over the `n` valid rows is one.
    n : integer array
        The number of rows of positive weight. `size` also counts the others.
    row : array of shape (rows,)
        The index of each row in the input.
    marks : Marks
        Any clusters, events and times.

    Examples
    --------
    >>> from jaxcdf import core
    >>> sample = core.fit([1.0, 2.0, 3.0], [6.0, 4.0, 5.0], 1.5).pipeline.sample
    >>> sample.y.tolist(), sample.row.tolist()
    ([4.0, 5.0, 6.0], [1, 2, 0])
    """

    x: Float[Array, "columns rows"]
    y: RowValues
    weight: RowValues
    n: Int[Array, ""]
    valid_indices: RowIndices  # padded with the last of them
    row: RowIndices
    tie_end: RowIndices  # the last row with the same y
    tie_weight: RowValues  # at such a last row, the weight of its run of ties; elsewhere zero
    upper_tail: RowValues  # the fraction of the weight with y at least as large
    empty_window_error: RowValues  # the row's term in the criterion if its window is empty
    x_order: RowIndices  # sorts the first column, with invalid rows last
    sorted_x: RowValues  # the first column in that order, infinite at invalid rows
    distinct_x: RowValues  # its distinct values, padded with infinity
    nearest_x: RowValues  # the first column at each row's nearest neighbour
    marks: Marks
    response_unit: Scalar = 1.0  # the user's 1 on the scale of y, which identifies counts

    @property
    def size(self) -> int:
        """The number of rows, including those of weight zero."""
        return self.y.shape[0]

    @property
    def recorded_x(self) -> Float[Array, "columns rows"]:
        """The covariates, with NaN where one is missing."""
        missing = self.marks.missing
        return self.x if missing is None else numpy_if_concrete(_hide_missing)(self.x, missing)

    @property
    def kish_weight(self) -> RowValues:
        """The weights, scaled to sum to Kish's effective sample size."""
        return self.weight * self.weight.sum() / (self.weight * self.weight).sum()

    @property
    def y_range(self) -> tuple[Array, Array]:
        """The minimum and the maximum response of the valid rows."""
        return self.get_order_statistic(0 * self.n), self.get_order_statistic(self.n - 1)

    def cast(self, value: Any) -> Any:
        """Convert `value` to an array of the sample's precision."""
        return asarray(value).astype(self.y.dtype)

    def get_order_statistic(self, rank: Array) -> Array:
        """Return the response of that zero-based rank among the valid rows."""
        return take(self.y, take(self.valid_indices, rank))


def _hide_missing(x: Array, missing: Array) -> Array:
    return xp.where(missing.T, np.nan, x)


@numpy_if_concrete
def replace_rows(sample: Sample, **changes: Any) -> Sample:
    """Sort the sample again with another `x`, `y`, `weight` or `marks`, given in its order."""
    changed = sample._replace(**changes)
    result = make_sample(changed.x, changed.y, changed.weight, changed.marks)
    return result._replace(row=take(sample.row, result.row), response_unit=sample.response_unit)


def drop_incomplete_rows(sample: Sample) -> Sample:
    """Give a weight of zero to each row that has a missing covariate."""
    if sample.marks.missing is None:
        return sample
    weight = sample.weight * ~sample.marks.missing.any(axis=1)
    return replace_rows(sample, weight=weight, marks=sample.marks._replace(missing=None))


def drop_all_rows(sample: Sample) -> Sample:
    """Keep only the row count, the precision, and which marks there are."""
    emptied = jax.tree.map(lambda leaf: leaf[:0] if np.ndim(leaf) else leaf, sample)
    return emptied._replace(x=sample.x[:, :0])


def wrap_columns(x: Array, origins: Point, periods: tuple[float, ...]) -> Array:
    """Move each circular column, along the first axis, into one period from its origin."""
    if not periods:
        return x
    lengths = np.array(periods, x.dtype)
    return x - (lengths * xp.floor(safe_divide(x.T - origins, lengths))).T


@numpy_if_concrete
def _wrap_from_minimum(x: Array, valid_mask: RowMask, *, periods: tuple[float, ...]) -> Array:
    return wrap_columns(x, xp.where(valid_mask, x, xp.inf).min(axis=1), periods)


def wrap_sample(sample: Sample, periods: tuple[float, ...]) -> Sample:
    """Return the sample with each circular column within one period of its minimum."""
    if not periods:
        return sample
    return replace_rows(sample, x=_wrap_from_minimum(sample.x, sample.weight > 0, periods=periods))


def rescale_sample(sample: Sample, x_scale: Point, y_scale: float) -> Sample:
    """Multiply each column of x, and y, by a positive factor."""
    return sample._replace(
        x=sample.x * x_scale[:, None],
        y=sample.y * y_scale,
        sorted_x=sample.sorted_x * x_scale[0],
        distinct_x=sample.distinct_x * x_scale[0],
        nearest_x=sample.nearest_x * x_scale[0],
        response_unit=sample.response_unit * y_scale,
    )


@numpy_if_concrete
def make_sample(
    x: Float[Array, "columns rows"],
    y: RowValues,
    weight: RowValues,
    marks: Marks | None = None,
    *,
    keep_zero_weights: bool = False,
) -> Sample:
    """Sort the rows. A value that is not finite makes every weight, and so every result, NaN.

    With `keep_zero_weights`, rows of weight zero keep their rank, so their weights have a gradient.
    Otherwise they become copies of the last row.
    """
    x, y, weight, marks = xp.asarray(x), xp.asarray(y), xp.asarray(weight), marks or Marks()
    valid_mask, finite_mask = weight != 0, xp.isfinite(y) & xp.isfinite(x).all(axis=0)
    is_valid = xp.all(~valid_mask | (finite_mask & (weight > 0)))
    ranked_mask = valid_mask
    if keep_zero_weights:  # except a placeholder such as 1e300, whose powers would overflow
        ranked_mask = valid_mask | finite_mask & (abs(y) < xp.finfo(y.dtype).max ** 0.25)
    count, index = valid_mask.sum(dtype="int32"), xp.arange(len(y), dtype="int32")

    # Ties in y are ordered by x, so that a resample does not depend on the order of the input.
    # A censored row comes last, since it outlived the events that it ties with.
    censored = [] if marks.event is None else [~xp.asarray(marks.event)]
    row = lexsort(xp.where(ranked_mask, y, xp.inf), *x, *censored)
    source, valid_mask = row[xp.minimum(index, ranked_mask.sum() - 1)], valid_mask[row]
    valid_indices = rank = index
    if keep_zero_weights:
        valid_indices = xp.argsort(~valid_mask, stable=True).astype("int32")
        rank = invert_permutation(valid_indices)
    valid_indices = valid_indices[xp.minimum(index, count - 1)]
    x, y, weight = x[:, source], y[source], weight[row] / weight.max()
    weight = xp.where(is_valid, weight / weight.sum() * count.astype(y.dtype), xp.nan)

    # Ties in x are shuffled, so that rows adjacent in x are not similar in y.
    key = xp.where(valid_mask, x[0], xp.inf)
    x_order = lexsort(key, hash_integers(rank))
    sorted_x = key[x_order]
    nearest_x = _find_nearest_neighbours(sorted_x, count)[invert_permutation(x_order)]
    by_x = x_order, sorted_x, get_distinct(sorted_x), nearest_x
    by_y = _summarize_ties(y, weight)
    return Sample(x, y, weight, count, valid_indices, row, *by_y, *by_x, tree_take(marks, source))


def _summarize_ties(y: RowValues, weight: RowValues) -> tuple[Array, Array, Array, Array]:
    """Return `tie_end`, `tie_weight`, `upper_tail` and `empty_window_error`."""
    index = xp.arange(len(y), dtype="int32")
    is_last = (index == len(y) - 1) | (y != xp.roll(y, -1))
    last = xp.minimum.accumulate(xp.where(is_last, index, len(y))[::-1])[::-1]
    first = xp.maximum.accumulate(xp.where(xp.roll(is_last, 1), index, 0))
    below = xp.pad(xp.cumsum(weight, dtype=float), (1, 0))
    total = below[-1]
    ecdf = below[last + 1] / total
    run_weight = xp.where(first == index, weight, below[last + 1] - below[first])
    # Without row i the ECDF's residual is (1{y_i <= t} - ecdf(t)) total / (total - weight_i).
    linear = xp.pad(xp.cumsum(weight * (1 - 2 * ecdf)), (1, 0))
    squares = (weight * ecdf**2).sum() + linear[-1] - linear[first] - weight * (1 - ecdf) ** 2
    error = squares * (total / xp.maximum(total - weight, 1e-9 * total)) ** 2
    results = xp.where(is_last, run_weight, 0), 1 - below[first] / total, error
    tie_weight, upper_tail, error = (values.astype(y.dtype) for values in results)
    return last, tie_weight, upper_tail, error


def _find_nearest_neighbours(sorted_x: RowValues, count: Array) -> RowValues:
    index = xp.arange(len(sorted_x))
    x = sorted_x[xp.minimum(index, count - 1)]
    previous, following = xp.roll(x, 1), xp.roll(x, -1)
    use_previous = (index >= count - 1) | ((index > 0) & (x - previous <= following - x))
    return xp.where(use_previous, previous, following)


def get_distinct(ordered: Array) -> Array:
    """Return sorted values without repeats, padded with infinity."""
    return xp.sort(xp.where(xp.pad(ordered[1:] == ordered[:-1], (1, 0)), xp.inf, ordered))


@numpy_if_concrete
def measure_spread(sample: Sample, column: int = 0) -> tuple[Array, Array]:
    """Return the range of the central 90% of a column's distinct values, and their minimum gap."""
    values = xp.asarray(sample.distinct_x)
    if column:
        values = get_distinct(xp.sort(xp.where(sample.weight > 0, sample.x[column], xp.inf)))
    finite_mask = xp.isfinite(values)
    count = finite_mask.sum()
    trimmed_count = xp.minimum(count // 20 + 1, (count - 1) // 2)
    gap = xp.where(finite_mask[1:], xp.diff(xp.where(finite_mask, values, 0)), xp.inf).min()
    return xp.maximum(values[count - 1 - trimmed_count] - values[trimmed_count], gap), gap


def space_ranks(count: Array, size: int) -> tuple[Array, Any]:
    """Return `size` evenly spaced ranks below `count`, and a mask that excludes the repeats."""
    index, distinct_count = np.arange(size), xp.minimum(size, count)
    ranks = ((index + 0.5) * (count / distinct_count)).astype("int32")
    return xp.minimum(ranks, count - 1), index < distinct_count
