"""Least squares over a set of real atoms whose coefficients keep their signs (Lawson and Hanson).

Signals are on the last axis here, so that sums over a few slots vectorise across them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._core.linalg import widen
from ..._runtime.chunks import anywhere
from ..._runtime.dispatch import by_platform
from ..._runtime.indexing import gather


class ActiveSet(NamedTuple):
    """Each signal's atoms sit in slots. A free slot has sign 0 and value 0.

    A step is `refreshed`, then `admit`, then `newton_step`.
    """

    indices: Int[Array, "slots n"]
    signs: Float[Array, "slots n"]
    values: Float[Array, "slots n"]
    # The last step's rank-one update and downdate of `inverse`: the unit directions that the span gained and lost.
    gained: Float[Array, "slots n"]
    lost: Float[Array, "slots n"]
    inverse: Float[Array, "slots slots n"]  # Of the atoms' Gram matrix, before that step.

    @staticmethod
    def empty(like: Float[Array, " n"]) -> "ActiveSet":
        zeros = jnp.zeros_like(like)[None]
        return ActiveSet(zeros.astype(jnp.int32), zeros, zeros, zeros, zeros, zeros[None])

    def widened(self, slots: int) -> "ActiveSet":
        return ActiveSet(*(widen(leaf, slots, *range(leaf.ndim - 1)) for leaf in self))

    def full(self) -> Bool[Array, " n"]:
        return jnp.abs(self.signs).min(0) > 0

    def read(self, table: Float[Array, "rows atoms"], rows: Int[Array, " n"] | None = None) -> Float[Array, "slots n"]:
        """The entries at the slots' atoms, from each signal's own row or from the given one."""
        rows = jnp.arange(self.indices.shape[1], dtype=jnp.int32) % len(table) if rows is None else rows
        return gather(table.ravel(), rows[None] * table.shape[1] + self.indices)

    def solve(self, right: Float[Array, "slots n"]) -> Float[Array, "slots n"]:
        def add(first: Array, size: int, total: Array) -> Array:
            for row in range(size):
                total += _rows(self.inverse, first + row, 1)[0] * _rows(right, first + row, 1)
            return total

        def product(on_cpu: bool) -> Array:
            # On a CPU, XLA runs this loop several times faster than the same sum as a product or a reduction.
            return self._over_rows(add, jnp.zeros_like(right)) if on_cpu else (self.inverse * right[:, None]).sum(0)

        return by_platform(product)

    def refreshed(self) -> "ActiveSet":
        """Brings `inverse` up to date. Done any sooner, XLA would recompute the directions for each entry."""

        def update(first: Array | int, size: int, inverse: Array) -> Array:
            def outer(columns: Array) -> Array:
                return _rows(columns, first, size)[:, None] * columns[None]

            rows = (_rows(inverse, first, size) + outer(self.gained) - outer(self.lost)) * outer(jnp.abs(self.signs))
            return lax.dynamic_update_slice_in_dim(inverse, rows, first, 0, allow_negative_indices=False)

        def update_all(on_cpu: bool) -> Array:
            return self._over_rows(update, self.inverse) if on_cpu else update(0, len(self.signs), self.inverse)

        zeros = jnp.zeros_like(self.gained)
        return self._replace(inverse=by_platform(update_all), gained=zeros, lost=zeros)

    def _over_rows(self, visit: Callable[[Array, int, Array], Array], carry: Array) -> Array:
        """Calls `visit(first row, rows, carry)` for blocks of the rows of `inverse`, as far as any is in use."""
        slots = len(self.signs)
        size = max(size for size in range(1, 9) if slots % size == 0)
        ends = jnp.arange(1, slots + 1, dtype=self.signs.dtype)[:, None]
        extent = jnp.where((self.signs != 0) | (self.lost != 0), ends, 0).max().astype(jnp.int32)
        return lax.while_loop(
            lambda state: anywhere(state[0] < extent),
            lambda state: (state[0] + size, visit(state[0], size, state[1])),
            (jnp.int32(0), carry),
        )[1]

    def condition(self) -> Float[Array, " n"]:
        """About how far errors of 1 in the atoms' correlations move the fit: the root of the inverse's trace."""
        diagonal = jnp.diagonal(self.inverse).T + self.gained**2 - self.lost**2
        return 2 * jnp.sqrt(jnp.abs(diagonal * self.signs).sum(0))

    def admit(
        self, atoms: Array, signs: Array, nearest: Array, pivots: Array, values: Array | None = None
    ) -> "ActiveSet":
        """Adds an atom where `signs` is not 0, given its nearest combination and squared distance."""
        entering = (signs != 0)[None]
        slot = (_slot_numbers(self.signs) == _first(self.signs == 0)) & entering
        return self._replace(
            indices=jnp.where(slot, atoms[None], self.indices),
            signs=jnp.where(slot, signs[None], self.signs),
            values=self.values if values is None else jnp.where(slot, values[None], self.values),
            gained=jnp.where(entering, (slot.astype(nearest.dtype) - nearest) / jnp.sqrt(pivots)[None], 0),
        )

    def newton_step(self, gradient: Float[Array, "slots n"]) -> tuple["ActiveSet", Bool[Array, " n"]]:
        """Goes to the minimum, or until a coefficient reaches zero. Also returns which signals dropped an atom."""
        active, _, dropped = self.walk(-self.solve(gradient) - self.gained * (self.gained * gradient).sum(0)[None])
        return active, dropped

    def walk(self, direction: Float[Array, "slots n"]) -> tuple["ActiveSet", Array, Bool[Array, " n"]]:
        """The same, given the way to the minimum. It also returns the way that is left, without the dropped atom."""
        reach = jnp.where(direction * self.signs < 0, jnp.maximum(-self.values / direction, 0), jnp.inf)
        reach = lax.optimization_barrier(reach)  # As in `argmax`.
        step = jnp.minimum(reach.min(0), 1)[None]
        first = _first(reach <= step)
        dropped = first < len(reach)
        position = jnp.where(dropped, first, 0).astype(jnp.int32)

        def at_position(array: Array) -> Array:
            positions = position if array.ndim == 2 else position[None]
            return jnp.take_along_axis(array, positions, axis=0, mode="promise_in_bounds")

        column = at_position(self.inverse)[0] + self.gained * at_position(self.gained)
        pivots = at_position(column)
        inverse_root = jnp.where(dropped & (pivots > 0), lax.rsqrt(pivots), 0)
        lost = column * inverse_root
        left = (1 - step) * (direction - lost * (at_position(direction) * inverse_root))
        leaving = _slot_numbers(reach) == first
        values = jnp.where(leaving, 0, self.values + step * direction)
        active = self._replace(signs=jnp.where(leaving, 0, self.signs), values=values, lost=lost)
        return active, jnp.where(leaving, 0, left), dropped[0]


def _rows(array: Array, first: Array | int, size: int) -> Array:
    return lax.dynamic_slice_in_dim(array, first, size, allow_negative_indices=False)


def _slot_numbers(like: Array) -> Float[Array, "slots 1"]:
    return jnp.arange(len(like), dtype=jnp.float32)[:, None]


def _first(flags: Bool[Array, "slots n"]) -> Float[Array, "1 n"]:
    """The number of each signal's first flagged slot, or one past the last."""
    return jnp.where(flags, _slot_numbers(flags), len(flags)).min(0)[None]
