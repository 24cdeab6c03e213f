"""The size and power of the tests, and the coverage of contrasts, printed as Markdown tables.

    python benchmarks/inference.py [--samples N] [SECTION ...]

A test does not depend on the estimator, so most samples get the paper's at a fixed bandwidth.
"""

import functools
import time
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from figures import save_dot_plot
from harness import parse_sections, print_header, print_row
from jax.scipy import stats as jax_stats
from scipy import special, stats

import jaxcdf
from jaxcdf import core

jax.config.update("jax_enable_x64", True)
SIZES, LEVEL = (100, 1000), 0.05

# Each draws y of mean m at x. Only the third depends on x in any other way.
RESPONSES = {
    "skewed": lambda rng, x, m: m + rng.exponential(size=len(x)) - 1,
    "heavy-tailed": lambda rng, x, m: m + rng.standard_t(3, len(x)),
    "heteroscedastic": lambda rng, x, m: m + np.exp(2 * x - 1) * (rng.gamma(4, 0.5, len(x)) - 2),
    "counts": lambda rng, x, m: rng.poisson(m),
    "binary": lambda rng, x, m: rng.random(len(x)) < m / 5,
}
FAMILIES = {
    "skewed": core.Family(
        lambda p, x, t: jax_stats.expon.cdf(t, 0, jnp.exp(p[0] + p[1] * x)), [0, 0]
    ),
    "heavy-tailed": core.Family(
        lambda p, x, t: jax_stats.cauchy.cdf(t, p[0] + p[1] * x, jnp.exp(p[2])), [0, 0, 0]
    ),
    "heteroscedastic": core.Family(
        lambda p, x, t: jax_stats.norm.cdf(t, p[0] + p[1] * x, jnp.exp(p[2] + p[3] * x)), [0] * 4
    ),
    "counts": core.Family(
        lambda p, x, t: jax_stats.poisson.cdf(t, jnp.exp(p[0] + p[1] * x)), [0, 0]
    ),
}
FAMILY_MEMBERS = {
    "skewed": lambda rng, x: rng.exponential(np.exp(x)),
    "heavy-tailed": lambda rng, x: x + rng.standard_cauchy(len(x)),
    "heteroscedastic": lambda rng, x: rng.normal(x, np.exp(x)),
    "counts": lambda rng, x: rng.poisson(np.exp(1 + x)),
}


def repeat(name, sample_count, evaluate):
    """Return the mean of `evaluate(rng)`, with seeds that differ between the names."""
    seeds = ([zlib.crc32(name.encode()), index] for index in range(sample_count))
    return np.mean([evaluate(np.random.default_rng(seed)) for seed in seeds], axis=0)


def rejects(rng, hypothesis, x, y, column=None, **options):
    fitted, key = core.fit(x, y, 1.0, **options), jax.random.key(rng.integers(2**31))
    return core.test_hypothesis(fitted, hypothesis, column=column, key=key).pvalue <= LEVEL


def report(cases, sample_count, sizes=SIZES):
    """Each case is a function of a generator and a row count. Return the rates by case and size."""
    table = []
    for name, case in cases.items():
        rates = [repeat(f"{name} {n}", sample_count, functools.partial(case, n=n)) for n in sizes]
        table.append(rates)
        print_row(name, *(" ".join(f"{r:.3f}" for r in np.atleast_1d(rate)) for rate in rates))
    return np.array(table)


def size(sample_count):
    def evaluate(rng, n, draw):
        x, other = rng.random((2, n))
        flat, rising = draw(rng, other, 1 + 0 * x), draw(rng, x, 1 + 2 * x)
        nulls = ("no_effect", flat), ("increasing", flat), ("linear", rising)
        return [rejects(rng, hypothesis, x, y) for hypothesis, y in nulls]

    print_header("y: no effect, increasing, linear", *SIZES)
    cases = {name: functools.partial(evaluate, draw=draw) for name, draw in RESPONSES.items()}
    labels = [f"{n:,} rows" for n in SIZES]
    series = (dict(zip(labels, rates, strict=True)) for rates in report(cases, sample_count).T)
    panels = dict(zip(("no effect", "increasing", "linear"), series, strict=True))
    save_dot_plot("test-size", list(cases), panels, "fraction of true nulls rejected", LEVEL)


