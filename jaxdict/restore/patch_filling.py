"""Fills in missing entries by Bayesian coding of overlapping patches, over learned atoms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from .._core.checks import is_visible
from .._core.grid import Grid
from .._core.linalg import abs_squared, divide_or_zero, matmul, normalise, sqrt_or_zero
from .._runtime.host import namespace, to_host
from .._runtime.keys import fold_in
from ..coders.bayes import SparseBayes
from ..coders.encode import encode, solve_locally
from ..coders.omp import OMP
from ..learners.alternating import Alternating
from ..training.fit import fit
from ..updates.ksvd import KSVD
from .patching import channel_means, constant_atoms, count_positions, sample_patches
from .tiles import blend_patches

_MIN_SAMPLE = 2048
_MAX_SAMPLE = 8192
_LEARNING_SPARSITY = 3
_BAYES_STEPS = 4  # Run further, the posterior grows too sure of a few atoms.
_MISFIT = 0.1  # What the atoms are not asked to explain, as a share of a typical patch.


class Prior(NamedTuple):
    atoms: Inexact[Array, "atoms features"]
    variances: Float[Array, " atoms"]  # Of their coefficients.
    power: Float[Array, ""]  # That of an entry, less the mean of its patch.


def learn_prior(
    guess: Inexact[Array, "*size channels"],
    seen: Bool[Array, "*size channels"],
    atoms: Inexact[Array, "atoms features"],
    key: PRNGKeyArray,
    grid: Grid,
    steps: int,
    progress: bool,
) -> Prior:
    """From whole patches of a first fill.

    From the observed entries alone, nothing would tie together two entries that a regular mask never shows at once.
    """
    xp = namespace(guess, seen)
    patches = sample_patches(fold_in(key, 0), grid, guess, _sample_size(grid, seen))
    patches -= channel_means(patches, grid.channels)
    power = abs_squared(patches).mean()
    coder = OMP(_LEARNING_SPARSITY * grid.channels, 0.75 * _MISFIT * xp.sqrt(power * patches.shape[1] + 1e-30))
    if steps:
        learner = Alternating(coder, KSVD(), upkeep=None)
        state, _ = fit(learner, learner.init(atoms), patches, key=fold_in(key, 1), steps=steps, progress=progress)
        atoms = state.dictionary
    atoms = jax.jit(normalise)(atoms)[0]
    variances = abs_squared(to_host(encode(coder, atoms, patches).dense())).mean(0)
    return Prior(atoms, variances + variances.mean() / 500, power)


def fill_patches(guess: Array, seen: Array, prior: Prior, grid: Grid, label: str | None) -> Array:
    """`guess`, with its missing entries replaced by a blend of the patches' posterior means."""
    blended, weights = blend_patches(_estimate, prior, grid, guess, seen, wanted=~seen, progress=label)
    return namespace(guess, seen).where(seen | (weights == 0), guess, blended)


def _sample_size(grid: Grid, seen: Array) -> int:
    """A few holes are not worth much learning."""
    holes = np.count_nonzero(~np.asarray(seen)) if is_visible(seen) else _MAX_SAMPLE
    return min(count_positions(grid), _MAX_SAMPLE, max(1 << int(16 * holes).bit_length(), _MIN_SAMPLE))


def _taper(grid: Grid) -> np.ndarray:
    """Weights for a flattened patch. They favour its middle, which has observed entries on every side."""
    sides = [np.sin(np.pi * np.arange(1, size + 1) / (size + 1)) ** 0.5 for size in grid.patch_shape[: grid.axes]]
    return np.repeat(np.prod(np.meshgrid(*sides, indexing="ij"), axis=0), grid.channels)


def _estimate(
    tile: Grid, atoms: Array, priors: Array, power: Array, patches: Array, seen: Array
) -> tuple[Array, Array]:
    # The means come from the guess, so each channel gets a constant atom to correct them.
    channels = tile.channels
    atoms = jnp.concatenate([atoms, constant_atoms(tile).astype(atoms.dtype)])
    priors = jnp.append(priors, jnp.full(channels, priors.sum() / 5))
    coder = SparseBayes(_MISFIT * sqrt_or_zero(power), steps=_BAYES_STEPS, prior_variances=priors, prune=1e-2)
    means = channel_means(patches, channels)
    seen &= ~seen.all(1, keepdims=True)  # A whole patch has nothing to fill, and an empty one costs little.
    found = solve_locally(SparseBayes._infer, coder, atoms, patches - means, seen, None)  # Rough variances will do.
    uncertainty = sqrt_or_zero(found.variance.sum(1) + power / 32)
    weights = divide_or_zero(seen.astype(uncertainty.dtype).mean(1), uncertainty)
    return means + matmul(found.mean, atoms), weights[:, None] * _taper(tile).astype(priors.dtype)[None]
