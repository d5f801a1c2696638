"""Online dictionary learning."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Inexact, Int

from .._core.checks import as_setting
from .._core.linalg import divide_or_zero, matmul, times
from .base import CodedBatch, UpdateRule
from .constraints import Constraints, NonNegative
from .statistics import code_gram, code_products, require_room_for_gram
from .sweep import sweep_atoms


class RunningStatistics(eqx.Module):
    """Weighted means over all the signals so far, in units of `scale` squared.

    Attributes:
        gram: `A`, the mean of `zᴴz`.
        pull: The negative gradient `B − AD`, where `B` is the mean of `zᴴx`. Unlike `B`, it loses no digits as `D`
            settles, and holds nothing of an atom but in that atom's own row. Saved files know it by this name.
    """

    gram: Inexact[Array, "atoms atoms"]
    pull: Inexact[Array, "atoms features"]
    scale: Float[Array, ""]
    signals: Float[Array, ""]
    updates: Int[Array, ""]


class BlockDescent(UpdateRule):
    """Online dictionary learning: keeps running statistics of the codes, and sweeps the atoms after each batch.

    With `A` and `B` the weighted means of `zᴴz` and `zᴴx`, each atom in turn becomes
    `normalise(d_j + η (B_j − A_j D) / A_jj)`. Memory depends on the dictionary's size alone. Missing entries are filled
    from the codes, so the atoms settle where the error on the observed entries is least.

    Args:
        forgetting: The `n`th signal has weight `n ** forgetting`, however the signals are batched.
            0 keeps a plain mean. Higher values forget the poor early codes sooner, and leave more noise.
        step_size: `η`, the share of each exact step to take: a number, or an optax schedule of the step count.
        positive: Keep the atoms non-negative, just as the constraint `NonNegative()` does.

    Examples:
        >>> learner = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent(), upkeep=None)
        >>> state, _ = jd.fit_stream(learner, learner.init([[1, 0]]), [[[3, 4]] * 50] * 20, key=jax.random.key(0))
        >>> np.allclose(state.dictionary, [[0.6, 0.8]], atol=1e-3)
        True

    References:
        [Mairal et al. 2010](references.md#learning).
    """

    online: ClassVar[bool] = True
    distributed: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True
    forgetting: Float[Array, ""]
    step_size: Float[Array, ""]
    schedule: Callable[[Array], ArrayLike] | None = eqx.field(static=True)
    positive: bool = eqx.field(static=True)

    def __init__(
        self,
        forgetting: ArrayLike = 8.0,
        step_size: ArrayLike | Callable[[Array], ArrayLike] = 1.0,
        positive: bool = False,
    ) -> None:
        self.forgetting = as_setting("forgetting", forgetting)
        self.schedule = step_size if callable(step_size) else None
        self.step_size = as_setting("step_size", 1.0 if callable(step_size) else step_size)
        self.positive = bool(positive)

    def init(self, dictionary: Array) -> RunningStatistics:
        require_room_for_gram(dictionary)
        zero = jnp.zeros((), dictionary.real.dtype)
        gram = jnp.zeros((len(dictionary),) * 2, dictionary.dtype)
        return RunningStatistics(gram, jnp.zeros_like(dictionary), zero, zero, jnp.zeros((), jnp.int32))

    def update(
        self, memory: RunningStatistics, dictionary: Array, batch: CodedBatch
    ) -> tuple[RunningStatistics, Array]:
        count = batch.count.astype(memory.signals.dtype)
        forgetting = self.forgetting.astype(memory.signals.dtype)
        signals = memory.signals + count
        kept_share = 1 - divide_or_zero(count, signals)
        kept = jnp.where(kept_share > 0, jnp.where(kept_share > 0, kept_share, 1) ** (1 + forgetting), 0)
        scale = jnp.maximum(memory.scale, jnp.where(batch.energy > 0, batch.scale, 0))
        old_weight = kept * divide_or_zero(memory.scale, scale) ** 2
        new_weight = divide_or_zero(1 - kept, count) * jnp.minimum(divide_or_zero(batch.scale, scale), 1) ** 2
        gram = times(memory.gram, old_weight) + times(code_gram(batch), new_weight)
        neg_gradient = times(memory.pull, old_weight) + times(code_products(batch, batch.residuals), new_weight)

        # Until each atom has had enough uses, the means are as noisy as a short batch. That takes 60 uses at the
        # default `forgetting`, and more as it rises.
        nonzeros = divide_or_zero(batch.shards.sum(batch.codes.nonzeros().sum(dtype=count.dtype)), count)
        uses_over_required = signals * nonzeros / len(gram) / (0.75 * (1 + jnp.maximum(forgetting, 2)) ** 2)
        inertia = jnp.where(uses_over_required < 1, new_weight * batch.inertia, 0)
        damped = gram + times(jnp.eye(len(gram), dtype=gram.dtype), inertia[None])

        step_size = self.step_size if self.schedule is None else jnp.asarray(self.schedule(memory.updates))
        constraint = Constraints.of(self._constraints(), batch.constraint)
        updated = sweep_atoms(dictionary, damped, neg_gradient, jnp.where(count > 0, step_size, 0), constraint)
        neg_gradient -= matmul(gram, updated - dictionary)
        return RunningStatistics(gram, neg_gradient, scale, signals, memory.updates + 1), updated

    def forget(self, memory: RunningStatistics, replaced: Array) -> RunningStatistics:
        gram = jnp.where(replaced[:, None] | replaced[None], 0, memory.gram)
        return dataclasses.replace(memory, gram=gram, pull=jnp.where(replaced[:, None], 0, memory.pull))

    def _constraints(self) -> Constraints:
        return Constraints.of(NonNegative() if self.positive else None)
