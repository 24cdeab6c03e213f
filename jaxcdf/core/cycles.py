"""Periodic components: a line in the periodogram, and a harmonic regression at its frequency."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.grid import GridIndex
from jaxcdf.core.numerics.arrays import average, matmul, safe_divide, segment_sum, take
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, fori_loop, scan
from jaxcdf.core.numerics.types import RowValues

from .grid import NODES


@dataclasses.dataclass(frozen=True)
class CycleConfig:
    max_cycles: int = 3  # as for a day, a week and a year
    harmonic_count: int = 8
    # A line is compared with the ordinates from 3 to 12 Fourier frequencies away on each side.
    # Slower cycles are left to the splines.
    neighbours: tuple[int, int] = (3, 12)
    # Without cycles, the error on a generated truth of up to 45 cycles is up to twice as high.
    false_alarm_rate: float = 1e-4
    max_bins: int = 2**16  # which resolve 16,384 cycles
    max_rows: int = 2**17  # of a larger sample, evenly spaced rows are used, to save time
    trend_degree: int = 10
    residual_clip: float = 6.0  # in mean absolute residuals


CYCLES = CycleConfig()
_OVERSAMPLING = 2


def _make_harmonics(phase: Array) -> Array:
    angles = (
        2
        * np.pi
        * (phase % 1)[..., None]
        * np.arange(1, CYCLES.harmonic_count + 1, dtype=phase.dtype)
    )
    return xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=-1)


class Cycles(NamedTuple):
    origin: Array
    span: Array
    counts: Float[Array, " cycles"]  # across the span; zero if unused
    coefficients: Float[Array, "cycles terms"]

    @classmethod
    def make_empty(cls, dtype: np.dtype) -> "Cycles":
        coefficients = xp.zeros((CYCLES.max_cycles, 2 * CYCLES.harmonic_count), dtype)
        return cls(xp.zeros((), dtype), xp.zeros((), dtype), coefficients[:, 0], coefficients)

    def evaluate(self, x: Array) -> Array:
        u = safe_divide(x - self.origin, self.span)

        def add_cycle(total: Array, cycle: PyTree) -> tuple[Array, None]:
            def add(total: Array) -> Array:
                values = matmul(_make_harmonics(xp.nan_to_num(u) * cycle[0]), cycle[1])
                return total + values * ~xp.isnan(u)

            return cond(cycle[0] > 0, add, total), None

        return scan(add_cycle, xp.zeros_like(x), (self.counts, self.coefficients))[0]

    def make_error_terms(self, x: Float[Array, " points"]) -> Float[Array, "points terms"]:
        """Return orthonormal terms for the errors of the coefficients and of the frequencies."""
        u = xp.nan_to_num(safe_divide(x - self.origin, self.span))[:, None]
        harmonics = _make_harmonics(u * self.counts) * 2**0.5
        # The harmonic after the last one that is used may be too weak to detect.
        magnitudes = abs(self.coefficients).reshape(len(self.counts), 2, -1).sum(axis=1)
        mask = (magnitudes + xp.pad(magnitudes[:, :-1], ((0, 0), (1, 0)))) > 0
        drifts = (
            harmonics[..., :: CYCLES.harmonic_count] * (6**0.5 * u * (self.counts > 0))[..., None]
        )
        return xp.concatenate([harmonics * xp.tile(mask, 2), drifts], axis=2).reshape(len(u), -1)


def _bin_linearly(u: RowValues, values: RowValues, count: int) -> tuple[Array, GridIndex]:
    position = u * (count - 1)
    node = xp.minimum(position.astype("int32"), count - 2)
    fraction = position - node.astype(u.dtype)
    sums = segment_sum(values * (1 - fraction), node, count)
    return sums + segment_sum(values * fraction, node + 1, count), GridIndex(node, fraction)


def _remove_trend(u: RowValues, y: RowValues, weight: RowValues) -> RowValues:
    """Remove a polynomial. A piecewise trend would leave a line at the frequency of its pieces."""

    def clip(values: RowValues) -> RowValues:
        limit = CYCLES.residual_clip * average(abs(values), weight)
        return xp.clip(values, -limit, limit)

    y = clip(clip(y))
    (sums, index), (totals, _) = (_bin_linearly(u, a, NODES) for a in (weight * y, weight))
    terms = np.polynomial.legendre.legvander(np.linspace(-1, 1, NODES), CYCLES.trend_degree)
    terms = terms.astype(u.dtype)
    gram = (
        matmul(terms.T * totals, terms)
        + (1 + 1e-4 * totals.sum()) * xp.eye(terms.shape[1], dtype=u.dtype) / 10
    )
    return clip(y - index.interpolate(matmul(terms, xp.linalg.solve(gram, matmul(sums, terms)))))


def _find_line(u: RowValues, weighted: RowValues, max_frequency: Array) -> Array:
    """Return the frequency that most exceeds its neighbours by Fisher's test, or zero."""
    count, (inner, outer) = min(1 << (2 * len(u)).bit_length(), CYCLES.max_bins), CYCLES.neighbours
    spectrum = xp.fft.rfft(_bin_linearly(u, weighted, count + 1)[0], _OVERSAMPLING * count)
    power = (xp.square(spectrum.real) + xp.square(spectrum.imag))[: _OVERSAMPLING * count // 4]
    offsets, margin = _OVERSAMPLING * np.arange(inner, outer + 1), _OVERSAMPLING * outer
    padded, size = xp.pad(power, margin, "edge"), 2 * len(offsets)
    background = sum(padded[margin + k :][: len(power)] for k in np.r_[-offsets, offsets].tolist())
    frequencies = xp.arange(len(power), dtype=u.dtype) / _OVERSAMPLING
    min_ratio = (xp.maximum(max_frequency, 1) / CYCLES.false_alarm_rate) ** (1 / size) - 1
    mask = (power > min_ratio * background) & (frequencies > outer) & (frequencies <= max_frequency)
    return take(frequencies, xp.argmax(power * mask))


def _fit_harmonics(
    u: RowValues, y: RowValues, weight: RowValues, frequency: Array, max_frequency: Array
) -> tuple[Array, Array]:
    """Return the refined frequency, and coefficients that are shrunk by their significance."""
    orders, u = np.arange(1, CYCLES.harmonic_count + 1, dtype=u.dtype), u - 0.5

    def regress(frequency: Array) -> tuple[Array, Array, Array]:
        terms = _make_harmonics(u * frequency)
        terms *= xp.tile((orders * frequency <= max_frequency + 1) | (orders == 1), 2)
        gram = matmul(terms.T * weight, terms) + xp.eye(terms.shape[1], dtype=u.dtype) / 2
        coefficients = xp.linalg.solve(gram, matmul(weight * y, terms))
        return terms, coefficients, y - matmul(terms, coefficients)

    def take_gauss_newton_step(_: Array, frequency: Array) -> Array:
        terms, coefficients, residuals = regress(frequency)
        cosines, sines = coefficients.reshape(2, -1) * orders
        slope = 2 * np.pi * u * matmul(terms, xp.concatenate([sines, -cosines]))
        step = safe_divide(matmul(weight * slope, residuals), matmul(weight * slope, slope))
        return frequency + xp.clip(step, -0.3, 0.3)

    frequency = fori_loop(5, take_gauss_newton_step, frequency)
    _, coefficients, residuals = regress(frequency)
    null_power = safe_divide(4 * average(residuals**2, weight), weight.sum())
    power = xp.square(coefficients).reshape(2, -1).sum(axis=0)
    factors = xp.maximum(1 - xp.square(safe_divide(3 * null_power, power, 1)), 0)
    return frequency, coefficients * xp.tile(factors, 2)


def fit_cycles(x: RowValues, y: RowValues, weight: RowValues, distinct_count: Array) -> Cycles:
    """Fit centred y, with weights that sum to the effective sample size."""
    stride = -(-len(x) // CYCLES.max_rows)
    x, y, weight = x[::stride], y[::stride], weight[::stride]
    low, high = xp.where(weight > 0, x, xp.inf).min(), xp.where(weight > 0, x, -xp.inf).max()
    low, high = (xp.where(weight.sum() > 0, end, 0) for end in (low, high))
    u = xp.clip(xp.nan_to_num(safe_divide(x - low, high - low)), 0, 1)
    y, max_frequency = xp.where(weight > 0, y, 0), (distinct_count / 2).astype(x.dtype)
    unused = xp.zeros((), x.dtype), xp.zeros(2 * CYCLES.harmonic_count, x.dtype)

    def add_cycle(state: PyTree, _: Array) -> tuple[PyTree, PyTree]:
        def search(state: PyTree) -> PyTree:
            y, residuals = state[0], _remove_trend(u, state[0], weight)

            def fit(line: PyTree) -> PyTree:
                cycle = _fit_harmonics(u, residuals, weight, line[1][0], max_frequency)
                return y - matmul(_make_harmonics((u - 0.5) * cycle[0]), cycle[1]), cycle

            frequency = _find_line(u, weight * residuals, max_frequency)
            return cond(frequency > 0, fit, (y, (frequency, unused[1])))

        y, cycle = cond(state[1], search, (state[0], unused))
        return (y, cycle[0] > 0), cycle

    frequencies, coefficients = scan(add_cycle, (y, xp.array(True)), np.arange(CYCLES.max_cycles))[
        1
    ]
    return Cycles((low + high) / 2, high - low, frequencies, coefficients)
