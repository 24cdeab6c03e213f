"""A chunk of replicates, split evenly over every device of every process.

Its arrays keep one size however many replicates are selected, so that its programs serve them all.
"""

import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxcdf.core.numerics.backend import limit_blas_threads
from jaxcdf.core.numerics.compilation import pin_settings
from jaxcdf.core.numerics.control_flow import scan_batches
from jaxcdf.core.numerics.device import get_device_config, get_devices

from .workers import count_cores

_SHARDED, _REPLICATED = PartitionSpec("replicates"), PartitionSpec()
_BLOCKING = re.compile(r' fft\(|custom_call_target="(lapack_|\w*callback)')


def _make_mesh() -> Mesh:
    return Mesh(np.array(get_devices()), ("replicates",))


class BatchSelection(NamedTuple):
    """Which batches of a chunk to run. The others give zeros."""

    valid_mask: Any  # for each replicate
    thread: Any = np.int32(0)  # the threads take the batches in turn
    thread_count: Any = np.int32(1)


def map_over_devices(
    function: Callable, item_elements: int, shared: PyTree, items: PyTree, selection: BatchSelection
) -> PyTree:
    """Map `function(shared, item)`, which takes `item_elements`, over the selected batches."""
    batched, config = jax.jit(jax.vmap(function, (None, 0))), get_device_config()
    min_elements = config.batch_elements * config.min_batches // config.chunk_replicates

    def run_shard(shared: PyTree, items: PyTree, selection: BatchSelection) -> PyTree:
        def run_batch(index: Array, batch: PyTree) -> tuple[Array, PyTree]:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(batched, shared, batch[0]))
            is_assigned = batch[1][0] & (index % selection.thread_count == selection.thread)
            result = lax.cond(is_assigned, lambda: batched(shared, batch[0]), lambda: zeros)
            return index + 1, result

        batches = items, selection.valid_mask
        return scan_batches(run_batch, np.int32(0), batches, max(item_elements, min_elements))[1]

    specs = _REPLICATED, _SHARDED, BatchSelection(_SHARDED, _REPLICATED, _REPLICATED)
    options: Any = {"in_specs": specs, "out_specs": _SHARDED, "check_vma": False}
    return jax.shard_map(run_shard, mesh=_make_mesh(), **options)(shared, items, selection)


def _count_threads() -> int:
    if not get_device_config().prefers_loops or len(get_devices()) > 1:
        return 1
    return count_cores()


@functools.lru_cache(maxsize=64)
def may_block(program: jax.stages.Compiled) -> bool:
    """Whether it has a step that can hold a thread of XLA's pool while it waits for the others."""
    return bool(_BLOCKING.search(program.as_text() or ""))


def get_chunk_size(elements: int, requested: int | None) -> int:
    """Return the replicates per chunk: `requested`, or enough for a file, within the budget."""
    device_count, config = len(get_devices()), get_device_config()
    default = max(1, min(config.chunk_elements // elements, config.chunk_replicates))
    size = min(-(-requested // device_count), 64 * default) if requested else default
    return device_count * size


class Chunk:
    """The first `count` of `size` slots, assigned to the devices round-robin."""

    def __init__(self, size: int, count: int) -> None:
        self.count, self._order = count, np.arange(size).reshape(-1, len(get_devices())).T.ravel()
        self.selection = BatchSelection(self._shard_array(self._order < count))

    def _shard_array(self, values: np.ndarray) -> jax.Array:
        sharding = NamedSharding(_make_mesh(), _SHARDED)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def shard(self, tree: PyTree) -> PyTree:
        """From arrays with a row for each replicate."""
        rows = np.minimum(self._order, self.count - 1)
        return jax.tree.map(lambda values: self._shard_array(values[rows]), tree)

    def fetch(self, tree: PyTree) -> PyTree:
        """The reverse, on every process."""
        if jax.process_count() > 1:
            tree = multihost_utils.process_allgather(tree, tiled=True)
        rows = np.argsort(self._order)[: self.count]
        return jax.tree.map(lambda values: values[rows], jax.device_get(tree))

    def split(self, tree: PyTree) -> list[PyTree]:
        """Fetch a tree for each replicate."""
        leaves, structure = jax.tree.flatten(self.fetch(tree))
        return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]

    def run_threaded(self, program: Callable[..., Any], *args: Any, blocks: bool) -> Any:
        """Fetch `program(*args, selection)`. Its steps are too small for XLA to share among cores.

        A program that `blocks` runs once at a time, since several could deadlock XLA's pool.
        """
        threads, enable_x64 = np.int32(_count_threads()), jax.config.values["jax_enable_x64"]
        default_device = jax.default_device.value
        if threads == 1 or blocks:
            return self.fetch(program(*args, self.selection))

        def run_thread(thread: np.int32) -> Any:
            selection = BatchSelection(self.selection.valid_mask, thread, threads)
            with pin_settings(enable_x64), jax.default_device(default_device):  # thread-local
                return self.fetch(program(*args, selection))

        with limit_blas_threads(), ThreadPoolExecutor(int(threads)) as pool:
            results = pool.map(run_thread, np.arange(threads, dtype=np.int32))
            return jax.tree.map(lambda *parts: functools.reduce(np.add, parts), *results)


def broadcast_from_main(value: Any) -> np.ndarray:
    if jax.process_count() == 1:
        return np.asarray(value)
    return np.asarray(multihost_utils.broadcast_one_to_all(np.asarray(value)))
