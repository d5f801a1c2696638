"""Convolutional codes, against the written-out matrix, the optimality conditions and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.signal
from helpers import close, compilations, convolved, normal, planted_events, random_mask, slow, unit_filters
from jax.test_util import check_grads
from references import convolution_matrix
from sklearn.linear_model import ElasticNet

import jaxdict as jd

# The shapes of the dictionary and of one signal.
LAYOUTS = {
    "waveform": ((3, 7), (60,)),
    "channels-first": ((3, 2, 5), (2, 30)),
    "channels-last": ((3, 5, 2), (30, 2)),
    "picture": ((2, 3, 4), (9, 11)),
    "colour": ((2, 3, 3, 3), (7, 8, 3)),
    "volume": ((2, 2, 3, 2), (5, 6, 4)),
    "one-position": ((4, 6), (6,)),
}
IN_EACH_LAYOUT = [(name, "native") for name in LAYOUTS]
IN_EACH_LAYOUT += [(name, "jax") if name == "colour" else slow(name, "jax") for name in LAYOUTS]
D = unit_filters(0, 3, 12)
X = np.stack([planted_events(seed, D, (150,), 4, signed=True)[1] for seed in range(4)])
CODERS = {"lasso": lambda scale=1.0: jd.Lasso(0.1 * scale), "pursuit": lambda scale=1.0: jd.MatchingPursuit(12)}
ON_PATHS = [("lasso", "native"), ("lasso", "jax"), ("pursuit", "jax")]
for_each_coder = pytest.mark.parametrize(("make", "path"), ON_PATHS, indirect=True)


@pytest.fixture
def make(request):
    return CODERS[request.param]


def dense(coder, D, X, mask=None):
    return np.asarray(jd.conv.encode(coder, D, X, mask))


def relative_gap(D, x, z, l1, positive=False, mask=True):
    """In float64."""
    x = np.where(mask, x, 0).astype(np.result_type(x, float))
    residual = (x - convolved(D, z)) * mask
    correlations = np.stack([scipy.signal.correlate(residual, atom.astype(x.dtype), "valid") for atom in D])
    dual = residual * min(1, l1 / (correlations.max() if positive else np.abs(correlations).max()))
    objective = np.vdot(residual, residual).real / 2 + l1 * np.abs(z).sum(dtype=float)
    return 1 - (np.vdot(dual, x).real - np.vdot(dual, dual).real / 2) / objective


@pytest.mark.parametrize(("layout", "path"), IN_EACH_LAYOUT, indirect=["path"])
def test_lasso_matches_the_reference_on_the_written_out_matrix(layout, path):
    shape, size = LAYOUTS[layout]
    D = normal(1, *shape)
    x = normal(2, *size)
    mask = random_mask(3, size, 0.85)
    weights = np.float32([1, 2, 0.5, 1][: len(D)])
    codes = jd.conv.encode(jd.Lasso(0.8 * weights, l2=0.1), D, np.where(mask, x, np.nan), mask)
    assert codes.status == jd.Status.OK and codes.dense().shape == (len(D), *(np.subtract(size, shape[1:]) + 1))

    matrix = convolution_matrix(D, size)
    each = np.repeat(weights, len(matrix) // len(D))
    ridge = np.hstack([matrix[:, mask.ravel()], 0.1**0.5 * np.eye(len(matrix))]) / each[:, None]
    target = np.concatenate([x[mask], np.zeros(len(matrix))])
    peer = ElasticNet(0.8 / len(target), l1_ratio=1, fit_intercept=False, tol=1e-12, max_iter=100_000)
    expected = peer.fit(ridge.T, target).coef_ / each
    close(np.ravel(codes), expected, 2e-3)
    close(np.ravel(codes.decode(D)), expected @ matrix, 2e-3)


@pytest.mark.parametrize("layout", ["waveform", slow("channels-last"), "colour", slow("volume")])
@pytest.mark.parametrize("masked", [False, slow(True)])
def test_matching_pursuit_takes_the_steps_of_the_written_out_matrix(layout, masked):
    shape, size = LAYOUTS[layout]
    D, x = normal(1, *shape), normal(2, *size)
    mask = random_mask(3, size, 0.85) if masked else np.ones(size, bool)
    matrix = convolution_matrix(D, size) * mask.ravel()
    norms = np.linalg.norm(matrix, axis=1)
    expected = np.zeros(len(matrix))
    for _ in range(15):
        correlations = matrix @ (x.ravel() - expected @ matrix) / norms
        best = (correlations if masked else np.abs(correlations)).argmax()
        expected[best] += correlations[best] / norms[best]
    close(dense(jd.MatchingPursuit(15, positive=masked), D, x, mask if masked else None).ravel(), expected, 1e-3)


def test_matching_pursuit_stops_at_an_exact_fit_of_a_long_signal():
    Z = np.zeros((3, 5000 - 11))
    Z[[0, 1, 2], [0, 2560, -1]] = [2, -1, 3]
    codes = jd.conv.encode(jd.MatchingPursuit(12), D, convolved(D, Z))
    close(codes, Z)
    assert codes.nonzeros() == 3


def smooth_atoms(*support):
    """Their neighbouring shifts are nearly parallel."""
    squares = sum((axis - axis.mean()) ** 2 for axis in np.indices(support))
    atoms = np.stack([np.exp(-squares / (share * min(support)) ** 2) for share in (0.15, 0.25)])
    return (atoms / np.sqrt((atoms**2).sum(tuple(range(1, atoms.ndim)), keepdims=True))).astype(np.float32)


# Each spans several of the kernel's tiles, and several blocks of the FFT.
LARGE = {
    "waveform": (unit_filters(1, 4, 40), (9000,), 60),
    "smooth": (smooth_atoms(64), (9000,), 60),
    "blobs": (smooth_atoms(9, 9), (150, 170), 60),
    "picture": (unit_filters(2, 5, 5, 6), (150, 170), 400),
    "volume": (unit_filters(3, 2, 3, 3, 3), (24, 22, 80), 200),
    "many-channels": (unit_filters(4, 3, 24, 48), (24, 6000), 40),
    "long-atoms": (unit_filters(5, 2, 1100), (12000,), 10),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("case", "path"), [(name, "native") for name in LARGE] + [slow(name, "jax") for name in LARGE], indirect=["path"]
)
@pytest.mark.optimised
def test_the_optimum_is_reached_across_tiles(case, masked, path):
    D, size, count = LARGE[case]
    x = planted_events(6, D, size, count)[1]
    mask = np.ones(size, bool)
    mask[..., : size[-1] // 3] = random_mask(7, mask[..., : size[-1] // 3].shape) if masked else True
    codes = jd.conv.encode(jd.Lasso(0.1, positive=masked), D, np.where(mask, x, np.nan), mask if masked else None)
    assert codes.status == jd.Status.OK and (not masked or codes.values.min() == 0)
    assert abs(relative_gap(D, x, np.asarray(codes), 0.1, masked, mask)) < 1e-4


def test_the_tolerance_bounds_the_gap_and_too_few_steps_are_reported(path):
    D = smooth_atoms(64)
    x = planted_events(6, D, (700,), 6)[1]
    codes = jd.conv.encode(jd.Lasso(0.05, tolerance=0.01), D, x)
    assert codes.status == jd.Status.OK and relative_gap(D, x, np.asarray(codes), 0.05) < 0.01
    if path == "native":
        codes = jd.conv.encode(jd.Lasso(0.05, max_steps=2), D, x)
        assert codes.status == jd.Status.NOT_CONVERGED and np.linalg.norm(x - codes.decode(D)) < np.linalg.norm(x)


@pytest.mark.slow_in_jax
def test_hard_inputs_with_no_penalty_a_tiny_one_or_a_huge_event(path):
    D, x = np.abs(unit_filters(1, 2, 6)), normal(2, 50)
    codes = jd.conv.encode(jd.Lasso(0, positive=True), D, x)
    least = scipy.optimize.nnls(convolution_matrix(D, x.shape).T, x)[1]
    assert codes.status == jd.Status.OK and np.linalg.norm(x - codes.decode(D)) < 1.0001 * least

    codes = jd.conv.encode(jd.Lasso(1e-3), D, 2e4 * x)
    assert np.linalg.norm(x - codes.decode(D) / 2e4) < 1e-3 * np.linalg.norm(x)

    D = unit_filters(3, 2, 6)
    quiet = np.concatenate([planted_events(4, D, (50,), 2)[1], np.zeros(14, np.float32)])
    loud = quiet + np.concatenate([np.zeros(58, np.float32), 1000 * D[0]])
    close(dense(jd.Lasso(0.1), D, loud)[:, :45], dense(jd.Lasso(0.1), D, quiet)[:, :45], 2e-2)


@pytest.mark.slow
def test_complex_codes_are_optimal():
    D = unit_filters(1, 2, 8, dtype=np.complex64)
    x = planted_events(2, D, (300,), 6)[1] * np.complex64(0.6 + 0.8j)
    codes = jd.conv.encode(jd.Lasso(0.1), D, x)
    assert codes.status == jd.Status.OK and relative_gap(D, x, np.asarray(codes), 0.1) < 1e-4
    assert np.linalg.norm(x - jd.conv.encode(jd.MatchingPursuit(20), D, x).decode(D)) < 0.15 * np.linalg.norm(x)


@for_each_coder
def test_a_bad_signal_dictionary_or_setting_is_reported(make, path):
    damaged = X.copy()
    damaged[0], damaged[1, 3], damaged[2, 0] = 0, np.nan, -np.inf
    codes = jd.conv.encode(make(), D, damaged)
    assert codes.status.tolist() == [jd.Status.OK, jd.Status.NON_FINITE, jd.Status.NON_FINITE, jd.Status.OK]
    assert not np.any(codes[:3].values)
    close(codes[3], dense(make(), D, X)[3], 1e-3)
    assert np.all(jd.conv.encode(make(), D * np.float32([[1], [np.nan], [1]]), X).status == jd.Status.NON_FINITE)
    if jax.tree.leaves(make()):
        codes = jd.conv.encode(jax.tree.map(lambda leaf: -leaf, make()), D, X)
        assert np.all(codes.status == jd.Status.INVALID_SETTING) and not np.any(codes.values)


@for_each_coder
def test_units_and_zero_or_duplicate_atoms_are_harmless(make, path):
    expected = dense(make(), D, X)
    for scale in (1e-25, 1e25):
        close(dense(make(scale), D, X * np.float32(scale)) / scale, expected, 1e-3)
    close(dense(make(1e3), D * np.float32(1e3), X) * 1e3, expected, 1e-3)
    sick = np.stack([0 * D[0], D[1], -D[1]])
    codes = jd.conv.encode(make(), sick, X)
    assert np.all(codes.status == jd.Status.OK) and codes.usage()[0] == 0
    assert np.linalg.norm(X - codes.decode(sick)) < np.linalg.norm(X)


@for_each_coder
def test_new_values_lengths_and_counts_do_not_recompile(make, path):
    jd.conv.encode(make(), D, X).decode(D)
    with compilations() as events:
        for count, length in [(3, 149), (4, 145), (2, 146)]:
            codes = jd.conv.encode(make(length / 100), 2 * D, X[:count, :length])
            assert codes.decode(D).shape == (count, length) and len(codes[1:].events())
    assert not events


@pytest.mark.parametrize(
    ("make", "path"), [("lasso", "native"), slow("lasso", "jax"), slow("pursuit", "jax")], indirect=True
)
def test_vmap_over_dictionaries_and_penalties_equals_a_loop(make, path):
    dictionaries, scales = np.stack([D, unit_filters(1, 3, 12)]), np.float32([0.5, 1.5])

    def code(D, scale):
        return jd.conv.encode(make(scale), D, X).dense()

    batched = jax.jit(jax.vmap(jax.vmap(code, (None, 0)), (0, None)))(dictionaries, scales)
    close(batched, [[code(D, scale) for scale in scales] for D in dictionaries], 2e-3)


def test_leading_axes_and_a_penalty_for_each_signal():
    l1 = np.float32([0.1, 0.2, 0.3, 0.4]).reshape(2, 2, 1)
    codes = jd.conv.encode(jd.Lasso(l1), D, X.reshape(2, 2, -1))
    assert codes.status.shape == codes.nonzeros().shape == (2, 2) and codes.decode(D).shape == (2, 2, 150)
    close(codes[1, 0], dense(jd.Lasso(0.3), D, X)[2], 1e-3)
    empty = jd.conv.encode(jd.Lasso(0.1), D, X[:0])
    assert empty.decode(D).shape == (0, 150) and not len(empty.events())


@pytest.mark.parametrize(
    ("coder", "path"),
    [("lasso", "native"), slow("lasso", "jax"), slow("positive", "native"), slow("pursuit", "jax")],
    indirect=["path"],
)
def test_gradients_match_finite_differences(coder, path, x64):
    D, x, mask = 2 * normal(1, 2, 2, 5, dtype=float), normal(2, 2, 2, 30, dtype=float), random_mask(3, (2, 2, 30), 0.9)
    makers = {
        "lasso": lambda l1, l2: jd.Lasso(l1, l2, tolerance=1e-12),
        "positive": lambda l1, l2: jd.Lasso(l1, positive=True, tolerance=1e-12),
        "pursuit": lambda l1, l2: jd.MatchingPursuit(6),
    }

    @jax.jit
    def restored(D, x, l1, l2):
        return jd.conv.encode(makers[coder](l1, l2), D, jnp.where(mask, x, jnp.nan), mask).decode(D)

    check_grads(restored, (D, x, np.array([4.0, 5.0]), np.array(0.5)), 1, ["rev"], eps=1e-6, atol=1e-5, rtol=1e-5)


def test_max_l1_is_where_the_code_becomes_zero():
    D = np.float32([[1], [3], [0]]) * unit_filters(0, 3, 12)
    damaged = X.copy()
    damaged[0, 7] = np.nan
    correlations = np.array([[np.correlate(x, atom) for atom in D] for x in X[1:]])
    largest = jd.conv.max_l1(D, damaged)
    close(largest, np.abs(correlations).max())
    close(jd.conv.max_l1(-D, damaged, positive=True), -correlations.min())
    assert not dense(jd.Lasso(1.001 * largest), D, damaged).any() and dense(jd.Lasso(0.999 * largest), D, damaged).any()


def test_events_merge_runs_of_one_atom_and_sign():
    values = np.zeros((2, 2, 1, 30), np.float32)
    values[0, 0, 0, [4, 5, 6, 9]] = [1, 3, -2, 1]
    values[0, 1, 0, 5], values[1, 0, 0, 6] = 7, 8
    codes = jd.conv.Codes(jnp.asarray(values), np.zeros(2, int))
    assert codes.events().tolist() == [(0, 0, 5, 4), (0, 1, 5, 7), (0, 0, 6, -2), (0, 0, 9, 1), (1, 0, 6, 8)]
    assert pd.DataFrame(codes.events(within=4)).amplitude.tolist() == [7, 5, -2, 8]
    assert len(codes.events(within=0)) == 6

    picture = np.zeros((1, 9, 9), np.float32)
    picture[0, [2, 3, 8], [2, 3, 0]] = [1, 4, 2]
    events = jd.conv.Codes(jnp.asarray(picture), np.int32(0)).events()
    assert events.position.tolist() == [[3, 3], [8, 0]] and events.amplitude.tolist() == [5, 2]


def test_fill_values_do_not_reach_the_baseline_or_the_penalty():
    x = np.round(1000 + 500 * X)
    filled = x.copy()
    filled[0, 20:30], filled[1, 70] = -9999, 1e20
    mask = filled == x
    found = jd.conv.baseline(filled, 12)
    close(filled - found, np.where(mask, x - jd.conv.baseline(x, 12, mask), 0))
    close(jd.conv.max_l1(D, filled), jd.conv.max_l1(D, x, mask))
    close(jd.conv.max_l1(D, [filled[0], filled[1, :100], *filled[2:]]), jd.conv.max_l1(D, x, mask), 0.2)

    pulses = np.tile(np.float32([0, 0, 1, 9, 1, 0]), (4, 25))  # Noiseless, so their peaks repeat too.
    close(jd.conv.max_l1(D, pulses), np.abs([np.correlate(pulses[0], atom) for atom in D]).max())


def test_baseline_is_the_weighted_mean_of_the_observed_entries():
    x, mask = normal(0, 300, 2) + np.float32([1000, -5]), random_mask(1, (300, 1))
    mask[100:200] = False
    found = np.asarray(jd.conv.baseline(np.where(mask, x, np.nan), (8, 2), mask))
    for time in (0, 50, 299):
        weights = np.convolve(np.arange(300) == time, np.hanning(17), "same") * mask[:, 0]
        assert np.allclose(found[time], np.average(x, 0, weights), atol=2e-3)
    assert np.allclose(found[150], x[mask[:, 0]].mean(0), atol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.conv.encode(jd.Lasso(0.1), D, X[0, :11]), r"\(12,\) is longer than a signal of shape \(11,\)"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), D[:, None], X[0]), "at least the 2 axes of an atom"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), D[:, None], X.T), "same axes in the same order"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), np.ones((1,) * 5), np.ones((2,) * 4)), "at most 3 axes"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), D[0], X), r"\(atoms, \*support\)"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), D, X, np.ones(149, bool)), "mask must have shape"),
        (lambda: jd.conv.encode(jd.Lasso([1, 2]), D, X), "each of 3 atoms"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), D, [X[0], X[1, :99]]), "different sizes"),
        (lambda: jd.conv.baseline(X.T, (12, 4), np.ones(150, bool)), r"mask\[..., None\]"),
        (lambda: jd.conv.encode(jd.OMP(3), D, X), "jd.Lasso or a jd.MatchingPursuit"),
        (lambda: jd.conv.encode(jd.Lasso(0.1, positive=True), D, 1j * X), "needs real"),
        (lambda: jd.conv.encode(jd.Lasso(0.1), D, X).decode(D[:2]), "the 3 atoms of these codes"),
        (lambda: jd.conv.max_l1(D, X * np.nan), "every signal of X holds NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_request_too_large_for_memory_is_refused_at_once():
    endless = np.broadcast_to(np.float32(0), 10**11)
    for call in (jd.conv.max_l1, lambda D, x: jd.conv.encode(jd.Lasso(0.1), D, x)):
        with pytest.raises(jd.TooLargeError, match="shorter pieces"):
            call(D, endless)
    learner = jd.conv.Alternating(jd.Lasso(0.1))
    with pytest.raises(jd.TooLargeError, match="shorter pieces"):
        learner.step(learner.init(D), endless, key=jax.random.key(0))
