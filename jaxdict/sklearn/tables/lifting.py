"""Lifts rows to kernel features, and whitens those by the scatter within classes."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from ..._core.linalg import matmul
from ..._runtime.host import namespace
from .rows import by_class, class_means, even_shares

_ROWS_PER_LANDMARK = 8  # K-means sees no more than this.
_KMEANS_STEPS = 2
_JITTER = 1e-3


def product(rows: Any, matrix: Any) -> Any:
    """In the precision of `rows`, in NumPy or JAX."""
    matrix = matrix.astype(rows.dtype, copy=False)
    return rows @ matrix if namespace(rows) is np else matmul(rows, matrix)


def squared_distances(rows: Any, others: Any) -> Any:
    others = others.astype(rows.dtype, copy=False)
    return ((rows**2).sum(1, keepdims=True) + (others**2).sum(1)[None] - product(rows, 2 * others.T)).clip(0)


def choose_landmarks(rows: np.ndarray, labels: np.ndarray, count: int, rng: np.random.RandomState) -> np.ndarray:
    """Up to `count` points that cover the rows, by a little k-means within each class."""
    if len(rows) <= count:
        return rows
    groups = by_class(labels)
    found = []
    for group, share in zip(groups, even_shares(np.array([len(group) for group in groups]), count), strict=True):
        sample = rows[rng.permutation(group)[: _ROWS_PER_LANDMARK * share]]
        centres = sample[:share]
        for _ in range(_KMEANS_STEPS if 0 < share < len(sample) else 0):
            members = np.eye(share, dtype=rows.dtype)[squared_distances(sample, centres).argmin(1)]
            counts = members.sum(0)[:, None]
            centres = np.where(counts > 0, members.T @ sample / counts.clip(1), centres)
        found.append(centres)
    return np.concatenate(found)


class Kernel(eqx.Module):
    """The RBF kernel between a row and each landmark."""

    landmarks: np.ndarray
    sharpness: float

    def __call__(self, rows: Any) -> Any:
        return namespace(rows).exp(-(self.sharpness * squared_distances(rows, self.landmarks)).clip(max=50))


def drawn_in(rows: Any, landmarks: Any, reach: Any) -> Any:
    """Moves each row to within `reach` of its nearest landmark.

    Far from them all the kernel is 0, and a worse case of some class would look like any other.
    """
    xp = namespace(rows)
    nearest = landmarks[squared_distances(rows, landmarks).argmin(1)].astype(rows.dtype)
    distances = xp.sqrt(((rows - nearest) ** 2).sum(1, keepdims=True) + 1e-20)
    return nearest + (rows - nearest) * (xp.minimum(reach, distances) / distances)


def widest_gap(landmarks: np.ndarray) -> float:
    """Nearly every landmark has another within this distance."""
    distances = squared_distances(landmarks, landmarks)
    distances[distances < 1e-5] = np.inf
    return float(np.sqrt(np.quantile(distances.min(1), 0.98, method="higher")))


class Scatter(NamedTuple):
    """The first and second moments of a view's features, in float64."""

    mean: np.ndarray
    class_means: np.ndarray
    shares: np.ndarray
    within: np.ndarray
    metric: np.ndarray  # The kernel between the landmarks, which says what a small coefficient is.
    mean_variance: float  # Within classes, in that metric.

    @staticmethod
    def of(features: np.ndarray, labels: np.ndarray, n_classes: int, kernel: Kernel | None) -> "Scatter":
        width = features.shape[1]
        means = class_means(features, labels, n_classes).astype(float)
        shares = np.bincount(labels, minlength=n_classes) / len(labels)
        within = np.zeros((width, width))
        for start in range(0, len(labels), 4096):
            deviations = features[start : start + 4096] - means[labels[start : start + 4096]]
            within += deviations.T @ deviations / len(labels)
        metric = np.eye(width)
        if kernel is not None:
            metric = kernel(kernel.landmarks.astype(float)) + _JITTER * metric
        root = inverse_root(metric)
        # Classes may have no spread at all, as when each has one row.
        total = np.sum(shares[:, None] * ((means - shares @ means) @ root) ** 2)
        variance = (np.sum(within @ root * root) + 1e-4 * total + 1e-12) / width
        return Scatter(shares @ means, means, shares, within, metric, variance)

    def whitener(self, ridge: float) -> np.ndarray:
        """Makes the scatter within classes round, as far as `ridge` allows, and the rows' mean squared norm 1."""
        root = inverse_root(self.within + ridge * self.mean_variance * self.metric)
        between = np.sum(self.shares[:, None] * ((self.class_means - self.mean) @ root) ** 2)
        return root / np.sqrt(np.sum(self.within @ root * root) + between + 1e-12)


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """`W` with `Wᵀ matrix W = I`. SciPy's routines would set its threads against NumPy's."""
    return _inverse_triangle(np.linalg.cholesky(matrix)).T


def _inverse_triangle(lower: np.ndarray) -> np.ndarray:
    half = len(lower) // 2
    if half < 32:
        return np.linalg.inv(lower)
    inverse = np.zeros_like(lower)
    inverse[:half, :half] = _inverse_triangle(lower[:half, :half])
    inverse[half:, half:] = _inverse_triangle(lower[half:, half:])
    inverse[half:, :half] = -inverse[half:, half:] @ lower[half:, :half] @ inverse[:half, :half]
    return inverse
