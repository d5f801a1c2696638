"""Refuses, before any work is done, an array that the device cannot hold."""

import functools
import math
import os
from typing import Any

import jax
import numpy as np


class TooLargeError(MemoryError, ValueError):
    """A request needs an array larger than the device's memory."""


@functools.cache
def _capacity() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit", math.inf)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_room(what: str, shape: tuple[int, ...], dtype: Any, advice: str, copies: int = 1) -> None:
    needed = copies * math.prod(shape) * np.dtype(dtype).itemsize
    if needed > _capacity():
        raise TooLargeError(
            f"{what}, of shape {shape}, would need {needed / 1e9:,.1f} GB, "
            f"but the device has {_capacity() / 1e9:,.1f} GB; {advice}"
        )
