"""What a band is for, and its evaluation at any number of points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import apply_batches, get_batch_size, tree_take
from jaxcdf.core.numerics.types import AnyArray, Points, PyTreeDataclass

from .critical_values import Tests, convert_to_student
from .fit_posterior import Posterior
from .residuals import KNOT_INDICES

Bounds = tuple[Float[Array, "values points"], Float[Array, "values points"]]


class Quantity(PyTreeDataclass):
    def locate(self, posterior: Posterior, points: Points) -> Any:
        """Return what the other methods are given as `local`, with its `degrees_of_freedom`."""
        raise NotImplementedError

    def count_tests(self, local: Any) -> Tests:
        raise NotImplementedError

    def compute_bounds(self, local: Any, z: Array, centre: Array) -> Bounds:
        """`centre` is the default fit's estimate."""
        raise NotImplementedError


class Job(NamedTuple):
    """One fit, and what is asked of it. Several batches are located anew in each pass."""

    posterior: Posterior
    quantity: Quantity
    points: Points
    centre: Float[Array, "points values"]
    local: PyTree = None  # of all points, if they are one batch

    @property
    def _cost(self) -> int:
        return (
            self.posterior.locations.root.shape[-1]
            + len(KNOT_INDICES) * (16 + self.centre.shape[1]) // 4
        )

    def locate_if_small(self) -> "Job":
        if get_batch_size(self._cost, len(self.points)) < len(self.points):
            return self
        return self._replace(local=self.quantity.locate(self.posterior, self.points))

    def _map(self, function: Callable[..., PyTree], *items: AnyArray) -> PyTree:
        return apply_batches(lambda batch: function(*batch), items, self._cost)

    def count_tests(self) -> Tests:
        def count(points: Points, previous: Points) -> Tests:
            local = self.quantity.locate(self.posterior, xp.concatenate([previous[:1], points]))
            return tree_take(self.quantity.count_tests(local), np.s_[1:])

        if self.local is None:
            tests = self._map(count, self.points, xp.roll(self.points, 1, axis=0))
        else:
            tests = self.quantity.count_tests(self.local)
        correlation, extra_count = map(xp.nan_to_num, tests[:2])
        return Tests(correlation, extra_count, tests.is_bounded)

    def compute_bounds(self, z: Array) -> tuple[Array, Array]:
        def compute(points: Points, z: Array, centre: Array) -> tuple[Array, Array]:
            local = self.local or self.quantity.locate(self.posterior, points)
            z = convert_to_student(z, local.degrees_of_freedom)
            lower, upper = self.quantity.compute_bounds(local, z, centre.T)
            return lower.T, upper.T

        return self._map(compute, self.points, z, self.centre)
