"""What a script needs: Ctrl-C, progress bars, the compilation cache, and its own arrays back."""

import signal

import jax
import numpy as np
import pytest
from helpers import KEY, ROOT, normal, planted, run_python
from test_sharding import shard

import jaxdict as jd
from jaxdict._runtime.host import empty

D, _, X = planted(0, n=100)
LEARNER = jd.Alternating(jd.MatchingPursuit(2), jd.MOD(), upkeep=None)
PICTURE = normal(0, 600, 600)


@pytest.fixture
def interrupt(monkeypatch):
    """Sends Ctrl-C at the given wait for a block, and lists the waits."""
    waits, wait = [], jax.block_until_ready
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def at(number):
        def counted(tree):
            waits.append(None)
            if len(waits) == number:
                signal.raise_signal(signal.SIGINT)
            return wait(tree)

        monkeypatch.setattr(jax, "block_until_ready", counted)
        return waits

    yield at
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("batch_size", [None, 32])
def test_an_interrupted_fit_hands_back_a_state_that_goes_on_exactly(interrupt, batch_size):
    def fit(state, steps):
        return jd.fit(LEARNER, state, X, key=KEY, steps=steps, batch_size=batch_size, progress=True)[0]

    interrupt(3)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(LEARNER.init(D), 10**9)
    steps = int(caught.value.state.step)
    assert 0 < steps < 300
    assert np.array_equal(fit(caught.value.state, 5).dictionary, fit(LEARNER.init(D), steps + 5).dictionary)


@pytest.mark.parametrize(
    "job",
    [
        lambda: jd.encode(jd.OMP(2), D, np.tile(X, (9000, 1))),
        lambda: jd.encode(jd.MatchingPursuit(2), D, np.tile(X, (9000, 1))),
        lambda: jd.denoise(PICTURE, 0.5, dictionary=D, patch_shape=(4, 4)),
        pytest.param(
            lambda: jd.inpaint(PICTURE, PICTURE > 0, dictionary=D, patch_shape=(4, 4)), marks=pytest.mark.slow
        ),
    ],
    ids=["kernel", "pure JAX", "denoise", "inpaint"],
)
def test_an_interrupted_call_starts_no_more_blocks(interrupt, job, monkeypatch):
    monkeypatch.setattr("jaxdict._runtime.launching._THREADS", 2)
    waits = interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        job()
    assert len(waits) <= 8


READERS = {
    "init": lambda X: LEARNER.init(X),
    "step": lambda X: LEARNER.step(LEARNER.init(D), X, key=KEY),
    "fit": lambda X: jd.fit(LEARNER, LEARNER.init(D), X, key=KEY, steps=2),
    "encode": lambda X: jd.encode(jd.OMP(2), X, X),
    "encode on shards": lambda X: jd.encode(jd.OMP(2), X, shard(X.copy())),
    "decode on shards": lambda X: jd.encode(jd.OMP(2), X.copy(), shard(X.copy())).decode(X),
    "recover": lambda X: jd.recover(jd.OMP(2), X, X[:, :8], X[:8]),
    "weights": lambda X: jd.Lasso(X),
    "coherence": jd.metrics.coherence,
    "atoms_recovered": lambda X: jd.metrics.atoms_recovered(X, X),
    "sample_dictionary": lambda X: jd.sample_dictionary(KEY, X, len(X)),
    "extract": lambda X: (jd.patches.extract(X, X.shape), jd.patches.extract(X.ravel(), 16, 16)),
    "layers": lambda X: (jd.nn.SparseCoding(jd.OMP(2), X), jd.nn.LISTA(X, 0.1, steps=1)),
}


@pytest.mark.parametrize("name", READERS)
def test_a_numpy_array_may_be_refilled_as_soon_as_a_call_returns(name, kernels):
    """JAX reads an aligned array in place, and returns before it has finished."""
    values = abs(normal(0, 576, 16))  # So many rows need no padding.
    expected = jax.tree.map(np.array, READERS[name](values))
    buffer = empty(values.shape, values.dtype)
    for _ in range(20):
        buffer[:] = values
        found = READERS[name](buffer)
        buffer[:] = 0
        jax.tree.map(np.testing.assert_array_equal, found, expected)


CACHED = """
import jax, jaxdict as jd
from helpers import KEY, planted
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
D, _, X = planted(0, n=100)
learner = jd.Alternating(jd.OMP(2), jd.MOD(), upkeep=None)
jd.fit(learner, learner.init(D), X, key=KEY, steps=2, progress=True)
jd.denoise(X, 0.1, dictionary=D, patch_shape=(4, 4), progress=True)
print(*(sum(event.endswith(name) for event in events) for name in ("compile_requests_use_cache", "cache_hits")))
"""


@pytest.mark.slow
def test_a_second_run_with_progress_bars_finds_everything_in_the_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (run_python("-c", CACHED, cwd=ROOT / "tests", **cache).split() for _ in range(2))
    assert int(first[1]) < int(first[0]) and second[0] == second[1] == first[0]
