"""The model of one view: its features, and the class dictionaries that are learned on them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from ...classify.fddl import FDDL, FDDLInfo, FDDLState
from ...training.fit import fit
from ..common import precision_of, to_numpy
from .features import Features

KINDS = 3  # Of error.


def learn_dictionaries(
    fddl: FDDL, signals: np.ndarray, labels: np.ndarray, key: PRNGKeyArray, steps: int
) -> tuple[FDDLState, FDDLInfo]:
    """In NumPy arrays, and without the codes, which are large and of no further use."""
    with precision_of(signals):
        state, history = fit(fddl, fddl.init(key, signals, labels), signals, labels=labels, key=key, steps=steps)
    no_codes: Any = np.zeros((0, state.codes.shape[1]), state.codes.dtype)
    return to_numpy((dataclasses.replace(state, codes=no_codes), history))


def class_errors(fddl: FDDL, state: FDDLState, signals: np.ndarray) -> np.ndarray:
    with precision_of(signals):
        return np.asarray(fddl.class_errors(state, signals))


class ViewModel(NamedTuple):
    features: Features
    fddl: FDDL
    state: FDDLState
    partner: "ViewModel | None" = None  # A second model, of the global rule, that has a say beside this one.

    def errors(self, rows: np.ndarray, length: int = 0) -> np.ndarray:
        """The class errors, the squared distances from the centroids, and the partner's errors: `(3, rows, classes)`.

        Padding to a `length` lets folds and views share their compiled code.
        """
        errors = np.zeros((KINDS, len(rows), self.fddl.n_classes), rows.dtype)
        if len(rows):
            coordinates = self.features.coordinates(rows)
            signals = self.features.signals(coordinates, self.state.dictionary.shape[1])
            signals = np.pad(signals, ((0, max(length - len(rows), 0)), (0, 0)))
            errors[0] = class_errors(self.fddl, self.state, signals)[: len(rows)]
            errors[1] = self.features.centroid_distances(coordinates, self.fddl.n_classes)
            errors[2] = self.partner.errors(rows, length)[0] if self.partner else 0
        return errors
