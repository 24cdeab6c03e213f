"""An approximate criterion on bins of x and a few thresholds, which guides the exact search.

It is built from every row, so it shares the exact criterion's noise, as a subsample's would not.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.numerics.arrays import matmul
from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.sample import Sample, make_sample, measure_spread
from jaxcdf.core.smoothing.local_polynomial import Smoother, fit_locally

_BIN_COUNT, _THRESHOLD_COUNT = 1024, 128
_MAX_LEVERAGE = 0.5


class _Table(NamedTuple):
    bins: Sample  # a row for each bin, with the total weight of its rows
    cdf: Float[Array, "bins thresholds"]
    row_fraction: Float[Array, " bins"]  # one row's fraction of its bin's weight
    term_weights: Float[Array, " bins"]
    term_weights_below: Float[Array, "bins thresholds"]


def _tabulate(sample: Sample, term_weights: RowValues) -> _Table:
    rows = np.asarray(sample.x_order)[: sample.n]
    fields = sample.x[0], sample.weight, term_weights
    x, weight, terms = (np.asarray(field, float)[rows] for field in fields)
    # Half of the bins follow the ranks and half the range, so both clusters and tails have some.
    position = np.clip((x - x[len(x) // 2]) / measure_spread(sample)[0], -2, 2)
    position = np.searchsorted(x, x) / len(x) + (position - position[0]) / (np.ptp(position) or 1)
    bin_index = np.r_[0, np.cumsum(np.diff((position * (_BIN_COUNT / 2 - 1)).astype(int)) > 0)]
    # The first threshold at or above each row. The thresholds split the weight evenly.
    threshold = np.rint((1 - np.asarray(sample.upper_tail)[rows]) * _THRESHOLD_COUNT).astype(int)

    def accumulate(values: np.ndarray) -> np.ndarray:
        width = _THRESHOLD_COUNT + 1
        sums = np.bincount(bin_index * width + threshold, values, _BIN_COUNT * width)
        return sums.reshape(_BIN_COUNT, width).cumsum(axis=1)

    weights, term_sums = accumulate(weight), accumulate(terms)
    mass = np.where(weights[:, -1] > 0, weights[:, -1], np.inf)
    centres, squares = (np.bincount(bin_index, weight * v, _BIN_COUNT) / mass for v in (x, weight))
    bins = make_sample(*map(sample.cast, (centres[None], np.arange(_BIN_COUNT), weights[:, -1])))
    columns = weights[:, :-1] / mass[:, None], squares / mass, term_sums[:, -1], term_sums[:, :-1]
    return _Table(bins, *map(sample.cast, columns))


@jit()
def _compute_bin_errors(table: _Table, smoother: Smoother) -> Array:
    hat = jax.vmap(lambda point: fit_locally(table.bins, smoother, point).weights)(table.bins.x.T)
    cdf = matmul(hat, table.cdf)
    leverage = (hat.diagonal() * table.row_fraction).clip(0, _MAX_LEVERAGE)
    squares = table.term_weights_below * (1 - 2 * cdf) + table.term_weights[:, None] * cdf * cdf
    return squares.mean(axis=1) / (1 - leverage) ** 2


def sketch_criterion(sample: Sample, smoother: Smoother, term_weights: Array, grid: Any) -> Any:
    """Approximate the criterion of concrete data at each bandwidth, up to a constant."""
    table = _tabulate(sample, term_weights)
    errors = [_compute_bin_errors(table, smoother.replace(h=h[None])) for h in grid]
    return np.sum(errors, axis=1, dtype=float) * float(sample.weight.sum())
