"""Runs the active-set method in stages. Each takes the signals that the one before could not certify.

Most signals finish in a few slots. The rest go on in small, roomier groups, and in double precision, since the normal
equations square the condition number of nearly parallel atoms. The kernel does the same.
"""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.linalg import epsilon, matmul, norm
from ..._runtime.chunks import anywhere, chunk_size, redo_rows
from ..least_squares.refinement import Options
from ..least_squares.rounding import MAX_GROWTH
from ..problem import Problem
from .active_set_method import Limits, active_set_method
from .duality import certify
from .multiplier import Multiplier
from .penalty import Penalty

_MAX_SLOTS = 256
_MIN_FIRST_SLOTS = 20
_SECOND_SLOTS = 32
# A pass reads the whole dictionary, and a move the square of the slots. These entries of the one pay for the other.
_ENTRIES_PER_SQUARED_SLOT = 40
_ENTRIES_PER_SQUARED_MOVE = 10_000
_MAX_MOVES = 16
_SIGNALS_PER_STRAGGLER = 48  # The first stage leaves its slowest signals to the next, and the rest need not wait.
_GROUP_SIZE = 32  # On a CPU.
_MIN_PIVOT = 2**-8  # Float32 could seldom certify a support with a smaller one.
_MIN_WORK = 1 << 17  # Signals times the dictionary's entries. Less does not repay compiling the later stages.


class Progress(NamedTuple):
    values: Float[Array, "n atoms"]
    optimal: Bool[Array, " n"]
    multiplier: Float[Array, " n"] | None


