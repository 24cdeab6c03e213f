"""Figures. Nothing here changes matplotlib's global state, and users' names are never TeX."""

import datetime
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.dates
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .tables import format_value


class PlotData(NamedTuple):
    """The data of a figure that runs along one covariate."""

    x: np.ndarray  # sorted numbers, times, or indices into `levels`
    x_name: str
    y_name: str
    subtitle: str = ""  # the values of the other covariates
    scatter: tuple[np.ndarray, np.ndarray] | None = None  # rows near this line
    visible_y: np.ndarray = np.zeros(0)  # those of their y that the axis limits must include
    censored: np.ndarray = np.zeros(0, bool)  # which of the points are lower bounds
    levels: tuple[object, ...] | None = None
    is_dated: bool = False
    timezone: datetime.tzinfo | None = None
    color: str = "0.5"  # of the rows


class Slice(NamedTuple):
    """A band against t, at one x."""

    caption: str
    edges: np.ndarray  # (3, t): estimate, lower and upper
    rug: np.ndarray  # uncensored responses near that x
    is_stepped: bool


class Level(NamedTuple):
    """The curves at one level of a second covariate, with x on the last axis."""

    label: str
    data: PlotData
    curves: np.ndarray


LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


_LINE_COLOR, _CENSORED_COLOR = "#14507a", "#8c6bb1"
_CORNER_TEXT: dict[str, Any] = {"xycoords": "axes fraction", "va": "top", "size": "x-small"}
LegendEntry = tuple[Artist, str]  # of a legend


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def label_axes(
    ax: Axes, x: str, y: str, title: str = "", lines: Sequence[LegendEntry] = ()
) -> Axes:
    """Name the axes, and give a legend to `lines`."""
    ax.set_xlabel(x, **LITERAL_TEXT)
    ax.set_ylabel(y, **LITERAL_TEXT)
    ax.set_title(title, fontsize="medium", **LITERAL_TEXT)
    if lines:
        for text in ax.legend(*zip(*lines, strict=True), fontsize="small").get_texts():
            text.update(LITERAL_TEXT)
    return ax


def draw_data(ax: Axes | None, data: PlotData, *curves: np.ndarray, faint: bool = False) -> Axes:
    """Set up the x axis, draw the rows, and frame them together with `curves`."""
    ax = get_or_create_axes(ax)
    if data.levels is not None:
        ax.set_xticks(range(len(data.levels)), map(str, data.levels), **LITERAL_TEXT)
    elif data.is_dated:
        locator = matplotlib.dates.AutoDateLocator(tz=data.timezone)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, data.timezone))
    if data.scatter is not None:
        size = np.clip(300 / np.sqrt(len(data.scatter[1]) + 1), 4, 14)
        alpha = 0.25 if faint else 0.5
        (x, y), mask = data.scatter, data.censored
        ax.scatter(x[~mask], y[~mask], s=size, color=data.color, alpha=alpha, linewidths=0)
        if mask.any():
            style: Any = {"color": _CENSORED_COLOR, "linewidths": 0.5, "marker": "+"}
            ax.scatter(x[mask], y[mask], s=2 * size, alpha=alpha, **style)
            ax.annotate(
                "+ censored", (0.99, 0.985), ha="right", color=_CENSORED_COLOR, **_CORNER_TEXT
            )
        visible = np.concatenate([data.visible_y, *(c[np.isfinite(c)] for c in curves)])
        low, high = (visible.min(), visible.max()) if len(visible) else (0, 1)
        margin = 0.08 * (high - low) or 0.5
        low, high = ax.set_ylim(low - margin, high + margin)
        if clipped_count := ((data.scatter[1] < low) | (data.scatter[1] > high)).sum():
            position = 0.01, 0.985 - 0.035 * sum("beyond" in text.get_text() for text in ax.texts)
            ax.annotate(
                f"{clipped_count:,} beyond the frame", position, color=data.color, **_CORNER_TEXT
            )
    return ax


def join_title(title: str, subtitle: str) -> str:
    """A title, above the values of the covariates that are held fixed."""
    return "\n".join(filter(None, [title, textwrap.fill(subtitle, 64)]))


def _format_ordinal(level: float) -> str:
    number = f"{100 * level:g}"
    special = "." not in number and not number.endswith(("11", "12", "13"))
    return number + {"1": "st", "2": "nd", "3": "rd"}.get(number[-1] * special, "th")


