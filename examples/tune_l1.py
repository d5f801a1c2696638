"""Tunes the lasso's penalty by gradient descent on a denoising error, and checks it against a grid."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from common import command_line, photograph, save

import jaxdict as jd

arguments = command_line(__doc__).parse_args()
clean = jd.patches.extract(photograph(arguments.small), (8, 8), stride=8).reshape(-1, 64)
clean -= clean.mean(1, keepdims=True)
noisy = clean + np.random.default_rng(0).normal(0, 25, clean.shape)
D = jd.dct_dictionary((8, 8), 256)


@jax.jit
def error(log_l1):
    return jnp.mean((jd.encode(jd.Lasso(jnp.exp(log_l1)), D, noisy).decode(D) - clean) ** 2)


value_and_slope = jax.jit(jax.value_and_grad(error))
optimiser, log_l1, path = optax.adam(optax.cosine_decay_schedule(0.3, 40), b1=0.5), jnp.log(300.0), []
moments = optimiser.init(log_l1)
for _ in range(40):
    value, slope = value_and_slope(log_l1)
    path.append((np.exp(log_l1), value))
    change, moments = optimiser.update(slope, moments)
    log_l1 += change

grid = np.geomspace(10, 400, 40)
errors = jax.lax.map(error, np.log(grid))
print(f"by gradient: l1 = {path[-1][0]:.1f}, mean squared error {path[-1][1]:.1f}")
print(f"by grid:     l1 = {grid[errors.argmin()]:.1f}, mean squared error {errors.min():.1f}")

figure, ax = plt.subplots(layout="constrained")
ax.semilogx(grid, errors, label="grid")
ax.plot(*np.transpose(path), "o", markersize=4, label="gradient steps")
ax.set(xlabel="l1", ylabel="mean squared error")
ax.legend()
save(figure, arguments, "tune_l1.png")
