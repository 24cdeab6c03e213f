"""The paper's certainty bands, equations (10) to (12), and their bootstrap envelope."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.dependence.design_effects import LEVELS, Dependence
from jaxcdf.core.estimators.base import COST_PER_VALUE, Estimator
from jaxcdf.core.estimators.local_polynomial import KernelFit, LocalPolynomial
from jaxcdf.core.numerics.arrays import safe_divide, segment_sum, take, widen_interval
from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.control_flow import map_batches, scan_batches
from jaxcdf.core.numerics.types import AnyArray, Numbers, Point, Points, RowValues, Scalar
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import Edges, enclose_estimate
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.kernels import Kernel
from jaxcdf.core.smoothing.local_polynomial import compute_kernel_mass, make_window
from jaxcdf.core.smoothing.step_function import StepFunction
from jaxcdf.core.validation import check_condition, check_finite, check_integer, check_positive

from .base import BandMethod, Request, Target

MAX_RESAMPLES = 100_000
_LAGS_PER_BLOCK = 3  # a bootstrap block spans this many maximum lags, and so most dependent pairs


def compute_sigma(kernel: Kernel, density: AnyArray, cdf: Numbers = 0.5) -> Array:
    """Return the limits of Theorem 2.1, with the supremum over the first axis, which is x."""
    cdf = jnp.asarray(cdf)
    density = density.reshape(density.shape + (1,) * (cdf.ndim - density.ndim))
    return jnp.sqrt(2 * kernel.roughness * (cdf * (1 - cdf) / density).max(axis=0))


def compute_half_width(
    fit: KernelFit, point: Point, x_unit: Scalar | None, original: Sample | None = None
) -> Array:
    """Return sqrt(‖K‖² log(s/h) / (2 n h f(x))). A resample passes its `original` sample."""
    original = original or fit.sample
    mass, h = compute_kernel_mass(fit.sample, fit.smoother, point)
    if x_unit is None:
        half_range = (take(original.sorted_x, original.n - 1) - original.sorted_x[0]) / 2
        logarithm = jnp.maximum(1, jnp.log(half_range / h[0]))
    else:
        logarithm = jnp.log(x_unit / h[0])
    # Kish's effective sample size replaces n under unequal sample weights.
    mass *= original.weight.sum() / jnp.square(original.weight).sum()
    return jnp.sqrt(safe_divide(fit.smoother.kernel.roughness * logarithm, 2 * mass, jnp.inf))


@jit()
def compute_half_widths(fit: KernelFit, points: Points, x_unit: Scalar | None = None) -> Array:
    return fit.map(lambda point: compute_half_width(fit, point, x_unit), points)


def _estimate_density(fit: KernelFit, point: Point, t: Array) -> Array:
    """Return a Gaussian kernel estimate of f(t|x) with Silverman's bandwidth, for equation (12)."""
    y, kernel = fit.sample.y, make_window(fit.sample, fit.smoother, point).kernel
    weights = safe_divide(kernel, kernel.sum())
    deviation = jnp.sqrt((weights * jnp.square(y - (weights * y).sum())).sum())
    steps = StepFunction.from_weights(fit.sample, weights)
    lower_quartile, upper_quartile = steps.quantile(jnp.array([0.25, 0.75], y.dtype))
    robust_scale = (upper_quartile - lower_quartile) / 1.349
    scale = jnp.where(robust_scale > 0, jnp.minimum(deviation, robust_scale), deviation)
    inverse_bandwidth = safe_divide(1, 0.9 * scale * jnp.square(weights).sum() ** 0.2)
    kernels = jnp.exp(-0.5 * jnp.square((t[:, None] - y) * inverse_bandwidth))
    return (kernels * weights).sum(axis=1) * inverse_bandwidth / jnp.sqrt(2 * jnp.pi)


def draw_resample_counts(key: Array, sample: Sample, max_lag: Array | None = None) -> RowValues:
    """Return how often each row is drawn: alone, with its cluster, or with a block of time."""
    units, count, labels = sample.valid_indices, sample.n, sample.marks.group
    if labels is not None:
        labels = labels if max_lag is None else labels // (1 + _LAGS_PER_BLOCK * max_lag)
        valid_mask = segment_sum(sample.weight, labels, sample.size) > 0
        units, count = jnp.flatnonzero(valid_mask, size=sample.size), valid_mask.sum()
    bits = jax.random.bits(key, (sample.size,), jnp.uint32)
    draws = take(units, (bits % count.astype(jnp.uint32)).astype(jnp.int32))
    is_drawn = (jnp.arange(sample.size) < count).astype(sample.y.dtype)
    counts = segment_sum(is_drawn, draws, sample.size)
    return counts if labels is None else take(counts, labels)


