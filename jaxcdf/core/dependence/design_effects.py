"""Classes of dependent pairs, and the factor by which they raise a weighted sum's variance."""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.numerics.arrays import matmul, round_up_size, safe_divide, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.types import PyTreeDataclass, RowIndices, RowValues, static_field
from jaxcdf.core.sample import Marks, Sample


@dataclasses.dataclass(frozen=True)
class DependenceConfig:
    max_cluster_size: float = 3.0  # in mean cluster sizes; a larger one adds no information
    min_correlation: float = 0.05  # rows at a lag with less count as independent
    # By Bartlett's formula, a sum of correlations has one degree of freedom for each interval as
    # long as its maximum lag, which is about this many times the sum.
    lags_per_degree_of_freedom: float = 2.5
    term_count: int = 64  # of the pilot for each column; twice as many resolve 64 cycles
    min_rows_for_double_terms: int = 1500
    rows_per_term: int = 4
    scale_term_count: int = 5
    max_interacting_columns: int = 3  # up to this many, their products are columns of the pilot
    term_penalty: float = 3.0  # what a term must explain, in variances of its coefficient
    round_count: int = 4  # of fitting the pilot and then the correlations
    half_weight_z: float = 1.0  # a correlation counts half at this z, and in full at twice it
    serial_z: float = 4.0  # in the residuals of the full pilot, beyond the range of iid noise
    zone_count: int = 4  # intervals of x, within which a cluster's rows may correlate more
    residual_clip: float = 4.0  # in mean absolute residuals
    tail_threshold: float = 1.3  # likewise
    # A feature is where a wavelet detail, relative to the nearby noise, is this many times the
    # median at its scale. For normal noise that is 4.7 standard deviations.
    feature_ratios: tuple[float, float] = (2.0, 7.0)
    noise_radius: int = 32
    min_lags_per_series: int = 32  # a coarser scale has too few details for a median


DEPENDENCE = DependenceConfig()
# The correlated quantity: the residuals, their indicators below a threshold, or their magnitude.
MEAN, LEVELS, SIZE = range(3)
# The classes of lags lengthen, since a weak long-range correlation shows only on average.
_LAG_EDGES = np.unique(np.r_[0, 2, 4, np.geomspace(6, 4096, 20).round()]).astype(int)


class Pairs(PyTreeDataclass):
    """The pairs of rows that may be dependent, in classes that each have one correlation."""

    labels: RowIndices
    label_count: int = static_field()

    # The maximum fraction of the first class's variation that the pilot may absorb.
    max_absorbed: ClassVar[float]

    def sum_by_label(self, values: Float[Array, "k rows"]) -> Float[Array, "k labels"]:
        return segment_sum(values.T, self.labels, self.label_count).T

    def sum_products(self, values: Float[Array, "k rows"]) -> Float[Array, "k classes"]:
        """Return the sums of v_i v_j over the ordered pairs of each class."""
        raise NotImplementedError

    def count_independent_units(self, weight: RowValues, correlations: Array) -> Array:
        raise NotImplementedError

    def cap_weights(self, weight: RowValues) -> RowValues:
        """Return the weights by which a correlation is estimated."""
        return weight

    def find_max_lag(self, correlations: Array) -> Array:
        return xp.zeros((), "int32")


class ClusterPairs(Pairs):
    """One class: the pairs with the same label."""

    max_absorbed = 0.4

    def sum_products(self, values: Array) -> Array:
        with_diagonal = xp.square(self.sum_by_label(values)).sum(axis=1)
        return (with_diagonal - xp.square(values).sum(axis=1))[:, None]

    def count_independent_units(self, weight: RowValues, correlations: Array) -> Array:
        totals = self.sum_by_label(weight[None])
        return xp.square(totals.sum()) / xp.square(totals).sum()

    def cap_weights(self, weight: RowValues) -> RowValues:
        totals, counts = self.sum_by_label(xp.stack([weight, (weight > 0).astype(weight.dtype)]))
        mean_size = safe_divide((totals * (counts > 1)).sum(), (counts > 1).sum(), xp.inf)
        factors = xp.minimum(safe_divide(DEPENDENCE.max_cluster_size * mean_size, totals), 1)
        return weight * take(factors, self.labels)


class LagPairs(Pairs):
    """The labels are ranks in time, and a class is a range of lags. The first includes ties."""

    max_absorbed = 1.0  # which allows a term for every four rows

    @property
    def _edges(self) -> np.ndarray:
        return _LAG_EDGES[: max(2, (self.label_count // 4 >= _LAG_EDGES).sum())]

    def sum_products(self, values: Array) -> Array:
        edges = self._edges
        length = round_up_size(self.label_count + int(edges[-1]), 2, 16)
        spectrum = xp.fft.rfft(self.sum_by_label(values), length)
        products = xp.fft.irfft(xp.square(spectrum.real) + xp.square(spectrum.imag), length)
        lag = np.arange(edges[-1] + 1)[:, None]
        classes = ((lag > edges[:-1]) & (lag <= edges[1:])).astype(values.dtype)
        tied = products[:, :1] - xp.square(values).sum(axis=1, keepdims=True)
        return 2 * matmul(products[:, : len(lag)], classes) + tied * (edges[:-1] == 0)

    def count_independent_units(self, weight: RowValues, correlations: Array) -> Array:
        valid = xp.sign(weight)
        total = 1 + matmul(self.sum_products(valid[None])[0], correlations) / valid.sum()
        return weight.sum() / (DEPENDENCE.lags_per_degree_of_freedom * total)

    def find_max_lag(self, correlations: Array) -> Array:
        is_dependent = correlations > DEPENDENCE.min_correlation
        max_lag = xp.where(is_dependent, self._edges[1:].astype("int32"), 0).max()
        return xp.minimum(max_lag, self.label_count // 8)


def make_pairs(marks: Marks) -> Pairs:
    assert marks.group is not None
    return (LagPairs if marks.cluster is None else ClusterPairs)(marks.group, len(marks.group))


class Dependence(NamedTuple):
    """An axis of length three runs over `MEAN`, `LEVELS` and `SIZE`."""

    correlations: Float[Array, "3 classes"]
    local_effects: Float[Array, "columns 3"]  # of a contrast between nearby values of x
    degrees_of_freedom: Array  # of these estimates
    max_lag: Array  # rows further apart in time count as independent; zero for clusters

    def compute_effects(self, sample: Sample, weights: Float[Array, "k rows"]) -> Array:
        """Return the design effects of k weighted sums, of shape (k, 3)."""
        covariance = matmul(make_pairs(sample.marks).sum_products(weights), self.correlations.T)
        variance = xp.square(weights).sum(axis=1, keepdims=True)
        return xp.maximum(1 + safe_divide(covariance, variance), 1)
