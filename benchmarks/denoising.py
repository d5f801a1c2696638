"""The speed and quality of denoising. Noise is not clipped, and PSNR has peak 255 unless it is given another."""

import functools

import imageio.v3 as iio
import numpy as np
from skimage import data as photographs

import jaxdict as jd

from . import data
from .harness import KEY, Contender, ours, print_table, race, threaded, timed

IMAGES = ("barbara", "boat", "house")
_denoise = functools.partial(jd.denoise, key=KEY)


def _bm3d(noisy, noise_std):
    import bm3d

    return (bm3d.bm3d if noisy.ndim == 2 else bm3d.bm3d_rgb)(noisy, noise_std)


def _mean_psnr(method, images, noise_std):
    draws = (clean + noise_std * data.gaussian(seed, *clean.shape) for seed, clean in enumerate(images))
    scores = [jd.metrics.psnr(clean, method(noisy, noise_std), 255) for clean, noisy in zip(images, draws, strict=True)]
    return f"{np.mean(scores):.2f}"


def denoise(options):
    """Denoising a 512×512 photograph at σ=25, learning included."""
    clean = np.tile(photographs.camera(), (options.size(1), 1))
    noisy = clean + 25 * data.gaussian(0, *clean.shape)

    def score(restored):
        return jd.metrics.psnr(clean, restored, 255)

    contenders = [Contender("bm3d", threaded(lambda: _bm3d(noisy, 25)), score)]
    contenders += ours(lambda: _denoise(noisy, 25), score)
    race(options, contenders, "PSNR", lambda score, peer: score >= peer, floor=denoising_floor(clean.size))


def denoising_floor(pixels):
    """Multiply-adds for the patches that are coded, and for each group's distances, Gram matrix and estimates."""
    coded = (20 * 16384 + 1.25 * pixels / 4) * 256 * 64
    passes = sum(side**2 / stride**2 * (47**2 + 2 * 48**2) for side, stride in [(9, 7), (6, 5), (8, 6)])
    return coded + 1.25 * pixels * passes


def complex_denoise(options):
    """Denoising a complex 512×512 picture, beside the same as two real channels."""
    clean = photographs.camera() * np.exp(1j * np.arange(512) / 80)
    parts = np.stack([clean.real, clean.imag], -1)
    noisy = parts + 18 * data.gaussian(0, *parts.shape)
    joined = noisy @ [1, 1j]
    contenders = [
        Contender(
            "two channels", lambda: _denoise(noisy, 18), lambda x: jd.metrics.psnr(clean, np.dot(x, [1, 1j]), 255)
        ),
        Contender("complex", lambda: _denoise(joined, 18 * 2**0.5), lambda x: jd.metrics.psnr(clean, x, 255)),
    ]
    race(options, contenders, "PSNR", lambda score, peer: score > peer - 0.1)


def denoise_quality(options):
    """Mean PSNR under white noise: with the level given, with none, by plain K-SVD, and by bm3d."""
    set11 = {name: [iio.imread(options.file(f"set11/{name}.png")).astype("f")] * 3 for name in IMAGES}
    colour = photographs.astronaut(), photographs.chelsea(), photographs.coffee(), photographs.rocket()
    sets = {name: data.read_images(options.file(name)) for name in ("bsd68", "set11")} | {"colour": colour} | set11
    methods = {
        "jaxdict": _denoise,
        "no level": lambda noisy, _: _denoise(noisy),
        "K-SVD": functools.partial(_denoise, groups=False),
        "bm3d": _bm3d,
    }
    methods = {name: method for name, method in methods.items() if name not in options.skip}
    rows = (
        [name, std, *(_mean_psnr(method, images, std) for method in methods.values())]
        for name, images in sets.items()
        if name not in options.skip
        for std in (10 if name in IMAGES else 15, 25, 50)
    )
    print_table(["", "σ", *methods], rows)


def camera_noise(options):
    """Mean PSNR on real camera shots with no level given, and on clean photographs against themselves."""
    scores = {}
    for path in sorted(options.file("cc15").glob("*_real.png")):
        noisy, clean = iio.imread(path), iio.imread(path.with_name(path.name.replace("_real", "_mean")))
        scores[path.stem] = [jd.metrics.psnr(clean, x, 255) for x in (noisy, _denoise(noisy))]
    groups = {"all": list(scores.values()), "not tuned on": [row for name, row in scores.items() if "_1_" not in name]}
    print_table(["", "noisy", "jaxdict"], ([name, *np.mean(rows, 0).round(2)] for name, rows in groups.items()))
    changes = [jd.metrics.psnr(x, _denoise(x), 255) for x in data.read_images(options.file("bsd68"))]
    print("\nclean BSD68, least, tenth percentile and median:", np.percentile(changes, [0, 10, 50]).round(1))


def _bm3d_on_counts(counts):
    """With the Anscombe transform, and the closed form of its unbiased inverse."""
    stable = np.maximum(_bm3d(2 * np.sqrt(counts + 3 / 8), 1), 1.5**0.5)
    return stable**2 / 4 - 1 / 8 + 1.5**0.5 * (1 / (4 * stable) + 5 / (8 * stable**3)) - 11 / (8 * stable**2)


def photon_noise(options):
    """Mean PSNR on Set11 as photon counts, with no level given, beside bm3d with the true transform."""
    images = data.read_images(options.file("set11"))

    def score(method, peak):
        rates = [image * (peak / image.max()) for image in images]
        return np.mean([jd.metrics.psnr(x, method(np.random.default_rng(0).poisson(x)), peak) for x in rates])

    rows = ([peak, *(f"{score(method, peak):.2f}" for method in (_denoise, _bm3d_on_counts))] for peak in (5, 30, 200))
    print_table(["peak", "jaxdict", "bm3d"], rows)


def _best_pca(clean, noisy):
    rows = noisy.reshape(-1, noisy.shape[-1])
    left, values, right = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    fits = (rows.mean(0) + left[:, :rank] * values[:rank] @ right[:rank] for rank in range(1, 30))
    return min(fits, key=lambda fit: np.linalg.norm(fit - clean.reshape(fit.shape))).reshape(clean.shape)


def cubes(options):
    """PSNR on a hyperspectral cube beside PCA at its best rank, and on an MRI volume beside bm4d."""
    import bm4d

    cube = np.load(options.file("samson.npz"))["cube"] / 1402
    volume = np.load(options.file("mni152.npz"))["volume"].astype(np.float32)
    cases = [("samson", cube, 0.03, 1, lambda noisy, _: _best_pca(cube, noisy))]
    cases += [("mni152", volume, std, 255, bm4d.bm4d) for std in (10, 25)]
    rows = []
    for name, clean, std, peak, peer in cases:
        noisy = clean + std * data.gaussian(0, *clean.shape)
        runs = [functools.partial(*call) for call in [(_denoise, noisy, std), (_denoise, noisy), (peer, noisy, std)]]
        cells = (
            f"{jd.metrics.psnr(clean, result, peak):.2f} in {seconds:.1f} s" for seconds, result in map(timed, runs)
        )
        rows.append([name, std, *cells])
    print_table(["", "σ", "jaxdict", "no level", "peer"], rows)


BENCHMARKS = [denoise, complex_denoise, denoise_quality, camera_noise, photon_noise, cubes]
