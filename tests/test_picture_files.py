"""The examples read a user's file as it is meant, and write it back in its own depth and units."""

import argparse
import importlib.util

import imageio.v3 as iio
import numpy as np
import pytest
import tifffile
from helpers import ROOT, normal, quick, run_python
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data

COLOUR = data.astronaut()[80:144, 180:260]
DEEP = (COLOUR.sum(2) * 80 + np.arange(80)).astype(np.uint16)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif, quality=98, subsampling=0)


PALETTE = Image.fromarray(COLOUR).quantize(64)
FILES = {  # How it is written, and what it shows.
    "16 bits.tiff": (lambda path: tifffile.imwrite(path, DEEP), DEEP),
    "floats.tiff": (lambda path: tifffile.imwrite(path, DEEP / np.float32(257)), DEEP / np.float32(257)),
    "colour floats.tiff": (
        lambda path: tifffile.imwrite(path, COLOUR.astype("f"), photometric="rgb"),
        COLOUR.astype("f"),
    ),
    "16 bits.pgm": (lambda path: path.write_bytes(b"P5 80 64 65535\n" + DEEP.astype(">u2").tobytes()), DEEP),
    "palette.tiff": (PALETTE.save, np.asarray(PALETTE.convert("RGB"))),
    "planar.tiff": (lambda path: tifffile.imwrite(path, COLOUR.transpose(2, 0, 1), photometric="rgb"), COLOUR),
    "alpha.png": (Image.fromarray(COLOUR).convert("RGBA").save, COLOUR),
    "rotated.jpg": (rotated, COLOUR),
    "cmyk.jpg": (lambda path: Image.fromarray(COLOUR).convert("CMYK").save(path, quality=98), COLOUR),
}


@pytest.fixture(scope="module")
def common():
    spec = importlib.util.spec_from_file_location("common", ROOT / "examples/common.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", FILES)
def test_read_and_written_back(name, common, tmp_path):
    write, expected = FILES[name]
    write(tmp_path / name)
    image = common.read_picture(str(tmp_path / name), None, small=False)
    assert image.dtype == expected.dtype and image.shape == expected.shape
    assert np.abs(image.astype(float) - expected).mean() <= 2 * name.endswith("jpg")

    common.write_picture(image.astype(np.float32), image, argparse.Namespace(output=tmp_path / "output"), "copy")
    [path] = (tmp_path / "output").iterdir()
    written = iio.imread(path)
    assert written.dtype == image.dtype and np.array_equal(written, image)


@pytest.mark.slow
def test_the_deblur_example_sharpens_a_jpeg(tmp_path):
    Image.fromarray(gaussian_filter(COLOUR, 1.5, axes=(0, 1))).save(tmp_path / "mine.jpg", quality=80)
    run_python(ROOT / "examples/deblur.py", "mine.jpg", "--width", 1.5, cwd=tmp_path)
    before, after = (
        np.std(1.0 * iio.imread(tmp_path / name) - COLOUR) for name in ("mine.jpg", "output/deblurred.png")
    )
    assert after < 0.9 * before


def test_a_file_that_is_no_picture(common, tmp_path):
    with pytest.raises(SystemExit, match="cannot read a picture from"):
        common.read_picture(str(tmp_path / "none.png"), None, small=False)


@pytest.mark.parametrize("kind", quick(["grey", "colour"], "grey"))
def test_the_denoise_example_needs_no_level(kind, tmp_path):
    clean = DEEP // 2 + 9000 if kind == "grey" else COLOUR // 2 + 64
    std = 2000 if kind == "grey" else 12
    tifffile.imwrite(tmp_path / "mine.tiff", (clean + std * normal(0, *clean.shape)).astype(clean.dtype))
    run_python(ROOT / "examples/denoise.py", "mine.tiff", cwd=tmp_path)
    denoised = iio.imread(tmp_path / "output/denoised.png")
    assert denoised.dtype == clean.dtype and np.std(denoised.astype(float) - clean) < std / 2
