"""Inpainting, deblurring and MRI. PSNR has peak 255."""

import functools

import imageio.v3 as iio
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw
from skimage import data as photographs
from skimage.restoration import inpaint_biharmonic

import jaxdict as jd

from . import data
from .denoising import IMAGES
from .harness import KEY, Contender, print_table, race, timed


def inpaint(options):
    """Inpainting a 256×256 colour photograph under overlaid text, beside denoising it."""
    clean = photographs.astronaut()[:256, 100:356].astype(np.float32)
    canvas = Image.new("1", (256, 256), 1)
    for top in range(4, 256, 28):
        ImageDraw.Draw(canvas).text((2, top), "sparse codes see through this", fill=0, font_size=20)
    mask = np.asarray(canvas)
    damaged = clean * mask[..., None]
    noisy = clean + 25 * data.gaussian(0, *clean.shape)
    score = functools.partial(jd.metrics.psnr, clean, peak=255)
    contenders = [
        Contender("denoise", lambda: jd.denoise(noisy, 25, key=KEY), score),
        Contender("inpaint", lambda: jd.inpaint(damaged, mask, key=KEY), score),
        Contender("biharmonic", lambda: inpaint_biharmonic(damaged, ~mask, channel_axis=-1), score),
    ]
    race(options, contenders, "PSNR", lambda score, _: score > 25)


def inpaint_quality(options):
    """PSNR of `inpaint` with pixels missing at random, beside biharmonic inpainting."""
    rows = []
    for missing in (0.5, 0.8):
        for name in IMAGES:
            clean = iio.imread(options.file(f"set11/{name}.png")).astype(np.float32)
            mask = np.random.default_rng(0).random(clean.shape) >= missing
            seconds, filled = timed(functools.partial(jd.inpaint, clean * mask, mask, key=KEY))
            scores = [jd.metrics.psnr(clean, x, 255) for x in (filled, inpaint_biharmonic(clean * mask, ~mask))]
            rows.append([f"{missing:.0%}", name, *(f"{score:.2f}" for score in scores), f"{seconds:.1f}"])
    print_table(["missing", "image", "jaxdict", "biharmonic", "our seconds"], rows)


@jax.jit
def _total_variation(seen, transfer, weight):
    """Minimises `|transfer * fft2(x) - seen|² / 2 + weight * TV(x)` by ADMM, whose linear step is exact."""
    fft, inverse = (functools.partial(transform, norm="ortho") for transform in (jnp.fft.fft2, jnp.fft.ifft2))
    down, across = (jnp.exp(2j * np.pi * jnp.fft.fftfreq(size)) - 1 for size in seen.shape)
    gradient = jnp.stack(jnp.broadcast_arrays(down[:, None], across[None]))
    threshold = 10
    damping = weight / threshold

    def solve(slopes):
        right = transfer.conj() * seen + damping * (gradient.conj() * fft(slopes)).sum(0)
        return right / (abs(transfer) ** 2 + damping * (abs(gradient) ** 2).sum(0))

    def step(_, state):
        shrunk, dual = state
        slopes = inverse(gradient * solve(shrunk - dual)) + dual
        shrunk = slopes * jnp.maximum(1 - threshold / (jnp.linalg.norm(slopes, axis=0) + 1e-9), 0)
        return shrunk, slopes - shrunk

    shrunk, dual = jax.lax.fori_loop(0, 300, step, (jnp.zeros_like(gradient),) * 2)
    return inverse(solve(shrunk - dual))


def _best_total_variation(clean, seen, transfer):
    """The weight is chosen for each picture, by looking at the answer."""
    weights = np.geomspace(0.02, 3, 14)
    return max(jd.metrics.psnr(clean, _total_variation(seen, transfer, weight), 255) for weight in weights)


def _deblur(clean, kernel):
    wide = np.pad(kernel / kernel.sum(), [(0, size - len(kernel)) for size in clean.shape])
    transfer = np.fft.fft2(np.roll(wide, -(len(kernel) // 2), (0, 1))).astype(np.complex64)

    def blur(x):
        return jnp.fft.ifft2(transfer * jnp.fft.fft2(x)).real

    blurred = blur(clean) + 2 * data.gaussian(0, *clean.shape)
    seconds, sharp = timed(lambda: jd.reconstruct(blurred, blur, clean.shape, 2, key=KEY))
    peer = _best_total_variation(clean, np.fft.fft2(blurred, norm="ortho"), transfer)
    return jd.metrics.psnr(clean, sharp, 255), peer, seconds


def _mri(magnitude, seed):
    """A quarter of the rows: the middle twelfth, and others at random, more often near the middle."""
    size = len(magnitude)
    down, across = np.indices(magnitude.shape) / size
    clean = (magnitude * np.exp(1j * (3 * across + 2 * down**2))).astype(np.complex64)
    frequencies = abs(np.fft.fftfreq(size))
    chances = np.where(frequencies < 1 / 24, 1e9, (frequencies + 0.03) ** -1.5)
    rows = np.random.default_rng(seed).choice(size, size // 4, replace=False, p=chances / chances.sum())

    def scan(x):
        return jnp.fft.fft2(x, norm="ortho")[rows]

    measured = scan(clean) + 2**0.5 * (data.gaussian(seed, len(rows), size, 2) @ np.array([1, 1j], np.complex64))
    seconds, image = timed(lambda: jd.reconstruct(measured, scan, clean.shape, 2, key=KEY))
    seen, transfer = (jnp.zeros_like(clean).at[rows].set(values) for values in (measured, 1))
    return jd.metrics.psnr(clean, image, 255), _best_total_variation(clean, seen, transfer), seconds


def reconstruct(options):
    """Mean PSNR of `reconstruct` at a noise of 2, beside total variation at its best weight."""
    images = data.read_images(options.file("set11"))
    slices = np.load(options.file("mni152.npz"))["slices"]
    gaussian = np.exp(-((np.indices((25, 25)) - 12) ** 2).sum(0) / (2 * 1.6**2))
    cases = {
        "9×9 box": (_deblur(image, np.ones((9, 9))) for image in images),
        "Gaussian of 1.6": (_deblur(image, gaussian) for image in images),
        "a quarter of the Fourier rows": (_mri(magnitude, seed) for seed, magnitude in enumerate(slices)),
    }
    rows = ([name, *(f"{mean:.2f}" for mean in np.mean(list(runs), 0))] for name, runs in cases.items())
    print_table(["", "jaxdict", "total variation", "our seconds"], rows)


BENCHMARKS = [inpaint, inpaint_quality, reconstruct]
