"""Each row's level under a null, as an interval, and the scores that a test reads from it.

A tie or a censored row has a wide interval, and its score is the mean over that interval.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.censoring import compute_product_limit, compute_remaining_weight
from jaxcdf.core.estimators.queries import query_pairs
from jaxcdf.core.numerics.arrays import searchsorted, take
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.types import RowValues
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.sample import Sample

from .rows import fit_columns

SHAPE_SCORES = "location", "spread", "skew", "tails"
RISING_SCORES = "location", "lower tail", "median", "upper tail"
_RISING_LEVELS = 0.15, 0.5, 0.85
_MIN_HALF_WIDTH = 5e-4  # which bounds the normal score by 3.6


class Levels(NamedTuple):
    lower: RowValues
    upper: RowValues

    def censor(self, sample: Sample) -> "Levels":
        """A censored row's level is any above that of its y. An unknown level is any at all."""
        event = True if sample.marks.event is None else sample.marks.event
        lower, upper = xp.where(event, self.lower, self.upper), xp.where(event, self.upper, 1)
        is_known = ~xp.isnan(lower + upper)
        return Levels(xp.where(is_known, lower, 0), xp.where(is_known, upper, 1))

    def compute_scores(self, is_rising: bool = False) -> Float[Array, "rows 4"]:
        """Return `SHAPE_SCORES`, or `RISING_SCORES`, each of unit variance for a uniform level."""
        middle = (self.lower + self.upper) / 2
        lower = xp.clip(xp.minimum(self.lower, middle - _MIN_HALF_WIDTH), 0, 1)
        upper = xp.clip(xp.maximum(self.upper, middle + _MIN_HALF_WIDTH), 0, 1)

        def integrate(u: RowValues) -> Array:
            normal = -xp.exp(-xp.square(special.ndtri(u)) / 2) / math.sqrt(2 * math.pi)
            if is_rising:
                scales = [(p * (1 - p)) ** -0.5 for p in _RISING_LEVELS]
                steps = (xp.maximum(u - p, 0) - u * (1 - p) for p in _RISING_LEVELS)
                return xp.stack([normal, *map(xp.multiply, steps, scales)], axis=1)
            # These are symmetric, as powers are not, so a change of sign keeps their distribution.
            frequencies = np.pi * np.arange(2, 5, dtype=u.dtype)
            waves = xp.sin(frequencies * u[:, None]) / frequencies * np.array([1, -1, 1], u.dtype)
            return xp.column_stack([normal, 2**0.5 * waves])

        return (integrate(upper) - integrate(lower)) / (upper - lower)[:, None]


def _compute_pooled_levels(sample: Sample) -> Levels:
    event = xp.ones(sample.size, bool) if sample.marks.event is None else sample.marks.event
    survival, _ = compute_product_limit(compute_remaining_weight(sample.weight), event)
    cdf = 1 - xp.pad(survival, (1, 0), constant_values=1)
    return Levels(*(take(cdf, searchsorted(sample.y, sample.y, s)) for s in ("left", "right")))


def compute_levels_given(pipeline: Pipeline, columns: list[int]) -> Levels:
    """Return each row's held-out level under a fit on those columns, or on none."""
    sample = pipeline.sample
    if not columns:
        return _compute_pooled_levels(sample).censor(sample)
    fitted, points = fit_columns(sample, pipeline.form, columns, pipeline.estimator)
    upper, score = (
        query_pairs(fitted, points, sample.y, sample.row, statistic=name)
        for name in ("cdf", "z_score")
    )
    # The score is at the middle of any atom.
    return Levels(xp.clip(2 * special.ndtr(score) - upper, 0, upper), upper).censor(sample)
