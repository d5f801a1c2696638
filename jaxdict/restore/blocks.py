"""Small blocks of a signal and their cosine transforms, in which noise is measured (Ponomarenko et al. 2007).

Noise shows best in the flattest blocks. They have to be chosen by other coefficients than those that are then
measured, or they would be the blocks whose noise happens to be weak.
"""

import functools
import math

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.grid import Grid, Shape
from .._runtime.host import namespace
from .arrays import cosines, product

_MAX_ENTRIES = 1 << 23


def sample_blocks(signal: Array, block: Shape, most: int) -> Float[Array, "channels blocks entries"]:
    """Spread evenly over the signal, and over the phases of any pattern that repeats, such as JPEG's."""
    grid = Grid.checked(signal.shape, block, 1)
    count = min(grid.size, most, max(_MAX_ENTRIES // math.prod(grid.patch_shape), 256))
    numbers = (np.arange(count) + np.random.default_rng(0).random(count)) * (grid.size / count)
    blocks = grid.pick(signal, namespace(signal).asarray(np.minimum(numbers, grid.size - 1).astype(np.int32)))
    return blocks.reshape(count, -1, signal.shape[-1]).transpose(2, 0, 1).copy()


def transform(blocks: Float[Array, "channels blocks entries"], block: Shape) -> Array:
    """Their coefficients, of which the first is 0. White noise has the same variance in these as in the entries."""
    waves = functools.reduce(np.kron, map(cosines, block))
    if len(block) == 1:  # Without a taper, a loud tone would leak into every coefficient.
        waves = waves * np.sin(np.pi * (np.arange(block[0]) + 0.5) / block[0]) ** 2
        waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    waves[0] = 0
    return product(blocks - blocks.mean(2, keepdims=True), waves.T.astype(blocks.dtype))


def frequencies(block: Shape) -> np.ndarray:
    """Of each coefficient, over the last two axes, in cycles per entry."""
    shares = np.indices(block).reshape(len(block), -1) / np.array(block)[:, None]
    return np.sqrt((shares[-2:] ** 2).sum(0)) / 2


def holding_noise(blocks: Float[Array, "channels blocks entries"]) -> Bool[Array, "channels blocks"]:
    """Saturated highlights, padding and silence have lost their noise. Low counts are often 0, and have not.

    A drawing is constant wherever it is flat, and has no noise. All of its blocks count.
    """
    dtype = blocks.dtype
    at_top = share(blocks == blocks.max((1, 2), keepdims=True), dtype)
    at_bottom = share(blocks == blocks.min((1, 2), keepdims=True), dtype)
    usable = (at_top < 0.1) & (at_bottom < 0.8)
    repeats = share(blocks[..., 1:] == blocks[..., :-1], dtype)
    is_lively = share(repeats < 0.25, dtype) > 0.4 * share(repeats < 1, dtype)
    usable &= ~is_lively[:, None] | (repeats < 0.5) | (at_bottom > 0)
    return usable | ((share(usable, dtype) < 0.1) & ~(is_lively & usable.any(1)))[:, None]


def in_every_channel(usable: Bool[Array, "channels blocks"]) -> Bool[Array, " blocks"]:
    """A channel that is clipped in most places, such as alpha, has a say only if all are."""
    counts = share(usable, np.float32) >= 0.5
    return (usable | (~counts & counts.any())[:, None]).all(0)


def share(flags: Bool[Array, "*batch n"], dtype: np.dtype | type) -> Float[Array, " *batch"]:
    return flags.mean(-1, dtype=dtype)


def ranks(values: Float[Array, "*batch n"]) -> Int[Array, "*batch n"]:
    xp = namespace(values)
    return xp.argsort(xp.argsort(values, -1, stable=True), -1).astype(np.int32)


def flattest(texture: Float[Array, " blocks"], usable: Array, start: float, stop: float) -> Float[Array, " blocks"]:
    """Weights that average the usable blocks between two quantiles of texture. Small signals get wider ones."""
    xp = namespace(texture)
    count = usable.astype(texture.dtype).sum()
    count = xp.maximum(count, xp.minimum(2000, 5 * count))
    places = ranks(xp.where(usable, texture, np.inf)).astype(texture.dtype)
    chosen = (usable & (places >= start * count) & (places <= stop * count)).astype(texture.dtype)
    return chosen / xp.maximum(chosen.sum(), 1)


def covariance(coefficients: Float[Array, "channels blocks k"], weights: Float[Array, " blocks"]) -> Array:
    """Between the channels, as a mean over these coefficients."""
    channels, _, count = coefficients.shape
    rows = (coefficients * namespace(weights).sqrt(weights)[None, :, None]).reshape(channels, -1)
    return product(rows, rows.T) / count
