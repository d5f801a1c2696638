"""Products with the transposed codes, by whichever of dense and sparse algebra is quicker."""

import jax.numpy as jnp
from jaxtyping import Array, Inexact

from ..chunks import sum_chunks
from ..codes import Codes, scatter
from ..linalg import transposed_product

_CHUNK_ENTRIES = 1 << 21


def code_gram(codes: Codes) -> Inexact[Array, "atoms atoms"]:
    """`A = ZᴴZ`."""
    n_atoms, slots = codes.n_atoms, codes.values.shape[1]
    sparse = codes.indices is not None and n_atoms > 16 * slots

    def product(values: Array, indices: Array) -> Array:
        if sparse:
            blank = jnp.zeros_like(values, shape=(n_atoms, n_atoms))
            return blank.at[indices[:, :, None], indices[:, None]].add(values.conj()[:, :, None] * values[:, None])
        dense = values if indices is None else scatter(values, indices, n_atoms)
        return transposed_product(dense, dense)

    size = max(_CHUNK_ENTRIES, n_atoms**2) // (slots**2 if sparse else n_atoms)
    return sum_chunks(product, codes.values, codes.indices, size=size)


def code_products(codes: Codes, rows: Inexact[Array, "n features"]) -> Inexact[Array, "atoms features"]:
    """`Zᴴ @ rows`."""
    n_atoms, slots, features = codes.n_atoms, codes.values.shape[1], rows.shape[1]
    sparse = codes.indices is not None and n_atoms > 32 * slots

    def product(values: Array, indices: Array, rows: Array) -> Array:
        if sparse:
            blank = jnp.zeros_like(rows, shape=(n_atoms, features))
            return blank.at[indices].add(values.conj()[:, :, None] * rows[:, None])
        return transposed_product(values if indices is None else scatter(values, indices, n_atoms), rows)

    size = max(_CHUNK_ENTRIES, n_atoms * features) // (slots * features if sparse else n_atoms)
    return sum_chunks(product, codes.values, codes.indices, rows, size=size)
