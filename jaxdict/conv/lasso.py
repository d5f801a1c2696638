"""The convolutional lasso: `min ½|x − Σ_k d_k ∗ z_k|² + Σ_k l1_k |z_k|₁ + ½ l2 |z|²`.

A code is accepted when every correlation of its residual is within `tolerance / 2` times `l1` of its optimality
condition, or within rounding error. Then the residual, shrunk by that share, is a feasible dual point whose gap is at
most `tolerance` times the objective. native/src/conv has the same rule.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.codes import Codes
from .._core.linalg import abs_squared, divide_or_zero, epsilon, times, zero_missing
from ..coders.lasso import Lasso
from ..coders.lasso.penalty import Penalty
from ..coders.least_squares.rounding import MAX_GROWTH
from ..coders.settings import settings_are_valid
from ..native import calls
from .fourier import Convolution, shifted_products
from .problem import Problem, over_positions, per_signal_sum

_STEPS_BETWEEN_CHECKS = 25
_GROWTH = 1.03  # Of the step size, after each step that it allowed.
_LARGE_ATOM = 1024  # Entries, from which the kernel is quicker with a Gram matrix than by correlating the residual.
_MAX_GRAM_ENTRIES = 1 << 24


def _scaled_settings(coder: Lasso, problem: Problem) -> tuple[Penalty, Float[Array, ""]]:
    """The penalty for each signal and atom, and the share of `l1` by which a correlation may miss its condition.

    A signal whose settings are invalid gets ones that end the work at once.
    """
    penalty = coder._penalty(problem.signals).for_problem(problem)  # type: ignore[arg-type]
    valid = settings_are_valid(coder)[:, None]
    l1 = jnp.where(valid, penalty.l1, jnp.finfo(penalty.l1.dtype).max)
    l2 = jnp.broadcast_to(jnp.where(valid, penalty.l2, 0), l1.shape)
    tolerance = jnp.where(coder.tolerance > 0, jnp.minimum(coder.tolerance, 1), 0)
    return penalty._replace(l1=l1, l2=l2), tolerance.astype(l1.dtype) / 2


def spread(penalty: Penalty, like: Array) -> Penalty:
    """The same at every position."""
    return penalty._replace(l1=over_positions(penalty.l1, like), l2=over_positions(penalty.l2, like))


def solve_in_kernel(coder: Lasso, problem: Problem) -> Codes:
    """By working sets, at a cost that follows the non-zeros."""
    atoms = problem.atoms
    correlations = gram = None
    lags = math.prod(2 * width - 1 for width in atoms.shape[2:])
    if atoms[0].size >= _LARGE_ATOM and len(atoms) ** 2 * lags <= _MAX_GRAM_ENTRIES:
        correlations = Convolution(atoms, problem.signals.shape[2:]).correlate(problem.signals)
        gram = shifted_products(atoms, atoms)
    penalty, share = _scaled_settings(coder, problem)
    status, values = calls.conv_lasso(
        atoms,
        problem.signals,
        problem.mask,
        problem.used,
        (penalty.l1, penalty.l2, problem.factors),
        share,
        correlations,
        gram,
        positive=coder.positive,
        max_steps=coder.max_steps,
    )
    return problem.with_status(values, status)


class _Iterate(NamedTuple):
    """A code is `base + offsets`, so that steps too small to change its last digit still add up."""

    offsets: Inexact[Array, "n atoms *positions"]
    residuals: Inexact[Array, "n channels *size"]


class _FISTA(NamedTuple):
    current: _Iterate
    extrapolated: _Iterate
    age: Float[Array, "n ..."]  # Steps since the last restart.
    step_size: Float[Array, "n ..."]


class _Progress(NamedTuple):
    steps: Int[Array, ""]
    base: Inexact[Array, "n atoms *positions"]
    fista: _FISTA
    optimal: Bool[Array, "n ..."]


def solve_in_jax(coder: Lasso, problem: Problem) -> Codes:
    """By FISTA with restarts, whose step size follows the curvature along its own steps.

    Those are sparse, so it can be a hundred times what the convolution's norm would allow.
    """
    convolution = Convolution(problem.atoms, problem.signals.shape[2:])
    penalty, share = _scaled_settings(coder, problem)
    penalty = spread(penalty, problem.signals)

    def synthesise(values: Array) -> Array:
        return zero_missing(convolution.synthesise(values), problem.mask)

    def correlate(residuals: Array) -> Array:
        return jnp.where(problem.allowed, convolution.correlate(residuals), 0)

    def step(base: Array, fista: _FISTA) -> _FISTA:
        start = fista.extrapolated
        descended = start.offsets + times(correlate(start.residuals), fista.step_size)
        offsets = penalty.proximal(base, descended, fista.step_size)
        move = offsets - start.offsets
        fit = synthesise(move)
        length = per_signal_sum(abs_squared(move))
        curvature = per_signal_sum(abs_squared(fit))
        new = _Iterate(offsets, start.residuals - fit)

        uphill = per_signal_sum((move * (new.offsets - fista.current.offsets).conj()).real) < 0
        age = jnp.where(uphill, 0, fista.age + 1)
        ahead = _Iterate(*(a + times(a - b, age / (age + 3)) for a, b in zip(new, fista.current, strict=True)))
        longer = _FISTA(new, ahead, age, jnp.minimum(fista.step_size * _GROWTH, 1))
        shorter = fista._replace(step_size=divide_or_zero(length, 2 * curvature))
        accepted = fista.step_size * curvature <= length
        return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), longer, shorter)

    def advance(progress: _Progress) -> _Progress:
        count = jnp.minimum(_STEPS_BETWEEN_CHECKS, coder.max_steps - progress.steps)
        fista = lax.fori_loop(0, count, lambda _, fista: step(progress.base, fista), progress.fista)
        base = jnp.where(progress.optimal, progress.base, progress.base + fista.current.offsets)
        residuals = problem.signals - synthesise(base)
        misses = _violations(penalty, base, correlate(residuals)) - share * penalty.l1
        optimal = per_signal_sum((~(misses <= _rounding_error(problem, base))).astype(jnp.int32)) == 0

        offsets = (iterate.offsets - (base - progress.base) for iterate in fista[:2])
        current, extrapolated = (_Iterate(own, residuals - synthesise(own)) for own in offsets)
        fista = fista._replace(current=current, extrapolated=extrapolated)
        return _Progress(progress.steps + count, base, fista, progress.optimal | optimal)

    def unfinished(progress: _Progress) -> Array:
        return (progress.steps < coder.max_steps) & ~progress.optimal.all()

    zeros = jnp.zeros_like(problem.signals, shape=(len(problem.signals), len(problem.atoms), *problem.positions))
    per_signal = over_positions(jnp.zeros_like(problem.scale), zeros)
    start = _Iterate(zeros, problem.signals)
    first = _Progress(jnp.int32(0), zeros, _FISTA(start, start, per_signal, per_signal + 1), per_signal > 0)
    last = lax.while_loop(unfinished, advance, first)
    return problem.codes(last.base, last.optimal.ravel())


def _violations(penalty: Penalty, values: Array, correlations: Array) -> Array:
    """How far each correlation is from its optimality condition."""
    off_support = penalty.dual_norms(correlations) - penalty.l1
    return jnp.where(values != 0, jnp.abs(correlations - penalty.gradient(values)), off_support)


def _rounding_error(problem: Problem, values: Array) -> Array:
    """Of each correlation. It follows the size of the terms that make the residual, both there and in its block."""
    sizes = Convolution(jnp.abs(problem.atoms), problem.signals.shape[2:])
    terms = jnp.abs(problem.signals) + zero_missing(sizes.synthesise(jnp.abs(values)), problem.mask)
    terms = jnp.minimum(terms, MAX_GROWTH)  # Or else a code that has run away would excuse itself.
    typical = jnp.sqrt(per_signal_sum(terms**2) / math.prod(terms.shape[2:]))
    return 2 * epsilon(values) * (sizes.correlate(terms + typical / math.sqrt(terms.shape[1])))
