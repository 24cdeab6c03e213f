"""Replicates that run in NumPy, spread over processes, since they hold the interpreter's lock."""

import gc
from collections.abc import Callable, Sequence

import jax
import joblib
from jaxtyping import PyTree

from jaxcdf.core.numerics.compilation import pin_settings

_MAX_WORKERS = 8  # each has its own working memory
_MIN_PARALLEL_REPLICATES = 100  # fewer take less time than a process needs to start and compile
_IDLE_TIMEOUT_SECONDS = 60  # within which a later run reuses the processes


def count_cores() -> int:
    """Return how many threads or processes a simulation may use."""
    return min(joblib.cpu_count(), _MAX_WORKERS)


def count_workers(replicate_count: float) -> int:
    is_worthwhile = replicate_count >= _MIN_PARALLEL_REPLICATES and jax.process_count() == 1
    return count_cores() if is_worthwhile else 1


def _initialize_worker() -> None:
    jax.config.update("jax_platforms", "cpu")  # or each process would reserve most of a GPU
    gc.freeze()  # or each full collection would walk the objects of every imported module


def _call_pinned(function: Callable[..., PyTree], enable_x64: bool, item: PyTree) -> PyTree:
    with pin_settings(enable_x64):
        return jax.device_get(function(*item))


def map_in_workers(
    function: Callable[..., PyTree], items: Sequence[PyTree], worker_count: int
) -> list[PyTree]:
    """Return `function(*item)` for each item. A single worker is the calling thread."""
    parallel = joblib.Parallel(
        worker_count,
        backend="loky",
        batch_size=1,
        max_nbytes=None,
        initializer=_initialize_worker,
        idle_worker_timeout=_IDLE_TIMEOUT_SECONDS,
    )
    call, enable_x64 = joblib.delayed(_call_pinned), jax.config.values["jax_enable_x64"]
    return parallel(call(function, enable_x64, item) for item in items)
