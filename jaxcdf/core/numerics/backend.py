"""Selects NumPy or JAX for code that is written with `xp` and the helpers of this package.

Compiling the default estimator takes twenty times as long as a first fit in NumPy, so concrete
data run in NumPy. Any JAX transformation runs the same code in JAX.
"""

import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from numpy.typing import DTypeLike

from .device import get_cpu

Result = TypeVar("Result")
_numpy_active = contextvars.ContextVar("numpy_active", default=False)
_MMAP_THRESHOLD_BYTES = 31 * 2**20  # see M_MMAP_THRESHOLD in mallopt(3)


def is_numpy_active() -> bool:
    return _numpy_active.get()


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_staged(*trees: PyTree) -> bool:
    """Return whether a JAX transformation is active, even one for which `trees` are constants."""
    return is_traced(trees) or is_traced(jax.device_put(0))


@contextlib.contextmanager
def use_numpy(active: bool = True) -> Iterator[None]:
    token = _numpy_active.set(active)
    try:
        with np.errstate(all="ignore"):  # as in JAX, an unselected branch of `where` may overflow
            yield
    finally:
        _numpy_active.reset(token)


def _make_proxy(numpy_module: str, jax_module: str) -> object:
    """Return an object that forwards attribute access to the module of the active backend."""
    caches: tuple[dict[str, object], ...] = {}, {}

    class Proxy:
        def __getattribute__(self, name: str) -> object:
            cache = caches[_numpy_active.get()]
            if name not in cache:
                if name.startswith("_"):
                    return object.__getattribute__(self, name)
                module = numpy_module if is_numpy_active() else jax_module
                cache[name] = getattr(importlib.import_module(module), name)
            return cache[name]

    return Proxy()


if TYPE_CHECKING:
    import jax.numpy as xp
    from jax.scipy import special
else:
    xp = _make_proxy("numpy", "jax.numpy")
    special = _make_proxy("scipy.special", "jax.scipy.special")


def asarray(value: Any) -> Any:
    """Convert to a NumPy array, or to a JAX array if `value` holds a tracer."""
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def stop_gradient(tree: Result) -> Result:
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def device_get(tree: Result) -> Result:
    """Convert concrete arrays to NumPy, which keeps float64 outside `jax.enable_x64`."""
    return tree if is_traced(tree) else jax.device_get(tree)


def numpy_if_concrete(function: Callable[..., Result]) -> Callable[..., Any]:
    """Run `function` in NumPy unless an argument is traced."""

    @functools.wraps(function)
    def call(*args: PyTree, **kwargs: PyTree) -> Result:
        with use_numpy(not is_traced(args, kwargs)):
            return function(*device_get(args), **kwargs)

    return call


def dispatch(*, staged: Callable[..., Result], concrete: Callable[..., Result]) -> Callable:
    """Return a function that calls `staged` under a JAX transformation, and else `concrete`."""

    def call(*args: PyTree, **kwargs: PyTree) -> Result:
        is_concrete = is_numpy_active() or not is_staged(args, kwargs)
        return (concrete if is_concrete else staged)(*args, **kwargs)

    return call


@functools.cache
def _get_blas_controller() -> Any:
    importlib.import_module("scipy.linalg")  # threadpoolctl finds only libraries that are loaded
    return importlib.import_module("threadpoolctl").ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, whose pool is up to 50 times slower if processes share the cores.

    The limit is process-wide. A concurrent user of threadpoolctl could save it and restore it
    later, which would make it permanent. So it is set only while the main thread works alone.
    """
    main_thread = threading.main_thread()
    is_alone = threading.current_thread() is main_thread and all(
        thread is main_thread or thread.daemon for thread in threading.enumerate()
    )
    with contextlib.ExitStack() as stack:
        if is_alone:
            stack.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _raise_mmap_threshold() -> None:
    """glibc reuses blocks up to the largest size freed so far, and maps larger ones every time."""
    np.empty(_MMAP_THRESHOLD_BYTES, "uint8")


def _cast_floats(tree: Result, dtype: DTypeLike) -> Result:
    def cast_leaf(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(cast_leaf, tree)


def call_in_numpy(function: Callable[..., Result], *args: PyTree, dtype: Any = float) -> Result:
    """Call `function` in float64 on the CPU, and cast its result to `dtype`."""
    _raise_mmap_threshold()
    with use_numpy(), limit_blas_threads(), jax.enable_x64(True), jax.default_device(get_cpu()):
        return _cast_floats(function(*_cast_floats(args, float)), dtype)
