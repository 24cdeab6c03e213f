"""The support of y: its atoms, its bounds, and its lattice."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxcdf.core.numerics.arrays import (
    average,
    safe_divide,
    searchsorted,
    segment_sum,
    set_at,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond
from jaxcdf.core.numerics.types import PyTreeDataclass, RowIndices, RowValues, Scalar, static_field
from jaxcdf.core.sample import Sample

from .config import DEFAULT_CONFIG, SupportConfig
from .residual_distribution import CLASS_COUNT, Classes

_MAX_LATTICE_ERROR = 1e-3  # in steps
_DECIMAL_TOLERANCE = 1e-6  # which exceeds the rounding of float32
_BOUNDARY_OFFSET = 0.01  # of the gap to the next value, for a row on a bound that is not an atom


class Lattice(NamedTuple):
    """The values origin + k numerator / denominator. A quotient reproduces decimals exactly."""

    origin: Array
    numerator: Array  # zero if y has no lattice
    denominator: Array
    tolerance: Array  # of an index, for the rounding errors in the data

    @property
    def step(self) -> Array:
        return self.numerator / self.denominator

    def get_index(self, value: Array) -> Array:
        return safe_divide((value - self.origin) * self.denominator, self.numerator)

    def round_down(self, value: Array, side: Scalar = 1) -> Array:
        """Round up if `side` is -1. Without a lattice, return `value`."""

        def round_finite(value: Array) -> Array:
            finite_mask = xp.isfinite(value)
            index = side * self.get_index(xp.where(finite_mask, value, 0))
            error = self.tolerance + 4 * xp.finfo(value.dtype).eps * abs(index)
            offset = side * xp.floor(index + error) * self.numerator / self.denominator
            return xp.where(finite_mask, self.origin + offset, value)

        return cond(self.numerator > 0, round_finite, value)


class Support(PyTreeDataclass):
    atoms: Float[Array, " classes"]  # sorted, and padded with infinity
    is_discrete: Array  # whether the atoms have all of the mass
    lattice: Lattice
    bounds: Float[Array, " 2"]  # of the recorded values, possibly infinite
    is_atomic_bound: Bool[Array, " 2"]
    unit: Array  # the user's 1 on the scale of y
    max_atom_count: int = static_field()

    @property
    def continuous_bounds(self) -> Float[Array, " 2"]:
        """A lattice value stands for an interval, which the continuous part excludes at an atom."""
        outward = xp.where(self.is_atomic_bound, -0.5, 0.5) * np.array([-1, 1])
        bounds = self.bounds + outward.astype(self.bounds.dtype) * self.lattice.step
        return xp.where(self.is_discrete, np.array([-np.inf, np.inf], bounds.dtype), bounds)

    def classify_rows(self, y: RowValues, weight: RowValues) -> Classes:
        """Return each row's atom, or the last class for none, and the positions of the classes."""
        atoms, finite_mask = self.atoms, xp.isfinite(self.atoms)
        index = searchsorted(atoms[:-1], y, "left")
        is_atom = take(atoms, index) == y
        # Atoms beside a continuous part are positioned by rank, with that part at its mean.
        mean = average(y, weight * ~is_atom)
        ranks = xp.where(finite_mask, np.arange(CLASS_COUNT) + (atoms > mean), (atoms < mean).sum())
        offsets = xp.where(finite_mask, atoms - atoms[0], 0)
        positions = xp.where(
            self.is_discrete, safe_divide(offsets, offsets.max()), ranks.astype(y.dtype)
        )
        return Classes(xp.where(is_atom, index, CLASS_COUNT - 1), positions)

    def drop_fine_lattice(
        self, log_densities: RowValues, weight: RowValues, config: SupportConfig
    ) -> "Support":
        """Treat y as continuous unless single values have a material conditional mass."""
        is_material = xp.exp(log_densities) * self.lattice.step > config.material_mass
        is_coarse = average(is_material.astype(weight.dtype), weight) > config.material_fraction
        numerator = self.lattice.numerator * (is_coarse | bool(config.discrete))
        return self.replace(lattice=self.lattice._replace(numerator=numerator))


