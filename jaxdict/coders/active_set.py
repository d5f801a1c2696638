"""Least squares over a set of real atoms whose coefficients keep their signs (Lawson and Hanson)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..linalg import argmax, take
from .selection import widen


class ActiveSet(NamedTuple):
    """Each signal's atoms sit in slots. A free slot has sign 0, and is zero everywhere else."""

    indices: Int[Array, "n slots"]
    signs: Float[Array, "n slots"]
    values: Float[Array, "n slots"]
    inverse: Float[Array, "n slots slots"]  # Of the chosen atoms' Gram matrix.

    @staticmethod
    def empty(like: Float[Array, " n"]) -> "ActiveSet":
        zeros = jnp.zeros_like(like)[:, None]
        return ActiveSet(zeros.astype(jnp.int32), zeros, zeros, zeros[:, None])

    def widened(self, slots: int) -> "ActiveSet":
        return ActiveSet(*(widen(leaf, slots, 1, 2) for leaf in self))

    def full(self) -> Bool[Array, " n"]:
        return jnp.abs(self.signs).min(-1) > 0

    def solve(self, right: Float[Array, "n slots"]) -> Float[Array, "n slots"]:
        return (self.inverse * right[:, None]).sum(-1)

    def admit(self, atoms: Array, signs: Array, nearest: Array, pivots: Array) -> tuple["ActiveSet", Array]:
        """Adds an atom where `signs` is not 0, given its nearest combination and squared distance.

        Also returns the coefficients of the unit direction that the span gains.
        """
        entering = (signs != 0)[:, None]
        slot = _one_hot(argmax(1 - jnp.abs(self.signs)), self.signs) & entering
        gained = jnp.where(entering, (slot - nearest) * lax.rsqrt(pivots)[:, None], 0)
        indices = jnp.where(slot, atoms[:, None], self.indices)
        inverse = self.inverse + gained[:, :, None] * gained[:, None]
        return ActiveSet(indices, jnp.where(slot, signs[:, None], self.signs), self.values, inverse), gained

    def advance(self, direction: Array) -> tuple["ActiveSet", Array, Bool[Array, " n"]]:
        """Moves by `direction`, or until a coefficient reaches zero, and then drops that atom.

        Also returns the coefficients of the unit direction that the span loses, and who dropped one.
        """
        shrinking = direction * self.signs < 0
        reach = jnp.where(shrinking, jnp.maximum(-self.values / direction, 0), jnp.inf)
        blocking = argmax(-reach)
        step = take(reach, blocking)
        blocked = step <= 1
        slot = _one_hot(blocking, self.signs) & blocked[:, None]
        column = jnp.take_along_axis(self.inverse, blocking[:, None, None], axis=1)[:, 0]
        lost = jnp.where(blocked[:, None], column * lax.rsqrt(take(column, blocking))[:, None], 0)
        inverse = self.inverse - lost[:, :, None] * lost[:, None]
        kept = ActiveSet(
            self.indices,
            jnp.where(slot, 0, self.signs),
            jnp.where(slot, 0, self.values + jnp.minimum(step, 1)[:, None] * direction),
            jnp.where(slot[:, :, None] | slot[:, None], 0, inverse),
        )
        return kept, lost, blocked


def _one_hot(slots: Int[Array, " n"], like: Array) -> Bool[Array, "n slots"]:
    return jnp.arange(like.shape[1])[None] == slots[:, None]
