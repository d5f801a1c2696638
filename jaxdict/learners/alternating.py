"""Dictionary learning by turns: code the signals, then update the atoms."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int, PRNGKeyArray

from .._core.checks import Data, as_array, as_matrix, require_finite, require_instance, working_dtype
from .._core.linalg import normalise, normalise_or
from .._runtime.host import finished
from ..coders.base import Coder
from ..coders.settings import broadcast_settings, split_settings
from ..updates.base import UpdateRule, apply_rule, constraint_of
from ..updates.constraints import Constraint, Constraints, check_constraints
from .base import Info, Learner, LearnerState
from .batch import Batch
from .experience import Experience
from .upkeep import AtomUsage, Upkeep
from .weighing import WeightedBatch, code_and_weigh

# An atom is unused once it is in none of the last (this × atoms) codes.
_PATIENCE = 8
_ONLINE_PATIENCE = 20


class AlternatingState(LearnerState):
    """The state of an `Alternating` learner.

    Attributes:
        dictionary: Unit atoms, one a row.
        memory: What the update rule carries, if anything.
        idle: For each atom, how many signals have passed since one used it.
        experience: What the batches have been like. None stands for no batches.

    Examples:
        >>> jd.Alternating(jd.OMP(1), jd.KSVD()).init([[2, 0], [0, 5]]).dictionary.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    dictionary: Inexact[Array, "atoms features"]
    memory: Any
    idle: Int[Array, " atoms"]
    experience: Experience | None = None


class AlternatingInfo(Info):
    """`Info` of the codes found at the start of a step.

    Attributes:
        replaced: The number of atoms that upkeep replaced at its end.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.MOD(), upkeep=None)
        >>> learner.step(learner.init([[1, 0]]), [[3, 4]] * 20, key=jax.random.key(0))[1].replaced.item()
        0
    """

    replaced: Int[Array, ""]


