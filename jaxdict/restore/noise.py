"""What is known of a signal's noise."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import is_visible


class Noise(eqx.Module):
    """The noise that `estimate_noise` found. `float(noise)` is its standard deviation over all channels.

    Pass it to `denoise` as `noise_std`, for this signal or for others from the same source.

    Attributes:
        std: The standard deviation, over the whole signal. It has an entry for each channel, as the next two do.
        gain: The variance at an entry is `std² + gain * (clean - mean)`. This is 1 for raw photon counts, and 0 for
            noise that does not follow the signal.
        mean: That of the signal.
        correlation: Between the noise at neighbouring entries. It is 0 for white noise.
        mixing: Once its variance is made 1, the noise is `sources @ mixing`, for independent sources. A complex
            channel counts as two real ones.
        spectrum: The power of each source, in nine rings of frequency from the lowest up.

    Examples:
        >>> counts = np.random.default_rng(0).poisson(np.linspace(2, 60, 256), (256, 256))
        >>> round(float(jd.estimate_noise(counts).gain), 1)
        1.0
    """

    std: Float[Array, "*channels"]
    gain: Float[Array, "*channels"]
    mean: Float[Array, "*channels"]
    correlation: Float[Array, ""]
    mixing: Float[Array, "sources channels"]
    spectrum: Float[Array, "rings sources"]

    def __float__(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.std, dtype=float))))

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("std", "gain", "correlation")}
        return f"Noise({', '.join(f'{name}={_shown(value)}' for name, value in fields.items())})"


def _shown(value: Array) -> str:
    if not isinstance(value, np.ndarray | jax.Array) or not is_visible(value):
        return repr(value)
    return np.array2string(np.asarray(value), threshold=8, separator=", ", formatter={"all": "{:.3g}".format})
