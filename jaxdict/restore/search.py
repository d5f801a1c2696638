"""Where to look for the patches that are like each reference patch."""

import dataclasses
import math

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
        patch = tuple(map(min, self.patch, shape))
        radius = tuple(min(radius, size - side) for radius, size, side in zip(self.radius, shape, patch, strict=True))
        candidates = math.prod(reach + 1 for reach in radius)
        return Search(patch, tuple(map(min, self.stride, patch)), radius, min(self.group, candidates))


def flat_offsets(box: Shape, shape: Shape) -> np.ndarray:
    """From the corner of a box to each of its entries, in a flattened array of `shape`."""
    return np.ravel_multi_index(tuple(np.indices(box)), shape).ravel().astype(np.int32)
