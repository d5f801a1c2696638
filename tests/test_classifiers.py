"""The estimators. Most tests share tables of one size, and so their compiled code."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import close, compilations, labelled, normal, random_mask
from sklearn.base import clone
from sklearn.datasets import load_digits, load_wine, make_classification
from sklearn.metrics import log_loss, recall_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

import jaxdict as jd
from jaxdict.sklearn import FDDLClassifier, MixedRateClassifier

pytestmark = pytest.mark.optimised

WINE, GRAPES = load_wine(return_X_y=True, as_frame=True)
NAMES = np.array(["nebbiolo", "barbera", "grignolino"])[GRAPES]
VIEWS = {"fast": ["flow", "valve", "level", "volts", "shake"], "slow": ["assay", "acid"]}


def halves(X, y=NAMES):
    return train_test_split(X, y, test_size=0.5, random_state=0, stratify=y)


def plant(seed, count=300):
    """A leak lowers the flow for a given valve. Fouling shows in the assay, and faintly in the level."""
    noise = normal(seed, 8, count, dtype=float)
    state = np.random.default_rng(seed).choice(["normal", "leak", "fouled"], count, p=[0.5, 0.3, 0.2])
    table = pd.DataFrame(
        {
            "assay": 3 + 0.1 * noise[0] + 0.5 * (state == "fouled"),
            "flow": 200 + 20 * noise[1] + noise[2] - 6 * (state == "leak"),
            "note": "ignored",
            "valve": 50 + 5 * noise[1],
            "level": 70 + noise[3] + 1.5 * (state == "fouled"),
            "volts": 230 + noise[4],
            "shake": noise[5],
            "acid": 7 + 0.2 * noise[6],
        },
        pd.date_range("2026-01-01", periods=count, freq="min"),
    )
    table.loc[np.arange(count) % 3 > 0, VIEWS["slow"]] = np.nan
    return table, state


TABLE, STATE = plant(0)
LIVE, TRUTH = plant(1)


@pytest.fixture(scope="module")
def model():
    return MixedRateClassifier(view_columns=VIEWS, random_state=0).fit(TABLE, STATE)


def test_it_finds_a_small_fault_among_tied_columns_and_says_what_it_chose(model):
    assert model.score(LIVE, TRUTH) > 0.85 and model.score(LIVE[::3], TRUTH[::3]) > 0.95
    probabilities = model.predict_proba(LIVE)
    assert abs(probabilities.max(1).mean() - model.score(LIVE, TRUTH)) < 0.05
    assert model.choices_["fast"]["rule"] == "local" and model.choices_["fast"]["metric"] in ("whitened", "mixed")
    assert model.history_.loss[-1] < model.history_.loss[0]
    assert list(model.feature_names_in_) == list(TABLE.columns) and model.n_features_in_ == 8


@pytest.mark.parametrize("reading", [0, -9999, 1e30, np.inf])
def test_a_dead_sensor_counts_as_missing(model, reading):
    for column in ("volts", "level"):
        missing = model.predict_proba(LIVE.assign(**{column: np.nan}))
        close(model.predict_proba(LIVE.assign(**{column: reading})), missing, 1e-9)
    offline = LIVE.assign(assay=reading, acid=reading)
    close(model.predict_proba(offline), model.predict_proba(LIVE[VIEWS["fast"]]), 1e-9)


@pytest.mark.slow
def test_a_zero_is_a_dead_sensor_unless_the_row_is_like_a_class_that_reads_zero():
    def feed(seed):
        valve, noise = normal(seed, 2, 1000, dtype=float)
        is_lost = np.arange(1000) % 70 == 0
        flow = np.where(is_lost, 0, 3 + 0.5 * valve + 0.02 * noise)
        return np.c_[flow, np.where(is_lost, 8 + 0.1 * noise, valve)], is_lost

    model = FDDLClassifier(random_state=0).fit(*feed(0))
    rows, is_lost = feed(1)
    rows[:, 0] = 0
    assert np.mean(model.predict(rows) == is_lost) > 0.99
    assert model.explain(rows[:3]).wild.tolist() == [[False, False], [True, False], [True, False]]


def test_a_worse_case_of_a_known_fault_is_that_fault(model):
    worse = pd.DataFrame({"flow": 200 - np.arange(6.0, 50, 4), "valve": 50, "level": 70, "volts": 230, "shake": 0})
    assert set(model.predict(worse)) == {"leak"}


def test_a_view_that_lacks_its_telling_column_says_little(model):
    absent, gappy = (model.predict_proba(LIVE[::3].assign(assay=np.nan, acid=acid)) for acid in (np.nan, 7))
    assert np.abs(gappy - absent).max() < 0.15


def test_a_live_row_may_lack_whole_views(model):
    expected = model.predict_proba(LIVE.assign(assay=np.nan, acid=np.nan))
    close(model.predict_proba(LIVE[VIEWS["fast"][::-1]]), expected, 1e-9)
    close(model.predict_proba(LIVE.iloc[1]), expected[1:2], 1e-6)
    close(model.predict_proba(LIVE.assign(assay=pd.NA, acid=None)), expected, 1e-9)
    with pytest.raises(ValueError, match="lacks the column 'assay', but has a new one, 'Assay'"):
        model.predict(LIVE.rename(columns={"assay": "Assay", "acid": "Acid"}))
    with pytest.raises(ValueError, match=r"columns \['flow', 'volts'\] do not hold real numbers"):
        model.predict(LIVE.assign(flow=LIVE.index, volts="high"))
    with pytest.raises(ValueError, match=r"lacks: \['volts'\]; add them as NaN"):
        model.predict(LIVE.drop(columns="volts"))
    with pytest.raises(ValueError, match=f"row 1 .index {LIVE.index[1]}. of X has nothing measured"):
        model.predict(LIVE[VIEWS["slow"]])


def test_an_explanation_adds_up_and_names_the_cause(model):
    rows = LIVE[:90:3].copy()
    rows.loc[rows.index[0], "volts"] = 0
    why = model.explain(rows, against="normal")
    probabilities = pd.DataFrame(model.predict_proba(rows), rows.index, model.classes_)
    own, rival = ([probabilities.at[pair] for pair in labels.items()] for labels in (why.label, why.rival))
    assert why.label.tolist() == model.predict(rows).tolist() and np.all(
        (why.rival == "normal") ^ (why.label == "normal")
    )
    close(why.log_odds, np.log(own) - np.log(rival), 1e-6)
    close(why.prior + why.views.sum(axis=1), why.log_odds, 1e-6)
    for view, names in VIEWS.items():
        close(why.columns[names].sum(axis=1), why.views[view], 1e-6)
    assert set(why.columns[why.label == "fouled"].idxmax(axis=1)) <= {"assay", "level"}
    assert set(why.columns[why.label == "leak"].idxmax(axis=1)) <= {"flow", "valve"}
    assert why.wild.sum().sum() == why.wild.volts.iloc[0] == 1 and why.columns.volts.iloc[0] == 0
    assert not model.explain(LIVE[1:3]).views.slow.any()
    with pytest.raises(ValueError, match="against must be one of"):
        model.explain(rows, against="broken")


def test_a_row_like_no_class_is_novel(model):
    assert np.mean(model.novelty(LIVE) > 1) < 0.05
    for change in ({"flow": LIVE.flow + 15}, {"shake": 12}, {"volts": 0}, {"volts": np.inf}):
        assert np.mean(model.novelty(LIVE.assign(**change)) > 1) > 0.9, change


def test_it_pickles_and_save_says_so(model, tmp_path):
    stored = pickle.dumps(model)
    assert len(stored) < 2e6 and np.array_equal(pickle.loads(stored).predict_proba(LIVE), model.predict_proba(LIVE))
    with pytest.raises(ValueError, match="MixedRateClassifier is an estimator; store it by pickle"):
        jd.save(tmp_path / "model", model)
    assert not list(tmp_path.iterdir())


def test_order_units_copies_and_wild_training_readings_change_nothing(model, capsys):
    """Nor do they compile anything."""
    names = [*VIEWS["fast"], *VIEWS["slow"]]
    counts = np.arange(300) % 4
    holed = TABLE.assign(volts=TABLE.volts.mask(np.arange(300) % 29 == 1))
    weighted = clone(model).fit(holed, STATE, sample_weight=counts)
    copies = np.random.default_rng(0).permutation(np.repeat(np.arange(300), counts))
    with compilations() as events:
        by_size = MixedRateClassifier((5, 2), progress=True, random_state=0)
        by_size.fit(4 * holed.fillna({"volts": -9999})[names].iloc[copies], STATE[copies])
    close(by_size.predict_proba(4 * LIVE[VIEWS["fast"]]), weighted.predict_proba(LIVE[VIEWS["fast"]]), 1e-6)
    assert by_size.choices_[0]["wild_readings"] == holed.volts.isna() @ counts
    assert not events and "100%" in capsys.readouterr().err


def test_weights_move_the_decision(model):
    def recall(model):
        return recall_score(TRUTH, model.predict(LIVE), labels=["fouled"], average=None)[0]

    favoured = clone(model).set_params(class_weight={"fouled": 5}).fit(TABLE, STATE)
    close(favoured.intercept_ - model.intercept_, np.log([5, 1, 1]))
    assert recall(favoured) > recall(model) + 0.1
    assert recall(clone(model).fit(TABLE, STATE, np.where(STATE == "fouled", 5, 1))) > recall(model) + 0.1


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"view_sizes": (8, 4)}, None, "add up to the 13 columns"),
        ({"view_columns": [["hue"], ["smell"]]}, None, r"X lacks: \['smell'\]"),
        ({"class_weight": {"barbera": -1}}, None, "class_weight must be finite, and not negative"),
        ({}, np.ones(5), "one for each of 178 rows"),
        ({}, -np.ones(178), "must not be negative"),
    ],
)
def test_bad_settings_are_named(settings, weights, message):
    with pytest.raises(ValueError, match=message):
        MixedRateClassifier(**settings).fit(WINE, NAMES, weights)


@pytest.mark.slow
def test_defaults_do_well_on_raw_data_with_string_labels(path):
    train, test, y, truth = halves(WINE.assign(constant=7.0))
    model = FDDLClassifier(random_state=0).fit(train, y)
    assert model.score(test, truth) > 0.95
    assert roc_auc_score(truth, model.predict_proba(test), multi_class="ovr") > 0.99
    close(model.predict_proba(test.assign(constant=1e9)), model.predict_proba(test), 1e-9)


@pytest.mark.slow
def test_it_keeps_up_with_an_svm_on_digits():
    train, test, y, truth = halves(*load_digits(return_X_y=True))
    assert (
        FDDLClassifier(random_state=0).fit(train, y).score(test, truth)
        > SVC(C=10).fit(train, y).score(test, truth) - 0.005
    )


@pytest.mark.slow
def test_balanced_classes_get_equal_recall():
    X, y = make_classification(4000, 6, weights=[0.93], class_sep=0.7, flip_y=0, random_state=0)
    train, test, y, truth = halves(X, y)
    plain, balanced = (FDDLClassifier(class_weight=how, random_state=0).fit(train, y) for how in (None, "balanced"))
    assert abs(plain.predict_proba(test)[:, 1].mean() - truth.mean()) < 0.015
    assert log_loss(truth, plain.predict_proba(test)) < log_loss(truth, np.full(len(truth), truth.mean()))
    assert np.ptp(recall_score(truth, balanced.predict(test), average=None)) < 0.15


@pytest.mark.slow
def test_many_classes():
    y = np.arange(2400) % 200
    X = 2 * normal(0, 200, 20)[y] + normal(1, 2400, 20)
    model = FDDLClassifier(random_state=0).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > 0.98 and len(pickle.dumps(model)) < 2e7


@pytest.mark.slow
def test_few_rows_of_flags_get_both_rules_and_an_explanation():
    X, y = labelled(0, 80)
    X = np.float32(X > 0.1)
    model = FDDLClassifier(random_state=0).fit(X[:45], y[:45])
    why = model.explain(X[45:])
    assert model.choices_[0]["rule"] == "both" and np.mean(why.label == y[45:]) > 0.9
    close(why.prior + why.columns.sum(1), why.log_odds, 1e-6)


@pytest.mark.slow
def test_awkward_tables_train_and_predict():
    table = WINE.mask(~random_mask(0, WINE.shape, 0.9)).assign(never=np.nan)
    labels = NAMES.copy()
    table.iloc[(np.arange(178) % 3 == 0) | (labels == "barbera"), 8:13] = np.nan
    table.iloc[0, :13], labels[0] = 0, "corked"
    model = MixedRateClassifier((8, 5, 1), random_state=0).fit(table, labels)
    assert np.mean(model.predict(table) == labels) > 0.95
    assert np.isfinite(model.explain(table[:9]).columns).all().all() and np.isfinite(model.novelty(table)).all()
    with pytest.raises(ValueError, match="only views that no training row had"):
        model.predict(table[["never"]].fillna(1))


@pytest.mark.slow
def test_the_plain_rule_is_one_setting_away():
    X, y = labelled(0, 40, (40, 40))
    train, test, y, truth = halves(np.where(random_mask(1, X.shape), X, np.nan), y)
    model, same = (
        MixedRateClassifier((25, 15), atoms_per_class=3, random_state=0, **settings).fit(train, y)
        for settings in ({"plain": True}, {"landmarks": 0, "calibrate": False})
    )
    assert np.ptp(model.view_weights_) == 0 and model.state_.views[0].dictionary.shape == (6, 25)
    assert model.choices_[0]["rule"] == "global" and not (model.centroid_weights_.any() or model.intercept_.any())
    assert roc_auc_score(truth, model.decision_function(test)) > 0.97
    assert np.array_equal(model.decision_function(test), same.decision_function(test))
