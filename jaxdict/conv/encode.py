"""`encode` and `max_l1`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import Data, as_array, require_finite, working_dtype
from .._core.linalg import divide_or_zero
from .._runtime.blocks import Blocks, by_rows
from .._runtime.chunks import chunk_entries, map_chunks
from .._runtime.host import cast, is_eager, namespace, on_host, to_host
from ..coders.base import Coder, require_real_if_positive
from ..coders.encode import call_solve, run_solver
from .codes import Codes, cropped, signals_in_block
from .driving import Sliding, require_sliding_coder
from .fourier import Convolution
from .geometry import Geometry, as_atoms, as_rows, as_sliding_mask
from .problem import Problem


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
    given = _Given.checked(D, X, mask, coder)
    sliding = Sliding(coder, given.within, given.used)
    sliding.require_room(given.dictionary, math.prod(given.leading))
    # NaN pads a block, since no coder works on such a signal.
    blocks = Blocks(sliding.signals_at_once(given.dictionary), fill=math.nan, what="the codes")
    codes = run_solver(call_solve, sliding, given.dictionary, *given.rows(), blocks=blocks)
    shape, own = ((len(given.dictionary), *geometry.positions) for geometry in (given.within, given.geometry))
    return Codes(cropped(codes.values, shape, own, like=codes if given.eager else None), codes.status)


def max_l1(D: Data, X: Data, mask: Data | None = None, *, positive: bool = False) -> Float[Array, ""]:
    """The least `l1` at which every code is zero: the largest correlation of a placed atom with a signal.

    A penalty of 0.05 to 0.3 times this suits most data. Signals that are not finite are left out.

    Args:
        D: As for `encode`.
        X: Likewise.
        mask: Likewise.
        positive: For a non-negative coder, count only positive correlations.

    Returns:
        One number for all the signals.

    Examples:
        >>> round(jd.conv.max_l1([[1.0, -1.0]], [0, 0, 3, -3, 0]).item(), 3)
        6.0
    """
    given = _Given.checked(D, X, mask)
    require_finite("D", given.dictionary)
    require_real_if_positive(positive, given.dictionary)
    largest = _largest_correlations(given.within, bool(positive))(given.dictionary, *given.rows(), given.used)
    if given.eager and largest.size and np.max(to_host(largest)) < 0:
        raise ValueError("every signal of X holds NaN or infinity; pass mask=np.isfinite(X) to leave those entries out")
    return _overall(largest)


class _Given(NamedTuple):
    """The caller's arrays. Outside `jit` the signals are to be padded to the size of `within`."""

    dictionary: Array  # With each atom flattened, and in the dtype that the work is done in.
    signals: Array
    mask: Array | None
    geometry: Geometry
    within: Geometry
    eager: bool

    @staticmethod
    def checked(D: Data, X: Data, mask: Data | None, coder: Any = None) -> "_Given":
        atoms = as_atoms("D", D)
        signals = as_array("X", X)
        geometry = Geometry.checked(atoms.shape[1:], signals.shape)
        observed = as_sliding_mask(mask, signals.shape, of=X)
        eager = is_eager(coder, atoms, signals, observed)
        dictionary = cast(to_host(atoms).reshape(len(atoms), -1), working_dtype(atoms, signals))
        return _Given(dictionary, signals, observed, geometry, geometry.bucketed() if eager else geometry, eager)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.signals.shape[: self.signals.ndim - len(self.geometry.size)]

    @property
    def used(self) -> Any:
        return self.geometry.used(self.leading, self.within)

    def rows(self) -> tuple[Array, Array | None]:
        return as_rows(self.signals, self.geometry, self.within), as_rows(self.mask, self.geometry, self.within, True)


@functools.lru_cache(maxsize=256)
def _largest_correlations(geometry: Geometry, positive: bool) -> Any:
    """A function that gives each signal's, or −1 if it is not finite."""

    def of_signals(dictionary: Array, signals: Array, mask: Array | None, used: Array) -> Array:
        rows = jax.tree.map(
            lambda leaf: leaf.reshape(-1, leaf.shape[-1]), (signals.astype(dictionary.dtype), mask, used)
        )
        problem = Problem.of(geometry, dictionary, *rows)

        def of_atoms(atoms: Array) -> Array:
            correlations = Convolution(atoms, problem.signals.shape[2:]).correlate(problem.signals)
            sizes = jnp.where(problem.allowed, correlations if positive else jnp.abs(correlations), 0)
            return sizes.reshape(*sizes.shape[:2], -1).max(2, initial=0).T

        size = max(4 * chunk_entries() // math.prod(geometry.positions), 1)
        largest = map_chunks(of_atoms, problem.atoms, size=size, differentiable=True).T
        largest = divide_or_zero(largest, problem.inverse_norms).max(1) * problem.scale
        return jnp.where(problem.finite, largest, -1).reshape(signals.shape[:-1])

    def blocks(dictionary: Array, signals: Array, *_: Any) -> Blocks:
        return Blocks(signals_in_block(4 * len(dictionary) * math.prod(geometry.positions) + signals.shape[-1]))

    return by_rows(of_signals, 1, blocks)


@on_host()
def _overall(largest: Array) -> Array:
    return namespace(largest).max(largest, initial=0)
