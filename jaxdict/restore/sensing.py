"""Compressed sensing: recovers signals from fewer linear measurements than they have entries."""

import math
from collections.abc import Sequence

from jaxtyping import Array, Inexact

from .. import patches
from .._core.checks import Data, as_array, as_inexact, as_matrix, as_shape, as_signals, require_finite, working_dtype
from .._core.codes import Status
from .._core.grid import Grid
from .._core.linalg import matmul
from .._runtime.blocks import Blocks, by_rows, rows_in_cache
from .._runtime.host import cast, namespace, on_host, to_host
from ..coders.base import Coder
from ..coders.encode import encode


def recover(
    coder: Coder, D: Data, measurements: Data, sensing: Data, mask: Data | None = None
) -> Inexact[Array, "... features"]:
    """The signals that are sparse over `D` and have `measurements ≈ signals @ sensing.T`.

    With `Φ` for `sensing`, it codes the measurements over `D Φᵀ`, and returns `z D`.

    Args:
        coder: `SparseBayes` recovers best from the fewest measurements.
        D: The dictionary, `(atoms, features)`.
        measurements: `(..., rows of sensing)`.
        sensing: One row for each measurement, `(measurements, features)`.
        mask: True for the measurements that arrived.

    Returns:
        The signals, `(..., features)`. One whose measurements are not finite comes back as NaN.

    Examples:
        >>> sensing = np.array([[1, 0, 1], [0, 1, 1]])
        >>> np.allclose(jd.recover(jd.BasisPursuit(), np.eye(3), [2, 2], sensing), [0, 0, 2])
        True

    References:
        [Candès et al. 2006; Donoho 2006](references.md#restoration-and-layers).
    """
    dictionary = as_matrix("D", D, "atoms")
    matrix = as_signals("sensing", as_matrix("sensing", sensing, "measurements"), dictionary)
    require_finite("sensing", matrix)
    observed = as_array("measurements", measurements)
    if observed.shape[-1:] != matrix.shape[:1]:
        raise ValueError(
            f"measurements must have shape (..., {len(matrix)}), one for each row of sensing, got {observed.shape}"
        )
    dtype = working_dtype(dictionary, matrix, observed)
    codes = encode(coder, matmul(dictionary.astype(dtype), matrix.astype(dtype).T), observed, mask)
    return _nan_where_failed(codes.decode(dictionary), codes.status)


@on_host()
def _nan_where_failed(signals: Array, status: Array) -> Array:
    return namespace(signals).where((status < Status.NON_FINITE)[..., None], signals, math.nan)


def sense_blocks(
    signal: Data, sensing: Data, block_shape: int | Sequence[int] = (8, 8)
) -> Inexact[Array, "blocks measurements"]:
    """Measures each block of a signal with the same matrix.

    Blocks do not overlap, except that the last along each axis is moved back to fit.

    Args:
        signal: Axes past `block_shape` are channels, and are measured together.
        sensing: One row for each measurement, over the entries of a flattened block.
        block_shape: The size of a block along the leading axes.

    Returns:
        `blocks @ sensing.T`, with a row for each block.

    Examples:
        >>> jd.sense_blocks([1, 2, 3, 4], [[1, 1]], block_shape=2).tolist()
        [[3.0], [7.0]]

    References:
        [Gan 2007](references.md#restoration-and-layers).
    """
    shape = as_shape("block_shape", block_shape)
    blocks = patches.extract(as_inexact("signal", signal), shape, stride=shape)
    matrix = _checked_sensing(sensing, blocks.shape[1:])
    dtype = working_dtype(blocks, matrix)
    return _measure(cast(matrix, dtype), to_host(blocks).reshape(len(blocks), -1))


_measure = by_rows(
    lambda matrix, blocks: matmul(blocks.astype(matrix.dtype), matrix.T),
    shared=1,
    blocks=lambda matrix, blocks: Blocks(rows_in_cache(sum(matrix.shape))),
)


def recover_blocks(
    coder: Coder,
    D: Data,
    measurements: Data,
    sensing: Data,
    signal_shape: int | Sequence[int],
    block_shape: int | Sequence[int] = (8, 8),
) -> Inexact[Array, "..."]:
    """A whole signal, from what `sense_blocks` gave.

    Args:
        coder: As for `recover`.
        D: Atoms for flattened blocks. Blocks keep their means, so add a constant atom to any that were learned from
            centred patches.
        measurements: A row for each block.
        sensing: As given to `sense_blocks`.
        signal_shape: The shape of the whole signal.
        block_shape: As given to `sense_blocks`.

    Returns:
        The signal, in floating point.

    Examples:
        >>> signal = jd.recover_blocks(jd.OMP(1), [[1, 1]], [[3], [7]], [[1, 1]], signal_shape=4, block_shape=2)
        >>> signal.tolist()
        [1.5, 1.5, 3.5, 3.5]

    References:
        [Gan 2007](references.md#restoration-and-layers).
    """
    shape = as_shape("signal_shape", signal_shape)
    block = as_shape("block_shape", block_shape)
    grid = Grid.checked(shape, block, block)
    observed = as_array("measurements", measurements)
    if observed.shape[:-1] != (grid.size,):
        raise ValueError(f"measurements must have a row for each of {grid.size} blocks, got shape {observed.shape}")
    blocks = recover(coder, D, observed, _checked_sensing(sensing, grid.patch_shape))
    return patches.assemble(to_host(blocks).reshape(-1, *grid.patch_shape), shape, stride=block)


def _checked_sensing(sensing: Data, block_shape: tuple[int, ...]) -> Array:
    matrix = as_matrix("sensing", sensing, "measurements")
    if matrix.shape[1] != math.prod(block_shape):
        raise ValueError(
            f"sensing must have {math.prod(block_shape)} columns for blocks of shape {block_shape}, got {matrix.shape}"
        )
    return matrix
