"""`jaxcdf.fit` as a scikit-learn estimator. It needs scikit-learn: install `jaxcdf[sklearn]`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxcdf.core.api.docstrings import fill_docstring
from jaxcdf.core.pipeline import as_estimator
from jaxcdf.core.validation import (
    check_probability,
    check_row_count,
    check_sample_weight,
    check_scalar,
)
from jaxcdf.frontend.build import MIN_ROWS

from .core.estimators.base import Estimator
from .core.smoothing.kernels import KernelLike
from .diagnostics import ExtrapolationWarning, suppress_warnings, warning_filter_lock
from .frontend.build import choose_estimator_name, fit
from .inputs.columns import ColumnLike, get_column_names, read_column

_COLLINEARITY_TOLERANCE = 1e-4  # of a column's spread; with less left, it adds nothing to others
_DOC_ENTRIES = {
    "X": """
        X : array-like or sparse matrix of shape (samples, features)
            The covariates, which are numbers.""",
    "model": """
        >>> from jaxcdf.datasets import engel
        >>> from jaxcdf.sklearn import DistributionRegressor
        >>> X, y = engel()[["income"]], engel().foodexp
        >>> model = DistributionRegressor().fit(X, y)""",
}
_with_docs = functools.partial(fill_docstring, _DOC_ENTRIES)


def _get_column(X: Any, index: int) -> np.ndarray:
    return X[:, [index]].toarray()[:, 0] if sparse.issparse(X) else X[:, index]


def _select_columns(X: Any, row_mask: np.ndarray, estimator: Estimator) -> np.ndarray:
    """Return the indices of the columns that vary, and that the estimator can tell apart."""
    basis, indices = np.empty((0, row_mask.sum())), []
    for index in range(X.shape[1]):
        column = _get_column(X, index)[row_mask]
        if np.isnan(column).all() or not np.ptp(column):
            continue
        if not estimator.takes_missing:
            column -= column.mean()
            residual = column - basis @ column @ basis
            if np.linalg.norm(residual) <= _COLLINEARITY_TOLERANCE * np.linalg.norm(column):
                continue
            basis = np.vstack([basis, residual / np.linalg.norm(residual)])
        indices.append(index)
        if len(indices) > estimator.most_columns:
            raise ValueError(
                f"X has more than {estimator.most_columns} usable columns, which is the limit of "
                f"estimator {estimator.name!r}"
            )
    if not indices:
        raise ValueError("Every column of X is constant")
    return np.array(indices)


def _name_bandwidths(bandwidth: ColumnLike, names: list[str]) -> ColumnLike:
    """Key an array of bandwidths by feature name, so that dropping a column cannot shift them."""
    if len(names) == 1 or isinstance(bandwidth, Mapping) or not np.ndim(bandwidth):
        return bandwidth
    if np.shape(bandwidth)[-1] != len(names):
        raise ValueError(
            f"bandwidth has shape {np.shape(bandwidth)}, but X has {len(names)} features"
        )
    return dict(zip(names, np.moveaxis(np.asarray(bandwidth), -1, 0), strict=True))


@_with_docs
class DistributionRegressor(RegressorMixin, BaseEstimator):
    """The conditional distribution of y, for pipelines and cross-validation.

    The default estimator takes up to 200 columns, and NaN in them. Constant columns are left out,
    and for the other estimators so are those that are linear in earlier ones. For clusters,
    censoring or categories, use `jaxcdf.fit`.

    Parameters
    ----------
    estimator, bandwidth, degree, kernel, neighbours, serial, period : optional
        As in `jaxcdf.fit`. Setting any of the middle four selects the paper's estimator.
        `bandwidth` has an entry for each feature of X, or is a dict by feature name.

    Attributes
    ----------
    distribution_ : Fit
        The fit, with its bands and charts. Its covariates have the names of the features, or else
        x0, x1 and so on by their position in X.
    columns_ : numpy.ndarray
        The positions of the columns that it uses.

    Examples
    --------
    {model}
    >>> round(model.score(X, y), 2)
    0.86
    """

    def __init__(
        self,
        estimator: str | Estimator | None = None,
        *,
        bandwidth: ColumnLike = None,
        degree: int | None = None,
        kernel: KernelLike | None = None,
        neighbours: int | None = None,
        serial: bool | None = None,
        period: ColumnLike = None,
    ) -> None:
        self.estimator = estimator
        self.bandwidth = bandwidth
        self.degree = degree
        self.kernel = kernel
        self.neighbours = neighbours
        self.serial = serial
        self.period = period

    def _get_estimator(self) -> Estimator:
        kernel_options = self.bandwidth, self.degree, self.kernel, self.neighbours
        return as_estimator(self.estimator or choose_estimator_name(*kernel_options))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._get_estimator().takes_missing
        return tags

    def _validate(self, *arrays: ArrayLike, **options: object) -> Any:
        options["ensure_all_finite"] = "allow-nan" if self._get_estimator().takes_missing else True
        with warning_filter_lock:
            return validate_data(self, *arrays, accept_sparse="csc", dtype=np.float64, **options)

    @_with_docs
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the distribution of y given X.

        Parameters
        ----------
        {X}
        y : array-like of shape (samples,)
            The responses.
        sample_weight : array-like of shape (samples,), optional
            Sampling weights, as in `jaxcdf.fit`. Their scale does not matter, so a weight of 2 is
            not the same as two rows.

        Returns
        -------
        DistributionRegressor
            This estimator.

        Examples
        --------
        {model}
        >>> model.distribution_.n
        235
        """
        rows, responses = self._validate(X, y, y_numeric=True, ensure_min_samples=MIN_ROWS)
        sample_weight = 1.0 if sample_weight is None else sample_weight
        weights = read_column(sample_weight, "sample_weight").values
        weights = weights if weights.ndim else np.full(len(responses), weights)
        check_row_count("sample_weight", weights, len(responses))
        check_sample_weight(weights)
        self.columns_ = _select_columns(rows, weights > 0, self._get_estimator())
        names = [str(name) for name in get_column_names(X) or ()]
        if len(set(names)) != rows.shape[1]:
            names = [f"x{index}" for index in range(rows.shape[1])]
        options = self.get_params(deep=False)
        options["bandwidth"] = _name_bandwidths(self.bandwidth, names)
        columns = {names[index]: _get_column(rows, index) for index in self.columns_}
        y_name = str(getattr(y, "name", None) or "y")
        self.distribution_ = fit(
            columns, y_name, data={y_name: responses}, sample_weight=weights, **options
        )
        return self

    def _predict(self, X: ArrayLike, name: str, *values: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        points = self._validate(X, reset=False)[:, self.columns_]
        query: Callable[..., np.ndarray] = getattr(self.distribution_, name)
        # Every fold of a cross-validation has some rows beyond the range of the rest.
        with suppress_warnings(ExtrapolationWarning):
            return query(points.toarray() if sparse.issparse(points) else points, *values)

    @_with_docs
    def predict(self, X: ArrayLike) -> np.ndarray:
        """The conditional mean.

        Parameters
        ----------
        {X}

        Returns
        -------
        numpy.ndarray
            Of shape (samples,).

        Examples
        --------
        {model}
        >>> model.predict(X[:2]).round()
        array([298., 377.])
        """
        return self._predict(X, "mean")

    @_with_docs
    def predict_quantiles(self, X: ArrayLike, q: ArrayLike = (0.25, 0.5, 0.75)) -> np.ndarray:
        """Conditional quantiles, which never cross.

        Parameters
        ----------
        {X}
        q : float or array-like
            Their probabilities.

        Returns
        -------
        numpy.ndarray
            Of shape (samples,) + q.shape.

        Examples
        --------
        {model}
        >>> model.predict_quantiles(X[:1], [0.1, 0.9]).round()
        array([[251., 344.]])
        """
        return self._predict(X, "quantile", q)

    @_with_docs
    def predict_interval(self, X: ArrayLike, level: float = 0.9) -> np.ndarray:
        """The central interval that holds a new response with the probability `level`.

        It is read from the estimate, and does not allow for that estimate's own error.

        Parameters
        ----------
        {X}
        level : float
            The probability.

        Returns
        -------
        numpy.ndarray
            The lower and upper ends, of shape (samples, 2).

        Examples
        --------
        {model}
        >>> model.predict_interval(X[:1], 0.8).round()
        array([[251., 344.]])
        """
        check_probability("level", check_scalar("level", level))
        return self._predict(X, "quantile", [(1 - level) / 2, (1 + level) / 2])

    @_with_docs
    def predict_cdf(self, X: ArrayLike, t: ArrayLike) -> np.ndarray:
        """The probability that the response is at most t.

        Parameters
        ----------
        {X}
        t : float or array-like
            The thresholds.

        Returns
        -------
        numpy.ndarray
            Of shape (samples,) + t.shape.

        Examples
        --------
        {model}
        >>> model.predict_cdf(X[:2], 300).round(2)
        array([0.52, 0.05])
        """
        return self._predict(X, "cdf", t)
