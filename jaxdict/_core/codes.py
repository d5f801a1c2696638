"""Sparse codes and their per-signal status."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It loads `sparse`, which takes 0.2 seconds, only when that is used.
from jax import lax
from jaxtyping import Array, Inexact, Int

from .._runtime.blocks import Blocks, by_rows, rows_in_cache
from .._runtime.chunks import chunk_entries, map_chunks
from .._runtime.host import is_eager, namespace, on_host, to_device, to_host
from .._runtime.indexing import gather
from .._runtime.memory import require_room
from .._runtime.sharding import Layout, Shards
from .checks import Data, as_matrix, is_traced, working_dtype
from .linalg import matmul


class Status(enum.IntEnum):
    """How the coding of one signal ended.

    Examples:
        >>> codes = jd.encode(jd.OMP(1), np.eye(2), [[1.0, 0.0], [np.nan, 0.0]])
        >>> (codes.status == jd.Status.OK).tolist()
        [True, False]
    """

    OK = 0
    """The code meets its coder's optimality conditions."""
    NOT_CONVERGED = 1
    """The code is the best found, but the tolerance was not met, or the data's precision does not determine it."""
    NON_FINITE = 2
    """An observed entry or the dictionary held NaN or infinity, or the code overflowed. The code is zero."""
    INVALID_SETTING = 3
    """A traced setting of the coder was negative or not finite. The code is zero."""


class Codes(eqx.Module):
    """The codes `Z` of `X ≈ Z @ D`, for signals with any leading axes. Indexing picks signals, as it would from `X`.

    Attributes:
        values: The coefficients, `(..., slots)`. Unused slots hold 0.
        indices: The atom in each slot, 0 in unused ones. `None` if `values` has a slot for every atom.
        status: A `Status` for each signal.
        n_atoms: The number of atoms in the dictionary.

    Examples:
        >>> codes = jd.encode(jd.OMP(1), np.eye(3), [[0, 2, 0], [5, 0, 0], [0, 0, 7]])
        >>> codes[1:].values.tolist(), codes[1:].indices.tolist()
        ([[5.0], [7.0]], [[0], [2]])
    """

    values: Inexact[Array, "*batch slots"]
    indices: Int[Array, "*batch slots"] | None
    status: Int[Array, " *batch"]
    n_atoms: int = eqx.field(static=True)

    def dense(self) -> Inexact[Array, "*batch atoms"]:
        """The matrix `Z`. `np.asarray(codes)` gives it too.

        Returns:
            The coefficients, `(..., atoms)`.

        Examples:
            >>> jd.encode(jd.OMP(1), np.eye(3), [0, 2, 0]).dense().tolist()
            [0.0, 2.0, 0.0]
        """
        return self.values if self.indices is None else _dense(self)

    def to_scipy(self) -> "scipy.sparse.csr_array":
        """The matrix `Z` on the host, with only its non-zeros stored. Call it outside `jit`.

        Returns:
            A `scipy.sparse.csr_array` of `(signals, atoms)`. Leading axes are flattened, and one signal gives one row.

        Examples:
            >>> matrix = jd.encode(jd.OMP(2), np.eye(3), [[0, 2, 0], [5, 0, 1]]).to_scipy()
            >>> matrix.shape, matrix.nnz
            ((2, 3), 3)
        """
        values = np.asarray(self.values).reshape(-1, self.values.shape[-1])
        rows, slots = np.nonzero(values)
        atoms = slots if self.indices is None else np.asarray(self.indices).reshape(values.shape)[rows, slots]
        # scikit-learn refuses 64-bit indices.
        index_type = np.int32 if max(len(rows), len(values)) < 2**31 else np.int64
        positions = rows.astype(index_type), atoms.astype(index_type)
        return scipy.sparse.csr_array((values[rows, slots], positions), shape=(len(values), self.n_atoms))

    def decode(self, D: Data) -> Inexact[Array, "*batch features"]:
        """The signals `Z @ D`, without forming all of `Z`.

        Args:
            D: A dictionary of `n_atoms` atoms, `(atoms, features)`.

        Returns:
            The signals, `(..., features)`.

        Examples:
            >>> jd.encode(jd.OMP(1), np.eye(2), [3, 1]).decode(np.eye(2)).tolist()
            [3.0, 0.0]
        """
        dictionary = as_matrix("D", D, "atoms")
        if len(dictionary) != self.n_atoms:
            raise ValueError(f"D must have the {self.n_atoms} atoms of these codes, got shape {dictionary.shape}")
        return _decode(dictionary, self)

    def nonzeros(self) -> Int[Array, " *batch"]:
        """Counts the atoms that each signal uses.

        Returns:
            The counts, in the shape of `status`.

        Examples:
            >>> jd.encode(jd.OMP(2), np.eye(3), [[0, 2, 0], [5, 1, 0]]).nonzeros().tolist()
            [1, 2]
        """
        return _count_nonzeros(self.values)

    def usage(self) -> Int[Array, " atoms"]:
        """Counts the signals that use each atom.

        Returns:
            The counts, `(atoms,)`.

        Examples:
            >>> jd.encode(jd.OMP(2), np.eye(3), [[0, 2, 0], [5, 1, 0]]).usage().tolist()
            [1, 2, 0]
        """
        return _usage(Layout.of(self.values, self.values.ndim - 1), self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype, copy=copy)

    def __getitem__(self, index: Any) -> "Codes":
        parts = tuple(map(_as_index, index if isinstance(index, tuple) else (index,)))
        if not any(map(is_traced, jax.tree.leaves(parts))):
            np.broadcast_to(False, self.status.shape)[parts]  # Raises where JAX would clamp the index.
        eager = is_eager(self, parts)
        codes, parts = to_host((self, parts)) if eager else (self, parts)
        slots = (*parts, slice(None))
        indices = None if codes.indices is None else codes.indices[slots]
        picked = Codes(codes.values[slots], indices, codes.status[parts], self.n_atoms)
        return to_device(picked, like=self) if eager else picked

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator["Codes"]:
        return (self[position] for position in range(len(self)))


