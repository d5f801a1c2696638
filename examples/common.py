"""The command line and picture handling that the examples share."""

import argparse
from pathlib import Path

import cv2
import matplotlib.pyplot as plt
import numpy as np
from skimage import data

import jaxdict as jd


def command_line(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for pictures (output)")
    parser.add_argument("--small", action="store_true", help="run at a small size, as a quick check")
    return parser


def photograph(small):
    """scikit-image's cameraman, in floating point from 0 to 255."""
    return read_picture(None, data.camera, small).astype(np.float32)


def read_picture(path, default, small):
    """A grey or RGB picture, upright, in the file's own depth and units. With no path it is `default()`."""
    if path is None:
        image = default()
    elif (image := cv2.imread(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)) is None:
        raise SystemExit(f"cannot read a picture from {path}")
    else:
        image = _swap_red_and_blue(image)
    return image[len(image) // 5 :, image.shape[1] // 3 :][:64, :64] if small else image


def write_picture(image, like, arguments, stem):
    """In the depth and units of `like`, with no lossy compression."""
    image = np.asarray(image)
    if like.dtype.kind in "iu":
        image = image.round().clip(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
    path = _output(arguments, stem + (".png" if like.dtype in (np.uint8, np.uint16) else ".tiff"))
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE] if path.suffix == ".tiff" else []
    if not cv2.imwrite(str(path), _swap_red_and_blue(image.astype(like.dtype)), plain):
        raise SystemExit(f"cannot write {path}")
    print(f"wrote {path}")


def _swap_red_and_blue(image):
    return image[..., ::-1] if image.ndim == 3 else image


def display_range(image):
    """What is drawn as black and as white."""
    return (0, 255) if image.dtype == np.uint8 else (float(image.min()), float(image.max()))


def side_by_side(panels, original, scored=True):
    """A figure of titled images, drawn in the range of `original`, with each one's PSNR against it."""
    black, white = display_range(original)
    figure, axes = plt.subplots(1, len(panels), figsize=(5.3 * len(panels), 5.6), layout="constrained")
    for ax, (title, image) in zip(axes, panels.items(), strict=True):
        if scored and image is not original:
            title = f"{title}: {jd.metrics.psnr(original, image, white - black):.2f} dB"
            print(title)
        ax.imshow(np.clip((np.asarray(image, float) - black) / (white - black), 0, 1), cmap="gray", vmin=0, vmax=1)
        ax.set(title=title)
        ax.set_axis_off()
    return figure


def save(figure, arguments, name):
    figure.savefig(_output(arguments, name), dpi=100, bbox_inches="tight")
    print(f"wrote {arguments.output / name}")


def _output(arguments, name):
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments.output / name
