"""Splits training rows into folds that do not flatter a model."""

import numpy as np

from .rows import by_class, class_means, some_rows

_LEAST_CORRELATION = 0.1


def distinct_rows(table: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and weights of the rows that count, in an order that depends on their values alone.

    Copies of a row become its weight, so that none is tested on itself. But if equal rows have different labels, the
    columns are just coarse, and every row is a case of its own.
    """
    order = np.lexsort((labels, *table.T[::-1]))
    order = order[weights[order] > 0]
    repeats = np.ones(len(order) - 1, bool)
    for column in table.T:
        later, earlier = column[order[1:][repeats]], column[order[:-1][repeats]]
        repeats[repeats] = (later == earlier) | (np.isnan(later) & np.isnan(earlier))
    if np.diff(labels[order])[repeats].any():
        return order, weights[order]
    firsts = np.flatnonzero(np.r_[True, ~repeats])
    return order[firsts], np.add.reduceat(weights[order], firsts)


def is_series(rows: np.ndarray, labels: np.ndarray, times: np.ndarray, rng: np.random.RandomState) -> bool:
    """Whether each standardised row resembles the last one of its class, as in a log. Their order then matters."""
    rows = rows[:, some_rows(rows.shape[1], 128, rng)].clip(-3, 3)
    order = np.lexsort((times, labels))
    deviations = (rows - class_means(rows, labels, labels.max() + 1)[labels])[order]
    correlation = np.sum(deviations[1:] * deviations[:-1], dtype=float) / (np.sum(deviations**2, dtype=float) + 1e-30)
    return correlation > max(_LEAST_CORRELATION, 3 / np.sqrt(len(rows)))


def fold_places(labels: np.ndarray, times: np.ndarray | None, rng: np.random.RandomState) -> np.ndarray:
    """A number in [0, 1) for each row, spread evenly within its class. Equal parts of that interval are the folds.

    Rows that are near in `times` get near numbers, so that a held-out row's neighbours are held out with it.
    """
    places = np.empty(len(labels))
    for group in by_class(labels):
        order = rng.permutation(group) if times is None else group[np.argsort(times[group])]
        places[order] = ((np.arange(len(group)) + 0.5) / len(group) + rng.uniform()) % 1
    return places


def held_out(places: np.ndarray, folds: int, enough: int) -> list[np.ndarray]:
    """Masks of the first few folds, which hold `enough` rows between them if all of them do."""
    numbers = (places * folds).astype(int)
    masks = (numbers == fold for fold in range(min(-(-enough * folds // len(places)), folds)))
    return [held for held in masks if 0 < held.sum() < len(places)]
