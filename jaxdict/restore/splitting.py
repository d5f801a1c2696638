"""ADMM between a fit to the data, and passes over groups of similar patches (Venkatakrishnan et al. 2013)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._runtime.host import namespace
from .._runtime.progress import progress_bar, report
from .arrays import principal_axes, product
from .groups import filter_groups
from .search import Search, searches

# Pictures do better here with smaller patches than for denoising.
_PICTURE_SEARCHES = tuple(Search((side,) * 2, (side - 1,) * 2, (23, 23), 48) for side in (8, 6, 5))
_RELAXATION = 1.8
_DETAIL = 0.12  # The most that the guide takes from what is being filtered, in units of the level.

Fit = Callable[[Array, Array, Array], Array]
"""From a signal, the last change and a level of error in that signal, to the change that makes it fit the data."""


class _State(NamedTuple):
    estimate: Array
    dual: Array  # In units of the level.
    change: Array


def alternate(
    fit: Fit,
    start: Float[Array, "*size channels"],
    first_level: Float[Array, ""],
    last_level: Float[Array, ""],
    rounds: int,
    label: str | None,
    wanted: Bool[Array, "*size"] | None = None,
) -> Float[Array, "*size channels"]:
    """The passes take the error for white noise, at a level that falls geometrically. A round has three of them."""
    xp = namespace(start, first_level, last_level, wanted)
    passes = _PICTURE_SEARCHES if start.ndim == 3 else searches(start.ndim - 1)
    shares = np.linspace(0, 1, rounds * len(passes), dtype=start.dtype).reshape(rounds, -1)
    levels = first_level * (last_level / first_level) ** shares

    def one_round(state: _State, levels: Array) -> _State:
        basis = principal_axes(state.estimate)
        for phase, search in enumerate(passes):
            estimate, dual, change = state
            level = levels[phase]
            change = fit(estimate - level * dual, change, level)
            excess = _RELAXATION * change / level + (1 - _RELAXATION) * dual
            # A guide that was the estimate alone would never regain the detail that it had lost.
            detail = _DETAIL / xp.sqrt(xp.maximum(_mean_square(excess, wanted), _DETAIL**2))
            before = product(estimate / level, basis)
            noisy, guide = (before + product(share * excess, basis) for share in (1, detail))
            after = filter_groups(search, noisy, xp.ones_like(noisy), guide, phase, wanted)
            state = _State(level * product(after, basis.T), product(noisy - after, basis.T), change)
        return state

    state = _State(start, xp.zeros_like(start), xp.zeros_like(start))
    if xp is np:
        with progress_bar(label or "", rounds, shown=label is not None) as bar:
            for row in levels:
                state = one_round(state, row)
                bar.update()
    else:

        def scanned(state: _State, step: tuple) -> tuple[_State, None]:
            if label is not None:
                report(label, step[0], rounds)
            return jax.checkpoint(one_round)(state, step[1]), None

        state = lax.scan(scanned, state, (np.arange(rounds, dtype=np.int32), levels))[0]
    target = state.estimate - last_level * state.dual
    return target + fit(target, state.change, last_level)


def _mean_square(signal: Array, wanted: Array | None) -> Array:
    if wanted is None:
        return (signal**2).mean()
    weights = wanted.astype(signal.dtype)[..., None]
    return (signal**2 * weights).mean() / (weights.mean() + 1e-12)
