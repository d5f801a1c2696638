"""Runs a compiled program on a series of arguments, with only a few calls under way at a time."""

import collections
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from .host import to_device

Result = TypeVar("Result")

_THREADS = min(os.cpu_count() or 1, 8)  # More would queue for Python's lock.
_executables: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()


def in_turn(program: Callable[..., Result], calls: Iterable[tuple]) -> Iterator[Result]:
    """The result of each call. While one runs, the next one's arguments are made, and the last one's result is used."""
    running = None
    for arguments in calls:
        finished = jax.block_until_ready(running)  # Unlike a conversion to NumPy, this wait yields to Ctrl-C.
        running = program(*arguments)
        if finished is not None:
            yield finished
    if running is not None:
        yield jax.block_until_ready(running)


def side_by_side(program: functools.partial, calls: Iterable[tuple]) -> Iterator[Any]:
    """`in_turn`, with a call on each core of a CPU. XLA finds little to share among them in a solver's small steps.

    `program` is a function under `jit`, with its static arguments. The calls all have the same shapes.
    """
    calls = iter(calls)
    if (first := next(calls, None)) is None:
        return
    calls = itertools.chain([first], calls)
    executable = _shared_executable(program, first) if jax.default_backend() == "cpu" and _THREADS > 1 else None
    if executable is None:
        yield from in_turn(program, calls)
        return
    pool = ThreadPoolExecutor(_THREADS)
    running: collections.deque[Future] = collections.deque()
    try:
        for arguments in calls:
            running.append(pool.submit(_finish, executable, to_device(arguments, like=arguments)))
            if len(running) > 2 * _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _finish(executable: Callable[..., Result], arguments: tuple) -> Result:
    return jax.block_until_ready(executable(*arguments))


def _shared_executable(program: functools.partial, arguments: tuple) -> Callable | None:
    """It is compiled on this thread, since others lack its JAX settings. None if calls must not overlap."""
    arguments = to_device(arguments, like=arguments)
    traced = program.func.trace(*program.args, *arguments)  # type: ignore[attr-defined]
    leaves, structure = jax.tree.flatten(arguments)
    known = _executables.setdefault(traced.jaxpr, {})
    if (key := (structure, leaves[0].sharding)) not in known:
        lowered = traced.lower()
        # A batched LAPACK call waits on XLA's own threads, and so can deadlock when several run at once.
        overlaps = not traced.jaxpr.effects and "lapack" not in lowered.as_text()
        known[key] = lowered.compile() if overlaps else None
    return known[key]
