"""What the drivers give to parts that users write."""

import ast
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ROOT, close, labelled, planted, random_mask, slow
from outsiders import ClassSummer, ClassSums, Restored, Thresholding

import jaxdict as jd

D, _, X = planted(0, n=200)
START = planted(1)[0]


def learned(coder, rule, X=X):
    learner = jd.Alternating(coder, rule)
    return jd.fit(learner, learner.init(START), X, key=KEY, steps=4)


def test_a_coder_sees_clean_chunks_in_the_callers_units():
    sizes = []

    class Echo(jd.Coder):
        offsets: jax.Array = jd.field(per_signal=True)

        def solve(self, dictionary, signals, mask):
            sizes.append(len(signals))
            return jd.Codes(signals @ dictionary.T + self.offsets, None, 0, len(dictionary))

    many, offsets = 1e4 * np.tile(X, (600, 1)), -np.arange(120_000, dtype="f")[:, None]
    mask = random_mask(0, many.shape)
    many[7, mask[7].argmax()] = np.inf
    codes = jd.encode(Echo(offsets), 3 * D, np.where(mask, many, np.nan), mask)
    assert max(sizes) <= len(many) / 2 and np.flatnonzero(codes.status).tolist() == [7]
    close(codes.values[8:], (many[8:] * mask[8:]) @ (3 * D.T) + offsets[8:])


def test_one_nan_does_not_stop_a_users_coder_learning():
    damaged, blanked = X.copy(), X.copy()
    damaged[3, 1], blanked[3] = np.nan, 0
    coder = Thresholding(jnp.float32(0.2))
    state, history = learned(coder, jd.BlockDescent(), damaged)
    assert np.all(history.skipped == 1) and history.error[-1] < 0.8 * history.error[0]
    close(state.dictionary, learned(coder, jd.BlockDescent(), blanked)[0].dictionary, 1e-3)


def test_a_layer_leaves_a_signed_matrix_as_it_is():
    coder = Thresholding(jnp.float32(-0.2))
    close(jd.nn.SparseCoding(coder, D)(X), jd.encode(Thresholding(jnp.float32(0.2)), D, X).dense())


@pytest.mark.parametrize("rule", [jd.KSVD(), slow(jd.KSVD(exact=True)), slow(jd.MOD())], ids=["ksvd", "exact", "mod"])
def test_how_codes_are_stored_changes_nothing(rule):
    expected = learned(jd.OMP(3), rule)[0].dictionary
    for dense in (True, False):
        close(learned(Restored(jd.OMP(3), dense), rule)[0].dictionary, expected, 2e-3)


def test_a_subclass_is_not_bypassed_by_the_kernel_or_the_tangent_rule():
    class Doubled(jd.Lasso):
        def solve(self, dictionary, signals, mask):
            codes = super().solve(dictionary, signals, mask)
            return dataclasses.replace(codes, values=2 * codes.values)

    def total(X, kind):
        return jd.encode(kind(0.1), D, X).values.sum()

    for found, plain in zip(*(jax.value_and_grad(total)(X, kind) for kind in (Doubled, jd.Lasso)), strict=True):
        close(found, 2 * plain)


def test_a_new_algorithm_inherits_no_kernel_or_tangent_rule():
    class Correlations(jd.Lasso):
        def solve_problem(self, problem):
            return problem.codes(problem.correlate(problem.signals))

    values, tangent = jax.jvp(lambda X: jd.encode(Correlations(0.1), D, X).values, (X,), (X,))
    close([values, tangent], [X @ D.T] * 2)


def test_an_index_out_of_range_fails_its_code():
    class Listed(jd.Coder):
        def solve(self, dictionary, signals, mask):
            return jd.Codes(signals[:, :2], signals[:, 2:].astype(int), 0, 24)

    values_then_indices = [[1, 0, 3, -1], [1, 1, 3, -1], [1, 1, 3, 24]]
    assert jd.encode(Listed(), D[:, :4], values_then_indices).status.tolist() == [0, 2, 2]


def test_a_learner_gets_no_padding_unless_it_asks_and_exact_labels():
    class Mean(ClassSummer):
        def advance(self, state, batch, key):
            return ClassSums(batch.signals.mean(0)), jd.Info(0.0, 0.0, 0.0, batch.labels.max())

    batches = [([[1], [3]], np.array([20240101, 20240103]))]
    state, history = jd.fit_stream(Mean(), ClassSums(jnp.zeros(1)), batches, key=KEY)
    assert state.sums.tolist() == [2] and history.skipped.tolist() == [20240103]


