"""JAX's control flow for both backends, and batched maps within a memory budget."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .backend import is_numpy_active, is_staged, xp
from .device import get_device_config

State = TypeVar("State")
ScanBody = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
# The product of the enclosing batch sizes. JAX retraces a function when it changes.
_enclosing_batch_size = jax.make_user_context(default_value=1)


def _get_varying_axes(value: Array) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def _tracks_varying_axes() -> bool:
    """Return whether this runs in a `shard_map` with `check_vma=True`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and _get_varying_axes(lax.axis_index(axes[0])))


def _match_varying_axes(state: State, other: State) -> State:
    def cast_leaf(leaf: Array, target: Array) -> Array:
        axes = tuple(_get_varying_axes(target) - _get_varying_axes(leaf))
        return lax.pcast(leaf, axes, to="varying")

    return jax.tree.map(cast_leaf, state, other) if _tracks_varying_axes() else state


def _promote_carry(body: Callable[[State], State], state: State) -> State:
    """Give `state` the type that it has after any number of steps, as `shard_map` requires."""
    while _tracks_varying_axes():
        previous, state = state, _match_varying_axes(state, body(state))  # only the type is used
        if jax.tree.map(_get_varying_axes, previous) == jax.tree.map(_get_varying_axes, state):
            break
    return state


def scan(
    body: ScanBody, carry: PyTree, items: PyTree, reverse: bool = False, unroll: int = 1
) -> tuple[PyTree, PyTree]:
    if is_numpy_active() and not reverse:
        (leaves, structure), results = jax.tree.flatten(items), []
        for item in zip(*leaves, strict=True):
            carry, result = body(carry, jax.tree.unflatten(structure, item))
            results.append(result)
        return carry, jax.tree.map(lambda *parts: np.array(parts), *results)

    def typed_body(carry: PyTree, item: PyTree) -> tuple[PyTree, PyTree]:
        updated, result = body(carry, item)
        return _match_varying_axes(updated, carry), result

    carry = _promote_carry(lambda carry: body(carry, tree_take(items, 0))[0], carry)
    return lax.scan(typed_body, carry, items, reverse=reverse, unroll=unroll)


def fori_loop(count: int, body: Callable[[Array, State], State], state: State) -> State:
    if is_numpy_active():
        return functools.reduce(lambda state, k: body(k, state), xp.arange(count), state)
    state = _promote_carry(lambda state: body(jnp.asarray(0), state), state)
    return lax.fori_loop(0, count, lambda k, old: _match_varying_axes(body(k, old), old), state)


def while_loop(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """Outside a transformation this is a Python loop, which can be interrupted."""
    if is_numpy_active() or not is_staged(state):
        while condition(state):
            state = body(state)
        return state
    # The state varies over every axis that the condition varies over.
    state = _promote_carry(lambda old: tree_where(condition(old), body(old), old), state)
    return lax.while_loop(condition, lambda old: _match_varying_axes(body(old), old), state)


def fold_prefix(
    body: Callable[[State, Array], State], state: State, items: Array, count: Array
) -> State:
    """Fold `items`, of which those after the first `count` must leave the state unchanged.

    A CPU skips them. A GPU would wait for the host in each step of a loop of unknown length.
    """
    if not get_device_config().prefers_loops:
        return scan(lambda old, item: (body(old, item), None), state, items)[0]

    def take_step(old: tuple[Array, State]) -> tuple[Array, State]:
        return old[0] + 1, body(old[1], lax.dynamic_index_in_dim(items, old[0], keepdims=False))

    count = jnp.minimum(count, len(items))
    return while_loop(lambda old: old[0] < count, take_step, (jnp.int32(0), state))[1]


def cond(predicate: Any, body: Callable[[State], State], state: State) -> State:
    """Return `body(state)` if `predicate` holds, and otherwise `state` at no cost."""
    if is_numpy_active():
        return body(state) if predicate else state
    if _tracks_varying_axes():  # where both branches must have the same type
        return tree_where(predicate, body(state), state)
    return lax.cond(predicate, body, lambda state: state, state)


def apply_unless(is_identity: Array, function: Callable[[State], State], value: State) -> State:
    """Return `function(value)`. NumPy skips the call where `is_identity` says that it can."""
    return value if is_numpy_active() and is_identity.all() else function(value)


def tree_take(tree: State, index: Any) -> State:
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[index], tree)


def tree_where(predicate: Any, if_true: State, if_false: State) -> State:
    return jax.tree.map(functools.partial(xp.where, predicate), if_true, if_false)


def sequential_map(function: Callable[..., PyTree], *items: PyTree) -> PyTree:
    """Map over the leading axis one item at a time, so that `cond` can skip work."""
    return scan(lambda _, item: (None, function(*item)), None, items)[1]


