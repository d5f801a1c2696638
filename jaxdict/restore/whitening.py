"""Turns a signal into components with white noise of variance 1, and turns estimates of those back."""

import numpy as np
from jaxtyping import Array, Float

from .._runtime.host import namespace
from .arrays import blur, eigenvectors, inverse, principal_axes, product
from .correlated_noise import AREAS, filtered
from .noise_estimation import Found
from .photon_noise import stabilise, unstabilise, variance_left

MAX_COMPONENTS = 16
_FLATTENING = 0.7  # The power to which a spectrum is divided out.
_CAUTION = 1.2  # Too low a level for correlated noise costs far more than too high a one.


class Whitening:
    """Evens out the noise over brightness, channels and frequencies, and takes the principal components.

    Attributes:
        components: The result, from the strongest down.
        shares: How far each component stands out from noise, from 0 to 1. The first `MAX_COMPONENTS` have the atoms.
        variance: That of its noise: 1, or 0 where there is none, or what a map gave. It broadcasts against it.
    """

    def __init__(
        self, centred: Float[Array, "*size channels"], units: Array, noise: Found, relative: Array | None
    ) -> None:
        """Atoms are in the caller's units, and `centred` has been divided by these `units`.

        `relative` is the variance at each entry as a multiple of `noise.std²`, if that is known.
        """
        xp = namespace(centred, noise)
        lift = (None,) * (centred.ndim - 1)
        self._centred = centred
        self._line = noise.gain[lift], noise.std[lift]
        if relative is None and noise.spectrum.shape[0] > 1 and (xp is not np or noise.gain.any()):
            relative = variance_left(centred, *self._line)
        self._relative = relative

        # A source with next to no noise is left as it is. Scaled up, it would be all that the coder sees.
        share = noise.spectrum.max(0) * product(noise.mixing**2, (noise.std > 0).astype(centred.dtype))
        live = (share > 1e-4 * share.max()).astype(centred.dtype)
        self._gains, levels = _flattening(noise.spectrum)
        self._mix = live[:, None] * levels[:, None] * noise.mixing
        unmix = inverse(noise.mixing) * (live / levels)[None]
        self._stable = stabilise(centred, *self._line)
        white = filtered(product(self._stable, unmix), self._gains)

        self._basis, self.shares = _basis(white)
        self.components = product(white, self._basis)
        self.variance = product(live[lift] if relative is None else live[lift] * relative, self._basis**2)
        units = units / units.max() * xp.where(noise.std > 0, noise.std, 1)
        self._into = product(unmix / units[:, None], self._basis[:, :MAX_COMPONENTS])
        self._back = product(self._basis.T[:MAX_COMPONENTS], self._mix * units[None])

    def restore(self, estimate: Float[Array, "*size components"]) -> Float[Array, "*size channels"]:
        """The centred signal that has these components."""
        xp = namespace(estimate)
        shares = self.shares[(None,) * (estimate.ndim - 1)]
        change = product(shares * (estimate - self.components), self._basis.T)
        if len(self.shares) > MAX_COMPONENTS:
            change -= _noise_in(product((1 - shares) * self.components, self._basis.T), self._relative)
        if self._relative is not None:  # An entry that is far surer than its neighbours stays near its own value.
            change *= xp.minimum(4 * self._relative / xp.maximum(blur(self._relative, change.ndim - 1, 4), 1e-12), 1)
        change = product(filtered(change, 1 / self._gains), self._mix)
        return unstabilise(self._stable + change, self._centred, *self._line)

    def whiten_atoms(self, atoms: Float[Array, "atoms features"]) -> Array:
        """Only their channels change."""
        return _across_channels(atoms, self._into)

    def restore_atoms(self, atoms: Float[Array, "atoms features"]) -> Array:
        return _across_channels(atoms, self._back)


def _across_channels(atoms: Array, matrix: Array) -> Array:
    matrix = matrix / (abs(matrix).max() + np.finfo(matrix.dtype).tiny)
    return product(atoms.reshape(-1, len(matrix)), matrix).reshape(len(atoms), -1)


def _flattening(spectrum: Float[Array, "rings sources"]) -> tuple[Array, Float[Array, " sources"]]:
    """The gains of a filter that makes the noise nearly white, and the level that then stands for it.

    Made quite white, the frequencies that hardly matter would count for as much as those that hold the noise.
    """
    xp = namespace(spectrum)
    peak = xp.maximum(spectrum.max(0), 1e-12)
    shares = xp.maximum((spectrum + 1e-12) / (peak[None] + 1e-12), 1e-4)
    gains = shares ** (-_FLATTENING / 2)
    left = shares * gains**2
    areas = (AREAS if len(spectrum) > 1 else np.ones(1)).astype(spectrum.dtype)
    caution = _CAUTION + (1 - _CAUTION) * product(areas, shares)
    return gains, caution * xp.sqrt(peak * product(areas, left**2) / product(areas, left))


def _basis(white: Float[Array, "*size channels"]) -> tuple[Float[Array, "channels channels"], Array]:
    """The axes, and their `shares`. Those of many channels are of the whole signal, and not of its fine detail.

    Among many channels, noise alone reaches an `edge` well over 1 along some axes (Marchenko and Pastur 1967).
    """
    channels = white.shape[-1]
    if channels <= MAX_COMPONENTS:
        return principal_axes(white), namespace(white).ones(channels, white.dtype)
    rows = white.reshape(-1, channels)
    moments = product(rows.T, rows) / len(rows)
    basis = eigenvectors(moments)
    edge = (1 + (channels / len(rows)) ** 0.5) ** 2
    excess = (basis * product(moments, basis)).sum(0) - 1
    return basis, (excess / (edge - 1) - 1.2).clip(0, 1)


def _noise_in(remainder: Float[Array, "*size channels"], relative: Array | None) -> Array:
    """What does not stand out is noise, except where it is too strong for that, as at a rare material."""
    xp = namespace(remainder)
    variance = 1 if relative is None else blur(relative, remainder.ndim, 2)
    energy = blur(remainder**2, remainder.ndim, 2)
    return remainder * xp.minimum(2 * variance / xp.maximum(energy, 1e-12), 1) ** 2
