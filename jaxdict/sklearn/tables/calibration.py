"""Weighs each kind of evidence by how well it foretold the labels of held-out rows."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

_SPREAD = 1.5  # Of the prior on each weight's logarithm, which steadies small data sets.
_USUAL_PRIOR_WEIGHT = 0.7
_FEW_ROWS = 10  # A class with fewer is too noisy to count in full.


def _losses(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's negative log likelihood under the softmax of its scores, and that softmax."""
    scores = scores - scores.max(1, keepdims=True)
    odds = np.exp(scores)
    totals = odds.sum(1, keepdims=True)
    return np.log(totals[:, 0]) - scores[np.arange(len(labels)), labels], odds / totals


class HeldOut(NamedTuple):
    """Held-out rows, weighted so that the classes count about equally.

    Otherwise the common classes, which are learned best, would make the model too sure of the rare ones.
    """

    labels: np.ndarray
    weights: np.ndarray
    log_shares: np.ndarray  # Of the classes, in the training data.
    offsets: np.ndarray  # What the weighting adds to the true log odds.

    @staticmethod
    def of(labels: np.ndarray, weights: np.ndarray, held: np.ndarray, n_classes: int) -> "HeldOut":
        totals = np.bincount(labels, weights / weights.mean(), n_classes)
        boosts = 1 / (totals + _FEW_ROWS)
        boosted = weights[held] * boosts[labels[held]]
        return HeldOut(labels[held], boosted / boosted.mean(), np.log(totals / totals.sum() + 1e-30), np.log(boosts))

    def calibrate(
        self, errors: np.ndarray, usual: np.ndarray, possible: np.ndarray | bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positive factors that make the labels likeliest, and each row's weighted loss under them.

        There is one for each kind of `errors`, `(kinds, rows, classes)`, and a last for the log shares. Only the
        classes that are `possible` in a row compete, and a row whose own class is not says nothing.
        """
        shape = errors.shape[1:]
        rows = np.arange(len(self.labels))
        possible = np.broadcast_to(possible, shape)
        weights = self.weights * possible[rows, self.labels]
        offsets = np.where(possible, self.offsets, -1e9)
        evidence = np.concatenate([-errors, np.broadcast_to(self.log_shares, shape)[None]])
        own = evidence[:, rows, self.labels] @ weights
        evidence = evidence.reshape(len(evidence), -1)
        usual = np.append(usual, _USUAL_PRIOR_WEIGHT)

        def losses(factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return _losses((factors @ evidence).reshape(shape) + offsets, self.labels)

        def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
            factors = usual * np.exp(logs)
            row_losses, probabilities = losses(factors)
            gradient = factors * (evidence @ (weights[:, None] * probabilities).ravel() - own)
            return weights @ row_losses + logs @ logs / (2 * _SPREAD**2), gradient + logs / _SPREAD**2

        found = minimize(cost, np.zeros(len(usual)), jac=True, bounds=[(-8, 6)] * len(usual), options={"ftol": 1e-6})
        factors = usual * np.exp(found.x)
        return factors, weights * losses(factors)[0]
