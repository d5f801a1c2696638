"""Outside `jit`, pads a learner's data to one of a few sizes, and its state's rows along with them."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

from .._runtime.buckets import bucket
from .._runtime.fields import PER_SIGNAL, declared
from .._runtime.host import first_rows, padded, to_host
from .batch import Batch, map_batches

Tree = TypeVar("Tree")


def padded_batch(batch: Batch, size: int) -> Batch:
    """The new rows are zeros, and are not `present`. They repeat the last row of the coder's settings."""
    batch = to_host(batch)
    count = len(batch.signals)
    present: Any = np.ones(count, bool) if batch.present is None else batch.present
    settings = jax.tree.map(lambda leaf: leaf[np.minimum(np.arange(size), count - 1)], batch.coder_settings)
    batch = dataclasses.replace(batch, present=present, coder_settings=None)
    batch = jax.tree.map(lambda leaf: padded(leaf, (size,)) if np.ndim(leaf) else leaf, batch)
    return dataclasses.replace(batch, coder_settings=settings)


def padded_data(data: Tree) -> Tree:
    return map_batches(lambda batch: padded_batch(batch, bucket(len(batch.signals))), data)


def padded_state(state: Tree) -> Tree:
    """For a state whose `per_signal` fields have the rows of its data."""

    def pad(has_rows: bool, leaf: Any) -> Any:
        return padded(to_host(leaf), (bucket(len(leaf)),)) if has_rows else leaf

    return jax.tree.map(pad, declared(state, PER_SIGNAL), state)


def trimmed_state(state: Tree, like: Tree) -> Tree:
    """Undoes `padded_state(like)`."""

    def trim(has_rows: bool, leaf: Any, original: Any) -> Any:
        return first_rows(leaf, len(original)) if has_rows else leaf

    return jax.tree.map(trim, declared(like, PER_SIGNAL), state, like)
