"""Recovers an MRI slice from a quarter of the rows of its Fourier transform.

The slice is given a smooth phase, as a scanner's has, so the picture that is recovered is complex.
"""

import jax
import jax.numpy as jnp
import numpy as np
from common import command_line, read_picture, save, side_by_side
from skimage import data, transform

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", help="your own slice; by default the Shepp-Logan phantom")
parser.add_argument("--share", type=float, default=0.25, help="the share of the rows that is measured (0.25)")
arguments = parser.parse_args()

side = 96 if arguments.small else 256
image = read_picture(arguments.image, lambda: transform.resize(data.shepp_logan_phantom(), (side, side)), small=False)
magnitude = np.atleast_3d(image).mean(2)
down, across = np.meshgrid(*(np.linspace(0, 1, size) for size in magnitude.shape), indexing="ij")
clean = magnitude * np.exp(1j * (3 * across + 2 * down**2))

# Most of the energy is in the rows of low frequency, so those are the likeliest to be measured.
rng = np.random.default_rng(0)
chances = (abs(np.fft.fftfreq(len(clean))) + 0.01) ** -1.5
chances[abs(np.fft.fftfreq(len(clean))) < arguments.share / 6] = 1e9
rows = rng.choice(len(clean), round(arguments.share * len(clean)), replace=False, p=chances / chances.sum())


def scan(picture):
    return jnp.fft.fft2(picture, norm="ortho")[rows]


noise_std = magnitude.max() / 100
noise = rng.normal(0, noise_std / 2**0.5, (len(rows), clean.shape[1], 2)) @ [1, 1j]
measurements = scan(clean) + noise

zero_filled = jnp.fft.ifft2(jnp.zeros(clean.shape, measurements.dtype).at[rows].set(measurements), norm="ortho")
recovered = jd.reconstruct(measurements, scan, clean.shape, noise_std, key=jax.random.key(0), progress=True)

panels = {"original": magnitude, "missing rows as 0": abs(zero_filled), "reconstructed": abs(recovered)}
save(side_by_side(panels, magnitude), arguments, "mri.png")
