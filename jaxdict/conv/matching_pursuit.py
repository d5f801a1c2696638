"""Convolutional matching pursuit. A step changes the correlations only near its atom, so only those are found again."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._core.codes import Codes
from .._core.linalg import abs_squared, divide_or_zero, epsilon, zero_missing
from ..coders.matching_pursuit import MatchingPursuit
from .fourier import Convolution, resized
from .problem import Problem

_RUN = 256  # Positions that share an entry in the table of maxima.


class _Search(NamedTuple):
    """Each array over the positions or the entries has a margin of an atom's reach, so that no window is cut short."""

    residual: Inexact[Array, "channels *size"]
    scores: Float[Array, " positions"]  # The best atom's, flattened.
    maxima: Float[Array, " runs"]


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
    """The code of one signal."""
    support, positions = atoms.shape[2:], weights.shape[1:]
    reach = [width - 1 for width in support]
    lags = [2 * distance + 1 for distance in reach]
    nearby = Convolution(lax.stop_gradient(atoms), tuple(3 * distance + 1 for distance in reach))
    noise = 8 * epsilon(weights) * math.sqrt(atoms[0].size)

    def with_margin(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), *((distance, distance) for distance in reach)])

    def score(convolution: Convolution, residual: Array, weights: Array) -> Array:
        correlations = convolution.correlate(lax.stop_gradient(residual)[None])[0]
        return ((jnp.maximum(correlations, 0) if coder.positive else jnp.abs(correlations)) * weights).max(0)

    def window(array: Array, corner: list[Array], shape: tuple[int, ...] | list[int]) -> Array:
        return lax.dynamic_slice(array, [jnp.int32(0), *corner], [len(array), *shape])

    scores = with_margin(score(Convolution(lax.stop_gradient(atoms), signal.shape[1:]), signal, weights)[None])[0]
    grid = scores.shape
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    changed_runs = (2 * sum(distance * stride for distance, stride in zip(reach, strides, strict=True))) // _RUN + 2
    runs = -(-scores.size // _RUN) + changed_runs
    scores = resized(scores.ravel(), [runs * _RUN])
    weights = with_margin(weights)
    mask = None if mask is None else with_margin(mask)
    offsets = sum(stride * axis for stride, axis in zip(strides, jnp.indices(lags, jnp.int32), strict=True)).ravel()

    def step(search: _Search, _: None) -> tuple[_Search, tuple[Array, Array, list[Array]]]:
        run = search.maxima.argmax().astype(jnp.int32)
        place = run * _RUN + lax.dynamic_slice_in_dim(search.scores, run * _RUN, _RUN).argmax().astype(jnp.int32)
        corner = [
            jnp.clip(place // stride % size, distance, size - distance - 1)
            for stride, size, distance in zip(strides, grid, reach, strict=True)
        ]
        part = window(search.residual, corner, support)
        seen = atoms if mask is None else zero_missing(atoms, window(mask, corner, support)[None])
        products = (seen.conj() * part[None]).reshape(len(atoms), -1).sum(1)
        sizes = jnp.maximum(products, 0) if coder.positive else jnp.abs(lax.stop_gradient(products))
        sizes *= window(weights, corner, [1] * len(grid)).ravel()
        atom = sizes.argmax().astype(jnp.int32)
        value = jnp.where(sizes[atom] > noise, divide_or_zero(products[atom], abs_squared(seen[atom]).sum()), 0)
        residual = lax.dynamic_update_slice(search.residual, part - value * seen[atom], [jnp.int32(0), *corner])

        low = [index - distance for index, distance in zip(corner, reach, strict=True)]
        fresh = score(nearby, window(residual, low, nearby.size), window(weights, low, lags))
        first = sum(index * stride for index, stride in zip(low, strides, strict=True))
        scores = search.scores.at[first + offsets].set(fresh.ravel(), mode="promise_in_bounds", unique_indices=True)
        changed = lax.dynamic_slice_in_dim(scores, first // _RUN * _RUN, changed_runs * _RUN)
        maxima = lax.dynamic_update_slice_in_dim(search.maxima, changed.reshape(-1, _RUN).max(1), first // _RUN, 0)
        return _Search(residual, scores, maxima), (value, atom, low)

    start = _Search(with_margin(signal), scores, scores.reshape(runs, _RUN).max(1))
    _, (values, chosen, places) = lax.scan(step, start, length=coder.sparsity)
    return jnp.zeros_like(signal, shape=(len(atoms), *positions)).at[chosen, *places].add(values)
