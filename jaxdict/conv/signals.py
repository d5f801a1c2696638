"""Turns the atoms, signals and masks that callers pass into arrays, and into the rows that the driver takes."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from .._core.checks import Data, as_array, as_mask, is_mask_pair, working_dtype
from .._core.frames import column_names, with_mask_by_columns
from .._runtime.host import is_eager, namespace, padded, to_host
from .._runtime.memory import require_room
from .geometry import TOO_LARGE, Geometry, Shape


def as_atoms(name: str, value: Data) -> Array:
    atoms = as_array(name, value)
    if atoms.ndim < 2 or atoms.size == 0:
        raise ValueError(f"{name} must be a non-empty array (atoms, *support), got shape {atoms.shape}")
    return atoms


def checked_signals(name: str, X: Any, mask: Any, support: Shape) -> tuple[Array, Array | None, Geometry]:
    """Signals of one size, with any leading axes, and a mask of their shape."""
    if is_ragged(X):
        raise ValueError(f"{name} holds signals of different sizes; pass one at a time")
    X, mask = by_first_columns(name, X, mask)
    signals = as_array(name, X)
    geometry = Geometry.checked(support, signals.shape, name)
    if mask is None:
        return signals, None, geometry
    shape = np.shape(mask)
    if len(support) > 1 and shape == signals.shape[:-1] and shape[-1:] != signals.shape[-1:]:
        raise ValueError(
            f"{mask_name(name)} lacks the last axis of {name}; to share it along that, pass mask[..., None]"
        )
    if shape[-1:] == (1,) and signals.shape[-1] > 1:
        mask = to_host(as_array(mask_name(name), mask))
        mask = namespace(mask).broadcast_to(mask, (*shape[:-1], signals.shape[-1]))
    return signals, as_mask(mask, signals.shape, mask_name(name), of=X), geometry


def mask_name(name: str) -> str:
    return "validation_mask" if name == "validation" else "mask"


def is_ragged(value: Any) -> bool:
    if not isinstance(value, list | tuple) or is_mask_pair(value):
        return False
    return all(hasattr(part, "shape") for part in value) and len({part.shape for part in value}) > 1


def by_first_columns(name: str, X: Any, mask: Any) -> tuple[Any, Any]:
    """A list of frames, and any list of their masks, with every one's columns in the order of the first's."""
    if not isinstance(X, list | tuple) or not X or (columns := column_names(X[0])) is None or is_mask_pair(X):
        return X, mask
    has_masks = isinstance(mask, list | tuple | np.ndarray) and len(mask) == len(X) and np.ndim(mask[0]) == 2
    pairs = [
        with_mask_by_columns(f"{name}[{number}]", part, mask[number] if has_masks else None, columns, strict=True)
        for number, part in enumerate(X)
    ]
    return [part for part, _ in pairs], [own for _, own in pairs] if has_masks else mask


def as_rows(array: Array | None, geometry: Geometry, within: Geometry, fill: float = 0) -> Any:
    """Signals, or their mask, padded to the size of `within` and each flattened."""
    if array is None:
        return None
    leading = array.shape[: array.ndim - len(geometry.size)]
    require_room("the signals", (*leading, *within.size), working_dtype(array), TOO_LARGE, copies=4)
    if is_eager(array):
        array = padded(to_host(array), (*leading, *within.size), fill)
    elif isinstance(array, jax.Array) and any((sharding := jax.typeof(array).sharding).spec[len(leading) :]):
        # An atom may lie across the cut between two shards of a signal.
        array = jax.sharding.reshard(array, sharding.update(spec=jax.P(*sharding.spec[: len(leading)])))
    return array.reshape(*leading, math.prod(within.size))
