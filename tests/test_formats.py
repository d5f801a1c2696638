"""Whatever a release saved opens whole, and can be gone on from."""

import pickle
import shutil
import warnings

import jax
import numpy as np
import pytest
import saved
from helpers import KEY, ROOT, close, planted
from sklearn.exceptions import InconsistentVersionWarning

import jaxdict as jd

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(params=sorted(FIXTURES.glob("format_*")), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_the_present_format_has_fixtures(tmp_path):
    jd.save(tmp_path / "file", 0)
    assert (FIXTURES / f"format_{np.load(tmp_path / 'file')['jaxdict_format']}").is_dir()


@pytest.mark.parametrize("name", saved.TREES)
def test_every_array_comes_back(folder, name):
    like = saved.example(name)
    loaded = jd.load(folder / f"{name}.npz", like=like)
    assert [leaf.dtype for leaf in jax.tree.leaves(loaded)] == [
        jax.typeof(leaf).dtype for leaf in jax.tree.leaves(like)
    ]
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(loaded)
    }
    with np.load(folder / f"{name}.npz") as file:
        for entry in (entry for entry in file if not entry.startswith("jaxdict_")):
            leaf = jax.random.key_data(leaves[entry]) if entry == "key" else leaves[entry]
            np.testing.assert_array_equal(np.asarray(leaf).astype(file[entry].dtype), file[entry])


@pytest.mark.parametrize("name", saved.LEARNERS)
def test_a_checkpoint_resumes(folder, name, tmp_path):
    path = shutil.copy(folder / f"{name}_checkpoint.npz", tmp_path)
    before = jd.load(path, like=saved.LEARNERS[name].init(saved.D))
    expected, _ = jd.fit_stream(saved.LEARNERS[name], before, saved.BATCHES[2:], key=KEY)
    for new_steps in (2, 0):
        state, history = saved.stream(name, saved.BATCHES, checkpoint=path)
        assert len(history.loss) == new_steps and state.step == 4
        assert np.array_equal(state.dictionary, expected.dictionary)


def test_an_old_checkpoint_of_another_run_is_refused(folder, tmp_path):
    learner = jd.Alternating(jd.Lasso(0.2), jd.BlockDescent())
    path = shutil.copy(folder / "block_descent_checkpoint.npz", tmp_path)
    with pytest.raises(ValueError, match="other settings"):
        jd.fit_stream(learner, learner.init(saved.D), saved.BATCHES, key=KEY, checkpoint=path)


@pytest.mark.parametrize("name", saved.ESTIMATORS)
def test_a_pickled_estimator_gives_its_answers(folder, name, tmp_path):
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        estimator, answers = pickle.loads((folder / f"{name}.pickle").read_bytes())
    # The stored answers are float32's, and up to 1.7e-4 from those of the same estimator in float64.
    close((getattr(estimator, "predict_proba", None) or estimator.transform)(saved.SIGNALS), answers, 2e-4)
    jd.save(tmp_path / "state", estimator.state_)
    if name == "dictionary_learning":
        assert np.array_equal(jd.load(tmp_path / "state", like=estimator.state_).dictionary, estimator.components_)
        assert estimator.partial_fit(saved.SIGNALS).n_iter_ == 3


def test_a_pickled_table_classifier_still_answers_and_finds_novelty():
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        estimator, rows, probabilities, novelty = pickle.loads((FIXTURES / "table_classifier.pickle").read_bytes())
    close(estimator.predict_proba(rows), probabilities, 2e-3)
    close(estimator.novelty(rows), novelty, 2e-3)


def test_the_first_file_opens_and_resumes():
    D, _, X = planted(0, atoms=4, features=3, sparsity=1)
    learner = jd.Alternating(jd.OMP(1), jd.BlockDescent())
    state = jd.load(FIXTURES / "state_v1.npz", like=learner.init(D))
    with np.load(FIXTURES / "state_v1.npz") as file:
        assert np.array_equal(state.dictionary, file["dictionary"]) and np.array_equal(
            state.memory.gram, file["memory.gram"]
        )
    state, _ = learner.step(state, X, key=KEY)
    assert state.step == 4 and state.memory.signals == 160 and jd.metrics.atoms_recovered(D, state.dictionary) == 4


def test_pickled_parts_of_the_first_release_open_and_run():
    parts = pickle.loads((FIXTURES / "parts_v1.pickle").read_bytes())
    for coder, codes in zip(parts["coders"], parts["codes"], strict=True):
        close(jd.encode(coder, parts["D"], parts["X"]).decode(parts["D"]), codes.decode(parts["D"]), 1e-2)
    for learner in parts["learners"]:
        state = jax.eval_shape(learner.step, learner.init(parts["D"]), parts["X"], key=KEY)[0]
        assert state.dictionary.shape == (4, 3) and learner.constraint is None
    kinds = jd.Status, jd.SRC, jd.ClassifierState, jd.MultiView, jd.Posterior, jd.nn.SparseCoding
    assert tuple(map(type, parts["others"])) == kinds


def test_a_convolutional_state_comes_back():
    path = FIXTURES / "conv_state.npz"
    state = jd.load(path, like=jd.conv.Alternating(jd.Lasso(0.1)).init(np.eye(2, 5)))
    with np.load(path) as file:
        assert state.step == 3 and all(np.array_equal(leaf, file[name]) for name, leaf in vars(state).items())
