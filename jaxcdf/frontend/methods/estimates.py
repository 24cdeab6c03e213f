"""The methods of a `Fit` that estimate the distribution at given points."""

import contextlib
import functools
from typing import TYPE_CHECKING

import numpy as np

from jaxcdf.core.estimators.local_polynomial import KernelFit
from jaxcdf.core.estimators.queries import SHORTFALL_NODES, query_pairs
from jaxcdf.core.validation import check_integer, check_positive
from jaxcdf.diagnostics import JaxcdfWarning, suppress_warnings
from jaxcdf.frontend.dataset import read_levels
from jaxcdf.frontend.docstrings import frontend_function
from jaxcdf.frontend.execution import call_core, check_query_size
from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.output.tables import make_long_frame

from .base import FitBase

if TYPE_CHECKING:
    import pandas as pd

_DRAWS_PER_BATCH = 2**20


class EstimateMethods(FitBase):
    @functools.cached_property
    def y_bandwidth(self) -> float:
        """The cross-validated standard deviation of a kernel that smooths y."""
        self._data.check_rows("y_bandwidth")
        return float(call_core(lambda: self._pipeline.y_bandwidth)) * self._data.y_axis.scale

    @frontend_function
    def cdf(self, x: ColumnLike = None, t: ColumnLike = None, raw: bool = False) -> np.ndarray:
        """The conditional distribution function P(Y ≤ t | x).

        For pairs of x and y, use `pit`.

        Parameters
        ----------
        {x, t, raw}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + t.shape.

        Examples
        --------
        {engel}
        >>> fit.cdf(1000, [500, 700]).round(2)
        array([0.04, 0.72])
        """
        return self._tabulate("cdf", x, self._data.encode_thresholds(t), raw)

    @frontend_function
    def sf(self, x: ColumnLike = None, t: ColumnLike = None, raw: bool = False) -> np.ndarray:
        """The probability P(Y > t | x). For times to an event, the survival function.

        It stays accurate far into the upper tail, where `1 - cdf` rounds to zero.

        Parameters
        ----------
        {x, t, raw}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + t.shape.

        Examples
        --------
        {engel}
        >>> fit.sf([800, 1200], 700).round(2)
        array([0. , 0.7])
        """
        return self._tabulate("sf", x, self._data.encode_thresholds(t), raw)

    @frontend_function
    def quantile(self, x: ColumnLike = None, q: ColumnLike = None) -> np.ndarray:
        """The smallest t at which `cdf` reaches q. Quantiles never cross.

        Parameters
        ----------
        {x, q}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + q.shape.

        Examples
        --------
        {engel}
        >>> fit.quantile(1000, [0.1, 0.5, 0.9]).round(0)
        array([537., 649., 757.])
        """
        levels = self._data.encode_levels(read_levels(q))
        return self._data.y_axis.decode(self._tabulate("quantile", x, levels))

    @frontend_function
    def mean(self, x: ColumnLike = None, horizon: float | None = None) -> np.ndarray:
        """The conditional mean of Y.

        Parameters
        ----------
        {x, horizon}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape.

        Examples
        --------
        {engel}
        >>> fit.mean([500, 1000]).round(0)
        array([350., 648.])
        """
        limit = self._data.encode_horizon(self._read_horizon(horizon))
        function = functools.partial(self._model.mean, horizon=limit)
        means = self._evaluate(function, self._read_query(x))
        return self._data.y_axis.decode(means)

    @frontend_function
    def compute_shortfall(
        self, x: ColumnLike = None, q: ColumnLike = 0.95, tail: str = "upper"
    ) -> np.ndarray:
        """The expected shortfall: the mean of Y beyond its q quantile.

        It is the mean of the quantiles beyond q, so an atom at q counts with only the part of its
        mass that lies beyond. It is NaN where censoring hides any of them.

        Parameters
        ----------
        {x}
        q : array-like
            The probabilities of the quantiles.
        tail : {"upper", "lower"}
            Whether it is the mean above the quantile or below it.

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + q.shape.

        Examples
        --------
        {engel}
        >>> fit.compute_shortfall(1000, [0.5, 0.9]).round(0)
        array([716., 790.])
        """
        levels, query = self._data.encode_levels(read_levels(q)), self._read_query(x)
        check_query_size(len(query.points) * SHORTFALL_NODES // 64, levels.size, 1)
        function = functools.partial(self._model.compute_shortfall, q=levels, tail=tail)
        return self._data.y_axis.decode(self._evaluate(function, query, *levels.shape))

    @frontend_function
    def slope(self, x: ColumnLike = None, horizon: float | None = None) -> np.ndarray:
        """The slope of the mean in x. For dates it is the change in a day.

        Parameters
        ----------
        {x, horizon}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape. For several covariates, a last axis runs over the continuous ones.

        Examples
        --------
        {engel}
        >>> fit.slope([500, 1000]).round(2)
        array([0.64, 0.56])
        """
        axes, units = self._data.covariates.axes, self._data.slope_units
        limit = self._data.encode_horizon(self._read_horizon(horizon))
        function = functools.partial(self._model.slope, horizon=limit)
        slopes = self._evaluate(function, self._read_query(x), len(units)) * units
        return slopes[..., 0] if len(axes) == len(units) == 1 else slopes

    @frontend_function
    def density(
        self, x: ColumnLike = None, t: ColumnLike = None, y_bandwidth: float | None = None
    ) -> np.ndarray:
        """The conditional density f(t|x), for continuous y.

        Parameters
        ----------
        {x, t}
        y_bandwidth : float, optional
            The standard deviation of a normal kernel that smooths it. The paper's estimator always
            needs one, and uses `Fit.y_bandwidth` by default.

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + t.shape.

        Examples
        --------
        {engel}
        >>> fit.density(1000, [500, 650]).round(4)
        array([0.0012, 0.0044])
        """
        scale, values = self._data.y_axis.scale, self._data.encode_thresholds(t)
        if y_bandwidth is None and isinstance(self._pipeline.fitted, KernelFit):
            y_bandwidth = self.y_bandwidth
        if y_bandwidth is not None:
            check_positive("y_bandwidth", y_bandwidth)
            y_bandwidth = y_bandwidth / scale
        return self._tabulate("density", x, values, y_bandwidth=y_bandwidth) / scale

    @frontend_function
    def draw(self, x: ColumnLike = None, size: int = 1, seed: int = 0) -> np.ndarray:
        """Independent draws from the fitted distributions.

        Parameters
        ----------
        {x}
        size : int
            The number of draws at each x.
        seed : int
            The same seed gives the same draws.

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + (size,).

        Examples
        --------
        {engel}
        >>> fit.draw(1000, size=3).round(0)
        array([617., 703., 791.])
        """
        query, size, data = self._read_query(x), check_integer("size", size), self._data
        fitted = self._pipeline.fitted
        check_query_size(len(query.points), size, fitted.cost)
        u = np.random.default_rng(check_integer("seed", seed, 0)).random((len(query.points), size))
        np.subtract(1, u, out=u)  # in place, as the draws will be
        step = max(1, _DRAWS_PER_BATCH // max(1, len(u)))
        invert = functools.partial(query_pairs, fitted, statistic="quantile")
        for start in range(0, size, step):
            batch = u[:, start : start + step]
            arrays = query.points, data.encode_levels(batch)
            with suppress_warnings(JaxcdfWarning) if start else contextlib.nullcontext():
                draws = self._map_points(invert, arrays, batch.shape[1])
            batch[:] = data.y_axis.decode(draws)
        return u.reshape(*query.shape, size)

    @frontend_function
    def to_frame(self, x: ColumnLike = None, q: ColumnLike = None) -> "pd.DataFrame":
        """The centiles as a long table.

        Parameters
        ----------
        {x, q}

        Returns
        -------
        pandas.DataFrame
            With the columns x, q and estimate.

        Examples
        --------
        {engel}
        >>> fit.to_frame(1000, [0.1, 0.9]).round({"estimate": 0})
              x    q  estimate
        0  1000  0.1     537.0
        1  1000  0.9     757.0
        """
        names, columns = self._data.covariates.names, self._data.read_query(x).columns
        results = {"estimate": self.quantile(x, q)}
        return make_long_frame(names, columns, "q", read_levels(q), results)
