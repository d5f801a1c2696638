import itertools
import signal
import subprocess
import sys

import chex
import numpy as np
import pytest
from helpers import KEY, ROOT, close, compilations, planted, random_mask

import jaxdict as jd

D, _, X = planted(0, n=640)
LEARNER = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent())
START = LEARNER.init(planted(1)[0])
BATCHES = np.split(X, 10)


def stream(batches, state=START, learner=LEARNER, **options):
    return jd.fit_stream(learner, state, batches, key=KEY, **options)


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


def test_uneven_batches_do_not_recompile():
    stream(BATCHES[:1])
    with compilations() as events:
        state, _ = stream(X[:size] for size in [64, 0, *range(1, 40)])
    assert not events and state.step == 40


def test_a_memory_map_is_read_in_batches(tmp_path):
    np.save(tmp_path / "signals.npy", X)
    mapped = np.load(tmp_path / "signals.npy", mmap_mode="r")
    chex.assert_trees_all_equal(stream(mapped, batch_size=64), stream([X], batch_size=64), stream(BATCHES))


def test_an_endless_stream_ends_by_steps_or_patience(capfd):
    assert stream(itertools.cycle(BATCHES), steps=7, progress=True)[0].step == 7
    assert "7/7" in capfd.readouterr().err
    state, history = stream(itertools.cycle(BATCHES), validation=planted(2)[2], patience=2)
    assert len(history.validation) == state.step == np.argmin(history.validation) + 3


def test_resumes_after_ctrl_c(tmp_path):
    def interrupted():
        yield from BATCHES[:7]
        signal.default_int_handler(signal.SIGINT, None)  # A background job would ignore the signal itself.

    options = {"checkpoint": tmp_path / "run.npz", "checkpoint_every": 3}
    with pytest.raises(KeyboardInterrupt) as caught:
        stream(interrupted(), **options)
    chex.assert_trees_all_equal(jd.load(tmp_path / "run.npz", like=START), caught.value.state, stream(BATCHES[:7])[0])
    for new_steps in (3, 0):
        state, history = stream(BATCHES, **options)
        assert len(history.loss) == new_steps
        chex.assert_trees_all_equal(state, stream(BATCHES)[0])
    assert stream(BATCHES, state, **options)[0].step == 20


def test_another_runs_checkpoint_is_neither_used_nor_lost(tmp_path):
    state, _ = stream(BATCHES, checkpoint=tmp_path / "run.npz")
    with pytest.raises(ValueError, match="other settings"):
        stream(BATCHES, learner=jd.Alternating(jd.Lasso(0.2), jd.BlockDescent()), checkpoint=tmp_path / "run.npz")
    chex.assert_trees_all_equal(jd.load(tmp_path / "run.npz", like=START), state)


STALLS_IN_THIRD_SAVE = """
import sys, time, numpy as np
import conftest  # The same compiler settings give the same starting state, bit for bit.
from test_streaming import BATCHES, stream
save, calls = np.save, []
def stalling(file, array, **options):
    save(file, array, **options)
    calls.extend([1] * (np.shape(array) == (24, 24)))
    if len(calls) == 3:
        print("saving", flush=True)
        time.sleep(60)
np.save = stalling
stream(BATCHES, checkpoint=sys.argv[1], checkpoint_every=2)
"""


def test_a_process_killed_while_saving_leaves_the_last_checkpoint(tmp_path):
    command = [sys.executable, "-c", STALLS_IN_THIRD_SAVE, tmp_path / "run.npz"]
    with subprocess.Popen(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "saving\n"
        process.kill()
    assert jd.load(tmp_path / "run.npz", like=START).step == 4
    state, history = stream(BATCHES, checkpoint=tmp_path / "run.npz")
    assert len(history.loss) == 6
    close(state.dictionary, stream(BATCHES)[0].dictionary, 1e-3)
