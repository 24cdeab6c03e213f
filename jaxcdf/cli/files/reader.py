"""From a file's cells to typed columns. A cell that fits no type is reported, never dropped."""

import dataclasses
import datetime
from collections.abc import Sequence
from numbers import Number
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from jaxcdf.core.validation import check_choice
from jaxcdf.inputs.dates import ORDERS, AmbiguousDateError, match_dates, parse_dates
from jaxcdf.inputs.scales import are_labels_repeated

from .binary import read_feather_cells, read_parquet_cells, read_stata_cells, read_workbook_cells
from .containers import open_input
from .headers import Cells
from .text import read_text_cells

DECIMAL_MARKS = (".", ",")
_GROUPING = "[ '’]"
_CURRENCY = "[$€£¥₹]"


def normalize_numbers(text: pd.Series) -> pd.Series:
    """Plain spaces, a plain minus for accountants' (1.5) and 1.5-, and no currency sign."""
    text = text.str.replace("[−–]", "-", regex=True)
    text = text.str.replace("[\u00a0\u202f\u2009]", " ", regex=True)
    if text.str.contains(_CURRENCY).any():
        signs = text.str.extract(f"({_CURRENCY})")[0].dropna().unique()
        text = text.str.replace(f" ?[{signs[0]}] ?", "", regex=True)
    text = text.str.replace(r"^\(([\d., ]+)\)$", r"-\1", regex=True)
    return text.str.replace(r"^([\d., ]+)-$", r"-\1", regex=True)


