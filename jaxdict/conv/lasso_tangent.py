"""How a convolutional lasso's code moves with its inputs while its support stays as it is."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Inexact

from .._core.conjugate_gradients import conjugate_gradients
from .._core.linalg import abs_squared, divide_or_zero, sqrt_or_zero, times, zero_missing
from .._runtime.dispatch import dispatch
from ..coders.lasso.penalty import Penalty
from ..native import calls
from .fourier import Convolution
from .lasso import spread
from .problem import over_positions, per_signal_sum

_MAX_STEPS = 5000


class Arrays(NamedTuple):
    """What a code depends on, in the caller's units, or the tangents of those."""

    penalty: Penalty
    atoms: Inexact[Array, "atoms channels *support"]
    signals: Inexact[Array, "n channels *size"]


def lasso_tangent(values: Array, mask: Array | None, inputs: Arrays, tangents: Arrays) -> Array:
    """Differentiates the optimality condition on the support. The result is flattened for each signal."""
    size = inputs.signals.shape[2:]
    convolution = Convolution(inputs.atoms, size)
    d_convolution = Convolution(tangents.atoms, size)
    residuals = zero_missing(inputs.signals - convolution.synthesise(values), mask)
    d_residuals = zero_missing(tangents.signals - d_convolution.synthesise(values), mask)
    right = convolution.correlate(d_residuals) + d_convolution.correlate(residuals)
    right -= spread(tangents.penalty, values).gradient(values)

    system = _System(inputs.atoms, values, inputs.penalty.l1, inputs.penalty.l2, mask)
    right = system.restrict(right).reshape(len(values), -1)
    if not calls.handles(inputs.atoms):
        return _solve_by_fft(system, right, False)

    def solve(_: Any, right: Array) -> Array:
        return dispatch(_solve_in_kernel, _solve_by_fft, system, right)

    return lax.custom_linear_solve(system.hessian, right, solve, symmetric=True)


class _System(NamedTuple):
    """The objective's Hessian on the support of `values`."""

    atoms: Inexact[Array, "atoms channels *support"]
    values: Inexact[Array, "n atoms *positions"]
    l1: Array
    l2: Array
    mask: Bool[Array, "n channels *size"] | None

    @property
    def penalty(self) -> Penalty:
        return spread(Penalty(self.l1, self.l2, positive=False), self.values)

    @property
    def squared_norms(self) -> Array:
        return per_signal_sum(abs_squared(self.atoms)).swapaxes(0, 1)

    def restrict(self, step: Array) -> Array:
        return jnp.where(self.values != 0, step.reshape(self.values.shape), 0)

    def hessian(self, rows: Array) -> Array:
        convolution = Convolution.for_codes(self.atoms, self.values)
        step = self.restrict(rows)
        fit = zero_missing(convolution.synthesise(step), self.mask)
        return self.restrict(convolution.correlate(fit) + self.penalty.hessian(self.values)[0](step)).reshape(
            rows.shape
        )


def _solve_by_fft(system: _System, right: Array, on_cpu: bool) -> Array:
    diagonal = jnp.where(system.values != 0, system.squared_norms + system.penalty.hessian(system.values)[1], 0)
    inverse_diagonal = divide_or_zero(1.0, diagonal).reshape(right.shape)
    return conjugate_gradients(
        system.hessian, right, lambda rows: times(rows, inverse_diagonal), per_signal_sum, _MAX_STEPS
    )


def _solve_in_kernel(system: _System, right: Array) -> Array:
    """It works with unit atoms."""
    inverse_norms = divide_or_zero(1.0, sqrt_or_zero(system.squared_norms))
    atoms = system.atoms * inverse_norms.swapaxes(0, 1)
    l2 = (over_positions(system.l2, inverse_norms) * inverse_norms**2).reshape(1, -1)
    scaled = right.reshape(system.values.shape) * inverse_norms
    return (calls.conv_support(atoms, system.values, scaled, l2, system.mask) * inverse_norms).reshape(right.shape)
