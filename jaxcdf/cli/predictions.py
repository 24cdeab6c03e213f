"""What `jaxcdf predict` adds to the rows of a file."""

import dataclasses
from numbers import Number
from pathlib import Path

import numpy as np
import pandas as pd

from jaxcdf.frontend.dataset import CENTILES
from jaxcdf.frontend.fit import Fit
from jaxcdf.inputs.scales import Categorical, Continuous, Scale

from .files.headers import EveryColumn, find_columns, has_columns
from .files.reader import MISSING_LABELS, ReadOptions, convert_cells, read_cells


def _holds_text(axis: Scale) -> bool:
    levels = axis.levels if isinstance(axis, Categorical) else ()
    return not all(isinstance(level, Number | np.bool_) for level in levels)


def _match_axis(column: pd.Series, axis: Scale, is_utc: bool) -> pd.Series:
    """Return the column with the fit's own labels, or with its time zone."""
    if isinstance(axis, Continuous):
        return column.dt.tz_localize("UTC") if is_utc and axis.timezone else column
    if not _holds_text(axis):
        return column
    levels = {str(level): level for level in axis.levels}
    labels = [
        levels.get(text, None if pd.isna(text) or text.lower() in MISSING_LABELS else text)
        for text in column
    ]
    return pd.Series(labels, column.index, object)


def add_predictions(
    fit: Fit, path: Path, y: str | None, q: list[float], t: list[float], options: ReadOptions
) -> pd.DataFrame:
    """Return every column of the file, and then the scores, the quantiles and the CDF."""
    axes, names = fit._data.covariates.axes, fit._data.covariates.names
    options = dataclasses.replace(options, categorical=[a.name for a in axes if _holds_text(a)])
    options = dataclasses.replace(options, may_be_labels=options.categorical)
    cells = read_cells(path, EveryColumn([*names, *filter(None, [y])]), options)
    header, y = list(cells.table), y or fit._data.y_axis.name
    names = names + [y] * has_columns(header, [y])
    selected = cells._replace(table=cells.table.iloc[:, find_columns(header, names)])
    table = convert_cells(selected, names, options)
    x = {
        axis.name: _match_axis(table[name], axis, name in table.attrs["utc"])
        for axis, name in zip(axes, table, strict=False)
    }
    added: dict[str, np.ndarray] = {}
    if len(names) > len(axes):
        responses = table.iloc[:, -1]
        added = {"z_score": fit.z_score(x, responses), "centile": 100 * fit.pit(x, responses)}
    elif not q and not t:
        q = list(CENTILES)
    for prefix, values, method in (("quantile", q, fit.quantile), ("cdf", t, fit.cdf)):
        if values:
            added |= zip((f"{prefix}_{v:.15g}" for v in values), method(x, values).T, strict=True)
    if repeated := [name for name in added if name in header]:
        raise ValueError(f"The file has a column {repeated[0]!r} already. Rename or remove it.")
    return pd.concat([cells.table, pd.DataFrame(added, cells.table.index)], axis=1)
