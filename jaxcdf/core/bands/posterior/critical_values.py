"""Critical values for the maximum of a Gaussian process over points and levels.

That maximum is distributed as that of as many independent tests as the process has upcrossings.
"""

import enum
from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Float

from jaxcdf.core.numerics.backend import special, xp
from jaxcdf.core.numerics.control_flow import fori_loop
from jaxcdf.core.numerics.types import Scalar

from .config import BAND

_TYPICAL_Z = 3.0  # tests over the levels are counted here, and grow about as the root of z
_REFERENCE_Z = 1.96


class Scope(enum.IntEnum):
    """What a band holds for at once. Each contains the one before."""

    NONE = 0
    EACH_X = 1
    ALL = 2


class Tests(NamedTuple):
    """What each point adds to a joint claim."""

    correlation: Float[Array, " points"]  # with the previous point
    extra_count: Float[Array, " points"]  # of the tests at the point, beyond its first
    is_bounded: Bool[Array, " points"]


def count_new_tests(correlation: Array, z: Scalar = _TYPICAL_Z) -> Array:
    """Return the probability that a test rejects and its neighbour does not, relative to one."""
    magnitude = abs(correlation)
    # A repeated test adds nothing, but the root would magnify its rounding error.
    distance = xp.where(magnitude < 1 - 64 * xp.finfo(magnitude.dtype).eps, 1 - magnitude, 0)
    return special.erf(z * xp.sqrt(xp.maximum(distance, 1e-30) / (1 + magnitude) / 2))


def compute_critical_value(tests: Tests, level: Array, scope: Array) -> Float[Array, " points"]:
    """Over the points, the bound is that of Hunter (1976)."""

    def refine(_: Array, z: Array) -> Array:
        local = 1 + (scope >= Scope.EACH_X) * tests.extra_count * xp.sqrt(z / _TYPICAL_Z)
        # Half of each step counts at either end of it.
        steps = xp.pad(count_new_tests(tests.correlation[1:], z[1:]), 1, constant_values=1)
        joint = ((steps[1:] + steps[:-1]) / 2 * local * tests.is_bounded).sum()
        count = xp.where(scope == Scope.ALL, xp.maximum(joint, local), local)
        return -special.ndtri(-xp.expm1(xp.log(level) / count) / 2).astype(z.dtype)

    z = fori_loop(3, refine, xp.full_like(tests.correlation, _TYPICAL_Z))
    pointwise = -special.ndtri((1 - level) / 2).astype(z.dtype)
    factor = BAND.joint_factor * (pointwise / _REFERENCE_Z) ** BAND.level_exponent
    return xp.maximum(factor * z, pointwise)


def convert_to_student(z: Array, degrees_of_freedom: Array) -> Array:
    """Return the quantile of Student's t that has the tail of z (Gaver and Kafadar, 1984)."""
    count = xp.maximum(degrees_of_freedom, 2)
    return xp.sqrt(count * xp.expm1(xp.minimum(z * z * (count - 1.5) / (count - 1) ** 2, 60)))
