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
from .._core.linalg import divide_or_zero, matmul, sqrt_or_zero
from .._runtime.fields import field
from .._runtime.host import cast, finished, first_rows, is_eager, namespace, to_device, to_host
from .._runtime.memory import require_room
from .._runtime.sharding import Layout, Shards
from ..learners.base import Info, Learner
from ..learners.batch import Batch, checked_batch, layout_of
from ..learners.padding import padded_data
from ..updates.sweep import sweep_atoms
from .class_pca import class_pca
from .classifier import Classifier, ClassifierState, as_labels, class_errors_locally, least_error, require_real
from .fisher import Classes, FisherProblem
from .own_class import ClassBlocks, OwnClassProblem, sampled_atoms

AtomUpdate = Callable[[Array, Array, Array], Array]

_CODE_COPIES = 10  # A step of the global form holds about this many arrays the size of the codes.


class FDDLState(ClassifierState):
    """A `ClassifierState` that learning can go on from.

    Attributes:
        codes: Those of the training signals: over all the atoms or, for the local rule, over their own class's.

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

    With `local=True`, a signal uses only its own class's atoms, and the first line becomes `½ Σ_c |X_c − Z_c^c D_c|²`.

    A label of -1 leaves its signal out, so cross-validation folds can share one shape under `vmap`.
    Missing entries are unknowns of the same minimisation.

    Args:
        n_classes: Labels run from 0 to this less one.
        atoms_per_class: It may be more than a class has signals, or than there are features.
        l1: The default suits signals of unit norm. The paper's λ₁ is twice this.
        fisher: The paper's λ₂.
        local: Learn for the local rule, and classify by it: see `class_errors`. It suits many signals a class, and
            its cost grows only in step with the classes. The global rule suits few signals of many features.
        mean_weight: In prediction, the weight on a code's distance from each class's mean code. By default it is 0.1
            for the global rule, and 0 for the local one.
        eta: At least 1, which keeps the problem convex in the codes.
        code_steps: Steps of the iterative projection method in each step of `fit`. The local form needs none,
            since it solves for its codes exactly.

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
        local: bool = False,
        mean_weight: ArrayLike | None = None,
        eta: ArrayLike = 1.0,
        code_steps: int = 5,
    ) -> None:
        self.n_classes = as_count("n_classes", n_classes)
        self.atoms_per_class = as_count("atoms_per_class", atoms_per_class)
        self.l1 = as_setting("l1", l1)
        self.fisher = as_setting("fisher", fisher)
        self.local = bool(local)
        self.mean_weight = as_setting("mean_weight", (0.0 if local else 0.1) if mean_weight is None else mean_weight)
        self.eta = as_setting("eta", eta)
        self.code_steps = as_count("code_steps", code_steps)
        if not is_traced(eta) and float(eta) < 1:  # type: ignore[arg-type]
            raise ValueError(f"eta must be at least 1, got {eta}")

    def init(self, key: PRNGKeyArray, X: Data, labels: Data, mask: Data | None = None) -> FDDLState:
        """The state to start from.

        Args:
            key: For the random choices among starting atoms.
            X: The training signals, `(signals, features)`.
            labels: The class of each, or -1 to leave it out.
            mask: True where `X` is observed.

        Returns:
            A state in which each class's atoms are the principal directions of its signals or, for the local
                rule, some of those signals. Zero atoms then pad a class that has too few.
        """
        signals = as_matrix("X", X, "signals")
        batch = self._labelled_batch("X", X, mask, labels, signals)
        if not is_eager(self, batch):
            return finished(_start(layout_of(batch), self, as_key(key), batch), reading=batch)
        if self.local:  # It only picks rows, which is not worth compiling.
            with np.errstate(all="ignore"):
                start = _start_locally(Shards(), self, as_key(key), to_host(batch))
            return FDDLState(*to_device(start, like=batch))
        state = _start(Layout(), self, as_key(key), to_device(padded_data(batch), like=batch))
        return dataclasses.replace(state, codes=first_rows(state.codes, len(signals)))

    @property
    def _code_width(self) -> int:
        return self.atoms_per_class * (1 if self.local else self.n_classes)

    def _labelled_batch(self, name: str, X: Any, mask: Any, labels: Any, dictionary: Array) -> Batch:
        mask = with_columns("mask", mask, column_names(X))
        batch = checked_batch(name, as_matrix(name, X, "signals"), mask, dictionary=dictionary)
        require_real(name, batch.signals)
        if not self.local and name != "validation":
            shape = len(batch.signals) // layout_of(batch).count, self._code_width
            advice = "pass local=True, which codes each signal over its own class's atoms alone"
            require_room("FDDL's codes", shape, working_dtype(batch.signals), advice, _CODE_COPIES)
        label_name = "validation_labels" if name == "validation" else "labels"
        return dataclasses.replace(batch, labels=as_labels(label_name, labels, len(batch.signals), self.n_classes))

    def check(self, state: FDDLState, X: Any, mask: Any, labels: Any, name: str = "X") -> Batch:
        require_instance("state", state, FDDLState, "fddl.init(key, X, labels)")
        n_atoms = self.n_classes * self.atoms_per_class
        if (len(state.dictionary), *state.class_means.shape) != (n_atoms, self.n_classes, self._code_width):
            raise ValueError(
                f"state must have {self.n_classes} classes of {self.atoms_per_class} atoms, "
                f"and be learned with local={self.local}, as this FDDL is"
            )
        return self._labelled_batch(name, X, mask, labels, state.dictionary)

    def promote(self, state: FDDLState, batch: Batch) -> FDDLState:
        dtype = working_dtype(state.dictionary, batch.signals)
        count = len(batch.signals)
        # The codes of other signals are no place to start.
        codes = (
            state.codes
            if len(state.codes) == count
            else namespace(to_host(batch)).zeros((count, self._code_width), dtype)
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
        signals, labels = labelled_signals(batch, state.dictionary.dtype)
        take_step = self._local_step if self.local else self._global_step
        state, terms, squared_error = take_step(state, batch, signals, labels, update_atoms)

        count = state.class_counts.sum()
        nonzeros = (state.codes != 0).astype(count.dtype).sum()
        skipped = ((_labels(batch) != -1) & (labels == -1)).sum(dtype=jnp.int32)
        energy, nonzeros, skipped = batch.shards.sum((jnp.sum(signals**2), nonzeros, skipped))
        fidelity, sparsity, fisher = terms / count
        return state, FDDLInfo(
            loss=fidelity + sparsity + fisher,
            error=sqrt_or_zero(divide_or_zero(squared_error, energy)),
            nonzeros=nonzeros / count,
            skipped=skipped,
            fidelity=fidelity,
            sparsity=sparsity,
            fisher=fisher,
        )

    def _global_step(
        self, state: FDDLState, batch: Batch, signals: Array, labels: Array, update_atoms: AtomUpdate
    ) -> tuple[FDDLState, Array, Array]:
        """The new state, the three terms of the objective, and the squared error."""
        dictionary = state.dictionary
        classes = self._classes(labels, batch.shards, signals.dtype)
        observed = (labels >= 0)[:, None]
        if batch.mask is not None:
            # Given the codes, the best missing value lies midway between the two reconstructions.
            signals = jnp.where(
                batch.mask | ~observed, signals, matmul((1 + classes.own) * state.codes, dictionary) / 2
            )
            observed &= batch.mask
        codes, terms = self._problem(dictionary, signals, classes).minimise(state.codes, self.code_steps)

        gram = classes.doubled_within(classes.product(codes, codes))
        neg_gradient = classes.product((1 + classes.own) * codes, signals) - matmul(gram, dictionary)
        squared_error = batch.shards.sum(jnp.where(observed, (signals - matmul(codes, dictionary)) ** 2, 0).sum())
        updated = update_atoms(dictionary, gram, neg_gradient)
        return FDDLState(updated, classes.means(codes), classes.counts, codes), terms, squared_error

    def _local_step(
        self, state: FDDLState, batch: Batch, signals: Array, labels: Array, update_atoms: AtomUpdate
    ) -> tuple[FDDLState, Array, Array]:
        """Likewise."""
        problem = self._own_class_problem(state.dictionary, signals, batch, labels)
        codes, sums = problem.minimise(state.class_means)
        sums, code_size = batch.shards.sum((sums, jnp.abs(codes).sum()))

        squared_error = sums.squared_error.sum()
        terms = jnp.stack([squared_error / 2, problem.l1 * code_size, problem.fisher_term(sums)])
        updated = lax.map(lambda each: update_atoms(*each), (problem.atoms, sums.gram, sums.neg_gradient))
        means = divide_or_zero(sums.codes, problem.counts[:, None])
        return FDDLState(updated.reshape(state.dictionary.shape), means, problem.counts, codes), terms, squared_error

    def evaluate(self, state: FDDLState, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        errors = class_errors_locally(self, state, batch.signals, batch.mask)
        labels = labelled_signals(batch, errors.dtype)[1]
        wrong = (labels >= 0) & (least_error(errors) != labels)
        is_own = jax.nn.one_hot(labels, self.n_classes, dtype=bool) & jnp.isfinite(errors)
        sums = jnp.where(is_own, errors, 0).sum(), *(flags.astype(errors.dtype).sum() for flags in (wrong, labels >= 0))
        loss, mistakes, count = batch.shards.sum(sums)
        return loss / count, mistakes / count

    def _classes(self, labels: Array, shards: Shards, dtype: Any) -> Classes:
        return Classes.of(jax.nn.one_hot(labels, self.n_classes, dtype=dtype), self.atoms_per_class, shards)

    def _settings(self, dtype: Any) -> list[Array]:
        return [setting.astype(dtype) for setting in (self.l1, self.fisher, self.eta)]

    def _problem(self, dictionary: Array, signals: Array, classes: Classes) -> FisherProblem:
        return FisherProblem.of(dictionary, signals, classes, *self._settings(signals.dtype))

    def _own_class_problem(self, dictionary: Array, signals: Array, batch: Batch, labels: Array) -> OwnClassProblem:
        atoms = dictionary.reshape(self.n_classes, self.atoms_per_class, -1)
        blocks = ClassBlocks.of(labels, self.n_classes)
        counts = batch.shards.sum(blocks.counts.astype(signals.dtype))
        return OwnClassProblem(atoms, signals, batch.mask, blocks, counts, *self._settings(signals.dtype))


def labelled_signals(batch: Batch, dtype: Any) -> tuple[Array, Array]:
    """The signals, 0 where missing or left out, and their labels, -1 for those left out."""
    signals, labels = _with_usable_labels(batch, dtype)
    return jnp.where(labels[:, None] >= 0, signals, 0), labels


def _with_usable_labels(batch: Batch, dtype: Any) -> tuple[Array, Array]:
    """Likewise, in NumPy or JAX, but a signal that is left out may hold anything."""
    xp = namespace(batch)
    signals = xp.asarray(batch.signals if batch.mask is None else xp.where(batch.mask, batch.signals, 0), dtype)
    usable = xp.isfinite(xp.sum(signals**2, 1)) & (True if batch.mask is None else batch.mask.any(1))
    return signals, xp.where(usable, _labels(batch), -1)


def _labels(batch: Batch) -> Array:
    """-1 in the rows that only pad the batch."""
    return namespace(batch).where(True if batch.present is None else batch.present, batch.labels, -1)


@functools.partial(jax.jit, static_argnums=0)
def _start(layout: Layout, fddl: FDDL, key: PRNGKeyArray, batch: Batch) -> FDDLState:
    return FDDLState(*layout.map(_start_locally, (False, False, True), (False, False, False, True))(fddl, key, batch))


def _start_locally(shards: Shards, fddl: FDDL, key: PRNGKeyArray, batch: Batch) -> tuple[Array, Array, Array, Array]:
    xp = namespace(batch)
    batch = batch if xp is np else lax.stop_gradient(batch)
    if fddl.local:
        signals, labels = _with_usable_labels(batch, working_dtype(batch.signals))
        atoms, counts = sampled_atoms(key, signals, batch.mask, labels, (fddl.n_classes, fddl.atoms_per_class), shards)
        codes = xp.zeros_like(signals, shape=(len(signals), fddl.atoms_per_class))
        return atoms.reshape(-1, signals.shape[1]), xp.zeros_like(atoms[:, :, 0]), counts.astype(atoms.dtype), codes

    signals, labels = labelled_signals(batch, working_dtype(batch.signals))
    classes = fddl._classes(labels, shards, signals.dtype)
    if batch.mask is not None:
        means = divide_or_zero(classes.means(signals), classes.means(batch.mask.astype(signals.dtype)))
        signals = jnp.where(batch.mask, signals, matmul(classes.members, means))
    dictionary, codes = class_pca(key, signals, classes)
    return dictionary, classes.means(codes), classes.counts, codes
