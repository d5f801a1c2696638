"""Reads a coder's fields as `field` declares them."""

import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._runtime.fields import NON_NEGATIVE, PER_SIGNAL, declared
from .._runtime.host import namespace, to_host

Settings = TypeVar("Settings")


def split_settings(coder: Any) -> tuple[Any, Any]:
    """The coder's settings that have a row for each signal, and the rest. `eqx.combine` joins them again."""
    has_rows = jax.tree.map(lambda marked, leaf: marked and np.ndim(leaf) > 1, declared(coder, PER_SIGNAL), coder)
    return eqx.partition(coder, has_rows)


def broadcast_settings(per_signal: Settings, leading: tuple[int, ...], signals_name: str = "X") -> Settings:
    """Gives each of those settings the signals' `leading` axes."""

    def broadcast(path: Any, leaf: Array) -> Array:
        sizes = zip(leaf.shape[-2::-1], leading[::-1], strict=False)
        if leaf.ndim - 1 > len(leading) or any(own not in (1, theirs) for own, theirs in sizes):
            raise ValueError(
                f"{jax.tree_util.keystr(path, simple=True, separator='.')} must have a row for each signal of "
                f"{signals_name}, shape {(*leading, leaf.shape[-1])}, or broadcast to that, got {leaf.shape}"
            )
        return namespace(leaf).broadcast_to(leaf, (*leading, leaf.shape[-1]))

    return jax.tree.map_with_path(broadcast, to_host(per_signal))


def settings_are_valid(coder: Any) -> Bool[Array, " #n"]:
    """For all the signals, or for each if some settings have a row for each."""
    per_signal, shared = split_settings(eqx.filter(coder, declared(coder, NON_NEGATIVE)))
    valid = [jnp.all(jnp.isfinite(leaf) & (leaf >= 0))[None] for leaf in jax.tree.leaves(shared)]
    valid += [jnp.all(jnp.isfinite(leaf) & (leaf >= 0), axis=1) for leaf in jax.tree.leaves(per_signal)]
    return functools.reduce(jnp.logical_and, valid, jnp.ones(1, bool))


def with_absolute_settings(coder: Settings) -> Settings:
    """The coder, with the absolute value of each setting that has to be non-negative."""
    return jax.tree.map(lambda marked, leaf: jnp.abs(leaf) if marked else leaf, declared(coder, NON_NEGATIVE), coder)
