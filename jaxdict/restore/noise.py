"""What is known of a signal's noise."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._runtime.host import namespace


class Noise(eqx.Module):
    """The noise that `estimate_noise` found. `float(noise)` is its standard deviation over all channels.

    Pass it to `denoise` as `noise_std`, for this signal or for others from the same source.

    Attributes:
        std: The standard deviation, over the whole signal. It has an entry for each channel, as the next two do.
        gain: The variance at an entry is `gain * clean + offset`. This is 1 for raw photon counts, and 0 for noise
            that does not follow the signal.
        offset: See `gain`.
        correlation: Between the noise at neighbouring entries. It is 0 for white noise.
        mixing: Once its variance is made 1, the noise is `sources @ mixing`, for independent sources. A complex
            channel counts as two real ones.
        spectrum: The power of each source, at each frequency of a small cosine transform.

    Examples:
        >>> counts = np.random.default_rng(0).poisson(np.linspace(2, 60, 128), (128, 128))
        >>> round(float(jd.estimate_noise(counts).gain), 1)
        1.0
    """

    std: Float[Array, "*channels"]
    gain: Float[Array, "*channels"]
    offset: Float[Array, "*channels"]
    correlation: Float[Array, ""]
    mixing: Float[Array, "sources sources"]
    spectrum: Float[Array, "*frequencies sources"]

    def __float__(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.std, dtype=float))))

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("std", "gain", "offset", "correlation")}
        with np.printoptions(precision=3):
            return f"Noise({', '.join(f'{name}={value}' for name, value in fields.items())})"


def stabilise(centred: Array, gain: Array, std: Array) -> Array:
    """The generalised Anscombe transform, less its value at 0. It makes the variance of the noise 1.

    That variance is `std² + gain * centred` before. With no gain this is `centred / std`, and with no noise it is 0.
    """
    xp = namespace(centred, gain, std)
    scaled, slope, root = _in_units_of(std, centred, gain)
    squares = root**2 + slope * scaled
    above = 2 * scaled / (xp.sqrt(xp.maximum(squares, 1e-12)) + root)
    return xp.where(squares > 0, above, -2 * root / xp.where(slope > 0, slope, 1))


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
