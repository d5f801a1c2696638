"""Finds the range of each column's believable readings, in training data that may hold wild ones."""

import numpy as np
from scipy.stats import binom

_GAP = 2.0  # A reading is far if a gap of this many times the width of the rest lies before it.
_FEW_ROWS = 30  # With about this many, the gap is doubled, since they show little of the range.
_RARE = 0.05  # More far readings than this share are a second regime, unless they are all one value.
_CHANCE = 1e-3  # Far readings that gather in one class less probably than this are a sign of that class.
_FILL_VALUES = (999, 9999, 32767, 32768, 65535, 99999)  # Or their negatives.
_HUGE = 1e19


def allowed_gap(count: np.ndarray | int) -> np.ndarray:
    """In widths of the range, for a column of so many readings."""
    return _GAP * (1 + _FEW_ROWS / np.maximum(count, 1))


def is_fill_value(values: np.ndarray) -> np.ndarray:
    return np.isin(np.abs(values), _FILL_VALUES) | (np.abs(values) >= _HUGE)


def believable_range(column: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The least and greatest readings that are not wild. The middle half of every class lies within them."""
    counted = np.isfinite(column) & (labels >= 0)
    values = column[counted].astype(float)
    labels = labels[counted]
    ordinary = ~is_fill_value(values)
    if not ordinary.any():
        return (values.min(), values.max()) if len(values) else (0.0, 0.0)
    low, high = _class_quartiles(values[ordinary], labels[ordinary])
    if low == high and (others := values[ordinary & (values != low)]).size:  # As in counts that are mostly zero.
        low = min(low, np.quantile(others, 0.25, method="higher"))
        high = max(high, np.quantile(others, 0.75, method="lower"))
    return -_upper_end(-values, labels, -high, -low), _upper_end(values, labels, low, high)


def _class_quartiles(values: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The lowest first quartile of any class, and the highest third."""
    ordered = values[np.lexsort((values, labels))]
    counts = np.bincount(labels)
    counts = counts[counts > 0]
    ends = counts.cumsum()
    trimmed = (counts + 1) // 4
    return ordered[ends - counts + trimmed].min(), ordered[ends - 1 - trimmed].max()


def _upper_end(values: np.ndarray, labels: np.ndarray, low: float, high: float) -> float:
    tail = np.unique(values[values >= high])
    for last in np.flatnonzero(np.diff(tail) > allowed_gap(len(values)) * (tail[:-1] - low)):
        is_far = values > tail[last]
        is_regime = last < len(tail) - 2 and is_far.mean() > _RARE
        is_genuine = is_regime or marks_a_class(np.flatnonzero(is_far)[:, None], labels)[0]
        if is_fill_value(tail[last + 1]) or not is_genuine:
            return tail[last]
    return tail[-1]


def marks_a_class(chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each column of positions, whether those rows gather in one class."""
    shares = np.bincount(labels) / len(labels)
    counts = np.array([np.bincount(column, minlength=len(shares)) for column in labels[chosen].T])
    return len(shares) * binom.sf(counts - 1, len(chosen), shares).min(1) < _CHANCE


def telling_ends(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`(2, columns)`: whether each column's lowest values are a sign of some class, and whether its highest are."""
    count = min(max(len(rows) // 20, 20), len(rows) // 2 + 1)
    return np.array([marks_a_class(np.argpartition(end, count - 1, axis=0)[:count], labels) for end in (rows, -rows)])
