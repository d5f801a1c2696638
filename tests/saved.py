"""One small example of everything that users save. Run it with a folder's name to write them there.

`fixtures/format_N` holds what a release of format N wrote. Those files never change.
"""

import functools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import KEY, labelled, normal

import jaxdict as jd
from jaxdict.sklearn import DictionaryLearning, FDDLClassifier, MixedRateClassifier

# These atoms have a norm of exactly 1, so every JAX makes the same starting state of them, bit for bit.
D = np.float32([[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0.5, 0.5, 0.5], [0.5, -0.5, 0.5, -0.5], [0, 0, 1, 0]])
X = normal(0, 256, 4)
BATCHES = np.split(X, 4)
SIGNALS, LABELS = labelled(0, 4, (6, 6))
FDDL = jd.FDDL(2, 2)

LEARNERS = {
    "mod": jd.Alternating(jd.OMP(2), jd.MOD()),
    "ksvd": jd.Alternating(jd.SparseBayes(0.1, 2, steps=3), jd.KSVD()),
    "block_descent": jd.Alternating(jd.Lasso(0.1), jd.BlockDescent()),
    "gradient": jd.Alternating(jd.OMP(2), jd.Gradient(optax.adam(0.01)), upkeep=None),
}
ESTIMATORS = {
    "dictionary_learning": DictionaryLearning(5, n_nonzero_coefs=2, max_iter=2, random_state=0),
    "fddl_classifier": FDDLClassifier(2, max_iter=1, landmarks=0, calibrate=False, random_state=0),
    "mixed_rate_classifier": MixedRateClassifier((2, 2), atoms_per_class=1, landmarks=4, calibrate=False),
}


def stream(name, batches, **options):
    return jd.fit_stream(LEARNERS[name], LEARNERS[name].init(D), batches, key=KEY, **options)


def _classifier(learner, signals, labels):
    return jd.fit(learner, learner.init(KEY, signals, labels), signals, labels=labels, key=KEY, steps=2)


TREES = {
    **{f"{name}_state": lambda name=name: stream(name, BATCHES[:2])[0] for name in LEARNERS},
    "complex_state": lambda: stream("block_descent", [X * np.complex64(0.6 + 0.8j)])[0],
    "state_and_history": lambda: stream("mod", BATCHES[:2], validation=X),
    "fddl": lambda: _classifier(FDDL, SIGNALS, LABELS),
    "multi_view": lambda: _classifier(jd.MultiView(FDDL), (SIGNALS, SIGNALS[:8, :3]), (LABELS, LABELS[:8])),
    "src": lambda: jd.SRC(2).init(SIGNALS, LABELS),
    "sparse_coding": lambda: [
        jd.nn.SparseCoding(coder, D)
        for coder in (
            jd.OMP(2, 0.1),
            jd.Lasso(0.1, 0.2),
            jd.GroupLasso(0.1, [0, 0, 1, 1, 2]),
            jd.JointLasso(0.1),
            jd.SparseBayes(0.1, prior_variances=np.arange(1, 6)),
        )
    ],
    "lista": lambda: jd.nn.LISTA(D, 0.1, steps=2),
    "patch_denoiser": lambda: jd.nn.PatchDenoiser(D, (2, 2), steps=2),
    "codes": lambda: (jd.encode(jd.OMP(2), D, X[:3]), jd.posterior(jd.SparseBayes(0.1), D, X[:3])),
    "plain": lambda: {"key": jax.random.key(3), "half": jnp.ones(2, jnp.bfloat16) / 3, "count": 7, "flag": True},
}


@functools.cache
def example(name):
    return TREES[name]()


def write(folder):
    for name in TREES:
        jd.save(folder / f"{name}.npz", example(name))
    for name in LEARNERS:
        stream(name, BATCHES[:2], checkpoint=folder / f"{name}_checkpoint.npz")
    for name, estimator in ESTIMATORS.items():
        estimator.fit(SIGNALS, LABELS)
        answers = getattr(estimator, "predict_proba", None) or estimator.transform
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((estimator, answers(SIGNALS)), protocol=4))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
