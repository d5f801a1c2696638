"""OMP and the real lasso for the signals whose quick solution is in doubt.

The quick solvers work with products of atoms, which squares the condition number. This one works on
the atoms themselves, so its answer is exact for data within rounding of the given ones. It is
Goldfarb and Idnani's active-set method (1983), applied to the lasso's dual; OMP is the case with no
penalty and a limit on the atoms. native/src/refinement.h is the same in C++.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..._core.linalg import divide_or_zero, epsilon, matmul, norm, squared_norm, times, zero_missing
from ..._runtime.chunks import anywhere, chunk_size
from ..._runtime.indexing import gather
from ..._runtime.sharding import vary_like
from ..problem import Problem
from .qr import QR
from .rounding import rounding_error

_MAX_ERROR_GROWTH = 1000  # The factorisation is made afresh when removals may have magnified its errors this much.
_MAX_START = 8  # A longer code, relative to its signal, may have run away, and is no place to start.
_MAX_RESTARTS = 4


class Options(NamedTuple):
    tolerance: Array | float
    max_steps: int
    positive: bool
    order_recursive: bool = False
    bounded: bool = False  # No code can be large, so an atom that is nearly in the span can gain nothing.


class Objective(NamedTuple):
    """The lasso has penalties for each atom, and OMP has none."""

    l1: Float[Array, "*n atoms"] | None
    l2: Float[Array, "*n atoms"] | None
    max_residual: Float[Array, " *n"]


class Solution(NamedTuple):
    values: Inexact[Array, "*n slots"]
    indices: Int[Array, "*n slots"]
    optimal: Bool[Array, " *n"]
    out_of_slots: Bool[Array, " *n"]  # The lasso needed more slots.


def refine(
    problem: Problem, objective: Objective, options: Options, values: Array, indices: Array, skipped: Array
) -> Solution:
    """Solves each signal but the `skipped`, from the code in `values` and `indices`. Their width limits the support."""

    def solve(
        signal: Array, mask: Array | None, mask_factors: Array | None, objective: Objective, *start: Array
    ) -> Solution:
        return _Solver(problem.dictionary, signal, mask, mask_factors, objective, options).solve(*start)

    return jax.vmap(solve)(problem.signals, problem.mask, problem.mask_factors, objective, values, indices, skipped)


def group_size(problem: Problem, slots: int) -> int:
    """How many signals to refine at once. They all wait for the slowest, which only an accelerator repays."""
    n_atoms, features = problem.dictionary.shape
    row_bytes = 4 * problem.dictionary.dtype.itemsize * (n_atoms + slots) * (features + slots)
    return min(chunk_size(row_bytes, True), 8) if problem.on_cpu else chunk_size(row_bytes, False)


class _Search(NamedTuple):
    values: Inexact[Array, " slots"]
    indices: Int[Array, " slots"]
    signs: Float[Array, " slots"]  # 0 in a free slot.
    factored: Bool[Array, " slots"]  # An atom outside `qr` keeps its value until its turn to enter.
    qr: QR
    # The residual, carried from step to step. One computed afresh would bury a small penalty in rounding.
    dual: Inexact[Array, " width"]
    error_growth: Float[Array, ""]
    steps: Int[Array, ""]
    restarts: Int[Array, ""]
    finished: Bool[Array, ""]
    stuck: Bool[Array, ""]  # An atom would help, but cannot be added.
    best: tuple[Array, Array, Array]  # The objective, values and indices of the best code so far.


class _Solver(NamedTuple):
    """One signal's problem. The l2 penalty acts as one more feature for each slot."""

    dictionary: Inexact[Array, "atoms features"]
    signal: Inexact[Array, " features"]
    mask: Bool[Array, " features"] | None
    mask_factors: Float[Array, " atoms"] | None
    objective: Objective
    options: Options

    @property
    def keeps_signs(self) -> bool:
        return self.options.positive or self.objective.l1 is not None

    def solve(self, values: Array, indices: Array, skipped: Array) -> Solution:
        nothing = (squared_norm(self.signal) / 2, jnp.zeros_like(values), indices)
        useful = (self.value(values, indices) < nothing[0]) & (norm(values) < _MAX_START * norm(self.signal))
        values = jnp.where(useful, values, 0)
        dual = self.residual(values, indices)
        slots = len(values)
        no = jnp.zeros((), bool)
        qr = QR(jnp.zeros((slots, len(dual)), dual.dtype), jnp.zeros((slots, slots), dual.dtype))
        counters = jnp.zeros_like(nothing[0]), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), skipped, no
        start = _Search(values, indices, jnp.sign(values.real), jnp.zeros(slots, bool), qr, dual, *counters, nothing)
        max_steps = min(self.options.max_steps, 100 * slots + 100)

        def going(search: _Search) -> Array:
            hopeless = epsilon(dual) * norm(search.values) > norm(self.signal) / 100  # Rounding would ruin this code.
            return ~search.finished & ~hopeless & (search.steps < max_steps)

        return self.certify(lax.while_loop(going, self.step, vary_like(start, self.signal)))

    def step(self, search: _Search) -> _Search:
        """Refits the values, and if they keep their signs, lets one atom in. At most one atom leaves."""
        search, blocked = self.refit(search)
        objective = self.value(search.values, search.indices)
        residual = self.residual(search.values, search.indices)
        drifted = norm(residual - search.dual) > 2 * self.rounding(search.values)
        best = jax.tree.map(
            functools.partial(jnp.where, objective < search.best[0]),
            (objective, search.values, search.indices),
            search.best,
        )
        search, displaced = self.enter(search._replace(best=best, steps=search.steps + 1), ~blocked.any())
        if not self.keeps_signs:
            return search

        leaving = blocked | displaced
        qr, error_growth = search.qr.remove(leaving)
        error_growth += search.error_growth
        # A search may end only on a fresh factorisation, and near the true residual.
        restart = search.finished & ((error_growth > 0) | drifted) & (search.restarts < _MAX_RESTARTS)
        renew = restart | (error_growth > _MAX_ERROR_GROWTH)
        return search._replace(
            dual=jnp.where(restart & drifted, residual, search.dual),
            restarts=search.restarts + restart.astype(jnp.int32),
            values=jnp.where(leaving, 0, search.values),
            signs=jnp.where(leaving, 0, search.signs),
            factored=search.factored & ~leaving & ~renew,
            qr=jax.tree.map(lambda rows: jnp.where(renew, 0, rows), qr),
            error_growth=jnp.where(renew, 0, error_growth),
            finished=search.finished & ~renew,
        )

    def refit(self, search: _Search) -> tuple[_Search, Bool[Array, " slots"]]:
        """Moves to the minimum over the factored atoms, or until a value reaches 0. Returns that one's slot too."""
        rounding = self.rounding(search.values)
        dual = search.dual
        coordinates, rest = search.qr.split(dual)
        wanted = matmul(search.qr.inverse, self.thresholds(search).astype(dual.dtype))
        change = matmul(coordinates - wanted, search.qr.inverse)
        length, blocked = self.ratio_test(search, change, jnp.ones_like(rounding))
        reached = wanted + times(coordinates - wanted, 1 - length)
        dual = jnp.where(norm(rest) > rounding, rest, 0) + matmul(reached, search.qr.basis)
        return search._replace(values=search.values + times(change, length), dual=dual), blocked

    def enter(self, search: _Search, allowed: Array) -> tuple[_Search, Bool[Array, " slots"]]:
        """Raises an atom's value, refitting the others, until it is optimal or another's reaches 0.

        The atom is one that waits to be factored, or else the worst violator. Also returns the slot
        of the atom that it displaced.
        """
        dtype = search.dual.dtype
        eps = epsilon(search.dual)
        used = search.signs != 0
        correlations = self.correlate(search.dual)
        waiting = used & ~search.factored
        fresh = ~waiting.any()
        slot = _first(jnp.where(fresh, ~used, waiting))
        atom = jnp.where(fresh, self.choose(search, correlations), search.indices[slot.argmax()])
        indices = jnp.where(slot, atom, search.indices)
        vector = self.atoms(atom[None], slot[None])[0]
        coordinates, rest = search.qr.split(vector)
        nearest = matmul(coordinates, search.qr.inverse)
        distance = norm(rest)
        independent = distance > 4 * eps * (1 + norm(nearest))

        # The factored atoms' gradients should be 0, so what they hold is error, which this atom's shares.
        atoms = self.atoms(search.indices, jnp.diag(used))
        gradients = matmul(atoms.conj(), search.dual) - self.thresholds(search).astype(dtype)
        correlation = matmul(vector.conj(), search.dual) - matmul(nearest.conj(), gradients)
        sign = jnp.where(
            fresh, 1 if self.options.positive else jnp.sign(correlation), search.signs[slot.argmax()].astype(dtype)
        )
        l1 = 0 if self.objective.l1 is None else self.objective.l1[atom]
        violation = (correlation * sign.conj()).real - l1
        entries = jnp.abs(vector) + matmul(jnp.abs(nearest), jnp.abs(atoms))
        noise = 2 * eps * (matmul(entries, jnp.abs(search.dual)) + distance * norm(search.dual))
        helps = (violation > noise + self.options.tolerance / 4 * l1) & ~(
            fresh & (used & (search.indices == atom)).any()
        )
        if self.objective.l1 is None:
            helps &= ~fresh | (slot.any() & (norm(search.dual) > self.objective.max_residual))

        direction = sign * jnp.where(slot, 1, -nearest)
        length, displaced = self.ratio_test(search, direction, jnp.where(independent, violation / distance**2, jnp.inf))
        moves = allowed & helps & slot.any() & (length < jnp.inf)
        displaced &= moves
        length = jnp.where(moves, length, 0).astype(dtype)
        added = slot & (moves | (allowed & ~fresh)) & independent & ~displaced.any()
        discarded = slot & allowed & ~fresh & ~moves & ~independent
        signs = jnp.where(slot & moves, sign.real if self.keeps_signs else 1, search.signs)
        return search._replace(
            values=jnp.where(discarded, 0, search.values + length * direction),
            indices=indices,
            signs=jnp.where(discarded, 0, signs),
            factored=search.factored | added,
            qr=search.qr.add(added, rest, nearest),
            dual=search.dual - length * sign * rest,
            finished=allowed & fresh & ~moves,
            stuck=helps,
        ), displaced

    def choose(self, search: _Search, correlations: Array) -> Int[Array, ""]:
        sizes = correlations if self.options.positive else jnp.abs(correlations)
        scores = sizes if self.objective.l1 is None else sizes - self.objective.l1
        if self.options.order_recursive:
            # Lowering each correlation by its error gives a tie to the atom furthest from the span.
            distances = self.project_all(search.qr)[1]
            eps = epsilon(scores)
            falls = divide_or_zero(scores - 8 * eps * norm(search.dual), jnp.where(distances > 32 * eps, distances, 0))
            scores = jnp.where(falls.max() > 0, falls, scores)
        if self.objective.l1 is None:
            # Cosines near 1 round to the same number, but what each atom would leave does not.
            close = sizes > 0.99 * norm(search.dual)

            def by_remainder() -> Array:
                remainders = search.dual[None] - correlations[:, None] * self.atoms(jnp.arange(len(scores)), None)
                return jnp.where(close.any(), jnp.where(close, -squared_norm(remainders), -jnp.inf), scores)

            scores = lax.cond(anywhere(close), by_remainder, lambda: scores)
        chosen = jnp.where(search.signs != 0, search.indices, len(scores))
        return scores.at[chosen].set(-jnp.inf, mode="drop").argmax().astype(jnp.int32)

    def ratio_test(self, search: _Search, direction: Array, length: Array) -> tuple[Array, Bool[Array, " slots"]]:
        """How far up to `length` the values can move and keep their signs, and the slot that stops them."""
        if not self.keeps_signs:
            return length, jnp.zeros_like(search.factored)
        falling = search.factored & (direction * search.signs < 0)
        reach = jnp.where(falling, jnp.maximum(-search.values / direction, 0), jnp.inf)
        return jnp.minimum(reach.min(), length), (jnp.arange(len(reach)) == reach.argmin()) & (reach.min() < length)

    def certify(self, search: _Search) -> Solution:
        """The code is optimal if the search ended, and the true residual is the one that it ended with."""
        drift = self.residual(search.values, search.indices) - search.dual
        values = search.values + matmul(search.qr.split(drift)[0], search.qr.inverse)
        if self.keeps_signs:
            values = jnp.where((values * search.signs >= 0).all(), values, search.values)
            values = jnp.where(values * search.signs > 0, values, 0)
        residual = self.residual(values, search.indices)
        objective = self.value(values, search.indices)
        error = norm(residual - search.dual) + epsilon(values) * norm(values)  # Restoring the units rounds them again.
        accurate = (error <= 4 * self.rounding(values)) | (error**2 / 2 <= self.options.tolerance * objective)
        sound = search.finished & ~search.stuck & (search.error_growth == 0) & accurate

        full = (search.signs != 0).all()
        limit = self.objective.max_residual
        reached = norm(residual) <= limit
        ended_by_rule = reached | (full & (self.objective.l1 is None))
        determined = True if self.options.bounded else ended_by_rule | ~self.rounding_decides(search)
        optimal = sound & determined & (reached | (limit == 0))
        values, indices = (
            jnp.where(sound, *pair) for pair in zip((values, search.indices), search.best[1:], strict=True)
        )
        values = jnp.maximum(values, 0) if self.options.positive else values  # Rounding can take one just past 0.
        return Solution(values, indices, optimal, search.stuck & full)

    def rounding_decides(self, search: _Search) -> Bool[Array, ""]:
        """Whether an unpenalised atom is outside the span by rounding alone, so that the data leave the fit open."""
        unfitted = search.qr.split(search.dual)[1]  # The part in the span is the penalties', and no atom can fit it.
        eps = epsilon(unfitted)
        size = norm(unfitted)
        chosen = times(self.atoms(search.indices, None), (search.signs != 0)[:, None])
        duplicate = jnp.abs(self.correlate(chosen)).max(0) > 1 - 8 * eps
        free = True if self.objective.l1 is None else self.objective.l1 < 32 * eps * size
        correlations = jnp.where(size > self.rounding(search.values) / 2, jnp.abs(self.correlate(unfitted)), 0)
        suspects = free & ~duplicate & (correlations > 1e-12 * size) & (correlations < 1e4 * eps * size)

        def nearly_in_span() -> Array:
            coordinates, distances = self.project_all(search.qr)
            return distances < 8 * eps * (1 + norm(matmul(coordinates, search.qr.inverse)))

        return (suspects & lax.cond(anywhere(suspects), nearly_in_span, lambda: suspects)).any()

    def atoms(self, indices: Int[Array, " k"], slots: Bool[Array, "k slots"] | None) -> Inexact[Array, "k width"]:
        """Some atoms as the signal sees them, each with its l2 penalty at the feature of its slot."""
        atoms = zero_missing(gather(self.dictionary, indices), None if self.mask is None else self.mask[None])
        if self.mask_factors is not None:
            atoms = times(atoms, gather(self.mask_factors, indices)[:, None])
        if self.objective.l2 is None or slots is None:
            return atoms
        return jnp.hstack([atoms, jnp.where(slots, jnp.sqrt(gather(self.objective.l2, indices))[:, None], 0)])

    def correlate(self, vectors: Inexact[Array, "*batch width"]) -> Inexact[Array, "*batch atoms"]:
        products = matmul(vectors[..., : len(self.signal)], self.dictionary.conj().T)
        return (
            products
            if self.mask_factors is None
            else times(products, jnp.broadcast_to(self.mask_factors, products.shape))
        )

    def project_all(self, qr: QR) -> tuple[Inexact[Array, "atoms slots"], Float[Array, " atoms"]]:
        """Every atom's coordinates in the span, and its distance from it."""
        nowhere = jnp.zeros((len(self.dictionary), len(qr.basis)), bool)
        coordinates, rest = qr.split(self.atoms(jnp.arange(len(self.dictionary)), nowhere))
        return coordinates, jnp.sqrt(squared_norm(rest) + (0 if self.objective.l2 is None else self.objective.l2))

    def residual(self, values: Array, indices: Array) -> Inexact[Array, " width"]:
        fit = matmul(values, self.atoms(indices, jnp.eye(len(indices), dtype=bool)))
        return jnp.pad(self.signal, (0, len(fit) - len(self.signal))) - fit

    def thresholds(self, search: _Search) -> Float[Array, " slots"]:
        """The correlation that each slot's atom has at the optimum."""
        if self.objective.l1 is None:
            return jnp.zeros_like(search.signs)
        return jnp.where(search.signs != 0, search.signs * gather(self.objective.l1, search.indices), 0)

    def value(self, values: Array, indices: Array) -> Float[Array, ""]:
        """The objective, with what rounding the values may add, so that a runaway code never looks best."""
        misfit = squared_norm(self.residual(values, indices)) + epsilon(values) ** 2 * squared_norm(values)
        if self.objective.l1 is None:
            return misfit / 2
        return misfit / 2 + jnp.where(values != 0, gather(self.objective.l1, indices) * jnp.abs(values), 0).sum()

    def rounding(self, values: Array) -> Float[Array, ""]:
        return rounding_error(norm(self.signal), norm(values))


def _first(flags: Bool[Array, " n"]) -> Bool[Array, " n"]:
    return flags & (jnp.arange(len(flags)) == flags.argmax())
