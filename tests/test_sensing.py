import numpy as np
import pytest
from helpers import close, normal, planted, slow
from skimage import data

import jaxdict as jd


@pytest.mark.parametrize("dtype", [np.float32, slow(np.complex64)])
def test_sparse_signals_come_back_from_half_their_entries(dtype):
    D, _, X = planted(0, atoms=60, features=48, noise=0, dtype=dtype)
    sensing = normal(1, 24, 48, dtype=dtype)
    measurements = X @ sensing.T
    measurements[0, 0] = np.nan
    recovered = jd.recover(jd.SparseBayes(0.0), D, measurements, sensing)
    close(recovered[1:], X[1:], 2e-3)
    assert np.isnan(recovered[0]).all()
    close(jd.recover(jd.SparseBayes(0.0), D, measurements, sensing, ~np.isnan(measurements))[0], X[0], 2e-3)


def test_blocks_cover_any_size_and_channels():
    image, sensing = data.astronaut()[80:101, 180:210], np.linalg.qr(normal(0, 48, 48))[0]
    measurements = jd.sense_blocks(image, sensing, (4, 4))
    close(measurements[0], sensing @ image[:4, :4].ravel())
    D = jd.dct_dictionary((4, 4, 3), 48)
    close(jd.recover_blocks(jd.OMP(48), D, measurements, sensing, image.shape, (4, 4)), image)
    bayes = jd.SparseBayes(
        1.0,
        prior_variances=np.mean(
            (np.reshape(jd.patches.extract(data.coffee().astype("f"), (4, 4), 9), (-1, 48)) @ D.T) ** 2, 0
        ),
        steps=2,
    )
    halved = jd.recover_blocks(bayes, D, measurements[:, :24], sensing[:24], image.shape, (4, 4))
    assert jd.metrics.psnr(image, halved, 255) > 27
