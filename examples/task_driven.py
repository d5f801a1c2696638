"""Trains a dictionary through a classifier's loss (Mairal et al. 2012), on scikit-learn's digits.

Both runs start from the same unsupervised dictionary and train the same linear classifier on its
lasso codes. In the second, the gradient also reaches the atoms.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from common import command_line, save
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import normalize

import jaxdict as jd

arguments = command_line(__doc__).parse_args()
ATOMS, STEPS = 16, 20 if arguments.small else 1000
images, digits = load_digits(return_X_y=True)
X, test, y, truth = train_test_split(normalize(images - images.mean(1, keepdims=True)), digits, random_state=0)

key = jax.random.key(0)
learner = jd.Alternating(jd.Lasso(0.1), jd.BlockDescent())
state, _ = jd.fit(learner, learner.init(jd.sample_dictionary(key, X, ATOMS)), X, key=key, steps=100)
start = jd.nn.SparseCoding(learner.coder, state.dictionary), eqx.nn.Linear(ATOMS, 10, key=key)


def logits(model, X):
    coding, linear = model
    return jax.vmap(linear)(coding(X))


def loss(model):
    return optax.softmax_cross_entropy_with_integer_labels(logits(model, X), y).mean()


@jax.jit
def train(coding_rate):
    rates = {"coding": optax.adam(coding_rate), "linear": optax.adam(0.1)}
    optimiser = optax.multi_transform(rates, ("coding", "linear"))

    def step(state, _):
        model, moments = state
        change, moments = optimiser.update(jax.grad(loss)(model), moments)
        model = optax.apply_updates(model, change)
        return (model, moments), jnp.mean(logits(model, test).argmax(1) == truth)

    (model, _), accuracy = jax.lax.scan(step, (start, optimiser.init(start)), length=STEPS)
    return model[0].atoms, accuracy


figure, axes = plt.subplots(1, 3, figsize=(13, 4.3), layout="constrained")
for name, rate, ax in zip(("unsupervised", "task-driven"), (0.0, 3e-4), axes[1:], strict=True):
    atoms, accuracy = train(rate)
    print(f"{name}: test accuracy {accuracy[-1]:.3f}")
    axes[0].plot(accuracy, label=name)
    jd.plot.atoms(atoms, ax=ax).set_title(name)
axes[0].set(xlabel="step", ylabel="test accuracy", ylim=(0.8, 1))
axes[0].legend()
save(figure, arguments, "task_driven.png")
