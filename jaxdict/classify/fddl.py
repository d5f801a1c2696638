"""Fisher discrimination dictionary learning."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_matrix, as_setting, is_traced, require_instance, working_dtype
from .._core.frames import column_names, with_columns
from .._core.linalg import divide_or_zero, matmul, sqrt_or_zero, zero_missing
from .._runtime.buckets import bucket
from .._runtime.fields import field
from .._runtime.host import cast, finished, first_rows, is_eager, is_tracing, namespace, padded, to_device, to_host
from .._runtime.sharding import Layout, Shards
from ..learners.base import Info, Learner
from ..learners.batch import Batch, checked_batch, layout_of, with_fields
from ..learners.padding import padded_data
from ..updates.sweep import sweep_atoms
from .class_pca import class_pca
from .classifier import Classifier, ClassifierState, as_labels, class_errors_locally, least_error, require_real
from .fisher import Classes, FisherProblem

AtomUpdate = Callable[[Array, Array, Array], Array]


class FDDLState(ClassifierState):
    """A `ClassifierState` that learning can go on from.

    Attributes:
        codes: Those of the training signals, for the next step to start from.

    Examples:
        >>> X, labels, key = np.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 1], jax.random.key(0)
        >>> jd.FDDL(2, 1).init(key, X, labels).codes.shape
        (4, 2)
    """

    codes: Float[Array, "n atoms"] = field(per_signal=True)


class FDDLInfo(Info):
    """`Info` between a step's coding and its atom update. `loss` is the sum of the terms here.

    On a validation set, the loss is the mean error of the true class, and the error is the share misclassified.

    Attributes:
        fidelity: The squared errors of `FDDL`'s objective, for each signal.
        sparsity: Its l1 term.
        fisher: Its Fisher term.

    Examples:
        >>> X, labels, key = np.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 1], jax.random.key(0)
        >>> fddl = jd.FDDL(2, 1)
        >>> _, info = jd.fit(fddl, fddl.init(key, X, labels), X, labels=labels, key=key, steps=2)
        >>> np.allclose(info.loss, info.fidelity + info.sparsity + info.fisher)
        True
    """

    fidelity: Float[Array, ""]
    sparsity: Float[Array, ""]
    fisher: Float[Array, ""]


class FDDL(Classifier, Learner[FDDLState]):
    """Fisher discrimination dictionary learning: atoms for each class, with codes that gather by class.

    With `Z_c^j` the codes of class `c` on the atoms of class `j`, and `M_c` and `M` mean codes, it minimises

        ½ (|X − ZD|² + Σ_c |X_c − Z_c^c D_c|² + Σ_c Σ_{j≠c} |Z_c^j D_j|²)
        + l1 |Z|₁ + ½ fisher (|Z − M_c|² − |M_c − M|² + eta |Z|²)

    A label of -1 leaves its signal out, so cross-validation folds can share one shape under `vmap`.
    Missing entries are unknowns of the same minimisation.

    Args:
        n_classes: Labels run from 0 to this less one.
        atoms_per_class: It may be more than a class has signals, or than there are features.
        l1: The default suits signals of unit norm. The paper's λ₁ is twice this.
        fisher: The paper's λ₂.
        mean_weight: In prediction, the weight on a code's distance from each class's mean code.
        eta: At least 1, which keeps the problem convex in the codes.
        code_steps: Steps of the iterative projection method in each step of `fit`.

    Examples:
        >>> X, labels, key = np.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 1], jax.random.key(0)
        >>> fddl = jd.FDDL(n_classes=2, atoms_per_class=1)
        >>> state, history = jd.fit(fddl, fddl.init(key, X, labels), X, labels=labels, key=key, steps=2)
        >>> fddl.predict(state, [[0.2, 0.9]]).tolist()
        [1]

    References:
        [Yang et al. 2011; Vu and Monga 2017](references.md#classification).
    """

    takes_minibatches: ClassVar[bool] = False
    takes_labels: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True
    distributed: ClassVar[bool] = True
    atoms_per_class: int = eqx.field(static=True)
    fisher: Float[Array, ""]
    eta: Float[Array, ""]
    code_steps: int = eqx.field(static=True)

    def __init__(
        self,
        n_classes: int,
        atoms_per_class: int,
        l1: ArrayLike = 0.01,
        fisher: ArrayLike = 0.01,
        *,
        mean_weight: ArrayLike = 0.1,
        eta: ArrayLike = 1.0,
        code_steps: int = 5,
    ) -> None:
        self.n_classes = as_count("n_classes", n_classes)
        self.atoms_per_class = as_count("atoms_per_class", atoms_per_class)
        self.l1 = as_setting("l1", l1)
        self.fisher = as_setting("fisher", fisher)
        self.mean_weight = as_setting("mean_weight", mean_weight)
        self.eta = as_setting("eta", eta)
        self.code_steps = as_count("code_steps", code_steps)
        if not is_traced(eta) and float(eta) < 1:  # type: ignore[arg-type]
            raise ValueError(f"eta must be at least 1, got {eta}")

    def init(self, key: PRNGKeyArray, X: Data, labels: Data, mask: Data | None = None) -> FDDLState:
        """The state to start from.

        Args:
            key: For the atoms that a class's signals leave undetermined.
            X: The training signals, `(signals, features)`.
            labels: The class of each, or -1 to leave it out.
            mask: True where `X` is observed.

        Returns:
            A state in which each class's atoms are the principal directions of its signals.
        """
        signals = as_matrix("X", X, "signals")
        batch = self._labelled_batch("X", X, mask, labels, signals)
        if not is_eager(self, batch):
            return finished(_start(layout_of(batch), self, as_key(key), batch), reading=batch)
        state = _start(Layout(), self, as_key(key), to_device(padded_data(batch), like=batch))
        return dataclasses.replace(state, codes=first_rows(state.codes, len(signals)))

    def _labelled_batch(self, name: str, X: Any, mask: Any, labels: Any, dictionary: Array) -> Batch:
        mask = with_columns("mask", mask, column_names(X))
        batch = checked_batch(name, as_matrix(name, X, "signals"), mask, dictionary=dictionary)
        require_real(name, batch.signals)
        label_name = "validation_labels" if name == "validation" else "labels"
        return dataclasses.replace(batch, labels=as_labels(label_name, labels, len(batch.signals), self.n_classes))

    def check(self, state: FDDLState, X: Any, mask: Any, labels: Any, name: str = "X") -> Batch:
        require_instance("state", state, FDDLState, "fddl.init(key, X, labels)")
        if state.class_means.shape != (self.n_classes, self.n_classes * self.atoms_per_class):
            raise ValueError(
                f"state must have {self.n_classes} classes of {self.atoms_per_class} atoms, as this FDDL does"
            )
        return self._labelled_batch(name, X, mask, labels, state.dictionary)

    def promote(self, state: FDDLState, batch: Batch) -> FDDLState:
        dtype = working_dtype(state.dictionary, batch.signals)
        count = len(batch.signals)
        # The codes of other signals are no place to start.
        codes = (
            state.codes
            if len(state.codes) == count
            else namespace(to_host(batch)).zeros((count, len(state.dictionary)), dtype)
        )
        return dataclasses.replace(
            state,
            dictionary=state.dictionary.astype(dtype),
            class_means=state.class_means.astype(dtype),
            class_counts=state.class_counts.astype(dtype),
            codes=cast(codes, dtype),
        )

    def advance(
        self, state: FDDLState, batch: Batch, key: PRNGKeyArray, update_atoms: AtomUpdate = sweep_atoms
    ) -> tuple[FDDLState, FDDLInfo]:
        dictionary = state.dictionary
        signals, classes = self._members(batch, dictionary.dtype)
        counted = classes.members.any(1)[:, None]
        if batch.mask is not None:
            # Given the codes, the best missing value lies midway between the two reconstructions.
            signals = jnp.where(batch.mask | ~counted, signals, matmul((1 + classes.own) * state.codes, dictionary) / 2)
        problem = self._problem(dictionary, signals, classes)
        codes, terms = problem.minimise(state.codes, self.code_steps)

        gram = classes.doubled_within(classes.product(codes, codes))
        neg_gradient = classes.product((1 + classes.own) * codes, signals) - matmul(gram, dictionary)
        count = classes.counts.sum()
        residuals = signals - matmul(codes, dictionary)
        fidelity, sparsity, fisher = terms / count
        observed = counted if batch.mask is None else counted & batch.mask
        squared_error, energy = (jnp.where(observed, array**2, 0).sum() for array in (residuals, signals))
        nonzeros = (codes != 0).astype(count.dtype).sum()
        skipped = ((_labels(batch) != -1) & ~counted[:, 0]).sum(dtype=jnp.int32)
        squared_error, energy, nonzeros, skipped = batch.shards.sum((squared_error, energy, nonzeros, skipped))
        info = FDDLInfo(
            loss=fidelity + sparsity + fisher,
            error=sqrt_or_zero(divide_or_zero(squared_error, energy)),
            nonzeros=nonzeros / count,
            skipped=skipped,
            fidelity=fidelity,
            sparsity=sparsity,
            fisher=fisher,
        )
        updated = update_atoms(dictionary, gram, neg_gradient)
        return dataclasses.replace(
            state, dictionary=updated, codes=codes, class_means=classes.means(codes), class_counts=classes.counts
        ), info

    def evaluate(self, state: FDDLState, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        errors = class_errors_locally(self, state, batch.signals, batch.mask)
        classes = self._members(batch, errors.dtype)[1]
        wrong = (classes.members.any(1) & (least_error(errors) != batch.labels)).astype(errors.dtype)
        own = jnp.where((classes.members > 0) & jnp.isfinite(errors), errors, 0)
        return batch.shards.sum((own.sum() / classes.counts.sum(), wrong.sum() / classes.counts.sum()))

    def _members(self, batch: Batch, dtype: Any) -> tuple[Array, Classes]:
        """The signals, 0 where missing or left out, and their classes."""
        signals = zero_missing(batch.signals, batch.mask).astype(dtype)
        usable = jnp.isfinite(jnp.sum(signals**2, 1)) & (True if batch.mask is None else batch.mask.any(1))
        members = jax.nn.one_hot(jnp.where(usable, _labels(batch), -1), self.n_classes, dtype=dtype)
        return jnp.where(members.any(1)[:, None], signals, 0), Classes.of(members, self.atoms_per_class, batch.shards)

    def _problem(self, dictionary: Array, signals: Array, classes: Classes) -> FisherProblem:
        settings = (setting.astype(signals.dtype) for setting in (self.l1, self.fisher, self.eta))
        return FisherProblem.of(dictionary, signals, classes, *settings)


def _labels(batch: Batch) -> Array:
    """-1 in the rows that only pad the batch."""
    return jnp.where(True if batch.present is None else batch.present, jnp.asarray(batch.labels), -1)


@functools.partial(jax.jit, static_argnums=0)
def _start(layout: Layout, fddl: FDDL, key: PRNGKeyArray, batch: Batch) -> FDDLState:
    return FDDLState(*layout.map(_start_locally, (False, False, True), (False, False, False, True))(fddl, key, batch))


def _start_locally(shards: Shards, fddl: FDDL, key: PRNGKeyArray, batch: Batch) -> tuple[Array, Array, Array, Array]:
    signals, classes = fddl._members(with_fields(batch, shards=shards), working_dtype(batch.signals))
    if batch.mask is not None:
        means = divide_or_zero(classes.means(signals), classes.means(batch.mask.astype(signals.dtype)))
        signals = jnp.where(batch.mask, signals, matmul(classes.members, means))
    dictionary, codes = class_pca(key, lax.stop_gradient(signals), classes)
    return dictionary, classes.means(codes), classes.counts, codes


def fisher_codes(
    fddl: FDDL, D: Data, X: Data, labels: Data, *, steps: int = 200, start: Data | None = None
) -> Float[Array, "n atoms"]:
    """The codes that minimise `fddl`'s objective over the dictionary `D`, by the iterative projection method.

    Each step is `Z ← soft_threshold(Z − ∇/L, l1/L)`, with momentum. The objective never ends higher than it began.

    Args:
        fddl: The objective's settings.
        D: The atoms, class after class.
        X: Signals, `(signals, features)`.
        labels: The class of each, or -1 to leave it out.
        steps: How many steps to take.
        start: Dense codes to start from; by default zeros.

    Returns:
        The dense codes, `(signals, atoms)`.

    Examples:
        >>> np.allclose(jd.fisher_codes(jd.FDDL(2, 1), np.eye(2), np.eye(2), [0, 1]), np.eye(2), atol=0.02)
        True

    References:
        [Yang et al. 2011](references.md#classification).
    """
    require_instance("fddl", fddl, FDDL, "jd.FDDL(3, 10)")
    dictionary = as_matrix("D", D, "atoms")
    require_real("D", dictionary)
    batch = fddl._labelled_batch("X", X, None, labels, dictionary)
    shape = (len(batch.signals), fddl.n_classes * fddl.atoms_per_class)
    if len(dictionary) != shape[1]:
        raise ValueError(f"D must have {shape[1]} atoms, class after class, got shape {dictionary.shape}")
    codes = namespace().zeros(shape, np.float32) if start is None else as_matrix("start", start, "signals")
    if codes.shape != shape:
        raise ValueError(f"start must have shape {shape}, got {codes.shape}")
    steps = as_count("steps", steps)
    if is_tracing():  # Autodiff needs a fixed number of steps.
        return jax.jit(_fisher_codes, static_argnums=(0, 5))(layout_of(batch), fddl, dictionary, batch, codes, steps)
    compiled = jax.jit(_fisher_codes, static_argnums=0)
    if not is_eager(fddl, dictionary, batch, codes):
        arrays = dictionary, batch, codes
        return finished(compiled(layout_of(batch), fddl, *arrays, steps), reading=arrays)
    rows = to_device((padded_data(batch), padded(to_host(codes), (bucket(shape[0]),))), like=batch)
    return first_rows(compiled(Layout(), fddl, dictionary, *rows, steps), shape[0])


def _fisher_codes(layout: Layout, fddl: FDDL, dictionary: Array, batch: Batch, start: Array, steps: int) -> Array:
    def local(shards: Shards, fddl: FDDL, dictionary: Array, batch: Batch, start: Array) -> Array:
        dtype = working_dtype(dictionary, batch.signals)
        problem = fddl._problem(dictionary.astype(dtype), *fddl._members(with_fields(batch, shards=shards), dtype))
        return problem.minimise(start.astype(dtype), steps)[0]

    return layout.map(local, (False, False, True, True), True)(fddl, dictionary, batch, start)
