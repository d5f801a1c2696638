"""What the atoms' update needs to know of a batch. Its size is that of the atoms, and it adds up over devices."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._runtime.dispatch import accelerated
from ..native import calls
from .fourier import lagged_products
from .geometry import Shape


class Statistics(NamedTuple):
    gram: Inexact[Array, "atoms atoms *lags"]  # `Σ_t conj(z_k[t]) z_l[t + lag]`, for every lag at which atoms overlap.
    products: Inexact[Array, "atoms channels *window"]  # `Σ_t conj(z_k[t]) r[t + u]`, on the support and its margins.
    uses: Float[Array, " atoms"]  # `|z_k|₀`.
    sizes: Float[Array, " atoms"]  # `|z_k|₁`.


def margins(support: Shape) -> Shape:
    """How far the products reach past each end of an atom, to show what it is missing there."""
    return tuple(width // 4 for width in support)


def statistics(values: Inexact[Array, "n atoms *positions"], residuals: Array, support: Shape) -> Statistics:
    lags = tuple(2 * width - 1 for width in support)
    window = tuple(width + 2 * margin for width, margin in zip(support, margins(support), strict=True))

    def by_fft(values: Array, residuals: Array, on_cpu: bool) -> tuple[Array, ...]:
        gram = lagged_products(values, values, lags, tuple(width - 1 for width in support))
        products = lagged_products(values, residuals, window, margins(support))
        axes = 0, *range(2, values.ndim)
        return gram, products, (values != 0).sum(axes, dtype=values.real.dtype), jnp.abs(values).sum(axes)

    kernel = functools.partial(calls.conv_statistics, lags=lags, window=window)
    return Statistics(*accelerated(by_fft, kernel if calls.handles(values[0]) else None)(values, residuals))
