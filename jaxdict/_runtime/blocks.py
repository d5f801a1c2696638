"""Outside `jit`, runs a function over its rows a block at a time.

So a few compiled programs serve any number of rows, and Ctrl-C leaves at most one block running.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .buckets import block_size
from .chunks import chunk_entries
from .host import empty, finished, is_eager, padded, to_device, to_host
from .launching import in_turn, side_by_side
from .memory import require_room
from .sharding import Layout

Result = TypeVar("Result")


class Blocks(NamedTuple):
    """How one function's rows are cut, and what it says if its results would not fit."""

    limit: int  # The most rows in a block.
    one_call: bool = False  # As for `block_size`.
    threaded: bool = False  # Whether the program suits `side_by_side`.
    fill: float = 0  # What pads the first array, if it is floating point. Zeros pad the others.
    what: str = "the results"
    advice: str = "pass fewer signals at a time"

    def map(self, program: Callable[..., Result], shared: tuple, rows: tuple, leading: tuple[int, ...]) -> Result:
        """`program(*shared, *rows)`, where `rows` and the results all start with the `leading` axes."""
        count = math.prod(leading)
        size = block_size(count, self.limit, self.one_call)
        placed = to_device(shared, like=(shared, rows))
        flat = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[len(leading) :]), to_host(rows))
        launch: Any = side_by_side if self.threaded and count > size >= min(self.limit, 64) else in_turn
        joined = self._join(launch(program, ((*placed, *block) for block in self._cut(flat, count, size))), count, size)
        return to_device(jax.tree.map(lambda leaf: leaf.reshape((*leading, *leaf.shape[1:])), joined), (shared, rows))

    def _cut(self, rows: tuple, count: int, size: int) -> Iterator[tuple]:
        leaves, structure = jax.tree.flatten(rows)
        fills = [self.fill if jnp.issubdtype(leaves[0].dtype, jnp.inexact) else 0] + [0] * (len(leaves) - 1)
        for start in range(0, max(count, 1), size):
            block = [
                padded(leaf[start : start + size], (size,), fill) for leaf, fill in zip(leaves, fills, strict=True)
            ]
            yield jax.tree.unflatten(structure, block)

    def _join(self, blocks: Iterator[Result], count: int, size: int) -> Result:
        """The first `count` rows of the blocks."""
        leaves, structure = jax.tree.flatten(to_host(next(blocks)))
        if matrices := [leaf for leaf in leaves if leaf.ndim > 1]:
            require_room(self.what, (count, *matrices[0].shape[1:]), matrices[0].dtype, self.advice, len(matrices))
        if count <= size:
            return jax.tree.unflatten(structure, [leaf[:count] for leaf in leaves])
        if any(isinstance(leaf, jax.Array) for leaf in leaves):  # They stay on their accelerator.
            parts = zip(leaves, *map(jax.tree.leaves, blocks), strict=True)
            return jax.tree.unflatten(structure, [jnp.concatenate(part)[:count] for part in parts])

        wholes = [empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        for start in range(0, count, size):
            for whole, leaf in zip(wholes, jax.tree.leaves(next(blocks)) if start else leaves, strict=True):
                whole[start : start + size] = np.asarray(leaf)[: count - start]
        return jax.tree.unflatten(structure, wholes)


def rows_in_cache(width: int) -> int:
    """A limit for a light function whose arrays have about this many entries in a row."""
    return max(chunk_entries() // width, 16)


def by_rows(function: Callable[..., Result], shared: int, blocks: Callable[..., Blocks]) -> Callable[..., Result]:
    """`function`, compiled, and run on each block or each shard alone.

    Its first `shared` arguments are the same for all, and the rest have a row for each signal, the first of them as
    `(..., width)`. `blocks` is given them all.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(layout: Layout, *arguments: Any) -> Result:
        inputs = (False,) * shared + (True,) * (len(arguments) - shared)
        return layout.map(lambda _, *local: function(*local), inputs, True)(*arguments)

    @functools.wraps(function)
    def run(*arguments: Any) -> Result:
        rows = jax.tree.leaves(arguments[shared])[0]
        if not is_eager(arguments):
            return finished(compiled(Layout.of(rows, rows.ndim - 1), *arguments), reading=arguments)
        program = functools.partial(compiled, Layout())
        return blocks(*arguments).map(program, arguments[:shared], arguments[shared:], rows.shape[:-1])

    return run
