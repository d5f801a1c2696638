"""Outside `jit`, moves and reshapes arrays in NumPy. JAX would compile a program for each new shape."""

import functools
import math
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

Tree = TypeVar("Tree")
Arguments = ParamSpec("Arguments")

_ALIGNMENT = 64
_FRESH_BYTES = 32 << 20  # The allocator keeps no memory this large to use again.
_MAX_TRANSFER_BYTES = 4 << 20  # A larger array on an accelerator stays there, and its new shapes compile.

with ThreadPoolExecutor(1) as _thread:  # This one may be importing jaxdict from inside a traced function.
    _NOT_TRACING = _thread.submit(get_opaque_trace_state).result()


def is_tracing() -> bool:
    """Whether `jit`, `vmap`, `grad` or the like is at work. Then each call has to stay one pure program."""
    return get_opaque_trace_state() != _NOT_TRACING


def _jax_arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def is_eager(*trees: Any) -> bool:
    """Whether a call on these arrays would run now, and on one device."""
    if is_tracing() or not jax.sharding.get_abstract_mesh().empty:
        return False
    return all(array.sharding.num_devices == 1 and array.is_fully_addressable for array in _jax_arrays(trees))


def namespace(*trees: Any) -> ModuleType:
    """`numpy` if it can work on all of these, and otherwise `jax.numpy`."""
    return jnp if is_tracing() or _jax_arrays(trees) else np


def _is_movable(array: jax.Array) -> bool:
    return array.nbytes <= _MAX_TRANSFER_BYTES or all(device.platform == "cpu" for device in array.devices())


def to_host(tree: Tree) -> Tree:
    """NumPy arrays in place of JAX's, where that is cheap. On a CPU nothing is copied."""
    if not is_eager(tree):
        return tree

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return np.asarray(leaf) if _is_movable(leaf) else leaf

    return jax.tree.map(move, tree)


def to_device(tree: Tree, like: Any = None) -> Tree:
    """JAX arrays, on the device that the caller chose for any array in `like`."""
    return jax.device_put(tree, next((array.sharding for array in _jax_arrays(like) if array.committed), None))


def finished(result: Tree, reading: Any) -> Tree:
    """Waits for a result that reads NumPy arrays. JAX reads them in place, and the caller may next refill them."""
    reads_numpy = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(reading))
    return jax.block_until_ready(result) if reads_numpy and not is_tracing() else result


def on_host(*static: int) -> Callable[[Callable[Arguments, Tree]], Callable[Arguments, Tree]]:
    """Runs a function in NumPy where it can, and otherwise under `jit`, with these positions static.

    The function takes its array library from `namespace`. Either way its results are JAX arrays.
    """

    def decorate(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
        compiled = jax.jit(function, static_argnums=static)

        @functools.wraps(function)
        def run(*arguments: Any) -> Tree:
            if not is_eager(arguments) or not all(map(_is_movable, _jax_arrays(arguments))):
                return finished(compiled(*arguments), reading=arguments)
            moved = (given if position in static else to_host(given) for position, given in enumerate(arguments))
            with np.errstate(all="ignore"):
                return to_device(function(*moved), like=arguments)  # type: ignore[call-arg]

        return run  # type: ignore[return-value]

    return decorate


def cast(array: Any, dtype: Any) -> jax.Array:
    """`jnp.asarray(array, dtype)`."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    if not is_eager(array):
        return jnp.asarray(array, dtype)
    return to_device(to_host(array).astype(dtype), like=array)


def merge_leading(array: Any, axes: int) -> Any:
    """The array, or None, with its first `axes` axes made into one."""
    if array is None or axes == 1:
        return array
    shape = math.prod(array.shape[:axes]), *array.shape[axes:]
    if isinstance(array, jax.Array) and is_eager(array):
        return to_device(to_host(array).reshape(shape), like=array)
    return array.reshape(shape)


def first_rows(array: jax.Array, count: int) -> jax.Array:
    return to_device(to_host(jax.block_until_ready(array))[:count], like=array)


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, placed so that JAX's CPU back end uses it as it is, with no copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= _FRESH_BYTES:  # NumPy would ask for huge pages, which a virtual machine can be slow to provide.
        return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def padded(array: Any, shape: tuple[int, ...], fill: float = 0) -> Any:
    """The array, with its leading axes filled out to `shape`, and ready to pass to a compiled function."""
    shape = (*shape, *array.shape[len(shape) :])
    if namespace(array) is jnp:
        widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
        return array if shape == array.shape else jnp.pad(array, widths, constant_values=array.dtype.type(fill))
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if (shape, dtype) == (array.shape, array.dtype) and array.flags.c_contiguous and not array.ctypes.data % _ALIGNMENT:
        return array
    result = empty(shape, dtype)
    with np.errstate(over="ignore"):  # What float32 cannot hold becomes infinite, and is reported as such.
        result[tuple(map(slice, array.shape))] = array
    for axis, size in enumerate(array.shape):
        result[(slice(None),) * axis + (slice(size, None),)] = fill
    return result
