"""Comparing two fits."""

import numpy as np

from jaxcdf.core.bands.base import DEFAULT_LEVEL, Request, Target
from jaxcdf.core.bands.posterior.method import Calibrated
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import REAL_LINE, Edges
from jaxcdf.inputs.columns import ColumnLike

from .band import DIFFERENCES, Band, read_target
from .dataset import QUARTILES, Dataset, read_levels
from .docstrings import frontend_function
from .execution import compute_band_curves, pad_values
from .fit import Fit


def _make_shared_grid(first: Dataset, second: Dataset) -> ColumnLike:
    grid, (low, high) = first.make_x_grid(), second.x_limits
    points = second.read_query(grid).points
    shared_mask = ((points >= low) & (points <= high)).all(axis=1)
    if not shared_mask.any():
        raise ValueError("The two fits have no x in common")
    return first.covariates.decode(first.read_query(grid).points[shared_mask])


@frontend_function
def difference_band(
    first: Fit,
    second: Fit,
    x: ColumnLike = None,
    t: ColumnLike = None,
    *,
    q: ColumnLike = None,
    target: str | None = None,
    horizon: float | None = None,
    level: float = DEFAULT_LEVEL,
    simultaneous: str = "all",
) -> Band:
    """A confidence band for `first` minus `second`, two fits to independent samples.

    Wherever it excludes zero, the two groups differ at the stated level.

    Parameters
    ----------
    first, second : Fit
        Fits with the same covariates.
    x : array-like, frame or dict, optional
        The points to compare at. By default they are the part of the first fit's grid that the
        second's data span.
    t : array-like, optional
        Thresholds, to compare the CDFs. That is the default, on a grid over both samples.
    q : array-like, optional
        Probabilities, to compare those quantiles.
    target : {"cdf", "quantile", "mean"}, optional
        What to compare. It is needed only for the mean.
    {horizon, claim}

    Returns
    -------
    Band
        Of shape x.shape, plus that of t or q.

    References
    ----------
    Zou and Donner (2008), *Construction of confidence limits about effect measures: a general
    approach*.

    Examples
    --------
    >>> import numpy as np
    >>> import jaxcdf
    >>> x, noise = np.random.default_rng(0).uniform(size=(2, 2, 300))
    >>> first, second = (jaxcdf.fit(x[k], x[k] + noise[k] + 0.5 * k) for k in (1, 0))
    >>> band = jaxcdf.difference_band(first, second, [0.3, 0.7], q=0.5)
    >>> band.lower.round(2), band.upper.round(2)
    (array([0.4 , 0.37]), array([0.64, 0.61]))
    """
    method, fits = Calibrated(level, simultaneous), (first, second)
    data, other = datasets = first._data, second._data
    if first is second or data.covariates.kinds != other.covariates.kinds:
        raise ValueError("first and second must be independent fits with the same covariates")
    x = _make_shared_grid(data, other) if x is None else x
    kind = read_target(t, q, target, horizon, ("cdf", "quantile", "mean"))
    queries, values, limits = [fit._read_query(x) for fit in fits], np.zeros(()), REAL_LINE
    if kind is Target.CDF:
        t = np.union1d(data.make_t_grid(50), other.make_t_grid(50)) if t is None else t
        values, limits = data.read_t(t).to_decimals().astype(float), (-1.0, 1.0)
    elif kind is Target.QUANTILE:
        values = read_levels(QUARTILES if q is None else q)
    if kind is Target.MEAN:
        shorter = min(fits, key=lambda fit: (fit.horizon is None, fit.horizon or 0))
        horizon = shorter._read_horizon(horizon)

    def make_request(fit: Fit, points: np.ndarray) -> tuple[Pipeline, Request]:
        encoded, limit = fit._data.encode_levels(values), fit._data.encode_horizon(horizon)
        if kind is Target.CDF:
            encoded = fit._data.encode_thresholds(t, data.y_axis.precision, other.y_axis.precision)
        request = Request(kind, points, pad_values(encoded), None, fit._data.units, limit)
        return fit._store_stages(method.prepare), request

    def compute(rows: np.ndarray) -> Edges:
        points = (query.points[rows] for query in queries)
        return method.difference(*map(make_request, fits, points))

    curves = compute_band_curves(compute, method, datasets, queries[0], values.shape, limits)
    estimate, lower, upper = curves
    is_stepped = any(fit._pipeline.fitted.is_stepped for fit in fits)
    details = values, method, queries[0], data, is_stepped, horizon
    return Band(estimate, lower, upper, DIFFERENCES[kind], first, *details)
