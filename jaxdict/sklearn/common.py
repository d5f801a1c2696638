"""Bridges scikit-learn's conventions and JAX's."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from sklearn.utils import check_random_state


def key_from(random_state: Any) -> PRNGKeyArray:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def unmasked(X: Any) -> Any:
    """A masked array, or a list of masked rows, with NaN at its hidden entries. scikit-learn would read them."""
    if isinstance(X, list | tuple) and any(map(np.ma.is_masked, X)):
        X = np.ma.stack(X)
    if not isinstance(X, np.ma.MaskedArray):
        return X
    return np.ma.filled(X if X.dtype.kind in "fc" else X.astype(float), np.nan)


def precision_of(X: np.ndarray) -> Any:
    """A context in which JAX keeps the precision of `X`, as scikit-learn's users expect. A TPU has no float64."""
    return jax.enable_x64(X.dtype == np.float64 and jax.default_backend() != "tpu")


def to_numpy(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)
