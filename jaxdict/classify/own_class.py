"""FDDL's objective when each signal may use only its own class's atoms. The classes then learn apart.

Nothing here has a column for each class, so time and memory follow the signals and the classes, not their product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.linalg import divide_or_zero, matmul, sqrt_or_zero, transposed_product, zero_missing
from .._runtime.chunks import chunk_entries
from .._runtime.host import namespace
from .._runtime.indexing import gather
from .._runtime.keys import random_words
from .._runtime.sharding import Shards, vary_like
from ..coders.encode import encode_locally
from ..coders.lasso import Lasso


def _sorted_by_class(labels: Int[Array, " n"], n_classes: int) -> tuple[Array, Array, Array]:
    """The signals' positions, class after class; where each class starts among them; and how many it has."""
    xp = namespace(labels)
    order = xp.argsort(labels, stable=True).astype(np.int32)
    bounds = xp.searchsorted(labels[order], xp.arange(n_classes + 1, dtype=np.int32)).astype(np.int32)
    return order, bounds[:-1], bounds[1:] - bounds[:-1]


def rows_or_zeros(table: Array, positions: Int[Array, "..."]) -> Array:
    """Zeros where the position is -1."""
    xp = namespace(table, positions)
    rows = table[positions] if xp is np else gather(table, positions.clip(0))
    return xp.where(positions[..., None] >= 0, rows, xp.zeros((), table.dtype))


def sampled_atoms(
    key: PRNGKeyArray, signals: Array, mask: Array | None, labels: Array, shape: tuple[int, int], shards: Shards
) -> tuple[Float[Array, "classes atoms features"], Int[Array, " classes"]]:
    """Each class's signals at even steps, at unit norm, and its count. Zero atoms pad a class that has too few.

    Learning hardly moves orthogonal atoms, such as principal directions, and those can represent any class.
    """
    xp = namespace(signals)
    n_classes, size = shape
    order, starts, counts = _sorted_by_class(labels, n_classes)
    totals = shards.sum(counts)[:, None]
    before = xp.zeros_like(counts)
    if shards.axes:
        is_earlier = jnp.arange(shards.count, dtype=jnp.int32)[:, None] < shards.index
        before = jnp.where(is_earlier, shards.stack(counts), 0).sum(0, dtype=jnp.int32)

    turns = xp.arange(size, dtype=np.int32)[None]
    strides, leftovers = xp.divmod(xp.maximum(totals, size), size)
    offsets = (random_words(key, 0, count=n_classes).T % strides.astype(np.uint32)).astype(np.int32)
    ranks = turns * strides + turns * leftovers // size + offsets - before[:, None]
    is_here = (ranks >= 0) & (ranks < counts[:, None])
    rows = xp.where(is_here, order[xp.where(is_here, starts[:, None] + ranks, 0)], -1)
    drawn = shards.sum(rows_or_zeros(signals, rows))
    if mask is not None:  # A missing entry starts at the mean of the class's other atoms.
        seen = shards.sum(rows_or_zeros(mask, rows).astype(signals.dtype))
        means = drawn.sum(1, keepdims=True) / xp.maximum(seen.sum(1, keepdims=True), 1)
        drawn = xp.where((seen == 0) & (turns < totals)[:, :, None], means, drawn)
    drawn = drawn / xp.maximum(xp.abs(drawn).max(2, keepdims=True), np.finfo(signals.dtype).tiny)
    return drawn / xp.maximum(xp.linalg.norm(drawn, axis=2, keepdims=True), 1), totals[:, 0]


