"""Convolutional dictionary learning by turns: code the signals, then update the atoms."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .._core.checks import Data, as_setting, require_finite, require_instance, working_dtype
from .._core.linalg import divide_or_zero, sqrt_or_zero
from .._runtime.host import finished
from ..coders.lasso import Lasso
from ..coders.matching_pursuit import MatchingPursuit
from ..learners.alternating import AlternatingInfo, allowed_atoms
from ..learners.base import Info, Learner, LearnerState
from ..learners.upkeep import Upkeep
from ..updates.constraints import Constraint, Constraints, check_constraints
from .assessment import Assessment, assess
from .batch import SlidingBatch, checked_batch, empty_batch, is_too_short, require_a_finite_signal
from .centring import centred, widened
from .driving import require_sliding_coder
from .geometry import Shape, own_positions
from .problem import over_positions
from .rank_one import RankOne, on_support
from .screening import Loudness
from .signals import as_atoms
from .update import Hessian, update_atoms
from .upkeep import Standing, replace_atoms

_TRIAL = 20  # Among minibatches, a new atom is kept until the codes have had this many coefficients for each atom.
_MAX_SURGE = 16  # A batch counts as at most this many usual ones.


class AlternatingState(LearnerState):
    """The state of a convolutional `Alternating` learner. It holds no codes, so its size is that of the dictionary.

    Attributes:
        dictionary: Unit atoms, `(atoms, *support)`.
        weights: For each atom, the root of the energy that it has fitted in recent batches.
        ages: For each atom, how many coefficients the codes have had since it was made.
        coefficients: How many they have had in all.
        log_peak: The typical logarithm of a signal's largest entry.
        peaks: How many earlier signals that figure counts as, which is 0 at first.

    Examples:
        >>> jd.conv.Alternating(jd.Lasso(0.1)).init([[0, 2, 0]]).dictionary.tolist()
        [[0.0, 1.0, 0.0]]
    """

    dictionary: Inexact[Array, "atoms *support"]
    weights: Float[Array, " atoms"]
    ages: Float[Array, " atoms"]
    coefficients: Float[Array, ""]
    log_peak: Float[Array, ""]
    peaks: Float[Array, ""]


class Alternating(Learner[AlternatingState]):
    """Learns waveforms that may occur anywhere in a signal. Run it with `jd.fit` or `jd.fit_stream`.

    Each step lowers `½|x − Σ_k d_k ∗ z_k|² + penalty(z)`, first over the codes `z` and then over the unit atoms `d`.
    The signals are as for `encode`, or a list of signals of different sizes. Its history is a `jd.AlternatingInfo`.

    Args:
        coder: `jd.Lasso` or `jd.MatchingPursuit`.
        upkeep: Replaces unused atoms, and duplicates at any shift. With its `split`, the least useful atom also makes
            way for a waveform that is worth more. `None` leaves them.
        constraint: What the atoms have to obey, such as `RankOne()` or `jd.NonNegative()`, or a tuple of those.
        centre: Shift each atom within its support, so that it is neither cut off nor off centre.
        forgetting: Among minibatches, the `n`th coefficient has weight `n ** forgetting`, as in `jd.BlockDescent`.
        tolerance: It takes the place of the lasso's own. At the default, the loss is within about 0.1% of its least.

    Examples:
        >>> x = np.convolve(np.arange(200) % 20 == 5, [1, 3, -2])
        >>> learner = jd.conv.Alternating(jd.Lasso(0.1, positive=True))
        >>> state, history = jd.fit(learner, learner.init([[0, 0, 1, 0, 0]]), x, key=jax.random.key(0), steps=60)
        >>> np.allclose(state.dictionary * 14**0.5, [[0, 1, 3, -2, 0]], atol=0.05)
        True

    References:
        [Garcia-Cardona and Wohlberg 2018; Dupré la Tour et al. 2018](references.md#convolution).
    """

    distributed: ClassVar[bool] = True
    coder: Lasso | MatchingPursuit
    upkeep: Upkeep | None = eqx.field(default_factory=Upkeep)
    constraint: Constraint | Sequence[Constraint] | None = None
    centre: bool = eqx.field(default=True, static=True, converter=bool)
    forgetting: Float[Array, ""] = eqx.field(default=8.0, converter=functools.partial(as_setting, "forgetting"))
    tolerance: Float[Array, ""] = eqx.field(default=0.1, converter=functools.partial(as_setting, "tolerance"))

    def __check_init__(self) -> None:
        require_sliding_coder(self.coder)
        if isinstance(self.coder, Lasso) and self.coder.l1.ndim > 1:
            raise ValueError(f"l1 must be one number or one for each atom in learning, got shape {self.coder.l1.shape}")
        if self.upkeep is not None:
            require_instance("upkeep", self.upkeep, Upkeep, "jd.Upkeep() or None")
        Constraints.of(self.constraint)

    def init(self, D: Data) -> AlternatingState:
        """The state to start from.

        Args:
            D: The first atoms, `(atoms, *support)`, such as those of `sample_dictionary`.

        Returns:
            A state that holds them, constrained and at unit norm.

        Examples:
            >>> jd.conv.Alternating(jd.Lasso(0.1), constraint=jd.NonNegative()).init([[2, -1]]).dictionary.tolist()
            [[1.0, 0.0]]
        """
        atoms = as_atoms("D", D)
        require_finite("D", atoms)
        others = [part for part in Constraints.of(self.constraint).projections if not isinstance(part, RankOne)]
        check_constraints(Constraints.of(others), atoms.reshape(len(atoms), -1))
        return finished(_start(self._constraints(atoms.shape[1:]), atoms), reading=atoms)

    def _constraints(self, support: Shape) -> Constraints:
        """For flattened atoms."""
        given = Constraints.of(self.constraint)
        return Constraints.of([on_support(part, support) for part in given.projections], given.freezes)

    def check(self, state: AlternatingState, X: Any, mask: Any, labels: Any, name: str = "X") -> SlidingBatch:
        if not isinstance(state, AlternatingState):
            raise ValueError(
                f"state must come from this learner's init, got {type(state).__module__}.{type(state).__name__}"
            )
        if labels is not None:
            raise ValueError("labels were given, but Alternating learns without them")
        support = state.dictionary.shape[1:]
        if name not in ("X", "validation", "batch", "batch 0") and is_too_short(X, support):  # The end of a stream.
            return empty_batch(support)
        batch = checked_batch(name, X, mask, support)
        if name in ("X", "validation"):
            require_a_finite_signal(name, batch)
        return batch

    def promote(self, state: AlternatingState, batch: SlidingBatch) -> AlternatingState:
        dictionary = state.dictionary.astype(working_dtype(state.dictionary, batch.signals))
        like = jax.eval_shape(_start, Constraints(), dictionary)
        return jax.tree.map(lambda leaf, target: leaf.astype(target.dtype), state, like)

    def advance(self, state: AlternatingState, batch: SlidingBatch, key: PRNGKeyArray) -> tuple[AlternatingState, Info]:
        geometry = batch.geometry
        constraints = self._constraints(geometry.support)
        frozen = jnp.asarray(constraints.frozen(len(state.dictionary)))
        is_whole = jnp.asarray(batch.portion is not None and batch.portion >= 1)

        def project(atoms: Array, fallback: Array) -> Array:
            rows = (geometry.flatten(array, geometry.support) for array in (atoms, fallback))
            return geometry.arrange(constraints.unit_atoms(*rows), geometry.support)

        def project_unless_frozen(atoms: Array, fallback: Array) -> Array:
            return jnp.where(over_positions(frozen, atoms), fallback, project(atoms, fallback))

        dictionary = allowed_atoms(constraints, state.dictionary.reshape(len(frozen), -1))
        old = geometry.arrange(dictionary, geometry.support)
        fit = assess(self.coder, self.tolerance, dictionary, batch, Loudness(state.log_peak, state.peaks))
        gram, products, uses, sizes = fit.statistics
        hessian = Hessian(gram)
        energies = hessian.own_energies(old)
        worth = energies + fit.l1 * sizes  # The lasso has shrunk each coefficient by `l1`.
        inertia, surge = self._inertia(state, fit, worth.sum(), is_whole)

        atoms = update_atoms(old, hessian, products, energies, inertia, project_unless_frozen)
        if self.centre:
            shifted = centred(atoms, widened(old, products, energies + inertia, worth + inertia))
            atoms = project_unless_frozen(jnp.where(over_positions(uses > 0, atoms), shifted, atoms), atoms)

        coefficients = state.coefficients + uses.sum()
        ages = state.ages + uses.sum()
        replaced = jnp.zeros_like(ages, bool)
        if self.upkeep is not None:
            tried = is_whole | (ages >= _TRIAL * len(ages)) | (coefficients == 0)
            standing = Standing(worth + inertia, frozen, tried & ~frozen, not self.coder.positive, project)
            allowed = own_positions(batch.used, geometry.along_sliding(geometry.positions))
            atoms, replaced = replace_atoms(self.upkeep, atoms, standing, fit, allowed, batch.shards, key)

        dictionary = geometry.flatten(atoms, geometry.support).reshape(state.dictionary.shape)
        weights = jnp.where(uses.any(), sqrt_or_zero((worth + inertia) / surge) * fit.scale, state.weights)
        state = dataclasses.replace(
            state,
            dictionary=jnp.where(over_positions(frozen, dictionary), state.dictionary, dictionary),
            weights=jnp.where(replaced, 0, weights),
            ages=jnp.where(replaced, 0, ages),
            coefficients=coefficients,
            log_peak=fit.loudness.log_peak,
            peaks=fit.loudness.signals,
        )
        return state, AlternatingInfo(*fit.figures, replaced=replaced.sum(dtype=jnp.int32))

    def _inertia(self, state: AlternatingState, fit: Assessment, worth: Array, is_whole: Array) -> tuple[Array, Array]:
        """How firmly earlier minibatches hold each atom where it is: the diagonal of their Hessian, decayed.

        Against a batch that is far louder than the usual one it is raised, by the second result.
        """
        nonzeros = fit.statistics.uses.sum()
        share = divide_or_zero(nonzeros, state.coefficients + nonzeros)
        kept = (1 - share) ** (1 + self.forgetting.astype(share.dtype))
        past = jnp.where(is_whole, 0, jnp.minimum(state.weights / fit.scale, 1e15) ** 2)
        surge = jnp.clip(divide_or_zero(worth, _MAX_SURGE * (1 - kept) * past.sum()), 1, 1e15)
        return lax.stop_gradient((past * kept * surge, surge))

    def evaluate(self, state: AlternatingState, batch: SlidingBatch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        dictionary = state.dictionary.reshape(len(state.dictionary), -1)
        unknown = Loudness(state.log_peak, jnp.zeros_like(state.peaks))
        return assess(self.coder, self.tolerance, dictionary, batch, unknown).figures[:2]

    def empty_history(self) -> Info:
        figures = super().empty_history()
        return AlternatingInfo(**vars(figures), replaced=figures.skipped)


@jax.jit
def _start(constraints: Constraints, atoms: Array) -> AlternatingState:
    dictionary = allowed_atoms(constraints, atoms.astype(working_dtype(atoms)).reshape(len(atoms), -1))
    zeros = jnp.zeros(len(atoms), dictionary.real.dtype)
    return AlternatingState(dictionary.reshape(atoms.shape), zeros, zeros, zeros[0], zeros[0], zeros[0])
