"""Data, clocks and tables shared by the benchmarks."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

DESIGNS = ("uniform", "clustered", "heavy-tailed", "tied")
PAPER_EXPERIMENT = {
    "model": "sine",
    "n": 100,
    "x": [0, 0.7],
    "trim": 0,
    "bands": [{"method": "envelope", "x_unit": 1}],
}


def make_data(n, design="uniform", seed=2027):
    rng = np.random.default_rng(seed)
    x = {
        "uniform": lambda: rng.uniform(size=n),
        "clustered": lambda: rng.choice(rng.uniform(size=9), n) + rng.normal(0, 0.004, n),
        "heavy-tailed": lambda: 0.5 + 0.1 * rng.standard_t(1.5, n),
        "tied": lambda: rng.integers(0, 60, n) / 59,
    }[design]()
    return x, np.cos(7 * x) + (0.3 + 0.2 * np.sin(x) ** 2) * rng.normal(size=n)


def make_table(row_count, column_count=1, level_count=0):
    """Return a frame of y, numeric columns of which up to three matter, and any category."""
    import pandas as pd  # deferred, since a cold time would otherwise exclude its import

    x, y = make_data(row_count)
    rng, table = np.random.default_rng(1), pd.DataFrame({"y": y, "x0": x})
    for k in range(1, column_count):
        table[f"x{k}"] = rng.uniform(size=row_count)
        table["y"] += (k < 3) * table[f"x{k}"] ** k
    if level_count:
        codes = rng.integers(level_count, size=row_count)
        table["level"], table["y"] = pd.Categorical(codes), table.y + codes % 3 / 2
    return table


def time_once(job):
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def time_warm(*jobs, budget=1.5):
    """Each job's least time after a first call. They take turns, to share any noise."""

    def time_job(job):
        # OpenMP's threads spin for a while after numba's turn, which would slow a short job.
        first = time_once(job)
        return first if first > 0.05 else min(time_once(job) for _ in range(4))

    for job in jobs:
        time_once(job)
    rounds, start = [], time.perf_counter()
    while len(rounds) < 2 or (time.perf_counter() - start < budget and len(rounds) < 30):
        rounds.append([time_job(job) for job in jobs])
    minimum = np.min(rounds, axis=0)
    return minimum if len(jobs) > 1 else minimum[0]


def time_in_new_process(setup, job, repeats=0):
    """Seconds for the setup and the job, the peak GiB (Linux only), and each repeat's seconds."""
    script = f"""
import time; start = time.perf_counter()
{setup}
ready = time.perf_counter()
from harness import make_data
begun = time.perf_counter()
{job}
seconds = time.perf_counter() - begun
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
results = [ready - start, seconds, peak / 2**20]
for _ in range({repeats}):
    begun = time.perf_counter()
    {job}
    results.append(time.perf_counter() - begun)
print(results)
"""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    completed = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    if completed.returncode:
        raise RuntimeError(completed.stderr)
    return json.loads(completed.stdout.splitlines()[-1])


def time_cold_and_warm(setup, job):
    """Return the minimum seconds, in two new processes, of the setup, a first and a later call."""
    runs = np.array([time_in_new_process(setup, job, repeats=2) for _ in range(2)])
    return runs[:, 0].min(), runs[:, 1].min(), runs[:, 3:].min()


def parse_sections(description, sections, option=None, **settings):
    """The sections named on the command line, or else all of them, and the option's value."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=", ".join(by_name))
    if option:
        parser.add_argument(f"--{option}", **settings)
    arguments = parser.parse_args()
    return [by_name[name] for name in arguments.sections or by_name], vars(arguments).get(option)


def format_seconds(value):
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def format_three_digits(value):
    return f"{float(f'{value:.3g}'):,g}"


def format_range(values, form=format_three_digits):
    low, high = form(min(values)), form(max(values))
    return low if low == high else f"{low} to {high}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
