"""The result of a test, as `Fit.test_hypothesis` returns it."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxcdf.core.inference.family import Family
from jaxcdf.core.inference.hypotheses import Outcome, run_test, select_tested_columns
from jaxcdf.core.inference.scores import RISING_SCORES, SHAPE_SCORES
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.validation import check_integer

from .dataset import Dataset
from .docstrings import with_frontend_docs
from .execution import call_core

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NULLS = {
    "no_effect": ("{y} does not depend on {x}", SHAPE_SCORES),
    "linear": ("the mean of {y} is linear in {x}", ("mean",)),
    "increasing": ("no quantile of {y} falls as {x} rises", RISING_SCORES),
    "decreasing": ("no quantile of {y} rises as {x} rises", RISING_SCORES),
    "family": ("the family holds for {y}", SHAPE_SCORES),
}


@with_frontend_docs
@dataclasses.dataclass(frozen=True, eq=False)
class HypothesisTest:
    """The result of `Fit.test_hypothesis`. It unpacks as `statistic, pvalue`.

    Attributes
    ----------
    statistic : float
        The largest standardised departure from the null.
    pvalue : float
        The fraction of the resamples, counting the sample itself, with one at least as large.
    null_distribution : numpy.ndarray
        The statistic of each resample.
    null : str
        The hypothesis in words.
    feature : str
        What departs most from it, such as "location" or "spread".
    parameters : array or pytree
        For a family, those of maximum likelihood; otherwise None.

    Examples
    --------
    {engel}
    >>> result = fit.test_hypothesis("no_effect")
    >>> result.null, result.feature, result.pvalue
    ('foodexp does not depend on income', 'location', 0.001)
    """

    statistic: float
    pvalue: float
    null_distribution: np.ndarray
    null: str
    feature: str
    parameters: Any
    _outcome: Outcome
    _data: Dataset
    _columns: tuple[int, ...]

    def __iter__(self) -> Iterator[float]:
        return iter((self.statistic, self.pvalue))

    def __getitem__(self, index: int) -> float:
        return tuple(self)[index]

    def __repr__(self) -> str:
        figures = f"statistic={self.statistic:.4g}, pvalue={self.pvalue:.4g}"
        return f"HypothesisTest({figures}, null={self.null!r}, feature={self.feature!r})"

    @with_frontend_docs
    def plot(self, ax: "Axes | None" = None, by: str | None = None) -> "Axes":
        """Draw the mean residual score of `feature` in intervals of a column.

        Under the null it is near zero everywhere or, for a monotone null, moves only one way.

        Parameters
        ----------
        {ax}
        by : str, optional
            The column. By default it is the tested one along which the score varies most.

        Returns
        -------
        {axes}

        Examples
        --------
        {engel}
        >>> fit.test_hypothesis("linear").plot().get_xlabel()
        'income'
        """
        from .calibration import plot_residual_scores

        columns = self._columns if by is None else [self._data.covariates.get_index(by, "by")]
        title = f"Null: {self.null}\np = {self.pvalue:.3g}"
        return plot_residual_scores(ax, self._data, self._outcome, columns, self.feature, title)


def make_hypothesis_test(
    data: Dataset,
    pipeline: Pipeline,
    hypothesis: str | Family,
    column: str | None,
    resamples: int,
    seed: int,
) -> HypothesisTest:
    data.check_rows("test_hypothesis")
    index = None if column is None else data.covariates.get_index(column)
    columns = select_tested_columns(pipeline, hypothesis, index)
    seed = check_integer("seed", seed, 0)
    if isinstance(hypothesis, Family):  # whose function is given the user's units
        pipeline = pipeline.with_stages({"all_rows": data.remove_scaling().sample})
    outcome = call_core(
        lambda: run_test(pipeline, hypothesis, index, jax.random.key(seed), resamples)
    )
    text, features = _NULLS[hypothesis if isinstance(hypothesis, str) else "family"]
    names = data.covariates.names
    if np.isnan(outcome.pvalue):
        raise ValueError(
            f"No row has a value in every tested column: {[names[k] for k in columns]}"
        )
    x = ", ".join(names[k] for k in columns) if len(columns) <= 3 else f"{len(columns)} covariates"
    null = text.format(y=data.y_axis.name, x=x) + ", given the others" * (len(columns) < len(names))
    figures = float(outcome.statistic), float(outcome.pvalue), np.asarray(outcome.null_distribution)
    feature = features[outcome.score_index]
    return HypothesisTest(*figures, null, feature, outcome.parameters, outcome, data, columns)
