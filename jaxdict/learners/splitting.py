"""Frees a dictionary from the trap in which one atom stands for two."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact

from .._core.codes import coefficients_of, sum_by_atom
from .._core.linalg import abs_squared, divide_or_zero, matmul, sqrt_or_zero, squared_norm, times
from .._runtime.indexing import gather
from .._runtime.tallies import sums
from ..updates.base import CodedBatch


def propose_split(
    old: Array, new: Array, removal_costs: Array, uses: Array, max_cosine: Array, batch: CodedBatch
) -> tuple[Inexact[Array, " features"], Bool[Array, " atoms"]]:
    """A twin for the atom whose signals have the most error, and which atom should give way to it, if any."""
    codes = batch.codes
    shards = batch.shards
    errors = squared_norm(batch.residuals)
    atom_errors = shards.sum(sum_by_atom(codes, jnp.where(codes.values != 0, errors[:, None], 0)))
    weakest = removal_costs.argmin()
    busiest = atom_errors.argmax()
    coefficients = coefficients_of(codes, busiest[None])[:, 0]

    # With a second atom, the busiest one's signals would gain their residuals' leading component.
    all_components = _leading_components(batch, coefficients != 0, errors)
    components = jnp.where(coefficients != 0, all_components, 0)
    gains = abs_squared(components)
    gain, elsewhere, total_error = sums(shards, gains, abs_squared(all_components - components), errors)
    gain -= shards.max(gains.max())

    # In the trap, that component is theirs alone, and the weakest atom fits its own signals badly.
    # Both groups then spend other atoms to make up for it, which hides most of the gain.
    share_elsewhere = divide_or_zero(elsewhere, total_error - atom_errors[busiest])
    component_is_local = gain > (share_elsewhere + 0.2) * atom_errors[busiest]
    weakest_fits_badly = times(atom_errors[weakest], batch.count) > 1.5 * times(total_error, uses[weakest])
    gain = jnp.where(component_is_local & weakest_fits_badly, 4 * gain, gain)

    twin = _fit_twin(batch, old[busiest], coefficients, components)
    twin = _unit(batch.constraint.project(twin[None])[0])
    distinct = (squared_norm(twin) > 0) & (jnp.abs(matmul(new, twin.conj())).max() <= max_cosine)
    pays = (gain > removal_costs[weakest]) & (weakest != busiest) & distinct
    return twin, (jnp.arange(len(new)) == weakest) & pays


def _unit(vector: Inexact[Array, " features"]) -> Inexact[Array, " features"]:
    """Quicker to compile than `normalise`. The batch is scaled, so only rounding errors are small enough to vanish."""
    return divide_or_zero(vector, sqrt_or_zero(squared_norm(vector)))


def _leading_components(batch: CodedBatch, users: Bool[Array, " n"], errors: Array) -> Inexact[Array, " n"]:
    """Every residual's component along the leading direction of those of the `users`, by power steps."""
    worst = batch.shards.best(jnp.where(users, errors, -1), lambda rows: gather(batch.residuals, rows), 1)[1]
    direction = _unit(worst[0])
    for _ in range(2):
        components = jnp.where(users, matmul(batch.residuals, direction.conj()), 0)
        direction = _unit(batch.shards.sum(matmul(components.conj(), batch.residuals)))
    return matmul(batch.residuals, direction.conj())


def _fit_twin(batch: CodedBatch, atom: Array, coefficients: Array, components: Array) -> Inexact[Array, " features"]:
    """The least-squares atom for those of an atom's signals on the side to which their components are skewed.

    One signal alone would bring along the errors of its other atoms, and no other signal would then choose the twin.
    """
    skews = times(components * coefficients.conj(), abs_squared(components))
    worse_off = (skews * batch.shards.sum(skews.sum()).conj()).real > 0
    weights = jnp.where(worse_off, times(coefficients.conj(), abs_squared(components)), 0)
    return batch.shards.sum(matmul(weights, batch.residuals) + (weights * coefficients).sum() * atom)
