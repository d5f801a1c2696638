import jax
import numpy as np
import pytest
from helpers import KEY, close, normal, random_mask, slow
from scipy.ndimage import gaussian_filter
from skimage import data
from skimage.restoration import inpaint_biharmonic

import jaxdict as jd
from jaxdict._runtime.launching import side_by_side
from jaxdict.restore.hold_out import aliasing
from jaxdict.restore.smoothing import fill_smoothly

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


@pytest.mark.parametrize("shape", [(40, 50), slow((300,)), slow((9, 12, 10))])
def test_the_start_is_the_biharmonic_fill(shape):
    signal = gaussian_filter(normal(0, *shape), 1)
    missing = ~random_mask(0, shape)
    missing[(slice(3, 20),) * len(shape)] = True
    signal[(0,) * len(shape)], signal[(-1,) * len(shape)] = -9, 9  # scikit-image clips to these.
    missing[(0,) * len(shape)] = missing[(-1,) * len(shape)] = False
    expected = inpaint_biharmonic(signal.astype(float), missing)
    for solve in (fill_smoothly, jax.jit(fill_smoothly)):
        assert np.abs(solve((signal * ~missing)[..., None], missing[..., None])[..., 0] - expected).max() < 0.02


FIELD = 2000 * gaussian_filter(normal(0, 64, 64), 6)
GAPS = {
    "a ramp seen every eighth row": ((ROWS + 2 * COLUMNS).astype(np.float32), ROWS % 8 == 0),
    "a hole in a smooth field": (FIELD, (abs(ROWS - 30.5) > 10) | (abs(COLUMNS - 30.5) > 10)),
}


@pytest.mark.parametrize("name", GAPS)
def test_wide_gaps_are_at_least_biharmonic(name):
    clean, mask = GAPS[name]
    assert psnr(clean, fill(clean, mask)) >= psnr(clean, inpaint_biharmonic(clean * mask, ~mask)) - 0.01


@pytest.mark.slow
@pytest.mark.optimised
def test_learning_does_not_hurt_on_a_regular_mask():
    clean = data.camera()[80:273, 160:353]
    mask = np.indices(clean.shape)[0] % 2 == 0
    learned, unlearned = (psnr(clean, jd.inpaint(clean * mask, mask, key=KEY, steps=steps)) for steps in (20, 0))
    assert learned >= unlearned > 31.5


def test_only_a_lattice_counts_as_aliasing():
    rows, columns = np.indices((80, 80, 1))[:2]
    for missing in (rows % 2 == 1, (rows % 4 > 0) | (columns % 4 > 0)):
        assert aliasing(missing, np.float32) == pytest.approx(1, abs=0.05)
    for missing in (random_mask(0, rows.shape, 0.8), rows < 40, rows < 0):
        assert aliasing(missing, np.float32) < 0.15


@pytest.mark.slow
def test_gaps_in_a_sound_are_bridged():
    time = np.arange(8000)
    clean = (100 * np.sin(time / 3) + 50 * np.sin(time / 23)).astype(np.float32)
    assert psnr(clean, fill(clean, (time + 200) % 900 < 840)) > 40


@pytest.mark.slow
def test_the_work_follows_the_holes(monkeypatch):
    def count(program, calls):
        calls = list(calls)
        tiles[-1] += len(calls)
        return side_by_side(program, calls)

    monkeypatch.setattr("jaxdict.restore.tiles.side_by_side", count)
    tiles = []
    for size in (128, 512):
        tiles.append(0)
        mask = np.ones((size, size), bool)
        mask[50:53, 60:63] = False
        clean = data.astronaut()[:size, :size]
        assert psnr(clean[~mask], fill(clean, mask)[~mask]) > 25
    assert tiles[0] == tiles[1] < 40


def test_nothing_missing_changes_nothing():
    assert np.array_equal(fill(IMAGE, ROWS >= 0), IMAGE)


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
