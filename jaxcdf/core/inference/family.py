"""A user's parametric family, fitted by maximum likelihood."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PyTree

from jaxcdf.core.numerics.arrays import get_previous_float, matmul
from jaxcdf.core.numerics.backend import device_get, dispatch
from jaxcdf.core.numerics.control_flow import sequential_map, while_loop
from jaxcdf.core.numerics.linalg import cholesky, compute_gram, invert_from_factor
from jaxcdf.core.sample import Sample
from jaxcdf.core.tracing import trace_and_compile
from jaxcdf.core.validation import check_condition

from .scores import Levels

_MAX_STEPS, _STEP_SIZES = 200, np.r_[0, 4.0 ** np.arange(-6, 7), 0.5, 2]
_TOLERANCE = 0.01  # of the squared distance to the maximum, in standard errors


@dataclasses.dataclass(frozen=True)
class Family:
    """A parametric family of conditional distributions, as the null of `test_hypothesis`.

    Parameters
    ----------
    cdf : callable
        `cdf(parameters, x, t)` in JAX, for one point x and one threshold t. For a discrete y it
        must be constant between the values of y.
    initial : array or pytree
        The parameters from which the search for the maximum likelihood starts.

    Examples
    --------
    >>> import jaxcdf
    >>> from jax.scipy.stats import norm
    >>> fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())
    >>> line = jaxcdf.core.Family(lambda p, x, t: norm.cdf(t, p[0] + p[1] * x, p[2]), [0, 1, 500])
    >>> fit.test_hypothesis(line).pvalue
    0.001
    """

    cdf: Callable[[Any, Array, Array], Array]
    initial: Any


def _evaluate_row(
    cdf: Callable[..., Array], vector: Array, x: Array, y: Array, is_event: Array
) -> tuple[Array, Array]:
    """Return the CDF just below y and at y, and the log likelihood."""
    limits = jnp.finfo(y.dtype)
    t = jnp.stack([get_previous_float(y), y])
    evaluate = jax.vmap(lambda t: cdf(vector, x, t).astype(y.dtype))
    levels, (_, density) = jax.jvp(evaluate, (t,), (jnp.ones_like(t),))
    mass = levels[1] - levels[0]
    likelihood = jnp.where((mass > limits.eps**0.5) | (density == 0), mass, density)
    likelihood = jnp.where(is_event, likelihood, 1 - levels[1])
    return levels, jnp.log(jnp.maximum(likelihood, limits.tiny))


class _Search(NamedTuple):
    remaining_steps: Array
    vector: Float[Array, " parameters"]
    distance: Array  # squared, to the maximum, in standard errors
    levels: Float[Array, "rows 2"]
    gradients: Float[Array, "rows parameters"]  # of each row's log likelihood


def _maximize_likelihood(
    cdf: Callable[..., Array], initial: Array, weight: Array, rows: PyTree
) -> _Search:
    """The steps are those of Berndt, Hall, Hall and Hausman (1974), which ignore the units."""
    dtype = initial.dtype

    def evaluate(vector: Array) -> tuple[Array, Array]:
        levels, values = jax.vmap(functools.partial(_evaluate_row, cdf, vector))(*rows)
        return jnp.where(weight > 0, values, 0), levels

    def take_step(state: _Search) -> _Search:
        gradients, levels = jax.jacfwd(evaluate, has_aux=True)(state.vector)
        gradients = jnp.nan_to_num(gradients, posinf=0, neginf=0)
        gram, total = compute_gram(gradients.T * weight**0.5), matmul(weight, gradients)
        step = matmul(invert_from_factor(cholesky(gram, float(jnp.finfo(dtype).tiny))), total)
        candidates = state.vector + _STEP_SIZES.astype(dtype)[:, None] * step
        values = sequential_map(lambda vector: matmul(evaluate(vector)[0], weight), candidates)
        best, distance = jnp.argmax(jnp.nan_to_num(values, nan=-jnp.inf)), matmul(step, total)
        remaining_steps = (state.remaining_steps - 1) * (best > 0) * (distance > _TOLERANCE)
        vector = candidates[best * (remaining_steps > 0)]
        return _Search(remaining_steps, vector, distance, levels, gradients)

    zeros = (jnp.zeros((len(weight), count), dtype) for count in (2, len(initial)))
    state = _Search(jnp.int32(_MAX_STEPS), initial, jnp.zeros((), dtype), *zeros)
    return while_loop(lambda state: state.remaining_steps > 0, take_step, state)


def fit_family(family: Family, sample: Sample) -> tuple[PyTree, Levels, Array]:
    """Return the parameters, each row's levels, and the gradient of its log likelihood."""
    x = sample.x[0] if len(sample.x) == 1 else sample.x.T
    event = np.ones(sample.size, bool) if sample.marks.event is None else sample.marks.event
    initial, unravel = ravel_pytree(jax.tree.map(sample.cast, family.initial))
    search = functools.partial(_maximize_likelihood, lambda p, *row: family.cdf(unravel(p), *row))
    run = dispatch(
        staged=search, concrete=lambda *args: trace_and_compile(family.cdf, search, *args)(*args)
    )
    _, vector, distance, levels, gradients = device_get(
        run(initial, sample.weight, (x, sample.y, event))
    )
    is_converged = (distance < 1) & (gradients != 0).any() & (levels == levels).all()
    check_condition(
        is_converged,
        "The family's likelihood has no smooth maximum that the search could reach from its "
        f"initial parameters, {family.initial!r}. Start nearer to a fit of the data.",
    )
    return unravel(vector), Levels(*levels.T), gradients * jnp.where(is_converged, 1, jnp.nan)
