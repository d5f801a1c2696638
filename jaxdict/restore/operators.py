"""A caller's linear operator: checking it, and solving least squares with it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import is_visible
from .._core.conjugate_gradients import conjugate_gradients
from .._core.grid import Shape
from .._core.linalg import binary_scale
from .arrays import laplacian
from .layout import Layout, as_complex, as_real

Operator = Callable[[Array], Array]

_LINEAR_WITHIN = 0.02  # An accelerator may take the operator's products in bfloat16.
_POWER_STEPS = 16
_SMOOTHING = 0.01


def output_of(operator: Operator, shape: Shape, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """The shape and dtype of what it gives."""
    if not callable(operator):
        raise ValueError(f"operator must be a function, such as lambda x: matrix @ x, got {type(operator).__name__}")
    try:
        # A new function, because JAX remembers what an old one gave, whatever has changed in its closure since.
        output = jax.eval_shape(lambda signal: operator(signal), jax.ShapeDtypeStruct(shape, dtype))
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "operator must be a JAX function, written with jax.numpy in place of NumPy or SciPy"
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"operator cannot take a {dtype} array of shape {shape}: {error}") from error
    if not isinstance(output, jax.ShapeDtypeStruct) or not jnp.issubdtype(output.dtype, jnp.inexact):
        raise ValueError(f"operator must be linear, and return one floating-point array, got {output}")
    return output


def require_linear(operator: Operator, shape: Shape, dtype: np.dtype) -> Array:
    """Tries it on random signals. If it holds traced values, no error can be raised, and the verdict is returned."""
    rng = np.random.default_rng(0)
    draws = (rng.standard_normal((*shape, 2), np.float32) for _ in range(2))
    first, second = (draw[..., 0] + 1j * draw[..., 1] if dtype.kind == "c" else draw[..., 0] for draw in draws)
    with jax.ensure_compile_time_eval():
        signals = first, second, first - 3 * second
        outputs = [operator(jnp.asarray(signal, dtype)) for signal in signals]
        zero = operator(jnp.zeros(shape, dtype))
    visible = all(map(is_visible, outputs))
    xp = np if visible else jnp
    a, b, combined, zero = map(xp.asarray, (*outputs, zero))
    with np.errstate(all="ignore"):
        size = abs(combined).max()
        is_linear = (abs(a - 3 * b - combined).max() <= _LINEAR_WITHIN * size) & (zero == 0).all()
    if visible and not np.isfinite(size):
        raise ValueError("operator must be linear and finite, but gave NaN or infinite values for a random signal")
    if visible and np.any(zero):
        raise ValueError("operator must be linear, but does not give 0 for 0; subtract that from the measurements")
    if visible and not is_linear:
        raise ValueError("operator must be linear, but operator(a - 3 * b) is not operator(a) - 3 * operator(b)")
    if visible and not size:
        raise ValueError("operator gives 0 for every signal, so it measures nothing")
    return is_linear


def linearised(operator: Operator, layout: Layout, dtype: np.dtype) -> Operator:
    """From an arranged real signal to real measurements. It is a tree, so `jit` does not copy in its constants."""

    def forward(parts: Array) -> Array:
        return as_real(operator(layout.restore(as_complex(parts) if dtype.kind == "c" else parts))[..., None])

    zeros = np.zeros((*layout.size, layout.channels * (1 + (dtype.kind == "c"))), np.finfo(dtype).dtype)
    return jax.jit(lambda zeros: jax.linearize(forward, zeros)[1])(zeros)


class LeastSquares(NamedTuple):
    """`|weights * operator(x) - targets|²`. The weights give the operator a norm of 1."""

    operator: Operator
    weights: Float[Array, "..."]
    targets: Float[Array, "..."]

    def forward(self, signal: Array) -> Array:
        return self.weights * self.operator(signal).astype(signal.dtype)

    def adjoint(self, measurements: Array, like: Array) -> Array:
        return jax.vjp(self.forward, like)[1](measurements)[0]

    def solve(self, start: Array, penalty: Operator, pull: Array, tolerance: float, max_steps: int) -> Array:
        """The change to `start` that minimises this, plus `change · (penalty(change) + 2 pull)`."""

        def normal(change: Array) -> Array:
            return self.adjoint(self.forward(change), start) + penalty(change)

        right = self.adjoint(self.targets - self.forward(start), start) - pull
        return conjugate_gradients(normal, right, lambda residual: residual, jnp.sum, max_steps, tolerance)

    def smooth_solution(self, like: Array) -> Array:
        """With a slight penalty on the gradient, which fills in what the operator does not see."""
        response = self.forward(jnp.ones_like(like))
        flat = jnp.full_like(like, (response * self.targets).sum() / ((response**2).sum() + 1e-6 * like.size))
        axes = like.ndim - 1
        return flat + self.solve(flat, lambda x: _SMOOTHING * laplacian(x, axes), jnp.zeros_like(like), 1e-4, 150)


def measure(problem: LeastSquares, shape: Shape, key: PRNGKeyArray) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The norm of the weighted operator, and the root mean square of its singular values as a share of that."""
    probe = jax.random.rademacher(key, shape, problem.targets.dtype)
    size = binary_scale(abs(problem.forward(probe)).max())
    problem = problem._replace(weights=problem.weights / size)

    def power_step(vector: Array, _: None) -> tuple[Array, Array]:
        image = problem.adjoint(problem.forward(vector), vector)
        growth = jnp.sqrt((image**2).mean())
        return image / growth, growth

    # A blur is strongest on a constant, which a random signal barely holds.
    largest = lax.scan(power_step, (probe + 1) / 2**0.5, length=_POWER_STEPS)[1][-1]
    return size * jnp.sqrt(largest), jnp.sqrt((problem.forward(probe) ** 2).sum() / (math.prod(shape) * largest))
