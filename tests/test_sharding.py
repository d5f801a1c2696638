"""Four devices give the one-device result, and the data stay where they are."""

import re

import chex
import jax
import numpy as np
import optax
import pytest
from helpers import KEY, close, labelled, planted, random_mask, slow
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from outsiders import ClassSummer, ClassSums, Jacobi, Thresholding

import jaxdict as jd

COUNT = 1240  # Distinctive, as is a quarter of it, so the data are easy to spot in a compiled program.
D, _, X = planted(0, n=COUNT, atoms=12, features=10, sparsity=2)
START, MASK = np.vstack([D[:1], D[:-1]]) + 0.1, random_mask(0, X.shape, 0.9)
ROWS = P(("a", "b"))


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))


def shard(tree, kind=AxisType.Explicit, spec=ROWS):
    return jax.device_put(tree, NamedSharding(mesh_of(kind), spec))


def compare(mode, function, *rows):
    """`function` returns what is shared, and what has a row for each signal."""
    arguments = shard(rows, AxisType.Auto if mode == "auto" else AxisType.Explicit)
    mapped = function
    if mode == "shard_map":
        mapped = jax.shard_map(function, mesh=mesh_of(AxisType.Explicit), in_specs=ROWS, out_specs=(P(), ROWS))
    compiled = jax.jit(mapped).lower(*arguments).compile()
    assert not re.search(r"all-gather|all-to-all|collective-permute", compiled.as_text())
    assert not re.search(rf"\b({COUNT}|{COUNT // 4})\b[^=\n]* all-reduce", compiled.as_text())
    found, expected = compiled(*arguments), jax.jit(function)(*rows)
    assert all(len(leaf.addressable_shards[0].data) == COUNT // 4 for leaf in jax.tree.leaves(found[1]))
    chex.assert_trees_all_close(*jax.device_get(jax.tree.map(jax.numpy.nan_to_num, (found, expected))), atol=2e-3)


CODERS = {"omp": jd.OMP(2), "lasso": jd.Lasso(0.1), "bayes": jd.SparseBayes(0.1, 2, 4)}
CODERS |= {"matching-pursuit": jd.MatchingPursuit(3), "simplex": jd.Simplex(), "basis-pursuit": jd.BasisPursuit(0.2)}
CODERS |= {"users": Thresholding(np.float32(0.1))}


@pytest.mark.parametrize(
    ("mode", "path", "name"),
    [
        *(("explicit", "native", "omp"), ("auto", "native", "lasso")),
        *(slow("explicit", "native", "bayes"), slow("explicit", "jax", "lasso"), slow("auto", "jax", "omp")),
        *(slow("shard_map", "native", name) for name in CODERS),
        *(slow("shard_map", "jax", name) for name in CODERS if name not in ("matching-pursuit", "users")),
    ],
    indirect=["path"],
)
def test_encode_and_its_gradient(mode, path, name):
    coder = CODERS[name]

    def code(X):
        codes = jd.encode(coder, D, X)
        gradient = jax.grad(lambda X: (jd.encode(coder, D, X).values ** 2).sum())(X)
        return codes.usage().astype(float) / COUNT, (codes.dense(), codes.decode(D), codes.status, gradient)

    compare(mode, code, X)


LEARNERS = {
    "ksvd": (jd.Alternating(jd.OMP(2), jd.KSVD()), None),
    "ksvd-exact": (jd.Alternating(jd.OMP(2), jd.KSVD(exact=True)), 400),
    "mod": (jd.Alternating(jd.OMP(2), jd.MOD()), None),
    "block-descent": (jd.Alternating(jd.Lasso(0.1), jd.BlockDescent()), 400),
    "gradient": (jd.Alternating(jd.OMP(2), jd.Gradient(optax.adam(0.01))), 400),
}


@pytest.mark.parametrize(
    ("mode", "path", "name"),
    [
        *(slow("auto", "native", "ksvd"), ("shard_map", "native", "block-descent")),
        *(slow("explicit", "native", name) for name in LEARNERS),
        *(slow("shard_map", "native", name) for name in LEARNERS if name != "block-descent"),
        *(slow("shard_map", "jax", "ksvd"), slow("explicit", "jax", "block-descent")),
    ],
    indirect=["path"],
)
def test_fit(mode, path, name):
    learner, size = LEARNERS[name]

    def learn(X, mask):
        options = {"batch_size": size, "mask": mask if mode == "explicit" else None, "validation": X, "patience": 9}
        state, history = jd.fit(learner, learner.init(START), X, key=KEY, steps=5, **options)
        return (state.dictionary, history, jd.sample_dictionary(KEY, X, 7)), ()

    compare(mode, learn, X, MASK)


@pytest.mark.parametrize("local", [False, slow(True)])
@pytest.mark.parametrize("mode", [slow("explicit"), slow("auto"), "shard_map"])
def test_fddl(mode, local):
    fddl = jd.FDDL(3, 3, local=local)

    def learn(X, labels):
        state, history = jd.fit(fddl, fddl.init(KEY, X, labels), X, labels=labels, key=KEY, steps=3)
        return (abs(state.dictionary), history.loss), (abs(state.codes), fddl.class_errors(state, X))

    compare(mode, learn, *labelled(0, sizes=(1000, 238, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_eager_calls_and_streams_over_part_of_a_mesh(kind, tmp_path):
    learner, batches = LEARNERS["block-descent"][0], np.split(X, 2)
    options = {"key": KEY, "validation": X[:33]}
    expected = jd.fit_stream(learner, learner.init(START), batches, **options)
    with jax.set_mesh(mesh_of(kind)):
        found = jd.fit_stream(
            learner, learner.init(START), shard(batches, kind, P("b")), checkpoint=tmp_path / "run", **options
        )
        codes = jd.encode(jd.OMP(2), D, shard(X.reshape(10, -1, 10), kind, P(None, "a")))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), atol=1e-3)
    resumed = jd.fit_stream(learner, learner.init(START), batches, checkpoint=tmp_path / "run", **options)
    assert resumed[0].step == 2 and len(resumed[1].loss) == 0  # On one device, the data are the same data.
    assert codes.values.addressable_shards[0].data.shape == (10, 62, 2)
    close(np.asarray(codes.decode(D)).reshape(-1, 10), jd.encode(jd.OMP(2), D, X).decode(D))


def on_four_devices(mode, function, *rows):
    arguments = shard(rows, AxisType.Auto if mode == "auto" else AxisType.Explicit)
    if mode == "shard_map":
        return jax.jit(jax.shard_map(function, mesh=mesh_of(AxisType.Explicit), in_specs=ROWS, out_specs=P()))(
            *arguments
        )
    return function(*arguments)


@pytest.mark.parametrize("mode", ["explicit", slow("auto"), slow("shard_map")])
def test_parts_that_forget_the_devices_are_right(mode):
    def learn(X, labels):
        learner, options = jd.Alternating(jd.OMP(2), Jacobi(), upkeep=None), {"key": KEY, "steps": 2, "batch_size": 400}
        labelled = {"labels": labels, "validation": X, "validation_labels": labels}
        summed = jd.fit(ClassSummer(), ClassSums(np.zeros((3, 10), "f")), X, **options, **labelled)
        return jd.fit(learner, learner.init(START), X, **options)[0].dictionary, summed

    rows = X, np.arange(COUNT, dtype=np.int32) % 3
    chex.assert_trees_all_close(*jax.device_get((on_four_devices(mode, learn, *rows), learn(*rows))), atol=1e-3)


@pytest.mark.parametrize("mode", [slow("explicit"), "auto", slow("shard_map")])
def test_weights_and_starts_stay_with_their_signals(mode):
    def code(X, l1):
        learner = jd.Alternating(jd.Lasso(l1), jd.BlockDescent(), None, (jd.NonNegative(), jd.Frozen([2])))
        state, _ = jd.fit(learner, learner.init(START), X, key=KEY, steps=2, batch_size=400)
        return state.dictionary, jd.encode(learner.coder, D, X, start=l1).values

    compare(mode, code, X, abs(planted(1, n=COUNT, features=12)[2]) / 3)


def test_what_cannot_be_split_is_refused():
    learner = LEARNERS["mod"][0]
    with pytest.raises(ValueError, match="multiple of the 4 shards"):
        jd.fit(learner, learner.init(D), shard(X), key=KEY, steps=1, batch_size=30)
    with pytest.raises(ValueError, match="jointly coded set"):
        jd.encode(jd.JointLasso(1), D, shard(X))
