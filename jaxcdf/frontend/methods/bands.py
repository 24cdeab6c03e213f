"""The methods of a `Fit` that give confidence bands."""

import dataclasses
import functools
from typing import Any, Self, Unpack

import numpy as np

from jaxcdf.core.bands.base import DEFAULT_LEVEL, Target
from jaxcdf.core.bands.custom import as_method
from jaxcdf.core.bands.posterior.method import Calibrated
from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.numerics.types import is_custom
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.validation import check_integer
from jaxcdf.diagnostics import JaxcdfWarning, suppress_warnings
from jaxcdf.frontend.band import Band, BandOptions, make_band, make_slope_band
from jaxcdf.frontend.dataset import QUARTILES
from jaxcdf.frontend.docstrings import frontend_function
from jaxcdf.frontend.execution import call_core
from jaxcdf.inputs.columns import ColumnLike

from .estimates import EstimateMethods


class BandMethods(EstimateMethods):
    @functools.cached_property
    def _unscaled(self) -> Self:
        """The same fit in the user's units, in which the core passes data to custom code."""
        pipeline, data = self._pipeline, self._data.remove_scaling()
        if is_custom(pipeline.estimator):
            return self
        rule = Rule(pipeline.tuning.smoother.h) if "selection" in pipeline.stages else pipeline.rule
        scale = data.sample.cast(self._data.units.x_scale)
        h, grid = (None if values is None else values * scale for values in (rule.h, rule.grid))
        rule = rule.replace(h=h, grid=grid)
        pipeline = Pipeline(
            data.sample,
            pipeline.estimator,
            pipeline.form.replace(periods=data.covariates.periods),
            rule,
        )
        return type(self)(data, call_core(Pipeline.run, pipeline))

    def _make_band(self, target: Target, x: ColumnLike, at: ColumnLike, options: Any) -> Band:
        seed = check_integer("seed", options.pop("seed", None) or 0, 0)
        method = as_method(options.pop("method", "calibrated"), **options)
        if type(method) is not Calibrated:
            self._data.check_rows(f"method={method.label!r}")
        query = self._read_query(x)
        source = self._unscaled if is_custom(method) else self
        query = query if source is self else source._data.read_query(x)
        return make_band(self, source, target, query, at, method, seed)

    @frontend_function
    def cdf_band(
        self, x: ColumnLike = None, t: ColumnLike = None, **options: Unpack[BandOptions]
    ) -> Band:
        """A confidence band for P(Y ≤ t | x).

        By default it holds at all the x given and at every real t at once, with 95% confidence.

        Parameters
        ----------
        {x, t}
        {method, claim, x_unit, y_range}

        Returns
        -------
        Band
            Of shape x.shape + t.shape.

        References
        ----------
        {paper}

        Examples
        --------
        {engel}
        >>> band = fit.cdf_band(1000, [500, 700])
        >>> band.lower.round(2), band.upper.round(2)
        (array([0.01, 0.61]), array([0.08, 0.81]))
        """
        return self._make_band(Target.CDF, x, t, options)

    @frontend_function
    def sf_band(
        self, x: ColumnLike = None, t: ColumnLike = None, **options: Unpack[BandOptions]
    ) -> Band:
        """A confidence band for P(Y > t | x), with the same promise as `cdf_band`.

        Parameters
        ----------
        {x, t}
        {method, claim, x_unit, y_range}

        Returns
        -------
        Band
            Of shape x.shape + t.shape.

        Examples
        --------
        {engel}
        >>> band = fit.sf_band([800, 1200], 700)
        >>> band.lower.round(2), band.upper.round(2)
        (array([0.  , 0.59]), array([0.02, 0.81]))
        """
        band = self.cdf_band(x, t, **options).complement()
        if not isinstance(band._method, Calibrated):  # other methods have their own estimates
            return band
        with suppress_warnings(JaxcdfWarning):  # the band has issued them
            sf = self.sf(x, t)
        lower, upper = np.fmin(band.lower, sf), np.fmax(band.upper, sf)
        return dataclasses.replace(band, estimate=sf, lower=lower, upper=upper)

    @frontend_function
    def quantile_band(
        self, x: ColumnLike = None, q: ColumnLike = None, **options: Unpack[BandOptions]
    ) -> Band:
        """A confidence band for quantiles.

        By default it holds at all the x and q given at once, with 95% confidence. Past the
        follow-up of censored rows, and far from every row, a bound is infinite.

        Parameters
        ----------
        {x}
        q : array-like, optional
            The probabilities of the quantiles. By default they are the quartiles.
        {method, claim, x_unit, y_range}

        Returns
        -------
        Band
            Of shape x.shape + q.shape.

        References
        ----------
        {paper}

        Examples
        --------
        {engel}
        >>> band = fit.quantile_band([600, 1000], q=0.5)
        >>> band.lower.round(), band.upper.round()
        (array([401., 629.]), array([427., 673.]))
        """
        return self._make_band(Target.QUANTILE, x, QUARTILES if q is None else q, options)

    @frontend_function
    def mean_band(
        self, x: ColumnLike = None, horizon: float | None = None, **options: Unpack[BandOptions]
    ) -> Band:
        """A confidence band for the mean.

        By default it holds at all the x given at once, with 95% confidence.

        Parameters
        ----------
        {x, horizon}
        {method, claim, x_unit, y_range}

        Returns
        -------
        Band
            Of shape x.shape.

        References
        ----------
        {paper}

        Examples
        --------
        {engel}
        >>> band = fit.mean_band([600, 1000])
        >>> band.lower.round(), band.upper.round()
        (array([401., 630.]), array([425., 670.]))
        """
        return self._make_band(Target.MEAN, x, self._read_horizon(horizon), options)

    @frontend_function
    def slope_band(
        self,
        x: ColumnLike = None,
        horizon: float | None = None,
        *,
        level: float = DEFAULT_LEVEL,
        simultaneous: str = "all",
    ) -> Band:
        """A calibrated band for `slope`. Wherever it excludes zero, the mean rises or falls.

        Parameters
        ----------
        {x, horizon, claim}

        Returns
        -------
        Band
            Of shape x.shape. For several covariates, a last axis runs over the continuous ones.

        Examples
        --------
        {engel}
        >>> band = fit.slope_band([500, 1000])
        >>> band.lower.round(2), band.upper.round(2)
        (array([0.5 , 0.43]), array([0.8 , 0.68]))
        """
        method = Calibrated(level, simultaneous)
        return make_slope_band(self, self._read_query(x), self._read_horizon(horizon), method)
