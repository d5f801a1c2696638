"""Runs a learner for many steps, on data in memory."""

from typing import Any

from jaxtyping import PRNGKeyArray

from .._core.checks import as_count, as_key, require_instance
from .._core.frames import column_names, with_mask_by_columns
from .._runtime.host import is_tracing
from ..learners.base import Info, Learner, State, checked_data
from ..learners.batch import layout_of
from .early_stopping import EarlyStopping
from .feeds import Feed, Minibatches, WholeData, largest_entry
from .host_loop import HostLoop
from .steps import scan_steps


def fit(
    learner: Learner[State],
    state: State,
    X: Any,
    *,
    key: PRNGKeyArray,
    steps: int,
    batch_size: int | None = None,
    mask: Any = None,
    labels: Any = None,
    validation: Any = None,
    validation_mask: Any = None,
    validation_labels: Any = None,
    validate_every: int = 1,
    patience: int | None = None,
    progress: bool = False,
) -> tuple[State, Info]:
    """Runs a learner on data in memory.

    Pass the state again, with the same key, to go on exactly as one longer call would have. If Ctrl-C or an error ends
    the call, the exception's `state` attribute holds what was learned. Under `jit`, `vmap` and `grad` it is one
    `lax.scan`.

    Args:
        learner: Such as `Alternating(OMP(8), KSVD())`.
        state: From `learner.init`, or from an earlier call.
        X: Signals, `(..., features)`. Those that are not finite, or hold a fill value such as 1e20, are
            skipped, and counted in `history.skipped`.
        key: Sets the order of the minibatches.
        steps: How many batches to learn from.
        batch_size: Signals a step; all of them by default. Each epoch is reshuffled and uses every
            signal once, so its last batch may be smaller.
        mask: True where `X` is observed. Only those entries are fitted.
        labels: The class of each signal, for learners that take labels.
        validation: Signals to measure on, and not learn from.
        validation_mask: Their mask.
        validation_labels: Their labels.
        validate_every: Steps between measurements.
        patience: Stop when this many measurements in a row fail to beat the best. `state.step`
            tells when, and the rest of the history is NaN, or 0 for counts.
        progress: Show a progress bar.

    Returns:
        The new state, and the history: an `Info` whose figures have an entry for each step.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.KSVD())
        >>> X = np.repeat(np.eye(3), 10, axis=0)
        >>> state, history = jd.fit(learner, learner.init(np.eye(3)[[0, 0, 1]]), X, key=jax.random.key(0), steps=3)
        >>> state.step.item(), history.loss.shape
        (3, (3,))
    """
    require_instance("learner", learner, Learner, "jd.Alternating(jd.OMP(8), jd.KSVD())")
    data = checked_data(learner, state, X, mask, labels, "X")
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size)
        if not learner.takes_minibatches:
            raise ValueError(f"batch_size must be None: {type(learner).__name__} learns from all of X at once")
    validation, validation_mask = with_mask_by_columns("validation", validation, validation_mask, column_names(X))
    stopping = EarlyStopping.checked(
        learner, state, validation, validation_mask, validation_labels, validate_every, patience
    )
    key = as_key(key)
    steps = as_count("steps", steps, 0)

    feed: Feed = WholeData(portion=1.0)
    if batch_size is not None and (is_tracing() or batch_size < len(data.signals)):
        feed = Minibatches(batch_size, largest_entry(data))
    if is_tracing():
        return scan_steps(layout_of(data), learner, state, data, feed, stopping, key, steps, bool(progress))
    return HostLoop(learner, state, data, feed, stopping, key).run(steps, bool(progress))
