"""Fisher-regularised codes over a dictionary of the user's."""

import jax
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import Data, as_count, as_matrix, require_instance, working_dtype
from .._runtime.buckets import bucket
from .._runtime.host import finished, first_rows, is_eager, is_tracing, namespace, padded, to_device, to_host
from .._runtime.sharding import Layout, Shards
from ..learners.batch import Batch, layout_of
from ..learners.padding import padded_data
from .classifier import require_real
from .fddl import FDDL, labelled_signals


def fisher_codes(
    fddl: FDDL, D: Data, X: Data, labels: Data, *, steps: int = 200, start: Data | None = None
) -> Float[Array, "n atoms"]:
    """The codes that minimise `fddl`'s objective over the dictionary `D`, by the iterative projection method.

    Each step is `Z ← soft_threshold(Z − ∇/L, l1/L)`, with momentum. The objective never ends higher than it began.

    Args:
        fddl: The objective's settings.
        D: The atoms, class after class.
        X: Signals, `(signals, features)`.
        labels: The class of each, or -1 to leave it out.
        steps: How many steps to take.
        start: Dense codes to start from; by default zeros.

    Returns:
        The dense codes, `(signals, atoms)`.

    Examples:
        >>> np.allclose(jd.fisher_codes(jd.FDDL(2, 1), np.eye(2), np.eye(2), [0, 1]), np.eye(2), atol=0.02)
        True

    References:
        [Yang et al. 2011](references.md#classification).
    """
    require_instance("fddl", fddl, FDDL, "jd.FDDL(3, 10)")
    if fddl.local:
        raise ValueError("fddl must have local=False; the local rule's codes are in the state that fit returns")
    dictionary = as_matrix("D", D, "atoms")
    require_real("D", dictionary)
    batch = fddl._labelled_batch("X", X, None, labels, dictionary)
    shape = (len(batch.signals), fddl.n_classes * fddl.atoms_per_class)
    if len(dictionary) != shape[1]:
        raise ValueError(f"D must have {shape[1]} atoms, class after class, got shape {dictionary.shape}")
    codes = namespace().zeros(shape, np.float32) if start is None else as_matrix("start", start, "signals")
    if codes.shape != shape:
        raise ValueError(f"start must have shape {shape}, got {codes.shape}")
    steps = as_count("steps", steps)
    if is_tracing():  # Autodiff needs a fixed number of steps.
        return jax.jit(_fisher_codes, static_argnums=(0, 5))(layout_of(batch), fddl, dictionary, batch, codes, steps)
    compiled = jax.jit(_fisher_codes, static_argnums=0)
    if not is_eager(fddl, dictionary, batch, codes):
        arrays = dictionary, batch, codes
        return finished(compiled(layout_of(batch), fddl, *arrays, steps), reading=arrays)
    rows = to_device((padded_data(batch), padded(to_host(codes), (bucket(shape[0]),))), like=batch)
    return first_rows(compiled(Layout(), fddl, dictionary, *rows, steps), shape[0])


def _fisher_codes(layout: Layout, fddl: FDDL, dictionary: Array, batch: Batch, start: Array, steps: int) -> Array:
    def local(shards: Shards, fddl: FDDL, dictionary: Array, batch: Batch, start: Array) -> Array:
        dtype = working_dtype(dictionary, batch.signals)
        signals, labels = labelled_signals(batch, dtype)
        problem = fddl._problem(dictionary.astype(dtype), signals, fddl._classes(labels, shards, dtype))
        return problem.minimise(start.astype(dtype), steps)[0]

    return layout.map(local, (False, False, True, True), True)(fddl, dictionary, batch, start)
