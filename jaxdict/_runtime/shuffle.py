"""A random permutation that is read a few positions at a time, with nothing stored or sorted.

`jax.random.permutation` sorts all the rows, which takes far longer than a step on a minibatch: see docs/performance.md.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from .host import namespace
from .keys import random_words


def round_keys(key: PRNGKeyArray, *path: Any) -> UInt32[Array, "n 6"]:
    """What picks a permutation, for each of `random_words`'s rows."""
    return random_words(key, *path, count=6)


def shuffled(
    keys: UInt32[Array, "#n 6"], positions: Int[Array, " n"], count: int, variants: Array | int = 0
) -> Int[Array, " n"]:
    """The entries at `positions` of a random permutation of `range(count)`; one for each of `keys` and `variants`.

    A Feistel network permutes a range of 4ᵏ numbers. Applying it again to the results that fall
    past `count` gives a permutation of the rest.
    """
    xp = namespace(keys, positions)
    half_bits = max(((count - 1).bit_length() + 1) // 2, 2)
    salts = xp.broadcast_to(xp.asarray(variants).astype(np.uint32), positions.shape) * np.uint32(0xC2B2AE3D)

    def permute(numbers: Array, keys: Array, salts: Array) -> Array:
        left = numbers >> half_bits
        right = numbers & np.uint32((1 << half_bits) - 1)
        for key in keys.T:
            mixed = ((right ^ key) + salts) * np.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
            left, right = right, left ^ (mixed >> (32 - half_bits))
        return left << half_bits | right

    def walk(numbers: Array) -> Array:
        return jnp.where(numbers >= count, permute(numbers, keys, salts), numbers)

    numbers = permute(positions.astype(np.uint32), keys, salts)
    if xp is jnp:
        return lax.while_loop(lambda numbers: (numbers >= count).any(), walk, numbers).astype(jnp.int32)
    outside = np.flatnonzero(numbers >= count)
    while len(outside):
        numbers[outside] = permute(numbers[outside], keys[outside] if len(keys) > 1 else keys, salts[outside])
        outside = outside[numbers[outside] >= count]
    return numbers.astype(np.int32)
