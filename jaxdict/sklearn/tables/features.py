"""Turns a view's standardised rows into the signals that FDDL takes."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from ..._runtime.host import namespace
from .lifting import Kernel, Scatter, choose_landmarks, drawn_in, product, squared_distances, widest_gap
from .rows import class_means, in_chunks, some_of_each
from .scaling import Metric, Scale, Scaling, reciprocals, unit_rows

_SAMPLE = 20_000
_MOST_WHITENED = 2048  # Columns, if they are not lifted.
_OFFSET = 0.5  # A constant feature, without which atoms could not tell a row from its opposite, or near from far.


class Recipe(NamedTuple):
    """The choices behind `Features`."""

    scale: Scale = Scale.STANDARD
    metric: Metric = Metric.NONE
    sharpness: float = 0.3
    ridge: float = 0.1


class Features(eqx.Module):
    """Scales, lifts and whitens rows, in NumPy or JAX."""

    scaling: Scaling
    kernel: Kernel | None
    mean: np.ndarray
    whitener: np.ndarray | None
    centroids: np.ndarray | None  # Of the classes. The papers' features have none, and no constant.
    reach: float = np.inf  # As for `drawn_in`.

    @staticmethod
    def of(
        rows: np.ndarray, labels: np.ndarray, n_classes: int, recipe: Recipe, landmarks: int, rng: np.random.RandomState
    ) -> "Features":
        scaling = Scaling.of(rows, labels, recipe.scale, recipe.metric, rng)
        sample = some_of_each(labels, _SAMPLE, rng)
        labels = labels[sample]
        scaled = scaling(rows[sample])
        if not landmarks and rows.shape[1] > _MOST_WHITENED:
            mean = scaled.mean(0)
            return Features(scaling, None, mean, None, class_means(scaled - mean, labels, n_classes))
        kernel = Kernel(choose_landmarks(scaled, labels, landmarks, rng), recipe.sharpness) if landmarks else None
        lifted = in_chunks(kernel, scaled, landmarks) if kernel else scaled
        features = Features.whitened(scaling, kernel, Scatter.of(lifted, labels, n_classes, kernel), recipe.ridge)
        return dataclasses.replace(features, reach=widest_gap(kernel.landmarks)) if kernel else features

    @staticmethod
    def whitened(scaling: Scaling, kernel: Kernel | None, scatter: Scatter, ridge: float) -> "Features":
        whitener = scatter.whitener(ridge)
        centroids = (scatter.class_means - scatter.mean) @ whitener
        mean, whitener, centroids = (array.astype(np.float32) for array in (scatter.mean, whitener, centroids))
        return Features(scaling, kernel, mean, whitener, centroids)

    @staticmethod
    def plain(rows: np.ndarray, is_sparse: bool) -> "Features":
        """The papers': columns are standardised or, if they hold counts or flags, scaled by their range."""
        ones = np.ones(rows.shape[1], rows.dtype)
        if is_sparse:
            scaling = Scaling(Scale.RANGE, reciprocals(np.ptp(rows, axis=0)), ones)
            return Features(scaling, None, 0 * ones, None, None)
        return Features(Scaling(Scale.STANDARD, ones, ones), None, rows.mean(0), None, None)

    @property
    def width(self) -> int:
        """Of the signals."""
        return len(self.mean) + (self.centroids is not None)

    def coordinates(self, rows: Any) -> Any:
        scaled = self.scaling(rows)
        return self.whiten(self.kernel(drawn_in(scaled, self.kernel.landmarks, self.reach)) if self.kernel else scaled)

    def whiten(self, lifted: Any) -> Any:
        centred = lifted - self.mean.astype(lifted.dtype)[None]
        return centred if self.whitener is None else product(centred, self.whitener)

    def signals(self, coordinates: Any, width: int) -> Any:
        """At unit norm, and padded with zeros to `width`."""
        xp = namespace(coordinates)
        extra = np.zeros(width - coordinates.shape[1], coordinates.dtype)
        extra[:1] = 0 if self.centroids is None else _OFFSET
        return unit_rows(xp.hstack([coordinates, xp.broadcast_to(extra, (len(coordinates), len(extra)))]))

    def centroid_distances(self, coordinates: Any, n_classes: int) -> Any:
        if self.centroids is None:
            return namespace(coordinates).zeros((len(coordinates), n_classes), coordinates.dtype)
        return squared_distances(coordinates, self.centroids)
