"""Outside `jit`, takes a learner's steps in short blocks. Between them the host shows progress, and can be stopped."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._runtime.host import is_eager, padded, to_device, to_host
from .._runtime.progress import progress_bar
from ..learners.base import Info, Learner, State
from ..learners.batch import layout_of
from ..learners.padding import padded_data, padded_state, trimmed_state
from .early_stopping import EarlyStopping, blank_figure
from .feeds import MAX_BLOCK_STEPS, Feed, Minibatches, StagedMinibatches, stage, staged_steps
from .steps import place_state, run_block

_BLOCK_SECONDS = 0.2


@contextlib.contextmanager
def handing_back(state: Callable[[], Any]) -> Iterator[None]:
    """Gives any exception, Ctrl-C included, a `state` attribute that holds what has been learned."""
    try:
        yield
    except BaseException as error:
        error.state = state()  # type: ignore[attr-defined]
        raise


def with_padded_validation(learner: Learner, stopping: EarlyStopping) -> EarlyStopping:
    """Its data are moved to the device too, once for all the steps."""
    if not is_eager(stopping):
        return stopping
    data = padded_data(stopping.data) if learner._pads_whole_data() else stopping.data
    return dataclasses.replace(stopping, data=to_device(data, like=stopping))


class HostLoop(Generic[State]):
    """One call of `fit`. How its steps fall into blocks follows the clock, and has no effect on the result."""

    def __init__(
        self, learner: Learner[State], state: State, data: Any, feed: Feed, stopping: EarlyStopping, key: PRNGKeyArray
    ) -> None:
        self.layout = layout_of(data)
        self.given = state = learner.promote(state, data)
        self.key = key
        self.length = MAX_BLOCK_STEPS
        self.staged_size: int | None = None
        self.is_padded = False
        if not is_eager(everything := (learner, state, data, stopping, key)):
            self.state = place_state(self.layout, state, data)
            self.learner, self.data, self.feed, self.stopping = jax.tree.map(
                lambda leaf: to_device(leaf) if isinstance(leaf, np.ndarray) else leaf, (learner, data, feed, stopping)
            )
            return

        if isinstance(feed, Minibatches):
            data = to_host(data)
            self.staged_size = feed.size
            self.length = staged_steps(data, feed.size)
            feed = StagedMinibatches(feed.size / len(data.signals), feed.largest_entry)
        elif learner._pads_whole_data():
            self.is_padded = True
            state = padded_state(state)
            data = padded_data(data)
        self.learner, self.state, self.feed = to_device((learner, state, feed), like=everything)
        self.data = data if self.staged_size else to_device(data, like=everything)
        self.stopping = with_padded_validation(learner, stopping)

    def run(self, steps: int, progress: bool) -> tuple[State, Info]:
        first_step = int(self.state.step)
        histories: list[Info] = []
        done = 0
        pace = 1
        count = min(pace, steps)
        with handing_back(self.result), progress_bar("learning", steps, progress) as bar:
            data = self._data_for(first_step, count)
            while True:
                started = time.perf_counter()
                running = run_block(
                    self.layout, self.learner, self.state, data, self.feed, self.stopping, self.key, count, self.length
                )
                upcoming = min(pace, steps - done - count)
                data = self._data_for(first_step + done + count, upcoming) if upcoming else None
                self.state, history = jax.block_until_ready(running)
                pace = self._next_pace(count, time.perf_counter() - started)

                taken = int(self.state.step) - first_step - done
                histories.append(jax.tree.map(lambda figure, taken=taken: np.asarray(figure)[:taken], history))
                done += taken
                if progress and taken:
                    bar.set_postfix(loss=histories[-1].loss[-1], refresh=False)
                    bar.update(taken)
                if taken < count or not upcoming:
                    break
                count = upcoming if self.staged_size else min(pace, steps - done)

        def join(*parts: np.ndarray) -> np.ndarray:
            return padded(np.concatenate(parts), (steps,), blank_figure(parts[0].dtype))

        like = self.state if is_eager(self.state) else None
        return self.result(), to_device(jax.tree.map(join, *histories), like)

    def result(self) -> State:
        return trimmed_state(self.state, self.given) if self.is_padded else self.state

    def _data_for(self, first_step: int, count: int) -> Any:
        if self.staged_size is None:
            return self.data
        return stage(self.data, self.key, first_step, max(count, 1), self.staged_size)

    def _next_pace(self, count: int, seconds: float) -> int:
        if jax.process_count() > 1:  # All must take the same steps in each call, and their clocks differ.
            return min(8, self.length)
        return min(max(int(count * _BLOCK_SECONDS / seconds), 1), self.length)
