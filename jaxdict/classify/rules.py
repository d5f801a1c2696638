"""The two rules of Yang et al. (2011), which turn a signal's codes into an error for each class.

Both take atoms as `(classes, atoms_per_class, features)`. A signal that cannot be coded gets NaN.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.codes import Status
from .._core.linalg import einsum, matmul, squared_norm
from ..coders.encode import encode_locally
from ..coders.lasso import Lasso

Atoms = Float[Array, "classes atoms_per_class features"]
Signals = Float[Array, "n features"]
Mask = Bool[Array, "n features"] | None
Errors = Float[Array, "n classes"]


def global_errors(coder: Lasso, mean_weight: Array, atoms: Atoms, means: Array, signals: Signals, mask: Mask) -> Errors:
    """`|x − zᶜDᶜ|² + mean_weight |z − mᶜ|²`, from one code over all the atoms."""
    codes = encode_locally(coder, atoms.reshape(-1, signals.shape[1]), signals, mask)
    solved = (codes.status < Status.NON_FINITE)[:, None]
    counted = solved if mask is None else solved & mask
    fits = einsum("nck,ckf->ncf", codes.values.reshape(len(signals), *atoms.shape[:2]), atoms)
    squared_residuals = squared_norm(jnp.where(counted[:, None], signals[:, None] - fits, 0))
    distances = squared_norm(codes.values[:, None] - means[None])
    return jnp.where(solved, squared_residuals + mean_weight.astype(distances.dtype) * distances, jnp.nan)


def local_errors(coder: Lasso, mean_weight: Array, atoms: Atoms, means: Array, signals: Signals, mask: Mask) -> Errors:
    """`½|x − zDᶜ|² + l1 |z|₁ + mean_weight |z − mᶜ|²`, from a code over each class's atoms alone."""

    def class_error(own: tuple[Array, Array]) -> Array:
        dictionary, mean = own
        codes = encode_locally(coder, dictionary, signals, mask)
        solved = codes.status < Status.NON_FINITE
        counted = solved[:, None] if mask is None else solved[:, None] & mask
        fidelity = squared_norm(jnp.where(counted, signals - matmul(codes.values, dictionary), 0)) / 2
        sparsity = coder.l1.astype(fidelity.dtype) * jnp.abs(codes.values).sum(1)
        distance = squared_norm(codes.values - mean[None])
        return jnp.where(solved, fidelity + sparsity + mean_weight.astype(distance.dtype) * distance, jnp.nan)

    return lax.map(class_error, (atoms, means)).T
