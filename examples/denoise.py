"""Learns a dictionary from a noisy photograph, and denoises the photograph with it.

Noise is added first, so that the result can be scored. For a picture that is already noisy, pass
--already-noisy and your estimate of --noise.
"""

import imageio.v3 as iio
import jax
import numpy as np
from common import command_line, read_photograph, save, side_by_side

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own grey or colour picture")
parser.add_argument("--noise", type=float, default=25, help="standard deviation, in units of 0 to 255 (25)")
parser.add_argument("--already-noisy", action="store_true", help="add no noise")
arguments = parser.parse_args()

image = read_photograph(arguments.image, arguments.small)
noise = np.random.default_rng(0).normal(0, arguments.noise, image.shape)
noisy = image if arguments.already_noisy else image + noise
patch_shape = (8, 8) if image.ndim == 2 else (6, 6)

print(f"CPU path: {jd.native.describe()}")
D = jd.denoising_dictionary(noisy, arguments.noise, key=jax.random.key(0), patch_shape=patch_shape, progress=True)
denoised = jd.denoise(noisy, arguments.noise, dictionary=D, patch_shape=patch_shape, progress=True).block_until_ready()

figure = side_by_side({"noisy": noisy, "denoised": denoised}, None if arguments.already_noisy else image)
save(figure, arguments, "denoise.png")
save(jd.plot.atoms(D, patch_shape).figure, arguments, "denoise_atoms.png")
iio.imwrite(arguments.output / "denoised.png", np.asarray(denoised).round().clip(0, 255).astype(np.uint8))
print(f"wrote {arguments.output / 'denoised.png'}")
