"""Starting atoms for every class at once, from the principal directions of its signals."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.linalg import einsum, matmul, normalise, normalise_or, times
from .fisher import Classes

_ITERATIONS = 6


def class_pca(key: PRNGKeyArray, signals: Float[Array, "n features"], classes: Classes) -> tuple[Array, Array]:
    """Unit atoms, class after class, and the signals' codes over their own class's principal ones.

    Subspace iteration needs no features × features matrix. Where a class has fewer directions than
    atoms, the spare atoms are signals of that class.
    """
    count, features = signals.shape
    n_classes = classes.members.shape[1]
    size = classes.atoms_per_class
    rank = min(size, features)
    own = jnp.repeat(classes.members, rank, axis=1)
    random = normalise(jax.random.normal(key, (n_classes, size, features), signals.dtype))[0]

    def scores(bases: Array) -> Array:
        return own * matmul(signals, bases.reshape(-1, features).T)

    def iterate(_: int, bases: Array) -> Array:
        grown = classes.product(scores(bases), signals).reshape(bases.shape)
        return lax.map(jnp.linalg.qr, grown.mT)[0].mT  # Not as a batch: see `inverse_factor`.

    bases = lax.fori_loop(0, _ITERATIONS, iterate, random[:, :rank])
    blocks = scores(bases).reshape(count, n_classes, rank)
    covariances = classes.shards.sum(einsum("nci,ncj->cij", blocks, blocks))
    spectrum, rotation = lax.map(jnp.linalg.eigh, -covariances)  # Negated, so that the largest come first.
    significant = spectrum < 1e-5 * spectrum[:, :1]
    principal = jnp.pad(times(matmul(rotation.mT, bases), significant[:, :, None]), ((0, 0), (0, size - rank), (0, 0)))
    # Rounding decides an eigenvector's sign, and that would differ with padding and across devices.
    principal = jnp.where((principal * random).sum(2, keepdims=True) < 0, -principal, principal)

    # Spare atom `i` of a class is its `i`th signal, starting over when they run out.
    members = classes.members.astype(jnp.int32)
    shards = classes.shards
    earlier = jnp.arange(shards.count, dtype=jnp.int32)[:, None] < shards.index
    before = jnp.where(earlier, shards.stack(members.sum(0)), 0).sum(0, dtype=jnp.int32)
    turns = jnp.arange(size, dtype=jnp.int32)[None] % jnp.maximum(classes.counts.astype(jnp.int32), 1)[:, None]
    places = before[None] + members.cumsum(0, dtype=jnp.int32) - 1
    picks = times(classes.own, (places[:, :, None] == turns[None]).reshape(count, -1))
    drawn = classes.product(picks, signals).reshape(principal.shape)
    atoms = normalise_or(principal, normalise_or(drawn, random))
    return atoms.reshape(-1, features), classes.own * matmul(signals, principal.reshape(-1, features).T)