def families(sample_count):
    @functools.partial(jax.jit, static_argnums=0)
    def compute_pvalue(name, key, x, y):
        return core.test_hypothesis(core.fit(x, y, 1.0), FAMILIES[name], key=key).pvalue

    def evaluate(rng, n, name):
        x, key = rng.random(n), jax.random.key(rng.integers(2**31))
        return compute_pvalue(name, key, x, FAMILY_MEMBERS[name](rng, x)) <= LEVEL

    print_header("family", *SIZES)
    report({name: functools.partial(evaluate, name=name) for name in FAMILIES}, sample_count)


def adjusted(sample_count):
    """The tested column has a correlation of about 0.7 with another, which acts on y."""

    def evaluate(rng, n, draw):
        z = rng.random(n)
        x = np.c_[special.ndtr(4 * z - 2 + rng.normal(size=n)), z]
        mean = 2 + np.sin(5 * z)
        flat, rising = draw(rng, z, mean), draw(rng, z, mean + x[:, 0])
        nulls = ("no_effect", flat), ("increasing", flat), ("linear", rising)
        return [rejects(rng, hypothesis, x, y, 0) for hypothesis, y in nulls]

    print_header("y: no effect, increasing, linear", *SIZES)
    names = "heteroscedastic", "heavy-tailed", "binary"
    report({k: functools.partial(evaluate, draw=RESPONSES[k]) for k in names}, sample_count)


def dependent(sample_count):
    def run_all(rng, x, y, **options):
        return [
            rejects(rng, null, x, y, **options) for null in ("no_effect", "increasing", "linear")
        ]

    def evaluate_clusters(rng, n, count):
        labels = np.arange(n) % count
        x = (2 * rng.random(count)[labels] + rng.random(n)) / 3
        return run_all(rng, x, rng.normal(size=count)[labels] + rng.normal(size=n), cluster=labels)

    def evaluate_series(rng, n, correlation):
        y = np.convolve(rng.normal(size=n + 99), correlation ** np.arange(100), "valid")
        return run_all(rng, np.arange(n) / n, y, serial=True)

    def evaluate_censored(rng, n):
        x, times = rng.random(n), rng.weibull(1.5, n)
        limits = rng.exponential(np.exp(1 - 2 * x))
        return rejects(rng, "no_effect", x, np.minimum(times, limits), event=times <= limits)

    print_header("rows: no effect, increasing, linear", *SIZES)
    cases = {f"{k} clusters": functools.partial(evaluate_clusters, count=k) for k in (10, 40)}
    for correlation in (0.3, 0.7):
        name = f"a series of correlation {correlation}"
        cases[name] = functools.partial(evaluate_series, correlation=correlation)
    report(cases | {"censored, more at a higher x": evaluate_censored}, sample_count)


def power(sample_count):
    def evaluate_trend(rng, n):
        x = rng.random(n)
        y = 3.28 * np.sqrt(12 / n) * x + rng.normal(size=n)
        return rejects(rng, "no_effect", x, y), stats.linregress(x, y).pvalue <= LEVEL

    def evaluate_spread(rng, n):
        x = rng.random(n)
        return rejects(rng, "no_effect", x, rng.normal(0, {100: 4, 1000: 1.5}[n] ** x))

    def evaluate_skew(rng, n):
        x, shape = rng.random(n), {100: 0.5, 1000: 6}[n]
        noise = (rng.gamma(shape, size=n) - shape) / np.sqrt(shape)
        return rejects(rng, "no_effect", x, np.where(x > 0.5, noise, -noise))

    print_header("alternative", *SIZES)
    cases = {
        "a line: this test, least squares": evaluate_trend,
        "the spread grows 4 times, or 1.5 times": evaluate_spread,
        "the skewness flips from -2.8 to 2.8, or from -0.8 to 0.8": evaluate_skew,
    }
    report(cases, sample_count)


