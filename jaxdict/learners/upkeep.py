"""Replaces unused and duplicate atoms."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.checks import as_setting
from .._core.codes import coefficients_of, combine
from .._core.linalg import (
    abs_squared,
    adjoint,
    cosines,
    divide_or_zero,
    epsilon,
    highest_cosines,
    matmul,
    normalise,
    squared_norm,
)
from .._runtime.chunks import anywhere
from .._runtime.indexing import gather
from ..updates.base import CodedBatch
from .splitting import propose_split

_TRIED = 16  # Candidates whose gain on the other signals is measured.
_OWN_SHARE = 0.1  # An atom that fits only the signal that it was made from is worth little.


class AtomUsage(NamedTuple):
    """How the atoms have been used, and what the coder allows. Sizes are in the units of a `CodedBatch`."""

    unused: Bool[Array, " atoms"]
    uses: Int[Array, " atoms"]  # In this batch.
    energies: Float[Array, " atoms"]  # The sum of squared coefficients that each has in a usual batch.
    may_split: Bool[Array, ""] | None  # Enough signals have passed to judge by. None if the method never splits.
    noise_floor: Float[Array, ""]
    support_limit: int | None


class Upkeep(eqx.Module):
    """Replaces unused and duplicate atoms with distinct, badly represented signals, when that pays.

    It pays when the new atom should lower the error by more than the loss of the old one would raise
    it, going by its use in earlier batches too. An atom is unused when no code has held it over 8
    signals for each atom, or 20 under an online rule. Signals that the coder takes for noise never become atoms.

    Args:
        max_cosine: Of two atoms whose |cosine| passes this, the less used one is a duplicate. While no
            coefficient is negative, opposite atoms are not duplicates.
        split: Also move the least useful atom beside the most overworked one, when that should lower
            the error. This escapes the common trap where one atom stands for two. It applies to
            `MOD` and `KSVD`, with a coder that does not shrink its codes.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.KSVD(), jd.Upkeep(max_cosine=0.95))
        >>> X = np.repeat(np.eye(3), 10, axis=0)
        >>> state, history = jd.fit(learner, learner.init(np.eye(3)[[0, 0, 1]]), X, key=jax.random.key(0), steps=3)
        >>> history.replaced.tolist()
        [1, 0, 0]

    References:
        [Aharon et al. 2006](references.md#learning).
    """

    max_cosine: Float[Array, ""]
    split: bool = eqx.field(static=True)

    def __init__(self, max_cosine: ArrayLike = 0.99, split: bool = True) -> None:
        self.split = bool(split)
        self.max_cosine = as_setting("max_cosine", max_cosine, positive=True, at_most=1.0)

    def _apply(
        self, old: Array, new: Array, usage: AtomUsage, batch: CodedBatch
    ) -> tuple[Inexact[Array, "atoms features"], Bool[Array, " atoms"]]:
        """Replaces the unused and duplicate atoms of the updated dictionary `new`, and says which.

        The batch was coded over `old`.
        """
        values = batch.codes.values
        frozen = batch.constraint.frozen(len(new))
        signed = jnp.iscomplexobj(values) or batch.shards.min(lax.stop_gradient(values).min()) < 0
        max_cosine = self.max_cosine.astype(usage.energies.dtype)
        nearest = highest_cosines(lax.stop_gradient(new), jnp.where(frozen, jnp.inf, usage.energies), signed)
        # Without an atom, the error would rise by the part of its energy that its nearest neighbour cannot take over.
        removal_costs = jnp.where(frozen, jnp.inf, lax.stop_gradient(usage.energies) * (1 - nearest**2))
        redundant = (usage.unused | (nearest > max_cosine)) & ~frozen & (batch.count > 0)
        replace = functools.partial(_replace, old, new, redundant, removal_costs, max_cosine, signed, usage, batch)
        new, replaced = lax.cond(anywhere(redundant), replace, lambda: (new, jnp.zeros_like(redundant)))
        if self.split and usage.may_split is not None:
            twin, moves = propose_split(old, new, removal_costs, usage.uses, max_cosine, batch)
            moves &= usage.may_split & ~replaced.any()
            new = jnp.where(moves[:, None], twin[None], new)
            replaced = replaced | moves
        return new, replaced


def _replace(
    old: Array,
    new: Array,
    redundant: Array,
    removal_costs: Array,
    max_cosine: Array,
    signed: Array | bool,
    usage: AtomUsage,
    batch: CodedBatch,
) -> tuple[Array, Array]:
    codes = batch.codes
    residuals = batch.residuals

    def signals(rows: Array) -> Array:  # Missing entries are filled from the code.
        indices = None if codes.indices is None else gather(codes.indices, rows)
        return gather(residuals, rows) + combine(gather(codes.values, rows), indices, old)

    errors, worst = batch.shards.best(squared_norm(residuals), signals, max(256, len(new) // 8))
    candidates, norms = normalise(batch.constraint.project(worst))
    like_an_atom = cosines(candidates, new, signed) > max_cosine
    usable = (norms > usage.noise_floor) & (errors > (64 * epsilon(errors) * norms) ** 2)
    usable &= ~(like_an_atom & ~(redundant & (removal_costs == 0))[None]).any(1)
    usable &= highest_cosines(candidates, errors, signed) <= max_cosine

    errors, rows = lax.top_k(jnp.where(usable, errors, -1), min(len(errors), max(len(new), _TRIED)))
    tried = lax.stop_gradient(candidates[rows[:_TRIED]])
    gains = _OWN_SHARE * errors + jnp.pad(_gains(tried, old, signed, usage, batch), (0, len(rows) - len(tried)))
    gains, order = lax.top_k(jnp.where(errors > 0, lax.stop_gradient(gains), -1), min(len(rows), len(new)))
    # The best candidate goes to the least useful atom, and so on while it pays.
    negated_costs, atoms = lax.top_k(jnp.where(redundant, -removal_costs, -jnp.inf), len(gains))
    mean_error = divide_or_zero(batch.shards.sum(squared_norm(residuals).sum()), batch.count)
    pays = gains > mean_error / 4 - negated_costs  # A gain the size of an ordinary error would only fit noise.
    sources = jnp.full_like(rows, -1, shape=len(new)).at[atoms].set(jnp.where(pays, rows[order], -1))
    replaced = sources >= 0
    return jnp.where(replaced[:, None], gather(candidates, sources.clip(0)), new), replaced


def _gains(candidates: Array, atoms: Array, signed: Array | bool, usage: AtomUsage, batch: CodedBatch) -> Array:
    """How far each candidate would lower the squared error, without the one signal that gains most.

    A signal may take it in place of the atom that is nearest to it, or as one more if its code has room.
    """
    nearest = cosines(candidates, atoms, signed).argmax(1)
    coefficients = coefficients_of(batch.codes, nearest)
    limit = usage.support_limit
    has_room = True if limit is None else batch.codes.nonzeros()[:, None] < min(limit, *atoms.shape)

    def explained(correlations: Array) -> Array:
        return jnp.where(signed | (correlations.real > 0), abs_squared(correlations), 0)

    with_candidates = matmul(batch.residuals, adjoint(candidates))
    with_nearest = matmul(batch.residuals, adjoint(atoms[nearest]))
    overlaps = (atoms[nearest] * candidates.conj()).sum(1)
    by_swapping = explained(with_candidates + coefficients * overlaps[None]) - explained(with_nearest + coefficients)
    by_adding = explained(with_candidates) - usage.noise_floor**2
    gains = jnp.maximum(jnp.where(coefficients != 0, by_swapping, 0), jnp.where(has_room, by_adding, 0))
    gains = jnp.maximum(gains, 0)
    return batch.shards.sum(gains.sum(0)) - batch.shards.max(gains.max(0))
