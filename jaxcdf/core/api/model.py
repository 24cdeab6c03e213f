"""`core.fit` and its result. Every other function of the core calls them."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.bands.base import Target
from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.estimators.base import Estimator, Fitted
from jaxcdf.core.estimators.follow_up import restrict_fit
from jaxcdf.core.estimators.local_polynomial import LocalPolynomial
from jaxcdf.core.estimators.queries import (
    Statistic,
    query_mean,
    query_pairs,
    query_shortfall,
    query_table,
)
from jaxcdf.core.estimators.smoothed import SmoothedFit
from jaxcdf.core.numerics.arrays import invert_permutation
from jaxcdf.core.numerics.backend import asarray, device_get, is_traced
from jaxcdf.core.numerics.compilation import pin_numerics
from jaxcdf.core.numerics.types import Numbers, Points, PyTreeDataclass, Scalar, static_field
from jaxcdf.core.pipeline import Pipeline, as_estimator, state_support
from jaxcdf.core.sample import Sample, make_sample, wrap_sample
from jaxcdf.core.smoothing.kernels import KernelLike
from jaxcdf.core.smoothing.local_polynomial import make_smoother
from jaxcdf.core.validation import (
    broadcast_pairs,
    check_bandwidths,
    check_broadcast,
    check_choice,
    check_condition,
    check_integer,
    check_positive,
    check_probability,
    check_scalar,
    check_trim,
    get_narrowest_float,
    read_periods,
    read_rows,
    snap_thresholds,
)

from .docstrings import core_function, public, with_core_docs

_FLOAT64_REMEDY = "enable float64 in JAX, which uses float32 by default, or use jaxcdf.fit"


class Options(TypedDict, total=False):
    """The keywords that the core's functions share, for annotating one that passes them on."""

    degree: Annotated[int, 1]
    kernel: Annotated[KernelLike, "epanechnikov"]
    sample_weight: Annotated[Numbers | None, None]
    neighbours: Annotated[int | Array | None, None]
    estimator: Annotated[str | Estimator, "local_polynomial"]
    kinds: Annotated[tuple[str, ...] | None, None]
    cluster: Annotated[Any, None]
    serial: Annotated[bool, False]
    event: Annotated[Numbers | None, None]
    bounds: Annotated[tuple[float | None, float | None] | None, None]
    discrete: Annotated[bool | None, None]
    period: Annotated[float | Sequence[float | None] | None, None]


class InputFormat(NamedTuple):
    """What the form of the data implies for later arguments."""

    is_vector: bool = False  # x had no axis of columns, so points and bandwidths have none
    y_dtype: np.dtype = np.dtype(float)
    has_event: bool = False  # `event` was given, even if no row is censored
    has_traced_weights: bool = False


