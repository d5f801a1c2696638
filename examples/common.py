"""The command line and picture handling that the examples share."""

import argparse
from pathlib import Path

import imageio.v3 as iio
import matplotlib.pyplot as plt
import numpy as np
from skimage import data, util

import jaxdict as jd


def command_line(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for pictures (output)")
    parser.add_argument("--small", action="store_true", help="run at a small size, as a quick check")
    return parser


def read_photograph(path, small):
    """A grey or RGB image in units of 0 to 255; by default scikit-image's cameraman."""
    image = 255 * util.img_as_float32(data.camera() if path is None else iio.imread(path, index=0))
    if image.ndim == 3:  # Without any alpha channel.
        image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    return image[len(image) // 5 :, image.shape[1] // 3 :][:64, :64] if small else image


def side_by_side(panels, reference=None):
    """A figure of titled images, with each one's PSNR if there is a reference."""
    figure, axes = plt.subplots(1, len(panels), figsize=(4.6 * len(panels), 4.9), layout="constrained")
    for ax, (title, image) in zip(axes, panels.items(), strict=True):
        if reference is not None and image is not reference:
            title = f"{title}: {jd.metrics.psnr(reference, image, 255):.2f} dB"
            print(title)
        ax.imshow(np.clip(image / 255, 0, 1), cmap="gray", vmin=0, vmax=1)
        ax.set(title=title)
        ax.set_axis_off()
    return figure


def save(figure, arguments, name):
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output / name, dpi=100, bbox_inches="tight")
    print(f"wrote {arguments.output / name}")
