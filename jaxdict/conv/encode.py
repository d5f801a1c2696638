"""`encode` and `max_l1`."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.checks import Data, require_finite, working_dtype
from .._core.linalg import divide_or_zero
from .._runtime.blocks import Blocks, by_rows
from .._runtime.chunks import chunk_entries, map_chunks
from .._runtime.host import cast, is_eager, on_host, to_host
from ..coders.base import Coder, require_real_if_positive
from ..coders.encode import call_solve, run_solver
from .batch import checked_batch, require_a_finite_signal
from .codes import Codes, cropped, signals_in_block
from .driving import Sliding, require_sliding_coder
from .fill_values import fill_values
from .fourier import Convolution
from .geometry import Geometry
from .problem import Problem
from .signals import as_atoms, as_rows, checked_signals


def encode(coder: Coder, D: Data, X: Data, mask: Data | None = None) -> Codes:
    """Finds sparse codes `z` with `x ≈ Σ_k d_k ∗ z_k`. Each atom is placed wholly inside the signal.

    Args:
        coder: `jd.Lasso`, or `jd.MatchingPursuit`, whose `sparsity` is the number of steps for each signal.
        D: The dictionary, `(atoms, *support)`. Atoms may have any norm.
        X: Signals, `(..., *size)`, each with as many axes as an atom. An atom slides along up to three of them. An
            axis along which it is as long as the signal holds channels.
        mask: True where `X` is observed. Other entries are never read, and may be NaN.

    Returns:
        The codes, with the leading axes of `X` and a status for each signal.

    Examples:
        >>> codes = jd.conv.encode(jd.Lasso(1.0, positive=True), [[1.0, -1.0]], [0, 0, 3, -3, 0])
        >>> codes.dense().round(3).tolist()
        [[0.0, 0.0, 2.5, 0.0]]

    References:
        [Wohlberg 2016; Dupré la Tour et al. 2018](references.md#convolution).
    """
    require_sliding_coder(coder)
    atoms = as_atoms("D", D)
    signals, observed, geometry = checked_signals("X", X, mask, atoms.shape[1:])
    dictionary = _flat_atoms(atoms, signals)
    eager = is_eager(coder, dictionary, signals, observed)
    within = geometry.bucketed() if eager else geometry
    leading = signals.shape[: signals.ndim - len(geometry.size)]
    sliding = Sliding(coder, within, geometry.used(leading, within))  # type: ignore[arg-type]
    sliding.require_room(dictionary, math.prod(leading))

    rows = as_rows(signals, geometry, within), as_rows(observed, geometry, within, fill=True)
    # NaN pads a block, since no coder works on such a signal.
    blocks = Blocks(sliding.signals_at_once(dictionary), fill=math.nan, what="the codes")
    codes = run_solver(call_solve, sliding, dictionary, *rows, blocks=blocks)
    values = cropped(
        codes.values, (len(atoms), *within.positions), (len(atoms), *geometry.positions), like=codes if eager else None
    )
    return Codes(values, codes.status)


def max_l1(D: Data, X: Data, mask: Data | None = None, *, positive: bool = False) -> Float[Array, ""]:
    """The least `l1` at which every code is zero: the largest correlation of a placed atom with a signal.

    A penalty of 0.05 to 0.3 times this suits most data. As in learning, signals that are not finite are left out, and
    so are fill values such as −9999.

    Args:
        D: As for `encode`.
        X: Likewise, or a list of signals of different sizes.
        mask: Likewise.
        positive: For a non-negative coder, count only positive correlations.

    Returns:
        One number for all the signals.

    Examples:
        >>> round(jd.conv.max_l1([[1.0, -1.0]], [0, 0, 3, -3, 0]).item(), 3)
        6.0
    """
    atoms = as_atoms("D", D)
    require_finite("D", atoms)
    batch = checked_batch("X", X, mask, atoms.shape[1:])
    require_a_finite_signal("X", batch)
    dictionary = _flat_atoms(atoms, batch.signals)
    require_real_if_positive(positive, dictionary)
    largest = _largest_correlations(batch.geometry, bool(positive))
    return _overall(largest(dictionary, batch.signals, batch.mask, batch.used))


def _flat_atoms(atoms: Array, signals: Array) -> Array:
    """In the dtype that the work is done in."""
    return cast(to_host(atoms).reshape(len(atoms), -1), working_dtype(atoms, signals))


@functools.lru_cache(maxsize=256)
def _largest_correlations(geometry: Geometry, positive: bool) -> Any:
    """A function that gives each signal's."""

    def of_signals(dictionary: Array, signals: Array, mask: Array | None, used: Array) -> Array:
        signals = signals.astype(dictionary.dtype)
        observed = ~fill_values(signals, mask)
        problem = Problem.of(geometry, dictionary, signals, observed if mask is None else observed & mask, used)

        def of_atoms(atoms: Array) -> Array:
            correlations = Convolution(atoms, problem.signals.shape[2:]).correlate(problem.signals)
            sizes = jnp.where(problem.allowed, correlations if positive else jnp.abs(correlations), 0)
            return sizes.reshape(*sizes.shape[:2], -1).max(2, initial=0).T

        size = max(4 * chunk_entries() // math.prod(geometry.positions), 1)
        largest = map_chunks(of_atoms, problem.atoms, size=size, differentiable=True).T
        return divide_or_zero(largest, problem.inverse_norms).max(1) * problem.scale

    def blocks(dictionary: Array, signals: Array, *_: Any) -> Blocks:
        return Blocks(signals_in_block(4 * len(dictionary) * math.prod(geometry.positions) + signals.shape[-1]))

    return by_rows(of_signals, 1, blocks)


@on_host()
def _overall(largest: Array) -> Array:
    return largest.max()
