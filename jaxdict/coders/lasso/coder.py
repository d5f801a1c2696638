"""The lasso, and its forms for groups of atoms and sets of signals."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ..._core.checks import Data, as_count, as_setting, as_weights, is_visible
from ..._core.codes import Codes
from ..._core.linalg import matmul
from ..._runtime.dispatch import by_platform
from ..._runtime.fields import field
from ...native import calls
from ..base import Coder, require_real_if_positive
from ..driver import Inputs, Kernel, TangentRule
from ..least_squares.refinement import Options
from ..problem import Problem
from .penalty import Penalty
from .solver import lasso_bytes_per_signal, solve_lasso
from .tangent import penalised_tangent


class PenalisedCoder(Coder):
    """Minimises `½|x − zD|² + Σ_groups l1 |z_group| + ½ l2 |z|²`. Subclasses say what the groups are."""

    takes_start: ClassVar[bool] = True
    l1: Float[Array, "..."] = field(non_negative=True, per_signal=True)
    l2: Float[Array, ""] = field(non_negative=True)
    positive: bool = field(static=True)
    tolerance: Float[Array, ""] = field(non_negative=True)
    max_steps: int = field(static=True)

    def __init__(
        self,
        l1: Data,
        l2: ArrayLike = 0.0,
        positive: bool = False,
        *,
        tolerance: ArrayLike = 1e-6,
        max_steps: int = 50_000,
    ) -> None:
        self.l1 = as_weights("l1", l1)
        self.l2 = as_setting("l2", l2)
        self.positive = bool(positive)
        self.tolerance = as_setting("tolerance", tolerance)
        self.max_steps = as_count("max_steps", max_steps)

    def _penalty(self, like: Array) -> Penalty:
        """In the caller's units, and the precision of `like`."""
        l1, l2 = (jnp.atleast_2d(setting).astype(like.real.dtype) for setting in (self.l1, self.l2))
        return Penalty(l1, l2, self.positive)

    def solve_problem(self, problem: Problem) -> Codes:
        penalty = self._penalty(problem.signals)
        if penalty.group_sums is not None:  # The atoms of a group must be scaled alike.
            peak = jnp.maximum(problem.norms.max(), jnp.finfo(problem.norms.dtype).tiny)
            problem = problem.with_norms(peak * penalty.group_norms(problem.norms[None] / peak)[0])
        options = Options(self.tolerance.astype(problem.scale.dtype), self.max_steps, self.positive)
        values, optimal = solve_lasso(problem, penalty.for_problem(problem), options)
        return problem.codes(values, None, optimal)

    def tangent_rule(self) -> TangentRule:
        return _tangent

    def bytes_per_signal(self, dictionary: Array) -> int:
        # Four times what FISTA holds. A chunk lasts as long as its slowest signal, so small ones are quicker.
        return 64 * dictionary.dtype.itemsize * len(dictionary)

    def check_dictionary(self, dictionary: Array) -> None:
        require_real_if_positive(self.positive, dictionary)
        if self.l1.shape[-1:] not in ((), (1,), (len(dictionary),)):
            raise ValueError(
                f"l1 must be one number, or have one for each of {len(dictionary)} atoms along its last axis, "
                f"got shape {self.l1.shape}; for one number for each signal, pass l1[..., None]"
            )

    def penalty(self, codes: Codes) -> Float[Array, " n"]:
        values = codes.dense()
        rows = values.reshape(-1, codes.n_atoms)
        penalty = self._penalty(values)
        if self.l1.ndim > 1:
            penalty = penalty._replace(l1=jnp.broadcast_to(penalty.l1, values.shape).reshape(rows.shape))
        return (penalty.l1_terms(rows) + penalty.l2_terms(rows)).sum(1).reshape(codes.status.shape)

    def negligible_norm(self, codes: Codes, features: int) -> Float[Array, ""]:
        penalty = self._penalty(codes.values)
        return penalty.l1.min() / penalty.group_norms(jnp.ones_like(codes.values.real)).max()

    def shrinks_codes(self) -> bool:
        return True


def _tangent(codes: Codes, inputs: Inputs, tangents: Inputs) -> Array:
    penalty = inputs.coder._penalty(codes.values)
    d_penalty = tangents.coder._penalty(codes.values)
    return penalised_tangent(codes.values, penalty, d_penalty, inputs, tangents)


