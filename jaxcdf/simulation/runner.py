"""`jaxcdf.simulate`: run what a config asks for and has not been stored yet."""

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcdf.core.numerics.compilation import pin_settings
from jaxcdf.diagnostics import JaxcdfWarning, make_progress_bar, warn, warning_filter_lock

from .config import Source, load_config
from .devices import broadcast_from_main
from .docstrings import with_simulation_docs
from .execution import make_runners
from .fingerprints import compute_method_signature
from .record import describe_outdated_methods, make_record
from .results import Record, Results, make_results
from .scenarios import make_scenarios
from .store import Store
from .tables import MetricAccumulator


def _load_stored(
    store: Store, stored: Record, current: Record, accumulators: list[MetricAccumulator]
) -> str:
    """Add the stored replicates, and return a note if other versions of the methods made them."""
    requested_count = current["config"]["replicates"]
    for index, accumulator in enumerate(accumulators):
        for records in store.read(index, requested_count):
            accumulator.add(records)
    if not (versions := describe_outdated_methods(stored, current)):
        return ""
    note = (
        f"{store.directory} holds the replicates of {versions}. Two versions are never mixed, so "
        "none can be added. Choose another directory to run the present one."
    )
    if any(accumulator.count < requested_count for accumulator in accumulators):
        if requested_count > stored["config"]["replicates"] or store.has_new_scenarios:
            raise ValueError(note)
        warn(f"The tables are of an unfinished run. {note}", JaxcdfWarning)
    return note


@with_simulation_docs
def simulate(
    config: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    quiet: bool = False,
    **overrides: object,
) -> Results | None:
    """Run a Monte Carlo experiment on the coverage of bands.

    The keywords after `quiet` are the keys of a config, and override it. The manual's page on
    simulations describes each. Most take a list of values to sweep.

    Parameters
    ----------
    config : dict or path
        The experiment, or a TOML file that holds it.
    out : path, optional
        A directory for the replicates, tables and figures. A later call resumes from it, and may
        add replicates or values of a swept setting.
    quiet : bool
        True to show no progress bar.
    **overrides
        Any of the following keys of a config.
    model, params, n, replicates, seed
        What to draw the samples from, how many rows and samples, and the seed.
    x, t, q, targets
        Where the bands are evaluated, and whether for the CDF, quantiles or the mean.
    estimator, bandwidth, degree, kernel, refine, trim, neighbours
        How each sample is fitted. By default it is by the paper's estimator and cross-validation.
    bands, measures, supremum
        The bands to evaluate, if any, your own figures of each, and whether to record the theorem's
        suprema.
    statistics
        Functions `f(key, x, y, fitted)` by name, each of which gives a number for every replicate.
    dtype, chunk
        The precision, and the number of replicates that are run and saved together.

    Returns
    -------
    Results or None
        The tables. Of several processes, only the first gets them.

    Examples
    --------
    {results}
    >>> results.coverage.coverage.round(2).tolist()
    [0.3, 0.3, 0.0, 0.0]
    """
    settings, models, references = load_config(config, **overrides)
    is_main, total, note = jax.process_index() == 0, settings.replicates, ""
    store = Store(Path(out)) if out is not None and is_main else None
    with pin_settings(settings.dtype == "float64"), contextlib.ExitStack() as stack:
        scenarios = make_scenarios(settings, models, references)
        runners = make_runners(scenarios, settings)
        is_checked = out is not None and references.has_methods
        signatures = list(map(compute_method_signature, scenarios, runners)) if is_checked else []
        record = make_record(settings, scenarios, signatures)
        accumulators = [
            MetricAccumulator(scenario, partial(store.read, index, total) if store else None)
            for index, scenario in enumerate(scenarios)
        ]
        try:
            if store:
                current, record = record, stack.enter_context(store.open(record, scenarios))
                note = _load_stored(store, record, current, accumulators)
        except Exception:
            broadcast_from_main([-1] * len(scenarios))
            raise
        counts = broadcast_from_main([total if note else one.count for one in accumulators])
        if counts.min() < 0:
            raise ValueError("The first process could not use the output directory; see its error")
        style: Any = {"initial": int(counts.sum()), "delay": 1, "leave": True}
        arguments = "Simulating", "replicates", total * len(scenarios), quiet or not is_main
        bar = stack.enter_context(make_progress_bar(*arguments, **style))
        for index, (runner, accumulator) in enumerate(zip(runners, accumulators, strict=True)):
            for start in range(int(counts[index]), total, runner.size):
                records = runner.run(start, min(runner.size, total - start))
                if store:
                    store.write(index, start, records)
                accumulator.add(records)
                bar.update(len(records["bandwidth"]))
        if not is_main:
            return None
        stack.enter_context(warning_filter_lock)
        results = make_results(scenarios, accumulators, record, note)
        if store:
            from .figures import make_example_figures

            h = np.nan if note else float(accumulators[0].unaggregated["bandwidth"][0][0, 0])
            results.write(store.directory, make_example_figures(scenarios[0], settings.seed, h))
        return results
