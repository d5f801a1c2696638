"""Moves each atom within its support, so that it is neither cut off nor off centre."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._core.linalg import abs_squared, divide_or_zero, times
from .fourier import resized
from .problem import over_positions
from .statistics import margins

_PULL = 0.15  # The share of its energy that an atom would give up, to cancel an offset of its whole width.
_LEAST_GAIN = 0.0003
_TAIL = 0.02


def widened(atoms: Array, products: Array, curvatures: Float[Array, " atoms"], worth: Float[Array, " atoms"]) -> Array:
    """Each atom's least-squares estimate on the window of its `products` with the residual, at about unit norm."""
    padded = resized(atoms, products.shape[2:], margins(atoms.shape[2:]))
    estimates = times(padded, over_positions(curvatures, atoms)) + products
    return times(estimates, over_positions(divide_or_zero(1.0, worth), atoms))


def centred(atoms: Inexact[Array, "atoms channels *support"], wider: Inexact[Array, "atoms channels *window"]) -> Array:
    """Along each axis, moves each support to where it holds most of the energy of the `wider` estimate.

    There is a small charge for the squared offset of the waveform's middle. So a short waveform is centred, and one
    that fills its support is kept whole, however lopsided it is.
    """
    widths = [(0, 0), (0, 0), *((margin, margin) for margin in margins(atoms.shape[2:]))]
    moved = jnp.where(jnp.pad(jnp.ones_like(atoms, bool), widths), jnp.pad(atoms, widths), wider)
    for axis, margin in enumerate(margins(atoms.shape[2:]), 2):
        width = atoms.shape[axis]
        starts = jnp.arange(2 * margin + 1)
        totals = lax.cumsum(jnp.pad(_profile(wider, axis), ((0, 0), (1, 0))), 1)
        held = totals[:, width:] - totals[:, :-width]
        offsets = (
            _middles(atoms, axis)[:, None] - (starts[None] - margin).astype(held.dtype) - (width - 1) / 2
        ) / width
        scores = divide_or_zero(held, held[:, margin, None]) - _PULL * offsets**2
        chosen = jnp.where(starts[None] == margin, scores + _LEAST_GAIN, scores).argmax(1)
        entries = chosen[:, None] + jnp.arange(width)[None]
        others = [other for other in range(1, atoms.ndim) if other != axis]
        moved = jnp.take_along_axis(moved, jnp.expand_dims(entries, others), axis, mode="promise_in_bounds")
    return moved


def _middles(atoms: Array, axis: int) -> Array:
    """Half way between each unit atom's ends, where `_TAIL` of its energy lies beyond each."""
    totals = lax.cumsum(_profile(atoms, axis), 1)
    return ((totals < _TAIL).sum(1) + (totals < 1 - _TAIL).sum(1)).astype(totals.dtype) / 2


def _profile(atoms: Array, axis: int) -> Array:
    """Each atom's energy along one axis."""
    return abs_squared(lax.stop_gradient(atoms)).sum([other for other in range(1, atoms.ndim) if other != axis])
