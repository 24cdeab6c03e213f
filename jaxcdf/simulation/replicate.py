"""One replicate: its sample, its fit, and its bands, built in or custom."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxcdf.core.api.model import ConditionalDistribution, InputFormat
from jaxcdf.core.bands.base import BandMethod, Request, Target
from jaxcdf.core.bands.custom import FunctionBand
from jaxcdf.core.bands.paper import compute_half_width, compute_sigma
from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.estimators.local_polynomial import KernelFit
from jaxcdf.core.estimators.queries import query_method
from jaxcdf.core.numerics.arrays import get_previous_float, matmul
from jaxcdf.core.numerics.backend import asarray, numpy_if_concrete, xp
from jaxcdf.core.numerics.types import Point
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import Edges, Status
from jaxcdf.core.sample import Marks, make_sample
from jaxcdf.core.smoothing.step_function import StepFunction

from .metrics import Metrics, SimulatedSample, compute_coverage_metrics, list_step_limits
from .model import Model
from .scenarios import Plan, Scenario, TracedParameters, Truth, set_level


def make_replicate_key(seed: Any, n: int, index: int | Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), n), index)


def redraw_rows(scenario: Scenario, seed: int, index: int) -> tuple[np.ndarray, np.ndarray, Marks]:
    key = jax.random.split(make_replicate_key(np.uint32(seed), scenario.n, index))[0]
    return scenario.model.draw_numpy_rows(key, scenario.n)


def draw_sample(model: Model, n: int, on_grid: bool, truth: Truth, key: Array) -> SimulatedSample:
    """With `on_grid`, the grid of t is among the steps, since some band changes between rows."""
    arrays, (sample_key, band_key) = np if model.is_numpy else jnp, jax.random.split(key)
    *columns, marks = model.observe(sample_key, n)
    x, y = (arrays.asarray(column, truth.t.dtype) for column in columns)
    data = SimulatedSample(x.reshape(n, -1).T, y, marks, jax.random.key_data(band_key))
    if truth.cdf is None:
        return data
    steps = arrays.sort(arrays.concatenate([y, truth.t]) if on_grid else y)
    at_steps = model.evaluate_truth("cdf", truth.points, steps)
    before_steps = model.evaluate_truth("cdf", truth.points, get_previous_float(steps))
    return data._replace(
        steps=arrays.pad(steps, (1, 0), constant_values=-np.inf),
        cdf_at_steps=arrays.pad(at_steps, ((0, 0), (1, 0))),
        cdf_before_next=arrays.pad(before_steps, ((0, 0), (0, 1)), constant_values=1),
    )


def _compute_edges(methods: list[BandMethod], pipeline: Pipeline, request: Request) -> dict:
    """Return each method's edges by its index. Methods of one class share their work."""
    edges: dict[int, Edges] = {}
    for cls in dict.fromkeys(type(method) for method in methods):
        group = {index: method for index, method in enumerate(methods) if type(method) is cls}
        edges |= zip(group, cls.edges_of_several([*group.values()], pipeline, request), strict=True)
    return edges


def _compute_suprema(fit: KernelFit, data: SimulatedSample, truth: Truth) -> Float[Array, " 2"]:
    """Return the left sides of equations (6) and (7), each divided by its limit."""
    assert truth.centring is not None
    nodes, node_density, t, cdf, density = truth.centring
    population = fit.replace(sample=make_sample(nodes.T, nodes[:, 0], node_density))
    centres = matmul(query_method(population, truth.points, method="weights"), cdf)

    def evaluate_point(item: tuple[Array, ...]) -> Array:
        point, centre, at_steps, before_next = item
        steps = StepFunction.from_weights(fit.sample, fit.fit_locally(point).weights)
        centre, raw = jnp.interp(steps.support, t, centre), jnp.pad(steps.sums, (1, 0))
        deviation = jnp.maximum(abs(raw[1:] - centre), abs(raw[:-1] - centre))
        error = jnp.maximum(abs(raw - at_steps), abs(raw - before_next))
        return jnp.stack([deviation.max(), error.max() / compute_half_width(fit, point, 1.0)])

    items = truth.points, centres, data.cdf_at_steps, data.cdf_before_next
    deviation, error = fit.map(evaluate_point, items).max(axis=0)
    h, limit = fit.smoother.h[0], compute_sigma(fit.smoother.kernel, density)
    return jnp.stack([deviation * jnp.sqrt(fit.sample.size * h / jnp.log(1 / h)) / limit, error])


