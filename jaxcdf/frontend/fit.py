"""`Fit`: a fit of the core in the user's units. Most of its methods are in `methods`."""

import os
from typing import Any

import jaxcdf
from jaxcdf.core.bands.base import DEFAULT_LEVEL
from jaxcdf.core.inference.contrast import DoublyRobust
from jaxcdf.core.inference.family import Family
from jaxcdf.core.inference.hypotheses import DEFAULT_RESAMPLES
from jaxcdf.diagnostics import VersionWarning, warn
from jaxcdf.inputs.columns import ColumnLike

from .contrast import AveragedBand, make_contrast
from .docstrings import frontend_function, with_frontend_docs
from .hypothesis import HypothesisTest, make_hypothesis_test
from .methods.charts import ChartMethods
from .methods.windows import WindowMethods
from .saving import write_fit
from .summary import summarize_fit


def _allocate_fit(release: str) -> "Fit":
    if release != jaxcdf.__version__:
        warn(
            f"This fit was pickled by jaxcdf {release}, and may fail or give other results in "
            f"{jaxcdf.__version__}. To keep a fit, use Fit.save in the release that made it.",
            VersionWarning,
        )
    return object.__new__(Fit)


@with_frontend_docs
class Fit(ChartMethods, WindowMethods):
    """A fitted conditional distribution, as `jaxcdf.fit` returns it.

    Its methods take and give NumPy arrays in the units of the data. The default estimator takes a
    missing covariate as a value of its own, unless it is the only one and no row lacks it.
    Otherwise it gives NaN. So does an x with no row in the paper's window, with an
    `EmptyWindowWarning`. To keep a fit, use `save`. A pickle is for the same release only.

    Attributes
    ----------
    estimator : str
        The name of the estimator.
    n : int
        The number of rows that were used.
    dropped : int
        The number of rows that were dropped for a missing value.

    Examples
    --------
    {engel}
    >>> fit.n, fit.estimator
    (235, 'auto')
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # The release is checked before the state is read, which another one may fail to do.
        return _allocate_fit, (jaxcdf.__version__,), vars(self)

    @with_frontend_docs
    def summary(self) -> str:
        """What was fitted and what the estimator chose, in words. Printing a fit shows it.

        Returns
        -------
        str
            A few lines of text.

        Examples
        --------
        {engel}
        >>> print(fit.summary().splitlines()[0])
        Distribution of foodexp given income
        """
        arguments = self._data, self._pipeline, self._uses_bandwidth, self.horizon
        return self._summary or summarize_fit(*arguments)

    __repr__ = summary

    @frontend_function
    def save(self, path: str | os.PathLike[str], include_data: bool = False) -> None:
        """Write the fit to one file, which `jaxcdf.load_fit` opens in this and every later release.

        By default the file holds no training row. The manual's page on saving lists what it holds.

        Parameters
        ----------
        path : str or path
            The file, which by convention ends in ".jaxcdf". An existing one is replaced atomically.
        include_data : bool
            True to store the rows too. The paper's estimator and bands, leave-one-out scores, tests
            and contrasts need them.

        Returns
        -------
        None

        Examples
        --------
        {engel}
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.save(path := pathlib.Path(directory, "engel.jaxcdf"))
        ...     jaxcdf.load_fit(path).n
        235
        """
        write_fit(self, self.summary(), path, include_data)

    @frontend_function
    def test_hypothesis(
        self,
        hypothesis: str | Family,
        column: str | None = None,
        *,
        resamples: int = DEFAULT_RESAMPLES,
        seed: int = 0,
    ) -> HypothesisTest:
        """Test a null about how y depends on x. The resamples follow any clusters or serial noise.

        Parameters
        ----------
        {hypothesis}
        column : str, optional
            The covariate to test, given the others. By default all are tested together.
        {test_resamples}
        seed : int
            The same seed gives the same resamples.

        Returns
        -------
        HypothesisTest
            With the `statistic` and the `pvalue`, and a `plot` of where the null fails.

        Examples
        --------
        {engel}
        >>> fit.test_hypothesis("no_effect").pvalue, fit.test_hypothesis("increasing").pvalue
        (0.001, 1.0)
        """
        return make_hypothesis_test(self._data, self._pipeline, hypothesis, column, resamples, seed)

    @frontend_function
    def estimate_contrast(
        self,
        column: str,
        reference: Any = None,
        value: Any = None,
        t: ColumnLike = None,
        *,
        q: ColumnLike = None,
        target: str | None = None,
        horizon: float | None = None,
        level: float = DEFAULT_LEVEL,
        simultaneous: str = "all",
    ) -> AveragedBand:
        """The change in the distribution of y if every row had `value` instead of `reference`.

        The other covariates keep their values, and so are adjusted for. It is a causal effect only
        if they include every confounder. Groups that barely overlap give an `OverlapWarning`.

        Parameters
        ----------
        column : str
            The covariate whose values are compared.
        reference, value : object, optional
            Two of its values. If it has only two, they default to its first and its second.
        t : array-like, optional
            Thresholds, to compare the CDFs. That is the default, on `t_grid()`.
        q : array-like, optional
            Probabilities, to compare those quantiles.
        target : {"cdf", "sf", "quantile", "mean"}, optional
            What to compare. It is needed only for the survival function and the mean.
        {horizon, contrast_claim}

        Returns
        -------
        AveragedBand
            Of the shape of t or q. Its `value` and `reference` are the two averaged distributions.

        References
        ----------
        Chernozhukov, Fernández-Val and Melly (2013), *Inference on counterfactual distributions*.

        Examples
        --------
        {trial}
        >>> band = fit.estimate_contrast("treated", target="mean")
        >>> print(f"{band.estimate:.2f}, from {band.lower:.2f} to {band.upper:.2f}")
        1.03, from 0.94 to 1.13
        """
        method = DoublyRobust(level, simultaneous)
        return make_contrast(self, column, (reference, value), t, q, target, horizon, method)
