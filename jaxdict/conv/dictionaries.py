"""Convolutional dictionaries to start from, and the distinct atoms of a learned one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Int, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_setting, as_shape, require_instance, working_dtype
from .._core.linalg import abs_squared, binary_scale, normalise, normalise_or, over, zero_missing
from .._runtime.host import finished
from .._runtime.indexing import gather
from .._runtime.sharding import Layout, Shards
from ..learners.batch import layout_of
from .batch import SlidingBatch, checked_batch
from .codes import Codes
from .fourier import shifted_products
from .geometry import Geometry, own_positions
from .screening import without_fill_values
from .windows import loudest_windows, shifted_cosines, windows_at

_TRIES = 6  # Windows that are drawn for each atom, of which the best is kept.
_EMPTY = 0.001
_LEAST_PART = 0.2  # Of an atom's energy. In a smaller part of it, any waveform may be found by chance.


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
    pool_key, choice_key, fill_key = jax.random.split(key, 3)
    draw = functools.partial(_loud_windows, count=max(8 * n_atoms, 64))
    scores, windows = layout.map(draw, (False, True), False)(pool_key, batch)
    rows, norms = normalise(geometry.flatten(windows, geometry.support))
    windows = geometry.arrange(rows, geometry.support)

    def choose(distances: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        """`distances` are from each window to the nearest atom so far."""
        draws = distances / jax.random.exponential(key, distances.shape, distances.dtype)
        drawn = lax.top_k(draws, min(_TRIES, len(rows)))[1]
        options = jnp.minimum(distances[None], 1 - shifted_cosines(gather(windows, drawn), windows, False) ** 2)
        best = options.sum(1).argmin()
        return options[best], jnp.where(distances[drawn[best]] > 1e-4, rows[drawn[best]], 0)

    usable = (scores > 0) & (norms > 0)
    _, chosen = lax.scan(choose, usable.astype(scores.dtype), jax.random.split(choice_key, n_atoms))
    atoms = normalise_or(chosen, normalise(jax.random.normal(fill_key, chosen.shape, chosen.dtype))[0])
    return atoms.reshape(n_atoms, *geometry.support)


def _loud_windows(shards: Shards, key: PRNGKeyArray, batch: SlidingBatch, count: int) -> tuple[Array, Array]:
    """A draw without replacement, by squared energy, and each window's score in it."""
    geometry = batch.geometry
    support = geometry.along_sliding(geometry.support)
    signals = batch.signals.astype(working_dtype(batch.signals))
    signals = zero_missing(signals, without_fill_values(signals, batch.mask) & jnp.isfinite(signals))
    signals = geometry.arrange(over(signals, binary_scale(shards.max(jnp.abs(signals).max()))), geometry.size)
    allowed = own_positions(batch.used, geometry.along_sliding(geometry.positions))
    energies, places = loudest_windows(signals, allowed, support)
    waits = jax.random.exponential(key, (shards.count * len(energies),), energies.dtype)
    scores = energies**2 / shards.own_rows(waits)
    return shards.best(scores, lambda best: windows_at(signals, places[best], support), count)


def distinct_atoms(D: Data, codes: Codes, max_cosine: float = 0.9) -> Int[np.ndarray, " kept"]:
    """Picks one atom for each waveform. Call it outside `jit`.

    Given more atoms than there are waveforms, learning makes variants: the same waveform in another window, or along
    with its usual neighbour. They lower the error, but share out that waveform's events. This goes through the atoms
    from the most used down, and leaves out the unused ones, and each that holds a kept one or is held in it.

    Args:
        D: The dictionary, `(atoms, *support)`.
        codes: Some signals' codes over it.
        max_cosine: An atom holds another if, at some shift, its part under that one has a higher cosine with it.

    Returns:
        The numbers of the atoms to keep. Learn on from `D[kept]` for a few steps, so that they settle.

    Examples:
        >>> D = np.array([[1, -1, 0, 0], [0, 0, 1, -1], [1, 1, 1, 1]])
        >>> codes = jd.conv.Codes(jnp.array([[1, 0], [1, 1], [0, 1]]), jnp.int32(0))
        >>> jd.conv.distinct_atoms(D, codes).tolist()
        [1, 2]
    """
    require_instance("codes", codes, Codes, "the result of jd.conv.encode")
    atoms, geometry = codes._checked_dictionary(D)
    limit = float(as_setting("max_cosine", max_cosine, positive=True, at_most=1))
    signed = np.iscomplexobj(codes.values) or bool(np.any(np.asarray(codes.values) < 0))
    alike = np.asarray(_containment(geometry, atoms, signed)) > limit
    uses = np.asarray(codes.usage())
    kept: list[int] = []
    for atom in np.argsort(-uses, kind="stable"):
        if uses[atom] and not (alike[atom, kept] | alike[kept, atom]).any():
            kept.append(atom)
    return np.sort(np.array(kept, int))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _containment(geometry: Geometry, atoms: Array, signed: bool) -> Array:
    """The highest cosine of a part of each atom with the whole of each other."""
    atoms = geometry.arrange(normalise(atoms.astype(working_dtype(atoms)).reshape(len(atoms), -1))[0], geometry.support)
    products = shifted_products(atoms, atoms)
    energies = abs_squared(atoms).sum(1, keepdims=True)
    extents = jnp.ones_like(energies, bool)  # Without the empty ends of each support.
    for axis in range(2, atoms.ndim):
        profile = energies.sum([other for other in range(2, atoms.ndim) if other != axis], keepdims=True)
        extents &= (lax.cumsum(profile, axis) > _EMPTY) & (lax.cumsum(profile, axis, reverse=True) > _EMPTY)
    parts = shifted_products(energies, extents.astype(energies.dtype))
    cosines = (jnp.abs(products) if signed else products.real) / jnp.sqrt(jnp.maximum(parts, _LEAST_PART))
    return cosines.reshape(len(atoms), len(atoms), -1).max(2)
