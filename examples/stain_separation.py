"""Finds the stains of a histology slide from its pixels alone, and separates them.

By the Beer-Lambert law, stains add up in optical density. So their colours are non-negative atoms, and their
concentrations are sparse non-negative codes (Vahadane et al. 2016).
"""

import jax
import numpy as np
from common import command_line, read_picture, save, side_by_side
from skimage import data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own slide; by default one stained with haematoxylin and DAB")
parser.add_argument("--stains", type=int, default=2, help="how many stains it has (2)")
arguments = parser.parse_args()

image = read_picture(arguments.image, data.immunohistochemistry, small=False)
if image.ndim != 3:
    parser.error("the slide must be a colour picture")
image = image[::4, ::4] if arguments.small else image
white = np.percentile(image, 99.5, axis=(0, 1))  # The bare glass.
density = np.maximum(-np.log(np.maximum(image / white, 1 / 255)), 0)
tissue = density[density.max(-1) > 0.15]
if len(tissue) < 100:
    parser.error("the slide has no stained tissue, or no bare glass to compare it with")
tissue /= np.linalg.norm(tissue, axis=1, keepdims=True)  # So that a faint stain counts as much as a dark one.

key = jax.random.key(0)
learner = jd.Alternating(jd.Lasso(0.1, positive=True), jd.BlockDescent(), upkeep=None, constraint=jd.NonNegative())
state = learner.init(jd.sample_dictionary(key, tissue, arguments.stains))
state, _ = jd.fit(learner, state, tissue, key=key, steps=400, batch_size=512)
stains = np.asarray(state.dictionary)
stains = stains[np.argsort(-stains[:, 0])]  # The bluest, which absorbs the most red, comes first.

# The penalty that told the stains apart would shrink their concentrations, so those are found without it.
concentrations = jd.encode(jd.Lasso(0, positive=True), stains, density)
print(f"relative error {jd.metrics.relative_error(density, concentrations.decode(stains)):.3f}")

panels = {"slide": image}
for number, (stain, amounts) in enumerate(zip(stains, np.moveaxis(concentrations.dense(), -1, 0), strict=True), 1):
    print(f"stain {number} absorbs red {stain[0]:.2f}, green {stain[1]:.2f}, blue {stain[2]:.2f}")
    panels[f"stain {number}"] = white * np.exp(-np.asarray(amounts)[..., None] * stain)
save(side_by_side(panels, image, scored=False), arguments, "stain_separation.png")
