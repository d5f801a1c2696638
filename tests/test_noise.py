"""Finding the noise from the signal, and denoising with what was found or given."""

import jax
import numpy as np
import pytest
from helpers import KEY, close, normal, quick, slow
from scipy.ndimage import gaussian_filter
from skimage import data

import jaxdict as jd

pytestmark = pytest.mark.optimised
GREY = data.camera()[40:232, 140:332].astype(np.float32)
COLOUR = data.astronaut()[20:180, 140:300].astype(np.float32)
SIGNALS = {
    "grey": GREY,
    "colour": COLOUR,
    "sound": 100 * np.sin(np.arange(20000) ** 1.1 / 20),
    "video": np.stack([GREY[shift : shift + 64, :64] for shift in range(12)]),
}


def psnr(clean, estimate, peak=255):
    return jd.metrics.psnr(clean, estimate, peak)


def denoise(noisy, noise_std=None):
    return jd.denoise(noisy, noise_std, key=KEY, steps=3)


def correlated(shape, width):
    noise = gaussian_filter(normal(0, *shape), width, axes=(0, 1))
    return noise / noise.std()


@pytest.mark.parametrize("std", [8, 30])
@pytest.mark.parametrize("kind", SIGNALS)
def test_finds_white_noise(kind, std):
    noise = jd.estimate_noise(SIGNALS[kind] + std * normal(0, *SIGNALS[kind].shape))
    assert float(noise) == pytest.approx(std, rel=0.08) and not np.any(noise.gain) and abs(noise.correlation) < 0.05


def test_finds_a_level_for_each_channel():
    levels = np.array([30, 8, 16])
    noisy = COLOUR + levels * normal(0, *COLOUR.shape)
    close(jd.estimate_noise(noisy).std, levels, 0.08)
    close(jd.estimate_noise(noisy.transpose(2, 0, 1)).std, levels, 0.08)


def test_finds_complex_noise():
    noisy = GREY * np.exp(1j * np.arange(192) / 30) + 10 * normal(0, 192, 192, dtype=np.complex64)
    assert float(jd.estimate_noise(noisy)) == pytest.approx(10 * 2**0.5, rel=0.08)


@pytest.mark.parametrize(("peak", "gain", "offset"), [(2, 1, 0), (30, 1, 0), (200, 7, 100)])
def test_finds_photon_noise(peak, gain, offset):
    rates = GREY * peak / 255
    noise = jd.estimate_noise(gain * np.random.default_rng(0).poisson(rates) + offset)
    assert noise.gain == pytest.approx(gain, rel=0.15)
    assert noise.std == pytest.approx(gain * rates.mean() ** 0.5, rel=0.1)


@pytest.mark.parametrize("peak", [200, 1000])
def test_texture_in_the_middle_tones_does_not_hide_photon_noise(peak):
    rates = data.camera()[::2, ::2] * (peak / 255)  # Its grass lies between a flat, dark coat and a flat, bright sky.
    assert jd.estimate_noise(np.random.default_rng(0).poisson(rates)).gain == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("photograph", [data.camera, data.coffee])
def test_finds_correlated_noise(photograph):
    noise = 10 * correlated(photograph().shape, 0.8)
    found = jd.estimate_noise(photograph() + noise)
    assert float(found) == pytest.approx(10, rel=0.25)
    assert found.correlation == pytest.approx(np.mean(noise[1:] * noise[:-1]) / 100, abs=0.1)


def test_a_smooth_field_is_not_taken_for_correlated_noise():
    assert float(jd.estimate_noise(50 * correlated((192, 192), 2) + normal(1, 192, 192))) == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("kind", ["grey", "colour", "sound"])
