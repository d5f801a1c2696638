"""The speed and quality of the learners."""

import jax
import numpy as np

import jaxdict as jd

from . import data
from .harness import KEY, Contender, ours, print_table, race, threaded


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
    race(options, contenders, "relative error", lambda score, peer: score <= 1.001 * peer)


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


BENCHMARKS = [ksvd, recovery]
