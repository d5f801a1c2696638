"""Divides the evidence for one class over another among a row's views and columns."""

from typing import Any, NamedTuple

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


class Explanation(NamedTuple):
    """Why each row got its label. In every row, `log_odds` is `prior` plus the sum of `views`, or of `columns`.

    For a pandas frame, these are series and frames with its index. Otherwise they are arrays.

    Attributes:
        label: What `predict` gives.
        rival: The class that it is compared with.
        log_odds: Of `label` over `rival`.
        prior: The part that comes from the classes' frequencies and weights.
        views: Each view's part, `(samples, views)`. It is exact, and 0 for an absent view.
        columns: Each column's share of its view's part, `(samples, columns)`, view after view. It is 0 for a missing
            or wild reading, and negative for one that speaks for the rival.
        wild: True for each reading that was taken for missing.

    Examples:
        >>> X, y = [[1, 20], [2, 21], [8, 50], [9, 48]], ["low", "low", "high", "high"]
        >>> why = jd.sklearn.FDDLClassifier(random_state=0).fit(X, y).explain([[8, -9999]])
        >>> why.label.tolist(), why.wild.tolist()
        (['high'], [[False, True]])
    """

    label: Any
    rival: Any
    log_odds: Any
    prior: Any
    views: Any
    columns: Any
    wild: Any


def reference_rows(rows: np.ndarray, labels: np.ndarray, n_classes: int, rng: np.random.RandomState) -> np.ndarray:
    """A few training rows of each class, `(classes, few, columns)`. Zeros stand in for a class that has none."""
    references = np.zeros((n_classes, _REFERENCES, rows.shape[1]), rows.dtype)
    for group in by_class(labels):
        references[labels[group[0]]] = rows[np.resize(rng.permutation(group), _REFERENCES)]
    return references


@jax.jit
def _integrated_gradients(model: ViewModel, weights: Array, references: Array, row: Array, pair: Array) -> Array:
    """Of the evidence for `pair[0]` over `pair[1]`, from rows of both to `row` (Sundararajan et al. 2017)."""
    features, fddl = model.features, model.fddl
    state: ClassifierState = model.state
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
    parts = (jax.grad(evidence)(starts + shares * changes) * changes).mean(0)
    if model.partner is not None:
        parts += _integrated_gradients(model.partner, jnp.array([weights[2], 0]), references, row, pair)
    return parts


def _column_parts(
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


def explain(
    views: list[View],
    weights: np.ndarray,
    classes: np.ndarray,
    rival: int | None,
    readings: list[np.ndarray],
    errors: np.ndarray,
    scores: np.ndarray,
) -> Explanation:
    """For rows whose weighted `errors`, `(views, rows, classes)`, gave these `scores`."""
    pairs = np.argsort(-scores, axis=1, kind="stable")[:, :2]
    if rival is not None:
        pairs[pairs[:, 0] != rival, 1] = rival
    rows = np.arange(len(pairs))
    log_odds = scores[rows, pairs[:, 0]] - scores[rows, pairs[:, 1]]
    by_view = errors[:, rows, pairs[:, 1]] - errors[:, rows, pairs[:, 0]]
    believable = [view.believable(part) for view, part in zip(views, readings, strict=True)]
    by_column = [_column_parts(*each, pairs) for each in zip(views, weights, believable, by_view, strict=True)]
    wild = np.isnan(np.hstack(believable)) & ~np.isnan(np.hstack(readings))
    labels, rivals = classes[pairs.T]
    return Explanation(labels, rivals, log_odds, log_odds - by_view.sum(0), by_view.T, np.hstack(by_column), wild)


def labelled_like(frame: Any, explanation: Explanation, view_names: list[Any], column_names: Any) -> Explanation:
    """In pandas's series and frames, with the index of `frame`."""
    *singles, views, columns, wild = explanation
    series = type(frame)(dict(zip(Explanation._fields, singles, strict=False)), frame.index)
    tables = (views, view_names), (columns, column_names), (wild, column_names)
    return Explanation(*(series[name] for name in series), *(type(frame)(v, frame.index, names) for v, names in tables))
