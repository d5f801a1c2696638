"""Dictionary updates by any optax optimiser."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..checks import require_instance
from ..linalg import divide_or_zero, normalise_or
from .base import CodedBatch, UpdateRule
from .statistics import code_products


class Gradient(UpdateRule):
    """One optimiser step on `½|X − ZD|² / |X|²`, along the spheres that the atoms lie on.

    Dividing by the batch's energy makes a learning rate independent of the units of the data.

    Args:
        optimiser: Such as `optax.adam(0.01)`.
    """

    online: ClassVar[bool] = True
    optimiser: optax.GradientTransformation = eqx.field(static=True)

    def __check_init__(self) -> None:
        require_instance("optimiser", self.optimiser, optax.GradientTransformation, "optax.adam(0.01)")

    def init(self, dictionary: Array) -> optax.OptState:
        return self.optimiser.init(dictionary)

    def update(self, memory: optax.OptState, dictionary: Array, batch: CodedBatch) -> tuple[optax.OptState, Array]:
        gradient = -divide_or_zero(code_products(batch, batch.residuals), batch.energy)
        gradient -= (gradient * dictionary.conj()).real.sum(1, keepdims=True) * dictionary
        change, advanced = self.optimiser.update(gradient, memory, dictionary)
        moved = advanced, normalise_or(optax.apply_updates(dictionary, change), dictionary)
        # Momentum must not carry the atoms on through a batch that holds nothing.
        return jax.tree.map(
            lambda new, old: jnp.where(batch.energy > 0, new, old).astype(old.dtype), moved, (memory, dictionary)
        )

    def forget(self, memory: optax.OptState, replaced: Array) -> optax.OptState:
        def clear(leaf: Array) -> Any:
            return jnp.where(replaced[:, None], 0, leaf) if leaf.ndim == 2 and len(leaf) == len(replaced) else leaf

        return jax.tree.map(clear, memory)
