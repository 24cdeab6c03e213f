"""The record of a bandwidth search, in the user's units."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcdf.core.results import Status
from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.inputs.covariates import Covariates

from .docstrings import with_frontend_docs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

BOUNDARY_MESSAGES = {
    Status.AT_LOWER_END: "The criterion is least at the smallest bandwidth tried.",
    Status.AT_UPPER_END: "The criterion is least at the largest bandwidth tried.",
}


@with_frontend_docs
@dataclasses.dataclass(frozen=True, eq=False)
class CrossValidation:
    """The record of the search for the paper's bandwidth, as `Fit.cv` gives it.

    Attributes
    ----------
    bandwidths, scores : numpy.ndarray
        The bandwidths that were scored, in the units of x, and the criterion at each.
    bandwidth, score : float
        The one chosen and its score. After refinement it may lie between those of the grid.
    status : core.Status
        Whether the minimum was at an end of the grid.
    names : list of str
        The names of the covariates.

    Examples
    --------
    {engel}
    >>> round(fit.cv.bandwidth), fit.cv.status.name
    (198, 'OK')
    """

    bandwidths: np.ndarray
    scores: np.ndarray
    bandwidth: ColumnLike
    score: float
    status: Status
    names: list[str]

    def __repr__(self) -> str:
        return (
            f"<CrossValidation: {len(self.scores)} bandwidths, least score {self.score:.6g} "
            f"at {self.bandwidth}, {self.status.name}>"
        )

    @with_frontend_docs
    def to_frame(self) -> "pd.DataFrame":
        """The search as a table.

        Returns
        -------
        pandas.DataFrame
            With a row for each bandwidth that was scored.

        Examples
        --------
        {engel}
        >>> list(fit.cv.to_frame())
        ['bandwidth', 'score']
        """
        import pandas as pd

        names = [f"bandwidth_{name}" for name in self.names] if self.names[1:] else ["bandwidth"]
        frame = pd.DataFrame(self.bandwidths.reshape(len(self.scores), -1), columns=names)
        return frame.assign(score=self.scores)

    @with_frontend_docs
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the criterion against the bandwidth, and mark the one chosen.

        Parameters
        ----------
        {ax}

        Returns
        -------
        {axes}

        Examples
        --------
        {engel}
        >>> fit.cv.plot().get_xlabel()
        'bandwidth of income'
        """
        from jaxcdf.output.plots import plot_criterion

        first = [*self.bandwidths.reshape(len(self.scores), -1)[:, 0], np.ravel(self.bandwidth)[0]]
        name = f"bandwidth of {self.names[0]}" + " (days)" * isinstance(first[0], np.timedelta64)
        day = np.timedelta64(1, "D")
        h = np.array(
            [value / day if isinstance(value, np.timedelta64) else value for value in first]
        )
        return plot_criterion(ax, name, h[:-1], self.scores, (h[-1], self.score))


def make_cross_validation(selection: Any, covariates: Covariates) -> CrossValidation:
    mask, decode = np.isfinite(selection.scores), covariates.decode_bandwidths
    grid = decode(selection.grid[mask]), selection.scores[mask]
    best = decode(selection.bandwidth), float(selection.score)
    return CrossValidation(*grid, *best, Status(int(selection.status)), covariates.names)
