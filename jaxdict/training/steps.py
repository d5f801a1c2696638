"""The compiled loop over a learner's steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from .._runtime.compiling import quick_jit
from .._runtime.fields import PER_SIGNAL, declared
from .._runtime.progress import report
from .._runtime.sharding import Layout, Shards
from ..learners.base import Info, Learner, State, shared_settings, take_step
from ..learners.batch import with_fields
from .early_stopping import EarlyStopping, blank_like
from .feeds import Feed

Advance = Callable[[Any, Array], tuple[Any, Info]]
"""From a state and the step's place in its loop, to the next state and the step's figures."""


@functools.partial(jax.jit, static_argnums=(0, 7, 8))
def scan_steps(
    layout: Layout,
    learner: Learner[State],
    state: State,
    data: Any,
    feed: Feed,
    stopping: EarlyStopping,
    key: PRNGKeyArray,
    steps: int,
    progress: bool,
) -> tuple[State, Info]:
    """All the steps as one `lax.scan`, which autodiff can follow."""

    def loop(advance: Advance, state: State, stopping: EarlyStopping, shards: Shards, _: None) -> tuple[State, Info]:
        def skip(state: State, index: Array) -> tuple[State, Info]:
            return state, jax.tree.map(blank_like, advance(state, index)[1])  # Only its shapes are used.

        def step(state: State, index: Array) -> tuple[State, Info]:
            if stopping.patience is None:
                state, info = advance(state, index)
            else:
                state, info = lax.cond(stopping.stops(state), skip, advance, state, index)
            if progress:
                report("learning", index, steps, shards.index, loss=info.loss)
            return state, info

        return lax.scan(step, state, jnp.arange(steps))

    return _on_shards(loop, layout, learner, state, data, feed, stopping, key, None)


@quick_jit(0, 8)
def run_block(
    layout: Layout,
    learner: Learner[State],
    state: State,
    data: Any,
    feed: Feed,
    stopping: EarlyStopping,
    key: PRNGKeyArray,
    count: Int[Array, ""] | int,
    length: int,
) -> tuple[State, Info]:
    """Up to `count` steps, in a history of `length` whose rest is blank. One program serves every `count`."""

    def loop(advance: Advance, state: State, stopping: EarlyStopping, _: Shards, count: Array) -> tuple[State, Info]:
        def going(carry: tuple[Array, State, Info]) -> Array:
            return (carry[0] < count) & ~jnp.asarray(stopping.stops(carry[1]))

        def step(carry: tuple[Array, State, Info]) -> tuple[Array, State, Info]:
            index, state, history = carry
            state, info = advance(state, index)
            history = jax.tree.map(
                lambda whole, new: lax.dynamic_update_index_in_dim(whole, new, index, 0), history, info
            )
            return index + 1, state, history

        first = jnp.zeros((), jnp.int32)
        figures = jax.eval_shape(advance, state, first)[1]
        blank = jax.tree.map(lambda like: blank_like(jnp.zeros((length, *like.shape), like.dtype)), figures)
        return lax.while_loop(going, step, (first, state, blank))[1:]

    return _on_shards(loop, layout, learner, state, data, feed, stopping, key, count)


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def place_state(layout: Layout, state: State, data: Any) -> State:
    """Lays a state over the data's devices as `run_block` returns it, so that the second block compiles nothing."""
    rows = declared(state, PER_SIGNAL)
    return layout.map(lambda _, state: state, (rows,), rows)(state)


def _on_shards(
    loop: Callable[..., tuple[State, Info]],
    layout: Layout,
    learner: Learner[State],
    state: State,
    data: Any,
    feed: Feed,
    stopping: EarlyStopping,
    key: PRNGKeyArray,
    count: Any,
) -> tuple[State, Info]:
    state = learner.promote(state, data)
    state_rows = declared(state, PER_SIGNAL)
    stopping_rows = stopping.row_leaves(layout)

    def local(
        shards: Shards,
        learner: Learner[State],
        state: State,
        data: Any,
        feed: Feed,
        stopping: EarlyStopping,
        key: PRNGKeyArray,
        count: Any,
    ) -> tuple[State, Info]:
        data = with_fields(data, shards=shards)
        stopping = stopping.on_shards(shards, stopping_rows)

        @jax.jit  # So that it is traced once.
        def advance(state: State, index: Array) -> tuple[State, Info]:
            batch = feed.batch(data, key, state.step, index)
            step_key = jax.random.fold_in(jax.random.split(key)[1], state.step)
            return stopping.validate(learner, *take_step(learner, state, batch, step_key))

        return loop(advance, state, stopping, shards, count)

    sharded = layout.map(local, (False, state_rows, True, False, stopping_rows, False, False), (state_rows, False))
    return sharded(shared_settings(learner, data), state, data, feed, stopping, key, count)
