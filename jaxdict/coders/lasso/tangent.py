"""How a penalised code moves with its inputs while its support stays as it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Inexact

from ..._core.conjugate_gradients import conjugate_gradients
from ..._core.linalg import abs_squared, adjoint, divide_or_zero, matmul, times, zero_missing
from ..._runtime.dispatch import dispatch
from ...native import calls
from ..driver import Inputs
from ..least_squares.tangent import correlation_tangent
from .penalty import Penalty


def penalised_tangent(values: Array, penalty: Penalty, d_penalty: Penalty, inputs: Inputs, tangents: Inputs) -> Array:
    """Differentiates the optimality condition on the support, `(x − zD) Dᴴ = ∇ penalty(z)`."""
    right = correlation_tangent(values, None, inputs, tangents) - d_penalty.gradient(values)
    return solve_on_support(values, penalty, inputs, right)


def solve_on_support(
    values: Array,
    penalty: Penalty,
    inputs: Inputs,
    right: Inexact[Array, "n atoms"],
    project: Callable[[Array], Array] | None = None,
) -> Inexact[Array, "n atoms"]:
    """Solves a system with the objective's Hessian on the support.

    `project` is an orthogonal projection that keeps the solution within a subspace.
    """
    support = values > 0 if penalty.positive else penalty.group_norms(values) > 0
    system = _System(inputs.dictionary, inputs.mask, support, *penalty.hessian(values), project)
    if not calls.handles(inputs.dictionary) or penalty.group_sums is not None or project is not None:
        return system.solve(right, penalty.total)

    def solve(_: Any, right: Array) -> Array:
        operands = inputs.dictionary, right, penalty.l2, support, inputs.mask
        return dispatch(calls.solve_on_support, _solve_with_ridge, *operands)

    return lax.custom_linear_solve(system.hessian, system.restrict(right), solve, symmetric=True)


class _System(NamedTuple):
    dictionary: Inexact[Array, "atoms features"]
    mask: Bool[Array, "n features"] | None
    support: Bool[Array, "n atoms"]
    penalty_hessian: Callable[[Array], Array]
    penalty_diagonal: Array
    project: Callable[[Array], Array] | None

    def restrict(self, step: Array) -> Array:
        step = jnp.where(self.support, step, 0)
        return step if self.project is None else self.project(step)

    def hessian(self, step: Array) -> Array:
        step = self.restrict(step)
        fit = zero_missing(matmul(step, self.dictionary), self.mask)
        return self.restrict(matmul(fit, adjoint(self.dictionary)) + self.penalty_hessian(step))

    def solve(self, right: Array, total: Callable[[Array], Array]) -> Array:
        """By conjugate gradients, which never form the Hessian."""
        squares = abs_squared(self.dictionary)
        norms = squares.sum(1)[None] if self.mask is None else matmul(self.mask.astype(squares.dtype), squares.T)
        inverse_diagonal = divide_or_zero(1.0, jnp.where(self.support, norms + self.penalty_diagonal, 0))

        def jacobi(residual: Array) -> Array:
            return self.restrict(times(self.restrict(residual), inverse_diagonal))

        max_steps = 10 * len(self.dictionary) + 100
        return conjugate_gradients(self.hessian, self.restrict(right), jacobi, total, max_steps)


def _solve_with_ridge(D: Array, right: Array, l2: Array, support: Array, mask: Array | None, on_cpu: bool) -> Array:
    """What the kernel does, for an export to another platform."""
    ridge = Penalty(jnp.zeros_like(l2), l2, positive=False)
    return _System(D, mask, support, *ridge.hessian(right), None).solve(right, ridge.total)
