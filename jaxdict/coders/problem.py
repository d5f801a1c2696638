"""A chunk of signals, restated so that an algorithm sees only unit atoms and finite signals of size near 1."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.codes import Codes, Status, at_slots, combine, merge_repeats, padded_indices
from .._core.linalg import (
    abs_squared,
    adjoint,
    binary_scale,
    divide_or_zero,
    epsilon,
    largest_entries,
    matmul,
    over,
    take,
    times,
    zero_missing,
)
from .._runtime.indexing import gather


@dataclasses.dataclass(frozen=True)
class Problem:
    """What `Coder.solve_problem` is given: `signals ≈ values @ atoms`, with the scales and the mask taken care of.

    Every atom has norm 1, or 0. Under a mask, each signal has atoms of its own: their observed entries, brought back to
    unit norm. The methods here apply those, so an algorithm that is written with them is right under any mask.

    Attributes:
        signals: `(n, features)`, each with its largest entry between 1 and 2. They are 0 where missing, and all 0
            if they were not finite.
        scale: `(n,)`, what each signal was divided by. Divide a setting in the signals' units by it.
        inverse_norms: `(n or 1, atoms)`. The caller's coefficient is a value here, times this, times `scale`.
        dictionary: `(atoms, features)`, the unit atoms before any mask.
        mask: True where observed, or None.
        start: `(n, atoms)`, earlier values to start from, or None.
        differentiable: True while autodiff follows the algorithm, as it does without a `tangent_rule`. Its loops must
            then have a fixed length.

    Examples:
        >>> class BestAtom(jd.Coder):
        ...     def solve_problem(self, problem):
        ...         correlations = problem.correlate(problem.signals)
        ...         indices = abs(correlations).argmax(1, keepdims=True)
        ...         return problem.codes(jnp.take_along_axis(correlations, indices, 1), indices)
        >>> jd.encode(BestAtom(), [[4, 0], [0, 2]], [np.nan, 6], mask=[False, True]).dense().tolist()
        [0.0, 3.0]
    """

    signals: Inexact[Array, "n features"]
    scale: Float[Array, " n"]
    inverse_norms: Float[Array, "#n atoms"]
    dictionary: Inexact[Array, "atoms features"]
    mask: Bool[Array, "n features"] | None
    start: Inexact[Array, "n atoms"] | None
    finite: Bool[Array, " n"]  # Whether the caller's signal was.
    mask_factors: Float[Array, "n atoms"] | None  # What brings each masked atom back to unit norm.
    norms: Float[Array, " atoms"]  # What the caller's atoms were divided by.
    gram: Inexact[Array, "atoms atoms"] | None  # Of `dictionary`, where it is worth having. Unread, it costs nothing.
    batch_size: int  # The signals of all the chunks together.
    on_cpu: bool
    differentiable: bool

    def correlate(self, vectors: Inexact[Array, "n features"]) -> Inexact[Array, "n atoms"]:
        """`vectors @ atomsᴴ`.

        Args:
            vectors: One for each signal, and 0 where it is missing, as residuals are.

        Returns:
            Each vector's product with each atom.
        """
        products = matmul(vectors, adjoint(self.dictionary))
        return products if self.mask_factors is None else times(products, self.mask_factors)

    def synthesise(self, values: Array, indices: Array | None = None) -> Inexact[Array, "n features"]:
        """`values @ atoms`.

        Args:
            values: `(n, slots)`, or `(n, atoms)` without `indices`.
            indices: The atom in each slot.

        Returns:
            The signals that the values stand for, and 0 where missing.
        """
        if self.mask_factors is not None:
            values = times(values, at_slots(self.mask_factors, indices))
        return zero_missing(combine(values, indices, self.dictionary), self.mask)

    def residuals(self, values: Array, indices: Array | None = None) -> Inexact[Array, "n features"]:
        """`signals − values @ atoms`.

        Args:
            values: As for `synthesise`.
            indices: Likewise.

        Returns:
            What the values leave of each signal.
        """
        return self.signals - self.synthesise(values, indices)

    def atoms(self, indices: Int[Array, " n"]) -> Inexact[Array, "n features"]:
        """One atom for each signal.

        Args:
            indices: Which.

        Returns:
            The atoms, as those signals see them.
        """
        atoms = zero_missing(gather(self.dictionary, indices), self.mask)
        return atoms if self.mask_factors is None else times(atoms, take(self.mask_factors, indices)[:, None])

    def gram_rows(self, indices: Int[Array, " n"]) -> Inexact[Array, "n atoms"]:
        """`correlate(atoms(indices))`, read from the Gram matrix where that is quicker.

        Args:
            indices: An atom for each signal.

        Returns:
            Its product with each atom.
        """
        return self.correlate(self.atoms(indices)) if self.gram is None else gather(self.gram, indices)

    def codes(
        self, values: Array, indices: Array | None = None, converged: Array | bool = True, *, distinct: bool = False
    ) -> Codes:
        """Turns a solution back into the caller's units.

        Args:
            values: As for `synthesise`.
            indices: Likewise. Slots that hold the same atom are added up.
            converged: For each signal, whether its status is `OK` and not `NOT_CONVERGED`.
            distinct: Promises that no code repeats an atom, which saves the search for repeats.

        Returns:
            What `solve_problem` returns.
        """
        indices = padded_indices(values, indices)
        values = times(times(values, at_slots(self.inverse_norms, indices)), self.scale[:, None])
        status = jnp.where(converged, Status.OK, Status.NOT_CONVERGED)
        status = jnp.where(self.finite & jnp.isfinite(values).all(-1), status, Status.NON_FINITE)
        codes = Codes(values, indices, status.astype(jnp.int32), len(self.dictionary))
        return codes if distinct else merge_repeats(codes)

    def select(self, rows: Int[Array, " few"]) -> "Problem":
        """The problem of some of the signals."""
        names = ("signals", "scale", "inverse_norms", "mask", "start", "finite", "mask_factors")
        return dataclasses.replace(self, **{name: select_rows(vars(self)[name], rows) for name in names})

    def with_start(self, start: Inexact[Array, "n atoms"]) -> "Problem":
        return dataclasses.replace(self, start=start)

    def with_norms(self, norms: Float[Array, " atoms"]) -> "Problem":
        """The same, with the caller's atoms divided by these norms, and left as a mask leaves them."""
        inverse_norms = divide_or_zero(1.0, norms)[None]
        return dataclasses.replace(
            self,
            dictionary=times(self.dictionary, divide_or_zero(self.norms, norms)[:, None]),
            inverse_norms=inverse_norms,
            start=None if self.start is None else times(self.start, self.inverse_norms * norms[None]),
            mask_factors=None,
            norms=norms,
            gram=None,
        )