@with_core_docs
class ConditionalDistribution(PyTreeDataclass):
    """A fitted conditional distribution, as `fit` returns it. It is an immutable pytree.

    Each method takes the arguments that follow h in the function of its name, and returns the same
    result without fitting again. Query a batch of fits from `jax.vmap` under `jax.vmap`.

    Attributes
    ----------
    pipeline : Pipeline
        The sample, the estimator and its fit.
    bandwidth : jax.Array
        The paper's bandwidth.

    Examples
    --------
    {sample}
    >>> fitted = core.fit(x, y, estimator="auto")
    >>> fitted.cdf([1.0, 2.0], [0.0, 0.5, 1.0]).shape, fitted.log_density(x, y).shape
    ((2, 3), (200,))
    """

    pipeline: Pipeline
    input_format: InputFormat = static_field(default=InputFormat())

    @property
    def _sample(self) -> Sample:
        if (shape := self.pipeline.sample.y.shape[:-1]) != ():
            raise ValueError(f"This is a batch of fits of shape {shape}. Query it under jax.vmap.")
        return self.pipeline.all_rows

    def _read_points(self, at: Numbers, name: str = "at") -> tuple[Points, tuple[int, ...]]:
        """Return a matrix with a column for each covariate, and the shape of its points."""
        points, column_count = self._sample.cast(at), len(self.pipeline.form.kinds)
        is_vector = self.input_format.is_vector
        if not is_vector and points.shape[-1:] != (column_count,):
            raise ValueError(
                f"{name} must have a last axis of {column_count}; got shape {points.shape}"
            )
        if not points.size:
            raise ValueError(f"{name} is empty")
        return points.reshape(-1, column_count), points.shape if is_vector else points.shape[:-1]

    def _read_bandwidths(self, h: Numbers, name: str) -> tuple[Points, tuple[int, ...]]:
        kinds, h = self.pipeline.form.kinds, asarray(h)
        if not h.ndim and not self.input_format.is_vector:
            h = h.repeat(len(kinds))
        rows, shape = self._read_points(h, name)
        check_bandwidths(name, rows, kinds, self.input_format.has_event)
        return rows, shape

    def _with_bandwidth(self, h: Numbers | None) -> Self:
        if h is None:
            return self
        rows, shape = self._read_bandwidths(h, "h")
        check_condition(not shape, "h must be one bandwidth for each column; vmap over its axes")
        rule = self.pipeline.rule.replace(h=rows[0])
        return self.replace(pipeline=self.pipeline.replace(rule=rule))

    def _drop_column_axis(self, values: Array) -> Array:
        return values[..., 0] if self.input_format.is_vector else values

    def _read_thresholds(self, t: Numbers) -> Array:
        precision = get_narrowest_float(self.input_format.y_dtype, asarray(t).dtype)
        return snap_thresholds(self._sample.cast(t), self._sample.y, precision=precision)

    def _read_levels(self, q: Numbers) -> Array:
        check_probability("q", q)
        dtype = get_narrowest_float(asarray(q).dtype)
        is_narrower = dtype.itemsize < self._sample.y.dtype.itemsize
        # float32(0.1) is above 0.1, and would skip a jump to exactly that level.
        return self._sample.cast(q) * (1 - is_narrower * float(jnp.finfo(dtype).eps) / 2)

    def _read_horizon(self, horizon: Numbers | None) -> Array | None:
        if horizon is None and self._sample.marks.event is not None:
            raise ValueError("With event, the mean is known only up to a horizon. Pass horizon=.")
        return None if horizon is None else self._sample.cast(check_scalar("horizon", horizon))

    def _read_target(self, t: Any, q: Any, horizon: Any) -> tuple[Target, Any, Array | None]:
        """Return what a band is for, its t or q, and the horizon of its mean."""
        if t is not None and q is not None:
            raise ValueError("Give t for the CDF or q for quantiles, not both")
        if t is None and q is None:
            return Target.MEAN, None, self._read_horizon(horizon)
        if horizon is not None:
            raise ValueError("horizon applies to the mean, so give neither t nor q with it")
        if q is None:
            return Target.CDF, self._read_thresholds(t), None
        return Target.QUANTILE, self._read_levels(q), None

    def _read_y_bandwidth(self, y_bandwidth: Numbers | None) -> Array | None:
        if y_bandwidth is None:
            return None
        check_positive("y_bandwidth", y_bandwidth)
        return self._sample.cast(check_scalar("y_bandwidth", y_bandwidth))

    def _smooth(self, fitted: Fitted, y_bandwidth: Numbers | None, raw: bool) -> Fitted:
        scale = self._read_y_bandwidth(y_bandwidth)
        return fitted if scale is None else SmoothedFit(fitted, scale, bool(raw))

    def _read_pairs(self, at: Numbers | None, t: Numbers | None) -> tuple[Any, ...]:
        """Return the fit to score, the points, the responses, the rows to leave out and a shape."""
        if at is None and t is None:
            sample, order = self._sample, invert_permutation(self._sample.row)
            x, y, weight = (
                jnp.asarray(a)[order] for a in (sample.recorded_x.T, sample.y, sample.weight)
            )
            y, rows = jnp.where(weight > 0, y, jnp.nan), jnp.arange(len(y), dtype="int32")
            return self.pipeline.fitted_with_rows, x, y, rows, y.shape
        if at is None or t is None:
            raise ValueError("Give both at and t, or neither for leave-one-out scores")
        (points, point_shape), responses = self._read_points(at), self._read_thresholds(t)
        shape = check_broadcast(at=point_shape, t=responses.shape)
        return self.pipeline.fitted, *broadcast_pairs(points, point_shape, responses), None, shape

    def _check_uncensored(self) -> None:
        message = "This score takes no event. Use crps of jaxcdf.fit, which has a horizon."
        check_condition(self._sample.marks.event is None, message)

    def _tabulate(self, fitted: Fitted, at: Numbers, values: Array, statistic: Statistic) -> Array:
        points, shape = self._read_points(at)
        table = device_get(query_table(fitted, points, values.ravel(), statistic=statistic))
        return table.reshape(shape + values.shape)

    @property
    def bandwidth(self) -> Array:
        """The paper's bandwidth. Reading it runs the search if the estimator did not need one."""
        with pin_numerics():
            return jnp.asarray(self._drop_column_axis(self.pipeline.tuning.smoother.h))

    @core_function
    def cdf(self, at: Numbers, t: Numbers, *, raw: bool = True, y_bandwidth: Any = None) -> Array:
        """Return F(t|at), of shape at.shape + t.shape."""
        fitted = self._smooth(self.pipeline.fitted, y_bandwidth, raw)
        return self._tabulate(fitted, at, self._read_thresholds(t), "raw" if raw else "cdf")

    @core_function
    def sf(self, at: Numbers, t: Numbers, *, raw: bool = True, y_bandwidth: Any = None) -> Array:
        """Return P(Y > t | at), of shape at.shape + t.shape."""
        fitted = self._smooth(self.pipeline.fitted, y_bandwidth, raw)
        return self._tabulate(fitted, at, self._read_thresholds(t), "raw_sf" if raw else "sf")

    @core_function
    def quantile(
        self, at: Numbers, q: Numbers, *, raw: bool = True, y_bandwidth: Any = None
    ) -> Array:
        """Return the quantiles, of shape at.shape + q.shape."""
        fitted = self._smooth(self.pipeline.fitted, y_bandwidth, raw)
        return self._tabulate(fitted, at, self._read_levels(q), "quantile")

    @core_function
    def mean(self, at: Numbers, *, horizon: Numbers | None = None) -> Array:
        """Return the conditional mean, of shape at.shape."""
        points, shape = self._read_points(at)
        fitted = restrict_fit(self.pipeline.fitted, self._read_horizon(horizon))
        return device_get(query_mean(fitted, points)).reshape(shape)

    @core_function
    def compute_shortfall(self, at: Numbers, q: Numbers, *, tail: str = "upper") -> Array:
        """Return the mean beyond the q quantile, of shape at.shape + q.shape."""
        is_upper = check_choice("tail", tail, ("upper", "lower")) == "upper"
        (points, shape), levels = self._read_points(at), self._read_levels(q)
        table = query_shortfall(self.pipeline.fitted, points, levels.ravel(), np.bool_(is_upper))
        return device_get(table).reshape(shape + levels.shape)

    @core_function
    def slope(self, at: Numbers, *, horizon: Numbers | None = None) -> Array:
        """Return the slope of the mean. For a matrix x, a last axis has the continuous columns."""
        points, shape = self._read_points(at)
        slopes = self.pipeline.slope(points, self._read_horizon(horizon))
        return self._drop_column_axis(slopes.reshape(*shape, slopes.shape[1]))

    @core_function
    def density(
        self, at: Numbers, t: Numbers, *, raw: bool | None = None, y_bandwidth: Any = None
    ) -> Array:
        """Return f(t|at), of shape at.shape + t.shape."""
        scale = self._read_y_bandwidth(y_bandwidth)
        fitted = self.pipeline.smooth_in_y(scale, scale is not None if raw is None else bool(raw))
        return self._tabulate(fitted, at, self._sample.cast(t), "density")

    @core_function
    def log_density(self, x: Numbers, y: Numbers, *, y_bandwidth: Any = None) -> Array:
        """Return the logarithm of `density(x[i], y[i], raw=False)`. x and y broadcast together."""
        _, points, responses, _, shape = self._read_pairs(x, y)
        fitted = self.pipeline.smooth_in_y(self._read_y_bandwidth(y_bandwidth))
        return query_pairs(fitted, points, responses, statistic="log_density").reshape(shape)

    @core_function
    def draw(self, key: Array, at: Numbers, size: int = 1) -> Array:
        """Return independent draws, of shape at.shape + (size,)."""
        points, shape = self._read_points(at)
        u = jax.random.uniform(key, (len(points), check_integer("size", size)), points.dtype)
        draws = query_pairs(self.pipeline.fitted, points, 1 - u, statistic="quantile")
        return draws.reshape(*shape, size)

    @core_function
    def pit(
        self, at: Any = None, t: Any = None, *, raw: bool = True, y_bandwidth: Any = None
    ) -> Array:
        """Return F(t[i] | at[i]), or without arguments each row's leave-one-out value."""
        fitted, *pairs, shape = self._read_pairs(at, t)
        fitted = self._smooth(fitted, y_bandwidth, raw)
        return query_pairs(fitted, *pairs, statistic="raw" if raw else "cdf").reshape(shape)

    @core_function
    def crps(self, at: Any = None, t: Any = None) -> Array:
        """Return each pair's CRPS, or without arguments each row's leave-one-out score."""
        self._check_uncensored()
        *arguments, shape = self._read_pairs(at, t)
        return query_pairs(*arguments, statistic="crps").reshape(shape)

    @core_function
    def pinball(
        self,
        at: Any = None,
        t: Any = None,
        q: Numbers = 0.5,
        *,
        raw: bool = True,
        y_bandwidth: Any = None,
    ) -> Array:
        """Return each pair's pinball loss at each q, or else each row's leave-one-out loss."""
        self._check_uncensored()
        fitted, points, responses, rows, shape = self._read_pairs(at, t)
        fitted, q = self._smooth(fitted, y_bandwidth, raw), self._read_levels(q)
        levels = jnp.broadcast_to(q.ravel(), (len(points), q.size))
        quantiles = query_pairs(fitted, points, levels, rows, statistic="quantile")
        errors = responses[:, None] - quantiles
        return jnp.maximum(levels * errors, (levels - 1) * errors).reshape(shape + q.shape)


