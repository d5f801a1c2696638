"""Block matching: finds the patches that are nearest to each reference."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import native
from .._core.grid import Shape
from .._runtime.chunks import chunk_size, map_chunks
from .._runtime.dispatch import dispatch
from .._runtime.indexing import gather
from ..native import calls
from .search import Search, flat_offsets


def match(
    search: Search,
    shape: Shape,
    signal: Float[Array, "channels size"],
    allowed: Bool[Array, " size"],
    corners: Int[Array, " references"],
) -> Int[Array, "references group"]:
    """The members of each reference's group, in no set order. They count as constants for derivatives.

    `signal` is a flattened tile of `shape`, and a patch is known by the position of its corner there. Each reference
    has its whole window inside the tile, or is -1, which gives a group of -1. Members lie where they are `allowed`.
    A reference is in its own group, and other ties go to the first.
    """
    kernel = functools.partial(_in_kernel, search, shape) if native.enabled() else None
    return dispatch(kernel, functools.partial(_in_jax, search, shape), lax.stop_gradient(signal), allowed, corners)


def _in_kernel(search: Search, shape: Shape, signal: Array, allowed: Array, corners: Array) -> Array:
    *rows, width = search.window
    window = flat_offsets((*rows, 1), shape) - _reach(search, shape)
    offsets = flat_offsets(search.patch, shape)
    return calls.matching(signal, allowed, corners, offsets, window, width=width, group=search.group)


def _in_jax(search: Search, shape: Shape, signal: Array, allowed: Array, corners: Array, on_cpu: bool) -> Array:
    # A reference's surroundings are copied out once. Each entry of a patch then reads a slice of the flattened copy.
    surroundings = tuple(window + side - 1 for window, side in zip(search.window, search.patch, strict=True))
    reach = _reach(search, shape)
    around = flat_offsets(surroundings, shape) - reach
    length = flat_offsets(search.window, surroundings)[-1] + 1
    is_candidate = np.isin(np.arange(length), flat_offsets(search.window, surroundings))
    own = _reach(search, surroundings)
    offsets = flat_offsets(search.patch, surroundings)

    def nearest(corners: Array) -> Array:
        positions = jnp.maximum(corners, reach)[:, None] + around[None]
        copies = [gather(channel, positions) for channel in signal]

        def add(distances: Array, offset: Array) -> tuple[Array, None]:
            for copy in copies:
                entries = lax.dynamic_slice_in_dim(copy, offset, length, axis=1)
                distances += (entries - entries[:, own, None]) ** 2
            return distances, None

        zeros = jnp.zeros_like(copies[0][:, :length])
        distances = lax.scan(add, zeros, offsets, unroll=min(search.patch[-1], 8))[0]
        usable = gather(allowed, positions[:, :length]) & is_candidate[None] & (distances < jnp.inf)
        scores = jnp.where(np.arange(length)[None] == own, 1, jnp.where(usable, -distances, -jnp.inf))
        scores, chosen = lax.top_k(scores, search.group)
        shifts = jnp.where((scores > -jnp.inf) & (corners >= 0)[:, None], gather(jnp.asarray(around), chosen), 0)
        return corners[:, None] + shifts

    return map_chunks(nearest, corners, size=chunk_size(16 * (len(signal) + 3) * len(around), on_cpu))


def _reach(search: Search, shape: Shape) -> int:
    """From the first candidate of a window to its reference."""
    return int(np.ravel_multi_index(search.radius, shape))
