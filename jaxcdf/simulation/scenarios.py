"""Scenarios: each is one combination of a model and the settings that are swept."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxcdf.core.bands.base import DEFAULT_LEVEL, BandMethod, Target
from jaxcdf.core.bands.custom import FunctionBand, as_method
from jaxcdf.core.bands.paper import Certainty
from jaxcdf.core.bands.posterior.method import Calibrated
from jaxcdf.core.cross_validation.criterion import check_search_size, choose_algorithm
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.estimators.base import Estimator
from jaxcdf.core.estimators.local_polynomial import LocalPolynomial
from jaxcdf.core.numerics.types import AnyArray, is_custom
from jaxcdf.core.pipeline import as_estimator
from jaxcdf.core.smoothing.kernels import Kernel
from jaxcdf.core.smoothing.local_polynomial import Smoother, make_smoother
from jaxcdf.core.validation import check_finite

from .config import DEFAULT_TARGETS, RESULT_COLUMNS, SWEPT, Config, Formula, expand_span
from .model import Model
from .models import BUILT_IN
from .randomness import check_sampler_randomness
from .references import References, get_label, is_reference
from .variants import (
    NO_BAND,
    BandVariant,
    Variant,
    as_list,
    assign_columns,
    expand_sweeps,
    list_band_options,
    make_band_variants,
    make_estimator_variants,
)

_T_POINTS = 101
_TRIAL_ROWS, _CHECKED_ROWS = 4000, 1000
_QUADRATURE_NODES = 4001
_CENTRING_POINTS = 1001


class Plan(NamedTuple):
    """The static part of a scenario. Scenarios that share it and n share a compiled program."""

    kinds: tuple[str, ...]
    degree: int
    kernel: Kernel
    neighbours: int | None
    estimator: Estimator
    cv: bool
    refine: bool
    trim: float
    targets: tuple[Target, ...]
    methods: tuple[BandMethod, ...]  # those that read the fit; their levels are traced
    bands: tuple[tuple[int, int, int], ...]  # its index, and its methods at each x and jointly
    on_grid: bool  # whether anything moves between the responses, and is read on the grid of t too
    keeps_edges: bool  # for the user's measures

    @property
    def form(self) -> Smoother:
        return make_smoother(self.kinds, self.degree, self.kernel, self.neighbours)

    @property
    def fits_default(self) -> bool:
        """Whether the default estimator is fitted, for itself or for a band."""
        is_calibrated = any(isinstance(method, Calibrated) for method in self.methods)
        return is_calibrated or isinstance(self.estimator, Auto)

    @property
    def runs_custom_code(self) -> bool:
        return any(map(is_custom, (self.estimator, *self.methods))) or self.form.runs_custom_code


class TracedParameters(NamedTuple):
    """The numbers that change without a new program."""

    factor: AnyArray  # of the bandwidth
    levels: Float[AnyArray, " methods"]


def set_level(method: BandMethod, level: Any) -> BandMethod:
    """Only the built-in band is known to take a traced level."""
    return as_method(method, level=level) if type(method) is Calibrated else method


class Centring(NamedTuple):
    """What the theorem's centring term and limit are computed from."""

    nodes: Float[AnyArray, "nodes 1"]  # in x
    node_density: Float[AnyArray, " nodes"]
    t: Float[AnyArray, " t"]
    cdf: Float[AnyArray, "nodes t"]
    density: Float[AnyArray, " points"]


class Truth(NamedTuple):
    """The model's exact values at the points studied; None for what is not needed."""

    points: Any  # of shape (points, columns)
    t: Any
    q: Any
    cdf: Any  # of shape (points, t)
    quantile: Any
    mean: Any
    centring: Centring | None
    horizon: Any  # of the mean


class Variants(NamedTuple):
    """The estimators and bands of an experiment, and the result column of each of their options."""

    estimators: dict[str, Variant]  # by reference
    bands: tuple[BandVariant, ...]
    estimator_columns: dict[str, str]
    band_columns: dict[str, str]

    @classmethod
    def from_config(cls, config: Config, references: References) -> "Variants":
        bands = make_band_variants(config.bands, references) or (NO_BAND,) * (not config.supremum)
        estimators = make_estimator_variants(
            {key: references.find("estimator", key) for key in as_list(config.estimator)}
        )
        reserved = {*RESULT_COLUMNS, *config.params, *config.measures, *config.statistics}
        reserved |= {"mc_se", *(f"{name}_se" for name in reserved)}
        fields = (name for variant in estimators.values() for name in variant.options)
        estimator_columns = assign_columns(fields, "estimator", reserved)
        reserved.update(estimator_columns.values())
        band_columns = assign_columns(list_band_options(bands), "band", reserved)
        return cls(estimators, bands, estimator_columns, band_columns)