def check_fitted(fitted: object) -> None:
    if not isinstance(fitted, ConditionalDistribution):
        raise ValueError(f"fitted must be the result of core.fit; got {type(fitted).__name__}")


def read_model(
    x: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    kinds: Sequence[str] | None = None,
    estimator: str | Estimator = "local_polynomial",
    cluster: Any = None,
    serial: bool = False,
    event: Any = None,
    bounds: Any = None,
    discrete: bool | None = None,
    period: Any = None,
    **smoother_options: Any,
) -> ConditionalDistribution:
    """Validate the arguments of a core function, and return a model that is not yet fitted."""
    x = asarray(x)
    y = np.zeros(x.shape[:1], int) if y is None else asarray(y)
    weight = np.ones(y.shape) if sample_weight is None else asarray(sample_weight)
    if x.ndim not in (1, 2) or not len(x):
        raise ValueError(f"x must have shape (n,) or (n, columns) with n > 0; got {x.shape}")
    columns = x.reshape(len(x), -1).T
    kinds = ("continuous",) * len(columns) if kinds is None else tuple(kinds)
    if len(kinds) != len(columns):
        raise ValueError(f"kinds has {len(kinds)} entries, but x has {len(columns)} columns")
    estimator = as_estimator(estimator)
    periods = () if period is None else read_periods(period if np.ndim(period) else [period], kinds)
    form = make_smoother(
        kinds, **smoother_options, max_columns=estimator.most_columns, periods=periods
    )
    itemsizes = [a.dtype.itemsize for a in (x, y) if jnp.issubdtype(a.dtype, np.floating)]
    dtype = jax.dtypes.canonicalize_dtype(float if max(itemsizes, default=8) > 4 else np.float32)
    names = ["x"] * len(columns) + ["y"]
    rows = read_rows(
        columns,
        y,
        weight,
        cluster,
        serial,
        event,
        dtype,
        names,
        _FLOAT64_REMEDY,
        estimator.takes_missing,
    )
    sample = wrap_sample(make_sample(*rows, keep_zero_weights=is_traced(weight)), periods)
    y_dtype = get_narrowest_float(y.dtype)
    input_format = InputFormat(x.ndim == 1, y_dtype, event is not None, is_traced(weight))
    estimator = state_support(estimator, sample.y, bounds, discrete)
    pipeline = Pipeline(sample, estimator, form, Rule(trim=0.0))
    return ConditionalDistribution(pipeline, input_format)


