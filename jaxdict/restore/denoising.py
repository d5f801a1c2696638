"""Denoising by sparse coding of overlapping patches (Elad and Aharon 2006)."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_setting, require_finite, working_dtype
from .._core.codes import Status
from .._core.grid import Grid
from .._runtime.host import cast, namespace, on_host
from .._runtime.keys import fold_in
from ..coders.encode import encode
from ..coders.omp import OMP
from ..learners.alternating import Alternating
from ..learners.dictionaries import dct_dictionary
from ..training.fit import fit
from ..updates.base import CodedBatch
from ..updates.ksvd import KSVD
from .patching import as_whole_signal, channel_means, checked_grid, count_positions, sample_patches, usual_atoms
from .tiles import blend_patches

# Coding stops at a residual of noise_std · (√features + margin). The norm of pure noise varies by
# about 0.7 noise_std at any patch size. Learning keeps further from the noise, so as not to learn it.
_LEARNING_MARGIN = 1.2
_CODING_MARGIN = 0.65
_BATCH_SIZE = 16384
_MAX_BATCHES = 8


def denoise(
    noisy: Data,
    noise_std: ArrayLike,
    *,
    key: PRNGKeyArray | None = None,
    dictionary: Data | None = None,
    patch_shape: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    n_atoms: int | None = None,
    steps: int = 20,
    progress: bool = False,
) -> Inexact[Array, "..."]:
    """Removes white noise from a sound, an image or a video.

    Each patch is coded down to the level of the noise, and the overlapping results are averaged,
    the sparser ones counting for more.

    Args:
        noisy: 1 to 3 axes. A further last axis of at most 4 entries is taken for channels.
        noise_std: The standard deviation of the noise, in the units of `noisy`.
        key: For learning; not needed with a `dictionary`.
        dictionary: Atoms for flattened patches without their means. By default they are learned
            from `noisy` by `denoising_dictionary`.
        patch_shape: Covers the leading axes, and makes the rest channels. By default 8×8 for a grey
            image, 6×6 for a colour one, 128 for a sound and 4×6×6 for a grey video.
        stride: The step between patches. By default, at most 64 patches cover an entry.
        n_atoms: How many atoms to learn: by default twice the features, and at least 256.
        steps: K-SVD steps, each on up to 16,384 patches. 0 keeps the cosine atoms that it starts from.
        progress: Show progress bars.

    Returns:
        The estimate, in the shape and units of `noisy`. It is floating point, and is not clipped.

    Examples:
        >>> clean = np.sin(np.arange(300) / 9)
        >>> noisy = clean + np.random.default_rng(0).normal(0, 0.2, 300)
        >>> denoised = jd.denoise(noisy, 0.2, key=jax.random.key(0), patch_shape=32, steps=2)
        >>> bool(np.std(denoised - clean) < 0.12)
        True

    References:
        [Elad and Aharon 2006](references.md#restoration-and-layers).
    """
    signal, noise = _checked(noisy, noise_std)
    grid, atoms = checked_grid("noisy", signal.shape, patch_shape, stride, dictionary)
    if atoms is None:
        atoms = _checked_learn(signal, noise, key, grid, n_atoms, steps, progress)
    return _denoise(signal, noise, atoms, grid, bool(progress))


def denoising_dictionary(
    noisy: Data,
    noise_std: ArrayLike,
    *,
    key: PRNGKeyArray,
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
        patch_shape: Likewise.
        n_atoms: Likewise.
        steps: Likewise.
        progress: Likewise.

    Returns:
        Unit atoms for flattened patches without their means.

    Examples:
        >>> noisy = np.sin(np.arange(300) / 9) + np.random.default_rng(0).normal(0, 0.2, 300)
        >>> jd.denoising_dictionary(noisy, 0.2, key=jax.random.key(0), patch_shape=32, steps=2).shape
        (256, 32)

    References:
        [Elad and Aharon 2006](references.md#restoration-and-layers).
    """
    signal, noise = _checked(noisy, noise_std)
    grid, _ = checked_grid("noisy", signal.shape, patch_shape, None, None)
    return _checked_learn(signal, noise, key, grid, n_atoms, steps, progress)


def _checked(noisy: Data, noise_std: ArrayLike) -> tuple[Array, Array]:
    signal = as_whole_signal("noisy", noisy)
    require_finite("noisy", signal, "; jd.inpaint fills in missing entries")
    return signal, as_setting("noise_std", noise_std)


def _checked_learn(
    signal: Array,
    noise: Array,
    key: PRNGKeyArray | None,
    grid: Grid,
    n_atoms: int | None,
    steps: int,
    progress: bool,
) -> Array:
    n_atoms = usual_atoms(grid) if n_atoms is None else n_atoms
    start = dct_dictionary(grid.patch_shape, n_atoms)
    return _learn(signal, noise, start, as_key(key), grid, as_count("steps", steps, 0), bool(progress))


class _FullStepKSVD(KSVD):
    """Under heavy noise most codes are empty, so a large batch looks short. Holding its atoms back only slows them."""

    takes_padding: ClassVar[bool] = True

    def update(self, memory: None, dictionary: Array, batch: CodedBatch) -> tuple[None, Array]:
        return super().update(memory, dictionary, dataclasses.replace(batch, inertia=jnp.zeros_like(batch.inertia)))


@on_host(4, 5, 6)
def _learn(
    signal: Array, noise: Array, start: Array, key: PRNGKeyArray, grid: Grid, steps: int, progress: bool
) -> Array:
    signal = signal.astype(working_dtype(signal))
    features = start.shape[1]
    sample_key, fit_key = fold_in(key, 0), fold_in(key, 1)
    positions = count_positions(grid)
    batches = min(-(-positions // _BATCH_SIZE), _MAX_BATCHES)
    # Whole batches, since K-SVD would overfit a small last one.
    patches = sample_patches(sample_key, grid, signal, batches * _BATCH_SIZE if batches > 1 else positions)
    patches -= channel_means(patches, grid.channels)
    coder = OMP(max(features // 4, 8), noise * (features**0.5 + _LEARNING_MARGIN))
    # From cosines, upkeep gains nothing for its time.
    learner = Alternating(coder, KSVD() if batches == 1 else _FullStepKSVD(), upkeep=None)
    state = learner.init(cast(start, signal.dtype))
    state, _ = fit(learner, state, patches, key=fit_key, steps=steps, batch_size=_BATCH_SIZE, progress=progress)
    return state.dictionary


@on_host(3, 4)
def _denoise(signal: Array, noise: Array, dictionary: Array, grid: Grid, progress: bool) -> Array:
    signal = signal.astype(working_dtype(signal, dictionary))
    features = dictionary.shape[1]
    coder = OMP(features, noise * (features**0.5 + _CODING_MARGIN), order_recursive=True)
    label = "denoising" if progress else None
    blended, weights = blend_patches(_estimate, (coder, dictionary), grid, signal, progress=label)
    return namespace(signal).where(weights > 0, blended, signal)


def _estimate(tile: Grid, coder: OMP, dictionary: Array, patches: Array) -> tuple[Array, Array]:
    means = channel_means(patches, tile.channels)
    codes = encode(coder, dictionary, patches - means)
    weights = jnp.where(codes.status < Status.NON_FINITE, 1 / (1 + codes.nonzeros()), 0)
    return means + codes.decode(dictionary), weights.astype(patches.real.dtype)[:, None]
