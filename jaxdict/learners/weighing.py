"""Codes a batch, and decides how far it and each of its signals may move the dictionary."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.checks import working_dtype
from .._core.codes import Codes, Status, combine, count_uses, sum_by_atom
from .._core.linalg import (
    abs_squared,
    binary_scale,
    divide_or_zero,
    over,
    sqrt_or_zero,
    squared_norm,
    times,
    zero_missing,
)
from .._runtime.sharding import Shards
from .._runtime.tallies import counts, sums
from ..coders.base import Coder
from ..coders.encode import encode_locally
from ..updates.base import CodedBatch
from .batch import Batch
from .experience import Experience, Summary
from .outliers import Peaks, influence_factors, measure_peaks, range_factors

# The mean uses of an atom below which a batch is short: if it is a part of the data, and if it is all of them.
_USES_IN_PART = 16
_USES_IN_WHOLE = 5


class WeightedBatch(NamedTuple):
    """Sizes are in the units of `batch`."""

    batch: CodedBatch  # Empty if it is silent.
    experience: Experience  # With this batch.
    figures: tuple[Array, Array, Array, Array]  # Those of an `Info`.
    uses: Int[Array, " atoms"]
    above_floor: Int[Array, ""]  # How many signals are above `noise_floor`.
    noise_floor: Float[Array, ""]  # The coder's `negligible_norm`.
    usual_energy: Float[Array, ""]


class _Coded(NamedTuple):
    """A batch's codes and residuals, divided by `scale`. Skipped signals are zero in both. Counts span the devices."""

    codes: Codes
    residuals: Inexact[Array, "n features"]
    energies: Float[Array, " n"]
    squared_residuals: Float[Array, " n"]
    scale: Float[Array, ""]
    noise_floor: Float[Array, ""]
    peaks: Peaks
    uses: Int[Array, " atoms"]
    offered: Int[Array, ""]  # The signals, without padding.
    kept: Int[Array, ""]  # Those that are not skipped.
    above_floor: Int[Array, ""]
    figures: tuple[Array, Array, Array]  # The loss, the error and the non-zeros in a code.

    @property
    def size(self) -> Float[Array, ""]:
        return self.kept.astype(self.scale.dtype)


class _Totals(NamedTuple):
    """Sums over a batch, with each signal at its weight."""

    energy: Float[Array, ""]
    squared_error: Float[Array, ""]
    saturated_energy: Float[Array, ""]
    atom_energies: Float[Array, " atoms"]


def code_and_weigh(coder: Coder, dictionary: Array, batch: Batch, experience: Experience) -> WeightedBatch:
    fit = _code(coder, dictionary, batch, experience)
    shards = batch.shards
    log_unit = 2 * jnp.log2(fit.scale)
    usual_error = experience.usual.error
    usual_energy = experience.usual_energy(log_unit)
    count = jnp.maximum(fit.offered.astype(usual_error.dtype), experience.usual.count)
    factors = influence_factors(
        fit.peaks, fit.energies, fit.squared_residuals, usual_energy, usual_error, count, shards
    )
    totals = _add_up(fit, factors**2, shards)
    summary = _summarise(fit, totals, log_unit)

    # A burst is turned down by changing its units.
    burst_factor = experience.burst_factor(summary)
    usual_energy = experience.usual_energy(log_unit + 2 * jnp.log2(burst_factor))
    portion = experience.inferred_portion(summary) if batch.portion is None else batch.portion
    inertia = _inertia(fit, totals, usual_energy, experience.usual.shares, whole=portion == 1)

    faint = _all_faint(batch, fit.peaks, experience) & (fit.above_floor > 0)
    silent = faint | (experience.is_silent(summary) & (fit.above_floor > 0))
    informative = ~silent & (fit.above_floor > 0)
    factors = jnp.where(informative, factors, 0)[:, None]
    coded = CodedBatch(
        dataclasses.replace(fit.codes, values=times(fit.codes.values, factors)),
        times(fit.residuals, factors),
        batch.mask,
        jnp.where(informative, fit.kept, 0),
        jnp.where(informative, totals.energy, 0),
        fit.scale * burst_factor,
        shards,
        inertia,
        shrunk=coder.shrinks_codes(),
    )
    figures = *fit.figures, fit.offered - jnp.where(silent, 0, fit.kept)
    experience = experience.counting_faint_step(faint, otherwise=experience.including(summary, portion))
    return WeightedBatch(
        coded, experience, figures, fit.uses, jnp.where(informative, fit.above_floor, 0), fit.noise_floor, usual_energy
    )


