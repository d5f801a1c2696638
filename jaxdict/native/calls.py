"""Lays out operands as src/tasks.h reads them, and calls the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core.linalg import MAX_GRAM_ATOMS, divide_or_zero, matmul, normalise
from .._runtime.sharding import vary_like
from .library import enabled

PANEL = 64
PENALISED, BASIS_PURSUIT, SIMPLEX = range(3)  # The forms of the lasso.


def handles(dictionary: Array) -> bool:
    """Without a Gram matrix, pure JAX's batched products win."""
    return not jnp.iscomplexobj(dictionary) and len(dictionary) <= MAX_GRAM_ATOMS and enabled()


def _call(name: str, results: Sequence[tuple[tuple[int, ...], Any]], *operands: Array, **settings: Any) -> Any:
    structs = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    kernel = jax.ffi.ffi_call(f"jaxdict_{name}", structs, vmap_method="expand_dims")
    return vary_like(kernel(*operands, **settings), operands)


def _code(
    name: str,
    results: Sequence[tuple[tuple[int, ...], Any]],
    dictionary: Array,
    signals: Array,
    mask: Array | None,
    allowed: Array | None,
    parameters: Sequence[Array | None],
    gram_rows: int,
    **settings: Any,
) -> Any:
    """Calls a coder; returns the status, then a block of each of `results` for every signal.

    Each of the `parameters` has a row for each signal, or one for all. The Gram matrix is formed if `gram_rows` for
    each signal add up to more than it has.
    """
    count, features = signals.shape
    n_atoms = len(dictionary)
    padding = -len(dictionary) % PANEL

    def call(total: int, dictionary: Array, signals: Array, mask: Any, allowed: Any, parameters: Any) -> Any:
        unit_atoms, norms = normalise(dictionary)
        padded = jnp.pad(unit_atoms, ((0, padding), (0, 0)))
        panels = padded.reshape(-1, PANEL, features).swapaxes(1, 2)
        inverse_norms = jnp.pad(divide_or_zero(1.0, norms), (0, padding))
        has_gram = mask is None and total * gram_rows > n_atoms
        gram = matmul(unit_atoms, padded.T) if has_gram else jnp.zeros(0, dictionary.dtype)
        return _call(
            name,
            [((count, *shape), dtype) for shape, dtype in [((), jnp.int32), *results]],
            *(shared[None] for shared in (unit_atoms, panels, inverse_norms, gram)),
            signals,
            *(jnp.zeros(0, bool) if operand is None else operand for operand in (mask, allowed, *parameters)),
            **settings,
        )

    parameters = jax.tree.map(lambda value: value.astype(dictionary.dtype), list(parameters))
    operands = dictionary, signals, mask, allowed, parameters
    if mask is not None or not 0 < count * gram_rows <= n_atoms:
        return call(count, *operands)

    # These signals are too few for a Gram matrix, but a `vmap` may bring more of them to the same dictionary.
    few = jax.custom_batching.custom_vmap(functools.partial(call, count))

    @few.def_vmap
    def many(size: int, batched: list[Any], *operands: Any) -> Any:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        found = jax.vmap(functools.partial(call, count if batched[0] else count * size), axes)(*operands)
        return found, jax.tree.map(lambda _: True, found)

    return few(*operands)


def _shared(*settings: ArrayLike | None) -> list[Array | None]:
    return [None if setting is None else jnp.asarray(setting)[None] for setting in settings]


def omp(
    dictionary: Array,
    signals: Array,
    mask: Array | None,
    max_residual: Array,
    sparsity: int,
    allowed: Array | None = None,
    **settings: Any,
) -> tuple[Array, Array, Array]:
    """The status, indices and values."""
    results = [((sparsity,), jnp.dtype(jnp.int32)), ((sparsity,), dictionary.dtype)]
    return _code("omp", results, dictionary, signals, mask, allowed, _shared(max_residual), 8 * sparsity, **settings)


def lasso(
    dictionary: Array,
    signals: Array,
    mask: Array | None,
    start: Array | None,
    *,
    form: int = PENALISED,
    l1: Any = 0.0,
    l2: Any = 0.0,
    tolerance: Any,
    max_residual: Any = 0.0,
    **settings: Any,
) -> tuple[Array, Array]:
    """The status and values."""
    results = [((len(dictionary),), dictionary.dtype)]
    parameters = [jnp.atleast_2d(l1), *_shared(l2, tolerance, max_residual), start]
    return _code("lasso", results, dictionary, signals, mask, None, parameters, 64, form=form, **settings)


def bayes(
    dictionary: Array, signals: Array, mask: Array | None, *parameters: Array | None, **settings: Any
) -> tuple[Array, ...]:
    """The fields of a `Posterior`, given those of `evidence.Settings`."""
    results = [(shape, dictionary.dtype) for shape in [(len(dictionary),)] * 3 + [()] * 2]
    return tuple(_code("bayes", results, dictionary, signals, mask, None, _shared(*parameters), 0, **settings))


