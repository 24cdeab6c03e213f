import io
import os
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxcdf
from jaxcdf import cli
from jaxcdf.cli import commands
from jaxcdf.diagnostics import make_progress_bar
from jaxcdf.output.tables import stage_files

ENGEL = jaxcdf.datasets.engel()


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(commands, "_enable_compilation_cache", lambda: None)  # it is process-wide
    return lambda *cli_arguments: CliRunner().invoke(cli.app, list(map(str, cli_arguments)))


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.slow
def test_demo_writes_what_fit_returns_and_keeps_a_cache(tmp_path):
    command = [sys.executable, "-m", "jaxcdf", "demo", "--out", tmp_path]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    completed = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (
        completed.returncode == 0
        and "warning:" not in completed.stderr
        and "235 used" in completed.stdout
    )
    fit = jaxcdf.fit("income", "foodexp", data=ENGEL)
    for name, band in (
        ("cdf", fit.cdf_band()),
        ("quantiles", fit.quantile_band()),
        ("mean", fit.mean_band()),
    ):
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / f"{name}.csv"), band.to_frame())
        assert (tmp_path / "demo.png").exists() and (
            tmp_path / f"{name}.png"
        ).read_bytes().startswith(b"\x89PNG")
    assert sys.platform != "linux" or any((tmp_path / "cache" / "jaxcdf").iterdir())


@pytest.mark.slow
def test_dates_missing_values_and_options(run, tmp_path):
    frame = ENGEL.assign(
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(ENGEL.income.round(), "D")
    )
    frame.loc[0, "foodexp"] = np.nan
    frame.to_csv(
        tmp_path / "in.csv", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-16"
    )
    cli_arguments = "--x Day --y foodexp --bandwidth 300D --at 2022-01-01 --at 2022-06-01"
    cli_arguments += " --t 600 --method envelope"
    result = run("fit", tmp_path / "in.csv", "--out", tmp_path, *cli_arguments.split())
    assert result.exit_code == 0 and "1 dropped" in result.stdout and "Dropped 1" in result.stderr
    fit = jaxcdf.fit("day", "foodexp", data=frame[1:], bandwidth=pd.Timedelta(days=300))
    written = pd.read_csv(tmp_path / "cdf.csv")
    assert written.x.tolist() == ["2022-01-01", "2022-06-01"]
    assert_allclose(written.upper, fit.cdf_band(written.x, 600, method="envelope").upper)


def test_names_stay_text_with_several_covariates(run, tmp_path):
    names = {"income": "=cost $_{ $", "foodexp": "_y $\\frac$"}
    ENGEL.assign(t=np.resize(["@a", "b"], 235)).rename(columns=names).to_csv(tmp_path / "in.csv")
    columns = ["--x", names["income"], "--x", "t", "--y", names["foodexp"]]
    result = run("fit", tmp_path / "in.csv", *columns, "--at", "t=@a", "--out", tmp_path / "out")
    assert result.exit_code == 0
    written = pd.read_csv(tmp_path / "out" / "cdf.csv")
    assert list(written)[:3] == ["'=cost $_{ $", "x_t", "t"] and set(written.x_t) == {"'@a"}


def test_wide_table_with_a_period_and_missing_values(run, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(0, 24, (200, 9))).add_prefix("c")
    frame["y"] = 3 * np.cos(frame.c0 * np.pi / 12) + 0.3 * rng.normal(size=200)
    frame.assign(c1=frame.c1.where(frame.index > 20)).to_csv(tmp_path / "wide.csv", index=False)
    columns = [f"--x=c{index}" for index in range(9)]
    options = "--y=y", "--period=c0=24", "--out", tmp_path
    result = run("fit", tmp_path / "wide.csv", *columns, *options)
    assert result.exit_code == 0
    assert "200 used" in result.stdout
    mean = pd.read_csv(tmp_path / "mean.csv")
    assert abs(mean.estimate - 3 * np.cos(mean.c0 * np.pi / 12)).max() < 0.3
    assert (mean.upper - mean.lower).between(0.1, 2).all()


