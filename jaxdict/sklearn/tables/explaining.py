"""Divides a view's evidence for one class over another among its columns."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...classify.classifier import ClassifierState, class_errors_locally, own_means
from .model import ViewModel
from .rows import by_class
from .views import View

_REFERENCES = 8  # For each class.
_POINTS = 4  # On the line from each reference.


def reference_rows(rows: np.ndarray, labels: np.ndarray, n_classes: int, rng: np.random.RandomState) -> np.ndarray:
    """A few training rows of each class, `(classes, few, columns)`. Zeros stand in for a class that has none."""
    references = np.zeros((n_classes, _REFERENCES, rows.shape[1]), rows.dtype)
    for group in by_class(labels):
        references[labels[group[0]]] = rows[np.resize(rng.permutation(group), _REFERENCES)]
    return references


@jax.jit
def _integrated_gradients(model: ViewModel, weights: Array, references: Array, row: Array, pair: Array) -> Array:
    """Of the evidence for `pair[0]` over `pair[1]`, from rows of both to `row` (Sundararajan et al. 2017)."""
    features, fddl, state = model
    n_classes = len(state.class_counts)
    width = state.dictionary.shape[1]
    signs = jnp.where(state.class_counts[pair] > 0, jnp.array([-1, 1], row.dtype), 0)
    compared = pair
    if fddl.local:  # The other classes play no part.
        atoms = state.dictionary.reshape(n_classes, -1, width)[pair].reshape(-1, width)
        state = ClassifierState(atoms, own_means(state)[pair], state.class_counts[pair])
        compared = jnp.arange(2)

    def evidence(points: Array) -> Array:
        coordinates = features.coordinates(points)
        errors = class_errors_locally(fddl, state, features.signals(coordinates, width), None)[:, compared]
        distances = features.centroid_distances(coordinates, n_classes)[:, pair]
        return jnp.sum(signs[None] * (weights[0] * jnp.where(signs[None] != 0, errors, 0) + weights[1] * distances))

    starts = jnp.tile(references[pair].swapaxes(0, 1).reshape(-1, len(row)), (_POINTS, 1))
    shares = (jnp.arange(len(starts), dtype=row.dtype)[:, None] + 0.5) / len(starts)
    changes = row[None] - starts
    return (jax.grad(evidence)(starts + shares * changes) * changes).mean(0)


def column_parts(
    view: View, weights: np.ndarray, readings: np.ndarray, evidence: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """Parts that add up to each row's `evidence`, and are 0 for a missing reading or a constant column."""
    parts = np.zeros(readings.shape)
    if view.screen is None or not evidence.any():
        return parts
    positions = np.flatnonzero(evidence)
    rows = view.screen.completed(readings[positions], np.float32)
    with jax.enable_x64(False):
        shared = jax.device_put((view.model, weights, view.references))
        parts[positions] = [_integrated_gradients(*shared, *each) for each in zip(rows, pairs[positions], strict=True)]
    observed = ~np.isnan(readings)
    parts *= observed
    # The references' own evidence does not quite cancel, and the integral is coarse.
    sizes = np.abs(parts) + observed * (1e-12 * (view.screen.factors > 0) + 1e-24)
    return parts + (evidence - parts.sum(1))[:, None] * sizes / (sizes.sum(1, keepdims=True) + 1e-300)