def compute_golden_sequence(index: Array, dtype: np.dtype) -> Array:
    """Return multiples of the golden ratio modulo one, any run of which is nearly uniform."""
    return ((index.astype(xp.uint32) * np.uint32(0x9E3779B9) >> 12).astype(dtype) + 0.5) / 2**20


def _jitter_ties(sample: Sample, tie_counts: RowIndices, support: Support) -> RowValues:
    """Spread each run of ties over the interval from which it appears to be rounded."""
    y, rank = sample.y, xp.cumsum(sample.weight > 0, dtype=xp.int32)
    end, margin = take(rank, sample.tie_end), 3 * tie_counts // 4  # it skips values between heaps
    below, above = (
        abs(y - sample.get_order_statistic(xp.clip(other, 0, sample.n - 1)))
        for other in (end - tie_counts - 1 - margin, end + margin)
    )
    gap = xp.where((below > 0) & (above > 0), xp.minimum(below, above), below + above)
    to_lower, to_upper = y - support.continuous_bounds[0], support.continuous_bounds[1] - y
    width = xp.where(tie_counts > 1, xp.minimum(gap, xp.minimum(to_lower, to_upper)), 0)
    u, step = compute_golden_sequence(rank, y.dtype), support.lattice.step  # uniform along x too
    offset = _BOUNDARY_OFFSET * gap * ((to_lower == 0).astype(y.dtype) - (to_upper == 0))
    return y + xp.where(step > 0, step * (u - 0.5), width * (u - 0.5) + offset)


