"""`encode`, which gives every coder the same checks, sharding and status."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.checks import Data, as_array, as_mask, as_matrix, as_signals, require_instance, working_dtype
from .._core.codes import Codes, Status, merge_repeats, padded_indices
from .._core.frames import column_names, with_mask_by_columns
from .._core.linalg import largest_entries, zero_missing
from .._runtime.blocks import Blocks, rows_in_cache
from .._runtime.buckets import bucket
from .._runtime.chunks import chunk_entries, chunk_size, map_chunks
from .._runtime.derivatives import differentiated_as
from .._runtime.host import cast, finished, is_eager, padded, to_device, to_host
from .._runtime.memory import require_room
from .._runtime.sharding import Layout
from .base import Coder
from .settings import broadcast_settings, settings_are_valid, split_settings

Solve = Callable[[Any, Array, Array, Array | None, Array | None], Any]
"""From a coder, a dictionary, a matrix of signals, their mask and their start, to a result that has a status."""

_TOO_MANY = "code fewer signals at a time, or set sparsity on a coder that has it"


def encode(coder: Coder, D: Data, X: Data, mask: Data | None = None, start: Codes | Data | None = None) -> Codes:
    """Finds sparse codes `Z` with `X ≈ Z @ D`.

    Args:
        coder: The method and its settings, such as `OMP(8)`.
        D: The dictionary, `(atoms, features)`. Atoms may have any norm.
        X: Signals, `(..., features)`.
        mask: True where `X` is observed. Other entries are never read, and may be NaN.
        start: Earlier codes of these signals, as `Codes` or `(..., atoms)`, for the lassos, `BasisPursuit` and
            `Simplex`. It changes the time taken, and not the optimum.

    Returns:
        The codes, with the leading axes of `X` and a status for each signal.

    Examples:
        >>> codes = jd.encode(jd.OMP(2), np.eye(3), [3.0, 0.5, -2.0])
        >>> codes.dense().tolist()
        [3.0, 0.0, -2.0]
    """
    require_instance("coder", coder, Coder, "jd.OMP(8)")
    dictionary, signals, observed = checked_arrays(D, X, mask)
    if start is not None:
        start = _checked_start(coder, start, (*signals.shape[:-1], len(dictionary)))
    return run_solver(call_solve, coder, dictionary, signals, observed, start)


def checked_arrays(D: Data, X: Data, mask: Data | None) -> tuple[Array, Array, Array | None]:
    dictionary = as_matrix("D", D, "atoms")
    X, mask = with_mask_by_columns("X", X, mask, column_names(D))
    signals = as_signals("X", X, dictionary)
    return dictionary, signals, as_mask(mask, signals.shape, of=X)


def _checked_start(coder: Coder, start: Codes | Data, shape: tuple[int, ...]) -> Array:
    if not coder.takes_start:
        raise ValueError(f"start must be None: {type(coder).__name__} cannot start from earlier codes")
    values = start.dense() if isinstance(start, Codes) else as_array("start", start)
    if values.shape != shape:
        raise ValueError(f"start must hold a code for each signal of X, shape {shape}, got {values.shape}")
    return values


def run_solver(
    solve: Solve,
    coder: Coder,
    dictionary: Array,
    signals: Array,
    mask: Array | None,
    start: Any = None,
    blocks: Blocks | None = None,
) -> Any:
    """Compiles `solve`, and runs it on blocks of the signals, or on each device's own."""
    if is_eager(coder, dictionary, signals, mask, start):
        per_signal, shared = split_settings(coder)
        rows = signals, mask, start, broadcast_settings(per_signal, signals.shape[:-1])
        dictionary = cast(dictionary, working_dtype(dictionary, signals))
        if coder.joint:
            return _solve_sets(solve, shared, dictionary, rows)
        program = functools.partial(_solve_block, solve)
        return (blocks or coding_blocks(shared, dictionary)).map(
            program, (shared, dictionary), rows, signals.shape[:-1]
        )
    layout = Layout.of(signals, signals.ndim - 1)
    if coder.joint and layout.spec and layout.spec[-1]:
        raise ValueError("X must not have a jointly coded set split over devices; shard a leading axis of sets")
    arrays = dictionary, signals, mask, start
    return finished(_solve_on_shards(layout, solve, coder, *arrays), reading=arrays)


