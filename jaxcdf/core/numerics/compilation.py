"""Wrappers of `jax.jit`, and the JAX settings that public calls pin."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .backend import (
    call_in_numpy,
    device_get,
    dispatch,
    is_numpy_active,
    is_staged,
    is_traced,
    use_numpy,
)
from .device import CPU, get_device_config
from .types import PyTreeDataclass

Result = TypeVar("Result")


def _has_custom_code(*trees: PyTree) -> bool:
    """jaxlib 0.11 miscompiles `arctan` at 512-bit vectors (jax-ml/jax#39352).

    The package does not call it, but custom code may, and so keeps XLA's default width.
    """

    def is_custom_node(node: object) -> bool:
        return isinstance(node, PyTreeDataclass) and node.runs_custom_code

    leaves = jax.tree.leaves(trees, is_custom_node)
    return any(callable(leaf) or is_custom_node(leaf) for leaf in leaves)


def jit(*static_argnames: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`jax.jit`, with compiler options on the outermost call, where JAX accepts them."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        make_jitted = functools.partial(jax.jit, function, static_argnames=static_argnames)
        default, tuned = make_jitted(), make_jitted(compiler_options=CPU.compiler_options)

        def call_outermost(*args: PyTree, **kwargs: PyTree) -> Result:
            if get_device_config().compiler_options and not _has_custom_code(args, kwargs):
                try:
                    return tuned(*args, **kwargs)
                except jax.errors.JaxRuntimeError as error:
                    if "compile option" not in str(error):  # XLA may drop an option in any release
                        raise
            return default(*args, **kwargs)

        @functools.wraps(function)
        def call(*args: PyTree, **kwargs: PyTree) -> Result:
            if not is_numpy_active():
                return (default if is_staged(args, kwargs) else call_outermost)(*args, **kwargs)
            with use_numpy(False):
                return jax.device_get(call_outermost(*args, **kwargs))

        return call

    return decorate


def numpy_or_jit_with(
    *static_argnames: str,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Run a function in NumPy and float64 on concrete data, and compile it otherwise.

    The static arguments must be passed by keyword.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        jitted = jit(*static_argnames)(function)
        call = dispatch(
            staged=lambda *args, **static: device_get(jitted(*args, **static)),
            concrete=lambda *args, **static: call_in_numpy(
                functools.partial(function, **static), *args
            ),
        )
        return functools.wraps(function)(call)

    return decorate


def numpy_or_jit(function: Callable[..., Result]) -> Callable[..., Result]:
    return numpy_or_jit_with()(function)


def jit_methods(*method_names: str) -> Callable[[type[Result]], type[Result]]:
    """Let users call those methods of a pytree class with numbers or lists, outside `jit`.

    The first argument is cast to the precision of the pytree, whose leaves may be NumPy arrays.
    """

    def wrap_method(method: Callable[..., PyTree]) -> Callable[..., PyTree]:
        jitted = jit()(method)

        @functools.wraps(method)
        def call(self: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
            if is_numpy_active():
                return method(self, *args, **kwargs)
            dtypes = (jnp.result_type(leaf) for leaf in jax.tree.leaves(self))
            dtype = next(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
            args = (*(jnp.asarray(value, dtype) for value in args[:1]), *args[1:])
            is_fully_traced = all(map(is_traced, jax.tree.leaves(self)))
            return (method if is_fully_traced else jitted)(self, *args, **kwargs)

        return call

    def decorate(cls: type[Result]) -> type[Result]:
        for name in method_names:
            setattr(cls, name, wrap_method(getattr(cls, name)))
        return cls

    return decorate


@functools.lru_cache(maxsize=512)
def get_cache_entry(key: Hashable) -> dict[str, Any]:
    """Return a dict that all callers with an equal `key` share, until it is evicted."""
    return {}


@contextlib.contextmanager
def pin_numerics() -> Iterator[None]:
    """Allow broadcasting and type promotion, and forbid TF32 products, whatever the caller set."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@contextlib.contextmanager
def pin_settings(enable_x64: bool) -> Iterator[None]:
    """Also pin the precision and the PRNG, and allow NaN, by which the core reports failures.

    The draws of JAX's other generators depend on the batch size.
    """
    with (
        pin_numerics(),
        jax.enable_x64(enable_x64),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield
