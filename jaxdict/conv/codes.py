"""Convolutional codes."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Inexact, Int

from .._core import codes as flat
from .._core.checks import Data, as_count, is_traced, working_dtype
from .._runtime.blocks import Blocks, by_rows
from .._runtime.chunks import chunk_entries
from .._runtime.host import is_eager, namespace, on_host, padded, to_device, to_host
from .events import list_events
from .geometry import Geometry, Shape
from .signals import as_atoms
from .synthesis import synthesise


class Codes(eqx.Module):
    """The codes `z` of `x ≈ Σ_k d_k ∗ z_k`, for signals with any leading axes. Indexing picks signals.

    Attributes:
        values: The coefficients, `(..., atoms, *positions)`. Entry `t` places the start of its atom at `t`.
        status: A `jd.Status` for each signal.

    Examples:
        >>> codes = jd.conv.encode(jd.MatchingPursuit(1), [[1.0, -1.0]], [[0, 3, -3, 0], [0, 0, 2, -2]])
        >>> codes[1].dense().round(3).tolist()
        [[0.0, 0.0, 2.0]]
    """

    values: Inexact[Array, "*batch_atoms_positions"]
    status: Int[Array, " *batch"]

    @property
    def n_atoms(self) -> int:
        """The number of atoms in the dictionary."""
        return self.values.shape[self.status.ndim]

    @property
    def positions(self) -> Shape:
        """How many positions an atom has along each axis: `size − support + 1`."""
        return self.values.shape[self.status.ndim + 1 :]

    def dense(self) -> Inexact[Array, "*batch_atoms_positions"]:
        """The coefficients. `np.asarray(codes)` gives them too.

        Returns:
            An array of `(..., atoms, *positions)`.

        Examples:
            >>> jd.conv.encode(jd.Lasso(0.1), np.ones((4, 3, 8)), np.ones((5, 3, 20))).dense().shape
            (5, 4, 1, 13)
        """
        return self.values

    def decode(self, D: Data) -> Inexact[Array, "*batch_size"]:
        """The signals `Σ_k d_k ∗ z_k`, in the missing entries too.

        Args:
            D: A dictionary of `n_atoms` atoms, `(atoms, *support)`.

        Returns:
            The signals, `(..., *size)`.

        Examples:
            >>> D = [[1.0, -1.0]]
            >>> np.allclose(jd.conv.encode(jd.MatchingPursuit(1), D, [1, 0, 3, -3]).decode(D), [0, 0, 3, -3], atol=1e-5)
            True
        """
        atoms, geometry = self._checked_dictionary(D)
        size = geometry.size
        leading = self.status.shape
        values = self.values
        if eager := is_eager(self, atoms):
            geometry = geometry.bucketed()
            values = padded(to_host(values), (*leading, self.n_atoms, *geometry.positions))
        signals = _decoder(geometry)(atoms, values.reshape(*leading, self.n_atoms * math.prod(geometry.positions)))
        return cropped(signals, geometry.size, size, like=(self, atoms) if eager else None)

    def _checked_dictionary(self, D: Data) -> tuple[Array, Geometry]:
        atoms = as_atoms("D", D)
        if (len(atoms), atoms.ndim - 1) != (self.n_atoms, len(self.positions)):
            raise ValueError(
                f"D must have the {self.n_atoms} atoms of these codes, each of {len(self.positions)} axes, "
                f"got shape {atoms.shape}"
            )
        sizes = zip(self.positions, atoms.shape[1:], strict=True)
        return atoms, Geometry(atoms.shape[1:], tuple(count + width - 1 for count, width in sizes))

    def nonzeros(self) -> Int[Array, " *batch"]:
        """Counts the coefficients that each signal uses.

        Returns:
            The counts, in the shape of `status`.

        Examples:
            >>> jd.conv.encode(jd.Lasso(0.1), [[1.0, -1.0]], [2, -2, 0, 0, 3, -3]).nonzeros().item()
            2
        """
        return _count(self.values, tuple(range(self.status.ndim, self.values.ndim)))

    def usage(self) -> Int[Array, " atoms"]:
        """Counts the coefficients of each atom, over all the signals.

        Returns:
            The counts, `(atoms,)`.

        Examples:
            >>> jd.conv.encode(jd.Lasso(0.1), [[1.0, -1.0], [1.0, 1.0]], [2, -2, 0, 0, 3, -3]).usage().tolist()
            [2, 0]
        """
        return _count(self.values, tuple(axis for axis in range(self.values.ndim) if axis != self.status.ndim))

    def events(self, within: int = 1) -> np.recarray:
        """Lists where each atom occurs. Call it outside `jit`.

        A waveform that falls between two samples is coded by a run of neighbouring positions. Each run of one atom and
        one sign is merged into one event, at its weighted mean position and with the sum of its coefficients.

        Args:
            within: How far apart neighbours may be along each axis. 0 lists every coefficient.

        Returns:
            A NumPy record array, in order of signal and position. Its fields are `signal`, the place in the
                flattened leading axes; `atom`; `position`, where the atom starts; and `amplitude`. With one sliding
                axis, `pandas.DataFrame` takes it. With several, `position` has a column for each.

        Examples:
            >>> values = jnp.array([[0, 1, 3, 0, 0, 0, 2.0]])
            >>> events = jd.conv.Codes(values, jnp.int32(0)).events()
            >>> events.position.tolist(), events.amplitude.tolist()
            ([2, 6], [4.0, 2.0])
        """
        if is_traced(self.values):
            raise ValueError("events must be called outside jit, vmap and grad, since their number follows the data")
        sliding = [count for count in self.positions if count > 1] or [1]
        values = np.asarray(self.values).reshape(self.status.size, self.n_atoms, *sliding)
        return list_events(values, as_count("within", within, 0))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype, copy=copy)

    def __getitem__(self, index: Any) -> "Codes":
        shape = self.n_atoms, *self.positions
        eager = is_eager(self)
        rows = (to_host(self.values) if eager else self.values).reshape(*self.status.shape, math.prod(shape))
        picked = flat.Codes(rows, None, self.status, rows.shape[-1])[index]
        return Codes(cropped(picked.values, shape, shape, like=self if eager else None), picked.status)

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator["Codes"]:
        return (self[position] for position in range(len(self)))


def cropped(rows: Array, shape: Shape, own: Shape, like: Any) -> Array:
    """Flat rows of `shape`, without their padding. The host does it if there is anything for it to be `like`."""
    arrays = (rows if like is None else to_host(rows)).reshape(*rows.shape[:-1], *shape)
    arrays = arrays if shape == own else arrays[..., *map(slice, own)]
    return arrays if like is None else to_device(padded(arrays, ()), like)


@functools.lru_cache(maxsize=256)
def _decoder(geometry: Geometry) -> Any:
    def decode(atoms: Array, rows: Array) -> Array:
        dtype = working_dtype(atoms, rows)
        values = rows.astype(dtype).reshape(-1, len(atoms), *geometry.along_sliding(geometry.positions))
        signals = synthesise(values, geometry.arrange(atoms.astype(dtype), geometry.support))
        return geometry.flatten(signals, geometry.size).reshape(*rows.shape[:-1], math.prod(geometry.size))

    return by_rows(decode, 1, lambda _, rows: Blocks(signals_in_block(rows.shape[-1])))


def signals_in_block(entries: int) -> int:
    """For signals whose codes have that many entries."""
    return max(8 * chunk_entries() // entries, 1)


@on_host(1)
def _count(values: Array, axes: Shape) -> Array:
    return namespace(values).count_nonzero(values, axis=axes)
