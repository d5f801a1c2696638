"""Fills in a photograph that has lost half its pixels, been scratched and been written on.

The dictionary is learned from the damaged picture alone.
"""

import jax
import numpy as np
from common import command_line, read_photograph, save, side_by_side
from PIL import Image, ImageDraw

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own grey or colour picture")
parser.add_argument("--missing", type=float, default=0.5, help="the share of pixels lost at random (0.5)")
arguments = parser.parse_args()

image = read_photograph(arguments.image, arguments.small)
height, width = image.shape[:2]
rng = np.random.default_rng(0)
canvas = Image.new("1", (width, height), 1)
pen = ImageDraw.Draw(canvas)
for top in range(20, height, 90):
    pen.text((10, top), "sparse codes see through this " * 4, fill=0, font_size=26)
    pen.line([(rng.integers(width), 0), (rng.integers(width), height)], fill=0, width=3)
mask = np.asarray(canvas) & (rng.random((height, width)) >= arguments.missing)
damaged = image.copy()
damaged[~mask] = 0

filled = jd.inpaint(damaged, mask, key=jax.random.key(0), progress=True).block_until_ready()
save(side_by_side({"original": image, "damaged": damaged, "inpainted": filled}, image), arguments, "inpaint.png")
