"""Learns a table's views, and weighs them by cross-validation."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from ..._runtime.progress import progress_bar
from ...classify.multiview import MultiViewInfo
from ..common import key_from
from .calibration import HeldOut
from .explaining import reference_rows
from .folds import distinct_rows, fold_places, held_out, is_series
from .model import KINDS
from .novelty import ALARM_SHARE, Familiar, strangeness
from .rows import class_means, some_rows
from .screen import without_wild
from .view_training import Settings, ViewTrainer
from .views import Evidence, Opinion, View, no_opinion

_FOLDS = 5
_ENOUGH_HELD = 900  # No further fold is fitted once this many rows have been held out.
_MOST_HELD = 4000
_LEAST_HELD = 20  # For a view's novelty to mean anything.


class Trained(NamedTuple):
    views: list[View]
    weights: np.ndarray  # (kinds, views), for the kinds of `ViewModel.errors`.
    prior_weight: float
    choices: list[dict[str, Any]]
    history: MultiViewInfo


def train(
    table: np.ndarray,
    sizes: list[int],
    labels: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    rng: np.random.RandomState,
) -> Trained:
    """`table` holds the views side by side, and `labels` count from 0 with none left out."""
    n_classes = labels.max() + 1
    cuts = np.cumsum(sizes)[:-1]
    gaps = np.isnan(table).sum(0)
    table = without_wild(table, np.where(weights > 0, labels, -1))
    wild = np.split(np.isnan(table).sum(0) - gaps, cuts)
    weights = weights * ~np.isnan(table).all(1)
    if not weights.any():
        raise ValueError("X must have a finite reading in some row that counts")
    order, weights = distinct_rows(table, labels, weights)
    labels = labels[order]
    parts = np.split(table, cuts, axis=1)
    trainers = [ViewTrainer.of(part[order], labels, weights, n_classes, settings, rng) for part in parts]
    del table, parts
    measured = [trainer for trainer in trainers if trainer]

    is_log = any(is_series(trainer.rows, trainer.labels, order[trainer.present], rng) for trainer in measured)
    places = fold_places(labels, order if is_log else None, rng)
    folds = held_out(places, _FOLDS, _ENOUGH_HELD) if settings.calibrate else []
    key = key_from(rng)
    with progress_bar("learning", len(measured) * (len(folds) + 2), settings.progress, unit="stage") as bar:
        if settings.calibrate:
            _choose(measured, places, key, rng)
        bar.update(len(measured))
        usual = np.transpose([(trainer or measured[0]).usual_weights for trainer in trainers])
        view_weights, prior_weight = usual, float(not settings.plain)
        familiar: list[Familiar | None] = [None] * len(trainers)
        if folds:
            held, evidence, familiar = _validate(trainers, folds, key, rng, bar)
            errors = evidence.errors.reshape(usual.size, len(held), n_classes)
            factors, _ = HeldOut.of(labels, weights, held, n_classes).calibrate(
                errors, usual.ravel(), evidence.possible
            )
            view_weights, prior_weight = factors[:-1].reshape(usual.shape), factors[-1]

        views = [View(n_classes)] * len(trainers)
        choices: list[dict[str, Any]] = [{} for _ in trainers]
        histories = []
        for position, trainer in enumerate(trainers):
            if trainer:
                model, history = trainer.learn(np.ones(len(labels), bool), settings.steps, key, rng)
                means = class_means(trainer.rows, trainer.labels, n_classes)
                references = reference_rows(trainer.rows, trainer.labels, n_classes, rng)
                views[position] = View(n_classes, trainer.screen, model, means, references, familiar[position])
                choices[position] = trainer.choices(model) | {"wild_readings": int(wild[position].sum())}
                histories.append(history)
                bar.update()
    return Trained(views, view_weights, prior_weight, choices, _mean_history(histories, measured))


def _validate(
    trainers: list[ViewTrainer | None],
    folds: list[np.ndarray],
    key: PRNGKeyArray,
    rng: np.random.RandomState,
    bar: tqdm,
) -> tuple[np.ndarray, Evidence, list[Familiar | None]]:
    """The held-out rows, the evidence on them from models that did not see them, and how strange they seemed."""
    n_classes = next(trainer.n_classes for trainer in trainers if trainer)
    tested = [np.flatnonzero(fold)[some_rows(int(fold.sum()), _MOST_HELD, rng)] for fold in folds]
    length = max(map(len, tested))
    evidence = []
    measures: list[list[np.ndarray]] = [[np.zeros((0, 3))] for _ in trainers]
    for fold, held in zip(folds, tested, strict=True):
        opinions = [no_opinion(len(held), n_classes, KINDS)] * len(trainers)
        for position, trainer in enumerate(trainers):
            if trainer and (trainer.present & ~fold).any():
                model, _ = trainer.learn(~fold, trainer.fold_steps, key, rng)
                rows = trainer.rows_at(held)
                errors = model.errors(rows, length)
                opinions[position] = Opinion(trainer.present[held], errors, model.state.class_counts)
                measures[position].append(strangeness(model, trainer.screen.gaussian, rows, errors[0]))
            bar.update(trainer is not None)
        evidence.append(Evidence.of(opinions))
    errors, possible = zip(*evidence, strict=True)
    familiar = [
        Familiar.of(found, ALARM_SHARE / len(trainers)) if len(found) >= _LEAST_HELD else None
        for found in map(np.concatenate, measures)
    ]
    return np.concatenate(tested), Evidence(np.concatenate(errors, axis=2), np.concatenate(possible)), familiar


def _choose(trainers: list[ViewTrainer], places: np.ndarray, key: PRNGKeyArray, rng: np.random.RandomState) -> None:
    """Choosing needs only NumPy, on small matrices, so it takes one core while JAX compiles on another."""
    with threadpool_limits(1), ThreadPoolExecutor(1) as pool:
        chosen = pool.map(lambda trainer: trainer.choose(places, rng), trainers)
        trainers[0].compile(key, math.ceil(len(places) / _FOLDS))
        list(chosen)


def _mean_history(histories: list, trainers: list[ViewTrainer]) -> MultiViewInfo:
    counts = [len(trainer.rows) for trainer in trainers]
    mean = jax.tree.map(lambda *figures: np.average(figures, 0, counts).astype(figures[0].dtype), *histories)
    return MultiViewInfo(**vars(mean), decorrelation=np.zeros_like(mean.loss))  # type: ignore[arg-type]
