"""Progress bars. A loop on the host advances its own, and a traced one has to call back."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from tqdm.auto import tqdm

_bars: dict[str, tqdm] = {}


def progress_bar(label: str, total: int | None, shown: bool, initial: int = 0, unit: str = "step") -> tqdm:
    return tqdm(desc=label, total=total, unit=unit, initial=initial, disable=not shown)


def _advance(label: str, total: int, unit: str, *arguments: Any) -> None:
    # Any JAX operation here could wait for the very program that is waiting for this call.
    index, shard, figures = jax.tree.map(lambda value: np.asarray(value).item(), arguments)
    if shard != 0:
        return
    if index == 0 or label not in _bars:
        _bars[label] = progress_bar(label, total, shown=True, unit=unit)
    bar = _bars[label]
    bar.set_postfix({name: value for name, value in figures.items() if not math.isnan(value)}, refresh=False)
    bar.update(index + 1 - bar.n)
    if index == total - 1:
        _bars.pop(label).close()


@jax.custom_batching.custom_vmap
def _overall(figure: Array) -> Array:
    """The mean over any `vmap`, so that the host is called once and not for each member."""
    return jnp.nanmean(figure)


@_overall.def_vmap
def _overall_in_batch(size: int, batched: list[bool], figure: Array) -> tuple[Array, bool]:
    return _overall(figure), False


def report(label: str, index: Array, total: int, shard: Array | int = 0, unit: str = "step", **figures: Array) -> None:
    """Shows that step `index` of `total` is done. This calls the host, so use it only when asked to."""
    figures = {name: _overall(lax.stop_gradient(figure)) for name, figure in figures.items()}
    jax.debug.callback(functools.partial(_advance, label, total, unit), index, shard, figures)
