"""The views of an estimator that jaxdict 0.1.0 pickled, which predict as they did then."""

from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from ..classify.fddl import FDDL, FDDLState
from .common import precision_of
from .tables.views import Opinion

_KERNEL_SHARPNESS = 0.4  # Over the mean squared difference of standardised features.


class ViewFeatures:
    """Standardises columns, and may lift them to kernel features, in which a missing entry drops out of the distances.

    Pickles name this class and its module.
    """

    centres: np.ndarray
    factors: np.ndarray
    landmarks: np.ndarray | None
    whitener: np.ndarray | None

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The signals, and their mask if they need one."""
        observed = ~np.isnan(rows)
        signals = np.where(observed, (rows - self.centres) * self.factors, 0)
        if self.landmarks is None:
            signals = normalize(signals) * np.sqrt(observed.mean(1, keepdims=True))
            return signals.astype(rows.dtype), None if observed.all() else observed
        distances = (
            np.sum(signals**2, 1, keepdims=True) + observed @ self.landmarks.T**2 - 2 * signals @ self.landmarks.T
        )
        distances /= np.maximum((observed & (self.factors > 0)).sum(1, keepdims=True), 1)
        # Rows are normalised, so measuring from the nearest landmark only prevents underflow.
        kernel = np.exp(-_KERNEL_SHARPNESS * (distances - distances.min(1, keepdims=True)))
        return normalize(kernel @ self.whitener).astype(rows.dtype), None


class FirstReleaseView(NamedTuple):
    features: ViewFeatures
    fddl: FDDL
    state: FDDLState

    def opinion(self, readings: np.ndarray, weights: np.ndarray) -> Opinion:
        present = ~np.isnan(readings).all(1)
        errors = np.zeros((1, present.sum(), self.fddl.n_classes))
        if present.any():
            signals, mask = self.features(readings[present].astype(self.state.dictionary.dtype))
            with precision_of(signals):
                errors[0] = weights[0] * np.asarray(self.fddl.class_errors(self.state, signals, mask))
        return Opinion(present, errors, self.state.class_counts)
