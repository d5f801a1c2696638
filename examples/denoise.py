"""Finds the noise in a picture, learns a dictionary from that picture, and denoises it.

Your own picture is taken as it is, and written back in its own depth and units. With none, noise is added to a
photograph, so that the result can be scored.
"""

import jax
import numpy as np
from common import command_line, read_picture, save, side_by_side, write_picture
from skimage import data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own grey or colour picture")
parser.add_argument("--noise", type=float, help="add white noise of this standard deviation first, in the file's units")
arguments = parser.parse_args()

image = read_picture(arguments.image, data.camera, arguments.small)
added = 25 if arguments.image is None and arguments.noise is None else arguments.noise
noisy = image + np.random.default_rng(0).normal(0, added, image.shape) if added else image
channel_axis = 2 if image.ndim == 3 else None
patch_shape = (6, 6) if image.ndim == 3 else (8, 8)
layout = {"channel_axis": channel_axis, "patch_shape": patch_shape}

print(f"CPU path: {jd.native.describe()}")
noise = jd.estimate_noise(noisy, channel_axis=channel_axis)
print(f"found {noise}")
D = jd.denoising_dictionary(noisy, noise, key=jax.random.key(0), progress=True, **layout)
denoised = jd.denoise(noisy, noise, dictionary=D, progress=True, **layout)

write_picture(denoised, image, arguments, "denoised")
save(side_by_side({"noisy": noisy, "denoised": denoised}, image, scored=bool(added)), arguments, "denoise.png")
save(jd.plot.atoms(D, patch_shape).figure, arguments, "denoise_atoms.png")
