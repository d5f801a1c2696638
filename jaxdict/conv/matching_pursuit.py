"""Convolutional matching pursuit. A step changes the correlations only near its atom, so only those are found again."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core.codes import Codes
from .._core.linalg import abs_squared, divide_or_zero, epsilon, zero_missing
from ..coders.matching_pursuit import MatchingPursuit
from .fourier import Convolution, resized
from .geometry import Shape
from .problem import Problem

Corner = list[Array]

_RUN = 256  # Positions that share an entry in the table of maxima.


class _Scores(NamedTuple):
    """The best atom's score at each position, flattened, and the highest of each run of those."""

    flat: Float[Array, " positions"]
    maxima: Float[Array, " runs"]

    @staticmethod
    def of(scores: Array) -> "_Scores":
        runs = scores.size // _RUN + 3  # Spare ones let `updated` take whole runs at the end.
        flat = resized(scores.ravel(), [runs * _RUN])
        return _Scores(flat, flat.reshape(runs, _RUN).max(1))

    def best(self, grid: Shape) -> Corner:
        first = self.maxima.argmax().astype(jnp.int32) * _RUN
        place = first + lax.dynamic_slice_in_dim(self.flat, first, _RUN).argmax().astype(jnp.int32)
        return list(jnp.unravel_index(place, grid))

    def updated(self, grid: Shape, corner: Corner, fresh: Array) -> "_Scores":
        offsets = np.ravel_multi_index(tuple(np.indices(fresh.shape)), grid).ravel().astype(np.int32)
        first = sum(index * math.prod(grid[axis + 1 :]) for axis, index in enumerate(corner))
        flat = self.flat.at[first + offsets].set(fresh.ravel(), mode="promise_in_bounds", unique_indices=True)
        changed = lax.dynamic_slice_in_dim(flat, first // _RUN * _RUN, (int(offsets[-1]) // _RUN + 2) * _RUN)
        maxima = lax.dynamic_update_slice_in_dim(self.maxima, changed.reshape(-1, _RUN).max(1), first // _RUN, 0)
        return _Scores(flat, maxima)


def solve_in_jax(coder: MatchingPursuit, problem: Problem) -> Codes:
    weights = problem.allowed.astype(problem.scale.dtype)
    if problem.mask is not None:  # An atom is judged by its observed entries, at unit norm.
        squares = Convolution(abs_squared(problem.atoms), problem.signals.shape[2:])
        squared_norms = lax.stop_gradient(squares.correlate(problem.mask.astype(weights.dtype)))
        weights *= jnp.where(squared_norms > 256 * epsilon(weights), squared_norms, jnp.inf) ** -0.5

    @jax.jit
    def pursue(rows: tuple) -> Array:
        return _pursue(coder, problem.atoms, *rows)

    rows = problem.signals, problem.mask, weights
    # A TPU would run a batch of windowed updates as a serial scatter.
    values = lax.platform_dependent(rows, tpu=lambda rows: lax.map(pursue, rows), default=jax.vmap(pursue))
    return problem.codes(values)


def _pursue(coder: MatchingPursuit, atoms: Array, signal: Array, mask: Array | None, weights: Array) -> Array:
    """The code of one signal. Its arrays get a margin of an atom's reach, so that no window is cut short."""
    support = atoms.shape[2:]
    positions = weights.shape[1:]
    reach = [width - 1 for width in support]
    lags = tuple(2 * distance + 1 for distance in reach)
    whole = Convolution(lax.stop_gradient(atoms), signal.shape[1:])
    nearby = Convolution(lax.stop_gradient(atoms), tuple(3 * distance + 1 for distance in reach))
    noise = 8 * epsilon(weights) * math.sqrt(atoms[0].size)

    def with_margin(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), *((distance, distance) for distance in reach)])

    def score(correlations: Array, weights: Array) -> Array:
        correlations = lax.stop_gradient(correlations)
        return (jnp.maximum(correlations, 0) if coder.positive else jnp.abs(correlations)) * weights

    first_scores = with_margin(score(whole.correlate(signal[None])[0], weights).max(0, keepdims=True))
    grid = first_scores.shape[1:]
    weights = with_margin(weights)
    mask = None if mask is None else with_margin(mask)

    def step(carry: tuple[Array, _Scores], _: None) -> tuple[tuple[Array, _Scores], tuple[Array, Array, Corner]]:
        residual, scores = carry
        # Once every score is 0, the best may lie in the margin.
        corner = [jnp.maximum(index, distance) for index, distance in zip(scores.best(grid), reach, strict=True)]
        part = _window(residual, corner, support)
        seen = atoms if mask is None else zero_missing(atoms, _window(mask, corner, support)[None])
        products = (seen.conj() * part[None]).reshape(len(atoms), -1).sum(1)
        sizes = score(products, _window(weights, corner, (1,) * len(grid)).ravel())
        atom = sizes.argmax().astype(jnp.int32)
        value = jnp.where(sizes[atom] > noise, divide_or_zero(products[atom], abs_squared(seen[atom]).sum()), 0)
        residual = lax.dynamic_update_slice(residual, part - value * seen[atom], [jnp.int32(0), *corner])

        position = [index - distance for index, distance in zip(corner, reach, strict=True)]
        correlations = nearby.correlate(_window(residual, position, nearby.size)[None])[0]
        fresh = score(correlations, _window(weights, position, lags)).max(0)
        return (residual, scores.updated(grid, position, fresh)), (value, atom, position)

    start = with_margin(signal), _Scores.of(first_scores)
    _, (values, chosen, places) = lax.scan(step, start, length=coder.sparsity)
    return jnp.zeros_like(signal, shape=(len(atoms), *positions)).at[chosen, *places].add(values)


def _window(array: Array, corner: Corner, shape: Shape) -> Array:
    return lax.dynamic_slice(array, [jnp.int32(0), *corner], [len(array), *shape])
