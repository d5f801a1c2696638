"""Times contenders in turns, and checks each one's answer before trusting its time."""

import dataclasses
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
from threadpoolctl import threadpool_limits

import jaxdict as jd

CORES = len(os.sched_getaffinity(0))
KEY = jax.random.key(0)


@dataclasses.dataclass
class Options:
    data: Path | None
    output: Path
    repeats: int
    scale: float
    skip: list[str]

    def size(self, usual):
        return max(round(usual * self.scale), 1)

    def file(self, name):
        if self.data is None:
            raise SystemExit(f"this benchmark needs --data, a folder that holds {name}")
        return self.data / name

    def save(self, figure, name):
        self.output.mkdir(parents=True, exist_ok=True)
        figure.savefig(self.output / name, dpi=90)
        print(f"wrote {self.output / name}")


@dataclasses.dataclass
class Contender:
    name: str
    run: Callable  # Timed.
    score: Callable  # Of what `run` returns; not timed.
    share: float = 1  # The part of the workload that it is given, if it is too slow for all.


def ours(run, score):
    """Both of our paths, with results brought to the host."""

    def pure():
        with jd.native.disabled():
            return jax.device_get(run())

    native = [Contender("jaxdict", lambda: jax.device_get(run()), score)]
    return native * (jax.default_backend() == "cpu" and jd.native.enabled()) + [Contender("pure JAX", pure, score)]


def threaded(run):
    """For peers that rely on BLAS for their threads."""

    def with_threads(*arguments):
        with threadpool_limits(CORES):
            return run(*arguments)

    return with_threads


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def resident_megabytes(field="VmHWM"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def print_table(header, rows):
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def product_rate():
    """Multiply-adds a second in a large float32 matrix product, as the machine is now."""
    matrix = jax.numpy.ones((2048, 2048))
    return 2048**3 / timed(lambda: jax.numpy.matmul(matrix, matrix, precision="highest"))[0]


def race(options, contenders, score_name, acceptable, items=None, floor=None):
    """Prints medians of alternating warm runs. The first contender is the peer that ratios refer to.

    `acceptable(score, peer_score)` says whether an answer is good enough for its time to count. `floor` is the
    number of multiply-adds in the products that the method cannot avoid.
    """
    contenders = [contender for contender in contenders if contender.name not in options.skip]
    first_calls, times, rates = [], [[] for _ in contenders], []
    for contender in contenders:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_megabytes("VmRSS")
        seconds, result = timed(contender.run)
        first_calls.append((seconds, resident_megabytes() - before, contender.score(result)))
    for _ in range(options.repeats):
        rates.append(product_rate())
        for contender, record in zip(contenders, times, strict=True):
            if len(record) < 3 or sum(record) < 10:
                record.append(timed(contender.run)[0])
    medians = [statistics.median(record) / c.share for c, record in zip(contenders, times, strict=True)]
    print_table(
        ["", "seconds", "signals/s", f"× {contenders[0].name}", "× floor", "first call, s", "peak, MB", score_name],
        [
            [
                contender.name,
                f"{median:.3g}",
                f"{items / median:,.0f}" if items else "",
                f"{medians[0] / median:.3g}" if acceptable(score, first_calls[0][2]) else "WRONG ANSWER",
                f"{median * statistics.median(rates) / floor:.3g}" if floor else "",
                f"{first:.2f}",
                f"{peak:.0f}",
                f"{score:.5g}",
            ]
            for contender, median, (first, peak, score) in zip(contenders, medians, first_calls, strict=True)
        ],
    )
