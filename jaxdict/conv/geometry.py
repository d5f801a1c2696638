"""Which axes of a signal an atom slides along, and the one layout that the algorithms work in."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Int

from .._runtime.buckets import bucket
from .._runtime.host import namespace
from .._runtime.memory import require_indexable

Shape = tuple[int, ...]

TOO_LARGE = "pass shorter pieces of the signals, or fewer at a time"
_MAX_AXES = 3
_MIN_PADDED = 64  # A shorter axis would grow too much.


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shapes of one atom and one signal, as the caller has them.

    The algorithms see both as `(channels, *sliding axes)`: the axes that have one position are merged, and come first.
    """

    support: Shape
    size: Shape

    @staticmethod
    def checked(support: Shape, shape: Shape, name: str = "X") -> "Geometry":
        """For signals of `shape`, which may have leading axes."""
        if len(shape) < len(support):
            raise ValueError(
                f"{name} must have at least the {len(support)} axes of an atom, whose shape is {support}, "
                f"got shape {shape}"
            )
        size = shape[len(shape) - len(support) :]
        require_indexable(f"the entries of one signal of {name}", size, TOO_LARGE)
        if any(width > length for width, length in zip(support, size, strict=True)):
            raise ValueError(
                f"an atom of shape {support} is longer than a signal of shape {size}, the last axes of {name} "
                f"{shape}; atoms and signals must have the same axes in the same order, channels included"
            )
        geometry = Geometry(support, size)
        if len(geometry.sliding) > _MAX_AXES:
            raise ValueError(
                f"an atom may slide along at most {_MAX_AXES} axes, but {support} is shorter than {size} along "
                f"{len(geometry.sliding)}; along a channel axis it must be as long as the signal"
            )
        return geometry

    @property
    def positions(self) -> Shape:
        return tuple(length - width + 1 for width, length in zip(self.support, self.size, strict=True))

    @property
    def sliding(self) -> Shape:
        """The axes that have several positions, or else the last."""
        return tuple(axis for axis, count in enumerate(self.positions) if count > 1) or (len(self.size) - 1,)

    def along_sliding(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.sliding)

    def bucketed(self) -> "Geometry":
        """With each sliding axis padded to one of the few sizes that are compiled outside `jit`."""
        sizes = zip(self.size, self.positions, strict=True)
        return Geometry(self.support, tuple(bucket(n) if count > 1 and n > _MIN_PADDED else n for n, count in sizes))

    def used(self, leading: Shape, within: "Geometry") -> Int[np.ndarray, "*leading sliding"]:
        """For each signal, how many of the positions of a padded geometry are its own."""
        counts = np.array(within.along_sliding(self.positions), np.int32)
        return np.broadcast_to(counts, (*leading, len(counts)))

    def arrange(self, rows: Any, shape: Shape) -> Any:
        """From flattened signals or atoms, each of `shape`, to `(n, channels, *sliding axes)`."""
        arrays = rows.reshape(-1, *shape).transpose(0, *(1 + axis for axis in self._order))
        return arrays.reshape(len(arrays), -1, *self.along_sliding(shape))

    def flatten(self, arrays: Array, shape: Shape) -> Array:
        """Undoes `arrange`."""
        arrays = arrays.reshape(-1, *(shape[axis] for axis in self._order))
        return arrays.transpose(0, *(1 + np.argsort(self._order)).tolist()).reshape(-1, math.prod(shape))

    @property
    def _order(self) -> Shape:
        return *(axis for axis in range(len(self.size)) if axis not in self.sliding), *self.sliding


def own_positions(used: Int[Array, "n sliding"], positions: Shape) -> Bool[Array, "n 1 *positions"]:
    """False at the positions that only padding has."""
    xp = namespace(used)
    own: Any = True
    for axis, count in enumerate(positions):
        others = [2 + other for other in range(len(positions)) if other != axis]
        own = own & xp.expand_dims(xp.arange(count, dtype=np.int32)[None] < used[:, axis, None], (1, *others))
    return own
