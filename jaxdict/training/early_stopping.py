"""Measures a learner on held-out signals, and says when to stop."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from .._core.checks import as_count
from .._runtime.sharding import Layout, Shards, varies
from ..learners.base import Info, Learner, LearnerState, State, checked_data, measure
from ..learners.batch import batches_in, with_fields


def blank_figure(dtype: Any) -> float:
    """What a history holds for a figure that was not measured."""
    return np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0


def blank_like(like: Any) -> Array:
    return jnp.full_like(like, blank_figure(like.dtype))


class EarlyStopping(eqx.Module):
    """The validation set, if there is one, how often to look at it, and how many looks may fail to improve."""

    data: Any
    every: int
    patience: int | None

    @staticmethod
    def checked(
        learner: Learner[State],
        state: State,
        signals: Any,
        mask: Any,
        labels: Any,
        every: int,
        patience: int | None,
    ) -> "EarlyStopping":
        needs = {"patience": patience, "validation_mask": mask, "validation_labels": labels}
        for name, value in needs.items():
            if signals is None and value is not None:
                raise ValueError(f"{name} needs a validation set, but validation is None")
        data = None if signals is None else checked_data(learner, state, signals, mask, labels, "validation")
        if any(batch.coder_settings is not None for batch in batches_in(data)):
            raise ValueError("validation must be None: the coder's settings have a row for each training signal")
        patience = None if patience is None else as_count("patience", patience)
        return EarlyStopping(data, as_count("validate_every", every), patience)

    def row_leaves(self, layout: Layout) -> "EarlyStopping":
        """The validation set is sharded like the training set if it divides evenly, and otherwise copied."""
        split = (
            all(len(leaf) % layout.count == 0 for leaf in jax.tree.leaves(self.data))
            if layout.spec
            else varies(self.data)
        )
        return jax.tree.map(lambda leaf: split and np.ndim(leaf) > 0, self)

    def on_shards(self, shards: Shards, rows: "EarlyStopping") -> "EarlyStopping":
        return (
            dataclasses.replace(self, data=with_fields(self.data, shards=shards))
            if any(jax.tree.leaves(rows))
            else self
        )

    def stops(self, state: LearnerState) -> Bool[Array, ""] | bool:
        return self.patience is not None and state.stale_checks >= self.patience

    def validate(self, learner: Learner[State], state: State, info: Info) -> tuple[State, Info]:
        """Records a validation in the state and the info, if one is due."""
        if self.data is None:
            return state, info
        due = state.step % self.every == 0
        loss, error = lax.cond(
            due,
            lambda: jax.tree.map(
                lambda figure: jnp.asarray(figure, info.loss.dtype), measure(learner, state, self.data)
            ),
            lambda: (blank_like(info.loss), blank_like(info.loss)),
        )
        rounded = lax.stop_gradient(loss).astype(state.best_validation.dtype)
        better = rounded < state.best_validation
        state = dataclasses.replace(
            state,
            best_validation=jnp.where(better, rounded, state.best_validation),
            stale_checks=jnp.where(better, 0, state.stale_checks + due.astype(jnp.int32)),
        )
        return state, dataclasses.replace(info, validation=loss, validation_error=error)
