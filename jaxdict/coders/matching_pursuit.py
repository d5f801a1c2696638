"""Matching pursuit."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.checks import as_count
from .._core.codes import Codes
from .._core.linalg import squared_norm, take
from .._runtime.fields import field
from .base import Coder, require_real_if_positive
from .least_squares.rounding import above_noise
from .omp.selection import best_atoms
from .problem import Problem


class MatchingPursuit(Coder):
    """Takes the atom most correlated with the residual, subtracts its part, and repeats. Nothing is refitted.

    Over unit atoms, each step is `k = argmax |r · d_k|`, `z_k ← z_k + r · d_k`, `r ← r − (r · d_k) d_k`.

    Args:
        sparsity: The number of steps. An atom may be taken again, so a code may have fewer non-zeros.
        positive: Take only atoms with a positive correlation. Real data only.

    Examples:
        >>> jd.encode(jd.MatchingPursuit(2), np.eye(3), [3.0, 0.5, -2.0]).dense().tolist()
        [3.0, 0.0, -2.0]

    References:
        [Mallat and Zhang 1993](references.md#coders).
    """

    sparsity: int = field(static=True)
    positive: bool = field(static=True)

    def __init__(self, sparsity: int, positive: bool = False) -> None:
        self.sparsity = as_count("sparsity", sparsity)
        self.positive = bool(positive)

    def solve_problem(self, problem: Problem) -> Codes:
        energy = squared_norm(problem.signals)

        def step(correlations: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            allowed = jnp.maximum(correlations, 0) if self.positive else correlations
            chosen = best_atoms(lax.stop_gradient(allowed), None)
            values = take(allowed, chosen)
            values = jnp.where(above_noise(values, energy), values, 0)
            return correlations - values[:, None] * problem.gram_rows(chosen), (values, chosen)

        _, (values, indices) = lax.scan(step, problem.correlate(problem.signals), length=self.sparsity)
        return problem.codes(values.T, indices.T)

    def check_dictionary(self, dictionary: Array) -> None:
        require_real_if_positive(self.positive, dictionary)

    def support_limit(self) -> int:
        return self.sparsity
