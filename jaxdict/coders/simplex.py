"""Least squares over the probability simplex."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.checks import as_count
from .._core.codes import Codes, Status
from .._core.linalg import divide_or_zero, epsilon, matmul, norm, normalise, zero_missing
from .._runtime.fields import field
from ..native import calls
from .base import Coder
from .driver import Inputs, Kernel, TangentRule
from .lasso.multiplier import Multiplier, PathPoint, Trial, secant_search
from .lasso.penalty import Penalty
from .lasso.solver import lasso_bytes_per_signal, solve_slowly
from .lasso.stages import solve_in_stages
from .lasso.tangent import solve_on_support
from .least_squares.refinement import Options
from .least_squares.tangent import correlation_tangent
from .problem import Problem

_TOLERANCE = 1e-6  # The share of the squared residual that rounding may add.


class Simplex(Coder):
    """Writes each signal as a mixture of the atoms: `min |x − zD|²` subject to `z >= 0` and `Σ z = 1`.

    In spectral unmixing this is fully constrained least squares, and the codes are abundances. The atoms and the
    signals must be in the same units. Codes are full width, and real even for complex data. A signal with nothing
    observed gets a zero code and `NOT_CONVERGED`. Learned atoms have unit norm, so signals to learn from have to lie
    within the unit ball.

    Args:
        max_steps: After this many steps, the status is `NOT_CONVERGED`.

    Examples:
        >>> codes = jd.encode(jd.Simplex(), [[0, 0], [4, 0], [0, 4]], [[1, 2], [9, 1]])
        >>> np.allclose(codes.dense(), [[0.25, 0.25, 0.5], [0, 1, 0]])
        True

    References:
        [Heinz and Chang 2001](references.md#coders).
    """

    takes_start: ClassVar[bool] = True
    _takes_raw_signals: ClassVar[bool] = True
    max_steps: int = field(static=True)

    def __init__(self, *, max_steps: int = 50_000) -> None:
        self.max_steps = as_count("max_steps", max_steps)

    def solve(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None = None) -> Codes:
        """Appends a constant feature, which turns mixtures of the atoms into non-negative combinations."""
        dtype = signals.dtype
        if jnp.iscomplexobj(signals):
            dictionary, signals = (jnp.hstack([rows.real, rows.imag]) for rows in (dictionary, signals))
            mask = None if mask is None else jnp.tile(mask, (1, 2))
            start = None if start is None else start.real
        codes = super().solve(*_lift(dictionary, signals, mask), start)
        if mask is not None:  # Every mixture fits a signal of which nothing is observed, so none is named.
            blank = ~mask.any(1)
            status = jnp.where(blank, Status.NOT_CONVERGED, codes.status).astype(jnp.int32)
            codes = dataclasses.replace(codes, values=jnp.where(blank[:, None], 0, codes.values), status=status)
        return dataclasses.replace(codes, values=codes.values.astype(dtype))

    def solve_problem(self, problem: Problem) -> Codes:
        """Solves a non-negative lasso, whose penalty on `Σ z` is the multiplier of the constraint."""
        weights = problem.inverse_norms * problem.scale[:, None]
        penalty = Penalty(weights, jnp.zeros_like(problem.inverse_norms), positive=True)
        options = Options(_TOLERANCE, self.max_steps, positive=True, bounded=True)
        correlations = problem.correlate(problem.signals)
        upper = divide_or_zero(correlations, weights).max(1)
        one_atom_suffices = divide_or_zero(correlations - divide_or_zero(1.0, weights), weights).max(1)
        slack = 8 * epsilon(upper) * divide_or_zero(norm(problem.signals), problem.signals[:, -1])
        unbounded = jnp.full_like(upper, -jnp.inf)
        multiplier = _UnitSum(jnp.minimum(one_atom_suffices, 0), unbounded, upper, ~problem.finite, slack)
        values, optimal, _ = solve_in_stages(problem, penalty, options, problem.finite, multiplier)
        found = _search_slowly(problem.with_start(values), weights, options, optimal | ~problem.finite)
        values = divide_or_zero(found.values, (found.values * weights).sum(1, keepdims=True))
        return problem.codes(values, None, found.optimal)

    def cpu_kernel(self, dictionary: Array) -> Kernel | None:
        return Simplex._solve_in_kernel if calls.handles(dictionary) else None

    def _solve_in_kernel(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Codes:
        settings = {"positive": True, "tolerance": _TOLERANCE, "max_steps": self.max_steps}
        status, values = calls.lasso(dictionary, signals, mask, start, form=calls.SIMPLEX, **settings)
        return Codes(values, None, status, len(dictionary))

    def tangent_rule(self) -> TangentRule:
        return _tangent

    def bytes_per_signal(self, dictionary: Array) -> int:
        return lasso_bytes_per_signal(dictionary)

    def shrinks_codes(self) -> bool:
        return True


class _UnitSum(Multiplier):
    slack: Float[Array, " n"]  # A signal far from the atoms leaves fewer digits for the sum.

    def newton_step(self, point: PathPoint) -> tuple[Array, Array, Array]:
        excess = point.weighted_norm - 1
        return jnp.abs(excess) <= self.slack.astype(excess.dtype), excess < 0, self.value + excess / point.slope


def _search_slowly(problem: Problem, weights: Array, options: Options, solved: Array) -> Trial:
    """Solves by non-negative least squares, and moves the signal's constant feature until the code sums to 1."""
    assert problem.start is not None
    constants = problem.signals[:, -1]
    no_penalty = Penalty(jnp.zeros_like(weights), jnp.zeros_like(problem.inverse_norms), positive=True)
    is_constant = (jnp.arange(problem.signals.shape[1]) == problem.signals.shape[1] - 1)[None]

    def solve(constant: Array, last: Trial) -> Trial:
        signals = jnp.where(is_constant, constant[:, None], problem.signals)
        moved = dataclasses.replace(problem, signals=signals, start=last.values)
        values, optimal = solve_slowly(moved, no_penalty, options, ~last.done)
        excess = (values * weights).sum(1) - 1
        met = jnp.abs(excess) * constants <= 8 * epsilon(signals) * norm(signals)
        return Trial(constant, excess, values, optimal & met, met)

    # The first atom enters when the signal's constant `t` reaches `lower`. Then `Σ z <= (t − lower) / constants`.
    slopes = problem.correlate(jnp.where(is_constant, 1, jnp.zeros_like(problem.signals)))
    lower = constants - divide_or_zero(problem.correlate(problem.signals), slopes).max(1)
    empty_code = Trial(lower, -jnp.ones_like(lower), problem.start, solved, solved)
    guess = jnp.maximum(lower + constants, constants / 2)

    def bisect(low: Array, high: Array) -> Array:
        return jnp.where(high < jnp.inf, (low + high) / 2, low + 2 * (low - lower) + constants)

    return secant_search(solve, empty_code, guess, lower, jnp.full_like(lower, jnp.inf), bisect)


def _lift(dictionary: Array, signals: Array, mask: Array | None) -> tuple[Array, Array, Array | None]:
    """Centres the data and appends the feature. Neither changes the best code that sums to 1."""
    norms = lax.stop_gradient(normalise(dictionary)[1])
    # The shortest atoms count most, so that taking off the centre costs no atom its digits.
    weights = divide_or_zero(jnp.full_like(norms, jnp.where(norms > 0, norms, jnp.inf).min()), norms) ** 2
    centre = lax.stop_gradient(divide_or_zero(matmul(weights, dictionary), weights.sum()))[None]
    dictionary = dictionary - centre
    signals = zero_missing(signals - centre, mask)

    distances = lax.stop_gradient(normalise(dictionary)[1])
    apart = distances > 64 * epsilon(norms) * norms
    typical = jnp.exp(divide_or_zero(jnp.log(jnp.where(apart, distances, 1)).sum(), apart.sum()))
    # From further away, rounding leaves only a signal's direction to decide its code.
    reach = jnp.maximum(distances.max(), typical) / (64 * epsilon(distances))
    peaks = lax.stop_gradient(jnp.abs(signals).max(1, keepdims=True))
    signals = signals * jnp.where(peaks > reach, reach / peaks, 1)

    def append(rows: Array, value: Array | bool) -> Array:
        return jnp.hstack([rows, jnp.full_like(rows[:, :1], value)])

    return append(dictionary, typical), append(signals, typical), None if mask is None else append(mask, True)


def _tangent(codes: Codes, inputs: Inputs, tangents: Inputs) -> Array:
    """That of least squares on the support, among the changes that sum to 0."""
    values = codes.values
    zero = jnp.zeros((1, 1), codes.values.dtype)
    support = values > 0

    def remove_mean(step: Array) -> Array:
        mean = divide_or_zero(step.sum(1, keepdims=True), support.sum(1, keepdims=True))
        return jnp.where(support, step - mean, 0)

    right = correlation_tangent(values, None, inputs, tangents)
    return solve_on_support(values, Penalty(zero, zero, positive=True), inputs, right, remove_mean)
