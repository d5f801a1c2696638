"""Bounds working memory by handling rows a chunk at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .indexing import gather, put_rows

Result = TypeVar("Result")

CPU_BYTES = 16 << 20  # About a last-level cache.
ACCELERATOR_BYTES = 1 << 30  # Enough rows to fill a GPU.
_EXPORTED_ROWS = 256


def chunk_size(bytes_per_row: int, on_cpu: bool) -> int:
    if not on_cpu:
        return max(ACCELERATOR_BYTES // bytes_per_row, 1)
    least = min(128, ACCELERATOR_BYTES // 4 // bytes_per_row)  # Or products with a large dictionary wait on memory.
    most = max(1024, CPU_BYTES // 16 // bytes_per_row)  # More rows help only while they stay in a nearer cache.
    return min(max(CPU_BYTES // bytes_per_row, least, 1), most)


def chunk_entries() -> int:
    """How many entries a temporary array should hold, where the code is the same on every platform."""
    return 1 << 20 if jax.default_backend() == "cpu" else 1 << 26


def _count(rows: Any) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def _even_split(count: int, limit: int) -> tuple[int, int]:
    """The number of chunks, and their size."""
    chunks = -(-count // limit)
    return chunks, -(-count // chunks)


def _stack_chunks(rows: Any, size: int, padding: str) -> Any:
    """Leaves reshaped to (chunks, at most `size`, ...). `padding` is a mode of `jnp.pad`."""
    chunks, size = _even_split(_count(rows), size)

    def split(leaf: Array) -> Array:
        widths = [(0, chunks * size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, widths, padding).reshape(chunks, size, *leaf.shape[1:])

    return jax.tree.map(split, rows)


def map_chunks(function: Callable[..., Result], *rows: Any, size: int, differentiable: bool = False) -> Result:
    """`function(*rows)`, for a function that treats each row on its own.

    Nothing is copied whole, unless it has to be `differentiable`: the gradient of each slice would fill an array the
    size of the whole.
    """
    count = _count(rows)
    if jax.export.is_symbolic_dim(count):
        return _map_any_count(function, rows, min(size, _EXPORTED_ROWS))
    if count <= size:
        return function(*rows)
    if differentiable:
        results = lax.map(lambda chunk: function(*chunk), _stack_chunks(rows, size, "edge"))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)
    chunks, size = _even_split(count, size)
    function = jax.jit(function)  # So that it is traced once.

    def apply(start: Array | int) -> Result:
        return function(*jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows))

    def fill(chunk: Array, results: Result) -> Result:
        start = jnp.minimum(chunk * size, count - size)  # The last chunk overlaps the one before.
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), results, apply(start))

    # The first chunk's value is never used, so the compiler drops it.
    blank = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=(count, *leaf.shape[1:])), apply(0))
    return lax.fori_loop(0, chunks, fill, blank)


def _map_any_count(function: Callable[..., Result], rows: tuple, size: int) -> Result:
    """For an export whose number of rows is symbolic. Each chunk has a known size, and the last row pads the last."""
    count = _count(rows)
    chunks = (count + size - 1) // size
    positions = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)
    results = lax.map(lambda chunk: function(*chunk), jax.tree.map(lambda leaf: gather(leaf, positions), rows))
    return jax.tree.map(lambda leaf: gather(leaf.reshape(chunks * size, *leaf.shape[2:]), jnp.arange(count)), results)


def reduce_chunks(add: Callable[..., Result], total: Result, *rows: Any, size: int) -> Result:
    """`add(total, *rows)`, for a function that sums over rows, and to which rows of zeros add nothing.

    A backward pass computes each chunk again, and keeps nothing of the forward one.
    """
    if _count(rows) <= size:
        return add(total, *rows)
    add = jax.checkpoint(add)
    return lax.scan(lambda total, chunk: (add(total, *chunk), None), total, _stack_chunks(rows, size, "constant"))[0]


def map_and_sum_chunks(function: Callable[..., tuple[Any, Result]], *rows: Any, size: int) -> tuple[Any, Result]:
    """`function(*rows)`, which returns results for each row, and sums to which rows of zeros add nothing."""
    count = _count(rows)
    if count <= size:
        return function(*rows)
    function = jax.jit(function)  # So that it is traced once.
    chunks = _stack_chunks(rows, size, "constant")

    def add(total: Result, chunk: tuple) -> tuple[Result, Any]:
        results, sums = function(*chunk)
        return jax.tree.map(jnp.add, total, sums), results

    # The first chunk's value is never used, so the compiler drops it.
    zeros = jax.tree.map(jnp.zeros_like, function(*jax.tree.map(lambda leaf: leaf[0], chunks))[1])
    total, results = lax.scan(add, zeros, chunks)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results), total


def top_positions(scores: Array, count: int) -> Array:
    """The positions of the highest scores along the last axis, highest first, to the precision of float32."""
    # XLA would sort all the scores if they were wider, or if it saw a slice taken of the result.
    return lax.optimization_barrier(lax.top_k(scores.astype(jnp.float32), count))[1]


def redo_rows(redo: Callable[[Array], Result], wanted: Bool[Array, " n"], results: Result, size: int) -> Result:
    """Replaces the `wanted` rows of `results` by `redo(their positions)`, at a cost that follows their number."""

    def redo_group(state: tuple[Array, Result]) -> tuple[Array, Result]:
        left, results = state
        rows = top_positions(left, min(size, len(left)))
        rows = jnp.where(left[rows], rows, rows[0])
        return left.at[rows].set(False), jax.tree.map(lambda old, new: put_rows(old, rows, new), results, redo(rows))

    return lax.while_loop(lambda state: state[0].any(), redo_group, (wanted, results))[1]


@jax.custom_batching.custom_vmap
def anywhere(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """`flags.any()`, taken across any `vmap` too, so that a `lax.cond` on it still skips its work.

    The branch that it guards must leave alone whatever did not ask for it.
    """
    return flags.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False
