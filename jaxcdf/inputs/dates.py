"""Dates as text, which are split into day, time and zone, and their instants on a clock."""

import datetime
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from .columns import Column

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NTH = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"(?:\d{4}|\d\d)"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    rf"\d\d?[-/.] ?\d\d?[-/.] ?{_YEAR}",
    rf"(?:{_NTH}|\d{{4}})[-/. ]*{_MONTH}[-/, ]*{_YEAR}",
    rf"{_MONTH}[-/ ]*{_NTH}[-/, ]+{_YEAR}",
    rf"{_MONTH}[- ]\d{{4}}",
    r"\d{4}-\d\d",
)
_WRITTEN = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<day>{'|'.join(_DAYS)})"
    r"(?:[ t,:_]+(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\b\.?)?) *(?P<zone>.*))?$"
)
# A name after an offset, as in "+0200 (CEST)", only repeats it.
_OFFSET = r"^(?:z|utc?|gmt)? ?(?:([-+−])([01]?\d)(?::?([0-5]\d))?(?::00)?(?: ?[(\[]?[a-z].*)?)?$"

# pandas reads %y as a year from 1969 to 2068.
_IN_ANY_ORDER = ("%Y %m %d", "%Y %m", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%b %d %y", "%b %Y")
ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%d %b %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}


class Times(NamedTuple):
    wall: pd.Series  # as the clock showed them; NaT for a text that is no date
    offset: pd.Series  # from UTC; NaT where the text has no zone


class AmbiguousDateError(ValueError):
    """The text at `row` could mean several instants. `orders` are those that could resolve it."""

    def __init__(self, row: int, problem: str, orders: tuple[str, ...] = ()) -> None:
        super().__init__(problem)
        self.row, self.orders = row, orders


def match_dates(text: pd.Series) -> pd.Series:
    return text.str.lower().str.match(_WRITTEN)


def _map_distinct(text: pd.Series, read: Callable[[pd.Series], pd.Series]) -> pd.Series:
    codes, distinct = pd.factorize(text.fillna(""))
    return read(pd.Series(distinct, dtype=object)).take(codes).set_axis(text.index)


def _parse_formats(days: pd.Series, formats: tuple[str, ...]) -> pd.Series:
    def read(text: pd.Series) -> pd.Series:
        fields = text.str.replace(r"(?<=\d)(st|nd|rd|th)|(?<=[a-z]{3})[a-z]+", "", regex=True)
        fields = fields.str.findall(r"\d+|[a-z]+").str.join(" ")
        parsed = [
            pd.to_datetime(fields, format=f, errors="coerce").dt.as_unit("us") for f in formats
        ]
        return pd.concat(parsed, axis=1).bfill(axis=1)[0]

    return _map_distinct(days, read)


def _parse_days(days: pd.Series, order: str | None, text: pd.Series) -> pd.Series:
    """One order of day, month and year holds for the whole column."""
    unambiguous = _parse_formats(days, _IN_ANY_ORDER)
    rest = days[unambiguous.isna() & days.notna()]
    if rest.empty:
        return unambiguous
    orders = [order] if order else list(ORDERS)
    if not order and rest.str.contains("[a-z]").all():  # spreadsheets write 15-Jan-24 day first
        orders.remove("ymd")
    candidates = {name: _parse_formats(rest, ORDERS[name]) for name in orders}
    max_count = max(candidate.count() for candidate in candidates.values())
    best = {
        name: candidate for name, candidate in candidates.items() if candidate.count() == max_count
    }
    differ = pd.concat(best, axis=1).nunique(axis=1) > 1
    if list(best) == ["ymd"] and not order and not rest.str.match(r"3[2-9]|[4-9]\d|00").any():
        best, differ = candidates, best["ymd"].notna()  # a typo such as 31/02/24 must not decide it
    if differ.any():
        row = differ.idxmax()
        problem = f"{text[row]!r} is ambiguous in its order of day, month and year."
        raise AmbiguousDateError(row, problem, tuple(best))
    return unambiguous.fillna(next(iter(best.values())))