def _find_lattice(sample: Sample, values: Array, count: Array, config: SupportConfig) -> Lattice:
    """`values` has the `count` distinct responses in order, followed by padding."""
    unit, index = sample.cast(sample.response_unit), xp.arange(len(values))
    values = take(values, xp.minimum(index, count - 1))
    gaps, span = xp.diff(values, append=values[-1]), values[-1] - values[0]
    error = 8 * xp.finfo(values.dtype).eps * abs(values).max()  # as between 0.1 + 0.2 and 0.3
    min_gap = xp.where(gaps > error, gaps, xp.inf).min()
    step = safe_divide(span, xp.round(span / min_gap))

    def snap(value: Array, spacing: Array) -> Array:
        rounded = xp.round(safe_divide(value, spacing)) * spacing
        return xp.where(abs(value - rounded) <= _DECIMAL_TOLERANCE * abs(value), rounded, value)

    denominator = xp.maximum(xp.round(safe_divide(unit, step)), 1)
    numerator = snap(step * denominator, unit)
    origin = values[0] - xp.round(safe_divide(values[0], step)) * numerator / denominator
    origin = xp.where(abs(origin) < _MAX_LATTICE_ERROR * step, 0, origin)
    indices = Lattice(origin, numerator, denominator, error).get_index(values)
    deviation = abs(indices - xp.round(indices)).max()
    low, high = sample.get_order_statistic(np.array([1, 3], "int32") * sample.n // 4)
    is_plausible = (count < sample.n) & (high - low <= config.max_quartile_steps * step)
    is_plausible = is_plausible if config.discrete is None else config.discrete
    is_lattice = is_plausible & (deviation < _MAX_LATTICE_ERROR)
    return Lattice(origin, numerator * is_lattice, denominator, 2 * deviation)


def get_outer_values(sample: Sample, rank: Array | int) -> Float[Array, " 2"]:
    """Return the responses of that rank from each end, or the median if it is nearer."""
    rank = xp.minimum(rank, sample.n // 2)
    return sample.get_order_statistic(xp.stack([rank, sample.n - 1 - rank]))


def find_natural_bounds(sample: Sample, config: SupportConfig) -> Float[Array, " 2"]:
    """Return the stated bounds, or else any round ones that the data crowd against."""
    unit, dtype = sample.cast(sample.response_unit), sample.y.dtype
    if config.bounds is not None:
        return xp.array(config.bounds, dtype) * unit
    rank = xp.maximum(sample.n // config.rows_per_outer_row, 1)
    extremes, outer, inner = (get_outer_values(sample, k * rank) for k in (0, 1, 10))
    ceilings = np.array(config.upper_bounds, dtype) * unit
    upper = xp.where((ceilings >= extremes[1]) & (extremes[0] >= 0), ceilings, xp.inf).min(
        initial=np.inf
    )
    candidates = xp.stack([xp.where(extremes[0] >= 0, 0, -xp.inf), upper]).astype(dtype)
    is_crowded = abs(candidates - outer) <= abs(outer - inner) * np.array(
        config.crowding_ratios, dtype
    )
    return xp.where(is_crowded, candidates, np.array([-np.inf, np.inf], dtype))


def find_support(
    sample: Sample, config: SupportConfig = DEFAULT_CONFIG.support
) -> tuple[Support, RowValues]:
    """Also return y with its ties jittered."""
    end_mask, dtype = sample.tie_weight > 0, sample.y.dtype
    count, index = end_mask.sum(), xp.arange(sample.size)
    run = xp.minimum(xp.cumsum(end_mask, dtype=xp.int32) - end_mask, count - 1)
    terms = xp.stack(
        [xp.where(end_mask, sample.y, 0), sample.tie_weight, sample.weight > 0], axis=1
    )
    values, masses, row_counts = segment_sum(terms, run, sample.size).T  # padded with zeros
    minimum, maximum = values[0], take(values, count - 1)

    lattice = _find_lattice(sample, values, count, config)
    # Without a lattice to round to, only atoms can describe the recorded values.
    max_count = xp.where(lattice.step > 0, config.max_lattice_atoms, config.max_atoms)
    is_repeated = (
        count * xp.maximum(count, 12) <= 4 * sample.n
        if config.discrete is None
        else config.discrete
    )
    is_discrete = (count == 1) | ((count <= max_count) & is_repeated)
    is_boundary = (index == 0) | (index == count - 1) | (values == 0)
    fraction = xp.where(is_boundary, config.min_boundary_atom_fraction, config.min_atom_fraction)
    adjacent = xp.maximum(xp.pad(masses[1:], (0, 1)), xp.pad(masses[:-1], (1, 0)))
    is_heap = (masses >= sample.n * fraction) & (row_counts >= config.min_atom_ratio)
    is_heap &= (masses >= 0.99 * config.min_atom_ratio * adjacent) & (config.discrete is not False)
    atom_mask = (row_counts > 0) & (is_discrete | is_heap)
    labels = xp.where(atom_mask, xp.cumsum(atom_mask, dtype=xp.int32) - 1, CLASS_COUNT - 1)
    atoms = set_at(xp.full(CLASS_COUNT, xp.inf, dtype), labels, xp.where(atom_mask, values, xp.inf))

    lattice = lattice._replace(numerator=lattice.numerator * ~is_discrete)
    is_atom = take(atom_mask, xp.stack([0 * count, count - 1]))
    rank = xp.maximum(sample.n // config.rows_per_outer_row, config.min_atom_ratio)
    extremes = xp.stack([minimum, maximum])
    is_bound = (is_atom | (get_outer_values(sample, rank) == extremes)) & (config.bounds is None)
    bounds = xp.where(is_bound, extremes, find_natural_bounds(sample, config))
    is_atom &= bounds == extremes
    bounds = lattice.round_down(bounds, np.array([-1, 1], dtype))
    unit = sample.cast(sample.response_unit)
    support = Support(atoms, is_discrete, lattice, bounds, is_atom, unit, config.max_atoms)
    return support, _jitter_ties(sample, take(row_counts, run).astype(xp.int32), support)