def read_kernel_model(caller: str, x: Any, y: Any, **options: Any) -> ConditionalDistribution:
    """`read_model` for a function of kernel weights, which would ignore any other estimator."""
    model = read_model(x, y, **options)
    if not isinstance(estimator := model.pipeline.estimator, LocalPolynomial):
        raise ValueError(
            f'{caller} is defined for estimator="local_polynomial" or "adjusted_nw"; got '
            f"{estimator.name!r}, which has no weights. To compare estimators, use the "
            "leave-one-out scores of crps or pinball."
        )
    return model


@public
@with_core_docs
def fit(
    x: Numbers,
    y: Numbers,
    h: Numbers | None = None,
    *,
    trim: Scalar = 0.0,
    **options: Unpack[Options],
) -> ConditionalDistribution:
    """Fit once, and return a pytree that answers any number of queries.

    It runs under `jit` and `vmap`, over data sets or over sample weights, and its result passes in
    and out of both.

    Parameters
    ----------
    {x, y, h, trim, options}

    Returns
    -------
    ConditionalDistribution
        With the methods `cdf`, `quantile`, `mean`, `log_density` and more. `compute_band` takes it.

    Examples
    --------
    {sample}
    >>> fitted = core.fit(x, y, 0.5)
    >>> np.array(fitted.quantile(1.0, [0.1, 0.9]), float).round(2)
    array([0.07, 1.46])
    """
    model = read_model(x, y, **options)._with_bandwidth(h)
    check_trim(trim)
    pipeline = model.pipeline.replace(rule=model.pipeline.rule.replace(trim=trim))
    return model.replace(pipeline=pipeline.run())
