"""Dictionaries to start from."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .._core.checks import Data, as_array, as_count, as_key, as_mask, as_shape, working_dtype
from .._core.linalg import normalise, normalise_or
from .._runtime.host import cast, finished, is_eager, namespace, padded, to_device, to_host
from .._runtime.memory import require_indexable
from .._runtime.sharding import Layout, Shards
from .._runtime.shuffle import round_keys, shuffled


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
    observed = as_mask(mask, signals.shape, of=X)
    key = as_key(key)
    n_atoms = as_count("n_atoms", n_atoms)
    if namespace(rows := to_host((signals, observed))) is np and is_eager(key):
        drawn = to_device(_draw_on_host(key, *rows, n_atoms), like=signals)
        atoms, norms = jax.jit(normalise)(drawn)
        if np.all(np.asarray(norms) > 0) and np.isfinite(np.asarray(atoms)).all():  # Random directions compile slowly.
            return atoms
    else:
        drawn = _draw(Layout.of(signals, signals.ndim - 1), key, signals, observed, n_atoms)
    return finished(_fill_and_normalise(key, drawn), reading=(signals, observed))


def _usable_rows(signals: Array, mask: Array | None) -> tuple[Array, Array]:
    xp = namespace(signals)
    signals = signals if mask is None else xp.where(mask, signals, 0)
    signals = signals.reshape(-1, signals.shape[-1]).astype(working_dtype(signals), copy=False)
    usable = xp.isfinite(signals).all(1) & (signals != 0).any(1)
    return signals, usable


@functools.partial(jax.jit, static_argnums=(0, 4))
def _draw(layout: Layout, key: PRNGKeyArray, signals: Array, mask: Array | None, n_atoms: int) -> Array:
    """The usable signals that come last in a shuffle, then any others, then zeros."""

    def local(shards: Shards, key: PRNGKeyArray, signals: Array, mask: Array | None) -> Array:
        signals, usable = _usable_rows(signals, mask)
        count = len(signals)
        ranks = shuffled(round_keys(key, 0), shards.index * count + jnp.arange(count), shards.count * count)
        _, drawn = shards.best(jnp.where(usable, ranks.astype(jnp.float32), -1), lambda rows: signals[rows], n_atoms)
        return padded(drawn, (n_atoms,))

    return layout.map(local, (False, True, True), False)(key, signals, mask)


def _draw_on_host(key: PRNGKeyArray, signals: Any, mask: Any, n_atoms: int) -> Array:
    with np.errstate(over="ignore"):
        signals, usable = _usable_rows(signals, mask)
    ranks = shuffled(round_keys(key, 0), np.arange(len(signals)), len(signals))  # type: ignore[arg-type]
    ranks = np.where(usable, ranks.astype(np.float32), -1)  # type: ignore[assignment]
    rows = np.flatnonzero(ranks >= np.partition(ranks, -min(n_atoms, len(ranks)))[-min(n_atoms, len(ranks))])
    return padded(signals[rows[np.argsort(-ranks[rows], kind="stable")[:n_atoms]]], (n_atoms,))


@jax.jit
def _fill_and_normalise(key: PRNGKeyArray, drawn: Array) -> Array:
    return normalise_or(drawn, normalise(jax.random.normal(jax.random.split(key)[1], drawn.shape, drawn.dtype))[0])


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
    return cast(atoms / np.linalg.norm(atoms, axis=1, keepdims=True), float)
