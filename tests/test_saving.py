import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, ROOT, close, planted

import jaxdict as jd

D, _, X = planted(0, atoms=4, features=3, sparsity=1)
ONLINE = jd.Alternating(jd.OMP(1), jd.BlockDescent())
STATE = ONLINE.init(D)


@pytest.fixture
def saved(tmp_path):
    jd.save(tmp_path / "state", STATE)
    return tmp_path / "state"


@pytest.mark.parametrize("rule", [jd.MOD(), jd.BlockDescent(), jd.Gradient(optax.adam(0.1))])
def test_a_state_comes_back_whole_and_numpy_can_read_it(tmp_path, rule):
    learner = jd.Alternating(jd.OMP(1), rule)
    state, _ = learner.step(learner.init(D), X * (1 + 1j), key=KEY)
    jd.save(tmp_path / "new/state.npz", state)
    chex.assert_trees_all_equal(jd.load(tmp_path / "new/state.npz", like=learner.init(D)), state, strict=True)
    with np.load(tmp_path / "new/state.npz", allow_pickle=False) as arrays:
        assert np.array_equal(arrays["dictionary"], state.dictionary) and arrays["jaxdict_format"] == 1


def test_keys_and_bfloat16(saved):
    tree = {"key": jax.random.key(3), "half": jnp.ones(2, jnp.bfloat16) / 3}
    jd.save(saved, tree)
    loaded = jd.load(saved, like={"key": KEY, "half": tree["half"] * 0})
    assert loaded["key"] == tree["key"]
    chex.assert_trees_all_equal(loaded["half"], tree["half"], strict=True)


def test_the_version_1_file_opens_and_resumes():
    state = jd.load(ROOT / "tests/fixtures/state_v1.npz", like=STATE)
    expected, _ = jd.fit(ONLINE, STATE, X, key=KEY, steps=3)
    chex.assert_trees_all_close(state, expected, atol=1e-5)
    close(ONLINE.step(state, X, key=KEY)[0].dictionary, ONLINE.step(expected, X, key=KEY)[0].dictionary)


def test_damage_is_reported(saved):
    whole = saved.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(np.asarray(STATE.dictionary).tobytes())] ^= 1
    for damaged in (b"", b"hello", whole[: len(whole) // 2], whole[:-1], flipped):
        saved.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged"):
            jd.load(saved, like=STATE)


def test_mismatched_foreign_and_newer_files_are_reported(saved):
    with pytest.raises(ValueError, match=r"dictionary has shape \(4, 3\), not \(2, 3\)"):
        jd.load(saved, like=ONLINE.init(D[:2]))
    with pytest.raises(ValueError, match=r"also holds.*memory.gram"):
        jd.load(saved, like=jd.Alternating(jd.OMP(1), jd.MOD()).init(D))
    for arrays, message in [({"a": 1}, "no format version"), ({"jaxdict_format": 2}, "newer")]:
        np.savez(saved.with_suffix(".npz"), **arrays)
        with pytest.raises(ValueError, match=message):
            jd.load(saved.with_suffix(".npz"), like=STATE)


def test_float64_is_not_silently_rounded(saved):
    jd.save(saved, {"a": np.array([0.1])})
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jd.load(saved, like={"a": np.zeros(1)})


def test_a_failed_save_leaves_the_old_file_alone(saved, monkeypatch):
    def full(*_):
        raise OSError("disk full")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="disk full"):
        jd.save(saved, ONLINE.init(-D))
    chex.assert_trees_all_equal(jd.load(saved, like=STATE), STATE)
    assert list(saved.parent.iterdir()) == [saved]