def vmap(function: Callable[..., PyTree], *items: PyTree) -> PyTree:
    """Map over a short leading axis. NumPy loops over it."""
    return sequential_map(function, *items) if is_numpy_active() else jax.vmap(function)(*items)


def sequential_vmap(function: Callable[..., State]) -> Callable[..., State]:
    """On a CPU, make `jax.vmap` loop over `function`, which then has no reverse derivative."""
    is_sequential = get_device_config().prefers_loops
    return jax.custom_batching.sequential_vmap(function) if is_sequential else function


def custom_jvp(rule: Callable[..., PyTree]) -> Callable[[Callable[..., State]], Callable]:
    """Give a function the JVP `rule`. NumPy calls the function directly."""

    def decorate(function: Callable[..., State]) -> Callable[..., State]:
        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(rule)
        return lambda *args: (function if is_numpy_active() else wrapped)(*args)

    return decorate


def pack_pairs(*arrays: Array) -> list[Array]:
    """Pack arrays of one shape into complex numbers, as the state or the result of a loop on a CPU.

    XLA there compiles a kernel for each output of a step, and repeats the shared work in each.
    """
    if not get_device_config().prefers_loops:
        return list(arrays)
    return [*map(lax.complex, arrays[::2], arrays[1::2]), *arrays[len(arrays) // 2 * 2 :]]


def unpack_pairs(packed: Sequence[Array]) -> list[Array]:
    return [a for z in packed for a in ((z.real, z.imag) if jnp.iscomplexobj(z) else (z,))]


def get_batch_size(item_elements: int, count: int) -> int:
    """Return the size of even batches of `count` items that stay within the memory budget."""
    budget = get_device_config().batch_elements // _enclosing_batch_size.value
    batch_count = max(1, -(-count // max(1, budget // item_elements)))
    return max(1, -(-count // batch_count))


def get_parallel_loop_count(item_elements: int, count: int) -> int:
    """Return how many of `count` long loops to run together: one on a CPU, a batch on a GPU."""
    return 1 if get_device_config().prefers_loops else get_batch_size(item_elements, count)


def scan_batches(
    body: ScanBody, carry: PyTree, items: PyTree, item_elements: int
) -> tuple[PyTree, PyTree]:
    """`scan` over batches. The last batch repeats its last item, so `body` is compiled once."""
    count = len(jax.tree.leaves(items)[0])
    size = get_batch_size(item_elements, count)

    def run_batch(carry: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        # A CPU's budget is its cache, which nested batches use better without dividing it.
        factor = 1 if get_device_config().prefers_loops else size
        with _enclosing_batch_size(_enclosing_batch_size.value * factor):
            return body(carry, batch)

    def split_leaf(leaf: Array) -> Array:
        padding = xp.broadcast_to(leaf[-1], (-count % size, *leaf.shape[1:]))
        return xp.concatenate([leaf, padding]).reshape(-(-count // size), size, *leaf.shape[1:])

    if size >= count:
        return run_batch(carry, items)
    carry, stacked = scan(run_batch, carry, jax.tree.map(split_leaf, items))
    return carry, jax.tree.map(lambda a: a.reshape(len(a) * size, *a.shape[2:])[:count], stacked)


def apply_batches(
    function: Callable[[PyTree], PyTree], items: PyTree, item_elements: int
) -> PyTree:
    """Concatenate the results of a function of whole batches."""
    return scan_batches(lambda _, batch: (None, function(batch)), None, items, item_elements)[1]


def sum_batches(
    function: Callable[[PyTree, Array], State], zeros: State, items: PyTree, item_elements: int
) -> State:
    """Sum `function(batch, mask)`, where the mask is false at the padding of the last batch."""

    def add_batch(sums: State, batch: PyTree) -> tuple[State, None]:
        mask = xp.concatenate([np.ones(1, bool), batch[1][1:] > batch[1][:-1]])
        return jax.tree.map(xp.add, sums, function(batch[0], mask)), None

    indices = xp.arange(len(jax.tree.leaves(items)[0]), dtype="int32")
    return scan_batches(add_batch, zeros, (items, indices), item_elements)[0]


def map_batches(function: Callable[[PyTree], PyTree], items: PyTree, item_elements: int) -> PyTree:
    """`jax.vmap(function)(items)` within the memory budget, under `grad` too.

    NumPy passes each batch along a trailing axis, over which `function` must broadcast.
    """

    def run_batch(batch: PyTree) -> PyTree:
        if is_numpy_active():
            return function(jax.tree.map(np.transpose, batch)).T
        return jax.checkpoint(jax.vmap(function), prevent_cse=False)(batch)

    return apply_batches(run_batch, items, item_elements)
