"""The parts that prepare a table, which need no compiling."""

import numpy as np
import pytest
from helpers import close, normal, random_mask

from jaxdict.sklearn.tables.folds import distinct_rows, fold_places, is_series
from jaxdict.sklearn.tables.lifting import inverse_root
from jaxdict.sklearn.tables.rows import repeated_by_weight
from jaxdict.sklearn.tables.screen import Screen, without_wild

LABELS = np.arange(600) % 3
NOISE = normal(0, 600, dtype=float)
ROWS = np.arange(600)


def rng():
    return np.random.RandomState(0)


def lost(column):
    return np.flatnonzero(np.isnan(without_wild(column[:, None], LABELS))).tolist()


@pytest.mark.parametrize(
    ("rows", "value"),
    [([7], np.inf), ([7], 1e20), (ROWS[:100], 0), (ROWS[::3], -9999), (ROWS[:8], 500 + 100 * NOISE[:8])],
    ids=["infinite", "huge", "a dead spell", "a fill value in all of one class", "spikes"],
)
def test_wild_training_readings_are_found(rows, value):
    column = 50 + NOISE
    column[rows] = value
    assert lost(column) == list(rows)


@pytest.mark.parametrize(
    "column",
    [
        np.exp(NOISE),
        np.where(LABELS == 1, 0, 230 + NOISE),
        NOISE + 100 * (ROWS < 90),
        NOISE + 100 * ((LABELS == 1) & (ROWS < 60)),
        np.where((LABELS == 1) & (ROWS < 90), 0, 230 + NOISE),
        np.where(ROWS % 50 == 0, 3 + ROWS % 7, 0.0),
    ],
    ids=["a heavy tail", "a class that is off", "a second regime", "a sign of one class", "a trip", "rare counts"],
)
def test_true_readings_are_kept(column):
    assert lost(column) == []


def test_gaps_get_their_conditional_means():
    rows = normal(1, 5000, 8, dtype=float) @ normal(2, 8, 8, dtype=float) + 100
    screen = Screen.of(rows, np.arange(5000) % 2, rng())
    whole = screen.standardised(rows)
    mean = whole.mean(0)
    covariance = np.cov(whole.T) + 1e-3 * np.eye(8)
    seen = random_mask(3, (20, 8))
    expected = whole[:20].copy()
    for row, kept in zip(expected, seen, strict=True):
        slopes = np.linalg.solve(covariance[kept][:, kept], covariance[kept][:, ~kept])
        row[~kept] = mean[~kept] + (row - mean)[kept] @ slopes
    close(screen.completed(np.where(seen, rows[:20], np.nan), float), expected, 1e-3)


def test_a_reading_within_its_range_is_wild_if_the_others_belie_it():
    rows = normal(1, 1200, 2, dtype=float) @ normal(2, 2, 6, dtype=float) + 0.05 * normal(3, 1200, 6, dtype=float)
    screen = Screen.of(rows[:1000], np.arange(1000) % 2, rng())
    live = rows[1000:][np.abs(rows[1000:, 2]) > rows[:, 2].std()]
    assert not screen.wild(live).any()
    live[:, 2] *= -1
    assert np.all(screen.wild(live) == (np.arange(6) == 2))


def test_copies_become_weights_unless_the_columns_are_coarse():
    table = np.array([[2, np.nan], [1, 5], [2, np.nan], [3, 3], [4, 4]])
    order, weights = distinct_rows(table, np.array([0, 1, 0, 1, 1]), np.array([1, 1, 2, 1, 0.0]))
    assert order.tolist() == [1, 0, 3] and weights.tolist() == [1, 3, 1]
    assert len(distinct_rows(table, np.array([0, 1, 1, 1, 1]), np.ones(5))[0]) == 5


def test_weights_become_repeats_within_each_class():
    weights = np.array([1, 1, 3, 1e-9, 0.01, 0.01])
    assert np.bincount(repeated_by_weight(np.repeat([0, 1], [4, 2]), weights[[0, 1, 2, 0, 4, 5]], rng())).tolist() == [
        1, 1, 3, 1, 1, 1,
    ]  # fmt: skip
    assert 3 not in repeated_by_weight(np.zeros(6, int), weights, rng())


def test_a_log_is_held_out_in_runs():
    noise = normal(0, 600, 5)
    drifting = sum(np.roll(noise, lag, 0) for lag in range(20)) / 20**0.5
    assert is_series(drifting, LABELS, ROWS, rng()) and not is_series(noise, LABELS, ROWS, rng())
    folds = (5 * fold_places(LABELS, ROWS, rng())).astype(int)[LABELS == 0]
    assert np.all(np.bincount(folds) == 40) and np.count_nonzero(np.diff(folds)) <= 5


def test_the_inverse_root_whitens():
    rows = normal(0, 300, 150, dtype=float)
    root = inverse_root(rows.T @ rows)
    np.testing.assert_allclose((rows @ root).T @ (rows @ root), np.eye(150), atol=1e-10)
