"""Turns what a data source yields into checked batches of few sizes."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._core.checks import as_array, is_mask_pair
from .._core.frames import by_position, column_names, with_mask_by_columns
from .._runtime.buckets import bucket
from ..learners.base import Learner, State, checked_data
from ..learners.batch import Batch, layout_of
from ..learners.padding import padded_batch

_DEFAULT_BATCH_SIZE = 512
_MIN_PADDED_SIZE = 64


def items_of(source: Any, size: int | None) -> Iterator[Any]:
    """What the source yields, or a matrix's runs of rows."""
    if is_mask_pair(source):
        raise ValueError("batches is one (signals, mask) pair; pass [(signals, mask)], with a batch_size")
    if len(_shape(source)) != 2:
        return iter(source)
    table = by_position(source)
    rows = size or _DEFAULT_BATCH_SIZE
    return (table[start : start + rows] for start in range(0, source.shape[0], rows))


def _shape(value: Any) -> tuple[int, ...]:
    """Of an array of any library, without reading it. Anything else has no axes."""
    return tuple(getattr(value, "shape", ()))


def first_columns(items: Iterator[Any], labelled: bool) -> tuple[list[Any] | None, Iterator[Any]]:
    """The names of the first item's columns, if it has any, and all the items."""
    first = list(itertools.islice(items, 1))
    return column_names(_parts("batch 0", first[0], labelled)[0]) if first else None, itertools.chain(first, items)


def checked_batches(learner: Learner[State], state: State, items: Iterator[Any], size: int | None) -> Iterator[Batch]:
    """Frames are read by the names of the first one's columns."""
    columns = None
    for number, item in enumerate(items):
        name = f"batch {number}"
        signals, mask, labels = _parts(name, item, learner.takes_labels)
        if 0 in _shape(signals):
            continue
        columns = columns or column_names(signals)
        signals, mask = with_mask_by_columns(name, signals, mask, columns, strict=True)
        batch = checked_data(learner, state, signals, mask, labels, name)
        if batch.coder_settings is not None:
            raise ValueError("a stream cannot use coder settings that have a row for each signal; use learner.step")
        if not (count := len(batch.signals)):
            continue
        if layout_of(batch).spec:  # Sharded batches stay where they are.
            if size is not None and count > size:
                raise ValueError(f"batch_size cannot cut a sharded batch, but {name} has {count} signals")
            yield batch
            continue
        on_host = jax.tree.map(np.asarray, batch)
        for start in range(0, count, size or count):
            yield _rows(on_host, slice(start, start + (size or count)))


def _rows(batch: Batch, rows: slice) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def _parts(name: str, item: Any, labelled: bool) -> tuple[Any, Any, Any]:
    """An item's signals, mask and labels."""
    if not labelled:
        return *_signals_and_mask(name, item), None
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise ValueError(
            f"{name} must be (signals, labels) or (signals, mask, labels), for a learner that takes labels"
        )
    if len(item) == 2 and is_mask_pair(item) and np.shape(item[0]) == np.shape(item[1]):
        raise ValueError(f"{name} has signals and a mask, but no labels; pass (signals, mask, labels)")
    return item[0], item[1] if len(item) == 3 else None, item[-1]


def _signals_and_mask(name: str, item: Any) -> tuple[Any, Any]:
    """Data loaders turn tuples into lists. A list of two may also be two signals, or two matrices of them."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return item, None
    if isinstance(item, tuple) or item[1] is None or is_mask_pair(item):
        return item[0], item[1]
    first, second = (as_array(name, part) for part in item)
    if first.ndim < 2:
        return item, None
    binary = [bool(np.isin(part, (0, 1)).all()) for part in (first, second)]
    if all(binary) and first.shape == second.shape:
        raise ValueError(
            f"{name} may be signals and their mask, or two matrices of signals; pass a tuple, or one array"
        )
    return (item[0], item[1]) if binary[1] or first.shape != second.shape else (item, None)


def padded(batches: Iterator[Batch], batch_size: int | None) -> Iterator[Batch]:
    """Pads to one size, which grows only when a batch outgrows it, so that few sizes compile."""
    size = 0
    for batch in batches:
        if layout_of(batch).spec:
            yield batch
            continue
        count = len(batch.signals)
        if count > size:
            is_usual = count == batch_size or count.bit_count() == 1  # Then the later ones are likely no larger.
            size = max(count if is_usual else bucket(count), _MIN_PADDED_SIZE)
        yield padded_batch(batch, size)
