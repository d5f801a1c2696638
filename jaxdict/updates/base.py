"""The update rule protocol, and `apply_rule`, which gives every rule the same guarantees."""

import abc
import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.checks import require_pair
from .._core.codes import Codes, at_slots, padded_indices
from .._runtime.fields import reset_on_override
from .._runtime.sharding import Shards
from .constraints import Constraint, Constraints


class CodedBatch(eqx.Module):
    """What an update rule learns from: signals as codes plus residuals, `X = Z @ D + R`.

    Padding and skipped signals are zero in both. Frozen atoms have no coefficients here: their part is taken off `X`.

    Attributes:
        codes: `Z`.
        residuals: `R`, and 0 where `X` is missing.
        mask: True where `X` is observed, or None.
        count: The number of signals, without padding and skipped ones.
        energy: The sum of their squared norms.
        scale: What the signals were divided by, to keep sums of squares in range.
        shards: For a `distributed` rule, `shards.sum` adds up a statistic over the devices. The scalars here already
            span them.
        inertia: For each atom, 0 unless the batch holds too little to settle it. A rule that has no other record
            of earlier batches adds `inertia |d − d_old|²` to the squared error that it lowers.
        constraint: Its `project` is applied to what the rule returns. A rule that moves one atom after another does
            better if it projects each in turn.
        shrunk: The coder's `shrinks_codes()`.

    Examples:
        >>> class MeanStep(jd.UpdateRule):
        ...     def update(self, memory, dictionary, batch):
        ...         atoms = dictionary + batch.codes.dense().T @ batch.residuals / batch.energy
        ...         return memory, atoms / jnp.linalg.norm(atoms, axis=1, keepdims=True)
        >>> learner = jd.Alternating(jd.OMP(1), MeanStep(), upkeep=None)
        >>> state, _ = jd.fit(learner, learner.init([[1, 0]]), [[3, 4]], key=jax.random.key(0), steps=20)
        >>> np.allclose(state.dictionary, [[0.6, 0.8]], atol=1e-3)
        True
    """

    codes: Codes
    residuals: Inexact[Array, "n features"]
    mask: Bool[Array, "n features"] | None
    count: Int[Array, ""]
    energy: Float[Array, ""]
    scale: Float[Array, ""]
    shards: Shards = eqx.field(static=True)
    inertia: Float[Array, " atoms"]
    constraint: Constraints = eqx.field(default_factory=Constraints)
    shrunk: bool = eqx.field(static=True, default=False)


class UpdateRule(eqx.Module):
    """A way to improve a dictionary, given signals coded over it. To write your own, override `update`.

    The rest serves rules with memory. See [Extending](extending.md#an-update-rule).

    Examples:
        >>> class Recentre(jd.UpdateRule):
        ...     def update(self, memory, dictionary, batch):
        ...         return memory, dictionary + batch.residuals.mean(0, keepdims=True)
        >>> learner = jd.Alternating(jd.OMP(1), Recentre(), upkeep=None)
        >>> bool(learner.step(learner.init([[1, 0]]), [[3, 4]], key=jax.random.key(0))[0].dictionary[0, 1] > 0)
        True
    """

    online: ClassVar[bool] = False
    """Whether the rule builds on earlier batches, so that one batch says little about an atom's worth."""
    distributed: ClassVar[bool] = False
    """Whether `update` adds up its own sums over the devices, by `batch.shards.sum`. If not, each device is given the
    whole batch, which is always right, but slower. A class that overrides `update` does not inherit this."""

    takes_padding: ClassVar[bool] = False
    """Whether rows of zeros leave its result as it is, as they leave a sum but not a mean. If so, `fit` pads its data
    outside `jit`, so that few sizes compile. A class that overrides `update` does not inherit this."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_on_override(cls, UpdateRule, ("update",), ("distributed", "takes_padding"))

    def init(self, dictionary: Inexact[Array, "atoms features"]) -> Any:
        """What the rule carries from step to step.

        Args:
            dictionary: The unit atoms to start from.

        Returns:
            Its memory: any pytree of arrays, or by default None.
        """
        return None

    @abc.abstractmethod
    def update(self, memory: Any, dictionary: Inexact[Array, "atoms features"], batch: CodedBatch) -> tuple[Any, Array]:
        """One step.

        Args:
            memory: From `init`, or from the last step.
            dictionary: The unit atoms that the batch was coded over.
            batch: The codes and their residuals.

        Returns:
            The new memory, and the new dictionary. Its atoms are then constrained and brought to unit norm, and one
                that is zero or not finite stays as it was.
        """

    def forget(self, memory: Any, replaced: Bool[Array, " atoms"]) -> Any:
        """Clears what the memory holds about atoms that upkeep has replaced.

        Args:
            memory: As `update` left it.
            replaced: True for those atoms.

        Returns:
            The new memory; by default the same.
        """
        return memory

    def restart(
        self, memory: Any, dictionary: Inexact[Array, "atoms features"], replaced: Bool[Array, " atoms"]
    ) -> Any:
        """Override this in place of `forget`, if clearing the memory needs the new atoms.

        Args:
            memory: As `update` left it.
            dictionary: With the new atoms.
            replaced: True for them.

        Returns:
            The new memory.
        """
        return self.forget(memory, replaced)

    def constrain(self, atoms: Inexact[Array, "n features"]) -> Inexact[Array, "n features"]:
        """A constraint that belongs to the rule itself. An override is obeyed just as a `Constraint` is.

        Args:
            atoms: As for `Constraint.project`.

        Returns:
            The nearest vectors that may serve as atoms, before normalising.
        """
        return self._constraints().project(atoms)

    def _constraints(self) -> Constraints:
        return Constraints()


class _RuleConstraint(Constraint):
    rule: UpdateRule

    def project(self, atoms: Array) -> Array:
        return self.rule.constrain(atoms)


def constraint_of(rule: UpdateRule) -> Constraint:
    """`rule.constrain`, in a form that the kernels can run if it is not overridden."""
    return rule._constraints() if type(rule).constrain is UpdateRule.constrain else _RuleConstraint(rule)


def apply_rule(rule: UpdateRule, memory: Any, dictionary: Array, batch: CodedBatch) -> tuple[Any, Array]:
    """`rule.update`, made to see every device's signals and to obey the batch's constraint."""
    frozen = batch.constraint.frozen(len(dictionary))
    codes = batch.codes
    if frozen.any():  # With no coefficients, they are constants in the fit of the others.
        values = jnp.where(at_slots(jnp.asarray(frozen)[None], codes.indices), 0, codes.values)
        indices = padded_indices(values, codes.indices)
        batch = dataclasses.replace(batch, codes=dataclasses.replace(codes, values=values, indices=indices))
    if not rule.distributed:
        codes, residuals, mask = batch.shards.gather((batch.codes, batch.residuals, batch.mask))
        batch = dataclasses.replace(batch, codes=codes, residuals=residuals, mask=mask, shards=Shards())
    result = rule.update(memory, dictionary, batch)
    source = f"{type(rule).__name__}.update"
    require_pair(source, result, "(memory, dictionary)")
    memory, updated = result
    if (shape := updated.shape if eqx.is_array(updated) else type(updated).__name__) != dictionary.shape:
        raise ValueError(f"{source} must return its memory, then a dictionary of shape {dictionary.shape}, got {shape}")
    return memory, jnp.where(frozen[:, None], dictionary, batch.constraint.unit_atoms(updated, dictionary))
