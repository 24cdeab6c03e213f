"""The cells of a text file: finding its header and delimiter, and reading the rows below."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from .containers import MAX_BYTES, make_format_error
from .headers import (
    MAX_HEADER_ROW,
    Cells,
    Row,
    check_file_rows,
    collect_cells,
    has_columns,
    make_header_error,
)
from .spaced import are_row_names, contains_names, could_be_row, read_spaced_table, split_words

_DELIMITERS = ",;\t|"
# Other single-byte code pages cannot be told from Windows-1252, and need --encoding.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_COMMENT = re.compile(r"\s*(#+|%+|//)(?![A-Z/0-9]+[!?]|N/A)")  # but no spreadsheet's error
_RULE = re.compile(r"[-_=+|:\s]*[-_=]{3}[-_=+|:\s]*")
_NUMBERS = re.compile(r"(?:[-+.,;|\s\d]|(?<=[\d.])e|nan?|inf)*+", re.I)


class _Header(NamedTuple):
    start: int  # its line, from zero
    delimiter: str  # a space for any run of blanks
    mark: str  # the comment mark to take off the line, if any


def _decode(data: bytes, encoding: str | None) -> str:
    from charset_normalizer import from_bytes

    try:
        # The threshold is for prose; a table of numbers must not be rejected as noise.
        text = (
            data.decode(encoding)
            if encoding
            else from_bytes(data, cp_isolation=_ENCODINGS, threshold=10).best()
        )
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"The file cannot be read with --encoding {encoding}: {error}") from None
    if data and (text is None or re.search("[\0-\x08]", str(text)[:4096])):
        raise make_format_error("binary, or text that needs --encoding")
    return str(text or "").removeprefix("\ufeff")


@contextlib.contextmanager
def _allow_long_fields() -> Iterator[None]:
    before = csv.field_size_limit(MAX_BYTES - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _read_records(lines: list[str], header: _Header, strict: bool = True) -> Iterator[Row]:
    """The header's cells and then each row's, without comments."""
    start, delimiter, mark = header
    first = lines[start].replace(mark, "", 1).lstrip(" ")
    source = itertools.chain([first], itertools.islice(lines, start + 1, None))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_count = 0
    try:
        for row in reader:
            if not line_count or not _is_comment(
                lines[start + line_count], mark, fits=len(row) > 1
            ):
                yield start + reader.line_num, row
            line_count = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Row {start + line_count + 1} has a stray or open quote ({error})."
        ) from None


def _is_comment(line: str, mark: str, fits: bool) -> bool:
    """Whether a line below the header is a rule or a comment. A label may start with # too."""
    if line.lstrip()[:1] not in "#%/-_=+|:":
        return False
    match = _COMMENT.match(line)
    return bool(_RULE.fullmatch(line) or (match and (match[1] == mark or not fits)))


def _read_delimited(lines: list[str], header: _Header, column_names: Sequence[str]) -> pd.DataFrame:
    def widths() -> set[int]:
        records = itertools.islice(_read_records(lines, header), 1, None)
        return {len(row) for _, row in records if row}

    rows = _read_records(lines, header)
    names = list(next(rows)[1])
    ahead = list(itertools.islice(rows, 1))
    width = len(ahead[0][1]) if ahead else 0
    if width == len(names) + 1 and widths() == {width}:
        starts = [line.split(header.delimiter)[0] for line in lines[header.start + 1 :]]
        if are_row_names([start for start in starts if start.strip()]):
            names.insert(0, "")
    elif header.mark and not names[0] and max(widths(), default=0) < len(names):
        del names[0]  # the delimiter followed the mark
    # Tabs that only pad the header would shift the cells of any row with fewer of them.
    padded = header.delimiter == "\t" and re.search(r"\S\t\t+\S", lines[header.start])

    def check_width(number: int, row: Sequence[str]) -> Row:
        beyond = len(row) > len(names) and any(cell.strip() for cell in row[len(names) :])
        if beyond or (padded and 1 < len(row) < len(names)):
            raise ValueError(
                f"Row {number} has {len(row)} cells, but the header has {len(names)}. Put one "
                "delimiter between cells, and quotes around a number or text that holds it."
            )
        return number, row

    checked_rows = itertools.starmap(check_width, itertools.chain(ahead, rows))
    return collect_cells(names, column_names, checked_rows)


def _read_table(lines: list[str], header: _Header, column_names: Sequence[str]) -> pd.DataFrame:
    if header.delimiter != " ":
        return _read_delimited(lines, header, column_names)
    names = lines[header.start].replace(header.mark, " " * len(header.mark), 1)
    width = len(split_words(names))
    body = {
        number: line
        for number, line in enumerate(lines[header.start + 1 :], header.start + 2)
        if line.strip()
        and not (
            _is_comment(line, header.mark, fits=False)
            and _is_comment(line, header.mark, fits=could_be_row(line, width))
        )
    }
    return read_spaced_table(names, body, column_names)


