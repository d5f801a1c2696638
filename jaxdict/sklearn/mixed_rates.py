"""The classifier for a table whose groups of columns are measured at different rates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from .._core.checks import as_shape
from .classification import NUMBERS, FDDLClassifier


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
        if self.view_columns is not None and (self.view_sizes is not None or not is_frame):
            raise ValueError("view_columns needs X to be a DataFrame, and view_sizes to be None")
        if self.view_columns is not None and reset:
            self.n_features_in_ = len(X.columns)
            vars(self).pop("feature_names_in_", None)
            if all(isinstance(name, str) for name in X.columns):
                self.feature_names_in_ = np.array(X.columns, object)
            return _by_name(X, self._groups(), needs_all=True)
        if not reset and is_frame and (groups := self._groups()):
            return _by_name(X, groups, needs_all=False)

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


def _by_name(frame: Any, groups: list[list[Any]], needs_all: bool) -> tuple[np.ndarray, list[int]]:
    """Unless it `needs_all`, a view with none of its columns in the frame is absent."""
    if not groups or not all(groups):
        raise ValueError(f"view_columns must name at least one column for each view, got {groups}")
    names = [name for group in groups for name in group]
    columns = set(frame.columns)
    found = np.array([name in columns for name in names])
    partial = [group for group in groups if needs_all or not found.any() or columns.intersection(group)]
    if lacking := [name for group in partial for name in group if name not in columns]:
        advice = "" if needs_all else "; add them as NaN if they were not measured"
        raise ValueError(f"the views name columns that X lacks: {lacking}{advice}")
    given = check_array(frame[[name for name in names if name in columns]], input_name="X", **NUMBERS)
    if given.shape[1] != found.sum():
        raise ValueError(f"X must have one column of each name, got {list(frame.columns)}")
    table = np.full((len(given), len(names)), np.nan, given.dtype)
    table[:, found] = given
    return table, [len(group) for group in groups]
