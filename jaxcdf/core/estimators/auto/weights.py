"""Sample weights, scaled so that each region of x counts as its own effective sample size."""

import numpy as np
from jax import Array

from jaxcdf.core.numerics.arrays import compute_mid_ranks, safe_divide, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, scan
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.sample import Sample

from .config import WeightConfig


def normalize_weights(sample: Sample, config: WeightConfig) -> RowValues:
    """Apply Kish's factor within bins of each column in turn. A factor in x does not bias F."""
    valid_mask, dtype = sample.weight > 0, sample.weight.dtype
    bin_count = xp.clip(
        xp.sqrt(sample.n.astype(dtype) / config.rows_per_squared_bin), 1, config.max_bins
    )

    def rescale_column(weight: RowValues, x: RowValues) -> tuple[RowValues, None]:
        ranks = compute_mid_ranks(x, valid_mask)
        bins = xp.minimum(ranks * xp.floor(bin_count), config.max_bins - 1).astype("int32")
        sums, squares = (segment_sum(a, bins, config.max_bins) for a in (weight, weight * weight))
        factors = safe_divide(sums, squares, np.inf)
        median = xp.sort(factors)[(squares > 0).sum() // 2]
        # Factors that differ only by sampling would reduce the weight of each heavy row.
        factors = xp.clip(
            median, factors / config.max_random_ratio, factors * config.max_random_ratio
        )
        return xp.where(valid_mask, weight * take(factors, bins), 0), None

    def rescale(weight: Array) -> Array:
        weight = scan(rescale_column, weight, sample.x)[0]
        return weight * weight.sum() / (weight * weight).sum()

    return cond(sample.weight.max() > 1 + 1e-4, rescale, sample.kish_weight)
