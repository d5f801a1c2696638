"""Dictionaries to start from."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .._core.checks import Data, as_array, as_count, as_key, as_mask, as_shape, working_dtype
from .._core.linalg import normalise, normalise_or, zero_missing
from .._runtime.memory import require_indexable
from .._runtime.sharding import Layout, Shards
from .._runtime.shuffle import shuffled


def sample_dictionary(
    key: PRNGKeyArray, X: Data, n_atoms: int, mask: Data | None = None
) -> Inexact[Array, "atoms features"]:
    """Unit atoms drawn from the signals `X`, without replacement.

    Zero and non-finite signals are passed over, and random directions make up any shortfall.

    Args:
        key: Sets the draw.
        X: Signals, `(..., features)`.
        n_atoms: How many to draw.
        mask: True where `X` is observed. Other entries count as 0.

    Returns:
        The dictionary, `(n_atoms, features)`.

    Examples:
        >>> jd.sample_dictionary(jax.random.key(0), [[0, 0], [0, 5]], 1).tolist()
        [[0.0, 1.0]]
    """
    signals = as_array("X", X)
    if signals.ndim < 2 or signals.size == 0:
        raise ValueError(f"X must hold signals as rows, (..., features), got shape {signals.shape}")
    require_indexable("the signals of X", signals.shape[:-1], "pass a part of them")
    layout = Layout.of(signals, signals.ndim - 1)
    return _sample(layout, as_key(key), signals, as_mask(mask, signals.shape, of=X), as_count("n_atoms", n_atoms))


@functools.partial(jax.jit, static_argnums=(0, 4))
def _sample(layout: Layout, key: PRNGKeyArray, signals: Array, mask: Array | None, n_atoms: int) -> Array:
    def local(shards: Shards, key: PRNGKeyArray, signals: Array, mask: Array | None) -> Array:
        signals = zero_missing(signals, mask)
        signals = signals.reshape(-1, signals.shape[-1]).astype(working_dtype(signals))
        order_key, fill_key = jax.random.split(key)
        count = len(signals)
        ranks = shuffled(order_key, shards.index * count + jnp.arange(count), shards.count * count).astype(jnp.float32)
        usable = jnp.isfinite(signals).all(1) & (signals != 0).any(1)
        _, drawn = shards.best(jnp.where(usable, ranks, -1), lambda rows: signals[rows], n_atoms)
        drawn = jnp.pad(drawn, ((0, n_atoms - len(drawn)), (0, 0)))
        return normalise_or(drawn, normalise(jax.random.normal(fill_key, drawn.shape, drawn.dtype))[0])

    return layout.map(local, (False, True, True), False)(key, signals, mask)


def dct_dictionary(patch_shape: int | Sequence[int], n_atoms: int) -> Float[Array, "atoms features"]:
    """Unit cosine atoms for flattened patches of any number of axes.

    Along an axis of `n` entries, an atom is `cos(π f (t + ½))` for `t < n`, at a frequency `f` from 0 to 1.
    As many atoms as features give the orthonormal DCT-II, fewer give its lowest frequencies, and
    more space the frequencies closer. The first atom is constant, and the rest have zero mean.

    Args:
        patch_shape: The size of a patch along each axis.
        n_atoms: How many atoms.

    Returns:
        The dictionary, `(n_atoms, entries of a patch)`.

    Examples:
        >>> jd.dct_dictionary((8, 8), 256).shape
        (256, 64)

    References:
        [Elad and Aharon 2006](references.md#restoration-and-layers).
    """
    shape = as_shape("patch_shape", patch_shape)
    n_atoms = as_count("n_atoms", n_atoms)
    if math.prod(shape) == 1 < n_atoms:
        raise ValueError(f"patch_shape {shape} has one entry, so n_atoms must be 1, got {n_atoms}")
    counts = list(shape)
    while math.prod(counts) < n_atoms:
        # Along an axis of 2 entries, all cosines of zero mean are the same.
        growing = [axis for axis, size in enumerate(shape) if size > 2 or size == max(shape)]
        counts[min(growing, key=lambda axis: counts[axis] / shape[axis])] += 1

    frequencies = np.indices(counts).reshape(len(shape), -1) / np.array(counts)[:, None]
    kept = np.sort(np.argsort((frequencies**2).sum(0), kind="stable")[:n_atoms])
    atoms = np.ones((n_atoms, 1))
    for size, frequency in zip(shape, frequencies[:, kept, None], strict=True):
        waves = np.cos(np.pi * frequency * (np.arange(size) + 0.5))
        waves -= np.where(frequency > 0, waves.mean(1, keepdims=True), 0)
        atoms = (atoms[:, :, None] * waves[:, None]).reshape(n_atoms, -1)
    return jnp.asarray(atoms / np.linalg.norm(atoms, axis=1, keepdims=True))
