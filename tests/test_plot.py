import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import close, normal

import jaxdict as jd


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_each_tile_is_scaled_on_its_own():
    mosaic = jd.plot.atoms([[100, -100, 0, 50], [0.1, 0, 0, 0], [0, 0, 0, 0]]).images[0].get_array()
    close(mosaic[:2], [[1, 0, 1, 1, 0.5], [0.5, 0.75, 1, 0.5, 0.5]])
    assert np.all(mosaic[3:, :2] == 0.5)


@pytest.mark.parametrize(
    ("features", "patch", "mosaic"),
    [(48, (4, 4), (9, 9, 3)), (50, (2, 5, 5), (11, 21)), (96, (2, 4, 4), (9, 17, 3))],
)
def test_colour_and_video_tiles(features, patch, mosaic):
    assert jd.plot.atoms(normal(0, 4, features), patch).images[0].get_array().shape == mosaic


@pytest.mark.parametrize("features", [64, 128])
def test_sounds_are_curves(features):
    assert len(jd.plot.atoms(normal(0, 5, features), 64).lines) == 5


def test_curves_and_histograms():
    history = jd.Info(np.array([3.0, 2, 1]), None, None, None, validation=np.array([np.nan, 4, np.nan]))
    assert [line.get_xydata().tolist() for line in jd.plot.history(history).lines] == [
        [[1, 3], [2, 2], [3, 1]],
        [[2, 4]],
    ]
    codes = jd.encode(jd.OMP(2), np.eye(3), [[1, 0, 0], [1, 0, 1], [2, 0, 1]])
    assert [bar.get_height() for bar in jd.plot.sparsity(codes).patches] == [0, 1, 2]
    assert jd.plot.usage(codes).patches[0].get_data().values.tolist() == [3, 2, 0]


def test_events_are_drawn_where_their_atoms_lie():
    D = np.float32([[[0, 1, 0], [0, 0, 2]], [[1, -1, 0], [0, 0, 0]]])
    values = np.zeros((2, 1, 18), np.float32)
    values[0, 0, 4], values[1, 0, 11] = 3, -2
    codes = jd.conv.Codes(values, np.int32(0))
    ax = jd.plot.events(np.zeros((2, 20)), codes.events(), D)
    first, second = (lines.get_segments()[0].tolist() for lines in ax.collections)
    assert first == [[4, 0], [5, 3], [6, 0]] and second == [[11, -2], [12, 2], [13, 0]]
    assert len(jd.plot.waveforms(D).lines) == 4

    picture = jd.conv.Codes(np.float32(np.arange(35).reshape(1, 5, 7) == 9), np.int32(0))
    ax = jd.plot.events(np.zeros((7, 9, 3)), picture.events(), np.ones((1, 3, 3, 3)))
    assert ax.collections[0].get_offsets().tolist() == [[3, 2]]
    assert jd.plot.atoms(np.ones((4, 3, 5))).images[0].get_array().shape == (7, 11)
