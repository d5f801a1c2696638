"""Finds the signals whose quick OMP fit rounding may have spoiled. native/src/omp.h has the same rules."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..chunks import anywhere
from ..linalg import epsilon, norm, sqrt_or_zero
from .accuracy import MAX_GROWTH, correlation_error, rounding_error
from .problem import Problem, at_slots
from .selection import GreedyFit


def check_fit(
    problem: Problem, fit: GreedyFit, limits: Float[Array, " n"], positive: bool
) -> tuple[Bool[Array, " n"], Bool[Array, " n"]]:
    """Whether each fit can be trusted, and whether its residual is within its limit."""
    sizes, norms, lengths = jnp.count_nonzero(fit.values, axis=1), norm(problem.signals), jnp.abs(fit.values).sum(1)
    eps, full = epsilon(norms), sizes == fit.values.shape[1]
    # The normal equations magnify the correlations' error by about this much.
    errors = correlation_error(norms, lengths) / jnp.sqrt(fit.least_pivots)
    # An atom so near the span has no usable distance, and yet may have been the best.
    near = None if fit.distances is None else fit.distances < 800 * eps

    def accurate(errors: Array, misfits: Array) -> Array:
        return errors <= jnp.maximum(4 * eps**0.5 * misfits, MAX_GROWTH * eps * norms)

    def by_true_residuals() -> tuple[Array, Array]:
        residuals = problem.residuals(fit.values, fit.indices)
        misfits, correlations = norm(residuals), problem.correlate(residuals)
        exact = misfits <= 4 * rounding_error(norms, lengths)
        ended = full | (misfits <= limits) | exact
        if positive:  # It also ends when every other atom points away from the residual.
            undecided = (correlations > -errors[:, None]) & (problem.inverse_norms > 0)
            ended |= jnp.count_nonzero(undecided, axis=1) == sizes
        # Cosines near 1 round to the same number, so the first choice may have been blind.
        cosines = jnp.abs(problem.correlate(problem.signals)) / norms[:, None]
        best = cosines.max(1, keepdims=True)
        blind = ~exact & (best[:, 0] > 0.999) & (jnp.count_nonzero(cosines > best - 16 * eps, axis=1) > 1)
        if near is not None:
            blind |= (near & (jnp.abs(correlations) > 32 * eps * norms[:, None])).any(1)
        gradients = norm(jnp.where(fit.values != 0, at_slots(correlations, fit.indices), 0))  # 0 at an exact fit.
        return ended & accurate(
            jnp.maximum(errors, gradients / jnp.sqrt(fit.least_pivots)), misfits
        ) & ~blind, misfits <= limits

    misfits = sqrt_or_zero(fit.misfits)
    reached, clear = misfits <= limits, (misfits > 0.05 * norms) & (jnp.abs(misfits - limits) > 32 * errors)
    plain = (norms == 0) | (clear & accurate(errors, misfits) & (full | reached))
    if near is not None:
        plain &= jnp.where(near, 1.0, 0.0).sum(1) <= sizes.astype(float)
    return lax.cond(anywhere(~plain), by_true_residuals, lambda: (plain, reached))
