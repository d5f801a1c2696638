"""The slow part of a signal, which would swamp its waveforms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._core.checks import Data, as_shape, working_dtype
from .._core.linalg import binary_scale, divide_or_zero, largest_entries, over, times, zero_missing
from .._runtime.blocks import Blocks, by_rows
from .._runtime.host import is_eager
from .codes import cropped, signals_in_block
from .fill_values import fill_values
from .fourier import Convolution, resized
from .geometry import Geometry
from .signals import as_rows, checked_signals

_LEAST_WEIGHT = 1e-3  # Deep in a gap, where less than this is observed nearby, the mean takes over.


def baseline(X: Data, support: int | Sequence[int], mask: Data | None = None) -> Inexact[Array, "*batch_size"]:
    """The local mean of each channel. Subtract it before coding, and add it back after decoding.

    An offset, a drift or a picture's shading holds most of the energy, and atoms would be spent on it. The mean is
    taken under a Hann window twice as wide as an atom, over the observed entries. A fill value such as −9999 is left
    out of it and is its own baseline, so that subtracting leaves 0 there.

    Args:
        X: Signals, as for `encode`.
        support: The shape of one atom.
        mask: True where `X` is observed. The result fills the other entries too.

    Returns:
        An array of the shape of `X`. Without a mask, a signal that is not finite gets NaN.

    Examples:
        >>> x = 100 + np.sin(np.arange(1000))
        >>> np.allclose(jd.conv.baseline(x, 64), 100, atol=0.05)
        True
    """
    signals, observed, geometry = checked_signals("X", X, mask, as_shape("support", support))
    observed = np.broadcast_to(True, signals.shape) if observed is None else observed  # type: ignore[assignment]
    eager = is_eager(signals, observed)
    within = geometry.bucketed() if eager else geometry
    means = _local_means(within)(as_rows(signals, geometry, within), as_rows(observed, geometry, within))
    return cropped(means, within.size, geometry.size, like=means if eager else None)


@functools.lru_cache(maxsize=256)
def _local_means(geometry: Geometry) -> Any:
    support = geometry.along_sliding(geometry.support)
    size = geometry.along_sliding(geometry.size)
    window = math.prod(np.ix_(*(np.hanning(2 * width + 1) / width for width in support)))
    extended = tuple(length + 2 * width for length, width in zip(size, support, strict=True))

    def smooth(arrays: Array) -> Array:
        convolution = Convolution(jnp.asarray(window, arrays.dtype)[None, None], extended)
        channels = resized(arrays.reshape(-1, 1, *size), extended, support)
        return convolution.correlate(channels).reshape(arrays.shape)

    def of_signals(rows: Array, mask: Array) -> Array:
        given = rows.astype(working_dtype(rows)).reshape(-1, rows.shape[-1])
        filled = fill_values(given, mask.reshape(given.shape))
        mask = mask.reshape(given.shape) & ~filled
        signals = zero_missing(given, mask)
        scale = binary_scale(largest_entries(signals))[:, None]
        signals = geometry.arrange(over(signals, scale), geometry.size)
        weights = geometry.arrange(mask, geometry.size).astype(scale.dtype)
        axes = tuple(range(2, signals.ndim))
        means = divide_or_zero(signals.sum(axes, keepdims=True), weights.sum(axes, keepdims=True))
        local = means + over(smooth(times(signals - means, weights)), jnp.maximum(smooth(weights), _LEAST_WEIGHT))
        return jnp.where(filled, given, times(geometry.flatten(local, geometry.size), scale)).reshape(rows.shape)

    return by_rows(of_signals, 0, lambda rows, _: Blocks(signals_in_block(8 * rows.shape[-1])))
