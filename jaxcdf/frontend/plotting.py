"""From a fit's rows and a query to its figures. Importing this module imports matplotlib."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.inputs.covariates import Query
from jaxcdf.inputs.scales import Continuous, Scale
from jaxcdf.output.plots import (
    LITERAL_TEXT,
    Level,
    PlotData,
    Slice,
    draw_data,
    join_title,
    label_axes,
    plot_fan,
    plot_level_fans,
)
from jaxcdf.output.ribbons import (
    make_side_by_side,
    plot_averages,
    plot_level_ribbons,
    plot_ribbons,
    plot_slices,
)
from jaxcdf.output.tables import format_value

from .dataset import Dataset, read_levels, select_display_indices
from .marginals import find_inliers
from .x_grid import MAX_CHART_LEVELS

_MAX_SCATTER_POINTS, _MAX_RUG_POINTS = 5000, 300
_MAX_NAMED_COLUMNS, _CENTILES_BY_LEVEL = 7, (0.1, 0.5, 0.9)
_MAX_SPANS = 2  # rows further out, in spans of the central 90%, do not set the axis limits
_NEIGHBOUR_FRACTION = 0.1  # of the rows, on each side of a point
_Y_LABELS = {  # of a band that is not on the scale of y
    "cdf": "P({} ≤ t)",
    "sf": "P({} > t)",
    "difference": "difference in P({} ≤ t)",
    "sf difference": "difference in P({} > t)",
    "quantile difference": "difference in quantiles of {}",
    "slope": "slope of mean {}",
    "mean difference": "difference in mean {}",
}


def _find_neighbours(data: Dataset, point: np.ndarray, columns: Iterable[int]) -> np.ndarray:
    x = data.get_rows()[0]
    mask = np.ones(len(x), bool)
    for column in columns if data.has_rows else ():
        low = high = point[column]
        if data.covariates.kinds[column] == "continuous":
            values = data.get_present_values(column)
            level = (np.mean(values < low) + np.mean(values <= low)) / 2
            levels = np.clip([level - _NEIGHBOUR_FRACTION, level + _NEIGHBOUR_FRACTION], 0, 1)
            low, high = np.quantile(values, levels)
        mask &= (
            np.isnan(x[:, column])
            if np.isnan(point[column])
            else (x[:, column] >= low) & (x[:, column] <= high)
        )
    return mask


def _describe_point(data: Dataset, query: Query, index: int, columns: Iterable[int]) -> str:
    names = data.covariates.names
    parts = [f"{names[c]} = {format_value(query.columns[c][index])}" for c in columns]
    hidden_count = len(parts) - _MAX_NAMED_COLUMNS
    return ", ".join(parts[:_MAX_NAMED_COLUMNS]) + f" and {hidden_count} more" * (hidden_count > 0)


def _decode_x(axis: Scale, encoded: np.ndarray) -> np.ndarray:
    values = axis.decode(encoded) if isinstance(axis, Continuous) else encoded
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values


def make_axis_data(data: Dataset, column: int, encoded: np.ndarray) -> PlotData:
    """Return the data of an axis along one covariate, without any rows."""
    axis = data.covariates.axes[column]
    plot_data = PlotData(_decode_x(axis, encoded), axis.name, data.y_axis.name)
    if not isinstance(axis, Continuous):
        return plot_data._replace(levels=axis.levels)
    if isinstance(axis.origin, np.timedelta64):
        return plot_data._replace(x_name=f"{axis.name} (seconds)")
    return plot_data._replace(is_dated=axis.is_temporal, timezone=axis.timezone)


class _Line(NamedTuple):
    """The points of a query that differ in one covariate only."""

    data: PlotData
    order: np.ndarray  # their indices, sorted along that covariate
    label: str  # the level of a second covariate, if one varies between lines


def _make_line(
    data: Dataset, query: Query, indices: np.ndarray, column: int, by: list[int]
) -> _Line:
    order, axis = indices[np.argsort(query.points[indices, column])], data.covariates.axes[column]
    other_columns = [other for other in range(query.points.shape[1]) if other != column]
    x, y = data.get_rows()
    mask = _find_neighbours(data, query.points[order[0]], other_columns) & ~np.isnan(x[:, column])
    x, y, censored_mask = x[mask, column], y[mask], data.censored_mask[mask]
    low, high = query.points[order[[0, -1]], column]
    rows = np.flatnonzero(find_inliers(x, _MAX_SPANS) | ((x >= low) & (x <= high)))
    rows = rows[np.argsort(x[rows], kind="stable")][:: len(rows) // _MAX_SCATTER_POINTS + 1]
    y = data.y_axis.decode(y[rows])
    plot_data = make_axis_data(data, column, query.points[order, column])._replace(
        subtitle=_describe_point(data, query, order[0], (c for c in other_columns if c not in by)),
        scatter=(_decode_x(axis, x[rows]), y),
        visible_y=y[find_inliers(y, _MAX_SPANS)],
        censored=censored_mask[rows],
    )
    return _Line(plot_data, order, _describe_point(data, query, order[0], by))


def _make_lines(data: Dataset, query: Query) -> list[_Line]:
    """Return a line along the covariate with the most values, for each level of any other."""
    is_present = ~np.isnan(query.points)
    valid = np.flatnonzero(
        is_present[:, is_present.any(axis=0)].all(axis=1) & is_present.any(axis=1)
    )
    if not len(valid):
        raise ValueError("x has no point to plot")
    counts = np.array([len(np.unique(values)) for values in query.points[valid].T])
    is_continuous = np.equal(data.covariates.kinds, "continuous")
    column, *others = np.lexsort((-counts, ~is_continuous, counts == 1)).tolist()
    by = [other for other in others if counts[other] > 1]
    levels = np.unique(query.points[valid][:, by], axis=0, return_inverse=True)[1].ravel()
    if len(by) > 1 or (by and np.bincount(levels).max() == 1):
        raise ValueError("A figure runs along one covariate: pass x=fit.x_grid(along=name)")
    if levels.max() >= MAX_CHART_LEVELS:
        raise ValueError(
            f"A figure shows up to {MAX_CHART_LEVELS} levels, but x has {levels.max() + 1:,} of "
            f"{data.covariates.names[by[0]]!r}"
        )
    return [
        _make_line(data, query, valid[levels == k], column, by) for k in range(levels.max() + 1)
    ]


def plot_centiles(ax: Any, data: Dataset, x: ColumnLike, q: ColumnLike, quantile: Callable) -> Axes:
    lines = _make_lines(data, data.read_query(x))
    levels = np.sort(read_levels(_CENTILES_BY_LEVEL if q is None and lines[1:] else q).ravel())
    curves = quantile(x, levels).reshape(-1, len(levels))
    if len(lines) == 1:
        return plot_fan(ax, lines[0].data, levels, curves[lines[0].order])
    return plot_level_fans(
        ax, [Level(line.label, line.data, curves[line.order].T) for line in lines], levels
    )


def plot_surface(ax: Any, data: Dataset, x: ColumnLike, t: np.ndarray, cdf: Callable) -> Axes:
    (plot_data, order, _), *others = _make_lines(data, data.read_query(x))
    if others:
        raise ValueError("A surface runs along one covariate: pass x=fit.x_grid(along=name)")
    ax, values = draw_data(ax, plot_data._replace(scatter=None)), cdf(x, t).reshape(-1, len(t))
    mesh = ax.pcolormesh(plot_data.x, t, values[order].T, vmin=0, vmax=1, shading="nearest")
    ax.figure.colorbar(mesh, ax=ax).set_label(f"P({plot_data.y_name} ≤ t)", **LITERAL_TEXT)
    title = join_title("", plot_data.subtitle)
    return label_axes(ax, plot_data.x_name, f"t ({plot_data.y_name})", title)


def plot_band(ax: Any, band: Any) -> Axes:
    data, query, values = band._data, band._query, band._values.ravel()
    edges = np.stack([band.estimate, band.lower, band.upper]).reshape(3, -1, len(values))
    y_label = _Y_LABELS.get(band.target, "{}").format(data.y_axis.name)
    is_difference = "difference" in band.target or band.target == "slope"
    columns = range(query.points.shape[1])
    if band.t is None or len(values) <= min(8, edges.shape[1]):
        lines = _make_lines(data, query)
        if band.target in _Y_LABELS:
            lines = [
                line._replace(data=line.data._replace(y_name=y_label, scatter=None))
                for line in lines
            ]
        name = (
            f"{band._value_name} = {{}}" if band._value_name else band.target.split()[0]
        ) + band._restriction
        names = [name.format(format_value(value)) for value in values]
        if len(lines) > 1:
            levels = [
                Level(line.label, line.data, edges[:, line.order].transpose(2, 0, 1))
                for line in lines
            ]
            return plot_level_ribbons(ax, levels, names, band.claim, is_difference)
        curves = list(zip(names, edges[:, lines[0].order].transpose(2, 0, 1), strict=True))
        return plot_ribbons(ax, lines[0].data, curves, band.claim, is_difference)

    def make_slice(index: int) -> Slice:
        mask = _find_neighbours(data, query.points[index], columns) & ~data.censored_mask
        y = data.get_rows()[1][mask]
        rug = data.y_axis.decode(y[:: len(y) // _MAX_RUG_POINTS + 1])
        caption = _describe_point(data, query, index, varying)
        return Slice(caption, edges[:, index], rug, band._is_stepped)

    varying = [column for column in columns if np.ptp(query.points[:, column])] or [0]
    slices = list(map(make_slice, select_display_indices(len(query.points))))
    subtitle = _describe_point(data, query, 0, (c for c in columns if c not in varying))
    labels = f"t ({data.y_axis.name})", y_label, join_title(band.claim, subtitle)
    return plot_slices(ax, values, slices, *labels, is_difference)


def plot_averaged_band(where: Any, band: Any) -> Axes:
    name, values = band._data.y_axis.name, band._values.ravel()
    x_label = {"t": f"t ({name})", "q": "q"}.get(band._value_name, "")

    def draw(ax: Axes, bands: list[Any], title: str) -> Axes:
        curves = [(b.label, np.reshape([b.estimate, b.lower, b.upper], (3, -1))) for b in bands]
        target = bands[0].target
        y_label = _Y_LABELS.get(target, f"{target} of {{}}").format(name) + band._restriction
        is_stepped = band._is_stepped and band.t is not None
        ax = plot_averages(ax, values, curves, is_stepped, x_label, y_label, title)
        if "difference" in target:
            ax.axhline(0, color="0.3", linewidth=0.8)
        return ax

    if band.value is None or isinstance(where, Axes):
        return draw(make_side_by_side(where, 1)[0], [band], band.claim)
    left, right = make_side_by_side(where, 2)
    draw(left, [band.reference, band.value], "Averaged over all rows")
    return draw(right, [band], band.claim)