def _as_index(part: Any) -> Any:
    """JAX takes no lists or pandas series as indices."""
    if isinstance(part, jax.Array) or not np.ndim(part):
        return part
    return np.asarray(part, None if len(part) else int)


_TOO_DENSE = {"what": "the dense codes", "advice": "use decode, or values and indices"}


def _spread(codes: Codes) -> Array:
    require_room(shape=(*codes.values.shape[:-1], codes.n_atoms), dtype=codes.values.dtype, **_TOO_DENSE)  # type: ignore[arg-type]
    return scatter(codes.values, codes.indices, codes.n_atoms)


def _combined(dictionary: Array, codes: Codes) -> Array:
    return combine(codes.values, codes.indices, dictionary)


_dense = by_rows(_spread, 0, lambda codes: Blocks(rows_in_cache(codes.n_atoms), **_TOO_DENSE))  # type: ignore[arg-type]
_decode = by_rows(
    _combined,
    1,
    lambda dictionary, codes: Blocks(max(rows_in_cache(dictionary.shape[1] + codes.values.shape[-1]), 256)),
)


@on_host()
def _count_nonzeros(values: Array) -> Array:
    return namespace(values).count_nonzero(values, axis=-1)


@on_host(0)
def _usage(layout: Layout, codes: Codes) -> Array:
    if namespace(codes) is jnp:
        return layout.map(count_uses, (True,), False)(codes)
    used = codes.values != 0
    if codes.indices is None:
        return used.reshape(-1, codes.n_atoms).sum(0, dtype=np.int32)
    return np.bincount(codes.indices[used], minlength=codes.n_atoms).astype(np.int32)  # type: ignore[return-value]


def count_uses(shards: Shards, codes: Codes) -> Int[Array, " atoms"]:
    """`Codes.usage`, from inside a shard."""
    return shards.sum(sum_by_atom(codes, (codes.values != 0).astype(jnp.int32)))


def sum_by_atom(codes: Codes, amounts: Array) -> Array:
    """Adds up amounts, one for each slot and 0 in unused ones, over each atom's uses."""
    if codes.indices is None:
        return amounts.reshape(-1, codes.n_atoms).sum(0, dtype=amounts.dtype)
    atoms = jnp.where(codes.values != 0, codes.indices, codes.n_atoms)  # Skipping padding is quicker.
    zeros = jnp.zeros_like(amounts, shape=codes.n_atoms)
    return zeros.at[atoms.ravel()].add(amounts.ravel(), mode="drop", wrap_negative_indices=False)


