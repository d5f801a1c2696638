"""Replaces unused atoms, and those that are shifts of others, with badly fitted windows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from .._core.linalg import abs_squared, divide_or_zero
from .._runtime.indexing import gather
from .._runtime.sharding import Shards
from ..learners.upkeep import Upkeep
from .fourier import Convolution
from .problem import over_positions
from .update import Projection
from .windows import in_cells, loudest_windows, shifted_cosines, windows_at

_WORST_WINDOWS = 16
_CANDIDATES = 4
MARGIN = 1.0
ALIKE = 0.8


class Fit(NamedTuple):
    """What the codes of a batch leave, and what the coder allows."""

    residuals: Inexact[Array, "n channels *size"]
    allowed: Bool[Array, "n 1 *positions"]
    l1: Float[Array, ""]
    signed: bool
    frozen: Bool[Array, " atoms"]
    shards: Shards


def replace_atoms(
    upkeep: Upkeep,
    atoms: Inexact[Array, "atoms channels *support"],
    energies: Float[Array, " atoms"],
    replaceable: Bool[Array, " atoms"],
    fit: Fit,
    project: Projection,
    key: PRNGKeyArray,
) -> tuple[Array, Bool[Array, " atoms"]]:
    """The new atoms, and which were replaced. `energies` is how much of the data each accounts for."""
    energies = lax.optimization_barrier(lax.stop_gradient(energies))
    numbers = jnp.arange(len(atoms))
    earlier = numbers[None] < numbers[:, None]
    ahead = (energies[None] > energies[:, None]) | ((energies[None] == energies[:, None]) & earlier)
    ahead = jnp.where(fit.frozen[None], numbers[None] != numbers[:, None], ahead)
    cosines = jnp.where(ahead, shifted_cosines(atoms, atoms, fit.signed), 0).max(1)
    duplicate = cosines > upkeep.max_cosine.astype(cosines.dtype)
    # Without it, the atom that is most like it would fit the rest.
    losses = jnp.where(duplicate, -1, energies * (1 - cosines**2) / 2)
    if not upkeep.split:
        replaceable &= losses <= 0

    candidates, repeats, own = _candidates(atoms.shape[2:], fit, project, key)
    # A window always fits itself, even in silence. That counts only if the atoms have found something too.
    gains = repeats + jnp.where((energies > 0).any(), 0.1 * own, 0)
    order = jnp.argsort(-gains)
    candidates, gains = gather(candidates, order), gains[order]
    alike = jnp.tril(shifted_cosines(candidates, candidates, fit.signed) > ALIKE, -1).any(1)
    order = jnp.argsort(jnp.where(alike, 1, -gains))
    candidates, gains = gather(candidates, order), jnp.where(alike, -jnp.inf, gains)[order]

    ranks = jnp.argsort(jnp.argsort(jnp.where(replaceable, losses, jnp.inf)))
    offered = jnp.minimum(ranks, len(gains) - 1)
    replaced = replaceable & (ranks < len(gains)) & (gains[offered] > MARGIN * losses)
    return jnp.where(over_positions(replaced, atoms), gather(candidates, offered), atoms), replaced


def _candidates(support: tuple[int, ...], fit: Fit, project: Projection, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
    """Some of the worst-fitted windows, as atoms. With each, what it would gain elsewhere, and where it is from."""
    residuals = lax.stop_gradient(fit.residuals)
    scores, places = loudest_windows(residuals, fit.allowed, support)
    scores, windows = fit.shards.best(scores, lambda best: windows_at(residuals, places[best], support), _WORST_WINDOWS)
    # A draw among them, so that a few artefacts are not tried for ever.
    drawn = lax.top_k(scores * jax.random.uniform(key, scores.shape, scores.dtype), min(_CANDIDATES, len(scores)))[1]
    windows = gather(windows, drawn)
    candidates = project(windows, jnp.zeros_like(windows))

    correlations = Convolution(candidates, residuals.shape[2:]).correlate(residuals)
    sizes = jnp.where(fit.allowed, jnp.abs(correlations) if fit.signed else correlations, 0)
    gains = jnp.maximum(in_cells(sizes, support).max(3) - fit.l1, 0) ** 2 / 2
    own = fit.shards.max(gains.max((0, 2)))
    repeats = fit.shards.sum(gains.sum((0, 2))) - own
    is_zero = abs_squared(candidates).reshape(len(candidates), -1).sum(1) == 0
    return candidates, jnp.where(is_zero, -jnp.inf, repeats), own
