"""Classifies a signal by which class's atoms represent it best."""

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
)
from .._core.codes import Status
from .._core.linalg import einsum, normalise, squared_norm
from .._runtime.blocks import Blocks, by_rows, rows_in_cache
from .._runtime.chunks import chunk_entries
from .._runtime.host import cast, namespace, on_host, to_host
from .._runtime.sharding import vary_like
from ..coders.encode import checked_arrays, coding_blocks, encode_locally
from ..coders.lasso import Lasso
from ..learners.base import LearnerState


class ClassifierState(LearnerState):
    """What prediction needs.

    Attributes:
        dictionary: The atoms, class after class, the same number for each.
        class_means: Each class's mean code.
        class_counts: How many training signals each class had.

    Examples:
        >>> jd.SRC(2).init([[1, 0], [0, 1], [0, 2]], [0, 1, 1]).class_counts.tolist()
        [1.0, 2.0]
    """

    dictionary: Float[Array, "atoms features"]
    class_means: Float[Array, "classes atoms"]
    class_counts: Float[Array, " classes"]


class Classifier(eqx.Module):
    """Codes a signal by the lasso, and takes the class with the least `|x − zᶜDᶜ|² + mean_weight |z − mᶜ|²`."""

    n_classes: int = eqx.field(static=True)
    l1: Float[Array, ""]
    mean_weight: Float[Array, ""]

    def class_errors(self, state: ClassifierState, X: Data, mask: Data | None = None) -> Float[Array, "... classes"]:
        """Each class's error, `|x − zᶜDᶜ|² + mean_weight |z − mᶜ|²`, where `z` is the lasso's code over all the atoms.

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
    n_classes = len(state.class_counts)
    features = signals.shape[-1]
    known = state.class_counts > 0
    blocks = jnp.where(known[:, None, None], state.dictionary.reshape(n_classes, -1, features), 0)
    rows, seen = jax.tree.map(lambda array: array.reshape(-1, features), (signals, mask))
    codes = encode_locally(vary_like(Lasso(classifier.l1), rows), blocks.reshape(-1, features), rows, seen)
    solved = (codes.status < Status.NON_FINITE)[:, None]
    counted = solved if seen is None else solved & seen
    fits = einsum("nck,ckf->ncf", codes.values.reshape(len(rows), *blocks.shape[:2]), blocks)
    squared_residuals = squared_norm(jnp.where(counted[:, None], rows[:, None] - fits, 0))
    distances = squared_norm(codes.values[:, None] - state.class_means[None])
    errors = jnp.where(
        known[None], squared_residuals + classifier.mean_weight.astype(squared_residuals.dtype) * distances, jnp.inf
    )
    return jnp.where(solved, errors, jnp.nan).reshape(*signals.shape[:-1], n_classes)


def _blocks(classifier: Classifier, state: ClassifierState, signals: Array, mask: Array | None) -> Blocks:
    blocks = coding_blocks(Lasso(classifier.l1), state.dictionary)
    # Every row, padding included, is also set against each class's atoms and mean code.
    limit = max(8 * chunk_entries() // (len(state.class_counts) * sum(state.dictionary.shape)), len(state.dictionary))
    return blocks._replace(limit=min(blocks.limit, limit), one_call=False)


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
