"""Checked training data for convolutional learning."""

import math
import operator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int

from .._runtime.host import is_eager, merge_leading, namespace, to_host
from ..learners.batch import Batch
from .geometry import Geometry, Shape
from .signals import as_rows, by_first_columns, checked_signals, is_ragged, mask_name


class SlidingBatch(Batch):
    """Its signals are flattened, and may be padded to the size in `geometry`."""

    used: Int[Array, "n sliding"] = eqx.field(kw_only=True)  # How many positions of each are not padding.
    geometry: Geometry = eqx.field(kw_only=True, static=True)


def checked_batch(name: str, X: Any, mask: Any, support: Shape) -> SlidingBatch:
    """From an array of signals with any leading axes, or a list of signals of different sizes."""
    if is_ragged(X):
        return _joined(name, *by_first_columns(name, X, mask), support)
    signals, observed, geometry = checked_signals(name, X, mask, support)
    if signals.size == 0:
        raise ValueError(f"{name} must hold at least one signal, got shape {signals.shape}")
    return _padded_batch(signals, observed, geometry, geometry.bucketed() if is_eager(signals, observed) else geometry)


def is_too_short(X: Any, support: Shape) -> bool:
    """Whether it is a remnant that no atom fits into, and not a signal whose axes are in another order."""
    size = tuple(getattr(X, "shape", ()))[-len(support) :]
    return len(size) == len(support) and size != support and all(map(operator.le, size, support))


def empty_batch(support: Shape) -> SlidingBatch:
    geometry = Geometry(support, support)
    return _padded_batch(np.zeros((0, *support)), None, geometry, geometry)  # type: ignore[arg-type]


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


def _padded_batch(signals: Array, mask: Array | None, geometry: Geometry, within: Geometry) -> SlidingBatch:
    leading = signals.ndim - len(geometry.size)
    used: Any = geometry.used((math.prod(signals.shape[:leading]),), within)
    return SlidingBatch(
        merge_leading(as_rows(signals, geometry, within), leading),
        merge_leading(as_rows(mask, geometry, within, fill=True), leading),
        used=used,
        geometry=within,
    )


def _joined(name: str, parts: Any, masks: Any, support: Shape) -> SlidingBatch:
    if masks is not None and not (isinstance(masks, list | tuple) and len(masks) == len(parts)):
        raise ValueError(f"{mask_name(name)} must be a list with a mask for each of the {len(parts)} signals of {name}")
    checked = []
    for number, part in enumerate(parts):
        mask = None if masks is None else np.ones(part.shape, bool) if masks[number] is None else masks[number]
        checked.append(checked_signals(f"{name}[{number}]", part, mask, support))
    largest = tuple(map(max, zip(*(geometry.size for *_, geometry in checked), strict=True)))
    within = Geometry.checked(support, largest, name).bucketed()
    batches = [to_host(_padded_batch(*own, within)) for own in checked]
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *batches)
