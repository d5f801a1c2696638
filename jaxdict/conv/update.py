"""Improves the atoms, given the statistics of their codes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._core.linalg import divide_or_zero, sqrt_or_zero, times
from .._core.proximal import FISTA
from .fourier import fast_length, invert, resized, transform
from .problem import over_positions
from .statistics import margins

Projection = Callable[[Array, Array], Array]
"""From any atoms, and ones to fall back on, to the nearest allowed unit atoms."""

_STEPS = 12


class Hessian:
    """Of the squared error in the atoms: a convolution with the codes' Gram matrix."""

    def __init__(self, gram: Inexact[Array, "atoms atoms *lags"]) -> None:
        self.support = tuple((lags + 1) // 2 for lags in gram.shape[2:])
        self.lengths = tuple(map(fast_length, gram.shape[2:]))
        self.spectra = transform(gram, self.lengths)

    def __call__(self, atoms: Array) -> Array:
        return self._from_spectra((self.spectra[:, :, None] * transform(atoms, self.lengths)[None]).sum(1), atoms)

    def own_energies(self, atoms: Array) -> Float[Array, " atoms"]:
        """`|z_k ∗ d_k|²`."""
        diagonal = jnp.moveaxis(jnp.diagonal(self.spectra), -1, 0)[:, None]
        products = atoms.conj() * self._from_spectra(diagonal * transform(atoms, self.lengths), atoms)
        return jnp.maximum(products.real.reshape(len(atoms), -1).sum(1), 0)

    def bounds(self, energies: Array) -> Float[Array, " atoms"]:
        """A diagonal matrix that is at least the Hessian, by Gershgorin's theorem at each frequency."""
        roots = sqrt_or_zero(energies)
        sizes = jnp.abs(lax.stop_gradient(self.spectra)).reshape(len(roots), len(roots), -1)
        return roots * (sizes * divide_or_zero(1.0, roots)[None, :, None]).sum(1).max(1)

    def _from_spectra(self, spectra: Array, like: Array) -> Array:
        return resized(invert(spectra, self.lengths, like), self.support, [1 - width for width in self.support])


def update_atoms(
    atoms: Inexact[Array, "atoms channels *support"],
    hessian: Hessian,
    products: Inexact[Array, "atoms channels *window"],
    energies: Float[Array, " atoms"],
    inertia: Float[Array, " atoms"],
    project: Projection,
) -> Array:
    """Minimises the batch's squared error, plus `inertia` times each atom's squared move, by projected FISTA."""
    neg_gradient = resized(products, atoms.shape[2:], [-margin for margin in margins(atoms.shape[2:])])
    step_sizes = over_positions(divide_or_zero(1.0, hessian.bounds(energies) + inertia), atoms)
    inertia = over_positions(inertia, atoms)

    def projected_step(start: Array) -> Array:
        move = start - atoms
        return project(start + times(neg_gradient - hessian(move) - times(move, inertia), step_sizes), atoms)

    def total(entries: Array) -> Array:
        return entries.sum(keepdims=True)

    return FISTA.start(atoms, total).advance(projected_step, total, _STEPS).values
