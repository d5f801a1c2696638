"""A smooth first guess at missing entries."""

import numpy as np
from jax import lax
from jaxtyping import Array

from .._core.linalg import times
from .._runtime.host import namespace


def fill_smoothly(signal: Array, mask: Array, axes: int) -> Array:
    """Fills each hole, however wide, from the narrowest blur that reaches enough observed entries.

    `signal` must be 0 where `mask` is False. Axes past the first `axes` are channels.
    """
    xp = namespace(signal)
    seen = mask.astype(signal.real.dtype)

    def blur(array: Array, spacing: Array) -> Array:
        for axis, size in enumerate(signal.shape[:axes]):
            before, after = (array.take(xp.arange(size) + shift, axis, mode="clip") for shift in (-spacing, spacing))
            array = (before + 2 * array + after) / 4
        return array

    def mean(sums: Array, weights: Array) -> Array:
        return sums / xp.where(weights > 0, weights, 1).astype(sums.dtype)

    def widen(level: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        sums, weights, total, trust = state
        sums = blur(sums, 1 << level)
        weights = blur(weights, 1 << level)
        entries_reached = weights * 2 ** (axes * xp.asarray(level + 1, weights.dtype))
        share = (1 - trust) * xp.minimum(entries_reached / 2, 1)
        return sums, weights, total + times(mean(sums, weights), share), trust + share

    levels = max(signal.shape[:axes]).bit_length()
    state: tuple[Array, ...] = signal, seen, signal, seen
    if xp is np:
        for level in range(levels):
            state = widen(level, state)  # type: ignore[arg-type]
    else:
        state = lax.fori_loop(0, levels, widen, state)
    return mean(*state[2:])
