import atexit
import gc
import os
import shutil
import sys
import tempfile

import jax
import numpy as np
import pytest
from hypothesis import settings

# Compiling is most of the tests' time, so XLA skips its optimisations here. Tests that ask for
# the `optimised` fixture check the code that users run, and `XLA_FLAGS= pytest` does so for all.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault(
    "XLA_FLAGS", QUICK + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
os.environ["MPLBACKEND"] = "agg"
# Tracing is most of the rest. It is a tenth faster with less bookkeeping and fewer collections.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 1000)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # workers and their children share a cache
    directory = tempfile.mkdtemp(prefix="jaxcdf-tests-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = directory

settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_sessionfinish():
    gc.freeze()  # or the collections at exit walk all of JAX's caches, for many seconds


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one entry with each compilation."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def optimised():
    """The environment for a child process that compiles as users' do."""
    return {
        k: v for k, v in os.environ.items() if not k.startswith(("XLA_FLAGS", "JAX_COMPILATION"))
    }


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


@pytest.fixture(autouse=True, scope="session")
def _constants_suit_both_precisions():
    """JAX remembers the precision at which it first traced a NumPy array, so each must be cast."""
    yield
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxcdf.")]
    for name, value in (item for module in modules for item in vars(module).items()):
        if isinstance(value, np.ndarray) and value.dtype.itemsize == 8:
            for is_wide in (False, True):
                with jax.enable_x64(is_wide):
                    events = jax.eval_shape(lambda value=value: value).dtype
                assert (events.itemsize == 8) == is_wide, name
