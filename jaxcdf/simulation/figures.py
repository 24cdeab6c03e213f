"""Figures of an experiment: its coverage, and one replicate as an example."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcdf.diagnostics import JaxcdfWarning, suppress_warnings
from jaxcdf.frontend.build import fit
from jaxcdf.output.plots import LITERAL_TEXT, get_or_create_axes, label_axes
from jaxcdf.output.tables import format_value

from .replicate import redraw_rows
from .scenarios import Scenario
from .tables import find_distinguishing_settings, find_varying_settings, get_error_column

_MAX_PANELS = 12
_MAX_ROWS = 250
_NAMED_BY_VALUE = "model", "estimator", "kernel", "target", "method", "level", "statistic"


def _make_panels(count: int, column_count: int = 3) -> tuple[Figure, list[Axes]]:
    column_count = min(column_count, count)
    row_count = -(-count // column_count)
    figure = Figure(figsize=(4.4 * column_count, 3.4 * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, k + 1) for k in range(count)]


def _split_groups(table: pd.DataFrame, names: list[str]) -> list[tuple[str, pd.DataFrame]]:
    """The table split by the named columns, each part with a caption."""
    if not names:
        return [("", table)]
    short = {"resamples": "B = ", "bandwidth": "h = "} | dict.fromkeys(_NAMED_BY_VALUE, "")
    return [
        (
            ", ".join(
                short.get(n, f"{n} = ") + format_value(v)
                for n, v in zip(names, key, strict=True)
                if pd.notna(v)
            ),
            rows,
        )
        for key, rows in table.groupby(names, dropna=False, sort=False)
    ]


def _plot_coverage(table: pd.DataFrame) -> Figure:
    by_target = _split_groups(table, ["target"])
    names = [name for name in find_varying_settings(table) if name != "target"] or ["method"]
    height = min(len(_split_groups(table, names)), _MAX_ROWS)
    figure = Figure(figsize=(3 + 3.5 * len(by_target), 1.8 + 0.2 * height), layout="constrained")
    axes = figure.subplots(1, len(by_target), sharey=True, squeeze=False)[0]
    for ax, (target, part) in zip(axes, by_target, strict=True):
        groups = _split_groups(part, names)[:_MAX_ROWS]
        for y, (_, rows) in enumerate(groups):
            each, joint = rows[rows.x.notna()], rows[rows.x.isna()]
            (dots,) = ax.plot(
                each.coverage, [y] * len(each), "o", color="C0", alpha=0.5, markersize=4
            )
            bar = ax.errorbar(
                joint.coverage,
                [y] * len(joint),
                xerr=2 * joint.mc_se,
                fmt="D",
                color="C1",
                markersize=4,
            )
        for level in part.level.dropna().unique():
            ax.axvline(level, color="0.3", linewidth=0.8)
        ax.set_yticks(
            range(len(groups)), [caption for caption, _ in groups], fontsize="small", **LITERAL_TEXT
        )
        ax.set_ylim(len(groups) - 0.5, -0.5)
        label_axes(ax, "coverage", "", f"Bands for the {target.replace('cdf', 'CDF')}")
    figure.legend(
        [dots, bar], ["at each x", "jointly, ± 2 s.e."], loc="outside lower center", ncols=2
    )
    return figure


def _plot_pointwise(table: pd.DataFrame) -> Figure:
    panels = [
        name
        for name in find_varying_settings(table)
        if name not in ("method", "level", "resamples")
    ]
    groups = _split_groups(table, [*panels, "x"])[:_MAX_PANELS]
    figure, axes = _make_panels(len(groups))
    for ax, (title, part) in zip(axes, groups, strict=True):
        curves = _split_groups(part, ["method", "level", "resamples"])
        lines = [(ax.plot(rows.t, rows.coverage)[0], caption) for caption, rows in curves]
        label_axes(ax, "t", "coverage at t", title, lines)
    return figure


def _plot_supremum(table: pd.DataFrame) -> Figure:
    figure, axes = _make_panels(2)
    titles = ("Theorem 2.1, equation (6)", "Proposition 2.2, equation (7)")
    for ax, title, (_, part) in zip(axes, titles, _split_groups(table, ["statistic"]), strict=True):
        lines = []
        for caption, rows in _split_groups(part, ["model", "bandwidth"]):
            (line,) = ax.semilogx(rows.n, rows["median"], "o-")
            ax.fill_between(
                rows.n, rows.q05, rows.q95, color=line.get_color(), alpha=0.2, linewidth=0
            )
            lines.append((line, caption))
        ax.axhline(1, color="0.3", linewidth=0.8)
        label_axes(ax, "n", "supremum over its limit\n(median, 5% to 95%)", title, lines)
    return figure


def plot_against(ax: Axes | None, table: pd.DataFrame, against: str, value: str) -> Axes:
    ax, lines = get_or_create_axes(ax), []
    is_number = table[against].dtype.kind in "iuf"
    names = list(dict.fromkeys(table[against]))
    groups = _split_groups(table, find_distinguishing_settings(table, [against]))
    for k, (caption, rows) in enumerate(groups):
        offset = 0.5 * ((k + 0.5) / len(groups) - 0.5)  # so that the bars of one name stay apart
        rows = rows.sort_values(against) if is_number else rows
        positions = (
            rows[against].astype(float) if is_number else rows[against].map(names.index) + offset
        )
        errors = 2 * rows[get_error_column(value)] if get_error_column(value) in rows else None
        bars = ax.errorbar(positions, rows[value], errors, fmt="o-" if is_number else "o", ms=4)
        lines.append((bars[0], caption))
    if not is_number:
        ax.set_xticks(range(len(names)), map(str, names), **LITERAL_TEXT)
        ax.set_xlim(-0.5, len(names) - 0.5)
    for level in table.level.dropna().unique() if value == "coverage" else ():
        ax.axhline(level, color="0.3", linewidth=0.8)
    return label_axes(ax, against, f"{value}, ± 2 s.e.", lines=lines if len(lines) > 1 else ())


def make_result_figures(
    coverage: pd.DataFrame, pointwise: pd.DataFrame, supremum: pd.DataFrame
) -> dict[str, Figure]:
    in_t = pointwise if pointwise.empty else pointwise[pointwise.target == "cdf"]
    makers = {
        "coverage": (_plot_coverage, coverage if "coverage" in coverage else pd.DataFrame()),
        "pointwise": (_plot_pointwise, in_t),
        "supremum": (_plot_supremum, supremum),
    }
    return {name: make(table) for name, (make, table) in makers.items() if not table.empty}


def make_example_figures(scenario: Scenario, seed: int, h: float) -> dict[str, Figure]:
    """The first replicate, whose bandwidth was h: its data and estimate, and its CDF bands."""
    plan, truth = scenario.plan, scenario.truth
    if len(plan.kinds) > 1 or truth.cdf is None or not scenario.has_bands or not np.isfinite(h):
        return {}
    x, y, marks = redraw_rows(scenario, seed, 0)
    indices = np.unique(np.linspace(0, len(truth.points) - 1, 3).round().astype(int))
    form = {name: getattr(plan, name) for name in ("degree", "kernel", "neighbours", "estimator")}
    form |= {"cluster": marks.cluster, "serial": scenario.model.serial, "event": marks.event}
    sample, (fan, surface) = _make_panels(2)
    bands, axes = _make_panels(len(indices) * len(scenario.bands[:4]), len(indices))
    with suppress_warnings(JaxcdfWarning):  # the tables count them
        try:
            fitted = fit(x, y, bandwidth=h, **form)
            fitted.plot(ax=fan)
            fitted.plot_surface(ax=surface)
            for row, (_, method, variant, _) in enumerate(scenario.bands[:4]):
                for column, k in enumerate(indices):
                    ax = axes[row * len(indices) + column]
                    fitted.cdf_band(truth.points[k], truth.t, method=method).plot(ax)
                    ax.plot(truth.t, truth.cdf[k], "k--", linewidth=1)
                    resamples = f", B = {b}" if (b := method.option("resamples")) else ""
                    ax.set_title(
                        f"{variant.label}{resamples}; the truth is dashed",
                        fontsize="medium",
                        **LITERAL_TEXT,
                    )
        except Exception:  # a degenerate sample or a user's fault is counted, and ends no run
            return {}
    return {"sample": sample, "bands": bands}
