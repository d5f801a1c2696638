"""Biharmonic filling: the values for missing entries that make the Laplacian least."""

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.conjugate_gradients import LinearMap
from .._runtime.host import namespace
from .arrays import along, blur, double, laplacian

_TOLERANCE = 1e-5
_MAX_STEPS = 400
_GAIN = 24  # A spline twice as wide bends 16 times less, and wide ones fit a hole less well.


def fill_smoothly(signal: Float[Array, "*size channels"], missing: Bool[Array, "*size channels"]) -> Array:
    """`signal` must be finite, and of moderate size. Where it is `missing`, it holds a first guess."""
    xp = namespace(signal, missing)
    axes = signal.ndim - 1
    holes = [missing.astype(signal.dtype)]
    while max(holes[-1].shape[:-1]) > 2 and (xp is not np or holes[-1].any()):
        holes.append((_restrict(1 - holes[-1]) == 0).astype(signal.dtype))

    def bend(values: Array) -> Array:
        return holes[0] * laplacian(laplacian(values, axes), axes)

    def solve(operator: LinearMap, right: Array) -> Array:
        return _conjugate_gradients(operator, right, holes)

    if xp is np:
        return signal - solve(bend, bend(signal))
    return signal - lax.custom_linear_solve(lambda x: bend(holes[0] * x), bend(signal), solve, symmetric=True)


def _restrict(fine: Array) -> Array:
    """The transpose of `double`, over the number of entries that each becomes."""
    xp = namespace(fine)
    fine = blur(fine, fine.ndim - 1)
    for axis, size in enumerate(fine.shape[:-1]):
        fine = xp.pad(fine, [(0, size % 2 * (other == axis)) for other in range(fine.ndim)]) if size % 2 else fine
        fine = (along(fine, axis, 0, None, 2) + along(fine, axis, 1, None, 2)) / 2
    return fine


def _precondition(residual: Array, holes: list[Array]) -> Array:
    """Adds up the steps of splines of every width that fit inside the holes (Bramble, Pasciak and Xu 1990).

    Without the wide ones, the steps needed would grow with the square of a hole's width.
    """
    residual = holes[0] * residual
    if len(holes) == 1:
        return residual
    return residual + holes[0] * double(_GAIN * _precondition(_restrict(residual), holes[1:]), residual.shape[:-1])


def _conjugate_gradients(operator: LinearMap, right: Array, holes: list[Array]) -> Array:
    """In NumPy or in JAX."""
    direction = _precondition(right, holes)
    first_size = (right * direction).sum()

    def step(state: tuple) -> tuple:
        count, solution, residual, direction, size = state
        image = operator(direction)
        length = size / (direction * image).sum()
        residual = residual - length * image
        preconditioned = _precondition(residual, holes)
        new_size = (residual * preconditioned).sum()
        return (
            count + 1,
            solution + length * direction,
            residual,
            preconditioned + new_size / size * direction,
            new_size,
        )

    def unfinished(state: tuple) -> Array:
        return (state[0] < _MAX_STEPS) & (state[-1] > _TOLERANCE**2 * first_size + 1e-30)

    state = np.int32(0), 0 * right, right, direction, first_size
    if namespace(right) is not np:
        return lax.while_loop(unfinished, step, state)[1]
    while unfinished(state):
        state = step(state)
    return state[1]
