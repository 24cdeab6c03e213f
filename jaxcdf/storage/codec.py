"""Between objects and JSON with arrays. Only the types that are listed can be built."""

import dataclasses
import datetime
import decimal
import hashlib
import math
import zoneinfo
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from jaxcdf.core.smoothing.kernels import KERNELS, Kernel


def _describe_timezone(zone: datetime.tzinfo) -> str | float:
    """Return its name in the IANA database, or else its fixed offset in seconds."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is None:
        raise ValueError(f"The time zone {zone!r} has no name. Convert the dates to a ZoneInfo.")
    return offset.total_seconds()


def _make_timezone(value: str | float) -> datetime.tzinfo:
    if isinstance(value, str):
        return zoneinfo.ZoneInfo(value)
    return datetime.timezone(datetime.timedelta(seconds=value))


def _get_kernel_name(kernel: Kernel) -> str:
    if kernel not in KERNELS.values():
        raise ValueError(
            f"The custom kernel {kernel.name!r} is code, which a saved fit cannot hold"
        )
    return kernel.name


@runtime_checkable
class _Interval(Protocol):
    """A `pandas.Interval`, recognised without importing pandas."""

    left: Any
    right: Any
    closed: str


def _make_interval(parts: list[Any]) -> object:
    import pandas as pd  # deferred: only the labels of `pandas.cut` need it

    return pd.Interval(*parts)


# Each name has its class, a function that makes simpler values of it, and the inverse of that.
_VALUE_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "scalar": (np.generic, np.asarray, lambda array: array[()]),
    "float": (float, repr, float),
    "tuple": (tuple, list, tuple),
    "set": (frozenset, lambda values: sorted(values, key=repr), frozenset),
    "dict": (dict, lambda mapping: [*map(list, mapping.items())], dict),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "timezone": (datetime.tzinfo, _describe_timezone, _make_timezone),
    "dtype": (np.dtype, str, jax.numpy.dtype),
    "kernel": (Kernel, _get_kernel_name, KERNELS.__getitem__),
    "interval": (_Interval, lambda span: [span.left, span.right, span.closed], _make_interval),
}


def _list_fields(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return list(value._fields)  # type: ignore[attr-defined]
    return [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]


def encode_tree(tree: object, structures: Mapping[str, type]) -> tuple[Any, list[np.ndarray]]:
    """Return JSON values, and the distinct arrays to which they refer."""
    names = {cls: name for name, cls in structures.items()}
    arrays: dict[object, tuple[int, np.ndarray]] = {}

    def encode(value: Any) -> Any:
        if type(value) in (type(None), bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [*map(encode, value)]
        if isinstance(value, np.ndarray | jax.Array):
            array = np.asarray(value)
            key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
            return {"array": arrays.setdefault(key, (len(arrays), array))[0]}
        if type(value) in names:
            fields = {name: encode(getattr(value, name)) for name in _list_fields(value)}
            return {names[type(value)]: fields}
        for name, (cls, simplify, _) in _VALUE_TYPES.items():
            if isinstance(value, cls):
                return {name: encode(simplify(value))}
        raise ValueError(
            f"A saved fit cannot hold the {type(value).__name__} {value!r:.60}. If it is the label "
            "of a category, convert that column to text."
        )

    return encode(tree), [array for _, array in arrays.values()]


def decode_tree(node: Any, arrays: list[np.ndarray], structures: Mapping[str, type]) -> Any:
    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(decode, node)]
        if not isinstance(node, dict):
            return node
        ((name, content),) = node.items()
        if name == "array":
            return arrays[content]
        if name in structures:
            return structures[name](**{key: decode(value) for key, value in content.items()})
        return _VALUE_TYPES[name][2](decode(content))

    return decode(node)
