"""K-SVD."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Inexact

from ..chunks import by_platform
from ..linalg import abs_squared, adjoint, divide_or_zero, epsilon, matmul, normalise_or, squared_norm
from ..native import calls
from .base import CodedBatch, UpdateRule

# Under a mask, holds back the entries of an atom that its users hardly observe.
_DAMPING = 1e-3


class KSVD(UpdateRule):
    """Refits each atom in turn, with its coefficients, to what its users lack without it.

    The cost follows the number of non-zeros in the codes.

    Args:
        exact: Use the leading singular pair of that residual (Aharon et al. 2006), not one power
            step toward it (Rubinstein et al. 2008). It is slower and seldom learns better. Under a
            mask, where there is no such pair, it alternates the two fits until they settle.
    """

    exact: bool = eqx.field(static=True, default=False)

    def update(self, memory: None, dictionary: Array, batch: CodedBatch) -> tuple[None, Array]:
        values, indices = batch.codes.values, batch.codes.indices
        if indices is None:
            indices = jnp.broadcast_to(jnp.arange(len(dictionary), dtype=jnp.int32), values.shape)
        operands = dictionary, batch.residuals, indices, values, batch.mask
        use_kernel = not self.exact and calls.handles(dictionary)
        return None, by_platform(
            lambda on_cpu: _sweep(*operands, self.exact, 256 if on_cpu else 8192),
            (lambda: calls.ksvd_sweep(*operands, _DAMPING)) if use_kernel else None,
        )


class _Users(NamedTuple):
    """Some of the signals that use one atom. Rows past the last user are zero."""

    values: Inexact[Array, "n 1"]
    targets: Inexact[Array, "n features"]  # Their residuals without the atom.
    observed: Bool[Array, "n features"] | None

    def seen(self, atom: Array) -> Array:
        return atom[None] if self.observed is None else jnp.where(self.observed, atom[None], 0)

    def refitted(self, atom: Array) -> "_Users":
        products = (self.targets * atom.conj()[None]).sum(1)
        return self._replace(values=divide_or_zero(products, squared_norm(self.seen(atom)))[:, None])

    def moments(self) -> tuple[Array, Array, Array]:
        squares = abs_squared(self.values)
        weights = squares if self.observed is None else jnp.where(self.observed, squares, 0)
        return (self.values.conj() * self.targets).sum(0), weights.sum(0), squares.sum()


def _fit_atom(atom: Array, total: Callable[[Callable[[_Users], Any]], Any], exact: bool, masked: bool) -> Array:
    """The new atom. `total(f)` sums `f` over all of the atom's users."""

    def power_step(atom: Array, products: Array, weights: Array, energy: Array) -> Array:
        damping = _DAMPING * energy
        return normalise_or(divide_or_zero(products + damping * atom, weights + damping) if masked else products, atom)

    if exact and not masked:
        spectrum, vectors = jnp.linalg.eigh(total(lambda users: matmul(adjoint(users.targets), users.targets)))
        overlap = (vectors[:, -1] * atom).sum()
        leading = vectors[:, -1].conj() * jnp.where(overlap == 0, 1, jnp.sign(overlap))
        return normalise_or(jnp.where(spectrum[-1] > 0, leading, 0), atom)

    fitted = power_step(atom, *total(_Users.moments))
    if not exact:
        return fitted

    def alternate(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        rounds, _, atom = carry
        return rounds + 1, atom, power_step(atom, *total(lambda users: users.refitted(atom).moments()))

    def moving(carry: tuple[int, Array, Array]) -> Array:
        return (carry[0] < 50) & (squared_norm(carry[1] - carry[2]) > epsilon(atom))

    return lax.while_loop(moving, alternate, (1, atom, fitted))[2]


def _sweep(
    dictionary: Array,
    residuals: Array,
    indices: Array,
    values: Array,
    mask: Array | None,
    exact: bool,
    limit: int,
) -> Array:
    """Sorts the non-zeros by atom, then visits each atom's run of them in blocks of at most `limit`."""
    n_atoms, (count, slots) = len(dictionary), values.shape
    block = min(max(count * slots // n_atoms // 2, 16), limit, count)
    atom_of, order = lax.sort_key_val(
        jnp.where(values != 0, indices, n_atoms).ravel(),
        jnp.arange(values.size, dtype=jnp.int32),
        is_stable=False,
    )
    starts = jnp.searchsorted(atom_of, jnp.arange(n_atoms + 1, dtype=jnp.int32))
    order = jnp.pad(order, (0, block))

    def update_atom(residuals: Array, run: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        atom, start, end = run
        blocks = (end - start + block - 1) // block

        def gather(number: Array | int, residuals: Array) -> tuple[Array, _Users]:
            entries = lax.dynamic_slice_in_dim(order, start + number * block, block)
            inside = (start + number * block + jnp.arange(block) < end)[:, None]
            rows = entries // slots
            users = _Users(
                jnp.where(inside, values.ravel()[entries, None], 0),
                atom,
                None if mask is None else mask[rows],
            )
            targets = jnp.where(inside, residuals[rows], 0) + users.values * users.seen(atom)
            return jnp.where(inside[:, 0], rows, count), users._replace(targets=targets)

        def total(function: Callable[[_Users], Any]) -> Any:
            def add(number: Array, sums: Any) -> Any:
                return jax.tree.map(jnp.add, sums, function(gather(number, residuals)[1]))

            return lax.fori_loop(0, blocks, add, jax.tree.map(jnp.zeros_like, function(gather(0, residuals)[1])))

        fitted = _fit_atom(atom, total, exact, mask is not None)

        def refit(number: Array, residuals: Array) -> Array:
            rows, users = gather(number, residuals)
            return residuals.at[rows].set(
                users.targets - users.refitted(fitted).values * users.seen(fitted), mode="drop"
            )

        return lax.fori_loop(0, blocks, refit, residuals), fitted

    return lax.scan(update_atom, residuals, (dictionary, starts[:-1], starts[1:]))[1]
