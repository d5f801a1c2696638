"""Estimates each patch of a group as a combination of the group's noisy patches (Herbreteau and Kervrann 2022)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .. import native
from .._core.cholesky import inverse_factor
from .._core.linalg import adjoint, epsilon, matmul
from .._runtime.dispatch import accelerated
from .._runtime.indexing import gather
from ..native import calls

# Without noise, the Gram matrix of a group may be singular. These are the least that its diagonal is raised by.
_LEAST_RIDGE = 8  # In roundings of its trace.
_LEAST_VARIANCE = 1e-20


def combine(
    guide: Float[Array, "channels size"],
    noisy: Float[Array, "channels size"],
    variances: Float[Array, "channels size"],
    members: Int[Array, "references group"],
    offsets: Int[Array, " features"],
) -> tuple[Float[Array, "channels size"], Float[Array, "channels size"]]:
    """The weighted sum of the estimates, each in its place, and the sum of their weights, each at its corner.

    Let `G` and `Y` have a row for each member, from `guide` and from `noisy`, and let the diagonal `V` hold the
    `variances`, which are those of the noise summed over a patch. The estimates are `Θ Y`, where `Θ` minimises
    `|Θ G − G|² + tr(Θ V Θᵀ)` with rows that sum to 1. That is the expected error, if the guide is the clean signal.
    An estimate's weight is 1 over the squared norm of its row of `Θ`, which is the share of noise that it keeps.

    Positions are as for `match`, and each channel is treated alone. Values must be of moderate size.
    """
    return accelerated(_in_jax, calls.combining if native.enabled() else None)(
        guide, noisy, variances, members, offsets
    )


def _in_jax(guide: Array, noisy: Array, variances: Array, members: Array, offsets: Array, on_cpu: bool) -> tuple:
    used = members >= 0
    members = jnp.maximum(members, 0)
    positions = members[:, :, None] + offsets[None, None]

    def one_channel(guide: Array, noisy: Array, variances: Array) -> tuple[Array, Array]:
        combinations = _combinations(gather(guide, positions), gather(variances, members))
        weights = jnp.where(used, 1 / (combinations**2).sum(2), 0)
        estimates = matmul(combinations * weights[:, :, None], gather(noisy, positions))
        zeros = jnp.zeros_like(noisy)
        return zeros.at[positions].add(estimates, mode="promise_in_bounds"), zeros.at[members].add(weights)

    return jax.lax.map(lambda channel: one_channel(*channel), (guide, noisy, variances))


def _combinations(
    patches: Float[Array, "n group features"], variances: Float[Array, "n group"]
) -> Float[Array, "n group group"]:
    """With `M = G Gᵀ + V` and `s = M⁻¹ 1`, they are `Θ = I − V (M⁻¹ − s sᵀ / 1ᵀs)`."""
    identity = jnp.eye(patches.shape[1], dtype=patches.dtype)[None]
    patches -= patches.mean(1, keepdims=True)  # This leaves Θ as it is, and keeps digits.
    floor = _LEAST_RIDGE * epsilon(patches) * (patches**2).sum((1, 2)) + _LEAST_VARIANCE
    ridge = jnp.maximum(variances, floor[:, None])
    factor = inverse_factor(matmul(patches, adjoint(patches)) + ridge[:, :, None] * identity)
    inverse = matmul(adjoint(factor), factor)
    sums = inverse.sum(2)
    shares = sums / sums.sum(1, keepdims=True)
    return identity - variances[:, :, None] * (inverse - sums[:, :, None] * shares[:, None])
