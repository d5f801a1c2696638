"""What every restoration shares: choosing a grid of patches, and sampling them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_array, as_matrix, require_finite
from .._core.grid import Grid, Shape
from .._runtime.host import is_eager, namespace
from .._runtime.memory import require_indexable
from .._runtime.shuffle import round_keys, shuffled

_MAX_CHANNELS = 4
_MAX_OVERLAP = 64  # Averaging more patches over an entry costs time and gains little.
# By the number of axes: for one channel, and for several.
_PATCH_SHAPES = {1: ((128,), (64,)), 2: ((8, 8), (6, 6)), 3: ((4, 6, 6), (3, 5, 5))}


def as_whole_signal(name: str, value: Data) -> Array:
    """Outside `jit` it is brought to the host, which cuts it into tiles."""
    signal = as_array(name, value)
    require_indexable(f"the entries of {name}", signal.shape, "restore a part of it at a time")
    return np.asarray(signal) if is_eager(signal) else signal  # type: ignore[return-value]


def checked_grid(
    name: str,
    shape: Shape,
    patch_shape: int | Sequence[int] | None,
    stride: int | Sequence[int] | None,
    dictionary: Data | None,
) -> tuple[Grid, Array | None]:
    """The grid and the dictionary, with defaults for what is None."""
    atoms = None if dictionary is None else as_matrix("dictionary", dictionary, "atoms")
    if patch_shape is None:
        patch_shape = _default_patch_shape(name, shape, None if atoms is None else atoms.shape[1])
    grid = Grid.checked(shape, patch_shape, 1 if stride is None else stride)
    patch = grid.patch_shape
    if stride is None:
        grid = Grid.checked(shape, patch_shape, _default_stride(patch[: grid.axes]))
    grid.require_cover()
    if atoms is not None:
        require_finite("dictionary", atoms)
        if atoms.shape[1] != math.prod(patch):
            raise ValueError(
                f"dictionary must have {math.prod(patch)} features for patches of shape {patch}, got shape "
                f"{atoms.shape}; pass the patch_shape that it was learned with"
            )
    return grid, atoms


def usual_atoms(grid: Grid) -> int:
    features = math.prod(grid.patch_shape)
    return max(256, 2 * features) if features > 1 else 1


def _default_patch_shape(name: str, shape: Shape, features: int | None) -> Shape:
    axes = len(shape) - (len(shape) > 1 and shape[-1] <= _MAX_CHANNELS)
    if axes not in _PATCH_SHAPES or 0 in shape:
        raise ValueError(
            f"{name} must have 1 to 3 non-empty axes, then at most {_MAX_CHANNELS} channels, got shape {shape}; "
            "pass patch_shape for other layouts"
        )
    channels = math.prod(shape[axes:])
    usual = tuple(min(pair) for pair in zip(_PATCH_SHAPES[axes][channels > 1], shape, strict=False))
    if features is None or features == channels * math.prod(usual):
        return usual
    side = round((features / channels) ** (1 / axes))
    return (side,) * axes if channels * side**axes == features else usual


def _default_stride(patch: Shape) -> Shape:
    strides = [1] * len(patch)
    while math.prod(patch) > _MAX_OVERLAP * math.prod(strides):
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
    return namespace(patches).broadcast_to(planes.mean(1, keepdims=True), planes.shape).reshape(patches.shape)
