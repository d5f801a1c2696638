"""Outside `jit`, a new size compiles nothing, and gives what `jit` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close, compilations, labelled, normal, planted, quick, random_mask

import jaxdict as jd
from jaxdict._runtime.buckets import block_size, bucket

D, _, SIGNALS = planted(0, n=200)
MASK = random_mask(0, SIGNALS.shape)
PICTURE = np.cumsum(normal(0, 80, 80), axis=1)
SENSING = normal(1, 8, 16)
OMP = jd.OMP(3)
KSVD = jd.Alternating(OMP, jd.KSVD())
FDDL = jd.FDDL(3, 4)


def coding(n):
    X = SIGNALS[:n]
    codes = jd.encode(OMP, D, X)
    weighted = jd.encode(jd.Lasso(0.1 + abs(X @ D.T) / 9), D, X, MASK[:n], start=codes)
    return codes.dense(), codes.decode(D), codes.nonzeros(), codes.usage(), codes[1:].status, weighted.dense()


def other_coders(n):
    X = SIGNALS[:n]
    coders = jd.MatchingPursuit(3), jd.Simplex(), jd.BasisPursuit(0.3), jd.JointLasso(1.0)
    belief = jd.posterior(jd.SparseBayes(0.1, steps=3), D, X)
    return belief.variance, *(jd.encode(coder, D, X).decode(D) for coder in coders)


def measuring(n):
    X, metrics = SIGNALS[:n], jd.metrics
    errors = metrics.psnr(X, 0.9 * X, 1), metrics.relative_error(X, X**2, MASK[:n])
    return *errors, metrics.usage_concentration(jd.encode(OMP, D, X)), jd.sample_dictionary(KEY, X, 5)


def fitting(n):
    state, history = jd.fit(KSVD, KSVD.init(D), SIGNALS[:n], key=KEY, steps=n % 4 + 1, validation=SIGNALS[-n:])
    return state.dictionary, history.loss, history.validation


def minibatches(n):
    learner = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent(), upkeep=None)
    state, history = jd.fit(learner, learner.init(D), SIGNALS[:n], key=KEY, steps=n % 7 + 3, batch_size=64)
    return state.dictionary, history.loss


def stepping(n):
    return [KSVD.step(KSVD.init(D), SIGNALS[:n], key=KEY)[0].dictionary]


def classifying(n):
    X, labels = (array[:n] for array in labelled(0, sizes=(70, 70, 60)))
    state, _ = jd.fit(FDDL, FDDL.init(KEY, X, labels), X, labels=labels, key=KEY, steps=2)
    return state.codes, FDDL.class_errors(state, X), jd.fisher_codes(FDDL, state.dictionary, X, labels, steps=n % 9 + 1)


def picture(n):
    return PICTURE[: n // 2, : n // 3]


def denoising(n):
    return [jd.denoise(picture(n), 0.5, key=KEY, patch_shape=(4, 4), n_atoms=25, steps=1)]


def inpainting(n):
    mask = random_mask(0, picture(n).shape)
    return [jd.inpaint(picture(n), mask, key=KEY, patch_shape=(4, 4), n_atoms=25, steps=0)]


def patching(n):
    shape = picture(n).shape
    patches = jd.patches.extract(picture(n), (4, 4), 2)
    sensed = jd.sense_blocks(picture(n), SENSING, (4, 4))
    return patches, jd.patches.assemble(patches, shape, 2), jd.recover_blocks(OMP, D, sensed, SENSING, shape, (4, 4))


def layers(n):
    return jd.nn.SparseCoding(OMP, D)(SIGNALS[:n]), jd.nn.LISTA(D, 0.1)(SIGNALS[:n])


def estimators(n):
    X, labels = (array[:n] for array in labelled(0, sizes=(70, 70, 60)))
    learning = jd.sklearn.DictionaryLearning(8, n_nonzero_coefs=2, max_iter=n % 4 + 1, random_state=0).fit(X)
    classifier = jd.sklearn.FDDLClassifier(random_state=0).fit(X, labels)
    return learning.inverse_transform(learning.transform(X)), learning.score(X), classifier.predict_proba(X)


JOBS = {job.__name__: job for job in (coding, other_coders, measuring, fitting, minibatches, stepping, classifying)}
JOBS |= {job.__name__: job for job in (denoising, inpainting, patching, layers, estimators)}


@pytest.mark.parametrize("name", quick(JOBS, "coding", "measuring", "fitting", "minibatches", "denoising", "patching"))
def test_a_new_size_compiles_nothing(name, kernels):
    JOBS[name](150)
    with compilations() as events:
        jax.block_until_ready([JOBS[name](n) for n in (153, 158)])
    assert not events


@pytest.mark.parametrize("name", quick([name for name in JOBS if name != "estimators"], "coding", "minibatches"))
def test_jit_gives_the_same(name, kernels):
    for found, expected in zip(JOBS[name](150), jax.jit(lambda: JOBS[name](150))(), strict=True):
        close(np.ravel(found), np.ravel(expected), 2e-3)


def test_fit_is_one_scan_under_jit():
    def program(steps):
        return str(jax.make_jaxpr(lambda X: jd.fit(KSVD, KSVD.init(D), X, key=KEY, steps=steps))(SIGNALS))

    assert program(1001).replace("1001", "2002") == program(2002) and "length=2002" in program(2002)


def test_any_number_of_sizes_needs_few_programs(path):
    coder = jd.MatchingPursuit(2) if path == "jax" else OMP
    X = normal(0, 3000, 16)
    whole = np.asarray(jd.encode(coder, D, X).decode(D))
    with compilations() as events:
        for count in range(1, len(X), 23):
            close(jd.encode(coder, D, X[:count]).decode(D), whole[:count])
    assert len(events) <= 10


def test_sizes_cover_their_rows_with_little_to_spare():
    for count in (*range(1, 2000), 10**6, 2**20 + 1):
        assert count <= bucket(count) <= max(1.5 * count, 36)
        assert count <= block_size(count, 10**9, one_call=True) <= max(4 * count, 48)
        assert count <= 3 * block_size(count, 10**9, one_call=False)


def test_results_stay_on_the_device_that_the_caller_chose(path):
    device = jax.devices("cpu")[1]
    X = jax.device_put(normal(0, 700, 16), device)
    learner = jd.Alternating(jd.MatchingPursuit(2), jd.MOD(), upkeep=None)
    codes = jd.encode(learner.coder if path == "jax" else OMP, D, X)
    results = codes, codes.decode(D), codes[3:], jd.fit(learner, learner.init(D), X, key=KEY, steps=2, batch_size=50)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))


def test_blocks_on_other_threads_keep_the_callers_settings(x64):
    X = normal(0, 700, 16, dtype=float)
    codes = jd.encode(jd.MatchingPursuit(1), D.astype(float), X)
    close(abs(codes.values[:, 0]), abs(X @ D.T).max(1), 1e-6)
    assert codes.values.dtype == np.float64


def test_a_coder_that_calls_lapack_runs_one_block_at_a_time(monkeypatch):
    class Ridge(jd.Coder):
        def solve(self, dictionary, signals, mask):
            grams = jnp.broadcast_to(dictionary @ dictionary.T + jnp.eye(24), (len(signals), 24, 24))
            return jd.Codes(jnp.linalg.solve(grams, (signals @ dictionary.T)[..., None])[..., 0], None, 0, 24)

    monkeypatch.setattr("jaxdict._runtime.launching.ThreadPoolExecutor", None)
    X = normal(0, 700, 16)
    close(jd.encode(Ridge(), D, X).values, np.linalg.solve(D @ D.T + np.eye(24), D @ X.T).T, 1e-3)
