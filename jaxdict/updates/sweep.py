"""Block coordinate descent over the atoms, for online and for Fisher-discriminative learning."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from .._core.linalg import divide_or_zero, matmul, times
from .._runtime.dispatch import accelerated
from ..native import calls
from .constraints import Constraints


def sweep_atoms(
    dictionary: Inexact[Array, "atoms features"],
    gram: Inexact[Array, "atoms atoms"],
    neg_gradient: Inexact[Array, "atoms features"],
    step_size: Array | float = 1.0,
    constraint: Constraints | None = None,
) -> Inexact[Array, "atoms features"]:
    """Sets `d_j ← normalise(project(d_j + η (B_j − A_j D) / A_jj))` for each used atom in turn.

    `gram` is `A`, and `neg_gradient` is `B − A @ dictionary`. With `η = 1`, each new atom is the exact
    minimiser of `½ tr(DᴴAD) − tr(DᴴB)` given the others.
    """
    constraint = Constraints.of(constraint)
    kernel = _sweep_in_kernel if calls.handles(dictionary) and constraint.suits_kernels else None
    sweep = accelerated(_sweep, kernel)
    return sweep(dictionary, gram, neg_gradient, jnp.asarray(step_size, dictionary.real.dtype), constraint)


def _sweep_in_kernel(
    dictionary: Array, gram: Array, neg_gradient: Array, rate: Array, constraint: Constraints
) -> Array:
    return calls.atom_sweep(dictionary, gram, neg_gradient, rate, positive=bool(constraint.projections))


def _sweep(
    dictionary: Array, gram: Array, neg_gradient: Array, rate: Array, constraint: Constraints, on_cpu: bool
) -> Array:
    def move(changes: Array, atom: Array) -> tuple[Array, Array]:
        old = dictionary[atom]
        curvature = gram[atom, atom].real
        step = divide_or_zero(neg_gradient[atom] - matmul(gram[atom], changes), curvature)
        new = jnp.where(curvature > 0, constraint.unit_atoms(old + times(step, rate), old), old)
        return lax.dynamic_update_index_in_dim(changes, new - old, atom, 0), new

    return lax.scan(move, jnp.zeros_like(dictionary), jnp.arange(len(dictionary)))[1]
