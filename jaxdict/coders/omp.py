"""Orthogonal matching pursuit."""

import functools
from typing import Any

import equinox as eqx
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ..checks import as_count, as_setting
from ..chunks import anywhere, by_platform, chunk_size
from ..codes import Codes
from ..derivatives import implicitly
from ..linalg import adjoint, matmul, normalise
from ..native import calls
from .base import Coder
from .positive_pursuit import pursue_positive
from .problem import solve_in_chunks
from .pursuit import pursue, pursue_with_gram
from .tangents import least_squares_tangent


class OMP(Coder):
    """Orthogonal matching pursuit: adds the best atom, refits on the support, and repeats.

    It stops at `sparsity` atoms, when `|x − zD| <= max_residual`, or when no independent atom
    helps. Codes have `min(sparsity, atoms, features)` slots.

    Args:
        sparsity: The most atoms a code may use.
        max_residual: A norm, not its square. If it is above 0 and is not reached, the status is
            `NOT_CONVERGED`.
        positive: Keep coefficients non-negative. Real data only.
        order_recursive: Add the atom that lowers the residual most, not the most correlated one.
            It fits better, for a little more time.

    >>> jd.encode(jd.OMP(3, max_residual=1.0), np.eye(3), [3.0, 0.5, -2.0]).nonzeros().item()
    2
    """

    sparsity: int = eqx.field(static=True)
    max_residual: Float[Array, ""]
    positive: bool = eqx.field(static=True)
    order_recursive: bool = eqx.field(static=True)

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

    def solve(self, dictionary: Array, signals: Array, mask: Array | None) -> Codes:
        return implicitly(OMP._find, least_squares_tangent)(self, dictionary, signals, mask)

    def _find(self, dictionary: Array, signals: Array, mask: Array | None) -> Codes:
        sparsity = min(self.sparsity, *dictionary.shape)

        def kernel() -> Codes:
            flags = {"positive": self.positive, "order_recursive": self.order_recursive}
            status, indices, values = calls.omp(dictionary, signals, mask, self.max_residual, sparsity, **flags)
            return Codes(values, indices, status, len(dictionary))

        pure = functools.partial(self._solve_in_jax, dictionary, signals, mask, sparsity)
        return by_platform(pure, kernel if calls.handles(dictionary) else None)

    def _solve_in_jax(
        self, dictionary: Array, signals: Array, mask: Array | None, sparsity: int, on_cpu: bool
    ) -> Codes:
        n_atoms, features = dictionary.shape
        max_residual = self.max_residual.astype(signals.real.dtype)
        settings: dict[str, Any] = {"sparsity": sparsity, "order_recursive": self.order_recursive}
        size = chunk_size(signals.dtype.itemsize * (4 * n_atoms + sparsity * (features + sparsity)), on_cpu)

        def with_residuals() -> Codes:
            solve = functools.partial(pursue_positive if self.positive else pursue, max_residual=max_residual)
            return solve_in_chunks(functools.partial(solve, **settings), dictionary, signals, mask, size)

        def with_gram() -> Codes:
            unit, _ = normalise(dictionary)
            solve = functools.partial(pursue_with_gram, gram=matmul(unit, adjoint(unit)), **settings)
            return solve_in_chunks(solve, dictionary, signals, mask, size)

        # Unrolled steps are slow to compile, which only many signals repay.
        if on_cpu and mask is None and not self.positive and sparsity <= 12 and n_atoms <= 2048 <= len(signals):
            return lax.cond(anywhere(max_residual != 0), with_residuals, with_gram)
        return with_residuals()
