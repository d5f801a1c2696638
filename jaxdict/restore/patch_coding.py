"""K-SVD denoising: sparse coding of overlapping patches, over atoms learned from them (Elad and Aharon 2006)."""

import dataclasses
import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.codes import Status
from .._core.grid import Grid
from .._runtime.host import cast, namespace, to_host
from .._runtime.keys import fold_in
from ..coders.encode import encode
from ..coders.omp import OMP
from ..learners.alternating import Alternating
from ..training.fit import fit
from ..updates.base import CodedBatch
from ..updates.ksvd import KSVD
from .patching import channel_means, constant_atoms, count_positions, sample_patches
from .tiles import blend_patches

# Coding stops at a residual of noise_std · (√features + margin). The norm of pure noise varies by
# about 0.7 noise_std at any patch size. Learning keeps further from the noise, so as not to learn it.
_LEARNING_MARGIN = 1.2
_CODING_MARGIN = 0.65
# Groups can remove noise that their guide kept, but not bring back detail that it lost.
_GUIDE_MARGINS = (0.4, 0.15)  # For one channel, and for several, whose noise can hide the detail of the first.
_GUIDE_SPARSITY = 16  # Under faint noise, more atoms would take most of the time and gain nothing.
_BATCH_SIZE = 16384
_MAX_BATCHES = 8
_MIN_AVERAGED = 9


class _FullStepKSVD(KSVD):
    """Under heavy noise most codes are empty, so a large batch looks short. Holding its atoms back only slows them."""

    takes_padding: ClassVar[bool] = True

    def update(self, memory: None, dictionary: Array, batch: CodedBatch) -> tuple[None, Array]:
        return super().update(memory, dictionary, dataclasses.replace(batch, inertia=jnp.zeros_like(batch.inertia)))


def learn_atoms(
    signal: Float[Array, "*size channels"],
    variance: Float[Array, "*#size channels"],
    start: Array,
    key: PRNGKeyArray,
    grid: Grid,
    steps: int,
    progress: bool,
) -> Float[Array, "atoms features"]:
    features = start.shape[1]
    sample_key, fit_key = fold_in(key, 0), fold_in(key, 1)
    positions = count_positions(grid)
    batches = min(-(-positions // _BATCH_SIZE), _MAX_BATCHES)
    # Whole batches, since K-SVD would overfit a small last one.
    count = batches * _BATCH_SIZE if batches > 1 else positions
    patches = sample_patches(sample_key, grid, signal, count)
    variances = sample_patches(sample_key, grid, variance, count) if variance.shape == signal.shape else variance
    patches -= _means(patches, grid)
    patches /= _levels(variances.reshape(len(variances), -1))
    coder = OMP(max(features // 4, 8), features**0.5 + _LEARNING_MARGIN)
    # From cosines, upkeep gains nothing for its time.
    learner = Alternating(coder, KSVD() if batches == 1 else _FullStepKSVD(), upkeep=None)
    state = learner.init(cast(start, signal.dtype))
    state, _ = fit(learner, state, patches, key=fit_key, steps=steps, batch_size=_BATCH_SIZE, progress=progress)
    return to_host(state.dictionary)


def code_patches(
    signal: Float[Array, "*size channels"],
    variance: Float[Array, "*#size channels"],
    atoms: Array,
    grid: Grid,
    label: str | None,
    as_guide: bool = False,
) -> Float[Array, "*size channels"]:
    """Codes each patch down to the level of its noise, and averages them, the sparser ones counting for more."""
    features = atoms.shape[1]
    if not _removes_means(grid):
        atoms = namespace(atoms).concatenate([atoms, constant_atoms(grid).astype(atoms.dtype)])
    sparsity = min(_GUIDE_SPARSITY, features) if as_guide else features
    margin = _GUIDE_MARGINS[grid.channels > 1] if as_guide else _CODING_MARGIN
    coder = OMP(sparsity, features**0.5 + margin, order_recursive=True)
    is_map = variance.shape == signal.shape
    settings = (coder, atoms, None if is_map else variance.reshape(1, -1))
    blended, weights = blend_patches(_estimate, settings, grid, signal, *[variance] * is_map, progress=label)
    return namespace(signal).where(weights > 0, blended, signal)


def _estimate(
    tile: Grid, coder: OMP, atoms: Array, everywhere: Array | None, patches: Array, *variances: Array
) -> tuple[Array, Array]:
    means = _means(patches, tile)
    levels = _levels(variances[0] if everywhere is None else everywhere)
    scaled = (patches - means) / levels
    codes = encode(coder, atoms, scaled)
    residuals = scaled - codes.decode(atoms)
    # A patch that ran out of atoms keeps the share of its residual that is more than noise.
    allowed = coder.max_residual.astype(scaled.dtype) ** 2
    noise = residuals * allowed / jnp.maximum((residuals**2).sum(1, keepdims=True), allowed)
    weights = jnp.where(codes.status < Status.NON_FINITE, 1 / (1 + codes.nonzeros()), 0)
    return patches - levels * noise, weights.astype(patches.dtype)[:, None]


def _levels(variances: Float[Array, "n entries"]) -> Float[Array, "n 1"]:
    xp = namespace(variances)
    return xp.sqrt(xp.maximum(variances.mean(1, keepdims=True), 1e-6))


def _means(patches: Array, grid: Grid) -> Array:
    return channel_means(patches, grid.channels) if _removes_means(grid) else namespace(patches).zeros_like(patches)


def _removes_means(grid: Grid) -> bool:
    """The means of a small patch with many channels hold much of its noise, so they are coded with the rest."""
    return grid.channels == 1 or math.prod(grid.patch_shape) >= _MIN_AVERAGED * grid.channels
