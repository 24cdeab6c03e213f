"""What the core returns. A problem in the data is a status here, never an exception."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxcdf.core.numerics.backend import xp


class Status(enum.IntEnum):
    """The status of a result, since traced code cannot raise.

    Attributes
    ----------
    OK
        Nothing is wrong.
    EMPTY_WINDOW
        No row is near the point. The estimate is NaN, and the band is the widest.
    AT_LOWER_END, AT_UPPER_END
        The criterion has its minimum at the smallest or the largest bandwidth tried.
    NOT_FINITE
        No bandwidth has a finite score.
    PAST_FOLLOW_UP
        Censoring hides some estimate at the point, which is NaN.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.Status(1).name
    'EMPTY_WINDOW'
    """

    OK = 0
    EMPTY_WINDOW = 1
    AT_LOWER_END = 2
    AT_UPPER_END = 3
    NOT_FINITE = 4
    PAST_FOLLOW_UP = 5


class Selection(NamedTuple):
    """The result of `select_bandwidth`.

    Attributes
    ----------
    bandwidth, score : jax.Array
        The best bandwidth, and the criterion there.
    grid, scores : jax.Array
        All the bandwidths and their scores, which are infinite where the search did not look.
    status : jax.Array
        A value of `Status`.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxcdf import core
    >>> x = np.linspace(0, 1, 50)
    >>> y = np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.2, 50)
    >>> core.Status(core.select_bandwidth(x, y, [0.1, 0.3, 5.0]).status.item()).name
    'OK'
    """

    bandwidth: Array
    score: Array
    grid: Array
    scores: Array
    status: Array


class Edges(NamedTuple):
    """A band in the core.

    Attributes
    ----------
    estimate, lower, upper : jax.Array
        The estimate and its edges.
    status : jax.Array
        A value of `Status` for each point.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxcdf import core
    >>> x = np.linspace(0, 1, 50)
    >>> y = np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.2, 50)
    >>> estimate, lower, upper, status = core.calibrated_band(x, y, 0.3, 0.5)
    >>> bool(lower < estimate < upper)
    True
    """

    estimate: Array
    lower: Array
    upper: Array
    status: Array

    @classmethod
    def of(
        cls, estimate: Array, lower: Array, upper: Array, if_nan: Status = Status.EMPTY_WINDOW
    ) -> "Edges":
        """From three curves, with the status `if_nan` at each point whose estimate has a NaN."""
        is_missing = xp.isnan(estimate).any(axis=tuple(range(1, estimate.ndim)))
        return cls(estimate, lower, upper, is_missing * np.int32(if_nan))

    @property
    def curves(self) -> tuple[Array, Array, Array]:
        """The estimate, the lower edge and the upper edge."""
        return self.estimate, self.lower, self.upper


UNIT = (0.0, 1.0)
REAL_LINE = (-float("inf"), float("inf"))


def enclose_estimate(
    estimate: Array, lower: Array, upper: Array, limits: Any, censored: bool = False
) -> Edges:
    """Return a band within `limits` that contains its estimate. A NaN edge becomes its limit.

    Past the follow-up of `censored` rows there is no estimate, but there may still be a bound.
    """
    is_censored = xp.isnan(estimate) & censored
    lower = xp.where(is_censored, lower, xp.minimum(lower, estimate))
    upper = xp.where(is_censored, upper, xp.maximum(upper, estimate))
    lower = xp.where(lower > limits[0], lower, limits[0])
    if_nan = Status.PAST_FOLLOW_UP if censored else Status.EMPTY_WINDOW
    return Edges.of(estimate, lower, xp.where(upper < limits[1], upper, limits[1]), if_nan)
