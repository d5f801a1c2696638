import numpy as np
import pytest
from helpers import KEY, close, random_mask
from skimage import data
from skimage.restoration import inpaint_biharmonic

import jaxdict as jd

IMAGE = data.brick()[:64, :64].astype(np.float32)
RANDOM = random_mask(0, IMAGE.shape, 0.4)
ROWS, COLUMNS = np.indices(IMAGE.shape)


def fill(signal, mask, **options):
    damaged = np.where(mask.reshape(mask.shape + (1,) * (signal.ndim - mask.ndim)), signal, np.nan).astype(np.float32)
    filled = np.asarray(jd.inpaint(damaged, mask, key=KEY, **{"stride": 2, "steps": 8} | options))
    assert np.array_equal(filled[mask], signal[mask]) and np.isfinite(filled).all()
    return filled


def psnr(a, b):
    return jd.metrics.psnr(a, b, 255)


@pytest.mark.parametrize("mask", [RANDOM, (ROWS % 16 > 2) & ((ROWS + COLUMNS) % 23 > 1)], ids=["random", "scratches"])
def test_beats_biharmonic_inpainting(mask):
    assert psnr(IMAGE, fill(IMAGE, mask)) > psnr(IMAGE, inpaint_biharmonic(IMAGE * mask, ~mask)) + 1


@pytest.mark.slow
def test_a_given_dictionary_on_both_paths(kernels):
    D = jd.dct_dictionary((6, 6), 64)
    with jd.native.disabled():
        expected = fill(IMAGE, RANDOM, dictionary=D)
    assert psnr(expected, fill(IMAGE, RANDOM, dictionary=D)) > 60 and psnr(IMAGE, expected) > 33


def test_a_wide_hole_gets_a_sensible_fill():
    ramp = (100 + ROWS + COLUMNS).astype(np.float32)
    assert np.abs(fill(ramp, (abs(ROWS - 30) > 14) | (abs(COLUMNS - 30) > 14)) - ramp).max() < 15
    close(fill(ramp, (ROWS == 63) & (COLUMNS == 0)), np.full_like(ramp, 163))


def test_any_units():
    assert psnr(fill(IMAGE, RANDOM), fill(IMAGE * np.float32(1e-20), RANDOM) * 1e20) > 48


@pytest.mark.parametrize(
    ("signal", "axes"),
    [
        (data.astronaut()[80:128, 180:228], 2),
        (data.astronaut()[80:128, 180:228], 3),
        (np.stack([IMAGE[shift : shift + 24, :24] for shift in range(6)]), 3),
    ],
    ids=["colour", "each channel", "video"],
)
@pytest.mark.slow
def test_other_signals(signal, axes):
    assert psnr(signal, fill(signal, random_mask(0, signal.shape[:axes], 0.5))) > 31
