"""The speed and quality of the learners."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdict as jd

from . import data
from .harness import CORES, KEY, Contender, ours, print_table, race, threaded, timed


def ksvd(options):
    """Ten iterations of approximate K-SVD on 40,960 patches, 256 atoms, 8 non-zeros."""
    import dictlearn

    X = data.patches(options, options.size(40960))
    start = np.asarray(jd.sample_dictionary(KEY, X, 256))
    learner = jd.Alternating(jd.OMP(8), jd.KSVD())

    def score(D):
        return jd.metrics.relative_error(X, jd.encode(learner.coder, D, X).decode(D))

    def run_dictlearn():  # Given codes, it skips one coding, and does the ten that we do.
        settings = {"fit_algorithm": "aksvd", "n_nonzero_coefs": 8, "max_iter": 10, "random_state": 0}
        return dictlearn.DictionaryLearning(256, dict_init=start, code_init=codes, **settings).fit(X).components_

    codes = np.asarray(jd.encode(learner.coder, start, X).dense())
    contenders = [
        Contender("dictlearn", threaded(run_dictlearn), score),
        *ours(lambda: jd.fit(learner, learner.init(start), X, key=KEY, steps=10)[0].dictionary, score),
    ]
    race(options, contenders, "relative error", lambda score, peer: score <= 1.001 * peer, floor=10 * X.size * 256)


def online(options):
    """Online lasso learning: the time to the held-out objective of 200 batches of 512 in SPAMS."""
    import spams
    from sklearn.decomposition import MiniBatchDictionaryLearning

    # Held-out patches come from other photographs.
    images, rng = data.natural_images(options), np.random.default_rng(0)
    X = data.draw_patches([image for i, image in enumerate(images) if i % 4], options.size(102400), rng)
    held_out, start = data.draw_patches(images[::4], 10240, rng), X[:256]
    learner, budget = jd.Alternating(jd.Lasso(0.15), jd.BlockDescent()), options.size(200)

    def score(D):
        return float(learner.step(learner.init(D), held_out, key=KEY)[1].loss)

    def run_spams(steps):
        return spams.trainDL(X.T, D=start.T, lambda1=0.15, iter=steps, batchsize=512, numThreads=CORES, verbose=False).T

    def run_ours(steps):
        return jd.fit(learner, learner.init(start), X, key=KEY, steps=steps, batch_size=512)[0].dictionary

    target, state, needed = score(run_spams(budget)), learner.init(start), 0
    while needed < 4 * budget and score(state.dictionary) > target:
        state, needed = jd.fit(learner, state, X, key=KEY, steps=5, batch_size=512)[0], needed + 5
    print(f"jaxdict needs {needed} batches\n")
    contenders = [Contender("SPAMS", lambda: run_spams(budget), score), *ours(lambda: run_ours(needed), score)]
    floor = needed * 512 * start.size
    race(options, contenders, "held-out objective", lambda score, peer: score <= peer * 1.0002, floor=floor)

    curves = {"SPAMS": [], "jaxdict": []}
    for steps in (5, 10, 25, 50, 100, 200, 400):
        run_ours(steps).block_until_ready()
        for name, run in (("SPAMS", run_spams), ("jaxdict", run_ours)):
            times, results = zip(*(timed(functools.partial(run, steps)) for _ in range(3)), strict=True)
            curves[name].append((np.median(times), score(results[0])))
    if "scikit-learn" not in options.skip:
        peer, elapsed = MiniBatchDictionaryLearning(256, alpha=0.15, batch_size=512, dict_init=start.copy()), 0
        for step in range(25):
            elapsed += timed(threaded(functools.partial(peer.partial_fit, X[512 * step :][:512])))[0]
            curves.setdefault("scikit-learn", []).append((elapsed, score(peer.components_)))
    figure, ax = plt.subplots(layout="constrained")
    for name, curve in curves.items():
        ax.semilogx(*np.transpose(curve), ".-", label=name)
    ax.axhline(target, color="grey", linestyle=":", label=f"SPAMS after {budget} batches")
    ax.set(xlabel="seconds", ylabel="held-out objective")
    ax.legend()
    options.save(figure, "online.png")


def _planted(seed):
    rng = np.random.default_rng(seed)
    D, Z = data.unit(rng.uniform(-1, 1, (50, 20))), np.zeros((1500, 50))
    np.put_along_axis(Z, rng.random(Z.shape).argsort(1)[:, :3], rng.normal(size=(1500, 3)), 1)
    X = Z @ D
    return D, (X + 0.1 * X.std() * rng.normal(size=X.shape)).astype(np.float32)


def recovery(options):
    """Atoms found of 50: 20 features, 1,500 signals of 3 atoms, 20 dB, 80 iterations, 50 trials."""
    rows, trials = [], [_planted(seed) for seed in range(options.size(50))]
    for name, rule in (("K-SVD", jd.KSVD()), ("MOD", jd.MOD())):
        for split in (True, False):
            learner, found = jd.Alternating(jd.OMP(3), rule, jd.Upkeep(split=split)), []
            for seed, (D, X) in enumerate(trials):
                state = learner.init(jd.sample_dictionary(jax.random.key(seed), X, 50))
                found.append(jd.metrics.atoms_recovered(D, jd.fit(learner, state, X, key=KEY, steps=80)[0].dictionary))
            rows.append([name, split, f"{np.mean(found):.2f}", min(found), found.count(50)])
    print_table(["", "split", "mean", "fewest", "trials with all 50"], rows)


BENCHMARKS = [online, ksvd, recovery]
