"""Orthogonal matching pursuit."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from ..._core.checks import as_count, as_setting
from ..._core.codes import Codes
from ..._runtime.chunks import anywhere, redo_rows
from ..._runtime.fields import field
from ...native import calls
from ..base import Coder, require_real_if_positive
from ..driver import Kernel, TangentRule
from ..least_squares.refinement import Objective, Options, group_size, refine
from ..least_squares.tangent import least_squares_tangent
from ..problem import Problem
from .error_bounds import check_fit
from .non_negative import non_negative_omp
from .selection import GreedyFit
from .signed import batch_omp, gram_schmidt_omp

_TOLERANCE = 1e-6  # The share of the squared residual that rounding may add.


class OMP(Coder):
    """Orthogonal matching pursuit: adds the best atom, refits on the support, and repeats.

    Each step adds `argmax |r · d_k| / |d_k|` to the support `S`, and sets `z_S = argmin |x − z_S D_S|`. It stops at
    `sparsity` atoms, when `|x − zD| <= max_residual`, or when no atom helps. If only rounding hides whether one would,
    the status is `NOT_CONVERGED`. Codes have `min(sparsity, atoms, features)` slots.

    Args:
        sparsity: The most atoms a code may use.
        max_residual: A norm, not its square. If it is above 0 and is not reached, the status is
            `NOT_CONVERGED`.
        positive: Keep coefficients non-negative. Real data only.
        order_recursive: Add the atom that lowers the residual most, not the most correlated one.
            It fits better, for a little more time.

    Examples:
        >>> jd.encode(jd.OMP(3, max_residual=1.0), np.eye(3), [3.0, 0.5, -2.0]).nonzeros().item()
        2

    References:
        [Pati et al. 1993; Chen et al. 1989; Bruckstein et al. 2008](references.md#coders).
    """

    sparsity: int = field(static=True)
    max_residual: Float[Array, ""] = field(non_negative=True)
    positive: bool = field(static=True)
    order_recursive: bool = field(static=True)

    def __init__(
        self,
        sparsity: int,
        max_residual: ArrayLike = 0.0,
        positive: bool = False,
        order_recursive: bool = False,
    ) -> None:
        self.sparsity = as_count("sparsity", sparsity)
        self.max_residual = as_setting("max_residual", max_residual)
        self.positive = bool(positive)
        self.order_recursive = bool(order_recursive)

    def solve_problem(self, problem: Problem) -> Codes:
        """Solves by the normal equations, and again by QR for the signals whose fit rounding may have spoiled."""
        slots = self._slots(problem.dictionary)
        limits = self.max_residual.astype(problem.scale.dtype) / problem.scale
        fit = self._pursue(problem, slots, limits)
        trusted, reached = check_fit(problem, fit, limits, self.positive)
        options = Options(_TOLERANCE, 100 * slots, self.positive, self.order_recursive)

        def solve_by_qr(rows: Array) -> tuple[Array, Array, Array]:
            empty = jnp.zeros_like(fit.values[rows]), jnp.zeros_like(fit.indices[rows])
            return refine(problem.select(rows), Objective(None, None, limits[rows]), options, *empty, trusted[rows])[:3]

        solution = fit.values, fit.indices, reached | (limits == 0)
        return problem.codes(*redo_rows(solve_by_qr, ~trusted, solution, group_size(problem, slots)), distinct=True)

    def _pursue(self, problem: Problem, slots: int, limits: Array) -> GreedyFit:
        if self.positive:
            return non_negative_omp(problem, slots, limits, self.order_recursive)
        general = functools.partial(gram_schmidt_omp, problem, slots, limits, self.order_recursive)
        # Batch-OMP's unrolled steps are slow to compile, which only many signals repay.
        many = len(problem.dictionary) <= 2048 and problem.batch_size >= 1024
        if problem.gram is None or not (problem.on_cpu and many and slots <= 12):
            return general()
        unrolled = functools.partial(batch_omp, problem, slots, self.order_recursive)
        return lax.cond(anywhere(self.max_residual != 0), general, unrolled)

    def _slots(self, dictionary: Array) -> int:
        return min(self.sparsity, *dictionary.shape)

    def cpu_kernel(self, dictionary: Array) -> Kernel | None:
        return type(self)._solve_in_kernel if calls.handles(dictionary) else None

    def _solve_in_kernel(
        self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None, allowed: Array | None = None
    ) -> Codes:
        options: dict[str, Any] = {
            "positive": self.positive,
            "order_recursive": self.order_recursive,
            "allowed": allowed,
        }
        slots = self._slots(dictionary)
        status, indices, values = calls.omp(dictionary, signals, mask, self.max_residual, slots, **options)
        return Codes(values, indices, status, len(dictionary))

    def tangent_rule(self) -> TangentRule:
        return least_squares_tangent

    def bytes_per_signal(self, dictionary: Array) -> int:
        n_atoms, features = dictionary.shape
        slots = self._slots(dictionary)
        return dictionary.dtype.itemsize * (4 * n_atoms + slots * (features + slots))

    def check_dictionary(self, dictionary: Array) -> None:
        require_real_if_positive(self.positive, dictionary)

    def negligible_norm(self, codes: Codes, features: int) -> Float[Array, ""]:
        return self.max_residual.astype(codes.values.real.dtype)

    def support_limit(self) -> int:
        return self.sparsity


class RestrictedOMP(OMP):
    """OMP in which each signal may use only its `allowed` atoms. The others count as masked out, so it needs a mask."""

    allowed: Bool[Array, "n atoms"] = field(per_signal=True)

    def __init__(self, sparsity: int, allowed: Array) -> None:
        super().__init__(sparsity)
        self.allowed = allowed

    def solve_problem(self, problem: Problem) -> Codes:
        assert problem.mask_factors is not None
        mask_factors = jnp.where(self.allowed, problem.mask_factors, 0)
        return super().solve_problem(dataclasses.replace(problem, mask_factors=mask_factors))

    # Overriding `solve_problem` drops OMP's kernel and tangent rule. Both still hold, so they are stated again.
    def cpu_kernel(self, dictionary: Array) -> Kernel | None:
        return super().cpu_kernel(dictionary)

    def tangent_rule(self) -> TangentRule:
        return least_squares_tangent

    def _solve_in_kernel(
        self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None, allowed: Array | None = None
    ) -> Codes:
        return super()._solve_in_kernel(dictionary, signals, mask, start, self.allowed)
