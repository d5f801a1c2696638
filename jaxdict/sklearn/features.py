"""Turns the raw columns of a view into the unit-norm signals that FDDL expects."""

import numpy as np
from sklearn.preprocessing import normalize

_SPARSE_SHARE = 0.7  # A view with more zeros than this holds counts or flags, and is not centred.
_NARROW = 200  # Classes overlap as subspaces in fewer features than this, so such a view is lifted.
_KERNEL_SHARPNESS = 0.4  # Over the mean squared difference of standardised features.
_KERNEL_RIDGE = 1e-2


class ViewFeatures:
    """Learned from the rows that have the view. NaN marks a missing entry.

    Dense columns are standardised. Narrow views are then lifted to Nyström features of an RBF
    kernel, in which a missing entry just drops out of the distances.
    """

    def __init__(self, rows: np.ndarray, landmarks: int, rng: np.random.RandomState) -> None:
        entries = np.ma.masked_invalid(rows.astype(float))
        sparse = np.sum(rows == 0) > _SPARSE_SHARE * entries.count()
        spans = np.ma.filled(entries.max(0) - entries.min(0), 0) if len(rows) else np.zeros(rows.shape[1])
        self.centres = np.zeros_like(spans) if sparse else np.ma.filled(entries.mean(0), 0)
        spreads = spans if sparse else np.ma.filled(entries.std(0), 0)
        # A constant column says nothing, whatever it holds later.
        self.factors = np.divide(1, spreads, out=np.zeros_like(spans), where=spans > 0)
        self.landmarks = self.whitener = None
        if landmarks and len(rows) and not sparse and rows.shape[1] <= _NARROW:
            shuffled = rows[rng.permutation(len(rows))]
            fullest = shuffled[np.argsort(np.isnan(shuffled).sum(1), kind="stable")[:landmarks]]
            self.landmarks = self._standardised(fullest)
            spectrum, vectors = np.linalg.eigh(self._kernel(self.landmarks, np.ones_like(self.landmarks, bool)))
            whitener = vectors / np.sqrt(np.maximum(spectrum, 0) + _KERNEL_RIDGE)
            self.whitener = np.pad(whitener, ((0, 0), (0, min(_round_width(len(fullest)), landmarks) - len(fullest))))

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The signals, which are zero where the view is absent, and their mask if they need one."""
        observed = ~np.isnan(rows)
        signals = self._standardised(rows)
        present = observed.any(1, keepdims=True)
        if self.whitener is not None:
            return (normalize(self._kernel(signals, observed) @ self.whitener) * present).astype(rows.dtype), None
        signals = normalize(signals) * np.sqrt(observed.mean(1, keepdims=True))
        return signals.astype(rows.dtype), None if (observed | ~present).all() else observed

    def _standardised(self, rows: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(rows), 0, (rows - self.centres) * self.factors)

    def _kernel(self, signals: np.ndarray, observed: np.ndarray) -> np.ndarray:
        assert self.landmarks is not None
        distances = (
            np.sum(signals**2, 1, keepdims=True) + observed @ self.landmarks.T**2 - 2 * signals @ self.landmarks.T
        )
        distances /= np.maximum((observed & (self.factors > 0)).sum(1, keepdims=True), 1)
        # Rows are normalised later, so measuring from the nearest landmark only prevents underflow.
        return np.exp(-_KERNEL_SHARPNESS * (distances - distances.min(1, keepdims=True)))


def _round_width(count: int) -> int:
    """A number of features to pad to, so that folds and other nearly equal data sets share their compiled code."""
    grain = max(128, 1 << max(count.bit_length() - 3, 0))
    return -(-count // grain) * grain
