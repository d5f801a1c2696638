"""Checks what the classifiers are given: frames, live rows and weights."""

import difflib
from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn.utils import check_array, compute_class_weight

NUMBERS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


def as_numbers(X: Any) -> Any:
    """A pandas frame whose columns of objects hold numbers, with NaN for its missing values. Anything else as it is."""
    if not hasattr(X, "iloc") or X.ndim != 2:
        return X
    X = X.copy(deep=False)
    refused = []
    for position, (name, dtype) in enumerate(X.dtypes.items()):
        if dtype.kind == "O":
            try:
                X.isetitem(position, X.iloc[:, position].astype(object).to_numpy(float, na_value=np.nan))
            except (TypeError, ValueError):
                refused.append(name)
        elif dtype.kind not in "biuf":
            refused.append(name)
    if refused:
        raise ValueError(f"X's columns {refused} do not hold real numbers; drop or encode them")
    return X


def by_name(frame: Any, groups: list[list[Any]], fitted_on: Collection[str] | None) -> tuple[np.ndarray, list[int]]:
    """The views side by side, and their sizes. After `fit`, a view with no column in the frame is absent."""
    names = [name for group in groups for name in group]
    if not groups or not all(groups) or len(set(names)) < len(names):
        raise ValueError(f"view_columns must name some columns for each view, and none twice, got {groups}")
    columns = set(frame.columns)
    found = np.array([name in columns for name in names])
    needed = [group for group in groups if fitted_on is None or not found.any() or columns.intersection(group)]
    if lacking := [name for group in needed for name in group if name not in columns]:
        advice = "" if fitted_on is None else "; add them as NaN if they were not measured"
        raise ValueError(f"the views name columns that X lacks: {lacking}{advice}")
    if fitted_on is not None:
        _refuse_misspellings([name for name in names if name not in columns], columns - {*names, *fitted_on})

    given = check_array(as_numbers(frame[[name for name in names if name in columns]]), input_name="X", **NUMBERS)
    if given.shape[1] != found.sum():
        raise ValueError(f"X must have one column of each name, got {list(frame.columns)}")
    table = np.full((len(given), len(names)), np.nan, given.dtype)
    table[:, found] = given
    return table, [len(group) for group in groups]


def _refuse_misspellings(absent: list[Any], unknown: set[Any]) -> None:
    spellings = {str(name).casefold(): name for name in unknown}
    for name in absent:
        if matches := difflib.get_close_matches(str(name).casefold(), spellings, n=1, cutoff=0.75):
            new = spellings[matches[0]]
            raise ValueError(f"X lacks the column {name!r}, but has a new one, {new!r}; rename or drop it")


def as_frame(X: Any) -> Any:
    """A series whose index holds names is one row of a frame."""
    is_row = hasattr(X, "iloc") and X.ndim == 1 and all(isinstance(name, str) for name in X.index)
    return X.to_frame().T if is_row else X


def name_row(X: Any, position: np.integer) -> str:
    return f"row {position}" + (f" (index {as_frame(X).index[position]})" if hasattr(X, "iloc") else "")


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    given = np.full(count, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(given, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have one for each of {count} rows, got shape {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError(f"sample_weight must not be negative or all zero, got {weights.min()} to {weights.max()}")
    return weights


def class_weights(class_weight: Any, classes: np.ndarray, y: np.ndarray, totals: np.ndarray) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        return totals.mean() / np.where(totals > 0, totals, np.inf)
    weights = compute_class_weight(class_weight, classes=classes, y=y)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and (weights * totals).any()):
        raise ValueError(f"class_weight must be finite, and not negative or all zero, got {class_weight}")
    return weights
