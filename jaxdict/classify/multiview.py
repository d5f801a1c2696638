"""Classification from several views of an object, each with its own features and its own samples."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.checks import Data, as_array, as_key, as_mask, as_setting, is_traced, require_instance
from .._core.linalg import matmul, normalise, transposed_product
from .._core.proximal import lipschitz_bound
from .._runtime.host import namespace, on_host
from ..learners.base import Learner, LearnerState
from ..learners.batch import Batch
from ..updates.sweep import sweep_atoms
from .classifier import least_error
from .fddl import FDDL, FDDLInfo, FDDLState, labelled_signals


class MultiViewState(LearnerState):
    """The state of a `MultiView` learner.

    Attributes:
        views: An `FDDLState` for each view.

    Examples:
        >>> X, labels, key = np.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 1], jax.random.key(0)
        >>> multi = jd.MultiView(jd.FDDL(2, 1))
        >>> len(multi.init(key, (X, X), (labels, labels)).views)
        2
    """

    views: tuple[FDDLState, ...]


class MultiViewInfo(FDDLInfo):
    """`FDDLInfo` averaged over all the views' signals.

    Attributes:
        decorrelation: That term of the objective, which `loss` includes.

    Examples:
        >>> X, labels, key = np.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 1], jax.random.key(0)
        >>> multi = jd.MultiView(jd.FDDL(2, 1))
        >>> _, info = multi.step(multi.init(key, (X,), (labels,)), (X,), labels=(labels,), key=key)
        >>> info.decorrelation.item()
        0.0
    """

    decorrelation: Float[Array, ""]


class MultiView(Learner[MultiViewState]):
    """Learns one FDDL for each view from just the samples it has, and sums their class errors.

    `X`, `labels` and `mask` are tuples with an entry for each view. Row counts may differ.

    Args:
        fddl: The settings that every view uses.
        decorrelation: Gives uncorrelated multi-view discrimination dictionary learning (UMD²L), for views of one width.
            For each pair of views, the loss gains half this times the squared Pearson correlations between their atoms,
            summed over one view and averaged over the other.

    Examples:
        >>> views, labels = (np.eye(2)[[0, 0, 1, 1]], np.eye(2)[[1, 0, 1, 0]]), ([0, 0, 1, 1], [0, 1, 0, -1])
        >>> multi = jd.MultiView(jd.FDDL(n_classes=2, atoms_per_class=1))
        >>> state = multi.init(jax.random.key(0), views, labels)
        >>> multi.predict(state, ([[np.nan, np.nan]], [[0.9, 0.2]]), present=[[False, True]]).tolist()
        [1]

    References:
        [Yang et al. 2019; Jing et al. 2014](references.md#classification).
    """

    takes_minibatches: ClassVar[bool] = False
    takes_labels: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True
    distributed: ClassVar[bool] = True
    fddl: FDDL
    decorrelation: Float[Array, ""]

    def __init__(self, fddl: FDDL, decorrelation: ArrayLike = 0.0) -> None:
        require_instance("fddl", fddl, FDDL, "jd.FDDL(3, 10)")
        self.fddl = fddl
        self.decorrelation = as_setting("decorrelation", decorrelation)

    def init(
        self, key: PRNGKeyArray, views: Sequence[Data], labels: Sequence[Data], mask: Any = None
    ) -> MultiViewState:
        """The state to start from.

        Args:
            key: As for `FDDL.init`.
            views: The training signals of each view.
            labels: Their labels, for each view.
            mask: For each view, None or its observed entries.

        Returns:
            A state that starts each view as `FDDL.init` does.
        """
        parts = _by_view(None, views=views, labels=labels, mask=mask)
        keys = jax.random.split(as_key(key), len(parts))
        return MultiViewState(tuple(self.fddl.init(key, *part) for key, part in zip(keys, parts, strict=True)))

    def class_errors(
        self,
        state: MultiViewState,
        views: Sequence[Data],
        present: Data | None = None,
        mask: Any = None,
        weights: Data | None = None,
    ) -> Float[Array, "n classes"]:
        """The sum of `view_errors` over the views.

        Args:
            state: From `init` or `fit`.
            views: As for `view_errors`.
            present: Likewise.
            mask: Likewise.
            weights: What to multiply each view's errors by.

        Returns:
            `(samples, classes)`; lower is likelier.
        """
        errors = self.view_errors(state, views, present, mask)
        factors = as_array("weights", np.ones(errors.shape[1]) if weights is None else weights)
        if factors.shape != errors.shape[1:2]:
            raise ValueError(f"weights must hold one for each of {errors.shape[1]} views, got shape {factors.shape}")
        return _sum_over_views(errors, factors)

    def predict(
        self,
        state: MultiViewState,
        views: Sequence[Data],
        present: Data | None = None,
        mask: Any = None,
        weights: Data | None = None,
    ) -> Int[Array, " n"]:
        """The class with the least of `class_errors`, from whichever views a sample has.

        Args:
            state: From `init` or `fit`.
            views: As for `view_errors`.
            present: Likewise.
            mask: Likewise.
            weights: As for `class_errors`.

        Returns:
            The class of each sample, or -1 if one of its views is not finite.
        """
        return least_error(self.class_errors(state, views, present, mask, weights))

    def view_errors(
        self, state: MultiViewState, views: Sequence[Data], present: Data | None = None, mask: Any = None
    ) -> Float[Array, "n views classes"]:
        """Each view's class errors.

        Args:
            state: From `init` or `fit`.
            views: A matrix for each view, with a row for every sample. Absent rows may hold NaN.
            present: `(samples, views)`, True where a sample has a view. By default it has all.
            mask: For each view, None or its observed entries.

        Returns:
            `(samples, views, classes)`, and 0 for a view that a sample lacks.
        """
        require_instance("state", state, MultiViewState, "the result of init or fit")
        parts = zip(state.views, _by_view(len(state.views), views=views, mask=mask), strict=True)
        errors = [self.fddl.class_errors(view, *part) for view, part in parts]
        if len({error.shape for error in errors}) > 1 or errors[0].ndim != 2:
            raise ValueError(f"views must all have one row for each sample, got rows {[e.shape[:-1] for e in errors]}")
        has = as_mask(
            np.ones(len(errors), bool) if present is None else present, (len(errors[0]), len(errors)), "present"
        )
        assert has is not None
        if not is_traced(has) and len(empty := np.flatnonzero(~np.asarray(has).any(1))):
            raise ValueError(f"present must give every sample a view, but row {empty[0]} has none")
        return _merge(errors, has, [view.class_counts for view in state.views])

    def check(self, state: MultiViewState, X: Any, mask: Any, labels: Any, name: str = "X") -> tuple[Batch, ...]:
        require_instance("state", state, MultiViewState, "multi.init(key, views, labels)")
        widths = [view.dictionary.shape[1] for view in state.views]
        if len(set(widths)) > 1 and not is_traced(self.decorrelation) and float(np.asarray(self.decorrelation)) > 0:
            raise ValueError(f"decorrelation needs views of one width, got widths {widths}")
        parts = _by_view(len(widths), **{name: X}, mask=mask, labels=labels)
        return tuple(
            self.fddl.check(view, signals, seen, classes, name)
            for view, (signals, seen, classes) in zip(state.views, parts, strict=True)
        )

    def promote(self, state: MultiViewState, batch: tuple[Batch, ...]) -> MultiViewState:
        return dataclasses.replace(state, views=tuple(map(self.fddl.promote, state.views, batch)))

    def advance(
        self, state: MultiViewState, batch: tuple[Batch, ...], key: PRNGKeyArray
    ) -> tuple[MultiViewState, MultiViewInfo]:
        views = list(state.views)
        infos = []
        counts = self._counts(state, batch)
        dictionaries = [view.dictionary for view in views]
        weight = self.decorrelation.astype(counts.dtype)
        coupled = len(views) > 1 and len({dictionary.shape for dictionary in dictionaries}) == 1
        if coupled:
            term = weight * sum(
                _correlation(dictionaries[i], jnp.concatenate(dictionaries[:i])) for i in range(1, len(views))
            )
        else:  # A traced weight cannot raise.
            term = jnp.where((weight > 0) & (len(views) > 1), jnp.nan, 0 * weight)
        for i, part in enumerate(batch):
            update: Any = sweep_atoms
            if coupled:
                others = jnp.concatenate([view.dictionary for view in views[:i] + views[i + 1 :]])
                # The local form updates each class apart, and each has its share of the mean over the atoms.
                updates = self.fddl.n_classes if self.fddl.local else 1
                update = functools.partial(_decorrelating_sweep, others, weight * counts.sum() / updates)
            views[i], info = self.fddl.advance(views[i], part, key, update)
            infos.append(info)

        mean = jax.tree.map(lambda *figures: _weighted_mean(jnp.stack(figures).astype(counts.dtype), counts), *infos)
        skipped = jnp.stack([info.skipped for info in infos]).sum(dtype=jnp.int32)
        merged = MultiViewInfo(**vars(mean) | {"loss": mean.loss + term, "skipped": skipped, "decorrelation": term})
        return dataclasses.replace(state, views=tuple(views)), merged

    def evaluate(self, state: MultiViewState, batch: tuple[Batch, ...]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        losses, errors = zip(*map(self.fddl.evaluate, state.views, batch), strict=True)
        counts = self._counts(state, batch)
        return _weighted_mean(jnp.stack(losses), counts), _weighted_mean(jnp.stack(errors), counts)

    def _counts(self, state: MultiViewState, batch: tuple[Batch, ...]) -> Float[Array, " views"]:
        dtypes = [view.dictionary.dtype for view in state.views]
        kept = [labelled_signals(part, dtype)[1] >= 0 for part, dtype in zip(batch, dtypes, strict=True)]
        return batch[0].shards.sum(jnp.stack([flags.astype(dtypes[0]).sum() for flags in kept]))


def _by_view(count: int | None, **arguments: Any) -> list[tuple[Any, ...]]:
    for name, value in arguments.items():
        if value is None and name == "mask":
            continue
        if not isinstance(value, tuple | list) or not value or len(value) != (count := count or len(value)):
            raise ValueError(f"{name} must be a tuple with an entry for each of {count or 'the'} views")
    return list(zip(*([None] * (count or 0) if value is None else value for value in arguments.values()), strict=True))


def _weighted_mean(figures: Array, counts: Array) -> Array:
    return (jnp.where(counts > 0, figures, 0) * counts).sum() / counts.sum()


@on_host()
def _sum_over_views(errors: Array, factors: Array) -> Array:
    xp = namespace(errors)
    return (xp.where(xp.isinf(errors), 1, factors[None, :, None].astype(errors.dtype)) * errors).sum(1)


def merged_errors(view_errors: list[Array], present: Array, class_counts: list[Array]) -> Array:
    """`(samples, views, classes)`: 0 in an absent view, and infinite for a class that no present view has seen."""
    xp = namespace(present)
    errors = xp.stack(view_errors, 1)
    known = xp.stack(class_counts) > 0
    # A view says nothing of a class that it never saw. That class is placed between the view's best
    # and its average, so that it cannot win there alone, and the other views can still carry it.
    best = xp.where(known[None], errors, np.inf).min(2, keepdims=True)
    classes_seen = xp.maximum(known.sum(1), 1).astype(errors.dtype)
    average = xp.where(known[None], errors, 0).sum(2, keepdims=True) / classes_seen[None, :, None]
    errors = xp.where(known[None], errors, (best + average) / 2)
    errors = xp.where((present & known.any(1)[None])[:, :, None], errors, 0)
    possible = (present[:, :, None] & known[None]).any(1, keepdims=True)
    return xp.where(possible, errors, np.inf)


_merge = on_host()(merged_errors)


def _centred(atoms: Array) -> tuple[Array, Array]:
    return normalise(atoms - atoms.mean(1, keepdims=True))


def _correlation(atoms: Array, others: Array) -> Float[Array, ""]:
    # Squared, because signed correlations could be made to cancel by flipping atoms.
    atoms = _centred(atoms)[0]
    others = _centred(others)[0]
    if len(others) <= atoms.shape[1]:
        return jnp.sum(matmul(atoms, others.T) ** 2) / (2 * len(atoms))
    return jnp.sum(matmul(atoms, transposed_product(others, others)) * atoms) / (2 * len(atoms))  # Not atoms × atoms.


def _decorrelating_sweep(others: Array, weight: Array, dictionary: Array, gram: Array, neg_gradient: Array) -> Array:
    """The sweep, with the correlation term's gradient added, and damped by its curvature until it descends."""

    def damped() -> Array:
        before, gradient = jax.value_and_grad(_correlation)(dictionary, others)
        curvature = lipschitz_bound(_centred(others)[0]) / len(dictionary)
        damping = jnp.diag(weight * curvature / jnp.maximum(_centred(dictionary)[1] ** 2, 1e-3))

        def attempt(factor: Array) -> tuple[Array, Array]:
            moved = sweep_atoms(dictionary, gram + factor * damping, neg_gradient - weight * gradient)
            change = moved - dictionary
            return jnp.sum(change * (matmul(gram, change) / 2 - neg_gradient)) + weight * (
                _correlation(moved, others) - before
            ), moved

        rises, candidates = lax.map(attempt, jnp.array([0.25, 1, 8], dictionary.dtype))
        return jnp.where(rises.min() <= 0, candidates[rises.argmin()], dictionary)

    return lax.cond(weight > 0, damped, lambda: sweep_atoms(dictionary, gram, neg_gradient))
