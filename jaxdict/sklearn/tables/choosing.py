"""Chooses a view's `Recipe` by cross-validation, on a sample and with a quick stand-in for the dictionaries."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from .calibration import HeldOut
from .features import Features, Recipe
from .folds import held_out
from .lifting import Kernel, Scatter, choose_landmarks, inverse_root
from .rows import by_class, some_of_each, some_rows
from .scaling import Metric, Scale, Scaling

USUAL_WEIGHTS = (20.0, 6.0)  # These turn class errors, and distances from the centroids, into rough log odds.
_FOLDS = 3
_TRAINING_ROWS = 1800
_HELD_ROWS = 1200
_LANDMARKS = 192
_ATOMS = 128
_SHARPNESSES = (0.08, 0.3, 1.0)
_SHARPER = (3.0, 8.0)  # Each is tried only if the one before it has won.
_RIDGES = (0.01, 0.1, 1.0)
_DOUBT = 0.5  # A rival has to win by this many standard errors.


class Trial:
    """One fold. Each stage of its features is kept, since rival recipes share their first ones."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, train: np.ndarray, held: np.ndarray, seed: int) -> None:
        self.rows = rows[np.r_[train, held]]
        self.labels = labels[train]
        self.n_classes = labels.max() + 1
        self.seed = seed
        self.scaled = functools.cache(self._scaled)
        self.lifted = functools.cache(self._lifted)

    def _scaled(self, scale: Scale, metric: Metric, landmarks: int) -> tuple[Scaling, np.ndarray, np.ndarray]:
        count = len(self.labels)
        scaling = Scaling.of(self.rows[:count], self.labels, scale, metric, np.random.RandomState(self.seed))
        scaled = scaling(self.rows)
        points = choose_landmarks(scaled[:count], self.labels, landmarks, np.random.RandomState(self.seed))
        return scaling, scaled, points

    def _lifted(self, scale: Scale, metric: Metric, sharpness: float, landmarks: int) -> tuple:
        scaling, scaled, points = self.scaled(scale, metric, landmarks or 1)
        kernel = Kernel(points, sharpness) if landmarks else None
        lifted = kernel(scaled) if kernel else scaled
        return scaling, kernel, lifted, Scatter.of(lifted[: len(self.labels)], self.labels, self.n_classes, kernel)

    def errors(self, recipe: Recipe, landmarks: int) -> np.ndarray:
        """The held rows' class errors and distances from the centroids, `(2, rows, classes)`."""
        scaling, kernel, lifted, scatter = self.lifted(*recipe[:3], landmarks)
        features = Features.whitened(scaling, kernel, scatter, recipe.ridge)
        coordinates = features.whiten(lifted)
        signals, held = np.split(features.signals(coordinates, features.width), [len(self.labels)])
        errors = np.full((len(held), self.n_classes), 0.5)
        for group in by_class(self.labels):
            errors[:, self.labels[group[0]]] = _ridge_errors(signals[group[:: -(-len(group) // _ATOMS)]], held)
        return np.stack([errors, features.centroid_distances(coordinates[len(self.labels) :], self.n_classes)])


def _ridge_errors(atoms: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """The local rule with a squared penalty, which has a closed form, for unit signals."""
    explained = signals @ (atoms.T @ inverse_root(atoms @ atoms.T + 0.1 * np.eye(len(atoms), dtype=atoms.dtype)))
    return (1 - np.einsum("nk,nk->n", explained, explained)) / 2


def choose_recipe(
    rows: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    places: np.ndarray,
    start: Recipe,
    landmarks: int,
    rng: np.random.RandomState,
) -> Recipe:
    """Changes one part of `start` at a time, wherever that makes held-out labels likelier."""
    trials = []
    tested = []
    masks = held_out(places, _FOLDS, _HELD_ROWS)
    for is_held in masks:
        train = np.flatnonzero(~is_held)
        train = train[some_of_each(labels[train], _TRAINING_ROWS, rng)]
        held = np.flatnonzero(is_held & np.isin(labels, labels[train]))
        tested.append(held[some_rows(len(held), _HELD_ROWS, rng)])
        trials.append(Trial(rows, labels, train, tested[-1], rng.randint(2**31)))
    if sum(map(len, tested)) < 20:
        return start
    judges = HeldOut.of(labels, weights, np.concatenate(tested), labels.max() + 1)

    @functools.cache
    def row_losses(recipe: Recipe) -> np.ndarray:
        errors = np.concatenate([trial.errors(recipe, min(landmarks, _LANDMARKS)) for trial in trials], axis=1)
        return judges.calibrate(errors, np.array(USUAL_WEIGHTS))[1]

    def best(recipe: Recipe, rivals: Iterable[Recipe]) -> Recipe:
        def bound(rival: Recipe) -> float:
            change = row_losses(rival) - row_losses(recipe)
            return change.mean() + _DOUBT * change.std() / np.sqrt(len(change))

        return min([recipe, *rivals], key=bound)

    metrics = [metric for metric in Metric if metric.suits(rows.shape[1])]
    recipe = best(start, (start._replace(scale=scale) for scale in Scale))
    rivals = [recipe._replace(metric=metric) for metric in metrics]
    if Metric.WHITENED in metrics:  # It lives on linear ties between columns, which another scale may bend.
        rivals.append(start._replace(metric=Metric.WHITENED))
    recipe = best(recipe, rivals)
    recipe = best(recipe, (recipe._replace(sharpness=sharpness) for sharpness in _SHARPNESSES if landmarks))
    for blunter, sharper in itertools.pairwise((_SHARPNESSES[-1], *_SHARPER)):
        if recipe.sharpness == blunter:
            recipe = best(recipe, [recipe._replace(sharpness=sharper)])
    return best(recipe, (recipe._replace(ridge=ridge) for ridge in _RIDGES))
