"""Keeps what is not data out of learning: fill values, and signals that are not finite or far too loud."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._core.linalg import binary_scale, divide_or_zero, largest_entries, over, zero_missing
from .._runtime.tallies import sums
from .batch import SlidingBatch
from .fill_values import learnable

_WILD_OCTAVES = 10


class Loudness(NamedTuple):
    log_peak: Float[Array, ""]  # The mean logarithm of a signal's largest entry.
    signals: Float[Array, ""]  # How many signals it stands for.


class Screened(NamedTuple):
    signals: Inexact[Array, "n features"]  # Over `scale`. They are 0 where missing, and all 0 if skipped.
    mask: Bool[Array, "n features"]
    scale: Float[Array, ""]
    kept: Float[Array, ""]  # The number of signals, on all the devices.
    skipped: Float[Array, ""]
    loudness: Loudness  # With this batch.


def screen(batch: SlidingBatch, dtype: jnp.dtype, usual: Loudness, floor: Array) -> Screened:
    """A signal is too loud if it is over a thousand times the typical one, and the `floor` too."""
    signals = batch.signals.astype(dtype)
    mask = learnable(signals, batch.mask, floor)
    signals = zero_missing(signals, mask)
    present = jnp.ones(len(signals), bool) if batch.present is None else batch.present
    peaks = largest_entries(signals)
    counted = present & (peaks > 0) & (peaks < jnp.inf)
    logs = jnp.log2(jnp.where(counted, peaks, 1))

    total, number = sums(batch.shards, logs, counted)
    typical = divide_or_zero(total + usual.signals * usual.log_peak, number + usual.signals)
    # The earlier batches count as a few signals. So one wild batch is skipped, and a change of units is followed.
    loudness = Loudness(typical, jnp.minimum(number + usual.signals, 8))
    wild = counted & (logs > jnp.maximum(typical, jnp.log2(floor)) + _WILD_OCTAVES)

    kept = present & (peaks < jnp.inf) & ~wild
    scale = binary_scale(batch.shards.max(jnp.where(kept, peaks, 0).max()))
    count, skipped = sums(batch.shards, kept.astype(scale.dtype), present & ~kept)
    return Screened(over(jnp.where(kept[:, None], signals, 0), scale), mask, scale, count, skipped, loudness)
