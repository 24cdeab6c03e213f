"""Gradient refinement of bandwidths with optax: in log h, and in the logit for categories."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcdf.core.numerics.compilation import get_cache_entry, jit, pin_numerics
from jaxcdf.core.numerics.control_flow import fori_loop, tree_where, while_loop
from jaxcdf.core.numerics.linalg import take_rprop_step
from jaxcdf.core.numerics.types import Point, RowValues
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.kernels import EPANECHNIKOV
from jaxcdf.core.smoothing.local_polynomial import Smoother

from .criterion import Algorithm, compute_scores

if TYPE_CHECKING:
    from optax import GradientTransformation

Optimizer: TypeAlias = "GradientTransformation | None"  # None selects Rprop
DEFAULT_STEPS = 40
_STEP_TOLERANCE = 1e-3  # in log h
_MAX_OFFSET = 8.0  # of log h from its initial value
_INITIAL_PARAMETER = 1.0  # trust-ratio optimizers such as LARS cannot leave zero
_NEWTON_STEPS = 4
_MAX_NEWTON_STEP = 0.02  # in log h; a longer one means that the descent did not reach a minimum


class Descent(NamedTuple):
    initial_h: Point
    offset: Point  # the parameter, relative to `initial_h`
    optimizer_state: PyTree
    best_h: Point
    best_score: Array
    idle_count: Array  # consecutive steps with a negligible change in h or in the score
    last_score: Array


def _make_optimizer(optimizer: Optimizer) -> "GradientTransformation":
    import optax  # deferred: most fits never refine, and the import is slow

    if optimizer is None:  # `optax.rprop` applies each step one evaluation late, and overshoots
        optimizer = optax.GradientTransformation(
            lambda params: (jnp.full_like(params, 0.25), jnp.zeros_like(params)),
            lambda gradient, state, params=None: take_rprop_step(gradient, state),
        )
    return optax.with_extra_args_support(optimizer)


def _update(
    optimizer: Optimizer, state: PyTree, offset: Point, value: Array, grad: Point, loss: Callable
) -> tuple[Point, PyTree]:
    extras = {"value": value, "grad": grad, "value_fn": lambda at: loss(at - _INITIAL_PARAMETER)}
    return _make_optimizer(optimizer).update(grad, state, offset + _INITIAL_PARAMETER, **extras)


def intern_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the first optimizer seen with the same program, so that nothing is compiled again."""
    if optimizer is None:
        return None

    def update_once(offset: Array, state: PyTree) -> PyTree:
        return _update(optimizer, state, offset, offset.sum(), offset, jnp.sum)

    try:
        init = jax.jit(_make_optimizer(optimizer).init).lower(np.zeros(2))
        text = init.as_text() + jax.jit(update_once).lower(np.zeros(2), init.out_info).as_text()
    except Exception as error:
        raise ValueError(
            f"The optimiser cannot refine a bandwidth ({type(error).__name__}: {error!s:.200}). "
            "Use one such as optax.adam(0.05) or optax.lbfgs(), or the default."
        ) from error
    return get_cache_entry(text).setdefault("optimizer", optimizer)


def _apply_offset(smoother: Smoother, h: Point, offset: Point) -> Point:
    scaled = h * jnp.exp(offset)
    is_continuous = jnp.array([kind == "continuous" for kind in smoother.kinds])
    return scaled / jnp.where(is_continuous, 1, scaled + (1 - h))


@jit("optimizer")
def _initialize(h: Point, optimizer: Optimizer) -> Descent:
    offset, infinity = jnp.zeros_like(h), jnp.full((), jnp.inf, h.dtype)
    state = _make_optimizer(optimizer).init(offset + _INITIAL_PARAMETER)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    return Descent(h, offset, state, h, infinity, jnp.zeros((), jnp.int32), infinity)


