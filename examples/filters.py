"""Learns convolutional filters from photographs, and fills in the missing pixels of another one with them."""

import jax
import numpy as np
from common import command_line, read_picture, save, side_by_side, write_picture
from skimage import data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own grey or colour picture, to damage and fill in")
parser.add_argument("--train", nargs="+", help="your own pictures to learn from, of any sizes")
parser.add_argument("--missing", type=float, default=0.5, help="the share of pixels lost at random (0.5)")
arguments = parser.parse_args()
ATOMS = 16 if arguments.small else 48
SUPPORT = 8, 8
BORDER = 7


def detail(picture):
    """In grey, without the shading, and in units of its own contrast."""
    grey = np.atleast_3d(picture).mean(2)
    grey -= jd.conv.baseline(grey, SUPPORT)
    return np.asarray(grey / grey.std())


sources = [(path, None) for path in arguments.train or ()] or [(None, data.astronaut), (None, data.coffee)]
training = [detail(read_picture(*source, arguments.small)) for source in sources]
key = jax.random.key(0)
learner = jd.conv.Alternating(jd.Lasso(2.0))
state = learner.init(jd.conv.sample_dictionary(key, training, ATOMS, SUPPORT))
state, _ = jd.fit(learner, state, training, key=key, steps=20, progress=True)
save(jd.plot.atoms(state.dictionary).figure, arguments, "filters.png")

image = read_picture(arguments.image, data.camera, arguments.small)
mask = np.random.default_rng(0).random(image.shape[:2]) >= arguments.missing
# Each colour is a signal. A border of missing pixels lets the filters reach past the picture's edges.
planes = np.pad(np.moveaxis(np.atleast_3d(image), 2, 0).astype(np.float32), ((0, 0), (BORDER,) * 2, (BORDER,) * 2))
observed = np.pad(mask, BORDER)
shading = jd.conv.baseline(planes, SUPPORT, observed)
l1 = 0.01 * jd.conv.max_l1(state.dictionary, planes - shading, observed)
codes = jd.conv.encode(jd.Lasso(l1, tolerance=0.01), state.dictionary, planes - shading, observed)


def filled_with(guess):
    inside = np.where(observed, planes, guess)[:, BORDER:-BORDER, BORDER:-BORDER]
    return np.moveaxis(inside, 0, 2).reshape(image.shape)


filled = filled_with(shading + codes.decode(state.dictionary))
write_picture(filled, image, arguments, "filled")
panels = {"original": image, "damaged": filled_with(0), "local means": filled_with(shading), "filters": filled}
save(side_by_side(panels, image), arguments, "filters_fill.png")
