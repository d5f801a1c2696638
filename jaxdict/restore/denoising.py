"""Denoises a whole signal."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, require_finite, working_dtype
from .._core.grid import Grid
from .._runtime.host import namespace, on_host, to_host
from ..learners.dictionaries import dct_dictionary
from .arrays import cosines, product
from .layout import ChannelAxis, Layout, as_complex, as_real, checked_layout, find_bands, find_sensors
from .noise import Noise
from .patch_coding import code_patches, learn_atoms
from .patching import MAX_OVERLAP, as_whole_signal, checked_grid, suiting, usual_atoms
from .preparing import Prepared, checked_noise, require_digits
from .white_noise import remove_white_noise
from .whitening import MAX_COMPONENTS, Whitening

_GUIDE_OVERLAP = 18  # Before groups, more gains 0.01 dB.


def denoise(
    noisy: Data,
    noise_std: Data | Noise | None = None,
    *,
    key: PRNGKeyArray | None = None,
    channel_axis: ChannelAxis = "auto",
    groups: bool = True,
    dictionary: Data | None = None,
    patch_shape: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    n_atoms: int | None = None,
    steps: int = 20,
    progress: bool = False,
) -> Inexact[Array, "..."]:
    """Removes the noise from a sound, a picture, a volume or a video.

    It learns atoms from the noisy signal by K-SVD, and codes each patch down to the level of the noise. That estimate
    then guides three passes over groups of similar patches, in which each patch is rebuilt from the others.

    Args:
        noisy: 1 to 3 axes, and perhaps channels. Real or complex, in any units.
        noise_std: By default the noise is found as by `estimate_noise`. Otherwise the result of that function, or the
            standard deviation of white noise in the units of `noisy`: a number, one for each channel, or a map in the
            shape of `noisy`, with or without its channels.
        key: For learning; not needed with a `dictionary`.
        channel_axis: The axis that holds channels, or None if there is none. By default it is
            [inferred](restoration.md#layouts).
        groups: False stops after the dictionary, which is K-SVD denoising as it was published.
        dictionary: Atoms for flattened patches without their means. By default they are learned
            from `noisy` by `denoising_dictionary`.
        patch_shape: That of the atoms, without the channels. By default 8×8 for a grey picture, 6×6 for a colour one,
            128 for a sound and 4×6×6 for a grey video.
        stride: The step between the patches that are coded. By default at most 18 cover an entry, or 64 without groups.
        n_atoms: How many atoms to learn: by default twice the features, and at least 256.
        steps: K-SVD steps, each on up to 16,384 patches. 0 keeps the cosine atoms that it starts from.
        progress: Show progress bars.

    Returns:
        The estimate, in the shape and units of `noisy`. It is floating point, and is not clipped.

    Examples:
        >>> clean = np.sin(np.arange(2000) / 9)
        >>> noisy = clean + np.random.default_rng(0).normal(0, 0.2, 2000)
        >>> denoised = jd.denoise(noisy, key=jax.random.key(0), patch_shape=32, steps=2)
        >>> bool(np.std(denoised - clean) < 0.06)
        True

    References:
        [Elad and Aharon 2006; Herbreteau and Kervrann 2022 and 2023](references.md#restoration-and-layers).
    """
    signal, layout = _checked(noisy, channel_axis, patch_shape, dictionary)
    noise = _estimate_noise(signal, layout) if noise_std is None else checked_noise(noise_std, layout, signal)
    grid, atoms = checked_grid(layout, patch_shape, stride, dictionary, _GUIDE_OVERLAP if groups else MAX_OVERLAP)
    require_digits("noisy", noisy, signal, noise)
    if atoms is None:
        atoms = _checked_learn(signal, noise, key, layout, grid, n_atoms, steps, progress)
    return _denoise(signal, noise, atoms, layout, grid, bool(groups), bool(progress))


def denoising_dictionary(
    noisy: Data,
    noise_std: Data | Noise | None = None,
    *,
    key: PRNGKeyArray,
    channel_axis: ChannelAxis = "auto",
    patch_shape: int | Sequence[int] | None = None,
    n_atoms: int | None = None,
    steps: int = 20,
    progress: bool = False,
) -> Inexact[Array, "atoms features"]:
    """The atoms that `denoise` learns, to look at or to use again.

    Args:
        noisy: As for `denoise`.
        noise_std: Likewise.
        key: Likewise.
        channel_axis: Likewise.
        patch_shape: Likewise.
        n_atoms: Likewise.
        steps: Likewise.
        progress: Likewise.

    Returns:
        Unit atoms for patches without their means, flattened in the order of the axes of `noisy`.

    Examples:
        >>> noisy = np.sin(np.arange(300) / 9) + np.random.default_rng(0).normal(0, 0.2, 300)
        >>> jd.denoising_dictionary(noisy, 0.2, key=jax.random.key(0), patch_shape=32, steps=2).shape
        (256, 32)

    References:
        [Elad and Aharon 2006](references.md#restoration-and-layers).
    """
    signal, layout = _checked(noisy, channel_axis, patch_shape)
    noise = _estimate_noise(signal, layout) if noise_std is None else checked_noise(noise_std, layout, signal)
    grid, _ = checked_grid(layout, patch_shape, None, None)
    return _checked_learn(signal, noise, key, layout, grid, n_atoms, steps, progress)


def estimate_noise(noisy: Data, *, channel_axis: ChannelAxis = "auto") -> Noise:
    """Finds the noise in a signal, from the signal alone.

    It may be white, correlated as from a camera, different in each channel, or growing with the signal as photon
    noise does. It is measured where the signal is flattest, so a signal that is rough everywhere gives too much.

    Args:
        noisy: As for `denoise`.
        channel_axis: Likewise.

    Returns:
        What `denoise` would find, and what it takes as `noise_std`.

    Examples:
        >>> noisy = np.sin(np.arange(5000) / 9) + np.random.default_rng(0).normal(0, 0.2, 5000)
        >>> round(float(jd.estimate_noise(noisy)), 1)
        0.2

    References:
        [Ponomarenko et al. 2007; Foi et al. 2008](references.md#restoration-and-layers).
    """
    return _estimate_noise(*_checked(noisy, channel_axis))


def _checked(noisy: Data, channel_axis: ChannelAxis, patch_shape: Any = None, dictionary: Any = None) -> tuple:
    signal = as_whole_signal("noisy", noisy)
    require_finite("noisy", signal, "; jd.inpaint fills in missing entries")
    layout = checked_layout("noisy", signal.shape, channel_axis, patch_shape)
    if channel_axis == "auto" and patch_shape is None:
        layout = suiting(dictionary, find_bands(signal, find_sensors(layout)), layout)
    return signal, layout


def _checked_learn(
    signal: Array, noise: Any, key: Any, layout: Layout, grid: Grid, n_atoms: int | None, steps: int, progress: bool
) -> Array:
    n_atoms = None if n_atoms is None else as_count("n_atoms", n_atoms)
    return _learn(signal, noise, as_key(key), layout, grid, n_atoms, as_count("steps", steps, 0), bool(progress))


@on_host(1)
def _estimate_noise(signal: Array, layout: Layout) -> Noise:
    return Prepared(signal, layout, working_dtype(signal)).report()


@on_host(3, 4, 5, 6, 7)
def _learn(
    signal: Array,
    noise: Any,
    key: PRNGKeyArray,
    layout: Layout,
    grid: Grid,
    n_atoms: int | None,
    steps: int,
    progress: bool,
) -> Array:
    prepared = Prepared(signal, layout, working_dtype(signal))
    whitening = prepared.whitening(noise)
    components, variance = (array[..., :MAX_COMPONENTS] for array in (whitening.components, whitening.variance))
    grid = grid.with_channels(components.shape[-1])
    atoms = learn_atoms(components, variance, _cosine_atoms(grid, n_atoms), key, grid, steps, progress)
    atoms = whitening.restore_atoms(atoms)
    xp = namespace(atoms)
    atoms = atoms / xp.sqrt(xp.maximum((atoms**2).sum(1, keepdims=True), 1e-30))
    return layout.restore_atoms(as_complex(atoms) if jnp.iscomplexobj(signal) else atoms, grid.patch_shape[:-1])


@on_host(3, 4, 5, 6)
def _denoise(
    signal: Array, noise: Any, atoms: Array, layout: Layout, grid: Grid, groups: bool, progress: bool
) -> Array:
    dtype = working_dtype(signal, atoms)
    prepared = Prepared(signal, layout, dtype)
    whitening = prepared.whitening(noise)
    atoms = layout.arrange_atoms(atoms.astype(dtype), grid.patch_shape[:-1])
    if jnp.iscomplexobj(atoms):  # A complex coefficient is a real one for the atom, and another for i times the atom.
        atoms = as_real(namespace(atoms).concatenate([atoms, 1j * atoms]))
    components, variance = (array[..., :MAX_COMPONENTS] for array in (whitening.components, whitening.variance))
    remove = functools.partial(
        remove_white_noise if groups else code_patches, grid=grid.with_channels(components.shape[-1])
    )
    estimate = remove(components, variance, whitening.whiten_atoms(atoms), label="denoising" if progress else None)
    if len(whitening.shares) > MAX_COMPONENTS:
        start = _cosine_atoms(grid.with_channels(MAX_COMPONENTS), None).astype(components.dtype)
        rest = _later_components(whitening, functools.partial(remove, atoms=start, label=None))
        estimate = namespace(estimate).concatenate([estimate, rest], -1)
    return prepared.restore(whitening.restore(estimate))


def _cosine_atoms(grid: Grid, count: int | None) -> Array:
    """An atom that is the same in every channel goes to the first component, and so on."""
    atoms = to_host(dct_dictionary(grid.patch_shape, count or usual_atoms(math.prod(grid.patch_shape))))
    return product(atoms.reshape(-1, grid.channels), cosines(grid.channels).T.astype(atoms.dtype)).reshape(atoms.shape)


def _later_components(whitening: Whitening, remove: Callable[[Array, Array], Array]) -> Array:
    """Estimates of those after the first `MAX_COMPONENTS`, that many at a time. Most often they are only noise."""
    xp = namespace(whitening.components)
    count = len(whitening.shares) - MAX_COMPONENTS

    def in_batches(array: Array) -> Array:
        array = xp.pad(array[..., MAX_COMPONENTS:], [(0, 0)] * (array.ndim - 1) + [(0, -count % MAX_COMPONENTS)])
        return xp.moveaxis(array.reshape(*array.shape[:-1], -1, MAX_COMPONENTS), -2, 0)

    def estimate(batch: tuple) -> Array:
        components, variance, shares = batch
        if xp is np:
            return remove(components, variance) if shares.any() else components
        return lax.cond(shares.any(), remove, lambda components, _: components, components, variance)

    batches = tuple(map(in_batches, (whitening.components, whitening.variance, whitening.shares)))
    estimates = xp.stack(list(map(estimate, zip(*batches, strict=True)))) if xp is np else lax.map(estimate, batches)
    return xp.moveaxis(estimates, 0, -2).reshape(*whitening.components.shape[:-1], -1)[..., :count]
