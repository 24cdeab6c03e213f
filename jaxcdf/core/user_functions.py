"""Custom functions: their names and keywords, and the wrapper of those written in NumPy."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcdf.core.numerics.backend import is_traced


def get_function_name(function: object) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", "custom")


def accepts_keyword(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError):  # the second for a built-in that has no signature
        return False
    return True


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _copy_to_host(value: Any) -> Any:
    if is_key(value):
        return np.random.default_rng(np.asarray(jax.random.key_data(value)))
    return np.array(value) if isinstance(value, jax.Array | np.ndarray) else value


class HostFunction:
    """Calls a function on its own copies of the arrays, with a NumPy generator for a JAX key."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ValueError(f"on_host needs a function; got {function!r}")
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced(args, kwargs):
            raise ValueError("A function in on_host cannot run under jit, vmap or grad")
        kwargs = {name: _copy_to_host(value) for name, value in kwargs.items()}
        return self.function(*map(_copy_to_host, args), **kwargs)


def on_host(function: Callable[..., Any]) -> HostFunction:
    """Mark a band, a bandwidth rule or a kernel as written in NumPy, SciPy or another library.

    Parameters
    ----------
    function : callable
        It has the signature of one in JAX, and gets a `numpy.random.Generator` in place of a key.

    Returns
    -------
    callable
        The same function, which `fit` and `simulate` then call on the host.

    Examples
    --------
    >>> import jaxcdf
    >>> rule = jaxcdf.on_host(lambda x, y: (max(x) - min(x)) / 4)
    >>> rule([0.0, 2.0], [1.0, 5.0])
    0.5
    """
    return HostFunction(function)
