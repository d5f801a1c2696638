"""Runs a convolutional method under the coders' driver, to which signals, atoms and codes are flat rows."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._core.codes import Codes
from .._runtime.chunks import chunk_size, map_chunks
from .._runtime.fields import field
from .._runtime.memory import require_indexable, require_room
from ..coders.base import Coder
from ..coders.driver import Driver, Inputs
from ..coders.lasso import Lasso
from ..coders.matching_pursuit import MatchingPursuit
from ..coders.settings import split_settings
from ..native import calls
from . import lasso, matching_pursuit
from .codes import signals_in_block
from .geometry import TOO_LARGE, Geometry
from .lasso_tangent import Arrays, lasso_tangent
from .problem import Problem

_COPIES_IN_KERNEL = 3
_COPIES_IN_JAX = 14


def require_sliding_coder(coder: Any) -> None:
    """A subclass is refused too: its own algorithm would be passed over."""
    if type(coder) not in (Lasso, MatchingPursuit):
        got = f"the class {coder.__name__}" if isinstance(coder, type) else type(coder).__name__
        raise ValueError(f"coder must be a jd.Lasso or a jd.MatchingPursuit, such as jd.Lasso(0.1), got {got}")


class Sliding(Coder):
    """A coder whose atoms are each placed at every position."""

    _takes_raw_signals: ClassVar[bool] = True
    coder: Any
    geometry: Geometry = field(static=True)
    used: Int[Array, "... sliding"] = field(per_signal=True)

    def solve(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None = None) -> Codes:
        is_lasso = isinstance(self.coder, Lasso)
        algorithm: Any = lasso.solve_in_jax if is_lasso else matching_pursuit.solve_in_jax
        rule = _lasso_tangent if is_lasso else None
        driver = _SlidingDriver(algorithm, self.cpu_kernel(dictionary), rule, self.bytes_per_signal(dictionary), False)
        return driver.run(self, dictionary, signals, mask, None)

    def cpu_kernel(self, dictionary: Array) -> Any:
        return _lasso_kernel if isinstance(self.coder, Lasso) and calls.handles(dictionary) else None

    def bytes_per_signal(self, dictionary: Array) -> int:
        return _COPIES_IN_JAX * dictionary.dtype.itemsize * self.entries(dictionary)

    def entries(self, dictionary: Array) -> int:
        """In one signal and its code."""
        return len(dictionary) * math.prod(self.geometry.positions) + math.prod(self.geometry.size)

    def signals_at_once(self, dictionary: Array) -> int:
        on_cpu = jax.default_backend() == "cpu"
        if on_cpu and self.cpu_kernel(dictionary) is not None:
            return signals_in_block(self.entries(dictionary))
        return chunk_size(self.bytes_per_signal(dictionary), on_cpu)

    def require_room(self, dictionary: Array, kept: int = 0) -> None:
        """For the work on one signal, and for `kept` codes."""
        shape = len(dictionary), *self.geometry.positions
        in_kernel = jax.default_backend() == "cpu" and self.cpu_kernel(dictionary) is not None
        copies = _COPIES_IN_KERNEL if in_kernel else _COPIES_IN_JAX
        require_room("the work on one signal's code", shape, dictionary.dtype, TOO_LARGE, copies)
        require_room("the codes", (kept, *shape), dictionary.dtype, TOO_LARGE, copies=2)
        require_indexable("the coefficients of one signal", shape, TOO_LARGE)

    def check_dictionary(self, dictionary: Array) -> None:
        self.coder.check_dictionary(dictionary)

    def problem(self, dictionary: Array, signals: Array, mask: Array | None) -> Problem:
        used = jnp.broadcast_to(self.used, (len(signals), self.used.shape[-1]))
        return Problem.of(self.geometry, dictionary, signals, mask, used)


class _SlidingDriver(Driver):
    def in_jax(
        self,
        coder: Sliding,
        dictionary: Array,
        signals: Array,
        mask: Array | None,
        start: Array | None,
        on_cpu: bool,
        differentiable: bool = False,
    ) -> Codes:
        per_signal, shared = split_settings(coder)

        def solve_chunk(per_signal: Any, signals: Array, mask: Array | None) -> Codes:
            sliding = eqx.combine(per_signal, shared)
            return self.algorithm(sliding.coder, sliding.problem(dictionary, signals, mask))

        size = self.chunk_size(len(signals), on_cpu)
        return map_chunks(solve_chunk, per_signal, signals, mask, size=size, differentiable=differentiable)


def _lasso_kernel(sliding: Sliding, dictionary: Array, signals: Array, mask: Array | None, start: None) -> Codes:
    return lasso.solve_in_kernel(sliding.coder, sliding.problem(dictionary, signals, mask))


def _lasso_tangent(codes: Codes, inputs: Inputs, tangents: Inputs) -> Array:
    geometry = inputs.coder.geometry
    values = codes.values.reshape(len(codes.values), -1, *geometry.along_sliding(geometry.positions))

    def arranged(given: Inputs) -> Arrays:
        atoms = geometry.arrange(given.dictionary, geometry.support)
        return Arrays(given.coder.coder._penalty(values), atoms, geometry.arrange(given.signals, geometry.size))

    mask = None if inputs.mask is None else geometry.arrange(inputs.mask, geometry.size)
    return lasso_tangent(values, mask, arranged(inputs), arranged(tangents))
