"""Standardises a view's readings, takes the wild ones for missing, and estimates the missing from the rest."""

from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from .ranges import allowed_gap, believable_range, is_fill_value, telling_ends
from .rows import in_chunks, some_rows

_SPARSE_SHARE = 0.7  # A view with more zeros than this holds counts or flags, and is not centred.
_SELDOM = 0.02
_MANY_VALUES = 30
_FULL_RANK = 256  # A wider view is modelled by its leading directions alone.
_RANK = 64
_SAMPLE = 20_000
_ROUNDS = 4  # Of filling and refitting, when training rows have gaps.
_FILL_STEPS = 20
_LENIENCE = 5.0
_SURPRISE = 2.0  # A reading is wild if the others miss it by this many times their worst miss in training.


class Gaussian(NamedTuple):
    """Standardised columns as one normal distribution, whose precision is `(I − VᵀV) / noise`."""

    mean: np.ndarray
    directions: np.ndarray  # V, with orthogonal rows no longer than 1.
    noise: float

    @staticmethod
    def of(rows: np.ndarray) -> "Gaussian":
        count, width = rows.shape
        mean = rows.mean(0, dtype=float)
        centred = rows - mean.astype(rows.dtype)
        noise = 1e-3 + min(width / count, 1) ** 2  # Few rows make columns look more alike than they are.
        if width <= _FULL_RANK:
            variances, vectors = np.linalg.eigh(centred.T.astype(float) @ centred / count)
        else:
            _, norms, transposed = randomized_svd(centred, min(_RANK, count), n_iter=1, random_state=0)
            variances, vectors = norms.astype(float) ** 2 / count, transposed.T
            noise += max(np.square(centred).sum(dtype=float) / count - variances.sum(), 0) / width
        variances = variances.clip(0)
        return Gaussian(mean, (vectors * np.sqrt(variances / (variances + noise))).T, noise)

    def _times_precision(self, rows: np.ndarray) -> np.ndarray:
        return rows - rows @ self.directions.T @ self.directions

    @property
    def _precisions(self) -> np.ndarray:
        return 1 - np.sum(self.directions**2, 0)

    def misses(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each entry is above what the others lead one to expect, and that over its own uncertainty."""
        pulls = self._times_precision(rows - self.mean)
        return pulls / self._precisions, pulls / np.sqrt(self._precisions)

    def lengths(self, differences: np.ndarray) -> np.ndarray:
        """Mahalanobis distances."""
        return np.sqrt(np.sum(differences * self._times_precision(differences), 1).clip(0) / self.noise)

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """Each NaN becomes its mean given the rest of its row, by conjugate gradients for all the rows at once."""
        gappy = np.isnan(rows).any(1)
        missing = np.isnan(rows[gappy])
        estimate = np.where(missing, 0, rows[gappy] - self.mean)
        residual = direction = -self._times_precision(estimate) * missing
        size = np.sum(residual**2, 1, keepdims=True)
        for _ in range(min(missing.sum(1).max(initial=0), _FILL_STEPS)):
            product = self._times_precision(direction) * missing
            step = size / (np.sum(direction * product, 1, keepdims=True) + 1e-30)
            estimate += step * direction
            residual = residual - step * product
            size, last_size = np.sum(residual**2, 1, keepdims=True), size
            direction = residual + size / (last_size + 1e-30) * direction
        rows = rows.copy()
        rows[gappy] = np.where(missing, estimate + self.mean, rows[gappy])
        return rows


class Limits(NamedTuple):
    """The lower and upper bounds on some quantity, `(2, columns)` each."""

    strict: np.ndarray  # For what a broken sensor reads: 0, or a fill value.
    lenient: np.ndarray  # Wider at an end that marks a class, since a worse case of that class lies beyond it.

    @staticmethod
    def of(ends: np.ndarray, margins: np.ndarray, is_telling: np.ndarray) -> "Limits":
        margins = np.array([[-1], [1]]) * margins
        return Limits(ends + margins, ends + np.where(is_telling, _LENIENCE, 1) * margins)

    def are_broken(self, values: np.ndarray, looks_dead: np.ndarray) -> np.ndarray:
        strictly, leniently = ((values < low) | (values > high) for low, high in self)
        return np.where(looks_dead, strictly, leniently)


class Screen(NamedTuple):
    """What a view's training rows say about which readings are believable."""

    centres: np.ndarray
    factors: np.ndarray  # 0 for a constant column, which says nothing whatever it holds later.
    is_sparse: bool
    seldom_zero: np.ndarray  # True for a column of many values, of which few are 0.
    gaussian: Gaussian
    ranges: Limits
    misses: Limits | None  # None if there were too few rows to tell.

    @staticmethod
    def of(rows: np.ndarray, labels: np.ndarray, rng: np.random.RandomState) -> "Screen":
        """From rows whose wild readings are already NaN."""
        lowest, highest, centres, spreads, counts, distinct = np.transpose([_summary(column) for column in rows.T])
        zeros = np.sum(rows == 0, 0)
        is_sparse = zeros.sum() > _SPARSE_SHARE * counts.sum()
        seldom_zero = (zeros < _SELDOM * counts) & (distinct > _MANY_VALUES)
        centres = np.where(is_sparse & (lowest <= 0) & (highest >= 0), 0, centres)
        widths = highest - lowest
        factors = np.divide(1, spreads, out=np.zeros_like(spreads), where=widths > 0)

        chosen = some_rows(len(rows), _SAMPLE, rng)
        labels = labels[chosen]
        sample = ((rows[chosen] - centres) * factors).astype(np.float32)
        complete = np.nan_to_num(sample)
        gaussian = Gaussian.of(complete)
        for _ in range(_ROUNDS if np.isnan(sample).any() else 0):
            complete = gaussian.filled(sample)
            gaussian = Gaussian.of(complete)

        margins = np.where(widths > 0, allowed_gap(counts) / 2 * widths, np.inf)
        ranges = Limits.of(np.stack([lowest, highest]), margins, telling_ends(complete, labels))
        if len(sample) < 10 * rows.shape[1] + 100:
            return Screen(centres, factors, is_sparse, seldom_zero, gaussian, ranges, None)
        misses = gaussian.misses(complete)[0]
        margins = np.maximum(_SURPRISE * np.quantile(np.abs(misses), 0.999, axis=0, method="higher"), 1)
        limits = Limits.of(np.zeros(1), margins, telling_ends(misses, labels))
        return Screen(centres, factors, is_sparse, seldom_zero, gaussian, ranges, limits)

    def standardised(self, rows: np.ndarray) -> np.ndarray:
        """In float64."""
        with np.errstate(over="ignore", invalid="ignore"):
            return ((rows - self.centres) * self.factors).clip(-1e6, 1e6)

    def completed(self, rows: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        """Standardised, with the missing entries estimated."""
        return in_chunks(lambda part: self.gaussian.filled(self.standardised(part)).astype(dtype), rows)

    def wild(self, rows: np.ndarray) -> np.ndarray:
        """True for a reading far outside its column's range, or far from what the row's other readings imply."""
        looks_dead = (rows == 0) | is_fill_value(rows)
        wild = np.isinf(rows) | self.ranges.are_broken(rows, looks_dead)
        if self.misses is None:
            return wild
        suspects = np.arange(len(rows))
        for _ in range(max(rows.shape[1] // 8, 1)):  # One bad reading makes others look wrong, so the worst goes first.
            kept = np.where(wild[suspects], np.nan, rows[suspects])
            misses, scores = self.gaussian.misses(self.completed(kept, float))
            # Two tied columns miss each other equally, and then the one that looks dead is to blame.
            worst = np.argmax(np.abs(scores) * (1 + 0.1 * looks_dead[suspects]), 1)
            found = self.misses.are_broken(misses, looks_dead[suspects])[np.arange(len(worst)), worst]
            suspects = suspects[found]
            wild[suspects, worst[found]] = True
        return wild


def _summary(column: np.ndarray) -> tuple[float, ...]:
    values = column[~np.isnan(column)].astype(float)
    if not len(values):
        return 0, 0, 0, 0, 0, 0
    return values.min(), values.max(), np.median(values), values.std(), len(values), len(np.unique(values))


def without_wild(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Training rows, with NaN for each reading outside the believable range of its column. Label -1 does not count."""
    lowest, highest = np.transpose([believable_range(column, labels) for column in rows.T])
    is_wild = (rows < lowest) | (rows > highest)
    return np.where(is_wild, np.nan, rows) if is_wild.any() else rows
