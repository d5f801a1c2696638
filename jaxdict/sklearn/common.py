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
    """A context in which JAX keeps the precision of `X`, as scikit-learn's users expect."""
    return jax.enable_x64(X.dtype == np.float64)


def round_size(count: int) -> int:
    """A size to pad to, so that folds and other nearly equal data sets share their compiled code."""
    grain = max(128, 1 << max(count.bit_length() - 3, 0))
    return max(-(-count // grain), 1) * grain


def to_numpy(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)
