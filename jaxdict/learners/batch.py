"""Checked training data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.checks import as_array, as_mask, as_signals
from .._runtime.host import cast, merge_leading
from .._runtime.memory import require_indexable
from .._runtime.sharding import Layout, Shards


class Batch(eqx.Module):
    """The data of one step, as `Learner.advance` is given them. Change a field by `dataclasses.replace`.

    Attributes:
        signals: `(n, features)`. They may hold NaN, and anything at all where they are missing.
        mask: True where observed, or None.
        labels: One for each signal, or None. Whole numbers are int32.
        present: False in the rows that only pad a batch to its size, or None. In an epoch's last minibatch those
            repeat other rows. Elsewhere they are zeros, and only a learner that `takes_padding` gets any.
        largest_entry: In a minibatch, the size of the whole data set's largest entry.
        coder_settings: Those of a coder's settings that have a row for each signal.
        shards: For a `distributed` learner, `shards.sum` adds up a statistic over the devices.
        portion: The batch's part of the whole data set, which is 0 in a stream. None if it is unknown.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.MOD())
        >>> learner.check(learner.init(np.eye(3)), np.ones((2, 4, 3)), None, None).signals.shape
        (8, 3)
    """

    signals: Inexact[Array, "n features"]
    mask: Bool[Array, "n features"] | None = None
    labels: Int[Array, " n"] | None = None
    present: Bool[Array, " n"] | None = None
    largest_entry: Float[Array, ""] | None = None
    coder_settings: Any = None
    shards: Shards = eqx.field(static=True, default=Shards())
    portion: Float[Array, ""] | float | None = None


def checked_batch(name: str, X: Any, mask: Any, labels: Any = None, dictionary: Array | None = None) -> Batch:
    """With any leading axes flattened. If there is a `dictionary`, the signals must have its features."""
    signals = as_array(name, X) if dictionary is None else as_signals(name, X, dictionary)
    if signals.size == 0 or signals.ndim == 0:
        raise ValueError(f"{name} must hold at least one signal, got shape {signals.shape}")
    require_indexable(f"the signals of {name}", signals.shape[:-1], "use fit_stream")
    prefix = "validation_" if name == "validation" else ""
    observed = as_mask(mask, signals.shape, f"{prefix}mask", of=X)
    labels = None if labels is None else _as_labels(f"{prefix}labels", labels, name, signals.shape[:-1])
    signals, observed = (merge_leading(array, signals.ndim - 1) for array in (signals, observed))
    return Batch(signals, observed, labels)


def _as_labels(name: str, value: Any, signals_name: str, leading: tuple[int, ...]) -> Array:
    """They may have further axes, as one-hot labels and regression targets do."""
    labels = as_array(name, value)
    if labels.shape[: len(leading)] != leading:
        raise ValueError(f"{name} must have one for each signal of {signals_name}, shape {leading}, got {labels.shape}")
    given: Any = value if isinstance(value, jax.Array) else np.asarray(value)
    if given.dtype.kind in "biu":
        labels = cast(given, np.int32) if isinstance(given, jax.Array) else given.astype(np.int32)
        if isinstance(given, np.ndarray) and not np.array_equal(labels, given):
            raise ValueError(f"{name} must fit in 32 bits, got {given[labels != given][0]}")
    return merge_leading(labels, len(leading))


def _is_batch(node: Any) -> bool:
    return isinstance(node, Batch)


def batches_in(data: Any) -> list[Batch]:
    """A learner's data are one batch, or one for each view."""
    return jax.tree.leaves(data, is_leaf=_is_batch)


def map_batches(function: Callable[[Batch], Batch], data: Any) -> Any:
    return jax.tree.map(function, data, is_leaf=_is_batch)


def with_fields(data: Any, **fields: Any) -> Any:
    """The data, with some fields of each batch replaced."""
    return map_batches(lambda batch: dataclasses.replace(batch, **fields), data)


def gathered(data: Any) -> Any:
    """The data of all the devices, on each of them."""
    shards = batches_in(data)[0].shards
    return with_fields(jax.tree.map(lambda leaf: shards.gather(leaf) if np.ndim(leaf) else leaf, data), shards=Shards())


def layout_of(data: Any) -> Layout:
    return Layout.of(batches_in(data)[0].signals, leading=1)
