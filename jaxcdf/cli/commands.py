"""The command line."""

import atexit
import contextlib
import gc
import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import jax
import platformdirs
import typer

from jaxcdf import __version__
from jaxcdf.core.bands.custom import as_method
from jaxcdf.core.pipeline import as_estimator
from jaxcdf.core.smoothing.local_polynomial import make_smoother
from jaxcdf.core.validation import check_choice, check_integer, check_probability
from jaxcdf.diagnostics import JaxcdfWarning
from jaxcdf.frontend.band import BandOptions
from jaxcdf.frontend.build import choose_estimator_name
from jaxcdf.frontend.build import fit as fit_columns
from jaxcdf.frontend.fit import Fit
from jaxcdf.frontend.loading import load_fit
from jaxcdf.frontend.x_grid import CHART_POINTS
from jaxcdf.inputs.columns import ColumnLike

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer(
    help=f"jaxcdf {__version__}: conditional distributions, with bands that cover.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _make_option(text: str) -> object:
    return typer.Option(help=text)


Out = Annotated[Path, _make_option("The directory to write to.")]
InputFile = Annotated[
    Path, typer.Argument(help="Text, a workbook, Parquet, Feather or Stata; - for standard input.")
]
Thresholds = Annotated[list[float] | None, _make_option("A threshold to report. Repeatable.")]
Levels = Annotated[list[float] | None, _make_option("A quantile to report. Repeatable.")]
DecimalMark = Annotated[str | None, _make_option("The decimal mark, . or ,")]
DateOrder = Annotated[str | None, _make_option("dmy, mdy or ymd, for 03/04/26.")]
Sheet = Annotated[str | None, _make_option("The workbook's sheet.")]
Encoding = Annotated[str | None, _make_option("Such as cp1251, if not UTF or cp1252.")]
_ESTIMATOR_HELP = (
    "auto, local_polynomial (the paper's), adjusted_nw or preadjusted. It is auto unless one of "
    "the six options above is set, which selects the paper's."
)
DEFAULT_OUT = Path("jaxcdf-output")


@app.callback()
def _configure_garbage_collection() -> None:
    # Imports and tracing make millions of objects that stay, which each collection would visit.
    gc.set_threshold(200_000, 50, 1000)
    atexit.register(gc.freeze)


def _enable_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # a read-only home only costs speed
            directory = platformdirs.user_cache_dir("jaxcdf", ensure_exists=True)
            jax.config.update("jax_compilation_cache_dir", directory)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _delete_damaged_cache_entry(message: str) -> bool:
    """JAX warns of a damaged entry in its cache, but writes a new one only if the file is gone."""
    match = re.match(r"Error reading persistent compilation cache entry for '(\w+)", message)
    if match:
        directory = Path(jax.config.values["jax_compilation_cache_dir"])
        for entry in directory.glob(f"{match[1]}-*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()
    return bool(match)


@contextlib.contextmanager
def _report_messages() -> Iterator[None]:
    """Show errors without a traceback, and each kind of warning once."""
    caught: dict[type, str] = {}

    def record_warning(
        message: Warning | str, category: type, *location: object, **more: object
    ) -> None:
        if not _delete_damaged_cache_entry(str(message)):
            caught.setdefault(category, str(message))

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a name may lie outside the console's encoding
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", JaxcdfWarning)
        warnings.filterwarnings("always", "Error reading persistent")
        warnings.showwarning = record_warning
        try:
            yield
        except (ValueError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None
        finally:
            for text in caught.values():
                typer.echo(f"warning: {text}", err=True)


def _parse_value(option: str, text: str, otherwise: Callable[[str], ColumnLike]) -> ColumnLike:
    """A number, or else what `otherwise` reads: a duration, a date or a label."""
    for read in (float, otherwise):
        with contextlib.suppress(ValueError):
            return read(text)
    raise ValueError(f"{option} cannot read {text!r}")


def _parse_point(text: str, column: "pd.Series", in_utc: bool, order: str | None) -> ColumnLike:
    """The value of --at, read as the column's own cells were."""
    import pandas as pd

    from jaxcdf.inputs.dates import AmbiguousDateError, match_dates, parse_dates

    if column.dtype == "category":
        return {str(level): level for level in column.cat.categories}.get(text, text)
    if not match_dates(pd.Series([text])).all():
        return _parse_value("--at", text, str)
    try:
        wall, offset = (part[0] for part in parse_dates(pd.Series([text]), order))
    except AmbiguousDateError:
        return text  # the query will name the cause
    if pd.isna(wall) or (pd.notna(offset) and not in_utc):
        return text
    return wall if pd.isna(offset) else wall - offset


def _read_periods(texts: list[str], names: dict[str, str]) -> dict[str, ColumnLike]:
    """`names` maps each --x as typed to the file's name. A single x need not be named."""
    import pandas as pd

    periods = {}
    for name, separator, text in (text.rpartition("=") for text in texts):
        if not separator and len(names) > 1:
            raise ValueError(f"With several --x, give --period as NAME={text}")
        column = check_choice("--period column", name if separator else next(iter(names)), names)
        periods[names[column]] = _parse_value("--period", text, pd.Timedelta)
    return periods


def _read_points(
    fitted: Fit,
    table: "pd.DataFrame",
    x: list[str],
    at: list[str],
    along: str | None,
    order: str | None,
) -> ColumnLike:
    """The x to report and to chart. `x` has the columns as typed, and `table` the file's names."""
    names = dict(zip(x, table, strict=False))

    def read(name: str, text: str) -> ColumnLike:
        return _parse_point(text, table[names[name]], names[name] in table.attrs["utc"], order)

    if len(x) == 1 and at:
        return [read(x[0], text) for text in at], None
    fixed_values = {
        names[check_choice("--at column", name, names)]: read(name, text)
        for name, _, text in (pair.partition("=") for pair in at)
    }
    along = along and names[check_choice("--along", along, names)]
    chart_points = fitted.x_grid(CHART_POINTS, along, fixed_values, whole=True)
    return fitted.x_grid(50, along, fixed_values), chart_points


@app.command()
def fit(
    file: InputFile,
    x: Annotated[list[str], _make_option("The covariate's column. Repeat it for several.")],
    y: Annotated[str, _make_option("The response's column.")],
    out: Out = DEFAULT_OUT,
    weights: Annotated[str | None, _make_option("A column of sample weights.")] = None,
    cluster: Annotated[
        str | None, _make_option("A column whose labels group dependent rows.")
    ] = None,
    serial: Annotated[
        bool | None, _make_option("Rows are in time order, and noise may persist.")
    ] = None,
    event: Annotated[str | None, _make_option("A column that is 0 where y is censored.")] = None,
    bounds: Annotated[
        tuple[float, float] | None, _make_option("The limits of y, such as 0 100 or 0 inf.")
    ] = None,
    discrete: Annotated[bool | None, _make_option("Describe y's recorded values.")] = None,
    period: Annotated[
        list[str] | None, _make_option("A circular x's period; of several, NAME=VALUE.")
    ] = None,
    horizon: Annotated[float | None, _make_option("Report the mean of min(y, horizon).")] = None,
    bandwidth: Annotated[list[str] | None, _make_option("Fix it: one for each --x.")] = None,
    refine: Annotated[bool | None, _make_option("Descend from the grid's minimum.")] = None,
    trim: Annotated[
        float | None, _make_option("The fraction not scored at each end: 0.025.")
    ] = None,
    degree: Annotated[int | None, _make_option("0, 1 (the default) or 2.")] = None,
    kernel: Annotated[str | None, _make_option("By default epanechnikov.")] = None,
    neighbours: Annotated[int | None, _make_option("Widen windows to hold this many rows.")] = None,
    estimator: Annotated[str | None, _make_option(_ESTIMATOR_HELP)] = None,
    dtype: Annotated[
        str, _make_option("Or float32, for a GPU that is slow in float64.")
    ] = "float64",
    method: Annotated[str, _make_option("The band. Or certainty, envelope.")] = "calibrated",
    level: Annotated[float | None, _make_option("The band's level, by default 0.95.")] = None,
    simultaneous: Annotated[str | None, _make_option("all (the default), each_x or none.")] = None,
    resamples: Annotated[int | None, _make_option("For the envelope, by default 100.")] = None,
    seed: Annotated[int, _make_option("For the envelope.")] = 0,
    at: Annotated[
        list[str] | None, _make_option("An x to report; of several, NAME=VALUE to hold.")
    ] = None,
    along: Annotated[str | None, _make_option("Of several x, the one to run along.")] = None,
    t: Thresholds = None,
    q: Levels = None,
    categorical: Annotated[
        list[str] | None, _make_option("An --x column that holds labels.")
    ] = None,
    include_data: Annotated[bool, _make_option("Store the rows in fit.jaxcdf too.")] = False,
    decimal: DecimalMark = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Fit the distribution of one column given others; write tables, figures and the fit."""
    import pandas as pd

    from .files import ReadOptions, read_table
    from .outputs import OutputRequest, check_output_directory, write_outputs

    with _report_messages():
        form: dict[str, Any] = {
            "degree": degree,
            "kernel": kernel,
            "neighbours": neighbours,
            "estimator": estimator,
            "dtype": check_choice("--dtype", dtype, ("float64", "float32")),
        }
        default_name = choose_estimator_name(
            bandwidth, refine or None, trim, degree, kernel, neighbours
        )
        max_columns = as_estimator(estimator or default_name).most_columns
        make_smoother(("continuous",) * len(x), degree, kernel, neighbours, max_columns)
        band_method = as_method(method, level=level, simultaneous=simultaneous, resamples=resamples)
        check_integer("seed", seed, 0)
        check_probability("q", q or 0.5)
        for name in categorical or ():
            check_choice("--categorical column", name, x)
        if bandwidth and bandwidth != ["cv"] and len(bandwidth) != len(x):
            raise ValueError("Give one --bandwidth for each --x.")
        check_output_directory(file, out)
        more = {"sample_weight": weights, "event": event, "cluster": cluster}
        # A covariate may be the cluster as well, as a school's mean or a date is.
        column_names = [*x, y, *filter(None, [weights, event, None if cluster in x else cluster])]
        labels = [*(categorical or ()), *([cluster] if cluster and cluster not in x else [])]
        read_options = ReadOptions(decimal, date_order, sheet, encoding, labels, x)
        table = read_table(file, column_names, read_options)
        names = list(table)
        form |= {key: names[column_names.index(column)] for key, column in more.items() if column}

        _enable_compilation_cache()
        fixed: ColumnLike = "cv" if bandwidth else None
        if bandwidth and bandwidth != ["cv"]:
            widths = (_parse_value("--bandwidth", text, pd.Timedelta) for text in bandwidth)
            fixed = dict(zip(names, widths, strict=False))
        fitted = fit_columns(
            names[: len(x)] if x[1:] else names[0],
            names[len(x)],
            data=table,
            serial=serial,
            bounds=bounds,
            discrete=discrete,
            period=_read_periods(period or [], dict(zip(x, names, strict=False))),
            bandwidth=fixed,
            refine=refine,
            trim=trim,
            **form,
        )
        points, chart = _read_points(fitted, table, x, at or [], along, date_order)
        options: BandOptions = {"method": band_method, "seed": seed}
        request = OutputRequest(points, chart, t, q, options, horizon, include_data)
        typer.echo(write_outputs(fitted, out, request))
        typer.echo(f"Tables and figures are in {out}")


@app.command()
def predict(
    saved: Annotated[Path, typer.Argument(metavar="FIT", help="A saved fit, such as fit.jaxcdf.")],
    file: InputFile,
    out: Annotated[Path | None, _make_option("A new CSV file; by default standard output.")] = None,
    y: Annotated[
        str | None, _make_option("The column to score, if not named as in the fit.")
    ] = None,
    t: Thresholds = None,
    q: Levels = None,
    decimal: DecimalMark = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Add z-scores, centiles, quantiles or probabilities from a saved fit to the rows of a file."""
    from jaxcdf.output.tables import escape_formulas, write_csv

    from .files import ReadOptions
    from .predictions import add_predictions

    with _report_messages():
        check_probability("q", q or 0.5)
        if out is not None and out.exists():
            raise ValueError(f"--out {out} exists, and would be replaced. Choose another name.")
        _enable_compilation_cache()
        options = ReadOptions(decimal, date_order, sheet, encoding)
        table = add_predictions(load_fit(saved), file, y, q or [], t or [], options)
        if out is None:
            typer.echo(escape_formulas(table).to_csv(index=False).encode(), nl=False)
        else:
            write_csv(table, out)


@app.command()
def demo(out: Out = DEFAULT_OUT) -> None:
    """Fit Engel's data on income and food expenditure, by default and as the paper does."""
    from .demo import write_demo

    with _report_messages():
        _enable_compilation_cache()
        typer.echo(f"{write_demo(out)}\nTables and figures are in {out}; start with demo.png")


@app.command()
def simulate(
    config: Annotated[Path, typer.Argument(help="A TOML file; see configs/.")],
    out: Annotated[
        Path | None, _make_option("The directory, by default results/<config's name>.")
    ] = None,
    replicates: Annotated[int | None, _make_option("Override the config's number.")] = None,
    distributed: Annotated[
        bool, _make_option("Join the processes that Slurm or MPI started.")
    ] = False,
) -> None:
    """Run a coverage experiment, or resume it."""
    from jaxcdf.simulation import simulate as run

    with _report_messages():
        if distributed:
            jax.distributed.initialize()
        _enable_compilation_cache()
        directory = out or Path("results") / config.stem
        overrides: dict[str, Any] = {} if replicates is None else {"replicates": replicates}
        if (results := run(config, directory, **overrides)) is not None:
            typer.echo(f"{results!r}\nTables and figures are in {directory}")
