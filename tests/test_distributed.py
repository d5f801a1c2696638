"""Two real processes, each reading its own shard, give the one-device result. This file is also their program."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxdict as jd


def learn(read, checkpoint):
    key, X, labels, results = jax.random.key(0), read("X"), read("labels"), {}
    start = jd.sample_dictionary(key, X, 6)
    for rule, size in ((jd.KSVD(), None), (jd.MOD(), None), (jd.Gradient(optax.sgd(1.0)), 20)):
        learner = jd.Alternating(jd.OMP(2), rule)
        results[type(rule).__name__] = jd.fit(learner, learner.init(start), X, key=key, steps=3, batch_size=size)
    online, fddl = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent()), jd.FDDL(3, 2)
    results["stream"] = jd.fit_stream(online, online.init(start), [X, X], key=key, checkpoint=checkpoint)
    results["fddl"] = jd.fit(fddl, fddl.init(key, X, labels), X, labels=labels, key=key, steps=3)
    return results


def work(process, address, folder):
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address, initialization_timeout=120)
    rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    shard = np.load(f"{folder}/shard{process}.npz")
    results = learn(lambda name: jax.make_array_from_process_local_data(rows, shard[name]), f"{folder}/checkpoint")
    jd.save(f"{folder}/result{process}.npz", results)


@pytest.mark.slow
def test_two_processes_agree_with_one_device(tmp_path):
    from helpers import labelled, run_python  # It makes an array, which the workers may not do before they join.

    data = dict(zip(("X", "labels"), labelled(0), strict=True))
    for process in range(2):
        np.savez(tmp_path / f"shard{process}.npz", **{name: np.split(rows, 2)[process] for name, rows in data.items()})
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda process: run_python(__file__, process, address, tmp_path, JAX_PLATFORMS="cpu"), range(2)))

    expected = learn(data.get, None)
    for process in range(2):
        found = jd.load(tmp_path / f"result{process}.npz", like=expected)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(abs(a), abs(b), atol=2e-3), found, expected)
    assert jd.load(tmp_path / "checkpoint", like=expected["stream"][0]).step == 2


if __name__ == "__main__":
    work(int(sys.argv[1]), *sys.argv[2:])