class Lasso(PenalisedCoder):
    """The lasso and the elastic net: `min ½|x − zD|² + Σ_k l1_k |z_k| + ½ l2 |z|²`.

    Codes are full width, since the support has no bound.

    Args:
        l1: In the units of a correlation `x · d`. At or above the largest one, the code is zero. It is one number, one
            for each atom, or `(..., atoms)` with a row for each signal. 0 leaves an atom unpenalised.
        l2: In the units of an atom's squared norm. It spreads weight over similar atoms.
        positive: Keep coefficients non-negative. Real data only.
        tolerance: The status is `OK` when the duality gap is at most this times the objective,
            for data within rounding of the given ones.
        max_steps: After this many steps, the status is `NOT_CONVERGED`.

    Examples:
        >>> jd.encode(jd.Lasso([1.0, 1.0, 0.0]), np.eye(3), [2.0, -0.5, 0.5]).dense().tolist()
        [1.0, 0.0, 0.5]

    References:
        [Tibshirani 1996; Zou and Hastie 2005; Candès et al. 2008](references.md#coders).
    """

    if TYPE_CHECKING:  # Checkers would otherwise make up a dataclass constructor.
        __init__ = PenalisedCoder.__init__

    def cpu_kernel(self, dictionary: Array) -> Kernel | None:
        return Lasso._solve_in_kernel if calls.handles(dictionary) else None

    def _solve_in_kernel(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Codes:
        settings: dict[str, Any] = {
            "l1": self.l1,
            "l2": self.l2,
            "tolerance": self.tolerance,
            "max_steps": self.max_steps,
        }
        status, values = calls.lasso(dictionary, signals, mask, start, positive=self.positive, **settings)
        return Codes(values, None, status, len(dictionary))

    def bytes_per_signal(self, dictionary: Array) -> int:
        return lasso_bytes_per_signal(dictionary)


class GroupLasso(PenalisedCoder):
    """Uses or leaves whole groups of atoms: `min ½|x − zD|² + Σ_g l1_g |z_g|₂ + ½ l2 |z|²`.

    Args:
        l1: As for `Lasso`. If it has one for each atom, the atoms of a group must share theirs. Groups are not
            weighted by their size unless you do so here.
        groups: Each atom's group, by any label.
        l2: As for `Lasso`.
        positive: Likewise.
        tolerance: Likewise.
        max_steps: Likewise.

    Examples:
        >>> coder = jd.GroupLasso(2.5, groups=[0, 0, 1])
        >>> np.allclose(jd.encode(coder, np.eye(3), [3, 4, 2]).dense(), [1.5, 2, 0], atol=1e-3)
        True

    References:
        [Yuan and Lin 2006](references.md#coders).
    """

    groups: tuple[int, ...] = field(static=True)

    def __init__(
        self,
        l1: Data,
        groups: Sequence[Hashable] | np.ndarray,
        l2: ArrayLike = 0.0,
        positive: bool = False,
        *,
        tolerance: ArrayLike = 1e-6,
        max_steps: int = 50_000,
    ) -> None:
        super().__init__(l1, l2, positive, tolerance=tolerance, max_steps=max_steps)
        labels = np.asarray(groups)
        if labels.ndim != 1:
            raise ValueError(f"groups must hold one label for each atom, got shape {labels.shape}")
        _, leaders, numbers = np.unique(labels, return_index=True, return_inverse=True)
        self.groups = tuple(numbers.tolist())
        if self.l1.shape[-1:] == labels.shape and is_visible(self.l1):
            weights = np.asarray(self.l1)
            if not np.allclose(weights, weights[..., leaders[numbers]], rtol=1e-5, atol=0):
                raise ValueError("l1 must be the same for all the atoms of a group")

    def _group_sums(self, entries: Array) -> Array:
        groups = np.array(self.groups)

        def add_up(on_cpu: bool) -> Array:
            if on_cpu:
                return jnp.zeros_like(entries).at[..., groups].add(entries)[..., groups]
            members = jax.nn.one_hot(groups, groups.max() + 1, dtype=entries.dtype)
            return matmul(matmul(entries, members), members.T)

        return by_platform(add_up)

    def _penalty(self, like: Array) -> Penalty:
        penalty = super()._penalty(like)._replace(group_sums=self._group_sums)
        if penalty.l1.shape[-1] == 1:
            return penalty
        # Traced or trained weights may differ within a group.
        return penalty._replace(l1=self._group_sums(penalty.l1) / self._group_sums(jnp.ones_like(penalty.l1)))

    def check_dictionary(self, dictionary: Array) -> None:
        if len(self.groups) != len(dictionary):
            raise ValueError(f"groups must label all {len(dictionary)} atoms, got {len(self.groups)} labels")
        super().check_dictionary(dictionary)


class JointLasso(PenalisedCoder):
    """Makes a set of signals share their atoms: `min ½|X − ZD|² + Σ_k l1_k |Z[:, k]|₂ + ½ l2 |Z|²`.

    `X` is `(..., signals, features)`, and each matrix in it is one set. A learner's batch is one set.

    Args:
        l1: One number, or one for each atom.
        l2: As for `Lasso`.
        positive: Likewise.
        tolerance: Likewise.
        max_steps: Likewise.

    Examples:
        >>> codes = jd.encode(jd.JointLasso(2.5), np.eye(2), [[3, 1], [4, 1]])
        >>> np.allclose(codes.dense(), [[1.5, 0], [2, 0]], atol=1e-3)
        True

    References:
        [Malioutov et al. 2005](references.md#coders).
    """

    joint: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True
    if TYPE_CHECKING:
        __init__ = PenalisedCoder.__init__

    def __check_init__(self) -> None:
        if self.l1.ndim > 1:
            raise ValueError(f"l1 must be one number or one for each atom, since a set shares it, got {self.l1.shape}")

    def _penalty(self, like: Array) -> Penalty:
        return super()._penalty(like)._replace(group_sums=_column_sums, joint=True)


def _column_sums(entries: Array) -> Array:
    return jnp.broadcast_to(entries.sum(0, keepdims=True), entries.shape)
