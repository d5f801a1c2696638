"""Brings a caller's signal, and what the caller says of its noise, to the form that the denoiser takes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core.checks import Data, as_weights, is_visible, working_dtype
from .._runtime.host import namespace, to_host
from .arrays import along, product
from .correlated_noise import AREAS, LAGS
from .layout import Layout, as_complex, as_real
from .noise import Noise
from .noise_estimation import Found, find_noise
from .whitening import Whitening


def checked_noise(noise_std: Data | Noise, layout: Layout, signal: Array) -> Array | Noise:
    """Levels come back arranged as the signal will be: a map, or else with axes of one entry before the channels."""
    if isinstance(noise_std, Noise):
        sources = layout.channels * (1 + jnp.iscomplexobj(signal))
        if len(noise_std.mixing) != sources:
            raise ValueError(
                f"noise_std was estimated for {len(noise_std.mixing)} real channels, but noisy has {sources}; pass the "
                "same channel_axis to both calls"
            )
        return noise_std
    levels = to_host(as_weights("noise_std", noise_std))
    xp = namespace(levels)
    uniform = (1,) * len(layout.size) + (layout.channels,)
    if levels.size == 1:
        return xp.broadcast_to(levels.reshape(()), uniform)
    if levels.shape in (layout.channel_shape, (layout.channels,)):
        return levels.reshape(uniform)
    if levels.shape == layout.size:
        return xp.broadcast_to(levels[..., None], (*layout.size, layout.channels))
    if levels.ndim == len(layout.shape) and all(a in (1, b) for a, b in zip(levels.shape, layout.shape, strict=True)):
        is_map = any(levels.shape[axis] > 1 for axis in layout.axes)
        arranged = layout.arrange(xp.broadcast_to(levels, layout.shape))
        return arranged if is_map else arranged[(slice(1),) * len(layout.size)]
    raise ValueError(
        f"noise_std must be a number, one for each of the {layout.channels} channels, or a map of shape "
        f"{layout.shape}, with or without its channels, got shape {levels.shape}"
    )


def require_digits(name: str, given: Data, signal: Array, noise: Array | Noise | None = None) -> None:
    """Refuses 64-bit data of which float32 would lose much: of how they vary, or beside the noise that they have."""
    exact = given if isinstance(given, np.ndarray) else signal
    dtype = working_dtype(signal)
    if not isinstance(exact, np.ndarray) or np.can_cast(exact.dtype, dtype) or not exact.size:
        return
    sample = exact.flat[:: max(exact.size // 100_003, 1)].astype(np.result_type(exact, float))
    sample = sample[np.isfinite(sample)]
    with np.errstate(all="ignore"):
        rounding = np.std(sample - sample.astype(dtype)) if sample.size else 0
        limit = 1e-3 * np.std(sample) if sample.size else 0
    levels = noise.std if isinstance(noise, Noise) else noise
    if levels is not None and is_visible(levels) and np.any(levels):
        limit = max(0.1 * np.mean(np.asarray(levels)), limit / 10)
    if not rounding <= limit:
        raise ValueError(
            f"{name} has more digits than float32 holds, and would be rounded by {rounding:.2g}; subtract its offset "
            'or rescale it, or call jax.config.update("jax_enable_x64", True) first'
        )


class Prepared:
    """A signal that is arranged, real and finite, with a mean of 0 and a size of about 1 in each channel."""

    def __init__(self, signal: Array, layout: Layout, dtype: np.dtype) -> None:
        xp = namespace(signal)
        self._layout = layout
        self._is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        self._parts = as_real(layout.arrange(signal.astype(dtype)))
        # Under `jit` no error can be raised, so an entry that is not finite is left as it is.
        self._finite = xp.isfinite(self._parts)
        parts = xp.where(self._finite, self._parts, 0)
        axes = tuple(range(len(layout.size)))
        self._lift = (None,) * len(axes)
        peaks = _constant(abs(parts).max(axes))
        self._units = xp.where(peaks > 0, peaks, xp.where(peaks.max() > 0, peaks.max(), 1))
        parts = parts / self._units[self._lift]
        self._means = _mean(parts)
        self._centred = xp.where(self._finite, parts - self._means[self._lift], 0)

    def whitening(self, noise: Array | Noise) -> Whitening:
        if isinstance(noise, Noise):
            return Whitening(self._centred, self._units, self._recall(noise), None)
        xp = namespace(self._centred, noise)
        dtype = self._centred.dtype
        levels = self._for_parts(noise.astype(dtype)) / self._units[self._lift] / (2**0.5 if self._is_complex else 1)
        variances = xp.minimum(levels, 1e6) ** 2
        if self._layout.channels == 4 and not self._is_complex:
            variances = variances * self._has_noise(levels)[self._lift]
        mean = _mean(variances)
        is_noisy = mean > np.finfo(dtype).eps ** 2
        mean = xp.where(is_noisy, mean, 1)
        std = xp.where(is_noisy, xp.sqrt(mean), 0)
        identity = xp.eye(len(std), dtype=dtype)
        found = Found(std, xp.zeros_like(std), identity, xp.ones_like(std)[None])
        relative = variances / mean[self._lift] if variances.size > len(std) else None
        return Whitening(self._centred, self._units, found, relative)

    def restore(self, centred: Array) -> Array:
        """The caller's signal, changed as `centred` was."""
        change = namespace(centred).where(self._finite, centred - self._centred, 0)
        parts = self._parts + change * self._units[self._lift]
        return self._layout.restore(as_complex(parts) if self._is_complex else parts)

    def report(self) -> Noise:
        xp = namespace(self._centred)
        std, gain, mixing, spectrum = find_noise(_constant(self._centred), not self._is_complex)
        if self._is_complex:  # Both parts get the level that they have in common.
            parts = std * self._units
            std = xp.hypot(parts[::2], parts[1::2])
            mixing = mixing * (2**0.5 * parts / xp.where(std > 0, std, 1).repeat(2)).clip(1e-3)[None]
            gain = xp.zeros_like(std)
            mean = gain
        else:
            mean = self._means * self._units
            std = std * self._units
            gain = gain * self._units
        shape = tuple(size for size in self._layout.channel_shape if size > 1)
        power = product(spectrum, (mixing**2).sum(1))
        covariance = product(power - power[-1], LAGS.astype(power.dtype))
        correlation = covariance / xp.maximum(product(power, AREAS.astype(power.dtype)), 1e-30)
        return Noise(std.reshape(shape), gain.reshape(shape), mean.reshape(shape), correlation, mixing, spectrum)

    def _recall(self, noise: Noise) -> Found:
        xp = namespace(self._centred, noise)
        noise = jax.tree.map(lambda leaf: leaf.astype(self._centred.dtype), noise)
        std, gain, mean = (self._for_parts(leaf.ravel()) / self._units for leaf in (noise.std, noise.gain, noise.mean))
        std = xp.sqrt(xp.maximum(std**2 + gain * (self._means - mean), (std / 10) ** 2))
        return Found(std / (2**0.5 if self._is_complex else 1), gain, noise.mixing, noise.spectrum)

    def _for_parts(self, values: Array) -> Array:
        return values.repeat(2, -1) if self._is_complex else values

    def _has_noise(self, levels: Array) -> Float[Array, " 4"]:
        """0 for the last of four channels if it is alpha, which is mostly smooth whatever the level that was given."""
        axis = int(np.argmax(self._layout.size))
        last = self._centred[..., 3]
        steps = along(last, axis, 1, None) - along(last, axis, 0, -1)
        smooth = (abs(steps) < 0.1 * levels[..., 3].mean()).astype(last.dtype).sum() > steps.size / 2
        return 1 - (smooth & (np.arange(4) == 3)).astype(last.dtype)


def _mean(array: Float[Array, "*size channels"]) -> Float[Array, " channels"]:
    """An axis at a time: NumPy would add up all the rows of a channel in turn, and lose digits."""
    for _ in range(array.ndim - 1):
        array = array.mean(0, dtype=float).astype(array.dtype) if namespace(array) is np else array.mean(0)
    return array


def _constant(array: Array) -> Array:
    return array if namespace(array) is np else lax.stop_gradient(array)
