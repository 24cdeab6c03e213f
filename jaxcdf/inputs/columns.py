"""Whatever a user holds a column in, as one NumPy array of our own and a mask of missing values."""

import datetime
import decimal
import numbers
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxcdf.core.numerics.backend import is_traced
from jaxcdf.core.validation import suggest_choice

_BUILTIN_TYPES = (np.ndarray, list, tuple, range, numbers.Number, np.generic, str)


# Containers come from too many libraries, some of them optional, for a union to list them.
ColumnLike: TypeAlias = Any  # numbers, labels or times in any container, or a column's name
Table: TypeAlias = Any  # a data frame, a record array or a mapping of columns


class Column(NamedTuple):
    values: np.ndarray  # floats as wide as given, integers, booleans, times, or objects (labels)
    missing: np.ndarray
    name: str | None = None
    levels: tuple[Hashable, ...] | None = None  # of a declared categorical
    ordered: bool = False
    timezone: datetime.tzinfo | None = None  # if set, the values are in UTC

    def to_decimals(self) -> np.ndarray:
        """The values, with a narrow float read as the decimal that it prints as."""
        narrow = self.values.dtype in (np.float16, np.float32)
        return self.values.astype(str).astype(float) if narrow else self.values

    def to_labels(self) -> np.ndarray:
        """The values as objects that are equal whichever container they came in."""
        kind = self.values.dtype.kind
        values = self.values.astype(f"{kind}8[us]") if kind in "mM" else self.to_decimals()
        return values.astype("O")


def get_column_names(table: Table) -> list[Hashable] | None:
    """The names in a data frame, a record array or a mapping of columns; None for anything else."""
    if isinstance(table, Mapping):
        return list(table)
    if isinstance(table, np.ndarray):
        return None if table.dtype.names is None else list(table.dtype.names)
    names = getattr(table, "column_names", None)
    names = names if isinstance(names, list) else getattr(table, "columns", None)
    return None if names is None or (hasattr(table, "dtype") and table.ndim == 1) else list(names)


def select_column(table: Table, name: Hashable, argument: str) -> Column:
    names = get_column_names(table)
    if names is None:
        raise ValueError(f"{argument}={name!r} names a column, so data= must be a data frame")
    if name not in names:
        raise ValueError(f"{argument}: no column is named {name!r}. {suggest_choice(name, names)}")
    if names.count(name) > 1:
        raise ValueError(f"{argument}: more than one column is named {name!r}")
    return read_column(table[name], argument)._replace(name=str(name))


def read_column(source: ColumnLike, argument: str) -> Column:
    """`source` in any shape; `argument` is what errors call it."""
    if not isinstance(source, _BUILTIN_TYPES) and is_traced(source):
        raise ValueError(f"{argument} is traced. Under jit, vmap or grad, use jaxcdf.core.")
    if (series := _as_series(source)) is not None:
        return _from_series(series, argument)
    masked = np.ma.getmaskarray(source) if isinstance(source, np.ma.MaskedArray) else False
    try:
        values = np.asarray(source)
    except ValueError:
        raise ValueError(f"{argument} has rows of different lengths") from None
    if values.dtype.kind in "OUST":
        column = _from_objects(np.asarray(source, object))
    elif values.dtype.kind == "c":
        raise ValueError(f"{argument} holds complex numbers")
    else:
        column = Column(values.copy(), np.isnan(values))
    return column._replace(missing=column.missing | masked)


