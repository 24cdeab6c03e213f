"""Clustered, serial and censored rows: width, false alarms, accuracy and time, as Markdown tables.

python benchmarks/marks.py [--samples N] [SECTION ...]
"""

import functools
import warnings

import jax
import numpy as np
from band_cases import MARKED, get_fit_keywords
from harness import parse_sections, print_header, print_row, time_warm

import jaxcdf
from jaxcdf.core.sample import Marks
from jaxcdf.frontend.data_checks import has_serial_correlation
from jaxcdf.frontend.execution import make_padded_sample
from jaxcdf.simulation import MARKED_MODELS, MODELS


def draw_samples(model, n, count):
    observe = jax.jit(model.observe, static_argnums=1)
    return (jax.device_get(observe(key, n)) for key in jax.random.split(jax.random.key(n), count))


def width(samples):
    """On independent, uncensored rows, over the width without the option."""
    print_header("option", "CDF", "median", "mean")
    n, at, rng = 1000, np.linspace(-0.8, 0.8, 9), np.random.default_rng(0)
    even, tied, label = np.linspace(-1, 1, n), np.linspace(-1, 1, 50).repeat(20), np.arange(n)
    options = {
        "50 clusters, x constant in them": (tied, {"cluster": label // 20}),
        "50 clusters, x varies in them": (even, {"cluster": rng.permutation(n) // 20}),
        "300 clusters of neighbours in x": (even, {"cluster": label * 300 // n}),
        "`serial=True`": (even, {"serial": True}),
        "the default test": (even, {"serial": None}),
        "`event`, with five rows censored": (even, {"event": label % 200 != 100}),
    }

    def widths(x, y, **call_options):
        fit = jaxcdf.fit(x, y, **{"serial": False} | call_options)
        bands = (
            fit.cdf_band(at, [-1, 0, 1]),
            fit.quantile_band(at, 0.5),
            fit.mean_band(at, 2.5 if "event" in call_options else None),
        )
        return [np.mean(band.upper - band.lower) for band in bands]

    for name, (x, call_options) in options.items():
        ys = np.sin(2 * x) + (0.6 + 0.2 * x) * rng.normal(size=(samples // 10, n))
        actual = np.mean([(widths(x, y, **call_options), widths(x, y)) for y in ys], axis=0)
        print_row(name, *(f"{ratio:.3f}" for ratio in actual[0] / actual[1]))


def alarms(samples):
    """How often the default test finds persistence in independent noise on an even grid."""
    sizes, rng = (60, 200, 1000), np.random.default_rng(0)
    print_header("model", *(f"n = {n:,}" for n in sizes))
    for name in ("independent", "skewed", "heavy", "wiggly", "steep", "jump", "spike", "binary"):
        cells = []
        for n in sizes:
            x, draw = np.linspace(-1, 1, n), jax.jit(jax.vmap(MODELS[name].quantile))
            ys = (np.asarray(draw(x, rng.random((n, 1))))[:, 0] for _ in range(samples // 4))
            timed = (
                make_padded_sample(x[None], y, np.ones(n), Marks(time=np.arange(n))) for y in ys
            )
            cells.append(f"{np.mean([has_serial_correlation(sample) for sample in timed]):.3f}")
        print_row(name, *cells)


def accuracy(samples):
    """The squared error of the CDF at true quantiles, over that of the paper's estimator."""
    print_header("rows", "default", "default without the option", "the paper's without it")
    levels = np.array([0.1, 0.3, 0.5, 0.7])
    for name, model in MARKED.items():
        n, errors = 500, []
        at = np.array(model.x)
        t = np.array([model.quantile(x, levels) for x in at])
        for x, y, marks in draw_samples(model, n, samples // 40):
            paper, without = {"estimator": "local_polynomial"}, {"serial": False}
            call_options = get_fit_keywords(model, marks)
            fits = (
                jaxcdf.fit(x, y, **k)
                for k in (call_options | paper, call_options, without, without | paper)
            )
            errors.append([fit.pit(at[:, None] + 0 * t, t) - levels for fit in fits])
        known = np.isfinite(errors).all(axis=1, keepdims=True)
        squares = np.square(np.where(known, errors, 0)).mean(axis=(0, 2, 3))
        print_row(name, *(f"{ratio:.2f}" for ratio in squares[1:] / squares[0]))


def speed(_):
    """Warm, over the time of the same job without the option."""
    sizes = 1000, 30_000
    jobs = {"fit": None, "fit and band": None, "paper's fit": "local_polynomial"}
    print_header("model", "n", *jobs)
    for name in ("clustered", "panel", "autoregressive", "yesterday", "survival"):
        model = MARKED_MODELS[name]
        for n in sizes:
            (x, y, marks), cells = next(draw_samples(model, n, 1)), []
            for job, estimator in jobs.items():

                def work(call_options, x=x, y=y, job=job, estimator=estimator):
                    fit = jaxcdf.fit(x, y, estimator=estimator, **call_options)
                    return fit.quantile_band(q=0.5) if "band" in job else fit

                options = get_fit_keywords(model, marks), {"serial": False}
                times = time_warm(
                    *(functools.partial(work, call_options) for call_options in options)
                )
                cells.append(f"{times[0] / times[1]:.2f}")
            print_row(name, f"{n:,}", *cells)


if __name__ == "__main__":
    sections = width, alarms, accuracy, speed
    chosen, count = parse_sections(__doc__, sections, "samples", type=int, default=1000)
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    for section in chosen:
        section(count)
