"""Runs the same code on every shard of the signals, so that only small statistics cross devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from .indexing import gather


def _varying(leaf: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which a value differs."""
    return jax.typeof(leaf).manual_axis_type.varying if isinstance(leaf, jax.core.Tracer) else frozenset()


def _vary(tree: Any, axes: frozenset[str]) -> Any:
    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def varies(tree: Any) -> bool:
    return any(map(_varying, jax.tree.leaves(tree)))


def vary_like(tree: Any, like: Any) -> Any:
    """Marks constants as differing wherever `like` does, as loops inside a `shard_map` require."""
    return _vary(tree, frozenset().union(*map(_varying, jax.tree.leaves(like))))


@dataclasses.dataclass(frozen=True)
class Shards:
    """Collectives over the mesh axes that split the signals. With no axes, they do nothing."""

    axes: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def index(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: vary_like(lax.psum(leaf, self.axes), leaf), tree) if self.axes else tree

    def max(self, value: Array) -> Array:
        return self.stack(value).max(0) if self.axes else value

    def min(self, value: Array) -> Array:
        return self.stack(value).min(0) if self.axes else value

    def gather(self, rows: Any) -> Any:
        """All the shards' rows, on each of them."""
        return jax.tree.map(lambda leaf: lax.all_gather(leaf, self.axes, tiled=True), rows) if self.axes else rows

    def own_rows(self, rows: Any) -> Any:
        """Undoes `gather`."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.count, -1, *leaf.shape[1:])[self.index], rows)

    def stack(self, tree: Any) -> Any:
        """Every shard's value of each small leaf, along a new first axis."""

        def in_own_place(leaf: Array) -> Array:
            zeros = jnp.zeros_like(leaf, shape=(self.count, *leaf.shape))
            return lax.dynamic_update_index_in_dim(zeros, leaf, self.index, 0)

        return self.sum(jax.tree.map(in_own_place, tree))

    def best(self, scores: Array, rows: Any, count: int) -> tuple[Array, Any]:
        """The `count` highest scores of all the shards, and their `rows(positions)`."""
        scores, positions = lax.top_k(lax.stop_gradient(scores), min(count, len(scores)))
        if not self.axes:
            return scores, rows(positions)
        scores, found = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self.stack((scores, rows(positions)))
        )
        return Shards().best(scores, lambda positions: jax.tree.map(lambda leaf: gather(leaf, positions), found), count)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an array's leading axes lie over a mesh. Read it outside `jit`, where Auto shardings can be seen."""

    mesh: Any = None
    spec: tuple[Any, ...] = ()

    @staticmethod
    def of(array: Any, leading: int) -> "Layout":
        if not isinstance(array, jax.Array) or leading < 1:
            return Layout()
        traced = isinstance(array, jax.core.Tracer)
        sharding = jax.typeof(array).sharding if traced else array.sharding
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return Layout()
        mesh = sharding.mesh.abstract_mesh
        spec = (*sharding.spec, *[None] * leading)[:leading]
        if traced and not any(spec) and array.shape[0] % math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 0:
            # Under `jit` an Auto sharding is not yet known. Splitting the rows never gathers them.
            spec = (tuple(mesh.auto_axes) or None, *spec[1:])
        return Layout(mesh, spec) if any(spec) else Layout()

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for entry in self.spec if entry for axis in ((entry,) if isinstance(entry, str) else entry))

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
        """Calls `function(shards, *arguments)` on each shard.

        `inputs` and `outputs` are prefixes of the arguments and the results: True for what has a row
        for each signal, False for what all the shards share.
        """

        def run(*arguments: Any) -> Any:
            if self.mesh is None:
                return _inside_shard_map(function, inputs, outputs, arguments)
            in_specs, out_specs = jax.tree.map(lambda rows: PartitionSpec(*self.spec * rows), (inputs, outputs))
            if AxisType.Explicit in self.mesh.axis_types:
                arguments = jax.tree.map(self._placed, in_specs, arguments)
            local = functools.partial(function, Shards(self.axes))
            return jax.shard_map(local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
                *arguments
            )

        return run

    def _placed(self, spec: PartitionSpec, tree: Any) -> Any:
        def explicit(entry: Any) -> Any:
            names = (entry,) if isinstance(entry, str) else entry or ()
            return tuple(name for name in names if name in self.mesh.explicit_axes) or None

        sharding = NamedSharding(self.mesh, PartitionSpec(*map(explicit, spec)))
        return jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, sharding), tree)


def _inside_shard_map(function: Callable[..., Any], inputs: Any, outputs: Any, arguments: Any) -> Any:
    """In the caller's own `shard_map`, the shards are the axes along which the rows differ, and nothing else."""
    varying: dict[bool, set[str]] = {True: set(), False: set()}
    jax.tree.map(lambda rows, tree: varying[rows].update(*map(_varying, jax.tree.leaves(tree))), inputs, arguments)
    if not (everywhere := frozenset(varying[True] | varying[False])):
        return function(Shards(), *arguments)
    names = jax.sharding.get_abstract_mesh().axis_names
    shards = Shards(tuple(axis for axis in names if axis in varying[True] - varying[False]))
    results = function(shards, *_vary(arguments, everywhere))

    def from_first(leaf: Array) -> Array:  # All the shards agree, but JAX's types do not know that until a sum.
        return lax.psum(jnp.where(shards.index == 0, leaf, 0), shards.axes).astype(leaf.dtype)

    return jax.tree.map(
        lambda rows, tree: tree if rows or not shards.axes else jax.tree.map(from_first, tree), outputs, results
    )
