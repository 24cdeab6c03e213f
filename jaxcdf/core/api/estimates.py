"""The public estimators and scores, as functions of plain arrays that fit on every call."""

from typing import Unpack

from jax import Array

from jaxcdf.core.estimators.queries import query_method
from jaxcdf.core.numerics.types import Numbers

from .docstrings import core_function
from .model import Options, fit, read_kernel_model


@core_function
def weights(x: Numbers, h: Numbers, at: Numbers, **options: Unpack[Options]) -> Array:
    """The weights w for which F(t|at) = Σ wᵢ 1{Yᵢ ≤ t}.

    They sum to one, and may be negative. In an empty window they are NaN.

    Parameters
    ----------
    {x, h, at, options}

    Returns
    -------
    jax.Array
        Of shape at.shape + (n,).

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> w = core.weights(x, 0.5, 1.0)
    >>> round(float(w @ y), 2)
    0.77
    """
    model = read_kernel_model("weights", x, None, **options)._with_bandwidth(h)
    points, shape = model._read_points(at)
    values = query_method(model.pipeline.kernel_estimate, points, method="weights")
    return values.reshape(*shape, -1)


@core_function
def cdf(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    t: Numbers,
    *,
    raw: bool = True,
    y_bandwidth: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The conditional distribution function F(t|at), by the paper's equation (2).

    Parameters
    ----------
    {x, y, h, at, t, raw, y_bandwidth, options}

    Returns
    -------
    jax.Array
        Of shape at.shape + t.shape, and NaN where the window is empty.

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> result = core.cdf(x, y, 0.5, 1.0, [0.5, 1.0])
    >>> np.array(result, float).round(2)
    array([0.28, 0.69])
    """
    return fit(x, y, h, **options).cdf(at, t, raw=raw, y_bandwidth=y_bandwidth)


@core_function
def sf(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    t: Numbers,
    *,
    raw: bool = True,
    y_bandwidth: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The probability of exceeding t. It equals 1 - `cdf`, and stays accurate far into the tail.

    Parameters
    ----------
    {x, y, h, at, t, raw, y_bandwidth, options}

    Returns
    -------
    jax.Array
        Of shape at.shape + t.shape.

    Examples
    --------
    {sample}
    >>> result = core.sf(x, y, 0.5, 1.0, [0.5, 1.0])
    >>> np.array(result, float).round(2)
    array([0.72, 0.31])
    """
    return fit(x, y, h, **options).sf(at, t, raw=raw, y_bandwidth=y_bandwidth)


@core_function
def quantile(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    q: Numbers,
    *,
    raw: bool = True,
    y_bandwidth: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The least t at which F(t|at) reaches q.

    With `y_bandwidth` it inverts the smoothed `cdf` of the same `raw`, and has the implicit
    gradient of that root. Without it, `raw` makes no difference.

    Parameters
    ----------
    {x, y, h, at, q, raw, y_bandwidth, options}

    Returns
    -------
    jax.Array
        Of shape at.shape + q.shape.

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> result = core.quantile(x, y, 0.5, 1.0, [0.1, 0.9])
    >>> np.array(result, float).round(2)
    array([0.07, 1.46])
    """
    return fit(x, y, h, **options).quantile(at, q, raw=raw, y_bandwidth=y_bandwidth)


@core_function
def mean(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    *,
    horizon: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The conditional mean, which for the paper's estimator is Σ wᵢ Yᵢ.

    Parameters
    ----------
    {x, y, h, at, horizon, options}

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
    >>> result = core.mean(x, y, 0.5, [1.0, 2.0])
    >>> np.array(result, float).round(2)
    array([ 0.77, -0.65])
    """
    return fit(x, y, h, **options).mean(at, horizon=horizon)


@core_function
def slope(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    *,
    horizon: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The slope of the mean in x, which for the paper's estimator is the local polynomial's.

    Parameters
    ----------
    {x, y, h, at, horizon, options}

    Returns
    -------
    jax.Array
        Of shape at.shape. For a matrix x, a last axis runs over the continuous columns.

    Examples
    --------
    {sample}
    >>> result = core.slope(x, y, 0.5, [1.0, 1.5])
    >>> np.array(result, float).round(2)
    array([-1.  , -1.76])
    """
    return fit(x, y, h, **options).slope(at, horizon=horizon)


@core_function
def design_density(x: Numbers, h: Numbers, at: Numbers, **options: Unpack[Options]) -> Array:
    """The kernel estimate of the density of X, which is the paper's equation (3) with j = 0.

    Parameters
    ----------
    {x, h, at, options}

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
    >>> result = core.design_density(x, 0.5, [1.0, 2.0])
    >>> np.array(result, float).round(2)
    array([0.3 , 0.32])
    """
    model = read_kernel_model("design_density", x, None, **options)._with_bandwidth(h)
    points, shape = model._read_points(at)
    values = query_method(model.pipeline.kernel_estimate, points, method="design_density")
    return values.reshape(shape)


@core_function
def density(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    t: Numbers,
    *,
    raw: bool | None = None,
    y_bandwidth: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The conditional density f(t|at).

    With `y_bandwidth` it is the derivative in t of `cdf` with the same arguments.

    Parameters
    ----------
    {x, y, h, at, t}
    raw : bool, optional
        True to smooth the paper's equation (2), whose density may be negative, and False to smooth
        the proper CDF. By default it is True if `y_bandwidth` is given, as in `cdf`.
    y_bandwidth : float, optional
        The standard deviation of a normal kernel that spreads each response. For the paper's
        estimator it is cross-validated unless given.
    {options}

    Returns
    -------
    jax.Array
        Of shape at.shape + t.shape.

    Examples
    --------
    {sample}
    >>> result = core.density(x, y, 0.5, 1.0, [0.0, 1.0], y_bandwidth=0.2)
    >>> np.array(result, float).round(2)
    array([0.24, 0.6 ])
    """
    return fit(x, y, h, **options).density(at, t, raw=raw, y_bandwidth=y_bandwidth)


@core_function
def draw(
    key: Array,
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers,
    size: int = 1,
    **options: Unpack[Options],
) -> Array:
    """Independent draws from the fitted distributions.

    Parameters
    ----------
    {key, x, y, h, at}
    size : int
        The number of draws at each point.
    {options}

    Returns
    -------
    jax.Array
        Of shape at.shape + (size,).

    Examples
    --------
    {sample}
    >>> import jax
    >>> core.draw(jax.random.key(0), x, y, 0.5, [1.0, 2.0], size=3).shape
    (2, 3)
    """
    return fit(x, y, h, **options).draw(key, at, size)


@core_function
def pit(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers | None = None,
    t: Numbers | None = None,
    *,
    raw: bool = True,
    y_bandwidth: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The probability integral transform F(t[i] | at[i]), pair by pair.

    For a good fit to continuous y, the values are uniform on [0, 1].

    Parameters
    ----------
    {x, y, h, pairs, raw, y_bandwidth, options}

    Returns
    -------
    jax.Array
        One value for each pair, or for each row.

    Examples
    --------
    {sample}
    >>> result = core.pit(x, y, 0.5)[:3]
    >>> np.array(result, float).round(2)
    array([0.3 , 0.48, 0.82])
    """
    return fit(x, y, h, **options).pit(at, t, raw=raw, y_bandwidth=y_bandwidth)


@core_function
def crps(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers | None = None,
    t: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The continuous ranked probability score of each pair, in the units of y. Less is better.

    It scores the proper CDF, and does not take censored rows.

    Parameters
    ----------
    {x, y, h, pairs, options}

    Returns
    -------
    jax.Array
        One score for each pair, or for each row.

    References
    ----------
    Gneiting and Raftery (2007), *Strictly proper scoring rules, prediction, and estimation*.

    Examples
    --------
    {sample}
    >>> result = core.crps(x, y, 0.5)[:3]
    >>> np.array(result, float).round(2)
    array([0.22, 0.12, 0.23])
    """
    return fit(x, y, h, **options).crps(at, t)


@core_function
def pinball(
    x: Numbers,
    y: Numbers,
    h: Numbers | None,
    at: Numbers | None = None,
    t: Numbers | None = None,
    q: Numbers = 0.5,
    *,
    raw: bool = True,
    y_bandwidth: Numbers | None = None,
    **options: Unpack[Options],
) -> Array:
    """The pinball loss of each pair at each q. Less is better.

    Its gradient in x or h needs `y_bandwidth`. It does not take censored rows.

    Parameters
    ----------
    {x, y, h, pairs, q, raw, y_bandwidth, options}

    Returns
    -------
    jax.Array
        The shape of the pairs, or (n,), plus q.shape.

    References
    ----------
    Koenker and Bassett (1978), *Regression quantiles*.

    Examples
    --------
    {sample}
    >>> result = core.pinball(x, y, 0.5, q=[0.1, 0.5]).mean(axis=0)
    >>> np.array(result, float).round(2)
    array([0.09, 0.21])
    """
    return fit(x, y, h, **options).pinball(at, t, q, raw=raw, y_bandwidth=y_bandwidth)
