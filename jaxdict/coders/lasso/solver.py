"""The lasso in pure JAX. Each method takes the signals that the quicker ones before it could not certify."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Inexact

from ..._core.codes import at_slots, scatter
from ..._core.linalg import abs_squared
from ..._runtime.chunks import redo_rows
from ..least_squares.refinement import Objective, Options, group_size, refine
from ..problem import Problem
from .fista import fista
from .penalty import Penalty
from .stages import first_slots, solve_in_stages

Solved = tuple[Inexact[Array, "n atoms"], Bool[Array, " n"]]

# Limits on the support in the two rounds of QR.
_FEW_SLOTS = 72
_MAX_SLOTS = 512
_FISTA_STEPS = 10_000  # Between those rounds. What takes longer is quicker by QR.


def lasso_bytes_per_signal(dictionary: Array) -> int:
    return dictionary.dtype.itemsize * (8 * len(dictionary) + 2 * dictionary.shape[1] + first_slots(dictionary) ** 2)


def _keeps_signs(problem: Problem, penalty: Penalty) -> bool:
    """The direction of a group or a phase, unlike a sign, cannot be held fixed."""
    return penalty.group_sums is None and not jnp.iscomplexobj(problem.signals)


def solve_lasso(problem: Problem, penalty: Penalty, options: Options) -> Solved:
    """The values, from `problem.start` if there is one, and which are optimal."""
    everything = jnp.ones_like(problem.finite)
    if not _keeps_signs(problem, penalty):
        return solve_slowly(problem, penalty, options, everything)
    values, optimal, _ = solve_in_stages(problem, penalty, options, everything)
    values, redone = solve_slowly(problem.with_start(values), penalty, options, ~optimal)
    return values, optimal | redone


def solve_slowly(problem: Problem, penalty: Penalty, options: Options, wanted: Bool[Array, " n"]) -> Solved:
    """The same for the `wanted` rows, by QR and FISTA, which need no normal equations. The others keep their start."""
    tolerance = jnp.asarray(options.tolerance)
    n_atoms, features = problem.dictionary.shape
    if not _keeps_signs(problem, penalty):
        return fista(problem, penalty, tolerance, options.max_steps, _useful_start(problem, penalty), wanted)

    def solve_by_qr(values: Array, optimal: Array, wanted: Array, slots: int) -> tuple[Array, Array, Array]:
        redo = functools.partial(_refine_rows, problem, penalty, options, values, slots)
        return redo_rows(redo, wanted, (values, optimal, wanted), group_size(problem, slots))

    assert problem.start is not None
    unsolved = problem.start, jnp.zeros_like(wanted), wanted
    if n_atoms <= _FEW_SLOTS:
        return solve_by_qr(*unsolved, n_atoms)[:2]
    values, optimal, out_of_slots = solve_by_qr(*unsolved, min(features + 2, _FEW_SLOTS))
    values, converged = fista(problem, penalty, tolerance, min(options.max_steps, _FISTA_STEPS), values, out_of_slots)
    optimal |= out_of_slots & converged
    return solve_by_qr(values, optimal, out_of_slots & ~converged, min(n_atoms, _MAX_SLOTS))[:2]


def _useful_start(problem: Problem, penalty: Penalty) -> Inexact[Array, "n atoms"]:
    """The start, where it is better than zeros."""
    if problem.start is None:
        return jnp.zeros_like(penalty.l1, problem.signals.dtype)
    start = jnp.maximum(problem.start, 0) if penalty.positive else problem.start
    fall = penalty.total(abs_squared(problem.signals) - abs_squared(problem.residuals(start))) / 2
    return jnp.where(penalty.total(penalty.l1_terms(start) + penalty.l2_terms(start)) < fall, start, 0)


def _refine_rows(
    problem: Problem, penalty: Penalty, options: Options, start: Array, slots: int, rows: Array
) -> tuple[Array, Array, Array]:
    """Some rows' values, whether they are optimal, and whether they need more slots."""
    problem = problem.select(rows)
    penalty = penalty.select(rows)
    start = start[rows]
    indices = lax.top_k(jnp.abs(start), slots)[1]
    objective = Objective(penalty.l1, jnp.broadcast_to(penalty.l2, start.shape), jnp.zeros_like(problem.scale))
    too_wide = jnp.count_nonzero(start, axis=1) > slots
    found = refine(problem, objective, options, at_slots(start, indices), indices, skipped=too_wide)
    values = jnp.where(too_wide[:, None], start, scatter(found.values, found.indices, start.shape[1]))
    return values, found.optimal & ~too_wide, found.out_of_slots | too_wide
