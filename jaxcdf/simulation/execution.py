"""Running a scenario's replicates a chunk at a time, in stages that all see the same samples.

Each custom function is a separate stage. It then compiles alone, may run in NumPy, and can fail
without affecting the others.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.bands.base import Target
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.estimators.local_polynomial import LocalPolynomial
from jaxcdf.core.numerics.backend import use_numpy
from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.numerics.types import AnyArray, Point
from jaxcdf.core.tracing import trace_and_compile
from jaxcdf.core.user_functions import HostFunction

from .config import Config, Formula
from .devices import BatchSelection, Chunk, get_chunk_size, map_over_devices, may_block
from .metrics import Metrics, SimulatedSample, apply_measure, format_error
from .model import Model
from .replicate import (
    apply_bandwidth_rule,
    call_function_band,
    call_statistic,
    draw_sample,
    fit_replicate,
    make_replicate_key,
    score_function_band,
    score_replicate,
)
from .scenarios import Plan, Scenario, Truth
from .workers import count_workers, map_in_workers

Records: TypeAlias = dict[str, np.ndarray]  # each with a row for each replicate
Stage: TypeAlias = tuple[PyTree, np.ndarray]  # results, and each replicate's error message

# The array elements that a replicate takes, which set its batch size.
_AUTO_ELEMENTS = 2**15  # with the default estimator or its band, at any n
_MULTIVARIATE_ROW_ELEMENTS = 160  # with that estimator and several covariates

_EAGER_CHUNK_SIZE = 20  # a worker's replicates between two saves

_jitted_replicate_key = jax.jit(make_replicate_key, static_argnums=1)


def _score_chunk(plan: Plan, shared: PyTree, items: PyTree, selection: BatchSelection) -> PyTree:
    resamples = max((method.option("resamples") or 0 for method in plan.methods), default=0)
    row_count = items[0].y.shape[1]
    sizes = [row_count * max(32, len(shared[0].points) * max(4, resamples // 8))]
    if plan.fits_default or not isinstance(plan.estimator, LocalPolynomial):
        sizes += [_AUTO_ELEMENTS, _MULTIVARIATE_ROW_ELEMENTS * row_count * (len(plan.kinds) > 1)]

    def score(shared: PyTree, item: PyTree) -> PyTree:
        return score_replicate(plan, *shared, *item)

    return map_over_devices(score, max(sizes), shared, items, selection)


_jitted_score_chunk = jit("plan")(_score_chunk)


def _draw_chunk(model: Model, n: int, on_grid: bool, elements: int, *args: PyTree) -> PyTree:
    def draw(shared: tuple[Truth, Array], index: Array) -> SimulatedSample:
        return draw_sample(model, n, on_grid, shared[0], make_replicate_key(shared[1], n, index))

    return map_over_devices(draw, elements, *args)


def _stack_trees(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _keep_first(messages: np.ndarray, later: Any) -> np.ndarray:
    return np.where(messages == "", later, messages)


def _run_on_host(
    call: Callable, finish: Callable, shared: PyTree, items: list, error: str
) -> Stage:
    """Run a stage one replicate at a time. After an earlier `error`, `call` is skipped."""
    results, messages = [], [error] * len(items)
    for index, item in enumerate(items):
        try:
            result = None if error else jax.device_get(call(shared, item))
        except Exception as failure:
            result, messages[index] = None, format_error(failure)
        with use_numpy():
            results.append(finish(shared, item, result))
    return _stack_trees(results), np.array(messages)


class Runner:
    def __init__(self, scenario: Scenario, seed: int, chunk_size: int | None, total: float) -> None:
        """`total` counts the replicates of all scenarios that would share its compiled program."""
        self._scenario, self._seed = scenario, np.uint32(seed)
        self._elements = scenario.n * len(scenario.truth.points)
        plan, is_short = scenario.plan, total <= get_device_config().max_numpy_replicates
        self._is_eager = is_short and plan.fits_default and not plan.runs_custom_code
        self._workers = count_workers(total)
        eager_size = _EAGER_CHUNK_SIZE * self._workers if self._is_eager else None
        self.size = get_chunk_size(self._elements, chunk_size or eager_size)
        self._executables: dict[Hashable, Any] = {}

    def _get_executable(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """Trace custom code once in a run. If that raises, so does every later call."""
        if key not in self._executables:
            try:
                self._executables[key] = build()
            except Exception as error:
                self._executables[key] = error
        if isinstance(executable := self._executables[key], Exception):
            raise executable
        return executable

    def _run_traced(self, key: Any, owner: Any, program: Callable, chunk: Chunk, *args: Any) -> Any:
        build = functools.partial(trace_and_compile, owner, program, *args, chunk.selection)
        executable = self._get_executable(key, build)
        return chunk.run_threaded(executable, *args, blocks=may_block(executable))

    def _draw(self, start: int, chunk: Chunk) -> SimulatedSample:
        model, n, truth, plan = self._scenario[:4]
        indices = np.arange(start, start + chunk.count, dtype=np.uint32)
        if model.is_numpy:
            keys = (_jitted_replicate_key(self._seed, n, index) for index in indices)
            samples = [draw_sample(model, n, plan.on_grid, truth, key) for key in keys]
            return chunk.shard(_stack_trees(samples))
        args = (truth, self._seed), chunk.shard(indices), chunk.selection
        static_args = n, plan.on_grid, self._elements
        build = functools.partial(model.compile, _draw_chunk, *args, static_args=static_args)
        return self._get_executable("draw", build)(*args)

    def _run_custom(
        self, key: Any, owner: Any, call: Callable, finish: Callable, chunk: Chunk, *args: PyTree
    ) -> Stage:
        """Run `finish(shared, item, call(shared, item))`. If `call` raises, `finish` gets None.

        `owner` is the custom function that `call` uses, or the message of an earlier failure.
        """
        (shared, items), message = args, owner if isinstance(owner, str) else ""

        def run_replicate(shared: PyTree, item: PyTree) -> PyTree:
            return finish(shared, item, call(shared, item))

        if not message and not isinstance(owner, HostFunction):
            program = functools.partial(map_over_devices, run_replicate, 8 * self._elements)
            try:
                return self._run_traced(key, owner, program, chunk, *args), np.full(chunk.count, "")
            except Exception as error:
                message = format_error(error)
        return _run_on_host(call, finish, shared, chunk.split(items), message)

    def _compute_bandwidths(self, chunk: Chunk, data: SimulatedSample) -> Stage:
        """Return them before any factor or search."""
        rule, ones = self._scenario.rule, np.ones(len(self._scenario.plan.kinds), data.y.dtype)
        if isinstance(rule, Formula):
            return np.tile(ones, (chunk.count, 1)), np.full(chunk.count, "")

        def finish(_: None, __: SimulatedSample, h: Point | None) -> AnyArray:
            return np.nan * ones if h is None else h

        call = functools.partial(apply_bandwidth_rule, rule)
        h, messages = self._run_custom("rule", rule, call, finish, chunk, None, data)
        message = "The bandwidth rule gave NaN, or no positive number."
        return h, _keep_first(messages, np.where(np.isnan(h).any(axis=1), message, ""))

    def _run_fit(self, chunk: Chunk, data: SimulatedSample, h: np.ndarray) -> tuple[Records, str]:
        """Return the records of the fit and its bands, and the error of any custom code."""
        plan, truth, traced = self._scenario.plan, self._scenario.truth, self._scenario.parameters
        args = (truth, traced), (data, chunk.shard(h))
        if self._is_eager:
            score = functools.partial(score_replicate, plan, truth, traced)
            return _stack_trees(map_in_workers(score, chunk.split(args[1]), self._workers)), ""
        if not plan.runs_custom_code:
            has_fft = data.marks.time is not None
            return chunk.run_threaded(_jitted_score_chunk, plan, *args, blocks=has_fft), ""
        program = functools.partial(_score_chunk, plan)
        try:
            return self._run_traced("fit", type(plan.estimator), program, chunk, *args), ""
        except Exception as error:
            return {"bandwidth": np.nan * h}, format_error(error)

    def _run_function_band(
        self, target: Target, index: int, fit_error: str, chunk: Chunk, items: PyTree
    ) -> Stage:
        """With `fit_error`, this gives the records of a failure, whatever the band's method."""
        method: Any = self._scenario.bands[index].each
        owner, shared = fit_error or method.function, (method.option("level"), self._scenario.truth)

        def finish(shared: PyTree, item: PyTree, curves: Array | None) -> Metrics:
            keeps_edges = self._scenario.plan.keeps_edges
            return score_function_band(target, keeps_edges, shared[1], item[0], curves)

        def run(static_level: float | None) -> Stage:
            def call(shared: PyTree, item: PyTree) -> Array:
                level = static_level or shared[0]
                return call_function_band(method, target, level, shared[1], *item)

            key = target, index, static_level
            return self._run_custom(key, owner, call, finish, chunk, shared, items)

        metrics, messages = run(None)
        # A function may pass its level to SciPy, and must then be compiled for each level.
        needs_value = messages[0].startswith(("Tracer", "Concretization"))
        return run(shared[0]) if needs_value else (metrics, messages)

    def _run_statistics(self, fit_error: str, chunk: Chunk, items: PyTree) -> Records:
        """A default fit that runs in NumPy serves every statistic. Each compiled one fits again."""
        plan, statistics, records, fits = self._scenario.plan, self._scenario.statistics, {}, []
        if statistics and self._is_eager and isinstance(plan.estimator, Auto):
            rows, fit = chunk.split(items), functools.partial(fit_replicate, plan)
            pairs = zip(rows, map_in_workers(fit, rows, self._workers), strict=True)
            fits = [(*row, fitted) for row, fitted in pairs]

        def finish(_: None, item: PyTree, value: Array | None) -> AnyArray:
            return np.nan * item[1][0] if value is None else value

        for name, function in statistics.items():
            key, call = f"statistic/{name}", functools.partial(call_statistic, function, plan)
            records[key], messages = (
                _run_on_host(call, finish, None, fits, fit_error)
                if fits
                else self._run_custom(key, fit_error or function, call, finish, chunk, None, items)
            )
            records |= {f"message/{name}": messages} if (messages != "").any() else {}
        return records

    def run(self, start: int, count: int) -> Records:
        """The result has "bandwidth", "supremum", "statistic/name" and "target/band/measure"."""
        scenario, chunk = self._scenario, Chunk(self.size, count)
        data = self._draw(start, chunk)
        h, rule_errors = self._compute_bandwidths(chunk, data)
        records, fit_error = self._run_fit(chunk, data, h)
        items = data, chunk.shard(records["bandwidth"])
        records |= self._run_statistics(fit_error, chunk, items)
        for target, index in itertools.product(scenario.plan.targets, range(len(scenario.bands))):
            metrics: Any = records.pop(f"{target}/{index}", None)
            messages, may_fail = rule_errors, metrics is None or scenario.plan.runs_custom_code
            if metrics is None:
                metrics, errors = self._run_function_band(target, index, fit_error, chunk, items)
                messages = _keep_first(messages, errors)
            failed_mask = metrics["failed"].any(axis=1) & may_fail
            messages = _keep_first(messages, np.where(failed_mask, "It gave NaN.", ""))
            edges, exact = metrics.pop("edges", None), getattr(scenario.truth, target)
            for name, measure in scenario.measures.items():
                results = [apply_measure(measure, curves, exact) for curves in edges]
                metrics[f"measure/{name}"] = np.array([value for value, _ in results])
                messages = _keep_first(messages, [message for _, message in results])
            metrics |= {"message": messages} if (messages != "").any() else {}
            records |= {f"{target}/{index}/{name}": values for name, values in metrics.items()}
        return records


def make_runners(scenarios: list[Scenario], config: Config) -> list[Runner]:
    # A plan with custom code may be unhashable, and is compiled however short its run is.
    programs = [None if s.plan.runs_custom_code else (s.plan, s.n) for s in scenarios]
    counts = collections.Counter(programs)
    return [
        Runner(scenario, config.seed, config.chunk, config.replicates * counts[program])
        for scenario, program in zip(scenarios, programs, strict=True)
    ]
