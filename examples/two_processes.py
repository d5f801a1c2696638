"""Learns one dictionary in two processes, each of which reads only its own half of the patches.

This script starts both on this computer, then checks their result against one process. On a
cluster, the scheduler starts one `work` on each host.
"""

import multiprocessing
import socket
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import command_line, photograph, save
from jax.sharding import NamedSharding, PartitionSpec

import jaxdict as jd

PROCESSES, SECONDS_ALLOWED = 2, 200


def learn(X):
    learner = jd.Alternating(jd.OMP(4), jd.KSVD())
    return jd.fit(learner, learner.init(jd.dct_dictionary((8, 8), 144)), X, key=jax.random.key(0), steps=20)


def work(process, address, folder):
    jax.distributed.initialize(address, PROCESSES, process, coordinator_bind_address=address)
    rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    X = jax.make_array_from_process_local_data(rows, np.load(folder / f"{process}.npy"))
    state, history = jax.block_until_ready(learn(X))
    if process == 0:
        jd.save(folder / "result.npz", (state, history))
    jax.distributed.shutdown()  # Together: left until exit, one process could wait for the other for ever.


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_workers(folder):
    address, spawn = free_address(), multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=(process, address, folder)) for process in range(PROCESSES)]
    for worker in workers:
        worker.start()
    try:
        for worker in workers:
            worker.join(SECONDS_ALLOWED)
            if worker.exitcode != 0:
                raise SystemExit(f"a worker failed, or took over {SECONDS_ALLOWED} seconds")
    finally:
        for worker in workers:
            worker.kill()  # One that has joined jax.distributed catches SIGTERM, and would go on.


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    patches = jd.patches.extract(photograph(arguments.small), (8, 8), stride=2).reshape(-1, 64)
    patches = (patches - patches.mean(1, keepdims=True))[: len(patches) // 16 * 16]
    alone = learn(patches)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for process, part in enumerate(np.split(patches, PROCESSES)):
            np.save(folder / f"{process}.npy", part)
        run_workers(folder)
        together = jd.load(folder / "result.npz", like=alone)

    figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
    for label, (_, history), style in (("one process", alone, "-"), ("two processes", together, "o")):
        print(f"{label}: relative error {history.error[-1]:.4f}")
        axes[0].plot(np.arange(1, 21), history.error, style, label=label)
    axes[0].set(xlabel="step", ylabel="relative error", xticks=range(0, 21, 5))
    axes[0].legend()
    jd.plot.atoms(together[0].dictionary, ax=axes[1]).set_title("learned by two processes")
    save(figure, arguments, "two_processes.png")