def _code(coder: Coder, dictionary: Array, batch: Batch, experience: Experience) -> _Coded:
    signals = batch.signals.astype(working_dtype(dictionary, batch.signals))
    shards = batch.shards
    if coder.joint and shards.axes:
        raise ValueError("X must be on one device for a coder that codes the whole batch jointly")
    present = jnp.ones_like(signals[:, 0], bool) if batch.present is None else batch.present
    signals = jnp.where(present[:, None] & (True if batch.mask is None else batch.mask), signals, 0)
    peaks = measure_peaks(signals, experience, shards)
    factors = range_factors(peaks, coder.joint)
    signals = times(jnp.where(peaks.filled[:, None], 0, signals), factors[:, None])

    codes = encode_locally(coder, dictionary, signals, batch.mask)
    counted = present & ~peaks.filled & (codes.status < Status.NON_FINITE)
    signals = jnp.where(counted[:, None], signals, 0)
    codes = dataclasses.replace(codes, values=jnp.where(counted[:, None], codes.values, 0))

    scale = binary_scale(shards.max(jnp.where(counted, peaks.heights * factors, 0).max()))
    signals = over(signals, scale)
    scaled = dataclasses.replace(codes, values=over(codes.values, scale))
    residuals = signals - combine(scaled.values, scaled.indices, dictionary)
    residuals = zero_missing(residuals, batch.mask)
    energies = squared_norm(signals)
    squared_residuals = squared_norm(residuals)
    noise_floor = jnp.asarray(lax.stop_gradient(coder.negligible_norm(codes, signals.shape[1])), scale.dtype) / scale
    noise_floor = noise_floor if batch.coder_settings is None else shards.min(noise_floor)

    offered, kept, above_floor = counts(shards, present, counted, energies > noise_floor**2)
    penalties = jnp.where(counted, coder.penalty(codes), 0)
    energy, squared_error, penalty = sums(shards, energies, squared_residuals, penalties)
    uses = count_uses(shards, codes)
    size = kept.astype(energy.dtype)
    loss = squared_error / (2 * size) * scale * scale + penalty / size
    error = sqrt_or_zero(divide_or_zero(squared_error, energy))
    figures = loss, error, uses.sum(dtype=size.dtype) / size
    return _Coded(
        scaled,
        residuals,
        energies,
        squared_residuals,
        scale,
        noise_floor,
        peaks,
        uses,
        offered,
        kept,
        above_floor,
        figures,
    )


def _add_up(fit: _Coded, weights: Float[Array, " n"], shards: Shards) -> _Totals:
    atom_energies = sum_by_atom(fit.codes, weights[:, None] * abs_squared(fit.codes.values))
    energies = weights * fit.energies
    saturated = jnp.where(fit.peaks.saturated, energies, 0)
    energy, squared_error, saturated_energy = sums(shards, energies, weights * fit.squared_residuals, saturated)
    return _Totals(energy, squared_error, saturated_energy, shards.sum(atom_energies))


def _summarise(fit: _Coded, totals: _Totals, log_unit: Array) -> Summary:
    return Summary(
        count=jnp.where(fit.above_floor > 0, fit.size, 0),
        log_peak=fit.peaks.log_peak,
        log_power=jnp.log2(jnp.where(totals.energy > 0, divide_or_zero(totals.energy, fit.size), 1)) + log_unit,
        error=sqrt_or_zero(divide_or_zero(totals.squared_error, totals.energy)),
        saturation=divide_or_zero(totals.saturated_energy, totals.energy),
        shares=divide_or_zero(totals.atom_energies, totals.energy),
    )


def _inertia(fit: _Coded, totals: _Totals, usual_energy: Array, usual_shares: Array, whole: Array | bool) -> Array:
    """Each atom's proximal weight `μ`, in `μ |d − d_old|²`: the squared coefficients that a short batch lacks."""
    n_atoms = len(fit.uses)
    needed = jnp.where(whole, _USES_IN_WHOLE, _USES_IN_PART)
    each_use = _typical(divide_or_zero(totals.atom_energies, fit.uses))
    each_use = jnp.maximum(each_use, divide_or_zero(totals.squared_error, fit.size) / 4)
    for_few_uses = 2 * (needed - fit.uses.sum(dtype=each_use.dtype) / n_atoms) * each_use
    for_little_energy = (usual_energy / 2 - totals.energy) / n_atoms
    for_a_neglected_atom = jnp.where(whole, 0, usual_shares * usual_energy) / 4 - totals.atom_energies
    return jnp.maximum(jnp.maximum(for_few_uses, for_little_energy), jnp.maximum(for_a_neglected_atom, 0))


def _typical(amounts: Float[Array, " n"]) -> Float[Array, ""]:
    """The mean of the positive amounts, with those far above their geometric mean clipped. 0 if there are none."""
    positive = amounts > 0
    total_log, count = sums(Shards(), jnp.log(jnp.where(positive, amounts, 1)), positive)
    limit = 16 * jnp.exp(divide_or_zero(total_log, count))
    return divide_or_zero(jnp.minimum(amounts, limit).sum(), count)


def _all_faint(batch: Batch, peaks: Peaks, experience: Experience) -> Bool[Array, ""]:
    """Whether the batch is from a data set in which no entry is as large as a usual signal's largest."""
    known = batch.largest_entry is not None or batch.portion == 1  # Otherwise the rest of the data may be louder.
    largest = peaks.largest_entry
    if batch.largest_entry is not None:  # A learner may have added features since that was measured.
        largest = jnp.maximum(largest, batch.largest_entry.astype(largest.dtype))
    return known & (experience.signals > 0) & (jnp.log2(largest) < experience.usual.log_peak)
