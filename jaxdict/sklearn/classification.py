"""Fisher dictionary classifiers for raw tables."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from .._core.checks import as_count, as_shape
from ..classify.fddl import FDDL
from ..classify.multiview import MultiView
from ..training.fit import fit
from .common import key_from, precision_of, to_numpy, unmasked
from .features import ViewFeatures

_FOLDS = 3
_PLAIN_WEIGHT = 10.0  # Turns the class errors of unit signals into rough log odds.


class FDDLClassifier(ClassifierMixin, BaseEstimator):
    """Fisher discrimination dictionary learning, for unscaled data and any labels. NaN marks a missing entry.

    Args:
        atoms_per_class: As in `FDDL`; so are `l1`, `fisher` and `mean_weight`.
        max_iter: Steps of `fit`.
        landmarks: Dense data of at most 200 features are lifted to this many RBF kernel features,
            because classes overlap as subspaces in few dimensions. 0 turns that off.
        calibrate: Weigh each view's errors, and the class frequencies, by three-fold
            cross-validation on the training data. With this and `landmarks` off, the rule is the papers'.
        random_state: Seeds the start, the landmarks and the folds.

    Attributes:
        classes_: The labels, sorted.
        state_: The `MultiViewState`.
        history_: Its training history.
        view_weights_: What each view's class errors are multiplied by, to give log odds.

    Examples:
        >>> X, y = [[1, 20], [2, 21], [8, 50], [9, 48]], ["low", "low", "high", "high"]
        >>> jd.sklearn.FDDLClassifier(1, calibrate=False, random_state=0).fit(X, y).predict([[8, 47]]).tolist()
        ['high']

    References:
        [Yang et al. 2011](references.md#classification).
    """

    def __init__(
        self,
        atoms_per_class: int = 20,
        *,
        l1: float = 0.01,
        fisher: float = 0.05,
        mean_weight: float = 0.3,
        max_iter: int = 10,
        landmarks: int = 512,
        calibrate: bool = True,
        random_state: Any = None,
    ) -> None:
        self.atoms_per_class = atoms_per_class
        self.l1 = l1
        self.fisher = fisher
        self.mean_weight = mean_weight
        self.max_iter = max_iter
        self.landmarks = landmarks
        self.calibrate = calibrate
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Learns a dictionary for each view, from the rows that have it.

        Args:
            X: `(samples, columns)`.
            y: A label for each row.

        Returns:
            This estimator.
        """
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if np.ma.is_masked(y):
            raise ValueError("y has masked labels; drop those rows")
        views, present = self._checked(X, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_consistent_length(present, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        rng = check_random_state(self.random_state)
        landmarks = as_count("landmarks", self.landmarks, 0)
        self.features_ = [ViewFeatures(view[has], landmarks, rng) for view, has in zip(views, present.T, strict=True)]
        self.n_iter_ = as_count("max_iter", self.max_iter)
        signals, masks = self._signals(views)

        with precision_of(signals[0]):
            learner = self._learner()
            key = key_from(rng)
            rows = [np.flatnonzero(has) if has.any() else np.array([-1]) for has in present.T]

            def learn(labels: np.ndarray) -> Any:
                own = [np.where(kept < 0, -1, labels[kept]) for kept in rows]
                X = _take(signals, rows)
                mask = _take(masks, rows)
                return fit(
                    learner, learner.init(key, X, own, mask), X, labels=own, mask=mask, key=key, steps=self.n_iter_
                )

            self.state_, self.history_ = to_numpy(learn(labels))
            self.view_weights_ = np.full(len(views), _PLAIN_WEIGHT)
            self.intercept_ = np.zeros(len(self.classes_))
            if self.calibrate:
                errors = np.zeros((len(y), len(views), len(self.classes_)))
                folds = np.empty_like(labels)
                folds[np.lexsort((rng.permutation(len(y)), labels))] = np.arange(len(y)) % _FOLDS
                for held in (folds == fold for fold in np.unique(folds)):
                    state, _ = learn(np.where(held, -1, labels))
                    parts = [np.flatnonzero(held)] * len(views)
                    errors[held] = learner.view_errors(state, _take(signals, parts), present[held], _take(masks, parts))
                self.view_weights_, self.intercept_ = _calibrate(errors, labels)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Classifies each row.

        Args:
            X: `(samples, columns)`.

        Returns:
            The likeliest label of each.
        """
        best = self._log_odds(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The softmax of the negated, weighted class errors.

        Args:
            X: `(samples, columns)`.

        Returns:
            The probability of each of `classes_`, `(samples, classes)`.
        """
        return softmax(self._log_odds(X), axis=1)

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores for ranking, as in an ROC curve.

        Args:
            X: `(samples, columns)`.

        Returns:
            Log probabilities; for two classes, the log odds of the second.
        """
        scores = log_softmax(self._log_odds(X), axis=1)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _log_odds(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        views, present = self._checked(X, reset=False)
        signals, masks = self._signals([view.astype(self.state_.views[0].dictionary.dtype) for view in views])
        with precision_of(signals[0]):
            errors = np.asarray(self._learner().class_errors(self.state_, signals, present, masks, self.view_weights_))
        if len(unclassifiable := np.flatnonzero(np.isinf(errors).all(1))):
            raise ValueError(f"{_name_row(X, unclassifiable[0])} of X has only views that no training row had")
        return self.intercept_ - errors

    def _learner(self) -> MultiView:
        return MultiView(
            FDDL(len(self.classes_), self.atoms_per_class, self.l1, self.fisher, mean_weight=self.mean_weight)
        )

    def _signals(self, views: list[np.ndarray]) -> tuple[list[Any], list[Any]]:
        pairs = [features(view) for features, view in zip(self.features_, views, strict=True)]
        return [signals for signals, _ in pairs], [mask for _, mask in pairs]

    def _views(self, X: Any, reset: bool) -> list[np.ndarray]:
        return [
            validate_data(self, unmasked(X), reset=reset, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")
        ]

    def _checked(self, X: Any, reset: bool) -> tuple[list[np.ndarray], np.ndarray]:
        views = self._views(X, reset)
        present = np.stack([~np.isnan(view).all(1) for view in views], axis=1)
        if len(empty := np.flatnonzero(~present.any(1))):
            raise ValueError(
                f"{_name_row(X, empty[0])} of X has nothing measured; drop such rows ({len(empty)} in all)"
            )
        return views, present

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class MixedRateClassifier(FDDLClassifier):
    """Classifies rows of one wide table whose groups of columns, or views, are measured at different rates.

    A view that was not measured in a row is all NaN there, as an outer join on time leaves it.
    Nothing is imputed, and no row is dropped. The other arguments are those of `FDDLClassifier`.

    Args:
        view_sizes: The number of columns in each view, from left to right.
        view_columns: Or, for a DataFrame, each view's column names, as a list or a dict of lists.
            Other columns are ignored. With neither, the table is one view.

    Examples:
        >>> X, y = [[1, 20], [2, np.nan], [8, 50], [9, np.nan]], ["low", "low", "high", "high"]
        >>> model = jd.sklearn.MixedRateClassifier((1, 1), atoms_per_class=1, calibrate=False, random_state=0)
        >>> model.fit(X, y).predict([[8, np.nan]]).tolist()
        ['high']

    References:
        [Yang et al. 2019](references.md#classification).
    """

    def __init__(
        self,
        view_sizes: Sequence[int] | None = None,
        *,
        view_columns: Sequence[Sequence[Any]] | Mapping[Any, Sequence[Any]] | None = None,
        atoms_per_class: int = 20,
        l1: float = 0.01,
        fisher: float = 0.05,
        mean_weight: float = 0.3,
        max_iter: int = 10,
        landmarks: int = 512,
        calibrate: bool = True,
        random_state: Any = None,
    ) -> None:
        self.view_sizes = view_sizes
        self.view_columns = view_columns
        super().__init__(
            atoms_per_class,
            l1=l1,
            fisher=fisher,
            mean_weight=mean_weight,
            max_iter=max_iter,
            landmarks=landmarks,
            calibrate=calibrate,
            random_state=random_state,
        )

    def _views(self, X: Any, reset: bool) -> list[np.ndarray]:
        sizes = self.view_sizes
        if self.view_columns is not None:
            if sizes is not None or not hasattr(X, "columns"):
                raise ValueError("view_columns needs X to be a DataFrame, and view_sizes to be None")
            groups = self.view_columns.values() if isinstance(self.view_columns, Mapping) else self.view_columns
            names = [[group] if isinstance(group, str) else list(group) for group in groups]
            if unknown := [name for group in names for name in group if name not in X.columns]:
                raise ValueError(f"view_columns names columns that X lacks: {unknown}")
            X = X[[name for group in names for name in group]]
            sizes = [len(group) for group in names]
        (table,) = super()._views(X, reset)
        ends = np.cumsum(as_shape("view_sizes", table.shape[1] if sizes is None else sizes))
        if ends[-1] != table.shape[1]:
            raise ValueError(f"view_sizes must add up to the {table.shape[1]} columns of X, got {sizes}")
        return np.split(table, ends[:-1], axis=1)


def _take(arrays: list[Any], rows: list[np.ndarray]) -> list[Any]:
    """Some rows of each array, with zeros for row -1, which stands in where a view has none."""
    return [
        None if array is None else np.where(kept[:, None] < 0, array.dtype.type(0), array[kept])
        for array, kept in zip(arrays, rows, strict=True)
    ]


def _name_row(X: Any, position: np.integer) -> str:
    return f"row {position}" + (f" (index {X.index[position]})" if hasattr(X, "iloc") else "")


def _calibrate(errors: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The view weights and class intercepts under which held-out `errors` make the labels likeliest."""
    log_shares = np.log(np.bincount(labels) / len(labels))
    usable = np.isfinite(errors).all((1, 2))
    evidence = np.concatenate([-errors, np.broadcast_to(log_shares, errors[:, :1].shape)], axis=1)[usable]
    truth = np.eye(len(log_shares))[labels[usable]]
    usual = np.append(np.full(errors.shape[1], _PLAIN_WEIGHT), 0.5)

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        # Logarithms keep the weights positive, and a unit prior on them steadies small data sets.
        weights = usual * np.exp(logs)
        scores = log_softmax(weights @ evidence, axis=1)
        gradient = weights * np.einsum("nc,nvc->v", np.exp(scores) - truth, evidence)
        return logs @ logs / 2 - np.sum(truth * scores), logs + gradient

    weights = usual * np.exp(minimize(cost, np.zeros_like(usual), jac=True, bounds=[(-6, 6)] * len(usual)).x)
    return weights[:-1], weights[-1] * log_shares
