"""Figures of PIT values and of a test's scores. Importing this module imports matplotlib."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxcdf.core.inference.hypotheses import Outcome
from jaxcdf.core.validation import broadcast_pairs
from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.output.plots import draw_data, get_or_create_axes, label_axes

from .dataset import Dataset
from .plotting import make_axis_data

_LEVELS = np.array([0.1, 0.5, 0.9])
_MAX_BINS, _MIN_BIN_ROWS, _MIN_SCORE_ROWS = 12, 50, 15


class Pit(NamedTuple):
    """Each row's value is uniform between `lower` and `upper`, as for a censored or discrete y."""

    points: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray
    title: str

    def compute_cdfs(self, levels: np.ndarray) -> np.ndarray:
        widths = np.maximum(self.upper - self.lower, 1e-12)[:, None]
        return np.clip((levels - self.upper[:, None]) / widths + 1, 0, 1)


def read_pit(data: Dataset, x: ColumnLike, lower: np.ndarray, upper: np.ndarray) -> Pit:
    """The bounds are of new pairs, or else of the fit's rows in the order of the input."""
    if x is None:
        rows = np.flatnonzero(data.used_mask)[data.sample.row[: data.n]]
        points = data.get_rows()[0]
        weights = np.asarray(data.sample.weight)[: data.n]
        title = "leave-one-out PIT"
        lower = np.where(data.censored_mask, upper[rows], lower[rows])
        upper = np.where(data.censored_mask, 1, upper[rows])
    else:
        query, weights, title = data.read_query(x), np.ones(upper.size), "PIT on new data"
        points = np.asarray(broadcast_pairs(query.points, query.shape, upper)[0])
        lower, upper = lower.ravel(), upper.ravel()
    mask = ~np.isnan(lower + upper)
    if not mask.all():
        title += f"; {np.sum(~mask):,} rows without neighbours or values left out"
    return Pit(points[mask], lower[mask], upper[mask], weights[mask], title)


def plot_pit(ax: Any, data: Dataset, pit: Pit) -> Axes:
    ax, edges = get_or_create_axes(ax), np.linspace(0, 1, 11)
    counts = np.diff(pit.weights @ pit.compute_cdfs(edges[1:]), prepend=0)
    ax.hist(edges[:-1], edges.tolist(), weights=counts, density=True, edgecolor="white")
    ax.axhline(1, color="0.3", linewidth=0.8)
    name = f"F({data.y_axis.name} | {', '.join(data.covariates.names)})"
    return label_axes(ax, name, "density", pit.title)


def _assign_bins(data: Dataset, column: int, x: np.ndarray, min_row_count: int) -> np.ndarray:
    """Return the index of each value's level or interval."""
    if data.covariates.kinds[column] == "continuous" and len(np.unique(x)) > _MAX_BINS:
        count = np.clip(len(x) // min_row_count, 2, _MAX_BINS)
        x = np.searchsorted(np.quantile(x, np.arange(1, count) / count), x)
    return np.unique(x, return_inverse=True)[1]


def plot_calibration(ax: Any, data: Dataset, pit: Pit, by: str) -> Axes:
    column = data.covariates.get_index(by, "by")
    mask = ~np.isnan(pit.points[:, column])
    pit = Pit(pit.points[mask], pit.lower[mask], pit.upper[mask], pit.weights[mask], pit.title)
    x = pit.points[:, column]
    if not len(x):
        raise ValueError("x and y have no complete pair to plot")
    bins = _assign_bins(data, column, x, _MIN_BIN_ROWS)
    totals, squares = (np.bincount(bins, pit.weights**power) for power in (1, 2))
    centres, *fractions = (
        np.bincount(bins, pit.weights * values) / totals
        for values in (x, *pit.compute_cdfs(_LEVELS).T)
    )
    plot_data = make_axis_data(data, column, centres)
    ax = draw_data(ax, plot_data)
    for level, fraction in zip(_LEVELS, fractions, strict=True):
        errors = 2 * np.sqrt(level * (1 - level) * squares) / totals
        label = f"{100 * level:.0f}th centile"
        ax.errorbar(plot_data.x, fraction, errors, fmt="o", markersize=4, label=label)
        ax.axhline(level, color="0.3", linewidth=0.8, zorder=0)
    ax.margins(x=0.05 if plot_data.levels is None else 0.5 / len(centres))
    ax.set_ylim(-0.02, 1.02)
    label_axes(ax, plot_data.x_name, "fraction of rows below, ± 2 s.e.", pit.title)
    ax.legend(fontsize="small", loc=(0.02, 0.66), ncols=3)
    return ax


def _average_scores(data: Dataset, outcome: Outcome, column: int) -> np.ndarray:
    """Return each bin's centre, mean score and standard error, from the test's own groups."""
    x = np.asarray(data.sample.recorded_x[column])
    mask = (outcome.weight > 0) & ~np.isnan(x)
    x, weights, groups = x[mask], outcome.weight[mask], outcome.groups[mask]
    scores = outcome.residuals[mask, outcome.score_index]
    scores /= np.sqrt(np.average(scores**2, weights=weights)) or 1
    bins = _assign_bins(data, column, x, _MIN_SCORE_ROWS)
    totals = np.bincount(bins, weights)
    centres, means = (np.bincount(bins, weights * values) / totals for values in (x, scores))
    sums = np.zeros((len(totals), groups.max() + 1))
    np.add.at(sums, (bins, groups), weights * (scores - means[bins]))
    # A bin within one group has no variation between groups.
    variances = np.maximum(np.square(sums).sum(axis=1), np.bincount(bins, weights**2) * 0.25)
    return np.array([centres, means, np.sqrt(variances) / totals])


def plot_residual_scores(
    ax: Any, data: Dataset, outcome: Outcome, columns: Sequence[int], feature: str, title: str
) -> Axes:
    tables = {column: _average_scores(data, outcome, column) for column in columns}
    column = max(tables, key=lambda k: np.mean(np.square(tables[k][1] / tables[k][2])))
    centres, means, errors = tables[column]
    plot_data = make_axis_data(data, column, centres)
    ax = draw_data(ax, plot_data)
    ax.errorbar(plot_data.x, means, 2 * errors, fmt="o", markersize=4)
    ax.axhline(0, color="0.3", linewidth=0.8, zorder=0)
    ax.margins(x=0.05 if plot_data.levels is None else 0.5 / len(centres))
    return label_axes(ax, plot_data.x_name, f"score of the {feature}, ± 2 s.e.", title)
