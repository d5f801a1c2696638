"""What every restoration shares: choosing a grid of patches, and sampling them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .._core.checks import Data, as_array, as_matrix, as_shape, require_finite
from .._core.grid import Grid, Shape
from .._runtime.host import is_eager, namespace
from .._runtime.memory import require_indexable
from .._runtime.shuffle import round_keys, shuffled
from .layout import FEW_CHANNELS, Layout
from .search import longest_patch

# By the number of axes: for one channel, for a few, and for many.
_PATCH_SHAPES = {
    1: ((128,), (64,), (16,)),
    2: ((8, 8), (6, 6), (4, 4)),
    3: ((4, 6, 6), (3, 5, 5), (2, 3, 3)),
}
MAX_OVERLAP = 64  # Averaging more patches over an entry costs time and gains little.


def as_whole_signal(name: str, value: Data) -> Array:
    """Outside `jit` it is brought to the host, which cuts it into tiles."""
    signal = as_array(name, value)
    require_indexable(f"the entries of {name}", signal.shape, "restore a part of it at a time")
    return np.asarray(signal) if is_eager(signal) else signal  # type: ignore[return-value]


def checked_grid(
    layout: Layout,
    patch_shape: int | Sequence[int] | None,
    stride: int | Sequence[int] | None,
    dictionary: Data | None,
    overlap: int = MAX_OVERLAP,
) -> tuple[Grid, Array | None]:
    """The grid over the arranged signal, and the dictionary, with defaults for what is None."""
    atoms = None if dictionary is None else as_matrix("dictionary", dictionary, "atoms")
    if patch_shape is None:
        patch_shape = default_patch_shape(layout, None if atoms is None else atoms.shape[1])
    patch = as_shape("patch_shape", patch_shape)
    if any(side > size for side, size in zip(patch, layout.size, strict=True)):
        raise ValueError(
            f"patch_shape {patch} must fit in a signal of shape {layout.shape}; pass channel_axis if its channels are "
            "not last"
        )
    strides = _default_stride(patch, overlap) if stride is None else stride
    grid = Grid.checked((*layout.size, layout.channels), patch, strides)
    grid.require_cover()
    if atoms is not None:
        require_finite("dictionary", atoms)
        features = math.prod(grid.patch_shape)
        if atoms.shape[1] != features:
            raise ValueError(
                f"dictionary must have {features} features for patches of shape {patch} with {layout.channels} "
                f"channels, got shape {atoms.shape}; pass the patch_shape and channel_axis that it was learned with"
            )
    return grid, atoms


def suiting(dictionary: Data | None, inferred: Layout, plain: Layout) -> Layout:
    """The inferred layout, unless a dictionary was made for another."""
    features = inferred.channels * math.prod(default_patch_shape(inferred))
    return inferred if dictionary is None or np.shape(dictionary)[-1:] == (features,) else plain


def usual_atoms(features: int) -> int:
    return max(256, 2 * features) if features > 1 else 1


def default_patch_shape(layout: Layout, features: int | None = None) -> Shape:
    """The usual one, unless a square or a cube is what has this many features."""
    axes = len(layout.size)
    channels = layout.channels
    usual = tuple(map(min, _PATCH_SHAPES[axes][(channels > 1) + (channels > FEW_CHANNELS)], layout.size))
    if axes == 1:
        usual = (min(usual[0], longest_patch(layout.size[0])),)
    if features is None or features == channels * math.prod(usual):
        return usual
    side = round((features / channels) ** (1 / axes))
    return (side,) * axes if channels * side**axes == features else usual


def _default_stride(patch: Shape, overlap: int) -> Shape:
    strides = [1] * len(patch)
    while math.prod(patch) > overlap * math.prod(strides):
        strides[max(range(len(patch)), key=lambda axis: patch[axis] / strides[axis])] += 1
    return tuple(strides)


def sample_patches(key: PRNGKeyArray, grid: Grid, signals: Any, count: int) -> Any:
    """`count` flattened patches, from any position, of each of some aligned signals. None repeats until all are in."""
    xp = namespace(signals)
    positions = count_positions(grid)
    numbers = shuffled(round_keys(key), xp.arange(count, dtype=np.int32) % positions, positions)
    return jax.tree.map(lambda signal: grid.pick(signal, numbers), signals)


def count_positions(grid: Grid) -> int:
    return grid.with_strides([1] * len(grid.along)).size


def channel_means(patches: Inexact[Array, "n features"], channels: int) -> Inexact[Array, "n features"]:
    """Each channel's mean, in the shape of the patches."""
    planes = patches.reshape(len(patches), -1, channels)
    if namespace(patches) is np:  # NumPy is slow over a short last axis.
        return np.tile(np.einsum("npc->nc", planes) / planes.shape[1], planes.shape[1])  # type: ignore[return-value]
    return jnp.broadcast_to(planes.mean(1, keepdims=True), planes.shape).reshape(patches.shape)


def constant_atoms(grid: Grid) -> Float[np.ndarray, "channels features"]:
    """A unit atom for the mean of each channel."""
    entries = math.prod(grid.patch_shape) // grid.channels
    return np.tile(np.eye(grid.channels), entries) / entries**0.5
