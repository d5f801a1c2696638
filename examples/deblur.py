"""Removes a known blur from a picture.

A photograph is shaken and given noise first, so that the result can be scored. For a picture of your own that is
already blurred, pass --width, the standard deviation of its Gaussian blur in pixels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from common import command_line, display_range, read_picture, save, side_by_side, write_picture
from jax.scipy.signal import fftconvolve
from skimage import data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own grey or colour picture")
parser.add_argument("--width", type=float, help="the picture is already blurred by a Gaussian this wide")
parser.add_argument("--noise", type=float, help="the error to allow for, in the file's units; more gives fewer ripples")
arguments = parser.parse_args()

image = read_picture(arguments.image, data.chelsea, arguments.small)
if arguments.width:
    reach = int(3 * arguments.width) + 1
    kernel = np.exp(-((np.indices((2 * reach + 1,) * 2) - reach) ** 2).sum(0) / (2 * arguments.width**2))
else:
    reach = 6
    kernel = np.eye(2 * reach + 1)  # A straight shake of the camera.
kernel = kernel / kernel.sum()
if image.ndim == 3:
    kernel = np.dstack([kernel] * 3)
margins = [(reach, reach)] * 2 + [(0, 0)] * (image.ndim - 2)


def blur(scene):
    """A blurred picture holds light from beyond its borders, so the scene is wider than the picture."""
    return fftconvolve(scene, jnp.asarray(kernel), mode="valid", axes=(0, 1))


scene = np.pad(image, margins, "reflect").astype(np.float32)
blurred = image
if not arguments.width:
    blurred = blur(scene) + np.random.default_rng(0).normal(0, np.ptp(display_range(image)) / 128, image.shape)

# Compression, and a blur that is not quite as stated, leave errors that flat places do not show.
unseen = np.ptp(display_range(image)) / 80 if arguments.width else 0
noise_std = arguments.noise or np.hypot(float(jd.estimate_noise(blurred)), unseen)
print(f"allowing for noise of {noise_std:.3g}")
sharp = jd.reconstruct(blurred, blur, scene.shape, noise_std, key=jax.random.key(0), progress=True)
sharp = sharp[reach:-reach, reach:-reach]

write_picture(sharp, image, arguments, "deblurred")
save(side_by_side({"blurred": blurred, "deblurred": sharp}, image, scored=not arguments.width), arguments, "deblur.png")