def _as_series(source: ColumnLike) -> ColumnLike:
    """A column of pandas, polars or Arrow as a pandas series; None for anything else."""
    if isinstance(source, _BUILTIN_TYPES) or type(source).__module__.startswith("jax"):
        return None
    import pandas as pd  # deferred: plain arrays never need it

    name = getattr(source, "name", None)
    polars, arrow = map(sys.modules.get, ("polars", "pyarrow"))
    if polars and isinstance(source, polars.Series):
        if source.dtype not in (polars.Categorical, polars.Enum):
            return _from_arrow(source.to_arrow()).rename(name)
        # A categorical's own order is shared with unrelated columns, and means nothing.
        levels = list(source.dtype.categories) if source.dtype == polars.Enum else None
        labels = source.cast(polars.String).to_pandas()
        return labels.astype(pd.CategoricalDtype(levels, ordered=levels is not None))
    if arrow and isinstance(source, arrow.Array | arrow.ChunkedArray):
        return _from_arrow(source)
    if hasattr(source, "to_pandas") and getattr(source, "ndim", 0) == 1:  # such as cuDF's
        source = source.to_pandas()
    if not isinstance(source, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return None
    if isinstance(source.dtype, pd.ArrowDtype):
        return _from_arrow(pd.array(source).__arrow_array__()).rename(name)
    return pd.Series(source)


def _from_arrow(array: ColumnLike) -> ColumnLike:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc

    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    if pa.types.is_run_end_encoded(array.type):
        return _from_arrow(pc.run_end_decode(array))
    if pa.types.is_dictionary(array.type) and chunks:
        # Arrow's own conversion refuses a dictionary of views, or one with a null or a repeat.
        dictionaries = [_from_arrow(chunk.dictionary) for chunk in chunks]
        levels = pd.concat(dictionaries).dropna().drop_duplicates()
        codes = [
            np.r_[pd.Index(levels).get_indexer(dictionary), -1][
                chunk.indices.cast("int64").fill_null(-1)
            ]
            for dictionary, chunk in zip(dictionaries, chunks, strict=True)
        ]
        return pd.Series(
            pd.Categorical.from_codes(np.concatenate(codes), levels, array.type.ordered)
        )
    if pa.types.is_string_view(array.type):
        return pd.Series(array.to_pylist(), dtype=object)
    return array.to_pandas(integer_object_nulls=True)


def _scatter(present: np.ndarray, missing: np.ndarray) -> np.ndarray:
    values = np.zeros(missing.shape, present.dtype)
    values[~missing] = present
    return values


def _from_series(series: ColumnLike, argument: str) -> Column:
    name = None if series.name in (None, "") else str(series.name)
    if series.dtype == "category":
        levels, codes = read_column(series.cat.categories, argument), series.cat.codes.to_numpy()
        values = _scatter(levels.values[codes[codes >= 0]], codes < 0)
        ordered = bool(series.cat.ordered)
        return Column(values, codes < 0, name, tuple(levels.to_labels()), ordered, levels.timezone)
    null, zone = series.isna().to_numpy(), getattr(series.dtype, "tz", None)
    present = series[~null] if null.any() else series
    present = present.dt.tz_convert(None) if zone else present
    inner = read_column(present.to_numpy(getattr(present.dtype, "numpy_dtype", None)), argument)
    values, missing = _scatter(inner.values, null), null | _scatter(inner.missing, null)
    return Column(values, missing, name, timezone=zone or inner.timezone)


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _from_objects(objects: np.ndarray) -> Column:
    missing = np.array([_is_missing(value) for value in objects.flat], bool).reshape(objects.shape)
    present, zone = objects[~missing], None
    types = set(map(type, present))

    def has_only_types(*kinds: type) -> bool:
        return all(issubclass(kind, kinds) for kind in types)

    if len(present) and has_only_types(datetime.timedelta, np.timedelta64):
        present = np.array([v.asm8 if hasattr(v, "asm8") else np.timedelta64(v) for v in present])
    elif len(present) and has_only_types(bool, np.bool_):
        present = present.astype(bool)
    elif has_only_types(numbers.Integral) and all(abs(value) < 2**63 for value in present):
        present = present.astype(np.int64)
    elif has_only_types(numbers.Real, decimal.Decimal):
        present = present.astype(types.pop() if types in ({np.float32}, {np.float16}) else float)
    elif has_only_types(datetime.date, np.datetime64):
        zones = {str(zone): zone for zone in (getattr(v, "tzinfo", None) for v in present)}
        if "None" not in zones or len(zones) == 1:  # a mixture stays a column of objects
            import pandas as pd

            zone = zones.popitem()[1] if len(zones) == 1 else datetime.UTC
            present = pd.to_datetime(list(present), utc=True).tz_localize(None).to_numpy()
    return Column(_scatter(present, missing), missing, timezone=zone)
