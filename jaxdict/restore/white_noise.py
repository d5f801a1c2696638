"""Removes white noise: by a dictionary first, and then by passes over groups of similar patches."""

import numpy as np
from jaxtyping import Array, Float

from .._core.grid import Grid
from .._runtime.host import namespace
from .arrays import blur, double, halve
from .groups import filter_groups
from .patch_coding import code_patches
from .search import searches

_NOISE_LEFT = (1, 0.45, 0.2, 0)  # Before each pass, and after the last (Herbreteau and Kervrann 2023).
_MIN_HALVED = 16
# Pairs are for the first component and for the rest. Those are fainter, so more of their guide is noise.
_CAUTION = ((1, 1), (1.4, 2.5), (1.4, 2.5))  # A later pass meets the errors of the earlier ones too.
_COARSE_SHARE = (0.7, 1.1)


def remove_white_noise(
    noisy: Float[Array, "*size channels"],
    variance: Float[Array, "*#size channels"],
    atoms: Array,
    grid: Grid,
    label: str | None,
) -> Float[Array, "*size channels"]:
    """A picture is also denoised at half its size, which shows the blotches that are wider than a patch."""
    fine = _at_one_scale(noisy, variance, atoms, grid, label)
    size = noisy.shape[:-1]
    if len(size) != 2 or min(size) < 2 * max(_MIN_HALVED, *grid.patch_shape[:2]):
        return fine
    halved = halve(noisy, 2)
    variance = halve(variance, 2) if variance.shape == noisy.shape else variance
    coarse = _at_one_scale(2 * halved, variance, atoms, grid.over(halved.shape), label and "at half size") / 2
    return fine + _by_component(_COARSE_SHARE, noisy) * double(blur(coarse - halve(fine, 2), 2), size)


def _at_one_scale(noisy: Array, variance: Array, atoms: Array, grid: Grid, label: str | None) -> Array:
    axes = noisy.ndim - 1
    coded = code_patches(noisy, variance, atoms, grid, label, as_guide=True)
    estimate = coded
    current = noisy
    for number, search in enumerate(searches(axes)):
        caution = _by_component(_CAUTION[number], noisy)
        left = namespace(noisy).broadcast_to(variance * (caution * _NOISE_LEFT[number] ** 2), noisy.shape)
        name = label and f"{label}, groups {number + 1}"
        estimate = filter_groups(search, current, left, estimate, number, label=name)
        current = estimate + _NOISE_LEFT[number + 1] / _NOISE_LEFT[number] * (current - estimate)
    # The errors of the two differ, and a sound has fewer patches that are truly alike.
    return estimate + (0.4 if axes == 1 else 0.1) * (coded - estimate)


def _by_component(pair: tuple[float, float], signal: Array) -> np.ndarray:
    values = np.where(np.arange(signal.shape[-1]) == 0, *pair).astype(signal.dtype)
    return values[(None,) * (signal.ndim - 1)]
