"""The methods of a `Fit` that score pairs of x and y."""

import functools
import math
from typing import Any

import numpy as np

from jaxcdf.core.censoring import compute_censoring_weights
from jaxcdf.core.estimators.follow_up import restrict_fit
from jaxcdf.core.estimators.queries import Statistic, query_pairs
from jaxcdf.core.validation import broadcast_pairs
from jaxcdf.frontend.dataset import read_levels
from jaxcdf.frontend.docstrings import frontend_function
from jaxcdf.frontend.execution import call_core, check_query_size, map_points
from jaxcdf.inputs.columns import ColumnLike

from .base import FitBase


class ScoreMethods(FitBase):
    def _score(
        self, name: Statistic, x: ColumnLike, y: ColumnLike, horizon: Any = None
    ) -> np.ndarray:
        data, pipeline, is_held_out = self._data, self._pipeline, x is None and y is None
        if is_held_out:
            data.check_rows("Scoring without x and y")
        fitted = pipeline.fitted_with_rows if is_held_out else pipeline.fitted
        restricted = restrict_fit(fitted, data.encode_horizon(horizon))
        function = functools.partial(query_pairs, restricted, statistic=name)
        if is_held_out:
            arrays = [*data.get_rows(), np.asarray(data.sample.row)[: data.n]]
            scores = map_points(
                function, fitted.cost, arrays, 1, data.is_censored, data.accepts_missing
            )
            return data.to_input_order(scores[:, 0])
        if x is None or y is None:
            raise ValueError("Give both x and y")
        query = self._read_query(x)
        responses, shape = data.read_paired_responses(query, y)
        check_query_size(math.prod(shape), 1, fitted.cost)
        pairs = broadcast_pairs(query.points, query.shape, responses)
        return self._map_points(function, pairs, 1).reshape(shape)

    @frontend_function
    def pit(self, x: ColumnLike = None, y: ColumnLike = None) -> np.ndarray:
        """The probability integral transform F(y[i] | x[i]), pair by pair.

        For a good fit to continuous y, the values are uniform on [0, 1].

        Parameters
        ----------
        {pairs}

        Returns
        -------
        numpy.ndarray
            One value for each pair, or for each input row. It is NaN where y is missing.

        Examples
        --------
        {engel}
        >>> fit.pit([800, 1000], [450, 700]).round(2)
        array([0.11, 0.72])
        """
        return self._score("cdf", x, y)

    @frontend_function
    def z_score(self, x: ColumnLike = None, y: ColumnLike = None) -> np.ndarray:
        """`pit` on the normal scale, as growth charts report it.

        It counts half of any atom at y, and is finite for every y.

        Parameters
        ----------
        {pairs}

        Returns
        -------
        numpy.ndarray
            One value for each pair, or for each input row. It is NaN where y is missing.

        Examples
        --------
        {engel}
        >>> fit.z_score([800, 1000], [450, 700]).round(2)
        array([-1.22,  0.58])
        """
        return self._score("z_score", x, y)

    @frontend_function
    def crps(
        self, x: ColumnLike = None, y: ColumnLike = None, horizon: float | None = None
    ) -> np.ndarray:
        """The continuous ranked probability score of each pair, in the units of y.

        Less is better. A censored fit's own rows are weighted, so that their mean estimates the
        score of complete ones.

        Parameters
        ----------
        {pairs, horizon}

        Returns
        -------
        numpy.ndarray
            One value for each pair, or for each input row. It is NaN where y is missing.

        References
        ----------
        Gneiting and Raftery (2007), *Strictly proper scoring rules, prediction, and estimation*.

        Examples
        --------
        {engel}
        >>> fit.crps([800, 1000], [450, 700]).round(0)
        array([52., 32.])
        """
        data, horizon = self._data, self._read_horizon(horizon, "score")
        scores = self._score("crps", x, y, horizon) * data.y_axis.scale
        if x is None and data.is_censored:
            limit = data.encode_horizon(horizon)
            censoring = call_core(compute_censoring_weights, data.sample, limit)
            scores *= data.to_input_order(censoring.weights)
        return scores

    @frontend_function
    def pinball(self, x: ColumnLike, y: ColumnLike, q: ColumnLike = None) -> np.ndarray:
        """The pinball loss of each pair at each q, in the units of y. Less is better.

        Parameters
        ----------
        x, y : array-like
            Points and responses, which broadcast against each other.
        {q}

        Returns
        -------
        numpy.ndarray
            The shape of the pairs, plus q.shape.

        References
        ----------
        Koenker and Bassett (1978), *Regression quantiles*.

        Examples
        --------
        {engel}
        >>> fit.pinball([800, 1000], [450, 700], q=0.5).round(0)
        array([42., 25.])
        """
        query, levels = self._data.read_query(x), read_levels(q)
        responses, shape = self._data.read_paired_responses(query, y)
        check_query_size(math.prod(shape), levels.size, 1)
        quantiles = self._tabulate("quantile", x, self._data.encode_levels(levels))
        errors = responses.reshape(responses.shape + (1,) * levels.ndim) - quantiles
        return np.maximum(levels * errors, (levels - 1) * errors) * self._data.y_axis.scale
