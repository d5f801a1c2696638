"""Accelerated proximal gradient descent, for the lasso and for Fisher-regularised codes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .linalg import abs_squared, divide_or_zero, matmul, normalise, sqrt_or_zero


def shrink(values: Array, thresholds: Array, magnitudes: Array | None = None) -> Array:
    """Soft thresholding: lowers each magnitude by its threshold, but not past zero.

    `magnitudes` are those of the groups that the values belong to; by default each is on its own.
    """
    if magnitudes is None:
        if not jnp.iscomplexobj(values):
            return values - jnp.clip(values, -thresholds, thresholds)
        magnitudes = sqrt_or_zero(abs_squared(values))
    return values * divide_or_zero(jnp.maximum(magnitudes - thresholds, 0), magnitudes)


def largest_eigenvalue(matrix: Inexact[Array, "n n"]) -> Float[Array, ""]:
    """An upper bound for a positive semi-definite matrix: its Schatten 64-norm, found by squaring."""

    def square(power: Array, _: None) -> tuple[Array, Array]:
        unit, norm = normalise(power.ravel())
        return matmul(unit.reshape(matrix.shape), unit.reshape(matrix.shape)), norm

    norms = lax.scan(square, matrix, length=6)[1]
    return jnp.prod(jnp.where(norms > 0, norms, 1) ** 0.5 ** jnp.arange(6, dtype=norms.dtype))


class Descent(NamedTuple):
    """FISTA (Beck and Teboulle 2009), restarted whenever momentum points uphill."""

    values: Inexact[Array, "n atoms"]
    lookahead: Inexact[Array, "n atoms"]
    age: Float[Array, "#n 1"]  # Steps since the last restart.

    @staticmethod
    def start(values: Array, total: Callable[[Array], Array]) -> "Descent":
        return Descent(values, values, jnp.zeros_like(total(values.real)))

    def advance(
        self, proximal_step: Callable[[Array], Array], total: Callable[[Array], Array], steps: int
    ) -> "Descent":
        """`total` sums over each separate problem, keeping the axes."""

        def step(_: int, state: Descent) -> Descent:
            values = proximal_step(state.lookahead)
            change = values - state.values
            uphill = total(((state.lookahead - values) * change.conj()).real) > 0
            age = jnp.where(uphill, 0, state.age + 1)
            return Descent(values, values + age / (age + 3) * change, age)

        return lax.fori_loop(0, steps, step, self)
