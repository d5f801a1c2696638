"""Where the patches of a signal lie, how to cut them out, and how to add them up again.

In JAX both are made of pads and reshapes. A TPU would run a scatter of patches as a serial loop.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int
from numpy.lib.stride_tricks import sliding_window_view

from .._runtime.host import namespace
from .._runtime.indexing import gather
from .._runtime.memory import require_indexable
from .checks import as_shape, is_sequence
from .linalg import matmul

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """The patches along one axis. They start at multiples of `stride`, but for one more at `extra`, if that is set."""

    size: int
    patch: int
    stride: int
    regular: int  # How many start at those multiples.
    extra: Any = None  # It may be traced.

    @staticmethod
    def covering(size: int, patch: int, stride: int) -> "Axis":
        """The last patch is flush with the border, wherever the stride would have put it."""
        return Axis(
            size, patch, stride, (size - patch) // stride + 1, size - patch if (size - patch) % stride else None
        )

    @property
    def patches(self) -> int:
        return self.regular + (self.extra is not None)

    @property
    def starts(self) -> np.ndarray:
        return np.minimum(np.arange(self.patches) * self.stride, self.size - self.patch)

    def cut(self, signal: Array) -> Array:
        """From `(size, rest)` to `(patch, patches, rest)`."""
        xp = namespace(signal)
        shifts = -(-self.patch // self.stride)
        length = self.regular + shifts - 1
        blocks = _resized(signal, length * self.stride).reshape(length, -1)
        # Copies of the blocks, read back in rows that are one longer, are each shifted by one more.
        copies = xp.broadcast_to(blocks, (shifts, *blocks.shape)).reshape(shifts * length, -1)
        shifted = _resized(copies, shifts * (length + 1)).reshape(shifts, length + 1, self.stride, -1)
        patches = (
            shifted[:, : self.regular].swapaxes(1, 2).reshape(shifts * self.stride, self.regular, -1)[: self.patch]
        )
        if self.extra is None:
            return patches
        return xp.concatenate([patches, xp.roll(signal, -self.extra, 0)[: self.patch, None]], 1)

    def add_up(self, patches: Array) -> Array:
        """The transpose of `cut`."""
        xp = namespace(patches)
        shifts = -(-self.patch // self.stride)
        length = self.regular + shifts - 1
        blocks = _resized(patches[:, : self.regular], shifts * self.stride).reshape(
            shifts, self.stride, self.regular, -1
        )
        spaced = xp.pad(blocks.swapaxes(1, 2), ((0, 0), (0, shifts), (0, 0), (0, 0)))
        shifted = spaced.reshape(shifts * (length + 1), -1)[: shifts * length].reshape(shifts, -1)
        # On a CPU, XLA runs this sum several times faster as a product.
        total = shifted.sum(0) if xp is np else matmul(xp.ones(shifts, shifted.dtype), shifted)
        total = _resized(total.reshape(length * self.stride, -1), self.size)
        if self.extra is None:
            return total
        return total + xp.roll(_resized(patches[:, -1], self.size), self.extra, 0)


def _resized(array: Array, size: int) -> Array:
    """Cut or padded with zeros, along the first axis."""
    if size <= len(array):
        return array[:size]
    return namespace(array).pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))


@dataclasses.dataclass(frozen=True)
class Grid:
    """Patches are numbered in row-major order. A channel axis is one that a patch spans whole."""

    along: tuple[Axis, ...]
    axes: int  # How many are not channels.

    @staticmethod
    def checked(signal_shape: Shape, patch_shape: int | Sequence[int], stride: int | Sequence[int]) -> "Grid":
        patch = as_shape("patch_shape", patch_shape)
        strides = as_shape("stride", stride)
        if len(patch) > len(signal_shape) or any(p > s for p, s in zip(patch, signal_shape, strict=False)):
            raise ValueError(f"patch_shape {patch} must fit in a signal of shape {signal_shape}")
        if not is_sequence(stride):
            strides *= len(patch)
        if len(strides) > len(patch):
            raise ValueError(f"stride must be an int, or one for each axis of patch_shape {patch}, got {stride}")
        strides += (1,) * (len(signal_shape) - len(strides))
        grid = Grid(tuple(map(Axis.covering, signal_shape, patch + signal_shape[len(patch) :], strides)), len(patch))
        require_indexable("the patches", grid.counts, "use a larger stride, or a part of the signal at a time")
        for size in signal_shape:
            require_indexable("the entries along an axis", (size,), "use a part of the signal at a time")
        return grid

    def with_strides(self, strides: Sequence[int]) -> "Grid":
        return Grid(tuple(map(Axis.covering, self.signal_shape, self.patch_shape, strides)), self.axes)

    def over(self, shape: Shape) -> "Grid":
        """The same patches and strides, on a signal of another size."""
        return Grid.checked(shape, self.patch_shape[: self.axes], [axis.stride for axis in self.along[: self.axes]])

    def with_channels(self, count: int) -> "Grid":
        return Grid((*self.along[: self.axes], Axis.covering(count, count, 1)), self.axes)

    @property
    def signal_shape(self) -> Shape:
        return tuple(axis.size for axis in self.along)

    @property
    def patch_shape(self) -> Shape:
        return tuple(axis.patch for axis in self.along)

    @property
    def counts(self) -> Shape:
        return tuple(axis.patches for axis in self.along)

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @property
    def channels(self) -> int:
        return math.prod(self.signal_shape[self.axes :])

    def require_cover(self) -> None:
        for size, patch, stride, *_ in self.along:
            if min(stride, size - patch) > patch:
                raise ValueError(f"stride {stride} is over the patch's size {patch}, which leaves entries uncovered")

    def cut(self, signal: Array) -> Array:
        """All the patches, flattened: `(patches, features)`."""
        if namespace(signal) is np:
            windows = sliding_window_view(signal, self.patch_shape)
            return windows[np.ix_(*(axis.starts for axis in self.along))].reshape(self.size, -1)  # type: ignore[return-value]
        for axis in self.along:  # Each leaves its two axes last.
            signal = axis.cut(signal.reshape(axis.size, -1)).transpose(2, 1, 0)
        pairs = signal.reshape([size for axis in self.along for size in (axis.patches, axis.patch)])
        return pairs.transpose(*range(0, pairs.ndim, 2), *range(1, pairs.ndim, 2)).reshape(self.size, -1)

    def add_up(self, patches: Array) -> Array:
        """The sum of flattened patches, each in its place. One patch may stand for all, or one entry for a patch."""
        xp = namespace(patches)
        rank = len(self.along)
        counts = self.counts if len(patches) > 1 else (1,) * rank
        total = patches.reshape(*counts, *(self.patch_shape if patches.shape[1] > 1 else (1,) * rank))
        for done, axis in enumerate(self.along):
            front = xp.moveaxis(total, (rank - done, 0), (0, 1))
            rest = front.shape[2:]
            front = xp.broadcast_to(front, (axis.patch, axis.patches, *rest)).reshape(axis.patch, axis.patches, -1)
            total = axis.add_up(front).T.reshape(*rest, axis.size)
        return total

    def pick(self, signal: Array, numbers: Int[Array, " n"]) -> Array:
        """Some of the patches at stride 1, flattened."""
        xp = namespace(signal, numbers)
        corners = xp.unravel_index(numbers, self.with_strides([1] * signal.ndim).counts)
        if xp is np:
            return sliding_window_view(signal, self.patch_shape)[corners].reshape(len(numbers), -1)  # type: ignore[return-value]
        offsets = np.ravel_multi_index(tuple(np.indices(self.patch_shape)), signal.shape).ravel().astype(np.int32)
        firsts = xp.ravel_multi_index(corners, signal.shape, mode="clip")
        return gather(signal.ravel(), firsts[:, None] + offsets[None])
