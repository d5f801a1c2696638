"""How each step of a compiled loop finds its batch in the data."""

import dataclasses
import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._core.checks import working_dtype
from .._runtime.blocks import rows_in_cache
from .._runtime.host import is_eager, namespace, padded, to_host
from .._runtime.indexing import gather
from .._runtime.sharding import Layout, Shards
from .._runtime.shuffle import round_keys, shuffled
from ..learners.batch import Batch, layout_of, with_fields

MAX_BLOCK_STEPS = 128
_STAGED_BYTES = 4 << 20


class WholeData(eqx.Module):
    """Every step takes all the rows."""

    portion: float = eqx.field(static=True)

    def batch(self, data: Any, key: PRNGKeyArray, step: Array, index: Array) -> Any:
        return with_fields(data, portion=self.portion)


class Minibatches(eqx.Module):
    """Each step draws its own rows, on the devices that hold them."""

    size: int = eqx.field(static=True)
    largest_entry: Float[Array, ""]

    def batch(self, data: Batch, key: PRNGKeyArray, step: Array, index: Array) -> Batch:
        if self.size >= len(data.signals) * data.shards.count:
            return with_fields(data, portion=1.0)
        draw = _Draw.of(len(data.signals), self.size, data.shards.count)
        rows, present = draw.rows(round_keys(key, 0, draw.epoch(step)), step[None], data.shards.index)
        batch = jax.tree.map(lambda leaf: gather(leaf, rows[0]), data)
        return _as_minibatch(batch, present[0], self.size / (len(data.signals) * data.shards.count), self.largest_entry)


class StagedMinibatches(eqx.Module):
    """The host has drawn the same rows, and the data hold a batch for each step of the block.

    So the compiled program does not know how many rows there are in all.
    """

    portion: float
    largest_entry: Float[Array, ""]

    def batch(self, data: Batch, key: PRNGKeyArray, step: Array, index: Array) -> Batch:
        batch = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), data)
        return dataclasses.replace(batch, portion=self.portion, largest_entry=self.largest_entry)


Feed = WholeData | Minibatches | StagedMinibatches


def staged_steps(data: Batch, size: int) -> int:
    """How many minibatches to draw at a time."""
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(data))
    return min(max(_STAGED_BYTES // (size * row_bytes), 1), MAX_BLOCK_STEPS)


def stage(data: Batch, key: PRNGKeyArray, first_step: int, count: int, size: int) -> Batch:
    """The minibatches of `count` steps, along a new first axis that is padded to `staged_steps`."""
    draw = _Draw.of(len(data.signals), size, 1)
    steps = np.arange(first_step, first_step + count, dtype=np.int32)
    rows, present = draw.rows(round_keys(key, 0, draw.epoch(steps)), steps, 0)
    batches = _as_minibatch(jax.tree.map(lambda leaf: leaf.take(rows, axis=0), data), present, None, None)
    return jax.tree.map(lambda leaf: padded(leaf, (staged_steps(data, size),)), batches)


def _as_minibatch(batch: Batch, present: Any, portion: float | None, largest_entry: Array | None) -> Batch:
    present = present if batch.present is None else present & batch.present
    return dataclasses.replace(batch, present=present, portion=portion, largest_entry=largest_entry)


@dataclasses.dataclass(frozen=True)
class _Draw:
    """A stratified draw: equally many from each of some runs of rows, so that any number of devices draws the same."""

    runs: int  # On each device.
    length: int
    share: int  # A batch's rows from each run.

    @staticmethod
    def of(count: int, size: int, devices: int) -> "_Draw":
        if size % devices:
            raise ValueError(f"batch_size must be a multiple of the {devices} shards of X, got {size}")
        runs = math.gcd(count, size // devices)
        return _Draw(runs, count // runs, size // devices // runs)

    @property
    def epoch_steps(self) -> int:
        return -(-self.length // self.share)

    def epoch(self, steps: Any) -> Any:
        return steps // self.epoch_steps

    def rows(self, keys: Any, steps: Any, device: Array | int) -> tuple[Int[Array, "n size"], Bool[Array, "n size"]]:
        """A device's rows for each of some steps, and which do not merely fill out an epoch's last batch."""
        xp = namespace(keys, steps)
        size = self.runs * self.share
        run, places = xp.divmod(xp.arange(size, dtype=np.int32)[None], self.share)
        positions = places + (steps % self.epoch_steps * self.share)[:, None]
        variants = xp.broadcast_to(run + self.runs * device, positions.shape).ravel()
        keys = keys if len(keys) == 1 else xp.repeat(keys, size, axis=0)
        within = shuffled(keys, (positions % self.length).ravel(), self.length, variants)
        return run * self.length + within.reshape(positions.shape), positions < self.length


def largest_entry(data: Batch) -> Float[Array, ""]:
    """The size of the largest finite, observed entry."""
    if not is_eager(data) or namespace(rows := to_host((data.signals, data.mask))) is not np:
        return _largest_on_devices(layout_of(data), data.signals, data.mask)
    size = rows_in_cache(4 * data.signals.shape[1])
    with np.errstate(over="ignore"):
        parts = [
            _largest(*jax.tree.map(operator.itemgetter(slice(start, start + size)), rows))
            for start in range(0, len(data.signals), size)
        ]
    return np.max(parts)


@functools.partial(jax.jit, static_argnums=0)
def _largest_on_devices(layout: Layout, signals: Array, mask: Array | None) -> Array:
    def local(shards: Shards, signals: Array, mask: Array | None) -> Array:
        return shards.max(_largest(signals, mask))

    return layout.map(local, (True, True), False)(lax.stop_gradient(signals), mask)


def _largest(signals: Array, mask: Array | None) -> Array:
    xp = namespace(signals)
    sizes = abs(signals.astype(working_dtype(signals)))
    return xp.where(xp.isfinite(sizes) if mask is None else xp.isfinite(sizes) & mask, sizes, 0).max()
