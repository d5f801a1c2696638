"""Convolutional dictionaries to start from."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_shape, working_dtype
from .._core.linalg import binary_scale, normalise, normalise_or, over, zero_missing
from .._runtime.host import finished
from .._runtime.indexing import gather
from .._runtime.keys import rough_uniform
from .._runtime.sharding import Layout, Shards
from ..learners.batch import layout_of
from .batch import SlidingBatch, checked_batch
from .fill_values import learnable
from .geometry import own_positions
from .windows import loudest_windows, shifted_cosines, windows_at

_TRIES = 6  # Windows that are drawn for each atom, of which the best is kept.


def sample_dictionary(
    key: PRNGKeyArray, X: Data, n_atoms: int, support: int | Sequence[int], mask: Data | None = None
) -> Inexact[Array, "atoms *support"]:
    """Unit atoms cut from the signals `X`: windows that are centred on an event, and unlike each other at any shift.

    Loud windows are preferred, and the atoms are picked from those as k-means++ picks centres. Random directions make
    up any shortfall.

    Args:
        key: Sets the draw.
        X: Signals, as a learner takes them. Entries that are not finite count as 0.
        n_atoms: How many to draw.
        support: The shape of one atom. Along an axis of channels it is as long as the signals.
        mask: True where `X` is observed. Other entries count as 0.

    Returns:
        The dictionary, `(n_atoms, *support)`.

    Examples:
        >>> D = jd.conv.sample_dictionary(jax.random.key(0), [0, 0, 0, 0, 2, 4, 4, 0, 0, 0], 1, 3)
        >>> (3 * D).round(3).tolist()
        [[1.0, 2.0, 2.0]]

    References:
        [Arthur and Vassilvitskii 2007](references.md#convolution).
    """
    batch = checked_batch("X", X, mask, as_shape("support", support))
    return finished(_sample(layout_of(batch), as_key(key), batch, as_count("n_atoms", n_atoms)), reading=batch)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _sample(layout: Layout, key: PRNGKeyArray, batch: SlidingBatch, n_atoms: int) -> Array:
    geometry = batch.geometry
    draw = functools.partial(_loud_windows, count=max(8 * n_atoms, 64))
    scores, windows = layout.map(draw, (False, True), False)(key, batch)
    rows, norms = normalise(geometry.flatten(windows, geometry.support))
    windows = geometry.arrange(rows, geometry.support)

    def choose(distances: Array, waits: Array) -> tuple[Array, Array]:
        """`distances` are from each window to the nearest atom so far."""
        drawn = lax.top_k(distances / waits, min(_TRIES, len(rows)))[1]
        options = jnp.minimum(distances[None], 1 - shifted_cosines(gather(windows, drawn), windows, False) ** 2)
        best = options.sum(1).argmin()
        return options[best], jnp.where(distances[drawn[best]] > 1e-4, rows[drawn[best]], 0)

    usable = (scores > 0) & (norms > 0)
    waits = -jnp.log(rough_uniform(key, 1, (n_atoms, len(scores)), scores.dtype))
    _, chosen = lax.scan(choose, usable.astype(scores.dtype), waits)
    atoms = normalise_or(chosen, normalise(rough_uniform(key, 2, chosen.shape, chosen.dtype) - 0.5)[0])
    return atoms.reshape(n_atoms, *geometry.support)


def _loud_windows(shards: Shards, key: PRNGKeyArray, batch: SlidingBatch, count: int) -> tuple[Array, Array]:
    """A draw without replacement, by squared energy, and each window's score in it."""
    geometry = batch.geometry
    support = geometry.along_sliding(geometry.support)
    signals = batch.signals.astype(working_dtype(batch.signals))
    signals = zero_missing(signals, learnable(signals, batch.mask) & jnp.isfinite(signals))
    signals = geometry.arrange(over(signals, binary_scale(shards.max(jnp.abs(signals).max()))), geometry.size)
    allowed = own_positions(batch.used, geometry.along_sliding(geometry.positions))
    energies, places = loudest_windows(signals, allowed, support)
    waits = -jnp.log(rough_uniform(key, 0, (shards.count * len(energies),), energies.dtype))
    scores = energies**2 / shards.own_rows(waits)
    return shards.best(scores, lambda best: windows_at(signals, places[best], support), count)
