"""How a least-squares fit moves with its inputs while its support stays as it is."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ..._core.cholesky import inverse_factor
from ..._core.codes import Codes, at_slots, combine
from ..._core.linalg import (
    abs_squared,
    adjoint,
    divide_or_zero,
    einsum,
    epsilon,
    matmul,
    normalise,
    times,
    zero_missing,
)
from ..._runtime.chunks import anywhere
from ..._runtime.indexing import gather
from ..driver import Inputs


def correlation_tangent(values: Array, indices: Array | None, inputs: Inputs, tangents: Inputs) -> Array:
    """The derivative of `(x − zD) Dᴴ` at fixed `z`, in the slots of `z`."""
    D = inputs.dictionary
    dD = tangents.dictionary
    residuals = zero_missing(inputs.signals - combine(values, indices, D), inputs.mask)
    d_residuals = zero_missing(tangents.signals - combine(values, indices, dD), inputs.mask)

    def over_all_atoms() -> Array:
        return at_slots(matmul(d_residuals, adjoint(D)) + matmul(residuals, adjoint(dD)), indices)

    if indices is None or len(D) <= 32 * indices.shape[1]:
        return over_all_atoms()

    def over_slots() -> Array:
        by_residuals = einsum("nf,nsf->ns", d_residuals, gather(D, indices).conj())
        return by_residuals + einsum("nf,nsf->ns", residuals, gather(dD, indices).conj())

    return lax.platform_dependent(tpu=over_all_atoms, default=over_slots)  # For the reason in _runtime/indexing.py.


def least_squares_tangent(codes: Codes, inputs: Inputs, tangents: Inputs) -> Inexact[Array, "n slots"]:
    """The tangent rule of any coder whose codes fit their signals by least squares on their support `S`.

    It differentiates the normal equations `(x − z_S D_S) D_Sᴴ = 0`, so neither its cost nor its memory depends on the
    steps that found `S`. Return it from `Coder.tangent_rule`.

    Args:
        codes: The codes, with `indices`.
        inputs: What they were found from.
        tangents: The tangents of those.

    Returns:
        The tangent of `codes.values`.

    Examples:
        >>> jd.OMP(2).tangent_rule() is jd.least_squares_tangent
        True
    """
    indices = codes.indices
    mask = inputs.mask
    if indices is None:
        raise ValueError("least_squares_tangent needs codes with indices; pass them to problem.codes")
    # Unit atoms keep the small systems well scaled; any constant factors would give the same answer.
    norms = lax.stop_gradient(normalise(inputs.dictionary)[1])
    D = divide_or_zero(inputs.dictionary, norms[:, None])
    dD = divide_or_zero(tangents.dictionary, norms[:, None])
    count, slots = indices.shape
    used = codes.values != 0
    slot_norms = norms[indices]
    eps = epsilon(D)
    identity = jnp.eye(slots, dtype=D.dtype)[None]

    def support_atoms() -> Array:
        return jnp.where(used[:, :, None] & (True if mask is None else mask[:, None]), gather(D, indices), 0)

    def gram_of(atoms: Array) -> Array:
        return einsum("nsf,ntf->nst", atoms, atoms.conj())

    def factor(gram: Array) -> Array:
        raised = gram * (1 + 2 * slots**0.5 * eps * identity)
        return inverse_factor(jnp.where(used[:, :, None] & used[:, None], raised, identity))

    if mask is None and len(D) ** 2 <= 16 * count * slots**2:  # One large product is quicker than many small ones.
        gram = gather(matmul(D, adjoint(D)).ravel(), indices[:, :, None] * len(D) + indices[:, None])
    else:
        gram = gram_of(support_atoms())
    first = factor(gram)

    def refactor() -> Array:  # Cholesky QR, twice.
        return matmul(factor(gram_of(matmul(first, support_atoms()))), first)

    ill_conditioned = abs_squared(first) * jnp.diagonal(gram, axis1=1, axis2=2).real[:, None] > eps**-0.5
    inverse = lax.cond(anywhere(ill_conditioned), refactor, lambda: first)
    unit_values = times(codes.values, slot_norms)
    right = correlation_tangent(unit_values, indices, inputs._replace(dictionary=D), tangents._replace(dictionary=dD))
    half_solved = (inverse.conj() * jnp.where(used, right, 0)[:, None]).sum(2)
    return divide_or_zero((inverse * half_solved[:, :, None]).sum(1), slot_norms)
