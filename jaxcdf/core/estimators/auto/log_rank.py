"""The influence of censored residuals on the location and the scale, by a weighted log-rank score.

It is efficient for logistic noise (Peto and Peto, 1972), and has a mean of zero for any other,
however the censoring varies with x.
"""

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.grid import GridIndex
from jaxcdf.core.numerics.arrays import safe_divide, segment_sum
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.types import RowIndices, RowMask, RowValues

BIN_COUNT = 96
_MAX_RESIDUAL = 30.0
BIN_EDGES = np.sinh(np.linspace(-1, 1, BIN_COUNT + 1) * np.arcsinh(_MAX_RESIDUAL))
_LOGISTIC_SCALES_PER_SD = 1.7
_MIN_INFORMATION = 1e-3


def locate_residuals(z: RowValues) -> GridIndex:
    position = (xp.arcsinh(z) / np.arcsinh(_MAX_RESIDUAL).item() + 1) * (BIN_COUNT / 2)
    position = xp.clip(position, 0, BIN_COUNT - 1e-3)
    return GridIndex(position.astype("int32"), position % 1)


def compute_exposures(
    index: GridIndex, weight: RowValues, group: RowIndices | int = 0, group_count: int = 1
) -> Float[Array, "groups bins"]:
    """Return the weight at risk in each bin."""
    terms = xp.stack([weight, weight * index.fraction], axis=1)
    sums = segment_sum(terms, group * BIN_COUNT + index.node, group_count * BIN_COUNT)
    leaving, partial = sums.T.reshape(2, group_count, -1)
    cumulative = xp.cumsum(leaving, axis=1)
    return cumulative[:, -1:] - cumulative + partial


def compute_log_rank_influence(
    z: RowValues, weight: RowValues, event: RowMask, is_location: Array
) -> tuple[RowValues, RowValues]:
    """Return each residual's influence on the location or the log scale, and its information."""
    index, logit = locate_residuals(z), xp.clip(_LOGISTIC_SCALES_PER_SD * z, -6, 6)
    survival = special.expit(-logit)
    jump = event * xp.where(is_location, _LOGISTIC_SCALES_PER_SD * survival, 1 + logit * survival)
    # Half a row more at risk, so that an early event in the last bin has a bounded hazard.
    at_risk = compute_exposures(index, weight)[0] + 0.5
    terms = xp.stack([jump, jump * jump], axis=1) * weight[:, None]
    expected, variance = (
        index.interpolate(xp.pad(xp.cumsum(sums / at_risk), (1, 0)))
        for sums in segment_sum(terms, index.node, BIN_COUNT).T
    )
    information = (jump * jump + variance) / 2 + _MIN_INFORMATION
    return safe_divide(expected - jump, information), information
