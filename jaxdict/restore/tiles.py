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

from .._core.grid import Axis, Grid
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
    estimate: Estimate, settings: tuple, grid: Grid, *signals: Array, progress: str | None = None
) -> tuple[Array, Array]:
    """The weighted mean of the estimates of every patch, and the total weight, at each entry.

    `estimate` closes over nothing, so that one compiled tile serves every call.
    """
    tile = _tile(grid)
    places = list(itertools.product(*map(_places, grid.along, tile.along)))
    blend = _blend_on_host if namespace(signals) is np else _blend_in_scan
    sums, weights = blend(functools.partial(_add_tile, estimate, tile), settings, tile, places, signals, progress)
    return sums / namespace(sums).where(weights > 0, weights, 1).astype(sums.dtype), weights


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
    add_tile: functools.partial, settings: tuple, tile: Grid, places: list, signals: tuple, label: str | None
) -> tuple[Any, Any]:
    settings = to_device(settings)
    windows = [
        tuple(slice(place.origin, place.origin + size) for place, size in zip(corner, tile.signal_shape, strict=True))
        for corner in places
    ]
    calls = (
        (settings, corner, tuple(padded(signal[window], tile.signal_shape) for signal in signals))
        for corner, window in zip(places, windows, strict=True)
    )
    totals = np.zeros_like(signals[0]), np.zeros_like(signals[0].real)
    with progress_bar(label or "", len(places), shown=label is not None, unit="tile") as bar:
        for window, terms in zip(windows, side_by_side(add_tile, calls), strict=True):
            for total, term in zip(totals, terms, strict=True):
                total[window] += np.asarray(term)[tuple(map(slice, total[window].shape))]
            bar.update()
    return totals


def _blend_in_scan(
    add_tile: Callable, settings: tuple, tile: Grid, places: list, signals: tuple, label: str | None
) -> tuple[Array, Array]:
    shape = signals[0].shape
    room = tuple(int(place.origin) + size for place, size in zip(places[-1], tile.signal_shape, strict=True))
    signals = tuple(padded(signal, room) for signal in signals)

    @jax.checkpoint
    def add(totals: tuple[Array, Array], step: tuple[Array, tuple[_Place, ...]]) -> tuple[tuple[Array, Array], None]:
        index, corner = step
        origin = [place.origin for place in corner]

        def window(array: Array) -> Array:
            return lax.dynamic_slice(array, origin, tile.signal_shape)

        terms = add_tile(settings, corner, tuple(map(window, signals)))
        if label is not None:
            report(label, index, len(places), unit="tile")
        return jax.tree.map(
            lambda total, term: lax.dynamic_update_slice(total, window(total) + term, origin), totals, terms
        ), None

    zeros = jnp.zeros_like(signals[0]), jnp.zeros_like(signals[0].real)
    steps = np.arange(len(places), dtype=np.int32), jax.tree.map(lambda *parts: np.stack(parts), *places)
    return jax.tree.map(lambda total: total[tuple(map(slice, shape))], lax.scan(add, zeros, steps)[0])
