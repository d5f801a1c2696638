import numpy as np
import pytest
from helpers import close, planted, random_mask
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxdict as jd
from jaxdict.sklearn import DictionaryLearning, FDDLClassifier, MixedRateClassifier

TRUTH, _, X = planted(0, n=400, atoms=12, features=10, sparsity=2, noise=0.02)


@pytest.mark.slow
@parametrize_with_checks(
    [
        DictionaryLearning(3, max_iter=5),
        FDDLClassifier(3, max_iter=2),
        MixedRateClassifier(atoms_per_class=3, max_iter=2),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow_in_jax
def test_transform_uses_the_coder_that_fit_did(path):
    model = DictionaryLearning(12, alpha=0.1, max_iter=60, dict_init=TRUTH + 0.15).fit(X)
    codes = model.transform(X)
    close(codes, jd.encode(jd.Lasso(0.1), model.components_, X).dense())
    close(model.score(X), 1 - np.sum((X - model.inverse_transform(codes)) ** 2) / np.sum(X**2))
    assert jd.metrics.atoms_recovered(TRUTH, model.components_) == 12


@pytest.mark.slow_in_jax
def test_partial_fit_goes_on_and_nan_is_missing(path):
    model = DictionaryLearning(coder=jd.OMP(2), dict_init=TRUTH + 0.15, batch_size=100)
    holed = np.where(random_mask(0, X.shape, 0.9), X, np.nan)
    for _ in range(6):
        model.partial_fit(holed)
    assert model.n_iter_ == 24 and jd.metrics.atoms_recovered(TRUTH, model.components_) == 12


@pytest.mark.slow
def test_in_a_pipeline_under_grid_search():
    images, digits = load_digits(return_X_y=True)
    pipeline = make_pipeline(DictionaryLearning(40, max_iter=20, random_state=0), RidgeClassifier())
    search = GridSearchCV(pipeline, {"dictionarylearning__alpha": [10.0, 1e4]}, cv=2).fit(images[:600], digits[:600])
    assert search.best_params_ == {"dictionarylearning__alpha": 10.0} and search.best_score_ > 0.8


def test_two_coders_are_refused():
    with pytest.raises(ValueError, match="at most one"):
        DictionaryLearning(alpha=1, n_nonzero_coefs=2).fit(X)
