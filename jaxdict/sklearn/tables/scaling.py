"""The units in which distances between rows are measured: a scale for each column, and a mixing of the columns."""

import enum
from typing import Any

import equinox as eqx
import numpy as np

from ..._runtime.host import namespace
from .lifting import Kernel, Scatter, choose_landmarks, product, squared_distances
from .rows import class_means, some_of_each, some_rows

_SAMPLE = 4000
_MOST_MIXED = 256  # Columns.
_MOST_WEIGHTED = 1024
_ROUNDS = 2
_CONTRASTS = 8  # Of the classes, whose gradients stand for them all.


class Scale(enum.StrEnum):
    """How each column is scaled."""

    STANDARD = "standard"  # By its standard deviation.
    COMPRESSED = "compressed"  # Likewise, after an inverse hyperbolic sine has drawn in its tails.
    RANGE = "range"  # By its range, which does not inflate a pixel or a flag that is nearly always off.
    COSINE = "cosine"  # Likewise, and then each row is brought to unit norm.


class Metric(enum.StrEnum):
    """What is then learned from the labels."""

    NONE = "none"
    WHITENED = "whitened"  # The scatter within classes is made round.
    WEIGHTED = "weighted"  # Each column counts as much as a classifier's output depends on it.
    MIXED = "mixed"  # Likewise, each direction.

    def suits(self, width: int) -> bool:
        return self is Metric.NONE or 1 < width <= (_MOST_WEIGHTED if self is Metric.WEIGHTED else _MOST_MIXED)


def unit_rows(rows: Any) -> Any:
    return rows / namespace(rows).sqrt((rows**2).sum(1, keepdims=True) + 1e-20)


class Scaling(eqx.Module):
    """Takes standardised rows, in NumPy or JAX, to ones whose typical squared distance apart is 2."""

    scale: Scale = eqx.field(static=True)
    factors: np.ndarray
    mixing: np.ndarray  # A weight for each column, or a matrix.

    @staticmethod
    def of(rows: np.ndarray, labels: np.ndarray, scale: Scale, metric: Metric, rng: np.random.RandomState) -> "Scaling":
        factors = weights = np.ones(rows.shape[1], rows.dtype)
        if scale is Scale.COMPRESSED:
            factors = reciprocals(np.abs(rows).mean(0))
        elif scale is not Scale.STANDARD:
            factors = reciprocals(np.ptp(rows, axis=0))
        sample = some_of_each(labels, _SAMPLE, rng)
        labels = labels[sample]
        scaled = Scaling(scale, factors, weights)(rows[sample])
        if scale is Scale.COMPRESSED:
            weights = reciprocals(scaled.std(0))

        if metric is Metric.WHITENED:
            weights = weights[:, None] * _whitener(scaled * weights, labels)
        for _ in range(_ROUNDS if metric in (Metric.WEIGHTED, Metric.MIXED) else 0):
            weights = _by_gradients(scaled, labels, _to_typical_distance(scaled, weights, rng), metric, rng)
        return Scaling(scale, factors, _to_typical_distance(scaled, weights, rng))

    def __call__(self, rows: Any) -> Any:
        rows = rows * self.factors.astype(rows.dtype)[None]
        if self.scale is Scale.COMPRESSED:
            rows = namespace(rows).arcsinh(rows)
        elif self.scale is Scale.COSINE:
            rows = unit_rows(rows)
        return _mixed(rows, self.mixing)


def _mixed(rows: Any, mixing: np.ndarray) -> Any:
    return rows * mixing.astype(rows.dtype)[None] if mixing.ndim == 1 else product(rows, mixing)


def reciprocals(spreads: np.ndarray) -> np.ndarray:
    return np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 1e-6)


def _to_typical_distance(rows: np.ndarray, mixing: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    sample = _mixed(rows[some_rows(len(rows), 200, rng)], mixing)
    distances = squared_distances(sample, sample)
    distances = distances[distances > 1e-5 * distances.max()]
    return (mixing * np.sqrt(2 / np.median(distances)) if len(distances) else mixing).astype(rows.dtype)


def _whitener(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By a scatter in which far rows count less (Tyler 1987). Otherwise one erratic class would hide the others."""
    count, width = rows.shape
    deviations = (rows - class_means(rows, labels, labels.max() + 1)[labels]).astype(float)
    ridge = 1e-3 + 10 * (width / count) ** 2
    weights = np.ones((count, 1))
    for _ in range(3):
        variances, vectors = np.linalg.eigh((weights * deviations).T @ deviations)
        whitener = vectors / np.sqrt(variances.clip(0) + ridge * variances.mean() + 1e-12)
        distances = np.sum((deviations @ whitener) ** 2, 1, keepdims=True)
        weights = 1 / (distances / (distances.mean() + 1e-30) + 0.2)
    return whitener


def _by_gradients(
    rows: np.ndarray, labels: np.ndarray, mixing: np.ndarray, metric: Metric, rng: np.random.RandomState
) -> np.ndarray:
    """From the mean outer product of a kernel discriminant's gradients (Radhakrishnan et al. 2022)."""
    mixed = _mixed(rows, mixing)
    kernel = Kernel(choose_landmarks(mixed, labels, 192, rng), 0.4)
    features = kernel(mixed)
    scatter = Scatter.of(features, labels, labels.max() + 1, kernel)
    whitener = scatter.whitener(0.3)
    centroids = np.sqrt(scatter.shares[:, None]) * (scatter.class_means - scatter.mean) @ whitener
    if len(centroids) > _CONTRASTS:
        centroids = rng.normal(size=(_CONTRASTS, len(centroids))) @ centroids

    probes = some_rows(len(rows), 400, rng)
    products: Any = 0
    for coefficients in (centroids @ whitener.T).astype(rows.dtype):
        pulls = features[probes] * coefficients
        gradients = _mixed(pulls @ kernel.landmarks - pulls.sum(1, keepdims=True) * mixed[probes], mixing.T)
        products += np.sum(gradients**2, 0) if metric is Metric.WEIGHTED else gradients.T @ gradients
    if metric is Metric.WEIGHTED:
        return np.sqrt(products / (products.max() + 1e-30) + 1e-6)
    sizes, vectors = np.linalg.eigh(products)
    return vectors * (sizes.clip(0) / (sizes.max() + 1e-30) + 1e-8) ** 0.3
