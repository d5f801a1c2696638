"""Recovers a whole signal from measurements by any linear operator."""

import contextlib
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, PRNGKeyArray

from .._core.checks import Data, as_array, as_count, as_key, as_shape, as_weights, require_finite, working_dtype
from .._core.grid import Shape
from .._core.linalg import binary_scale
from .._runtime.host import cast, finished, namespace, to_device, to_host
from .._runtime.memory import require_indexable
from .layout import ChannelAxis, Layout, as_complex, as_real, checked_layout
from .noise import Noise
from .operators import LeastSquares, Operator, linearised, measure, output_of, require_linear
from .preparing import require_digits
from .splitting import alternate

# The first level of the passes, and the last one if there is no noise, over the signal's standard deviation.
_FIRST_LEVEL = 1.2
_LAST_LEVEL = 0.05
_LEAST_DAMPING = 1e-6


def reconstruct(
    measurements: Data,
    operator: Operator,
    shape: int | Sequence[int],
    noise_std: Data,
    *,
    key: PRNGKeyArray,
    dtype: DTypeLike | None = None,
    channel_axis: ChannelAxis = "auto",
    steps: int = 10,
    progress: bool = False,
) -> Inexact[Array, "..."]:
    """The sound, picture or volume `x` for which `measurements = operator(x) + noise`.

    It alternates between fitting the measurements, by conjugate gradients, and the passes over groups of similar
    patches that `denoise` makes. The balance between the two follows from the operator and the noise.

    Args:
        measurements: Of any shape, real or complex.
        operator: A linear JAX function of an array of `shape`, such as a blur or some rows of a Fourier transform.
            Its adjoint is found by differentiation.
        shape: That of the signal, laid out as for `denoise`.
        noise_std: That of the white noise in `measurements`, in their units: a number, or an array that broadcasts to
            their shape. It may be 0. For complex noise it is the root of the mean of `|noise|²`.
        key: For the random signal by which the operator's size is measured.
        dtype: `float` or `complex`, for the signal. By default it is complex if the measurements are, and the operator
            takes complex arrays. A real signal is recovered better if it is known to be real.
        channel_axis: As for `denoise`.
        steps: Rounds of three passes. More help when much of the signal is unmeasured.
        progress: Show a progress bar.

    Returns:
        The estimate, of `shape`, in floating point.

    Examples:
        >>> clean = np.sign(np.sin(np.arange(32) / 3))[:, None] * np.ones(32)
        >>> blur = lambda x: (jnp.roll(x, 1, 0) + x + jnp.roll(x, -1, 0)) / 3
        >>> sharp = jd.reconstruct(blur(clean), blur, (32, 32), 0.01, key=jax.random.key(0))
        >>> np.allclose(sharp, clean, atol=0.05)
        True

    References:
        [Venkatakrishnan et al. 2013](references.md#restoration-and-layers).
    """
    observed = as_array("measurements", measurements)
    require_finite("measurements", observed, "; set missing ones to 0, and have the operator give 0 there")
    shape = as_shape("shape", shape)
    require_indexable("the entries of shape", shape, "restore a part of it at a time")
    layout = checked_layout("the signal", shape, channel_axis)
    levels = _checked_levels(noise_std, observed.shape)
    require_digits("measurements", measurements, observed, levels)
    key = as_key(key)
    steps = as_count("steps", steps)
    signal_dtype, output_dtype = _checked_dtypes(operator, shape, observed, dtype)
    is_linear = require_linear(operator, shape, signal_dtype)

    # These programs are compiled for this operator alone, and go when the call ends.
    begin = jax.jit(functools.partial(_begin, layout, signal_dtype))
    fit = jax.jit(functools.partial(_fit))
    linear = linearised(operator, layout, signal_dtype)
    problem, damping, *rest = finished(begin(linear, cast(observed, output_dtype), levels, key), observed)
    unit, start, first_level, last_level = to_host(rest)
    label = "reconstructing" if progress else None
    parts = alternate(lambda *now: to_host(fit(problem, damping, *now)), start, first_level, last_level, steps, label)
    parts = namespace(parts, is_linear).where(is_linear, parts * unit, np.nan)
    result = layout.restore(as_complex(parts) if signal_dtype.kind == "c" else parts)
    return to_device(result, like=observed) if isinstance(result, np.ndarray) else result


