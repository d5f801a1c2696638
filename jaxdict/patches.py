"""Cuts a signal into overlapping patches, and puts it back together."""

from collections.abc import Sequence

import numpy as np
from jax import lax
from jaxtyping import Array

from ._core.checks import Data, as_array, as_shape, working_dtype
from ._core.grid import Grid
from ._core.linalg import over
from ._runtime.host import namespace, on_host
from ._runtime.memory import require_room


def extract(signal: Data, patch_shape: int | Sequence[int], stride: int | Sequence[int] = 1) -> Array:
    """Cuts a signal into patches.

    A last patch flush with each border is added where the stride does not land on it.

    Args:
        signal: An array with any number of axes.
        patch_shape: Covers the leading axes. Any further axes are channels, and are kept whole.
        stride: The step between patches: one number, or one for each axis.

    Returns:
        `(patches, *patch_shape, *channels)`. Flatten it with `.reshape(len(patches), -1)` to get rows for coding.

    Examples:
        >>> jd.patches.extract(np.zeros((9, 9, 3)), (4, 4), stride=2).shape
        (16, 4, 4, 3)
    """
    array = as_array("signal", signal)
    grid = Grid.checked(array.shape, patch_shape, stride)
    require_room("the patches", (grid.size, *grid.patch_shape), array.dtype, "use a larger stride")
    return _extract(grid, array)


@on_host(0)
def _extract(grid: Grid, signal: Array) -> Array:
    return grid.cut(signal).reshape(grid.size, *grid.patch_shape)


def assemble(patches: Data, signal_shape: int | Sequence[int], stride: int | Sequence[int] = 1) -> Array:
    """Puts patches back together, and averages them where they overlap. It inverts `extract` exactly.

    Args:
        patches: Laid out as `extract` gives them.
        signal_shape: The shape of the whole signal, channels included.
        stride: The one that they were extracted with.

    Returns:
        The signal, in floating point.

    Examples:
        >>> signal = np.linspace(0, 1, 11, dtype=np.float32)
        >>> np.array_equal(jd.patches.assemble(jd.patches.extract(signal, 4, stride=3), 11, stride=3), signal)
        True
    """
    array = as_array("patches", patches)
    shape = as_shape("signal_shape", signal_shape)
    if array.ndim != len(shape) + 1:
        raise ValueError(
            f"patches must have shape (patches, *patch_shape, *channels), {len(shape) + 1} axes for "
            f"signal_shape {shape}, got {array.shape}; reshape flattened patches first"
        )
    grid = Grid.checked(shape, array.shape[1:], stride)
    grid.require_cover()
    if len(array) != grid.size:
        raise ValueError(f"signal_shape {shape} at stride {stride} has {grid.size} patches, got {len(array)}")
    return _assemble(grid, array)


@on_host(0)
def _assemble(grid: Grid, patches: Array) -> Array:
    xp = namespace(patches)
    rows = patches.reshape(grid.size, -1).astype(working_dtype(patches), copy=False)
    # A mean of equal numbers can round; a mean of their differences from one of them cannot.
    anchor = _one_of_each(grid, rows if xp is np else lax.stop_gradient(rows))
    anchor = xp.where(xp.isfinite(anchor), anchor, 0)
    return anchor + over(grid.add_up(rows - grid.cut(anchor)), grid.add_up(xp.ones((1, 1), rows.real.dtype)))


def _one_of_each(grid: Grid, rows: Array) -> Array:
    """The signal, with each entry taken from the last patch that holds it."""
    xp = namespace(rows)
    numbers = []
    offsets = []
    for axis in grid.along:
        entries = np.arange(axis.size)
        number = np.searchsorted(axis.starts, entries, side="right") - 1
        numbers.append(xp.asarray(number))
        offsets.append(xp.asarray(entries - axis.starts[number]))
    return rows.reshape(*grid.counts, *grid.patch_shape)[(*xp.ix_(*numbers), *xp.ix_(*offsets))]
