"""Convolutional dictionary learning by turns: code the signals, then update the atoms."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from .._core.checks import Data, as_setting, is_visible, require_finite, require_instance, working_dtype
from .._core.linalg import abs_squared, divide_or_zero, sqrt_or_zero, times, zero_missing
from .._runtime.host import finished
from .._runtime.memory import require_room
from ..coders.base import Coder
from ..coders.encode import encode_locally
from ..coders.lasso import Lasso
from ..learners.alternating import AlternatingInfo, allowed_atoms
from ..learners.base import Info, Learner, LearnerState
from ..learners.upkeep import Upkeep
from ..updates.constraints import Constraint, Constraints, check_constraints
from .batch import SlidingBatch, checked_batch
from .centring import centred
from .driving import Sliding, require_room_for_codes, require_sliding_coder
from .fourier import resized
from .geometry import Shape, as_atoms, own_positions
from .problem import over_positions
from .rank_one import OnSupport, RankOne
from .screening import Screened, screen
from .statistics import margins, statistics
from .synthesis import synthesise
from .update import Hessian, update_atoms
from .upkeep import Fit, replace_atoms

_TRIAL = 20  # In a stream, a new atom is kept for this many coefficients for each atom in the dictionary.
_MAX_SURGE = 16  # A batch counts as at most this many usual ones.
RELAX = 1.0


class AlternatingState(LearnerState):
    """The state of a convolutional `Alternating` learner. Its size is that of the dictionary.

    Attributes:
        dictionary: Unit atoms, `(atoms, *support)`.
        weights: For each atom, the root of the energy that it has fitted in recent batches.
        ages: For each atom, how many coefficients the codes have had since it was made.
        coefficients: How many the codes have had in all.
        log_peak: The typical logarithm of a signal's largest entry. NaN before the first signal.

    Examples:
        >>> jd.conv.Alternating(jd.Lasso(0.1)).init([[0, 2, 0]]).dictionary.tolist()
        [[0.0, 1.0, 0.0]]
    """

    dictionary: Inexact[Array, "atoms *support"]
    weights: Float[Array, " atoms"]
    ages: Float[Array, " atoms"]
    coefficients: Float[Array, ""]
    log_peak: Float[Array, ""]


class _Coded(NamedTuple):
    """A batch after coding, in units of `screened.scale`. Sums are over all the devices."""

    screened: Screened
    values: Inexact[Array, "n atoms *positions"]
    residuals: Inexact[Array, "n channels *size"]
    l1: Float[Array, ""]  # The least of the penalties.
    penalties: Float[Array, " atoms"]  # `l1 |z_k|₁`.
    nonzeros: Float[Array, ""]
    figures: tuple[Array, Array, Array, Array]  # Those of `Info`.


class Alternating(Learner[AlternatingState]):
    """Learns waveforms that may occur anywhere in a signal."""

    distributed: ClassVar[bool] = True
    coder: Any
    upkeep: Upkeep | None
    constraint: Constraint | Sequence[Constraint] | None
    centre: bool = eqx.field(static=True)
    forgetting: Float[Array, ""]
    tolerance: Float[Array, ""]

    def __init__(
        self,
        coder: Coder,
        *,
        upkeep: Upkeep | None = Upkeep,
        constraint: Constraint | Sequence[Constraint] | None = None,
        centre: bool = True,
        forgetting: ArrayLike = 8.0,
        tolerance: ArrayLike = 0.1,
    ) -> None:
        require_sliding_coder(coder)
        upkeep = Upkeep() if upkeep is Upkeep else upkeep
        if upkeep is not None:
            require_instance("upkeep", upkeep, Upkeep, "jd.Upkeep() or None")
        Constraints.of(constraint)
        self.coder = coder
        self.upkeep = upkeep
        self.constraint = constraint
        self.centre = bool(centre)
        self.forgetting = as_setting("forgetting", forgetting)
        self.tolerance = as_setting("tolerance", tolerance)

    def init(self, D: Data) -> AlternatingState:
        atoms = as_atoms("D", D)
        require_finite("D", atoms)
        constraints = self._constraints(atoms.shape[1:])
        return finished(_start(constraints, atoms), reading=atoms)

    def _constraints(self, support: Shape) -> Constraints:
        given = Constraints.of(self.constraint)
        return Constraints.of([OnSupport(part, support) if isinstance(part, RankOne) else part for part in given.projections], given.freezes)

    def check(self, state: AlternatingState, X: Any, mask: Any, labels: Any, name: str = "X") -> SlidingBatch:
        require_instance("state", state, AlternatingState, "learner.init(D)")
        if labels is not None:
            raise ValueError("labels were given, but Alternating learns without them")
        return checked_batch(name, X, mask, state.dictionary.shape[1:])

    def promote(self, state: AlternatingState, batch: SlidingBatch) -> AlternatingState:
        dictionary = state.dictionary.astype(working_dtype(state.dictionary, batch.signals))
        like = jax.eval_shape(_start, Constraints(), dictionary)
        return jax.tree.map(lambda leaf, target: leaf.astype(target.dtype), state, like)

    def advance(self, state: AlternatingState, batch: SlidingBatch, key: PRNGKeyArray) -> tuple[AlternatingState, Info]:
        geometry = batch.geometry
        constraints = self._constraints(geometry.support)
        frozen = constraints.frozen(len(state.dictionary))

        def project(atoms: Array, fallback: Array) -> Array:
            rows = (geometry.flatten(array, geometry.support) for array in (atoms, fallback))
            return geometry.arrange(constraints.unit_atoms(*rows), geometry.support)

        def project_unless_frozen(atoms: Array, fallback: Array) -> Array:
            return jnp.where(over_positions(frozen, atoms), fallback, project(atoms, fallback))

        dictionary = allowed_atoms(constraints, state.dictionary.reshape(len(frozen), -1))
        old = geometry.arrange(dictionary, geometry.support)
        support = old.shape[2:]
        coded = self._code(dictionary, batch, state.log_peak)
        gram, products = batch.shards.sum(statistics(coded.values, coded.residuals, support))
        hessian = Hessian(gram)
        energies = hessian.own_energies(old)
        worth = energies + coded.penalties

        # The past
        scale = coded.screened.scale
        is_whole = jnp.asarray(batch.portion is not None and batch.portion >= 1)
        coefficients = state.coefficients + coded.nonzeros
        kept = (1 - divide_or_zero(coded.nonzeros, coefficients)) ** (1 + self.forgetting.astype(scale.dtype))
        past = jnp.where(is_whole, 0, jnp.minimum(state.weights / scale, 1e15) ** 2)
        limit = _MAX_SURGE * (1 - kept) * past.sum()
        surge = jnp.where(limit > 0, jnp.maximum(divide_or_zero(worth.sum(), limit), 1), 1)
        inertia = lax.stop_gradient(past * kept * surge)

        neg_gradient = resized(products, support, [-margin for margin in margins(support)])
        atoms = update_atoms(old, hessian, neg_gradient, energies, inertia, project_unless_frozen)
        atoms = project_unless_frozen(old + times(atoms - old, jnp.where(is_whole, RELAX, 1.0)), old)
        weights = worth + inertia
        if self.centre:
            wider = times(resized(old, products.shape[2:], margins(support)), over_positions(energies + inertia, old))
            wider = times(wider + products, over_positions(divide_or_zero(1.0, weights), old))
            atoms = project_unless_frozen(jnp.where(over_positions(worth > 0, old), centred(atoms, wider), atoms), atoms)

        ages = state.ages + coded.nonzeros
        replaced = jnp.zeros_like(ages, bool)
        if self.upkeep is not None:
            tried = is_whole | (ages >= _TRIAL * len(ages)) | (coefficients == 0)
            allowed = own_positions(batch.used, coded.values.shape[2:])
            fit = Fit(coded.residuals, allowed, coded.l1, not self.coder.positive, frozen, batch.shards)
            atoms, replaced = replace_atoms(self.upkeep, atoms, weights, tried & ~frozen, fit, project, key)

        dictionary = geometry.flatten(atoms, geometry.support).reshape(state.dictionary.shape)
        state = dataclasses.replace(
            state,
            dictionary=jnp.where(over_positions(frozen, dictionary), state.dictionary, dictionary),
            weights=jnp.where(replaced, 0, sqrt_or_zero(weights / surge) * scale),
            ages=jnp.where(replaced, 0, ages),
            coefficients=coefficients,
            log_peak=coded.screened.log_peak,
        )
        return state, AlternatingInfo(*coded.figures, replaced=replaced.sum(dtype=jnp.int32))

    def _code(self, dictionary: Array, batch: SlidingBatch, log_peak: Array) -> _Coded:
        geometry, coder = batch.geometry, self.coder
        real = dictionary.real.dtype
        l1 = l2 = jnp.zeros((), real)
        if isinstance(coder, Lasso):
            l1, l2 = coder.l1.astype(real), coder.l2.astype(real)
        screened = screen(batch, dictionary.dtype, log_peak, l1.max())
        l1 = jnp.minimum(l1 / screened.scale, jnp.finfo(real).max)
        if isinstance(coder, Lasso):
            coder = eqx.tree_at(lambda lasso: (lasso.l1, lasso.tolerance), coder, (l1, self.tolerance))
        codes = encode_locally(Sliding(coder, geometry, batch.used), dictionary, screened.signals, screened.mask)

        values = codes.values.reshape(len(codes.values), len(dictionary), *geometry.along_sliding(geometry.positions))
        signals, mask = (geometry.arrange(rows, geometry.size) for rows in screened[:2])
        residuals = zero_missing(signals - synthesise(values, geometry.arrange(dictionary, geometry.support)), mask)
        axes = (0, *range(2, values.ndim))
        sums = jnp.abs(values).sum(axes), (values != 0).sum(dtype=real), abs_squared(values).sum()
        sizes, nonzeros, squares = batch.shards.sum(sums)
        error, energy = batch.shards.sum((abs_squared(residuals).sum(), abs_squared(signals).sum()))
        penalties = l1 * sizes
        loss = (error / 2 + penalties.sum() + l2 * squares / 2) * screened.scale * screened.scale
        figures = (
            divide_or_zero(loss, screened.count),
            sqrt_or_zero(divide_or_zero(error, energy)),
            divide_or_zero(nonzeros, screened.count),
            screened.skipped.astype(jnp.int32),
        )
        return _Coded(screened, values, residuals, l1.min(), penalties, nonzeros, figures)

    def evaluate(self, state: AlternatingState, batch: SlidingBatch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        dictionary = state.dictionary.reshape(len(state.dictionary), -1)
        return self._code(dictionary, batch, jnp.full_like(state.log_peak, jnp.nan)).figures[:2]

    def empty_history(self) -> Info:
        figures = super().empty_history()
        return AlternatingInfo(**vars(figures), replaced=figures.skipped)


@jax.jit
def _start(constraints: Constraints, atoms: Array) -> AlternatingState:
    dictionary = allowed_atoms(constraints, atoms.astype(working_dtype(atoms)).reshape(len(atoms), -1))
    zeros = jnp.zeros(len(atoms), dictionary.real.dtype)
    return AlternatingState(dictionary.reshape(atoms.shape), zeros, zeros, zeros[0], zeros[0] + jnp.nan)
