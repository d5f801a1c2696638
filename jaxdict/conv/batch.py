"""Checked training data for convolutional learning."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int

from .._core.checks import as_array, is_mask_pair
from .._runtime.host import is_eager, merge_leading, namespace, to_host
from ..learners.batch import Batch
from .geometry import Geometry, Shape, as_rows, as_sliding_mask


class SlidingBatch(Batch):
    """Its signals are flattened, and may be padded to the size in `geometry`."""

    used: Int[Array, "n sliding"] = eqx.field(kw_only=True)  # How many positions of each are not padding.
    geometry: Geometry = eqx.field(kw_only=True, static=True)


def checked_batch(name: str, X: Any, mask: Any, support: Shape) -> SlidingBatch:
    """From an array of signals with any leading axes, or a list of signals of different sizes."""
    mask_name = "validation_mask" if name == "validation" else "mask"
    if _is_ragged(X):
        return _joined(name, X, mask_name, mask, support)
    signals = as_array(name, X)
    geometry = Geometry.checked(support, signals.shape, name)
    if signals.size == 0:
        raise ValueError(f"{name} must hold at least one signal, got shape {signals.shape}")
    observed = as_sliding_mask(mask, signals.shape, mask_name, of=X)
    within = geometry.bucketed() if is_eager(signals, observed) else geometry
    return _padded_batch(signals, observed, geometry, within)


def require_a_finite_signal(name: str, batch: SlidingBatch) -> None:
    """Otherwise one NaN in one long signal would leave nothing to learn from."""
    if not is_eager(batch):
        return
    signals, mask = to_host((batch.signals, batch.mask))
    masks = [True] * len(signals) if mask is None else mask
    if not any(
        np.isfinite(np.asarray(signal)).all(where=np.asarray(seen)) for signal, seen in zip(signals, masks, strict=True)
    ):
        raise ValueError(f"every signal of {name} holds NaN or infinity; pass a mask that is False there")


def _is_ragged(value: Any) -> bool:
    if not isinstance(value, list | tuple) or is_mask_pair(value):
        return False
    return all(hasattr(part, "shape") for part in value) and len({part.shape for part in value}) > 1


def _padded_batch(signals: Array, mask: Array | None, geometry: Geometry, within: Geometry) -> SlidingBatch:
    leading = signals.ndim - len(geometry.size)
    used: Any = geometry.used((math.prod(signals.shape[:leading]),), within)
    return SlidingBatch(
        merge_leading(as_rows(signals, geometry, within), leading),
        merge_leading(as_rows(mask, geometry, within, fill=True), leading),
        used=used,
        geometry=within,
    )


def _joined(name: str, parts: Any, mask_name: str, masks: Any, support: Shape) -> SlidingBatch:
    if masks is not None and not (isinstance(masks, list | tuple) and len(masks) == len(parts)):
        raise ValueError(f"{mask_name} must be a list with a mask for each of the {len(parts)} signals of {name}")
    arrays = [as_array(f"{name}[{number}]", part) for number, part in enumerate(parts)]
    geometries = [Geometry.checked(support, array.shape, f"{name}[{number}]") for number, array in enumerate(arrays)]
    largest = tuple(map(max, zip(*(geometry.size for geometry in geometries), strict=True)))
    within = Geometry.checked(support, largest, name).bucketed()
    batches = []
    for number, (array, geometry) in enumerate(zip(arrays, geometries, strict=True)):
        mask = None if masks is None else as_sliding_mask(masks[number], array.shape, f"{mask_name}[{number}]")
        if masks is not None and mask is None:
            mask = np.ones(array.shape, bool)  # type: ignore[assignment]
        batches.append(to_host(_padded_batch(array, mask, geometry, within)))
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *batches)
