"""The method "calibrated". Points in sorted order give the narrowest joint band."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxcdf.core.bands.base import DEFAULT_LEVEL, BandMethod, Request, Target, check_level
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.estimators.auto.missing import SplitFit
from jaxcdf.core.estimators.base import Fitted
from jaxcdf.core.numerics.backend import asarray, device_get, numpy_if_concrete, xp
from jaxcdf.core.numerics.compilation import numpy_or_jit
from jaxcdf.core.numerics.control_flow import sequential_map
from jaxcdf.core.numerics.types import PyTreeDataclass, is_custom, static_field
from jaxcdf.core.pipeline import Pipeline, get_stage_name
from jaxcdf.core.results import REAL_LINE, UNIT, Edges, enclose_estimate
from jaxcdf.core.validation import check_choice

from .cdf import Cdf
from .critical_values import Scope, Tests, compute_critical_value
from .fit_posterior import Posterior, compute_posterior
from .jobs import Job, Quantity
from .moments import Mean, Slope
from .quantiles import Quantiles

_CLAIMS = {"none": "pointwise", "each_x": "at each x", "all": "at all x at once"}


class _Stage(NamedTuple):
    posterior: Posterior
    default_fit: Fitted | None  # if the pipeline's estimator is another


def _make_stage(pipeline: Pipeline) -> _Stage:
    estimator, sample, tuning = pipeline.estimator, pipeline.all_rows, pipeline.tuning
    if isinstance(estimator, Auto) and not is_custom(estimator):
        fitted, default_fit = pipeline.fitted_with_rows, None
    else:
        estimator = Auto()
        fitted = device_get(estimator.fit(sample, tuning))
        default_fit = fitted.without_rows()
    if isinstance(fitted, SplitFit):
        fitted, sample = fitted.present, pipeline.sample
    posterior = compute_posterior(fitted, sample, tuning.dependence, config=estimator.config)
    return _Stage(posterior, default_fit)


def get_posterior(pipeline: Pipeline) -> Posterior:
    return pipeline.kept(_make_stage, pipeline).posterior


def store_posterior(pipeline: Pipeline, posterior: Posterior) -> Pipeline:
    """Return a pipeline of the default estimator whose calibrated bands need no rows."""
    return pipeline.with_stages({get_stage_name(_make_stage): _Stage(posterior, None)})


class _Side(PyTreeDataclass):
    job: Job
    estimate: Array  # the pipeline's own, of shape (points, values)
    limits: Array
    is_censored: bool = static_field()

    @classmethod
    def from_request(cls, pipeline: Pipeline, request: Request) -> "_Side":
        def estimate(fitted: Fitted) -> Array:
            return device_get(request.estimate(fitted)).reshape(len(request.points), -1)

        posterior, default_fit = pipeline.kept(_make_stage, pipeline)
        requested, limits = estimate(pipeline.fitted), posterior.limits
        quantity: Quantity = Mean(request.horizon)
        if request.target is Target.CDF:
            quantity, limits = Cdf(request.values), pipeline.sample.cast(UNIT)
        elif request.target is Target.QUANTILE:
            quantity = Quantiles(request.values)
        elif request.target is Target.SLOPE:
            quantity = Slope(request.values, request.horizon)
            limits = pipeline.sample.cast(REAL_LINE)
        elif request.horizon is not None:
            limits = _take_minimum(limits, request.horizon)
        centre = requested if default_fit is None else estimate(default_fit)
        job = Job(posterior, quantity, request.points, centre)
        return cls(job, requested, limits, pipeline.sample.marks.event is not None)

    def compute_bounds(self, z: Array, tests: Tests) -> tuple[Array, Array]:
        (lower, upper), mask = self.job.compute_bounds(z), tests.is_bounded[:, None]
        centre = self.job.centre  # which is NaN past any follow-up
        lower = xp.where(mask, xp.where(centre < lower, centre, lower), -xp.inf)
        upper = xp.where(mask, xp.where(centre > upper, centre, upper), xp.inf)
        return xp.clip(lower, *self.limits), xp.clip(upper, *self.limits)


_take_minimum = numpy_if_concrete(lambda a, b: xp.minimum(a, b))


@numpy_or_jit
def _compute_bands(side: _Side, levels: Array, scopes: Array) -> Edges:
    side = side.replace(job=side.job.locate_if_small())
    tests, estimate = side.job.count_tests(), xp.clip(side.estimate, *side.limits)

    def compute_band(level: Array, scope: Array) -> Edges:
        bounds = side.compute_bounds(compute_critical_value(tests, level, scope), tests)
        return enclose_estimate(estimate, *bounds, side.limits, side.is_censored)

    return sequential_map(compute_band, levels, scopes)


@numpy_or_jit
def _compute_difference(
    sides: Sequence[_Side], units: Array, limits: Array, level: Array, scope: Array
) -> Edges:
    """Add each side's margins at one critical value in quadrature (Zou and Donner, 2008)."""
    sides = [side.replace(job=side.job.locate_if_small()) for side in sides]
    one, two = (side.job.count_tests() for side in sides)
    tests = Tests(
        (one.correlation + two.correlation) / 2,
        xp.maximum(one.extra_count, two.extra_count),
        one.is_bounded & two.is_bounded,
    )
    z = compute_critical_value(tests, level, scope)

    def compute_curves(side: _Side, origin: Array, unit: Array) -> tuple[Array, Array]:
        """Also return where each edge is no multiple of an error, so that margins add in full."""
        centre, edges = side.job.centre, xp.stack(side.compute_bounds(z, tests))
        is_stepped = side.job.posterior.is_stepped & isinstance(side.job.quantity, Quantiles)
        mask = (edges == side.limits[:, None, None]) | is_stepped | xp.isnan(centre)
        return origin + unit * xp.stack([side.estimate, centre, *edges]), mask

    (first, first_mask), (second, second_mask) = (
        compute_curves(side, *unit) for side, unit in zip(sides, units, strict=True)
    )
    margins = xp.hypot(first[2:] - first[1], second[:1:-1] - second[1])
    edges = first[1] - second[1] + xp.stack([-margins[0], margins[1]])
    lower, upper = xp.where(first_mask | second_mask[::-1], first[2:] - second[:1:-1], edges)
    is_censored = any(side.is_censored for side in sides)
    return enclose_estimate(first[0] - second[0], lower, upper, limits, is_censored)