def select_rows(array: Any, rows: Int[Array, " few"]) -> Any:
    """Some rows of an array that may be None, or have one row for all."""
    return array if array is None or len(array) == 1 else array[rows]


def normalised_problem(
    unit_atoms: Array,
    norms: Array,
    signals: Array,
    mask: Array | None,
    start: Array | None,
    joint: bool,
    **rest: Any,
) -> Problem:
    """If `joint`, the signals share one scale. The `rest` of the fields are given by name."""
    inverse_norms = divide_or_zero(1.0, norms)[None]
    mask_factors = None
    if mask is not None:
        signals = jnp.where(mask, signals, 0)
        squared_norms = matmul(mask.astype(norms.dtype), abs_squared(unit_atoms).T)
        # What is left of an atom that lies in the missing entries is rounding error.
        visible = squared_norms > epsilon(unit_atoms) ** 2
        mask_factors = jnp.where(visible, jnp.where(visible, squared_norms, 1) ** -0.5, 0)
        inverse_norms = inverse_norms * mask_factors
    peaks = largest_entries(signals)
    finite = peaks < jnp.inf
    scale = binary_scale(jnp.full_like(peaks, jnp.where(finite, peaks, 0).max()) if joint else peaks)
    signals = over(jnp.where(finite[:, None], signals, 0), scale[:, None])
    if start is not None:
        start = lax.stop_gradient(divide_or_zero(over(start, scale[:, None]), inverse_norms))
        start = jnp.where(jnp.isfinite(start), start, 0)
    return Problem(signals, scale, inverse_norms, unit_atoms, mask, start, finite, mask_factors, norms, **rest)
