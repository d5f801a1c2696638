"""Runs a learner over data that do not fit in memory."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from ..checks import as_count, as_key, require_instance
from .base import Batch, Info, Learner, State, layout_of
from .fit import run_steps
from .saving import from_arrays, read_arrays, to_arrays, write_arrays
from .validation import Watch

_DEFAULT_BATCH_SIZE, _MIN_PADDED_SIZE = 512, 64


def fit_stream(
    learner: Learner[State],
    state: State,
    batches: Iterable[Any],
    *,
    key: PRNGKeyArray,
    batch_size: int | None = None,
    steps: int | None = None,
    validation: Any = None,
    validation_mask: Any = None,
    validate_every: int = 1,
    patience: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int = 100,
    progress: bool = False,
) -> tuple[State, Info]:
    """Takes a step on each batch, in order. Returns the new state and the history of this call's steps.

    If an error or Ctrl-C ends the call, the checkpoint is brought up to date, and the exception's
    `state` attribute holds what was learned. Arguments not described here are those of `fit`.

    Args:
        batches: Any iterable of arrays `(..., features)`, or of `(signals, mask)` tuples. Sizes may
            differ. A matrix, such as a memory map, is read `batch_size` rows at a time.
        batch_size: Cuts larger batches down to this. For a matrix the default is 512.
        steps: The most batches to take, for an endless stream.
        checkpoint: A file to save to. If it is there from an interrupted run of this same call,
            learning resumes from it, and the batches that it has seen are skipped. If it is from
            another run, it is left alone and a ValueError says so.
        checkpoint_every: Steps between saves.
    """
    require_instance("learner", learner, Learner, "jd.Alternating(jd.Lasso(0.1), jd.BlockDescent())")
    if not learner.takes_minibatches:
        raise ValueError(f"learner must take minibatches, but {type(learner).__name__} learns from all of X at once")
    key, every = as_key(key), as_count("checkpoint_every", checkpoint_every)
    limit = None if steps is None else as_count("steps", steps, 0)
    size = None if batch_size is None else as_count("batch_size", batch_size)
    watch = Watch.checked(learner, state, validation, validation_mask, None, validate_every, patience)
    stream = _checked_batches(learner, state, batches, size)
    first_step, saver = int(state.step), _Checkpoint(checkpoint, learner, state, key)
    state = saver.resume(state)
    done = int(state.step) - first_step

    history: list[Info] = []
    with tqdm(desc="learning", unit="step", initial=done, total=limit, disable=not progress) as bar:
        try:
            for batch in _padded(itertools.islice(stream, done, limit)):
                if watch.stops(state):
                    break
                # Waiting keeps one batch in flight, so memory stays flat however fast the source is.
                state, info = jax.block_until_ready(_step(learner, state, batch, watch, key))
                history.append(jax.tree.map(lambda figure: np.asarray(figure)[0], info))
                bar.set_postfix(loss=history[-1].loss, refresh=False)
                bar.update()
                if len(history) % every == 0:
                    saver.save(state)
        except BaseException as error:
            error.state = state  # type: ignore[attr-defined]
            raise
        finally:
            if history:
                saver.save(state)
    if not history:
        return state, _no_history(learner, state, watch, key, already_done=done > 0 or limit == 0 or watch.stops(state))
    return state, jax.tree.map(lambda *figures: np.array(figures), *history)


def _step(learner: Learner[State], state: State, batch: Batch, watch: Watch, key: PRNGKeyArray) -> tuple[State, Info]:
    return run_steps(layout_of(batch), learner, state, batch, watch, key, 1)


def _no_history(learner: Learner, state: Any, watch: Watch, key: PRNGKeyArray, already_done: Any) -> Info:
    if not already_done:
        raise ValueError("batches held no signals; a generator can be read only once")
    info = jax.eval_shape(_step, learner, state, Batch(state.dictionary), watch, key)[1]
    return jax.tree.map(lambda figure: np.zeros(0, figure.dtype), info)


def _checked_batches(learner: Learner[State], state: State, batches: Any, size: int | None) -> Iterator[Batch]:
    if len(getattr(batches, "shape", ())) == 2:
        matrix, rows = batches, size or _DEFAULT_BATCH_SIZE
        batches = (matrix[start : start + rows] for start in range(0, matrix.shape[0], rows))
    for number, item in enumerate(batches):
        signals, mask = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
        if getattr(signals, "size", None) == 0:
            continue
        batch = learner.check(state, signals, mask, None, f"batch {number}")
        count = len(batch.signals)
        if layout_of(batch).spec:  # Sharded batches stay where they are.
            if size is not None and count > size:
                raise ValueError(f"batch_size cannot cut a sharded batch, but batch {number} has {count} signals")
            yield batch
            continue
        for start in range(0, count, size or count):
            yield jax.tree.map(
                lambda leaf, start=start, stop=start + (size or count): np.asarray(leaf)[start:stop], batch
            )


def _padded(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Pads to one size, which at least doubles when a batch outgrows it, so that few sizes compile."""
    size = 0
    for batch in batches:
        if layout_of(batch).spec:
            yield batch
            continue
        count = len(batch.signals)
        if count > size:
            size = max(count, 2 * size, _MIN_PADDED_SIZE)
        padding = ((0, size - count), (0, 0))
        signals, mask = (None if leaf is None else np.pad(leaf, padding) for leaf in (batch.signals, batch.mask))
        yield Batch(signals, mask, present=np.arange(size) < count)  # type: ignore[arg-type]


def _digest(tree: Any) -> str:
    return hashlib.sha256(b"".join(name.encode() + a.tobytes() for name, a in to_arrays(tree).items())).hexdigest()


class _Checkpoint:
    """A saved state, marked with the settings, start and key of the run that it belongs to."""

    def __init__(self, path: str | os.PathLike | None, learner: Learner, start: Any, key: PRNGKeyArray) -> None:
        self.path = path
        self.run = None if path is None else _digest((learner, start, key))

    def resume(self, start: State) -> State:
        if self.path is None or not Path(self.path).exists():
            return start
        arrays = read_arrays(self.path)
        saved = from_arrays(arrays, start, self.path)
        if str(arrays.get("jaxdict_run")) != self.run and _digest(saved) != _digest(start):
            raise ValueError(
                f"checkpoint {self.path} is from a run with other settings, start or key; delete it, choose another "
                "path, or go on from it with state=jd.load(path, like=state) and the batches that it has not seen"
            )
        return saved

    def save(self, state: Any) -> None:
        if self.path is not None:
            write_arrays(self.path, to_arrays(state) | {"jaxdict_run": self.run})
