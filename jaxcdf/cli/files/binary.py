"""The cells of workbooks and of Parquet, Feather and Stata files."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import IO

import pandas as pd
import pyarrow as pa

from jaxcdf.core.validation import check_choice

from .headers import (
    MAX_HEADER_ROW,
    Cells,
    check_file_rows,
    collect_cells,
    find_columns,
    has_columns,
    make_header_error,
    normalize_name,
)


@contextlib.contextmanager
def _report_damage(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise anything in these libraries
        raise ValueError(f"The file is not a readable {what} ({str(error)[:100]}).") from None


def _number_rows(table: pd.DataFrame) -> Cells:
    check_file_rows(len(table))
    return Cells(table.rename(columns=normalize_name).set_axis(range(1, len(table) + 1)))


def read_workbook_cells(stream: IO[bytes], column_names: Sequence[str], sheet: str | None) -> Cells:
    from python_calamine import CalamineWorkbook

    with _report_damage("workbook"):
        book = CalamineWorkbook.from_filelike(stream)
    names = book.sheet_names if sheet is None else [check_choice("sheet", sheet, book.sheet_names)]
    with book, _report_damage("workbook"):
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in names
        }
    heads = {name: rows[:MAX_HEADER_ROW] for name, rows in sheets.items()}
    starts = {
        name: matches[0]
        for name, rows in heads.items()
        if (matches := [k for k, row in enumerate(rows) if has_columns(row, column_names)])
    }
    if not starts:
        raise make_header_error((row for rows in heads.values() for row in rows), column_names)
    if len(starts) > 1:
        raise ValueError(f"The sheets {list(starts)} all have these columns. Choose with --sheet.")
    name, start = starts.popitem()
    header, *rows = sheets[name][start:]
    return Cells(collect_cells(header, column_names, enumerate(rows, start + 2)))


def _convert_arrow(table: pa.Table) -> Cells:
    types = {pa.int64(): pd.Int64Dtype()}  # a float could not hold every one
    return _number_rows(table.to_pandas(ignore_metadata=True, types_mapper=types.get))


def read_parquet_cells(stream: IO[bytes], column_names: Sequence[str]) -> Cells:
    import pyarrow.parquet as pq

    with _report_damage("Parquet file"):
        file = pq.ParquetFile(stream)
    check_file_rows(file.metadata.num_rows)
    names = [
        file.schema_arrow.names[k] for k in find_columns(file.schema_arrow.names, column_names)
    ]
    with _report_damage("Parquet file"):
        table = file.read(names).select(names)
    return _convert_arrow(table)


def read_feather_cells(stream: IO[bytes], column_names: Sequence[str]) -> Cells:
    with _report_damage("Feather file"):
        table = pd.read_feather(stream)
    if any(table.index.names):
        table = table.reset_index()
    return _number_rows(table.iloc[:, find_columns(table.columns, column_names)])


def _apply_value_labels(codes: pd.Series, labels: dict[int, str]) -> pd.Series:
    """Return the codes as categories if each has a label. Codes that share one stay distinct."""
    categorical = codes.astype("category")
    if not set(categorical.cat.categories) <= labels.keys():
        return codes
    names = {code: labels[code] for code in categorical.cat.categories}
    counts = collections.Counter(names.values())
    return categorical.cat.rename_categories(
        [name if counts[name] == 1 else f"{name} ({code:.0f})" for code, name in names.items()]
    )


def read_stata_cells(
    stream: IO[bytes], column_names: Sequence[str], may_be_labels: Sequence[str]
) -> Cells:
    """Value labels replace a column's numbers only where it may hold labels and each has one."""
    with _report_damage("Stata file"), pd.read_stata(stream, iterator=True) as reader:
        table = reader.read(convert_categoricals=False)
        # pandas rejects repeated labels, and has no public map from a column to its set of labels.
        label_sets = reader.value_labels()
        set_names = dict(zip(table, reader._lbllist, strict=True))
    table = table.iloc[:, find_columns(table.columns, column_names)].copy()
    for name in table:
        is_requested = any(has_columns([name], [label]) for label in may_be_labels)
        if is_requested and set_names[name] in label_sets:
            table[name] = _apply_value_labels(table[name], label_sets[set_names[name]])
    return _number_rows(table)
