"""What `jaxcdf fit` writes. Only files that an earlier run wrote are ever replaced or deleted."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.core.validation import UnsupportedTableError
from jaxcdf.diagnostics import EmptyWindowWarning, JaxcdfWarning, suppress_warnings, warn
from jaxcdf.frontend.band import Band, BandOptions
from jaxcdf.frontend.fit import Fit
from jaxcdf.inputs.columns import ColumnLike
from jaxcdf.output.tables import stage_files

MANIFEST = ".jaxcdf-files.json"


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_unchanged_outputs(directory: Path) -> set[str]:
    """The files that are still as the last run wrote them."""
    try:
        digests = dict(json.loads((directory / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()
    files = (path for path in directory.iterdir() if path.name in digests and path.is_file())
    return {path.name for path in files if _hash_file(path) == digests[path.name]}


def _find_foreign_files(directory: Path, names: Collection[str]) -> set[str]:
    """Those of the names under which the directory has a file that jaxcdf did not write."""
    existing = {name for name in names if (directory / name).exists()}
    return existing - _find_unchanged_outputs(directory)


@contextlib.contextmanager
def _replace_outputs(directory: Path) -> Iterator[Path]:
    """Yield a scratch directory whose files replace the last run's, if the block succeeds."""
    outdated = _find_unchanged_outputs(directory)
    with stage_files(directory) as scratch:
        yield scratch
        digests = {path.name: _hash_file(path) for path in sorted(scratch.iterdir())}
        (scratch / MANIFEST).write_text(json.dumps(digests, indent=2), encoding="utf-8")
    for name in outdated - set(digests):
        (directory / name).unlink()


_SAVED_FIT = "fit.jaxcdf"
_TABLES = ("summary.txt", "cdf.csv", "quantiles.csv", "mean.csv", _SAVED_FIT)
_SIZE = 7, 4.6  # in inches
_MAX_QUADRATIC_ROWS = 20_000  # up to here, a figure may take quadratic time


class OutputRequest(NamedTuple):
    x: ColumnLike = None
    chart: ColumnLike = None  # the x of the centile chart
    t: ColumnLike = None
    q: ColumnLike = None
    options: BandOptions | None = None
    horizon: float | None = None
    include_data: bool = False  # in the saved fit


def check_output_directory(source: Path, directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--out {directory} is a file, not a directory.")
    for name in _TABLES:
        if source.exists() and (directory / name).exists() and (directory / name).samefile(source):
            raise ValueError(f"The output {directory / name} is the input. Choose another --out.")
    if foreign := _find_foreign_files(directory, _TABLES):
        raise ValueError(
            f"{directory / min(foreign)} is not as jaxcdf wrote it, and would be replaced. "
            "Move it, or choose another --out."
        )


def _choose_figure_name(directory: Path, name: str) -> str:
    """A figure gives way to a user's own file. A table cannot, since programs look for it."""
    choices = itertools.chain([f"{name}.png"], (f"{name}-{k}.png" for k in itertools.count(2)))
    return next(file for file in choices if not _find_foreign_files(directory, [file]))


def _make_figure(draw: Callable[..., object]) -> Figure:
    figure = Figure(figsize=_SIZE)
    figure.subplots_adjust(left=0.13, right=0.96, bottom=0.12, top=0.89)
    draw(ax=figure.add_subplot())
    return figure


def _make_band_figure(band: Band) -> Figure:
    figure = Figure(figsize=_SIZE, layout="constrained")
    band.plot(figure)
    return figure


def _draw_chart(fit: Fit, x: ColumnLike, ax: Axes) -> None:
    # The user did not request these x, and the curves break where a window is empty.
    with suppress_warnings(EmptyWindowWarning):
        fit.plot(x, ax=ax)


def write_outputs(
    fit: Fit,
    directory: Path,
    request: OutputRequest,
    extra_figures: dict[str, Callable[[], Figure]] | None = None,
) -> str:
    """Write everything or, if any of it fails, nothing. Returns the summary."""
    x, options, is_default = request.x, request.options or {}, fit.estimator == "auto"
    horizon = fit.horizon if request.horizon is None else request.horizon
    bands = {
        "cdf": fit.cdf_band(x, request.t, **options),
        "quantiles": fit.quantile_band(x, request.q, **options),
        "mean": fit.mean_band(x, horizon, **options),
    }
    drawings: dict[str, Callable[..., object]] = {
        "centiles": functools.partial(_draw_chart, fit, request.chart),
        "surface": functools.partial(fit.plot_surface, x),
    }
    if is_default or fit.n <= _MAX_QUADRATIC_ROWS:
        drawings["pit"] = fit.plot_pit
    with contextlib.suppress(UnsupportedTableError):
        if (not is_default or fit.n <= _MAX_QUADRATIC_ROWS) and fit.cv is not None:
            drawings["cv"] = fit.cv.plot
    plotted = bands | ({} if request.t is None else {"exceedance": bands["cdf"].complement()})
    if fit.horizon is not None:
        plotted["survival"] = fit.sf_band(x, **options)
    figures: dict[str, Callable[[], Figure]] = {
        **{name: functools.partial(_make_band_figure, band) for name, band in plotted.items()},
        **{name: functools.partial(_make_figure, draw) for name, draw in drawings.items()},
        **(extra_figures or {}),
    }
    summary = fit.summary()
    if not is_default:
        rows = fit.window_rows(x)
        summary += f"\n  windows    {rows.min():,} to {rows.max():,} rows at the {rows.size} x"
    summary += f"\n  bands      {bands['cdf'].claim}"
    if request.horizon is not None:
        summary += f"\n  horizon    {request.horizon:g}, to which the mean's table is restricted"
    files = {name: _choose_figure_name(directory, name) for name in figures}
    if moved := [file for name, file in files.items() if file != f"{name}.png"]:
        warn(f"To spare files of yours, some figures are in {', '.join(moved)}.", JaxcdfWarning)
    with _replace_outputs(directory) as scratch:
        (scratch / "summary.txt").write_text(summary + "\n", encoding="utf-8")
        if request.include_data or isinstance(fit._pipeline.estimator, Auto):
            fit.save(scratch / _SAVED_FIT, request.include_data)
        for name, band in bands.items():
            band.to_csv(scratch / f"{name}.csv")
        for name, figure in figures.items():
            figure().savefig(scratch / files[name], dpi=120, pil_kwargs={"compress_level": 1})
    return summary
