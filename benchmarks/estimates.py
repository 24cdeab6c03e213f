"""The default estimator against the paper's, GAMLSS and qgam, printed as Markdown tables.

    python benchmarks/estimates.py [--rscript PATH] [SECTION ...]

The sections `peers` and `real` need an R with gamlss, qgam, AER and quantreg. Its results are kept
under results/, so an interrupted run resumes. `constants` halves and doubles each tuned value.
"""

import subprocess
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from figures import save_dot_plot
from harness import parse_sections, print_header, print_row

import jaxcdf
from jaxcdf.core.estimators.auto.config import DEFAULT_CONFIG
from jaxcdf.core.estimators.auto.estimator import Auto
from jaxcdf.simulation import MODELS

Q = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])
MAIN = (
    *("sine", "height", "engel", "heteroscedastic", "skewed", "heavy", "independent"),
    *("weak_signal", "bump", "wiggly", "modes", "kink", "jump", "spike"),
)
DISCRETE = ("poisson", "binary", "censored")
PEERS = ("gamlss", "qgam")
# As their manuals advise, the peers get x on a scale that suits it.
PEER_TRANSFORMS = {"bmi": np.sqrt, "height": np.sqrt, "head": np.sqrt, "dow": np.log}
CONFIG_GROUPS = ("spline", "location_scale", "shape", "mixture")


def draw_samples(name, n, count, seed=2027):
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(seed + list(MODELS).index(name)), count)
        return jax.device_get(jax.jit(jax.vmap(lambda key: MODELS[name].sample(key, n)))(keys))


class Study:
    """Samples of a model at n = 500, and its truth at 41 x over their central 95%."""

    def __init__(self, name, count):
        model, (self.x, self.y) = MODELS[name], draw_samples(name, 500, count)
        pool, responses = (part[0] for part in draw_samples(name, 4000, 1, seed=0))
        levels = np.linspace(0.025, 0.975, 41)
        self.at = np.quantile(pool, levels, method="lower") if pool.ndim == 1 else np.array(model.x)
        self.t = np.linspace(*np.quantile(responses, [0.002, 0.998]), 64)
        with jax.enable_x64(True):
            truth = jax.jit(jax.vmap(lambda x: (model.quantile(x, Q), model.cdf(x, self.t))))
            self.centiles, self.cdf = jax.device_get(truth(self.at))

    def errors(self, estimator):
        """For each sample, the squared error in the centiles and in the CDF."""
        fits = (jaxcdf.fit(*pair, estimator=estimator) for pair in zip(self.x, self.y, strict=True))
        residuals = [
            (f.quantile(self.at) - self.centiles, f.cdf(self.at, self.t) - self.cdf) for f in fits
        ]
        return np.array([[np.nanmean(residual**2) for residual in pair] for pair in residuals])


def format_values(values, digits=2):
    return [f"{value:.{digits}f}" for value in values]


def compute_geometric_mean(values):
    return np.exp(np.mean(np.log(values), axis=0))


def paper(_):
    print_header("model", "centiles", "CDF", "below the 1st centile", "above the 99th")
    ratios = {}
    for name in [*MAIN, *(name for name in MODELS if name not in MAIN)]:
        slow = name.startswith("plane")
        study = Study(name, 12 if slow else 50)
        ratios[name] = study.errors("auto").mean(0) / study.errors("local_polynomial").mean(0)
        tails = ["", ""]
        if name not in DISCRETE:
            new = [part[0] for part in draw_samples(name, 16384, 1, seed=1)]
            pairs = zip(*draw_samples(name, 2000, 16), strict=True)
            pit = np.array([jaxcdf.fit(*pair).pit(*new) for pair in pairs])
            tails = [f"{fraction:.2%}" for fraction in ((pit < 0.01).mean(), (pit > 0.99).mean())]
        print_row(name, *format_values(ratios[name]), *tails)
    print_row(
        "the first 14, geometric mean",
        *format_values(compute_geometric_mean([ratios[n] for n in MAIN])),
        "",
        "",
    )
    series = dict(zip(("seven centiles", "CDF"), np.transpose([*ratios.values()]), strict=True))
    label = "the default's squared error over the paper's estimator's"
    save_dot_plot("error-paper", list(ratios), {"": series}, label, 1, is_log=True)


