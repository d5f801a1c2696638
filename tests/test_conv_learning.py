"""Convolutional learning finds planted waveforms, and keeps the promises of every learner."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, close, compilations, normal, planted_events, shifted_cosines, slow, unit, unit_filters
from references import convolution_matrix

import jaxdict as jd
from jaxdict.conv.statistics import statistics
from jaxdict.conv.update import Hessian

TRUTH = unit_filters(0, 3, 12)
X = np.stack([planted_events(seed, TRUTH, (500,), 5)[1] for seed in range(8)])
CENTRED = np.pad(TRUTH, ((0, 0), (4, 4)))
START = unit(CENTRED + 0.15 * normal(1, 3, 20))
LASSO = jd.Lasso(0.2, positive=True)
LEARNER = jd.conv.Alternating(LASSO)


def learn(X=X, start=START, learner=LEARNER, steps=20, **options):
    return jd.fit(learner, learner.init(start), X, key=KEY, steps=steps, **options)


def stream(batches, start=START, **options):
    return jd.fit_stream(LEARNER, LEARNER.init(start), batches, key=KEY, **options)


def assert_found(state, truth=TRUTH, least=0.99):
    close(
        np.linalg.norm(np.reshape(state.dictionary, (len(state.dictionary), -1)), axis=1),
        np.ones(len(state.dictionary)),
    )
    assert shifted_cosines(truth, state.dictionary).min() > least


@pytest.mark.slow_in_jax
def test_finds_the_planted_waveforms_and_reports_the_objective(path):
    start = jd.conv.sample_dictionary(KEY, X, 3, 20)
    state, history = learn(start=start)
    assert_found(state)
    codes = jd.conv.encode(LASSO, start, X)
    residuals = X - codes.decode(start)
    close(history.loss[0], (np.sum(residuals**2) / 2 + 0.2 * np.sum(codes.values)) / len(X), 2e-3)
    close(history.error[0], np.linalg.norm(residuals) / np.linalg.norm(X), 5e-2)
    assert history.loss[-1] < history.loss[0]


@pytest.mark.parametrize(("shape", "size"), [slow((2, 1, 5), (1, 700)), ((2, 2, 3, 4), (2, 9, 11))])
def test_statistics_are_those_of_the_written_out_problem(shape, size, path):
    """With them, the atoms' gradient and Hessian."""
    support = shape[2:]
    positions = np.subtract(size[1:], support) + 1
    values = normal(0, 2, 2, *positions) * (normal(1, 2, 2, *positions) > 1)
    residuals, move = normal(2, 2, *size), normal(3, *shape)
    basis = np.eye(move.size).reshape(-1, *shape)
    design = np.stack([(values.reshape(2, -1) @ convolution_matrix(atoms, size)).ravel() for atoms in basis])
    found = jax.jit(statistics, static_argnums=2)(values, residuals, support)
    inside = tuple(slice(width // 4, width // 4 + width) for width in support)
    close(np.asarray(found.products)[..., *inside].ravel(), design @ residuals.ravel())
    close(np.ravel(jax.jit(lambda gram: Hessian(gram)(move))(found.gram)), design @ (move.ravel() @ design))
    assert found.uses.tolist() == np.count_nonzero(values.swapaxes(0, 1).reshape(2, -1), axis=1).tolist()


def test_dead_atoms_and_shifted_duplicates_are_replaced():
    start = np.stack([CENTRED[0], np.roll(CENTRED[0], 3), np.full(20, 1e-3) * (-1) ** np.arange(20)])
    state, history = learn(start=start)
    assert history.replaced[0] >= 1
    assert_found(state)


def test_atoms_that_are_cut_off_move_to_the_centre():
    state, history = learn(start=np.pad(TRUTH, ((0, 0), (0, 12)))[:, 4:])
    assert_found(state)
    centroids = np.asarray(state.dictionary) ** 2 @ np.arange(20)
    assert not history.replaced.any() and np.abs(centroids - 9.5).max() < 2


@pytest.mark.parametrize("length", [15, 20])
def test_a_lopsided_waveform_is_kept_whole(length):
    times = np.arange(length)
    truth = unit(np.sin(times * np.array([[0.5], [1.1], [2.0]]) + 1) * np.exp(-times / 12)).astype(np.float32)
    signals = np.stack([planted_events(seed, truth, (500,), 3)[1] for seed in range(8)])
    assert_found(learn(signals, np.pad(truth, ((0, 0), (0, 20 - length))))[0], truth, 0.995)


def test_bad_signals_and_fill_values_count_for_nothing():
    damaged, blanked = X.copy(), X.copy()
    damaged[0, 9], damaged[1, 3], damaged[2], blanked[:3] = np.nan, np.inf, 1e12 * X[2], 0
    state, history = learn(damaged)
    assert np.all(history.skipped == 3)
    close(state.dictionary, learn(blanked)[0].dictionary, 1e-3)

    filled = X.copy()
    filled[:, 100:130], filled[3, 7] = -9999, 1e20
    assert_found(learn(filled)[0])
    with pytest.raises(ValueError, match="every signal of X holds NaN"):
        learn(damaged[0])


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_the_units_of_the_data_do_not_matter(scale):
    learner = jd.conv.Alternating(jd.Lasso(0.2 * scale, positive=True))
    close(learn(X * np.float32(scale), learner=learner)[0].dictionary, learn()[0].dictionary)


def test_resuming_is_exact_and_new_values_or_lengths_compile_nothing():
    whole = learn()[0]
    with compilations() as events:
        chex.assert_trees_all_equal(jd.fit(LEARNER, learn(steps=7)[0], X, key=KEY, steps=13)[0], whole)
        learn(X[:, :490], learner=jd.conv.Alternating(jd.Lasso(0.3, positive=True), forgetting=2))
        assert_found(learn([signal[: 500 - 20 * number] for number, signal in enumerate(X)])[0])
    assert not events


@pytest.mark.slow
def test_learns_from_minibatches_with_gaps():
    mask = np.random.default_rng(0).random(X.shape) < 0.8
    mask[:, 200:260] = False
    state, history = learn(np.where(mask, X, np.nan), mask=mask, batch_size=3, steps=60, validation=X, patience=60)
    assert_found(state)
    assert history.validation[-1] < history.validation[0]


def test_a_stream_outlasts_silence_and_wild_windows_and_resumes_from_its_checkpoint(tmp_path):
    spoiled = np.where(np.arange(500) == 9, np.nan, X[0]).astype(np.float32)
    windows = [
        *X,
        *X,
        spoiled,
        1e9 * normal(0, 500),
        30 * normal(1, 500),
        *X,
        *X,
        *0.005 * normal(2, 20, 500),
        0 * X[0],
    ]
    state, history = stream(windows)
    assert_found(state)
    assert len(stream([X[0], X[1, :19], X[2]])[1].loss) == 2
    assert history.skipped.sum() == 2 and not history.replaced[-21:].any()
    close(stream(windows[-21:], CENTRED)[0].dictionary, CENTRED, 1e-6)

    stream(windows, checkpoint=tmp_path / "run.npz", steps=11)
    resumed, rest = stream(windows, checkpoint=tmp_path / "run.npz")
    chex.assert_trees_all_equal(resumed, state)
    chex.assert_trees_all_equal(jd.load(tmp_path / "run.npz", like=LEARNER.init(START)), state)
    assert len(rest.loss) == len(windows) - 11


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        slow("Auto", ("data",)),
        slow("Explicit", ("data",)),
        slow("Auto", (None, "data")),
        slow("Explicit", (None, "data")),
    ],
)
def test_sharding_changes_nothing(kind, spec):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    expected = learn(steps=3)[0].dictionary, jd.conv.encode(LASSO, START, X).decode(START)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(X, jax.P(*spec))
        found = learn(sharded, steps=3)[0].dictionary, jd.conv.encode(LASSO, START, sharded).decode(START)
        if kind == "Explicit":
            close(jd.conv.max_l1(START, sharded), np.abs([[np.correlate(x, d) for d in START] for x in X]).max())
            assert shifted_cosines(TRUTH, jd.conv.sample_dictionary(KEY, sharded, 3, 20)).min() > 0.7
    close(found[0], expected[0], 2e-2)
    close(found[1], expected[1], 1e-3)


