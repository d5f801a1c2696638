"""Convolutional dictionaries to start from."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_shape, working_dtype
from .._core.linalg import binary_scale, largest_entries, normalise, normalise_or, over, zero_missing
from .._runtime.host import finished
from .._runtime.indexing import gather
from .._runtime.sharding import Layout, Shards
from ..learners.batch import layout_of
from .batch import SlidingBatch, checked_batch
from .geometry import own_positions
from .screening import without_fill_values
from .windows import loudest_windows, shifted_cosines, windows_at


def sample_dictionary(
    key: PRNGKeyArray, X: Data, n_atoms: int, support: int | Sequence[int], mask: Data | None = None
) -> Inexact[Array, "atoms *support"]:
    batch = checked_batch("X", X, mask, as_shape("support", support))
    return finished(_sample(layout_of(batch), as_key(key), batch, as_count("n_atoms", n_atoms)), reading=batch)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _sample(layout: Layout, key: PRNGKeyArray, batch: SlidingBatch, n_atoms: int) -> Array:
    geometry = batch.geometry
    support = geometry.along_sliding(geometry.support)
    pool_key, choice_key, fill_key = jax.random.split(key, 3)

    def pool(shards: Shards, key: PRNGKeyArray, batch: SlidingBatch) -> tuple[Array, Array]:
        signals = batch.signals.astype(working_dtype(batch.signals))
        signals = zero_missing(signals, without_fill_values(signals, batch.mask))
        peaks = largest_entries(signals)
        peaks, signals = jnp.where(peaks < jnp.inf, peaks, 0), jnp.where(peaks[:, None] < jnp.inf, signals, 0)
        signals = geometry.arrange(over(signals, binary_scale(shards.max(peaks.max()))), geometry.size)
        scores, places = loudest_windows(signals, own_positions(batch.used, geometry.along_sliding(geometry.positions)), support)
        clocks = shards.own_rows(jax.random.exponential(key, (shards.count * len(scores),), scores.dtype))
        return shards.best(scores**2 / clocks, lambda best: windows_at(signals, places[best], support), max(8 * n_atoms, 64))

    scores, windows = layout.map(pool, (False, True), False)(pool_key, batch)
    rows, norms = normalise(geometry.flatten(windows, geometry.support))
    windows = geometry.arrange(rows, geometry.support)
    usable = (scores > 0) & (norms > 0)

    def choose(distances: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        drawn = lax.top_k(distances / jax.random.exponential(key, distances.shape, distances.dtype), min(6, len(rows)))[1]
        options = jnp.minimum(distances[None], 1 - shifted_cosines(gather(windows, drawn), windows, False) ** 2)
        best = options.sum(1).argmin()
        return options[best].at[drawn[best]].set(0), jnp.where(distances[drawn[best]] > 1e-4, rows[drawn[best]], 0)

    _, chosen = lax.scan(choose, usable.astype(scores.dtype), jax.random.split(choice_key, n_atoms))
    atoms = normalise_or(chosen, normalise(jax.random.normal(fill_key, chosen.shape, chosen.dtype))[0])
    return atoms.reshape(n_atoms, *geometry.support)
