"""FDDL on faces, and the two experiments of Yang et al. (2019)."""

import functools
from unittest import mock

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC

import jaxdict as jd
from jaxdict.sklearn import FDDLClassifier, MixedRateClassifier

from . import data
from .harness import KEY, Contender, ours, print_table, race, threaded

FACES = jd.FDDL(38, 20, l1=0.001, fisher=0.01, mean_weight=0.0)  # By cross-validation within one training set.
# The file, its views, the share to train on, and the number of splits.
SETS = {
    "Digits": ("mfeat", ("fou", "kar", "zer"), 0.75, 10),
    "SensIT": ("sensit300", ("view1", "view2"), 2 / 3, 10),
    "Texas": ("texas", ("words", "links"), 0.75, 10),
    "Cora": ("cora", ("words", "links"), 0.75, 3),
    "Citeseer": ("citeseer", ("words", "links"), 0.75, 3),
}
RATES = [
    ("Digits", (1, 0.8, 0.6)),
    ("Digits", (1, 0.7, 0.5)),
    ("Digits", (1, 0.6, 0.4)),
    ("SensIT", (1, 0.5)),
    ("SensIT", (1, 0.4)),
]


def _summary(results):
    """Mean ± spread of the accuracy, and the mean macro F1, of (truth, predicted) pairs."""
    accuracies = [np.mean(truth == predicted) for truth, predicted in results]
    f1 = np.mean([f1_score(truth, predicted, average="macro") for truth, predicted in results])
    return f"{np.mean(accuracies):.3f} ± {np.std(accuracies):.3f} ({f1:.3f})"


def _face_split(options, seed):
    arrays, rng = np.load(options.file("yaleb_randomfaces.npz")), np.random.default_rng(seed)
    X, y = data.unit(arrays["x"].astype(np.float32)), arrays["labels"].astype(int)
    train = np.concatenate([rng.permutation(np.flatnonzero(y == person))[:32] for person in range(38)])
    return X[train], y[train], np.delete(X, train, 0), np.delete(y, train)


def _learn_faces(X, y):
    return jd.fit(FACES, FACES.init(KEY, X, y), X, labels=y, key=KEY, steps=10)[0]


def fddl(options):
    """Training FDDL on YaleB: 32 images and 20 atoms a person, 10 iterations, from the same start."""
    from dictol import optimize
    from dictol.LRSDL import LRSDL

    X, y, test, truth = _face_split(options, 0)
    X, y = np.repeat(X, options.size(1), axis=0), np.repeat(y, options.size(1))
    start = FACES.init(KEY, X, y)

    class MatchedLRSDL(LRSDL):
        """It takes our numbers of steps on the codes and of sweeps over the atoms, in place of its 100 of each."""

        def _initialize(self):
            self.D, self.X = (np.array(array, float).T for array in (start.dictionary, start.codes))

        def _updateXX0(self):
            solve = optimize.Fista.solve
            with mock.patch.object(
                optimize.Fista, "solve", functools.partialmethod(solve, iterations=FACES.code_steps)
            ):
                super()._updateXX0()

        def _updateD(self):
            with mock.patch.object(optimize, "ODL_updateD", functools.partial(optimize.ODL_updateD, iterations=1)):
                super()._updateD()

    def run_dictol():  # Without shared atoms, LRSDL is FDDL. Its classes count from 1.
        model = MatchedLRSDL(lambd=0.001, lambd2=0.01, k=20, k0=0)
        model.fit(X.T, y + 1, iterations=10)
        return model

    contenders = [
        Contender("dictol", threaded(run_dictol), lambda model: np.mean(model.predict(test.T) - 1 == truth)),
        *ours(
            lambda: jd.fit(FACES, start, X, labels=y, key=KEY, steps=10)[0],
            lambda state: np.mean(FACES.predict(state, test) == truth),
        ),
    ]
    atoms = 38 * 20
    floor = 10 * atoms * ((FACES.code_steps + 1) * len(X) * atoms + 2 * X.size + 2 * atoms * X.shape[1])
    race(options, contenders, "accuracy", lambda score, peer: score >= peer - 0.005, floor=floor)


def faces(options):
    """Accuracy (macro F1) on YaleB with 32 training images a person, over 10 splits."""
    splits, src = [_face_split(options, seed) for seed in range(options.size(10))], jd.SRC(38)
    rows = [
        ["FDDL", _summary([(truth, FACES.predict(_learn_faces(X, y), test)) for X, y, test, truth in splits])],
        ["SRC", _summary([(truth, src.predict(src.init(X, y), test)) for X, y, test, truth in splits])],
    ]
    print_table(["", "YaleB"], rows)


def _splits(options, name, rates=None):
    """The view sizes, and splits of one wide table in which dropped views are NaN."""
    file, keys, share, count = SETS[name]
    arrays = np.load(options.file(f"{file}.npz"))
    views, y = [arrays[key].astype(np.float32) for key in keys], arrays["labels"]
    sizes, splits = [view.shape[1] for view in views], []
    for seed in range(options.size(count)):
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(y))
        present = rng.random((len(y), len(views))) < (rates or 1)
        table, cut = np.where(np.repeat(present, sizes, 1), np.hstack(views)[order], np.nan), round(share * len(y))
        splits.append((table[:cut], y[order][:cut], table[cut:], y[order][cut:]))
    return sizes, splits


def _scores(models, splits):
    run = threaded(
        lambda: [_summary([(truth, model.fit(X, y).predict(test)) for X, y, test, truth in splits]) for model in models]
    )
    return run()


def _ours(sizes):
    plain = {"atoms_per_class": 10, "landmarks": 0, "calibrate": False}
    return [MixedRateClassifier(sizes, random_state=0), MixedRateClassifier(sizes, random_state=0, **plain)]


def all_views(options):
    """Accuracy (macro F1) with every view present, against classifiers on the joined views."""
    rows = []
    for name in SETS:
        sizes, splits = _splits(options, name)
        scaler = StandardScaler if name in ("Digits", "SensIT") else Normalizer
        # Logistic regression does best on word counts as they are.
        logistic = make_pipeline(*[scaler()] * (scaler is StandardScaler), LogisticRegression(max_iter=1000))
        rows.append(
            [name, *_scores([*_ours(sizes), make_pipeline(scaler(), KNeighborsClassifier()), logistic], splits)]
        )
    print_table(["", "MixedRateClassifier", "plain rule", "kNN", "logistic regression"], rows)


def mixed_rates(options):
    """Accuracy (macro F1) when views are dropped at random, against filling them in."""
    rows, strategies = [], ("mean", "median")
    for name, rates in RATES:
        sizes, splits = _splits(options, name, rates)
        plain = FDDLClassifier(10, landmarks=0, calibrate=False, random_state=0)
        filled = [
            make_pipeline(SimpleImputer(strategy=how), StandardScaler(), model)
            for model in (plain, SVC())
            for how in strategies
        ]
        rows.append(
            [f"{name} {'/'.join(f'{100 * rate:.0f}' for rate in rates)}", *_scores(_ours(sizes) + filled, splits)]
        )
    rivals = [f"{how}-filled {model}" for model in ("FDDL", "SVM") for how in strategies]
    print_table(["", "MixedRateClassifier", "plain rule", *rivals], rows)


BENCHMARKS = [fddl, faces, all_views, mixed_rates]
