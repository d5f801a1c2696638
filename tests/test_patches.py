import numpy as np
import pytest
from helpers import normal
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d

import jaxdict as jd


@pytest.mark.parametrize(
    ("shape", "patch", "stride"),
    [
        ((4, 8), (4, 4), 1),
        ((9, 9), (4, 4), 2),
        ((50,), 7, 7),
        ((50, 2), (8,), 3),
        ((11, 13, 3), (3, 5), (2, 4)),
        ((5, 9, 8), (2, 3, 4), 2),
        ((5, 9, 8, 3), (5, 3, 4), (1, 3, 1)),
    ],
)
def test_assemble_inverts_extract_exactly(shape, patch, stride):
    for signal in (np.ones(shape, np.uint8), normal(0, *shape)):
        assert np.array_equal(jd.patches.assemble(jd.patches.extract(signal, patch, stride), shape, stride), signal)


def test_matches_scikit_learn():
    image = normal(0, 10, 12, 3)
    patches = extract_patches_2d(image, (3, 4))
    assert np.array_equal(jd.patches.extract(image, (3, 4)), patches)
    changed = normal(1, *patches.shape)
    expected = reconstruct_from_patches_2d(changed, image.shape)
    np.testing.assert_allclose(
        jd.patches.assemble(changed, image.shape), expected, atol=1e-6 * np.abs(expected).max(), rtol=0
    )


def test_the_last_patch_is_flush_with_the_border():
    assert jd.patches.extract(np.arange(8), 3, stride=2)[:, 0].tolist() == [0, 2, 4, 5]
