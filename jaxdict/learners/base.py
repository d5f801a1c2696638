"""The learner protocol: what `fit` needs from every learner."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.checks import as_inexact, as_key, require_instance, require_pair
from .._runtime.fields import PER_SIGNAL, declared, reset_on_override
from .._runtime.host import finished, is_eager, to_device
from .._runtime.sharding import Layout, Shards
from ..coders.settings import split_settings
from .batch import Batch, batches_in, checked_batch, gathered, layout_of, with_fields
from .padding import padded_data, padded_state, trimmed_state


class LearnerState(eqx.Module):
    """What every learner's state holds, so that `fit` resumes exactly. Subclass it, and add your own arrays.

    Attributes:
        step: The number of steps taken. It also sets the place in the shuffled data.
        best_validation: The lowest validation loss so far.
        stale_checks: How many validations have passed since then.

    Examples:
        >>> class MeanState(jd.LearnerState):
        ...     mean: jax.Array
        >>> MeanState(jnp.zeros(3)).step.item()
        0
    """

    step: Int[Array, ""] = eqx.field(kw_only=True, default_factory=lambda: jnp.zeros((), jnp.int32))
    best_validation: Float[Array, ""] = eqx.field(kw_only=True, default_factory=lambda: jnp.float32(jnp.inf))
    stale_checks: Int[Array, ""] = eqx.field(kw_only=True, default_factory=lambda: jnp.zeros((), jnp.int32))


class Info(eqx.Module):
    """Figures of one step. In the history that `fit` returns, each has a leading axis of steps.

    Attributes:
        loss: The mean objective per signal.
        error: `|X − ZD| / |X|`, over the observed entries.
        nonzeros: The mean number of atoms in a code.
        skipped: How many signals were left out: for not being finite, for holding a fill value, or as silence.
        validation: `loss` on the validation set after the step; NaN on steps that did not look.
        validation_error: Likewise, `error`.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.MOD(), upkeep=None)
        >>> _, info = learner.step(learner.init([[1, 0]]), [[3, 4]] * 20, key=jax.random.key(0))
        >>> info.loss.item(), info.nonzeros.item()
        (8.0, 1.0)
    """

    loss: Float[Array, ""]
    error: Float[Array, ""]
    nonzeros: Float[Array, ""]
    skipped: Int[Array, ""]
    validation: Float[Array, ""] | None = eqx.field(kw_only=True, default=None)
    validation_error: Float[Array, ""] | None = eqx.field(kw_only=True, default=None)


State = TypeVar("State", bound=LearnerState)


class Learner(eqx.Module, Generic[State]):
    """One step of learning, with its settings, for `fit` and `fit_stream` to repeat. All that changes is in a state.

    To write your own, override `advance`, and `evaluate` if you want validation. See
    [Extending](extending.md#a-learner).

    Examples:
        >>> class MeanState(jd.LearnerState):
        ...     mean: jax.Array
        >>> class Mean(jd.Learner):
        ...     def advance(self, state, batch, key):
        ...         loss = jnp.mean((batch.signals - state.mean[None]) ** 2)
        ...         return MeanState(batch.signals.mean(0)), jd.Info(loss, loss, 0.0, 0)
        >>> state, history = jd.fit(Mean(), MeanState(jnp.zeros(1)), [[1], [3]], key=jax.random.key(0), steps=2)
        >>> state.mean.tolist(), history.loss.tolist()
        ([2.0], [5.0, 1.0])
    """

    takes_minibatches: ClassVar[bool] = True
    """Whether it can learn from a part of the data at a time. If not, `batch_size` and `fit_stream` are refused."""
    takes_labels: ClassVar[bool] = False
    """Whether it needs a label for each signal. If not, labels are refused."""
    takes_padding: ClassVar[bool] = False
    """Whether `advance` leaves out the rows that are not `batch.present`. If so, its data are padded outside `jit`,
    so that few sizes compile. A class that overrides `advance` or `evaluate` does not inherit this."""
    distributed: ClassVar[bool] = False
    """Whether `advance` and `evaluate` add up their own sums over the devices, by `batch.shards.sum`. If not, each
    device is given the whole batch. A class that overrides either does not inherit this."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_on_override(cls, Learner, ("advance", "evaluate"), ("distributed", "takes_padding"))

    @abc.abstractmethod
    def advance(self, state: State, batch: Any, key: PRNGKeyArray) -> tuple[State, Info]:
        """One step, as a pure function. It is compiled, and the fields of `LearnerState` are kept up for it.

        Args:
            state: The state so far.
            batch: What `check` returned, or some of its rows.
            key: A new one for each step.

        Returns:
            The new state, with the same shapes and dtypes, and the step's figures.
        """

    def evaluate(self, state: State, batch: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Measures a state on the validation set, without learning from it.

        Args:
            state: The state after a step.
            batch: What `check` returned for that set.

        Returns:
            The loss, which `patience` watches, and the error.
        """
        raise ValueError(f"validation must be None: {type(self).__name__} has no evaluate method")

    def check(self, state: State, X: Any, mask: Any, labels: Any, name: str = "X") -> Any:
        """Turns the caller's data into arrays, before anything is compiled. Extend it to refuse more.

        Args:
            state: What the data have to suit.
            X: The signals, as the caller gave them.
            mask: Likewise, or None.
            labels: Likewise, or None.
            name: What to call the signals in an error.

        Returns:
            A `Batch` of floating-point signals. A learner that takes no minibatches may return a tuple of them.
        """
        batch = self._checked_batch(name, X, mask, labels)
        return dataclasses.replace(batch, signals=as_inexact(name, batch.signals))

    def _checked_batch(self, name: str, X: Any, mask: Any, labels: Any, dictionary: Array | None = None) -> Batch:
        if labels is not None and not self.takes_labels:
            raise ValueError(f"labels were given, but {type(self).__name__} learns without them")
        if labels is None and self.takes_labels:
            raise ValueError(f"{name} needs labels, which {type(self).__name__} learns from")
        return checked_batch(name, X, mask, labels, dictionary)

    def promote(self, state: State, batch: Any) -> State:
        """Brings a state to the dtypes that steps on these data return, as the loop needs.

        Args:
            state: As the caller gave it.
            batch: What `check` returned.

        Returns:
            The state to start from; by default the same.
        """
        return state

    def empty_history(self) -> Info:
        """What `fit_stream` returns when it takes no step. Override it if `advance` returns a subclass of `Info`.

        Returns:
            Figures of length 0.
        """
        no_figures = np.zeros(0, np.float32)
        return Info(no_figures, no_figures, no_figures, np.zeros(0, np.int32))  # type: ignore[arg-type]

    def step(
        self, state: State, batch: Any, *, key: PRNGKeyArray, mask: Any = None, labels: Any = None
    ) -> tuple[State, Info]:
        """One pure step on a batch of signals, for your own loop.

        Args:
            state: From `init`, or from an earlier step.
            batch: Signals, as `fit` takes them.
            key: For any random choices.
            mask: As for `fit`.
            labels: Likewise.

        Returns:
            The new state, and the step's figures.

        Examples:
            >>> learner = jd.Alternating(jd.OMP(1), jd.MOD(), upkeep=None)
            >>> state, info = learner.step(learner.init([[1, 0]]), [[3, 4]] * 20, key=jax.random.key(0))
            >>> state.step.item()
            1
        """
        data = checked_data(self, state, batch, mask, labels, "batch")
        state = self.promote(state, data)
        if not (is_eager(self, state, data) and self._pads_whole_data()):
            return finished(_step(layout_of(data), self, state, data, as_key(key)), reading=data)
        advanced, info = _step(Layout(), self, padded_state(state), to_device(padded_data(data), data), as_key(key))
        return finished((trimmed_state(advanced, state), info), reading=data)

    def _pads_whole_data(self) -> bool:
        """Whether padding leaves the result as it is under `jit`, where there is none."""
        return self.takes_padding


def checked_data(learner: Learner[State], state: State, X: Any, mask: Any, labels: Any, name: str) -> Any:
    data = learner.check(state, X, mask, labels, name)
    require_instance("state", state, LearnerState, "the result of learner.init")
    for batch in batches_in(data):
        require_instance(f"the result of {type(learner).__name__}.check", batch, Batch, "that of super().check")
    return data


@functools.partial(jax.jit, static_argnums=0)
def _step(layout: Layout, learner: Learner[State], state: State, data: Any, key: PRNGKeyArray) -> tuple[State, Info]:
    def local(
        shards: Shards, learner: Learner[State], state: State, data: Any, key: PRNGKeyArray
    ) -> tuple[State, Info]:
        return take_step(learner, state, with_fields(data, shards=shards), key)

    rows = declared(state, PER_SIGNAL)
    return layout.map(local, (False, rows, True, False), (rows, False))(
        shared_settings(learner, data), state, data, key
    )


def shared_settings(learner: Learner[State], data: Any) -> Learner[State]:
    """The learner without the settings that its batch holds, so that it is the same on every device."""
    return learner if batches_in(data)[0].coder_settings is None else split_settings(learner)[1]


def take_step(learner: Learner[State], state: State, data: Any, key: PRNGKeyArray) -> tuple[State, Info]:
    """`learner.advance`, made to see every device's signals, and counted."""
    shards = batches_in(data)[0].shards
    if learner.distributed or not shards.axes:
        advanced, info = _checked_advance(learner, state, data, key)
    else:
        advanced, info = _checked_advance(learner, _map_rows(shards.gather, state), gathered(data), key)
        advanced = _map_rows(shards.own_rows, advanced)
    counters = {"step": state.step + 1, "best_validation": state.best_validation, "stale_checks": state.stale_checks}
    return dataclasses.replace(advanced, **counters), jax.tree.map(jnp.asarray, info)


def _checked_advance(learner: Learner[State], state: State, data: Any, key: PRNGKeyArray) -> tuple[State, Info]:
    result = learner.advance(state, data, key)
    source = f"{type(learner).__name__}.advance"
    require_pair(source, result, "(state, info)")
    require_instance(f"the first result of {source}", result[0], type(state), "dataclasses.replace(state, ...)")
    require_instance(f"the second result of {source}", result[1], Info, "jd.Info(loss, error, nonzeros, skipped)")
    return result


def measure(learner: Learner[State], state: State, data: Any) -> tuple[Array, Array]:
    """`learner.evaluate`, made to see every device's signals."""
    if learner.distributed:
        return learner.evaluate(state, data)
    return learner.evaluate(_map_rows(batches_in(data)[0].shards.gather, state), gathered(data))


def _map_rows(function: Any, state: State) -> State:
    """Applies a function to the leaves that have a row for each signal."""
    return jax.tree.map(lambda rows, leaf: function(leaf) if rows else leaf, declared(state, PER_SIGNAL), state)
