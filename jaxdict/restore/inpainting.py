"""Fills in missing entries by Bayesian coding of overlapping patches."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_mask, is_traced, require_finite, working_dtype
from .._core.grid import Grid, Shape
from .._core.linalg import abs_squared, binary_scale, divide_or_zero, matmul, normalise, sqrt_or_zero
from .._runtime.host import namespace, on_host, to_host
from .._runtime.keys import fold_in
from ..coders.bayes import SparseBayes
from ..coders.encode import encode, solve_locally
from ..coders.omp import OMP
from ..learners.alternating import Alternating
from ..learners.dictionaries import dct_dictionary
from ..training.fit import fit
from ..updates.ksvd import KSVD
from .patching import as_whole_signal, channel_means, checked_grid, count_positions, sample_patches, usual_atoms
from .smoothing import fill_smoothly
from .tiles import blend_patches

_SAMPLE_SIZE = 32768
_LEARNING_SPARSITY = 3  # More atoms than this overfit the few entries that a patch has.
_BAYES_STEPS = 4  # Run further, the posterior grows too sure of a few atoms.
_MISFIT = 0.1  # What the atoms are not asked to explain, as a share of a typical patch.


def inpaint(
    damaged: Data,
    mask: Data,
    *,
    key: PRNGKeyArray | None = None,
    dictionary: Data | None = None,
    patch_shape: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    n_atoms: int | None = None,
    steps: int = 20,
    progress: bool = False,
) -> Inexact[Array, "..."]:
    """Fills in the missing entries of a sound, an image or a video, and keeps the observed ones.

    It learns atoms from the observed entries by masked K-SVD, then averages the posterior means of
    the overlapping patches. Deep inside a hole wider than a patch, the fill is a smooth one.

    Args:
        damaged: Laid out as for `denoise`. Missing entries are never read, and may be NaN.
        mask: True where observed. Of the shape of `damaged`, with or without its channels.
        key: For learning; not needed with a `dictionary`.
        dictionary: Atoms for flattened patches without their means, to use and not learn.
        patch_shape: As for `denoise`. Larger patches suit sparser observations.
        stride: As for `denoise`. Doubling it is about four times quicker for an image.
        n_atoms: How many atoms to learn: by default twice the features, and at least 256.
        steps: K-SVD steps.
        progress: Show progress bars.

    Returns:
        The filled signal, in the shape and units of `damaged`, in floating point.

    Examples:
        >>> clean, mask = np.sin(np.arange(100) / 9), np.arange(100) % 3 > 0
        >>> filled = jd.inpaint(np.where(mask, clean, np.nan), mask, dictionary=jd.dct_dictionary(16, 32))
        >>> np.allclose(filled, clean, atol=0.1)
        True

    References:
        [Mairal et al. 2008](references.md#restoration-and-layers).
    """
    signal = as_whole_signal("damaged", damaged)
    grid, atoms = checked_grid("damaged", signal.shape, patch_shape, stride, dictionary)
    observed = _checked_mask(mask, signal, grid.axes)
    cosines = dct_dictionary(grid.patch_shape, usual_atoms(grid))
    if atoms is None:
        atoms = cosines if n_atoms is None else dct_dictionary(grid.patch_shape, n_atoms)
        key = as_key(key)
        steps = as_count("steps", steps, 0)
    else:
        key = jax.random.key(0) if key is None else as_key(key)
        steps = 0
    return _inpaint(signal, observed, cosines, atoms, key, grid, steps, bool(progress))


def _checked_mask(mask: Data, signal: Array, axes: int) -> Array:
    given = as_whole_signal("mask", mask)
    if given.shape not in (signal.shape, signal.shape[:axes]):
        raise ValueError(
            f"mask must have the shape of damaged, {signal.shape}, or that without channels, got {given.shape}"
        )
    observed = as_mask(given, given.shape)
    assert observed is not None
    observed = namespace(observed).broadcast_to(
        observed.reshape(given.shape + (1,) * (signal.ndim - given.ndim)), signal.shape
    )
    if not is_traced(observed):
        if not np.any(np.asarray(observed), axis=tuple(range(axes))).all():
            raise ValueError("mask must be True for some entry of every channel; True means observed")
        if not is_traced(signal):
            require_finite(
                "damaged", np.asarray(signal)[np.asarray(observed)], " where mask is True; True means observed"
            )
    return observed


@on_host(5, 6, 7)
def _inpaint(
    damaged: Array,
    mask: Array,
    cosines: Array,
    atoms: Array,
    key: PRNGKeyArray,
    grid: Grid,
    steps: int,
    progress: bool,
) -> Array:
    xp = namespace(damaged)
    damaged = damaged.astype(working_dtype(damaged) if steps else working_dtype(damaged, atoms))
    cosines = cosines.astype(damaged.dtype)
    atoms = atoms.astype(damaged.dtype)
    usable = mask & xp.isfinite(damaged)
    signal = xp.where(usable, damaged, 0)
    scale = to_host(jax.jit(binary_scale)(abs(signal).max())).astype(signal.dtype)
    guess = fill_smoothly(signal / scale, usable, grid.axes)
    sample_key, fit_key = fold_in(key, 0), fold_in(key, 1)

    def sample(guess: Array) -> tuple[Array, Array]:
        patches, seen = sample_patches(sample_key, grid, (guess, usable), min(count_positions(grid), _SAMPLE_SIZE))
        return patches - channel_means(patches, grid.channels), seen

    # A first pass over cosines, with the falling spectrum of natural signals as the prior.
    patches, seen = sample(guess)
    squares = xp.where(seen, abs_squared(patches), 0)
    power = squares.sum() / xp.maximum(seen.sum(dtype=squares.dtype), 1)
    spectrum = _natural_spectrum(cosines, grid.patch_shape)
    coarse = grid.with_strides([max(size // 2, 1) for size in grid.patch_shape])
    guess = _refine(guess, usable, cosines, spectrum * power * patches.shape[1], power, coarse, None)

    patches, seen = sample(guess)
    coder = OMP(_LEARNING_SPARSITY * grid.channels, 0.75 * _MISFIT * sqrt_or_zero(power * patches.shape[1]))
    if steps:
        learner = Alternating(coder, KSVD(), upkeep=None)
        state, _ = fit(learner, learner.init(atoms), patches, mask=seen, key=fit_key, steps=steps, progress=progress)
        atoms = state.dictionary
    atoms = jax.jit(normalise)(atoms)[0]
    priors = abs_squared(to_host(encode(coder, atoms, patches[: _SAMPLE_SIZE // 4]).dense())).mean(0)
    label = "inpainting" if progress else None
    filled = _refine(guess, usable, atoms, priors + priors.mean() / 500, power, grid, label)
    return xp.where(mask, damaged, filled * scale)


@functools.partial(jax.jit, static_argnums=1)
def _natural_spectrum(atoms: Array, patch_shape: Shape) -> Array:
    """Variances that sum to 1 and fall as the fifth power of frequency; 0 for the constant atom."""
    tiles = atoms.real.reshape(-1, *patch_shape)
    roughness = sum((jnp.diff(tiles, axis=axis) ** 2).reshape(len(atoms), -1).sum(1) for axis in range(1, tiles.ndim))
    spectrum = jnp.asarray((roughness + 0.1) ** -2.5).at[0].set(0)
    return divide_or_zero(spectrum, spectrum.sum())


def _taper(grid: Grid) -> np.ndarray:
    """Weights for a flattened patch. They favour its middle, which has observed entries on every side."""
    sides = [np.sin(np.pi * np.arange(1, size + 1) / (size + 1)) ** 0.5 for size in grid.patch_shape[: grid.axes]]
    return np.repeat(np.prod(np.meshgrid(*sides, indexing="ij"), axis=0), grid.channels)


def _refine(
    guess: Array, mask: Array, atoms: Array, priors: Array, power: Array, grid: Grid, label: str | None
) -> Array:
    """`guess`, with its missing entries replaced by a blend of the patches' posterior means."""
    blended, weights = blend_patches(_estimate, (atoms, priors, power), grid, guess, mask, progress=label)
    return namespace(guess).where(mask | (weights == 0), guess, blended)


def _estimate(
    tile: Grid, atoms: Array, priors: Array, power: Array, patches: Array, seen: Array
) -> tuple[Array, Array]:
    # The means come from the guess, so each channel gets a constant atom to correct them.
    channels = tile.channels
    constants = normalise(jnp.tile(jnp.eye(channels, dtype=atoms.dtype), atoms.shape[1] // channels))[0]
    atoms = jnp.concatenate([atoms, constants])
    priors = jnp.append(priors, jnp.full(channels, priors.sum() / 5))
    coder = SparseBayes(_MISFIT * sqrt_or_zero(power), steps=_BAYES_STEPS, prior_variances=priors, prune=1e-2)
    means = channel_means(patches, channels)
    found = solve_locally(SparseBayes._infer, coder, atoms, patches - means, seen, None)  # Rough variances will do.
    uncertainty = sqrt_or_zero(found.variance.sum(1) + power / 32)
    weights = divide_or_zero(seen.astype(uncertainty.dtype).mean(1), uncertainty)
    return means + matmul(found.mean, atoms), weights[:, None] * _taper(tile).astype(priors.dtype)[None]
