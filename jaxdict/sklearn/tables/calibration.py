"""Weighs each kind of evidence by how well it foretold the labels of held-out rows."""

import numpy as np
from scipy.optimize import minimize

_SPREAD = 1.5  # Of the prior on each weight's logarithm, which steadies small data sets.


def losses(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's negative log likelihood under the softmax of its scores, and that softmax."""
    scores = scores - scores.max(1, keepdims=True)
    odds = np.exp(scores)
    totals = odds.sum(1, keepdims=True)
    return np.log(totals[:, 0]) - scores[np.arange(len(labels)), labels], odds / totals


def calibrate(
    evidence: np.ndarray, possible: np.ndarray, labels: np.ndarray, weights: np.ndarray, usual: np.ndarray
) -> np.ndarray:
    """The positive factors on `evidence`, `(kinds, rows, classes)`, that make the labels likeliest.

    Only the classes that are `possible` in a row compete, and a row whose own class is not says nothing.
    """
    weights = weights * possible[np.arange(len(labels)), labels]
    barred = np.where(possible, 0, -1e9)
    flat = evidence.reshape(len(evidence), -1)
    own = evidence[:, np.arange(len(labels)), labels] @ weights

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        factors = usual * np.exp(logs)
        row_losses, probabilities = losses((factors @ flat).reshape(possible.shape) + barred, labels)
        gradient = factors * (flat @ (weights[:, None] * probabilities).ravel() - own)
        return weights @ row_losses + logs @ logs / (2 * _SPREAD**2), gradient + logs / _SPREAD**2

    found = minimize(cost, np.zeros(len(usual)), jac=True, bounds=[(-8, 6)] * len(usual), options={"ftol": 1e-6})
    return usual * np.exp(found.x)
