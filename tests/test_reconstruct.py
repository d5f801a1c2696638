import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, normal, quick, random_mask
from skimage import data

import jaxdict as jd

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("usual_promotion")]
IMAGE = data.camera()[120:184, 250:314].astype(np.float32)
COLOUR = data.astronaut()[80:144, 180:244].astype(np.float32)
BOX = np.fft.rfft2(np.roll(np.pad(np.ones((5, 5)) / 25, (0, 59)), -2, (0, 1))).astype(np.complex64)
ROWS = np.r_[-5:6, 7, 10, 14, 21, 29, -8, -12, -17, -25]
MATRIX = normal(0, 1500, 64 * 64) / 40


def blur(x):
    return jnp.fft.irfft2(BOX * jnp.fft.rfft2(x))


def scan(x):
    return jnp.fft.fft2(x, norm="ortho")[ROWS]


def project(x):
    """Sums along 24 directions, as a CT scanner takes them."""
    angles = np.arange(24)[:, None, None] * np.pi / 24
    across, along = np.indices((91, 91), np.float32) - 45
    places = [across * np.cos(angles) - along * np.sin(angles), across * np.sin(angles) + along * np.cos(angles)]
    return jax.scipy.ndimage.map_coordinates(x, [(place + 31.5).astype("f") for place in places], 1).sum(2)


CASES = {  # The signal, the operator and the noise.
    "blur": (IMAGE, blur, 2),
    "noise alone": (IMAGE, lambda x: x, 20),
    "upscaling": (IMAGE, lambda x: jax.image.resize(x, (32, 32), "cubic"), 0),
    "Fourier rows": (IMAGE * np.exp(1j * np.arange(64) / 20).astype(np.complex64), scan, 2),
    "half a spectrum": (IMAGE, lambda x: jnp.fft.rfft2(x, norm="ortho")[ROWS], 2),
    "a matrix": (IMAGE, lambda x: MATRIX @ x.ravel(), 3),
    "tomography": (IMAGE, project, 10),
    "a running sum": (IMAGE, lambda x: jax.lax.scan(lambda total, row: (total + row,) * 2, 0 * x[0], x)[1], 15),
    "a colour mosaic": (COLOUR, lambda x: (x * np.eye(3, dtype="f")[(np.indices((64, 64)) % 2).sum(0)]).sum(2), 1),
    "channels first": (COLOUR.transpose(2, 0, 1), blur, 2),
    "sound": (100 * np.sin(np.arange(4096, dtype="f") ** 1.1 / 9), lambda x: jnp.convolve(x, np.ones(7) / 7), 5),
    "video": (np.stack([IMAGE[shift : shift + 24, :28] for shift in range(6)]), lambda x: x[:, ::2] + x[:, 1::2], 2),
}


def measured(clean, operator, noise_std):
    exact = np.asarray(operator(clean))
    return exact + noise_std * normal(1, *exact.shape, dtype=exact.dtype) / (1 + np.iscomplexobj(exact)) ** 0.5


def psnr(clean, estimate):
    return jd.metrics.psnr(clean, estimate, 255)


def best_tikhonov(clean, operator, measurements):
    """Least squares with a penalty on the gradient, at its best weight."""

    @jax.jit
    def solve(weight):
        def loss(x):
            roughness = sum((abs(jnp.diff(x, axis=axis)) ** 2).sum() for axis, size in enumerate(x.shape) if size > 3)
            return (abs(operator(x) - measurements) ** 2).sum() + weight * roughness

        slope, curvature = jax.linearize(lambda x: jax.grad(loss)(x).conj(), jnp.zeros_like(clean))
        return jax.scipy.sparse.linalg.cg(curvature, -slope, tol=1e-7, maxiter=300)[0]

    return max(psnr(clean, solve(weight)) for weight in np.geomspace(1e-3, 3, 8))


@pytest.mark.parametrize("name", quick(CASES, "blur"))
def test_beats_the_best_smooth_solution_with_no_tuning(name):
    clean, operator, noise_std = CASES[name]
    measurements = measured(*CASES[name])
    found = jd.reconstruct(measurements, operator, clean.shape, noise_std, key=KEY)
    assert found.shape == clean.shape and found.dtype == clean.dtype
    assert psnr(clean, found) > best_tikhonov(clean, operator, measurements) + 0.5


@pytest.mark.slow
def test_a_signal_that_is_known_to_be_real_needs_half_of_its_spectrum():
    def half(x):
        return jnp.fft.fft2(x, norm="ortho")[:33]

    measurements = measured(IMAGE, half, 2)
    real, free = (jd.reconstruct(measurements, half, (64, 64), 2, key=KEY, dtype=dtype) for dtype in (float, None))
    assert real.dtype == np.float32 and psnr(IMAGE, real) > psnr(IMAGE, free) + 3


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "gain"), [(1e-20, 1), (1, 1e-12), (1e3, 1e9)])
def test_any_units(unit, gain):
    blurred = measured(IMAGE, blur, 2)
    expected = jd.reconstruct(blurred, blur, (64, 64), 2, key=KEY, steps=3)
    found = jd.reconstruct(blurred * unit * gain, lambda x: gain * blur(x), (64, 64), 2 * unit * gain, key=KEY, steps=3)
    assert psnr(expected, found / unit) > 45


@pytest.mark.slow
def test_a_level_for_each_measurement_beats_one_level():
    levels = np.where(random_mask(0, (64, 64), 0.5), 1, 30)
    blurred = measured(IMAGE, blur, levels)
    each, one = (jd.reconstruct(blurred, blur, (64, 64), std, key=KEY) for std in (levels, 21))
    assert psnr(IMAGE, each) > psnr(IMAGE, one) + 3


@pytest.mark.slow
def test_flat_and_empty_signals():
    for value in (0, 7):
        found = jd.reconstruct(np.full((64, 64), value), blur, (64, 64), 0, key=KEY, steps=1)
        assert np.allclose(found, value, atol=1e-3)


@pytest.mark.slow
def test_an_operator_is_read_afresh_at_each_call():
    def shifted(x):
        return jnp.roll(x, shift, 0)

    for shift in (3, 9):
        assert psnr(IMAGE, jd.reconstruct(np.roll(IMAGE, shift, 0), shifted, (64, 64), 0, key=KEY, steps=1)) > 60


@pytest.mark.slow
def test_jit_and_vmap_over_operators():
    def solve(power):
        def operator(x):
            return jnp.fft.irfft2(abs(BOX) ** power * jnp.fft.rfft2(x))

        return jd.reconstruct(operator(IMAGE), operator, (64, 64), 1, key=KEY, steps=2)

    together = jax.jit(jax.vmap(solve))(np.float32([0.5, 1]))
    assert psnr(solve(0.5), together[0]) > 45 and psnr(solve(1.0), together[1]) > 45


@pytest.mark.slow
def test_a_non_linear_operator_under_jit():
    with pytest.raises(ValueError, match="operator must be linear"):
        jax.jit(lambda y: jd.reconstruct(y, jnp.abs, (64, 64), 1, key=KEY))(IMAGE)
    traced = jax.jit(lambda power: jd.reconstruct(IMAGE[:9, :9], lambda x: x * abs(x) ** power, (9, 9), 1, key=KEY))
    assert np.isnan(traced(1.0)).all()
