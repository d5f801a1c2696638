"""Trains `jd.nn.PatchDenoiser` on train400, and tests it on BSD68."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdict as jd

from . import data
from .harness import KEY, print_table, threaded, timed

NOISE_STD, STEPS, CROPS, SIDE = 25.0, 14_000, 8, 48


def _batch(images, rng):
    corners = zip(rng.integers(len(images), size=CROPS), *rng.integers(180 - SIDE + 1, size=(2, CROPS)), strict=True)
    crops = [images[number][top : top + SIDE, left : left + SIDE] for number, top, left in corners]
    clean = np.stack([np.rot90(crop, rng.integers(4))[:: rng.choice([-1, 1])] for crop in crops])
    return clean, clean + NOISE_STD * rng.standard_normal(clean.shape, np.float32)


def train(images, steps, rate=4e-3):
    model = jd.nn.PatchDenoiser(jd.dct_dictionary((8, 8), 128))
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(schedule))

    def loss(model, clean, noisy):
        return jnp.mean((model(noisy, NOISE_STD) - clean) ** 2) / NOISE_STD**2

    def step(state, batch):
        model, moments = state
        gradients = jax.lax.map(lambda crop: jax.grad(loss)(model, *crop), batch)  # One crop fits in the cache.
        change, moments = optimiser.update(jax.tree.map(lambda leaf: leaf.mean(0), gradients), moments)
        return (optax.apply_updates(model, change), moments), None

    run = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches)[0])
    state, rng = (model, optimiser.init(model)), np.random.default_rng(0)
    for _ in range(-(-steps // 100)):  # Many steps to a call reuse their working memory.
        state = jax.block_until_ready(run(state, tuple(np.stack([_batch(images, rng) for _ in range(100)], axis=1))))
    return state[0]


def trained_denoiser(options):
    """Mean PSNR on BSD68 at σ=25: the trained denoiser, `denoise` and BM3D."""
    import bm3d

    start = time.perf_counter()
    model = train(data.read_images(options.file("train400")), options.size(STEPS))
    print(f"{options.size(STEPS)} steps of training took {(time.perf_counter() - start) / 60:.1f} minutes\n")
    jd.save(options.output / "denoiser.npz", model)

    apply = jax.jit(lambda model, noisy: model(noisy, NOISE_STD))
    methods = {
        "PatchDenoiser": lambda noisy: apply(model, noisy),
        "denoise": lambda noisy: jd.denoise(noisy, NOISE_STD, key=KEY),
        "bm3d": lambda noisy: threaded(lambda: bm3d.bm3d(noisy, NOISE_STD))(),
    }
    rows = []
    for name in (name for name in methods if name not in options.skip):
        scores, times = [], []
        for seed, clean in enumerate(data.read_images(options.file("bsd68"))):
            noisy = clean + NOISE_STD * data.gaussian(seed, *clean.shape)
            seconds, restored = timed(functools.partial(methods[name], noisy))
            scores.append(jd.metrics.psnr(clean, restored, 255))
            times.append(seconds)
        rows.append([name, f"{np.mean(scores):.2f}", f"{np.median(times):.2f}"])
    print_table(["", "PSNR", "seconds an image"], rows)


BENCHMARKS = [trained_denoiser]
