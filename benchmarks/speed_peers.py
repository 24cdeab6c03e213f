"""The speed of jaxcdf beside other software, as one Markdown table.

    python benchmarks/speed_peers.py [--rscript PATH] [SECTION ...]

The sections `r_np` and `r_centiles` need an R with np, gamlss and qgam.
"""

import functools
import io
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import numpy_experiment
import pandas as pd
from compiled_loop import cv_scores
from harness import (
    DESIGNS,
    PAPER_EXPERIMENT,
    format_range,
    format_seconds,
    make_data,
    make_table,
    parse_sections,
    print_header,
    print_row,
    time_cold_and_warm,
    time_once,
    time_warm,
)
from statsmodels.nonparametric.api import KDEMultivariateConditional

import jaxcdf
from jaxcdf import core

AT, T = np.linspace(0.05, 0.95, 100), np.linspace(-2, 2, 100)


def report_ratio(job, pairs, peer):
    """Each pair has jaxcdf's seconds and the peer's."""
    seconds, peer_seconds = np.transpose(pairs)
    times = format_range(seconds, format_seconds), peer, format_range(peer_seconds, format_seconds)
    print_row(job, *times, format_range(peer_seconds / seconds))


def report_cold_and_warm(job, seconds, peer, peer_seconds):
    """Each side has the seconds of its imports, its first call and a later call."""
    report_ratio(f"{job}, warm", [(seconds[2], peer_seconds[2])], peer)
    report_ratio("the same, cold", [(seconds[1], peer_seconds[1])], peer)
    report_ratio(
        "the same, with imports",
        [(seconds[0] + seconds[1], peer_seconds[0] + peer_seconds[1])],
        peer,
    )


def search(_):
    grid = np.geomspace(0.01, 1, 32)
    for n, designs in ((1300, DESIGNS), (5000, DESIGNS), (20_000, DESIGNS[:1])):
        times = []
        for x, y in (make_data(n, design) for design in designs):
            fit = functools.partial(jaxcdf.fit, x, y, bandwidth=grid)
            times.append(time_warm(fit, functools.partial(cv_scores, x, y, grid, 0.025)))
        report_ratio(f"a fit over 32 bandwidths, n = {n:,}", times, "loop")


def criterion(_):
    x, y = make_data(100_000)
    score = functools.partial(core.cv_score, x, y, 0.3)
    loop = functools.partial(cv_scores, x, y, 0.3)
    with jax.enable_x64(True):
        peer = f"loop, equal to {abs(score() / loop()[0] - 1):.0e}"
        report_ratio("one score, n = 100,000", [(time_warm(score), time_once(loop))], peer)


def cdf_grid(_):
    t, at = (values.ravel() for values in np.meshgrid(T, AT))
    for n in (1000, 10_000):
        x, y = make_data(n)
        query = functools.partial(jaxcdf.fit(x, y, bandwidth=0.05).cdf, AT, T)
        peer = KDEMultivariateConditional([y], [x], "c", "c", bw=[0.1, 0.05])
        times = time_warm(query), time_once(functools.partial(peer.cdf, t, at))
        report_ratio(f"the paper's CDF on 100 by 100 points, n = {n:,}", [times], "statsmodels")


def forest(_):
    setup = (
        "import numpy as np; rng = np.random.default_rng(1); x = rng.uniform(size=(1000, 8)); "
        "y = np.exp(x[:, 0] * x[:, 1] + np.sin(5 * x[:, 2]) / 2 + rng.normal(0, 0.2, 1000)); "
        "q = [0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97]; "
    )
    job = "jaxcdf.fit(x[:750], y[:750]).quantile(x[750:], q)"
    seconds = time_cold_and_warm(setup + "import jaxcdf", job)
    peer_seconds = [
        time_cold_and_warm(
            setup + "from quantile_forest import RandomForestQuantileRegressor as Forest",
            f"Forest(n_jobs={job_count}).fit(x[:750], y[:750]).predict(x[750:], q)",
        )
        for job_count in (1, -1)
    ]
    name = "a fit to 750 rows of 8 covariates, and centiles for 250 more"
    report_cold_and_warm(name, seconds, "quantile-forest", np.min(peer_seconds, axis=0))


def r_np(rscript):
    for frame in (make_table(1000), make_table(5000), make_table(2000, 2, 2)):
        names = list(frame)[1:]
        with tempfile.TemporaryDirectory() as directory:
            frame.to_pickle(path := Path(directory, "data.pickle"))
            seconds = time_cold_and_warm(
                f"import jaxcdf, pandas; frame = pandas.read_pickle({str(path)!r})",
                f"jaxcdf.fit({names}, 'y', data=frame, estimator='local_polynomial')",
            )
        # These settings are five times faster than np's defaults, at the same bandwidth.
        script = f"""load <- system.time(library(np))[["elapsed"]]
            options(np.messages=FALSE, np.tree=TRUE)
            d <- read.csv("stdin")
            if ("level" %in% names(d)) d$level <- factor(d$level)
            time <- system.time(npcdistbw(y ~ {"+".join(names)}, data=d, nmulti=1, remin=FALSE,
                cxkertype="epanechnikov", cykertype="epanechnikov", ftol=0.01, tol=0.01))
            cat("", format(packageVersion("np")), load, time[["elapsed"]])"""
        rows = frame.to_csv(index=False)
        output = subprocess.check_output([rscript, "-e", script], input=rows, text=True)
        version, load, time = output.split()[-3:]
        name = f"the paper's fit, {len(frame):,} rows by {len(names)}"
        report_cold_and_warm(name, seconds, f"np {version}", np.array([load, time, time], float))


def r_centiles(rscript):
    """Seven centiles of the Dutch growth study's body mass index, which comes from R."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "bmi.csv"
        command = [rscript, Path(__file__).with_name("growth_chart.R"), path]
        output = subprocess.check_output(command, text=True)
        read = f"age, bmi = numpy.loadtxt({str(path)!r}, delimiter=',', skiprows=1).T"
        job = "jaxcdf.fit(age, bmi).quantile(numpy.linspace(age.min(), age.max(), 300))"
        seconds = time_cold_and_warm(f"import jaxcdf, numpy; {read}", job)
    for peer, settings in pd.read_csv(io.StringIO(output)).groupby("peer"):
        # The first setting is the default. A faster one counts only if it is as accurate.
        default = settings.iloc[0]
        best = settings[settings.loss < 1.001 * default.loss].nsmallest(1, "seconds").iloc[0]
        peer_seconds = best.load_seconds, best.seconds, best.seconds
        report_cold_and_warm("a fit and seven centiles, n = 7,294", seconds, peer, peer_seconds)
        report_ratio("the same, cold", [(seconds[1], default.seconds)], f"{peer}, by default")


def experiment(_):
    rng, count, loop_count = np.random.default_rng(0), 5000, 250
    seconds, loop_seconds = time_warm(
        lambda: jaxcdf.simulate(PAPER_EXPERIMENT, replicates=count, quiet=True),
        lambda: [numpy_experiment.replicate(rng) for _ in range(loop_count)],
    )
    times = seconds / count, loop_seconds / loop_count
    report_ratio("a replicate of the paper's experiment", [times], "a NumPy loop")


if __name__ == "__main__":
    sections = search, criterion, cdf_grid, forest, r_np, r_centiles, experiment
    chosen, rscript = parse_sections(__doc__, sections, "rscript", default="Rscript")
    warnings.simplefilter("ignore", FutureWarning)
    print_header("job", "jaxcdf", "peer", "its time", "speed-up")
    for section in chosen:
        section(rscript)
