"""Layers that map signals to sparse codes."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Inexact

from .._core.checks import (
    Data,
    as_count,
    as_inexact,
    as_matrix,
    as_setting,
    as_signals,
    require_finite,
    require_instance,
)
from .._core.linalg import adjoint, matmul, normalise
from .._core.proximal import lipschitz_bound, soft_threshold
from .._runtime.blocks import Blocks, by_rows, rows_in_cache
from ..coders.base import Coder
from ..coders.encode import encode
from ..coders.settings import with_absolute_settings


def as_atoms(D: Data) -> Array:
    dictionary = as_matrix("D", D, "atoms")
    require_finite("D", dictionary)
    return as_inexact("D", dictionary)


class SparseCoding(eqx.Module):
    """Any coder as a layer. The dictionary and the coder's penalties are its parameters.

    Atoms are used at unit norm, and non-negative settings at their absolute value, so no optimiser step can make
    the layer invalid.

    Args:
        coder: Such as `Lasso(0.1)`.
        D: The atoms to start from, `(atoms, features)`.

    Examples:
        >>> jd.nn.SparseCoding(jd.Lasso(1.0), 2 * np.eye(3))([2.0, -0.5, 0.5]).tolist()
        [1.0, 0.0, 0.0]

    References:
        [Mairal et al. 2012](references.md#learning).
    """

    coder: Coder
    dictionary: Inexact[Array, "atoms features"]

    def __init__(self, coder: Coder, D: Data) -> None:
        require_instance("coder", coder, Coder, "jd.Lasso(0.1)")
        self.coder = coder
        self.dictionary = as_atoms(D)

    @property
    def atoms(self) -> Inexact[Array, "atoms features"]:
        """The unit atoms that the codes refer to."""
        return normalise(self.dictionary)[0]

    def __call__(self, X: Data, mask: Data | None = None) -> Inexact[Array, "... atoms"]:
        """Codes signals.

        Args:
            X: `(..., features)`.
            mask: True where `X` is observed.

        Returns:
            The dense codes over `atoms`.
        """
        return encode(with_absolute_settings(self.coder), self.atoms, X, mask).dense()


class LISTA(eqx.Module):
    """Learned ISTA: an unrolled, trainable lasso solver.

    Step `t` is `z ← soft_threshold(z + r Eₜᴴ, θₜ)`, then `r ← x − z Dₜ`. It starts as exactly `steps`
    steps of ISTA for the lasso over `D`; training then gives each step its own matrices.

    Args:
        D: The atoms, `(atoms, features)`.
        l1: The lasso's penalty, which sets the first thresholds.
        steps: How many steps to unroll.

    Examples:
        >>> np.allclose(jd.nn.LISTA(np.eye(2), l1=1.0)([3.0, 0.5]), [2, 0], atol=1e-3)
        True

    References:
        [Gregor and LeCun 2010](references.md#restoration-and-layers).
    """

    encoders: Inexact[Array, "steps atoms features"]
    decoders: Inexact[Array, "steps atoms features"]
    log_thresholds: Float[Array, "steps atoms"]

    def __init__(self, D: Data, l1: ArrayLike, steps: int = 10) -> None:
        dictionary = as_atoms(D)
        steps = as_count("steps", steps)
        curvature = lipschitz_bound(dictionary)
        self.decoders = jnp.stack([dictionary] * steps)
        self.encoders = self.decoders / curvature
        log_threshold = jnp.log(as_setting("l1", l1, positive=True).astype(curvature.dtype) / curvature)
        self.log_thresholds = jnp.full((steps, len(dictionary)), log_threshold, curvature.dtype)

    def __call__(self, X: Data) -> Inexact[Array, "... atoms"]:
        """Codes signals.

        Args:
            X: `(..., features)`.

        Returns:
            The dense codes.
        """
        return _run_lista(self, as_inexact("X", as_signals("X", X, self.decoders[0])))

    def _code(self, signals: Array) -> Array:
        rows = signals.reshape(-1, signals.shape[-1])
        with jax.numpy_dtype_promotion("standard"):  # The parameters and the signals may differ in precision.
            return self._unroll(rows, lambda fits: rows - fits).reshape(*signals.shape[:-1], self.decoders.shape[1])

    def decode(self, codes: Inexact[Array, "... atoms"]) -> Inexact[Array, "... features"]:
        """Multiplies by the last step's atoms.

        Args:
            codes: As a call returns them.

        Returns:
            The signals that they stand for.
        """
        return _decode(self, as_inexact("codes", codes))

    def _unroll(
        self,
        rows: Array,
        residuals_of: Callable[[Array], Array],
        adapt: Callable[[Array | int, Array], Array | int] = lambda step, values: 1,
    ) -> Inexact[Array, "n atoms"]:
        """The codes of `rows`.

        `residuals_of(z @ Dₜ)` says what a step has left to explain, and `adapt(t, values)` gives factors for
        the thresholds that it is about to apply to those values.
        """

        def code(step: Array | int, codes: Array | int, residuals: Array) -> Array:
            values = codes + matmul(residuals, adjoint(self.encoders[step]))
            return soft_threshold(values, jnp.exp(self.log_thresholds[step])[None] * adapt(step, values))

        def refine(step: Array, codes: Array) -> Array:
            return code(step, codes, residuals_of(matmul(codes, self.decoders[step - 1])))

        return lax.fori_loop(1, len(self.encoders), refine, code(0, 0, rows))


def _blocks(lista: LISTA, rows: Array) -> Blocks:
    return Blocks(rows_in_cache(sum(lista.decoders.shape[1:])))


_run_lista = by_rows(LISTA._code, 1, _blocks)
_decode = by_rows(lambda lista, codes: matmul(codes, lista.decoders[-1]), 1, _blocks)