@pytest.mark.slow
def test_failed_run_leaves_earlier_output_intact(run, tmp_path, monkeypatch):
    assert run("demo", "--out", tmp_path).exit_code == 0
    before = read_directory(tmp_path)

    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(Figure, "savefig", full_disk)
    result = run("demo", "--out", tmp_path)
    assert result.exit_code == 1 and "error: No space" in result.stderr
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("cli_arguments", "message"),
    [
        ("--x income", "is the input"),
        ("--x incme --out new", "Did you mean 'income'"),
        ("--x income --q 50", "Did you mean 0.5"),
        ("--x income --level 95", "Did you mean 0.95"),
        ("--x income --kernel gauss", "Did you mean 'gaussian'"),
    ],
)
def test_rejected_runs_modify_no_file(run, tmp_path, monkeypatch, cli_arguments, message):
    monkeypatch.chdir(tmp_path)
    ENGEL.to_csv("mean.csv")
    before = read_directory(tmp_path)
    result = run("fit", "mean.csv", "--y", "foodexp", "--out", ".", *cli_arguments.split())
    assert result.exit_code == 1 and message in result.stderr
    assert read_directory(tmp_path) == before


def test_figures_draw_on_the_given_axes_and_leave_the_style_alone():
    style, fit = dict(matplotlib.rcParams), jaxcdf.fit("income", "foodexp", data=ENGEL)
    bands = fit.cdf_band(), fit.sf_band(t=[500, 800]), fit.quantile_band(), fit.mean_band()
    for draw in (fit.plot, fit.plot_surface, fit.plot_pit, fit.cv.plot, *(b.plot for b in bands)):
        ax = Figure().add_subplot()
        assert draw(ax=ax) is ax and ax.has_data()
        assert "income" in ax.get_xlabel() or "foodexp" in ax.get_xlabel()
    assert dict(matplotlib.rcParams) == style


@pytest.mark.slow
def test_only_files_written_by_an_earlier_run_are_replaced_or_deleted(run, tmp_path):
    cli_arguments = (
        "fit",
        jaxcdf.datasets.ENGEL,
        "--x",
        "income",
        "--y",
        "foodexp",
        "--out",
        tmp_path,
    )
    (tmp_path / "pit.png").write_text("mine")
    first = run(*cli_arguments, "--t", 600)
    assert first.exit_code == 0 and "pit-2.png" in first.stderr
    (tmp_path / "cv.png").write_text("retouched")
    assert run(*cli_arguments, "--bandwidth", 300).exit_code == 0
    actual = read_directory(tmp_path)
    assert (actual["pit.png"], actual["cv.png"]) == (b"mine", b"retouched")
    assert "exceedance.png" not in actual and "pit-2.png" in actual and "pit-3.png" not in actual

    (tmp_path / "mean.csv").write_text("annotated")
    assert "mean.csv is not as jaxcdf wrote it" in run(*cli_arguments).stderr
    assert (tmp_path / "mean.csv").read_text() == "annotated"


