"""The cost of `grad`, and the gain from `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdict as jd

from . import data
from .harness import KEY, Contender, ours, print_table, race, timed


def gradient(options):
    """A gradient of `encode`, by dictionary, signals and settings, over the time of the forward call."""
    D, rows = data.patch_dictionary(options), []
    coders = {
        "OMP": (jd.OMP(8), 20480),
        "Lasso": (jd.Lasso(0.15), 8192),
        "SparseBayes": (jd.SparseBayes(0.02, steps=10), 512),
    }
    for name, (coder, count) in coders.items():
        arguments = jax.device_put((coder, D, data.patches(options, options.size(count))))
        forward = jax.jit(lambda *arguments: jnp.sum(jd.encode(*arguments).values ** 2))
        backward = jax.jit(jax.grad(forward, (0, 1, 2)))
        for pair in zip(*(ours(functools.partial(f, *arguments), None) for f in (forward, backward)), strict=True):
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves([contender.run() for contender in pair]))
            plain, both = np.median(
                [[timed(contender.run)[0] for contender in pair] for _ in range(options.repeats)], 0
            )
            rows.append([name, pair[0].name, f"{plain:.3g}", f"{both:.3g}", f"{both / plain:.2f}"])
    print_table(["", "path", "forward, s", "gradient, s", "ratio"], rows)


def many_dictionaries(options):
    """64 dictionaries of 32 atoms, each from 256 signals of 16 features: 20 steps of K-SVD with 3 non-zeros."""
    sets, learner = jnp.asarray(data.gaussian(0, options.size(64), 256, 16)), jd.Alternating(jd.OMP(3), jd.KSVD())

    @jax.jit
    def learn(X):
        return jd.fit(learner, learner.init(X[:32]), X, key=KEY, steps=20)[1].error[-1]

    each, together = list(sets), jax.jit(jax.vmap(learn))
    for loop, batched in zip(
        ours(lambda: [learn(X) for X in each], np.mean), ours(lambda: together(sets), np.mean), strict=True
    ):
        contenders = [Contender(f"loop, {loop.name}", loop.run, np.mean), Contender("vmap", batched.run, np.mean)]
        race(options, contenders, "error", lambda score, peer: abs(score / peer - 1) < 0.01)
        print()


BENCHMARKS = [gradient, many_dictionaries]
