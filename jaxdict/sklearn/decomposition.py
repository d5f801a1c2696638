"""Sparse coding and dictionary learning as scikit-learn transformers."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from .._core.checks import as_count, as_weights
from .._core.codes import Codes, Status
from .._core.frames import column_names, with_columns
from ..coders.base import Coder
from ..coders.encode import encode, penalties_of
from ..coders.lasso import Lasso
from ..coders.omp import OMP
from ..learners.alternating import Alternating
from ..learners.dictionaries import sample_dictionary
from ..learners.upkeep import Upkeep
from ..training.fit import fit
from ..training.streaming import fit_stream
from ..updates.base import UpdateRule
from ..updates.block_descent import BlockDescent
from .common import key_from, precision_of, to_numpy, unmasked


class _CodingTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Codes signals over the dictionary that a subclass gives or learns."""

    alpha: Any
    n_nonzero_coefs: int | None
    coder: Coder | None

    def _atoms(self) -> np.ndarray:
        raise NotImplementedError

    def transform(self, X: Any) -> np.ndarray:
        """Codes each row.

        Args:
            X: `(samples, features)`. NaN marks a missing entry.

        Returns:
            The dense codes, `(samples, atoms)`.
        """
        check_is_fitted(self)
        X, mask = self._checked(X, reset=False)
        with precision_of(X):
            return np.array(self._encode(X, mask).dense(), X.dtype)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Decodes each row.

        Args:
            X: Codes, as `transform` gives them.

        Returns:
            The signals that they stand for, with no entries missing.
        """
        check_is_fitted(self)
        codes = check_array(unmasked(X))
        atoms = self._atoms()
        if codes.shape[1] != len(atoms):
            raise ValueError(f"X must hold codes over {len(atoms)} atoms, got shape {codes.shape}")
        return codes @ atoms

    def score(self, X: Any, y: Any = None) -> float:
        """The share of the energy that the codes explain, `1 − |X − ZD|² / |X|²`.

        Args:
            X: As for `transform`.
            y: Ignored.

        Returns:
            One number for all the rows; 1 is a perfect fit.
        """
        check_is_fitted(self)
        X, mask = self._checked(X, reset=False)
        energy = np.nansum(np.square(X, dtype=float))
        return float(1 - self._squared_residuals(X, self._encode(X, mask)).sum() / energy) if energy else 1.0

    def score_samples(self, X: Any) -> np.ndarray:
        """How well the dictionary explains each row: the negative of the coder's objective, `−½|x − zD|² − penalty(z)`.

        Lower is more anomalous, as in scikit-learn's outlier detectors. The squared residual of a row with missing
        entries is scaled up to the full width. Even so, fewer entries are easier to fit, so an anomaly with many gaps
        stands out less.

        Args:
            X: As for `transform`.

        Returns:
            A score for each row, or NaN for one with nothing observed.
        """
        check_is_fitted(self)
        X, mask = self._checked(X, reset=False)
        codes = self._encode(X, mask)
        with precision_of(X):
            penalties = np.asarray(penalties_of(self._coder(), codes))
        observed = np.ones(len(X)) if mask is None else mask.mean(1)
        observed = np.where((observed > 0) & (np.asarray(codes.status) < Status.NON_FINITE), observed, np.nan)
        return -self._squared_residuals(X, codes) / observed / 2 - penalties

    def _squared_residuals(self, X: np.ndarray, codes: Codes) -> np.ndarray:
        with precision_of(X):
            fits = np.asarray(codes.decode(self._atoms().astype(X.dtype)))
        return np.nansum(np.square(X - fits, dtype=float), axis=1)

    def _checked(self, X: Any, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
        X = validate_data(self, unmasked(X), reset=reset, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")
        observed = ~np.isnan(X)
        return X, None if observed.all() else observed

    def _coder(self, features: int | None = None) -> Coder:
        choices = {"alpha": self.alpha, "n_nonzero_coefs": self.n_nonzero_coefs, "coder": self.coder}
        given = [name for name, value in choices.items() if value is not None]
        if len(given) > 1:
            raise ValueError(f"give at most one of alpha, n_nonzero_coefs and coder, got {' and '.join(given)}")
        if self.coder is not None:
            return self.coder
        if self.alpha is not None:
            return Lasso(as_weights("alpha", self.alpha))
        if self.n_nonzero_coefs is not None:
            return OMP(as_count("n_nonzero_coefs", self.n_nonzero_coefs))
        return OMP(max((features or self._atoms().shape[1]) // 10, 1))

    def _encode(self, X: np.ndarray, mask: np.ndarray | None) -> Codes:
        with precision_of(X):
            return encode(self._coder(), self._atoms().astype(X.dtype), X, mask)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class SparseCoder(_CodingTransformer):
    """Transforms signals to their codes over a fixed dictionary, `X ≈ Z @ dictionary`. It needs no `fit`.

    NaN marks a missing entry. Give at most one of `alpha`, `n_nonzero_coefs` and `coder`; with none,
    codes come from OMP with a tenth as many atoms as features.

    Args:
        dictionary: `(atoms, features)`. Atoms keep their norms, so the codes are in the dictionary's own units. If it
            and the signals are frames, their columns are matched by name. `inverse_transform` keeps the order that
            `fit` saw, or without a `fit` the dictionary's.
        alpha: Code by the lasso, with this `l1`: one number, or one for each atom.
        n_nonzero_coefs: Code by OMP, with this sparsity.
        coder: Code by any of jaxdict's coders, or your own.

    Examples:
        >>> model = jd.sklearn.SparseCoder([[2.0, 0.0], [0.0, 4.0]], n_nonzero_coefs=1)
        >>> model.transform([[6.0, 1.0]]).tolist(), model.score_samples([[6.0, 1.0]]).tolist()
        ([[3.0, 0.0]], [-0.5])
    """

    _columns: list[Any] | None = None  # Those of the frame given to `fit`, if the dictionary is a frame too.

    def __init__(
        self, dictionary: Any, *, alpha: Any = None, n_nonzero_coefs: int | None = None, coder: Coder | None = None
    ) -> None:
        self.dictionary = dictionary
        self.alpha = alpha
        self.n_nonzero_coefs = n_nonzero_coefs
        self.coder = coder

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns nothing, but checks the settings and the columns, as a pipeline expects.

        Args:
            X: As for `transform`.
            y: Ignored.

        Returns:
            This estimator.
        """
        self._columns = None if column_names(self.dictionary) is None else column_names(X)
        self._checked(X, reset=True)
        self._coder()
        return self

    def _atoms(self) -> np.ndarray:
        atoms = with_columns("dictionary", self.dictionary, self._columns)
        return check_array(unmasked(atoms), dtype=[np.float64, np.float32], input_name="dictionary")

    def _checked(self, X: Any, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
        X = with_columns("X", X, self._columns or column_names(self.dictionary))
        if not reset and "n_features_in_" not in vars(self) and column_names(X) is not None:
            X = check_array(X, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")  # No names to warn of.
        X, mask = super()._checked(X, reset)
        if X.shape[1] != (features := self._atoms().shape[1]):
            raise ValueError(f"X has {X.shape[1]} features, but SparseCoder is expecting {features} features as input")
        return X, mask

    @property
    def _n_features_out(self) -> int:
        return len(self._atoms())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


class DictionaryLearning(_CodingTransformer):
    """Learns a dictionary, and transforms signals to their codes with the coder that it learned with.

    It runs `Alternating`, which lowers `½|X − ZD|² + penalty(Z)`. NaN marks a missing entry. Give at most one of
    `alpha`, `n_nonzero_coefs` and `coder`; with none, codes come from OMP with a tenth as many atoms as features.

    Args:
        n_components: The number of atoms; by default, that of the features.
        alpha: Code by the lasso, with this `l1`: one number, or one for each atom.
        n_nonzero_coefs: Code by OMP, with this sparsity.
        coder: Code by any of jaxdict's coders, or your own.
        update: The update rule; by default `BlockDescent()`.
        constraint: What the atoms have to obey, such as `NonNegative()`, or a tuple of constraints.
        upkeep: Replaces unused and duplicate atoms: an `Upkeep`, or True for `Upkeep()`. False or None leaves them.
        max_iter: Steps that `fit` takes.
        batch_size: Signals a step, or None for all of them.
        dict_init: Atoms to start from; by default, signals drawn from `X`. Frames are matched by their columns' names.
        random_state: Seeds the start and the order of the batches.

    Attributes:
        components_: The unit atoms, `(n_components, features)`.
        state_: The learner's state, which `partial_fit` goes on from.
        history_: The history of the last `fit` or `partial_fit`.
        n_iter_: Steps taken in all.

    Examples:
        >>> model = jd.sklearn.DictionaryLearning(1, max_iter=5, random_state=0).fit([[3.0, 4.0], [6.0, 8.0]])
        >>> model.components_.round(3).tolist()
        [[0.6, 0.8]]

    References:
        [Mairal et al. 2010](references.md#learning).
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: Any = None,
        n_nonzero_coefs: int | None = None,
        coder: Coder | None = None,
        update: UpdateRule | None = None,
        constraint: Any = None,
        upkeep: Upkeep | bool | None = True,
        max_iter: int = 200,
        batch_size: int | None = 512,
        dict_init: Any = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.n_nonzero_coefs = n_nonzero_coefs
        self.coder = coder
        self.update = update
        self.constraint = constraint
        self.upkeep = upkeep
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.dict_init = dict_init
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"constraint": None, "upkeep": True} | state)  # Older pickles lack these.

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns from a new start.

        Args:
            X: `(samples, features)`.
            y: Ignored.

        Returns:
            This estimator.
        """
        columns = column_names(X)
        X, mask = self._checked(X, reset=True)
        with precision_of(X):
            learner = self._learner()
            key = key_from(self.random_state)
            steps = as_count("max_iter", self.max_iter, 0)
            state = self._start(learner, key, X, mask, columns)
            return self._keep(*fit(learner, state, X, key=key, steps=steps, batch_size=self.batch_size, mask=mask))

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Goes once through `X`, a batch at a time, from where learning stands.

        Args:
            X: `(samples, features)`.
            y: Ignored.

        Returns:
            This estimator.
        """
        fresh = "state_" not in vars(self)
        columns = column_names(X)
        X, mask = self._checked(X, reset=fresh)
        X = X if fresh else X.astype(self.components_.dtype, copy=False)
        with precision_of(X):
            learner = self._learner()
            key = key_from(self.random_state)
            state = self._start(learner, key, X, mask, columns) if fresh else self.state_
            return self._keep(*fit_stream(learner, state, [(X, mask)], key=key, batch_size=self.batch_size))

    def _atoms(self) -> np.ndarray:
        return self.components_

    def _learner(self) -> Alternating:
        update = BlockDescent() if self.update is None else self.update
        upkeep = (Upkeep() if self.upkeep else None) if isinstance(self.upkeep, bool | np.bool) else self.upkeep
        return Alternating(self._coder(self.n_features_in_), update, upkeep, self.constraint)

    def _start(self, learner: Alternating, key: Any, X: Any, mask: Any, columns: list[Any] | None) -> Any:
        if self.dict_init is None:
            count = X.shape[1] if self.n_components is None else as_count("n_components", self.n_components)
            return learner.init(sample_dictionary(key, X, count, mask))
        atoms = with_columns("dict_init", self.dict_init, columns)
        atoms = check_array(unmasked(atoms), dtype=X.dtype, input_name="dict_init")
        if atoms.shape != (self.n_components or len(atoms), X.shape[1]):
            raise ValueError(f"dict_init must have shape ({self.n_components}, {X.shape[1]}), got {atoms.shape}")
        return learner.init(atoms)

    def _keep(self, state: Any, history: Any) -> Self:
        self.state_, self.history_ = to_numpy((state, history))
        self.components_ = self.state_.dictionary
        self.n_iter_ = int(state.step)
        self._n_features_out = len(self.components_)
        return self
