"""Finds the Lagrange multiplier under which a lasso's solution meets a constraint.

While the support stays the same, the code is linear in the multiplier. So the active set, which holds a factorisation,
takes Newton steps, as native/src/multiplier.h does. The slower solvers take secant steps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..._runtime.sharding import vary_like

_MAX_ROUNDS = 60


class PathPoint(NamedTuple):
    """Figures of a lasso's solution, whose penalty is the multiplier times a weighted l1 norm."""

    weighted_norm: Float[Array, " n"]
    slope: Float[Array, " n"]  # How fast that falls as the multiplier rises.
    residual_norm: Float[Array, " n"]
    l1_norm: Float[Array, " n"]  # Without the weights.


class Multiplier(eqx.Module):
    """Newton's method, kept within a bracket. A subclass states the constraint. Each leaf has a row a signal."""

    bounds_residual: ClassVar[bool] = False
    value: Float[Array, " n"]
    lower: Float[Array, " n"]
    upper: Float[Array, " n"]
    met: Bool[Array, " n"]

    def newton_step(self, point: PathPoint) -> tuple[Array, Array, Array]:
        """Whether the constraint is met, whether the multiplier is too high, and the next one to try."""
        raise NotImplementedError

    def astype(self, dtype: Any) -> "Multiplier":
        """The constraint itself keeps the data's precision."""
        wider = {name: getattr(self, name).astype(dtype) for name in ("value", "lower", "upper")}
        return dataclasses.replace(self, **wider)

    def advanced(self, point: PathPoint, solved: Bool[Array, " n"]) -> tuple["Multiplier", Bool[Array, " n"]]:
        """Takes a step for the signals whose lasso is `solved`. Also returns which moved."""
        met, too_high, guess = self.newton_step(point)
        missed = solved & ~met
        lower = jnp.where(missed & ~too_high, self.value, self.lower)
        upper = jnp.where(missed & too_high, self.value, self.upper)
        guess = jnp.where((lower < guess) & (guess < upper), guess, (lower + upper) / 2)
        moved = missed & (lower < guess) & (guess < upper)
        value = jnp.where(moved, guess, self.value)
        return dataclasses.replace(self, value=value, lower=lower, upper=upper, met=self.met | (solved & met)), moved


class Trial(NamedTuple):
    """The lasso's solution at one multiplier."""

    multiplier: Float[Array, " n"]
    excess: Float[Array, " n"]  # By how much it misses the constraint. This rises with the multiplier.
    values: Inexact[Array, "n atoms"]
    optimal: Bool[Array, " n"]  # The status to report, if the search ends here.
    done: Bool[Array, " n"]


class _Search(NamedTuple):
    rounds: Int[Array, ""]
    last: Trial
    guess: Float[Array, " n"]
    lower: Float[Array, " n"]
    upper: Float[Array, " n"]


def secant_search(
    solve: Callable[[Array, Trial], Trial],
    first: Trial,
    guess: Array,
    lower: Array,
    upper: Array,
    bisect: Callable[[Array, Array], Array],
) -> Trial:
    """The secant method, kept within a bracket, for all the signals at once.

    `solve(multiplier, last trial)` starts from that trial's values, and may skip the rows that are done. `first` gives
    the first secant's other end. `bisect(lower, upper)` is the step when a secant leaves the bracket.
    """

    def try_guess(search: _Search) -> _Search:
        last = search.last
        trial = solve(search.guess, search.last)
        lower = jnp.where(trial.excess < 0, trial.multiplier, search.lower)
        upper = jnp.where(trial.excess > 0, trial.multiplier, search.upper)
        slope = (trial.excess - last.excess) / (trial.multiplier - last.multiplier)
        guess = trial.multiplier - trial.excess / slope
        guess = jnp.where((lower < guess) & (guess < upper), guess, bisect(lower, upper))
        trial = trial._replace(done=trial.done | ~((lower < guess) & (guess < upper)))
        # A finished signal keeps its code, which so does not depend on its neighbours.
        kept = jax.tree.map(
            lambda old, new: jnp.where(last.done if old.ndim == 1 else last.done[:, None], old, new), last, trial
        )
        return _Search(search.rounds + 1, kept, guess, lower, upper)

    def going(search: _Search) -> Array:
        return (search.rounds < _MAX_ROUNDS) & ~search.last.done.all()

    start = _Search(jnp.zeros((), jnp.int32), first, guess, lower, upper)
    return lax.while_loop(going, try_guess, vary_like(start, first)).last
