import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close, planted, run_python, slow

import jaxdict as jd
from jaxdict._runtime.shuffle import round_keys, shuffled

D, _, X = planted(0, n=200)
LEARNER = jd.Alternating(jd.OMP(3), jd.MOD())
START = LEARNER.init(planted(1)[0])


class Tally(jd.UpdateRule):
    """Learns nothing, and remembers each batch's codes summed."""

    def init(self, dictionary):
        return jnp.zeros((12, len(dictionary)))

    def update(self, memory, dictionary, batch):
        seen = batch.codes.dense().sum(0) * batch.scale
        return jnp.concatenate([memory[1:], seen[None]]), dictionary


@pytest.mark.parametrize("options", [slow({}), {"batch_size": 64, "validation": X[:50], "validate_every": 4}])
def test_13_steps_then_17_equal_30(options):
    whole, history = jd.fit(LEARNER, START, X, key=KEY, steps=30, **options)
    part, first = jd.fit(LEARNER, START, X, key=KEY, steps=13, **options)
    resumed, second = jd.fit(LEARNER, part, X, key=KEY, steps=17, **options)
    chex.assert_trees_all_equal(resumed, whole)
    chex.assert_trees_all_equal(jax.tree.map(lambda *parts: np.concatenate(parts), first, second), history)


def test_fit_is_a_loop_of_steps_and_reports_the_codes_it_found():
    state, history = jd.fit(LEARNER, START, X, key=KEY, steps=2)
    middle, info = LEARNER.step(START, X, key=KEY)
    close(LEARNER.step(middle, X, key=KEY)[0].dictionary, state.dictionary)
    residuals = X - jd.encode(LEARNER.coder, START.dictionary, X).decode(START.dictionary)
    close([info.loss, history.loss[0]], [0.5 * np.sum(residuals**2) / len(X)] * 2)
    close(info.error, np.linalg.norm(residuals) / np.linalg.norm(X))
    assert info.nonzeros == 3


def test_each_epoch_uses_every_signal_once_in_a_new_order():
    learner = jd.Alternating(jd.OMP(1), Tally(), upkeep=None)
    state, _ = jd.fit(learner, learner.init(np.eye(10)), np.eye(10), key=KEY, steps=12, batch_size=4)
    epochs = np.asarray(state.memory).reshape(4, 3, 10)
    assert np.all(epochs.sum(1) == 1) and np.all(epochs.sum(2) == [4, 4, 2])
    assert len({epoch.tobytes() for epoch in epochs}) == 4


@pytest.mark.parametrize("count", [1, 2, 17, 4096, 5000])
def test_the_shuffle_is_a_permutation(count):
    order = np.asarray(shuffled(jnp.asarray(round_keys(KEY)), jnp.arange(count), count))
    assert np.array_equal(shuffled(round_keys(KEY), np.arange(count), count), order)
    assert np.array_equal(np.sort(order), np.arange(count))
    if count > 1000:
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05 > abs(np.corrcoef(order, np.arange(count))[0, 1])


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_shuffles_take_the_bits_that_jax_would_draw(wrap):
    key, epochs = jax.random.split(KEY)[1], np.array([0, 1, 2**31 - 1], np.int32)
    folded = [jax.random.fold_in(jax.random.fold_in(key, 3), epoch) for epoch in epochs]
    expected = [jax.random.bits(key, (6,), np.uint32) for key in folded]
    assert np.array_equal(wrap(round_keys)(key, 3, epochs), expected)


def test_other_kinds_of_key_shuffle_alike_under_jit():
    keys = [jax.random.key(seed, impl="rbg") for seed in range(2)]
    assert np.array_equal(round_keys(keys[1], 0), jax.jit(round_keys)(keys[1], 0))
    assert not np.array_equal(round_keys(keys[0], 0), round_keys(keys[1], 0))


def test_validation_is_measured_after_the_step_and_stops_early():
    held_out = planted(5)[2]
    state, history = jd.fit(LEARNER, START, X, key=KEY, steps=90, validation=held_out, validate_every=2, patience=3)
    taken, looks = int(state.step), np.asarray(history.validation)[1::2]
    assert taken == 2 * (np.nanargmin(looks) + 1 + 3) < 90
    assert np.isnan(history.loss[taken:]).all() and np.isnan(history.validation[::2]).all()
    close(history.validation[taken - 1], LEARNER.step(state, held_out, key=KEY)[1].loss)


def test_vmap_shows_one_bar(capfd):
    def learn(X):
        return jd.fit(LEARNER, START, X, key=KEY, steps=13, progress=True)[0].dictionary

    jax.block_until_ready(jax.vmap(learn)(np.stack([X, -X, 2 * X])))
    jax.effects_barrier()
    shown = capfd.readouterr().err
    assert shown.count(" 0/13") == 1 == shown.count("\n") and "13/13" in shown


WORKS_BEHIND_A_BAR = """
import jax, numpy as np, jaxdict as jd
X, learner = np.random.default_rng(0).normal(size=(2000, 16)), jd.Alternating(jd.OMP(3), jd.MOD(), upkeep=None)
for _ in range(3):
    state, _ = jd.fit(learner, learner.init(X[:24]), X, key=jax.random.key(0), steps=50, progress=True)
    codes = [jd.encode(learner.coder, state.dictionary, X) for _ in range(40)]
print(jax.block_until_ready(codes)[-1].nonzeros().min())
"""


def test_progress_does_not_deadlock_with_work_queued_behind_it():
    assert float(run_python("-c", WORKS_BEHIND_A_BAR, seconds=100)) == 3


def test_progress_shows_and_changes_nothing(capfd):
    shown, _ = jd.fit(LEARNER, START, X, key=KEY, steps=13, progress=True)
    jax.effects_barrier()
    assert "13/13" in capfd.readouterr().err
    close(shown.dictionary, jd.fit(LEARNER, START, X, key=KEY, steps=13)[0].dictionary)
