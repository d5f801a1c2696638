import itertools

import chex
import numpy as np
import pytest
from helpers import KEY, close, compilations, planted, random_mask

import jaxdict as jd

pytestmark = pytest.mark.usefixtures("path")
D, _, X = planted(0, n=640)
LEARNER = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent())
START = LEARNER.init(planted(1)[0])
BATCHES = np.split(X, 10)


def stream(batches, state=START, learner=LEARNER, **options):
    return jd.fit_stream(learner, state, batches, key=KEY, **options)


@pytest.mark.slow_in_jax
def test_padding_changes_nothing_and_every_signal_counts_once():
    mask = random_mask(0, (10, 16))
    batches = list(zip(np.split(X[:10], [4, 8]), np.split(mask, [4, 8]), strict=True))
    state, history = stream(iter(batches))
    expected = START
    for step, (signals, observed) in enumerate(batches):
        expected, info = LEARNER.step(expected, signals, key=KEY, mask=observed)
        close(history.loss[step], info.loss)
    assert state.memory.signals == 10
    chex.assert_trees_all_close(state, expected, atol=1e-4)


@pytest.mark.slow_in_jax
def test_uneven_batches_do_not_recompile():
    stream(BATCHES[:1])
    with compilations() as events:
        state, _ = stream(X[:size] for size in [64, 0, *range(1, 40)])
    assert not events and state.step == 40


@pytest.mark.slow_in_jax
def test_a_memory_map_is_read_in_batches(tmp_path):
    np.save(tmp_path / "signals.npy", X)
    mapped = np.load(tmp_path / "signals.npy", mmap_mode="r")
    chex.assert_trees_all_equal(stream(mapped, batch_size=64), stream([X], batch_size=64), stream(BATCHES))


@pytest.mark.slow_in_jax
def test_an_endless_stream_ends_by_steps_or_patience(capfd):
    assert stream(itertools.cycle(BATCHES), steps=7, progress=True)[0].step == 7
    assert "7/7" in capfd.readouterr().err
    state, history = stream(itertools.cycle(BATCHES), validation=planted(2)[2], patience=2)
    assert len(history.validation) == state.step == np.argmin(history.validation) + 3
