"""Duality gaps and optimality conditions, which bound how far a penalised code is from the optimum."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.linalg import abs_squared, epsilon, norm, squared_norm, times
from ..._runtime.chunks import anywhere
from ..least_squares.rounding import MAX_GROWTH, correlation_error
from ..problem import Problem
from .penalty import Penalty

_MAX_CONDITION = 32  # In float32, how far the support may magnify the correlations' rounding error.


def duality_gap(
    problem: Problem, penalty: Penalty, values: Array, residuals: Array, duals: Array, noise: Array
) -> tuple[Float[Array, "#n 1"], Float[Array, "#n 1"]]:
    """The gap and the objective of each separate problem.

    The dual point is `duals`, shrunk until its correlations are within `noise` of being feasible. The
    gap is written so that nothing of the size of the signal's energy cancels in it.
    """
    total = penalty.total
    correlations = problem.correlate(duals) - times(values, penalty.l2)
    l1_term = total(penalty.l1_terms(values))
    l2_term = total(penalty.l2_terms(values))
    dual_norms = penalty.dual_norms(correlations) - penalty.dual_norms(jnp.broadcast_to(noise, values.shape))
    feasible_share = jnp.where(dual_norms > penalty.l1, penalty.l1 / dual_norms, 1)
    feasible_share = feasible_share.min((0, 1) if penalty.joint else 1, keepdims=True)
    distance = total(abs_squared(residuals - times(duals, feasible_share))) / 2 + (1 - feasible_share) ** 2 * l2_term
    gap = distance + l1_term - feasible_share * total((values * correlations.conj()).real)
    return gap, total(abs_squared(residuals)) / 2 + l1_term + l2_term


def certify(
    problem: Problem, penalty: Penalty, values: Array, condition: Array, tolerance: Array, data_eps: float
) -> Bool[Array, " n"]:
    """Whether the residual shows a real lasso's code to be optimal. native/src/active_set.h has the same rules.

    The gap does that if the residual's rounding error is far below every penalty. Otherwise the support must be well
    conditioned, and the weakly penalised atoms outside it must meet their optimality conditions with room to spare.
    `condition` is how far errors of 1 in the support's correlations can move the fit. `data_eps` is the precision of
    the caller's data, which may be narrower than `problem`.
    """
    residuals = problem.residuals(values)
    l1_norms = jnp.abs(values).sum(1)
    eps = epsilon(values)
    signal_norms = norm(problem.signals)
    noise = correlation_error(signal_norms, l1_norms)[:, None]
    gap, objective = duality_gap(problem, penalty, values, residuals, residuals, noise)
    gap_is_closed = (gap <= tolerance * objective + noise * l1_norms[:, None])[:, 0]
    has_weak = eps**0.5 * jnp.where(problem.inverse_norms > 0, penalty.l1, jnp.inf).min(1) < noise[:, 0]

    def by_conditions() -> Array:
        error = noise[:, 0] * condition
        accurate = (error**2 <= tolerance * squared_norm(residuals)) | (error <= MAX_GROWTH * data_eps * signal_norms)
        accurate &= condition**2 * eps <= _MAX_CONDITION**2 * float(jnp.finfo(jnp.float32).eps)
        correlations = problem.correlate(residuals) - values * penalty.l2
        on_support = jnp.abs(correlations - jnp.sign(values) * penalty.l1) <= noise
        excess = (correlations if penalty.positive else jnp.abs(correlations)) - penalty.l1
        off_support = excess <= jnp.where(eps**0.5 * penalty.l1 < noise, -error[:, None], noise)
        conditions_hold = jnp.where(values != 0, on_support, off_support | (problem.inverse_norms == 0)).all(1)
        return jnp.where(has_weak, accurate & conditions_hold, gap_is_closed)

    return lax.cond(anywhere(has_weak), by_conditions, lambda: gap_is_closed)