def _split_header(head: list[str], header: _Header) -> Sequence[str]:
    if header.delimiter == " ":
        return split_words(head[header.start].replace(header.mark, "", 1))
    return next(_read_records(head, header, strict=False))[1]


def _list_dialects(head: list[str], start: int) -> list[_Header]:
    marks = [match[1], ""] if (match := _COMMENT.match(head[start])) else [""]
    return [_Header(start, delimiter, mark) for delimiter in f"{_DELIMITERS} " for mark in marks]


def _find_header_candidates(head: list[str], column_names: Sequence[str]) -> list[_Header]:
    """The lines that could be the header, down to the first row of numbers below one."""
    headers: list[_Header] = []
    for start, line in enumerate(head):
        if headers and (
            start > headers[-1].start + 5 or (line.strip() and _NUMBERS.fullmatch(line))
        ):
            break
        headers += [
            dialect
            for dialect in _list_dialects(head, start)
            if has_columns(_split_header(head, dialect), column_names)
            or (
                dialect.delimiter == " "
                and contains_names(line.replace(dialect.mark, "", 1), column_names)
            )
        ]
    return headers


def _read_headerless(lines: list[str], column_names: Sequence[str]) -> Cells | None:
    """A file of numbers without a header, as NumPy and MATLAB write it, under R's names V1, V2."""
    rows = (k for k, line in enumerate(lines) if line.strip() and not _COMMENT.match(line))
    start = next(rows, None)
    if start is None or not _NUMBERS.fullmatch(lines[start]):
        return None
    line = lines[start].strip()
    spaces = " " if re.search(r"[^,;|\s] +[^,;|\s]", line) else ","
    delimiter = next((mark for mark in ";\t|" if mark in line), spaces)
    names = [f"V{k + 1}" for k, _ in enumerate(line.split(delimiter.strip(" ") or None))]
    if not has_columns(names, column_names):
        raise ValueError(f"The file has no header row, so its columns are V1 to {names[-1]}.")
    named = [*lines[:start], delimiter.join(names) + "\n", *lines[start:]]
    table = _read_table(named, _Header(start, delimiter, "#"), column_names)
    return Cells(table.set_axis(table.index - 1), delimiter)


@_allow_long_fields()
def read_text_cells(data: bytes, column_names: Sequence[str], encoding: str | None) -> Cells:
    check_file_rows(data.count(b"\n") - MAX_HEADER_ROW)
    lines = list(io.StringIO(_decode(data, encoding), newline=None))
    head = lines[:MAX_HEADER_ROW]
    if not (candidates := _find_header_candidates(head, column_names)):
        dialects = (d for start in range(len(head)) for d in _list_dialects(head, start))
        rows = (_split_header(head, d) for d in dialects if d.delimiter != " " or _is_spaced(head))
        if cells := _read_headerless(lines, column_names):
            return cells
        raise make_header_error(rows, column_names)

    # A title or a comment can hold the names too, so only a header that the rows fit will do.
    tables: dict[_Header, pd.DataFrame] = {}
    errors = []
    for header in sorted(candidates, key=lambda dialect: _rank_header(head, dialect)):
        if tables and _rank_header(head, header) > _rank_header(head, min(tables)):
            break
        if any(header.start == other.start and len(table) for other, table in tables.items()):
            continue
        try:
            tables[header] = _read_table(lines, header, column_names)
        except ValueError as error:
            if header.delimiter != " " and not _COMMENT.match(head[header.start]):
                raise
            errors.append(error)
    if not tables:
        raise errors[-1] if _is_spaced(head) else errors[0]
    # Where every row starts with the mark too, it is part of a name and of labels.
    header, table = min(tables.items(), key=lambda item: item[1].empty)
    for other, other_table in tables.items():
        if other.start != header.start and not other_table.equals(table):
            raise ValueError(
                f"Rows {header.start + 1} and {other.start + 1} could both be the header."
            )
    return Cells(table, header.delimiter)


def _get_middle_row(head: list[str]) -> str:
    rows = [line for line in head if line.strip() and not _COMMENT.match(line)]
    return rows[len(rows) // 2] if rows else ""


def _is_spaced(head: list[str]) -> bool:
    return not set(_DELIMITERS) & set(_get_middle_row(head))


def _rank_header(head: list[str], header: _Header) -> tuple[bool, bool, bool]:
    """Best is a delimiter that the rows use too, on a line that is no comment."""
    is_space = header.delimiter == " "
    unused = not is_space and header.delimiter not in _get_middle_row(head)
    return unused, is_space, bool(_COMMENT.match(head[header.start]))
