"""Inputs that several benchmarks share."""

import imageio.v3 as iio
import numpy as np
from skimage import color
from skimage import data as photographs

from .harness import CORES

SPECTRAL_NOISE = 0.005


def read_images(folder):
    return [iio.imread(path).astype(np.float32) for path in sorted(folder.glob("*.png"))]


def natural_images(options):
    if options.data is not None:
        return read_images(options.file("train400"))
    coloured = (photographs.astronaut(), photographs.coffee(), photographs.chelsea())
    return [photographs.camera().astype(np.float32), *(255 * color.rgb2gray(image).astype("f") for image in coloured)]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def draw_patches(images, count, rng):
    """Centred, unit-norm 8×8 patches, without the flat ones."""
    pieces = []
    for image in images:
        windows = np.lib.stride_tricks.sliding_window_view(image, (8, 8))
        rows, columns = (rng.integers(size, size=count * 5 // 4 // len(images) + 2) for size in windows.shape[:2])
        pieces.append(windows[rows, columns].reshape(-1, 64))
    patches = rng.permutation(np.concatenate(pieces))
    patches -= patches.mean(1, keepdims=True)
    return unit(patches[np.linalg.norm(patches, axis=1) > 1][:count])


def patches(options, count, seed=0):
    return draw_patches(natural_images(options), count, np.random.default_rng(seed))


def patch_dictionary(options):
    """256 atoms learned by SPAMS, on other patches than the timed ones."""
    import spams

    X = patches(options, 51200, seed=1)
    D = spams.trainDL(X.T, D=X[:256].T, lambda1=0.15, iter=100, batchsize=512, numThreads=CORES, verbose=False)
    return np.ascontiguousarray(D.T)


def spectra(options, count):
    """A library of nearly parallel spectra, and noisy mixtures of four of them."""
    library = np.load(options.file("usgs_library.npz"))["spectra"].astype(np.float32)
    rng = np.random.default_rng(0)
    materials = library[rng.random((count, len(library))).argsort(1)[:, :4]]
    mixtures = np.einsum("nk,nkf->nf", rng.dirichlet(np.ones(4), count), materials)
    return library, (mixtures + SPECTRAL_NOISE * rng.normal(size=mixtures.shape)).astype(np.float32)


def gaussian(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
