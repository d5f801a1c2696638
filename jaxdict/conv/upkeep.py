"""Replaces unused atoms, and those that are shifts of others, with badly fitted windows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from .._runtime.indexing import gather
from .._runtime.keys import rough_uniform
from .._runtime.sharding import Shards
from ..learners.upkeep import Upkeep
from .assessment import Assessment
from .fourier import Convolution
from .problem import over_positions
from .update import Projection
from .windows import in_cells, loudest_windows, shifted_cosines, windows_at

_WORST_WINDOWS = 16
_CANDIDATES = 4
_OWN_SHARE = 0.1  # An atom that fits only the window that it was made from is worth little.
_ALIKE = 0.9  # From this cosine on, two atoms may be noisy copies of one waveform.
_CHANCE = 4  # How many times what noise alone would gain, up to which they are taken to be.


class Standing(NamedTuple):
    """What is known of the atoms, and what may be done with them."""

    worth: Float[Array, " atoms"]  # Twice what each takes off the objective, in this batch and recent ones.
    frozen: Bool[Array, " atoms"]
    replaceable: Bool[Array, " atoms"]
    signed: bool  # Whether a coefficient may be negative.
    project: Projection


class _Candidates(NamedTuple):
    atoms: Inexact[Array, "few channels *support"]
    gains: Float[Array, " few"]  # What each would take off the objective.


def replace_atoms(
    upkeep: Upkeep,
    atoms: Inexact[Array, "atoms channels *support"],
    standing: Standing,
    fit: Assessment,
    allowed: Bool[Array, "n 1 *positions"],
    shards: Shards,
    key: PRNGKeyArray,
) -> tuple[Array, Bool[Array, " atoms"]]:
    """The new atoms, and which were replaced. The least useful ones go, if the best candidates gain more."""
    standing = standing._replace(worth=lax.stop_gradient(standing.worth))
    fit = lax.stop_gradient(fit)
    losses, duplicate = _losses(upkeep, atoms, standing, fit)
    replaceable = standing.replaceable & (upkeep.split | (losses == 0))
    candidates = _best_first(_candidates(atoms.shape[2:], standing, fit, allowed, shards, key), atoms, standing)

    ranks = _ahead(jnp.where(replaceable, -losses, -jnp.inf)).sum(1)
    offered = jnp.minimum(ranks, len(candidates.gains) - 1)
    by_chance = fit.variance * atoms[0].size / 2
    replaced = replaceable & (ranks == offered) & (candidates.gains[offered] > jnp.maximum(losses, by_chance))
    # With nothing to take its place, a duplicate becomes noise. That stays unused, and splits no waveform's events.
    noise = standing.project(rough_uniform(key, 0, atoms.shape, atoms.dtype) - 0.5, atoms)
    atoms = jnp.where(over_positions(duplicate, atoms), noise, atoms)
    return jnp.where(over_positions(replaced, atoms), gather(candidates.atoms, offered), atoms), replaced | duplicate


def _ahead(scores: Float[Array, " n"]) -> Bool[Array, "n n"]:
    """For each entry, those that score higher. Ties go to the first."""
    scores = lax.optimization_barrier(scores)  # As in `argmax`.
    earlier = jnp.tri(len(scores), k=-1, dtype=bool)
    return (scores[None] > scores[:, None]) | ((scores[None] == scores[:, None]) & earlier)


def _losses(upkeep: Upkeep, atoms: Array, standing: Standing, fit: Assessment) -> tuple[Array, Array]:
    """What the objective would lose with each atom, and whether it is a duplicate of one that is worth more."""
    worth = standing.worth
    ahead = _ahead(jnp.where(standing.frozen, jnp.inf, worth))
    cosines = jnp.where(ahead, shifted_cosines(atoms, atoms, standing.signed), 0).max(1)
    # The atom that is most like it would take over, and move half way to it.
    losses = worth * (1 - cosines**2) / 4
    # The best split of noisy copies in two gains about the largest squared singular value of their noise.
    by_chance = fit.variance * (jnp.sqrt(fit.statistics.uses) + atoms[0].size ** 0.5) ** 2 / 4
    duplicate = (cosines > _ALIKE) & (losses < _CHANCE * by_chance) & (worth > 0)
    duplicate = standing.replaceable & (duplicate | (cosines > upkeep.max_cosine.astype(cosines.dtype)))
    return jnp.where(duplicate, 0, losses), duplicate


def _candidates(
    support: tuple[int, ...], standing: Standing, fit: Assessment, allowed: Array, shards: Shards, key: PRNGKeyArray
) -> _Candidates:
    """Some of the worst-fitted windows of the residuals."""
    scores, places = loudest_windows(fit.residuals, allowed, support)
    scores, windows = shards.best(scores, lambda best: windows_at(fit.residuals, places[best], support), _WORST_WINDOWS)
    # A draw among them, so that a few artefacts are not tried for ever.
    draws = scores * rough_uniform(key, 1, scores.shape, scores.dtype)
    windows = gather(windows, lax.top_k(draws, min(_CANDIDATES, len(scores)))[1])
    atoms = standing.project(windows, jnp.zeros_like(windows))

    correlations = Convolution(atoms, fit.residuals.shape[2:]).correlate(fit.residuals)
    sizes = jnp.where(allowed, jnp.abs(correlations) if standing.signed else correlations, 0)
    gains = jnp.maximum(in_cells(sizes, support).max(3) - fit.l1.min(), 0) ** 2 / 2
    own = shards.max(gains.max((0, 2)))
    # A window always fits itself, even in silence. That counts only if the atoms have found something too.
    own_share = jnp.where(fit.statistics.uses.any(), _OWN_SHARE, 0).astype(own.dtype)
    return _Candidates(atoms, shards.sum(gains.sum((0, 2))) - (1 - own_share) * own)


def _best_first(candidates: _Candidates, atoms: Array, standing: Standing) -> _Candidates:
    """One that is like a better one, or like an atom, gains nothing."""
    gains = candidates.gains
    alike = shifted_cosines(candidates.atoms, jnp.concatenate([candidates.atoms, atoms]), standing.signed) > _ALIKE
    repeats = (alike[:, : len(gains)] & _ahead(gains)).any(1) | alike[:, len(gains) :].any(1)
    gains, order = lax.top_k(jnp.where(repeats, 0, gains), len(gains))
    return _Candidates(gather(candidates.atoms, order), gains)
