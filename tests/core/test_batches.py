"""Work in batches gives what one pass over all rows gives, on both backends."""

import contextlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcdf.core.numerics.backend import use_numpy
from jaxcdf.core.numerics.control_flow import apply_batches, fold_prefix, sum_batches
from jaxcdf.core.numerics.device import get_device_config

VALUES = np.random.default_rng(0).uniform(1, 2, 23).astype("float32")


@pytest.mark.parametrize("backend", [use_numpy, contextlib.nullcontext], ids=["numpy", "jax"])
@pytest.mark.parametrize("batch_size", [1, 5, 23])
def test_padding_of_the_last_batch_is_not_counted(backend, batch_size):
    elements = get_device_config().batch_elements // batch_size
    with backend():
        total = sum_batches(lambda a, mask: (a * mask).sum(), np.float32(0), VALUES, elements)
        squares = apply_batches(lambda batch: batch**2, VALUES, elements)
    assert_allclose(total, VALUES.sum(), rtol=1e-6)
    assert_allclose(squares, VALUES**2, rtol=1e-6)


@pytest.mark.parametrize("count", [10, 11, 99])
def test_prefix_fold_reads_every_item_that_changes_the_state(count):
    items = VALUES * (np.arange(len(VALUES)) < 10)
    fold = jax.jit(lambda count: fold_prefix(lambda a, b: a + b, np.float32(0), items, count))
    assert_allclose(fold(count), VALUES[:10].sum(), rtol=1e-6)
