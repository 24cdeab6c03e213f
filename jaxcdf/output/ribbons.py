"""Figures of bands: together where they stay apart, and otherwise one to a panel."""

import functools
import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .plots import (
    LITERAL_TEXT,
    LegendEntry,
    Level,
    PlotData,
    Slice,
    draw_data,
    draw_levels,
    join_title,
    label_axes,
)

_MAX_OVERLAP = 0.3  # of the smaller band's area
_MAX_PANELS, _MAX_PANEL_COLUMNS = 12, 4
_PANEL_INCHES = 3.1
_MAX_ERROR_BARS = 8
_HATCHED: dict[str, Any] = {"facecolor": "none", "hatch": "////", "alpha": 0.4}


def _replace_infinite(edges: np.ndarray) -> np.ndarray:
    """Shading up to an infinite bound would hide the rest, so it stops at the estimate."""
    return np.where(np.isinf(edges), edges[0], edges)


def _do_overlap(bands: Sequence[np.ndarray]) -> bool:
    for first, second in itertools.combinations(map(_replace_infinite, bands), 2):
        shared = np.minimum(first[2], second[2]) - np.maximum(first[1], second[1])
        areas = np.nansum(first[2] - first[1]), np.nansum(second[2] - second[1])
        if np.nansum(np.maximum(shared, 0)) > _MAX_OVERLAP * min(areas):
            return True
    return False


