"""Atoms that are a pattern over the channels times one waveform."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from .._core.checks import as_count
from .._core.linalg import einsum, normalise
from ..updates.constraints import Constraint
from .geometry import Shape

_POWER_STEPS = 16  # Few are needed, since an update leaves an atom close to rank one.


class RankOne(Constraint):
    """Keeps each atom a pattern over the channels times one waveform: `d = u vᵀ`.

    One source that many sensors pick up has that form, and so an atom has far fewer numbers to learn.

    Args:
        channel_axis: The axis of an atom that holds the channels. Atoms of two axes need none.

    Examples:
        >>> learner = jd.conv.Alternating(jd.Lasso(0.1), constraint=jd.conv.RankOne())
        >>> atom = learner.init(np.random.default_rng(0).normal(size=(1, 3, 8))).dictionary[0]
        >>> np.linalg.matrix_rank(atom, rtol=1e-5).item()
        1

    References:
        [Dupré la Tour et al. 2018](references.md#convolution).
    """

    channel_axis: int | None = eqx.field(static=True)

    def __init__(self, channel_axis: int | None = None) -> None:
        self.channel_axis = None if channel_axis is None else as_count("channel_axis", channel_axis, -32)

    def project(self, atoms: Inexact[Array, "n *support"]) -> Inexact[Array, "n *support"]:
        axes = atoms.ndim - 1
        if axes < 2:
            raise ValueError(
                f"RankOne needs convolutional atoms that have channels and a waveform, got shape {atoms.shape[1:]}"
            )
        axis = 0 if self.channel_axis is None and axes == 2 else self.channel_axis
        if axis is None or not -axes <= axis < axes:
            raise ValueError(f"channel_axis must be one of the axes of an atom of shape {atoms.shape[1:]}, got {axis}")
        channels_first = jnp.moveaxis(atoms, 1 + axis % axes, 1)
        matrices = lax.collapse(channels_first, 2)

        def waveforms(patterns: Array) -> Array:
            return einsum("nc,nct->nt", patterns.conj(), matrices)

        def power_step(_: int, patterns: Array) -> Array:
            return normalise(einsum("nct,nt->nc", matrices, normalise(waveforms(patterns))[0].conj()))[0]

        loudest = jnp.arange(matrices.shape[1])[None] == jnp.abs(matrices).sum(2).argmax(1, keepdims=True)
        patterns = lax.fori_loop(0, _POWER_STEPS, power_step, loudest.astype(atoms.dtype))
        nearest = patterns[:, :, None] * waveforms(patterns)[:, None]
        return jnp.moveaxis(nearest.reshape(channels_first.shape), 1, 1 + axis % axes)


class _OnSupport(Constraint):
    constraint: RankOne
    support: Shape = eqx.field(static=True)

    def project(self, atoms: Array) -> Array:
        return self.constraint.project(atoms.reshape(-1, *self.support)).reshape(atoms.shape)


def on_support(constraint: Constraint, support: Shape) -> Constraint:
    """The same constraint, for flattened atoms. Every other kind takes those already."""
    return _OnSupport(constraint, support) if isinstance(constraint, RankOne) else constraint
