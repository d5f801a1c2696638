"""Weighs several fills by how well each one predicts observed entries that were hidden from it."""

import numpy as np
from jaxtyping import Array, Bool, Float

from .._runtime.host import namespace
from .arrays import blur, product, spread

_SIDES = {1: 8192, 2: 80, 3: 24}  # Of the window that is tried, by the number of axes.
_COPIES = 6
_SPARSE = 0.15  # Copies of the holes are added until they would hide this share of the window.
_DENSE = 0.35  # A mask that lacks more than this is copied only into a few cells.
_CELL = 3
_BORDER = 3
_SHARPNESS = 3


def trial(
    signal: Float[Array, "*size channels"], missing: Bool[Array, "*size channels"]
) -> tuple[Array, Array, Bool[Array, "*window channels"]]:
    """A window at the edge of a hole, what it lacks, and the entries to hide. Those are shifted copies of its holes."""
    xp = namespace(signal, missing)
    size = signal.shape[:-1]
    density = spread(missing.mean(-1, dtype=signal.dtype, keepdims=True))[..., 0]
    # Rounded, so that rounding does not decide between places that are alike.
    centre = xp.unravel_index(xp.argmax(xp.round(density * (1 - density) * 4096)), size)
    sides = [min(_SIDES.get(len(size), 8), length) for length in size]
    for axis, (middle, side) in enumerate(zip(centre, sides, strict=True)):
        places = xp.clip(middle - side // 2, 0, size[axis] - side).astype(np.int32) + np.arange(side, dtype=np.int32)
        signal, missing = (xp.take(array, places, axis) for array in (signal, missing))

    share = missing.mean(dtype=signal.dtype)
    hidden = xp.zeros_like(missing)
    for copy in range(_COPIES):
        turns = 0.2 + copy + np.arange(len(sides)) * _COPIES / 4
        shifts = (0.35 * np.array(sides) * np.cos(2 * np.pi * turns / _COPIES)).astype(int) | 1  # Odd, for lattices.
        hidden |= xp.roll(missing, tuple(shifts), tuple(range(len(sides)))) & (copy * share < _SPARSE)
    cells = np.random.default_rng(0).random((*sides, 1)) < 0.15
    thinned = cells[np.ix_(*(np.arange(side) // _CELL for side in sides))]
    inner = np.zeros_like(thinned)
    inner[tuple(slice(min(_BORDER, side // 4), side - min(_BORDER, side // 4)) for side in sides)] = True
    return signal, missing, hidden & ~missing & inner & (thinned | (share < _DENSE))


def aliasing(missing: Bool[Array, "*window channels"], dtype: np.dtype) -> Float[Array, ""]:
    """The strongest alias that a mask makes of a frequency: 1 for a lattice, and near 0 for random or wide holes."""
    xp = namespace(missing)
    observed = (~missing).mean(-1, dtype=dtype)
    spectrum = observed - blur(observed, observed.ndim, 4)
    for axis in range(observed.ndim):
        spectrum = xp.fft.fft(spectrum, axis=axis)
    return abs(spectrum).max() / xp.maximum(observed.sum(), 1)


def weigh(errors: Float[Array, "fills *window"], hidden: Bool[Array, "*window"], priors: Array) -> Array:
    """Fills that are about as good are averaged, and one that is far better stands alone.

    The mean square error is swayed by a few holes where all fail, and the geometric mean by flat places. Both count.
    """
    xp = namespace(errors, hidden)
    shares = hidden.astype(errors.dtype).ravel()
    shares = shares / xp.maximum(shares.sum(), 1)
    squares = errors.reshape(len(errors), -1) ** 2 + 1e-15
    scores = xp.log(product(squares, shares) + 1e-15) + product(xp.log(squares), shares)
    weights = priors.astype(errors.dtype) * xp.exp(_SHARPNESS * (scores.min() - scores))
    return weights / weights.sum()
