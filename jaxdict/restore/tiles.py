"""Blends estimates of every patch, a tile at a time. Tiles have one shape, whatever the signal's."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.grid import Axis, Grid, Shape
from .._core.linalg import times
from .._runtime.chunks import chunk_entries
from .._runtime.host import namespace, padded, to_device
from .._runtime.launching import side_by_side
from .._runtime.progress import progress_bar, report

Estimate = Callable[..., tuple[Inexact[Array, "n features"], Float[Array, "n #features"]]]
"""From a tile's grid, some settings, and each signal's flattened patches, to estimates of those and their weights."""


class _Place(NamedTuple):
    """Where a tile lies along one axis."""

    origin: Int[Array, ""]
    extra: Int[Array, ""]  # Where its last patch starts, if the stride is over 1.
    used: Bool[Array, " patches"]


def blend_patches(
    estimate: Estimate,
    settings: tuple,
    grid: Grid,
    *signals: Array,
    wanted: Array | None = None,
    progress: str | None = None,
) -> tuple[Array, Array]:
    """The weighted mean of the estimates of every patch, and the total weight, at each entry.

    `estimate` closes over nothing, so that one compiled tile serves every call.
    """
    tile = _tile(grid)
    places = list(itertools.product(*map(_places, grid.along, tile.along)))
    add_tile = functools.partial(_add_tile, estimate, tile)
    return blend_tiles(add_tile, settings, tile.signal_shape, places, signals, wanted, progress)


def blend_tiles(
    add_tile: functools.partial,
    settings: tuple,
    shape: Shape,
    places: list[tuple],
    signals: tuple[Array, ...],
    wanted: Array | None,
    label: str | None,
) -> tuple[Array, Array]:
    """A weighted mean and its total weight, from `add_tile(settings, place, the signals there)` at every place.

    That gives a weighted sum and a sum of weights. A place has a part for each axis, with its `origin`. Outside `jit`,
    a tile is left out if no entry of it is `wanted`.
    """
    if namespace(signals) is np:
        if wanted is not None:
            places = [place for place in places if wanted[_window(place, shape)].any()]
        sums, weights = _blend_on_host(add_tile, settings, shape, places, signals, label)
    else:
        sums, weights = _blend_in_scan(add_tile, settings, shape, places, signals, label)
    return sums / namespace(sums).where(weights > 0, weights, 1).astype(sums.dtype), weights


def _window(place: tuple, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(part.origin, part.origin + size) for part, size in zip(place, shape, strict=False))


def _tile(grid: Grid) -> Grid:
    """As square as the signal allows, with a power of two of patches along each axis."""
    budget = max(chunk_entries() // 4 // math.prod(grid.patch_shape), 256)
    counts = [1] * len(grid.along)
    while 2 * math.prod(counts) <= budget:
        growing = [axis for axis, count in enumerate(counts) if count < grid.counts[axis]]
        if not growing:
            break
        counts[min(growing, key=counts.__getitem__)] *= 2
    sizes = ((count - 1) * axis.stride + axis.patch for count, axis in zip(counts, grid.along, strict=True))
    return Grid(tuple(map(Axis.covering, sizes, grid.patch_shape, (axis.stride for axis in grid.along))), grid.axes)


def _places(whole: Axis, tile: Axis) -> list[Any]:
    """A tile's last patch may be moved back, to be the one that is flush with the signal's border."""
    places = []
    for first in range(0, whole.patches, tile.patches):
        starts = whole.starts[first : first + tile.patches]
        used = np.arange(tile.patches) < len(starts)
        if tile.stride > 1:
            used[len(starts) - 1] = False
            used[-1] = True
        places.append(_Place(np.int32(starts[0]), np.int32(starts[-1] - starts[0]), used))  # type: ignore[arg-type]
    return places


@functools.partial(jax.jit, static_argnums=(0, 1))
def _add_tile(
    estimate: Estimate, tile: Grid, settings: tuple, places: tuple[_Place, ...], signals: tuple[Array, ...]
) -> tuple[Array, Array]:
    """The weighted sum of one tile's estimates, and the sum of their weights."""
    along = (
        axis._replace(regular=axis.regular - 1, extra=place.extra) if min(axis.stride, axis.patches) > 1 else axis
        for axis, place in zip(tile.along, places, strict=True)
    )
    grid = dataclasses.replace(tile, along=tuple(along))
    used = functools.reduce(lambda rows, place: (rows[:, None] & place.used[None]).ravel(), places, jnp.ones(1, bool))
    used = used[:, None]
    patches, weights = estimate(
        tile, *settings, *(jnp.where(used, grid.cut(signal), signal.dtype.type(0)) for signal in signals)
    )
    weights = jnp.where(used, weights, 0)
    return grid.add_up(times(jnp.where(weights > 0, patches, 0), weights)), grid.add_up(weights)


def _blend_on_host(
    add_tile: functools.partial, settings: tuple, shape: Shape, places: list, signals: tuple, label: str | None
) -> tuple[Any, Any]:
    settings = to_device(settings)
    windows = [_window(place, shape) for place in places]
    calls = (
        (settings, place, tuple(padded(signal[window], shape) for signal in signals))
        for place, window in zip(places, windows, strict=True)
    )
    totals = np.zeros_like(signals[0]), np.zeros_like(signals[0].real)
    with progress_bar(label or "", len(places), shown=label is not None, unit="tile") as bar:
        for window, terms in zip(windows, side_by_side(add_tile, calls), strict=True):
            for total, term in zip(totals, terms, strict=True):
                total[window] += np.asarray(term)[tuple(map(slice, total[window].shape))]
            bar.update()
    return totals


def _blend_in_scan(
    add_tile: Callable, settings: tuple, shape: Shape, places: list, signals: tuple, label: str | None
) -> tuple[Array, Array]:
    whole = signals[0].shape
    room = tuple(max(int(part.origin) + size, old) for part, size, old in zip(places[-1], shape, whole, strict=False))
    signals = tuple(padded(signal, room) for signal in signals)

    @jax.checkpoint
    def add(totals: tuple[Array, Array], step: tuple[Array, tuple]) -> tuple[tuple[Array, Array], None]:
        index, place = step
        origin = [part.origin for part in place] + [np.int32(0)] * (len(whole) - len(place))

        def window(array: Array) -> Array:
            return lax.dynamic_slice(array, origin, shape + array.shape[len(shape) :])

        terms = add_tile(settings, place, tuple(map(window, signals)))
        if label is not None:
            report(label, index, len(places), unit="tile")
        return jax.tree.map(
            lambda total, term: lax.dynamic_update_slice(total, window(total) + term, origin), totals, terms
        ), None

    zeros = jnp.zeros_like(signals[0]), jnp.zeros_like(signals[0].real)
    steps = np.arange(len(places), dtype=np.int32), jax.tree.map(lambda *parts: np.stack(parts), *places)
    return jax.tree.map(lambda total: total[tuple(map(slice, whole))], lax.scan(add, zeros, steps)[0])
