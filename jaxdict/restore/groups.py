"""One pass over groups of similar patches, a tile at a time."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.grid import Shape
from .._runtime.chunks import chunk_entries
from .._runtime.host import namespace
from .combining import combine
from .matching import match
from .search import Search, flat_offsets
from .tiles import blend_tiles

_COMPARED = 3  # Patches are matched by this many channels, so the first should be the principal ones.


class _Place(NamedTuple):
    """Where a tile lies along one axis. The other positions are within the tile."""

    origin: Int[Array, ""]
    starts: Int[Array, " references"]  # -1 for none.
    allowed: Bool[Array, " size"]  # Where a patch may start, and lie within the signal.


def filter_groups(
    search: Search,
    noisy: Float[Array, "*size channels"],
    variance: Float[Array, "*size channels"],
    guide: Float[Array, "*size channels"],
    phase: int = 0,
    wanted: Bool[Array, "*size"] | None = None,
    label: str | None = None,
) -> Float[Array, "*size channels"]:
    """Groups the patches that are alike in `guide`, estimates each from its group, and blends the estimates.

    `variance` is that of the noise at each entry, and `guide` is an earlier estimate. Each `phase` takes other patches
    for references. Only references that hold a `wanted` entry get a group; where none reaches, the result is `guide`.
    """
    xp = namespace(noisy, variance, guide, wanted)
    shape = noisy.shape[:-1]
    search = search.within(shape)
    starts = [_starts(*axis, phase) for axis in zip(shape, search.patch, search.stride, strict=True)]
    counts = _counts(search, [size // stride + 2 for size, stride in zip(shape, search.stride, strict=True)])
    tile = tuple(
        (count - 1) * stride + side + 2 * radius
        for count, stride, side, radius in zip(counts, search.stride, search.patch, search.radius, strict=True)
    )
    places = list(itertools.product(*map(_places, starts, counts, search.radius, tile)))

    margins = [(radius, 0) for radius in search.radius] + [(0, 0)]
    chosen = [] if wanted is None else [wanted[..., None]]
    signals = tuple(xp.pad(signal, margins) for signal in (noisy, variance, guide, *chosen))
    add_tile = functools.partial(_add_tile, search)
    blended, weights = blend_tiles(add_tile, (), tile, places, signals, signals[-1] if chosen else None, label)
    inside = tuple(slice(radius, None) for radius in search.radius)
    return xp.where(weights[inside] > 0, blended[inside], guide)


def _starts(size: int, side: int, stride: int, phase: int) -> np.ndarray:
    """Where the references start along one axis. The first and the last are flush with the borders."""
    shift = int(phase * 0.618 % 1 * stride)  # The golden ratio spreads the shifts evenly.
    return np.unique(np.arange(-shift, size - side + stride, stride).clip(0, size - side))


def _counts(search: Search, needed: list[int]) -> Shape:
    """How many references a tile has along each axis: powers of two, which make it as square as the signal allows."""
    budget = max(2 * chunk_entries() // (search.group * math.prod(search.patch)), 256)
    counts = [1] * len(needed)
    while 2 * math.prod(counts) <= budget:
        growing = [axis for axis, count in enumerate(counts) if count < needed[axis]]
        if not growing:
            break
        counts[min(growing, key=counts.__getitem__)] *= 2
    return tuple(counts)


def _places(starts: np.ndarray, count: int, radius: int, size: int) -> list[_Place]:
    """In a signal that has been given a margin of `radius` before its start."""
    places = []
    for first in range(0, len(starts), count):
        origin = starts[first]
        own = np.full(count, -1, np.int32)
        own[: len(starts) - first] = starts[first : first + count] - origin + radius
        positions = np.arange(size) + origin - radius
        places.append(_Place(np.int32(origin), own, (positions >= 0) & (positions <= starts[-1])))  # type: ignore[arg-type]
    return places


@functools.partial(jax.jit, static_argnums=0)
def _add_tile(search: Search, _: tuple, place: tuple[_Place, ...], signals: tuple[Array, ...]) -> tuple[Array, Array]:
    """The weighted sum of one tile's estimates, and the sum of their weights."""
    shape = signals[0].shape[:-1]
    noisy, variance, guide, *wanted = (signal.reshape(-1, signal.shape[-1]).T for signal in signals)
    corners = jnp.zeros(1, jnp.int32)
    allowed = jnp.ones(1, bool)
    for part, size in zip(place, shape, strict=True):
        missing = (corners < 0)[:, None] | (part.starts < 0)[None]
        corners = jnp.where(missing, -1, size * corners[:, None] + part.starts[None]).ravel()
        allowed = (allowed[:, None] & part.allowed[None]).ravel()
    offsets = flat_offsets(search.patch, shape)
    if wanted:
        corners = jnp.where(wanted[0][0, corners[:, None] + offsets[None]].any(1), corners, -1)

    members = match(search, shape, guide[:_COMPARED], allowed, corners)
    totals, weights = combine(guide, noisy, _patch_sums(variance, search.patch, shape, 1), members, offsets)
    weights = _patch_sums(weights, search.patch, shape, -1)
    return totals.T.reshape(*shape, -1), weights.T.reshape(*shape, -1)


def _patch_sums(planes: Float[Array, "channels size"], patch: Shape, shape: Shape, direction: int) -> Array:
    """Sums over the patch that starts at each position, or with a `direction` of -1, over the one that ends there."""
    for axis, side in enumerate(patch):
        step = math.prod(shape[axis + 1 :])
        room = (side - 1) * step
        wide = jnp.pad(planes, [(0, 0), (0, room)[::direction]])
        planes = jax.lax.reduce_window(wide, 0.0, jax.lax.add, (1, side), (1, 1), "VALID", window_dilation=(1, step))
    return planes
