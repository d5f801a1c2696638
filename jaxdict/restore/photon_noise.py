"""Noise whose variance grows in line with the signal: finding the line (Foi et al. 2008), and evening it out."""

import numpy as np
from jaxtyping import Array, Bool, Float

from .._runtime.host import namespace
from .arrays import blur
from .blocks import ranks

_LEAST_LEFT = 0.1  # Rare counts are far from Gaussian, so their noise is not taken to be as weak as it is.
_BINS = 16
_RATIOS = 0.85 ** np.arange(48)  # Those tried, between the variances at the darkest bin and at the brightest.
# Texture often lifts a bin over the line, and only clipping takes one under it. Neither costs more past these logs.
_FAR_OVER = 0.5
_FAR_UNDER = 1
_COST_UNDER = 3


def flattest_by_brightness(
    means: Float[Array, "channels blocks"], texture: Float[Array, "channels blocks"], usable: Array
) -> Bool[Array, "channels bins blocks"]:
    """A quarter of each bin. Bins lie between equal counts and equal widths, so rare bright blocks get some."""
    xp = namespace(means)
    count = means.shape[1]
    spread = means - means.min(1, keepdims=True)
    places = ranks(means).astype(means.dtype) / count + spread / (spread.max(1, keepdims=True) + 1e-12)
    bins = xp.where(usable, (places * (_BINS / 2)).astype(np.int32), _BINS)
    members = bins[:, None] == np.arange(_BINS, dtype=np.int32)[None, :, None]
    counts = members.sum(2, keepdims=True, dtype=np.int32)
    within = ranks(bins * count + ranks(texture))[:, None] - (counts.cumsum(1, dtype=np.int32) - counts)
    return members & (4 * within < counts)


def fit_line(
    brightness: Float[Array, "channels bins"], variances: Array, weights: Array, lowest: Float[Array, " channels"]
) -> tuple[Float[Array, " channels"], Float[Array, " channels"]]:
    """The variance at a brightness of 0, and its slope. That is 0 in every channel, unless lines fit better.

    A line stays positive down to the darkest bin, and to the `lowest` brightness.
    """
    xp = namespace(brightness)
    weights = weights / (weights.sum(1, keepdims=True) + 1e-12)
    darkest = xp.minimum(xp.where(weights > 0, brightness, 2).min(1), lowest)[:, None]
    span = xp.maximum(xp.where(weights > 0, brightness, -2).max(1, keepdims=True) - darkest, 1e-6)
    ratios = _RATIOS.astype(brightness.dtype)[:, None, None]
    slopes = (1 - ratios) / span[None]
    logs = xp.log(variances + 1e-14)[None] - xp.log(ratios + slopes * xp.maximum(brightness - darkest, 0)[None])
    # For each ratio, the line may pass through any bin.
    over = (logs[..., None, :] - logs[..., None]).clip(-_FAR_UNDER, _FAR_OVER)
    costs = (xp.maximum(over, -_COST_UNDER * over) * weights[None, :, None]).sum(3).min(2)
    misses = (xp.minimum(abs(over), _FAR_OVER) * weights[None, :, None]).sum(3)  # The usual bin is a steadier level.
    levels = xp.exp(xp.take_along_axis(logs, misses.argmin(2)[..., None], 2))
    best = xp.where(costs.min(0).mean() < 0.9 * costs[0].mean() - 0.04, costs.argmin(0), 0)[None, :, None]
    lines = levels * (ratios + slopes * xp.maximum(-darkest, 0)[None]), levels * slopes
    variance, gain = (xp.take_along_axis(part, best, 0)[0, :, 0] for part in lines)
    return variance, gain


def evened(blocks: Float[Array, "channels blocks entries"], usable: Array, gain: Array, std: Array) -> tuple:
    """Each block over the level that the line gives it, and which are usable. Near 0 the line is too rough a guide.

    Unlike `stabilise`, this holds at counts of 1 or less.
    """
    xp = namespace(blocks, gain, std)
    variances = (std**2)[:, None] + gain[:, None] * blocks.mean(2)
    least = (std**2 / 4)[:, None]
    levels = xp.sqrt(xp.maximum(variances, least))[..., None]
    return xp.where(levels > 0, blocks / xp.where(levels > 0, levels, 1), 0), usable & (variances >= least)


def stabilise(centred: Array, gain: Array, std: Array) -> Array:
    """The generalised Anscombe transform, less its value at 0. It makes the variance of the noise 1.

    That variance is `std² + gain * centred` before. With no gain this is `centred / std`, and with no noise it is 0.
    """
    xp = namespace(centred, gain, std)
    scaled, slope, root = _in_units_of(std, centred, gain)
    squares = root**2 + slope * scaled
    above = 2 * scaled / (xp.sqrt(xp.maximum(squares, 1e-12)) + root)
    return xp.where(squares > 0, above, -2 * root / xp.where(slope > 0, slope, 1))


def variance_left(centred: Float[Array, "*size channels"], gain: Array, std: Array) -> Array:
    """That of the noise once it is stabilised. It falls below 1 where the counts are under 2 or so."""
    xp = namespace(centred, gain, std)
    nearby, slope, _ = _in_units_of(std, blur(centred, centred.ndim - 1, 4), gain)
    counts = xp.maximum(1 + slope * nearby, 0) / xp.maximum(slope**2, 1e-12)
    return 1 - (1 - _LEAST_LEFT) * xp.exp(-1.2 * counts)


def unstabilise(estimate: Array, centred: Array, gain: Array, std: Array) -> Array:
    """The signal whose noisy copies have a mean of `estimate` once stabilised (Mäkitalo and Foi 2013).

    Where `centred` lies outside the model, as in a channel with no noise or a black frame, it is kept.
    """
    xp = namespace(estimate, centred, gain, std)
    scaled, slope, root = _in_units_of(std, centred, gain)
    least = 1.5**0.5  # The transform of a count of 0.
    estimate = xp.maximum(estimate, least - 2 * root / xp.maximum(slope, 1e-12))
    inverse = slope / xp.maximum(slope * estimate + 2 * root, least * slope)  # 1 over the usual transform.
    bias = (1 + least * inverse - 5.5 * inverse**2 + 2.5 * least * inverse**3) / 4
    restored = std * (estimate * (root + slope * estimate / 4) + slope * bias)
    return xp.where((std > 0) & (1 + slope * scaled > -6 * slope**2), restored, centred)


def _in_units_of(std: Array, centred: Array, gain: Array) -> tuple[Array, Array, Array]:
    xp = namespace(centred, gain, std)
    unit = xp.where(std > 0, std, 1)
    slope = xp.where(std > 0, gain / unit, 0)
    return xp.where(std > 0, centred / unit, 0), slope, xp.sqrt(1 + 3 / 8 * slope**2)
