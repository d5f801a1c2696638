"""Products with the transposed codes, by whichever of dense and sparse algebra is quicker."""

import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .._core.codes import scatter
from .._core.linalg import transposed_product
from .._runtime.chunks import chunk_entries, reduce_chunks
from .._runtime.dispatch import by_platform
from .._runtime.memory import require_room
from .base import CodedBatch


def require_room_for_gram(dictionary: Array) -> None:
    require_room(
        "the Gram matrix of the codes", (len(dictionary),) * 2, dictionary.dtype, "use KSVD or Gradient", copies=3
    )


def code_gram(batch: CodedBatch) -> Inexact[Array, "atoms atoms"]:
    """`A = ZᴴZ`."""
    codes = batch.codes
    n_atoms = codes.n_atoms
    slots = codes.values.shape[1]
    sparse = codes.indices is not None and n_atoms > 16 * slots

    def add(total: Array, values: Array, indices: Array) -> Array:
        if sparse:
            return total.at[indices[:, :, None], indices[:, None]].add(values.conj()[:, :, None] * values[:, None])
        dense = values if indices is None else scatter(values, indices, n_atoms)
        return total + transposed_product(dense, dense)

    size = max(2 * chunk_entries(), n_atoms**2) // (slots**2 if sparse else n_atoms)
    zeros = jnp.zeros_like(codes.values, shape=(n_atoms, n_atoms))
    return batch.shards.sum(reduce_chunks(add, zeros, codes.values, codes.indices, size=size))


def code_products(batch: CodedBatch, rows: Inexact[Array, "n features"]) -> Inexact[Array, "atoms features"]:
    """`Zᴴ @ rows`."""
    codes = batch.codes
    n_atoms = codes.n_atoms
    slots = codes.values.shape[1]
    features = rows.shape[1]

    def product(sparse: bool) -> Array:
        def add(total: Array, values: Array, indices: Array, rows: Array) -> Array:
            if sparse:
                return total.at[indices].add(values.conj()[:, :, None] * rows[:, None])
            return total + transposed_product(values if indices is None else scatter(values, indices, n_atoms), rows)

        size = max(2 * chunk_entries(), n_atoms * features) // (slots * features if sparse else n_atoms)
        zeros = jnp.zeros_like(rows, shape=(n_atoms, features))
        return reduce_chunks(add, zeros, codes.values, codes.indices, rows, size=size)

    # Accelerators are quick at products, and a scatter of rows is serial on a TPU and not reproducible on a GPU.
    has_many_atoms = codes.indices is not None and n_atoms > 32 * slots
    return batch.shards.sum(by_platform(product) if has_many_atoms else product(False))
