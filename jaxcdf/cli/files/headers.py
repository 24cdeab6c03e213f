"""Finding the requested columns among a file's names, and collecting their cells."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from jaxcdf.core.validation import suggest_choice
from jaxcdf.diagnostics import JaxcdfWarning, warn
from jaxcdf.frontend.execution import MAX_ROWS

MAX_HEADER_ROW = 200  # rows
_TOTAL = re.compile(r"(?:(?:grand )?totals?|sum|mean|average) ?:?", re.I)
_MAX_TOTALS = 2
Row = tuple[int, Sequence[Any]]  # the number that users see, and the cells


class Cells(NamedTuple):
    table: pd.DataFrame  # the requested columns, under the file's names, indexed by row number
    delimiter: str | None = None


class EveryColumn(list[str]):
    """Names that identify the header of a table, all of whose columns are requested."""


def normalize_name(name: object) -> str:
    text = f"{name:.15g}" if isinstance(name, float) else str(name)
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def _match_names(header: Sequence[object], column_names: Sequence[str]) -> list[list[int]]:
    """Where the row holds each requested name. An exact match beats one in another letter case."""
    names = [normalize_name(cell) for cell in header]
    return [
        [k for k, cell in enumerate(names) if cell == name]
        or [k for k, cell in enumerate(names) if cell.casefold() == name.casefold()]
        for name in map(normalize_name, column_names)
    ]


def has_columns(header: Sequence[object], column_names: Sequence[str]) -> bool:
    return all(_match_names(header, column_names))


def make_header_error(rows: Iterable[Sequence[object]], column_names: Sequence[str]) -> ValueError:
    """The error for rows of which none holds every name, worded from the likeliest header."""

    def score_row(row: Sequence[object]) -> tuple[int, int]:
        words = sum(normalize_name(cell).lstrip("#%_ ")[:1].isalpha() for cell in row)
        return sum(map(bool, _match_names(row, column_names))), words

    closest = max(rows, key=score_row, default=())
    if score_row(closest) == (0, 0):
        return ValueError("The file has no header row that names its columns.")
    missing = column_names[_match_names(closest, column_names).index([])]
    hint = suggest_choice(missing, map(normalize_name, closest))
    return ValueError(f"No column is named {missing!r}. {hint}")


def find_columns(header: Sequence[object], column_names: Sequence[str]) -> list[int]:
    if not has_columns(header, column_names):
        raise make_header_error([header], column_names)
    matches = _match_names(header, column_names)
    if duplicates := [
        name for name, indices in zip(column_names, matches, strict=True) if indices[1:]
    ]:
        raise ValueError(f"More than one column is named {duplicates[0]!r}. Rename one.")
    if isinstance(column_names, EveryColumn):
        return list(range(len(header)))
    return [indices[0] for indices in matches]


def check_file_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"The file has more than the limit of {MAX_ROWS:,} rows.")


def _get_first_text(row: Sequence[object]) -> str:
    return next((text for cell in row if (text := str(cell).strip())), "")


def collect_cells(
    header: Sequence[object], column_names: Sequence[str], rows: Iterable[Row]
) -> pd.DataFrame:
    """The requested cells, without blank rows or final totals. Cells past a row's end are empty."""
    cells: list[list[object]] = []
    indices, numbers, totals = find_columns(header, column_names), [], []
    for number, row in rows:
        if label := _get_first_text(row):
            totals += [len(cells)] if label[0].isalpha() and _TOTAL.fullmatch(label) else []
            numbers.append(number)
            cells.append([row[k] if k < len(row) else "" for k in indices])
    # Where such words label rows higher up too, they are data.
    if totals and len(cells) - len(totals) == totals[0] > _MAX_TOTALS >= len(totals):
        warn(f"Skipped the totals from row {numbers[totals[0]]} on.", JaxcdfWarning)
        del numbers[totals[0] :], cells[totals[0] :]
    return pd.DataFrame(cells, numbers, [normalize_name(header[k]) for k in indices], object)
