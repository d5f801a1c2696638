"""Signals and atoms, restated so that a convolutional coder sees only unit atoms and finite signals of size near 1."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.codes import Codes, Status
from .._core.linalg import binary_scale, divide_or_zero, largest_entries, normalise, over, times, zero_missing
from .geometry import Geometry, Shape, own_positions


class Problem(NamedTuple):
    signals: Inexact[Array, "n channels *size"]  # 0 where missing, and all 0 if they were not finite.
    mask: Bool[Array, "n channels *size"] | None
    atoms: Inexact[Array, "atoms channels *support"]  # Each has norm 1, or 0.
    used: Int[Array, "n sliding"]  # How many positions along each axis are not padding.
    scale: Float[Array, " n"]  # What each signal was divided by.
    inverse_norms: Float[Array, "1 atoms"]  # Of the caller's atoms.
    finite: Bool[Array, " n"]  # Whether the caller's signal was.

    @staticmethod
    def of(geometry: Geometry, dictionary: Array, signals: Array, mask: Array | None, used: Array) -> "Problem":
        """From flattened atoms and signals."""
        atoms, norms = normalise(dictionary)
        signals = zero_missing(signals, mask)
        peaks = largest_entries(signals)
        finite = peaks < jnp.inf
        scale = binary_scale(peaks)
        return Problem(
            geometry.arrange(over(jnp.where(finite[:, None], signals, 0), scale[:, None]), geometry.size),
            None if mask is None else geometry.arrange(mask, geometry.size),
            geometry.arrange(atoms, geometry.support),
            used,
            scale,
            divide_or_zero(1.0, norms)[None],
            finite,
        )

    @property
    def positions(self) -> Shape:
        sizes = zip(self.signals.shape[2:], self.atoms.shape[2:], strict=True)
        return tuple(length - width + 1 for length, width in sizes)

    @property
    def allowed(self) -> Bool[Array, "n 1 *positions"]:
        return own_positions(self.used, self.positions)

    @property
    def factors(self) -> Float[Array, "n atoms"]:
        """What brings each atom's values to the caller's units."""
        return self.scale[:, None] * self.inverse_norms

    def codes(self, values: Inexact[Array, "n atoms *positions"], converged: Array | bool = True) -> Codes:
        """A solution in the caller's units, flattened as the driver has it."""
        values = times(values, over_positions(self.factors, values)).reshape(len(values), -1)
        status = jnp.where(converged, Status.OK, Status.NOT_CONVERGED)
        return self.with_status(values, jnp.where(jnp.isfinite(values).all(1), status, Status.NON_FINITE))

    def with_status(self, values: Array, status: Array) -> Codes:
        values = values.reshape(len(values), -1)
        status = jnp.where(self.finite, status, Status.NON_FINITE).astype(jnp.int32)
        return Codes(values, None, status, values.shape[1])


def over_positions(array: Array, like: Array) -> Array:
    """The array, with axes of length 1 added at its end until it broadcasts against `like`."""
    return jnp.expand_dims(array, range(array.ndim, like.ndim))


def per_signal_sum(entries: Array) -> Array:
    """It keeps the axes."""
    return entries.sum(tuple(range(1, entries.ndim)), keepdims=True)
