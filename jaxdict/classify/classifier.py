"""Classifies a signal by which class's atoms represent it best."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from .._core.checks import (
    Data,
    as_array,
    as_count,
    as_inexact,
    as_matrix,
    as_setting,
    is_traced,
    is_visible,
    require_instance,
    working_dtype,
)
from .._core.linalg import normalise
from .._runtime.blocks import Blocks, by_rows, rows_in_cache
from .._runtime.chunks import chunk_entries, map_chunks
from .._runtime.host import cast, namespace, on_host, to_host
from .._runtime.sharding import vary_like
from ..coders.encode import checked_arrays, coding_blocks
from ..coders.lasso import Lasso
from ..learners.base import LearnerState
from .rules import global_errors, local_errors


class ClassifierState(LearnerState):
    """What prediction needs.

    Attributes:
        dictionary: The atoms, class after class, the same number for each.
        class_means: Each class's mean code: over all the atoms or, if learned for the local rule, over its own.
        class_counts: How many training signals each class had.

    Examples:
        >>> jd.SRC(2).init([[1, 0], [0, 1], [0, 2]], [0, 1, 1]).class_counts.tolist()
        [1.0, 2.0]
    """

    dictionary: Float[Array, "atoms features"]
    class_means: Float[Array, "classes atoms"]
    class_counts: Float[Array, " classes"]


class Classifier(eqx.Module):
    """Codes a signal by the lasso, and takes the class whose atoms leave the least error."""

    n_classes: int = eqx.field(static=True)
    l1: Float[Array, ""]
    mean_weight: Float[Array, ""]
    local: bool = eqx.field(static=True, default=False, kw_only=True)

    def class_errors(self, state: ClassifierState, X: Data, mask: Data | None = None) -> Float[Array, "... classes"]:
        """Each class's error, with `Dᶜ` its atoms and `mᶜ` its mean code.

        By the global rule it is `|x − zᶜDᶜ|² + mean_weight |z − mᶜ|²`, where `z` is the lasso's code over all the
        atoms. By the local rule it is `½|x − zDᶜ|² + l1 |z|₁ + mean_weight |z − mᶜ|²`, for a code over `Dᶜ` alone.

        Args:
            state: From `init` or `fit`.
            X: Signals, `(..., features)`.
            mask: True where `X` is observed.

        Returns:
            `(..., classes)`; lower is likelier. It is infinite for a class that had no signals, and NaN for a signal
                that is not finite.

        Examples:
            >>> src = jd.SRC(2)
            >>> src.class_errors(src.init([[1, 0], [0, 1]], [0, 1]), [[0.2, 0.9]]).shape
            (1, 2)
        """
        require_instance("state", state, ClassifierState, "the result of init or fit")
        if not self.local and state.class_means.shape[1] < len(state.dictionary):
            raise ValueError("state was learned for the local rule; classify by an FDDL that has local=True")
        _, signals, observed = checked_arrays(state.dictionary, X, mask)
        require_real("X", signals)
        model = ClassifierState(state.dictionary, state.class_means, state.class_counts)  # Without the training codes.
        return _class_errors(self, model, signals, observed)

    def predict(self, state: ClassifierState, X: Data, mask: Data | None = None) -> Int[Array, "..."]:
        """The class with the least of `class_errors`.

        Args:
            state: From `init` or `fit`.
            X: Signals, `(..., features)`.
            mask: True where `X` is observed.

        Returns:
            The class of each signal, or -1 for one that is not finite.

        Examples:
            >>> src = jd.SRC(2)
            >>> src.predict(src.init([[1, 0], [0, 1]], [0, 1]), [[0.2, 0.9]]).tolist()
            [1]
        """
        return least_error(self.class_errors(state, X, mask))


@on_host()
def least_error(errors: Float[Array, "... classes"]) -> Int[Array, "..."]:
    xp = namespace(errors)
    return xp.where(xp.isfinite(errors.min(-1)), errors.argmin(-1), -1)


def class_errors_locally(classifier: Classifier, state: ClassifierState, signals: Array, mask: Array | None) -> Array:
    """`class_errors`, for checked arrays within one shard."""
    n_classes = len(state.class_counts)
    features = signals.shape[-1]
    known = state.class_counts > 0
    dtype = working_dtype(state.dictionary, signals)
    atoms = jnp.where(known[:, None, None], state.dictionary.reshape(n_classes, -1, features), 0).astype(dtype)
    rows, seen = jax.tree.map(lambda array: array.reshape(-1, features), (signals, mask))
    rule, means = (local_errors, own_means(state)) if classifier.local else (global_errors, state.class_means)
    apply = functools.partial(
        rule, vary_like(Lasso(classifier.l1), rows), classifier.mean_weight, atoms, means.astype(dtype)
    )
    errors = map_chunks(apply, rows.astype(dtype), seen, size=_rows_at_once(classifier, state), differentiable=True)
    return jnp.where(known[None] | jnp.isnan(errors), errors, jnp.inf).reshape(*signals.shape[:-1], n_classes)


def own_means(state: ClassifierState) -> Float[Array, "classes atoms_per_class"]:
    """Each class's mean code over its own atoms."""
    n_classes, width = state.class_means.shape
    if width < len(state.dictionary):
        return state.class_means
    is_own = jnp.eye(n_classes, dtype=bool)[:, :, None]
    return jnp.where(is_own, state.class_means.reshape(n_classes, n_classes, -1), 0).sum(1)


