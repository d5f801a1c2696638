"""Where to look for the patches that are like each reference patch."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._core.grid import Shape


@dataclasses.dataclass(frozen=True)
class Search:
    """Each shape has an entry for every axis but the channels."""

    patch: Shape
    stride: Shape  # Between references.
    radius: Shape  # How far a member may lie from its reference.
    group: int  # How many members a group has, its reference included.

    @property
    def window(self) -> Shape:
        return tuple(2 * radius + 1 for radius in self.radius)

    def within(self, shape: Shape) -> "Search":
        """Cut down to suit a small signal, so that even a patch in a corner has enough candidates."""
        patch = tuple(map(min, self.patch, shape if len(shape) > 1 else [longest_patch(*shape)]))
        strides = (
            max(stride * side // full, 1) for stride, side, full in zip(self.stride, patch, self.patch, strict=True)
        )
        rooms = [size - side for size, side in zip(shape, patch, strict=True)]
        # A radius that followed the size would compile a program for each.
        radius = tuple(
            min(radius, (1 << room.bit_length()) - 1) for radius, room in zip(self.radius, rooms, strict=True)
        )
        candidates = math.prod(min(reach, room) + 1 for reach, room in zip(radius, rooms, strict=True))
        return Search(patch, tuple(strides), radius, min(self.group, candidates))


def longest_patch(size: int) -> int:
    """For a short sound: a power of two that fits in it several times."""
    return min(max(1 << size.bit_length() >> 3, 4), size)


# By the number of axes. A window's last axis fills whole vectors of the kernel, and so does a group.
_SEARCHES = {
    1: tuple(Search((side,), (side // 2,), (2047,), 96) for side in (192, 96, 128)),
    2: tuple(Search((side,) * 2, (stride,) * 2, (23, 23), 48) for side, stride in [(9, 7), (6, 5), (8, 6)]),
    3: (
        Search((4, 4, 4), (3, 4, 4), (5, 5, 7), 48),
        Search((2, 7, 7), (2, 6, 6), (5, 7, 7), 48),
        Search((3, 5, 5), (3, 4, 4), (5, 7, 7), 48),
    ),
}


def searches(axes: int) -> tuple[Search, ...]:
    """Those of three passes. Each has its own patches, so that it does not repeat the errors of the last."""
    return _SEARCHES.get(axes) or (Search((3,) * axes, (2,) * axes, (2 if axes == 4 else 1,) * axes, 32),) * 3


def flat_offsets(box: Shape, shape: Shape) -> Any:
    """From the corner of a box to each of its entries, in a flattened array of `shape`."""
    return np.ravel_multi_index(tuple(np.indices(box)), shape).ravel().astype(np.int32)
