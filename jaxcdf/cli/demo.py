"""What `jaxcdf demo` writes: the usual output, and the default beside the paper's estimate."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxcdf import datasets
from jaxcdf.frontend.band import Band
from jaxcdf.frontend.build import fit
from jaxcdf.frontend.fit import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCOME, _T = 900, np.linspace(250, 950, 100)


def _plot_comparison(default: Fit, bands: list[Band]) -> "Figure":
    from matplotlib.figure import Figure

    from jaxcdf.output.plots import label_axes

    figure = Figure(figsize=(14, 4.4))
    layout = {"left": 0.05, "right": 0.99, "bottom": 0.12, "wspace": 0.2}
    chart, default_axes, paper_axes = figure.subplots(1, 3, gridspec_kw=layout)
    labels = "t (foodexp)", f"P(foodexp ≤ t) at an income of {_INCOME}"
    default.plot(ax=chart).set_title("The default estimate: centiles", fontsize="medium")
    default.cdf_band(_INCOME, _T, simultaneous="each_x").plot(default_axes)
    default_axes.legend([], [], frameon=False)
    label_axes(default_axes, *labels, "The default estimate, and a 95% band for all t at once")
    lines = []
    for band, alpha in zip(bands, (0.15, 0.3), strict=True):
        shade = paper_axes.fill_between(
            _T, band.lower, band.upper, step="post", color="C1", alpha=alpha, lw=0
        )
        lines.append((shade, f"{band.method} band"))
    paper_axes.step(_T, band.estimate, where="post", color="C1")
    label_axes(paper_axes, *labels, "The paper's estimate, and its bands without a level", lines)
    paper_axes.set_ylim(default_axes.get_ylim())
    return figure


def write_demo(directory: Path) -> str:
    data = datasets.engel()

    def compute_paper_bands() -> list[Band]:
        paper = fit("income", "foodexp", data=data, estimator="local_polynomial")
        return [paper.cdf_band(_INCOME, _T, method=name) for name in ("envelope", "certainty")]

    # XLA compiles in the threads while Python imports and draws.
    with ThreadPoolExecutor(2) as pool:
        default = pool.submit(fit, "income", "foodexp", data=data)
        bands = pool.submit(compute_paper_bands)
        from .outputs import OutputRequest, check_output_directory, write_outputs

        check_output_directory(datasets.ENGEL, directory)
        extra_figures = {"demo": lambda: _plot_comparison(default.result(), bands.result())}
        return write_outputs(default.result(), directory, OutputRequest(), extra_figures)
