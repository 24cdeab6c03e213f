"""The public tests and contrasts."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.bands.base import DEFAULT_LEVEL, Target
from jaxcdf.core.inference.averages import estimate_propensities
from jaxcdf.core.inference.contrast import Contrast, DoublyRobust
from jaxcdf.core.inference.family import Family
from jaxcdf.core.inference.hypotheses import DEFAULT_RESAMPLES, run_test
from jaxcdf.core.numerics.types import Numbers, Point
from jaxcdf.core.results import Edges
from jaxcdf.core.validation import check_choice, check_condition

from .docstrings import core_function
from .model import ConditionalDistribution, Options, check_fitted, read_kernel_model


class SignificanceResult(NamedTuple):
    """The result of `test_hypothesis`.

    Attributes
    ----------
    statistic, pvalue : jax.Array
        The largest standardised departure from the null, and its p-value.

    Examples
    --------
    >>> from jaxcdf import core
    >>> statistic, pvalue = core.SignificanceResult(2.5, 0.02)
    """

    statistic: Array
    pvalue: Array


def _check_column(fitted: ConditionalDistribution, column: int) -> int:
    return int(check_choice("column", column, range(len(fitted._sample.x))))


@core_function
def test_hypothesis(
    fitted: ConditionalDistribution,
    hypothesis: str | Family,
    *,
    column: int | None = None,
    key: Array | None = None,
    resamples: int = DEFAULT_RESAMPLES,
) -> SignificanceResult:
    """Test a null about how y depends on x. The result does not depend on the fit's estimator.

    Parameters
    ----------
    {fitted, hypothesis}
    column : int, optional
        The index of the column to test, given the others. By default all are tested together.
    key : jax.Array, optional
        The key of the resamples, `jax.random.key(0)` by default.
    {test_resamples}

    Returns
    -------
    SignificanceResult
        The `statistic` and the `pvalue`.

    Examples
    --------
    {sample}
    >>> print(f"{core.test_hypothesis(core.fit(x, y, 0.5), 'linear').pvalue:.3f}")
    0.001
    """
    check_fitted(fitted)
    column = column if column is None else _check_column(fitted, column)
    key = jax.random.key(0) if key is None else key
    outcome = run_test(fitted.pipeline, hypothesis, column, key, resamples)
    return SignificanceResult(*map(fitted._sample.cast, outcome[:2]))


vars(test_hypothesis)["__test__"] = False  # or pytest collects it wherever it is imported


@core_function
def estimate_contrast(
    fitted: ConditionalDistribution,
    column: int,
    reference: Numbers,
    value: Numbers,
    t: Numbers | None = None,
    *,
    q: Numbers | None = None,
    horizon: Numbers | None = None,
    level: float = DEFAULT_LEVEL,
    simultaneous: str = "all",
) -> Contrast:
    """Compare the distributions that the rows would have at two values of a column.

    Parameters
    ----------
    {fitted}
    column : int
        The index of the column.
    reference, value : float
        Two values that rows have in it. The difference is that at `value` minus that at the other.
    {target, horizon, contrast_claim}

    Returns
    -------
    Contrast
        The bands for the difference and for each side, of the shape of t or q.

    Examples
    --------
    {sample}
    >>> treated = rng.random(200) < x / 4 + 0.1
    >>> fitted = core.fit(np.c_[x, treated], y + treated, estimator="auto")
    >>> np.array(core.estimate_contrast(fitted, 1, 0, 1).difference.curves, float).round(1)
    array([1.1, 0.9, 1.3])
    """
    check_fitted(fitted)
    column, method = _check_column(fitted, column), DoublyRobust(level, simultaneous)
    target, at, horizon = fitted._read_target(t, q, horizon)
    shape, sample = np.shape(at), fitted._sample
    at = (np.inf if horizon is None else horizon) if target is Target.MEAN else at
    for name, given in (("reference", reference), ("value", value)):
        mask = (sample.recorded_x[column] == sample.cast(given)) & (sample.weight > 0)
        check_condition(mask.any(), f"No row has the {name} {given} in column {column}")
    values = sample.cast([value, reference])
    propensities = estimate_propensities(fitted.pipeline, values, column=column)
    arguments = column, values, propensities, target, sample.cast(at).ravel()
    *bands, rare_fraction = method.compute_contrast(fitted.pipeline, *arguments)

    def reshape(band: Edges) -> Edges:
        estimate, lower, upper = (sample.cast(curve).reshape(shape) for curve in band.curves)
        return Edges(estimate, lower, upper, band.status)

    difference, first, second = map(reshape, bands)
    return Contrast(difference, first, second, sample.cast(rare_fraction))


@core_function
def compute_cramer_von_mises(
    x: Numbers,
    y: Numbers,
    h: Numbers,
    at: Numbers,
    cdf: Callable[[Array, Array], Array],
    **options: Unpack[Options],
) -> Array:
    """The statistic of the R package cvmgof: n √h times the mean over `at` of ∫ (F̂ − F₀)² dF₀.

    F̂ is the paper's raw estimate. Its null distribution depends on the design, so for a p-value
    give a `Family` to `test_hypothesis`.

    Parameters
    ----------
    {x, y, h, at}
    cdf : callable
        The continuous F₀ as `cdf(x, t)` in JAX, for one point x and a vector of t.
    {options}

    Returns
    -------
    jax.Array
        The statistic. With several columns, h is the product of their bandwidths.

    References
    ----------
    Azaïs, Ferrigno and Martinez (2021), *cvmgof: an R package for Cramér–von Mises goodness-of-fit
    tests in regression models*.

    Examples
    --------
    {sample}
    >>> from jax.scipy.stats import norm
    >>> at = np.linspace(0.3, 2.7, 25)
    >>> statistic = core.compute_cramer_von_mises(x, y, 0.5, at, lambda x, t: norm.cdf(t))
    >>> print(f"{statistic:.1f}")
    9.7
    """
    model = read_kernel_model("compute_cramer_von_mises", x, y, **options)._with_bandwidth(h)
    model._check_uncensored()
    fitted, sample = model.pipeline.kernel_estimate, model.pipeline.sample

    def integrate(point: Point) -> Array:
        distribution = fitted.at(point)
        levels = jnp.pad(cdf(model._drop_column_axis(point), sample.y), 1, constant_values=(0, 1))
        steps = jnp.pad(distribution.raw(sample.y), (1, 0))
        return distribution.or_nan(
            ((levels[1:] - steps) ** 3 - (levels[:-1] - steps) ** 3).sum() / 3
        )

    integrals = fitted.map(integrate, model._read_points(at)[0], sample.size)
    return sample.n * jnp.sqrt(fitted.smoother.h.prod()) * integrals.mean()
