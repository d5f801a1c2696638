"""FDDL on faces, and the two experiments of Yang et al. (2019)."""

import functools
from unittest import mock

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxdict as jd
from jaxdict.sklearn import FDDLClassifier, MixedRateClassifier

from . import data
from .harness import KEY, Contender, ours, print_table, race, threaded
from .rivals import rivals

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
    splits = [_face_split(options, seed) for seed in range(options.size(10))]
    src = jd.SRC(38)
    rules = {"FDDL": lambda X, y, test: FACES.predict(_learn_faces(X, y), test)}
    rules["SRC"] = lambda X, y, test: src.predict(src.init(X, y), test)
    rules = {name: rule for name, rule in rules.items() if name not in options.skip}
    scores = {
        name: _summary([(truth, rule(X, y, test)) for X, y, test, truth in splits]) for name, rule in rules.items()
    }
    scores |= _scores(options, {"jaxdict": FDDLClassifier(random_state=0), **rivals()}, splits)
    print_table(["", "YaleB"], scores.items())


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


def _scores(options, models, splits):
    def score(model):
        return _summary([(truth, model.fit(X, y).predict(test)) for X, y, test, truth in splits])

    return {name: threaded(score)(model) for name, model in models.items() if name not in options.skip}


def _compare(options, cases, others):
    """Ours and the rivals, which see the views joined. `others(name)` gives some more."""
    rows = {}
    for title, (name, rates) in cases.items():
        sizes, splits = _splits(options, name, rates)
        models = {
            "jaxdict": MixedRateClassifier(sizes, random_state=0),
            "plain": MixedRateClassifier(sizes, atoms_per_class=10, plain=True, random_state=0),
        }
        rows[title] = _scores(options, models | rivals() | others(name), splits)
    print_table(["", *rows[title]], ([title, *scores.values()] for title, scores in rows.items()))


def all_views(options):
    """Accuracy (macro F1) with every view present."""

    def logistic(name):
        scalers = [StandardScaler()] if name in ("Digits", "SensIT") else []  # It does best on word counts as they are.
        return {"logistic": make_pipeline(*scalers, LogisticRegression(max_iter=1000))}

    _compare(options, {name: (name, None) for name in SETS}, logistic)


def mixed_rates(options):
    """Accuracy (macro F1) when views are dropped at random, against filling them in."""
    cases = {f"{name} {'/'.join(f'{100 * rate:.0f}' for rate in rates)}": (name, rates) for name, rates in RATES}
    filled = make_pipeline(SimpleImputer(), FDDLClassifier(10, plain=True, random_state=0))
    _compare(options, cases, lambda name: {"filled plain": filled})


BENCHMARKS = [fddl, faces, all_views, mixed_rates]