class ClassBlocks(NamedTuple):
    """The signals of one shard, in blocks of one size that each hold a single class."""

    rows: Int[Array, "blocks size"]  # -1 in a spare place.
    owners: Int[Array, " blocks"]
    counts: Int[Array, " classes"]

    @staticmethod
    def of(labels: Int[Array, " n"], n_classes: int) -> "ClassBlocks":
        size = min(max(1 << (len(labels) // (4 * n_classes)).bit_length(), 8), chunk_entries() >> 12)
        order, starts, counts = _sorted_by_class(labels, n_classes)
        lengths = (counts + size - 1) // size
        ends = lengths.cumsum(dtype=jnp.int32)
        blocks = jnp.arange(len(labels) // size + n_classes, dtype=jnp.int32)
        owners = (blocks[:, None] >= ends[None, :-1]).sum(1, dtype=jnp.int32)
        ranks = (blocks - gather(ends - lengths, owners))[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
        is_filled = ranks < gather(counts, owners)[:, None]
        rows = gather(order, jnp.where(is_filled, gather(starts, owners)[:, None] + ranks, 0))
        return ClassBlocks(jnp.where(is_filled, rows, -1), owners, counts)

    def by_signal(self, in_blocks: Float[Array, "blocks size width"], count: int) -> Float[Array, "count width"]:
        """Zeros for a signal of no class."""
        numbers = jnp.arange(self.rows.size, dtype=jnp.int32)
        places = jnp.full_like(self.owners, -1, shape=count + 1).at[self.rows.ravel()].set(numbers)[:count]
        return rows_or_zeros(in_blocks.reshape(self.rows.size, -1), places)


class ClassSums(NamedTuple):
    """Sums over the signals of each class, with `R = X − ZDᶜ`."""

    gram: Float[Array, "classes atoms atoms"]  # ZᵀZ
    neg_gradient: Float[Array, "classes atoms features"]  # ZᵀR
    codes: Float[Array, "classes atoms"]
    squared_error: Float[Array, " classes"]


class OwnClassProblem(NamedTuple):
    """`½|X_c − Z_c D_c|² + l1 |Z|₁` and the Fisher term, which for such codes is

        ½ fisher ((1 + eta) |Z|² − Σ_c n_c (2 − n_c / n) |m_c|²)

    Its second part is concave, so it lies under its tangent at the last mean codes. With that in its place, each
    signal has an elastic net of its own, and solving them all cannot raise the objective.
    """

    atoms: Float[Array, "classes atoms features"]
    signals: Float[Array, "n features"]  # 0 where missing.
    mask: Array | None
    blocks: ClassBlocks
    counts: Float[Array, " classes"]  # Over all the shards.
    l1: Float[Array, ""]
    fisher: Float[Array, ""]
    eta: Float[Array, ""]

    @property
    def _mean_factors(self) -> Float[Array, "classes 1"]:
        return 2 - divide_or_zero(self.counts, self.counts.sum())[:, None]

    def minimise(self, last_means: Float[Array, "classes atoms"]) -> tuple[Float[Array, "n atoms"], ClassSums]:
        """The codes, and their sums over this shard."""
        n_classes, size, features = self.atoms.shape
        # As further features, `root * z` is fitted to `targets`. That gives both the ridge and the tangent.
        root = sqrt_or_zero((1 + self.eta) * self.fisher)
        targets = root / (1 + self.eta) * self._mean_factors * last_means
        ridge = root * jnp.eye(size, dtype=root.dtype)
        coder = vary_like(Lasso(self.l1), self.signals)

        def solve(rows: Array, owner: Array) -> tuple[Array, ClassSums]:
            atoms = self.atoms[owner]
            signals = rows_or_zeros(self.signals, rows)
            target = jnp.where(rows[:, None] >= 0, targets[owner][None], 0)
            observed = None if self.mask is None else rows_or_zeros(self.mask, rows)
            mask = None if observed is None else jnp.hstack([observed, jnp.ones_like(target, bool)])
            codes = encode_locally(coder, jnp.hstack([atoms, ridge]), jnp.hstack([signals, target]), mask).values
            residuals = zero_missing(signals - matmul(codes, atoms), observed)  # A missing entry is best at its fit.
            products = transposed_product(codes, codes), transposed_product(codes, residuals)
            return codes, ClassSums(*products, codes.sum(0), jnp.sum(residuals**2))

        shapes = (size, size), (size, features), (size,), ()
        no_sums = ClassSums(*(jnp.zeros_like(self.signals, shape=shape) for shape in shapes))
        no_codes = jnp.zeros_like(self.signals, shape=(self.blocks.rows.shape[1], size))

        def add_block(totals: ClassSums, block: tuple[Array, Array]) -> tuple[ClassSums, Array]:
            rows, owner = block
            codes, sums = lax.cond(rows[0] >= 0, solve, lambda *_: (no_codes, no_sums), rows, owner)

            def add(total: Array, part: Array) -> Array:
                return lax.dynamic_update_index_in_dim(total, total[owner] + part, owner, 0)

            return jax.tree.map(add, totals, sums), codes

        totals = jax.tree.map(lambda zeros: jnp.zeros_like(zeros, shape=(n_classes, *zeros.shape)), no_sums)
        totals, codes = lax.scan(add_block, totals, (self.blocks.rows, self.blocks.owners))
        return self.blocks.by_signal(codes, len(self.signals)), totals

    def fisher_term(self, sums: ClassSums) -> Float[Array, ""]:
        """From the sums over all the shards."""
        energy = jnp.where(jnp.eye(sums.gram.shape[1], dtype=bool)[None], sums.gram, 0).sum()
        in_means = (self._mean_factors * divide_or_zero(sums.codes**2, self.counts[:, None])).sum()
        return self.fisher * ((1 + self.eta) * energy - in_means) / 2
