"""Replaces atoms that do no work."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..checks import as_setting
from ..codes import combine, scatter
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
        usage, patience = batch.codes.usage(), len(new) * (_ONLINE_PATIENCE if rule.online else 1)
        idle = jnp.where(usage > 0, 0, jnp.minimum(idle + batch.count, patience))
        cosines = highest_cosines(lax.stop_gradient(new), usage)
        worn = (idle >= patience) | (cosines > self.max_cosine)

        def otherwise() -> tuple[Array, Array]:
            if self.split and not rule.online and batch.codes.indices is not None:
                return self._split(old, new, cosines, batch)
            return new, jnp.zeros_like(worn)

        new, replaced = lax.cond(worn.any(), lambda: self._replace(rule, old, new, worn, batch), otherwise)
        return new, jnp.where(replaced, 0, idle), replaced

    def _replace(self, rule: UpdateRule, old: Array, new: Array, worn: Array, batch: CodedBatch) -> tuple[Array, Array]:
        errors = squared_norm(lax.stop_gradient(batch.residuals))
        errors, rows = lax.top_k(errors, min(len(errors), max(256, len(new) // 8)))
        codes = batch.codes
        # Missing entries are filled from the code.
        fits = combine(codes.values[rows], None if codes.indices is None else codes.indices[rows], old)
        candidates, norms = normalise(rule.constrain(fits + batch.residuals[rows]))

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
            return scatter(jnp.where(values != 0, amounts, 0).ravel(), jnp.ravel(indices), len(new))

        # Without an atom, its users would lose what its nearest neighbour cannot stand in for.
        worth = by_atom(abs_squared(values)) * (1 - cosines**2)
        weakest, busiest = worth.argmin(), by_atom(errors[:, None]).argmax()
        shares = jnp.where(indices == busiest, values, 0).sum(1)
        worst = jnp.where(shares != 0, errors, -1).argmax()

        # With a second atom, the busiest one's users would gain their residuals' leading component.
        def along(direction: Array) -> Array:
            return jnp.where(shares != 0, matmul(residuals, normalise(direction)[0].conj()), 0)

        components = along(residuals[worst])
        for _ in range(2):
            components = along(matmul(components.conj(), residuals))

        twin = normalise(residuals[worst] + shares[worst] * old[busiest])[0]
        distinct = jnp.abs(matmul(new, twin.conj())).max() <= self.max_cosine
        pays = (squared_norm(components) > worth[weakest]) & (weakest != busiest) & (batch.count >= len(new))
        replaced = (jnp.arange(len(new)) == weakest) & pays & distinct
        return jnp.where(replaced[:, None], twin[None], new), replaced