def _rounded_up(slots: int) -> int:
    return slots if slots <= 8 else -(-slots // 4) * 4 if slots <= 20 else -(-slots // 8) * 8


def _most_slots(dictionary: Array) -> int:
    n_atoms, features = dictionary.shape
    return _rounded_up(min(n_atoms + 1, features + 2, _MAX_SLOTS))


def first_slots(dictionary: Array) -> int:
    """As many as cost little beside a product with the whole dictionary."""
    slots = int(math.sqrt(dictionary.size / _ENTRIES_PER_SQUARED_SLOT))
    return min(_rounded_up(max(slots, _MIN_FIRST_SLOTS)), _most_slots(dictionary))


def solve_in_stages(
    problem: Problem, penalty: Penalty, options: Options, wanted: Array, multiplier: Multiplier | None = None
) -> Progress:
    """Solves the `wanted` rows from `problem.start`. An `optimal` code meets its `multiplier`'s constraint."""
    count = len(wanted)
    eps = epsilon(problem.signals)
    most = _most_slots(problem.dictionary)
    if problem.batch_size * problem.dictionary.size < _MIN_WORK:
        return _run_first_stage(problem, penalty, _limits(problem, options, most, multiplier), wanted, multiplier)

    widens = eps > 1e-10 and (problem.on_cpu or jax.default_backend() == "gpu")
    limits = _limits(problem, options, first_slots(problem.dictionary), multiplier)
    limits = limits._replace(stragglers=count // _SIGNALS_PER_STRAGGLER, min_pivot=_MIN_PIVOT if widens else -math.inf)
    progress = _run_first_stage(problem, penalty, limits, wanted, multiplier)

    def run_later_stages() -> Progress:
        with jax.enable_x64() if widens else contextlib.nullcontext():
            wide_problem = _widened_problem(problem) if widens else problem
            later = progress
            for slots in [most] if most < 1.5 * _SECOND_SLOTS else [_SECOND_SLOTS, most]:
                later = _redo(wide_problem, penalty, options, slots, wanted, multiplier, later)
            return later

    return lax.cond(anywhere(wanted & ~progress.optimal), run_later_stages, lambda: progress)


def _limits(problem: Problem, options: Options, slots: int, multiplier: Multiplier | None) -> Limits:
    moves = 1 if problem.gram is None else max(round(math.sqrt(problem.dictionary.size / _ENTRIES_PER_SQUARED_MOVE)), 1)
    moves = min(moves, _MAX_MOVES, len(problem.dictionary), options.max_steps)
    passes = (4 * slots + 16) * (1 if multiplier is None else 3)  # A longer search is creeping through rounding errors.
    tolerance = jnp.asarray(options.tolerance, problem.scale.dtype)
    return Limits(slots, moves, min(passes, options.max_steps // moves), tolerance)


def _run_first_stage(
    problem: Problem, penalty: Penalty, limits: Limits, wanted: Array, multiplier: Multiplier | None
) -> Progress:
    """A start that does not fit in its slots is kept whole, for a later stage."""
    eps = epsilon(problem.signals)
    if problem.start is None:
        return _run_stage(problem, penalty, limits, wanted, multiplier, eps)
    start = jnp.maximum(problem.start, 0) if penalty.positive else problem.start
    fits = jnp.count_nonzero(start, axis=1) < limits.slots
    found = _run_stage(problem, penalty, limits, wanted & fits, multiplier, eps)
    return found._replace(values=jnp.where(fits[:, None], found.values, start), optimal=found.optimal & fits)


def _redo(
    problem: Problem,
    penalty: Penalty,
    options: Options,
    slots: int,
    wanted: Array,
    multiplier: Multiplier | None,
    progress: Progress,
) -> Progress:
    """One later stage, on groups of the unfinished signals whose codes fit in it. It has the precision of `problem`."""
    dtype = problem.signals.dtype
    limits = _limits(problem, options, slots, multiplier)
    if dtype != progress.values.dtype and (multiplier is None or not multiplier.bounds_residual):
        limits = limits._replace(min_residual=4 * epsilon(progress.values))

    def solve_group(rows: Array) -> Progress:
        few = problem.select(rows).with_start(progress.values[rows].astype(dtype))
        few_penalty = penalty.select(rows)
        few_penalty = few_penalty._replace(l1=few_penalty.l1.astype(dtype), l2=few_penalty.l2.astype(dtype))
        resumed = None
        if multiplier is not None and progress.multiplier is not None:
            resumed = dataclasses.replace(multiplier, value=progress.multiplier)
            resumed = jax.tree.map(lambda leaf: leaf[rows], resumed).astype(dtype)
        found = _run_stage(few, few_penalty, limits, jnp.ones_like(few.finite), resumed, epsilon(progress.values))
        return _cast(found, progress.values.dtype)

    row_bytes = dtype.itemsize * (2 * slots**2 + 8 * len(problem.dictionary))
    size = _GROUP_SIZE if problem.on_cpu else min(chunk_size(row_bytes, False), max(len(wanted) // 8, 256))
    fits = jnp.count_nonzero(progress.values, axis=1) < slots
    return redo_rows(solve_group, wanted & fits & ~progress.optimal, progress, size)


def _run_stage(
    problem: Problem, penalty: Penalty, limits: Limits, wanted: Array, multiplier: Multiplier | None, data_eps: float
) -> Progress:
    values, condition, multiplier = active_set_method(problem, penalty, limits, wanted, multiplier)
    if multiplier is not None:
        penalty = penalty._replace(l1=penalty.l1 * multiplier.value[:, None])
    optimal = certify(problem, penalty, values, condition, limits.tolerance, data_eps)
    signal_norms = norm(problem.signals)
    if limits.min_residual:  # What is left to fit is the data's rounding error.
        negligible = limits.min_residual * signal_norms
        cost = (penalty.l1_terms(values) + penalty.l2_terms(values)).sum(1)
        free = cost <= negligible**2 if multiplier is None else True
        optimal = jnp.where(norm(problem.residuals(values)) <= negligible, free, optimal)
    if data_eps > epsilon(values):  # Rounding would ruin a longer code.
        optimal &= jnp.abs(values).sum(1) <= MAX_GROWTH * signal_norms
    finite = jnp.isfinite(values).all(1)  # A search that has blown up starts over in the next solver.
    values = jnp.where(finite[:, None], values, 0)
    optimal &= finite
    if multiplier is None:
        return Progress(values, optimal, None)
    return Progress(values, optimal & multiplier.met, multiplier.value)


def _widened_problem(problem: Problem) -> Problem:
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    wide = Problem(**_cast(fields, jnp.float64))
    return dataclasses.replace(wide, gram=None if wide.gram is None else matmul(wide.dictionary, wide.dictionary.T))


def _cast(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf.astype(dtype) if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)
