"""Penalised least squares by proximal descent, to a certified duality gap. It serves every penalty."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from ..chunks import anywhere
from ..linalg import abs_squared, divide_or_zero, epsilon, squared_norm
from ..proximal import Descent, gram_bound, shrink
from .problem import Problem

_STEPS_PER_CHECK = 20


class Penalty(NamedTuple):
    """`Σ_groups l1 |v_group| + ½ Σ l2 |v|²`, on the coefficients of a `Problem`."""

    l1: Float[Array, "n atoms"]  # The same throughout a group.
    l2: Float[Array, "#n atoms"]
    positive: bool
    magnitudes: Callable[[Array], Array] | None  # The norm of each entry's group; None if each is alone.
    total: Callable[[Array], Array]  # Sums over each separate problem, keeping the axes.

    def pull(self, correlations: Array) -> Array:
        """The size of the part of the correlations that the penalty has to hold back."""
        allowed = jnp.maximum(correlations, 0) if self.positive else correlations
        return jnp.abs(allowed) if self.magnitudes is None else self.magnitudes(allowed)

    def cost(self, values: Array) -> Array:
        """The l1 term, as a share for each entry."""
        size = (
            jnp.abs(values) if self.magnitudes is None else divide_or_zero(abs_squared(values), self.magnitudes(values))
        )
        return jnp.where(values == 0, 0, self.l1 * size)

    def proximal(self, values: Array, step: Array) -> Array:
        values = jnp.maximum(values, 0) if self.positive else values
        magnitudes = None if self.magnitudes is None else self.magnitudes(values)
        return shrink(values, step * self.l1, magnitudes) / (1 + step * self.l2)


def certify(problem: Problem, penalty: Penalty, values: Array, tolerance: Array) -> tuple[Bool[Array, "#n 1"], Array]:
    """Whether the duality gap is within `tolerance` times the objective, or is only rounding; and that objective.

    The dual point is the residual, shrunk until it is feasible. The gap is written so that nothing
    of the size of the signal's energy cancels in it.
    """
    total = penalty.total
    residuals = problem.signals - problem.synthesise(values)
    correlations = problem.correlate(residuals) - penalty.l2 * values
    misfit = total(abs_squared(residuals)) + total(penalty.l2 * abs_squared(values))
    cost, lengths = total(penalty.cost(values)), jnp.abs(values).sum(1, keepdims=True)
    noise = 2 * epsilon(values) * (jnp.sqrt(squared_norm(problem.signals))[:, None] + lengths)
    pull = penalty.pull(correlations) - penalty.pull(jnp.broadcast_to(noise, values.shape))
    shrinkage = jnp.where(pull > penalty.l1, 1 - penalty.l1 / pull, 0).max(1, keepdims=True)
    shrinkage = shrinkage if len(shrinkage) == len(cost) else shrinkage.max(0, keepdims=True)
    gap = shrinkage**2 * misfit / 2 + cost - (1 - shrinkage) * total((values * correlations.conj()).real)
    objective = misfit / 2 + cost
    return gap <= tolerance * objective + total(noise * lengths), objective


def descend(
    problem: Problem,
    penalty: Penalty,
    start: Inexact[Array, "n atoms"],
    tolerance: Array,
    max_steps: int,
) -> tuple[Inexact[Array, "n atoms"], Bool[Array, " n"]]:
    """The values, and which met the tolerance."""
    done, objective = certify(problem, penalty, start, tolerance)

    def improve() -> tuple[Array, Array]:
        step = 1 / gram_bound(problem.unit)  # A mask can only lower the curvature.
        step = step if problem.stretch is None else divide_or_zero(step, problem.stretch**2)

        def proximal_step(values: Array) -> Array:
            return penalty.proximal(
                values + step * problem.correlate(problem.signals - problem.synthesise(values)), step
            )

        def advance(carry: tuple[int, Descent, Array]) -> tuple[int, Descent, Array]:
            steps, state, done = carry
            moved = state.advance(proximal_step, penalty.total, min(_STEPS_PER_CHECK, max_steps))
            # A finished signal keeps its code, which so does not depend on its neighbours.
            moved = moved._replace(values=jnp.where(done, state.values, moved.values))
            return steps + _STEPS_PER_CHECK, moved, done | certify(problem, penalty, moved.values, tolerance)[0]

        useful = done | (objective <= penalty.total(abs_squared(problem.signals)) / 2)
        first = Descent.start(jnp.where(useful, start, 0), penalty.total)
        _, last, finished = lax.while_loop(lambda c: (c[0] < max_steps) & ~c[2].all(), advance, (0, first, done))
        return last.values, finished

    values, finished = lax.cond(anywhere(~done), improve, lambda: (start, done))
    return values, jnp.broadcast_to(finished[:, 0], len(values))
