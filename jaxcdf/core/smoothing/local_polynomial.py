"""Local polynomial weights. Every estimate at a point is a weighted sum over the rows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcdf.core.numerics import polynomial
from jaxcdf.core.numerics.arrays import bisect, matmul, safe_divide, take
from jaxcdf.core.numerics.control_flow import while_loop
from jaxcdf.core.numerics.types import (
    Matrix,
    Point,
    PyTreeDataclass,
    RowValues,
    Scalar,
    static_field,
)
from jaxcdf.core.sample import Sample
from jaxcdf.core.validation import MAX_COLUMNS, check_choice, check_column_count, check_integer

from .kernels import EPANECHNIKOV, KERNELS, Kernel, KernelLike, as_kernel

KINDS = ("continuous", "unordered", "ordered")
WINDOW_MARGIN = 1.001  # a window extends past its last row, where most kernels are zero
_MAX_NEWTON_STEPS = 80


class Window(NamedTuple):
    kernel: RowValues  # `shape` times the sample weight
    u: list[RowValues]  # (X - point) / h, for each continuous column
    h: Point  # after widening
    shape: RowValues


class LocalFit(NamedTuple):
    weights: RowValues  # they sum to one, or are zero in an empty window
    is_nonempty: Array


class Smoother(PyTreeDataclass):
    """The bandwidths and the form of the local fit, as `Tuning.smoother` gives them.

    Attributes
    ----------
    h : array of shape (columns,)
        The bandwidths, or None in `Tuning.form`.
    neighbours, degree, kernel, kinds
        As in `core.fit`.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.fit([1.0, 2.0, 3.0], [6.0, 4.0, 5.0], 1.5).pipeline.tuning.smoother.h.tolist()
    [1.5]
    """

    h: Any = None
    neighbours: Any = None
    degree: int = static_field(default=1)
    kernel: Kernel = static_field(default=EPANECHNIKOV)
    kinds: tuple[str, ...] = static_field(default=("continuous",))
    max_lag: Any = None  # rows within this lag in time are left out together
    periods: tuple[float, ...] = static_field(default=())  # if any, one for each column, or zero

    def fit_window(self, window: Window) -> LocalFit:
        """Return the weights of the local fit."""
        return Regression.from_window(window, self.degree).fit()

    def compute_offsets(self, sample: Sample, point: Point, column: int) -> RowValues:
        """Return X - point in a column, the shorter way round if it is circular."""
        offsets = sample.x[column] - point[column]
        if not self.circular_mask[column]:
            return offsets
        return offsets - self.periods[column] * jnp.round(offsets / self.periods[column])

    def are_dependent(self, group: Array, other: Array) -> Array:
        """Return whether rows with those values of `Marks.group` are left out together."""
        return group == other if self.max_lag is None else abs(group - other) <= self.max_lag

    def describe(self) -> str:
        """Return the form of the local fit, for the summary."""
        return f"degree {self.degree}, {self.kernel.name} kernel"

    def scale_bandwidths(self, factor: Scalar) -> "Smoother":
        """Multiply the bandwidths of the continuous columns by `factor`."""
        mask = np.array([kind == "continuous" for kind in self.kinds], self.h.dtype)
        return self.replace(h=(self.h * (factor * mask + (1 - mask))).astype(self.h.dtype))

    @property
    def runs_custom_code(self) -> bool:
        return super().runs_custom_code or self.kernel not in KERNELS.values()

    @property
    def is_univariate(self) -> bool:
        return self.kinds == ("continuous",) and not self.periods

    @property
    def unordered_mask(self) -> np.ndarray:
        return np.equal(self.kinds, "unordered")

    @property
    def circular_mask(self) -> np.ndarray:
        return np.array(self.periods or [0] * len(self.kinds)) > 0

    @property
    def continuous_columns(self) -> list[int]:
        return [column for column, kind in enumerate(self.kinds) if kind == "continuous"]

    @property
    def term_count(self) -> int:
        return math.comb(len(self.continuous_columns) + self.degree, self.degree)


def make_smoother(
    kinds: tuple[str, ...],
    degree: int | None = None,
    kernel: KernelLike | None = None,
    neighbours: int | Array | None = None,
    max_columns: int = MAX_COLUMNS,
    periods: tuple[float, ...] = (),
) -> Smoother:
    """Validate the options, and return a smoother without bandwidths."""
    check_column_count(len(kinds), max_columns)
    if neighbours is not None and not isinstance(neighbours, jax.Array):
        neighbours = check_integer("neighbours", neighbours)
    degree = int(check_choice("degree", 1 if degree is None else degree, (0, 1, 2)))
    kinds = tuple(check_choice("kind", kind, KINDS) for kind in kinds)
    kernel = as_kernel(EPANECHNIKOV if kernel is None else kernel)
    return Smoother(None, neighbours, degree, kernel, kinds, periods=periods)


def _find_neighbour_distance(sorted_x: RowValues, k: Scalar, at: Array) -> Array:
    """Return the distance from `at` to the k-th nearest finite value, or the farthest of fewer."""
    k, size = jnp.minimum(k, jnp.isfinite(sorted_x).sum()).astype(jnp.int32), len(sorted_x)

    def is_past_optimum(start: Array) -> Array:
        following = take(sorted_x, jnp.minimum(start + k, size - 1))
        return (start + k >= size) | (following - at >= at - take(sorted_x, start))

    start = bisect(is_past_optimum, size, jnp.shape(at))
    return jnp.maximum(at - take(sorted_x, start), take(sorted_x, start + k - 1) - at)


def _compute_category_kernel(sample: Sample, smoother: Smoother, point: Point) -> RowValues:
    product = jnp.ones_like(sample.y)
    for column, kind in enumerate(smoother.kinds):
        if kind != "continuous":
            distance, weight = jnp.abs(sample.x[column] - point[column]), smoother.h[column]
            if kind == "ordered":
                weight = jnp.exp(distance * jnp.log(jnp.maximum(weight, 1e-300))) * (weight > 0)
            product *= jnp.where(distance == 0, 1, weight)
    return product


def widen_bandwidths(sample: Sample, smoother: Smoother, point: Array, extra: int = 0) -> Array:
    """Return the bandwidths at `point`, increased until `neighbours + extra` rows are inside."""
    columns = smoother.continuous_columns
    if smoother.neighbours is None or not columns:
        return smoother.h
    k = smoother.neighbours + extra
    if smoother.is_univariate:
        distance = _find_neighbour_distance(sample.sorted_x, k, point)
        return jnp.maximum(smoother.h, WINDOW_MARGIN * distance)
    distances = [
        jnp.abs(smoother.compute_offsets(sample, point, c)) / smoother.h[c] for c in columns
    ]
    distance = lax.stop_gradient(jnp.stack(distances).max(axis=0))
    counts = lax.stop_gradient(_compute_category_kernel(sample, smoother, point))
    counts *= sample.weight > 0
    k = jnp.minimum(k, counts.sum() * (1 - 1e-6))

    def get_factor(step: Array) -> Array:
        return 1.05 ** step.astype(distance.dtype)

    step = bisect(lambda step: jnp.where(distance < get_factor(step), counts, 0).sum() >= k, 255)
    return smoother.scale_bandwidths(get_factor(step)).h


def compute_held_out_weights(sample: Sample, smoother: Smoother, leave_out: Array | None) -> Array:
    """Return the sample weights, zeroed at input row `leave_out` and at rows that depend on it."""
    if leave_out is None:
        return sample.weight
    group = sample.row if sample.marks.group is None else sample.marks.group
    held_out_group = jnp.where(sample.row == leave_out, group, 0).max()
    return jnp.where(smoother.are_dependent(group, held_out_group), 0, sample.weight)


def make_window(
    sample: Sample, smoother: Smoother, point: Point, leave_out: Array | None = None
) -> Window:
    """Return the product kernel at `point`."""
    weight = compute_held_out_weights(sample, smoother, leave_out)
    h = widen_bandwidths(sample, smoother, point, extra=int(leave_out is not None))
    shape, coordinates = _compute_category_kernel(sample, smoother, point), []
    for column in smoother.continuous_columns:
        u = smoother.kernel.standardiser(h[column])(smoother.compute_offsets(sample, point, column))
        u = jnp.clip(u, -1e4, 1e4)  # powers of a far outlier must not overflow
        nearest = lax.stop_gradient(jnp.where(weight > 0, jnp.abs(u), 1e4).min())
        shape *= smoother.kernel.relative(u, nearest)
        coordinates.append(u)
    return Window(jnp.where((smoother.h >= 0).all(), weight * shape, 0), coordinates, h, shape)


def compute_kernel_mass(sample: Sample, smoother: Smoother, point: Point) -> tuple[Array, Point]:
    """Return the weighted sum of K(u) at `point`, which is n h f(point), and the bandwidths."""
    window = make_window(sample, smoother, point)
    product = sample.weight * _compute_category_kernel(sample, smoother, point)
    for u in window.u:
        product *= smoother.kernel.shape(u) / smoother.kernel.area
    return product.sum(), window.h


class Regression(NamedTuple):
    """The polynomial basis of a window, centred at its weighted mean for the best conditioning."""

    kernel: RowValues
    basis: list[RowValues]
    gram: list[list[Array]] | Matrix
    origin: list[Array]  # the query point, in the coordinates of the basis
    degree: int

    @classmethod
    def from_window(cls, window: Window, degree: int) -> "Regression":
        kernel, total = window.kernel, window.kernel.sum()
        centres = [lax.stop_gradient(safe_divide((kernel * u).sum(), total)) for u in window.u]
        centred = [u - centre for u, centre in zip(window.u, centres, strict=True)]
        basis = polynomial.list_monomials(centred, degree, jnp.ones_like(kernel))
        gram: list[list[Array]] | Matrix
        if len(basis) <= 4:
            sums = {
                (i, j): (kernel * left * right).sum() if j else total
                for j, right in enumerate(basis)
                for i, left in enumerate(basis[: j + 1])
            }
            indices = range(len(basis))
            gram = [[sums[min(i, j), max(i, j)] for j in indices] for i in indices]
        else:
            design = jnp.stack(basis)
            gram = matmul(design * kernel, design.T)
        return cls(kernel, basis, gram, [-centre for centre in centres], degree)

    def evaluate_basis(self, coordinates: list[Array]) -> list[Array]:
        return polynomial.list_monomials(coordinates, self.degree, jnp.ones((), self.kernel.dtype))

    def combine(self, coefficients: list[Array]) -> RowValues:
        terms = [c * term for c, term in zip(coefficients, self.basis, strict=True)]
        return sum(terms[1:], terms[0])

    def fit(self, target: list[Array] | None = None) -> LocalFit:
        """Return the weights of the value at the point, or of another linear functional."""
        target = target or self.evaluate_basis(self.origin)
        coefficients, pivots = polynomial.solve(self.gram, target)
        return LocalFit(self.kernel * self.combine(coefficients), pivots[0] > 0)


def fit_locally(
    sample: Sample, smoother: Smoother, point: Point, leave_out: Array | None = None
) -> LocalFit:
    return smoother.fit_window(make_window(sample, smoother, point, leave_out))


class TiltedSmoother(Smoother):
    """The adjusted Nadaraya-Watson weights of Hall, Wolff and Yao (1999)."""

    def fit_window(self, window: Window) -> LocalFit:
        if window.u:
            window = window._replace(kernel=_tilt_kernel(window))
        return Regression.from_window(window, 0).fit()

    def describe(self) -> str:
        return f"{self.kernel.name} kernel"


def _tilt_kernel(window: Window) -> RowValues:
    """Return kernel / (1 + λ·z), where z = u K(u) and λ solves Σ weight z / (1 + λ·z) = 0.

    Without a solution, as when every neighbour lies on one side, the kernel is returned unchanged.
    """
    kernel = window.kernel
    weight, valid_mask = safe_divide(kernel, window.shape), kernel > 0
    z = [safe_divide(window.shape, lax.stop_gradient(kernel.max())) * u for u in window.u]
    constant_z = [lax.stop_gradient(jnp.where(valid_mask, column, 0)) for column in z]
    tolerance = 10 * jnp.finfo(kernel.dtype).eps
    is_one_sided = jnp.stack([(a.min() < 0) != (a.max() > 0) for a in constant_z]).any()

    def compute_newton_step(z: list[Array], denominator: Array) -> Array:
        """Return the relative change of 1 + λ·z."""
        scaled = [column / denominator for column in z]
        gram = [[(weight * left * right).sum() for right in scaled] for left in scaled]
        gradient = [(weight * column).sum() for column in scaled]
        step, _ = polynomial.solve(gram, gradient, about_origin=False)
        return jnp.asarray(sum(size * column for size, column in zip(step, scaled, strict=True)))

    def take_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        denominator, _, step_count = state
        change = lax.stop_gradient(compute_newton_step(constant_z, denominator))
        damping = 1 / jnp.maximum(1, -change.min() / 0.75)  # keeps 1 + λ·z positive
        return denominator * (1 + damping * change), jnp.square(change).max(), step_count + 1

    denominator, error, _ = while_loop(
        lambda state: (state[1] > tolerance) & (state[2] < _MAX_NEWTON_STEPS) & ~is_one_sided,
        take_step,
        (jnp.ones_like(kernel), jnp.ones((), kernel.dtype), jnp.zeros((), jnp.int32)),
    )
    is_solved = error <= tolerance
    denominator = jnp.where(is_solved, denominator, 1)
    # One more step, outside the loop, carries the derivative of the solution.
    gram = [[(left * right).sum() for right in constant_z] for left in constant_z]
    target = [(column * (denominator - 1)).sum() for column in constant_z]
    multipliers = lax.stop_gradient(polynomial.solve(gram, target, about_origin=False)[0])
    linear = 1 + sum(m * column for m, column in zip(multipliers, z, strict=True))
    denominator = jnp.where(valid_mask, denominator + linear - lax.stop_gradient(linear), linear)
    denominator = jnp.where(denominator > 0, denominator, 1)  # an invalid row can be past the pole
    return kernel / jnp.where(is_solved, denominator * (1 + compute_newton_step(z, denominator)), 1)
