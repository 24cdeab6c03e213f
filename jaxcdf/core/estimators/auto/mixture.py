"""The pilot's distribution: atoms, and a mixture of continuous components.

A component's normal score is a monotone spline of the standardised y. Everything here broadcasts
over a trailing axis of points.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.estimators.base import QUERY_METHODS, Distribution
from jaxcdf.core.grid import locate
from jaxcdf.core.numerics.arrays import cummax, matmul, safe_divide, searchsorted, take
from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.compilation import jit_methods
from jaxcdf.core.numerics.control_flow import (
    cond,
    custom_jvp,
    fori_loop,
    tree_where,
    vmap,
    while_loop,
)
from jaxcdf.core.numerics.types import PyTreeDataclass, Scalar
from jaxcdf.core.smoothing.step_function import relax_level

from .link import Link
from .monotone_spline import MonotoneSpline, clip_to_unit
from .residual_distribution import CLASS_COUNT, Shape
from .support import Support

_MEAN_SCORES = np.linspace(-5.5, 5.5, 111)
_MEAN_MASSES = np.exp(-(_MEAN_SCORES**2) / 2) / np.exp(-(_MEAN_SCORES**2) / 2).sum()
_SECANT_STEPS, _MAX_ROOT_STEPS = 8, 80  # after the secant steps, every other step is a bisection


class TableRow(NamedTuple):
    """A table between two of its nodes. Only the requested entries are interpolated."""

    table: Float[Array, "nodes classes"]
    offset: Array  # of the preceding node, in the flattened table
    fraction: Array

    @classmethod
    def from_shape(cls, shape: Shape, coordinate: Array) -> "TableRow":
        index = locate(shape.nodes, coordinate)
        return cls(shape.table, index.node * shape.table.shape[1], clip_to_unit(index.fraction))

    def get_entry(self, column: Array | int) -> Array:
        flat, index = self.table.ravel(), self.offset + column
        low = take(flat, index)
        return low + self.fraction * (take(flat[self.table.shape[1] :], index) - low)

    def dot(self, values: Array) -> Array:
        node = self.offset // self.table.shape[1]
        return TableRow(matmul(self.table, values)[:, None], node, self.fraction).get_entry(0)


class MixtureComponent(PyTreeDataclass):
    link: Link
    weight: Array
    location: Array
    scale: Array
    knots: Array
    scores: TableRow  # at the knots
    bounds: Float[Array, " 2"]
    truncated: Float[Array, " 2"]  # the masses beyond the bounds, which are removed

    def truncate(self) -> "MixtureComponent":
        def compute_outer_mass(bound: Array, side: Array) -> Array:
            def compute_mass(_: Array) -> Array:
                score = self.compute_score(xp.where(xp.isfinite(bound), bound, 0))
                return xp.minimum(special.ndtr(side * score), 1 - 1e-6)

            return cond(xp.isfinite(bound), compute_mass, xp.zeros_like(self.location))

        sides = np.array([1, -1], self.scale.dtype)
        return self.replace(truncated=vmap(compute_outer_mass, self.bounds, sides))

    @property
    def retained_mass(self) -> Array:
        return xp.maximum(1 - self.truncated.sum(axis=0), 1e-6)

    def _get_truncated(self, side: Scalar) -> Array:
        return xp.where(side > 0, self.truncated[0], self.truncated[1])

    def compute_score(self, y: Array) -> Array:
        """Return the normal score before truncation."""
        z = xp.clip((self.link.forward(y) - self.location) / self.scale, -1e15, 1e15)
        return MonotoneSpline(self.knots, self.scores.get_entry).evaluate(z)

    def compute_tail(self, t: Array, score: Array, side: Scalar) -> Array:
        """Return the weighted mass below t, which has that score, or above it if `side` is -1."""
        mass = special.ndtr(side * score) - self._get_truncated(side)
        mass = xp.where(t >= self.bounds[1], side > 0, clip_to_unit(mass / self.retained_mass))
        return self.weight * xp.where(t <= self.bounds[0], side < 0, mass)

    def invert_score(self, score: Array) -> Array:
        """Return the y that has that normal score after truncation."""

        def undo_truncation(score: Array) -> Array:
            side = xp.where(score > 0, -1, 1).astype(score.dtype)
            mass = special.ndtr(side * score) * self.retained_mass + self._get_truncated(side)
            original = side * special.ndtri(xp.clip(mass, xp.finfo(mass.dtype).tiny, 1 - 1e-7))
            return xp.where(self.truncated.sum(axis=0) > 0, original, score)

        score = score + xp.zeros_like(self.location)
        score = cond((self.truncated > 0).any(), undo_truncation, score)
        z = MonotoneSpline(self.knots, self.scores.get_entry).invert(score)
        return xp.clip(self.link.inverse(self.location + self.scale * z), *self.bounds)


def _compute_scores(components: MixtureComponent, t: Array) -> Array:
    return vmap(lambda component: component.compute_score(t), components)


def _compute_tail(
    components: MixtureComponent, t: Array, side: Scalar = 1, scores: Any = None
) -> Array:
    scores = _compute_scores(components, t) if scores is None else scores
    return vmap(lambda one, score: one.compute_tail(t, score, side), components, scores).sum(axis=0)


def _compute_score_error(components: MixtureComponent, score: Array, t: Array) -> Array:
    side, limits = xp.where(score > 0, -1, 1).astype(t.dtype), xp.finfo(t.dtype)
    mass = xp.clip(_compute_tail(components, t, side), limits.tiny, 1 - limits.epsneg)
    return side * special.ndtri(mass) - score


def _differentiate_root(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    t = _find_root(*primals)
    _, shift = jax.jvp(functools.partial(_compute_score_error, t=t), primals[:2], tangents[:2])
    compute_error = functools.partial(_compute_score_error, *primals[:2])
    return t, -safe_divide(shift, jax.jvp(compute_error, (t,), (xp.ones_like(t),))[1])


@custom_jvp(_differentiate_root)
def _find_root(components: MixtureComponent, score: Array, low: Array, high: Array) -> Array:
    """Invert the mixture's normal score by the Pegasus method (Dowell and Jarratt, 1972)."""
    eps = xp.finfo(low.dtype).eps

    def is_open(old: Array, new: Array, error: Array) -> Array:
        return (abs(error) > eps**0.7) & (abs(old - new) > abs(new) * eps)

    def take_step(state: PyTree) -> PyTree:
        count, old, new, old_error, new_error = state
        fraction = safe_divide(abs(new_error), abs(new_error) + abs(old_error))
        fraction = xp.where((count >= _SECANT_STEPS) & (count % 2 == 0), 0.5, fraction)
        fraction = xp.where(count < 2, count.astype(low.dtype), fraction)  # each end comes first
        t = xp.where(is_open(old, new, new_error), new + (old - new) * fraction, new)
        error = _compute_score_error(components, score, t)
        damped = old_error * safe_divide(abs(new_error), abs(new_error + error))
        has_crossed = (error * new_error < 0) & (count > 0)
        old, old_error = tree_where(has_crossed, (new, new_error), (old, damped))
        return count + 1, old, t, old_error, error

    def is_running(state: PyTree) -> Array:
        return (state[0] < _MAX_ROOT_STEPS) & is_open(state[1], state[2], state[-1]).any()

    ones = xp.ones_like(low)
    return while_loop(is_running, take_step, (np.int32(0), high, low, ones, -ones))[2]


