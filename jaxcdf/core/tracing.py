"""Compiling users' functions as they are now.

`jit` caches a function by its identity, and so misses a change to a global or a file that it reads.
Here the code is traced on every call, and an executable is reused only for an identical trace.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcdf.core.numerics.compilation import get_cache_entry
from jaxcdf.core.user_functions import is_key

_trace_id, _trace_ids = jax.make_user_context(), itertools.count()


def _iterate_constants(jaxpr: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield the arrays that a traced program captured, including those of nested programs."""
    if id(jaxpr) in visited_ids:
        return
    visited_ids.add(id(jaxpr))
    yield from getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    operands = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
    yield from (atom.val for atom in operands if np.ndim(getattr(atom, "val", 0)))  # literals
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for nested in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(nested, "eqns"):
                    yield from _iterate_constants(nested, visited_ids)


def trace_and_compile(
    owner: object, function: Callable[..., Any], *args: Any
) -> Callable[..., Any]:
    """Return `function`, which calls the code of `owner`, compiled for arguments like `args`."""
    with _trace_id(next(_trace_ids)):  # which invalidates the traces of the user's own `jit` too
        traced = jax.jit(function, keep_unused=True).trace(*args)
        lowered = traced.lower()
    digest = hashlib.sha256(f"{lowered.in_tree} {lowered.out_tree} {lowered.as_text()}".encode())
    # From JAX 0.12 the text omits captured arrays, but the executable still holds their values.
    for constant in _iterate_constants(traced.jaxpr, set()):
        data = jax.random.key_data(constant) if is_key(constant) else constant
        digest.update(np.asarray(data).tobytes())
    # The text shows neither the device nor the owner's callbacks to Python.
    key = getattr(owner, "func", owner), jax.default_device.value, digest.digest()
    entry = get_cache_entry(key)
    return entry.get("executable") or entry.setdefault("executable", lowered.compile())
