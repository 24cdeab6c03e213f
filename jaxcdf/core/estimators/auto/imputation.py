"""Imputation of censored rows, after which the rest of the estimator sees complete data.

A censored location and scale come first. The residuals' hazard may then still change along x.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxcdf.core.grid import GridIndex, locate
from jaxcdf.core.numerics.arrays import (
    invert_permutation,
    matmul,
    safe_divide,
    searchsorted,
    segment_sum,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import fori_loop, tree_take
from jaxcdf.core.numerics.types import RowIndices, RowMask, RowValues
from jaxcdf.core.sample import Sample, get_distinct, replace_rows

from .config import ImputationConfig, SupportConfig
from .link import make_links
from .location_scale import (
    Design,
    Problem,
    estimate_spacing,
    fit_location_scale,
    is_adjustment_harmful,
)
from .log_linear import average_ridge_fits
from .log_rank import BIN_COUNT, BIN_EDGES, compute_exposures, locate_residuals
from .support import compute_golden_sequence

_NODE_COUNT = 32
_X_TERMS, _TIME_TERMS = 8, 4  # of the log hazard ratio


def _estimate_hazards(
    index: GridIndex, node: RowIndices, weight: RowValues, event: RowMask, config: ImputationConfig
) -> Float[Array, "nodes bins"]:
    """Return the pooled hazard in each bin, times a smooth ratio."""
    dtype, at_risk = weight.dtype, compute_exposures(index, weight, node, _NODE_COUNT)
    events = segment_sum(weight * event, node * BIN_COUNT + index.node, _NODE_COUNT * BIN_COUNT)
    pooled, exposure = events.reshape(_NODE_COUNT, BIN_COUNT).sum(axis=0), at_risk.sum(axis=0)
    progress = safe_divide(xp.cumsum(pooled) - pooled / 2, pooled.sum())
    late_mask, widths = progress > 1 - config.late_event_fraction, np.diff(BIN_EDGES).astype(dtype)
    late_rate = safe_divide((pooled * late_mask).sum(), (exposure * widths * late_mask).sum())
    late_rate = xp.maximum(late_rate, config.min_late_hazard)
    baseline = (pooled + late_mask * late_rate * widths) / (exposure + 1)

    x_basis = np.cos(np.pi * np.outer(np.linspace(0, 1, _NODE_COUNT), np.arange(_X_TERMS)))
    time_basis = xp.cos(np.pi * progress[:, None] * np.arange(_TIME_TERMS, dtype=dtype))
    terms = (x_basis.astype(dtype)[:, None, :, None] * time_basis[:, None]).reshape(len(events), -1)
    decay = np.outer(np.r_[1, np.arange(1, _X_TERMS) ** -1.5], 1 / np.arange(1, _TIME_TERMS + 1))
    priors = np.outer(config.hazard_deviations, decay), np.zeros(len(config.hazard_deviations))

    def take_newton_step(_: Array, log_ratio: Array) -> Array:
        expected = (at_risk * pooled / (exposure + 1)).ravel() * xp.exp(log_ratio)
        target = matmul(expected * (log_ratio - 1) + events, terms)
        coefficients, _ = average_ridge_fits(matmul(terms.T * expected, terms), target, *priors)
        return xp.clip(matmul(terms, coefficients), -3, 3)

    log_ratio = fori_loop(3, take_newton_step, xp.zeros(len(events), dtype))
    return xp.minimum(baseline * xp.exp(log_ratio).reshape(_NODE_COUNT, BIN_COUNT), 4) + 1e-4


def _invert_survival(hazards: Array, index: GridIndex, node: RowIndices, u: RowValues) -> Array:
    """Return the residual to which a row at `index` survives with the probability `u`."""
    cumulative = xp.pad(xp.cumsum(hazards, axis=1), ((0, 0), (1, 0)))
    # The nodes' rows are concatenated into one increasing sequence, which is searched once.
    offsets = xp.cumsum(cumulative[:, -1] + 1) - cumulative[:, -1] - 1
    sequence, first = (cumulative + offsets[:, None]).ravel(), node * (BIN_COUNT + 1)
    target = GridIndex(first + index.node, index.fraction).interpolate(sequence) - xp.log(u)
    target = xp.minimum(target, take(sequence, first + BIN_COUNT))
    return locate(sequence, target).interpolate(xp.tile(BIN_EDGES.astype(u.dtype), _NODE_COUNT), 0)


def _impute_continuous(
    sample: Sample, design: Design, weight: RowValues, effects: Array, y: RowValues, event: RowMask
) -> RowValues:
    """Return a value beyond each y, which has no ties."""
    valid_mask = sample.weight > 0
    minimum, maximum = xp.where(valid_mask, y, xp.inf).min(), xp.where(valid_mask, y, -xp.inf).max()
    link = tree_take(
        make_links(design, y, weight * event, xp.array([-xp.inf, xp.inf], y.dtype))[0], 1
    )
    values = xp.where(valid_mask, xp.clip(link.forward(y), -1e12, 1e12), 0)
    curves = fit_location_scale(design, Problem(values, weight, np.False_, effects, event)).held_out
    nodes, coordinate = design.make_shape_index(curves[0], weight, _NODE_COUNT)
    spacings = (
        estimate_spacing(
            xp.sort(xp.where(event & valid_mask, a, xp.inf)), (event & valid_mask).sum()
        )
        for a in (values, values - curves[0])
    )
    location, log_scale = xp.where(is_adjustment_harmful(*spacings), 0, curves)
    # Rows adjacent in x get distant probabilities, so the imputation adds little noise.
    ranks = xp.cumsum(take(valid_mask & ~event, sample.x_order))
    u = compute_golden_sequence(take(ranks, invert_permutation(sample.x_order)), y.dtype)
    index = locate_residuals((values - location) * xp.exp(-log_scale))
    node = locate(nodes, coordinate).nearest
    hazards = _estimate_hazards(index, node, weight / effects[1], event, design.config.imputation)
    z = _invert_survival(hazards, index, node, u)
    # A row far past every event has no estimated hazard, and survives past the last row.
    lower = xp.where(z < BIN_EDGES[-2].item(), y, maximum + (maximum - minimum) * u)
    return xp.maximum(link.inverse(location + xp.exp(log_scale) * z), lower)


class _Stretch(NamedTuple):
    """Gives each atom of the event times an interval, in which its events have a usual density."""

    times: RowValues  # of the events at atoms, sorted and padded with infinity
    spacing: Array

    @classmethod
    def from_events(cls, y: RowValues, event: RowMask, config: SupportConfig) -> "_Stretch":
        times = xp.sort(xp.where(event, y, xp.inf))
        counts = searchsorted(times, times) - searchsorted(times, times, "left")
        atom_mask = counts >= xp.maximum(
            config.min_atom_fraction * event.sum(), config.min_atom_ratio
        )
        others = xp.sort(xp.where(atom_mask, xp.inf, times))
        count = xp.isfinite(others).sum()
        low, high = xp.where(count > 0, take(others, np.array([1, 3], "int32") * count // 4), 0)
        spacing = safe_divide(2 * (high - low), count.astype(y.dtype))
        return cls(xp.sort(xp.where(atom_mask, times, xp.inf)), spacing)

    def forward(self, y: RowValues, fraction: RowValues) -> RowValues:
        before, through = (
            searchsorted(self.times, y, side).astype(y.dtype) for side in ("left", "right")
        )
        return y + self.spacing * (before + fraction * (through - before))

    def inverse(self, values: RowValues) -> RowValues:
        centres = self.times + self.spacing * (xp.arange(len(values), dtype=values.dtype) + 0.5)
        count = searchsorted(centres, values)
        limits = xp.pad(self.times, 1, constant_values=(-np.inf, np.inf))
        shifted = values - self.spacing * count.astype(values.dtype)
        return xp.clip(shifted, take(limits, count), take(limits, count + 1))


def impute_censored(sample: Sample, design: Design, weight: RowValues, effects: Array) -> Sample:
    event, valid_mask = sample.marks.event, sample.weight > 0
    y, unit = sample.y, sample.response_unit
    assert event is not None
    minimum, maximum = sample.y_range
    times = get_distinct(xp.sort(xp.where(event & valid_mask, y, xp.inf)))
    count = xp.isfinite(times).sum()
    step = safe_divide(take(times, count - 1) - times[0], count - 1) + (count == 1) * unit
    is_lattice = design.config.imputation.min_lattice_ties * count <= (event & valid_mask).sum()
    # On a lattice, an event happened at some time since the previous one.
    rank = searchsorted(times, y)
    interval = xp.where(rank > 1, y - take(times, xp.maximum(rank - 2, 0)), step)
    interval = xp.where(minimum >= 0, xp.minimum(interval, y), interval) * (event & is_lattice)
    u = compute_golden_sequence(xp.cumsum(valid_mask), y.dtype)
    stretch = _Stretch.from_events(y, event & valid_mask & ~is_lattice, design.config.support)
    jittered = stretch.forward(y, xp.where(event, u, 1)) - interval * u
    imputed = stretch.inverse(_impute_continuous(sample, design, weight, effects, jittered, event))
    rounded = take(times, xp.minimum(searchsorted(times, imputed), len(y) - 1))
    past_end = maximum + xp.ceil(step / unit) * unit  # an integer, so that counts remain counts
    imputed = xp.where(is_lattice, xp.where(xp.isfinite(rounded), rounded, past_end), imputed)
    marks = sample.marks._replace(event=None)
    return replace_rows(sample, y=xp.where(event, y, imputed), marks=marks)
