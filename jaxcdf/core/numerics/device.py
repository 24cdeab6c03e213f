"""The sizes and compiler options that differ between a CPU and a GPU."""

import dataclasses
import functools

import jax

_DEFAULT_GPU_BYTES = 12 * 10**9  # JAX's allocation on a 16 GB card, if the device reports none
_BYTES_PER_ELEMENT = 1024  # twice the maximum over the jobs in benchmarks/card.py


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    prefers_loops: bool  # a loop with a small body runs as one kernel, and beats wide operations
    compiler_options: dict[str, int] | None
    batch_elements: int  # per array over all nested batches: the CPU cache or the GPU memory
    sweep_unroll: int  # rows per step of the sweep
    max_non_iid_terms: int  # criterion terms scored in a large dependent or censored sample
    fallback_rows: int  # rows per sweep, where rank sums are too imprecise
    pairs_per_call: int  # points times rows in about a second, between interruption points
    search_limit_factor: int  # multiplies the row limit of a quadratic-time search
    query_limit_factor: int  # multiplies the limit on points times rows of a query
    chunk_elements: int  # rows times points in a simulation chunk
    chunk_replicates: int
    min_batches: int  # per full chunk, so that short runs waste little and threads share evenly
    # The default estimator and its band compile for over a minute, while NumPy takes 0.08 s for a
    # small replicate. So NumPy runs up to this many replicates, or rows times columns in one fit.
    max_numpy_replicates: int
    max_numpy_elements: float


CPU = DeviceConfig(
    prefers_loops=True,
    # XLA stops at 256-bit vectors unless asked, which halves the speed of the sweep on AVX-512.
    # LLVM's expensive passes add compile time and gain nothing here.
    compiler_options={
        "xla_cpu_prefer_vector_width": 512,
        "xla_llvm_disable_expensive_passes": True,
    },
    batch_elements=2**18,
    sweep_unroll=20,
    max_non_iid_terms=1792,
    fallback_rows=128,
    pairs_per_call=2**28,
    search_limit_factor=1,
    query_limit_factor=1,
    chunk_elements=2**20,
    chunk_replicates=500,
    min_batches=64,
    max_numpy_replicates=2000,
    max_numpy_elements=float("inf"),  # compiled, a large fit is hardly faster
)
GPU = DeviceConfig(
    prefers_loops=False,
    compiler_options=None,
    batch_elements=_DEFAULT_GPU_BYTES // _BYTES_PER_ELEMENT,
    sweep_unroll=64,
    max_non_iid_terms=16_384,
    fallback_rows=512,
    pairs_per_call=2**34,
    search_limit_factor=10,
    query_limit_factor=100,
    chunk_elements=2**25,
    chunk_replicates=25_000,
    min_batches=16,
    max_numpy_replicates=2000,
    max_numpy_elements=2**21,
)


@functools.cache
def _make_accelerator_config(device: jax.Device) -> DeviceConfig:
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit", _DEFAULT_GPU_BYTES)
    return dataclasses.replace(GPU, batch_elements=memory_bytes // _BYTES_PER_ELEMENT)


def get_devices() -> list[jax.Device]:
    """Return the devices that `jax.default_device` selects; if it is unset, all default ones."""
    selected = jax.default_device.value  # None, a platform's name or a device
    if selected is None or isinstance(selected, str):
        return jax.devices(selected)
    return [selected] if jax.process_count() == 1 else jax.devices(selected.platform)


def get_device_config() -> DeviceConfig:
    is_unset = jax.default_device.value is None
    if (jax.default_backend() if is_unset else get_devices()[0].platform) == "cpu":
        return CPU
    return _make_accelerator_config(
        next(device for device in get_devices() if device.process_index == jax.process_index())
    )


@functools.cache
def get_cpu() -> jax.Device | None:
    """Return the local CPU device, or None if JAX has no CPU backend."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