def run_peers(rscript, directory, jobs):
    """From {name: (x, y, at)}: {name: [centiles or None, for each peer]}."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, (x, y, at) in jobs.items():
        pd.DataFrame({"x": x, "y": y}).to_csv(directory / f"{name}.train", index=False)
        pd.DataFrame({"x": at}).to_csv(directory / f"{name}.at", index=False)
    subprocess.run(
        [rscript, Path(__file__).with_name("peers.R"), "fit", directory],
        check=True,
        capture_output=True,
    )

    def read(path):
        values = np.loadtxt(path) if path.exists() else np.array([np.nan])
        return values.reshape(-1, len(Q)) if np.isfinite(values).all() else None

    return {name: [read(directory / f"{name}.{peer}") for peer in PEERS] for name in jobs}


def peers(rscript):
    print_header("model", *(f"over {peer}'s" for peer in PEERS), "samples that both fitted")
    ratios = []
    for name in MAIN:
        study = Study(name, 6)
        jobs = {k: (x, y, study.at) for k, (x, y) in enumerate(zip(study.x, study.y, strict=True))}
        peer_centiles = run_peers(rscript, Path("results/peers") / name, jobs)
        fitted = [k for k in jobs if all(peer is not None for peer in peer_centiles[k])]
        peer_results = [
            [np.mean((peer - study.centiles) ** 2) for peer in peer_centiles[k]] for k in fitted
        ]
        ratios.append(study.errors("auto")[fitted, 0].mean() / np.mean(peer_results, axis=0))
        print_row(name, *format_values(ratios[-1]), len(fitted))
    print_row("geometric mean", *format_values(compute_geometric_mean(ratios)), "")
    series = dict(zip(("GAMLSS", "qgam"), np.transpose(ratios), strict=True))
    label = "the default's squared error in seven centiles over the peer's"
    save_dot_plot("error-peers", MAIN, {"": series}, label, 1, is_log=True)


def compute_pinball_loss(y, centiles):
    residual = y[:, None] - centiles
    return np.maximum(Q * residual, (Q - 1) * residual).mean()


def real(rscript):
    print_header("data", "rows", *(f"loss over {peer}'s" for peer in PEERS), "turns")
    directory = Path("results/real")
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        [rscript, Path(__file__).with_name("peers.R"), "export", directory],
        check=True,
        capture_output=True,
    )
    for path in sorted(directory.glob("*.csv")):
        x, y = pd.read_csv(path).to_numpy().T
        test = np.random.default_rng(0).random(len(x)) < 0.3
        scale = PEER_TRANSFORMS.get(path.stem, np.array)
        job = {"split": (scale(x[~test]), y[~test], scale(x[test]))}
        peer_results = run_peers(rscript, directory / path.stem, job)["split"]
        fit = jaxcdf.fit(x[~test], y[~test])
        loss = compute_pinball_loss(y[test], fit.quantile(x[test]))
        slopes = np.sign(
            np.diff(fit.quantile(np.linspace(*np.quantile(x, [0.01, 0.99]), 300), 0.97))
        )
        print_row(
            path.stem,
            f"{len(x):,}",
            *(
                "failed" if peer is None else f"{loss / compute_pinball_loss(y[test], peer):.4f}"
                for peer in peer_results
            ),
            np.count_nonzero(np.diff(slopes[slopes != 0])),
        )


def constants(_):
    print_header("field", "value", "halved: mean, worst model", "doubled: mean, worst model")
    studies = [Study(name, 8) for name in MAIN]

    def compute_errors(config):
        return np.array([study.errors(Auto(config))[:, 0].mean() for study in studies])

    baseline = compute_errors(DEFAULT_CONFIG)
    for group in CONFIG_GROUPS:
        settings = getattr(DEFAULT_CONFIG, group)
        for name, value in vars(settings).items():
            if not isinstance(value, float):
                continue
            cells = []
            for factor in (0.5, 2):
                changed = replace(settings, **{name: value * factor})
                ratios = compute_errors(replace(DEFAULT_CONFIG, **{group: changed})) / baseline
                cells.append(f"{compute_geometric_mean(ratios):.2f}, {ratios.max():.2f}")
            print_row(f"{group}.{name}", value, *cells)


if __name__ == "__main__":
    chosen, rscript = parse_sections(
        __doc__, (paper, peers, real, constants), "rscript", default="Rscript"
    )
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    for section in chosen:
        section(rscript)
