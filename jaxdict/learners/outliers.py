"""Keeps a few wild signals from outweighing all the others."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._core.linalg import divide_or_zero, sqrt_or_zero
from .._runtime.sharding import Shards
from .experience import Experience

# Limits on a signal's largest entry, over the typical one. Past the first it is "loud", and past the second "wild".
_ERROR_CAP_RATIO = 4
_ENERGY_CAP_RATIO = 100
_RESCALE_RATIO = 2**20
_FILL_VALUE_RATIO = 1e12


class Peaks(NamedTuple):
    log_peak: Float[Array, ""]  # The batch's mean logarithm of a signal's largest entry.
    largest_entry: Float[Array, ""]  # The batch's largest entry.
    ratios: Float[Array, " n"]  # Each signal's largest entry, over the typical one of this batch and the usual one.
    saturated: Bool[Array, " n"]  # That entry dominates this signal and at least one other.
    filled: Bool[Array, " n"]  # The signal is wild because it holds a fill value, such as −9999.
    few_wild: Bool[Array, ""]  # Few enough to be outliers, and not just what the data are like.
    few_loud: Bool[Array, ""]


def measure_peaks(signals: Inexact[Array, "n features"], experience: Experience, shards: Shards) -> Peaks:
    """Of signals that are 0 where missing. Those that are zero or not finite have a ratio of 0."""
    sizes = lax.stop_gradient(jnp.abs(signals))
    peaks = lax.optimization_barrier(jnp.where(jnp.isfinite(sizes), sizes, jnp.inf).max(1))  # As in `argmax`.
    counted = (peaks > 0) & (peaks < jnp.inf)
    usual = lax.stop_gradient(experience.usual)
    logs = jnp.log2(jnp.where(counted, peaks, 1))
    total, count = shards.sum((logs.sum(), counted.sum(dtype=logs.dtype)))
    typical = divide_or_zero(total + usual.count * usual.log_peak, count + usual.count)
    ratios = jnp.where(counted, jnp.exp2(jnp.minimum(logs - typical, 126)), 0)
    others = jnp.where(sizes < 0.999 * peaks[:, None], sizes, 0).max(1)
    dominated = others < peaks / 16
    # Where most signals are flat, the typical one is tiny. A spike must then stand out from the largest too.
    largest_plain = shards.max(jnp.where(counted & ~dominated, peaks, 0).max())
    spikes = (ratios > _ENERGY_CAP_RATIO) & dominated & (peaks > _ERROR_CAP_RATIO * largest_plain)
    filled = spikes & (ratios > _FILL_VALUE_RATIO)
    # Real events vary in size. A fill value leaves the rest of its signal ordinary, repeats exactly,
    # and is the largest or the smallest of the spikes.
    spikes &= ratios * divide_or_zero(others, peaks) <= _ENERGY_CAP_RATIO
    for heights in (peaks, -peaks):
        extreme = spikes & (heights >= shards.max(jnp.where(spikes, heights, -jnp.inf).max()))
        filled |= extreme & (shards.sum(extreme.sum(dtype=jnp.int32)) > 1)
    wild, loud = shards.sum(
        tuple(((ratios > limit) & ~filled).sum(dtype=logs.dtype) for limit in (_ENERGY_CAP_RATIO, _ERROR_CAP_RATIO))
    )
    few_wild = wild <= jnp.maximum((count + usual.count) / 8, 1)
    largest_entry = shards.max(jnp.where(counted, peaks, 0).max())
    saturated = dominated & (peaks == largest_entry)
    saturated &= shards.sum(saturated.sum(dtype=jnp.int32)) > 1
    return Peaks(divide_or_zero(total, count), largest_entry, ratios, saturated, filled, few_wild, 2 * loud <= count)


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
    sums = jnp.where(wild, 0, energies).sum(), jnp.where(loud, 0, squared_residuals).sum()
    energy, squared_error = shards.sum(sums)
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