@jit("optimizer")
def _take_step(
    descent: Descent, sample: Sample, smoother: Smoother, term_weights: Array, optimizer: Optimizer
) -> Descent:
    """Score the current bandwidths exactly, record them if they are the best, and update them."""
    # The uniform kernel's criterion is piecewise constant, so a smooth kernel gives the gradient.
    is_uniform = smoother.kernel.power == 0
    surrogate = smoother.replace(kernel=EPANECHNIKOV) if is_uniform else smoother

    def compute_loss(offset: Point) -> tuple[Array, Array]:
        h = _apply_offset(smoother, descent.initial_h, offset)
        h = h * smoother.kernel.width / surrogate.kernel.width
        score = compute_scores(sample, surrogate.replace(h=h[None]), term_weights)[0]
        return 100 * jnp.log(score), score  # per cent, which suits the usual learning rates

    offset, state = descent.offset, descent.optimizer_state
    (loss, score), gradient = jax.value_and_grad(compute_loss, has_aux=True)(offset)
    h = _apply_offset(smoother, descent.initial_h, offset)
    if is_uniform:
        score = compute_scores(sample, smoother.replace(h=h[None]), term_weights)[0]
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    step, state = _update(optimizer, state, offset, loss, gradient, lambda at: compute_loss(at)[0])
    best = tree_where(score < descent.best_score, (h, score), (descent.best_h, descent.best_score))
    tolerance = 1e-8 if smoother.is_univariate else 0.1 / sample.n
    is_flat = jnp.abs(score - descent.last_score) <= tolerance * score
    is_idle = (is_flat | (jnp.abs(step).max() < _STEP_TOLERANCE)) & (optimizer is None)
    offset = jnp.clip(offset + step, -_MAX_OFFSET, _MAX_OFFSET)
    idle_count = jnp.where(is_idle, descent.idle_count + 1, 0)
    return Descent(descent.initial_h, offset, state, *best, idle_count, score)


def descend(
    sample: Sample,
    smoother: Smoother,
    term_weights: RowValues,
    optimizer: Optimizer = None,
    steps: int | Array = DEFAULT_STEPS,
    on_step: Callable[[], object] = lambda: None,
) -> Descent:
    """Refine `smoother.h`. The result never scores worse than the initial bandwidths."""

    def take_step(state: tuple[Any, Descent]) -> tuple[Any, Descent]:
        on_step()
        return state[0] + 1, _take_step(state[1], sample, smoother, term_weights, optimizer)

    initial = 0, _initialize(smoother.h, optimizer)
    return while_loop(lambda s: (s[0] <= steps) & (s[1].idle_count < 3), take_step, initial)[1]


def _score_offset(data: PyTree, algorithm: Algorithm | None, h: Point, offset: Point) -> Array:
    sample, smoother, term_weights = data
    smoother = smoother.replace(h=_apply_offset(smoother, h, offset)[None])
    return compute_scores(sample, smoother, term_weights, algorithm=algorithm)[0]


def _polish(data: PyTree, h: Point) -> Point:
    """Take Newton steps, each accepted only if it is short and scores no worse."""
    eps = float(jnp.finfo(h.dtype).eps)
    spacing = eps ** (1 / 3)
    offsets = spacing * jnp.eye(len(h) + 1, len(h), dtype=h.dtype)

    def take_step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best_h, best_score, trial = state
        evaluate = jax.value_and_grad(functools.partial(_score_offset, data, None, trial))
        scores, gradients = lax.map(evaluate, offsets)
        step = -jnp.linalg.solve((gradients[:-1] - gradients[-1]) / spacing, gradients[-1])
        step = jnp.where(abs(step).max() < _MAX_NEWTON_STEP, step, 0)
        is_accepted = scores[-1] <= best_score * (1 + 16 * eps)
        best_h, best_score = tree_where(is_accepted, (trial, scores[-1]), (best_h, best_score))
        return best_h, best_score, _apply_offset(data[1], trial, step)

    return fori_loop(_NEWTON_STEPS, take_step, (h, jnp.full((), jnp.inf, h.dtype), h))[0]


@jax.custom_jvp
def _attach_implicit_gradient(data: PyTree, h: Point) -> Point:
    return h


@_attach_implicit_gradient.defjvp
@pin_numerics()  # it is traced after the public call has returned
def _differentiate_minimum(primals: PyTree, tangents: PyTree) -> tuple[Point, Point]:
    (data, h), zero = primals, jnp.zeros_like(primals[1])

    def compute_gradient(data: PyTree, offset: Point) -> Point:
        return jax.jacfwd(functools.partial(_score_offset, data, "direct", h))(offset)

    shift = jax.jvp(lambda data: compute_gradient(data, zero), (data,), (tangents[0],))[1]
    offset = -jnp.linalg.pinv(jax.jacfwd(compute_gradient, 1)(data, zero)) @ shift
    return h, jax.jvp(functools.partial(_apply_offset, data[1], h), (zero,), (offset,))[1]


@jit("optimizer")
def minimize_criterion(
    sample: Sample, smoother: Smoother, term_weights: Array, optimizer: Optimizer, steps: Any
) -> Point:
    """Return the minimum near `smoother.h`, with its implicit derivative in the data."""
    data = sample, smoother, term_weights
    constants = lax.stop_gradient(data)
    h = descend(*constants, optimizer, steps).best_h
    return _attach_implicit_gradient(data, jnp.where(steps > 0, _polish(constants, h), h))
