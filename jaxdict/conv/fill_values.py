"""Finds the entries that stand for a gap, or for a sensor at its rail."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Inexact

from .._core.linalg import zero_missing

_DUST = 1e6  # If the gap is more than this times the other entries' range, they may be rounding error around pulses.
_LEAST_HUGE_FILL = 1e19  # Such as NumPy's 1e20, and NetCDF's 1e37.
_SPIKE_RATIO = 16


def fill_values(signals: Inexact[Array, "n features"], mask: Array | None) -> Bool[Array, "n features"]:
    """A signal's highest or lowest value, if it repeats exactly and lies further from the others than their range.

    In noiseless data the next values repeat as often, and then it is no fill.
    """
    values = lax.stop_gradient(signals.real)
    seen = jnp.isfinite(values) if mask is None else jnp.isfinite(values) & mask

    def extremes(among: Array) -> Array:
        return jnp.stack([jnp.where(among, values, -jnp.inf).max(1), jnp.where(among, values, jnp.inf).min(1)])

    def matches(levels: Array) -> Array:
        return seen[None] & (values[None] == levels[:, :, None])

    outer = extremes(seen)
    inner = extremes(seen & ~matches(outer).any(0))
    gaps = jnp.abs(outer - inner)
    spread = (inner[0] - inner[1])[None]
    repeats = matches(outer).sum(2) > jnp.maximum(matches(inner).sum(2).min(0, keepdims=True), 2)
    huge = (jnp.abs(outer) >= _LEAST_HUGE_FILL) & (gaps > _DUST * spread)
    is_fill = (spread > 0) & (huge | (repeats & (gaps > spread) & (gaps <= _DUST * spread)))
    return (matches(outer) & is_fill[:, :, None]).any(0)


def learnable(signals: Inexact[Array, "n features"], mask: Array | None, floor: Array | float = 0.0) -> Array:
    """The mask, less a spike that dwarfs every other entry and the `floor` too, and less any fill values.

    NaN and infinity are left to spoil their signal.
    """
    sizes = lax.stop_gradient(jnp.abs(zero_missing(signals, mask)))
    sizes = jnp.where(sizes < jnp.inf, sizes, 0)
    highest = sizes.max(1, keepdims=True)
    second = jnp.where(sizes < highest, sizes, 0).max(1, keepdims=True)
    spikes = (sizes == highest) & (second > 0) & (highest / _SPIKE_RATIO > jnp.maximum(second, floor))
    mask = ~spikes if mask is None else mask & ~spikes
    return mask & ~fill_values(signals, mask)
