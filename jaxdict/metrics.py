"""Measures of reconstructions and of dictionaries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ._core.checks import (
    Data,
    as_inexact,
    as_mask,
    as_matrix,
    as_setting,
    as_signals,
    require_instance,
    working_dtype,
)
from ._core.codes import Codes
from ._core.frames import column_names, with_columns
from ._core.linalg import cosines, divide_or_zero, highest_cosines, normalise
from ._runtime.host import cast, finished, namespace, on_host


def _pair(reference: Data, estimate: Data) -> tuple[Array, Array]:
    a = as_inexact("reference", reference)
    b = as_inexact("estimate", with_columns("estimate", estimate, column_names(reference)))
    if a.shape != b.shape or a.size == 0:
        raise ValueError(f"reference and estimate must have one non-empty shape, got {a.shape} and {b.shape}")
    return cast(a, working_dtype(a, b)), cast(b, working_dtype(a, b))


def _norm(array: Array) -> Array:
    """At any scale."""
    if namespace(array) is jnp:
        return normalise(array.ravel())[1]
    sizes = np.abs(array)
    peak = sizes.max()
    return peak * np.sqrt(np.square(sizes / peak).sum()) if 0 < peak < np.inf else peak


def _unit_atoms(dictionary: Array) -> Array:
    return normalise(dictionary.astype(working_dtype(dictionary)))[0]


def psnr(reference: Data, estimate: Data, peak: ArrayLike) -> Float[Array, ""]:
    """Peak signal-to-noise ratio, `10 log₁₀(peak² / mean |reference − estimate|²)`.

    Args:
        reference: The clean signal.
        estimate: Of the same shape.
        peak: The range of the units: 255 for 8-bit images.

    Returns:
        The ratio in decibels.

    Examples:
        >>> round(jd.metrics.psnr(np.zeros(4, np.uint8), np.full(4, 16, np.uint8), 255).item(), 2)
        24.05
    """
    return _psnr(*_pair(reference, estimate), as_setting("peak", peak, positive=True))


@on_host()
def _psnr(a: Array, b: Array, peak: Array) -> Array:
    return 20 * namespace(a).log10(peak.astype(a.real.dtype) * a.size**0.5 / _norm(a - b))


def relative_error(reference: Data, estimate: Data, mask: Data | None = None) -> Float[Array, ""]:
    """`|reference − estimate| / |reference|`.

    Args:
        reference: The signals.
        estimate: Of the same shape.
        mask: True for the entries to count; by default all.

    Returns:
        One number, which is 0 if the two are equal.

    Examples:
        >>> jd.metrics.relative_error([4.0, 0.0], [4.0, 1.0]).item()
        0.25
    """
    a, b = _pair(reference, estimate)
    return _relative_error(a, b, as_mask(mask, a.shape, of=reference))


@on_host()
def _relative_error(a: Array, b: Array, mask: Array | None) -> Array:
    xp = namespace(a)
    if mask is not None:
        a = xp.where(mask, a, 0)
        b = xp.where(mask, b, 0)
    error = _norm(a - b)
    return error / xp.where(error == 0, 1, _norm(a))


def atom_usage(codes: Codes) -> Int[Array, " atoms"]:
    """`codes.usage()`.

    Args:
        codes: From `encode`.

    Returns:
        The number of signals that use each atom.

    Examples:
        >>> jd.metrics.atom_usage(jd.encode(jd.OMP(1), np.eye(2), [[3, 1], [2, 0]])).tolist()
        [2, 0]
    """
    require_instance("codes", codes, Codes, "the result of jd.encode")
    return codes.usage()


def usage_concentration(codes: Codes) -> Float[Array, ""]:
    """How unevenly the atoms are used. Over 0.8 means wasted atoms.

    Args:
        codes: From `encode`.

    Returns:
        The share of all uses that goes to the most used fifth of the atoms.

    Examples:
        >>> jd.metrics.usage_concentration(jd.encode(jd.OMP(1), np.eye(2), [[3, 1], [2, 0]])).item()
        1.0
    """
    return _concentration(atom_usage(codes))


@jax.jit
def _concentration(counts: Array) -> Array:
    usage = jnp.sort(counts, descending=True).astype(float)
    return divide_or_zero(usage[: -(-len(usage) // 5)].sum(), usage.sum())


def coherence(D: Data) -> Float[Array, ""]:
    """Mutual coherence, `max |d_j · d_k| / (|d_j| |d_k|)` over two different atoms.

    Args:
        D: The dictionary, `(atoms, features)`.

    Returns:
        A number from 0 to 1.

    Examples:
        >>> round(jd.metrics.coherence([[1, 0], [3, 4]]).item(), 3)
        0.6

    References:
        [Donoho and Elad 2003](references.md#learning).
    """
    dictionary = as_matrix("D", D, "atoms")
    return finished(_coherence(dictionary), reading=dictionary)


@jax.jit
def _coherence(dictionary: Array) -> Array:
    unit = _unit_atoms(dictionary)
    return highest_cosines(unit, jnp.zeros(len(unit))).max()


def atoms_recovered(reference: Data, estimate: Data, tolerance: ArrayLike = 0.01) -> Int[Array, ""]:
    """Counts the true atoms that were learned: those with a match at `1 − |cosine| < tolerance`.

    Args:
        reference: The true atoms.
        estimate: The learned ones, in any order, of any norm and sign.
        tolerance: How near a match has to be.

    Returns:
        The count.

    Examples:
        >>> jd.metrics.atoms_recovered(np.eye(2), [[0, -3], [1, 1]]).item()
        1

    References:
        [Aharon et al. 2006](references.md#learning).
    """
    truth = as_matrix("reference", reference, "atoms")
    found = as_signals("estimate", as_matrix("estimate", estimate, "atoms"), truth)
    return finished(_atoms_recovered(truth, found, as_setting("tolerance", tolerance)), reading=(truth, found))


@jax.jit
def _atoms_recovered(truth: Array, found: Array, tolerance: Array) -> Array:
    dtype = working_dtype(truth, found)
    nearest = cosines(_unit_atoms(truth.astype(dtype)), _unit_atoms(found.astype(dtype))).max(1)
    return (1 - nearest < tolerance.astype(nearest.dtype)).sum()