def match_numbers(text: pd.Series, mark: str) -> pd.Series:
    """Which cells are numbers if `mark` is the decimal mark."""
    other = DECIMAL_MARKS[mark == "."]
    grouped = "|".join(
        rf"[1-9]\d{{0,2}}(?:{by}\d{{2,3}})*{by}\d{{3}}" for by in (f"[{other}]", _GROUPING)
    )
    return text.str.fullmatch(
        rf"[+-]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )


def parse_numbers(text: pd.Series, mark: str) -> pd.Series:
    separators = f"[{DECIMAL_MARKS[mark == '.']}]|{_GROUPING}"
    digits = text.str.replace(separators, "", regex=True).str.replace(",", ".")
    is_integer = digits.str.fullmatch(r"-?\d{1,19}").all()
    is_integer = is_integer and digits.astype(float).abs().max() < 9.2e18
    return digits.astype("int64").astype("Int64") if is_integer else digits.astype(float)


MISSING_LABELS = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"]
_MISSING_SYMBOLS = [".", "..", "?", "-", "--", "–", "—"]
_MISSING_VALUES = [*MISSING_LABELS, *_MISSING_SYMBOLS, "n.a.", "none", "nil", "nat", "missing"]
_BOOLEANS = {"true": "1", "false": "0"}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    categorical: Sequence[str] = ()  # columns of labels, whatever they look like
    may_be_labels: Sequence[str] = ()  # columns in which text is not a mistake


def read_cells(path: Path, column_names: Sequence[str], options: ReadOptions) -> Cells:
    for name, value, choices in (
        ("--decimal", options.decimal, DECIMAL_MARKS),
        ("--date-order", options.date_order, ORDERS),
    ):
        if value is not None:
            check_choice(name, value, choices)
    with open_input(path) as (kind, stream):
        if kind == "text":
            return read_text_cells(stream.read(), column_names, options.encoding)
        if kind == "workbook":
            return read_workbook_cells(stream, column_names, options.sheet)
        if kind == "stata":
            labels = [*options.categorical, *options.may_be_labels]
            return read_stata_cells(stream, column_names, labels)
        read = read_parquet_cells if kind == "parquet" else read_feather_cells
        return read(stream, column_names)


def _reject(text: pd.Series, valid_mask: pd.Series, expected: str) -> NoReturn:
    invalid = text[~valid_mask]
    more = f" The same goes for {len(invalid) - 1:,} more." if len(invalid) > 1 else ""
    row, value = invalid.index[0], invalid.iloc[0][:60]
    raise ValueError(f"Row {row}, column {text.name!r}: {value!r} is not {expected}.{more}")


class _Column:
    """A column's cells, split into those that are text and those that the file had typed."""

    def __init__(self, cells: pd.Series) -> None:
        self.cells, self.in_utc, present = cells, False, cells.dropna()
        is_text = present.map(type).isin([str]) if cells.dtype.kind == "O" else present.isna()
        self.typed = present[~is_text.astype(bool)]
        self.labels = present[is_text.astype(bool)].astype("string[pyarrow]").str.strip()
        lowered = self.labels.str.lower()
        self.text = self.labels[~lowered.isin(_MISSING_VALUES)]
        is_boolean = len(self.text) and self.text.str.lower().isin(_BOOLEANS).all()
        self.digits = (
            self.text.str.lower().replace(_BOOLEANS) if is_boolean else normalize_numbers(self.text)
        )
        self.readable = {mark: match_numbers(self.digits, mark) for mark in DECIMAL_MARKS}
        self.marks = [mark for mark in DECIMAL_MARKS if self.readable[mark].all()]

    def _is_majority(self, valid_mask: pd.Series) -> bool:
        return bool(valid_mask.sum() + len(self.typed) > (~valid_mask).sum())

    def is_dates(self) -> bool:
        if len(self.typed):
            return isinstance(self.typed.iloc[0], datetime.date)
        return not self.marks and self._is_majority(match_dates(self.text))

    def is_labels(self) -> bool:
        if not len(self.text) or self._is_majority(self.readable["."] | self.readable[","]):
            return False
        return are_labels_repeated(self.text.nunique(), len(self.text))

    def as_labels(self, declared: bool) -> pd.Series:
        missing = self.labels.str.lower().isin([""] if declared else MISSING_LABELS)
        typed = self.typed.map(lambda v: f"{v:.15g}" if isinstance(v, float) else str(v))
        labels = pd.concat([self.labels[~missing].astype(object), typed.astype(object)])
        return labels.reindex(self.cells.index).astype("category")

    def _merge_typed(self, parsed: pd.Series, kinds: Any, expected: str) -> pd.Series:
        if self.typed.dtype.kind == "O":
            fits = self.typed.map(lambda value: isinstance(value, kinds)).astype(bool)
            if not fits.all():
                _reject(self.typed.map(str), fits, expected)
        parts = [part for part in (parsed, self.typed) if len(part)] or [parsed]
        return pd.concat(parts).reindex(self.cells.index)

    def as_dates(self, order: str | None) -> pd.Series:
        try:
            wall, offset = parse_dates(self.text, order)
        except AmbiguousDateError as error:
            remedy = " or ".join(f"--date-order {name}" for name in error.orders)
            location = f"Row {error.row}, column {self.cells.name!r}"
            raise ValueError(f"{location}: {error}" + f" Pass {remedy}." * bool(remedy)) from None
        if wall.isna().any():
            _reject(self.text, wall.notna(), "a date")
        if offset.notna().any() and offset.isna().any():
            _reject(self.text, offset.notna(), "in a time zone, as other rows are")
        self.in_utc = offset.notna().any()
        parsed = wall - offset if self.in_utc else wall
        return self._merge_typed(parsed, datetime.date, "a date")

    def as_numbers(self, forced: str | None, likely_marks: Sequence[str]) -> pd.Series:
        """`likely_marks` holds the marks that this file may be using, for cells such as 1,234."""
        mark = forced or max(DECIMAL_MARKS, key=lambda mark: self.readable[mark].sum())
        if not self.readable[mark].all():
            _reject(self.text, self.readable[mark], f"a number with the decimal mark {mark!r}")
        marked = self.digits.str.contains("[.,]")
        if not forced and len(self.marks) == 2 and marked.any():
            if len(likely_marks) != 1:
                row = marked.idxmax()
                raise ValueError(
                    f"Row {row}, column {self.text.name!r}: {self.text[row]!r} is ambiguous: its "
                    "mark could be decimal or separate thousands. Pass --decimal . or --decimal ,"
                )
            mark = likely_marks[0]
        parsed = parse_numbers(self.digits, mark)
        return self._merge_typed(parsed, Number, "a number")


def read_table(path: Path, column_names: Sequence[str], options: ReadOptions) -> pd.DataFrame:
    """The requested columns in the order asked for, under the names that the file gives them.

    Written times with an offset become plain times in UTC. `attrs["utc"]` names such columns.
    """
    return convert_cells(read_cells(path, column_names, options), column_names, options)


def convert_cells(cells: Cells, column_names: Sequence[str], options: ReadOptions) -> pd.DataFrame:
    table, delimiter = cells
    if table.empty:
        raise ValueError("The file has a header but no rows.")
    if table.columns.has_duplicates:
        raise ValueError(
            "The same column is named more than once among x, y and the other columns."
        )
    columns = [_Column(table[name]) for name in table]
    # A column that reads in only one way settles the mark for those that read in both.
    certain_marks = {column.marks[0] for column in columns if len(column.marks) == 1}
    commas = delimiter == ";" or any(c.marks and c.digits.str.contains(",").any() for c in columns)
    likely_marks = sorted(certain_marks) or (DECIMAL_MARKS if commas else ["."])

    def convert(name: str, column: _Column) -> pd.Series:
        declared = name in options.categorical
        if isinstance(column.cells.dtype, pd.CategoricalDtype) and name in options.may_be_labels:
            return column.cells
        if not declared and column.is_dates():
            return column.as_dates(options.date_order)
        if declared or (name in options.may_be_labels and column.is_labels()):
            return column.as_labels(declared)
        return column.as_numbers(options.decimal, likely_marks)

    table = pd.DataFrame(
        {c.cells.name: convert(name, c) for name, c in zip(column_names, columns, strict=True)}
    )
    table.attrs["utc"] = [column.cells.name for column in columns if column.in_utc]
    return table
