"""Reduces several vectors in one pass.

On a CPU, XLA makes up to four kernels of each separate reduction, and a learner's first step is mostly spent on
compiling such kernels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .sharding import Shards


def sums(shards: Shards, *amounts: Float[Array, " n"]) -> tuple[Array, ...]:
    """Each vector's sum over all the shards. Flags count as 1, in the type of the first vector."""
    stacked = jnp.stack([vector.astype(amounts[0].dtype) for vector in amounts])
    return tuple(shards.sum(stacked.sum(1)))


def counts(shards: Shards, *flags: Bool[Array, " n"]) -> tuple[Array, ...]:
    """How many of each vector's flags are set."""
    ones = tuple(vector.astype(jnp.int32) for vector in flags)
    return shards.sum(_reduce_together(jnp.add, 0, ones))


def maxima(shards: Shards, *sizes: Float[Array, " n"]) -> tuple[Array, ...]:
    """Each vector's largest entry, as a constant under differentiation."""
    return tuple(map(shards.max, _reduce_together(jnp.maximum, -np.inf, lax.stop_gradient(sizes))))


def _reduce_together(combine: Callable, identity: float, vectors: tuple[Array, ...]) -> tuple[Array, ...]:
    """It takes the entries in order, so it is not for sums that round."""
    starts = tuple(np.asarray(identity, vector.dtype) for vector in vectors)
    return lax.reduce(vectors, starts, lambda left, right: jax.tree.map(combine, left, right), (0,))
