"""Measures how unlike every class a row is, against the training rows that validation held out."""

from typing import NamedTuple

import numpy as np

from .lifting import squared_distances
from .model import ViewModel
from .screen import Gaussian

ALARM_SHARE = 0.01


def strangeness(model: ViewModel, gaussian: Gaussian, rows: np.ndarray, class_errors: np.ndarray) -> np.ndarray:
    """Three measures for each row: its least class error, and its distances from the nearest landmark and the mean.

    The error tells a new class best, but it levels off far from the data, and learned metrics ignore some directions.
    """
    kernel = model.features.kernel
    nearest = np.zeros(len(rows))
    if kernel is not None:
        nearest = np.sqrt(squared_distances(model.features.scaling(rows), kernel.landmarks).min(1))
    return np.stack([class_errors.min(1), nearest, gaussian.lengths(rows - gaussian.mean)], axis=1)


class Familiar(NamedTuple):
    """What `strangeness` is for a view's held-out rows."""

    medians: np.ndarray
    spans: np.ndarray

    @staticmethod
    def of(held: np.ndarray, alarm_share: float) -> "Familiar":
        medians = np.median(held, 0)
        spans = np.maximum(np.quantile(held, 0.99, axis=0) - medians, 0.01 * medians + 1e-6)
        spans[2] *= 2  # That measure knows nothing of the classes, so it speaks only when it is sure.
        limit = np.quantile(Familiar(medians, spans).novelty(held), 1 - alarm_share, method="higher")
        return Familiar(medians, spans * max(limit, 1))

    def novelty(self, measures: np.ndarray) -> np.ndarray:
        return ((measures - self.medians) / self.spans).max(1)
