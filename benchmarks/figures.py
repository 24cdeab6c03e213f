"""The figures of docs/coverage.md, which the studies write under results/."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_MARKERS = "osD^"


def save_dot_plot(name, rows, panels, label, reference, is_log=False):
    """Each panel maps the name of a series to its value for each of `rows`."""
    figure = Figure(figsize=(max(6.5, 1.4 + 1.9 * len(panels)), 1.5 + 0.19 * len(rows)))
    figure.set_layout_engine("constrained")
    axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for ax, (title, series) in zip(axes, panels.items(), strict=True):
        for k, (key, values) in enumerate(series.items()):
            heights = np.arange(len(rows)) + 0.2 * (k - (len(series) - 1) / 2)
            ax.plot(values, heights, _MARKERS[k], markersize=4, label=key)
        ax.axvline(reference, color="0.3", linewidth=0.8, zorder=0)
        ax.grid(axis="y", color="0.92")
        ax.set(axisbelow=True, xscale="log" if is_log else "linear")
        ax.set_title(title, fontsize="medium")
        ax.xaxis.set_major_formatter("{x:g}")
    axes[0].set_yticks(range(len(rows)), rows, fontsize="small")
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel(label, fontsize="medium")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    Path("results").mkdir(exist_ok=True)
    figure.savefig(f"results/{name}.png", dpi=100)
