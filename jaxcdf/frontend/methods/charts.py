"""The methods of a `Fit` that draw figures."""

from typing import TYPE_CHECKING

import numpy as np

from jaxcdf.diagnostics import EmptyWindowWarning, FollowUpWarning, JaxcdfWarning, suppress_warnings
from jaxcdf.frontend.docstrings import frontend_function
from jaxcdf.frontend.x_grid import CHART_POINTS
from jaxcdf.inputs.columns import ColumnLike

from .bands import BandMethods
from .scores import ScoreMethods

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ChartMethods(BandMethods, ScoreMethods):
    @frontend_function
    def plot(
        self,
        x: ColumnLike = None,
        q: ColumnLike = None,
        ax: "Axes | None" = None,
        by: str | None = None,
    ) -> "Axes":
        """Draw a chart of centiles over the data.

        Parameters
        ----------
        x : array-like, frame or dict, optional
            The points to draw through. By default they span the data.
        {q, ax}
        by : str, optional
            Another covariate, each of whose levels gets its own curves, as in `x_grid`. They are
            then the 10th, 50th and 90th centiles by default.

        Returns
        -------
        {axes}

        Examples
        --------
        {engel}
        >>> fit.plot().get_title()
        'Centiles of foodexp'
        """
        from jaxcdf.frontend.plotting import plot_centiles

        if x is not None and by is not None:
            raise ValueError(
                f"Give x or by, not both. To choose the points, pass x=fit.x_grid(by={by!r})."
            )
        points = self.x_grid(CHART_POINTS, whole=True, by=by) if x is None else x
        # The curves break where they are unknown, so a warning would add nothing.
        with suppress_warnings(EmptyWindowWarning if x is None else FollowUpWarning):
            return plot_centiles(ax, self._data, points, q, self.quantile)

    @frontend_function
    def plot_survival(
        self, x: ColumnLike = None, t: ColumnLike = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw P(Y > t | x) against t, with its confidence band.

        Parameters
        ----------
        x : array-like, frame or dict, optional
            The points to draw a curve for. By default they are a low, a middle and a high x.
        {t, ax}

        Returns
        -------
        {axes}

        Examples
        --------
        {engel}
        >>> fit.plot_survival([600, 1200]).get_xlabel()
        't (foodexp)'
        """
        with suppress_warnings(FollowUpWarning):
            return self.sf_band(self._data.select_typical_x() if x is None else x, t).plot(ax)

    @frontend_function
    def plot_surface(
        self, x: ColumnLike = None, t: ColumnLike = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the CDF in colour over the plane of x and t.

        Parameters
        ----------
        {x, t, ax}

        Returns
        -------
        {axes}

        Examples
        --------
        {engel}
        >>> fit.plot_surface().get_xlabel()
        'income'
        """
        from jaxcdf.frontend.plotting import plot_surface

        t = np.sort(self._data.y_axis.decode(self._data.encode_thresholds(t)).ravel())
        return plot_surface(ax, self._data, x, t, self.cdf)

    @frontend_function
    def plot_pit(
        self,
        x: ColumnLike = None,
        y: ColumnLike = None,
        ax: "Axes | None" = None,
        by: str | None = None,
    ) -> "Axes":
        """Draw a histogram of `pit`, which is flat for a good fit to continuous y.

        Parameters
        ----------
        {pairs, ax}
        by : str, optional
            A covariate. The figure then shows, for each of its levels or intervals, the fraction of
            the rows below the 10th, 50th and 90th centiles.

        Returns
        -------
        {axes}

        Examples
        --------
        {engel}
        >>> fit.plot_pit().get_xlabel()
        'F(foodexp | income)'
        """
        from scipy.special import ndtr

        from jaxcdf.frontend.calibration import plot_calibration, plot_pit, read_pit

        with suppress_warnings(EmptyWindowWarning):
            lower = upper = self.pit(x, y)
            if by is not None:
                with suppress_warnings(JaxcdfWarning):  # the z-score is at the middle of any atom
                    lower = np.clip(2 * ndtr(self.z_score(x, y)) - upper, 0, upper)
        pit = read_pit(self._data, x, lower, upper)
        return (
            plot_pit(ax, self._data, pit)
            if by is None
            else plot_calibration(ax, self._data, pit, by)
        )
