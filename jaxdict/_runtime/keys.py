"""Derives random keys and bits. Outside `jit` NumPy does it, since each of JAX's hashes compiles for 0.2 seconds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from .host import namespace, to_host

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def fold_in(key: PRNGKeyArray, number: int) -> PRNGKeyArray:
    return jax.random.wrap_key_data(_derived_words(key, number)[0], impl="threefry2x32")


def random_words(key: PRNGKeyArray, *path: Any, count: int) -> UInt32[Array, "n count"]:
    """Random bits, from the key with each number of `path` folded in. A vector of numbers gives a row for each."""
    words = _hash(_derived_words(key, *path)[:, None], np.arange(count)[None])
    return words[..., 0] ^ words[..., 1]


def mix_bits(words: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The finaliser of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ (words >> shift)) * jnp.uint32(factor)
    return words ^ (words >> 16)


def rough_uniform(key: PRNGKeyArray, stream: int, shape: tuple[int, ...], dtype: Any) -> Array:
    """Numbers strictly between 0 and 1, for a compiled heuristic. They compile far sooner than `jax.random`'s."""
    first, second = jax.random.key_data(key)[-2:]
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = mix_bits(mix_bits(counters + mix_bits(first + jnp.uint32(stream))) ^ mix_bits(second))
    return ((bits >> 9).astype(dtype) + 0.5) / 2**23


def _derived_words(key: PRNGKeyArray, *path: Any) -> UInt32[Array, "n 2"]:
    words = to_host(jax.random.key_data(key))[None, -2:]  # Some kinds of key have four words.
    for numbers in path:
        words = _hash(words, namespace(numbers).atleast_1d(numbers))
    return words


def _hash(words: Any, numbers: Any) -> Any:
    """`jax.random.fold_in` on the words of its default keys. That is Threefry-2x32 (Salmon et al. 2011)."""
    if namespace(words, numbers) is jnp:
        keys, numbers = jnp.broadcast_arrays(jax.random.wrap_key_data(words, impl="threefry2x32"), numbers)
        return jax.random.key_data(jax.vmap(jax.random.fold_in)(keys.ravel(), numbers.ravel())).reshape(*keys.shape, 2)
    schedule = words[..., 0], words[..., 1], words[..., 0] ^ words[..., 1] ^ np.uint32(0x1BD11BDA)
    left = schedule[0]
    right = schedule[1] + numbers.astype(np.uint32)
    for stage in range(1, 6):
        for bits in _ROTATIONS[(stage - 1) % 2]:
            left = left + right
            right = (right << bits | right >> (32 - bits)) ^ left
        left = left + schedule[stage % 3]
        right = right + schedule[(stage + 1) % 3] + np.uint32(stage)
    return np.stack([left, right], axis=-1)
