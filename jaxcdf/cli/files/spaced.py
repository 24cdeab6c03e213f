"""Tables whose cells are set apart by spaces, which names and cells may hold too.

Each way of splitting the lines counts only if every row then fits the header. If none does, or if
two disagree, the file is refused: a cell is never shifted or made up.
"""

import bisect
import re
from collections.abc import Iterator, Sequence

import pandas as pd

from .headers import collect_cells, has_columns, make_header_error, normalize_name

_QUOTED = r'"(?:[^"\\]|\\.|"")*"(?!\S)'
_WORD = re.compile(rf"{_QUOTED}|\S+")
_WORD_OR_TIME = re.compile(rf"{_QUOTED}|\d{{4}}-\d\d-\d\d \d\d:\S+|\S+")  # R leaves times unquoted
Split = list[list[str]]  # the header's cells, then each row's


def _unquote(word: str) -> str:
    return re.sub(r'[\\"]"', '"', word[1:-1]) if word[:1] == word[1:][-1:] == '"' else word


def split_words(line: str) -> list[str]:
    return list(map(_unquote, _WORD.findall(line)))


def contains_names(line: str, column_names: Sequence[str]) -> bool:
    """Whether each name stands in the line between blanks, though it may be of several words."""
    text = f" {normalize_name(' '.join(split_words(line))).casefold()} "
    return all(f" {normalize_name(name).casefold()} " in text for name in column_names)


def could_be_row(line: str, width: int) -> bool:
    """Whether a line that starts with a comment mark could instead start with a label like #7."""
    cells = split_words(line)
    return len(cells) == width and bool(cells[0].strip("#%/"))


def are_row_names(cells: Sequence[str]) -> bool:
    """Whether first cells that the header does not name are R's or pandas' names for the rows."""
    counted = any(list(cells) == list(map(str, range(k, k + len(cells)))) for k in (0, 1))
    quoted = all(cell.startswith('"') for cell in cells) and len(set(cells)) == len(cells)
    return len(cells) > 1 and (counted or quoted)


def _split_by_words(lines: list[str]) -> Split | None:
    names = _WORD.findall(lines[0])
    for word in (_WORD, _WORD_OR_TIME):
        rows = [word.findall(line) for line in lines[1:]]
        if all(len(row) == len(names) for row in rows):
            return [names, *rows]

    def has_phrase(row: list[str]) -> bool:  # its second word could be the extra cell
        return bool(re.search(r"(?:^|\0)[^\W\d][^\0]*\0[^\W\d]", "\0".join(row[1:])))

    unnamed = all(len(row) == len(names) + 1 for row in rows) and not all(map(has_phrase, rows))
    return [["", *names], *rows] if unnamed and are_row_names([row[0] for row in rows]) else None


def _split_by_single_spaces(lines: list[str]) -> Split | None:
    """As a CSV writer makes it with a space for the comma, where a blank cell leaves two spaces."""
    cell = re.compile(rf"(?:^| )({_QUOTED}|\S*)")
    # A space in front lets an empty first cell match like any other.
    names, *rows = (cell.findall(" " + line.rstrip("\n"))[1:] for line in lines)
    fits = all(names[1:]) and all(len(row) == len(names) for row in rows)
    return [names, *rows] if fits else None


def _split_by_alignment(lines: list[str]) -> Split | None:
    """Columns are the stretches between gaps that run down the whole table."""
    if any("\t" in line for line in lines) or not any("  " in line for line in lines):
        return None
    in_header = {word.span() for word in _WORD.finditer(lines[0])}
    in_rows = {word.span() for line in lines[1:] for word in _WORD.finditer(line)}
    spans: list[list[int]] = []
    for start, end in sorted(in_header | in_rows):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    starts = [start for start, _ in spans]
    named, filled = ({bisect.bisect(starts, s) - 1 for s, _ in w} for w in (in_header, in_rows))

    columns: list[list[int]] = []
    for k, (start, end) in enumerate(spans):
        adjoins = k > 0 and start - spans[k - 1][1] == 1
        # One word of a longer name or text joins the column that it is one space away from.
        lone_before = adjoins and k - 1 not in filled and columns[-1][0] == starts[k - 1]
        if lone_before or (adjoins and not (k in named and k in filled) and k - 1 in named):
            columns[-1][1] = end
        elif k and k not in named and not (adjoins and len(columns) == 1):
            return None
        elif k and k not in named:
            columns[-1][1] = end
        else:
            columns.append([start, end])
    split = [[line[start:end].strip() for start, end in columns] for line in lines]
    two_numbers = re.compile(r"[-+.\d]\S* +[-+.\d][^\s:]*(?: |$)")
    merged = any(two_numbers.match(cell) for row in split[1:] for cell in row)
    return None if merged or any("  " in name for name in split[0]) else split


def _list_splits(lines: list[str]) -> Iterator[Split]:
    splitters = (_split_by_words, _split_by_single_spaces, _split_by_alignment)
    return filter(None, (split(lines) for split in splitters))


def read_spaced_table(
    header: str, body: dict[int, str], column_names: Sequence[str]
) -> pd.DataFrame:
    """The requested cells under the line `header`. `body` maps row numbers to lines."""
    tables, others = [], []
    for names, *rows in _list_splits([header, *body.values()]):
        others.append(names := list(map(_unquote, names)))
        if has_columns(names, column_names):
            cells = collect_cells(names, column_names, zip(body, rows, strict=True))
            tables.append(cells.map(_unquote).astype(object))
    if tables and all(other.equals(tables[0]) for other in tables):
        return tables[0]
    if others and not tables:
        raise make_header_error(others, column_names)
    width = len(split_words(header))
    problem = next(
        (
            f"Row {number} has {count} cells between spaces, but the header has {width} words."
            for number, line in body.items()
            if (count := len(split_words(line))) != width
        ),
        "The header's words do not stand above the cells that they would name.",
    )
    raise ValueError(
        f"{problem} Write NA in blank cells and quote text of several words, or use commas."
    )