def _checked_levels(noise_std: Data, shape: Shape) -> Array:
    if noise_std is None or isinstance(noise_std, Noise):
        raise ValueError("noise_std must be given as a number or an array, and count any error in the operator too")
    levels = as_weights("noise_std", noise_std)
    if levels.ndim > len(shape) or any(a not in (1, b) for a, b in zip(levels.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"noise_std must be a number, or broadcast to the measurements {shape}, got {levels.shape}")
    return levels


def _checked_dtypes(
    operator: Operator, shape: Shape, observed: Array, wanted: DTypeLike | None
) -> tuple[np.dtype, np.dtype]:
    """Those of the signal and of the measurements, once the operator is seen to suit both."""
    real = np.finfo(working_dtype(observed)).dtype
    both = np.result_type(real, np.complex64)
    if wanted is not None and not jnp.issubdtype(wanted, jnp.inexact):
        raise ValueError(f"dtype must be float or complex, got {wanted!r}")
    dtype = both if wanted is not None and jnp.issubdtype(wanted, jnp.complexfloating) else real
    if wanted is None and jnp.iscomplexobj(observed):
        with contextlib.suppress(ValueError):  # As from `rfft`.
            output_of(operator, shape, both)
            dtype = both
    output = output_of(operator, shape, dtype)
    if output.shape != observed.shape or not observed.size:
        raise ValueError(
            f"measurements must have the shape that operator gives for an array of shape {shape}, which is "
            f"{output.shape}, and not be empty; got {observed.shape}"
        )
    is_complex = jnp.issubdtype(output.dtype, jnp.complexfloating)
    if jnp.iscomplexobj(observed) and not is_complex:
        raise ValueError("measurements are complex, but operator gives real values; it must be linear, with no abs")
    return dtype, both if is_complex else real


def _begin(
    layout: Layout, dtype: np.dtype, operator: Operator, observed: Array, levels: Array, key: PRNGKeyArray
) -> tuple[LeastSquares, Array, Array, Array, Array, Array]:
    """The problem, its damping at a level of 1, its unit, a first estimate, and the first and last levels."""
    targets = as_real(observed[..., None])
    levels = jnp.broadcast_to(levels.astype(targets.dtype), observed.shape)[..., None] / targets.shape[-1] ** 0.5
    noise = jnp.maximum(levels.min(), levels.max() / 100)
    weights = jnp.where(levels > noise, noise / jnp.where(levels > noise, levels, 1), 1)
    like = jnp.zeros((*layout.size, layout.channels * (1 + (dtype.kind == "c"))), targets.dtype)
    norm, coverage = measure(LeastSquares(operator, weights, targets), like.shape, key)
    scale = binary_scale(abs(targets).max())
    problem = LeastSquares(operator, weights / norm, weights * targets / scale)
    noise /= scale

    start = problem.smooth_solution(like)
    spread = start.var(tuple(range(len(layout.size)))).mean() + 1e-12
    last_level = jnp.sqrt(noise**2 + _LAST_LEVEL**2 * spread)
    first_level = jnp.maximum(_FIRST_LEVEL * jnp.sqrt(spread), last_level)
    # The more of the noise that reaches the guide, the more of it a pass keeps, and so the less the data may count.
    damping = (0.7 + 1.8 * coverage) * noise**2
    return problem, damping, scale / norm, start, first_level, last_level


def _fit(problem: LeastSquares, damping: Array, signal: Array, last: Array, level: Array) -> Array:
    """The change that minimises the misfit plus `damping / level² * |change|²`, found from the `last` one."""
    weight = damping / level**2 + _LEAST_DAMPING
    return last + problem.solve(signal + last, lambda change: weight * change, weight * last, 1e-3, 40)
