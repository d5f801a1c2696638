"""The real lasso by an active set, on the normal equations.

Each pass takes the true residual's correlations with all the atoms, and names the worst violators of the optimality
conditions. A move then adds one of them, drops an atom, or both, and reads only the Gram matrix.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._core.codes import at_slots, scatter
from ..._core.linalg import argmax, epsilon, norm, take
from ..._runtime.chunks import anywhere, top_positions
from ..._runtime.indexing import gather
from ..least_squares.active_set import ActiveSet
from ..problem import Problem
from .multiplier import Multiplier, PathPoint
from .penalty import Penalty


class Limits(NamedTuple):
    slots: int
    moves: int  # In each pass.
    passes: int
    tolerance: Array
    stragglers: int = 0  # The search ends when only this many signals are left.
    min_pivot: float = -jnp.inf  # A signal gives up at an atom whose squared distance from the span is under this.
    min_residual: float = 0.0  # It ends at a residual this small, relative to itself.


class Found(NamedTuple):
    values: Float[Array, "n atoms"]
    condition: Float[Array, " n"]  # That of `ActiveSet`.
    multiplier: Multiplier | None


class _Search(NamedTuple):
    active: ActiveSet
    weights: Float[Array, "slots n"]  # The l1 penalty of each slot's atom, kept because gathering it is slow.
    ridges: Float[Array, "slots n"]  # Likewise, the l2 penalty.
    multiplier: Multiplier | None
    at_minimum: Bool[Array, " n"]  # The last move reached the minimum over the active set.
    running: Bool[Array, " n"]
    passes: Int[Array, ""]

    def thresholds(self, weights: Array) -> Array:
        if self.multiplier is None:
            return weights
        return weights * (self.multiplier.value if weights.ndim == 1 else self.multiplier.value[None])


class _Candidate(NamedTuple):
    """An atom for each signal, beside its active set."""

    atoms: Int[Array, " n"]
    overlaps: Float[Array, "slots n"]  # Its products with the active atoms.
    nearest: Float[Array, "slots n"]  # Their combination that is nearest to it.
    pivots: Float[Array, " n"]  # Its squared distance from that.


def active_set_method(
    problem: Problem, penalty: Penalty, limits: Limits, wanted: Bool[Array, " n"], multiplier: Multiplier | None
) -> Found:
    """Codes that are optimal, unless they met one of the `limits` or rounding spoiled the search.

    A `multiplier` scales each signal's `l1`, and is moved until its constraint is met.
    """
    method = _Method(problem, penalty, limits, norm(problem.signals), problem.correlate(problem.signals))
    empty = ActiveSet.empty(problem.scale).widened(limits.slots)
    state = _Search(empty, empty.values, empty.values, multiplier, jnp.ones_like(wanted), wanted, jnp.int32(0))
    if problem.start is not None:
        state = method.add_start(state, problem.start)

    def going(state: _Search) -> Array:
        busy = state.running & ~state.active.full()
        return (busy.sum() > limits.stragglers) & (state.passes < limits.passes)

    state = lax.while_loop(going, method.take_pass, state)
    values = jnp.maximum(state.active.values, 0) if penalty.positive else state.active.values
    dense = scatter(values.T, state.active.indices.T, len(problem.dictionary))
    return Found(dense, state.active.condition(), state.multiplier)


class _Method(NamedTuple):
    problem: Problem
    penalty: Penalty
    limits: Limits
    signal_norms: Float[Array, " n"]
    signal_correlations: Float[Array, "n atoms"]

    def take_pass(self, state: _Search) -> _Search:
        active = state.active.refreshed()
        residuals = self.problem.residuals(active.values.T, active.indices.T)
        correlations = self.problem.correlate(residuals)
        l1 = self.penalty.l1 if state.multiplier is None else self.penalty.l1 * state.multiplier.value[:, None]
        # An atom that is already in comes first only when its own gradient is the worst; then none enters.
        violators = _highest(self.sizes(correlations) - l1, self.limits.moves)
        first_correlations = take(correlations, violators[:, 0])
        noise = epsilon(residuals) * (self.signal_norms + jnp.abs(active.values).sum(0))

        thresholds = state.thresholds(state.weights)
        gradient = state.ridges * active.values + active.signs * thresholds - active.read(correlations)
        gradient = jnp.where(active.signs != 0, gradient, 0)
        unsettled = (jnp.abs(gradient) - self.limits.tolerance / 4 * jnp.abs(thresholds)).max(0) > noise
        unsettled |= self.violates(state, violators[:, 0], first_correlations, noise)
        if self.limits.min_residual:
            unsettled &= norm(residuals) > self.limits.min_residual * self.signal_norms
        if self.problem.start is not None or state.multiplier is not None:  # So that it follows even a small change.
            unsettled |= ~state.at_minimum
        state = state._replace(active=active, passes=state.passes + 1)
        if state.multiplier is not None:
            state, unsettled = self.retune(state, unsettled, norm(residuals))
            gradient += active.signs * (state.thresholds(state.weights) - thresholds)
        state = state._replace(running=state.running & unsettled)
        direction = -active.solve(jnp.where(state.running[None], gradient, 0))

        if self.limits.moves == 1:
            return self.move(state, direction, self.candidate(active, violators[:, 0]), first_correlations, noise)[0]

        def try_next(number: Array, carry: tuple[_Search, Array, Array]) -> tuple[_Search, Array, Array]:
            state, direction, tried = carry
            state = state._replace(active=state.active.refreshed())
            candidate = self.candidate(state.active, take(violators, tried))
            fitted = (candidate.overlaps * state.active.values).sum(0)
            correlations = take(self.signal_correlations, candidate.atoms) - fitted
            correlations = jnp.where(number == 0, first_correlations, correlations)
            tried += state.at_minimum.astype(tried.dtype)  # The others have a walk to finish, and keep their turn.
            return *self.move(state, direction, candidate, correlations, noise), tried

        return lax.fori_loop(0, self.limits.moves, try_next, (state, direction, jnp.zeros_like(violators[:, 0])))[0]

    def move(
        self, state: _Search, direction: Array, candidate: _Candidate, correlations: Array, noise: Array
    ) -> tuple[_Search, Float[Array, "slots n"]]:
        """Lets a violator in, and walks toward the minimum, to which `direction` leads before and after."""
        active = state.active
        outside = jnp.where(active.indices == candidate.atoms[None], jnp.abs(active.signs), 0).max(0) == 0
        entering = state.running & state.at_minimum & outside & ~active.full()
        entering &= self.violates(state, candidate.atoms, correlations, noise)
        gives_up = entering & (candidate.pivots < self.limits.min_pivot)
        signs = jnp.where(entering & ~gives_up, 1 if self.penalty.positive else jnp.sign(correlations), 0)
        # Small pivots are raised, so that an atom in the span can enter and push another out. The next pass's
        # gradient is exact, so the answer is too.
        pivots = jnp.maximum(candidate.pivots, epsilon(noise) ** 0.5)
        state = self.with_penalties_of(candidate.atoms, state)
        active = active.admit(candidate.atoms, signs, candidate.nearest, pivots)

        excess = correlations - signs * state.thresholds(take(self.penalty.l1, candidate.atoms))
        excess = jnp.where(signs != 0, excess - (candidate.overlaps * direction).sum(0), 0)
        active, direction, dropped = active.walk(direction + active.gained * (excess * lax.rsqrt(pivots))[None])
        return state._replace(active=active, at_minimum=~dropped, running=state.running & ~gives_up), direction

    def retune(self, state: _Search, unsettled: Array, residual_norms: Array) -> tuple[_Search, Bool[Array, " n"]]:
        """Moves the multipliers of the lassos that are solved, but miss their constraints."""
        assert state.multiplier is not None
        active = state.active
        signed_weights = jnp.where(active.signs != 0, active.signs * state.weights, 0)
        point = PathPoint(
            (signed_weights * active.values).sum(0),
            (signed_weights * active.solve(signed_weights)).sum(0),
            residual_norms,
            jnp.abs(active.values).sum(0),
        )
        multiplier, moved = state.multiplier.advanced(point, state.running & ~unsettled)
        return state._replace(multiplier=multiplier, at_minimum=state.at_minimum & ~moved), unsettled | moved

    def add_start(self, state: _Search, start: Float[Array, "n atoms"]) -> _Search:
        """Puts the atoms of a code in the active set, largest first, but for those near the span of the others."""
        sizes = jnp.where(state.running[:, None], self.penalty.dual_norms(start), 0)
        order = _highest(sizes, min(self.limits.slots - 1, start.shape[1]))  # A full set would end the search.
        seeds = jnp.where(at_slots(sizes, order) > 0, at_slots(start, order), 0).T

        def add(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
            number, state = carry
            active = state.active.refreshed()
            candidate = self.candidate(active, order[:, number])
            values = jnp.where(candidate.pivots > epsilon(seeds) ** 0.5, seeds[number], 0)
            state = self.with_penalties_of(candidate.atoms, state)
            active = active.admit(candidate.atoms, jnp.sign(values), candidate.nearest, candidate.pivots, values)
            return number + 1, state._replace(active=active, at_minimum=state.at_minimum & (values == 0))

        def going(carry: tuple[Array, _Search]) -> Array:
            return anywhere(seeds[carry[0]] != 0) & (carry[0] < len(seeds))

        return lax.while_loop(going, add, (jnp.int32(0), state))[1]

    def candidate(self, active: ActiveSet, atoms: Int[Array, " n"]) -> _Candidate:
        gram = self.problem.gram
        if gram is None:
            rows = self.problem.gram_rows(atoms)
            overlaps = active.read(rows)
            squared_norms = take(rows, atoms)
        else:
            overlaps = active.read(gram, atoms)
            squared_norms = gather(gram.ravel(), atoms * (len(gram) + 1))
        nearest = active.solve(overlaps)
        ridges = at_slots(self.penalty.l2, atoms[:, None])[:, 0]
        return _Candidate(atoms, overlaps, nearest, squared_norms + ridges - (nearest * overlaps).sum(0))

    def with_penalties_of(self, atoms: Int[Array, " n"], state: _Search) -> _Search:
        """Fills the free slots with these atoms' penalties, ready for one of them to enter."""
        free = state.active.signs == 0
        return state._replace(
            weights=jnp.where(free, take(self.penalty.l1, atoms)[None], state.weights),
            ridges=jnp.where(free, at_slots(self.penalty.l2, atoms[:, None]).T, state.ridges),
        )

    def violates(self, state: _Search, atoms: Array, correlations: Array, noise: Array) -> Bool[Array, " n"]:
        thresholds = state.thresholds(take(self.penalty.l1, atoms))
        return self.sizes(correlations) - thresholds > noise + self.limits.tolerance / 4 * jnp.abs(thresholds)

    def sizes(self, correlations: Array) -> Array:
        return correlations if self.penalty.positive else jnp.abs(correlations)


def _highest(scores: Float[Array, "n atoms"], count: int) -> Int[Array, "n count"]:
    return argmax(scores)[:, None] if count == 1 else top_positions(scores, count)
