"""Replaces atoms that do no work."""

import functools

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..checks import as_setting
from ..chunks import anywhere
from ..codes import combine, count_uses, scatter
from ..linalg import abs_squared, adjoint, epsilon, highest_cosines, matmul, normalise, squared_norm
from ..updates.base import CodedBatch, UpdateRule

_ONLINE_PATIENCE = 20  # Signals per atom that may pass an atom by, under an online rule.


class Upkeep(eqx.Module):
    """Replaces unused and duplicate atoms with distinct, badly represented signals.

    An atom is unused when no code has held it over as many signals as there are atoms, or 20 times
    as many under an online rule. While every signal is represented exactly, nothing is replaced.

    Args:
        max_cosine: Of two atoms whose |cosine| passes this, the less used one is replaced.
        split: Also move the least useful atom beside the most overworked one, when that should lower
            the error. This escapes the common trap where one atom stands for two. It applies to
            `MOD` and `KSVD` with a coder that bounds the support.
    """

    max_cosine: Float[Array, ""]
    split: bool = eqx.field(static=True)

    def __init__(self, max_cosine: ArrayLike = 0.99, split: bool = True) -> None:
        self.split = bool(split)
        self.max_cosine = as_setting("max_cosine", max_cosine, positive=True, at_most=1.0)

    def apply(
        self, rule: UpdateRule, old: Array, new: Array, idle: Int[Array, " atoms"], batch: CodedBatch
    ) -> tuple[Inexact[Array, "atoms features"], Int[Array, " atoms"], Bool[Array, " atoms"]]:
        """Tends `new`, the update of `old`. Returns it, the idle counts, and which atoms were replaced."""
        usage, patience = batch.shards.sum(count_uses(batch.codes)), len(new) * (_ONLINE_PATIENCE if rule.online else 1)
        idle = jnp.where(usage > 0, 0, jnp.minimum(idle + batch.count, patience))
        cosines = highest_cosines(lax.stop_gradient(new), usage)
        worn = (idle >= patience) | (cosines > self.max_cosine)
        replace = functools.partial(self._replace, rule, old, new, worn, batch)
        new, replaced = lax.cond(anywhere(worn), replace, lambda: (new, jnp.zeros_like(worn)))
        if self.split and not rule.online and batch.codes.indices is not None:
            twin, moves = self._split(old, new, cosines, batch)
            moves &= ~worn.any()
            new, replaced = jnp.where(moves[:, None], twin[None], new), replaced | moves
        return new, jnp.where(replaced, 0, idle), replaced

    def _replace(self, rule: UpdateRule, old: Array, new: Array, worn: Array, batch: CodedBatch) -> tuple[Array, Array]:
        codes, residuals = batch.codes, batch.residuals

        def signals(rows: Array) -> Array:  # Missing entries are filled from the code.
            return residuals[rows] + combine(
                codes.values[rows], None if codes.indices is None else codes.indices[rows], old
            )

        errors, worst = batch.shards.best(squared_norm(residuals), signals, max(256, len(new) // 8))
        candidates, norms = normalise(rule.constrain(worst))

        like_an_atom = jnp.abs(matmul(candidates, adjoint(new))) > self.max_cosine
        usable = (norms > 0) & (errors > (64 * epsilon(errors) * norms) ** 2)
        usable &= ~(like_an_atom & ~worn[None]).any(1) & (highest_cosines(candidates, errors) <= self.max_cosine)
        turn = jnp.cumsum(worn) - 1
        replaced = worn & (turn < usable.sum())
        chosen = jnp.nonzero(usable, size=len(usable))[0][jnp.clip(turn, 0, len(usable) - 1)]
        return jnp.where(replaced[:, None], candidates[chosen], new), replaced

    def _split(self, old: Array, new: Array, cosines: Array, batch: CodedBatch) -> tuple[Array, Array]:
        values, indices, residuals = batch.codes.values, batch.codes.indices, batch.residuals
        assert indices is not None
        errors = squared_norm(residuals)

        def by_atom(amounts: Array) -> Array:
            return batch.shards.sum(scatter(jnp.where(values != 0, amounts, 0).ravel(), jnp.ravel(indices), len(new)))

        # Without an atom, its users would lose what its nearest neighbour cannot stand in for.
        worth = by_atom(abs_squared(values)) * (1 - cosines**2)
        weakest, busiest = worth.argmin(), by_atom(errors[:, None]).argmax()
        shares = jnp.where(indices == busiest, values, 0).sum(1)
        _, (worst, share) = batch.shards.best(
            jnp.where(shares != 0, errors, -1), lambda rows: (residuals[rows], shares[rows]), 1
        )

        # With a second atom, the busiest one's users would gain their residuals' leading component.
        def along(direction: Array) -> Array:
            return jnp.where(shares != 0, matmul(residuals, normalise(direction)[0].conj()), 0)

        components = along(worst[0])
        for _ in range(2):
            components = along(batch.shards.sum(matmul(components.conj(), residuals)))

        twin = normalise(worst[0] + share[0] * old[busiest])[0]
        distinct = jnp.abs(matmul(new, twin.conj())).max() <= self.max_cosine
        pays = (
            (batch.shards.sum(squared_norm(components)) > worth[weakest])
            & (weakest != busiest)
            & (batch.count >= len(new))
        )
        return twin, (jnp.arange(len(new)) == weakest) & pays & distinct
