import jax
import numpy as np
import pytest
from helpers import KEY, close, normal, quick, slow
from scipy.ndimage import gaussian_filter, median_filter
from skimage import data

import jaxdict as jd

IMAGE = data.camera()[100:196, 200:296].astype(np.float32)
NOISY = IMAGE + 25 * normal(0, 96, 96)
DCT = jd.dct_dictionary((8, 8), 256)
TONE = 100 * np.sin(np.arange(6000) ** 1.1 / 20)
SIGNALS = {
    "colour": data.astronaut()[80:144, 180:244],
    "sound": TONE,
    "stereo": np.stack([TONE, TONE[::-1]], 1),
    "video": np.stack([IMAGE[shift : shift + 40, :40] for shift in range(8)]),
    "complex": IMAGE * np.exp(1j * np.arange(96) / 30),
}


def gain(clean, noisy, restored):
    return jd.metrics.psnr(clean, restored, 255) - jd.metrics.psnr(clean, noisy, 255)


def test_learning_beats_the_cosine_atoms_and_groups_beat_both():
    cosines, learned = (jd.denoise(NOISY, 25, groups=False, **given) for given in ({"dictionary": DCT}, {"key": KEY}))
    grouped = jd.denoise(NOISY, 25, key=KEY)
    assert gain(IMAGE, NOISY, learned) > gain(IMAGE, NOISY, cosines) + 0.2 > 7
    assert gain(IMAGE, NOISY, grouped) > gain(IMAGE, NOISY, learned) + 0.2
    assert np.array_equal(jd.denoise(NOISY, 25, dictionary=jd.denoising_dictionary(NOISY, 25, key=KEY)), grouped)


@pytest.mark.optimised
@pytest.mark.parametrize("width", [8, slow(16), slow(32)])
def test_a_smooth_field_gets_no_false_spots(width):
    field = gaussian_filter(normal(0, 256, 256), width)
    restored = np.asarray(jd.denoise(2 * field / field.std() + normal(1, 256, 256), 1, key=KEY))
    assert np.sum(abs(restored - median_filter(restored, 3)) > 0.3) <= 15


@pytest.mark.parametrize("noise_std", [1, None])
def test_digits_that_float32_would_lose(noise_std):
    noisy = 1e8 + normal(0, 32, 32, dtype=float)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jd.denoise(noisy, noise_std, key=KEY)


@pytest.mark.slow
def test_those_digits_are_kept_with_64_bits(x64):
    assert np.std(np.asarray(jd.denoise(1e8 + normal(0, 32, 32, dtype=float), 1, key=KEY, steps=0)) - 1e8) < 0.3


def test_paths_agree(kernels):
    with jd.native.disabled():
        expected = jd.denoise(NOISY, 25, dictionary=DCT)
    assert jd.metrics.psnr(expected, jd.denoise(NOISY, 25, dictionary=DCT), 255) > 65


@pytest.mark.parametrize("kind", quick(SIGNALS, "colour"))
def test_other_signals(kind):
    clean = SIGNALS[kind]
    noisy = clean + 25 * normal(0, *clean.shape)
    restored = jd.denoise(noisy, 25, key=KEY, steps=3)
    assert restored.shape == clean.shape and gain(clean, noisy, restored) > 6


@pytest.mark.parametrize(("scale", "offset"), [(1 / 255, 0), (1e-20, 0), (257, -32768)])
def test_any_units(scale, offset):
    restored = jd.denoise(NOISY * np.float32(scale) + offset, 25 * scale, key=KEY)
    assert jd.metrics.psnr(jd.denoise(NOISY, 25, key=KEY), (restored - offset) / scale, 255) > 45


def test_integers_do_not_wrap():
    noisy = NOISY.clip(0, 255).astype(np.uint8)
    close(jd.denoise(noisy, 25, dictionary=DCT), jd.denoise(noisy.astype(np.float32), 25, dictionary=DCT), 1e-6)


def test_flat_noiseless_and_tiny_signals_come_back():
    close(jd.denoise(np.full_like(IMAGE, 7), 25, key=KEY), np.full_like(IMAGE, 7))
    close(jd.denoise(NOISY, 0, key=KEY), NOISY, 1e-3)
    close(jd.denoise(IMAGE[:3, :7], 0, key=KEY), IMAGE[:3, :7], 1e-3)


def test_a_stride_covers_the_borders():
    restored = jd.denoise(NOISY, 25, dictionary=jd.dct_dictionary((7, 7), 100), stride=3)
    assert gain(IMAGE[-2:], NOISY[-2:], restored[-2:]) > 2


def test_under_vmap_a_nan_stays_where_it_is():
    stack = np.stack([NOISY, NOISY])
    stack[1, 40, 40] = np.nan
    restored = jax.vmap(lambda noisy: jd.denoise(noisy, 25, dictionary=DCT))(stack)
    # Rounding tips a few near ties between the members of a group.
    assert np.abs(restored[0] - jd.denoise(NOISY, 25, dictionary=DCT)).mean() < 1e-2
    assert np.array_equal(np.isnan(restored), np.isnan(stack))
