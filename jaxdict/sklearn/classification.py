"""Fisher dictionary classifiers for raw tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from .._core.checks import as_count, as_shape
from ..classify.fddl import FDDL
from ..classify.multiview import MultiViewState
from .common import unmasked
from .features import FirstReleaseView
from .tables.explaining import Explanation, explain, labelled_like
from .tables.reading import NUMBERS, as_frame, as_numbers, by_name, checked_weights, class_weights, name_row
from .tables.training import train
from .tables.view_training import Settings
from .tables.views import Evidence, View, Witness

_CHUNK_ENTRIES = 1 << 21


class FDDLClassifier(ClassifierMixin, BaseEstimator):
    """Fisher discrimination dictionary learning, for unscaled data and any labels.

    NaN marks a missing entry, and a wild reading counts as one. The rule, the scaling and the lifting follow the
    training data: see [Classification](classification.md#what-it-chooses). Store a fitted one by `pickle`.

    Args:
        atoms_per_class: As in `FDDL`; so are `l1`, `fisher`, `mean_weight` and `local`. None leaves it to the data.
        max_iter: Steps of `fit`.
        landmarks: Rows are lifted to at most this many RBF kernel features, because classes overlap as subspaces in
            few dimensions. 0 turns that off.
        calibrate: Choose the features, and weigh the views and the class frequencies, by cross-validation on the
            training data. Without it, `fit` is quicker, probabilities are rough, and there is no `novelty`.
        plain: Use the papers' method: standardised rows at unit norm, the global rule unless `local` is set, and a
            plain sum over the views. Turning off both `landmarks` and `calibrate` comes to the same.
        class_weight: A dict from label to weight, or "balanced" to treat all classes as equally frequent. It
            multiplies each class's odds.
        progress: Show a progress bar during `fit`.
        random_state: Seeds the start, the landmarks and the folds.

    Attributes:
        classes_: The labels, sorted.
        choices_: For each view, a dict of the settings that it ended with, and of how many readings were wild.
        state_: The `MultiViewState`, without the training rows' codes.
        history_: Its training history.
        view_weights_: What each view's class errors are multiplied by, to give log odds.
        centroid_weights_: Likewise, its squared distances from the classes' centroids.
        global_weights_: Likewise, its errors by the global rule, where it uses both rules.
        intercept_: The log odds of each class before any reading.

    Examples:
        >>> X, y = [[1, 20], [2, 21], [8, 50], [9, 48]], ["low", "low", "high", "high"]
        >>> jd.sklearn.FDDLClassifier(random_state=0).fit(X, y).predict([[8, 47]]).tolist()
        ['high']

    References:
        [Yang et al. 2011](references.md#classification).
    """

    def __init__(
        self,
        atoms_per_class: int | None = None,
        *,
        l1: float | None = None,
        fisher: float | None = None,
        mean_weight: float | None = None,
        local: bool | None = None,
        max_iter: int = 10,
        landmarks: int = 512,
        calibrate: bool = True,
        plain: bool = False,
        class_weight: Mapping[Any, float] | str | None = None,
        progress: bool = False,
        random_state: Any = None,
    ) -> None:
        self.atoms_per_class = atoms_per_class
        self.l1 = l1
        self.fisher = fisher
        self.mean_weight = mean_weight
        self.local = local
        self.max_iter = max_iter
        self.landmarks = landmarks
        self.calibrate = calibrate
        self.plain = plain
        self.class_weight = class_weight
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns a dictionary for each view, from the rows that have it.

        Args:
            X: `(samples, columns)`.
            y: A label for each row.
            sample_weight: How many times each row counts. 0 leaves it out.

        Returns:
            This estimator.
        """
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if np.ma.is_masked(y):
            raise ValueError("y has masked labels; drop those rows")
        settings = self._settings()
        table, sizes = self._checked(X, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_consistent_length(table, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        weights = checked_weights(sample_weight, len(y))
        totals = np.bincount(labels, weights)
        odds = class_weights(self.class_weight, classes, y, totals)

        trained = train(table, sizes, labels, weights, settings, check_random_state(self.random_state))
        self.classes_ = classes
        self.n_iter_ = settings.steps
        self.views_: Sequence[Witness] = trained.views
        self.choices_ = dict(zip(self._view_names(len(sizes)), trained.choices, strict=True))
        self.state_ = MultiViewState(tuple(map(View.state, trained.views, sizes)))
        self.history_ = trained.history
        self.view_weights_, self.centroid_weights_, self.global_weights_ = trained.weights
        with np.errstate(divide="ignore"):
            self.intercept_ = np.log((totals > 0) * (totals / totals.sum()) ** trained.prior_weight * odds)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Classifies each row.

        Args:
            X: `(samples, columns)`.

        Returns:
            The likeliest label of each.
        """
        best = np.concatenate([scores.argmax(1) for _, _, scores in self._scored_chunks(X)])
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The softmax of the negated, weighted class errors.

        Args:
            X: `(samples, columns)`.

        Returns:
            The probability of each of `classes_`, `(samples, classes)`.
        """
        return np.concatenate([softmax(scores, axis=1) for _, _, scores in self._scored_chunks(X)])

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores for ranking, as in an ROC curve.

        Args:
            X: `(samples, columns)`.

        Returns:
            Log probabilities; for two classes, the log odds of the second.
        """
        scores = np.concatenate([log_softmax(scores, axis=1) for _, _, scores in self._scored_chunks(X)])
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def novelty(self, X: Any) -> np.ndarray:
        """How unlike every class each row is, in the view where it is strangest. A wild reading does count here.

        Args:
            X: `(samples, columns)`.

        Returns:
            A score for each row. It is near 0 for a typical one, and over 1 for about 1% of rows like those in `fit`.
        """
        views = self._present_day_views("novelty")
        if all(view.familiar is None for view in views):
            raise ValueError(
                "novelty needs held-out rows: fit with calibrate=True and plain=False, on 20 distinct rows or more"
            )
        scores = [[view.novelty(part) for view, part in zip(views, parts, strict=True)] for parts in self._chunks(X)]
        return np.fmax.reduce(np.concatenate(scores, axis=1))

    def explain(self, X: Any, against: Any = None) -> Explanation:
        """Divides the log odds of each row's label over a rival class among the views and the columns.

        Args:
            X: `(samples, columns)`.
            against: The rival's label, such as that of normal running. By default, and for a row that gets this very
                label, it is the next likeliest class.

        Returns:
            The parts, and which readings were wild.
        """
        views = self._present_day_views("explain")
        if len(self.classes_) < 2 or (against is not None and against not in self.classes_.tolist()):
            raise ValueError(f"explain needs two classes, and against must be one of {self.classes_}, got {against!r}")
        rival = None if against is None else self.classes_.tolist().index(against)
        chunks = [explain(views, self._weights(), self.classes_, rival, *chunk) for chunk in self._scored_chunks(X)]
        explanation = Explanation(*map(np.concatenate, zip(*chunks, strict=True)))
        if not hasattr(X, "iloc"):
            return explanation
        frame = as_frame(X)
        return labelled_like(frame, explanation, list(self.choices_), self._column_names(frame))

    def _present_day_views(self, method: str) -> list[View]:
        check_is_fitted(self, "views_")
        views = [view for view in self.views_ if isinstance(view, View)]
        if not views:
            raise ValueError(f"{method} needs what jaxdict 0.1.0 did not keep; fit this estimator again")
        return views

    def _chunks(self, X: Any) -> Iterator[list[np.ndarray]]:
        """Each view's columns, some rows at a time."""
        check_is_fitted(self, "views_")
        table, sizes = self._checked(X, reset=False)
        is_known = np.repeat([state.class_counts.any() for state in self.state_.views], sizes)
        if not is_known.all() and len(rows := np.flatnonzero(np.isnan(table[:, is_known]).all(1))):
            raise ValueError(f"{name_row(X, rows[0])} of X has only views that no training row had")
        size = max(_CHUNK_ENTRIES // max(table.shape[1], self.landmarks, 4 * len(sizes) * len(self.classes_)), 1)
        for start in range(0, len(table), size):
            yield np.split(table[start : start + size], np.cumsum(sizes)[:-1], axis=1)

    def _scored_chunks(self, X: Any) -> Iterator[tuple[list[np.ndarray], np.ndarray, np.ndarray]]:
        """Each chunk, with its weighted errors, `(views, rows, classes)`, and its log odds."""
        for parts in self._chunks(X):
            witnesses = zip(self.views_, parts, self._weights(), strict=True)
            (errors,), possible = Evidence.of([view.opinion(part, weights) for view, part, weights in witnesses])
            yield parts, errors, np.where(possible, self.intercept_ - errors.sum(0), -np.inf)

    def _weights(self) -> np.ndarray:
        return np.stack([self.view_weights_, self.centroid_weights_, self.global_weights_], axis=1)

    def _settings(self) -> Settings:
        landmarks = as_count("landmarks", self.landmarks, 0)
        plain = bool(self.plain or not (landmarks or self.calibrate))
        dictionaries = self.atoms_per_class, self.l1, self.fisher, self.mean_weight, self.local
        steps = as_count("max_iter", self.max_iter)
        return Settings(*dictionaries, steps, landmarks, bool(self.calibrate) and not plain, plain, bool(self.progress))

    def _table(self, X: Any, reset: bool) -> tuple[np.ndarray, list[int]]:
        """The views side by side, and their sizes."""
        table = validate_data(self, as_numbers(unmasked(X)), reset=reset, **NUMBERS)
        return table, [table.shape[1]]

    def _view_names(self, count: int) -> list[Any]:
        return list(range(count))

    def _column_names(self, frame: Any) -> Any:
        return getattr(self, "feature_names_in_", frame.columns)

    def _checked(self, X: Any, reset: bool) -> tuple[np.ndarray, list[int]]:
        table, sizes = self._table(X if reset else as_frame(X), reset)
        if len(empty := np.flatnonzero(np.isnan(table).all(1))):
            raise ValueError(f"{name_row(X, empty[0])} of X has nothing measured; drop such rows ({len(empty)} in all)")
        return table, sizes

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "features_" in state:  # Fitted by jaxdict 0.1.0.
            penalties = {name: state[name] for name in ("l1", "fisher", "mean_weight")}
            fddl = FDDL(len(state["classes_"]), state["atoms_per_class"], **penalties)
            parts = zip(state.pop("features_"), state["state_"].views, strict=True)
            state["views_"] = [FirstReleaseView(features, fddl, view) for features, view in parts]
            state["centroid_weights_"], state["global_weights_"] = np.zeros((2, len(state["views_"])))
        super().__setstate__(FDDLClassifier().get_params() | state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class MixedRateClassifier(FDDLClassifier):
    """Classifies rows of one wide table whose groups of columns, or views, are measured at different rates.

    A view that was not measured in a row is all NaN there, as an outer join on time leaves it. No view is imputed, and
    no row is dropped. After `fit`, a frame may lack the columns of whole views. The other arguments are those of
    `FDDLClassifier`.

    Args:
        view_sizes: The number of columns in each view, from left to right.
        view_columns: Or, for a DataFrame, each view's column names, as a list or a dict of lists.
            Other columns are ignored. With neither, the table is one view.

    Examples:
        >>> X, y = [[1, 20], [2, np.nan], [8, 50], [9, np.nan]], ["low", "low", "high", "high"]
        >>> jd.sklearn.MixedRateClassifier((1, 1), random_state=0).fit(X, y).predict([[8, np.nan]]).tolist()
        ['high']

    References:
        [Yang et al. 2019](references.md#classification).
    """

    def __init__(
        self,
        view_sizes: Sequence[int] | None = None,
        *,
        view_columns: Sequence[Sequence[Any]] | Mapping[Any, Sequence[Any]] | None = None,
        atoms_per_class: int | None = None,
        l1: float | None = None,
        fisher: float | None = None,
        mean_weight: float | None = None,
        local: bool | None = None,
        max_iter: int = 10,
        landmarks: int = 512,
        calibrate: bool = True,
        plain: bool = False,
        class_weight: Mapping[Any, float] | str | None = None,
        progress: bool = False,
        random_state: Any = None,
    ) -> None:
        self.view_sizes = view_sizes
        self.view_columns = view_columns
        super().__init__(
            atoms_per_class,
            l1=l1,
            fisher=fisher,
            mean_weight=mean_weight,
            local=local,
            max_iter=max_iter,
            landmarks=landmarks,
            calibrate=calibrate,
            plain=plain,
            class_weight=class_weight,
            progress=progress,
            random_state=random_state,
        )

    def _table(self, X: Any, reset: bool) -> tuple[np.ndarray, list[int]]:
        is_frame = hasattr(X, "columns")
        if self.view_columns is not None and self.view_sizes is not None:
            raise ValueError("view_columns needs view_sizes to be None")
        if self.view_columns is not None and not is_frame:
            raise ValueError(
                f"view_columns needs X to be a DataFrame, got {type(X).__name__}; "
                'in a pipeline, call its set_output(transform="pandas")'
            )
        if self.view_columns is not None and reset:
            self.n_features_in_ = len(X.columns)
            self.feature_names_in_ = np.array(X.columns, object)
            if not all(isinstance(name, str) for name in X.columns):
                del self.feature_names_in_
            return by_name(X, self._groups(), fitted_on=None)
        if not reset and is_frame and (groups := self._groups()):
            return by_name(X, groups, getattr(self, "feature_names_in_", ()))

        table, whole = super()._table(X, reset)
        sizes = list(as_shape("view_sizes", whole if self.view_sizes is None else self.view_sizes))
        if sum(sizes) != table.shape[1]:
            raise ValueError(f"view_sizes must add up to the {table.shape[1]} columns of X, got {self.view_sizes}")
        return table, sizes

    def _groups(self) -> list[list[Any]]:
        """Each view's column names, or nothing if they are not known."""
        if self.view_columns is not None:
            groups = self.view_columns.values() if isinstance(self.view_columns, Mapping) else self.view_columns
            return [[group] if isinstance(group, str) else list(group) for group in groups]
        if self.view_sizes is None or not hasattr(self, "feature_names_in_"):
            return []
        return [list(names) for names in np.split(self.feature_names_in_, np.cumsum(self.view_sizes)[:-1])]

    def _view_names(self, count: int) -> list[Any]:
        return list(self.view_columns if isinstance(self.view_columns, Mapping) else range(count))

    def _column_names(self, frame: Any) -> Any:
        return [name for group in self._groups() for name in group] or super()._column_names(frame)
