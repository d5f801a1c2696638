"""Reads and writes whole rows by their positions. A TPU would run a scatter of rows as a serial loop."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int


def gather(table: Array, indices: Int[Array, "..."]) -> Array:
    """`table[indices]`, for indices known to be in range. The checks would keep it from vectorising."""
    has_rows = table.ndim > 1 and jnp.issubdtype(table.dtype, jnp.inexact)
    return _gather_rows(table, indices) if has_rows else _gather(table, indices)


def _gather(table: Array, indices: Array) -> Array:
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


_gather_rows = jax.custom_jvp(_gather)


@_gather_rows.defjvp
def _gather_rows_rule(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The transpose of a gather is a scatter, and that of a product is another product."""
    table, indices = primals

    def by_product(rows: Array) -> Array:
        choices = jax.nn.one_hot(indices, rows.shape[0], dtype=rows.dtype)
        return jnp.tensordot(choices, rows, 1, precision=lax.Precision.HIGHEST)

    tangent = lax.platform_dependent(tangents[0], tpu=by_product, default=lambda rows: _gather(rows, indices))
    return _gather_rows(table, indices), tangent


def put_rows(array: Array, positions: Int[Array, " few"], rows: Array) -> Array:
    """`array.at[positions].set(rows)`."""

    def by_selection() -> Array:
        numbers = jnp.arange(len(positions), dtype=jnp.int32)
        sources = jnp.full_like(numbers, -1, shape=len(array)).at[positions].set(numbers)
        return jnp.where((sources >= 0).reshape(-1, *[1] * (array.ndim - 1)), gather(rows, sources.clip(0)), array)

    if array.ndim == 1:
        return array.at[positions].set(rows)
    return lax.platform_dependent(tpu=by_selection, default=lambda: array.at[positions].set(rows))
