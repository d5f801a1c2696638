"""The model of one view: its features, and the class dictionaries that are learned on them."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ...classify.fddl import FDDL, FDDLInfo, FDDLState
from ...training.fit import fit
from ..common import precision_of, to_numpy
from .features import Features
from .rows import in_chunks


class ViewModel(NamedTuple):
    features: Features
    fddl: FDDL
    state: FDDLState

    @staticmethod
    def learned(
        features: Features,
        fddl: FDDL,
        rows: np.ndarray,
        labels: np.ndarray,
        shape: tuple[int, int],
        key: PRNGKeyArray,
        steps: int,
    ) -> tuple["ViewModel", FDDLInfo]:
        """The signals are padded to at least `shape`, so that folds and views can share their compiled code."""
        length, width = shape
        spare = max(length - len(rows), 0)
        signals = in_chunks(lambda part: features.signals(features.coordinates(part), width), rows, width)
        signals = np.pad(signals, ((0, spare), (0, 0))) if spare else signals
        labels = np.pad(labels, (0, spare), constant_values=-1)
        with precision_of(signals):
            state, history = fit(fddl, fddl.init(key, signals, labels), signals, labels=labels, key=key, steps=steps)
        state = dataclasses.replace(state, codes=np.asarray(state.codes)[:0])  # They are large, and of no further use.
        return ViewModel(features, fddl, to_numpy(state)), to_numpy(history)

    def errors(self, rows: np.ndarray, length: int = 0) -> np.ndarray:
        """The class errors and the squared distances from the centroids, `(2, rows, classes)`."""
        if not len(rows):
            return np.zeros((2, 0, self.fddl.n_classes))
        coordinates = self.features.coordinates(rows)
        signals = self.features.signals(coordinates, self.state.dictionary.shape[1])
        signals = np.pad(signals, ((0, max(length - len(rows), 0)), (0, 0)))
        with precision_of(signals):
            errors = jax.device_get(self.fddl.class_errors(self.state, signals))[: len(rows)]
        return np.stack([errors, self.features.centroid_distances(coordinates, self.fddl.n_classes)])
