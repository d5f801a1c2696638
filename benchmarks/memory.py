"""The peak memory of large jobs, each in a process of its own."""

import multiprocessing

import numpy as np
from skimage import data as photographs

import jaxdict as jd

from . import data
from .harness import KEY, print_table, resident_megabytes, timed


def _measure(job, options):
    seconds, outcome = timed(lambda: job(options))
    return [job.__doc__, f"{resident_megabytes():.0f}", f"{seconds:.1f}", outcome]


def report(options, *jobs):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [pool.apply(_measure, (job, options)) for job in jobs]
    print_table(["", "peak of the process, MB", "seconds, with compiling", ""], rows)


def _denoise(options):
    """denoise 2048×2048"""
    clean = np.tile(photographs.camera(), (4, 4))
    restored = jd.denoise(clean + 25 * data.gaussian(0, 2048, 2048), 25, key=KEY)
    return f"{jd.metrics.psnr(clean, restored, 255):.2f} dB"


def _encode(options):
    """OMP on 2 million signals: 488 MB in, 130 MB out"""
    codes = jd.encode(jd.OMP(8), data.gaussian(0, 256, 64), data.gaussian(1, 2_000_000, 64))
    return f"{np.mean(codes.status == jd.Status.OK):.0%} OK"


def _encode_in_jax(options):
    """the same in pure JAX"""
    with jd.native.disabled():
        return _encode(options)


def memory(options):
    """Peak memory of denoising and coding at large sizes."""
    report(options, _denoise, _encode, _encode_in_jax)


def _large_ksvd(options):
    """K-SVD, two steps: 32,768 atoms of 768 features, 8,192 signals, 32 non-zeros"""
    learner, X = jd.Alternating(jd.OMP(32), jd.KSVD()), data.gaussian(1, options.size(8192), 768)
    errors = jd.fit(learner, learner.init(data.gaussian(0, 32768, 768)), X, key=KEY, steps=2)[1].error
    return f"relative error {errors[0]:.3f}, then {errors[1]:.3f}"


def large_dictionary(options):
    """Peak memory of learning 32,768 atoms, whose Gram matrix alone would take 4.3 GB."""
    report(options, _large_ksvd)


def _stream(options):
    """10 million patches, in batches of about 512"""
    images, rng = data.natural_images(options), np.random.default_rng(0)
    held_out, training = data.draw_patches(images[::4], 4096, rng), [im for i, im in enumerate(images) if i % 4]
    blocks = (data.draw_patches(training, 50_000, rng) for _ in range(options.size(200)))
    learner = jd.Alternating(jd.Lasso(0.15), jd.BlockDescent())
    state = learner.init(data.draw_patches(training, 256, rng))
    state, history = jd.fit_stream(
        learner, state, blocks, key=KEY, batch_size=512, validation=held_out, validate_every=500
    )
    curve, drift = history.validation[499::500], np.abs(np.linalg.norm(state.dictionary, axis=1) - 1).max()
    return (
        f"{float(state.memory.signals):,.0f} seen; {np.sum(~np.isfinite(history.loss))} NaN; "
        f"validation {curve[0]:.5f} to {curve[-1]:.5f}, at best {curve.min():.5f}; norms within {drift:.0e} of 1"
    )


def stream(options):
    """Peak memory and stability of online learning over a long stream, in float32."""
    report(options, _stream)


BENCHMARKS = [memory, large_dictionary, stream]
