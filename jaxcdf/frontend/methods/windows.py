"""The methods of a `Fit` that describe the paper's bandwidth and windows."""

import functools

import numpy as np

from jaxcdf.core.estimators.queries import PointMethod, query_method
from jaxcdf.frontend.cross_validation import CrossValidation, make_cross_validation
from jaxcdf.frontend.docstrings import frontend_function
from jaxcdf.inputs.columns import ColumnLike

from .base import FitBase


class WindowMethods(FitBase):
    def _evaluate_window(self, method: PointMethod, x: ColumnLike, *shape: int) -> np.ndarray:
        fitted = self._kernel_model.pipeline.fitted
        function = functools.partial(query_method, fitted, method=method)
        return self._evaluate(function, self._data.read_query(x), *shape, cost=self.n)

    @property
    def bandwidth(self) -> ColumnLike:
        """That of the paper's estimator, in the units of x; an array for several covariates."""
        smoother = self._kernel_model.pipeline.tuning.smoother
        return self._data.covariates.decode_bandwidths(smoother.h)

    @property
    def cv(self) -> CrossValidation | None:
        """The search for `bandwidth`; None if it was fixed."""
        selection = self._kernel_model.pipeline.tuning.selection
        return selection and make_cross_validation(selection, self._data.covariates)

    @frontend_function
    def design_density(self, x: ColumnLike = None) -> np.ndarray:
        """The kernel estimate of the density of x, at the paper's bandwidth.

        For dates it is a density per second.

        Parameters
        ----------
        {x}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape.

        References
        ----------
        {paper}

        Examples
        --------
        {engel}
        >>> fit.design_density([700, 1500]).round(4)
        array([0.001 , 0.0003])
        """
        if set(self._data.covariates.kinds) != {"continuous"}:
            raise ValueError("design_density needs every covariate to be continuous")
        return self._evaluate_window("design_density", x) / np.prod(self._data.units.x_scale)

    @frontend_function
    def weights(self, x: ColumnLike = None) -> np.ndarray:
        """The weight that the paper's estimator gives each input row at x.

        Parameters
        ----------
        {x}

        Returns
        -------
        numpy.ndarray
            Of shape x.shape + (rows,), with zeros for the rows that were not used.

        References
        ----------
        {paper}

        Examples
        --------
        {engel}
        >>> w = fit.weights(1000)
        >>> w.shape, round(float(w.sum()), 9)
        ((235,), 1.0)
        """
        used_weights, used_mask = self._evaluate_window("weights", x, self.n), self._data.used_mask
        weights = np.zeros((*used_weights.shape[:-1], len(used_mask)))
        weights[..., used_mask] = used_weights
        return weights

    @frontend_function
    def window_rows(self, x: ColumnLike = None) -> np.ndarray:
        """How many rows are in the window of the paper's estimator at x.

        Parameters
        ----------
        {x}

        Returns
        -------
        numpy.ndarray
            Whole numbers, of shape x.shape.

        Examples
        --------
        {engel}
        >>> fit.window_rows([700, 1500]).tolist()
        [103, 22]
        """
        return np.nan_to_num(self._evaluate_window("window_rows", x)).astype(int)
