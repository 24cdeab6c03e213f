"""Whether a point is far from every row, in standard deviations of each column."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class NeighbourhoodConfig:
    # A point is far beyond a multiple of the distance within which nearly every row has another.
    row_quantile: float = 0.99
    distance_ratio: float = 2.0
    min_radius: float = 0.75  # a hole this small is interpolated
    max_screening_rows: int = 2048  # points near these rows need no search of the others


NEIGHBOURHOOD = NeighbourhoodConfig()


def _make_search(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function of points, which gives the distances to their two nearest distinct rows."""
    if rows.shape[1] > 1:
        from scipy.spatial import KDTree  # the import takes longer than a fit of one covariate

        tree = KDTree(np.unique(rows, axis=0))
        return lambda points: tree.query(points, 2)[0]
    values = np.r_[-np.inf, -np.inf, np.unique(rows), np.inf, np.inf]

    def search(points: np.ndarray) -> np.ndarray:
        candidates = values[np.searchsorted(values, points) + np.arange(-2, 2)]
        return np.sort(abs(candidates - points))[:, :2]

    return search


class Neighbourhood:
    def __init__(self, x: np.ndarray, unordered_mask: np.ndarray) -> None:
        self._centre = x[0]
        self._scales = np.where(unordered_mask | (np.ptp(x, axis=0) == 0), 1, x.std(axis=0))
        self._rows = (x - self._centre) / self._scales
        screening = self._rows[:: -(-len(x) // NEIGHBOURHOOD.max_screening_rows)]
        self._screen = _make_search(screening)
        spacings = self._screen(screening)[:, 1]
        spacing = np.quantile(spacings, NEIGHBOURHOOD.row_quantile, method="lower")
        self._radius = max(NEIGHBOURHOOD.distance_ratio * spacing, NEIGHBOURHOOD.min_radius)

    @functools.cached_property
    def _search_all(self) -> Callable[[np.ndarray], np.ndarray]:
        return _make_search(self._rows)

    def find_far_points(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the finite points that have no row within the radius."""
        points = (points - self._centre) / self._scales
        mask = np.isfinite(points).all(axis=1)
        mask[mask] = self._screen(points[mask])[:, 0] > self._radius
        if mask.any():
            mask[mask] = self._search_all(points[mask])[:, 0] > self._radius
        return mask
