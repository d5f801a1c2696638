"""Data as users hold them give the result of plain arrays, or an error that says what to pass."""

import chex
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, close, labelled, planted, random_mask
from scipy import sparse

import jaxdict as jd
from jaxdict.sklearn import DictionaryLearning, FDDLClassifier

D, _, X = planted(0, n=128)
MASK, NAMES = random_mask(0, X.shape, 0.9), [f"x{i}" for i in range(16)]
LEARNER = jd.Alternating(jd.OMP(3), jd.BlockDescent())
START = LEARNER.init(planted(1)[0])


def stream(batches, **options):
    return jd.fit_stream(LEARNER, START, batches, key=KEY, **options)


def frame(array):
    return pd.DataFrame(array, columns=NAMES)


def dense(*arguments):
    return np.asarray(jd.encode(jd.OMP(3), *arguments).dense())


@pytest.mark.parametrize(
    "mask",
    [MASK, jnp.asarray(MASK), MASK.astype(np.uint8), MASK.astype(float), MASK.tolist(), frame(MASK)[NAMES[::-1]]],
)
def test_a_pair_may_be_a_list(mask):
    chex.assert_trees_all_equal(stream([[frame(X), mask]]), stream([(X, MASK)]))


def test_a_list_of_two_that_is_no_pair_is_signals():
    chex.assert_trees_all_equal(stream([[X[:64], X[64:]], [X[0], X[1]]]), stream([X, X[:2]]))
    with pytest.raises(ValueError, match="may be signals and their mask"):
        stream([[MASK * 1.0, MASK * 1.0]])
    with pytest.raises(ValueError, match="mask must"):
        stream([[X, np.arange(128)]])


@pytest.mark.parametrize(
    "call",
    [
        lambda pair: stream(pair),
        lambda pair: stream([X], validation=pair),
        lambda pair: jd.fit(LEARNER, START, pair, key=KEY, steps=1),
        lambda pair: LEARNER.step(START, list(pair), key=KEY),
        lambda pair: dense(D, pair),
    ],
)
def test_a_pair_is_never_stacked_into_signals(call):
    with pytest.raises(ValueError, match="pair"):
        call((X, MASK))


def test_frames_are_read_by_name():
    shuffled = frame(X)[NAMES[::-1]]
    chex.assert_trees_all_equal(stream([frame(X), shuffled]), stream([X, X]))
    assert np.array_equal(dense(frame(D), shuffled, frame(MASK)), dense(D, X, MASK))
    chex.assert_trees_all_equal(stream([frame(X), (shuffled, MASK[:, ::-1])]), stream([X, (X, MASK)]))
    assert np.array_equal(dense(frame(D), shuffled.iloc[0], MASK[0, ::-1]), dense(D, X[0], MASK[0]))
    assert jd.metrics.relative_error(frame(X), shuffled) == 0
    with pytest.raises(ValueError, match="batch 1 must have the columns"):
        stream([frame(X), frame(X).rename(columns={"x3": "other"})])


def test_a_mask_with_its_rows_in_another_order_is_refused():
    with pytest.raises(ValueError, match="row labels of its signals in another order"):
        dense(D, frame(X), frame(MASK).iloc[::-1])


def test_validation_frames_are_read_by_name():
    for learn in (
        lambda X, **options: stream([X], **options),
        lambda X, **options: jd.fit(LEARNER, START, X, key=KEY, steps=1, **options),
    ):
        chex.assert_trees_all_equal(learn(frame(X), validation=frame(X)[NAMES[::-1]]), learn(X, validation=X))


def test_nullable_and_boolean_columns():
    table = frame(X).astype({"x0": "Float32"}).assign(x1=X[:, 1] > 0, x2=pd.array(np.arange(128), "Int64"))
    table.loc[5, "x0"] = pd.NA
    plain = np.column_stack([X[:, 0], X[:, 1] > 0, np.arange(128), X[:, 3:]]).astype(np.float32)
    plain[5, 0] = np.nan
    assert np.array_equal(dense(D, table), dense(D, plain))
    assert np.array_equal(dense(D, X, frame(MASK).astype("boolean")), dense(D, X, MASK))
    with pytest.raises(ValueError, match=r"columns \['x4'\] are not of a numeric type"):
        dense(D, table.assign(x4="text"))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix])
def test_sparse_matrices(kind):
    assert np.array_equal(dense(kind(D), kind(X * MASK)), dense(D, X * MASK))
    chex.assert_trees_all_equal(stream(kind(X * MASK), batch_size=64), stream(X * MASK, batch_size=64))
    with pytest.raises(jd.TooLargeError, match="fit_stream"):
        dense(D, sparse.coo_array((10**9, 10**4)))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda rows: rows, list], ids=["array", "list of rows"])
def test_estimators_take_masked_entries_for_missing(wrap):
    signals, labels = labelled(0)
    seen = random_mask(1, signals.shape, 0.9)
    hidden, holed = (
        wrap(np.ma.masked_equal(np.where(seen, signals, np.float32(-9999)), -9999)),
        np.where(seen, signals, np.nan),
    )
    learn = DictionaryLearning(6, max_iter=3, random_state=0).fit_transform
    assert np.array_equal(learn(hidden), learn(holed))
    model = FDDLClassifier(2, max_iter=1, calibrate=False, random_state=0)
    assert np.array_equal(
        model.fit(hidden, labels).predict_proba(hidden), model.fit(holed, labels).predict_proba(holed)
    )
    with pytest.raises(ValueError, match="masked array"):
        dense(D, hidden)


def test_codes_convert_to_their_dense_matrix():
    codes = jd.encode(jd.OMP(3), D, X)
    assert np.array_equal(np.asarray(codes), codes.dense()) and np.asarray(codes, float).dtype == float
    close(np.array(codes) @ D, codes.decode(D))


@pytest.mark.parametrize("convert", [np.array, jnp.array, list])
def test_shapes_and_strides_may_be_arrays(convert):
    patches = jd.patches.extract(X, convert([8, 8]), stride=convert([2, 2]))
    assert np.array_equal(patches, jd.patches.extract(X, (8, 8), stride=2))
    assert np.array_equal(jd.patches.assemble(patches, convert(X.shape), stride=convert([2, 2])), X)
