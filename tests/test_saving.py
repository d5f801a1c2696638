import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, planted, slow

import jaxdict as jd

D, _, X = planted(0, atoms=4, features=3, sparsity=1)
ONLINE = jd.Alternating(jd.OMP(1), jd.BlockDescent())
STATE = ONLINE.init(D)


@pytest.fixture
def saved(tmp_path):
    jd.save(tmp_path / "state", STATE)
    return tmp_path / "state"


@pytest.mark.parametrize("rule", [slow(jd.MOD()), jd.BlockDescent(), slow(jd.Gradient(optax.adam(0.1)))])
def test_a_state_comes_back_whole_and_numpy_can_read_it(tmp_path, rule):
    learner = jd.Alternating(jd.OMP(1), rule)
    state, _ = learner.step(learner.init(D), X * np.complex64(1 + 1j), key=KEY)
    jd.save(tmp_path / "new/state.npz", state)
    chex.assert_trees_all_equal(jd.load(tmp_path / "new/state.npz", like=learner.init(D)), state, strict=True)
    with np.load(tmp_path / "new/state.npz", allow_pickle=False) as arrays:
        assert np.array_equal(arrays["dictionary"], state.dictionary) and arrays["jaxdict_format"] == 2


def test_keys_and_bfloat16(saved):
    tree = {"key": jax.random.key(3), "half": jnp.ones(2, jnp.bfloat16) / 3}
    jd.save(saved, tree)
    loaded = jd.load(saved, like={"key": KEY, "half": tree["half"] * 0})
    assert loaded["key"] == tree["key"]
    chex.assert_trees_all_equal(loaded["half"], tree["half"], strict=True)


ANY_ARRAYS = [np.array([0.1, 1 / 3]), np.int32([2**30 + 1, -5]), np.complex64([1 + 2j, 3j]), np.array([2**40 + 5, 1])]


@pytest.mark.parametrize("array", ANY_ARRAYS, ids=lambda array: array.dtype.name)
def test_unpickled_and_big_endian_arrays_are_exact(saved, x64, array):
    for copy in (pickle.loads(pickle.dumps(array)), array.astype(array.dtype.newbyteorder(">"))):
        jd.save(saved, copy)
        np.testing.assert_array_equal(jd.load(saved, like=array), array, strict=True)


def test_types_come_from_the_file_and_not_from_like(saved):
    tree = {"fine": jnp.ones(2) / 3, "narrow": jnp.ones(2, jnp.float8_e4m3fn), "key": jax.random.key(1, impl="rbg")}
    jd.save(saved, tree)
    loaded = jd.load(saved, like={"fine": jnp.ones(2, jnp.bfloat16), "narrow": jnp.ones(2), "key": KEY})
    assert all(loaded[name].dtype == leaf.dtype and (loaded[name] == leaf).all() for name, leaf in tree.items())


@pytest.mark.parametrize(
    ("leaf", "message"),
    [(np.ma.masked_less([1, 2], 2), "masked"), (2**70, "arrays of numbers"), (np.timedelta64(1, "s"), "of numbers")],
)
def test_what_cannot_be_saved_exactly_is_refused(saved, leaf, message):
    with pytest.raises(ValueError, match=message):
        jd.save(saved, {"a": leaf})


def test_a_python_float_needs_no_64_bit_mode(saved):
    jd.save(saved, {"rate": 0.1})
    assert jd.load(saved, like={"rate": 0.0}) == {"rate": 0.1}


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions(saved, mode):
    saved.chmod(mode)
    jd.save(saved, STATE)
    assert saved.stat().st_mode & 0o777 == mode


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
    for arrays, message in [({"a": 1}, "no format version"), ({"jaxdict_format": 3}, "newer")]:
        np.savez(saved.with_suffix(".npz"), **arrays)
        with pytest.raises(ValueError, match=message):
            jd.load(saved.with_suffix(".npz"), like=STATE)


@pytest.mark.parametrize("value", [0.1, 2**40 + 5, np.uint64(2**63)])
def test_64_bits_are_not_silently_cut(saved, value):
    jd.save(saved, {"a": np.array([value])})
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