def coefficients_of(codes: Codes, atoms: Int[Array, " few"]) -> Inexact[Array, "n few"]:
    """Some columns of the dense codes."""
    if codes.indices is None:
        return at_slots(codes.values, jnp.broadcast_to(atoms[None], (len(codes.values), len(atoms))))
    matches = codes.indices[:, :, None] == atoms.astype(codes.indices.dtype)[None, None]
    return jnp.where(matches, codes.values[:, :, None], 0).sum(1)


def at_slots(rows: Inexact[Array, "#n atoms"], indices: Int[Array, "n slots"] | None) -> Array:
    """From rows over all the atoms, the entries of the atoms in each slot."""
    return rows if indices is None else jnp.take_along_axis(rows, indices, axis=1, mode="promise_in_bounds")


def padded_indices(values: Array, indices: Array | None) -> Array | None:
    """The indices as `Codes` holds them: int32, and 0 in the slots that have no value."""
    if indices is None:
        return None
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(f"a code's indices must be integers, and come after its values, got {indices.dtype}")
    return jnp.where(values != 0, indices, 0).astype(jnp.int32)


def merge_repeats(codes: Codes) -> Codes:
    """Adds up the slots that hold the same atom, in the first of them. Usage counts and K-SVD rely on that.

    A code that names an atom out of range has failed.
    """
    if codes.indices is None:
        return codes
    in_range = ((codes.indices >= 0) & (codes.indices < codes.n_atoms)).all(1)
    status = jnp.where(in_range, codes.status, Status.NON_FINITE).astype(jnp.int32)
    count, slots = codes.values.shape
    rows = jnp.arange(count)[:, None]
    positions = jnp.arange(slots, dtype=jnp.int32)[None]
    if slots**2 <= 4 * codes.n_atoms:
        same = codes.indices[:, :, None] == codes.indices[:, None]
        first = jnp.where(same, positions[None], slots).min(2)
    else:
        table = jnp.full_like(codes.indices, slots, jnp.int32, (count, codes.n_atoms))
        first = table.at[rows, codes.indices].min(jnp.broadcast_to(positions, (count, slots)))[rows, codes.indices]
    values = jnp.zeros_like(codes.values).at[rows, first].add(codes.values)
    return dataclasses.replace(codes, values=values, indices=padded_indices(values, codes.indices), status=status)


@functools.partial(jax.jit, static_argnums=2)
def scatter(values: Array, indices: Array, n_atoms: int) -> Array:
    """Rows over all the atoms, from the values in some slots."""

    def spread(values: Array, indices: Array) -> Array:
        indices = jnp.where((indices == 0) & (values == 0), n_atoms, indices)  # Skipping padding is quicker.
        return jnp.zeros_like(values, shape=n_atoms).at[indices].add(values, mode="drop")

    return jnp.vectorize(spread, signature="(s),(s)->(k)")(values, indices)


@jax.jit
def combine(values: Array, indices: Array | None, dictionary: Array) -> Array:
    """`Z @ D`: the sum of each slot's atom times its value."""
    dtype = working_dtype(values, dictionary)
    values = values.astype(dtype)
    dictionary = dictionary.astype(dtype)
    if indices is None:
        return matmul(values, dictionary)
    *leading, slots = values.shape
    n_atoms, features = dictionary.shape

    def decode(through_dense: bool) -> Array:
        @jax.checkpoint
        def decode_chunk(values: Array, indices: Array) -> Array:
            if through_dense:
                return matmul(scatter(values, indices, n_atoms), dictionary)

            def term(slot: Array | int) -> Array:
                return values.T[slot][:, None] * gather(dictionary, indices.T[slot])

            return lax.fori_loop(1, slots, lambda slot, total: total + term(slot), term(0), unroll=20)

        rows = (array.reshape(math.prod(leading), slots) for array in (values, indices))
        size = max(chunk_entries() // (n_atoms if through_dense else features), 1)
        return map_chunks(decode_chunk, *rows, size=size, differentiable=True).reshape(*leading, features)

    if n_atoms <= 6 * slots:  # A matrix product does about 6 multiplications in the time that a gather adds one number.
        return decode(through_dense=True)
    return lax.platform_dependent(tpu=lambda: decode(through_dense=True), default=lambda: decode(through_dense=False))