@pytest.mark.slow
def test_narrow_console_a_pipe_and_a_damaged_cache(tmp_path):
    text = ENGEL.rename(columns={"foodexp": "еда"}).to_csv().encode()
    command = [sys.executable, "-m", "jaxcdf", "fit", "-", "--x", "income", "--y", "еда"]
    command += ["--bandwidth", "300", "--method", "certainty"]  # the quickest to compile
    cache = tmp_path / "cache"
    environment = os.environ | {
        "PYTHONIOENCODING": "cp1252",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def launch():
        completed = subprocess.run(
            command, input=text, capture_output=True, cwd=tmp_path, env=environment
        )
        assert completed.returncode == 0 and b"warning:" not in completed.stderr
        assert b"\\u0435" in completed.stdout

    launch()
    entry = max(cache.iterdir(), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
    launch()
    assert entry.stat().st_size > 100


def test_at_is_read_as_the_column_is(run, tmp_path):
    times = pd.date_range("2026-01-01", periods=235, freq="h", tz="Asia/Tokyo")
    pd.DataFrame({"x": times, "y": range(235)}).to_csv(tmp_path / "in.csv")
    cli_arguments = (
        "--x x --y y --bandwidth 9h --date-order dmy --at 02/01/2026 --at 2026-01-02T09:00+09:00"
    )
    assert run("fit", tmp_path / "in.csv", "--out", tmp_path, *cli_arguments.split()).exit_code == 0
    assert_allclose(pd.read_csv(tmp_path / "mean.csv").estimate, 33)


@pytest.mark.skipif(os.name != "posix", reason="it reads the mode bits")
def test_outputs_are_staged_with_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").mkdir()
    with stage_files(tmp_path) as scratch:
        assert scratch.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_and_not_in_a_log(monkeypatch, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with make_progress_bar("Working", "rows", delay=0) as bar:
        bar.update()
    assert ("Working" in capsys.readouterr().err) == terminal


@pytest.mark.slow
def test_clusters_and_events_are_columns(run, tmp_path):
    frame = ENGEL.assign(town=np.resize(["007", "7", *"abcdefghij"], 235))
    frame = frame.assign(seen=np.arange(235) % 4 > 0)
    frame.to_csv(tmp_path / "in.csv")
    cli_arguments = (
        "--x income --y foodexp --cluster town --event seen --horizon 500 --bandwidth 400"
    )
    result = run("fit", tmp_path / "in.csv", "--out", tmp_path, *cli_arguments.split())
    assert result.exit_code == 0 and "clusters   12," in result.stdout
    fit = jaxcdf.fit("income", "foodexp", data=frame, cluster="town", event="seen", bandwidth=400)
    written = pd.read_csv(tmp_path / "mean.csv")
    assert_allclose(written.upper, fit.mean_band(horizon=500).upper)
    assert (tmp_path / "survival.png").exists()
    result = run("fit", tmp_path / "in.csv", "--out", tmp_path, "--serial", *cli_arguments.split())
    assert result.exit_code == 1 and "not both" in result.stderr


def test_single_text_column_is_categorical(run, tmp_path):
    groups = np.resize(["high", "low"], len(ENGEL))
    fit = jaxcdf.fit(pd.Categorical(groups), ENGEL.foodexp)
    ENGEL.assign(group=groups).to_csv(tmp_path / "data.csv")
    result = run("fit", tmp_path / "data.csv", "--x", "group", "--y", "foodexp", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    means = pd.read_csv(tmp_path / "mean.csv").set_index("x").estimate
    assert_allclose(means[["high", "low"]], fit.mean(["high", "low"]))


def test_predict_adds_scores_from_the_saved_fit_and_keeps_every_column(run, tmp_path):
    table = ENGEL.assign(group=np.resize(["one", "2", "other"], len(ENGEL)))
    table.to_csv(tmp_path / "old.csv", index=False)
    columns = "--x", "income", "--x", "group", "--y", "foodexp"
    assert run("fit", tmp_path / "old.csv", *columns, "--out", tmp_path).exit_code == 0
    new = tmp_path / "new.csv"
    new.write_text("id;Group;income;change;foodexp\n=a;2;800,5;-1,5;450\nb;one;1000;;\n")
    result = run("predict", tmp_path / "fit.jaxcdf", new, "--q", 0.9, "--t", 600)
    actual = pd.read_csv(io.StringIO(result.stdout))
    assert actual.id.tolist() == ["'=a", "b"] and actual.change[0] == "-1,5"
    fit = jaxcdf.fit(["income", "group"], "foodexp", data=table)
    x = {"income": [800.5, 1000], "group": ["2", "one"]}
    y = [450, np.nan]
    expected = fit.z_score(x, y), 100 * fit.pit(x, y), fit.quantile(x, 0.9), fit.cdf(x, 600)
    assert_allclose(actual[["z_score", "centile", "quantile_0.9", "cdf_600"]].T, expected)

    table[["group", "income"]].to_parquet(tmp_path / "new.parquet")
    arguments = "predict", tmp_path / "fit.jaxcdf", tmp_path / "new.parquet", "--out"
    assert run(*arguments, tmp_path / "scored.csv").exit_code == 0
    assert_allclose(pd.read_csv(tmp_path / "scored.csv").iloc[:, 2:], fit.quantile(table))
    assert "exists" in run(*arguments, new).stderr
    assert "damaged" in run("predict", new, new).stderr
