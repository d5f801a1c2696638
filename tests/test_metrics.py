import numpy as np
from helpers import close, normal, unit
from skimage.metrics import peak_signal_noise_ratio

import jaxdict as jd


def test_psnr():
    a, b = normal(0, 20, 20), normal(1, 20, 20)
    close(jd.metrics.psnr(a, b, 7), peak_signal_noise_ratio(a, b, data_range=7))
    close(jd.metrics.psnr(np.zeros(5, np.uint8), np.full(5, 16, np.uint8), 255), 24.05, 1e-3)
    assert jd.metrics.psnr(a, a, 1) == np.inf


def test_relative_error():
    close(jd.metrics.relative_error([3e-30, 4e-30, np.nan], [3e-30, 3e-30, 0], mask=[1, 1, 0]), 0.2)
    assert jd.metrics.relative_error([0, 0], [0, 0]) == 0


def test_usage():
    codes = jd.encode(jd.OMP(2), np.eye(5), np.eye(5)[[1, 1, 1, 4]])
    assert jd.metrics.atom_usage(codes).tolist() == [0, 3, 0, 0, 1]
    assert jd.metrics.usage_concentration(codes) == 0.75


def test_coherence():
    D = normal(0, 1500, 12, dtype=np.complex64)
    close(jd.metrics.coherence(D), np.abs(np.triu(unit(D) @ unit(D).conj().T, 1)).max())


def test_atoms_recovered_ignores_order_sign_and_norm():
    assert jd.metrics.atoms_recovered(np.eye(3), [[0, -5, 0.1], [1, 0, 0], [1, 0, 1]]) == 2