def _parse_clocks(text: pd.Series) -> pd.Series:
    text = text.replace("", "0:00").str.replace(",", ".").str.replace(r"\.(?!\d)", "", regex=True)
    moments = pd.to_datetime("1970-01-01 " + text, format="mixed", errors="coerce")
    return moments - pd.Timestamp("1970-01-01")


def _parse_offsets(zones: pd.Series) -> pd.Series:
    sign, hours, minutes = (zones.str.extract(_OFFSET)[k].fillna("0") for k in range(3))
    size = pd.to_timedelta(60 * hours.astype(int) + minutes.astype(int), unit="min")
    return size.mask(sign.isin(["-", "−"]), -size).where(zones != "")


def parse_dates(text: pd.Series, order: str | None = None) -> Times:
    if text.empty:
        return Times(text.astype("datetime64[us]"), text.astype("timedelta64[us]"))
    parts = text.astype(object).str.lower().str.extract(_WRITTEN)
    zones = parts.zone.fillna("").astype(object)
    if not (known := _map_distinct(zones, lambda zone: zone.str.match(_OFFSET))).all():
        row = known.idxmin()
        problem = f"{text[row]!r} ends in {zones[row].upper()!r}, which does not fix a time zone."
        raise AmbiguousDateError(row, f"{problem} Write an offset such as +02:00 or UTC-5 instead.")
    wall = _parse_days(parts.day, order, text) + _map_distinct(parts.clock, _parse_clocks)
    return Times(wall, _map_distinct(zones, _parse_offsets))


def _parse_text(column: Column, argument: str) -> Times:
    values = column.values[~column.missing]
    if not all(isinstance(value, str | datetime.date | np.datetime64) for value in values):
        raise ValueError(f"{argument} must hold dates, such as '2026-04-03'")
    text = pd.Series(values, dtype=object).map(str).str.strip()
    # NumPy writes a year, or a time to the hour, in these short forms.
    text = text.str.replace(r"^(\d{4})$", r"\1-01", regex=True)
    text = text.str.replace(r"(T\d\d)$", r"\1:00", regex=True)
    try:
        times = parse_dates(text)
    except AmbiguousDateError as error:
        remedy = " Write it as '2026-04-03'." if error.orders else ""
        raise ValueError(f"{argument}: {error}{remedy}") from None
    if (invalid := times.wall.isna() & ~text.isin(["NaT", ""])).any():
        raise ValueError(
            f"{argument} must hold dates, such as '2026-04-03'; got {text[invalid.idxmax()]!r}"
        )
    return times


def _localize(wall: pd.Series, zone: datetime.tzinfo | None, argument: str) -> pd.Series:
    local = wall.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if (ambiguous := local.isna() & wall.notna()).any():
        raise ValueError(
            f"{argument}: {wall[ambiguous.idxmax()]} falls in a clock change in {zone}, which "
            "skips or repeats it. Add its offset from UTC, as in '2026-11-01 01:30-05:00'."
        )
    return local.dt.tz_convert(None)


def to_instants(column: Column, zone: datetime.tzinfo | None, argument: str) -> np.ndarray:
    """The column's times in UTC if the data have a `zone`, and otherwise as written."""
    if column.values.dtype.kind == "O":
        wall, offset = _parse_text(column, argument)
    else:
        wall = pd.Series(column.values[~column.missing])
        offset = (wall - wall).where(np.full(len(wall), bool(column.timezone)))
    zoned = offset.notna()
    if zone:
        wall = (wall - offset).fillna(_localize(wall.mask(zoned), zone, argument))
    elif zoned.any():
        raise ValueError(
            f"{argument} has a time zone, but the data have none. Drop it, or give them one."
        )
    times = np.full(column.values.shape, "NaT", wall.dtype)
    times[~column.missing] = wall.to_numpy()
    return times
