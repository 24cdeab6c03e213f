"""A custom function as a band method, and the lookup of methods by name."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxcdf.core.bands.posterior.method import Calibrated
from jaxcdf.core.numerics.backend import asarray
from jaxcdf.core.numerics.types import Numbers, Point, RowValues, Scalar
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import Edges
from jaxcdf.core.sample import Marks
from jaxcdf.core.user_functions import accepts_keyword, get_function_name
from jaxcdf.core.validation import check_choice, get_unweighted_rows

from .base import DEFAULT_LEVEL, BandMethod, Request, Target, check_level
from .paper import Certainty, Envelope

BandFunction: TypeAlias = Callable[..., tuple[Numbers, Numbers, Numbers]]
MethodLike: TypeAlias = str | BandMethod | BandFunction
METHODS = {method.name: method for method in (Calibrated, Certainty, Envelope)}


def as_method(method: MethodLike, **options: Any) -> BandMethod:
    """Return a method from its name, a function or itself. Options of None are left unchanged."""
    if callable(method):
        method = method() if isinstance(method, type) else FunctionBand(method)
    if not isinstance(method, BandMethod):
        method = METHODS[check_choice("method", method, METHODS)]()
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() - {field.name for field in dataclasses.fields(method)}:
        needs_level = name in ("level", "simultaneous") and method.option("level") is None
        reason = ", which has no confidence level" * needs_level
        raise ValueError(f"{name} does not apply to method={method.label!r}{reason}")
    return dataclasses.replace(method, **options)


@dataclasses.dataclass(frozen=True)
class FunctionBand(BandMethod):
    """Calls `function(key, x, y, h, at, t=, q=, level=)` in the user's units and order of rows."""

    function: BandFunction
    level: float = DEFAULT_LEVEL

    def __post_init__(self) -> None:
        check_level(self.level)

    @property
    def label(self) -> str:
        return get_function_name(self.function)

    def prepare(self, pipeline: Pipeline) -> Pipeline:
        return pipeline.with_bandwidths()

    def edges(self, pipeline: Pipeline, request: Request) -> Edges:
        sample, units, target = pipeline.sample, request.units, request.target
        rows = get_unweighted_rows(sample, f"method {self.label!r}")
        x, at = (a * units.x_scale + units.x_origin for a in (sample.x.T[rows], request.points))
        y, h = units.decode_y(sample.y[rows]), pipeline.tuning.smoother.h * units.x_scale
        marks = jax.tree.map(lambda column: column[rows], sample.marks)
        values = units.decode_y(request.values) if target is Target.CDF else request.values
        horizon = None if request.horizon is None else units.decode_y(request.horizon)
        arrays = jax.tree.map(jnp.asarray, (x, y, h, at, marks, values, horizon))
        curves = self.call(request.key and request.key(), target, self.level, *arrays)
        return Edges.of(*(curves if target is Target.CDF else map(units.encode_y, curves)))

    def call(
        self,
        key: Array | None,
        target: Target,
        level: Scalar,
        x: Float[Array, "rows columns"],
        y: RowValues,
        h: Point,
        at: Float[Array, "points columns"],
        marks: Marks,
        values: Array | None,
        horizon: Array | None,
    ) -> list[Array]:
        """Return the estimate and the edges."""
        x, h, at = (array[..., 0] if len(h) == 1 else array for array in (x, h, at))
        query = {} if values is None else {"t" if target is Target.CDF else "q": values}
        extras = {"cluster": marks.cluster, "event": marks.event, "horizon": horizon}
        extras = {name: value for name, value in extras.items() if value is not None}
        if missing := [name for name in extras if not accepts_keyword(self.function, name)]:
            raise ValueError(f"method {self.label!r} needs a keyword {missing[0]} for these data")
        result = self.function(key, x, y, h, at, level=level, **query, **extras)
        if not isinstance(result, tuple | list) or len(result) not in (3, len(Edges._fields)):
            raise ValueError(f"method {self.label!r} must return (estimate, lower, upper)")
        curves, shape = list(map(asarray, result[:3])), (len(at), *map(len, query.values()))
        if invalid := [curve.shape for curve in curves if curve.shape != shape]:
            raise ValueError(f"method {self.label!r} returned the shape {invalid[0]}, not {shape}")
        return curves
