"""The public bands, as functions of plain arrays.

Each is for the CDF when given `t`, for quantiles when given `q`, and otherwise for the mean.
"""

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxcdf.core.bands.base import DEFAULT_LEVEL, Request
from jaxcdf.core.bands.custom import FunctionBand, MethodLike, as_method
from jaxcdf.core.bands.paper import Certainty, Envelope, compute_half_widths, compute_sigma
from jaxcdf.core.bands.posterior.method import Calibrated
from jaxcdf.core.numerics.backend import device_get
from jaxcdf.core.numerics.types import Numbers
from jaxcdf.core.results import Edges
from jaxcdf.core.smoothing.kernels import KernelLike, as_kernel

from .docstrings import core_function
from .model import ConditionalDistribution, Options, check_fitted, fit, read_kernel_model


@core_function
def compute_band(
    fitted: ConditionalDistribution,
    at: Numbers,
    t: Numbers | None = None,
    *,
    q: Numbers | None = None,
    method: MethodLike = "calibrated",
    key: Array | None = None,
    horizon: Numbers | None = None,
) -> Edges:
    """A band around a fit, by any method.

    Parameters
    ----------
    {fitted, at, target}
    method : BandMethod, str or callable
        Such as `Calibrated(level=0.9)`, `Certainty()`, `Envelope()` or a subclass of your own.
    key : jax.Array, optional
        The key of a method that draws random numbers, `jax.random.key(0)` by default.
    {horizon}

    Returns
    -------
    {band}

    Examples
    --------
    {sample}
    >>> band = core.compute_band(core.fit(x, y, 0.5), [1.0, 2.0], q=0.5, method=core.Calibrated())
    >>> np.array(band.lower, float).round(2)
    array([ 0.63, -0.96])
    """
    check_fitted(fitted)
    method, pipeline = as_method(method), fitted.pipeline
    method.check(pipeline.estimator, pipeline.form.kinds)
    if isinstance(method, FunctionBand) and fitted.input_format.has_traced_weights:
        raise ValueError(f"method {method.label!r} cannot be given the fit's sample_weight")
    points, point_shape = fitted._read_points(at)
    target, values, horizon = fitted._read_target(t, q, horizon)
    vector, value_shape = (None, ()) if values is None else (values.ravel(), values.shape)
    get_key = functools.partial(jax.random.key, 0) if key is None else lambda: key
    request = Request(target, points, vector, get_key, horizon=horizon)
    *curves, status = device_get(method.edges(method.prepare(pipeline), request))
    estimate, lower, upper = (curve.reshape(point_shape + value_shape) for curve in curves)
    return Edges(estimate, lower, upper, status.reshape(point_shape))


@core_function
def calibrated_band(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    t: Numbers | None = None,
    *,
    q: Numbers | None = None,
    level: float = DEFAULT_LEVEL,
    simultaneous: str = "all",
    horizon: Numbers | None = None,
    **options: Unpack[Options],
) -> Edges:
    """A confidence band that holds the truth in about `level` of samples.

    It is the default estimator's band, stretched to contain the estimate, which is all that h
    affects. Points in sorted order give the narrowest joint band.

    Parameters
    ----------
    {x, y, h, at, target}
    level : float
        The confidence level.
    simultaneous : {"all", "each_x", "none"}
        Whether it holds for all points at once, for one point and every t or q, or for one point
        and one t or q.
    {horizon, options}

    Returns
    -------
    {band}

    Examples
    --------
    {sample}
    >>> band = core.calibrated_band(x, y, 0.5, [1.0, 2.0], q=0.5)
    >>> np.array([band.lower, band.upper], float).round(2)
    array([[ 0.63, -0.96],
           [ 1.07, -0.57]])
    """
    method = Calibrated(level, simultaneous)
    return compute_band(fit(x, y, h, **options), at, t, q=q, method=method, horizon=horizon)


@core_function
def envelope_band(
    key: Array,
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    t: Numbers | None = None,
    *,
    q: Numbers | None = None,
    resamples: int = Envelope.resamples,
    x_unit: Numbers | None = None,
    y_range: Numbers | None = None,
    **options: Unpack[Options],
) -> Edges:
    """The paper's bootstrap band: the hull of the certainty bands of resamples, at the same h.

    It has no confidence level.

    Parameters
    ----------
    {key, x, y, h, at, target}
    resamples : int
        The number of bootstrap samples.
    {x_unit, y_range, options}

    Returns
    -------
    {band}

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> import jax
    >>> band = core.envelope_band(jax.random.key(0), x, y, 0.5, 1.0, [0.5, 1.0])
    >>> np.array([band.lower, band.upper], float).round(2)
    array([[0.05, 0.48],
           [0.59, 1.  ]])
    """
    method = Envelope(x_unit, y_range, resamples)
    return compute_band(fit(x, y, h, **options), at, t, q=q, method=method, key=key)


@core_function
def certainty_band(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    t: Numbers | None = None,
    *,
    q: Numbers | None = None,
    x_unit: Numbers | None = None,
    y_range: Numbers | None = None,
    **options: Unpack[Options],
) -> Edges:
    """The paper's asymptotic bands, equations (10), (11) and (12).

    They have no confidence level, and are too narrow at any usual sample size.

    Parameters
    ----------
    {x, y, h, at, target, x_unit, y_range, options}

    Returns
    -------
    {band}

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> band = core.certainty_band(x, y, 0.5, 1.0, [0.5, 1.0])
    >>> np.array([band.lower, band.upper], float).round(2)
    array([[0.18, 0.59],
           [0.39, 0.8 ]])
    """
    return compute_band(fit(x, y, h, **options), at, t, q=q, method=Certainty(x_unit, y_range))


@core_function
def half_width(
    x: Numbers,
    h: Numbers,
    at: Numbers,
    *,
    x_unit: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The half-width of the paper's band for the CDF: Lₙ = sqrt(‖K‖² log(s/h) / (2 n h f(at))).

    It does not see y, so it refuses `cluster`, `serial` and `event`.

    Parameters
    ----------
    {x, h, at, x_unit, options}

    Returns
    -------
    jax.Array
        Of shape at.shape.

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> result = core.half_width(x, 0.5, [1.0, 2.0])
    >>> np.array(result, float).round(2)
    array([0.11, 0.1 ])
    """
    model = read_kernel_model("half_width", x, None, **options)._with_bandwidth(h)
    (points, shape), sample = model._read_points(at), model.pipeline.sample
    if not sample.marks.is_iid:
        raise ValueError("half_width does not see y, so it takes no cluster, serial or event")
    x_unit = None if x_unit is None else sample.cast(x_unit)
    return compute_half_widths(model.pipeline.kernel_estimate, points, x_unit).reshape(shape)


@core_function
def sigma_f(density: Numbers, cdf: Numbers = 0.5, *, kernel: KernelLike = "epanechnikov") -> Array:
    """The limits in the paper's Theorem 2.1.

    Parameters
    ----------
    density : array of shape (points,)
        The density of X at points that cover the interval.
    cdf : array of shape (points,) or (points, t), optional
        F(t|x) at the same points. Without it, the limit is that over all t.
    {kernel}

    Returns
    -------
    jax.Array
        One limit, or one for each t.

    References
    ----------
    {paper}

    Examples
    --------
    >>> from jaxcdf import core
    >>> print(f"{core.sigma_f([1.0, 0.5]):.3f}")
    0.775
    """
    return compute_sigma(as_kernel(kernel), jnp.atleast_1d(jnp.asarray(density)), cdf)
