"""Tables in LaTeX, which need booktabs."""

import re

import numpy as np
import pandas as pd

from .tables import find_distinguishing_settings, find_varying_settings, get_error_column

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
_SELF_DESCRIBING = "method", "model", "estimator", "target"  # headed by their values alone


def _escape(cell: object) -> str:
    """pandas leaves `<`, `>`, `|`, `[` and `*` unescaped, and LaTeX would misread them."""
    text = "" if pd.isna(cell) else f"{cell:.12g}" if isinstance(cell, float) else str(cell)
    return re.sub(r"[\\^~<>|\[*&%$#_{}]", lambda m: _LATEX_ESCAPES.get(m[0], "\\" + m[0]), text)


def _format_labels(table: pd.DataFrame, name: str) -> list[str]:
    return ["joint" if name == "x" and pd.isna(cell) else _escape(cell) for cell in table[name]]


def _format_headings(table: pd.DataFrame, name: str) -> list[str]:
    prefix = "" if name in _SELF_DESCRIBING else f"{_escape(name)} = "
    return [label and prefix + label for label in _format_labels(table, name)]


def _format_values(
    table: pd.DataFrame, name: str, digits: int | None, errors: bool = True
) -> list[str]:
    """Use the same decimals for all: by default, enough for three digits of the largest."""
    if digits is None:
        largest = table[name].abs().replace(np.inf, np.nan).max()
        size = int(np.floor(np.log10(largest))) if largest > 0 else 0
        digits = 3 if name == "coverage" else max(2 - size, 0)

    def format_number(value: float, form: str = "{}") -> str:
        return "" if pd.isna(value) else form.format(f"{value:.{digits}f}".replace("-", "$-$"))

    error_name = get_error_column(name)
    standard_errors = table[error_name] if errors and error_name in table else np.nan * table[name]
    return [
        format_number(value) + format_number(error, " ({})")
        for value, error in zip(table[name], standard_errors, strict=True)
    ]


def _render(table: pd.DataFrame, label_count: int) -> str:
    alignment = "l" * label_count + "r" * (table.shape[1] - label_count)
    return table.style.hide().to_latex(column_format=alignment, hrules=True, multicol_align="c")


def format_long_table(table: pd.DataFrame, digits: int | None) -> str:
    names = dict.fromkeys(["model", "n", *find_varying_settings(table), "method"])
    columns = {_escape(name): _format_labels(table, name) for name in names}
    columns["$x$"] = _format_labels(table, "x")
    first, second = ("coverage", "width") if "coverage" in table else ("ise", "bias")
    columns[first] = _format_values(table, first, digits)
    columns[second] = _format_values(table, second, digits, errors=False)
    return _render(pd.DataFrame(columns | {"failures": list(table.failures)}), len(names))


def format_pivot_table(
    table: pd.DataFrame, rows: list[str], columns: list[str], values: list[str], digits: int | None
) -> str:
    """Any other setting that distinguishes two rows gets a column at the left."""
    rows = [*find_distinguishing_settings(table, [*rows, *columns]), *rows]
    keys = [_format_labels(table, name) for name in rows]
    keys += [_format_headings(table, name) for name in columns]
    # Categories in order of appearance, since pandas sorts when it reshapes.
    index = pd.MultiIndex.from_arrays([pd.Categorical(k, [*dict.fromkeys(k)]) for k in keys])
    if index.has_duplicates:
        raise ValueError("Two bands have the same labels. Give each a name.")
    cells = pd.DataFrame(
        {_escape(name): _format_values(table, name, digits) for name in values}, index
    )
    wide = cells.sort_index().stack().unstack([*range(len(rows), len(keys) + 1)], fill_value="")
    wide = wide.sort_index(axis=1, level=[*range(len(columns))], sort_remaining=False)
    depth = len(columns) + (len(values) > 1)
    headings = [(*[""] * (depth - 1), _escape(name)) for name in rows] + [c[:depth] for c in wide]
    body = np.column_stack([wide.index.to_frame(), wide])
    header = pd.MultiIndex.from_tuples(headings) if depth > 1 else [name for (name,) in headings]
    return _render(pd.DataFrame(body, columns=header), len(rows))
