"""Turns what callers pass into arrays, or raises a ValueError that names the cause."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from .._runtime.host import cast, to_host
from .._runtime.memory import TooLargeError
from .frames import column_names, require_same_row_order, to_numpy, with_columns

Data = ArrayLike | Sequence[Any]
"""An array of any library, a number, or nested lists of numbers."""


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_visible(value: object) -> bool:
    """Whether this process can read the values now."""
    return not is_traced(value) and getattr(value, "is_fully_addressable", True)


def is_mask_pair(value: object) -> bool:
    """Whether `value` holds an array of numbers and then one of booleans, which stacking would take for signals."""
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(getattr(part, "ndim", 0) for part in value):
        return False
    first, second = (part.dtype if isinstance(part, jax.Array) else np.asarray(part).dtype for part in value)
    return second == np.bool and first != np.bool


def as_array(name: str, value: Data) -> Array:
    """Leaves NumPy arrays on the host: a jitted call moves them faster than `jnp.asarray` does."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ma.MaskedArray) or (isinstance(value, list | tuple) and any(map(np.ma.is_masked, value))):
        raise ValueError(f"{name} is a masked array; pass its .data as the signals, and ~ its .mask as their mask")
    if is_mask_pair(value):
        raise ValueError(f"{name} is a pair of signals and a mask; pass them as two arguments")
    try:
        if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
            return jnp.asarray(value)
        array: Any = to_numpy(name, value)
    except TooLargeError:
        raise
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ValueError(f"{name} must be an array of numbers, got dtype {array.dtype}")
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:  # JAX would wrap these to 32 bits.
        return array.astype(jax.dtypes.canonicalize_dtype(np.float64))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def working_dtype(*arrays: Array) -> np.dtype:
    """The widest of the floating types, and at least float32."""
    inexact = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *(d for d in inexact if d.itemsize > 2)))


def as_inexact(name: str, value: Data) -> Array:
    array = as_array(name, value)
    return cast(array, working_dtype(array))


def as_matrix(name: str, value: Data, rows: str) -> Array:
    matrix = as_array(name, value)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"{name} must be a non-empty matrix ({rows}, features), got shape {matrix.shape}")
    return matrix


def as_signals(name: str, value: Data, dictionary: Array) -> Array:
    signals = as_array(name, value)
    features = dictionary.shape[-1]
    if signals.shape[-1:] != (features,):
        raise ValueError(
            f"{name} must have shape (..., {features}) to match a dictionary of shape {dictionary.shape}, "
            f"got {signals.shape}; signals and atoms are both rows"
        )
    return signals


def as_mask(value: Data | None, shape: tuple[int, ...], name: str = "mask", of: Any = None) -> Array | None:
    """A mask of `shape`; one with the same last axis may be shared along the leading ones.

    If it and the data that it is `of` are frames, their columns are matched by name.
    """
    if value is None:
        return None
    require_same_row_order(name, value, of)
    mask = as_array(name, with_columns(name, value, column_names(of)))
    if mask.dtype != bool and is_visible(mask) and not np.isin(np.asarray(mask), (0, 1)).all():
        raise ValueError(f"{name} must hold only True (observed) and False (missing), got other values")
    leading = zip(mask.shape[-2::-1], shape[-2::-1], strict=False)
    if mask.ndim > len(shape) or mask.shape[-1:] != shape[-1:] or any(a not in (1, b) for a, b in leading):
        raise ValueError(f"{name} must have shape {shape}, or broadcast to it by rows, got {mask.shape}")
    if mask.dtype == bool and mask.shape == shape:
        return mask
    mask = to_host(mask)
    numpy: Any = jnp if isinstance(mask, jax.Array) else np
    return numpy.broadcast_to(mask.astype(bool), shape)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    if is_traced(value):
        raise ValueError(f"{name} sets a shape, so it must be a Python int, not a traced value")
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def as_shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = tuple(value) if is_sequence(value) else (value,)
    if not sizes:
        raise ValueError(f"{name} must have at least one axis, got {value!r}")
    return tuple(as_count(f"each entry of {name}", size) for size in sizes)


def as_setting(name: str, value: ArrayLike, *, positive: bool = False, at_most: float = np.inf) -> Array:
    """A non-negative scalar leaf. Its type is fixed, so a new value never recompiles."""
    setting = as_array(name, value)
    if setting.ndim != 0 or jnp.iscomplexobj(setting):
        raise ValueError(f"{name} must be one real number (vmap over many), got {value!r}")
    if not is_traced(setting):
        number = float(setting)
        if not (0 <= number <= at_most and np.isfinite(number)) or (positive and number == 0):
            bounds = ("above 0" if positive else "at least 0") + (f" and at most {at_most}" * (at_most < np.inf))
            raise ValueError(f"{name} must be finite, {bounds}, got {number}")
    return cast(setting, float)


def as_weights(name: str, value: Data) -> Array:
    """As `as_setting`, but of any shape."""
    weights = as_array(name, value)
    if jnp.iscomplexobj(weights) or (weights.ndim and not weights.shape[-1]):
        raise ValueError(f"{name} must hold real numbers, got {weights.dtype} of shape {weights.shape}")
    if is_visible(weights) and weights.size:
        least = np.min(np.asarray(weights))
        most = np.max(np.asarray(weights))
        if not 0 <= least <= most < np.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {most if least >= 0 else least}")
    return cast(weights, float)


def as_key(key: Any) -> PRNGKeyArray:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    raise ValueError(f"key must be one JAX random key, such as jax.random.key(0), got {key!r}")


def require_finite(name: str, array: Array | np.ndarray, advice: str = "") -> None:
    """Checks values where they can be seen, which is outside compiled code."""
    if is_visible(array) and not (finite := np.isfinite(np.asarray(array))).all():
        count = np.count_nonzero(~finite)
        raise ValueError(f"{name} must be finite, got {count} NaN or infinite values{advice}")


def require_pair(name: str, value: object, form: str) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must return a pair, {form}, got {type(value).__name__}")


def require_instance(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise ValueError(f"{name} must be a {kind.__name__}, such as {example}, got {got}")
