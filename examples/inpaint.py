"""Fills in a photograph that has lost half its pixels, been scratched and been written on.

Everything is learned from the damaged picture alone. To mend a picture of your own, pass --holes: a picture of the
same size that is black but for the places to fill.
"""

import jax
import numpy as np
from common import command_line, read_picture, save, side_by_side, write_picture
from PIL import Image, ImageDraw
from skimage import data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own grey or colour picture")
parser.add_argument("--holes", help="the places to fill; by default damage is added")
parser.add_argument("--missing", type=float, default=0.5, help="the share of pixels lost at random (0.5)")
arguments = parser.parse_args()


def damage(height, width):
    rng = np.random.default_rng(0)
    canvas = Image.new("1", (width, height), 1)
    pen = ImageDraw.Draw(canvas)
    for top in range(20, height, 90):
        pen.text((10, top), "sparse codes see through this " * 4, fill=0, font_size=26)
        pen.line([(rng.integers(width), 0), (rng.integers(width), height)], fill=0, width=3)
    return np.asarray(canvas) & (rng.random((height, width)) >= arguments.missing)


image = read_picture(arguments.image, data.camera, arguments.small)
if arguments.holes:
    mask = ~np.atleast_3d(read_picture(arguments.holes, None, arguments.small)).any(2)
    if mask.shape != image.shape[:2]:
        parser.error(f"--holes must have the picture's size, {image.shape[:2]}, and not {mask.shape}")
else:
    mask = damage(*image.shape[:2])

filled = jd.inpaint(image, mask, key=jax.random.key(0), progress=True)
write_picture(filled, image, arguments, "inpainted")

damaged = image.copy()
damaged[~mask] = 0
panels = {"original": image, "damaged": damaged, "inpainted": filled}
save(side_by_side(panels, image, scored=not arguments.holes), arguments, "inpaint.png")
