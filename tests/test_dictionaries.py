import numpy as np
import pytest
from helpers import KEY, close, normal, unit
from scipy.fft import dct

import jaxdict as jd


def test_a_square_dct_is_the_orthonormal_transform():
    rows, columns = (dct(np.eye(size), norm="ortho").T for size in (4, 6))
    close(jd.dct_dictionary((4, 6), 24), np.kron(rows, columns), 1e-6)


@pytest.mark.parametrize(
    ("shape", "count"), [((8, 8), 256), ((8, 8), 100), (32, 50), ((6, 6, 3), 256), ((9, 2), 40), ((8, 8), 10)]
)
def test_dct_atoms_are_unit_distinct_and_span_what_they_can(shape, count):
    D = np.asarray(jd.dct_dictionary(shape, count))
    close(np.linalg.norm(D, axis=1), np.ones(count))
    assert np.linalg.matrix_rank(D) == min(D.shape) and jd.metrics.coherence(D) < 0.999
    assert np.ptp(D[0]) == 0 and np.abs(D[1:].sum(1)).max() < 1e-5


def test_sampling_takes_each_usable_signal_once_then_random_directions():
    X = normal(0, 7, 30)
    X[1], X[4, 2] = 0, np.nan
    D = np.asarray(jd.sample_dictionary(KEY, X, 9))
    close(np.linalg.norm(D, axis=1), np.ones(9))
    matches = np.abs(D @ unit(X[[0, 2, 3, 5, 6]]).T) > 0.9999
    assert matches.sum(0).tolist() == [1] * 5
