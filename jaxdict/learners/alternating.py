"""Dictionary learning by turns: code the signals, then update the atoms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int, PRNGKeyArray

from ..checks import Data, as_matrix, require_finite, require_instance, working_dtype
from ..coders.base import Coder, encode_locally
from ..codes import Status, combine
from ..linalg import abs_squared, binary_scale, divide_or_zero, normalise, normalise_or, sqrt_or_zero
from ..updates.base import CodedBatch, UpdateRule
from .base import Batch, Info, Learner, LearnerState, checked_batch, in_working_dtype
from .upkeep import Upkeep


class AlternatingState(LearnerState):
    """The state of an `Alternating` learner.

    Attributes:
        dictionary: Unit atoms, one a row.
        memory: What the update rule carries, if anything.
        idle: For each atom, how many signals have passed since one used it.
    """

    dictionary: Inexact[Array, "atoms features"]
    memory: Any
    idle: Int[Array, " atoms"]


class AlternatingInfo(Info):
    """`Info` of the codes found at the start of a step, and the number of atoms `replaced` at its end."""

    replaced: Int[Array, ""]


class Alternating(Learner[AlternatingState]):
    """Learns a dictionary with any coder and any update rule.

    Args:
        coder: Finds the codes, such as `OMP(8)`.
        update: Improves the atoms, such as `KSVD()`.
        upkeep: Replaces unused and duplicate atoms. `None` leaves them.

    >>> X = np.repeat(np.eye(3), 10, axis=0)
    >>> learner = jd.Alternating(jd.OMP(1), jd.KSVD())
    >>> state, history = jd.fit(learner, learner.init(np.eye(3)[[0, 0, 1]]), X, key=jax.random.key(0), steps=3)
    >>> history.replaced.tolist(), history.loss[-1].item()
    ([1, 0, 0], 0.0)
    """

    coder: Coder
    update: UpdateRule
    upkeep: Upkeep | None = dataclasses.field(default_factory=Upkeep)

    def __check_init__(self) -> None:
        require_instance("coder", self.coder, Coder, "jd.OMP(8)")
        require_instance("update", self.update, UpdateRule, "jd.KSVD()")
        if self.upkeep is not None:
            require_instance("upkeep", self.upkeep, Upkeep, "jd.Upkeep() or None")

    def init(self, D: Data) -> AlternatingState:
        """The state that starts from the atoms of `D`, brought to unit norm."""
        dictionary = as_matrix("D", D, "atoms")
        require_finite("D", dictionary)
        return _start(self.update, dictionary)

    def check(self, state: AlternatingState, X: Any, mask: Any, labels: Any, name: str = "X") -> Batch:
        require_instance("state", state, AlternatingState, "learner.init(D)")
        if labels is not None:
            raise ValueError("labels were given, but Alternating learns without them")
        return checked_batch(name, X, mask, state.dictionary)

    def promote(self, state: AlternatingState, batch: Batch) -> AlternatingState:
        dictionary = state.dictionary.astype(working_dtype(state.dictionary, batch.signals))
        like = jax.eval_shape(_start, self.update, dictionary)
        if jax.tree.structure(state) != jax.tree.structure(like):  # type: ignore[operator]
            rule = type(self.update).__name__
            raise ValueError(f"state was made for another rule than {rule}; use learner.init(state.dictionary)")
        return jax.tree.map(lambda leaf, target: leaf.astype(target.dtype), state, like)

    def advance(self, state: AlternatingState, batch: Batch, key: PRNGKeyArray) -> tuple[AlternatingState, Info]:
        # The rules' statistics are those of unit atoms, which a caller's own edits may not have kept.
        state = dataclasses.replace(state, dictionary=normalise(state.dictionary)[0])
        coded, info = self._code(state.dictionary, batch)
        memory, dictionary = self.update.update(state.memory, state.dictionary, coded)
        idle = state.idle
        if self.upkeep is not None:
            dictionary, idle, replaced = self.upkeep.apply(self.update, state.dictionary, dictionary, idle, coded)
            memory = self.update.forget(memory, replaced)
            info = dataclasses.replace(info, replaced=replaced.sum(dtype=jnp.int32))
        return dataclasses.replace(state, dictionary=dictionary, memory=memory, idle=idle), info

    def evaluate(self, state: AlternatingState, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        _, info = self._code(state.dictionary, batch)
        return info.loss, info.error

    def _code(self, dictionary: Array, batch: Batch) -> tuple[CodedBatch, AlternatingInfo]:
        signals = in_working_dtype(batch, dictionary)
        present = jnp.ones_like(signals[:, 0], bool) if batch.present is None else batch.present
        shards = batch.shards
        if self.coder.joint and shards.axes:
            raise ValueError("X must be on one device for a coder that codes the whole batch jointly")
        codes = encode_locally(self.coder, dictionary, jnp.where(present[:, None], signals, 0), batch.mask)
        counted = present & (codes.status < Status.NON_FINITE)
        observed = counted[:, None] if batch.mask is None else counted[:, None] & batch.mask
        signals = jnp.where(observed, signals, 0)
        codes = dataclasses.replace(codes, values=jnp.where(counted[:, None], codes.values, 0))
        penalty = self.coder.penalty(codes).sum()

        scale = binary_scale(shards.max(jnp.abs(signals).max()))
        codes = dataclasses.replace(codes, values=codes.values / scale)
        residuals = jnp.where(observed, signals / scale - combine(codes.values, codes.indices, dictionary), 0)
        energy, misfit = abs_squared(signals / scale).sum(), abs_squared(residuals).sum()
        counts = jnp.stack([counted, present]).sum(1, dtype=jnp.int32)
        nonzeros = (codes.values != 0).astype(energy.dtype).sum()
        (count, offered), energy, misfit, penalty, nonzeros = shards.sum((counts, energy, misfit, penalty, nonzeros))
        info = AlternatingInfo(
            loss=misfit / (2 * count) * scale * scale + penalty / count,
            error=sqrt_or_zero(divide_or_zero(misfit, energy)),
            nonzeros=nonzeros / count,
            skipped=offered - count,
            replaced=jnp.zeros_like(count),
        )
        return CodedBatch(codes, residuals, batch.mask, count, energy, scale, shards), info


@jax.jit
def _start(rule: UpdateRule, dictionary: Array) -> AlternatingState:
    n_atoms, features = dictionary.shape
    dictionary = dictionary.astype(working_dtype(dictionary))
    axes = jnp.arange(n_atoms)[:, None] % features == jnp.arange(features)[None]  # Stand in for zero atoms.
    dictionary = normalise_or(rule.constrain(dictionary), axes.astype(dictionary.dtype))
    return AlternatingState(dictionary, rule.init(dictionary), jnp.zeros(n_atoms, jnp.int32))