@pytest.mark.slow
def test_rank_one_atoms_are_learned_from_many_noisy_channels():
    truth = unit_filters(2, 2, 12)[:, :, None] * unit_filters(3, 2, 16)[:, None]
    x = planted_events(4, truth, (3000, 16), 30, noise=0.12)[1]
    learner = jd.conv.Alternating(jd.Lasso(0.45, positive=True), constraint=jd.conv.RankOne())
    state, _ = learn(x, jd.conv.sample_dictionary(KEY, x, 2, (16, 16)), learner)
    assert_found(state, truth, 0.98)
    assert np.linalg.svdvals(state.dictionary)[:, 1].max() < 1e-5


def test_rank_one_is_the_leading_singular_pair():
    atoms = 0.3 * normal(0, 2, 4, 5, 3) + normal(1, 2, 4, 5, 1) * unit(normal(2, 2, 1, 1, 3))
    left, values, right = np.linalg.svd(atoms.reshape(2, 20, 3))
    expected = values[:, :1, None] * left[:, :, :1] * right[:, :1]
    close(jax.jit(jd.conv.RankOne(-1).project)(atoms), expected.reshape(atoms.shape))
    with pytest.raises(ValueError, match="channel_axis"):
        jd.conv.Alternating(LASSO, constraint=jd.conv.RankOne()).init(atoms)


