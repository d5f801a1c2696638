import numpy as np
import pytest
from helpers import KEY, close, labelled

import jaxdict as jd

FDDL = jd.FDDL(3, 3)
(WIDE, Y), (NARROW, _) = labelled(0, 16), labelled(0, 9)
(*TESTS,), TRUTH = (labelled(1, features)[0] for features in (16, 9)), labelled(1)[1]


def learn(multi, views, labels, steps=8):
    return jd.fit(multi, multi.init(KEY, views, labels), views, labels=labels, key=KEY, steps=steps)


def test_each_view_learns_alone_and_samples_use_the_views_they_have():
    multi, views, labels = jd.MultiView(FDDL), (WIDE, NARROW[:25]), (Y, Y[:25])
    state, _ = learn(multi, views, labels)
    starts = multi.init(KEY, views, labels).views
    alone = [
        jd.fit(FDDL, start, X, labels=y, key=KEY, steps=8)[0] for start, X, y in zip(starts, views, labels, strict=True)
    ]
    present = np.array([[True, True], [True, False], [False, True]] * 20)
    holed = [np.where(has[:, None], test, np.nan) for has, test in zip(present.T, TESTS, strict=True)]
    errors = [
        has[:, None] * np.asarray(FDDL.class_errors(view, test))
        for has, view, test in zip(present.T, alone, TESTS, strict=True)
    ]
    close(multi.class_errors(state, holed, present), errors[0] + errors[1], 1e-3)
    close(multi.class_errors(state, holed, present, weights=[1, 3]), errors[0] + 3 * errors[1], 1e-3)
    assert np.mean(multi.predict(state, holed, present) == TRUTH) > 0.9
    present[7] = False
    with pytest.raises(ValueError, match="row 7 has none"):
        multi.predict(state, holed, present)


def test_a_class_absent_from_one_view_is_still_found():
    multi = jd.MultiView(FDDL)
    state, _ = learn(multi, (WIDE, NARROW[Y != 2]), (Y, Y[Y != 2]))
    assert np.mean(multi.predict(state, TESTS)[TRUTH == 2] == 2) >= 0.9
    assert 2 not in multi.predict(state, TESTS, [False, True])


def test_decorrelation_descends_and_lowers_the_correlation():
    views, found = (WIDE, labelled(5)[0]), []
    for weight in (0.0, 1.0):
        state, history = learn(jd.MultiView(FDDL, weight), views, (Y, labelled(5)[1]), steps=30)
        found.append(np.sum(np.corrcoef(*(view.dictionary for view in state.views))[:9, 9:] ** 2))
        assert np.diff(history.loss).max() < 1e-6
    assert found[1] < 0.3 * found[0]
    close(history.decorrelation[-1], found[1] / 18, 0.1)
    with pytest.raises(ValueError, match="one width"):
        learn(jd.MultiView(FDDL, 1.0), (WIDE, NARROW), (Y, Y))
