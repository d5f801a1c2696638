"""Finds the signals whose quick OMP fit rounding may have spoiled. native/src/omp.cc has the same rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._core.codes import at_slots
from ..._core.linalg import epsilon, norm, sqrt_or_zero
from ..._runtime.chunks import redo_rows
from ..least_squares.rounding import MAX_GROWTH, correlation_error, rounding_error
from ..problem import Problem
from .selection import GreedyFit

Verdict = tuple[Bool[Array, " n"], Bool[Array, " n"]]


def check_fit(problem: Problem, fit: GreedyFit, limits: Float[Array, " n"], positive: bool) -> Verdict:
    """Whether each fit can be trusted, and whether its residual is within its limit.

    Most fits are so far from every close call that the search's own figures settle it.
    """
    if positive:  # Dropping atoms leaves errors that those figures do not show.
        return _check_true_residuals(problem, fit, limits, positive)
    sizes = jnp.count_nonzero(fit.values, axis=1)
    norms = norm(problem.signals)
    residual_norms = sqrt_or_zero(fit.squared_residuals)
    errors = _fit_errors(fit, norms)
    reached = residual_norms <= limits
    clear = (residual_norms > 0.05 * norms) & (jnp.abs(residual_norms - limits) > 32 * errors)
    ended = (sizes == fit.values.shape[1]) | reached
    clearly_right = (norms == 0) | (clear & ended & _accurate(errors, residual_norms, norms))
    if fit.distances is not None:
        clearly_right &= jnp.where(_near_span(fit.distances), 1.0, 0.0).sum(1) <= sizes.astype(float)

    def check_rows(rows: Array) -> Verdict:
        fits = jax.tree.map(lambda leaf: leaf[rows], fit)
        return _check_true_residuals(problem.select(rows), fits, limits[rows], positive)

    return redo_rows(check_rows, ~clearly_right, (clearly_right, reached), 64 if problem.on_cpu else len(clearly_right))


def _check_true_residuals(problem: Problem, fit: GreedyFit, limits: Array, positive: bool) -> Verdict:
    sizes = jnp.count_nonzero(fit.values, axis=1)
    norms = norm(problem.signals)
    eps = epsilon(limits)
    residuals = problem.residuals(fit.values, fit.indices)
    errors = _fit_errors(fit, norms)
    residual_norms = norm(residuals)
    correlations = problem.correlate(residuals)
    exact = residual_norms <= 4 * rounding_error(norms, jnp.abs(fit.values).sum(1))
    reached = residual_norms <= limits
    ended = (sizes == fit.values.shape[1]) | reached | exact
    if positive:  # It also ends when every other atom points away from the residual.
        undecided = (correlations > -errors[:, None]) & (problem.inverse_norms > 0)
        ended |= jnp.count_nonzero(undecided, axis=1) == sizes

    # Cosines near 1 round to the same number, so the first choice may have been a false tie.
    cosines = jnp.abs(problem.correlate(problem.signals)) / norms[:, None]
    best = cosines.max(1, keepdims=True)
    misranked = ~exact & (best[:, 0] > 0.999) & (jnp.count_nonzero(cosines > best - 16 * eps, axis=1) > 1)
    if fit.distances is not None:
        misranked |= (_near_span(fit.distances) & (jnp.abs(correlations) > 32 * eps * norms[:, None])).any(1)

    gradients = norm(jnp.where(fit.values != 0, at_slots(correlations, fit.indices), 0))  # 0 at an exact fit.
    errors = jnp.maximum(errors, gradients / jnp.sqrt(fit.least_pivots))
    return ended & ~misranked & _accurate(errors, residual_norms, norms), reached


def _fit_errors(fit: GreedyFit, signal_norms: Array) -> Float[Array, " n"]:
    """The normal equations magnify the correlations' error to about this."""
    return correlation_error(signal_norms, jnp.abs(fit.values).sum(1)) / jnp.sqrt(fit.least_pivots)


def _accurate(errors: Array, residual_norms: Array, signal_norms: Array) -> Bool[Array, " n"]:
    eps = epsilon(errors)
    return errors <= jnp.maximum(4 * eps**0.5 * residual_norms, MAX_GROWTH * eps * signal_norms)


def _near_span(distances: Float[Array, "n atoms"]) -> Bool[Array, "n atoms"]:
    """An atom so near the span has no usable distance, and yet may have been the best."""
    return distances < 800 * epsilon(distances)