def _rows_at_once(classifier: Classifier, state: ClassifierState) -> int:
    n_classes = len(state.class_counts)
    n_atoms, features = state.dictionary.shape
    if classifier.local:  # Each class is coded in turn, and every call has to repay its Gram matrix.
        return max(chunk_entries() // (2 * (features + n_atoms // n_classes)), 4 * n_atoms // n_classes, 16)
    # Every row is set against each class's atoms and mean code.
    return max(8 * chunk_entries() // (n_classes * (n_atoms + features)), min(n_atoms, 256))


def _blocks(classifier: Classifier, state: ClassifierState, signals: Array, mask: Array | None) -> Blocks:
    blocks = coding_blocks(Lasso(classifier.l1), state.dictionary)
    limit = _rows_at_once(classifier, state)
    return blocks._replace(limit=limit if classifier.local else min(blocks.limit, limit), one_call=False)


_class_errors = by_rows(class_errors_locally, 2, _blocks)


class SRC(Classifier):
    """Sparse representation classification: the training signals are the atoms.

    A signal is coded by the lasso over all of them, and goes to the class with the least `|x − zᶜDᶜ|²`.

    Args:
        n_classes: Labels run from 0 to this less one.
        l1: The lasso's penalty. The default suits signals of unit norm.

    Examples:
        >>> src = jd.SRC(2)
        >>> src.predict(src.init([[1, 0], [0, 1]], [0, 1]), [[0.2, 0.9]]).tolist()
        [1]

    References:
        [Wright et al. 2009](references.md#classification).
    """

    def __init__(self, n_classes: int, l1: ArrayLike = 0.01) -> None:
        self.n_classes = as_count("n_classes", n_classes)
        self.l1 = as_setting("l1", l1)
        self.mean_weight = as_setting("mean_weight", 0.0)

    def init(self, X: Data, labels: Data) -> ClassifierState:
        """The finished state: there is nothing to fit.

        Args:
            X: The training signals, `(signals, features)`.
            labels: The class of each, or -1 to leave it out.

        Returns:
            A state whose atoms are those signals at unit norm. Zero atoms pad the smaller classes.
        """
        signals = as_inexact("X", as_matrix("X", X, "signals"))
        require_real("X", signals)
        classes = as_labels("labels", labels, len(signals), self.n_classes)
        atoms, counts = _by_class(*to_host((signals, classes)), self.n_classes)
        means = namespace(atoms).zeros((self.n_classes, len(atoms)), signals.dtype)
        return ClassifierState(_unit_rows(atoms), cast(means, signals.dtype), cast(counts, signals.dtype))


def _by_class(signals: Array, classes: Array, n_classes: int) -> tuple[Array, Array]:
    """The signals, class after class, and how many each class has. Traced labels give each room for them all."""
    xp = namespace(signals)
    members = (classes[None] == xp.arange(n_classes, dtype=np.int32)[:, None]) & xp.isfinite(signals).all(1)[None]
    size = len(signals) if is_traced(members) else max(int(members.sum(1).max()), 1)
    rows = xp.argsort(~members, axis=1, stable=True)[:, :size]
    atoms = xp.where(xp.take_along_axis(members, rows, axis=1)[:, :, None], signals[rows], 0)
    return atoms.reshape(-1, signals.shape[1]), members.sum(1).astype(signals.dtype)


_unit_rows = by_rows(lambda rows: normalise(rows)[0], 0, lambda rows: Blocks(rows_in_cache(rows.shape[1])))


def require_real(name: str, array: Array) -> None:
    if jnp.iscomplexobj(array):
        raise ValueError(
            f"{name} must be real to classify, got {array.dtype}; put its real and imaginary parts side by side"
        )


def as_labels(name: str, value: Data | None, count: int, n_classes: int) -> Int[Array, " n"]:
    expected = f"{name} must be {count} integers from 0 to {n_classes - 1}, or -1 to leave a signal out"
    if value is None or (not isinstance(value, jax.Array) and np.asarray(value).dtype.kind not in "biuf"):
        raise ValueError(f"{expected}; jaxdict.sklearn's classifiers take other labels")
    labels = as_array(name, value)
    if labels.shape != (count,):
        raise ValueError(f"{expected}, got shape {labels.shape}")
    if is_visible(labels) and len(wrong := np.setdiff1d(np.asarray(labels), np.arange(-1, n_classes))):
        raise ValueError(f"{expected}, got {wrong[0]:g}")
    return cast(labels, np.int32)
