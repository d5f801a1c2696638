"""One short run for a GPU or TPU: is each method right there, and how fast are the main ones? It needs no data sets."""

import dataclasses
import functools
import importlib.util
import itertools
import time

import jax
import numpy as np
from checks import CHECKS
from skimage import data as photographs

import jaxdict as jd

from . import data
from .coding import gpu_omp
from .denoising import denoising_floor
from .harness import KEY, print_table, product_rate, timed


def _check(name):
    check, limit = CHECKS[name]
    start = time.perf_counter()
    error = check()
    return name, f"{error:.1e}", f"{limit:g}", "ok" if error <= limit else "WRONG", f"{time.perf_counter() - start:.1f}"


def _workloads(options):
    """By name: what to time, and the multiply-adds of its floor."""
    X = data.patches(options, options.size(102400))
    online = jd.Alternating(jd.Lasso(0.15), jd.BlockDescent())
    ksvd = jd.Alternating(jd.OMP(8), jd.KSVD())
    few, some = X[: len(X) // 5], X[: 2 * len(X) // 5]

    def learn(learner, X, **settings):
        return jd.fit(learner, learner.init(X[:256]), X, key=KEY, **settings)[0].dictionary

    yield "ksvd", lambda: learn(ksvd, some, steps=10), 10 * some.size * 256
    yield "online", lambda: learn(online, X, steps=80, batch_size=512), 80 * 512 * 64 * 256
    D = np.asarray(learn(online, X, steps=80, batch_size=512))
    wide, signals = data.unit(data.gaussian(0, 1024, 256)), data.gaussian(1, options.size(5120), 256)
    for name, (atoms, rows, sparsity) in {"omp": (D, X, 8), "omp_gaussian": (wide, signals, 32)}.items():
        floor = len(rows) * atoms.size
        yield name, functools.partial(jd.encode, jd.OMP(sparsity), atoms, rows), floor
        if importlib.util.find_spec("orthogonal_matching_pursuit_gpu"):
            yield (
                f"{name}, by orthogonal-matching-pursuit-gpu",
                functools.partial(gpu_omp, atoms, rows, sparsity),
                floor,
            )
    yield "omp_recursive", lambda: jd.encode(jd.OMP(8, order_recursive=True), D, X), len(X) * D.size
    yield "lasso", lambda: jd.encode(jd.Lasso(0.15), D, few), len(few) * D.size
    yield "bayes", lambda: jd.encode(jd.SparseBayes(0.02, steps=10), D, X[:2048]), 2048 * 11 * D.size * 64
    noisy = photographs.camera() + 25 * data.gaussian(0, 512, 512)
    yield "denoise", lambda: jd.denoise(noisy, 25, key=KEY), denoising_floor(noisy.size)


def _time(name, run, floor):
    first, *warm = (timed(lambda: jax.device_get(run()))[0] for _ in range(4))
    rate = max(product_rate() for _ in range(3))
    return name, f"{np.median(warm):.3g}", f"{np.median(warm) * rate / floor:.3g}", f"{first:.1f}"


def accelerator(options):
    """Checks each coder, rule and restoration against float64 NumPy, and times the main rows. It uses no kernels."""
    wrong = []

    def checks():
        for row in map(_check, CHECKS):
            wrong.extend(row[:1] * ("WRONG" in row))
            yield row

    with jd.native.disabled():
        print_table(["", "error", "limit", "", "seconds"], checks())
        print()
        workloads = _workloads(dataclasses.replace(options, data=None))
        print_table(["", "seconds", "× floor", "first call, s"], itertools.starmap(_time, workloads))
    if wrong:
        raise SystemExit(f"wrong answers from: {', '.join(wrong)}")


BENCHMARKS = [accelerator]
