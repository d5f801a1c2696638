"""Dictionary updates by any optax optimiser."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from .._core.checks import require_instance
from .._core.codes import combine
from .._core.linalg import abs_squared, divide_or_zero, normalise_or, times, zero_missing
from .base import CodedBatch, UpdateRule
from .statistics import code_products


class Gradient(UpdateRule):
    """One optimiser step on `½|X − ZD|² / |X|²`, along the spheres that the atoms lie on.

    Dividing by the batch's energy makes a learning rate independent of the units of the data. Under a
    constraint, each step is projected.

    Args:
        optimiser: Such as `optax.adam(0.01)`. One that needs the loss, or searches along a line, is given
            the loss at fixed codes. A replaced atom's part of the optimiser's state starts afresh.

    Examples:
        >>> learner = jd.Alternating(jd.OMP(1), jd.Gradient(optax.sgd(1.0)), upkeep=None)
        >>> state, _ = jd.fit(learner, learner.init([[1, 0]]), [[3, 4]] * 20, key=jax.random.key(0), steps=20)
        >>> np.allclose(state.dictionary, [[0.6, 0.8]], atol=1e-3)
        True

    References:
        [Olshausen and Field 1997](references.md#learning).
    """

    online: ClassVar[bool] = True
    distributed: ClassVar[bool] = True
    takes_padding: ClassVar[bool] = True
    optimiser: optax.GradientTransformation = eqx.field(static=True)

    def __init__(self, optimiser: optax.GradientTransformation | optax.MultiSteps) -> None:
        self.optimiser = optimiser.gradient_transformation() if isinstance(optimiser, optax.MultiSteps) else optimiser
        require_instance("optimiser", self.optimiser, optax.GradientTransformation, "optax.adam(0.01)")

    def init(self, dictionary: Array) -> optax.OptState:
        return self.optimiser.init(dictionary)

    def update(self, memory: optax.OptState, dictionary: Array, batch: CodedBatch) -> tuple[optax.OptState, Array]:
        energy = batch.energy + batch.inertia.sum()

        def loss(atoms: Array) -> Array:
            change = batch.constraint.unit_atoms(atoms, dictionary) - dictionary
            moved = combine(batch.codes.values, batch.codes.indices, change)
            misfit = abs_squared(batch.residuals - zero_missing(moved, batch.mask))
            return divide_or_zero(
                batch.shards.sum(misfit.sum()) + (batch.inertia[:, None] * abs_squared(change)).sum(), 2 * energy
            )

        gradient = -divide_or_zero(code_products(batch, batch.residuals), energy)
        gradient -= times(dictionary, (gradient * dictionary.conj()).real.sum(1, keepdims=True))
        value = divide_or_zero(batch.shards.sum(abs_squared(batch.residuals).sum()), 2 * energy)
        # optax's own optimisers rely on the usual promotion.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            change, advanced = optax.with_extra_args_support(self.optimiser).update(
                gradient, memory, dictionary, value=value, grad=gradient, value_fn=loss
            )
            moved = advanced, normalise_or(optax.apply_updates(dictionary, change), dictionary)
        # Momentum must not carry the atoms on through a batch that holds nothing.
        return jax.tree.map(
            lambda new, old: jnp.where(batch.energy > 0, jnp.asarray(new, old.dtype), old), moved, (memory, dictionary)
        )

    def restart(self, memory: optax.OptState, dictionary: Array, replaced: Array) -> optax.OptState:
        n_atoms, features = dictionary.shape

        def renew(old: Array, fresh: Array) -> Array:
            if old.shape[-2:] == dictionary.shape:
                rows = replaced[:, None]
            elif old.shape == (n_atoms,) != (features,):  # A factored second moment.
                rows = replaced
            else:
                return old
            return jnp.where(jnp.broadcast_to(rows, old.shape), jnp.asarray(fresh, old.dtype), old)

        return jax.tree.map(renew, memory, self.init(dictionary))
