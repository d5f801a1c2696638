"""Moves each atom within its support, so that it is neither cut off nor off centre."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from .._core.linalg import abs_squared, divide_or_zero, matmul

_PULL = 0.15  # The share of its energy that an atom would give up, to cancel an offset of its whole width.
_LEAST_GAIN = 0.001


def centred(atoms: Inexact[Array, "atoms channels *support"], wider: Inexact[Array, "atoms channels *window"]) -> Array:
    """`wider` estimates each unit atom on its support and an equal margin at both ends.

    Along each axis, the support moves to where it holds most of that estimate's energy, less a small charge for the
    squared offset of the atom's centroid. So a waveform that fills its support is kept whole, however lopsided it is.
    """
    margins = [(window - width) // 2 for window, width in zip(wider.shape[2:], atoms.shape[2:], strict=True)]
    widths = [(0, 0), (0, 0), *((margin, margin) for margin in margins)]
    moved = jnp.where(jnp.pad(jnp.ones_like(atoms, bool), widths), jnp.pad(atoms, widths), wider)
    for axis, margin in enumerate(margins, 2):
        width = atoms.shape[axis]
        starts = jnp.arange(2 * margin + 1)
        places = jnp.arange(width + 2 * margin)[:, None] - starts[None]
        held = matmul(_profile(wider, axis), ((places >= 0) & (places < width)).astype(atoms.real.dtype))
        centroids = matmul(_profile(atoms, axis), jnp.arange(width, dtype=held.dtype))
        offsets = (centroids[:, None] - (starts[None] - margin).astype(held.dtype) - (width - 1) / 2) / width
        scores = divide_or_zero(held, held[:, margin, None]) - _PULL * offsets**2
        chosen = jnp.where(starts[None] == margin, scores + _LEAST_GAIN, scores).argmax(1)
        entries = jnp.expand_dims(chosen[:, None] + jnp.arange(width)[None], [a for a in range(1, atoms.ndim) if a != axis])
        moved = jnp.take_along_axis(moved, entries, axis, mode="promise_in_bounds")
    return moved


def _profile(atoms: Array, axis: int) -> Array:
    """Each atom's energy along one axis."""
    return abs_squared(lax.stop_gradient(atoms)).sum([other for other in range(1, atoms.ndim) if other != axis])