def _label_ends(ax: Axes, x: Any, levels: np.ndarray, ends: np.ndarray) -> None:
    """Name the curves that end at x, with the names moved apart where they would overlap."""
    low, high = ax.get_ylim()
    line_height = min(11 * ax.figure.dpi / 72 / ax.bbox.height, 1 / len(levels))
    spacing = np.arange(len(levels)) * (high - low) * line_height
    offsets = ends - spacing
    lowest, highest = np.minimum.accumulate(offsets[::-1])[::-1], np.maximum.accumulate(offsets)
    heights, margin = (lowest + highest) / 2 + spacing, (high - low) / 40
    heights += max(low + margin - heights[0], 0) + min(high - margin - heights[-1], 0)
    for level, height in zip(levels, heights, strict=True):
        ax.annotate(
            _format_ordinal(level),
            (x, height),
            (4, 0),
            textcoords="offset points",
            va="center",
            size="small",
            color=_LINE_COLOR,
        )


def plot_fan(ax: Axes | None, data: PlotData, levels: np.ndarray, curves: np.ndarray) -> Axes:
    ax = draw_data(ax, data, curves)
    tops = np.fmax.accumulate(curves, axis=1)  # past the follow-up, the last known curve
    for k in range(len(levels) // 2):
        ax.fill_between(data.x, curves[:, k], tops[:, -1 - k], color="C0", alpha=0.12, lw=0)
    for level, curve in zip(levels, curves.T, strict=True):
        ax.plot(data.x, curve, color=_LINE_COLOR, linewidth=2 if level == 0.5 else 0.9)
    last = np.where(np.isfinite(curves), np.arange(len(curves))[:, None], -1).max(axis=0)
    for end in np.unique(last[last >= 0]):
        _label_ends(ax, data.x[end], levels[last == end], curves[end, last == end])
    left, right = ax.get_xlim()
    ax.set_xlim(left, right + 0.05 * (right - left))
    suffix = ", as far as the follow-up goes" * bool(data.censored.any() and np.isnan(curves).any())
    title = join_title(f"Centiles of {data.y_name}{suffix}", data.subtitle)
    return label_axes(ax, data.x_name, data.y_name, title)


def draw_levels(ax: Axes | None, levels: Sequence[Level], *curves: np.ndarray) -> Axes:
    """Draw the rows of each level in its colour, and frame them together with `curves`."""
    visible_y = np.concatenate([level.data.visible_y for level in levels])
    ax = get_or_create_axes(ax)
    for index, level in enumerate(levels):
        draw_data(
            ax, level.data._replace(visible_y=visible_y, color=f"C{index}"), *curves, faint=True
        )
    return ax


def plot_level_fans(ax: Axes | None, levels: Sequence[Level], q: np.ndarray) -> Axes:
    ax, legend = draw_levels(ax, levels, *(level.curves for level in levels)), []
    for index, (label, data, curves) in enumerate(levels):
        for probability, curve in zip(q, curves, strict=True):
            ax.plot(data.x, curve, color=f"C{index}", linewidth=2 if probability == 0.5 else 0.9)
        legend.append((Line2D([], [], color=f"C{index}"), label))
    title = f"Centiles of {data.y_name}: {', '.join(map(_format_ordinal, q))}"
    return label_axes(ax, data.x_name, data.y_name, join_title(title, data.subtitle), legend)


def plot_criterion(
    ax: Axes | None, name: str, h: np.ndarray, scores: np.ndarray, chosen: tuple[float, float]
) -> Axes:
    ax, order, (best, min_score) = get_or_create_axes(ax), np.argsort(h), chosen
    ax.semilogx(h[order], scores[order], ".-")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")
    (dot,) = ax.plot(best, min_score, "o")
    # Thin windows can score thousands of times worse, which would flatten the minimum.
    top = min(scores.max(), 2 * min_score)
    if top > min_score:
        ax.set_ylim(min_score - 0.05 * (top - min_score), top + 0.05 * (top - min_score))
    return label_axes(
        ax,
        name,
        "leave-one-out criterion",
        "The search for the paper's bandwidth",
        lines=[(dot, f"chosen: {format_value(best)}")],
    )
