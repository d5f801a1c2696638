"""Ways to take a table's rows: in chunks, by sample, by class and by weight."""

from collections.abc import Callable

import numpy as np

_CHUNK_ENTRIES = 1 << 21


def in_chunks(
    function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, width: int = 0, length: int = 0
) -> np.ndarray:
    """`function(rows)`, for one that treats each row alone, padded with zeros to `length` rows.

    Its temporary arrays may be `width` wide.
    """
    size = max(_CHUNK_ENTRIES // max(rows.shape[1], width), 1)
    first = function(rows[:size])
    result = np.zeros((max(len(rows), length), *first.shape[1:]), first.dtype)
    result[: len(first)] = first
    for start in range(size, len(rows), size):
        chunk = slice(start, min(start + size, len(rows)))
        result[chunk] = function(rows[chunk])
    return result


def some_rows(count: int, most: int, rng: np.random.RandomState) -> np.ndarray:
    """The positions of up to `most` rows, at random and in order."""
    return np.arange(count) if count <= most else np.sort(rng.permutation(count)[:most])


def by_class(labels: np.ndarray) -> list[np.ndarray]:
    """The positions of each class that has any rows."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def even_shares(counts: np.ndarray, total: int) -> np.ndarray:
    """Divides about `total` by the square roots of the classes' `counts`, so that a rare one is not crowded out."""
    shares = np.zeros(len(counts), int)
    roots = np.sqrt(counts)
    for position in np.argsort(counts, kind="stable"):
        shares[position] = min(counts[position], round((total - shares.sum()) * roots[position] / roots.sum()))
        roots[position] = 0
    return shares


def some_of_each(labels: np.ndarray, most: int, rng: np.random.RandomState) -> np.ndarray:
    """The positions of about `most` rows, with some of every class."""
    if len(labels) <= most:
        return np.arange(len(labels))
    groups = by_class(labels)
    shares = even_shares(np.array([len(group) for group in groups]), most).clip(1)
    return np.concatenate([rng.permutation(group)[:share] for group, share in zip(groups, shares, strict=True)])


def class_means(rows: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Zeros for a class that has no rows."""
    means = np.zeros((n_classes, rows.shape[1]), rows.dtype)
    for group in by_class(labels):
        means[labels[group[0]]] = rows[group].mean(0)
    return means


def repeated_by_weight(labels: np.ndarray, weights: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Positions in which each row comes as often as its weight within its class says, at most twice as many in all."""
    repeats = np.empty(len(labels), int)
    for group in by_class(labels):
        unit = max(weights[group].min(), weights[group].mean() / 2)
        repeats[group] = np.diff(np.floor(np.cumsum(weights[group] / unit) + rng.uniform(0.01, 0.99)), prepend=0)
    return np.repeat(np.arange(len(labels)), repeats)
