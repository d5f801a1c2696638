"""K-SVD."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core.codes import at_slots
from .._core.linalg import (
    abs_squared,
    adjoint,
    divide_or_zero,
    epsilon,
    matmul,
    normalise_or,
    square_repeatedly,
    squared_norm,
    times,
    transposed_product,
    zero_missing,
)
from .._runtime.chunks import anywhere
from .._runtime.dispatch import accelerated
from .._runtime.indexing import gather
from .._runtime.memory import require_indexable
from .._runtime.sharding import Shards
from ..native import calls
from .base import CodedBatch, UpdateRule
from .constraints import Constraints

# Under a mask, holds back the entries of an atom that its signals hardly observe.
_DAMPING = 1e-3


class KSVD(UpdateRule):
    """K-SVD: fits one atom at a time, along with its coefficients.

    For each atom, it takes the residual of the signals that use it, with that atom's part added back, and fits it by
    rank one: `(z_k, d_k) ← argmin |E_k − z_k d_k|²`, where `E_k = X − Σ_{j≠k} z_j d_j`. On a CPU, the cost
    follows the number of non-zeros in the codes.

    Args:
        exact: Use the leading singular pair of `E_k`, not one power step toward it. It is slower and seldom learns
            better. Under a mask or a constraint, where there is no such pair, it alternates the two fits until they
            settle.
        refit: Whether the coefficients `z_k` are fitted again by least squares, as in the papers. By default they are,
            unless the coder shrinks them on purpose: the lassos, `BasisPursuit`, `Simplex`, and `SparseBayes` with no
            `sparsity`. Refitting undoes that shrinkage, and leads the atoms astray. Without it, a power step leaves
            `z_k` as it is, and `exact` fits it under the ridge that gives each coefficient its present shrinkage.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.KSVD(), upkeep=None)
        >>> state, _ = learner.step(learner.init([[1, 0]]), [[3, 4]] * 20, key=jax.random.key(0))
        >>> np.allclose(state.dictionary, [[0.6, 0.8]])
        True

    References:
        [Aharon et al. 2006; Rubinstein et al. 2008; Zhou and Li 2016](references.md#learning).
    """

    distributed: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True
    exact: bool = eqx.field(static=True, default=False)
    refit: bool | None = eqx.field(static=True, default=None)

    def update(self, memory: None, dictionary: Array, batch: CodedBatch) -> tuple[None, Array]:
        values = batch.codes.values
        indices = batch.codes.indices
        require_indexable("the codes of a K-SVD step", values.shape, "pass a batch_size, or use BlockDescent")
        if indices is None:
            indices = jnp.broadcast_to(jnp.arange(len(dictionary), dtype=jnp.int32), values.shape)
        refit = not batch.shrunk if self.refit is None else bool(self.refit)
        ridges = _implied_ridges(dictionary, batch) if self.exact and not refit else None
        sweep = _Sweep(
            dictionary, batch.residuals, indices, values, batch.mask, batch.inertia, batch.constraint, ridges
        )

        options = _Options(self.exact, refit or self.exact, batch.codes.indices is None, batch.shards)
        kernel = None
        if calls.handles(dictionary) and batch.constraint.suits_kernels and not (self.exact or batch.shards.axes):
            kernel = functools.partial(_sweep_in_kernel, options)
        traceable = functools.partial(_dense_sweep, options)
        return None, accelerated(functools.partial(_sweep_in_jax, options), kernel, traceable)(sweep)


def _implied_ridges(dictionary: Array, batch: CodedBatch) -> Float[Array, "n slots"]:
    """The l2 penalty under which each coefficient is the best fit. For the lasso, that majorises its l1 penalty."""
    correlations = at_slots(matmul(batch.residuals, adjoint(dictionary)), batch.codes.indices)
    return jnp.clip(divide_or_zero(correlations, batch.codes.values).real, 0, 1 / epsilon(dictionary))


class _Options(NamedTuple):
    exact: bool
    refit: bool  # The coefficients move, with or without a ridge.
    dense_codes: bool
    shards: Shards


class _Sweep(NamedTuple):
    dictionary: Inexact[Array, "atoms features"]
    residuals: Inexact[Array, "n features"]
    indices: Int[Array, "n slots"]
    values: Inexact[Array, "n slots"]
    mask: Bool[Array, "n features"] | None
    inertia: Float[Array, " atoms"]
    constraint: Constraints
    ridges: Float[Array, "n slots"] | None


def _sweep_in_kernel(options: _Options, sweep: _Sweep) -> Array:
    positive = bool(sweep.constraint.projections)
    return calls.ksvd_sweep(*sweep[:6], damping=_DAMPING, refit=options.refit, positive=positive)


class _RestrictedError(NamedTuple):
    """Some rows of `E_k`: those of signals that use atom `k`. Rows that only pad them are zero."""

    values: Inexact[Array, "n 1"]
    targets: Inexact[Array, "n features"]  # Their residuals, with the atom's part added back.
    observed: Bool[Array, "n features"] | None
    ridges: Float[Array, " n"] | int

    @staticmethod
    def of(
        values: Array, residuals: Array, observed: Array | None, ridges: Array | None, atom: Array
    ) -> "_RestrictedError":
        users = _RestrictedError(values, residuals, observed, 0 if ridges is None else ridges)
        return users._replace(targets=residuals + values * users.masked_atom(atom))

    def residuals(self, atom: Array, refit: bool) -> Array:
        return self.targets - (self.refitted(atom) if refit else self).values * self.masked_atom(atom)

    def masked_atom(self, atom: Array) -> Array:
        return zero_missing(atom[None], self.observed)

    def refitted(self, atom: Array) -> "_RestrictedError":
        products = (self.targets * atom.conj()[None]).sum(1)
        return self._replace(
            values=divide_or_zero(products, squared_norm(self.masked_atom(atom)) + self.ridges)[:, None]
        )

    def covariance(self) -> Inexact[Array, "features features"]:
        """`Eᴴ E`, with each signal counting for less the more its coefficient is shrunk."""
        weights = 1 / (jnp.ones_like(self.values[:, 0].real) + self.ridges)
        return transposed_product(self.targets, times(self.targets, weights[:, None]))

    def moments(self) -> tuple[Array, Array, Array]:
        """`zᴴ E`, the sum of `|z|²` at each observed feature, and that sum over all the signals."""
        squares = abs_squared(self.values)
        weights = zero_missing(squares, self.observed)
        return (self.values.conj() * self.targets).sum(0), weights.sum(0), squares.sum()


_Total = Callable[[Callable[[_RestrictedError], Any]], Any]


def _fit_atom(old: Array, inertia: Array, total: _Total, sweep: _Sweep, exact: bool, on_cpu: bool) -> Array:
    """The new atom. `total(f)` sums `f` over all the signals that use it."""
    masked = sweep.mask is not None

    def power_step(atom: Array, products: Array, weights: Array, energy: Array) -> Array:
        products = products + times(old, inertia)
        damping = _DAMPING * energy
        if masked:
            products = divide_or_zero(products + times(atom, damping), weights + damping + inertia)
        return sweep.constraint.unit_atoms(products, atom)

    if exact and not masked and not sweep.constraint.projections:
        # A high power of the covariance projects on its leading direction, and unlike `eigh` it has
        # derivatives when the other eigenvalues repeat.
        covariance = total(_RestrictedError.covariance)
        covariance += times(jnp.outer(old.conj(), old), inertia)
        projector = square_repeatedly(covariance, 20 if epsilon(old) > 1e-10 else 32)[0]
        leading = projector[projector.diagonal().real.argmax()]
        overlap = (leading.conj() * old).sum()
        return normalise_or(leading * jnp.where(overlap == 0, 1, overlap), old)

    fitted = power_step(old, *total(_RestrictedError.moments))
    if not exact:
        return fitted

    def alternate(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        before, atom = pair
        moving = squared_norm(atom - before) > epsilon(atom)

        def refit() -> tuple[Array, Array]:
            return atom, power_step(atom, *total(lambda users: users.refitted(atom).moments()))

        if on_cpu:
            return lax.cond(anywhere(moving), refit, lambda: pair)
        return jax.tree.map(functools.partial(jnp.where, moving), refit(), pair)

    return lax.fori_loop(0, 50, alternate, (old, fitted))[1]


def _sweep_in_jax(options: _Options, sweep: _Sweep, on_cpu: bool) -> Array:
    return _sparse_sweep(options, sweep) if on_cpu else _dense_sweep(options, sweep, on_cpu)


def _dense_sweep(options: _Options, sweep: _Sweep, on_cpu: bool) -> Array:
    """Visits every signal for every atom, in loops of fixed lengths.

    Autodiff needs those, and so does a GPU, which would wait for the host at each test of a loop that follows the data.
    """
    dictionary, residuals, indices, values, mask, inertia, _, ridges = sweep

    def column(slots: Array, atom: Array) -> Array:
        """That of the dense matrix, which is never formed."""
        if options.dense_codes:
            return lax.dynamic_index_in_dim(slots, atom, 1, keepdims=False)
        return jnp.where((indices == atom) & (values != 0), slots, 0).sum(1)

    @jax.checkpoint
    def update_atom(residuals: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        atom, inertia, number = row
        coefficients = column(values, number)[:, None]
        used = coefficients != 0
        own_ridges = None if ridges is None else column(ridges, number)
        users = _RestrictedError.of(
            jnp.where(used, coefficients, 0), jnp.where(used, residuals, 0), mask, own_ridges, atom
        )
        fitted = _fit_atom(
            atom, inertia, lambda function: options.shards.sum(function(users)), sweep, options.exact, on_cpu
        )
        return jnp.where(used, users.residuals(fitted, options.refit), residuals), fitted

    return lax.scan(update_atom, residuals, (dictionary, inertia, jnp.arange(len(dictionary), dtype=jnp.int32)))[1]


def _sparse_sweep(options: _Options, sweep: _Sweep) -> Array:
    """Sorts the non-zeros by atom, then visits each atom's run of them, a block at a time."""
    dictionary, residuals, indices, values, mask, inertia, _, ridges = sweep
    n_atoms = len(dictionary)
    count, slots = values.shape
    block = min(max(count * slots // n_atoms // 2, 16), 256, count)
    atom_of, order = lax.sort_key_val(
        jnp.where(values != 0, indices, n_atoms).ravel(),
        jnp.arange(values.size, dtype=jnp.int32),
        is_stable=False,
    )
    starts = jnp.searchsorted(atom_of, jnp.arange(n_atoms + 1, dtype=jnp.int32))
    order = jnp.pad(order, (0, block))

    def update_atom(residuals: Array, run: tuple[Array, ...]) -> tuple[Array, Array]:
        atom, inertia, start, end = run

        def read(number: Array | int, residuals: Array) -> tuple[Array, _RestrictedError]:
            entries = lax.dynamic_slice_in_dim(order, start + number * block, block)
            inside = (start + number * block + jnp.arange(block, dtype=jnp.int32) < end)[:, None]
            rows = entries // slots
            coefficients = times(gather(values.ravel(), entries)[:, None], inside)
            block_residuals = times(gather(residuals, rows), inside)
            observed = None if mask is None else gather(mask, rows)
            block_ridges = None if ridges is None else gather(ridges.ravel(), entries)
            users = _RestrictedError.of(coefficients, block_residuals, observed, block_ridges, atom)
            return jnp.where(inside[:, 0], rows, count), users

        def over_blocks(visit: Callable[[Array, Any], Any], carry: Any) -> Any:
            # Under `vmap`, a loop of one length for all saves copying the residuals at every turn.
            def going(state: tuple[Array, Any]) -> Array:
                return anywhere(start + state[0] * block < end)

            return lax.while_loop(going, lambda state: (state[0] + 1, visit(*state)), (jnp.int32(0), carry))[1]

        def total(function: Callable[[_RestrictedError], Any]) -> Any:
            def add(number: Array, sums: Any) -> Any:
                return jax.tree.map(jnp.add, sums, function(read(number, residuals)[1]))

            return options.shards.sum(over_blocks(add, jax.tree.map(jnp.zeros_like, function(read(0, residuals)[1]))))

        fitted = _fit_atom(atom, inertia, total, sweep, options.exact, on_cpu=True)

        def apply(number: Array, residuals: Array) -> Array:
            rows, users = read(number, residuals)
            return residuals.at[rows].set(users.residuals(fitted, options.refit), mode="drop")

        return over_blocks(apply, residuals), fitted

    return lax.scan(update_atom, residuals, (dictionary, inertia, starts[:-1], starts[1:]))[1]
