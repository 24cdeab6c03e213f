"""Results as tables and text, and atomic writing of files."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

_FORMULA = re.compile(r"\s*(?![+-][\d.,]+(?:[eE][+-]?\d+)?\s*\Z)[=+@-]")  # a signed number is none


@contextlib.contextmanager
def stage_files(destination: Path) -> Iterator[Path]:
    """Yield a scratch directory whose files move into `destination` only if the block succeeds."""
    destination.mkdir(parents=True, exist_ok=True)
    # `mkdtemp` makes a directory for its owner alone, and on Windows files keep that when moved.
    scratch = destination / f".partial-{secrets.token_hex(8)}"
    scratch.mkdir()
    try:
        yield scratch
        files = sorted(scratch.iterdir())
        for file in files:
            if (destination / file.name).is_dir():
                raise IsADirectoryError(f"{destination / file.name} is a directory")
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        for file in files:
            file.replace(destination / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if TYPE_CHECKING:
    import pandas as pd


def format_value(value: object) -> str:
    """A short form of a number, date, duration or label."""
    if isinstance(value, np.timedelta64):
        seconds = value / np.timedelta64(1, "s")
        return f"{seconds / 86400:.4g} days" if seconds >= 86400 else f"{seconds:.4g} s"
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[s]")).removesuffix("T00:00:00").replace("T", " ")
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e19 else f"{value:.4g}"
    return str(value)


def make_long_frame(
    names: Sequence[str],
    x: Sequence[np.ndarray],
    value_name: str | None,
    values: np.ndarray,
    results: dict[str, np.ndarray],
) -> "pd.DataFrame":
    """Return a row for each pair of a point and a value. A single covariate is called x."""
    import pandas as pd

    other_columns = (
        {value_name: np.tile(values.ravel(), len(x[0]) if x else 1)} if value_name else {}
    )
    other_columns |= {name: result.ravel() for name, result in results.items()}
    columns: dict[str, np.ndarray] = {}
    for name, column in zip(["x"] if len(names) == 1 else names, x, strict=True):
        while name in other_columns or name in columns:
            name = f"x_{name}"
        columns[name] = np.repeat(column, values.size)
    return pd.DataFrame(columns | other_columns).infer_objects()


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell)
    return f"'{cell}" if is_formula else cell


def escape_formulas(frame: "pd.DataFrame") -> "pd.DataFrame":
    escaped = frame.rename(columns=_escape_formula)
    for index in np.flatnonzero([dtype.kind == "O" for dtype in frame.dtypes]):
        escaped.isetitem(index, frame.iloc[:, index].map(_escape_formula))
    return escaped


def write_csv(frame: "pd.DataFrame", path: str | os.PathLike[str]) -> None:
    with stage_files(Path(path).parent) as directory:
        escape_formulas(frame).to_csv(directory / Path(path).name, index=False)
