"""Orthogonal matching pursuit in pure JAX, in two forms.

Both orthogonalise each new atom against the chosen ones, so that no step solves a system.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..._core.linalg import abs_squared, squared_norm, take, times, widen
from ..._runtime.chunks import anywhere, redo_rows
from ..least_squares.rounding import above_noise
from ..problem import Problem
from .selection import GreedyFit, best_atoms, capacities, in_stages, independent

_GROUP_SIZE = 128  # The fewest signals that repay reading the dictionary at each step.


class _Pursuit(NamedTuple):
    size: Int[Array, ""]
    running: Bool[Array, " n"]
    residuals: Inexact[Array, "n features"]
    distances: Float[Array, "n atoms"] | None  # As in `GreedyFit`.
    indices: Int[Array, "n slots"]
    values: Inexact[Array, "n slots"]
    basis: Inexact[Array, "slots n features"]  # Orthonormal, and spans the chosen atoms.
    inverse_factor: Inexact[Array, "slots n slots"]  # The inverse Cholesky factor: `basis = this @ atoms`.
    least_pivots: Float[Array, " n"]

    def select(self, rows: Int[Array, " few"]) -> "_Pursuit":
        return _Pursuit(
            self.size,
            self.running[rows],
            self.residuals[rows],
            None if self.distances is None else self.distances[rows],
            self.indices[rows],
            self.values[rows],
            self.basis[:, rows],
            self.inverse_factor[:, rows],
            self.least_pivots[rows],
        )


def gram_schmidt_omp(problem: Problem, sparsity: int, max_residuals: Array, order_recursive: bool) -> GreedyFit:
    """Keeps the residuals themselves: right for any mask, tolerance and size of dictionary."""
    signals = problem.signals
    count, features = signals.shape
    energy = squared_norm(signals)
    start = _Pursuit(
        jnp.zeros((), jnp.int32),
        energy > max_residuals**2,
        signals,
        jnp.ones_like(energy, shape=(count, len(problem.dictionary))) if order_recursive else None,
        jnp.zeros_like(signals, jnp.int32, (count, 1)),
        jnp.zeros_like(signals, shape=(count, 1)),
        jnp.zeros_like(signals, shape=(1, count, features)),
        jnp.zeros_like(signals, shape=(1, count, 1)),
        jnp.ones_like(energy),
    )

    def finish(state: _Pursuit) -> GreedyFit:
        values = widen(state.values, sparsity, 1)
        indices = widen(state.indices, sparsity, 1)
        return GreedyFit(values, indices, squared_norm(state.residuals), state.least_pivots, state.distances)

    first, *later = capacities(sparsity)
    begun = _pursue(problem, max_residuals, start, first)
    if not later:
        return finish(begun)

    def go_on(rows: Array) -> GreedyFit:
        run = functools.partial(_pursue, problem.select(rows), max_residuals[rows])
        return in_stages(later, begun.select(rows), run, lambda state: state.running, finish)

    # Under a tolerance most signals stop early. On a CPU the rest go on in groups, so that finished ones cost nothing.
    groups = max(count // _GROUP_SIZE, 1) if problem.on_cpu else 1
    return redo_rows(go_on, begun.running, finish(begun), -(-count // groups))


def _pursue(problem: Problem, max_residuals: Array, state: _Pursuit, slots: int) -> _Pursuit:
    """Adds atoms until every signal has stopped, or has this many."""
    energy = squared_norm(problem.signals)
    limit = max_residuals**2

    def step(state: _Pursuit) -> _Pursuit:
        correlations = problem.correlate(state.residuals)
        chosen = best_atoms(correlations, state.distances)
        atoms = problem.atoms(chosen)
        overlaps = (state.basis.conj() * atoms[None]).sum(-1, keepdims=True)
        # On a CPU, XLA runs this loop faster than the same sum as a product or a reduction.
        direction = lax.fori_loop(0, len(overlaps), lambda i, v: v - overlaps[i] * state.basis[i], atoms, unroll=8)
        slot = (jnp.arange(len(overlaps), dtype=jnp.int32) == state.size)[None]
        factor_row = slot.astype(atoms.dtype) - (overlaps * state.inverse_factor).sum(0)
        pivots = squared_norm(direction)
        helps = state.running & independent(pivots) & above_noise(take(correlations, chosen), energy)
        inverse = jnp.where(helps, lax.rsqrt(pivots), 0)[:, None]
        direction = times(direction, inverse)
        factor_row = times(factor_row, inverse)
        projection = (state.residuals * direction.conj()).sum(-1, keepdims=True)
        residuals = state.residuals - projection * direction
        return _Pursuit(
            state.size + 1,
            helps & (squared_norm(residuals) > limit),
            residuals,
            None if state.distances is None else state.distances - abs_squared(problem.correlate(direction)),
            jnp.where(slot, chosen[:, None], state.indices),
            state.values + projection * factor_row,
            lax.dynamic_update_index_in_dim(state.basis, direction, state.size, 0),
            lax.dynamic_update_index_in_dim(state.inverse_factor, factor_row, state.size, 0),
            jnp.minimum(state.least_pivots, jnp.where(helps, pivots, 1)),
        )

    state = state._replace(
        indices=widen(state.indices, slots, 1),
        values=widen(state.values, slots, 1),
        basis=widen(state.basis, slots, 0),
        inverse_factor=widen(state.inverse_factor, slots, 0, 2),
    )
    return lax.while_loop(lambda state: state.running.any() & (state.size < slots), step, state)


def batch_omp(problem: Problem, sparsity: int, order_recursive: bool) -> GreedyFit:
    """Batch-OMP (Rubinstein et al. 2008): updates the correlations from rows of the Gram matrix, in unrolled steps.

    About twice as fast on a CPU, but only for a few atoms, with no mask and no tolerance.
    """
    energy = squared_norm(problem.signals)
    correlations = problem.correlate(problem.signals)
    distances = jnp.ones_like(correlations.real) if order_recursive else None
    running = jnp.ones_like(energy, bool)
    least_pivots = jnp.ones_like(energy)
    rows: list[Array] = []  # Each orthogonal direction's products with all the atoms.
    steps = []
    for _ in range(sparsity):
        chosen = best_atoms(correlations, distances)
        last_ranked = distances
        overlaps = [take(row, chosen).conj() for row in rows]
        correlation = take(correlations, chosen)
        pivots = jnp.ones_like(energy) - sum(map(abs_squared, overlaps))
        running &= independent(pivots) & above_noise(correlation, energy)
        least_pivots = jnp.minimum(least_pivots, jnp.where(running, pivots, 1))
        inverse = jnp.where(running, lax.rsqrt(pivots), 0).astype(correlations.dtype)
        # A branch also keeps XLA from computing the row again for each of its users.
        orthogonalise = functools.partial(_orthogonal_row, problem, chosen, overlaps, rows, inverse)
        row = lax.cond(anywhere(running), orthogonalise, functools.partial(jnp.zeros_like, correlations))
        projection = correlation * inverse
        correlations -= projection[:, None] * row
        distances = None if distances is None else distances - abs_squared(row)
        rows.append(row)
        steps.append(
            (chosen, overlaps + [jnp.zeros_like(projection)] * (sparsity - len(overlaps)), inverse, projection)
        )

    indices, factor, inverses, projections = map(jnp.array, zip(*steps, strict=True))

    def substitute(done: Array, values: Array) -> Array:
        slot = sparsity - 1 - done
        return values - factor[slot] * (values[slot] * inverses[slot])[None]

    values = lax.fori_loop(0, sparsity, substitute, projections) * inverses
    return GreedyFit(values.T, indices.T, energy - abs_squared(projections).sum(0), least_pivots, last_ranked)


def _orthogonal_row(problem: Problem, chosen: Array, overlaps: list[Array], rows: list[Array], inverse: Array) -> Array:
    row = problem.gram_rows(chosen)
    for overlap, earlier in zip(overlaps, rows, strict=True):
        row -= overlap[:, None] * earlier
    return row * inverse[:, None]
