import numpy as np
import pandas as pd
import pytest
from helpers import close, compilations, labelled, random_mask
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from jaxdict.sklearn import FDDLClassifier, MixedRateClassifier

WINE, GRAPES = load_wine(return_X_y=True, as_frame=True)
NAMES = np.array(["nebbiolo", "barbera", "grignolino"])[GRAPES]
COLUMNS = {"fast": list(WINE.columns[:8]), "slow": list(WINE.columns[8:])}


def halves(X, y=NAMES):
    return train_test_split(X, y, test_size=0.5, random_state=0, stratify=y)


def mixed_rates():
    table = WINE.mask(~random_mask(0, WINE.shape, 0.9))
    table.loc[table.index % 3 == 0, COLUMNS["slow"]] = np.nan
    return table.set_index(pd.date_range("2026-01-01", periods=len(table), freq="min"))


@pytest.mark.slow_in_jax
def test_defaults_do_well_on_raw_data_with_string_labels(path):
    train, test, y, truth = halves(WINE.assign(constant=7.0))
    model = FDDLClassifier(random_state=0).fit(train, y)
    assert model.score(test, truth) > 0.95
    assert roc_auc_score(truth, model.predict_proba(test), multi_class="ovr") > 0.99
    close(model.predict_proba(test.assign(constant=1e9)), model.predict_proba(test), 1e-9)


def test_views_by_size_and_by_name_agree():
    train, test, y, truth = halves(mixed_rates())
    by_size = MixedRateClassifier((8, 5), random_state=0).fit(train.to_numpy(), y)
    by_name = MixedRateClassifier(view_columns=COLUMNS, random_state=0).fit(train.assign(note="x"), y)
    close(by_name.predict_proba(test.iloc[:, ::-1]), by_size.predict_proba(test.to_numpy()), 1e-6)
    assert by_name.score(test, truth) > 0.9

    test.iloc[4] = np.nan
    with pytest.raises(ValueError, match=f"row 4 .index {test.index[4]}. of X has nothing measured"):
        by_name.predict(test)
    with pytest.raises(ValueError, match="add up to the 13 columns"):
        MixedRateClassifier((8, 4)).fit(train, y)


def test_tables_of_nearly_one_size_share_their_compiled_code():
    table = mixed_rates().to_numpy()
    MixedRateClassifier((8, 5)).fit(table[::2], NAMES[::2]).predict(table[:20])
    with compilations() as events:
        MixedRateClassifier((8, 5)).fit(table[3::2], NAMES[3::2]).predict(table[:33])
    assert not events


@pytest.mark.slow
def test_awkward_tables_train_and_predict():
    table, labels = mixed_rates().assign(never=np.nan), NAMES.copy()
    table.loc[labels == "barbera", COLUMNS["slow"]] = np.nan
    table.iloc[0, :13], labels[0] = 0, "corked"
    predicted = MixedRateClassifier((8, 5, 1), random_state=0).fit(table, labels).predict(table)
    assert np.mean(predicted == labels) > 0.95


@pytest.mark.slow
def test_the_plain_rule_masks_scattered_nans():
    X, y = labelled(0, 40, (40, 40))
    train, test, y, truth = halves(np.where(random_mask(1, X.shape), X, np.nan), y)
    model = MixedRateClassifier((25, 15), atoms_per_class=3, landmarks=0, calibrate=False).fit(train, y)
    assert np.ptp(model.view_weights_) == 0 and model.state_.views[0].dictionary.shape == (6, 25)
    assert roc_auc_score(truth, model.decision_function(test)) > 0.97
