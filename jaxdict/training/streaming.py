"""Runs a learner over data that do not fit in memory."""

import dataclasses
import itertools
import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.checks import as_count, as_key, require_instance
from .._core.frames import column_names, with_mask_by_columns
from .._runtime.progress import progress_bar
from ..learners.base import Info, Learner, State
from ..learners.batch import Batch, layout_of
from .batches import checked_batches, first_columns, items_of, padded
from .checkpoints import Checkpoint
from .early_stopping import EarlyStopping
from .feeds import WholeData
from .fingerprints import digest_batch
from .host_loop import handing_back, with_padded_validation
from .steps import run_block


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
    validation_labels: Any = None,
    validate_every: int = 1,
    patience: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int = 100,
    progress: bool = False,
) -> tuple[State, Info]:
    """Runs a learner on data that need not fit in memory: one step on each batch, in order.

    If an error or Ctrl-C ends the call, the checkpoint is brought up to date, and the exception's
    `state` attribute holds what was learned.

    Args:
        learner: One that takes minibatches.
        state: As for `fit`.
        batches: Any iterable of arrays `(..., features)`, or of `(signals, mask)` pairs. For a learner that takes
            labels, each is `(signals, labels)` or `(signals, mask, labels)`. Sizes may differ, and frames are read by
            their columns' names. A matrix, such as a memory map or a sparse one, is read `batch_size` rows at a time.
        key: For any random choices of the learner.
        batch_size: Cuts larger batches down to this. For a matrix the default is 512.
        steps: The most batches to take, for an endless stream.
        validation: As for `fit`.
        validation_mask: Likewise.
        validation_labels: Likewise.
        validate_every: Likewise.
        patience: Likewise.
        checkpoint: A file to save to. If it is there from an interrupted run of this same call,
            learning resumes from it, and the batches that it has seen are skipped. If it is from a run
            with other settings, batching or data, it is left alone and a ValueError says so.
        checkpoint_every: Steps between saves.
        progress: Show a progress bar.

    Returns:
        The new state, and the history of this call's steps.

    Examples:
        >>> learner = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent(), upkeep=None)
        >>> batches = (np.tile([3, 4], (size, 1)) for size in (50, 20, 35))
        >>> state, history = jd.fit_stream(learner, learner.init([[1, 0]]), batches, key=jax.random.key(0))
        >>> history.loss.shape
        (3,)
    """
    require_instance("learner", learner, Learner, "jd.Alternating(jd.Lasso(0.1), jd.BlockDescent())")
    if not learner.takes_minibatches:
        raise ValueError(f"learner must take minibatches, but {type(learner).__name__} learns from all of X at once")
    key = as_key(key)
    every = as_count("checkpoint_every", checkpoint_every)
    limit = None if steps is None else as_count("steps", steps, 0)
    size = None if batch_size is None else as_count("batch_size", batch_size)
    items = items_of(batches, size)
    if column_names(validation) is not None:  # The atoms' features are in the order of the first batch's columns.
        columns, items = first_columns(items, learner.takes_labels)
        validation, validation_mask = with_mask_by_columns("validation", validation, validation_mask, columns)
    stopping = EarlyStopping.checked(
        learner, state, validation, validation_mask, validation_labels, validate_every, patience
    )
    stopping = with_padded_validation(learner, stopping)
    stream = checked_batches(learner, state, items, size)
    stream = padded(stream, size) if learner.takes_padding else stream
    checkpointer = None if checkpoint is None else Checkpoint(checkpoint, learner, state, key, stopping)
    first_step = int(state.step)
    state, seen = (state, "") if checkpointer is None else checkpointer.resume(stream, limit)
    done = int(state.step) - first_step

    history: list[Info] = []
    with handing_back(lambda: state), progress_bar("learning", limit, progress, done) as bar:
        try:
            for batch in itertools.islice(stream, None if limit is None else limit - done):
                if stopping.stops(state):
                    break
                # Waiting keeps one batch in flight, so memory stays flat however fast the source is.
                advanced, info = jax.block_until_ready(_step(learner, state, batch, stopping, key))
                digest = "" if checkpointer is None else digest_batch(seen, batch)
                state, seen = advanced, digest  # In one statement, so that Ctrl-C leaves both or neither.
                history.append(jax.tree.map(lambda figure: np.asarray(figure)[0], info))
                bar.set_postfix(loss=history[-1].loss, refresh=False)
                bar.update()
                if checkpointer is not None and len(history) % every == 0:
                    checkpointer.save(state, seen)
        finally:
            if checkpointer is not None and history:
                checkpointer.save(state, seen)
    if not history:
        if not (done > 0 or limit == 0 or stopping.stops(state)):
            raise ValueError("batches held no signals; a generator can be read only once")
        return state, _empty_history(learner, stopping)
    return state, jax.tree.map(lambda *figures: np.array(figures), *history)


def _step(
    learner: Learner[State], state: State, batch: Batch, stopping: EarlyStopping, key: PRNGKeyArray
) -> tuple[State, Info]:
    return run_block(layout_of(batch), learner, state, batch, WholeData(0.0), stopping, key, 1, 1)


def _empty_history(learner: Learner, stopping: EarlyStopping) -> Info:
    history = learner.empty_history()
    if stopping.data is None:
        return history
    return dataclasses.replace(history, validation=history.loss, validation_error=history.error)
