"""Channels, wherever and however many they are."""

import jax
import numpy as np
import pytest
from helpers import KEY, close, normal, random_mask, slow, unit
from scipy.ndimage import gaussian_filter
from skimage import data

import jaxdict as jd

pytestmark = pytest.mark.optimised
COLOUR = data.astronaut()[80:144, 180:250].astype(np.float32)
NOISY = COLOUR + 20 * normal(0, *COLOUR.shape)


def denoise(noisy, noise_std=20, **options):
    return np.asarray(jd.denoise(noisy, noise_std, key=KEY, steps=3, **options))


def psnr(clean, estimate):
    return jd.metrics.psnr(clean, estimate, 255)


def cube():
    """198 bands, which mix four spectra."""
    shares = np.exp(30 * gaussian_filter(normal(1, 40, 44, 4), 3, axes=(0, 1)))
    spectra = 100 + 300 * gaussian_filter(normal(2, 4, 198), 8, axes=1)
    clean = shares / shares.sum(2, keepdims=True) @ spectra
    return clean, clean + 20 * normal(3, *clean.shape)


@pytest.mark.parametrize("channels", [1, slow(2)])
def test_a_sound_with_its_channels_first(channels):
    clean = 100 * np.sin(np.arange(8000) / np.array([[9], [13]])[:channels])
    noisy = clean + 20 * normal(0, *clean.shape)
    restored = denoise(noisy)
    close(restored, denoise(noisy.T).T)
    assert np.std(restored - clean) < 5


def test_a_picture_with_its_channels_anywhere():
    expected = denoise(NOISY)
    close(denoise(NOISY.transpose(2, 0, 1)).transpose(1, 2, 0), expected)
    close(denoise(NOISY.swapaxes(1, 2), channel_axis=1).swapaxes(1, 2), expected)
    close(denoise(NOISY[None])[0], expected)


def test_atoms_are_flattened_in_the_order_of_the_signal():
    first = NOISY.transpose(2, 0, 1)
    atoms = jd.denoising_dictionary(NOISY, 20, key=KEY, steps=3)
    moved = jd.denoising_dictionary(first, 20, key=KEY, steps=3)
    close(moved.reshape(-1, 3, 6, 6).transpose(0, 2, 3, 1).reshape(atoms.shape), atoms)
    close(denoise(first, dictionary=moved), denoise(first))


def test_atoms_are_in_the_units_of_the_channels():
    """Every patch is a multiple of the one atom, so that atom removes nearly all of the noise."""
    colour = np.array([200, 40, -10])
    clean = (-1) ** np.indices((64, 70)).sum(0)[..., None] * colour + np.array([0, 900, 0])
    atom = (clean[:6, :6] - clean.mean((0, 1))).reshape(1, -1)
    noisy = clean + 5 * normal(0, *clean.shape)
    assert np.std(denoise(noisy, 5, dictionary=atom, groups=False) - clean) < 1.3
    units = np.array([1, 8, 1 / 4])
    plain, scaled = (np.asarray(jd.denoising_dictionary(NOISY * u, 20 * u, key=KEY, steps=3)) for u in (1, units))
    assert np.median(np.sum(unit(plain * np.tile(units, 36)) * scaled, 1)) > 0.999


@pytest.mark.slow
def test_no_channel_axis_makes_a_thin_volume():
    assert jd.denoising_dictionary(NOISY, 20, key=KEY, steps=0, channel_axis=None).shape[1] == 4 * 6 * 3
    assert psnr(COLOUR, denoise(NOISY, channel_axis=None)) > psnr(COLOUR, NOISY) + 6


@pytest.mark.slow
@pytest.mark.parametrize("noise_std", [20, None])
def test_alpha_is_kept_and_costs_nothing(noise_std):
    alpha = np.where(np.arange(70) < 30, 90, 255) * np.ones((64, 1))
    restored = denoise(np.dstack([NOISY, alpha]), noise_std)
    close(restored[..., 3], alpha)
    assert psnr(COLOUR, restored[..., :3]) > psnr(COLOUR, denoise(NOISY, noise_std)) - 0.2


@pytest.mark.slow
def test_bands_are_found_at_either_end_and_beat_pca():
    clean, noisy = cube()
    rows = noisy.reshape(-1, 198)
    axes = np.linalg.svd(rows - rows.mean(0), full_matrices=False)[2][:3]
    projected = (rows.mean(0) + (rows - rows.mean(0)) @ axes.T @ axes).reshape(clean.shape)
    restored = denoise(noisy)
    close(restored, denoise(noisy, channel_axis=2))
    close(restored, denoise(noisy.transpose(2, 0, 1)).transpose(1, 2, 0))
    assert min(psnr(clean, restored), psnr(clean, denoise(noisy, None))) > psnr(clean, projected) + 1


@pytest.mark.slow
def test_the_means_of_bands_are_denoised_in_small_patches():
    clean, noisy = cube()
    as_a_volume = psnr(clean, denoise(noisy, patch_shape=(2, 2, 198)))
    assert min(psnr(clean, denoise(noisy, patch_shape=(side, side))) for side in (1, 2)) > as_a_volume


def sensors(count):
    clean = 500 * gaussian_filter(normal(1, 2000, count), 8, axes=0)
    return clean, clean + 20 * normal(2, *clean.shape)


@pytest.mark.slow
def test_a_table_of_sensors_in_their_own_units():
    clean, noisy = sensors(6)
    units = np.array([1, 1000, 0.01, 5, 1, 100])
    assert (denoise(noisy * units, None) / units - clean).std(0).max() < 10
    mask = random_mask(0, clean.shape)
    assert (np.asarray(jd.inpaint(clean * units, mask, key=KEY, steps=2)) / units - clean).std(0).max() < 1


@pytest.mark.slow
def test_many_independent_channels():
    clean, noisy = sensors(35)
    expected = denoise(noisy, channel_axis=1)
    assert np.std(expected - clean) < 9
    assert psnr(expected, jax.jit(lambda x: jd.denoise(x, 20, key=KEY, steps=3, channel_axis=1))(noisy)) > 40


@pytest.mark.slow
def test_a_short_sound():
    clean = 100 * np.sin(np.arange(128) / 8)
    assert np.std(denoise(clean + 20 * normal(0, 128)) - clean) < 12


@pytest.mark.slow
def test_complex_is_as_good_as_two_channels():
    clean = COLOUR[..., 0] * np.exp(1j * np.arange(70) / 20)
    noisy = clean + 20 * normal(0, 64, 70, dtype=np.complex64)
    parts = denoise(np.stack([noisy.real, noisy.imag], -1))
    assert psnr(clean, denoise(noisy, 20 * 2**0.5)) > psnr(clean, parts @ [1, 1j]) - 0.1


@pytest.mark.slow
def test_inpainting_with_channels_first():
    mask = random_mask(0, COLOUR.shape[:2])
    expected = jd.inpaint(COLOUR, mask, key=KEY, steps=2)
    close(jd.inpaint(COLOUR.transpose(2, 0, 1), mask, key=KEY, steps=2).transpose(1, 2, 0), expected)
