"""Convolutions and correlations by FFT, a block of positions at a time.

Signals are `(n, channels, *size)`, atoms `(atoms, channels, *support)` and codes `(n, atoms, *positions)`. Blocks keep
the time in step with a signal's length, the atoms' spectra small, and rounding error near its source.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact

from .._core.linalg import einsum
from .geometry import Shape


def fast_length(least: int) -> int:
    """The first even length from `least` on whose factors are 2, 3 and 5."""
    odd_parts = (1, 3, 5, 9, 15, 25, 27, 45)
    return min(odd << max((-(-least // odd) - 1).bit_length(), 1) for odd in odd_parts)


def transform(arrays: Array, lengths: Shape) -> Array:
    """The FFT of the last axes, padded with zeros to `lengths`."""
    axes = tuple(range(-len(lengths), 0))
    return (jnp.fft.fftn if jnp.iscomplexobj(arrays) else jnp.fft.rfftn)(arrays, lengths, axes)


def invert(spectra: Array, lengths: Shape, like: Array) -> Array:
    axes = tuple(range(-len(lengths), 0))
    return (jnp.fft.ifftn if jnp.iscomplexobj(like) else jnp.fft.irfftn)(spectra, lengths, axes)


def resized(array: Array, shape: Sequence[int], before: Sequence[int] | None = None) -> Array:
    """The last axes, after `before` zeros, cut or padded with zeros to `shape`."""
    sizes = zip(before or [0] * len(shape), shape, array.shape[-len(shape) :], strict=True)
    widths = [(0, 0, 0)] * (array.ndim - len(shape)) + [(low, new - old - low, 0) for low, new, old in sizes]
    return lax.pad(array, np.zeros((), array.dtype), widths)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Along each axis, `counts` blocks that start `steps` apart, and are transformed at `lengths`."""

    counts: Shape
    steps: Shape
    lengths: Shape

    @staticmethod
    def covering(positions: Shape, support: Shape, widths_each: int) -> "_Blocks":
        """A block has about `widths_each` times as many positions as an atom is wide, and at least twice."""
        least = 32 if len(support) == 1 else 8
        axes = []
        for size, width in zip(positions, support, strict=True):
            count = max(size // (widths_each * max(width, least)), 1)
            step = -(-size // count)
            axes.append((count, step, fast_length(step + width - 1)))
        return _Blocks(*zip(*axes, strict=True))

    def cut(self, arrays: Array, overlapping: bool) -> Array:
        """From `(n, m, *size)` to `(n, m, blocks, *block)`. A block has one step, or if `overlapping` a length."""
        arrays = arrays[:, :, None]
        for axis, (count, step, length) in enumerate(zip(self.counts, self.steps, self.lengths, strict=True)):
            rows = jnp.moveaxis(arrays, 3 + axis, -1)
            if count == 1:
                blocks = resized(rows, [length if overlapping else step])[..., None, :]
            else:
                steps = resized(rows, [(count + 1) * step]).reshape(*rows.shape[:-1], count + 1, step)
                blocks = steps[..., :-1, :]
                if overlapping:
                    blocks = jnp.concatenate([blocks, steps[..., 1:, : length - step]], -1)
            blocks = jnp.moveaxis(blocks, (-2, -1), (3, 4 + axis))
            arrays = lax.collapse(blocks, 2, 4)
        return arrays

    def join(self, arrays: Array, size: Shape, overlapping: bool) -> Array:
        """The transpose of `cut`: overlaps are added up, or else dropped."""
        for axis in reversed(range(len(size))):
            count, step = self.counts[axis], self.steps[axis]
            blocks = arrays.reshape(*arrays.shape[:2], -1, count, *arrays.shape[3:])
            blocks = jnp.moveaxis(blocks, (3, 4 + axis), (-2, -1))
            if count > 1 and overlapping:
                tails = resized(blocks[..., step:], [count + 1, step], before=[1, 0])
                blocks = resized(blocks, [count + 1, step]) + tails
            elif not overlapping:
                blocks = blocks[..., :step]
            arrays = jnp.moveaxis(lax.collapse(blocks, -2)[..., : size[axis]], -1, 3 + axis)
        return arrays[:, :, 0]


def _contract(blocks: Array, spectra: Array) -> Array:
    """At each frequency, `(n, a, blocks)` times `(a, b)`."""
    if min(spectra.shape[:2]) > 4:
        return einsum("nat...,ab...->nbt...", blocks, spectra)
    return (blocks[:, :, None] * spectra[None, :, :, None]).sum(1)  # Such thin products are slower than this.


class Convolution:
    """The linear map from codes to signals of some `size`, and its adjoint."""

    def __init__(self, atoms: Inexact[Array, "atoms channels *support"], size: Shape) -> None:
        support = atoms.shape[2:]
        self.size = size
        self.positions = tuple(length - width + 1 for length, width in zip(size, support, strict=True))
        self.blocks = _Blocks.covering(self.positions, support, 8)
        self.spectra = transform(atoms, self.blocks.lengths)

    @staticmethod
    def for_codes(atoms: Array, values: Array) -> "Convolution":
        sizes = zip(values.shape[2:], atoms.shape[2:], strict=True)
        return Convolution(atoms, tuple(count + width - 1 for count, width in sizes))

    def synthesise(self, values: Inexact[Array, "n atoms *positions"]) -> Inexact[Array, "n channels *size"]:
        """`Σ_k z_k ∗ d_k`, by overlap-add."""
        spectra = _contract(transform(self.blocks.cut(values, False), self.blocks.lengths), self.spectra)
        return self.blocks.join(invert(spectra, self.blocks.lengths, values), self.size, True)

    def correlate(self, signals: Inexact[Array, "n channels *size"]) -> Inexact[Array, "n atoms *positions"]:
        """The product of each signal with each placed atom, by overlap-save."""
        spectra = transform(self.blocks.cut(signals, True), self.blocks.lengths)
        spectra = _contract(spectra, self.spectra.conj().swapaxes(0, 1))
        return self.blocks.join(invert(spectra, self.blocks.lengths, signals), self.positions, False)


def lagged_products(values: Array, signals: Array, lags: Shape, before: Shape) -> Inexact[Array, "atoms m *lags"]:
    """`Σ_n Σ_t conj(values[n, k, t]) signals[n, m, t + lag − before]`."""
    positions = values.shape[2:]
    blocks = _Blocks.covering(positions, lags, 2)
    signals = resized(signals, [count + width - 1 for count, width in zip(positions, lags, strict=True)], before)
    left = transform(blocks.cut(values, False), blocks.lengths)
    right = transform(blocks.cut(signals, True), blocks.lengths)
    return resized(invert(einsum("nkt...,nmt...->km...", left.conj(), right), blocks.lengths, values), lags)


def shifted_products(atoms: Array, others: Array) -> Inexact[Array, "atoms others *lags"]:
    """The product of each atom with each other, placed from `1 − support` to `support − 1` after it."""
    reach = [width - 1 for width in atoms.shape[2:]]
    lags = [2 * distance + 1 for distance in reach]
    lengths = tuple(map(fast_length, lags))
    spectra = transform(resized(atoms, lags, reach), lengths)[:, :, None]
    products = _contract(spectra, transform(others, lengths).conj().swapaxes(0, 1))[:, :, 0]
    return resized(invert(products, lengths, atoms), lags)