def _compute_quantile(components: MixtureComponent, q: Array) -> Array:
    score, active_mask = special.ndtri(q), components.weight > 0
    values = vmap(lambda component: component.invert_score(score), components).T

    def solve(low: Array) -> Array:
        return _find_root(components, score, low, xp.where(active_mask, values, -xp.inf).T.max(0))

    return cond(active_mask.sum() > 1, solve, xp.where(active_mask, values, xp.inf).T.min(0))


@jit_methods(*QUERY_METHODS)
class Mixture(Distribution):
    components: MixtureComponent  # stacked
    support: Support
    masses: TableRow  # of the atoms, and last of the continuous part
    is_finite: Array

    def exists(self) -> Array:
        return self.is_finite

    @property
    def continuous_mass(self) -> Array:
        return self.masses.get_entry(CLASS_COUNT - 1)

    @property
    def _atom_count(self) -> Array:
        return xp.isfinite(self.support.atoms).sum(dtype="int32")

    def _to_continuous(self, t: Array) -> Array:
        """Return the upper end of the interval that rounds to the last lattice value up to t."""
        return self.support.lattice.round_down(t) + self.support.lattice.step / 2

    def _sum_first_atoms(self, count: Array) -> Array:
        sums = xp.pad(xp.cumsum(self.masses.table[:, :-1], axis=1), ((0, 0), (1, 0)))
        return self.masses._replace(table=sums).get_entry(xp.minimum(count, self._atom_count))

    def sum_atoms_through(self, t: Array) -> Array:
        return self._sum_first_atoms(searchsorted(self.support.atoms, t))

    def _sum_remaining_atoms(self, count: Array) -> Array:
        sums = xp.pad(xp.cumsum(self.masses.table[:, -2::-1], axis=1), ((0, 0), (1, 0)))[:, ::-1]
        mass = self.masses._replace(table=sums).get_entry(xp.minimum(count, self._atom_count))
        return xp.where(count < self._atom_count, mass, 0)

    def _sum_tail(self, t: Array, sum_atoms: Callable[[Array], Array], side: int) -> Array:
        mass = sum_atoms(searchsorted(self.support.atoms, t))
        mass += self.continuous_mass * _compute_tail(self.components, self._to_continuous(t), side)
        return xp.where(mass > 1 - 8 * xp.finfo(t.dtype).eps, 1, mass)

    def cdf(self, t: Array) -> Array:
        return self._sum_tail(t, self._sum_first_atoms, 1)

    def sf(self, t: Array) -> Array:
        return self._sum_tail(t, self._sum_remaining_atoms, -1)

    raw_sf = sf

    def log_density(self, t: Array) -> Array:
        """Of the continuous part. For discrete y, it is that of a variable which rounds to y."""
        lower, upper = self.support.continuous_bounds

        def evaluate(component: MixtureComponent) -> Array:
            score, slope = jax.jvp(component.compute_score, (t,), (xp.ones_like(t),))
            factor = slope * component.weight / component.retained_mass
            term = xp.log(xp.where(factor > 0, factor, 1)) - score * score / 2
            return xp.where(factor > 0, term, xp.finfo(t.dtype).min)

        total = special.logsumexp(vmap(evaluate, self.components), axis=0)
        mass = xp.where(self.support.is_discrete, 1, self.continuous_mass)
        total += xp.log(mass / math.sqrt(2 * math.pi))
        return xp.where((t > lower) & (t < upper), total, -xp.inf)

    def density(self, t: Array) -> Array:
        return xp.exp(self.log_density(t))

    def z_score(self, y: Array) -> Array:
        atoms, t = self.support.atoms, self.support.lattice.round_down(y)
        count, scores = searchsorted(atoms, y), _compute_scores(self.components, t)
        count_below = count - (take(atoms, xp.maximum(count - 1, 0)) == y)
        below, above = (
            (sum_atoms(count_below) + sum_atoms(count)) / 2
            + self.continuous_mass * _compute_tail(self.components, t, side, scores)
            for sum_atoms, side in ((self._sum_first_atoms, 1), (self._sum_remaining_atoms, -1))
        )
        tail, tiny = xp.minimum(below, above), xp.finfo(y.dtype).tiny ** 0.9
        # Where the tail underflows, or discrete y has none, the widest component gives the score.
        widest = xp.where(self.components.weight > 0, abs(scores).T, xp.inf).T.min(axis=0)
        outer_atom = xp.where(below < above, 0, xp.maximum(self._atom_count - 1, 0))
        min_tail = self.support.is_discrete * (tail == 0) * self.masses.get_entry(outer_atom) / 4
        magnitude = -special.ndtri(xp.maximum(tail, xp.maximum(min_tail, tiny)))
        magnitude = xp.maximum(magnitude, xp.where(tail > tiny, 0, widest))
        return xp.where(below < above, -magnitude, magnitude)

    def _draw_level(self, value: Array, uniform: Array) -> Array:
        """Return the continuous part's CDF, at a random point of a lattice value's interval."""
        step = self.support.lattice.step
        low = _compute_tail(self.components, value - step / 2)

        def add_fraction(low: Array) -> Array:
            return low + uniform * (_compute_tail(self.components, value + step / 2) - low)

        return cond(step > 0, add_fraction, low)

    def compute_randomized_score(self, y: Array, jittered: Array, uniform: Array) -> Array:
        """Return a score that is standard normal despite ties. `uniform` spreads an atom's mass."""
        count = searchsorted(self.support.atoms, y)
        is_atom = take(self.support.atoms, xp.maximum(count - 1, 0)) == y
        below, through = self._sum_first_atoms(count - is_atom), self._sum_first_atoms(count)
        value = xp.where(self.support.lattice.step > 0, y, jittered)
        level = self.continuous_mass * self._draw_level(value, uniform)
        return special.ndtri(xp.clip(level + below + uniform * (through - below), 1e-7, 1 - 1e-7))

    def _locate_level(self, level: Array) -> tuple[Array, Array]:
        """Return how many atoms the CDF passes below `level`, and whether the next one holds it."""
        atoms, is_discrete = self.support.atoms, self.support.is_discrete
        zero = xp.zeros_like(self.components.location[0])

        def add_atom(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            t = self._to_continuous(xp.where(k < self._atom_count, atoms[k], 0))
            tail = cond(~is_discrete, lambda _: _compute_tail(self.components, t), zero)
            start, end = (
                self.continuous_mass * tail + self._sum_first_atoms(j) for j in (k, k + 1)
            )
            return state[0] + (end < level), state[1] | (start < level) & (level <= end)

        def add_if_present(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return cond(k < self._atom_count, functools.partial(add_atom, k), state)

        zeros, max_count = xp.zeros_like(level + zero, "int32"), self.support.max_atom_count
        count, is_at_atom = fori_loop(max_count, add_if_present, (zeros, zeros > 0))
        return count, is_at_atom | is_discrete

    def quantile(self, q: Array) -> Array:
        lattice, (count, is_at_atom) = self.support.lattice, self._locate_level(relax_level(q))
        atom = take(self.support.atoms, xp.clip(count, 0, xp.maximum(self._atom_count - 1, 0)))

        def search_between_atoms(_: Array) -> Array:
            level = safe_divide(q - self._sum_first_atoms(count), self.continuous_mass, 0.5)
            limits = xp.finfo(q.dtype)
            t = _compute_quantile(self.components, xp.clip(level, limits.tiny, 1 - limits.epsneg))
            # The CDF reaches a level at the upper end of a value's interval, which is not the next.
            t = xp.maximum(t, self.support.continuous_bounds[0] + lattice.step / 2)
            t = lattice.round_down(
                t + lattice.step * (0.5 - xp.sqrt(limits.eps) - lattice.tolerance)
            )
            # Rounding can leave the total mass below a level, past an atom at the upper bound.
            passed = xp.where(count > 0, take(self.support.atoms, xp.maximum(count - 1, 0)), t)
            return xp.where(is_at_atom, atom, xp.maximum(t, passed))

        return cond(~self.support.is_discrete, search_between_atoms, atom)

    def mean(self) -> Array:
        atoms, mass = self.support.atoms, self.continuous_mass
        scores, weights = (
            xp.asarray(nodes, mass.dtype).reshape(-1, *[1] * mass.ndim)
            for nodes in (_MEAN_SCORES, _MEAN_MASSES)
        )
        means = vmap(
            lambda c: c.weight * (c.invert_score(scores) * weights).sum(0), self.components
        )
        return self.masses.dot(xp.where(xp.isfinite(atoms), atoms, 0)) + mass * means.sum(axis=0)

    def atoms(self) -> tuple[Array, Array]:
        quadrature, atoms = super().atoms(), self.support.atoms
        padding = 0, len(quadrature[0]) - CLASS_COUNT
        values = xp.pad(cummax(xp.where(xp.isfinite(atoms), atoms, -xp.inf)), padding, "edge")
        masses = xp.pad(self.masses.get_entry(xp.arange(CLASS_COUNT)), padding)
        return tree_where(self.support.is_discrete, (values, masses), quadrature)