def test_a_users_kernel_runs_on_the_cpu_alone_and_the_algorithm_gives_the_derivatives():
    class Marked(jd.Coder):
        def solve_problem(self, problem):
            return problem.codes(problem.correlate(problem.signals))

        def cpu_kernel(self, dictionary):
            return lambda _, D, X, mask, start: jd.Codes(jnp.cos(X @ D.T), None, jnp.zeros(len(X), int), len(D))

    code = jax.jit(lambda X: jd.encode(Marked(), D, X).values)
    close(code(X), np.cos(X @ D.T))
    assert "cosine" not in code.trace(X).lower(lowering_platforms=("cuda",)).as_text()
    close(jax.jacfwd(code)(X[0]), D)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda Z: Z, "result of Wrong.solve must be a Codes"),
        (lambda Z: jd.Codes(Z.T, None, 0, 24), r"of shape \((\d+), 24\), got \(24, \1\)"),
        (lambda Z: jd.Codes(Z, jnp.zeros((200, 2), int), 0, 24), r"of shape \(\d+, 2\)"),
        (lambda Z: jd.Codes(Z, None, 0, 16), "n_atoms=24"),
        (lambda Z: jd.Codes(*jax.lax.top_k(Z, 2)[::-1], 0, 24), "indices must be integers"),
    ],
)
def test_a_wrong_result_is_named(result, message):
    class Wrong(jd.Coder):
        def solve(self, dictionary, signals, mask):
            return result(signals @ dictionary.T)

    with pytest.raises(ValueError, match=message):
        jd.encode(Wrong(), D, X)


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda D: D, "a pair"), (lambda D: (D, None), "got NoneType"), (lambda D: (None, D.T), r"got \(16, 24\)")],
)
def test_a_rules_wrong_result_is_named(result, message):
    class Wrong(jd.UpdateRule):
        def update(self, memory, dictionary, batch):
            return result(dictionary)

    with pytest.raises(ValueError, match=f"Wrong.update must return.*{message}"):
        learned(jd.OMP(3), Wrong())


@pytest.mark.parametrize("result", [lambda state: state, lambda state: (state, 0.0), lambda state: (0.0, state)])
def test_a_learners_wrong_result_is_named(result):
    class Wrong(jd.Learner):
        def advance(self, state, batch, key):
            return result(state)

    with pytest.raises(ValueError, match=r"Wrong\.advance must"):
        jd.fit(Wrong(), jd.LearnerState(), X, key=KEY, steps=1)


@pytest.mark.parametrize(
    ("project", "message"),
    [
        (lambda atoms: None, "keep the shape"),
        (lambda atoms: jnp.clip(atoms, -0.1, 0.1), "depends on the norms"),
        (lambda atoms: atoms.at[0, :8].set(0), "depends on the positions"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(project, message):
    class Wrong(jd.Constraint):
        def project(self, atoms):
            return project(atoms)

    with pytest.raises(ValueError, match=message):
        jd.Alternating(jd.OMP(3), jd.KSVD(), constraint=Wrong()).init(D)


def test_a_coder_needs_an_algorithm():
    with pytest.raises(TypeError, match="override solve"):
        type("Empty", (jd.Coder,), {})()


def test_only_the_class_that_writes_a_method_can_call_it_distributed():
    class Rewritten(jd.KSVD):
        def update(self, memory, dictionary, batch):
            return memory, dictionary

    class Constrained(jd.KSVD):
        def constrain(self, atoms):
            return abs(atoms)

    assert jd.KSVD.distributed and Constrained.distributed and not Rewritten.distributed


SIGNALS, LABELS = labelled(0)
MASK, NO_SUMS = random_mask(0, SIGNALS.shape), ClassSums(jnp.zeros((3, 16)))
SUMS = np.eye(3)[LABELS].T @ (SIGNALS * MASK)


def test_a_learner_gets_every_label_once_from_minibatches():
    options = {"mask": MASK, "labels": LABELS, "validation": SIGNALS, "validation_labels": LABELS}
    state, history = jd.fit(ClassSummer(), NO_SUMS, SIGNALS, key=KEY, steps=3, batch_size=25, **options)
    close(state.sums, SUMS)
    assert state.step == 3 and state.stale_checks == 2 and history.validation.tolist() == [LABELS.sum()] * 3


@pytest.mark.parametrize("pack", [lambda x, m, y: (x, m, y), lambda x, m, y: [x * m, y]], ids=["triples", "pairs"])
def test_a_learner_gets_every_label_once_from_a_stream(pack, tmp_path):
    def stream(labels, **options):
        batches = map(pack, *(np.split(rows, [16, 49]) for rows in (SIGNALS, MASK, labels)))
        return jd.fit_stream(ClassSummer(), NO_SUMS, batches, key=KEY, checkpoint=tmp_path / "run", **options)

    stream(LABELS, batch_size=20, steps=2)
    with pytest.raises(ValueError, match="other data"):
        stream(LABELS[::-1], batch_size=20)
    for new_steps in (2, 0):
        state, history = stream(LABELS, batch_size=20)
        close(state.sums, SUMS)
        assert len(history.loss) == new_steps


@pytest.mark.parametrize(
    ("batch", "message"),
    [(SIGNALS, "must be .signals, labels"), ((SIGNALS, MASK), "no labels"), ((SIGNALS, LABELS[1:]), "one for each")],
    ids=["signals", "mask", "short"],
)
def test_a_stream_without_its_labels_is_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        jd.fit_stream(ClassSummer(), NO_SUMS, [batch], key=KEY)


def test_the_guide_uses_only_public_names():
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL))
    assert set(re.findall(r"\bjd\.(\w+)", code)) <= set(jd.__all__)
    assert "from jaxdict" not in code and not re.search(r"\._[a-z]", code)


LAYERS = ["_runtime", "_core", "native", "coders", "updates", "learners", "training", "classify"]


def test_imports_point_only_down_the_layers():
    for level, layer in enumerate(LAYERS):
        for path in (ROOT / "jaxdict" / layer).rglob("*.py"):
            depth = len(path.relative_to(ROOT / "jaxdict").parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    assert node.module.partition(".")[0] in LAYERS[:level], path
