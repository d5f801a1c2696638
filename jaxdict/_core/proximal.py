"""Accelerated proximal gradient descent, for the lasso and for Fisher-regularised codes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .linalg import abs_squared, adjoint, divide_or_zero, matmul, sqrt_or_zero, square_repeatedly, times


def soft_threshold(values: Array, thresholds: Array) -> Array:
    """Lowers each magnitude by its threshold, but not past zero."""
    if not jnp.iscomplexobj(values):
        return jnp.where(jnp.abs(values) <= thresholds, 0, values - jnp.sign(values) * thresholds)
    magnitudes = sqrt_or_zero(abs_squared(values))
    return times(values, divide_or_zero(jnp.maximum(magnitudes - thresholds, 0), magnitudes))


@jax.jit
def lipschitz_bound(rows: Inexact[Array, "n features"]) -> Float[Array, ""]:
    """An upper bound on the eigenvalues of the rows' Gram matrix: its Schatten 64-norm."""
    wide = rows if len(rows) < rows.shape[1] else adjoint(rows)
    norms = square_repeatedly(matmul(wide, adjoint(wide)), 6)[1]
    return jnp.prod(jnp.where(norms > 0, norms, 1) ** 0.5 ** jnp.arange(6, dtype=norms.dtype))


class FISTA(NamedTuple):
    """The state of FISTA (Beck and Teboulle 2009), with the gradient restart of O'Donoghue and Candès (2015)."""

    values: Inexact[Array, "n atoms"]
    extrapolated: Inexact[Array, "n atoms"]
    age: Float[Array, "#n 1"]  # Steps since the last restart.

    @staticmethod
    def start(values: Array, total: Callable[[Array], Array]) -> "FISTA":
        return FISTA(values, values, jnp.zeros_like(total(values.real)))

    def advance(self, proximal_step: Callable[[Array], Array], total: Callable[[Array], Array], steps: int) -> "FISTA":
        """`total` sums over each separate problem, keeping the axes."""

        def step(_: int, state: FISTA) -> FISTA:
            values = proximal_step(state.extrapolated)
            change = values - state.values
            uphill = total(((state.extrapolated - values) * change.conj()).real) > 0
            age = jnp.where(uphill, 0, state.age + 1)
            return FISTA(values, values + times(change, age / (age + 3)), age)

        return lax.fori_loop(0, steps, step, self)