class Scenario(NamedTuple):
    model: Model
    n: int
    truth: Truth
    plan: Plan
    parameters: TracedParameters
    rule: Formula | Callable[..., Any]
    variants: Variants
    measures: dict[str, Callable[..., Any]]
    statistics: dict[str, Callable[..., Any]]
    labels: dict[str, object]

    @property
    def bands(self) -> tuple[BandVariant, ...]:
        return self.variants.bands

    @property
    def has_bands(self) -> bool:
        return self.bands not in ((), (NO_BAND,))


def _choose_central_points(x: np.ndarray) -> np.ndarray:
    """For a model that names none: round values near the deciles of each column."""
    deciles = np.quantile(x, np.linspace(0.1, 0.9, 9), axis=0, method="nearest")
    unit = 10 ** (np.floor(np.log10(np.ptp(deciles, axis=0) + 1e-300)) - 2)
    return np.vectorize(lambda value: float(f"{value:.12g}"))(np.round(deciles / unit) * unit)


def _read_points(model: Model, config: Config, x: np.ndarray) -> np.ndarray:
    source: Any = config.x if config.x is not None else model.x
    source = _choose_central_points(x) if config.x is None and not len(source) else source
    try:
        points = expand_span(source)
        points = points[:, None] if points.ndim == 1 else points
    except ValueError:
        points = np.zeros((0, 0))
    if not len(points) or points.shape[1] != x.shape[1]:
        raise ValueError(f"x must list points with {x.shape[1]} coordinate(s) for {model.name!r}")
    check_finite("x", points)
    return np.unique(points, axis=0)


def _compute_truth(model: Model, config: Config) -> Truth:
    required = [*config.targets, *(("cdf", "density") if config.supremum else ())]
    for name in required:
        if getattr(model, name) is None:
            raise ValueError(f"model {model.name!r} has no {name}, which this config needs")
    x, y = model.draw_trial_sample(jax.random.key(0), _TRIAL_ROWS, min(as_list(config.n)))
    x, (low, high) = x.reshape(len(x), -1), np.nanquantile(y.astype(float), [0.002, 0.998])
    points, t = _read_points(model, config, x), np.linspace(low, high, _T_POINTS)
    t = t if config.t is None else np.unique(expand_span(config.t))
    check_finite("t", t)
    if len(t) < 2:
        raise ValueError("t must hold at least two values")
    points, t, q = (array.astype(config.dtype) for array in (points, t, np.sort(config.q)))

    def tabulate(name: str, *arrays: np.ndarray) -> np.ndarray:
        return model.evaluate(Model.evaluate_truth, *arrays, static_args=(name,))

    def tabulate_target(name: str, *values: np.ndarray) -> np.ndarray | None:
        if name not in required:
            return None
        table = tabulate(name, points, *values)
        if table.shape != (len(points), *map(len, values)) or np.isnan(table).any():
            shape = table.shape[1:]
            raise ValueError(f"model {model.name!r}: {name} gave NaN or the shape {shape}")
        return table

    targets = tabulate_target("cdf", t), tabulate_target("quantile", q), tabulate_target("mean")
    if model.sample not in (other.sample for other in BUILT_IN.values()):
        target = next((name for name in DEFAULT_TARGETS if name in required), None)
        row_count = min(*as_list(config.n), _CHECKED_ROWS) if len(y) == _TRIAL_ROWS else len(y)
        check_sampler_randomness(model, row_count, target)
    centring, horizon = None, None if model.horizon is None else np.array(model.horizon, t.dtype)
    if config.supremum:
        margin = np.ptp(x) / 20
        nodes = np.linspace(x.min() - margin, x.max() + margin, _QUADRATURE_NODES)[:, None]
        grid = np.linspace(y.min(), y.max(), _CENTRING_POINTS)
        node_density, density = tabulate("density", nodes), tabulate("density", points)
        centring = Centring(nodes, node_density, grid, tabulate("cdf", nodes, grid), density)
    return Truth(points, t, q, *targets, centring, horizon)


