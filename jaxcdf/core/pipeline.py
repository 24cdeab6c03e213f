"""The path from a sample to a fit, which the core, `fit` and the simulations all take."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Float, PyTree

from jaxcdf.core.cross_validation.tuning import Rule, Tuning
from jaxcdf.core.dependence.correlation import estimate_dependence
from jaxcdf.core.estimators.auto.estimator import Auto, Preadjusted
from jaxcdf.core.estimators.base import Distribution, Estimator, Fitted
from jaxcdf.core.estimators.follow_up import restrict_fit
from jaxcdf.core.estimators.local_polynomial import AdjustedNW, KernelFit, LocalPolynomial
from jaxcdf.core.estimators.queries import query_method, query_table
from jaxcdf.core.estimators.smoothed import SmoothedFit, select_y_bandwidth
from jaxcdf.core.numerics.backend import device_get
from jaxcdf.core.numerics.types import (
    AnyArray,
    Point,
    Points,
    PyTreeDataclass,
    Scalar,
    is_custom,
    static_field,
)
from jaxcdf.core.smoothing.local_polynomial import Smoother, compute_held_out_weights

from .sample import Sample, drop_incomplete_rows, replace_rows
from .validation import check_choice, read_bounds

ESTIMATORS = {cls.name: cls() for cls in (LocalPolynomial, AdjustedNW, Preadjusted, Auto)}
_REFIT_COST_PER_ROW = 50  # a refit sorts the sample, at this many times a kernel estimate's cost


def as_estimator(estimator: str | Estimator) -> Estimator:
    if isinstance(estimator, Estimator):
        return estimator
    if callable(estimator):
        raise ValueError(
            "estimator must be a name or an instance of core.Estimator. A function, in JAX or "
            "through on_host, is given as a band's method, and returns its own estimate."
        )
    return ESTIMATORS[check_choice("estimator", estimator, ESTIMATORS)]


def state_support(estimator: Estimator, y: AnyArray, bounds: Any, discrete: Any) -> Estimator:
    """Return the estimator with the options `bounds` and `discrete`, checked against the rows."""
    if bounds is None and discrete is None:
        return estimator
    if not isinstance(estimator, Auto):
        raise ValueError(f'bounds and discrete need estimator="auto"; got {estimator.name!r}')
    if discrete not in (True, False, None):
        raise ValueError(f"discrete must be True, False or None; got {discrete!r}")
    bounds = None if bounds is None else read_bounds(bounds, y)
    return estimator.with_support(bounds, discrete if discrete is None else bool(discrete))


def get_stage_name(function: Callable[..., PyTree]) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', id(function))}"


class Pipeline(PyTreeDataclass):
    """A sample with its estimator, as a `BandMethod` is given it. It is an immutable pytree.

    Each property returns a stored stage if there is one, and otherwise computes it. `run` and
    `with_stage` return a new pipeline that stores more.

    Attributes
    ----------
    sample : Sample
        The rows, in order of y. Padding has weight zero.
    estimator : Estimator
        What fits them.

    Examples
    --------
    >>> import jaxcdf
    >>> fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())
    >>> class Rows(jaxcdf.core.BandMethod):
    ...     def edges(self, pipeline, request):
    ...         print(int(pipeline.sample.n), pipeline.estimator.name)
    ...         return jaxcdf.core.Calibrated().edges(pipeline, request)
    >>> band = fit.mean_band(1000, method=Rows())
    235 auto
    """

    sample: Sample
    estimator: Estimator = static_field()
    form: Smoother
    rule: Rule
    stages: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    @property
    def tuning(self) -> Tuning:
        """The paper's bandwidths, as `tuning.smoother.h`, and any dependence between rows."""
        stages, dependence = self.stages, self.stages.get("dependence")
        if dependence is None and self.sample.marks.group is not None:
            dependence = estimate_dependence(self.sample)[0]
        get_selection = (lambda: stages["selection"]) if "selection" in stages else None
        form = self.estimator.form(self.form)
        return Tuning(self.sample, form, self.rule, dependence, get_selection)

    def _with_selection(self, tuning: Tuning) -> "Pipeline":
        stages = self.stages | {"dependence": tuning.dependence, "selection": tuning.selection}
        # An optax optimizer cannot be pickled, and the search no longer needs it.
        return self.replace(stages=stages, rule=self.rule.replace(optimizer=None))

    def with_bandwidths(self) -> "Pipeline":
        """Return a pipeline that stores the result of the paper's search."""
        return self._with_selection(self.tuning)

    def run(self) -> "Pipeline":
        """Return a pipeline that stores the fit, and the bandwidths if the estimator read them."""
        if self.sample.marks.event is not None and not self.estimator.takes_events:
            raise ValueError(f"estimator {self.estimator.name!r} cannot fit censored rows")
        tuning = self.tuning
        get_selection = functools.cache(lambda: tuning.selection)
        memoized = dataclasses.replace(tuning, _get_selection=get_selection)
        fitted = device_get(self.estimator.fit(self.sample, memoized))
        pipeline = self._with_selection(memoized) if get_selection.cache_info().currsize else self
        stages = pipeline.stages | {"dependence": tuning.dependence, "fit": fitted}
        if self.sample.marks.missing is None:
            return pipeline.replace(stages=stages)
        stages["all_rows"] = self.sample
        return pipeline.replace(sample=drop_incomplete_rows(self.sample), stages=stages)

    @property
    def all_rows(self) -> Sample:
        """The rows of the fit. `sample` gives those with a missing covariate a weight of zero."""
        return self.stages.get("all_rows", self.sample)

    def kept(self, function: Callable[[Any], PyTree], part: Any) -> PyTree:
        """Return the stage that `with_stage` stored for `function`, or else `function(part)`."""
        name = get_stage_name(function)
        return self.stages[name] if name in self.stages else function(part)

    def with_stage(self, function: Callable[[Any], PyTree], part: Any) -> "Pipeline":
        """Return a pipeline that stores `function(part)`, a pytree, under the function's name."""
        return self.with_stages({get_stage_name(function): self.kept(function, part)})

    def with_stages(self, stages: dict[str, PyTree]) -> "Pipeline":
        """Return a pipeline that stores those stages, by name."""
        return self.replace(stages=self.stages | stages)

    @property
    def _full_fit(self) -> Fitted:
        return (self if "fit" in self.stages else self.run()).stages["fit"]

    @property
    def fitted(self) -> Fitted:
        """The estimator's fit."""
        return self._full_fit.without_rows()

    @property
    def fitted_with_rows(self) -> Fitted:
        """A fit that honours `leave_out`, by refitting if a custom estimator ignores it."""
        fitted = self._full_fit
        if not is_custom(self.estimator) or _depends_on_leave_out(fitted, self.sample):
            return fitted
        tuning = self.tuning
        smoother = tuning.smoother if "selection" in self.stages else tuning.held_out_form
        return _Refit(self.sample, smoother, _ByIdentity(self.estimator))

    @property
    def kernel_estimate(self) -> KernelFit:
        """The paper's estimate, whichever the estimator."""
        return KernelFit(self.sample, self.tuning.smoother)

    @property
    def y_bandwidth(self) -> Array:
        """The bandwidth in y of maximum leave-one-out likelihood."""
        return device_get(select_y_bandwidth(self.fitted_with_rows, self.all_rows))

    def smooth_in_y(self, y_bandwidth: Scalar | None = None, raw: bool = False) -> Fitted:
        """Return a fit that has a density. A step function is smoothed even without a bandwidth."""
        fitted = self.fitted
        if y_bandwidth is None and not isinstance(fitted, KernelFit):
            return fitted
        y_bandwidth = self.y_bandwidth if y_bandwidth is None else y_bandwidth
        return SmoothedFit(fitted, self.sample.cast(y_bandwidth), raw)

    def density(
        self, points: Points, t: AnyArray, y_bandwidth: Scalar | None = None, raw: bool = False
    ) -> Float[Array, "points t"]:
        """Return the density of `smooth_in_y` at each point and each t."""
        return query_table(self.smooth_in_y(y_bandwidth, raw), points, t, statistic="density")

    def slope(self, points: Points, horizon: Array | None = None) -> Array:
        """Return the slope along each continuous column."""
        slopes = query_method(restrict_fit(self.fitted, horizon), points, method="slope")
        return device_get(slopes)[:, np.array(self.form.continuous_columns, int)]


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Makes any estimator a valid cache key: its own fields may be unhashable arrays."""

    estimator: Estimator


class _Refit(Fitted):
    """Fits the sample again without each row that is left out, at the same bandwidth."""

    sample: Sample
    smoother: Smoother
    key: _ByIdentity = static_field()

    def at(self, point: Point, leave_out: Array | None = None) -> Distribution:
        sample, estimator = self.sample, self.key.estimator
        weight = compute_held_out_weights(sample, self.smoother, leave_out)
        training = replace_rows(sample, weight=weight)
        form, rule = self.smoother.replace(h=None), Rule(self.smoother.h)
        try:
            return Pipeline(training, estimator, form, rule).fitted.at(point)
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                f"estimator {estimator.name!r} ignores leave_out, so leave-one-out scores must "
                "refit it under vmap, but its fit cannot be traced. Use leave_out in Fitted.at, "
                "write fit in JAX, or pass held-out pairs to score."
            ) from error

    @property
    def runs_custom_code(self) -> bool:
        return True

    @property
    def cost(self) -> int:
        return self.sample.size * _REFIT_COST_PER_ROW


def _depends_on_leave_out(fitted: Fitted, sample: Sample) -> bool:
    point = np.zeros(len(sample.x), sample.y.dtype)
    jaxpr = jax.make_jaxpr(type(fitted).at)(fitted, point, np.int32(0)).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]
