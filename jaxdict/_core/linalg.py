"""Small linear algebra. Every matrix product in the package goes through `matmul` or `einsum`."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._runtime.chunks import chunk_entries, map_chunks

# The default is TF32 on GPUs and bfloat16 on TPUs, too coarse to rank correlations or certify a gap.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)

MAX_GRAM_ATOMS = 8192  # Past this the atoms' Gram matrix is too large to form.


def adjoint(matrix: Inexact[Array, "*batch m n"]) -> Inexact[Array, "*batch n m"]:
    return matrix.conj().swapaxes(-1, -2)


def transposed_product(left: Inexact[Array, "n a"], right: Inexact[Array, "n b"]) -> Inexact[Array, "a b"]:
    # Folded into the product, a real transpose sends XLA to a CPU routine that is several times slower.
    return matmul(adjoint(left) if jnp.iscomplexobj(left) else lax.optimization_barrier(left.T), right)


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def abs_squared(array: Array) -> Array:
    return (array * array.conj()).real


def squared_norm(rows: Inexact[Array, "*batch n"]) -> Float[Array, " *batch"]:
    return abs_squared(rows).sum(-1)


def norm(rows: Inexact[Array, "*batch n"]) -> Float[Array, " *batch"]:
    """For rows of moderate size. `normalise` takes any."""
    return jnp.sqrt(squared_norm(rows))


def times(array: Array, factor: Array) -> Array:
    """`array * factor`, for a real or boolean factor and an array that may be complex, under strict promotion."""
    return array * factor.astype(array.dtype)


def over(array: Array, divisor: Array) -> Array:
    """Likewise, `array / divisor`."""
    return array / divisor.astype(array.dtype)


def zero_missing(rows: Array, mask: Array | None) -> Array:
    return rows if mask is None else jnp.where(mask, rows, 0)


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    """0, with a finite derivative, where the denominator is 0. It may be real, or a count."""
    zero = denominator == 0
    divisor = jnp.where(zero, 1, denominator)
    return jnp.where(zero, 0, numerator / divisor if isinstance(numerator, float) else over(numerator, divisor))


def sqrt_or_zero(squares: Array) -> Array:
    """0, with a finite derivative, where `squares` is not positive."""
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))


def binary_scale(peak: Float[Array, " *batch"]) -> Float[Array, " *batch"]:
    """The power of two just under `peak`. Dividing by it rounds nothing, and keeps squares in range."""
    info = jnp.finfo(peak.dtype)
    peak = jnp.minimum(lax.stop_gradient(peak), info.max / 4)  # Its reciprocal must be a normal number.
    if info.bits == 64:  # A TPU cannot reinterpret 64 bits.
        scale = lax.pow(jnp.full_like(peak, 2), jnp.floor(jnp.log2(peak)))
        scale = jnp.where(scale > peak, scale / 2, scale)
    else:
        bits = lax.bitcast_convert_type(peak, f"int{info.bits}")
        scale = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, peak.dtype)
    return jnp.where(scale > 0, scale, 1)


def largest_entries(rows: Inexact[Array, "*batch n"]) -> Float[Array, " *batch"]:
    """The size of each row's largest entry, which is infinite if any is not finite. XLA's maximum may drop a NaN."""
    return lax.stop_gradient(jnp.where(jnp.isfinite(rows), jnp.abs(rows), jnp.inf)).max(-1)


def normalise(rows: Inexact[Array, "*batch n"]) -> tuple[Inexact[Array, "*batch n"], Float[Array, " *batch"]]:
    """Unit rows and their former norms, at any scale. Zero rows stay zero."""
    return _normalise(rows, largest_entries(rows))


def normalise_or(rows: Inexact[Array, "*batch n"], fallback: Inexact[Array, "*batch n"]) -> Array:
    """Unit rows, taken from `fallback` where a row is zero or not finite."""
    peaks = largest_entries(rows)
    unit, norms = _normalise(jnp.where(peaks[..., None] < jnp.inf, rows, 0), peaks)
    return jnp.where(norms[..., None] > 0, unit, fallback)


def _normalise(rows: Array, peaks: Array) -> tuple[Array, Array]:
    scale = binary_scale(peaks)
    rows = over(rows, scale[..., None])
    norms = sqrt_or_zero(squared_norm(rows))
    return divide_or_zero(rows, norms[..., None]), norms * scale


def square_repeatedly(
    matrix: Inexact[Array, "n n"], times: int
) -> tuple[Inexact[Array, "n n"], Float[Array, " times"]]:
    """A multiple of `matrix ** 2 ** times`, and the Frobenius norm that was divided out before each squaring."""

    def square(power: Array, _: None) -> tuple[Array, Array]:
        unit, norm = normalise(power.ravel())
        return matmul(unit.reshape(matrix.shape), unit.reshape(matrix.shape)), norm

    return lax.scan(square, matrix, length=times)


def take(rows: Inexact[Array, "n k"], columns: Int[Array, " n"]) -> Inexact[Array, " n"]:
    """One entry of each row."""
    return jnp.take_along_axis(rows, columns[:, None], axis=1, mode="promise_in_bounds")[:, 0]


def widen(array: Array, size: int, *axes: int) -> Array:
    """Pads some axes with zeros, up to `size`."""
    return jnp.pad(array, [(0, size - n if axis in axes else 0) for axis, n in enumerate(array.shape)])


def argmax(scores: Float[Array, "n k"]) -> Int[Array, " n"]:
    """The position of each row's maximum, several times faster on CPU than `jnp.argmax`.

    Reductions are XLA's slow step, so wide rows are first folded to 32 columns elementwise.
    """
    # XLA may compute a value once for each of its uses, rounded differently. Then none would equal the maximum.
    count = scores.shape[1]
    scores = lax.optimization_barrier(scores)
    ranks = jnp.arange(count, 0, -1, dtype=scores.dtype)[None]  # Counting down gives ties to the first.
    slabs = min(count // 32, 16)
    if slabs > 1:
        width = -(-count // slabs)
        starts = [min(slab * width, count - width) for slab in reversed(range(slabs))]
        folded = functools.reduce(jnp.maximum, (scores[:, i : i + width] for i in starts))
        winners = jnp.ones_like(folded)
        for i in starts:
            winners = jnp.where(scores[:, i : i + width] == folded, ranks[:, i : i + width], winners)
        scores = folded
        ranks = winners
    best = jnp.where(scores == scores.max(1, keepdims=True), ranks, 1).max(1)
    return count - best.astype(jnp.int32)


def cosines(rows: Array, others: Array, signed: Array | bool = True) -> Float[Array, "rows others"]:
    """Between unit rows, from 0 to 1. Opposite rows are alike only if their coefficients may be `signed`."""
    products = matmul(rows, adjoint(others))
    return jnp.minimum(jnp.where(signed | (products.real > 0), jnp.abs(products), 0), 1)


def highest_cosines(
    unit: Inexact[Array, "n features"], priority: Array, signed: Array | bool = True
) -> Float[Array, " n"]:
    """Each unit row's highest of `cosines` with the rows of higher priority, ties going to the earlier row."""
    positions = jnp.arange(len(unit))
    priority = lax.optimization_barrier(priority)  # As in `argmax`.

    def highest(rows: Array, own: Array, position: Array) -> Array:
        earlier = positions[None] < position[:, None]
        ahead = (priority[None] > own[:, None]) | ((priority[None] == own[:, None]) & earlier)
        return jnp.where(ahead, cosines(rows, unit, signed), 0).max(1)

    return map_chunks(highest, unit, priority, positions, size=max(chunk_entries() // len(unit), 1024))
