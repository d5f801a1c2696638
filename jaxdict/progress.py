"""A progress bar that compiled loops can advance."""

import functools

import jax
from jaxtyping import Array
from tqdm.auto import tqdm

_bars: dict[str, tqdm] = {}


def _advance(label: str, total: int, index: Array, shard: Array, figures: dict[str, Array]) -> None:
    if shard != 0:
        return
    if index == 0 or label not in _bars:
        _bars[label] = tqdm(total=total, desc=label, unit="step")
    bar = _bars[label]
    bar.set_postfix({name: value.item() for name, value in figures.items() if value == value}, refresh=False)
    bar.update(int(index) + 1 - bar.n)
    if index == total - 1:
        _bars.pop(label).close()


def report(label: str, index: Array, total: int, shard: Array | int = 0, **figures: Array) -> None:
    """Shows that step `index` of `total` is done. This calls the host, so use it only when asked to."""
    jax.debug.callback(functools.partial(_advance, label, total), index, shard, figures)