def coding_blocks(coder: Coder, dictionary: Array) -> Blocks:
    """NaN pads them, since no coder works on such a signal."""
    on_cpu = jax.default_backend() == "cpu"
    limit = chunk_size(coder.bytes_per_signal(dictionary), on_cpu)
    in_kernel = on_cpu and coder.cpu_kernel(dictionary) is not None
    # Each call has to repay a Gram matrix.
    limit = max(12 * limit, 3 * len(dictionary)) if in_kernel else 4 * limit if on_cpu else limit
    return Blocks(limit, one_call=in_kernel, threaded=not in_kernel, fill=math.nan, what="the codes", advice=_TOO_MANY)


def _solve_sets(solve: Solve, coder: Coder, dictionary: Array, rows: tuple) -> Any:
    """A set is never cut, but it may be padded."""
    program = functools.partial(_solve_block, solve)
    if rows[0].ndim == 1:
        return finished(program(coder, dictionary, *rows), reading=rows)
    *sets, count, _ = rows[0].shape
    size = bucket(count) if coder.takes_padding else count
    shared = to_device((coder, dictionary), like=rows)
    rows = jax.tree.map(lambda leaf: padded(leaf, (*sets, size)), to_host(rows))
    if sets:
        blocks = coding_blocks(coder, dictionary)
        result = blocks._replace(limit=max(blocks.limit // max(size, 1), 1)).map(program, shared, rows, tuple(sets))
    else:
        result = jax.block_until_ready(program(*shared, *rows))
    own = (slice(None),) * len(sets) + (slice(count),)
    return to_device(jax.tree.map(lambda leaf: leaf[own], to_host(result)), like=shared)


@functools.partial(jax.jit, static_argnums=0)
def _solve_block(solve: Solve, shared: Coder, dictionary: Array, *rows: Any) -> Any:
    *arrays, per_signal = rows
    return solve_locally(solve, eqx.combine(per_signal, shared), dictionary, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve_on_shards(layout: Layout, solve: Solve, coder: Coder, dictionary: Array, signals: Array, *rows: Any) -> Any:
    per_signal, shared = split_settings(coder)
    per_signal = broadcast_settings(per_signal, signals.shape[:-1])

    def local(_: Any, shared: Coder, dictionary: Array, per_signal: Any, *rows: Any) -> Any:
        return solve_locally(solve, eqx.combine(per_signal, shared), dictionary, *rows)

    return layout.map(local, (False, False, True, True, True, True), True)(
        shared, dictionary, per_signal, signals, *rows
    )


def penalties_of(coder: Coder, codes: Codes) -> Array:
    """`coder.penalty(codes)`, outside `jit`."""
    if coder.joint:
        return coder.penalty(codes)
    per_signal, shared = split_settings(coder)
    rows = codes, broadcast_settings(per_signal, codes.status.shape)
    return Blocks(rows_in_cache(codes.n_atoms)).map(_penalise_block, (shared,), rows, codes.status.shape)


@jax.jit
def _penalise_block(shared: Coder, codes: Codes, per_signal: Any) -> Array:
    return eqx.combine(per_signal, shared).penalty(codes)


def encode_locally(coder: Coder, dictionary: Array, signals: Array, mask: Array | None) -> Codes:
    """`encode`, for checked arrays within one shard."""
    return solve_locally(call_solve, coder, dictionary, signals, mask, None)


@functools.partial(jax.jit, static_argnums=0)  # So that a coder is traced once for all the programs that use it.
def solve_locally(
    solve: Solve, coder: Coder, dictionary: Array, signals: Array, mask: Array | None, start: Array | None
) -> Any:
    """Calls `solve` on a non-empty matrix of signals in the working dtype, and restores the leading axes."""
    per_signal, shared = split_settings(coder)
    per_signal = broadcast_settings(per_signal, signals.shape[:-1])
    if coder.joint and signals.ndim > 2:

        def solve_set(per_signal: Any, *rows: Any) -> Any:
            return solve_locally(solve, eqx.combine(per_signal, shared), dictionary, *rows)

        return jax.vmap(solve_set)(per_signal, signals, mask, start)

    dtype = working_dtype(dictionary, signals)
    leading = signals.shape[:-1]
    count = math.prod(leading)
    dictionary = dictionary.astype(dtype)
    coder.check_dictionary(dictionary)
    if start is not None:
        start = (start if jnp.iscomplexobj(dictionary) else start.real).astype(dtype)

    def as_rows(array: Array) -> Array:
        return jnp.zeros((1, array.shape[-1]), array.dtype) if count == 0 else array.reshape(count, array.shape[-1])

    def solve_rows(per_signal: Any, *rows: Any) -> Any:
        return _solve_with_status(solve, eqx.combine(per_signal, shared), dictionary, *rows)

    rows = jax.tree.map(as_rows, (per_signal, signals.astype(dtype), mask, start))
    if not jax.export.is_symbolic_dim(count):
        result = solve_rows(*rows)
    elif coder.joint:
        raise ValueError(f"X must have a fixed number of signals in a jointly coded set, got shape {signals.shape}")
    else:
        result = map_chunks(solve_rows, *rows, size=chunk_size(coder.bytes_per_signal(dictionary), on_cpu=False))
    return jax.tree.map(lambda leaf: leaf[:count].reshape((*leading, *leaf.shape[1:])), result)


def _solve_with_status(solve: Solve, coder: Coder, dictionary: Array, *rows: Any) -> Any:
    """Reports a bad dictionary or setting in the result's status, and zeroes the rows that failed."""
    finite = largest_entries(dictionary).max() < jnp.inf
    result = solve(coder, jnp.where(finite, dictionary, 0), *rows)
    matrices = [leaf for leaf in jax.tree.leaves(result) if leaf.ndim > 1]
    require_room("the codes", matrices[0].shape, matrices[0].dtype, _TOO_MANY, copies=len(matrices))

    status = jnp.where(finite, result.status, Status.NON_FINITE)
    status = jnp.where(settings_are_valid(coder), status, Status.INVALID_SETTING)
    solved = status < Status.NON_FINITE
    result = jax.tree.map(lambda leaf: jnp.where(solved[:, None] if leaf.ndim > 1 else solved, leaf, 0), result)
    return dataclasses.replace(result, status=status.astype(jnp.int32))


def call_solve(coder: Coder, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Codes:
    """Gives an override of `Coder.solve` the clean chunks that it is promised. The default makes its own."""
    if type(coder).solve is Coder.solve or coder._takes_raw_signals:
        return coder.solve(dictionary, signals, mask, start)
    # Chunks are large, because an override may call a kernel or form a Gram matrix for each.
    size = max(2 * chunk_entries() // sum(dictionary.shape), 256)
    if coder.joint or len(signals) <= size:
        return _solve_clean_chunk(coder, dictionary, signals, mask, start)

    def in_chunks(coder: Coder, dictionary: Array, *rows: Any, differentiable: bool = False) -> Codes:
        per_signal, shared = split_settings(coder)

        def solve_chunk(per_signal: Any, *rows: Any) -> Codes:
            return _solve_clean_chunk(eqx.combine(per_signal, shared), dictionary, *rows)

        return map_chunks(solve_chunk, per_signal, *rows, size=size, differentiable=differentiable)

    solve = differentiated_as(functools.partial(in_chunks, differentiable=True), in_chunks)
    return solve(coder, dictionary, signals, mask, start)


def _solve_clean_chunk(coder: Coder, dictionary: Array, signals: Array, mask: Array | None, start: Any) -> Codes:
    signals = zero_missing(signals, mask)
    finite = jnp.isfinite(signals).all(1)
    options = {} if start is None else {"start": jnp.where(jnp.isfinite(start), start, 0)}
    codes = coder.solve(dictionary, jnp.where(finite[:, None], signals, 0), mask, **options)
    codes = _checked_codes(f"{type(coder).__name__}.solve", codes, len(signals), dictionary)
    status = jnp.where(finite & jnp.isfinite(codes.values).all(1), codes.status, Status.NON_FINITE)
    return merge_repeats(dataclasses.replace(codes, status=status))


def _checked_codes(source: str, codes: Codes, count: int, dictionary: Array) -> Codes:
    """What a coder of the user's returned, in the usual dtypes."""
    require_instance(f"the result of {source}", codes, Codes, "jd.Codes(values, indices, status, n_atoms)")
    n_atoms = len(dictionary)
    shape = jnp.shape(codes.values)
    expected = (count, n_atoms) if codes.indices is None else (count, *jnp.shape(codes.indices)[-1:])
    if shape != expected or (codes.indices is not None and jnp.shape(codes.indices) != shape):
        raise ValueError(f"{source} must return values, and any indices, of shape {expected}, got {shape}")
    if jnp.shape(codes.status) not in ((), (count,)) or codes.n_atoms != n_atoms:
        raise ValueError(
            f"{source} must return a status of shape {(count,)} and n_atoms={n_atoms}, "
            f"got {jnp.shape(codes.status)} and {codes.n_atoms}"
        )
    values = jnp.asarray(codes.values, dictionary.dtype)
    indices = padded_indices(values, codes.indices)
    return Codes(values, indices, jnp.broadcast_to(jnp.asarray(codes.status, jnp.int32), count), n_atoms)
