"""Noise that is correlated between neighbours, as a camera's is: finding its spectrum, and filtering by it.

A spectrum is the same in every direction of the last two axes, and has a value for each of a few rings of frequency.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._core.grid import Shape
from .._runtime.host import namespace
from .arrays import eigenvectors, product
from .blocks import covariance, flattest, frequencies, holding_noise, in_every_channel, sample_blocks, transform
from .photon_noise import evened

_SIDE = 16
_MAX_BLOCKS = 4096
_FLATTEST = 0.04
_TINY = 1e-6  # The noise has been brought near 1.

_FREQUENCIES = frequencies((_SIDE, _SIDE))
_IS_ODD = np.indices((_SIDE, _SIDE)).sum(0).ravel() % 2 == 1
_RING_OF = np.digitize(2 * _SIDE * _FREQUENCIES, [1.5, 2.5, 3.7, 5.2, 7, 9, 12, 16])
RINGS = 9
_MEMBERS = (_RING_OF[:, None] == np.arange(RINGS)) & (_FREQUENCIES > 0)[:, None]
_RING_MEAN = _MEMBERS / _MEMBERS.sum(0)
_RING_FREQUENCIES = _FREQUENCIES @ _RING_MEAN
# The share of the plane of frequencies that each ring has, and what it adds to the correlation between neighbours.
_FINE = np.digitize(2 * _SIDE * frequencies((128, 128)), [1.5, 2.5, 3.7, 5.2, 7, 9, 12, 16])
AREAS = np.bincount(_FINE) / len(_FINE)
LAGS = np.bincount(_FINE, np.tile(np.cos(np.pi * (np.arange(128) + 0.5) / 128), 128)) / len(_FINE)
_MEAN_OVER_MEDIAN = 1.4  # Of the power of a camera's noise, over the blocks of a picture.


class Spectrum(NamedTuple):
    trust: Float[Array, ""]  # From 0 to 1: how surely this is correlated noise, and not texture.
    axes: Float[Array, "channels sources"]  # Orthonormal. The noise along one is independent of that along the others.
    powers: Float[Array, "rings sources"]


def can_measure(size: Shape) -> bool:
    """The spectrum of a sound cannot be told from that of its noise, and a small picture has too few blocks."""
    return len(size) > 1 and min(size[-2:]) >= 3 * _SIDE


def find_spectrum(signal: Float[Array, "*size channels"], gain: Array, std: Array) -> Spectrum:
    """That of the noise, once it is stabilised by this `gain` and `std`."""
    xp = namespace(signal)
    blocks = sample_blocks(signal, (1,) * (signal.ndim - 3) + (_SIDE, _SIDE), _MAX_BLOCKS)
    blocks, usable = evened(blocks, holding_noise(blocks), gain, std)
    usable = in_every_channel(usable)
    coefficients = transform(blocks, (_SIDE, _SIDE))
    textures = _textures((coefficients**2).sum(0), usable)
    flat, following = (
        [flattest(texture, usable, start * _FLATTEST, stop * _FLATTEST) for texture in textures]
        for start, stop in [(0, 1), (3, 5)]
    )
    middle = (_RING_OF >= 3) & (_RING_OF <= 5)
    even, odd = coefficients[..., middle & ~_IS_ODD], coefficients[..., middle & _IS_ODD]
    axes = eigenvectors(covariance(even, flat[0]) + covariance(odd, flat[1]))
    powers = product(axes.T, coefficients.reshape(len(axes), -1)).reshape(coefficients.shape) ** 2

    floor = _rings(_mean(powers, flat))
    rings = product(powers, _RING_MEAN.astype(powers.dtype)).swapaxes(1, 2)
    typical = xp.nanmedian(xp.where((usable | ~usable.any())[None, None], rings, np.nan), 2) + _TINY
    spread = product(axes[:, 0], blocks.reshape(len(axes), -1)).var()
    share = product(floor[0], AREAS.astype(floor.dtype)) / (spread + _TINY)
    trust = _trust(floor[0], _rings(_mean(powers[:1], following))[0], share)
    return Spectrum(trust, axes, _over_the_picture(floor, typical).T)


def _textures(energies: Float[Array, "blocks entries"], usable: Array) -> list[Float[Array, " blocks"]]:
    """How rough each block is by its odd coefficients, to measure the even ones, and the other way round."""
    xp = namespace(energies)
    halves = [half.astype(energies.dtype) for half in (_IS_ODD, ~_IS_ODD)]
    prior = (1 / (2 * _SIDE * _FREQUENCIES + 1)).astype(energies.dtype)
    flat = [flattest(product(energies, prior**2 * half), usable, 0, _FLATTEST) for half in halves]
    floor = _rings(_mean(energies[None], flat))[0][_RING_OF.astype(np.int32)]
    # Now a coefficient counts by how far the signal stands out from the noise.
    weights = prior * xp.maximum(1 / floor - 1 / (energies.mean(0) + _TINY), 1e-3 / floor)
    return [product(energies, weights * half) for half in halves]


def _mean(powers: Float[Array, "sources blocks entries"], weights: list) -> Float[Array, "sources entries"]:
    even, odd = (product(half, powers) for half in weights)
    return namespace(powers).where(_IS_ODD[None], odd, even)


def _rings(powers: Float[Array, "sources entries"]) -> Float[Array, "sources rings"]:
    """Geometric means that never rise with frequency, so that a grating or an edge counts for little."""
    xp = namespace(powers)
    return xp.minimum.accumulate(xp.exp(product(xp.log(powers + _TINY), _RING_MEAN.astype(powers.dtype))), axis=1)


def _trust(floor: Float[Array, " rings"], following: Float[Array, " rings"], share: Array) -> Float[Array, ""]:
    """The spectrum of texture falls as a power law, and its strength varies from block to block.

    That of correlated noise is level up to some frequency and then drops, and is as strong in the next flattest blocks.
    The greater its `share` of the picture's variance, the more a mistake costs, and the plainer these signs must be.
    """
    xp = namespace(floor)
    logs = xp.log(floor)
    fall = logs[1:3].mean() - logs[4:6].mean()
    drop = logs[4:6].mean() - logs[7:].mean()
    growth = (xp.log(following) - logs)[1:6].mean()
    # From a logistic regression on photographs with and without such noise, which counted errors by their size.
    log_odds = 2.5 * drop - 1.75 * fall - 1.5 * growth - 0.8 * xp.log(share + 1e-4) - 5.75
    # What is correlated over more than a few entries is a smooth signal.
    is_short = xp.clip((4.2 - 1.6 * xp.minimum(share, 1) - fall) / 0.4, 0, 1)
    return is_short * xp.clip(drop - 0.8, 0, 1) * xp.clip((log_odds + 1) / 2, 0, 1)


def _over_the_picture(floor: Float[Array, "sources rings"], typical: Float[Array, "sources rings"]) -> Array:
    """A camera's noise varies with colour, and the flattest blocks are those where it is weakest.

    The median block shows the usual noise at the frequencies that the scene lacks: the higher ones of the first source,
    which is brightness, and most of those of the others. If the median is far above the floor even there, it is scene.
    It is scene too if it stands out most at the highest frequencies, which a camera's own pictures lack.
    """
    xp = namespace(floor)
    ratios = xp.maximum(typical / floor, 1)
    brightness = ratios[0, 4:7].min()
    colours = ratios[1:, 3:6].max(1)
    is_soft = xp.clip(2 * brightness / ratios[0, -1] - 1, 0, 1)
    is_noise = xp.clip((10 - brightness) / 4, 0, 1) * (0.3 + 0.7 * is_soft)
    first = xp.minimum(brightness, colours.max()) if len(colours) else xp.sqrt(brightness)
    factors = xp.concatenate([first[None], colours]) ** is_noise
    # At low frequencies the floor holds some of the scene, and so is high enough.
    lowest = np.array([0] + [0.7] * len(colours))[:, None]
    exponents = np.minimum(lowest + np.arange(RINGS) / 5, 1).astype(floor.dtype)
    powers = floor * xp.minimum(ratios, factors[:, None] ** exponents)
    if len(colours):
        powers *= xp.minimum(factors[1:].min(), _MEAN_OVER_MEDIAN)
    return xp.concatenate([xp.minimum(powers[:, :1], 2 * powers[:, 1:2]), powers[:, 1:]], 1)


def filtered(signal: Float[Array, "*size sources"], gains: Float[Array, "rings sources"]) -> Array:
    xp = namespace(signal, gains)
    if signal.ndim < 3 or len(gains) < RINGS or (xp is np and (gains == 1).all()):
        return signal
    planes = xp.moveaxis(signal, -1, 0)
    rows, columns = planes.shape[-2:]
    margins = [(_SIDE, _SIDE + -size % _SIDE) for size in (rows, columns)]
    wide = xp.pad(planes, [(0, 0)] * (planes.ndim - 2) + margins, "symmetric")
    down, across = (
        xp.asarray(f(size), gains.dtype)
        for f, size in zip((np.fft.fftfreq, np.fft.rfftfreq), wide.shape[-2:], strict=True)
    )
    radii = xp.hypot(down[:, None], across[None])
    response = xp.stack([xp.interp(radii, _RING_FREQUENCIES.astype(gains.dtype), logs) for logs in xp.log(gains).T])
    spectra = xp.fft.rfft2(wide)
    response = xp.exp(response).astype(spectra.dtype)[(slice(None),) + (None,) * (planes.ndim - 3)]
    planes = xp.fft.irfft2(spectra * response, wide.shape[-2:])
    return xp.moveaxis(planes[..., _SIDE : _SIDE + rows, _SIDE : _SIDE + columns], 0, -1)