@pytest.mark.slow
def test_frozen_and_non_negative_atoms():
    truth = np.abs(TRUTH) * (normal(0, 3, 12) > 0)
    signals = np.stack([planted_events(seed, unit(truth), (500,), 5)[1] for seed in range(8)])
    learner = jd.conv.Alternating(LASSO, constraint=(jd.NonNegative(), jd.Frozen([0])))
    start = np.pad(unit(truth), ((0, 0), (0, 8))) + np.float32([[0], [0.1], [0.1]]) * normal(1, 3, 20)
    state, _ = learn(signals, start, learner)
    assert_found(state, unit(truth))
    assert state.dictionary.min() == 0 and np.array_equal(state.dictionary[0], learner.init(start).dictionary[0])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["picture", "complex", "pursuit", "chunks"])
@pytest.mark.optimised
def test_other_kinds_of_learning(case, monkeypatch):
    truth = {"picture": unit_filters(1, 3, 4, 4), "complex": unit_filters(1, 3, 12, dtype=np.complex64)}.get(
        case, TRUTH
    )
    size, support = ((40, 50), (6, 6)) if case == "picture" else ((480,), (20,))
    signals = np.stack([planted_events(seed, truth, size, 5, signed=True)[1] for seed in range(7)])
    if case == "chunks":
        monkeypatch.setattr("jaxdict.conv.driving.Sliding.signals_at_once", lambda *_: 3)
    learner = jd.conv.Alternating(jd.MatchingPursuit(20) if case == "pursuit" else jd.Lasso(0.2))
    assert_found(learn(signals, jd.conv.sample_dictionary(KEY, signals, 3, support), learner)[0], truth, 0.98)


@pytest.mark.slow
def test_vmap_over_starts_and_penalties_equals_a_loop():
    def learned(start, l1):
        return learn(start=start, learner=jd.conv.Alternating(jd.Lasso(l1, positive=True)), steps=3)[0].dictionary

    starts, penalties = np.stack([START, CENTRED]), np.float32([0.2, 0.3])
    close(jax.vmap(learned)(starts, penalties), list(map(learned, starts, penalties)), 2e-2)


@pytest.mark.slow
def test_learning_has_a_gradient(x64):
    @jax.jit
    def overlap(l1):
        learner = jd.conv.Alternating(jd.Lasso(l1, positive=True), tolerance=1e-12)
        return jnp.sum(learn(X[:2].astype(float), learner=learner, steps=2)[0].dictionary * CENTRED.astype(float))

    close(jax.grad(overlap)(0.2), (overlap(0.2 + 1e-6) - overlap(0.2 - 1e-6)) / 2e-6, 0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_precision_is_kept(x64, dtype):
    state, history = jax.eval_shape(lambda: learn(X.astype(dtype), batch_size=4))
    assert state.dictionary.dtype == history.loss.dtype == dtype


def test_a_list_of_frames_is_read_by_column_names():
    frame = pd.DataFrame(X[:3].T, columns=list("abc"))
    state = LEARNER.init(np.ones((1, 20, 3)))
    for rows in (500, 400):
        batch = LEARNER.check(state, [frame, frame[list("cab")][:rows]], None, None)
        assert np.array_equal(batch.signals[0, : 3 * rows], batch.signals[1, : 3 * rows])


def test_distinct_atoms_leaves_one_for_each_waveform():
    D = np.zeros((6, 30), np.float32)
    D[0, 2:14], D[1, 9:21], D[2, :12], D[2, 18:], D[3, 9:21], D[4, 9:21] = TRUTH[[0, 0, 0, 1, 1, 2]]
    D[5] = np.roll(D[1], -2) + np.roll(D[3], 2)
    uses = (np.arange(200) % 10 == 0) & (np.arange(200) < 10 * np.array([[3], [19], [4], [15], [1], [2]]))
    assert jd.conv.distinct_atoms(D, jd.conv.Codes(jnp.asarray(uses, float), np.int32(0))).tolist() == [1, 3]
