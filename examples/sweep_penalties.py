"""Learns a dictionary for every pair of a penalty and a seed in one `vmap`, and picks by validation.

The signals are noisy mixtures of planted atoms. A dictionary is scored by how well it predicts
entries of the validation signals that were hidden from its coder.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import command_line, save

import jaxdict as jd

arguments = command_line(__doc__).parse_args()
rng = np.random.default_rng(0)
truth = rng.normal(size=(40, 24)) / 24**0.5
X = (rng.normal(size=(3000, 40)) * (rng.random((3000, 40)) < 0.08)) @ truth + 0.06 * rng.normal(size=(3000, 24))
training, validation = X[:2500], X[2500:]
shown = rng.random(validation.shape) < 0.8


def learn(l1, key):
    learner = jd.Alternating(jd.Lasso(l1), jd.BlockDescent())
    state = learner.init(jd.sample_dictionary(key, training, 40))
    D = jd.fit(learner, state, training, key=key, steps=20 if arguments.small else 300, batch_size=256)[0].dictionary
    predicted = jd.encode(learner.coder, D, validation, shown).decode(D)
    return D, jd.metrics.relative_error(validation, predicted, mask=~shown)


penalties, keys = np.geomspace(0.02, 0.8, 10), jax.random.split(jax.random.key(0), 6)
dictionaries, errors = jax.jit(jax.vmap(jax.vmap(learn, (None, 0)), (0, None)))(penalties, keys)
best = np.unravel_index(errors.argmin(), errors.shape)
print(f"best of {errors.size}: l1 = {penalties[best[0]]:.3f}, seed {best[1]}, validation error {errors[best]:.3f}")
print(f"it found {jd.metrics.atoms_recovered(truth, dictionaries[best])} of the 40 planted atoms")

figure, ax = plt.subplots(layout="constrained")
ax.semilogx(penalties, errors, ".-", color="C0", alpha=0.5)
ax.plot(penalties[best[0]], errors[best], "o", color="C3", label="chosen")
ax.set(xlabel="l1", ylabel="relative error on hidden entries", title="one line for each seed")
ax.set_xticks(penalties, [f"{l1:.2g}" for l1 in penalties])
ax.minorticks_off()
ax.legend()
save(figure, arguments, "sweep_penalties.png")
