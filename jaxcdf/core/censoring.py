"""Right censoring: the product-limit estimate, and inverse probability of censoring weights."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.numerics.arrays import (
    average,
    compute_ecdf,
    matmul,
    safe_divide,
    searchsorted,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.compilation import numpy_or_jit
from jaxcdf.core.numerics.control_flow import scan, tree_where
from jaxcdf.core.numerics.types import RowIndices, RowMask, RowValues

from .sample import Sample


@dataclasses.dataclass(frozen=True)
class CensoringConfig:
    stratum_rows: int = 80  # censoring may depend on x, so it is estimated in strata of this size
    max_strata: int = 12
    min_follow_up: float = 0.15  # probability at a horizon, which bounds a row's weight by seven
    negligible_survival: float = 0.05  # a fit with less mass past its follow-up counts as complete
    neighbour_fraction: float = 0.1  # of the rows on each side of a point, which set its follow-up
    min_neighbours: int = 20

    @property
    def min_divisor(self) -> float:
        """The lower bound on a probability of follow-up that a row's weight is divided by."""
        return self.min_follow_up / 3


CENSORING = CensoringConfig()


def get_min_at_risk(weights: Array) -> float:
    """Return the fraction of the weight below which the risk set is only rounding error."""
    return float(xp.finfo(weights.dtype).eps ** 0.65)


def compute_survival_factor(at_risk: Array, remaining: Array, event: Array) -> Array:
    """Return the factor of a row whose removal reduces the weight at risk to `remaining`."""
    # Without a branch, XLA fuses it into a sweep that is three times as fast.
    return 1 - event * (at_risk - remaining) / xp.maximum(at_risk, get_min_at_risk(at_risk))


def compute_product_limit(remaining: RowValues, event: RowMask) -> tuple[RowValues, Array]:
    """Return the survival after each row (Beran, 1981), and the row where follow-up ends.

    Rows are in order of y, with events before tied censored rows. `remaining` is the fraction of
    the weight after each row. Negative weights can exhaust it before the last row.
    """
    index = xp.arange(len(remaining), dtype="int32")
    last = xp.where(remaining > get_min_at_risk(remaining), len(index) - 1, index).min()
    remaining = xp.where(index < last, remaining, 0)
    at_risk = xp.pad(remaining[:-1], (1, 0), constant_values=1)
    return xp.cumprod(compute_survival_factor(at_risk, remaining, event)), last


class CensoringWeights(NamedTuple):
    weights: RowValues  # the inverse probability of follow-up; zero if censored before the horizon
    horizons: RowValues
    common_horizon: Array  # reached by three quarters of the strata


def compute_remaining_weight(weight: RowValues) -> RowValues:
    """Return the fraction of the weight after each row."""
    cumulative = xp.cumsum(weight)
    return safe_divide(cumulative[-1] - cumulative, cumulative[-1])


def _assign_strata(sample: Sample, event: RowMask) -> RowIndices:
    """Stratify along the linear combination of the columns' ranks that best predicts censoring."""
    weight, valid_mask = sample.weight, sample.weight > 0
    ranks = xp.stack([compute_ecdf(x, valid_mask) for x in sample.x])
    rank = ranks[0]
    if len(ranks) > 1:
        hazard = xp.cumsum(safe_divide(weight * ~event, xp.cumsum(weight[::-1])[::-1]))
        ranks -= average(ranks, weight)[:, None]
        gram = matmul(ranks * weight, ranks.T) + xp.eye(len(ranks), dtype=ranks.dtype)
        coefficients = xp.linalg.solve(gram, matmul(ranks * weight, ~event - hazard))
        rank = compute_ecdf(matmul(coefficients, ranks), valid_mask)
    count = xp.clip(sample.n // CENSORING.stratum_rows, 1, CENSORING.max_strata)
    return xp.minimum((rank * count).astype("int32"), count - 1)


@numpy_or_jit
def compute_censoring_weights(sample: Sample, fixed_horizon: Any = None) -> CensoringWeights:
    """Weight the rows up to `fixed_horizon`, or in each stratum up to `min_follow_up`."""
    event, y, max_y = sample.marks.event, sample.y, sample.y_range[1]
    assert event is not None
    strata = _assign_strata(sample, event)

    def add_stratum(state: tuple[Array, Array], stratum: Array) -> tuple[PyTree, Array]:
        mask, horizon = strata == stratum, fixed_horizon
        remaining = compute_remaining_weight(sample.weight * mask)
        follow_up, _ = compute_product_limit(remaining, ~event)
        if horizon is None:
            horizon = xp.where(follow_up < CENSORING.min_follow_up, y, max_y).min()
        follow_up = xp.pad(follow_up, (1, 0), constant_values=1)
        remaining = xp.pad(remaining, (1, 0), constant_values=1)
        count = searchsorted(y, horizon, "left")
        probability = xp.where(y < horizon, follow_up[:-1], take(follow_up, count))
        weights = (event | (y >= horizon)) / xp.maximum(probability, CENSORING.min_divisor)
        survival = safe_divide(take(remaining, count), follow_up[count])
        end = xp.where(survival > CENSORING.negligible_survival, horizon, max_y)
        is_nonempty = (sample.weight * mask).sum() > 0
        return tree_where(mask, (weights, horizon), state), xp.where(is_nonempty, end, xp.inf)

    indices = np.arange(CENSORING.max_strata, dtype="int32")
    (weights, horizons), ends = scan(add_stratum, (xp.zeros_like(y),) * 2, indices)
    return CensoringWeights(weights, horizons, xp.sort(ends)[(xp.isfinite(ends).sum() - 1) // 4])


@numpy_or_jit
def compute_kaplan_meier_errors(sample: Sample, horizons: RowValues) -> RowValues:
    """Return `Sample.empty_window_error` of censored rows, over thresholds below `horizons`."""
    assert sample.marks.event is not None
    survival, _ = compute_product_limit(compute_remaining_weight(sample.weight), sample.marks.event)
    after_event, before_event = (
        xp.pad(xp.cumsum(sample.tie_weight * xp.square(error)), (1, 0))
        for error in (survival, 1 - survival)
    )
    stop = searchsorted(sample.y, horizons, "left")
    index = xp.minimum(sample.tie_end, stop)
    return take(before_event, index) + take(after_event, stop) - take(after_event, index)
