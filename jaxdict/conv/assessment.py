"""Codes a batch for a learner, and keeps of the codes only their residuals and statistics."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._core.linalg import abs_squared, divide_or_zero, sqrt_or_zero, zero_missing
from .._runtime.chunks import map_and_sum_chunks
from .._runtime.memory import require_room
from .._runtime.tallies import sums
from ..coders.lasso import Lasso
from .batch import SlidingBatch
from .driving import Sliding
from .screening import Loudness, screen
from .statistics import Statistics, statistics
from .synthesis import synthesise


class Assessment(NamedTuple):
    """How some atoms fit a batch. Sizes are in units of `scale`, and sums are over all the devices."""

    residuals: Inexact[Array, "n channels *size"]
    statistics: Statistics
    l1: Float[Array, "..."]  # One number, or one for each atom. 0 for matching pursuit.
    variance: Float[Array, ""]  # Of an entry of the residuals.
    scale: Float[Array, ""]
    loudness: Loudness
    figures: tuple[Array, Array, Array, Array]  # Those of `Info`.


def assess(
    coder: Any, tolerance: Array, dictionary: Inexact[Array, "atoms features"], batch: SlidingBatch, usual: Loudness
) -> Assessment:
    """Only a chunk of the signals has dense codes at a time."""
    geometry = batch.geometry
    atoms = geometry.arrange(dictionary, geometry.support)
    support = atoms.shape[2:]
    real = dictionary.real.dtype
    sliding = Sliding(coder, geometry, batch.used)
    sliding.check_dictionary(dictionary)
    sliding.require_room(dictionary)
    lags = [2 * width - 1 for width in support]
    require_room(
        "the codes' Gram matrix", (len(atoms), len(atoms), *lags), real, "use fewer or shorter atoms", copies=6
    )

    is_lasso = isinstance(coder, Lasso)
    l1, l2 = (setting.astype(real) for setting in ((coder.l1, coder.l2) if is_lasso else jnp.zeros(2)))
    screened = screen(batch, dictionary.dtype, usual, l1.max())
    l1 = jnp.minimum(l1 / screened.scale, jnp.finfo(real).max)
    if is_lasso:
        coder = eqx.tree_at(lambda lasso: (lasso.l1, lasso.tolerance), coder, (l1, tolerance))

    def assess_chunk(rows: Array, mask: Array, used: Array) -> tuple[Array, Statistics]:
        values = Sliding(coder, geometry, used).solve(dictionary, rows, mask).values
        values = values.reshape(len(rows), len(atoms), *geometry.along_sliding(geometry.positions))
        residuals = geometry.arrange(rows, geometry.size) - synthesise(values, atoms)
        residuals = zero_missing(residuals, geometry.arrange(mask, geometry.size))
        return residuals, statistics(values, residuals, support)

    rows = screened.signals, screened.mask, batch.used
    residuals, totals = map_and_sum_chunks(assess_chunk, *rows, size=sliding.signals_at_once(dictionary))
    totals = batch.shards.sum(totals)
    signals = screened.signals.ravel()
    error, energy, entries = sums(batch.shards, abs_squared(residuals).ravel(), abs_squared(signals), signals != 0)

    squares = jnp.trace(totals.gram[..., *(width - 1 for width in support)]).real
    loss = (error / 2 + (l1 * totals.sizes).sum() + l2 * squares / 2) * screened.scale * screened.scale
    figures = (
        divide_or_zero(loss, screened.kept),
        sqrt_or_zero(divide_or_zero(error, energy)),
        divide_or_zero(totals.uses.sum(), screened.kept),
        screened.skipped.astype(jnp.int32),
    )
    return Assessment(residuals, totals, l1, divide_or_zero(error, entries), screened.scale, screened.loudness, figures)