def test_padding_and_silence_do_not_hide_the_noise(kind):
    noisy = SIGNALS[kind] + 15 * normal(0, *SIGNALS[kind].shape)
    noisy[: len(noisy) * 2 // 5] = 20
    assert float(jd.estimate_noise(noisy)) == pytest.approx(15, rel=0.1)


def test_a_drawing_has_no_noise():
    assert float(jd.estimate_noise(data.shepp_logan_phantom())) < 1e-3 and float(jd.estimate_noise(data.horse())) < 1e-3


@pytest.mark.slow
def test_spots_of_a_few_counts_keep_their_light():
    spots = gaussian_filter(1.0 * (np.random.default_rng(1).random((128, 128)) < 0.002), 2.5)
    rates = 5 * spots / spots.max() + 0.02
    counts = np.random.default_rng(0).poisson(rates)
    found = np.asarray(denoise(counts))
    assert psnr(rates, found) > max(psnr(rates, gaussian_filter(1.0 * counts, width)) for width in (1, 1.5, 2)) - 0.5
    assert found.sum() == pytest.approx(counts.sum(), rel=0.06)


def test_saturated_places_do_not_hide_the_noise():
    assert float(jd.estimate_noise((GREY + 10 * normal(0, 192, 192)).clip(None, 170))) == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize("kind", quick(SIGNALS, "grey"))
def test_no_level_does_as_well_as_the_true_one(kind):
    clean = SIGNALS[kind]
    noisy = clean + 20 * normal(0, *clean.shape)
    assert psnr(clean, denoise(noisy)) > psnr(clean, denoise(noisy, 20)) - 0.15


@pytest.mark.parametrize("peak", [5, slow(200)])
def test_photon_counts_do_as_well_as_with_the_true_transform(peak):
    rates = GREY * peak / 255
    counts = np.random.default_rng(0).poisson(rates)
    by_hand = denoise(2 * np.sqrt(counts + 3 / 8), 1) ** 2 / 4 - 1 / 8
    found = denoise(counts)
    assert psnr(rates, found, peak) > psnr(rates, by_hand, peak) - 0.15
    assert found.mean() == pytest.approx(rates.mean(), rel=0.02)


def test_correlated_noise_is_removed_better_than_white_noise_of_its_level():
    noisy = GREY + 12 * correlated(GREY.shape, 1)
    assert psnr(GREY, denoise(noisy)) > psnr(GREY, denoise(noisy, 12)) + 1.5


@pytest.mark.parametrize("kind", quick(["grey", "colour", "sound"], "grey"))
def test_a_clean_signal_comes_back(kind):
    assert psnr(SIGNALS[kind], denoise(SIGNALS[kind])) > 42


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 7), (40, 40), slow((20, 20, 3))])
def test_a_flat_or_tiny_signal_comes_back(shape):
    close(jd.denoise(np.full(shape, 7), key=KEY, steps=0), np.full(shape, 7))


@pytest.mark.slow
def test_a_level_for_each_channel_or_a_map_beats_one_level():
    levels = np.array([40, 8, 20])
    noisy = COLOUR + levels * normal(0, *COLOUR.shape)
    assert psnr(COLOUR, denoise(noisy, levels)) > psnr(COLOUR, denoise(noisy, 26)) + 2
    levels = np.broadcast_to(np.linspace(2, 50, 192), GREY.shape)
    noisy = GREY + levels * normal(0, *GREY.shape)
    assert psnr(GREY, denoise(noisy, levels)) > psnr(GREY, denoise(noisy, 29)) + 2
    close(denoise(noisy, levels[:1]), denoise(noisy, levels))


def test_an_estimate_serves_for_another_signal_from_the_source():
    rng = np.random.default_rng(0)
    counts, darker = rng.poisson(GREY / 4), rng.poisson(GREY / 12)
    noise = jd.estimate_noise(counts)
    assert np.array_equal(denoise(counts, noise), denoise(counts))
    assert psnr(GREY / 12, denoise(darker, noise)) > psnr(GREY / 12, denoise(darker)) - 0.3


@pytest.mark.slow
def test_jit_and_vmap_find_the_same():
    stack = np.stack([GREY + 10 * correlated(GREY.shape, 0.8), np.random.default_rng(0).poisson(GREY)], dtype="f")
    together = jax.jit(jax.vmap(jd.estimate_noise))(stack)
    for number, noisy in enumerate(stack):
        alone = jd.estimate_noise(noisy)
        for name in ("std", "gain", "correlation"):
            assert getattr(together, name)[number] == pytest.approx(float(getattr(alone, name)), rel=0.02, abs=1e-4)
    atoms = jd.dct_dictionary((8, 8), 64)
    restored = jax.jit(jax.vmap(lambda noisy: jd.denoise(noisy, dictionary=atoms)))(stack)
    assert all(psnr(jd.denoise(x, dictionary=atoms), found) > 50 for x, found in zip(stack, restored, strict=True))
