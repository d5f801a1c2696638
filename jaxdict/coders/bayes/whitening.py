"""Whitens each signal and its atoms by the covariance `C = σ² I + Dᴴ diag(γ) D`, for Bayesian coding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from ..._core.cholesky import inverse_factor
from ..._core.linalg import adjoint, einsum, epsilon, matmul, squared_norm, times, zero_missing
from ..._runtime.chunks import anywhere
from ..problem import Problem


class Whitened(NamedTuple):
    """A missing entry is cut off from the rest, with a variance of 1."""

    whitener: Inexact[Array, "n features features"]  # T, with `Tᴴ T = C⁻¹`.
    atoms: Inexact[Array, "n features atoms"]  # T Dᴴ, before any `mask_factors`.
    signals: Inexact[Array, "n features"]  # T xᴴ
    log_determinant: Float[Array, " n"]

    def quality_factors(self) -> Inexact[Array, "n atoms"]:
        """`x C⁻¹ Dᴴ`, before any `mask_factors`."""
        return (self.signals.conj()[:, :, None] * self.atoms).sum(1)

    def residuals(self, noise: Float[Array, " n"]) -> Inexact[Array, "n features"]:
        """What the posterior mean leaves of each signal: `σ² x C⁻¹`."""
        return times(einsum("ni,nij->nj", self.signals.conj(), self.whitener), noise[:, None])


def noise_floors(problem: Problem, priors: Float[Array, "n atoms"]) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The noise variances below which rounding takes over, in one factorisation and in two."""
    first = 4 * epsilon(priors) * (priors.sum(1) + squared_norm(problem.signals))
    return first, 8 * epsilon(priors) * first


def whiten(problem: Problem, priors: Float[Array, "n atoms"], noise: Float[Array, " n"]) -> Whitened:
    """`noise` must be above 0, and no lower than the second of `noise_floors`.

    Beside a large prior, a small noise is lost in the rounding of `C`. Then a first factor, with the noise
    raised, takes out the large part, and a second one resolves the rest (shifted Cholesky QR).
    """
    dictionary = problem.dictionary
    count, features = problem.signals.shape
    weights = (priors if problem.mask_factors is None else priors * problem.mask_factors**2).astype(dictionary.dtype)
    # With the atoms' outer products laid out, the covariances are one matrix product over the chunk.
    if count > 1 and dictionary.size * features <= 1 << 24:
        outer = (dictionary.conj()[:, :, None] * dictionary[:, None]).reshape(len(dictionary), -1)
        covariance = matmul(weights, outer).reshape(count, features, features)
    else:
        covariance = matmul(adjoint(dictionary)[None] * weights[:, None], dictionary)

    seen = jnp.ones_like(problem.signals, bool) if problem.mask is None else problem.mask
    identity = jnp.eye(features, dtype=dictionary.dtype)[None]
    pairs = seen[:, :, None] & seen[:, None]
    floor = noise_floors(problem, priors)[0]
    raised = times(identity, jnp.maximum(noise, floor)[:, None, None])
    whitener, log_determinant = _factor(jnp.where(pairs, covariance + raised, identity))
    whitener = whitener if problem.mask is None else jnp.where(seen[:, None], whitener, 0)
    # Sums of squares of whitened atoms stay accurate where an explicit inverse would cancel.
    atoms = matmul(whitener.reshape(-1, features), adjoint(dictionary)).reshape(count, features, -1)
    first = Whitened(whitener, atoms, einsum("nij,nj->ni", whitener, problem.signals.conj()), log_determinant)
    ill_conditioned = noise < 16 * floor

    def refactor() -> Whitened:
        noise_part = times(matmul(whitener, adjoint(whitener)), noise[:, None, None])
        covariance = matmul(atoms * weights[:, None], adjoint(atoms)) + noise_part
        covariance *= 1 + 4 * epsilon(noise) * features**0.5 * identity  # Keeps it definite despite rounding.
        second, more = _factor(jnp.where(pairs & ill_conditioned[:, None, None], covariance, identity))
        signals = einsum("nij,nj->ni", second, first.signals)
        both = Whitened(matmul(second, whitener), matmul(second, atoms), signals, log_determinant + more)
        # A step of iterative refinement, on the true residual.
        fits = matmul(weights * both.quality_factors(), dictionary)
        defects = zero_missing(problem.signals - fits, problem.mask) - both.residuals(noise)
        corrections = einsum("nij,nj->ni", both.whitener, defects.conj())
        return both._replace(signals=signals + jnp.where(ill_conditioned[:, None], corrections, 0))

    return lax.cond(anywhere(ill_conditioned), refactor, lambda: first)


def _factor(covariance: Inexact[Array, "n features features"]) -> tuple[Array, Float[Array, " n"]]:
    whitener = inverse_factor(covariance)
    return whitener, -2 * jnp.log(jnp.diagonal(whitener, axis1=1, axis2=2).real).sum(1)
