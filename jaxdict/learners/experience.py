"""What a learner remembers of its batches, so that it can tell when one is silent or short."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..linalg import divide_or_zero

_SILENCE = -4  # In the units of `log_power`.


class Summary(eqx.Module):
    """Figures of a batch. Sizes are held as binary logarithms, so that any units fit.

    Attributes:
        count: The number of signals.
        log_peak: The mean logarithm of a signal's largest entry.
        log_power: The logarithm of a signal's mean energy.
        error: `|X − ZD| / |X|`.
        shares: Each atom's sum of squared coefficients, over the signals' energy.
    """

    count: Float[Array, ""]
    log_peak: Float[Array, ""]
    log_power: Float[Array, ""]
    error: Float[Array, ""]
    shares: Float[Array, " atoms"]


class Experience(eqx.Module):
    """The `usual` batch, as a mean that favours recent ones, and how many `signals` that rests on."""

    signals: Float[Array, ""]
    usual: Summary

    @staticmethod
    def none(dictionary: Array) -> "Experience":
        zero = jnp.zeros((), dictionary.real.dtype)
        return Experience(zero, Summary(zero, zero, zero, zero, jnp.zeros(len(dictionary), zero.dtype)))

    def usual_energy(self, log_unit: Array) -> Float[Array, ""]:
        """Of a whole batch, in units of `2 ** log_unit`. It is 0 before the first."""
        return self.usual.count * jnp.exp2(jnp.minimum(self.usual.log_power - log_unit, 60))

    def is_silent(self, batch: Summary) -> Bool[Array, ""]:
        """Whether the batch is far quieter than usual, and is not just the same signals in smaller units."""
        quiet = batch.log_power - self.usual.log_power < _SILENCE
        return (self.signals > 0) & quiet & ~self._fits(batch)

    def _fits(self, batch: Summary) -> Bool[Array, ""]:
        return batch.error <= 1.1 * self.usual.error

    def portion_of(self, batch: Summary) -> Float[Array, ""]:
        """For a batch of unknown origin: 1 if it is the only one there has ever been, and otherwise 0."""
        pairs = (
            (self.usual.count, batch.count),
            (self.usual.log_peak, batch.log_peak),
            (self.usual.log_power, batch.log_power),
        )
        same = jnp.stack([jnp.isclose(*pair, rtol=1e-5, atol=1e-5) for pair in pairs]).all()
        return (same & (self.signals > 0)).astype(self.signals.dtype)

    def forget(self, replaced: Bool[Array, " atoms"]) -> "Experience":
        return Experience(
            self.signals, dataclasses.replace(self.usual, shares=jnp.where(replaced, 0, self.usual.shares))
        )

    def including(self, batch: Summary, portion: Array | float) -> "Experience":
        """`portion` is the batch's part of the whole data set, or 0 in a stream.

        A new data set takes over within a few epochs. In a stream, silence would take hundreds of times
        as long as all that came before.
        """
        usual, silent = self.usual, self.is_silent(batch)
        kept = divide_or_zero(self.signals, self.signals + batch.count) ** 2 * 4.0**-portion

        def mean(old: Array, new: Array) -> Array:
            return kept * old + (1 - kept) * new

        louder = jnp.exp2(jnp.clip(batch.log_power - usual.log_power, -60, 4))
        power = jnp.where(
            self._fits(batch) & (louder < 1), jnp.maximum(louder, 1 / 4), mean(jnp.ones_like(kept), louder)
        )
        heard = Summary(
            mean(usual.count, batch.count),
            mean(usual.log_peak, batch.log_peak),
            usual.log_power + jnp.log2(power),
            mean(usual.error, batch.error),
            mean(usual.shares, batch.shares),
        )
        unheard = Summary(usual.count, usual.log_peak, heard.log_power, usual.error, usual.shares)

        def choose(first: Array, heard: Array, unheard: Array, old: Array) -> Array:
            return jnp.where(
                batch.count == 0, old, jnp.where(self.signals == 0, first, jnp.where(silent, unheard, heard))
            )

        return Experience(self.signals + batch.count, jax.tree.map(choose, batch, heard, unheard, usual))
