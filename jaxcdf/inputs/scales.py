"""One column's map between the user's units and the well-scaled floats that the core sees."""

import dataclasses
import datetime

import numpy as np

from jaxcdf.core.validation import get_narrowest_float, read_periods, suggest_choice
from jaxcdf.diagnostics import UnseenLevelWarning, warn, warning_filter_lock

from .columns import Column, ColumnLike, read_column

MAX_CATEGORIES, UNSEEN_CODE = 1000, -1
_MAX_UNCHECKED_LABELS = 10  # up to this many distinct texts are categories, whatever they look like
_SECOND = np.timedelta64(1, "s")


@dataclasses.dataclass(frozen=True)
class Continuous:
    """encoded = (value - origin) / scale. The scale is a power of two, so nothing is rounded."""

    name: str
    origin: ColumnLike = 0
    scale: float = 1.0
    timezone: datetime.tzinfo | None = None
    precision: np.dtype = np.dtype(float)  # of the values as given  # noqa: RUF009
    period: float = 0.0  # in the units of x, or in seconds; zero if it is not circular
    kind = "continuous"

    @classmethod
    def from_column(cls, column: Column, mask: np.ndarray, argument: str) -> "Continuous":
        values, origin = column.values[mask], 0
        if values.dtype.kind in "mM":
            origin = _to_fixed_units(values).min()
        elif values.dtype.kind in "iu" and max(abs(int(values.min())), int(values.max())) > 2**53:
            origin = int(float(values.min())) if values.max() < 2**63 else 0
        axis = cls(
            column.name or argument, origin, 1.0, column.timezone, get_narrowest_float(values.dtype)
        )
        unscaled = axis.encode(column, argument)[mask]
        if np.isinf(unscaled).any():
            raise ValueError(
                f"{argument} is infinite at position {np.flatnonzero(mask)[np.isinf(unscaled)][0]}"
            )
        distinct = np.unique(unscaled[:: len(unscaled) // 1000 + 1])
        typical = np.median(np.abs(distinct - distinct[len(distinct) // 2]))
        return dataclasses.replace(axis, scale=2.0 ** int(np.frexp(typical)[1]))

    @property
    def is_temporal(self) -> bool:
        return isinstance(self.origin, np.datetime64 | np.timedelta64)

    def encode(self, column: Column, argument: str) -> np.ndarray:
        values = column.values
        if self.is_temporal:
            shifted = (self._read_times(column, argument) - self.origin) / _SECOND
        elif values.dtype.kind not in "fViub" or column.levels is not None:
            raise ValueError(f"{argument} must hold numbers; got {_describe_first_invalid(column)}")
        elif values.dtype.kind in "iu" and self.origin:
            shifted = values.astype(np.int64) - self.origin
        else:
            shifted = values.astype(float) - float(self.origin)
        return np.where(column.missing, np.nan, shifted / self.scale)

    def _read_times(self, column: Column, argument: str) -> np.ndarray:
        values, kind = column.values, self.origin.dtype.kind
        if column.missing.all():
            return np.full(values.shape, self.origin)
        if values.dtype.kind not in ("MO" if kind == "M" else "m"):
            raise ValueError(f"{argument} must hold dates or durations, as {self.name!r} does")
        if values.dtype.kind == "O" or bool(self.timezone) != bool(column.timezone):
            from .dates import to_instants  # deferred: it imports pandas

            with warning_filter_lock:
                values = to_instants(column, self.timezone, argument)
        return _to_fixed_units(values)

    def decode(self, encoded_values: np.ndarray) -> np.ndarray:
        if not self.is_temporal:
            return np.asarray(encoded_values, float) * self.scale + float(self.origin)
        times = self.origin + self.decode_length(encoded_values)
        if not self.timezone:
            return times
        import pandas as pd

        return np.asarray(pd.DatetimeIndex(times, tz="UTC").tz_convert(self.timezone), object)

    def decode_length(self, encoded_values: np.ndarray) -> np.ndarray:
        length = np.asarray(encoded_values, float) * self.scale
        if not self.is_temporal:
            return length
        if np.isinf(length).any():  # a column that was smoothed away
            return length
        unit, per_second = ("ns", 1e9) if np.abs(length).max() < 1e7 else ("us", 1e6)
        return np.round(length * per_second).astype(np.int64).astype(f"timedelta64[{unit}]")

    def encode_length(self, length: ColumnLike, argument: str) -> np.ndarray:
        column = read_column(length, argument)
        if not self.is_temporal or (
            column.values.dtype.kind == "f" and np.isinf(column.values).all()
        ):
            column = column._replace(values=column.to_decimals())
            return Continuous(self.name, 0, self.scale).encode(column, argument)
        if column.values.dtype.kind != "m":
            raise ValueError(
                f"{argument} must be a duration, such as numpy.timedelta64(30, 'D'), "
                f"because {self.name!r} holds times"
            )
        return column.values / _SECOND / self.scale

    def with_period(self, period: ColumnLike) -> "Continuous":
        """For dates and durations, a number is a count of days."""
        is_days = self.is_temporal and read_column(period, "period").values.dtype.kind != "m"
        axis = (
            Continuous(self.name, 0, 1 / 86400) if is_days else dataclasses.replace(self, scale=1.0)
        )
        (length,) = read_periods([axis.encode_length(period, "period")], (self.kind,))
        return dataclasses.replace(self, period=length)


def _to_fixed_units(times: np.ndarray) -> np.ndarray:
    return times.astype(np.promote_types(times.dtype, f"{times.dtype.kind}8[s]"))


def are_labels_repeated(label_count: int, row_count: int) -> bool:
    """Return False for text that is nearly unique per row, such as "1.2 kg" or an identifier."""
    return label_count <= max(_MAX_UNCHECKED_LABELS, row_count / 2)


def _looks_numeric(value: ColumnLike) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _describe_first_invalid(column: Column) -> str:
    if column.values.dtype.kind != "O" or column.levels is not None:
        return "categories" if column.levels is not None else str(column.values.dtype)
    values = column.values.ravel()
    present = np.flatnonzero(~column.missing.ravel())
    if all(isinstance(values[row], datetime.date | np.datetime64) for row in present):
        return "times of which only some have a time zone"
    invalid = next((row for row in present if not _looks_numeric(values[row])), present[0])
    return f"{values[invalid]!r} at position {invalid}"


@dataclasses.dataclass(frozen=True)
class Categorical:
    """encoded = the index among the levels. A bandwidth is the weight of another level."""

    name: str
    levels: tuple[object, ...]
    seen: frozenset[object]
    kind: str

    @classmethod
    def from_column(cls, column: Column, mask: np.ndarray, argument: str) -> "Categorical":
        name, seen = column.name or argument, frozenset(column.to_labels()[mask])
        text = column.levels is None and column.values.dtype.kind == "O"
        if (
            text
            and len(seen) > _MAX_UNCHECKED_LABELS
            and sum(map(_looks_numeric, seen)) > len(seen) / 2
        ):
            raise ValueError(
                f"{argument} holds numbers as text, such as {_describe_first_invalid(column)}. "
                "Convert it to numbers, or to a categorical type."
            )
        if text and seen and all(isinstance(label, datetime.datetime) for label in seen):
            raise ValueError(f"{argument} holds {_describe_first_invalid(column)}")
        if len(seen) > MAX_CATEGORIES:
            raise ValueError(
                f"{argument} has {len(seen):,} categories; the limit is {MAX_CATEGORIES:,}"
            )
        levels = column.levels or tuple(sorted(seen, key=str))
        if column.ordered:  # a level that no row has still counts as a step
            return cls(name, levels, seen, "ordered")
        return cls(name, tuple(level for level in levels if level in seen), seen, "unordered")

    def encode(self, column: Column, argument: str, accepts_unseen: bool = False) -> np.ndarray:
        """An unseen label is -1. Among ordered ones it is its declared rank, or else missing."""
        codes = {v: code for code, v in enumerate(self.levels) if accepts_unseen or v in self.seen}
        labels, encoded = column.to_labels()[~column.missing], np.full(column.values.shape, np.nan)
        default = UNSEEN_CODE if self.kind == "unordered" else np.nan
        encoded[~column.missing] = [codes.get(label, default) for label in labels]
        if unseen := [label for label in dict.fromkeys(labels) if label not in codes]:
            problem = f"{argument}: the data have no category {unseen[0]!r} in {self.name!r}."
            hint = suggest_choice(unseen[0], codes)
            if not accepts_unseen:
                raise ValueError(f"{problem} {hint}")
            warn(f"{problem} It is predicted as a new level. {hint}", UnseenLevelWarning)
        return encoded

    def decode(self, encoded_values: np.ndarray) -> np.ndarray:
        codes = np.nan_to_num(encoded_values, nan=len(self.levels)).astype(int)
        return np.array([*self.levels, None], object)[codes]

    def decode_length(self, encoded_values: np.ndarray) -> np.ndarray:
        return np.asarray(encoded_values)

    def encode_length(self, length: ColumnLike, argument: str) -> np.ndarray:
        return Continuous(self.name).encode_length(length, argument)


Scale = Continuous | Categorical
