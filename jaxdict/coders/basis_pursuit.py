"""Basis pursuit, exact or to a noise bound."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core.checks import as_count, as_setting
from .._core.codes import Codes
from .._core.linalg import divide_or_zero, epsilon, matmul, norm, normalise, sqrt_or_zero, times, zero_missing
from .._runtime.fields import field
from ..native import calls
from .base import Coder, require_real_if_positive
from .driver import Inputs, Kernel, TangentRule
from .lasso.bregman import bregman
from .lasso.multiplier import Multiplier, PathPoint, Trial, secant_search
from .lasso.penalty import Penalty
from .lasso.solver import lasso_bytes_per_signal, solve_slowly
from .lasso.stages import solve_in_stages
from .lasso.tangent import solve_on_support
from .least_squares.refinement import Options
from .least_squares.rounding import rounding_error
from .least_squares.tangent import correlation_tangent
from .problem import Problem

_MIN_STEP_RATIO = 0.25  # Longer steps in `l1` add atoms that must then be dropped.
_AIM_INSIDE = 1.5  # In units of slack. A computed residual right at the bound may truly be over it.


class BasisPursuit(Coder):
    """The code of least l1 norm that fits the signal well enough: `min |z|₁` subject to `|x − zD| <= max_residual`.

    It is the lasso, with each signal's `l1` chosen so that its residual meets the bound. Where no code can meet it,
    the status is `NOT_CONVERGED`, and the code is the closest fit. Codes are full width.

    Args:
        max_residual: A norm, not its square: about `σ √features` for noise `σ`. 0 asks for an exact fit, which leaves
            a learner no error to learn from.
        positive: Keep coefficients non-negative. Real data only.
        tolerance: That of the lasso.
        max_steps: Likewise.

    Examples:
        >>> codes = jd.encode(jd.BasisPursuit(), [[1, 0], [0, 1], [0.6, 0.8]], [3.0, 4.0])
        >>> np.allclose(codes.dense(), [0, 0, 5])
        True

    References:
        [Chen et al. 1998; van den Berg and Friedlander 2008](references.md#coders).
    """

    takes_start: ClassVar[bool] = True
    max_residual: Float[Array, ""] = field(non_negative=True)
    positive: bool = field(static=True)
    tolerance: Float[Array, ""] = field(non_negative=True)
    max_steps: int = field(static=True)

    def __init__(
        self,
        max_residual: ArrayLike = 0.0,
        positive: bool = False,
        *,
        tolerance: ArrayLike = 1e-6,
        max_steps: int = 50_000,
    ) -> None:
        self.max_residual = as_setting("max_residual", max_residual)
        self.positive = bool(positive)
        self.tolerance = as_setting("tolerance", tolerance)
        self.max_steps = as_count("max_steps", max_steps)

    def solve_problem(self, problem: Problem) -> Codes:
        """Follows the Pareto curve: the lasso's residual rises with `l1`, up to the signal's own norm."""
        signal_norms = norm(problem.signals)
        eps = epsilon(problem.signals)
        bounds = self.max_residual.astype(signal_norms.dtype) / problem.scale
        tolerance = self.tolerance.astype(signal_norms.dtype)
        options = Options(tolerance, self.max_steps, self.positive)
        weights = divide_or_zero(problem.inverse_norms, problem.inverse_norms.max(1, keepdims=True))
        unit_penalty = Penalty(weights, jnp.zeros_like(weights), self.positive)
        correlations = problem.correlate(problem.signals)
        largest_l1 = divide_or_zero(unit_penalty.dual_norms(correlations), weights).max(1)
        least_l1 = eps / 1024 * signal_norms
        # How far the lasso's own errors move the residual. Complex codes need FISTA, which is less exact.
        solver_error = jnp.maximum(tolerance, (400 if jnp.iscomplexobj(problem.signals) else 32) * eps)

        bound = _Bound(bounds, signal_norms, solver_error * bounds / 2)

        def solve(l1: Array, last: Trial) -> Trial:
            penalty = unit_penalty._replace(l1=l1[:, None] * weights)
            values, optimal = solve_slowly(problem.with_start(last.values), penalty, options, ~last.done)
            aim, slack = bound.aim(jnp.abs(values).sum(1))
            excess = norm(problem.residuals(values)) - aim
            met = jnp.abs(excess) <= slack
            out_of_reach = (excess > 0) & ((l1 <= least_l1) | ~optimal)
            return Trial(l1, excess, values, optimal & met, met | out_of_reach)

        def bisect(lower: Array, upper: Array) -> Array:
            return jnp.where(lower > 0, jnp.sqrt(lower) * jnp.sqrt(upper), upper / 30)

        solved = signal_norms <= bounds
        start = jnp.zeros_like(correlations) if problem.start is None else jnp.where(solved[:, None], 0, problem.start)
        if jnp.iscomplexobj(problem.signals):
            moderate = unit_penalty._replace(l1=largest_l1[:, None] * weights / 30)
            wanted = ~solved & (bounds <= 16 * eps * signal_norms)
            start, exact = bregman(problem, moderate, tolerance, self.max_steps, start, wanted)
            solved |= exact
        else:
            first = largest_l1 * jnp.maximum(divide_or_zero(bounds, signal_norms), _MIN_STEP_RATIO)
            multiplier = _ResidualBound(first, least_l1, largest_l1, jnp.zeros_like(solved), bound)
            started = problem if problem.start is None else problem.with_start(start)
            start, optimal, _ = solve_in_stages(started, unit_penalty, options, ~solved, multiplier)
            solved |= optimal
        empty_code = Trial(largest_l1, signal_norms - bounds, start, solved, solved)
        # The residual falls no faster than `l1` does, which makes this an upper bound on the multiplier.
        guess = largest_l1 * jnp.maximum(divide_or_zero(bounds, signal_norms), eps / 16)
        found = secant_search(solve, empty_code, guess, jnp.zeros_like(guess), largest_l1, bisect)

        # In an exact fit, the values that would vanish along with `l1` are still the size of rounding errors.
        slack = rounding_error(signal_norms, jnp.abs(found.values).sum(1))
        vanishing = (bounds <= 2 * slack)[:, None] & (jnp.abs(found.values) <= 4 * slack[:, None])
        return problem.codes(jnp.where(vanishing, 0, found.values), None, found.optimal)

    def cpu_kernel(self, dictionary: Array) -> Kernel | None:
        return BasisPursuit._solve_in_kernel if calls.handles(dictionary) else None

    def _solve_in_kernel(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Codes:
        settings = {"max_residual": self.max_residual, "tolerance": self.tolerance, "max_steps": self.max_steps}
        status, values = calls.lasso(
            dictionary, signals, mask, start, form=calls.BASIS_PURSUIT, positive=self.positive, **settings
        )
        return Codes(values, None, status, len(dictionary))

    def tangent_rule(self) -> TangentRule:
        return _tangent

    def bytes_per_signal(self, dictionary: Array) -> int:
        return lasso_bytes_per_signal(dictionary)

    def check_dictionary(self, dictionary: Array) -> None:
        require_real_if_positive(self.positive, dictionary)

    def penalty(self, codes: Codes) -> Float[Array, " n"]:
        return jnp.abs(codes.values).sum(-1)

    def negligible_norm(self, codes: Codes, features: int) -> Float[Array, ""]:
        return self.max_residual.astype(codes.values.real.dtype)

    def shrinks_codes(self) -> bool:
        return True


class _Bound(NamedTuple):
    """The bound on each residual, in the data's own precision."""

    limit: Float[Array, " n"]
    signal_norm: Float[Array, " n"]
    solver_error: Float[Array, " n"]

    def aim(self, l1_norms: Array) -> tuple[Array, Array]:
        """The residual to aim for, and by how much it may be missed."""
        rounding = rounding_error(self.signal_norm, l1_norms)
        exact = self.limit <= 2 * rounding
        slack = jnp.where(exact, 2 * rounding, jnp.maximum(rounding, self.solver_error))
        return jnp.where(exact, 0, self.limit - _AIM_INSIDE * slack), slack


class _ResidualBound(Multiplier):
    bounds_residual: ClassVar[bool] = True
    bound: _Bound

    def newton_step(self, point: PathPoint) -> tuple[Array, Array, Array]:
        """On one support, the squared residual is that of least squares plus `slope` times the squared multiplier."""
        aim, slack = (
            figure.astype(self.value.dtype) for figure in self.bound.aim(point.l1_norm.astype(self.bound.limit.dtype))
        )
        residual = point.residual_norm
        inside = jnp.maximum(aim, slack / 2)
        root = sqrt_or_zero(self.value**2 + divide_or_zero(inside**2 - residual**2, point.slope))
        ratio = jnp.clip((aim / residual) ** 2, _MIN_STEP_RATIO, 0.7)
        guess = jnp.where(root > 0, root, self.value * ratio)
        return jnp.abs(residual - aim) <= slack, residual > aim, guess


def _tangent(codes: Codes, inputs: Inputs, tangents: Inputs) -> Array:
    """That of the lasso, with `l1` moving so that the residual's norm stays at its bound."""
    values = codes.values
    positive = inputs.coder.positive

    def dot(left: Array, right: Array) -> Array:
        return (left.conj() * right).real.sum(1, keepdims=True)

    fits = zero_missing(matmul(values, inputs.dictionary), inputs.mask)
    unit_residuals, residual_norms = normalise(inputs.signals - fits)
    ones = jnp.ones((1, 1), residual_norms.dtype)
    unit_penalty = Penalty(ones, 0 * ones, positive)
    signs = unit_penalty.gradient(values)
    # On the support every correlation is `l1` times a sign, and this is `l1` over the residual's norm.
    l1_ratio = divide_or_zero(dot(unit_residuals, fits), dot(signs, values))
    rounding = rounding_error(normalise(inputs.signals)[1], matmul(jnp.abs(values), normalise(inputs.dictionary)[1]))
    bound_holds = ((inputs.coder.max_residual.astype(rounding.dtype) > 2 * rounding) & (codes.status == 0))[:, None]
    penalty = unit_penalty._replace(l1=jnp.where(bound_holds, l1_ratio * residual_norms[:, None], 0))

    at_fixed_l1 = solve_on_support(values, penalty, inputs, correlation_tangent(values, None, inputs, tangents))
    by_l1 = -solve_on_support(values, penalty, inputs, signs)
    d_residuals = tangents.signals - zero_missing(matmul(values, tangents.dictionary), inputs.mask)
    d_norms = dot(unit_residuals, d_residuals) - l1_ratio * dot(signs, at_fixed_l1)
    d_bound = tangents.coder.max_residual.astype(d_norms.dtype)
    d_l1 = divide_or_zero(d_norms - d_bound, jnp.where(bound_holds, l1_ratio * dot(signs, by_l1), 0))
    return at_fixed_l1 + times(by_l1, d_l1)
