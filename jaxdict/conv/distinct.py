"""Picks one atom for each waveform from a learned dictionary."""

import numpy as np
import scipy
from jaxtyping import Int

from .._core.checks import Data, as_setting, require_instance
from .codes import Codes

_LEAST_REPEATS = 1.8  # Two events of somewhat different sizes.
_COMMON = 5  # How many times as frequent as their collision waveforms are, at least.
_COLLIDING = 3
_EMPTY = 0.001  # An end of a support that holds less of the atom's energy is no part of its waveform.
_LEAST_PART = 0.2  # In a smaller share of an atom's energy, any waveform may be found by chance.


def distinct_atoms(D: Data, codes: Codes, max_cosine: float = 0.9) -> Int[np.ndarray, " kept"]:
    """Picks one atom for each waveform. Call it outside `jit`.

    Given more atoms than there are waveforms, learning makes variants: the same waveform in another window, or along
    with a neighbour. They lower the error, but share out that waveform's events. This goes through the atoms from the
    most frequent down. It leaves out each that does not occur twice, that holds a kept one or is held in it, or that
    is a chance collision of a few far more frequent ones.

    Args:
        D: The dictionary, `(atoms, *support)`.
        codes: Some signals' codes over it.
        max_cosine: An atom holds another if, at some shift, its part under that one has a higher cosine with it.

    Returns:
        The numbers of the atoms to keep. Learn on from `D[kept]` for a few steps, so that they settle.

    Examples:
        >>> D = np.array([[1, -1, 0, 0], [0, 0, 1, -1], [1, 1, 1, 1]])
        >>> codes = jd.conv.Codes(jnp.array([[1, 0, 1, 0, 0], [1, 0, 1, 0, 1], [0, 1, 0, 1, 0]]), jnp.int32(0))
        >>> jd.conv.distinct_atoms(D, codes).tolist()
        [1, 2]
    """
    require_instance("codes", codes, Codes, "the result of jd.conv.encode")
    atoms, geometry = codes._checked_dictionary(D)
    limit = float(as_setting("max_cosine", max_cosine, positive=True, at_most=1))
    signed = np.iscomplexobj(codes.values) or bool(np.any(np.asarray(codes.values) < 0))
    unit = _unit(geometry.arrange(np.asarray(atoms), geometry.support))
    alike = _containment(unit, signed) > limit
    events = codes.events(within=max(min(geometry.along_sliding(geometry.support)) // 8, 1))
    sizes = np.abs(events.amplitude).astype(float)
    totals, squares = (np.bincount(events.atom, weights, len(atoms)) for weights in (sizes, sizes**2))
    repeats = totals**2 / np.where(squares > 0, squares, 1)  # The number of events, in which small ones count less.
    kept: list[int] = []
    for atom in np.argsort(-repeats, kind="stable"):
        if repeats[atom] < _LEAST_REPEATS or (alike[atom, kept] | alike[kept, atom]).any():
            continue
        common = [other for other in kept if repeats[other] > _COMMON * repeats[atom]]
        if not common or _cosine_with_collision(unit[atom], unit[common], signed) <= limit:
            kept.append(atom)
    return np.sort(np.array(kept, int))


def _unit(atoms: np.ndarray) -> np.ndarray:
    atoms = atoms.astype(np.result_type(atoms, float))
    norms = np.sqrt(np.sum(np.abs(atoms) ** 2, tuple(range(1, atoms.ndim)), keepdims=True))
    return atoms / np.where(norms > 0, norms, 1)


def _correlate(signal: np.ndarray, atoms: np.ndarray, mode: str = "full") -> np.ndarray:
    sliding = tuple(range(2, atoms.ndim))
    return scipy.signal.fftconvolve(signal[None], np.flip(atoms, sliding).conj(), mode, sliding).sum(1)


def _cosine_with_collision(atom: np.ndarray, others: np.ndarray, signed: bool) -> float:
    """With a sum of a few shifted `others`, which matching pursuit finds."""
    support = atom.shape[1:]
    residual = np.pad(atom, [(0, 0), *((width - 1, width - 1) for width in support)])
    for _ in range(_COLLIDING):
        products = _correlate(residual, others, "valid")
        best = np.unravel_index((np.abs(products) if signed else products.real).argmax(), products.shape)
        window = (slice(start, start + width) for start, width in zip(best[1:], support, strict=True))
        residual[:, *window] -= products[best] * others[best[0]]
    return np.sqrt(max(1 - np.sum(np.abs(residual) ** 2), 0))


def _containment(atoms: np.ndarray, signed: bool) -> np.ndarray:
    """The highest cosine of a part of each atom with the whole of each other."""
    sliding = tuple(range(2, atoms.ndim))
    energies = np.sum(np.abs(atoms) ** 2, 1, keepdims=True)
    extents = np.ones(energies.shape)
    for axis in sliding:
        profile = energies.sum(tuple(other for other in sliding if other != axis), keepdims=True)
        extents *= (profile.cumsum(axis) > _EMPTY) & (np.flip(np.flip(profile, axis).cumsum(axis), axis) > _EMPTY)

    def cosines(atom: np.ndarray, energy: np.ndarray) -> np.ndarray:
        products = _correlate(atom, atoms)
        parts = np.maximum(_correlate(energy, extents), _LEAST_PART)
        return ((np.abs(products) if signed else products.real) / np.sqrt(parts)).reshape(len(atoms), -1).max(1)

    return np.array(list(map(cosines, atoms, energies)))
