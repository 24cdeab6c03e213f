"""What a band method must provide, and what it is asked. docs/architecture.md has an example."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from jaxcdf.core.estimators.base import Estimator, Fitted
from jaxcdf.core.estimators.follow_up import restrict_fit
from jaxcdf.core.estimators.queries import query_mean, query_method, query_table
from jaxcdf.core.numerics.backend import asarray, device_get
from jaxcdf.core.numerics.types import AnyArray, Points, Scalar
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import REAL_LINE, UNIT, Edges
from jaxcdf.core.validation import check_probability, check_scalar

DEFAULT_LEVEL = 0.95


class Target(enum.StrEnum):
    """What a band is for: `CDF`, `QUANTILE` or `MEAN`, or for the calibrated band `SLOPE`.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.Target("cdf").limits
    (0.0, 1.0)
    """

    CDF = "cdf"
    QUANTILE = "quantile"
    MEAN = "mean"
    SLOPE = "slope"

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and the maximum value of the target."""
        return UNIT if self is Target.CDF else REAL_LINE


@dataclasses.dataclass(frozen=True)
class Units:
    """A user's value is the sample's, times the scale, plus the origin."""

    x_origin: Any = 0.0  # these two have an entry for each column, or one for all
    x_scale: Any = 1.0
    y_origin: float = 0.0
    y_scale: float = 1.0

    def encode_x_length(self, length: AnyArray | None, name: str) -> Any:
        """A user's distance along the first column, in the sample's units."""
        return asarray(length) / np.ravel(self.x_scale)[0]

    def encode_y(self, y: Any) -> Any:
        return (asarray(y) - self.y_origin) / self.y_scale

    def decode_y(self, y: Any) -> Any:
        return y * self.y_scale + self.y_origin


class Request(NamedTuple):
    """What a `BandMethod` is asked for, in the units of the pipeline's sample.

    Attributes
    ----------
    target : Target
        What the band is for.
    points : array of shape (points, columns)
        The points to estimate at.
    values : array or None
        A vector of t or q, the columns of a slope, or None for the mean.
    key : callable
        Returns a random key. It is lazy, since most methods need none.
    units : Units
        The conversion to the user's units.
    horizon : float or None
        If it is set, the mean is that of min(Y, horizon).

    Examples
    --------
    >>> import numpy as np
    >>> from jaxcdf import core
    >>> core.Request(core.Target.MEAN, np.zeros((3, 1)), None).points.shape
    (3, 1)
    """

    target: Target
    points: Points
    values: Any
    key: Callable[[], Array] | None = None
    units: Units = Units()
    horizon: Any = None

    def estimate(self, fitted: Fitted) -> Array:
        """The fitted estimate of what is asked for, of shape (points, values) or (points,)."""
        if self.target is Target.MEAN:
            return query_mean(restrict_fit(fitted, self.horizon), self.points)
        if self.target is Target.SLOPE:
            slopes = query_method(restrict_fit(fitted, self.horizon), self.points, method="slope")
            return device_get(slopes)[:, self.values]
        return query_table(fitted, self.points, self.values, statistic=self.target.value)


@dataclasses.dataclass(frozen=True)
class BandMethod:
    """The base of band methods. A subclass is a frozen dataclass whose fields are its options.

    Attributes
    ----------
    name : str
        Its label.
    version : int
        Increment it whenever the results change, so that stored replicates are never mixed.
    ignores_repeats : bool
        Whether points and values may be padded with repeats, to share compiled programs.
    is_stepped : bool
        Whether its band for the CDF is constant between responses.

    Examples
    --------
    >>> import jaxcdf
    >>> fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())
    >>> class Margin(jaxcdf.core.BandMethod):
    ...     def edges(self, pipeline, request):
    ...         cdf = request.estimate(pipeline.fitted)
    ...         return jaxcdf.core.Edges.of(cdf, cdf - 0.1, cdf + 0.1)
    >>> fit.cdf_band(1000, [650], method=Margin()).upper.round(2)
    array([0.6])
    """

    name: ClassVar[str] = "custom"
    version: ClassVar[int] = 1
    ignores_repeats: ClassVar[bool] = False
    is_stepped: ClassVar[bool] = True

    def prepare(self, pipeline: Pipeline) -> Pipeline:
        """Return the pipeline with any stages that requests share, stored by `with_stage`."""
        return pipeline

    def edges(self, pipeline: Pipeline, request: Request) -> Edges:
        """The band that a request asks of a pipeline, of shape (points, values) or (points,)."""
        raise NotImplementedError

    @classmethod
    def edges_of_several(
        cls, methods: Sequence[Self], pipeline: Pipeline, request: Request
    ) -> list[Edges]:
        """The same method under several options, which may share their work."""
        return [method.edges(pipeline, request) for method in methods]

    @property
    def label(self) -> str:
        """Its name in tables and figures."""
        return self.name

    @property
    def claim(self) -> str:
        """What it promises, in words."""
        level = self.option("level")
        if level is None:
            return f"{self.label} band, no confidence level"
        return f"{100 * level:g}% band, {self.label}"

    def option(self, name: str) -> Any:
        """Its value, or None if the method has no such option."""
        return getattr(self, name, None)

    def check(self, estimator: Estimator, kinds: tuple[str, ...]) -> None:
        """Reject an estimator or covariates to which it does not apply."""


def check_level(level: Scalar) -> None:
    check_probability("level", level)
    check_scalar("level", level)
