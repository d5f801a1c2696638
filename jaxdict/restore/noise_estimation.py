"""Finds the noise in a signal, from the cosine transforms of its flattest blocks (Ponomarenko et al. 2007).

The blocks are chosen by other coefficients than those that are then measured. Chosen by the same ones, they would be
the blocks whose noise happens to be weak.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.grid import Grid, Shape
from .._runtime.host import namespace
from .arrays import cosines, eigenvectors, inverse, product
from .layout import FEW_CHANNELS
from .noise import stabilise

_BLOCKS = {1: (64,), 2: (8, 8), 3: (2, 8, 8)}
_MAX_BLOCKS = 16384
_MAX_ENTRIES = 1 << 23
_BRIGHTNESS_BINS = 16
_FLATTEST = 0.04  # The share of the blocks that show the spectrum.
_FLAT = 0.15  # The share that show the level of white noise, which texture disturbs less.
_TINY = 1e-30
P = dict(lo=.8, hi=1.1, kappa=.4, gain=1, cap=1.0)


class Found(NamedTuple):
    """The variance of the noise is `std² + gain * signal`. The rest are as in `Noise`."""

    std: Float[Array, " channels"]
    gain: Float[Array, " channels"]
    mixing: Float[Array, "channels channels"]
    spectrum: Float[Array, "*block channels"]


class _Frequencies:
    """The coefficients of a block. A radius of 8 is the highest frequency along one axis of a picture."""

    def __init__(self, size: Shape) -> None:
        self.block = tuple(map(min, _BLOCKS.get(len(size), (2,) * (len(size) - 2) + (8, 8)), size))
        indices = np.indices(self.block).reshape(len(size), -1)
        shares = (indices / np.array(self.block)[:, None])[-2:]
        self.radius = 8 * np.sqrt((shares**2).sum(0))
        self.is_odd = indices.sum(0) % 2 == 1
        self.transform = functools.reduce(np.kron, map(cosines, self.block))
        if len(size) == 1:  # Without a taper, a loud tone would leak into every coefficient.
            taper = np.sin(np.pi * (np.arange(self.block[0]) + 0.5) / self.block[0]) ** 2
            self.transform = self.transform * taper
            self.transform /= np.linalg.norm(self.transform, axis=1, keepdims=True)
        top = self.radius.max()
        self.high = self.radius >= (0.25 if len(size) == 1 else 0.7) * top
        self.upper = ~self.high & (self.radius >= 0.5 * top)
        self.texture = np.where(self.high, 0, 1 / (self.radius + 0.5))  # How much each says of a block's flatness.
        self.texture[0] = 0

    def band(self, start: float, stop: float) -> np.ndarray:
        return (self.radius >= start) & (self.radius < stop)


def find_noise(signal: Float[Array, "*size channels"], may_follow_signal: bool) -> Found:
    """For a finite signal that has a mean of 0, and a size of about 1, in each channel."""
    xp = namespace(signal)
    channels = signal.shape[-1]
    frequencies = _Frequencies(signal.shape[:-1])
    blocks = _sample_blocks(signal, frequencies.block)
    identity = xp.eye(channels, dtype=signal.dtype)
    if blocks.shape[2] < 4:
        zeros = xp.zeros(channels, signal.dtype)
        return Found(zeros, zeros, identity, xp.ones((*frequencies.block, channels), signal.dtype))

    transform = frequencies.transform.T.astype(signal.dtype)
    usable = _unclipped(blocks)
    variance, gain = _fit_line(blocks.mean(2), product(blocks, transform) ** 2, usable, frequencies, may_follow_signal)
    std = xp.sqrt(variance)
    blocks = stabilise(blocks, gain[:, None, None], std[:, None, None])
    coefficients = product(blocks - blocks.mean(2, keepdims=True), transform)
    # A channel that is clipped nearly everywhere, such as alpha, has no say in which blocks are used.
    usable = (usable | (usable.astype(std.dtype).mean(1, keepdims=True) < 0.5)).all(0)

    axes, spectrum = _find_spectrum(coefficients, usable, frequencies)
    levels = xp.sqrt(product(spectrum.mean(0), axes.T**2))
    silent = std * levels < np.finfo(signal.dtype).eps
    mixing = axes.T / xp.where(levels > 1e-3, levels, 1e-3)[None]
    return Found(xp.where(silent, 0, std * levels), gain * levels**2, mixing, spectrum.reshape(*frequencies.block, -1))


def _sample_blocks(signal: Array, block: Shape) -> Float[Array, "channels blocks entries"]:
    """Spread evenly over the signal, and over the phases of any pattern that repeats, such as JPEG's."""
    grid = Grid.checked(signal.shape, block, 1)
    channels = signal.shape[-1]
    count = min(grid.size, _MAX_BLOCKS, max(_MAX_ENTRIES // math.prod(grid.patch_shape), 256))
    numbers = (np.arange(count) + np.random.default_rng(0).random(count)) * (grid.size / count)
    blocks = grid.pick(signal, namespace(signal).asarray(np.minimum(numbers, grid.size - 1).astype(np.int32)))
    return blocks.reshape(count, -1, channels).transpose(2, 0, 1)


def _unclipped(blocks: Float[Array, "channels blocks entries"]) -> Bool[Array, "channels blocks"]:
    """Saturated highlights and masked backgrounds have lost their noise. Low counts are often 0, and have not.

    A drawing on a plain ground is clipped wherever it is flat, and has no noise. All of its blocks count.
    """
    xp = namespace(blocks)
    at_top = (blocks == blocks.max((1, 2), keepdims=True)).astype(blocks.dtype).mean(2)
    at_bottom = (blocks == blocks.min((1, 2), keepdims=True)).astype(blocks.dtype).mean(2)
    usable = (at_top < 0.1) & (at_bottom < 0.8)
    return usable | (xp.mean(usable.astype(blocks.dtype), 1, keepdims=True) < 0.1)


def _fit_line(
    means: Array, powers: Array, usable: Array, frequencies: _Frequencies, may_follow_signal: bool
) -> tuple[Float[Array, " channels"], Float[Array, " channels"]]:
    """The variance at a signal of 0, and its slope, from the flattest blocks of each brightness."""
    xp = namespace(means)
    dtype = means.dtype
    texture = product(powers, frequencies.texture.astype(dtype))
    members = _flattest_by_brightness(means, texture, usable).astype(dtype)
    counts = members.sum(2)
    shares = members / xp.maximum(counts, 1)[..., None]
    brightness = product(shares, means[..., None])[..., 0]
    variances = _level(product(shares, powers[..., frequencies.high]), frequencies)
    weights = xp.sqrt(counts) / xp.sqrt(counts).sum(1, keepdims=True)

    # Each candidate has its own ratio between the variances at the darkest bin and at the brightest.
    darkest = xp.where(counts > 0, brightness, np.inf).min(1, keepdims=True)
    span = xp.maximum(xp.where(counts > 0, brightness, -np.inf).max(1, keepdims=True) - darkest, 1e-6)
    ratios = (0.85 ** np.arange(48 if may_follow_signal and P['gain'] else 1)).astype(dtype)[:, None, None]
    slopes = (1 - ratios) / span[None]
    lines = ratios + slopes * xp.maximum(brightness - darkest, 0)[None]
    logs = xp.log(variances + _TINY)[None] - xp.log(lines)
    # Any bin may set the level. Bins that are textured or clipped are far off, and cost no more for being farther.
    misses = (xp.minimum(abs(logs[..., None] - logs[..., None, :]), 0.5) * weights[None, :, None]).sum(3)
    costs = misses.min(2)
    levels = xp.exp(xp.take_along_axis(logs, misses.argmin(2)[..., None], 2))
    best = xp.where(costs.min(0) < 0.7 * costs[0] - 0.03, costs.argmin(0), 0)[None, :, None]
    at_zero = xp.take_along_axis(levels * (ratios + slopes * xp.maximum(-darkest, 0)[None]), best, 0)[0, :, 0]
    return xp.maximum(at_zero, 1e-14), xp.take_along_axis(levels * slopes, best, 0)[0, :, 0]


def _flattest_by_brightness(means: Array, texture: Array, usable: Array) -> Bool[Array, "channels bins blocks"]:
    """Bins are cut halfway between equal counts and equal widths, so that rare bright blocks get their own."""
    xp = namespace(means)
    spread = means - means.min(1, keepdims=True)
    places = _ranks(means).astype(means.dtype) / means.shape[1] + spread / (spread.max(1, keepdims=True) + _TINY)
    bins = xp.where(usable, (places * (_BRIGHTNESS_BINS / 2)).astype(np.int32), _BRIGHTNESS_BINS)
    ranks = _ranks(bins * means.shape[1] + _ranks(texture))
    members = bins[:, None] == np.arange(_BRIGHTNESS_BINS, dtype=np.int32)[None, :, None]
    counts = members.astype(np.int32).sum(2, keepdims=True, dtype=np.int32)
    before = counts.cumsum(1, dtype=np.int32) - counts
    return members & (4 * (ranks[:, None] - before) < counts)


def _ranks(values: Array) -> Array:
    xp = namespace(values)
    return xp.argsort(xp.argsort(values, -1, stable=True), -1).astype(np.int32)


def _level(powers: Float[Array, "*batch high"], frequencies: _Frequencies) -> Array:
    """The noise in the high coefficients. A sound's may hold tones, or may have been filtered out."""
    return namespace(powers).median(powers, -1) if len(frequencies.block) == 1 else powers.mean(-1)


def _flattest(texture: Array, usable: Array, start: float, stop: float) -> Float[Array, " blocks"]:
    """Weights that average the usable blocks between two quantiles of texture. Small signals get wider ones."""
    xp = namespace(texture)
    count = usable.astype(texture.dtype).sum()
    count = xp.maximum(count, xp.minimum(2000, 5 * count))
    ranks = _ranks(xp.where(usable, texture, np.inf)).astype(texture.dtype)
    chosen = (usable & (ranks >= start * count) & (ranks <= stop * count)).astype(texture.dtype)
    return chosen / xp.maximum(chosen.sum(), 1)


def _covariance(coefficients: Float[Array, "channels blocks k"], weights: Array) -> Array:
    """Between the channels, as a mean over these coefficients."""
    channels, _, count = coefficients.shape
    rows = (coefficients * namespace(weights).sqrt(weights)[None, :, None]).reshape(channels, -1)
    return product(rows, rows.T) / max(count, 1)


def _find_spectrum(
    coefficients: Float[Array, "channels blocks entries"], usable: Array, frequencies: _Frequencies
) -> tuple[Float[Array, "channels sources"], Float[Array, "entries sources"]]:
    """Orthonormal axes along which the noise is independent, and its power along each."""
    xp = namespace(coefficients)
    channels, count, entries = coefficients.shape
    dtype = coefficients.dtype
    energies = (coefficients**2).sum(0)
    flat = _flattest(product(energies, frequencies.texture.astype(dtype)), usable, 0, _FLAT)
    floor = _covariance(coefficients[..., frequencies.high], flat)
    if channels > FEW_CHANNELS:
        levels = _unexplained(floor, (flat > 0).astype(dtype).sum() * float(frequencies.high.sum()))
        return xp.eye(channels, dtype=dtype), xp.broadcast_to(levels, (entries, channels))

    is_picture = frequencies.block[-2:] == (8, 8) and count >= 1000
    if is_picture:
        flattest, trust = _flattest_halves(coefficients, usable, frequencies)
        middle = frequencies.band(2, 3.7)
        halves = zip((middle & ~frequencies.is_odd, middle & frequencies.is_odd), flattest, strict=True)
        floor = xp.where(trust > 0, sum(_covariance(coefficients[..., half], rows) for half, rows in halves), floor)
    axes = eigenvectors(floor)
    powers = product(coefficients.transpose(1, 2, 0), axes) ** 2
    white = _white_level(product(flat, powers.reshape(count, -1)).reshape(entries, channels).T, frequencies)
    if not is_picture:
        return axes, xp.broadcast_to(white, (entries, channels))
    shaped = _envelope(_mean_powers(powers, flattest, frequencies), frequencies)
    return axes, xp.maximum(white[None], _TINY) ** (1 - trust) * xp.maximum(shaped, _TINY) ** trust


def _unexplained(covariance: Array, samples: Array) -> Float[Array, " channels"]:
    """The variance of each band that the others do not predict (Bioucas-Dias and Nascimento 2008)."""
    xp = namespace(covariance)
    bands = len(covariance)
    own = xp.diagonal(covariance)
    ridge = xp.diag(1e-5 * own + 1e-12)
    residual = 1 / xp.diagonal(inverse(covariance + ridge)) * samples / xp.maximum(samples - bands + 1, 1)
    return xp.where(samples > 2 * bands, xp.minimum(residual, own), own)


def _white_level(powers: Float[Array, "sources entries"], frequencies: _Frequencies) -> Float[Array, " sources"]:
    """Texture falls with frequency and white noise does not, so what is still falling is taken off."""
    level = _level(powers[:, frequencies.high], frequencies)
    if not frequencies.upper.any():
        return level
    xp = namespace(powers)
    excess = xp.maximum(xp.median(powers[:, frequencies.upper], 1) - 1.05 * level, 0)
    return xp.maximum(level - P['kappa'] * excess, level / 4)


def _mean_powers(powers: Float[Array, "blocks entries sources"], halves: list, frequencies: _Frequencies) -> Array:
    """Of the even coefficients under the first of two weightings of the blocks, and of the odd under the second."""
    even, odd = (product(rows, powers.reshape(len(powers), -1)).reshape(powers.shape[1:]) for rows in halves)
    return namespace(powers).where(frequencies.is_odd[:, None], odd, even)


def _flattest_halves(coefficients: Array, usable: Array, frequencies: _Frequencies) -> tuple[list, Float[Array, ""]]:
    """Weightings for `_mean_powers`, and how surely, from 0 to 1, the flattest blocks show correlated noise.

    They may show texture instead. Its spectrum falls as a power law, and its strength varies from block to block.
    Correlated noise is level up to some frequency and then drops, and it is as strong in the next flattest blocks.
    """
    xp = namespace(coefficients)
    dtype = coefficients.dtype
    energies = (coefficients**2).sum(0)
    grey = coefficients.sum(0)[..., None] ** 2
    halves = [half.astype(dtype) for half in (frequencies.is_odd, ~frequencies.is_odd)]
    prior = (1 / (frequencies.radius + 0.5)).astype(dtype)
    weights = prior**2
    for _ in range(2):  # The second time, a coefficient counts by how far the signal stands out from the noise.
        textures = [product(energies, weights * half) for half in halves]
        flattest = [_flattest(texture, usable, 0, _FLATTEST) for texture in textures]
        floor = _mean_powers(energies[..., None], flattest, frequencies)[:, 0] + 1e-6
        weights = prior * xp.maximum(1 / floor - 1 / (energies.mean(0) + 1e-6), 1e-3 / floor)
    following = [_flattest(texture, usable, 3 * _FLATTEST, 5 * _FLATTEST) for texture in textures]

    power = _mean_powers(grey, flattest, frequencies)
    logs = xp.log(_envelope(power, frequencies, False)[:, 0] + 1e-6)
    low, middle, high = (logs[frequencies.band(*ends)].mean() for ends in [(1, 1.5), (2, 3.7), (7, 11)])
    growth = xp.log((_mean_powers(grey, following, frequencies) + 1e-6) / (power + 1e-6))[frequencies.band(1, 4.3)].mean()
    evidence = (middle - high) / xp.maximum(low - middle, 0.5) - 0.6 * growth
    P['log'] = (middle - high, low - middle, growth, evidence)
    trust = xp.clip((evidence - P['lo']) / (P['hi'] - P['lo']), 0, 1)
    return flattest, trust * xp.clip((2.6 - (low - middle)) / 0.4, 0, 1)


def _envelope(powers: Float[Array, "entries sources"], frequencies: _Frequencies, cap: bool = True) -> Array:
    """A spectrum that hardly rises with frequency. Peaks belong to the signal, and so do the blocks' means."""
    xp = namespace(powers)
    lowest = powers[frequencies.band(1, 1.5)].max(0)
    powers = xp.where((frequencies.radius == 0)[:, None], lowest[None], powers).reshape(*frequencies.block, -1)
    least = xp.minimum.accumulate(xp.minimum.accumulate(powers, axis=-2), axis=-3)
    return xp.minimum(powers, 1.25 * least).reshape(len(frequencies.radius), -1)
