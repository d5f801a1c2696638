"""Runs a coding algorithm on a matrix of signals: scaling, masks, chunks, the choice of kernel, and derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact

from .._core.codes import Codes, Status
from .._core.linalg import MAX_GRAM_ATOMS, adjoint, matmul, normalise
from .._runtime.chunks import chunk_size, map_chunks
from .._runtime.derivatives import differentiated_implicitly
from .._runtime.dispatch import accelerated, dispatch
from .problem import Problem, normalised_problem
from .settings import split_settings


class Inputs(NamedTuple):
    """What codes depend on. A tangent rule is given these, and their tangents in the same form."""

    coder: Any
    dictionary: Inexact[Array, "atoms features"]
    signals: Inexact[Array, "n features"]
    mask: Bool[Array, "n features"] | None


Kernel = Callable[[Any, Array, Array, Array | None, Array | None], Any]
TangentRule = Callable[[Codes, Inputs, Inputs], Array]


@dataclasses.dataclass(frozen=True)
class Driver:
    """The parts of one method. Each function takes the coder as an argument, and closes over no arrays.

    Without a tangent rule the result may be any pytree with a row for each signal.
    """

    algorithm: Callable[[Any, Problem], Any]
    kernel: Kernel | None
    tangent_rule: TangentRule | None
    bytes_per_signal: int
    joint: bool

    def run(self, coder: Any, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Any:
        if self.tangent_rule is None:
            solve = accelerated(self.in_jax, self.kernel, functools.partial(self.in_jax, differentiable=True))
        else:
            solve = differentiated_implicitly(self._tangent, functools.partial(dispatch, self.kernel, self.in_jax))
        return solve(coder, dictionary, signals, mask, start)

    def chunk_size(self, count: int, on_cpu: bool) -> int:
        return count if self.joint else chunk_size(self.bytes_per_signal, on_cpu)

    def in_jax(
        self,
        coder: Any,
        dictionary: Array,
        signals: Array,
        mask: Array | None,
        start: Array | None,
        on_cpu: bool,
        differentiable: bool = False,
    ) -> Any:
        count = len(signals)
        unit_atoms, norms = normalise(dictionary)
        has_gram = mask is None and len(dictionary) <= min(MAX_GRAM_ATOMS, 64 * count)
        gram = matmul(unit_atoms, adjoint(unit_atoms)) if has_gram else None
        shared_fields = {"gram": gram, "batch_size": count, "on_cpu": on_cpu, "differentiable": differentiable}
        per_signal, shared = split_settings(coder)

        def solve_chunk(signals: Array, mask: Array | None, start: Array | None, per_signal: Any) -> Any:
            problem = normalised_problem(unit_atoms, norms, signals, mask, start, self.joint, **shared_fields)
            return self.algorithm(eqx.combine(per_signal, shared), problem)

        size = self.chunk_size(count, on_cpu)
        return map_chunks(solve_chunk, signals, mask, start, per_signal, size=size, differentiable=differentiable)

    def _tangent(self, codes: Codes, primals: tuple, tangents: tuple) -> Codes:
        """Applies the rule to each chunk, with zeros for what is missing or not finite."""
        coder, dictionary, signals, mask, _ = primals
        d_coder, d_dictionary, d_signals, _, _ = tangents
        per_signal, shared = split_settings(coder)
        d_per_signal, d_shared = split_settings(jax.tree.map(_zero_if_discrete, coder, d_coder))

        def chunk_tangent(
            codes: Codes, signals: Array, mask: Array | None, per_signal: Any, d_signals: Array, d_per_signal: Any
        ) -> Array:
            assert self.tangent_rule is not None
            solved = (codes.status < Status.NON_FINITE)[:, None]
            seen = solved if mask is None else solved & mask
            inputs = Inputs(eqx.combine(per_signal, shared), dictionary, jnp.where(seen, signals, 0), mask)
            changes = Inputs(eqx.combine(d_per_signal, d_shared), d_dictionary, jnp.where(seen, d_signals, 0), None)
            codes = dataclasses.replace(codes, values=jnp.where(solved, codes.values, 0))
            return self.tangent_rule(codes, inputs, changes)

        size = self.chunk_size(len(signals), jax.default_backend() == "cpu")
        rule = chunk_tangent if len(signals) <= size else jax.checkpoint(chunk_tangent)
        rows = codes, signals, mask, per_signal, d_signals, d_per_signal
        d_values = map_chunks(rule, *rows, size=size, differentiable=True)
        return dataclasses.replace(jax.custom_derivatives.zero_from_primal(codes), values=d_values)


def _zero_if_discrete(primal: Array, tangent: Array) -> Array:
    """The tangents of integers and booleans have a type that cannot be sliced."""
    return jnp.zeros_like(primal) if jax.typeof(tangent).dtype == jax.dtypes.float0 else tangent
