"""Keeps a few wild signals from outweighing all the others."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._core.linalg import divide_or_zero, largest_entries, sqrt_or_zero
from .._runtime.sharding import Shards
from .._runtime.tallies import counts, maxima, sums
from .experience import Experience

# Limits on a signal's largest entry, over the typical one. Past the first it is "loud", and past the second "wild".
_ERROR_CAP_RATIO = 4
_ENERGY_CAP_RATIO = 100
_RESCALE_RATIO = 2**20
_FILL_VALUE_RATIO = 1e12


class Peaks(NamedTuple):
    log_peak: Float[Array, ""]  # The batch's mean logarithm of a signal's largest entry.
    largest_entry: Float[Array, ""]  # The batch's largest entry.
    heights: Float[Array, " n"]  # Each signal's largest entry.
    ratios: Float[Array, " n"]  # That, over the typical one of this batch and the usual one.
    saturated: Bool[Array, " n"]  # That entry dominates this signal and at least one other.
    filled: Bool[Array, " n"]  # The signal is wild because it holds a fill value, such as −9999.
    few_wild: Bool[Array, ""]  # Few enough to be outliers, and not just what the data are like.
    few_loud: Bool[Array, ""]


def measure_peaks(signals: Inexact[Array, "n features"], experience: Experience, shards: Shards) -> Peaks:
    """Of signals that are 0 where missing. Those that are zero or not finite have a ratio of 0."""
    sizes = lax.stop_gradient(jnp.abs(signals))
    peaks = lax.optimization_barrier(largest_entries(signals))  # As in `argmax`.
    counted = (peaks > 0) & (peaks < jnp.inf)
    usual = lax.stop_gradient(experience.usual)
    logs = jnp.log2(jnp.where(counted, peaks, 1))
    total, count = sums(shards, logs, counted)
    typical = divide_or_zero(total + usual.count * usual.log_peak, count + usual.count)
    ratios = jnp.where(counted, jnp.exp2(jnp.minimum(logs - typical, 126)), 0)
    others = jnp.where(sizes < 0.999 * peaks[:, None], sizes, 0).max(1)
    dominated = others < peaks / 16
    # Where most signals are flat, the typical one is tiny. A spike must then stand out from the largest too.
    heights = jnp.where(counted, peaks, 0)
    largest_entry, largest_plain = maxima(shards, heights, jnp.where(dominated, 0, heights))
    spikes = (ratios > _ENERGY_CAP_RATIO) & dominated & (peaks > _ERROR_CAP_RATIO * largest_plain)
    filled = spikes & (ratios > _FILL_VALUE_RATIO)
    # Real events vary in size. A fill value leaves the rest of its signal ordinary, repeats exactly,
    # and is the largest or the smallest of the spikes.
    spikes &= ratios * divide_or_zero(others, peaks) <= _ENERGY_CAP_RATIO
    highest, lowest = maxima(shards, jnp.where(spikes, peaks, -jnp.inf), jnp.where(spikes, -peaks, -jnp.inf))
    at_top = spikes & (peaks == highest)
    at_bottom = spikes & (peaks == -lowest)
    saturated = dominated & (peaks == largest_entry)
    tops, bottoms, saturations = counts(shards, at_top, at_bottom, saturated)
    filled |= (at_top & (tops > 1)) | (at_bottom & (bottoms > 1))
    saturated &= saturations > 1

    wild, loud = counts(shards, (ratios > _ENERGY_CAP_RATIO) & ~filled, (ratios > _ERROR_CAP_RATIO) & ~filled)
    few_wild = wild.astype(count.dtype) <= jnp.maximum((count + usual.count) / 8, 1)
    few_loud = 2 * loud.astype(count.dtype) <= count
    return Peaks(divide_or_zero(total, count), largest_entry, heights, ratios, saturated, filled, few_wild, few_loud)


def range_factors(batch_peaks: Peaks, joint: bool) -> Float[Array, " n"]:
    """What to multiply the signals by before coding, so that beside the wild ones the others' squares do not vanish.

    Under `joint` coding, a wild signal would also choose the atoms for all the others.
    """
    limit = 2 * _ERROR_CAP_RATIO if joint else _RESCALE_RATIO
    few = batch_peaks.few_wild & batch_peaks.few_loud if joint else batch_peaks.few_wild
    return jnp.where(few, limit / jnp.maximum(batch_peaks.ratios, limit), 1)


def influence_factors(
    batch_peaks: Peaks,
    energies: Array,
    squared_residuals: Array,
    usual_energy: Array,
    usual_error: Array,
    count: Float[Array, ""],
    shards: Shards,
) -> Float[Array, " n"]:
    """What to multiply the coded signals by.

    A wild signal is left no more energy than the ordinary ones have together, and a loud one no more than a
    quarter of their squared error. `count` is the size of this batch or of the usual one, whichever is larger.
    """
    wild = (batch_peaks.ratios > _ENERGY_CAP_RATIO) & batch_peaks.few_wild
    loud = wild | ((batch_peaks.ratios > _ERROR_CAP_RATIO) & batch_peaks.few_loud)
    energy, squared_error = sums(shards, jnp.where(wild, 0, energies), jnp.where(loud, 0, squared_residuals))
    energy = jnp.maximum(energy, usual_energy)
    squared_error = jnp.maximum(squared_error, usual_energy * usual_error**2)
    weights = jnp.where(wild & (energies > energy), divide_or_zero(energy, energies), 1)
    weights = jnp.where(
        loud & (weights * squared_residuals > squared_error / 4),
        divide_or_zero(squared_error / 4, squared_residuals),
        weights,
    )
    # Where the others fit exactly, it must still count as one signal.
    as_one_signal = divide_or_zero(divide_or_zero(energy, count), energies)
    return sqrt_or_zero(jnp.where(weights < 1, jnp.clip(as_one_signal, weights, 1), 1))