def score_replicate(
    plan: Plan, truth: Truth, traced: TracedParameters, data: SimulatedSample, h: Point
) -> dict[str, Any]:
    """Fit the sample, and score each band that reads the fit. `plan.cv` overrides h."""
    sample = make_sample(data.x, data.y, jnp.ones_like(data.y), data.marks)
    rule = Rule(None if plan.cv else h, trim=plan.trim, refine=plan.refine, factor=traced.factor)
    pipeline = Pipeline(sample, plan.estimator, plan.form, rule).with_bandwidths()
    pipeline = pipeline.run() if plan.targets else pipeline
    for method in plan.methods:
        pipeline = method.prepare(pipeline)
    h, get_key = pipeline.tuning.smoother.h, functools.partial(jax.random.wrap_key_data, data.key)
    methods = list(map(set_level, plan.methods, traced.levels))
    record: dict[str, Any] = {"bandwidth": h}
    # An empty window's widest band does contain the truth; a failed fit never counts.
    is_fit_valid = (h >= 0).all() & jnp.isfinite(sample.weight).all()
    for target in plan.targets:
        values = {Target.CDF: data.steps, Target.QUANTILE: truth.q}.get(target)
        horizon = truth.horizon if target is Target.MEAN else None
        request = Request(target, truth.points, values, get_key, horizon=horizon)
        edges = _compute_edges(methods, pipeline, request)
        for index, each, joint in plan.bands:
            curves = [edges[k].curves for k in dict.fromkeys((each, joint))]
            bands = [(band, band if methods[each].is_stepped else None) for band in curves]
            is_valid = is_fit_valid & (h[0] <= (methods[each].option("x_unit") or jnp.inf))
            failed_mask = edges[each].status == Status.EMPTY_WINDOW
            record[f"{target}/{index}"] = compute_coverage_metrics(
                target, bands, failed_mask, is_valid, data, truth, plan.keeps_edges
            )
    if truth.centring is not None:
        record["supremum"] = _compute_suprema(pipeline.kernel_estimate, data, truth)
    return record


@numpy_if_concrete
def _stack_unless(is_invalid: Array, arrays: list[Array]) -> Array:
    return xp.where(is_invalid, np.nan, xp.stack(arrays))


def apply_bandwidth_rule(rule: Callable, _: None, data: SimulatedSample) -> Point:
    """Return a bandwidth for each column; NaN unless all are positive."""
    count = len(data.x)
    h = asarray(rule(data.x[0] if count == 1 else data.x.T, data.y)).astype(data.y.dtype)
    if h.size not in (1, count):
        raise ValueError(f"A bandwidth rule must return one number, or {count}; got {h.size}")
    return _stack_unless(~(h > 0).all(), [*h.ravel()] * (count // h.size))


def fit_replicate(plan: Plan, data: SimulatedSample, h: Point) -> ConditionalDistribution:
    """Fit at the bandwidths that were chosen."""
    sample = make_sample(data.x, data.y, np.ones(data.y.shape, data.y.dtype), data.marks)
    pipeline = Pipeline(sample, plan.estimator, plan.form, Rule(h)).run()
    has_event = data.marks.event is not None
    return ConditionalDistribution(
        pipeline, InputFormat(len(data.x) == 1, np.dtype(h.dtype), has_event)
    )


def call_statistic(function: Callable, plan: Plan, _: None, item: PyTree) -> Array:
    """Return `function(key, x, y, fitted)`. `item` has the sample, the bandwidths and any fit."""
    data, h, *fits = item
    x, key = data.x[0] if len(data.x) == 1 else data.x.T, jax.random.wrap_key_data(data.key)
    value = asarray(function(key, x, data.y, fits[0] if fits else fit_replicate(plan, data, h)))
    if value.size != 1:
        raise ValueError(f"A statistic must return one number; got the shape {value.shape}")
    return value.astype(h.dtype).reshape(())


def _get_query_values(target: Target, data: SimulatedSample, truth: Truth) -> Any:
    if target is Target.CDF:
        return list_step_limits(data.steps)
    return truth.q if target is Target.QUANTILE else None


def call_function_band(
    method: FunctionBand, target: Target, level: Any, truth: Truth, data: SimulatedSample, h: Point
) -> Float[Array, "3 points ..."]:
    key, values = jax.random.wrap_key_data(data.key), _get_query_values(target, data, truth)
    query = truth.points, data.marks, values, truth.horizon if target is Target.MEAN else None
    curves = method.call(key, target, level, data.x.T, data.y, h, *query)
    # Without a bandwidth the method has failed, even if it needs none.
    return _stack_unless((h != h).any(), curves).astype(h.dtype)


def score_function_band(
    target: Target, keeps_edges: bool, truth: Truth, data: SimulatedSample, curves: Any
) -> Metrics:
    """`curves` is None if the function raised. NaN fails too, unless censoring may explain it."""
    if curves is None:
        shape = np.shape(_get_query_values(target, data, truth))
        curves = np.full((3, len(truth.points), *shape), np.nan, data.y.dtype)
    required = curves if data.marks.event is None else curves[1:]
    failed = xp.isnan(required).reshape(*required.shape[:2], -1).any(axis=(0, 2))
    band = (curves[..., ::2], curves[..., 1::2]) if target is Target.CDF else (curves, None)
    return compute_coverage_metrics(target, [band], failed, ~failed, data, truth, keeps_edges)
