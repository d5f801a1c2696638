"""Finds the noise in a signal: how it follows brightness, its level in each channel, and its spectrum."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._core.grid import Shape
from .._runtime.host import namespace
from .arrays import eigenvectors, inverse, product
from .blocks import covariance, flattest, frequencies, holding_noise, in_every_channel, sample_blocks, share, transform
from .correlated_noise import AREAS, RINGS, can_measure, find_spectrum
from .layout import FEW_CHANNELS
from .photon_noise import evened, fit_line, flattest_by_brightness

_MAX_BLOCKS = 8192
_FLAT = 0.1  # The share of the blocks in which white noise is measured.


class Found(NamedTuple):
    """The variance of the noise is `std² + gain * signal`. The rest are as in `Noise`."""

    std: Float[Array, " channels"]
    gain: Float[Array, " channels"]
    mixing: Float[Array, "sources channels"]
    spectrum: Float[Array, "rings sources"]


class _Bands:
    """The coefficients of a block: white noise is measured in the high ones, and texture in the rest."""

    def __init__(self, size: Shape) -> None:
        usual = (64,) if len(size) == 1 else (2,) * (len(size) - 2) + (8, 8)
        self.block = tuple(map(min, usual, size))
        self.is_sound = len(size) == 1
        radii = frequencies(self.block) / max(frequencies(self.block).max(), 1e-6)
        self.high = radii >= (0.25 if self.is_sound else 0.7)
        self.highest = radii > np.median(radii[self.high]) if self.high.any() else self.high
        self.upper = ~self.high & (radii >= 0.5)
        self.texture = np.where(self.high, 0, 1 / (radii + 0.05))

    def level(self, powers: Float[Array, "*batch entries"]) -> tuple[Array, Array]:
        """The white noise among these mean powers, and the share of the high ones that is taken for texture."""
        xp = namespace(powers)
        # A sound's high coefficients may hold tones, or may have been filtered out.
        level = xp.median(powers[..., self.high], -1) if self.is_sound else powers[..., self.high].mean(-1)
        if not (self.upper.any() and self.highest.any()):
            return level, xp.zeros_like(level)
        # Texture falls with frequency, up to the highest, and white noise does not.
        excess = xp.median(powers[..., self.upper], -1) / (level + 1e-20) - 1.05
        slope = powers[..., self.high & ~self.highest].mean(-1) / (powers[..., self.highest].mean(-1) + 1e-20) - 1
        texture = xp.clip(xp.minimum(0.4 * excess, 0.5 * slope), 0, 0.75)
        return level * (1 - texture), texture


def find_noise(signal: Float[Array, "*size channels"], may_follow_signal: bool) -> Found:
    """For a finite signal that has a mean of 0, and a size of at most 2, in each channel."""
    xp = namespace(signal)
    *size, channels = signal.shape
    dtype = signal.dtype
    bands = _Bands(tuple(size))
    blocks = sample_blocks(signal, bands.block, _MAX_BLOCKS)
    if blocks.shape[2] < 4 or not bands.high.any():
        zeros = xp.zeros(channels, dtype)
        return Found(zeros, zeros, xp.eye(channels, dtype=dtype), xp.ones((RINGS, channels), dtype))

    usable = holding_noise(blocks)
    variance, gain = _follow_brightness(blocks, usable, bands)
    std = xp.sqrt(variance)
    gain = gain if may_follow_signal else xp.zeros_like(gain)
    blocks, usable = evened(blocks, usable, gain, std)
    axes, white = _white_noise(transform(blocks, bands.block), in_every_channel(usable), bands, math.prod(size))
    spectrum = xp.broadcast_to(white, (RINGS, channels))
    if channels <= FEW_CHANNELS and can_measure(tuple(size)):
        trust, shaped_axes, shaped = find_spectrum(signal, gain, std)
        axes = xp.where(trust > 0, shaped_axes, axes)
        spectrum = xp.where(trust > 0, shaped[-1:] ** (1 - trust) * shaped**trust, spectrum)

    levels = xp.sqrt(product(product(AREAS.astype(dtype), spectrum), axes.T**2))
    silent = std * levels < float(np.finfo(np.float32).eps)
    return Found(xp.where(silent, 0, std * levels), gain * levels**2, axes.T / levels.clip(1e-3)[None], spectrum)


def _follow_brightness(blocks: Array, usable: Array, bands: _Bands) -> tuple[Array, Array]:
    """The variance at a signal of 0, and its slope, from the flattest blocks of each brightness."""
    xp = namespace(blocks)
    means = blocks.mean(2)
    powers = transform(blocks, bands.block) ** 2
    texture = product(powers, bands.texture.astype(blocks.dtype))
    members = flattest_by_brightness(means, texture, usable).astype(blocks.dtype)
    counts = members.sum(2)
    members /= xp.maximum(counts, 1)[..., None]
    variances, textured = bands.level(product(members, powers))
    weights = xp.sqrt(counts) / (1 + 4 * textured) ** 2
    # A least value that is scattered through the blocks is a count of 0.
    least = blocks.min((1, 2))
    scattered = share(usable & (blocks == least[:, None, None]).any(2), blocks.dtype) > share(usable, blocks.dtype) / 3
    lowest = xp.where(scattered, least, np.inf)
    return fit_line(product(members, means[..., None])[..., 0], variances, weights, lowest)


def _white_noise(
    coefficients: Float[Array, "channels blocks entries"], usable: Array, bands: _Bands, entries: int
) -> tuple[Float[Array, "channels sources"], Float[Array, " sources"]]:
    """Orthonormal axes along which the noise is independent, and its variance along each."""
    xp = namespace(coefficients)
    channels = len(coefficients)
    dtype = coefficients.dtype
    texture = product((coefficients**2).sum(0), bands.texture.astype(dtype))
    flat = flattest(texture, usable, 0, _FLAT if channels <= FEW_CHANNELS else 1)
    between = covariance(coefficients[..., bands.high], flat)
    if channels > FEW_CHANNELS:
        # Blocks that overlap hold no more independent values than the signal does.
        samples = xp.minimum(
            (flat > 0).astype(dtype).sum() * float(bands.high.sum()), entries * float(bands.high.mean())
        )
        own = bands.level(product(flattest(texture, usable, 0, _FLAT), coefficients**2))[0]
        return xp.eye(channels, dtype=dtype), xp.minimum(own * 1.1, _unexplained(between, samples))
    axes = eigenvectors(between)
    sources = product(axes.T, coefficients.reshape(channels, -1)).reshape(coefficients.shape)
    return axes, bands.level(product(flat, sources**2))[0]


def _unexplained(between: Float[Array, "bands bands"], samples: Array) -> Float[Array, " bands"]:
    """The variance of each band that the others do not predict (Bioucas-Dias and Nascimento 2008)."""
    xp = namespace(between)
    own = xp.diagonal(between)
    residual = 1 / xp.diagonal(inverse(between + xp.diag(1e-5 * own + 1e-12)))
    return xp.where(samples > 4 * len(own), residual * samples / xp.maximum(samples - len(own) + 1, 1), own)
