"""Recovers a photograph from a few random measurements of each 8×8 block.

Cosines with OMP are the usual baseline. Against them: atoms and their typical sizes, learned from
other photographs, with sparse Bayesian coding.
"""

import jax
import numpy as np
from common import command_line, read_picture, save, side_by_side
from skimage import color, data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("--rate", type=float, default=0.3, help="measurements for each pixel (0.3)")
arguments = parser.parse_args()

photographs = [255 * color.rgb2gray(photograph) for photograph in (data.astronaut(), data.coffee())]
stride = 16 if arguments.small else 3
patches = np.concatenate([jd.patches.extract(image, (8, 8), stride).reshape(-1, 64) for image in photographs])
patches -= patches.mean(1, keepdims=True)
cosines = jd.dct_dictionary((8, 8), 256)
learner = jd.Alternating(jd.OMP(4), jd.KSVD())
state, _ = jd.fit(learner, learner.init(cosines[1:]), patches, key=jax.random.key(0), steps=30, progress=True)
variances = np.mean(jd.encode(learner.coder, state.dictionary, patches).dense() ** 2, axis=0)

# Blocks keep their means, so the constant atom joins the learned ones, with room for any grey level.
D = np.vstack([cosines[:1], state.dictionary])
bayes = jd.SparseBayes(2.0, steps=3, prior_variances=np.r_[(8 * 128) ** 2, variances])

image = read_picture(None, data.camera, arguments.small)
count = max(round(64 * arguments.rate), 1)
sensing = np.linalg.qr(np.random.default_rng(0).normal(size=(64, count)))[0].T
measurements = jd.sense_blocks(image, sensing)
panels = {
    "original": image,
    "cosines, OMP": jd.recover_blocks(jd.OMP(max(count // 5, 1)), cosines, measurements, sensing, image.shape),
    "learned, Bayes": jd.recover_blocks(bayes, D, measurements, sensing, image.shape),
}
save(side_by_side(panels, image), arguments, "compressed_sensing.png")
