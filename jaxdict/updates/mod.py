"""The method of optimal directions."""

import functools
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array

from .._core.codes import combine
from .._core.conjugate_gradients import conjugate_gradients
from .._core.linalg import divide_or_zero, epsilon, matmul, normalise_or, sqrt_or_zero
from .base import CodedBatch, UpdateRule
from .statistics import code_gram, code_products, require_room_for_gram
from .sweep import sweep_atoms

_CONSTRAINED_SWEEPS = 10


class MOD(UpdateRule):
    """The method of optimal directions: least squares for all the atoms at once, `D ← argmin |X − ZD|²`.

    Directions that the codes leave undetermined stay as they were. Under a mask each feature has its own normal
    equations, which are solved together by conjugate gradients. Under a constraint on the atoms' entries there is no
    closed form, and it takes ten sweeps of projected coordinate descent.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.MOD(), upkeep=None)
        >>> state, _ = learner.step(learner.init([[1, 0]]), [[3, 4]] * 20, key=jax.random.key(0))
        >>> np.allclose(state.dictionary, [[0.6, 0.8]])
        True

    References:
        [Engan et al. 1999](references.md#learning).
    """

    distributed: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True

    def init(self, dictionary: Array) -> None:
        require_room_for_gram(dictionary)

    def update(self, memory: None, dictionary: Array, batch: CodedBatch) -> tuple[None, Array]:
        gram = code_gram(batch) + jnp.diag(batch.inertia.astype(dictionary.dtype))
        neg_gradient = code_products(batch, batch.residuals)
        if not batch.constraint.projections:
            return None, normalise_or(dictionary + _least_squares_step(gram, neg_gradient, batch), dictionary)

        def sweep(_: int, atoms: Array) -> Array:
            return sweep_atoms(atoms, gram, neg_gradient - matmul(gram, atoms - dictionary), 1.0, batch.constraint)

        return None, lax.fori_loop(0, _CONSTRAINED_SWEEPS, sweep, dictionary)


def _least_squares_step(gram: Array, neg_gradient: Array, batch: CodedBatch) -> Array:
    # With a unit diagonal, the ridge is as slight for a rare atom as for a common one.
    scales = divide_or_zero(1.0, sqrt_or_zero(gram.diagonal().real))[:, None].astype(gram.dtype)
    gram = gram * scales * scales.T
    right = scales * neg_gradient
    ridge = epsilon(gram) ** 0.75 * len(gram) ** 0.5
    solve = functools.partial(cho_solve, cho_factor(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype)))
    if (mask := batch.mask) is None:
        step = solve(right)
        return scales * (step + solve(right - matmul(gram, step)))  # The second solve takes out the ridge's bias.

    damping = ridge + batch.inertia[:, None].astype(gram.dtype) * scales**2

    def masked_gram(step: Array) -> Array:
        observed = jnp.where(mask, combine(batch.codes.values, batch.codes.indices, scales * step), 0)
        return scales * code_products(batch, observed) + damping * step

    def total(entries: Array) -> Array:
        return entries.sum(keepdims=True)

    return scales * conjugate_gradients(masked_gram, right, solve, total, max_steps=50, tolerance=ridge)
