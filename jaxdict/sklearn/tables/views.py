"""Reads a fitted view's raw columns, and joins the evidence of several views."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import log_softmax, logsumexp

from ...classify.fddl import FDDLState
from ...classify.multiview import merged_errors
from .model import ViewModel
from .novelty import Familiar, strangeness
from .screen import Screen

_MOST_GUESSES = 16  # Among more classes, one reading seldom decides, and a guess for each would cost too much.
_NOVELTY_OF_DEAD = 0.4  # A reading of 0 that adds this much is taken for a dead sensor.
_NEGLIGIBLE = 0.4  # Standard deviations.


class Opinion(NamedTuple):
    """What one view makes of some rows."""

    present: np.ndarray
    errors: np.ndarray  # (kinds, rows, classes), for the rows that are `present`.
    class_counts: Any


class Witness(Protocol):
    def opinion(self, readings: np.ndarray, weights: np.ndarray) -> Opinion:
        """With one kind of error: the weighted sum of those of `ViewModel.errors`."""


def no_opinion(count: int, n_classes: int, kinds: int) -> Opinion:
    return Opinion(np.zeros(count, bool), np.zeros((kinds, 0, n_classes)), np.zeros(n_classes))


class View(NamedTuple):
    """All that is kept of a view. One that no training row had is just its number of classes."""

    n_classes: int
    screen: Screen | None = None
    model: ViewModel | None = None
    class_means: np.ndarray | None = None  # Of the standardised rows.
    references: np.ndarray | None = None
    familiar: Familiar | None = None

    def state(self, size: int) -> FDDLState:
        """If it has no model, a state for `size` columns in which no class has any rows."""
        if self.model is not None:
            return self.model.state
        shapes = (self.n_classes, size), (self.n_classes, self.n_classes), (self.n_classes,), (0, self.n_classes)
        return FDDLState(*(np.zeros(shape, np.float32) for shape in shapes))  # type: ignore[arg-type]

    def believable(self, readings: np.ndarray) -> np.ndarray:
        """The readings, with NaN for the wild ones."""
        if self.screen is None:
            return readings
        readings = np.where(self.screen.wild(readings), np.nan, readings)
        # Some class may truly read 0 there, but then the row would look like that class.
        zeros = (readings == 0) & self.screen.seldom_zero
        if len(suspects := np.flatnonzero(zeros.any(1))):
            without = np.where(zeros[suspects], np.nan, readings[suspects])
            is_dead = self.novelty(readings[suspects]) > self.novelty(without).clip(0) + _NOVELTY_OF_DEAD
            readings[suspects[is_dead]] = without[is_dead]
        return readings

    def opinion(self, readings: np.ndarray, weights: np.ndarray) -> Opinion:
        if self.screen is None or self.model is None:
            return no_opinion(len(readings), self.n_classes, kinds=1)
        readings = self.believable(readings)
        present = ~np.isnan(readings).all(1)
        readings = readings[present]
        rows = self.screen.completed(readings, readings.dtype)
        errors = np.tensordot(weights, self.model.errors(rows), 1)
        missing = np.isnan(readings) & (self.screen.factors > 0)
        if self.n_classes <= _MOST_GUESSES and (gappy := missing.any(1)).any():
            errors[gappy] = self._over_guesses(rows[gappy], missing[gappy], errors[gappy], weights)
        return Opinion(present, errors[None], self.model.state.class_counts)

    def _over_guesses(
        self, rows: np.ndarray, missing: np.ndarray, errors: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The errors, with probabilities averaged over what each class would have in the gaps.

        A single guess would count as evidence for the class that it happens to suit.
        """
        assert self.screen is not None and self.model is not None and self.class_means is not None
        gaussian = self.screen.gaussian
        counts = np.asarray(self.model.state.class_counts, float)
        known = counts > 0
        log_shares = np.log(counts[known] / counts.sum())
        guesses = []
        for mean in self.class_means[known].astype(float):
            surplus = mean - gaussian.filled(np.where(missing, np.nan, mean))
            differs = gaussian.lengths(surplus) > _NEGLIGIBLE
            guessed = errors.copy()
            guessed[differs] = np.tensordot(weights, self.model.errors((rows + surplus)[differs].astype(rows.dtype)), 1)
            guesses.append(log_softmax(log_shares - guessed[:, known], axis=1))
        errors[:, known] = log_shares - logsumexp(log_shares[:, None, None] + guesses, axis=0)
        return errors

    def novelty(self, readings: np.ndarray) -> np.ndarray:
        """NaN where it cannot tell. Wild readings stand as they are, since a new fault may look like one."""
        scores = np.full(len(readings), np.nan)
        if self.screen is not None and self.model is not None and self.familiar is not None:
            present = ~np.isnan(readings).all(1)
            rows = self.screen.completed(readings[present], readings.dtype)
            measures = strangeness(self.model, self.screen.gaussian, rows, self.model.errors(rows)[0])
            scores[present] = self.familiar.novelty(measures)
        return scores


class Evidence(NamedTuple):
    errors: np.ndarray  # (kinds, views, rows, classes), finite, and 0 where a row lacks a view.
    possible: np.ndarray  # (rows, classes): False for a class that none of the row's views has seen.

    @staticmethod
    def of(opinions: Sequence[Opinion]) -> "Evidence":
        present: Any = np.stack([opinion.present for opinion in opinions], axis=1)
        counts = [opinion.class_counts for opinion in opinions]
        errors = np.zeros((len(opinions[0].errors), len(opinions), len(present), len(counts[0])))
        for position, opinion in enumerate(opinions):
            errors[:, position, opinion.present] = opinion.errors
        with np.errstate(invalid="ignore"):
            merged = np.stack([merged_errors(list(kind), present, counts).swapaxes(0, 1) for kind in errors])
        possible = np.isfinite(merged[0, 0]) | ~present.any(1, keepdims=True)
        return Evidence(np.where(np.isfinite(merged), merged, 0), possible)