def draw_trial(rng, n, is_skewed):
    """Return the columns, the response, the true propensity, and both potential responses."""
    z = rng.uniform(-1, 1, (2, n))
    propensity = special.expit(1.5 * z[0] + np.abs(z[1]) - 0.5)
    base = z[0] + np.sin(2 * z[1]) + z[1] ** 2
    noise = rng.normal(0, 0.5, n)
    outcomes = np.array([base + noise, base + 0.5 + z[0] / 4 + 1.3 * noise])
    outcomes = np.exp(outcomes / 2) if is_skewed else outcomes
    treated = rng.random(n) < propensity
    columns = {"first": z[0], "second": z[1], "treated": treated}
    return columns, np.where(treated, outcomes[1], outcomes[0]), propensity, outcomes


def measure_weighting_width(treated, y, propensity):
    """Return that of the normalised inverse-propensity interval for the mean difference."""
    arms = treated / propensity, ~treated / (1 - propensity)
    first, second = (w / w.sum() * (y - np.average(y, weights=w)) for w in arms)
    return 2 * 1.96 * np.linalg.norm(first - second)


def contrasts(sample_count):
    def evaluate(rng, n, is_skewed):
        columns, y, propensity, _ = draw_trial(rng, n, is_skewed)
        contrast = functools.partial(jaxcdf.fit(columns, y).estimate_contrast, "treated")
        bands = contrast(target="mean"), contrast(q=q), contrast(t=truths[is_skewed][-1])
        covered = [
            ((band.lower <= truth) & (truth <= band.upper)).all()
            for band, truth in zip(bands, truths[is_skewed], strict=False)
        ]
        weighting = measure_weighting_width(columns["treated"], y, propensity)
        return *covered, (bands[0].upper - bands[0].lower) / weighting

    q, truths = [0.1, 0.5, 0.9], []
    for is_skewed in (False, True):
        outcomes = draw_trial(np.random.default_rng(0), 4_000_000, is_skewed)[-1]
        t = np.quantile(outcomes, np.linspace(0.02, 0.98, 25))
        values = outcomes.mean(axis=1), np.quantile(outcomes, q, axis=1).T
        values += (np.array([np.searchsorted(np.sort(y), t) / len(y) for y in outcomes]),)
        truths.append([*(second - first for first, second in values), t])
    print_header(
        "y: coverage of the mean, three quantiles and the CDF; width over weighting's", 500
    )
    names = "normal", "lognormal"
    cases = {name: functools.partial(evaluate, is_skewed=bool(k)) for k, name in enumerate(names)}
    report(cases, sample_count, [500])


def times(_):
    def measure(function):
        function()
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    rng = np.random.default_rng(0)
    x = rng.random((1000, 3))
    y = rng.normal(x[:, 0], np.exp(x[:, 0]))
    print_header("a test's time over the fit's", "no effect", "linear", "increasing", "a family")
    for name, columns, column in (("one covariate", x[:, 0], None), ("three", x, "x0")):
        make_fit = functools.partial(jaxcdf.fit, columns, y)
        fit, unit = make_fit(), measure(make_fit)
        jobs = [(null, column) for null in ("no_effect", "linear", "increasing")]
        jobs += [(FAMILIES["heteroscedastic"],)] * (column is None)
        seconds = (measure(functools.partial(fit.test_hypothesis, *job)) for job in jobs)
        print_row(name, *(f"{value / unit:.1f}" for value in seconds))


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxcdf.JaxcdfWarning)
    sections = size, families, adjusted, dependent, power, contrasts, times
    chosen, count = parse_sections(__doc__, sections, "samples", type=int, default=1000)
    for section in chosen:
        section(count)