def _reshape_edges(edges: Edges, pipeline: Pipeline, request: Request) -> Edges:
    index = np.s_[:, 0] if request.target is Target.MEAN else np.s_[:]
    estimate, lower, upper = (pipeline.sample.cast(curve[index]) for curve in edges.curves)
    return Edges(estimate, lower, upper, edges.status)


@dataclasses.dataclass(frozen=True)
class Calibrated(BandMethod):
    """The method "calibrated": a band that holds the truth in about `level` of samples.

    Parameters
    ----------
    level : float
        The confidence level.
    simultaneous : {"all", "each_x", "none"}
        What it holds for at once.

    Examples
    --------
    >>> import jaxcdf
    >>> fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())
    >>> fit.mean_band(1000, method=jaxcdf.core.Calibrated(0.9)).claim
    '90% band, at all x at once'
    """

    level: float = DEFAULT_LEVEL
    simultaneous: str = "all"

    name = "calibrated"
    version = 3
    ignores_repeats = True
    is_stepped = False

    def __post_init__(self) -> None:
        check_level(self.level)
        check_choice("simultaneous", self.simultaneous, _CLAIMS)

    @property
    def claim(self) -> str:
        return f"{100 * self.level:g}% band, {_CLAIMS[self.simultaneous]}"

    def _get_claim(self, pipeline: Pipeline) -> tuple[Array, np.int32]:
        return pipeline.sample.cast(self.level), np.int32(Scope[self.simultaneous.upper()])

    def prepare(self, pipeline: Pipeline) -> Pipeline:
        return pipeline.with_stage(_make_stage, pipeline)

    def edges(self, pipeline: Pipeline, request: Request) -> Edges:
        return self.edges_of_several([self], pipeline, request)[0]

    @classmethod
    def edges_of_several(
        cls, methods: Sequence[Self], pipeline: Pipeline, request: Request
    ) -> list[Edges]:
        claims = zip(*(method._get_claim(pipeline) for method in methods), strict=True)
        stacked = _compute_bands(_Side.from_request(pipeline, request), *map(asarray, claims))
        each = (jax.tree.map(lambda part, k=k: part[k], stacked) for k in range(len(methods)))
        return [_reshape_edges(edges, pipeline, request) for edges in each]

    def difference(
        self, first: tuple[Pipeline, Request], second: tuple[Pipeline, Request]
    ) -> Edges:
        """Of two independent samples, in the users' units."""
        units, limits = np.array([[0.0, 1.0]] * 2), np.array([-1.0, 1.0])
        if first[1].target is not Target.CDF:
            units = np.array([[r.units.y_origin, r.units.y_scale] for _, r in (first, second)])
            limits = np.array(REAL_LINE)
        sides = _Side.from_request(*first), _Side.from_request(*second)
        return _reshape_edges(
            _compute_difference(sides, units, limits, *self._get_claim(first[0])), *first
        )
