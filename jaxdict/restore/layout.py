"""Tells a signal's channels from its other axes, and arranges it with its channels last."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Literal

import numpy as np
from jaxtyping import Array, Float, Inexact

from .._core.checks import as_shape, is_visible
from .._core.grid import Shape
from .._runtime.host import namespace

ChannelAxis = int | Literal["auto"] | None

FEW_CHANNELS = 4
_MAX_SENSORS = 16
_MIN_BANDS = 16


@dataclasses.dataclass(frozen=True)
class Layout:
    """Arranged, a signal has the shape `(*size, channels)`."""

    shape: Shape  # As the caller has it.
    axes: tuple[int, ...]  # Those that patches slide along. The rest make up the channels.

    @property
    def size(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def channel_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def channel_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.channel_axes)

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    def arrange(self, signal: Array) -> Array:
        return signal.transpose(self.axes + self.channel_axes).reshape(*self.size, self.channels)

    def restore(self, arranged: Array) -> Array:
        return arranged.reshape(self.size + self.channel_shape).transpose(self._inverse)

    def arrange_atoms(self, atoms: Inexact[Array, "atoms features"], patch: Shape) -> Array:
        """The caller's atoms are flattened in the order of the caller's axes."""
        sizes = np.array(patch + self.channel_shape)[list(self._inverse)]
        order = (axis + 1 for axis in self.axes + self.channel_axes)
        return atoms.reshape(len(atoms), *sizes).transpose(0, *order).reshape(atoms.shape)

    def restore_atoms(self, atoms: Inexact[Array, "atoms features"], patch: Shape) -> Array:
        order = (axis + 1 for axis in self._inverse)
        return atoms.reshape(len(atoms), *patch, *self.channel_shape).transpose(0, *order).reshape(atoms.shape)

    @property
    def _inverse(self) -> tuple[int, ...]:
        return tuple(np.argsort(self.axes + self.channel_axes).tolist())


def checked_layout(
    name: str, shape: Shape, channel_axis: ChannelAxis, patch_shape: int | Sequence[int] | None = None
) -> Layout:
    rank = len(shape)
    covered = None if patch_shape is None else len(as_shape("patch_shape", patch_shape))
    if isinstance(channel_axis, str) and channel_axis == "auto":
        axes = _guess_axes(shape) if covered is None else tuple(range(min(covered, rank)))
    elif channel_axis is None:
        axes = tuple(range(rank))
    elif isinstance(channel_axis, Integral) and not isinstance(channel_axis, bool) and -rank <= channel_axis < rank:
        axes = tuple(axis for axis in range(rank) if axis != channel_axis % rank)
    else:
        raise ValueError(f'channel_axis must be "auto", None or an axis of the shape {shape}, got {channel_axis!r}')
    if covered is None:
        axes = tuple(axis for axis in axes if shape[axis] > 1) or axes[-1:]
    elif covered != len(axes):
        raise ValueError(
            f"patch_shape must have an entry for each axis of {name} but the channels, got {patch_shape} for the "
            f"shape {shape} with channel_axis={channel_axis!r}"
        )
    if not axes or 0 in shape or (covered is None and len(axes) > 3):
        raise ValueError(
            f"{name} must have 1 to 3 non-empty axes besides its channels, got shape {shape}; pass channel_axis if "
            "one axis holds channels, and restore a batch one signal at a time"
        )
    return Layout(shape, axes)


def _guess_axes(shape: Shape) -> tuple[int, ...]:
    """A short last axis holds channels, or else a short first one."""
    axes = tuple(axis for axis, size in enumerate(shape) if size > 1) or tuple(range(len(shape)))[-1:]
    if len(axes) > 1 and shape[-1] <= FEW_CHANNELS:
        return tuple(axis for axis in axes if axis != len(shape) - 1)
    return axes[1:] if len(axes) > 1 and shape[axes[0]] <= FEW_CHANNELS else axes


def find_sensors(layout: Layout) -> Layout:
    """Takes the short axis of a long, thin table for channels. A strip of a picture does as well that way."""
    if len(layout.axes) != 2 or layout.channels > 1:
        return layout
    short, long = sorted(layout.axes, key=layout.shape.__getitem__)
    is_thin = layout.shape[short] <= min(_MAX_SENSORS, layout.shape[long] // _MAX_SENSORS)
    return Layout(layout.shape, (long,)) if is_thin else layout


def find_bands(cube: Array, layout: Layout) -> Layout:
    """Takes the first or last axis of a cube for channels, if its slices are mixtures of a few pictures.

    The shape alone cannot tell such bands from a volume or a video, so under `jit` this changes nothing.
    """
    if len(layout.axes) != 3 or layout.channels > 1 or not is_visible(cube):
        return layout
    steps = [-(-size // 128) for size in layout.size]
    sample = np.asarray(cube).reshape(layout.size)[tuple(slice(None, None, step) for step in steps)]
    if min(sample.shape) < _MIN_BANDS or not np.isfinite(sample).all():
        return layout
    tails = [_tail(np.moveaxis(sample, axis, -1).reshape(-1, sample.shape[axis])) for axis in range(3)]
    for axis in (2, 0):
        if 10 * tails[axis] < min(np.delete(tails, axis)):
            return Layout(layout.shape, layout.axes[:axis] + layout.axes[axis + 1 :])
    return layout


def _tail(rows: np.ndarray) -> float:
    """The energy that stands out from the noise, beyond the first few principal components of the rows."""
    count, width = rows.shape
    rows = rows.astype(np.result_type(rows, float)) - rows.mean()
    energies = np.linalg.eigvalsh(rows.conj().T @ rows)[::-1]
    edge = np.median(energies) * (1 + (width / count) ** 0.5) ** 2  # Noise reaches this (Marchenko and Pastur).
    return np.maximum(energies[FEW_CHANNELS:] - 1.1 * edge, 0).sum() + 0.1 * edge


def as_real(signal: Inexact[Array, "*size channels"]) -> Float[Array, "*size parts"]:
    """A complex channel becomes two real ones."""
    if not np.iscomplexobj(signal):
        return signal
    return namespace(signal).stack([signal.real, signal.imag], -1).reshape(*signal.shape[:-1], -1)


def as_complex(parts: Float[Array, "*size parts"]) -> Array:
    dtype = np.result_type(parts.dtype, np.complex64)
    return parts[..., ::2].astype(dtype) + 1j * parts[..., 1::2].astype(dtype)
