"""The default points of a query, along one covariate."""

from collections.abc import Mapping

import numpy as np

from jaxcdf.core.numerics.arrays import set_at
from jaxcdf.core.validation import check_integer
from jaxcdf.inputs.columns import ColumnLike, read_column
from jaxcdf.inputs.covariates import Covariates

from .marginals import Marginal
from .neighbourhood import Neighbourhood

CHART_POINTS, MAX_CHART_LEVELS = 256, 10
_CANDIDATES_PER_POINT = 16
_MAX_STORED_COLUMNS = 12


def _move_near_rows(neighbourhood: Neighbourhood, points: np.ndarray, column: int) -> np.ndarray:
    """Return values of `column` that are spread over the parts of a line that have rows, if any."""
    indices = np.linspace(0, len(points) - 1, _CANDIDATES_PER_POINT * len(points))
    candidates = np.tile(points[0], (len(indices), 1))
    candidates[:, column] = np.interp(indices, np.arange(len(points)), points[:, column])
    near = candidates[~neighbourhood.find_far_points(candidates)]
    near = near[np.linspace(0, len(near) - 1, len(points)).astype(int)] if len(near) else points
    return near[:, column]


class GridMaker:
    """Without the rows there is no `neighbourhood`, and only the stored lines avoid the holes."""

    def __init__(
        self,
        covariates: Covariates,
        marginals: list[Marginal],
        row_count: int,
        neighbourhood: Neighbourhood | None,
        moved_lines: Mapping[str, np.ndarray],
    ) -> None:
        self._covariates, self._marginals, self._row_count = covariates, marginals, row_count
        self._neighbourhood, self._moved_lines = neighbourhood, dict(moved_lines)

    def _make_line(self, point: np.ndarray, column: int, size: int, whole: bool) -> np.ndarray:
        """Return copies of `point` that run along `column`."""
        marginal = self._marginals[column]
        max_count = 1 if whole else min(size, self._row_count // 3)
        values, knots = marginal.values, marginal.chart_knots if whole else marginal.central_range
        is_spread = (
            self._covariates.kinds[column] == "continuous" and not 0 < len(values) <= max_count
        )
        if is_spread:
            values = np.interp(np.linspace(0, len(knots) - 1, size), np.arange(len(knots)), knots)
        points = set_at(np.tile(point, (len(values), 1)), np.s_[:, column], values)
        key, neighbourhood = repr([column, size, bool(whole), point.tolist()]), self._neighbourhood
        if is_spread and neighbourhood and neighbourhood.find_far_points(points).any():
            self._moved_lines[key] = _move_near_rows(neighbourhood, points, column)
        return set_at(points, np.s_[:, column], self._moved_lines.get(key, values))

    def _list_levels(self, column: int) -> np.ndarray:
        """Return a column's values, or three typical ones if it is a number with many."""
        marginal = self._marginals[column]
        is_number = self._covariates.kinds[column] == "continuous"
        has_many = is_number and not 0 < len(marginal.values) <= MAX_CHART_LEVELS
        return np.unique(marginal.centiles) if has_many else marginal.values

    def _choose_column(self, by_column: int | None) -> int:
        kinds = np.array(self._covariates.kinds)
        is_varying = np.array(
            [marginal.limits[0] < marginal.limits[1] for marginal in self._marginals]
        )
        is_free = np.arange(len(kinds)) != by_column
        return int((is_varying * is_free * (1 + (kinds == "continuous"))).argmax())

    def make_points(
        self,
        size: int = 50,
        along: str | None = None,
        at: Mapping[str, ColumnLike] | None = None,
        whole: bool = False,
        by: str | None = None,
    ) -> np.ndarray:
        """Return encoded points. The arguments are those of `Fit.x_grid`."""
        size, covariates = check_integer("size", size), self._covariates
        by_column = None if by is None else covariates.get_index(by)
        column = self._choose_column(by_column) if along is None else covariates.get_index(along)
        if column == by_column:
            raise ValueError(f"by={by!r} is the covariate that the points run along; name another")
        point = np.array([marginal.centiles[1] for marginal in self._marginals])
        for name, value in (at or {}).items():
            other = covariates.get_index(name)
            point[other] = covariates.axes[other].encode(read_column(value, "at"), "at")
        points = [point]
        if by_column is not None:
            points = [set_at(point, by_column, level) for level in self._list_levels(by_column)]
        return np.concatenate([self._make_line(point, column, size, whole) for point in points])

    def collect_moved_lines(self) -> dict[str, np.ndarray]:
        """Return the lines of the default grids and charts that a hole in the data has moved."""
        columns = [*range(len(self._marginals))][:_MAX_STORED_COLUMNS]
        names = self._covariates.names
        options = [{}, *({"along": names[k]} for k in columns)] + [
            {"by": names[k]}
            for k in columns
            if self._choose_column(k) != k and len(self._list_levels(k)) <= MAX_CHART_LEVELS
        ]
        for option in options:
            along, by = option.get("along"), option.get("by")
            self.make_points(along=along, by=by)
            self.make_points(CHART_POINTS, along, whole=True, by=by)
        return self._moved_lines
