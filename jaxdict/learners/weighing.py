"""Codes a batch, and decides how far it and each of its signals may move the dictionary."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..coders.base import Coder, encode_locally
from ..codes import Status, combine, count_uses, sum_by_atom
from ..linalg import abs_squared, binary_scale, divide_or_zero, over, sqrt_or_zero, squared_norm, times, typical
from ..updates.base import CodedBatch
from .base import Batch, in_working_dtype
from .experience import Experience, Summary
from .outliers import influence_factors, measure_loudness, range_factors

# The uses of each atom that settle it: in a part of the data, and in all of them, where there is nothing else to fit.
_USES_IN_PART, _USES_IN_WHOLE = 16, 5


class Weighed(NamedTuple):
    """Sizes are in the units of `batch`."""

    batch: CodedBatch  # Empty if it is silent.
    experience: Experience  # With this batch.
    figures: tuple[Array, Array, Array, Array]  # Those of an `Info`.
    uses: Int[Array, " atoms"]
    audible: Int[Array, ""]  # How many signals are above `floor`.
    floor: Float[Array, ""]  # The coder's `noise_floor`.
    usual_energy: Float[Array, ""]


def code_and_weigh(coder: Coder, dictionary: Array, batch: Batch, experience: Experience) -> Weighed:
    signals, shards = in_working_dtype(batch, dictionary), batch.shards
    if coder.joint and shards.axes:
        raise ValueError("X must be on one device for a coder that codes the whole batch jointly")
    present = jnp.ones_like(signals[:, 0], bool) if batch.present is None else batch.present
    signals = jnp.where(present[:, None] & (True if batch.mask is None else batch.mask), signals, 0)
    loudness = measure_loudness(signals, experience, shards)
    signals = times(jnp.where(loudness.filled[:, None], 0, signals), range_factors(loudness, coder.joint)[:, None])

    codes = encode_locally(coder, dictionary, signals, batch.mask)
    counted = present & ~loudness.filled & (codes.status < Status.NON_FINITE)
    signals = jnp.where(counted[:, None], signals, 0)
    codes = dataclasses.replace(codes, values=jnp.where(counted[:, None], codes.values, 0))
    penalty = coder.penalty(codes).sum()

    scale = binary_scale(shards.max(jnp.abs(signals).max()))
    signals, values = over(signals, scale), over(codes.values, scale)
    residuals = signals - combine(values, codes.indices, dictionary)
    residuals = residuals if batch.mask is None else jnp.where(batch.mask, residuals, 0)
    energies, misfits = squared_norm(signals), squared_norm(residuals)
    floor = lax.stop_gradient(coder.noise_floor(codes, signals.shape[1])) / scale
    counts = jnp.stack([counted, present, energies > floor**2]).sum(1, dtype=jnp.int32)
    sums = counts, count_uses(codes), energies.sum(), misfits.sum(), penalty
    (count, offered, audible), uses, energy, misfit, penalty = shards.sum(sums)
    size, nonzeros = count.astype(energy.dtype), uses.sum(dtype=energy.dtype)
    loss, error = misfit / (2 * size) * scale * scale + penalty / size, sqrt_or_zero(divide_or_zero(misfit, energy))

    log_unit = 2 * jnp.log2(scale)
    usual_energy = experience.usual_energy(log_unit)
    factors = influence_factors(loudness, energies, misfits, usual_energy, experience.usual.error, shards)
    weights = factors**2
    weighted = (
        (weights * energies).sum(),
        (weights * misfits).sum(),
        sum_by_atom(codes, weights[:, None] * abs_squared(values)),
    )
    energy, misfit, atom_energies = shards.sum(weighted)
    summary = Summary(
        jnp.where(audible > 0, size, 0),
        loudness.log_peak,
        jnp.log2(jnp.where(energy > 0, divide_or_zero(energy, size), 1)) + log_unit,
        sqrt_or_zero(divide_or_zero(misfit, energy)),
        divide_or_zero(atom_energies, energy),
    )
    quieter = experience.burst_factor(summary)
    scale, usual_energy = scale * quieter, experience.usual_energy(log_unit + 2 * jnp.log2(quieter))

    # A batch is made up to half the usual energy, and to enough uses, as if by signals that the atoms fit exactly.
    portion = experience.portion_of(summary) if batch.portion is None else batch.portion
    n_atoms, needed = len(dictionary), jnp.where(portion == 1, _USES_IN_WHOLE, _USES_IN_PART)
    each_use = jnp.maximum(typical(divide_or_zero(atom_energies, uses)), divide_or_zero(misfit, size) / 4)
    inertia = jnp.maximum(2 * (needed - nonzeros / n_atoms) * each_use, (usual_energy / 2 - energy) / n_atoms)
    # Likewise for an atom that this part of the data hardly uses.
    usual_energies = jnp.where(portion == 1, 0, experience.usual.shares * usual_energy)
    inertia = jnp.maximum(inertia, usual_energies / 4 - atom_energies)

    ceiling = loudness.ceiling if batch.portion == 1 else batch.ceiling
    faint = ceiling is not None and jnp.log2(ceiling.astype(scale.dtype)) < experience.usual.log_peak
    doubt = faint & (experience.signals > 0) & (audible > 0)
    silent = doubt | (experience.is_silent(summary) & (audible > 0))
    heard = ~silent & (audible > 0)
    factors = jnp.where(heard, factors, 0)[:, None]
    coded = CodedBatch(
        dataclasses.replace(codes, values=times(values, factors)),
        times(residuals, factors),
        batch.mask,
        jnp.where(heard, count, 0),
        jnp.where(heard, energy, 0),
        scale,
        shards,
        jnp.maximum(inertia, 0),
    )
    figures = loss, error, nonzeros / size, offered - jnp.where(silent, 0, count)
    experience = experience.doubting(doubt, otherwise=experience.including(summary, portion))
    return Weighed(coded, experience, figures, uses, jnp.where(heard, audible, 0), floor, usual_energy)
