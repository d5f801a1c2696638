"""Picks one atom for each waveform from a learned dictionary."""

import numpy as np
import scipy
from jaxtyping import Int

from .._core.checks import Data, as_setting, require_instance
from .codes import Codes

_LEAST_REPEATS = 1.8  # Two events of somewhat different sizes.
_EMPTY = 0.001  # An end of a support that holds less of the atom's energy is no part of its waveform.
_LEAST_PART = 0.2  # In a smaller share of an atom's energy, any waveform may be found by chance.


def distinct_atoms(D: Data, codes: Codes, max_cosine: float = 0.9) -> Int[np.ndarray, " kept"]:
    """Picks one atom for each waveform. Call it outside `jit`.

    Given more atoms than there are waveforms, learning makes variants: the same waveform in another window, or along
    with its usual neighbour. They lower the error, but share out that waveform's events. This goes through the atoms
    from the most frequent down. It leaves out those that do not occur twice, and each that holds a kept one or is held
    in it.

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
    alike = _containment(geometry.arrange(np.asarray(atoms), geometry.support), signed) > limit
    events = codes.events(within=max(min(geometry.along_sliding(geometry.support)) // 8, 1))
    sizes = np.abs(events.amplitude).astype(float)
    totals, squares = (np.bincount(events.atom, weights, len(atoms)) for weights in (sizes, sizes**2))
    repeats = totals**2 / np.where(squares > 0, squares, 1)  # The number of events, in which small ones count less.
    kept: list[int] = []
    for atom in np.argsort(-repeats, kind="stable"):
        if repeats[atom] >= _LEAST_REPEATS and not (alike[atom, kept] | alike[kept, atom]).any():
            kept.append(atom)
    return np.sort(np.array(kept, int))


def _containment(atoms: np.ndarray, signed: bool) -> np.ndarray:
    """The highest cosine of a part of each atom with the whole of each other."""
    sliding = tuple(range(2, atoms.ndim))
    atoms = atoms.astype(np.result_type(atoms, float))
    norms = np.sqrt(np.sum(np.abs(atoms) ** 2, (1, *sliding), keepdims=True))
    atoms /= np.where(norms > 0, norms, 1)
    energies = np.sum(np.abs(atoms) ** 2, 1, keepdims=True)
    extents = np.ones(energies.shape)
    for axis in sliding:
        profile = energies.sum(tuple(other for other in sliding if other != axis), keepdims=True)
        extents *= (profile.cumsum(axis) > _EMPTY) & (np.flip(np.flip(profile, axis).cumsum(axis), axis) > _EMPTY)

    def correlate(one: np.ndarray, others: np.ndarray) -> np.ndarray:
        products = scipy.signal.fftconvolve(one[None], np.flip(others, sliding).conj(), axes=sliding)
        return products.sum(1).reshape(len(others), -1)

    def cosines(atom: np.ndarray, energy: np.ndarray) -> np.ndarray:
        products = correlate(atom, atoms)
        parts = np.maximum(correlate(energy, extents), _LEAST_PART)
        return ((np.abs(products) if signed else products.real) / np.sqrt(parts)).max(1)

    return np.array(list(map(cosines, atoms, energies)))
