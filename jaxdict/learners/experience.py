"""What a learner remembers of its batches, so that it can tell when one is silent or short."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..linalg import divide_or_zero

_FAR = 4  # A difference in `log_power` that makes a batch far quieter or louder than usual.
_MAX_DOUBTS = 3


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
    """What the batches have been like.

    Attributes:
        signals: How many there have been.
        usual: A mean of the batches that favours recent ones.
        doubts: Steps in a row on a data set that is all fainter than the usual signal. A few are taken for silence.
            More show that it is new data in other units.
    """

    signals: Float[Array, ""]
    usual: Summary
    doubts: Int[Array, ""]

    @staticmethod
    def none(dictionary: Array) -> "Experience":
        zero = jnp.zeros((), dictionary.real.dtype)
        usual = Summary(zero, zero, zero, zero, jnp.zeros(len(dictionary), zero.dtype))
        return Experience(zero, usual, jnp.zeros((), jnp.int32))

    @property
    def outdated(self) -> Bool[Array, ""]:
        return self.doubts >= _MAX_DOUBTS

    def doubting(self, doubt: Bool[Array, ""], otherwise: "Experience") -> "Experience":
        doubtful = dataclasses.replace(self, doubts=self.doubts + 1)
        return jax.tree.map(functools.partial(jnp.where, doubt), doubtful, otherwise)

    def usual_energy(self, log_unit: Array) -> Float[Array, ""]:
        """Of a whole batch, in units of `2 ** log_unit`. It is 0 before the first."""
        return self.usual.count * jnp.exp2(jnp.minimum(self.usual.log_power - log_unit, 60))

    def is_silent(self, batch: Summary) -> Bool[Array, ""]:
        """Whether the batch is far quieter than usual, and is not just the same signals in smaller units."""
        quiet = batch.log_power - self.usual.log_power < -_FAR
        return (self.signals > 0) & quiet & ~self._fits(batch)

    def is_burst(self, batch: Summary) -> Bool[Array, ""]:
        return (self.signals > 0) & (batch.log_power - self.usual.log_power > _FAR)

    def burst_factor(self, batch: Summary) -> Float[Array, ""]:
        """What to multiply a batch's signals by.

        A burst is left no more than the loudest ordinary batch. If it is fitted badly too, it is left the usual error.
        """
        usual = self.usual
        as_usual = jnp.exp2(jnp.clip(usual.log_power - batch.log_power, -200, 0) / 2)
        as_usual *= jnp.sqrt(jnp.maximum(divide_or_zero(usual.count, batch.count), 1))
        factor = jnp.where(
            batch.error > 1.5 * usual.error, divide_or_zero(usual.error + 1e-3, batch.error), 2 ** (_FAR / 2)
        )
        return jnp.where(self.is_burst(batch), jnp.minimum(as_usual * factor, 1), 1)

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
        usual = dataclasses.replace(self.usual, shares=jnp.where(replaced, 0, self.usual.shares))
        return dataclasses.replace(self, usual=usual)

    def including(self, batch: Summary, portion: Array | float) -> "Experience":
        """`portion` is the batch's part of the whole data set, or 0 in a stream.

        A new data set takes over within a few steps, and so do bursts that go on. In a stream, silence would
        take many times as long as all that came before.
        """
        usual, silent, burst = self.usual, self.is_silent(batch), self.is_burst(batch)
        kept = divide_or_zero(self.signals, self.signals + batch.count) ** 2 * 4.0**-portion

        def mean(old: Array, new: Array) -> Array:
            return kept * old + (1 - kept) * new

        louder = jnp.exp2(jnp.clip(batch.log_power - usual.log_power, -60, _FAR))
        follows = (self._fits(batch) & (louder < 1)) | (silent & (portion > 0))
        power = jnp.where(follows, jnp.maximum(louder, 1 / 4), mean(jnp.ones_like(kept), louder))
        power = jnp.where(burst, jnp.maximum(power, 2), power)
        heard = Summary(
            mean(usual.count, batch.count),
            mean(usual.log_peak, batch.log_peak),
            usual.log_power + jnp.log2(power),
            mean(usual.error, batch.error),
            mean(usual.shares, batch.shares),
        )
        log_peak = usual.log_peak + jnp.where(burst, jnp.log2(power) / 2, 0)
        unheard = Summary(usual.count, log_peak, heard.log_power, usual.error, usual.shares)

        def choose(first: Array, heard: Array, unheard: Array, old: Array) -> Array:
            return jnp.where(
                batch.count == 0, old, jnp.where(self.signals == 0, first, jnp.where(silent | burst, unheard, heard))
            )

        usual = jax.tree.map(choose, batch, heard, unheard, usual)
        return Experience(self.signals + batch.count, usual, jnp.zeros_like(self.doubts))