def _make_panels(where: Axes | FigureBase | None, bands: Sequence[np.ndarray]) -> list[Axes]:
    """One for each band, or one for them all."""
    if isinstance(where, Axes):
        return [where]
    count = len(bands) if len(bands) <= _MAX_PANELS and _do_overlap(bands) else 1
    rows = -(-count // _MAX_PANEL_COLUMNS) + (count == _MAX_PANEL_COLUMNS)
    column_count = -(-count // rows)
    if where is None:
        import matplotlib.pyplot as plt

        size = (
            (_PANEL_INCHES * column_count + 0.6, _PANEL_INCHES * rows + 0.7) if count > 1 else None
        )
        where = plt.figure(figsize=size, layout="constrained")
    axes = list(where.subplots(rows, column_count, sharex=True, sharey=True, squeeze=False).flat)
    for unused, above in zip(axes[count:], axes[count - column_count :], strict=False):
        unused.remove()
        above.tick_params(labelbottom=True)
    return axes[:count]


def _draw_ribbon(
    ax: Axes, x: np.ndarray, edges: np.ndarray, step: bool = False, **style: Any
) -> Line2D:
    estimate, lower, upper = _replace_infinite(edges)
    drawstyle = "steps-post" if step else "default"
    (line,) = ax.plot(x, estimate, drawstyle=drawstyle, marker="o" * (len(x) == 1), **style)
    shade = functools.partial(ax.fill_between, x, step="post" if step else None, lw=0)
    shade(lower, upper, where=~_find_censored(edges), color=line.get_color(), alpha=0.25)
    if (censored_mask := _find_censored(edges)).any():
        # Dilated by one point, so that it joins the rest of the band.
        censored_mask = np.convolve(censored_mask, [1, 1, 1], "full")[1:-1] > 0
        top = np.where(np.isinf(edges[2]), max(ax.get_ylim()[1], np.nanmax(lower)), edges[2])
        shade(lower, top, where=censored_mask, edgecolor=line.get_color(), **_HATCHED)
    return line


def _find_censored(edges: np.ndarray) -> np.ndarray:
    """Where censoring leaves no estimate, but still a bound. An empty window leaves neither."""
    whole = np.isinf(edges[1]) | (np.isin(edges[1], [-1, 0]) & np.isin(edges[2], [1, np.inf]))
    return np.isnan(edges[0]) & ~whole


def _make_censoring_legend(bands: Sequence[np.ndarray]) -> list[LegendEntry]:
    shown = any(_find_censored(edges).any() for edges in bands)
    return [(Patch(edgecolor="0.3", lw=0, **_HATCHED), "past the follow-up")] * shown


def _mark_unbounded(ax: Axes, x: np.ndarray, bands: Sequence[np.ndarray]) -> list[LegendEntry]:
    entries = _make_censoring_legend(bands)
    for edge, height, marker, side in ((1, 0.015, "v", "lower"), (2, 0.985, "^", "upper")):
        if (at := np.any([np.isinf(edges[edge]) for edges in bands], axis=0)).any():
            (mark,) = ax.plot(x[at], np.full(at.sum(), height), marker, color="0.3", ms=4)
            mark.set_transform(ax.get_xaxis_transform())
            entries.append((mark, f"no {side} bound"))
    return entries


def _label_panels(
    axes: list[Axes],
    lines: list[LegendEntry],
    notes: list[list[LegendEntry]],
    x: str,
    y: str,
    title: str,
) -> Axes:
    """Name the bands in a legend, or above their panels."""
    if len(axes) == 1:
        return label_axes(axes[0], x, y, title, lines + notes[0])
    for ax, (_, name), panel_notes in zip(axes, lines, notes, strict=True):
        label_axes(ax, x, y, textwrap.fill(name, 36), panel_notes)
        if legend := ax.get_legend():
            legend.set_in_layout(False)
        spec = ax.get_subplotspec()
        if spec is not None and not spec.is_first_col():
            ax.set_ylabel("")
    axes[0].figure.suptitle(title, fontsize="medium", **LITERAL_TEXT)
    return axes[0]


def plot_ribbons(
    where: Axes | FigureBase | None,
    data: PlotData,
    curves: list[tuple[str, np.ndarray]],
    title: str,
    is_difference: bool,
) -> Axes:
    """Bands against x. Each has a name, and its estimate and edges of shape (3, x)."""
    bands = [edges for _, edges in curves]
    axes = _make_panels(where, bands)
    for ax in axes:
        draw_data(ax, data, *(edges[0] for edges in bands), faint=True)
        if is_difference:
            ax.axhline(0, color="0.3", linewidth=0.8)
    lines: list[LegendEntry] = [
        (_draw_ribbon(ax, data.x, edges), name)
        for ax, (name, edges) in zip(itertools.cycle(axes), curves)
    ]
    notes = [_mark_unbounded(ax, data.x, bands[k :: len(axes)]) for k, ax in enumerate(axes)]
    title = join_title(title, data.subtitle)
    return _label_panels(axes, lines, notes, data.x_name, data.y_name, title)


def plot_level_ribbons(
    where: Axes | FigureBase | None,
    levels: Sequence[Level],
    names: list[str],
    title: str,
    is_difference: bool,
) -> Axes:
    """Bands against x, in a colour for each level. Its curves have the shape (names, 3, x)."""
    axes, data = _make_panels(where, list(levels[0].curves)), levels[0].data
    notes: list[list[LegendEntry]] = []
    for panel, ax in enumerate(axes):
        draw_levels(ax, levels, *(level.curves[:, 0] for level in levels))
        if is_difference:
            ax.axhline(0, color="0.3", linewidth=0.8)
        entries: dict[str, Artist] = {}
        for index, level in enumerate(levels):
            for edges in level.curves[panel :: len(axes)]:
                entries[level.label] = _draw_ribbon(ax, level.data.x, edges, color=f"C{index}")
        for level in levels:
            marks = _mark_unbounded(ax, level.data.x, list(level.curves[panel :: len(axes)]))
            entries |= {name: mark for mark, name in marks}
        notes.append([(artist, name) for name, artist in entries.items()])
    if len(axes) == 1:
        title = join_title(f"{', '.join(names)}: {title}", data.subtitle)
        return label_axes(axes[0], data.x_name, data.y_name, title, notes[0])
    lines: list[LegendEntry] = list(zip(axes, names, strict=True))
    return _label_panels(
        axes, lines, notes, data.x_name, data.y_name, join_title(title, data.subtitle)
    )


def plot_slices(
    where: Axes | FigureBase | None,
    t: np.ndarray,
    slices: list[Slice],
    x: str,
    y: str,
    title: str,
    is_difference: bool,
) -> Axes:
    """Bands against t, above either a rug of the responses or a line at zero."""
    axes, order = _make_panels(where, [part.edges for part in slices]), np.argsort(t)
    lines: list[LegendEntry] = []
    for rank, (ax, (name, edges, rug, is_stepped)) in enumerate(zip(itertools.cycle(axes), slices)):
        line = _draw_ribbon(ax, t[order], edges[:, order], is_stepped)
        lines.append((line, name))
        if not is_difference:
            rug, depth = rug[(rug >= t.min()) & (rug <= t.max())], 1 + rank // len(axes)
            ax.plot(rug, np.full(len(rug), -0.03 * depth), "|", color=line.get_color(), ms=4)
        elif rank < len(axes):
            ax.axhline(0, color="0.3", linewidth=0.8)
    notes = [
        _make_censoring_legend([part.edges for part in slices[k :: len(axes)]])
        for k in range(len(axes))
    ]
    return _label_panels(axes, lines, notes, x, y, title)


def make_side_by_side(where: Axes | FigureBase | None, count: int) -> list[Axes]:
    if isinstance(where, Axes):
        return [where]
    if where is None:
        import matplotlib.pyplot as plt

        where = plt.figure(figsize=(4.2 * count + 0.6, 3.8), layout="constrained")
    return list(where.subplots(1, count, squeeze=False).flat)


def plot_averages(
    ax: Axes, values: np.ndarray, curves: list[tuple[str, np.ndarray]], step: bool, *labels: str
) -> Axes:
    """Bands against t or q, as error bars if there are few. `labels` are those of `label_axes`."""
    order, lines = np.argsort(values), []
    for index, (name, edges) in enumerate(curves):
        color = f"C{index}" if len(curves) > 1 else "C2"
        edges = np.where(np.isnan(edges[0]), np.nan, edges)  # past the follow-up
        if len(values) > _MAX_ERROR_BARS:
            lines.append(
                (_draw_ribbon(ax, values[order], edges[:, order], step, color=color), name)
            )
            continue
        x = values + (index - (len(curves) - 1) / 2) * 0.02 * (np.ptp(values) or 1)
        ax.vlines(x, *_replace_infinite(edges)[1:], color=color)
        lines.append((ax.plot(x, edges[0], "o", color=color)[0], name))
        ax.set_xticks(values if labels[0] else [])
        ax.margins(x=0.2 if len(values) > 1 else 2)
    notes = _mark_unbounded(ax, values, [edges for _, edges in curves])
    return label_axes(ax, labels[0], labels[1], labels[2], [*lines, *notes])
