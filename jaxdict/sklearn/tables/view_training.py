"""Settles one view's rule, features and dictionaries, and learns its models."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from ...classify.fddl import FDDL, FDDLInfo
from .choosing import USUAL_WEIGHTS, choose_recipe
from .features import Features, Recipe
from .model import ViewModel, class_errors, learn_dictionaries
from .rows import in_chunks, repeated_by_weight
from .scaling import Scale
from .screen import Screen

_FEW_PER_CLASS = 50
_MOST_ATOMS = 4096
_MOST_GLOBAL_CLASSES = 50
_LARGE = 8192  # Rows. A larger table feeds more atoms, and compiling for each view costs it less than padding would.
_PLAIN_WEIGHT = 10.0
_FEW_ROWS = 20  # A view with this many is given half the usual weight, until validation says otherwise.


class Settings(NamedTuple):
    """The estimator's. None leaves the choice to the data."""

    atoms_per_class: int | None
    l1: float | None
    fisher: float | None
    mean_weight: float | None
    local: bool | None
    steps: int
    landmarks: int
    calibrate: bool
    plain: bool
    progress: bool


@dataclasses.dataclass
class ViewTrainer:
    """The rows that have a view, from which the folds' models and the final one are learned."""

    present: np.ndarray  # For each row of the table.
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    n_classes: int
    screen: Screen
    settings: Settings
    recipe: Recipe | None  # None for the papers' features.

    @staticmethod
    def of(
        readings: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        n_classes: int,
        settings: Settings,
        rng: np.random.RandomState,
    ) -> "ViewTrainer | None":
        """None if no row has the view."""
        present = ~np.isnan(readings).all(1)
        if not present.any():
            return None
        readings = readings if present.all() else readings[present]
        screen = Screen.of(readings, labels[present], rng)
        recipe = None if settings.plain else Recipe(Scale.COSINE if screen.is_sparse else Scale.STANDARD)
        rows = screen.completed(readings, np.float32)
        return ViewTrainer(present, rows, labels[present], weights[present], n_classes, screen, settings, recipe)

    def choose(self, places: np.ndarray, rng: np.random.RandomState) -> None:
        if self.recipe:
            self.recipe = choose_recipe(
                self.rows, self.labels, self.weights, places[self.present], self.recipe, self.settings.landmarks, rng
            )

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        """Of the table's rows at these positions, those that have the view."""
        return self.rows[(np.cumsum(self.present) - 1)[positions[self.present[positions]]]]

    @property
    def usual_weights(self) -> tuple[float, ...]:
        if self.recipe is None:
            return _PLAIN_WEIGHT, 0, 0
        trust = len(self.rows) / (len(self.rows) + _FEW_ROWS)
        return tuple(trust * weight for weight in (*USUAL_WEIGHTS, _PLAIN_WEIGHT * self._has_partner))

    @property
    def _has_partner(self) -> bool:
        """On a few rows of many counts, such as words, the global rule adds to what the local one knows."""
        count, columns = self.rows.shape
        is_undersampled = count < min(columns, _FEW_PER_CLASS * self.n_classes)
        is_open = self.settings.local is None and self.settings.calibrate and self.recipe is not None
        return is_open and is_undersampled and self.screen.is_sparse and self.n_classes <= _MOST_GLOBAL_CLASSES

    @property
    def fold_steps(self) -> int:
        """Dictionaries that start from the rows gain most in their first steps."""
        return min(self.settings.steps, 4) if self._fddl().local else self.settings.steps

    def _fddl(self) -> FDDL:
        """Its shape follows the whole table, so that views share their compiled code."""
        local = self.recipe is not None if self.settings.local is None else self.settings.local
        count = len(self.present)
        atoms = min(128 if count > _LARGE else 64, _power_of_two(2 * count / self.n_classes))
        atoms = max(min(atoms, _power_of_two(_MOST_ATOMS / self.n_classes)), 8)
        usual = (atoms, 0.03, 0.01, 0.0) if local else (20, 0.01, 0.05, 0.3)
        chosen: list[Any] = [
            default if given is None else given for given, default in zip(self.settings[:4], usual, strict=True)
        ]
        return FDDL(self.n_classes, *chosen[:3], local=local, mean_weight=chosen[3])

    @property
    def _landmarks(self) -> int:
        return min(self.settings.landmarks, 128 * (len(self.present) // 128 + 1))

    @property
    def _padded_shape(self) -> tuple[int, int]:
        """Of the signals, in every fold."""
        length = len(self.present) if len(self.present) <= _LARGE else len(self.rows)
        columns = self.rows.shape[1]
        return length, 16 * ((self._landmarks or columns) // 16 + 1) if self.recipe else columns

    def compile(self, key: PRNGKeyArray, held: int) -> None:
        """Learns and predicts on blank signals, if the table is small enough for compiling to matter."""
        if len(self.present) <= _LARGE:
            signals = np.zeros(self._padded_shape, np.float32)
            state, _ = learn_dictionaries(self._fddl(), signals, np.full(len(signals), -1), key, steps=1)
            class_errors(self._fddl(), state, signals[:held])

    def learn(
        self, used: np.ndarray, steps: int, key: PRNGKeyArray, rng: np.random.RandomState
    ) -> tuple[ViewModel, FDDLInfo]:
        """From those of the table's rows that are `used`."""
        kept = np.flatnonzero(used[self.present])
        kept = kept[repeated_by_weight(self.labels[kept], self.weights[kept], rng)]
        rows = self.rows[kept]
        labels = self.labels[kept]
        if self.recipe is None:
            features = Features.plain(rows, self.screen.is_sparse)
        else:
            features = Features.of(rows, labels, self.n_classes, self.recipe, self._landmarks, rng)
        length, width = self._padded_shape
        signals = in_chunks(lambda part: features.signals(features.coordinates(part), width), rows, width, length)
        labels = np.pad(labels, (0, len(signals) - len(rows)), constant_values=-1)
        del rows
        state, history = learn_dictionaries(self._fddl(), signals, labels, key, steps)
        partner = None
        if self._has_partner:
            partner, _ = dataclasses.replace(self, recipe=None).learn(used, self.settings.steps, key, rng)
        return ViewModel(features, self._fddl(), state, partner), history

    def choices(self, model: ViewModel) -> dict[str, Any]:
        features, fddl, _, partner = model
        recipe = self.recipe or Recipe(features.scaling.scale)
        return {
            "rule": "both" if partner else "local" if fddl.local else "global",
            "scale": recipe.scale.value,
            "metric": recipe.metric.value,
            "landmarks": len(features.kernel.landmarks) if features.kernel else 0,
            "sharpness": recipe.sharpness if features.kernel else None,
            "ridge": None if features.whitener is None else recipe.ridge,
            "atoms_per_class": fddl.atoms_per_class,
            **{name: float(f"{getattr(fddl, name):.6g}") for name in ("l1", "fisher", "mean_weight")},
        }


def _power_of_two(limit: float) -> int:
    """The largest that is no more than `limit`, and at least 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)
