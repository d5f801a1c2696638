"""Small steps that restorations take on whole signals: in NumPy outside `jit`, and in JAX under it."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.linalg import epsilon, matmul
from .._runtime.host import namespace


def product(left: Any, right: Any) -> Array:
    if namespace(left, right) is jnp:
        return matmul(left, right)
    if left.ndim > 2 and right.ndim == 2:  # NumPy would take a small product for each row.
        return (left.reshape(-1, left.shape[-1]) @ right).reshape(*left.shape[:-1], -1)
    return left @ right


def inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return namespace(matrix).linalg.inv(matrix)


def eigenvectors(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """As columns, from the largest eigenvalue down, with the same signs in NumPy and in JAX."""
    xp = namespace(covariance)
    if len(covariance) == 1:
        return xp.ones_like(covariance)
    vectors = (np.linalg.eigh(covariance) if xp is np else _eigh(covariance))[1][:, ::-1]
    leaning = product(np.sqrt(np.arange(1, len(vectors) + 1, dtype=vectors.dtype)), vectors)
    return xp.where(leaning[None] < 0, -vectors, vectors)


@jax.custom_jvp
def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Vectors whose eigenvalues are equal do not turn toward one another, where JAX's own rule gives NaN."""
    values, vectors = _eigh(*primals)
    turned = matmul(vectors.T, matmul(tangents[0], vectors))
    gaps = values[None] - values[:, None]
    apart = abs(gaps) > 16 * epsilon(values) * abs(values).max()
    return (values, vectors), (
        jnp.diag(turned),
        matmul(vectors, jnp.where(apart, turned, 0) / jnp.where(apart, gaps, 1)),
    )


def principal_axes(signal: Float[Array, "*size channels"]) -> Float[Array, "channels channels"]:
    """Those of the fine detail, which is what patches see."""
    channels = signal.shape[-1]
    if channels == 1:
        return namespace(signal).ones((1, 1), signal.dtype)
    details = (along(signal, axis, 2, None) - along(signal, axis, 0, -2) for axis in range(signal.ndim - 1))
    rows = (part.reshape(-1, channels) for part in details)
    return eigenvectors(functools.reduce(operator.add, (product(part.T, part) for part in rows)))


def cosines(size: int) -> np.ndarray:
    """The orthonormal DCT-II, with a frequency in each row."""
    waves = np.cos(np.pi * np.arange(size)[:, None] * (np.arange(size) + 0.5) / size)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)


def along(array: Array, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop, step),)]


def _neighbours(array: Array, axis: int) -> Array:
    """The sum of the entries on either side. One at a border stands in for the one beyond it."""
    wide = namespace(array).concatenate([along(array, axis, 0, 1), array, along(array, axis, -1, None)], axis)
    return along(wide, axis, 0, -2) + along(wide, axis, 2, None)


def blur(array: Array, axes: int, times: int = 1) -> Array:
    """Averages neighbours along the first `axes` axes, with weights of 1, 2 and 1."""
    for axis in list(range(axes)) * times:
        array = (_neighbours(array, axis) + 2 * array) / 4
    return array


def laplacian(array: Array, axes: int) -> Array:
    """Over the first `axes` axes, with the sign that makes it positive semi-definite."""
    return 2 * axes * array - sum(_neighbours(array, axis) for axis in range(axes))


def halve(array: Array, axes: int) -> Array:
    """Averages pairs along the first `axes` axes. An odd entry at the end is paired with the one before it."""
    xp = namespace(array)
    for axis in range(axes):
        if array.shape[axis] % 2:
            array = xp.concatenate([array, along(array, axis, -min(2, array.shape[axis]), None)], axis)
            array = along(array, axis, 0, array.shape[axis] // 2 * 2)
        array = (along(array, axis, 0, None, 2) + along(array, axis, 1, None, 2)) / 2
    return array


def spread(array: Float[Array, "*size channels"]) -> Array:
    """A blur that reaches about 24 entries."""
    axes = array.ndim - 1
    half = halve(array, axes)
    return double(double(blur(halve(half, axes), axes, 4), half.shape[:-1]), array.shape[:-1])


def double(array: Array, size: tuple[int, ...]) -> Array:
    """Interpolates what `halve` gave, back to `size`."""
    for axis, length in enumerate(size):
        array = along(array.repeat(2, axis), axis, 0, length)
    return blur(array, len(size))
