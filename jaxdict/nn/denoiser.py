"""A trainable denoiser."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from .._core.checks import Data, as_count, as_inexact, as_setting, as_shape
from .._core.grid import Grid
from .._core.linalg import divide_or_zero, matmul, times
from .._runtime.buckets import bucket
from .._runtime.host import is_eager, namespace, padded, to_device, to_host
from ..learners.dictionaries import dct_dictionary
from .layers import LISTA, as_atoms

_CONTEXTS = 16


class PatchDenoiser(eqx.Module):
    """Codes overlapping patches with a `LISTA`, and averages them with learned weights.

    The patches are averaged after every step, so each has only to explain what its neighbours leave.
    Thresholds follow a patch's content, and can drop for the atoms along an edge, say. Signals are
    measured in units of their noise, so a trained model suits any units.

    Args:
        D: Atoms for flattened patches with their means, such as `dct_dictionary`'s. Training starts
            from the tight frame nearest to them.
        patch_shape: Over all the axes of a signal, channels included.
        steps: Of the `LISTA`.
        stride: The step between patches.

    Examples:
        >>> model = jd.nn.PatchDenoiser(jd.dct_dictionary((4, 4), 16), (4, 4), steps=2)
        >>> jax.jit(lambda noisy: model(noisy, 0.1))(np.ones((9, 9))).shape
        (9, 9)

    References:
        [Gregor and LeCun 2010; Elad and Aharon 2006](references.md#restoration-and-layers).
    """

    coder: LISTA
    pooling: Float[Array, "steps atoms contexts"]  # From a code's magnitudes to a summary of its patch.
    gating: Float[Array, "steps contexts atoms"]  # From that summary to the thresholds.
    log_weights: Float[Array, "..."]  # How much each entry of a patch counts in the average.
    stride: int = eqx.field(static=True)

    def __init__(self, D: Data, patch_shape: int | Sequence[int] = (8, 8), steps: int = 8, stride: int = 2) -> None:
        dictionary = as_atoms(D)
        shape = as_shape("patch_shape", patch_shape)
        n_atoms, features = dictionary.shape
        if math.prod(shape) != features:
            raise ValueError(f"patch_shape must have the {features} entries of an atom, got {shape}")
        left, _, right = jnp.linalg.svd(dictionary, full_matrices=False)
        coefficient_noise = min(features / n_atoms, 1) ** 0.5
        self.coder = LISTA(matmul(left, right), coefficient_noise, steps)
        self.stride = as_count("stride", stride)
        dtype = self.coder.log_thresholds.dtype
        self.pooling = jnp.stack([dct_dictionary(n_atoms, min(n_atoms, _CONTEXTS)).T.astype(dtype)] * steps)
        self.gating = jnp.zeros_like(self.pooling.mT)
        self.log_weights = jnp.zeros(shape, dtype)

    def _adapt(self, step: Array | int, values: Array) -> Array:
        drive = matmul(matmul(jnp.abs(values), self.pooling[step]), self.gating[step])
        return 1 + drive * lax.rsqrt(1 + drive**2)

    def __call__(self, noisy: Data, noise_std: ArrayLike) -> Float[Array, "..."]:
        """Denoises one signal; `vmap` over several.

        Args:
            noisy: With the axes of `patch_shape`.
            noise_std: The standard deviation of its noise.

        Returns:
            The estimate, in the shape and units of `noisy`.
        """
        signal = as_inexact("noisy", noisy)
        patch = self.log_weights.shape
        if signal.ndim != len(patch):
            raise ValueError(f"noisy must have the {len(patch)} axes of patch_shape {patch}, got shape {signal.shape}")
        noise = as_setting("noise_std", noise_std, positive=True).astype(jnp.finfo(signal.dtype).dtype)
        # Padding to a whole number of strides keeps every patch in step with its neighbours.
        padding = [
            (0, (size - length) % self.stride if length > size else size - length)
            for length, size in zip(signal.shape, patch, strict=True)
        ]
        on_host = to_host(signal)
        whole = namespace(on_host).pad(on_host, padding, mode="symmetric")
        grid = Grid.checked(whole.shape, patch, self.stride)
        grid.require_cover()
        used = np.ones(grid.counts, bool)
        if is_eager(self, signal):
            used = padded(used, tuple(count if count == 1 else bucket(count) for count in grid.counts))
            whole = padded(
                whole, tuple((count - 1) * self.stride + size for count, size in zip(used.shape, patch, strict=True))
            )
        estimate = jax.block_until_ready(_restore(self, whole, used, noise))
        estimate = to_host(estimate)[tuple(map(slice, signal.shape))]
        return to_device(estimate, like=signal) if is_eager(estimate) else estimate


@jax.jit
def _restore(model: PatchDenoiser, whole: Array, used: Bool[Array, "..."], noise: Array) -> Array:
    """The patches that are not `used` only pad the signal to one of a few shapes, and count for nothing."""
    grid = Grid.checked(whole.shape, model.log_weights.shape, model.stride)
    used = used.reshape(-1, 1)

    def averager(weights: Array) -> Callable[[Array], Array]:
        weights = jnp.where(used, weights, 0)
        totals = grid.add_up(weights)
        return lambda patches: divide_or_zero(grid.add_up(times(patches, weights)), totals)

    # Shading is far larger than detail. Left in, it makes training several times slower.
    shading = whole
    blur = averager(jnp.ones((1, 1), noise.dtype))
    for _ in range(3):
        shading = blur(grid.cut(shading).mean(1, keepdims=True))
    detail = (whole - shading) / noise
    average = averager(jnp.exp(model.log_weights).reshape(1, -1))
    codes = model.coder._unroll(grid.cut(detail), lambda fits: grid.cut(detail - average(fits)), model._adapt)
    return shading + noise * average(matmul(codes, model.coder.decoders[-1]))
