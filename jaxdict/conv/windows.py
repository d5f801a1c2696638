"""Finds the windows of a signal that hold the most energy, and compares waveforms at every shift."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.linalg import abs_squared
from .fourier import Convolution, resized, shifted_products
from .geometry import Shape


def in_cells(scores: Float[Array, "n m *positions"], cell: Shape) -> Float[Array, "n m cells entries"]:
    """Cuts the positions into cells, and pads the last ones with zeros."""
    cell = tuple(map(min, cell, scores.shape[2:]))
    counts = [-(-size // width) for size, width in zip(scores.shape[2:], cell, strict=True)]
    pairs = [size for pair in zip(counts, cell, strict=True) for size in pair]
    cells = resized(scores, np.multiply(counts, cell).tolist()).reshape(*scores.shape[:2], *pairs)
    cells = cells.transpose(0, 1, *range(2, cells.ndim, 2), *range(3, cells.ndim, 2))
    return cells.reshape(*scores.shape[:2], math.prod(counts), -1)


def loudest_windows(
    signals: Inexact[Array, "n channels *size"], allowed: Bool[Array, "n 1 *positions"], support: Shape
) -> tuple[Float[Array, " windows"], Int[Array, " windows"]]:
    """In each cell of an atom's size, the window that is best centred on some energy.

    Returns each one's energy under a taper, and its place among all the signals' flattened positions.
    """
    taper = math.prod(np.ix_(*(np.hanning(width + 2)[1:-1] for width in support)))
    energies = abs_squared(lax.stop_gradient(signals)).sum(1, keepdims=True)
    scores = Convolution(jnp.asarray(taper, energies.dtype)[None, None], signals.shape[2:]).correlate(energies)
    scores = jnp.where(allowed, scores, 0)
    # The highest place in a cell may be only the flank of a peak in the next one.
    for axis in range(2, scores.ndim):
        edged = jnp.pad(scores, [(int(other == axis),) * 2 for other in range(scores.ndim)])
        neighbours = jnp.maximum(lax.slice_in_dim(edged, 0, -2, axis=axis), lax.slice_in_dim(edged, 2, None, axis=axis))
        allowed &= scores >= neighbours
    scores = in_cells(jnp.where(allowed, scores, 0), support)
    places = in_cells(jnp.arange(allowed.size, dtype=jnp.int32).reshape(allowed.shape), support)
    best = scores.argmax(3, keepdims=True)
    return scores.max(3).ravel(), jnp.take_along_axis(places, best, 3).ravel()


def windows_at(signals: Array, places: Int[Array, " few"], support: Shape) -> Inexact[Array, "few channels *support"]:
    positions = [size - width + 1 for size, width in zip(signals.shape[2:], support, strict=True)]
    rows, *corners = jnp.unravel_index(places, (len(signals), *positions))

    def window(row: Array, corner: list[Array]) -> Array:
        return lax.dynamic_slice(signals, [row, jnp.zeros_like(row), *corner], (1, signals.shape[1], *support))[0]

    return jax.vmap(window)(rows, corners)


def shifted_cosines(atoms: Array, others: Array, signed: bool) -> Float[Array, "atoms others"]:
    """Between unit atoms, at the shift where it is highest. Opposite ones are alike only if codes are `signed`."""
    products = lax.stop_gradient(shifted_products(atoms, others)).reshape(len(atoms), len(others), -1)
    return jnp.clip((jnp.abs(products) if signed or jnp.iscomplexobj(products) else products).max(2), 0, 1)
