"""Sparse Bayesian learning in pure JAX: raises the evidence of each signal over its prior variances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from ..cholesky import inverse_factor
from ..chunks import anywhere
from ..linalg import abs_squared, adjoint, divide_or_zero, einsum, epsilon, matmul, sqrt_or_zero, squared_norm
from .problem import Problem


class Settings(NamedTuple):
    noise_std: Array | None
    min_noise: Array
    tolerance: Array
    prune: Array
    prior_variances: Array | None


class _Belief(NamedTuple):
    priors: Float[Array, "n atoms"]
    noise: Float[Array, " n"]
    jitter: Float[Array, " n"]  # The noise variance, kept above the covariance's rounding error.
    means: Inexact[Array, "n atoms"]
    shares: Float[Array, "n atoms"]  # γ s: how far the signal determines each coefficient.
    misfit: Float[Array, " n"]
    cost: Float[Array, " n"]
    converged: Bool[Array, " n"]


def _infer(problem: Problem, priors: Array, noise: Array, previous: Array, tolerance: Array) -> _Belief:
    unit, (count, features) = problem.unit, problem.signals.shape
    jitter = jnp.maximum(noise, 4 * epsilon(noise) * (priors.sum(1) + squared_norm(problem.signals)))
    jitter = jnp.where(jitter > 0, jitter, 1)
    squared_stretch = 1 if problem.stretch is None else problem.stretch**2
    weights = (priors * squared_stretch).astype(unit.dtype)
    # With the atoms' outer products laid out, the covariances are one matrix product over the chunk.
    laid_out = count > 1 and unit.size * features <= 1 << 24
    outer = (unit.conj()[:, :, None] * unit[:, None]).reshape(len(unit), -1) if laid_out else None
    if outer is not None:
        covariance = matmul(weights, outer).reshape(count, features, features)
    else:
        covariance = matmul(adjoint(unit)[None] * weights[:, None], unit)

    # A missing entry is cut off from the rest, with a variance of 1.
    seen = jnp.ones_like(problem.signals, bool) if problem.mask is None else problem.mask
    identity = jnp.eye(features, dtype=unit.dtype)[None]
    pairs = seen[:, :, None] & seen[:, None]
    whitener = inverse_factor(jnp.where(pairs, covariance + jitter[:, None, None] * identity, identity))
    log_determinant = -2 * jnp.log(jnp.diagonal(whitener, axis1=1, axis2=2).real).sum(1)
    whitener = whitener if problem.mask is None else jnp.where(seen[:, None], whitener, 0)

    # Sums of squares of whitened atoms stay accurate where an explicit inverse would cancel.
    whitened = matmul(whitener.reshape(-1, features), adjoint(unit)).reshape(count, features, -1)
    white = einsum("nij,nj->ni", whitener, problem.signals.conj())
    solved = einsum("ni,nij->nj", white.conj(), whitener)
    means = priors * problem.correlate(solved)
    shares = weights.real * abs_squared(whitened).sum(1)
    cost = squared_norm(white) + log_determinant
    change, peak = jnp.where(priors > 0, abs_squared(means - previous), 0).max(1), abs_squared(means).max(1)
    misfit = squared_norm(jitter[:, None] * solved)
    return _Belief(priors, noise, jitter, means, shares, misfit, cost, change <= tolerance**2 * peak)


def _next_priors(belief: _Belief, fixed_point: bool, prune: Array) -> Array:
    powers, variances = abs_squared(belief.means), belief.priors * jnp.maximum(1 - belief.shares, 0)
    priors = divide_or_zero(powers, belief.shares) if fixed_point else powers + variances
    largest = belief.priors.max(1, keepdims=True)
    # A small atom goes only if the evidence is highest with its variance at 0 (Tipping and Faul 2003).
    pruned = (priors < prune * largest) & (powers <= belief.shares * variances)
    return jnp.where(pruned | (priors <= epsilon(priors) ** 2 * largest), 0, priors)


def maximise_evidence(
    problem: Problem, *, settings: Settings, steps: int, fixed_point: bool, differentiable: bool = False
) -> tuple[Array, ...]:
    """The status, mean, variance, prior variances, noise and log evidence, in the caller's units.

    The loop ends when every signal has converged, unless it has to be `differentiable`.
    """
    signals, units = problem.signals, problem.inverse_norms * problem.scale[:, None]
    energy, visible = squared_norm(signals), (units > 0).sum(1)
    size = jnp.full_like(energy, signals.shape[1]) if problem.mask is None else problem.mask.sum(1).astype(energy.dtype)
    power = divide_or_zero(energy, size)
    if settings.prior_variances is None:
        priors = jnp.where(units > 0, divide_or_zero(energy, visible.astype(energy.dtype))[:, None], 0)
    else:
        priors = divide_or_zero(sqrt_or_zero(settings.prior_variances)[None], units) ** 2
    # With as many atoms as entries, noise can always be explained away, and its estimate would collapse.
    least_noise = jnp.where(visible >= size, settings.min_noise**2 * power, 0)
    noise = (
        jnp.maximum(power / 10, least_noise)
        if settings.noise_std is None
        else (settings.noise_std / problem.scale) ** 2
    )

    def step(index: Array, belief: _Belief) -> _Belief:
        priors, noise, determined = (
            _next_priors(belief, fixed_point, settings.prune),
            belief.noise,
            belief.shares.sum(1),
        )
        if settings.noise_std is None and fixed_point:
            noise = jnp.maximum(belief.misfit / jnp.maximum(size - determined, 1e-3), least_noise)
        elif settings.noise_std is None:
            noise = jnp.maximum(divide_or_zero(belief.misfit + belief.jitter * determined, size), least_noise)
        # Step 0 only infers from the start, so that `_infer` is compiled once.
        priors, noise = jnp.where(index > 0, priors, belief.priors), jnp.where(index > 0, noise, belief.noise)
        fresh = _infer(problem, priors, noise, belief.means, settings.tolerance)
        return jax.tree.map(
            lambda old, new: jnp.where(belief.converged.reshape(-1, *[1] * (old.ndim - 1)), old, new), belief, fresh
        )

    zeros = jnp.zeros_like(priors)
    belief = _Belief(
        priors, noise, noise, zeros.astype(signals.dtype), zeros, energy, energy, jnp.zeros_like(problem.finite)
    )
    if differentiable:

        @jax.checkpoint
        def step_unless_done(index: Array, belief: _Belief) -> _Belief:
            return lax.cond(anywhere(~belief.converged), lambda: step(index, belief), lambda: belief)

        belief = lax.fori_loop(0, steps + 1, step_unless_done, belief)
    else:
        belief = lax.while_loop(
            lambda c: (c[0] <= steps) & ~c[1].converged.all(),
            lambda c: (c[0] + 1, step(*c)),
            (jnp.zeros((), jnp.int32), belief),
        )[1]

    codes = problem.codes(belief.means, None, belief.converged)
    cost, log_scale = belief.cost, 2 * jnp.log(problem.scale)
    if jnp.iscomplexobj(signals):
        evidence = -(cost + size * (jnp.log(jnp.pi) + log_scale))
    else:
        evidence = -(cost + size * (jnp.log(2 * jnp.pi) + log_scale)) / 2
    priors = belief.priors * units**2
    variances = priors * jnp.maximum(1 - belief.shares, 0)
    return codes.status, codes.values, variances, priors, sqrt_or_zero(belief.noise) * problem.scale, evidence