class Alternating(Learner[AlternatingState]):
    """Learns a dictionary with any coder and any update rule.

    Each step lowers `½|X − ZD|² + penalty(Z)`, first over the codes `Z` and then over the unit atoms of `D`.

    Args:
        coder: Finds the codes, such as `OMP(8)`.
        update: Improves the atoms, such as `KSVD()`.
        upkeep: Replaces unused and duplicate atoms. `None` leaves them.
        constraint: What the atoms have to obey, such as `NonNegative()`. A tuple of constraints is applied in order.

    Examples:
        >>> X = np.repeat(np.eye(3), 10, axis=0)
        >>> learner = jd.Alternating(jd.OMP(1), jd.KSVD())
        >>> state, history = jd.fit(learner, learner.init(np.eye(3)[[0, 0, 1]]), X, key=jax.random.key(0), steps=3)
        >>> history.replaced.tolist(), history.loss[-1].item()
        ([1, 0, 0], 0.0)

    References:
        [Engan et al. 1999; Aharon et al. 2006; Mairal et al. 2010](references.md#learning).
    """

    takes_padding: ClassVar[bool] = True
    distributed: ClassVar[bool] = True
    coder: Coder
    update: UpdateRule
    upkeep: Upkeep | None = eqx.field(default_factory=Upkeep)
    constraint: Constraint | Sequence[Constraint] | None = None

    def __check_init__(self) -> None:
        require_instance("coder", self.coder, Coder, "jd.OMP(8)")
        require_instance("update", self.update, UpdateRule, "jd.KSVD()")
        if self.upkeep is not None:
            require_instance("upkeep", self.upkeep, Upkeep, "jd.Upkeep() or None")
        Constraints.of(self.constraint)

    def init(self, D: Data) -> AlternatingState:
        """The state to start from.

        Args:
            D: The first atoms, `(atoms, features)`, such as those of `sample_dictionary`.

        Returns:
            A state that holds them, constrained and at unit norm.

        Examples:
            >>> jd.Alternating(jd.OMP(1), jd.KSVD(), constraint=jd.NonNegative()).init([[2, -1]]).dictionary.tolist()
            [[1.0, 0.0]]
        """
        dictionary = as_matrix("D", D, "atoms")
        require_finite("D", dictionary)
        check_constraints(Constraints.of(self.constraint), dictionary)
        return finished(_start(self.update, self._constraints(), dictionary), reading=dictionary)

    def _pads_whole_data(self) -> bool:
        return self.takes_padding and self.update.takes_padding and not self.coder.joint

    def _constraints(self) -> Constraints:
        return Constraints.of(constraint_of(self.update), self.constraint)

    def check(self, state: AlternatingState, X: Any, mask: Any, labels: Any, name: str = "X") -> Batch:
        require_instance("state", state, AlternatingState, "learner.init(D)")
        batch = self._checked_batch(name, X, mask, labels, state.dictionary)
        per_signal = split_settings(self.coder)[0]
        if not jax.tree.leaves(per_signal):
            return batch
        per_signal = broadcast_settings(per_signal, as_array(name, X).shape[:-1], name)
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), per_signal)
        return dataclasses.replace(batch, coder_settings=rows)

    def promote(self, state: AlternatingState, batch: Batch) -> AlternatingState:
        dictionary = state.dictionary.astype(working_dtype(state.dictionary, batch.signals))
        if state.experience is None:
            state = dataclasses.replace(state, experience=Experience.none(dictionary))
        like = jax.eval_shape(_start, self.update, self._constraints(), dictionary)
        if jax.tree.structure(state) != jax.tree.structure(like):  # type: ignore[operator]
            rule = type(self.update).__name__
            raise ValueError(f"state was made for another rule than {rule}; use learner.init(state.dictionary)")
        return jax.tree.map(lambda leaf, target: leaf.astype(target.dtype), state, like)

    def advance(self, state: AlternatingState, batch: Batch, key: PRNGKeyArray) -> tuple[AlternatingState, Info]:
        assert state.experience is not None
        constraints = self._constraints()
        frozen = constraints.frozen(len(state.dictionary))[:, None]
        # The rules' statistics are those of allowed unit atoms, which a caller's own edits may not have kept.
        old = (
            allowed_atoms(constraints, state.dictionary) if constraints.projections else normalise(state.dictionary)[0]
        )
        memory, experience = self._restarted_if_outdated(state.memory, state.experience, old)
        weighted = self._code(old, batch, experience)
        coded = dataclasses.replace(weighted.batch, constraint=constraints)
        experience = weighted.experience
        memory, dictionary = apply_rule(self.update, memory, old, coded)

        idle = state.idle
        replaced = jnp.zeros_like(state.idle, bool)
        if self.upkeep is not None:
            patience = len(old) * (_ONLINE_PATIENCE if self.update.online else _PATIENCE)
            idle = jnp.where(weighted.uses > 0, 0, jnp.minimum(idle + weighted.above_floor, patience))
            usage = AtomUsage(
                unused=idle >= patience,
                uses=weighted.uses,
                energies=experience.usual.shares * jnp.maximum(coded.energy, weighted.usual_energy),
                may_split=None if self.update.online or coded.shrunk else experience.signals >= patience,
                noise_floor=weighted.noise_floor,
                support_limit=self.coder.support_limit(),
            )
            dictionary, replaced = self.upkeep._apply(old, dictionary, usage, coded)
            memory = self.update.restart(memory, dictionary, replaced)
            idle = jnp.where(replaced, 0, idle)
            experience = experience.forget(replaced)

        if frozen.any():  # Only then, since it keeps the incoming dictionary in memory to the end of the step.
            dictionary = jnp.where(frozen, state.dictionary, dictionary)  # Normalising moved their last digits.
        info = AlternatingInfo(*weighted.figures, replaced=replaced.sum(dtype=jnp.int32))
        return dataclasses.replace(state, dictionary=dictionary, memory=memory, idle=idle, experience=experience), info

    def _code(self, dictionary: Array, batch: Batch, experience: Experience) -> WeightedBatch:
        coder = self.coder if batch.coder_settings is None else eqx.combine(batch.coder_settings, self.coder)
        return code_and_weigh(coder, dictionary, batch, experience)

    def _restarted_if_outdated(self, memory: Any, experience: Experience, dictionary: Array) -> tuple[Any, Experience]:
        """Both start afresh once the data have shown that they are in other units."""

        def choose(kept: Array, blank: Any) -> Array:
            return jnp.where(experience.outdated, jnp.asarray(blank, kept.dtype), kept)

        return jax.tree.map(choose, (memory, experience), (self.update.init(dictionary), Experience.none(dictionary)))

    def evaluate(self, state: AlternatingState, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return self._code(state.dictionary, batch, Experience.none(state.dictionary)).figures[:2]

    def empty_history(self) -> Info:
        figures = super().empty_history()
        return AlternatingInfo(**vars(figures), replaced=figures.skipped)


def allowed_atoms(constraints: Constraints, dictionary: Array) -> Array:
    """Where a constraint leaves nothing of an atom, an axis stands in for it, or failing that a generic direction."""
    n_atoms, features = dictionary.shape
    rows = jnp.arange(n_atoms)[:, None]
    columns = jnp.arange(features)[None]
    axes = (rows % features == columns).astype(dictionary.dtype)
    stand_ins = axes
    if constraints.projections:
        generic = jnp.cos(((rows + 1) * (columns + 1)).astype(jnp.float32) ** 1.5).astype(dictionary.dtype)
        stand_ins = constraints.unit_atoms(axes, constraints.unit_atoms(generic, axes))
    frozen = constraints.frozen(n_atoms)[:, None]
    return jnp.where(frozen, normalise_or(dictionary, axes), constraints.unit_atoms(dictionary, stand_ins))


@jax.jit
def _start(rule: UpdateRule, constraints: Constraints, dictionary: Array) -> AlternatingState:
    dictionary = allowed_atoms(constraints, dictionary.astype(working_dtype(dictionary)))
    idle = jnp.zeros(len(dictionary), jnp.int32)
    return AlternatingState(dictionary, rule.init(dictionary), idle, Experience.none(dictionary))
