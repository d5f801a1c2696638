"""What the forms of OMP share: ranking atoms, knowing when one cannot help, and growing their slots."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..._core.linalg import abs_squared, argmax, epsilon
from ..._runtime.chunks import anywhere

State = TypeVar("State")


class GreedyFit(NamedTuple):
    values: Inexact[Array, "n slots"]
    indices: Int[Array, "n slots"]
    squared_residuals: Float[Array, " n"]  # As the search knew them.
    least_pivots: Float[Array, " n"]  # The least squared distance of a new atom from the span.
    distances: Float[Array, "n atoms"] | None  # Of every atom, squared, if they were ranked by that.


def independent(pivots: Float[Array, " *n"]) -> Bool[Array, " *n"]:
    """Whether unit atoms at these squared distances from the span are outside it, beyond rounding."""
    return pivots > 64 * epsilon(pivots)


def best_atoms(correlations: Array, distances: Float[Array, "n atoms"] | None) -> Int[Array, " n"]:
    """By correlation or, given squared distances from the span, by the fall in the residual."""
    scores = abs_squared(correlations)
    if distances is not None:  # Raising each distance by its error gives a tie to the atom furthest from the span.
        scores /= jnp.abs(distances) + 8 * epsilon(distances)
    # XLA can round a complex score differently for each of its uses, and our `argmax` reads it twice.
    return scores.argmax(1).astype(jnp.int32) if jnp.iscomplexobj(correlations) else argmax(scores)


def in_stages(
    capacities: list[int],
    state: State,
    run: Callable[[State, int], State],
    unfinished: Callable[[State], Array],
    finish: Callable[[State], Any],
) -> Any:
    """Runs with ever more slots while any signal needs them, so that cost follows the atoms used."""
    state = run(state, capacities[0])
    if len(capacities) == 1:
        return finish(state)
    go_on = functools.partial(in_stages, capacities[1:], state, run, unfinished, finish)
    return lax.cond(anywhere(unfinished(state)), go_on, lambda: finish(state))


def capacities(limit: int, first: int = 8, factor: int = 4) -> list[int]:
    return [limit] if limit < 2 * first else [first, *capacities(limit, factor * first, factor)]
