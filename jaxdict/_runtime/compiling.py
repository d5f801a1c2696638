"""Compiles a program of many small operations sooner."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def quick_jit(*static: int) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`jit` with these positions static, for a function that is never called from a traced one.

    On a CPU it takes LLVM's first level of optimisation. For a learner's step, that compiles in a tenth less time than
    the default, and runs as fast.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        usual = jax.jit(function, static_argnums=static)
        quick = jax.jit(function, static_argnums=static, compiler_options={"xla_backend_optimization_level": 1})

        @functools.wraps(function)
        def run(*arguments: Any) -> Result:
            gains = jax.default_backend() == "cpu" and not jax.config.values["jax_disable_most_optimizations"]
            return (quick if gains else usual)(*arguments)

        return run

    return decorate
