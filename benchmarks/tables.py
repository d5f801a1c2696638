"""The estimators on public tables and on a plant's data, and at scale."""

import multiprocessing
import pickle
import warnings

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import jaxdict as jd
from jaxdict.sklearn import FDDLClassifier, MixedRateClassifier

from . import data
from .harness import KEY, print_table, threaded, timed
from .memory import report
from .rivals import rivals

TABLES = "mnist5k", "vehicle", "letter", "satimage", "segment"
PLANT_VIEWS = "fast", "gas", "product"


def _splits(options, name, count=3):
    """Training rows, test rows and their labels, with a quarter held out."""
    arrays = np.load(options.file(f"tables/{name}.npz"))
    X, y = arrays["x"].astype(np.float32), arrays["labels"]
    return [train_test_split(X, y, test_size=0.25, stratify=y, random_state=s) for s in range(options.size(count))]


def _usual_svm(name, svm):
    return svm if name == "mnist5k" else make_pipeline(StandardScaler(), svm)


def _accuracy(model, X, test, y, truth):
    return np.mean(threaded(lambda: model.fit(X, y).predict(test))() == truth)


def tables(options):
    """Accuracy of the default classifier on five public tables, over three splits."""
    rows = []
    for name in TABLES:
        models = {"jaxdict": FDDLClassifier(random_state=0), "SVM": _usual_svm(name, SVC(C=10)), **rivals()}
        models = {title: model for title, model in models.items() if title not in options.skip}
        splits = _splits(options, name)
        rows.append([np.mean([_accuracy(model, *split) for split in splits]) for model in models.values()])
    rows.append(np.mean(rows, 0))
    names = [*TABLES, "mean"]
    print_table(["", *models], ([name, *(f"{v:.3f}" for v in row)] for name, row in zip(names, rows, strict=True)))


def _fit_twice(model, X, y):
    return [timed(threaded(lambda: model.fit(X, y) and None))[0] for _ in range(2)]


def fit_times(options):
    """Seconds to fit each table, the first time in a process and again, beside an SVM that gives probabilities."""
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in TABLES:
            X, _, y, _ = _splits(options, name)[0]
            runs = [pool.apply(_fit_twice, (FDDLClassifier(random_state=0), X, y)) for _ in range(3)]
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                svm = timed(
                    lambda X=X, y=y, name=name: _usual_svm(name, SVC(C=10, probability=True)).fit(X, y) and None
                )[0]
            rows.append([name, *(f"{seconds:.1f}" for seconds in (*np.median(runs, 0), svm))])
    print_table(["", "first fit", "again", "SVM"], rows)


def _calibration_error(probabilities, truth):
    """Between confidence and accuracy, over ten equal bins of confidence."""
    confidence = probabilities.max(1)
    excess = confidence - (probabilities.argmax(1) == truth)
    return np.abs(np.bincount((10 * confidence).clip(max=9).astype(int), excess)).sum() / len(truth)


def tennessee(options):
    """Faults of a simulated chemical plant, from three views at different rates. The test runs are separate ones."""
    arrays = np.load(options.file("tennessee.npz"))
    table, labels, is_test = np.hstack([arrays[view] for view in PLANT_VIEWS]), arrays["labels"], arrays["is_test"]
    X, test, y, truth = table[~is_test], table[is_test], labels[~is_test], labels[is_test]
    sizes = [arrays[view].shape[1] for view in PLANT_VIEWS]

    def row(title, model):
        seconds = timed(threaded(lambda: model.fit(X, y) and None))[0]
        error = f"{_calibration_error(model.predict_proba(test), truth):.3f}" if hasattr(model, "predict_proba") else ""
        return title, f"{np.mean(model.predict(test) == truth):.3f}", error, f"{seconds:.1f}"

    ours = [MixedRateClassifier(sizes, random_state=seed) for seed in range(options.size(5))]
    models = [("jaxdict", model) for model in ours]
    models += [("jaxdict, balanced", MixedRateClassifier(sizes, class_weight="balanced", random_state=0))]
    models += rivals("balanced").items()
    rows = [row(title, model) for title, model in models if title not in options.skip]
    print_table(["", "accuracy", "calibration error", "seconds to fit"], rows)
    if "jaxdict" in options.skip:
        return

    test, truth = test[::4], truth[::4]

    def accuracies(reading):
        broken = (np.where(np.arange(test.shape[1]) == column, np.float32(reading), test) for column in range(sizes[0]))
        scores = [np.mean(ours[0].predict(rows) == truth) for rows in broken]
        return reading, f"{np.mean(scores):.3f}", f"{min(scores):.3f}"

    print()
    print_table(["each fast column in turn reads", "mean accuracy", "least"], map(accuracies, (np.nan, 0, -9999)))


def local_rule(options):
    """Accuracy on mnist5k at unit norm, before and after 10 steps of each form of FDDL."""
    X, test, y, truth = _splits(options, "mnist5k")[0]
    X, test = data.unit(X), data.unit(test)
    rows = []
    for atoms in (20, 90):
        rules = [jd.FDDL(10, atoms, local=local) for local in (False, True)]
        learners = {"global": rules[0], "global, 50 inner steps": jd.FDDL(10, atoms, code_steps=50), "local": rules[1]}
        for title, fddl in learners.items():
            start = fddl.init(KEY, X, y)
            states = start, jd.fit(fddl, start, X, labels=y, key=KEY, steps=10)[0]
            scores = [
                ""
                if fddl.local > rule.local
                else " to ".join(f"{np.mean(rule.predict(s, test) == truth):.3f}" for s in states)
                for rule in rules
            ]
            moved = np.sum(states[0].dictionary * states[1].dictionary, 1).mean()
            rows.append([atoms, title, *scores, f"{moved:.2f}"])
    print_table(["atoms a class", "learned", "by the global rule", "by the local rule", "cosine to the start"], rows)


def _classify_blobs(count, columns, n_classes):
    """Each class is three Gaussian clouds in 12 dimensions, seen through a random map with noise."""
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=count + 20_000)
    hidden = 1.3 * data.gaussian(0, n_classes, 3, 12)[y, rng.integers(3, size=len(y))] + data.gaussian(1, len(y), 12)
    X = data.gaussian(2, len(y), columns)
    X += hidden @ data.gaussian(3, 12, columns)
    model = FDDLClassifier(random_state=0)
    fitting = timed(threaded(lambda: model.fit(X[:count], y[:count]) and None))[0]
    predicting, accuracy = timed(threaded(lambda: model.score(X[count:], y[count:])))
    one_row = np.median([timed(lambda: model.predict(X[-1:]))[0] for _ in range(21)])
    return (
        f"fit {fitting:.0f} s; predict 20,000 rows {predicting:.0f} s, one {1000 * one_row:.0f} ms; "
        f"accuracy {accuracy:.3f}; {len(pickle.dumps(model)) / 1e6:.0f} MB pickled"
    )


def _many_rows(options):
    """100,000 rows, 50 columns, 10 classes"""
    return _classify_blobs(options.size(100_000), 50, 10)


def _many_classes(options):
    """2,000 rows, 20 columns, 200 classes"""
    return _classify_blobs(options.size(2000), 20, 200)


def _many_of_each(options):
    """100,000 rows, 512 columns, 200 classes"""
    return _classify_blobs(options.size(100_000), 512, 200)


def large_tables(options):
    """Time and peak memory of the default classifier, with many rows and many classes."""
    report(options, _many_rows, _many_classes, _many_of_each)


BENCHMARKS = [tables, fit_times, tennessee, local_rule, large_tables]