def _check_scenario(scenario: Scenario, supremum: bool) -> None:
    model, plan, n = scenario.model, scenario.plan, scenario.n
    methods = [*plan.methods, *[Certainty()] * supremum]
    if model.censoring is not None and any(isinstance(method, Certainty) for method in methods):
        raise ValueError(f"model {model.name!r} is censored, for which the paper has no bands")
    if model.censoring is not None and model.horizon is None and Target.MEAN in plan.targets:
        raise ValueError(f"model {model.name!r} is censored, so its mean needs a horizon")
    plan.estimator.check(n, plan.kinds)
    is_fixed = isinstance(scenario.rule, Formula) and not plan.cv
    for method in methods:
        method.check(plan.estimator, plan.kinds)
        if is_fixed and (method.option("x_unit") or np.inf) <= scenario.parameters.factor:
            raise ValueError(f"x_unit must exceed the bandwidth, {scenario.parameters.factor:g}")
    if plan.cv:
        form = plan.estimator.form(plan.form)
        check_search_size(n, choose_algorithm(n, form, not model.is_marked))


def _resolve_function(references: References, key: str, reference: str) -> Callable[..., Any]:
    if not callable(function := references.find(key, reference)):
        raise ValueError(
            f'{key} must be a function, or name one as "module:name"; got {reference!r}'
        )
    return function


def _make_plan(config: Config, settings: dict[str, Any], truth: Truth, cv: bool, bands: Any) -> Any:
    """Return the plan, and its methods' levels. `settings` has objects in place of references."""
    estimator, kinds = as_estimator(settings["estimator"]), ("continuous",) * truth.points.shape[1]
    form = make_smoother(kinds, settings["degree"], settings["kernel"], config.neighbours)
    pairs = {k: band[:2] for k, band in enumerate(bands) if not isinstance(band.each, FunctionBand)}
    methods = list(dict.fromkeys(method for pair in pairs.values() for method in pair))
    is_stepped = isinstance(estimator, LocalPolynomial) and len(pairs) == len(bands)
    plan = Plan(
        kinds,
        form.degree,
        form.kernel,
        form.neighbours,
        estimator,
        cv,
        cv and settings["refine"],
        config.trim,
        targets=tuple(map(Target, config.targets)),
        methods=tuple(set_level(method, DEFAULT_LEVEL) for method in methods),
        bands=tuple((k, methods.index(a), methods.index(b)) for k, (a, b) in pairs.items()),
        on_grid=not (is_stepped and all(method.is_stepped for method in methods)),
        keeps_edges=bool(config.measures),
    )
    return plan, [method.option("level") or DEFAULT_LEVEL for method in methods]


def _promote_integers(values: list[Any]) -> list[Any]:
    """So that 0 and 0.5 share a program."""
    return list(map(float, values)) if set(map(type, values)) == {int, float} else values


def make_scenarios(config: Config, models: list[Model], references: References) -> list[Scenario]:
    """Every scenario of the config. Call it with JAX's precision set to the config's."""
    scenarios, variants = [], Variants.from_config(config, references)
    measures, statistics = (
        {name: _resolve_function(references, key, v) for name, v in getattr(config, key).items()}
        for key in ("measures", "statistics")
    )
    sweeps = {name: _promote_integers(as_list(values)) for name, values in config.params.items()}

    def make_scenario(model: Model, truth: Truth, settings: dict[str, Any]) -> Scenario:
        n, rule = settings["n"], settings["bandwidth"]
        is_function = is_reference(rule)
        rule = (
            _resolve_function(references, "bandwidth", rule) if is_function else Formula.parse(rule)
        )
        factor, power, cv = rule if isinstance(rule, Formula) else (1, 0, False)
        objects = {key: references.find(key, settings[key]) for key in ("estimator", "kernel")}
        plan, levels = _make_plan(config, settings | objects, truth, cv, variants.bands)
        traced = TracedParameters(*(np.array(a, config.dtype) for a in (factor * n**power, levels)))
        labels = {"model": model.name} | {
            key: get_label(value) if key in ("bandwidth", "kernel") else value
            for key, value in settings.items()
            if key in SWEPT[:4] or key in config.params or len(as_list(getattr(config, key))) > 1
        }
        variant, columns = variants.estimators[settings["estimator"]], variants.estimator_columns
        labels["estimator"] = variant.label
        labels |= {column: variant.options.get(name) for name, column in columns.items()}
        return Scenario(model, n, truth, plan, traced, rule, variants, measures, statistics, labels)

    for template, params in itertools.product(models, expand_sweeps(sweeps)):
        model = template.with_parameters(**params)
        truth = _compute_truth(model, config)
        for settings in expand_sweeps({key: getattr(config, key) for key in SWEPT[1:]}):
            scenarios.append(make_scenario(model, truth, settings | params))
            _check_scenario(scenarios[-1], config.supremum)
    return scenarios