def solve_on_support(dictionary: Array, right: Array, l2: Array, support: Array, mask: Array | None) -> Array:
    """For each signal, solves `(D Dᵀ + l2 I) z = right` on its support, over its observed entries."""
    observed = jnp.zeros(0, bool) if mask is None else mask
    operands = dictionary[None], right, l2.reshape(1), support, observed
    return _call("support", [(right.shape, right.dtype)], *operands)[0]


def atom_sweep(dictionary: Array, gram: Array, neg_gradient: Array, step_size: Array, *, positive: bool) -> Array:
    results = [(dictionary.shape, dictionary.dtype)]
    return _call("sweep", results, dictionary, gram, neg_gradient, step_size, positive=positive)[0]


def ksvd_sweep(
    dictionary: Array,
    residuals: Array,
    indices: Array,
    values: Array,
    mask: Array | None,
    inertia: Array,
    **settings: Any,
) -> Array:
    results = [(dictionary.shape, dictionary.dtype), (residuals.shape, residuals.dtype)]
    observed = jnp.zeros(0, bool) if mask is None else mask
    return _call("ksvd", results, values, indices, dictionary, residuals, observed, inertia, **settings)[0]


def matching(
    signal: Array, allowed: Array, corners: Array, offsets: Array, window: Array, *, width: int, group: int
) -> Array:
    results = [((len(corners), group), jnp.dtype(jnp.int32))]
    return _call("matching", results, signal, allowed, corners, offsets, window, width=width)[0]


def combining(guide: Array, noisy: Array, variances: Array, members: Array, offsets: Array) -> tuple[Array, Array]:
    """The totals and the weights. Channels come first, and share their groups."""
    results = [(noisy.shape, noisy.dtype)] * 2
    return tuple(_call("combining", results, guide, noisy, variances, members[None], offsets[None]))


def _on_three_axes(array: Array | None, axes: int) -> Array:
    """The convolutional kernels take three sliding axes, where the array has its last `axes`."""
    if array is None:
        return jnp.zeros(0, bool)
    return jnp.expand_dims(array, range(array.ndim - axes, array.ndim - 2 * axes + 3))


def conv_lasso(
    atoms: Array,
    signals: Array,
    mask: Array | None,
    used: Array,
    per_atom: Sequence[Array],
    tolerance: Array,
    correlations: Array | None,
    gram: Array | None,
    **settings: Any,
) -> tuple[Array, Array]:
    """The status and values. `per_atom` holds `l1`, `l2` and the factors of the values."""
    axes = atoms.ndim - 2
    positions = [size - width + 1 for size, width in zip(signals.shape[2:], atoms.shape[2:], strict=True)]
    shape = len(signals), len(atoms), *positions
    results = [(shape[:1], jnp.int32), ((*shape[:2], *[1] * (3 - axes), *positions), atoms.dtype)]
    status, values = _call(
        "conv_lasso",
        results,
        *(_on_three_axes(array, axes) for array in (atoms[None], signals, mask)),
        jnp.pad(used, ((0, 0), (3 - axes, 0)), constant_values=1),
        *per_atom,
        tolerance[None],
        *(_on_three_axes(array, axes) for array in (correlations, None if gram is None else gram[None])),
        **settings,
    )
    return status, values.reshape(shape)


def conv_synthesis(values: Array, atoms: Array) -> Array:
    axes = atoms.ndim - 2
    size = [count + width - 1 for count, width in zip(values.shape[2:], atoms.shape[2:], strict=True)]
    results = [((len(values), atoms.shape[1], *[1] * (3 - axes), *size), atoms.dtype)]
    signals = _call("conv_synthesis", results, _on_three_axes(atoms[None], axes), _on_three_axes(values, axes))[0]
    return signals.reshape(*signals.shape[:2], *size)


def conv_support(atoms: Array, values: Array, right: Array, l2: Array, mask: Array | None) -> Array:
    """For each signal, solves a system with the lasso's Hessian on the support of `values`."""
    axes = atoms.ndim - 2
    operands = [_on_three_axes(array, axes) for array in (atoms[None], values, right)]
    results = [(operands[2].shape, right.dtype)]
    return _call("conv_support", results, *operands, l2, _on_three_axes(mask, axes))[0].reshape(right.shape)


def conv_statistics(values: Array, residuals: Array, lags: Sequence[int], window: Sequence[int]) -> tuple[Array, ...]:
    """The fields of conv/statistics.py's `Statistics`."""
    axes = len(lags)
    n_atoms = values.shape[1]
    shapes = [(n_atoms, n_atoms, *lags), (n_atoms, residuals.shape[1], *window)]
    results = [((*shape[:2], *[1] * (3 - axes), *shape[2:]), values.dtype) for shape in shapes]
    results += [((n_atoms,), values.dtype)] * 2
    operands = _on_three_axes(residuals, axes), _on_three_axes(values, axes)
    gram, products, uses, sizes = _call("conv_statistics", results, *operands)
    return gram.reshape(shapes[0]), products.reshape(shapes[1]), uses, sizes
