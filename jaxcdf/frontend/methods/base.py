"""The state that the methods of a `Fit` share, and its default grids."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxcdf.core.api.model import ConditionalDistribution
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.validation import check_scalar
from jaxcdf.diagnostics import FollowUpWarning, warn
from jaxcdf.frontend.dataset import Dataset
from jaxcdf.frontend.docstrings import frontend_function
from jaxcdf.frontend.execution import call_core, find_default_horizon, map_points, pad_values
from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.inputs.covariates import Query


class FitBase:
    def __init__(self, data: Dataset, pipeline: Pipeline, summary: str | None = None) -> None:
        self._data, self._pipeline, self._summary = data, pipeline, summary
        self.n, self.dropped, self.estimator = data.n, data.dropped, pipeline.estimator.name
        self._uses_bandwidth = "selection" in pipeline.stages

    @property
    def _model(self) -> ConditionalDistribution:
        return ConditionalDistribution(self._pipeline)

    def _store_stages(self, extend: Callable[[Pipeline], Pipeline]) -> Pipeline:
        """Replace the immutable pipeline by one that stores more, for later calls to reuse."""
        self._pipeline = call_core(extend, self._pipeline)
        return self._pipeline

    @property
    def _kernel_model(self) -> ConditionalDistribution:
        """The paper's estimate, whichever the estimator."""
        self._data.check_rows("The paper's estimator")
        pipeline = self._store_stages(Pipeline.with_bandwidths)
        return ConditionalDistribution(pipeline.with_stages({"fit": pipeline.kernel_estimate}))

    def _read_query(self, x: ColumnLike) -> Query:
        query = self._data.read_query(x)
        if isinstance(self._pipeline.estimator, Auto):  # the others have empty windows there
            self._data.warn_if_outside(query)
        return query

    def _evaluate(
        self, function: Callable[..., Any], query: Query, *shape: int, cost: int = 0
    ) -> np.ndarray:
        """Return `function(points)`, of shape `shape` at each point. A kernel has a `cost`."""
        if cost:
            values = map_points(
                function, cost, [query.points], math.prod(shape), self._data.is_censored
            )
        else:
            values = self._map_points(function, [query.points], math.prod(shape))
        return values.reshape(query.shape + shape)

    def _map_points(self, function: Callable[..., Any], arrays: Any, width: int) -> np.ndarray:
        data, cost = self._data, self._pipeline.fitted.cost
        return map_points(function, cost, arrays, width, data.is_censored, data.accepts_missing)

    def _tabulate(
        self, name: str, x: ColumnLike, values: Any, raw: bool = False, **options: Any
    ) -> Any:
        method = getattr(self._kernel_model if raw else self._model, name)
        query, padded = self._data.read_query(x) if raw else self._read_query(x), pad_values(values)

        def evaluate(points: np.ndarray) -> Array:
            return method(points, padded, raw=raw, **options)

        return self._evaluate(evaluate, query, *values.shape, cost=self.n * raw)

    def _read_horizon(self, horizon: float | None, subject: str = "mean") -> float | None:
        """Censored rows need a horizon, and get the default one with a warning."""
        if horizon is not None:
            return float(np.asarray(check_scalar("horizon", horizon)))
        if self.horizon is not None:
            warn(
                f"Rows are censored, so the {subject} is that of min({self._data.y_axis.name}, "
                f"{self.horizon:g}). Pass horizon= to choose that time.",
                FollowUpWarning,
            )
        return self.horizon

    @functools.cached_property
    def horizon(self) -> float | None:
        """For censored rows, the time to which the mean is restricted unless another is given."""
        return find_default_horizon(self._data, self._pipeline) if self._data.is_censored else None

    @frontend_function
    def x_grid(
        self,
        size: int = 50,
        along: str | None = None,
        at: Mapping[str, ColumnLike] | None = None,
        whole: bool = False,
        by: str | None = None,
    ) -> ColumnLike:
        """Points along one covariate, which stand in wherever x is left out.

        They span the central 90% of the rows. A covariate with few values gives those values.
        They leave out any part of that range that is far from every row.

        Parameters
        ----------
        size : int
            The number of points.
        along : str, optional
            The covariate to run along. By default it is the first continuous one.
        at : dict, optional
            Values at which to hold the other covariates. By default they are at their median or
            mode.
        whole : bool
            True to span all of the data but far outliers, as the charts do.
        by : str, optional
            Another covariate, for each of whose levels the points are repeated. A number with more
            than ten values gets its 10th, 50th and 90th centiles. A figure then shows each level.

        Returns
        -------
        numpy.ndarray or dict
            The points, or for several covariates a dict of their columns.

        Examples
        --------
        {engel}
        >>> fit.x_grid(3).round(0)
        array([ 452., 1196., 1939.])
        """
        return self._data.make_x_grid(size, along, at, whole, by)

    @frontend_function
    def t_grid(self, size: int = 100) -> np.ndarray:
        """Thresholds over nearly all of y, which stand in wherever t is left out.

        Parameters
        ----------
        size : int
            The number of thresholds. If y has no more values than that, they are its values.

        Returns
        -------
        numpy.ndarray
            The thresholds, in increasing order.

        Examples
        --------
        {engel}
        >>> fit.t_grid(3).round(0)
        array([ 251., 1007., 1763.])
        """
        return self._data.make_t_grid(size)