@jit("target", "resamples")
def _compute_band(
    key: Any,
    fit: KernelFit,
    dependence: Dependence | None,
    points: Points,
    values: Any,
    x_unit: Scalar | None,
    target: Target,
    resamples: int,
) -> Edges:
    """Return the certainty band, or the envelope of `resamples`. A mean's `values` are y_range."""
    sample, effects = fit.sample, jnp.ones(len(points), points.dtype)
    cost = 0 if target is Target.MEAN else len(values) * COST_PER_VALUE
    cost += sample.size * len(values) if target is Target.QUANTILE else 0
    if target is Target.MEAN and values is None:
        values = sample.y_range
    if dependence is not None:
        effects = fit.map(
            lambda at: dependence.compute_effects(sample, fit.fit_locally(at).weights[None]), points
        )[:, 0, LEVELS]

    def compute_curves(weight: RowValues) -> tuple[Array, Array, Array]:
        refit = fit.replace(sample=sample._replace(weight=weight))

        def evaluate_point(item: tuple[Point, Array]) -> tuple[Array, Array, Array]:
            point, effect = item
            distribution = refit.at(point)
            half_width = compute_half_width(refit, point, x_unit, sample) * jnp.sqrt(effect)
            if target is Target.CDF:
                estimate = distribution.cdf(values)
            elif target is Target.QUANTILE:
                estimate = distribution.quantile(values)
                density = _estimate_density(refit, point, estimate)
                half_width = safe_divide(2 * half_width, density, jnp.inf)
            else:
                estimate, half_width = distribution.mean(), (values[1] - values[0]) * half_width
            estimate = distribution.or_nan(estimate)
            return estimate, estimate - half_width, estimate + half_width

        return map_batches(evaluate_point, (points, effects), fit.cost + cost)

    def compute_resample(index: Array) -> tuple[Array, Array]:
        counts = draw_resample_counts(jax.random.fold_in(key, index), sample, fit.smoother.max_lag)
        return compute_curves(sample.weight * counts)[1:]

    def add_batch(hull: PyTree, indices: Array) -> tuple[PyTree, None]:
        return widen_interval(hull, *jax.vmap(compute_resample)(indices)), None

    estimate, lower, upper = compute_curves(sample.weight)
    if resamples:
        empty = jnp.full_like(lower, jnp.inf), jnp.full_like(upper, -jnp.inf)
        elements = len(points) * (sample.size + cost)
        lower, upper = scan_batches(add_batch, empty, jnp.arange(resamples), elements)[0]
    return enclose_estimate(estimate, lower, upper, target.limits)


@dataclasses.dataclass(frozen=True)
class Certainty(BandMethod):
    """The method "certainty": the paper's equations (10) to (12), about its own estimate.

    Parameters
    ----------
    x_unit : float, optional
        The length s in log(s / h). The paper has 1.
    y_range : (float, float), optional
        The range of y in the band for the mean.

    References
    ----------
    Muller-Gueudin, Ferrigno and Maumy-Bertrand, *Certainty bands for the conditional cumulative
    distribution function and applications*.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.Certainty().claim
    'certainty band, no confidence level'
    """

    x_unit: Any = None
    y_range: Any = None

    name = "certainty"
    ignores_repeats = True

    def check(self, estimator: Estimator, kinds: tuple[str, ...]) -> None:
        if kinds != ("continuous",) or not isinstance(estimator, LocalPolynomial):
            raise ValueError(
                "The paper's bands and suprema are defined for one covariate, which is "
                "continuous, and without pre-adjustment. Use method='calibrated'."
            )

    def prepare(self, pipeline: Pipeline) -> Pipeline:
        self.check(LocalPolynomial(), pipeline.form.kinds)
        return pipeline.with_bandwidths()

    def edges(self, pipeline: Pipeline, request: Request) -> Edges:
        self.check(LocalPolynomial(), pipeline.form.kinds)
        if pipeline.sample.marks.event is not None or request.horizon is not None:
            raise ValueError(
                "The paper's bands have no formula for censored rows or a restricted mean. Use "
                "method='calibrated'."
            )
        fit, x_unit, values = pipeline.kernel_estimate, None, request.values
        if self.x_unit is not None:
            x_unit = fit.sample.cast(request.units.encode_x_length(self.x_unit, "x_unit"))
            check_positive("x_unit", x_unit)
            message = "x_unit must exceed the bandwidth, or log(x_unit / h) is not positive"
            check_condition(~(x_unit <= fit.smoother.h[0]), message)
        if request.target is Target.MEAN and self.y_range is not None:
            check_finite("y_range", self.y_range)
            values = fit.sample.cast(request.units.encode_y(self.y_range))
            message = f"y_range must be (lowest, highest); got {self.y_range}"
            check_condition(values.shape == (2,) and values[0] < values[1], message)
        resamples = int(self.option("resamples") or 0)
        key = request.key() if resamples and request.key else None
        arrays = key, fit, pipeline.tuning.dependence, request.points, values, x_unit
        return _compute_band(*arrays, target=request.target, resamples=resamples)


@dataclasses.dataclass(frozen=True)
class Envelope(Certainty):
    """The method "envelope": the hull of the certainty bands of bootstrap resamples.

    Parameters
    ----------
    x_unit : float, optional
        The length s in log(s / h). The paper has 1.
    y_range : (float, float), optional
        The range of y in the band for the mean.
    resamples : int
        Their number. All of them keep the sample's bandwidth.

    References
    ----------
    Muller-Gueudin, Ferrigno and Maumy-Bertrand, *Certainty bands for the conditional cumulative
    distribution function and applications*.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.Envelope(resamples=30).option("resamples")
    30
    """

    resamples: int = 100

    name = "envelope"

    def __post_init__(self) -> None:
        if check_integer("resamples", self.resamples) > MAX_RESAMPLES:
            raise ValueError(f"resamples is limited to {MAX_RESAMPLES:,}; got {self.resamples:,}")
