"""Refuses, before any work is done, an array too large to hold or to index."""

import functools
import math
import os
from typing import Any

import jax
import numpy as np

_MAX_ENTRIES = 2_000_000_000  # Under 2³¹, with room for padding.


class TooLargeError(MemoryError, ValueError):
    """A request needs an array larger than the device's memory, or with too many entries to number.

    It is raised before any work is done, and names the array's size and a way round it.

    Examples:
        >>> try:
        ...     jd.patches.extract(np.zeros(10**7, np.float32), 10**6)
        ... except jd.TooLargeError as error:
        ...     print(str(error).partition("; ")[2])
        use a larger stride
    """


@functools.cache
def _capacity() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit", math.inf)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_indexable(what: str, shape: tuple[int, ...], advice: str) -> None:
    """For entries that are numbered in one sequence, by 32-bit integers."""
    if jax.export.is_symbolic_dim(count := math.prod(shape)):
        raise ValueError(f"{what} must have a fixed shape in an export, got {shape}")
    if count > _MAX_ENTRIES:
        raise TooLargeError(f"{what}, of shape {shape}, number {count:,}, over the limit of {_MAX_ENTRIES:,}; {advice}")


def require_room(what: str, shape: tuple[int, ...], dtype: Any, advice: str, copies: int = 1) -> None:
    needed = copies * math.prod(shape) * np.dtype(dtype).itemsize
    if not jax.export.is_symbolic_dim(needed) and needed > _capacity():
        raise TooLargeError(
            f"{what}, of shape {shape}, would need {needed / 1e9:,.1f} GB, "
            f"but the device has {_capacity() / 1e9:,.1f} GB; {advice}"
        )
