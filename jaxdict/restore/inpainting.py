"""Fills in the missing entries of a whole signal."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from .._core.checks import Data, as_count, as_key, as_mask, is_traced, is_visible, require_finite, working_dtype
from .._core.grid import Grid
from .._runtime.host import namespace, on_host, to_host
from ..learners.dictionaries import dct_dictionary
from .arrays import blur, product, spread
from .hold_out import aliasing, trial, weigh
from .layout import ChannelAxis, Layout, as_complex, as_real, checked_layout, find_sensors
from .patch_filling import fill_patches, learn_prior
from .patching import as_whole_signal, checked_grid, suiting, usual_atoms
from .preparing import require_digits
from .search import searches
from .smoothing import fill_smoothly
from .splitting import alternate

_OVERLAP = 16
_ROUNDS = 5
# The first and last levels of the passes over groups, as multiples of the fine detail around the holes.
_FIRST_LEVEL = 2.5
_LAST_LEVEL = 0.25
_PRIORS = np.array([0.5, 0.25, 0.3, 1])  # For the smooth fill, the groups', the atoms', and what the last two agree on.
# On a lattice, groups and atoms can take an alias for detail. The trial's holes are no lattice, and so flatter them.
_LATTICE_PRIORS = np.array([20, 0, 0, 0])


def inpaint(
    damaged: Data,
    mask: Data,
    *,
    key: PRNGKeyArray | None = None,
    channel_axis: ChannelAxis = "auto",
    dictionary: Data | None = None,
    patch_shape: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    n_atoms: int | None = None,
    steps: int = 20,
    progress: bool = False,
) -> Inexact[Array, "..."]:
    """Fills in the missing entries of a sound, an image or a video, and keeps the observed ones.

    It starts from the biharmonic fill. Groups of similar patches give a second estimate, and Bayesian coding over
    learned atoms a third. They are weighed by how well each fills copies of the holes, cut where the answer is known.

    Args:
        damaged: Laid out as for `denoise`. Missing entries are never read, and may be NaN.
        mask: True where observed. Of the shape of `damaged`, with or without its channels.
        key: For learning; not needed with a `dictionary`.
        channel_axis: As for `denoise`.
        dictionary: Atoms for flattened patches without their means, to use and not learn.
        patch_shape: As for `denoise`. Larger patches suit sparser observations.
        stride: The step between the patches that are coded.
        n_atoms: How many atoms to learn: by default twice the features, and at least 256.
        steps: K-SVD steps.
        progress: Show progress bars.

    Returns:
        The filled signal, in the shape and units of `damaged`, in floating point.

    Examples:
        >>> clean, mask = np.sin(np.arange(100) / 9), np.arange(100) % 3 > 0
        >>> filled = jd.inpaint(np.where(mask, clean, np.nan), mask, dictionary=jd.dct_dictionary(16, 32))
        >>> np.allclose(filled, clean, atol=0.1)
        True

    References:
        [Mairal et al. 2008](references.md#restoration-and-layers).
    """
    signal = as_whole_signal("damaged", damaged)
    layout = checked_layout("damaged", signal.shape, channel_axis, patch_shape)
    if channel_axis == "auto" and patch_shape is None:
        layout = suiting(dictionary, find_sensors(layout), layout)
    observed = _checked_mask(mask, signal, layout)
    grid, atoms = checked_grid(layout, patch_shape, stride, dictionary, _OVERLAP // min(layout.channels, 4))
    if isinstance(signal, np.ndarray) and is_visible(observed):
        exact = damaged if isinstance(damaged, np.ndarray) else signal
        require_digits("damaged", exact[np.asarray(observed)], signal)
    if atoms is None:
        count = usual_atoms(math.prod(grid.patch_shape)) if n_atoms is None else as_count("n_atoms", n_atoms)
        atoms = layout.restore_atoms(to_host(dct_dictionary(grid.patch_shape, count)), grid.patch_shape[:-1])
        atoms = atoms.astype(working_dtype(signal))
        key = as_key(key)
        steps = as_count("steps", steps, 0)
    else:
        key = jax.random.key(0) if key is None else as_key(key)
        steps = 0
    return _inpaint(signal, observed, atoms, key, layout, grid, dictionary is not None, steps, bool(progress))


def _checked_mask(mask: Data, signal: Array, layout: Layout) -> Array:
    given = as_whole_signal("mask", mask)
    spatial = tuple(size if axis in layout.axes else 1 for axis, size in enumerate(layout.shape))
    if given.shape != signal.shape and [size for size in given.shape if size > 1] != [s for s in spatial if s > 1]:
        raise ValueError(
            f"mask must have the shape of damaged, {signal.shape}, or that without channels, {layout.size}, got "
            f"{given.shape}; pass channel_axis if the channels are on another axis"
        )
    observed = as_mask(given, given.shape)
    assert observed is not None
    if given.shape != signal.shape:
        observed = namespace(observed).broadcast_to(observed.reshape(spatial), signal.shape)
    if not is_traced(observed):
        if not np.any(np.asarray(observed), axis=layout.axes).all():
            raise ValueError("mask must be True for some entry of every channel; True means observed")
        if not is_traced(signal):
            require_finite(
                "damaged", np.asarray(signal)[np.asarray(observed)], " where mask is True; True means observed"
            )
    return observed


@on_host(4, 5, 6, 7, 8)
def _inpaint(
    damaged: Array,
    mask: Array,
    atoms: Array,
    key: PRNGKeyArray,
    layout: Layout,
    grid: Grid,
    atoms_given: bool,
    steps: int,
    progress: bool,
) -> Array:
    xp = namespace(damaged, mask, atoms)
    dtype = working_dtype(damaged, atoms)
    signal = layout.arrange(damaged.astype(dtype))
    mask = layout.arrange(mask)
    atoms = layout.arrange_atoms(atoms.astype(dtype), grid.patch_shape[:-1])
    units = _spreads(signal, mask)
    if atoms_given:
        atoms = (atoms.reshape(-1, len(units)) * (abs(units).min().astype(dtype) / units)[None]).reshape(atoms.shape)
    units = units[(None,) * len(layout.size)]
    if xp is not np:
        filled = _fill(signal / units, mask, atoms, key, grid, steps, progress)
        return layout.restore(xp.where(mask, signal, units * filled))
    if not mask.all():
        near = _near_holes(mask, grid)
        part = signal[near]
        filled = units * _fill(part / units, mask[near], atoms, key, grid.over(part.shape), steps, progress)
        signal[near] = np.where(mask[near], part, filled)
    return layout.restore(signal)


def _spreads(signal: Inexact[Array, "*size channels"], mask: Array) -> Inexact[Array, " channels"]:
    """The range of each channel, or its size if that is next to nothing. Channels may have different units."""
    xp = namespace(signal, mask)
    planes = xp.where(mask & xp.isfinite(signal), signal, np.nan).reshape(-1, signal.shape[-1]).T
    sizes = xp.nanmax(abs(planes), 1)
    spreads = xp.nanmax(planes.real, 1) / 2 - xp.nanmin(planes.real, 1) / 2 + xp.nanmax(abs(planes.imag), 1)
    spreads = xp.maximum(spreads, 1e-4 * sizes)
    return xp.where(spreads > 0, spreads, 1).astype(signal.dtype)


def _near_holes(mask: Bool[Array, "*size channels"], grid: Grid) -> tuple:
    """An index that leaves out the rows, and the columns, that are farther from any hole than a search reaches."""
    search = searches(mask.ndim - 1)[0]
    kept = []
    for axis, (radius, side) in enumerate(zip(search.radius, search.patch, strict=True)):
        reach = radius + max(side, grid.patch_shape[axis])
        holes = np.flatnonzero(~mask.swapaxes(axis, 0).reshape(mask.shape[axis], -1).all(1))
        places = np.arange(mask.shape[axis])
        kept.append(np.searchsorted(holes, places - reach) < np.searchsorted(holes, places + reach, "right"))
    return np.ix_(*kept)


def _fill(signal: Array, mask: Array, atoms: Array, key: PRNGKeyArray, grid: Grid, steps: int, progress: bool) -> Array:
    xp = namespace(signal, mask)
    axes = signal.ndim - 1
    is_complex = jnp.iscomplexobj(signal)
    usable = mask & xp.isfinite(signal)
    missing = (~usable).repeat(1 + is_complex, -1)
    parts = xp.where(missing, 0, as_real(signal))
    counts = (~missing).sum(tuple(range(axes)), dtype=parts.dtype, keepdims=True)
    means = parts.sum(tuple(range(axes)), keepdims=True) / xp.maximum(counts, 1)
    parts = xp.where(missing, 0, parts - means)

    def as_given(parts: Array) -> Array:
        return as_complex(parts) if is_complex else parts

    def all_fills(smooth: Array, grouped: Array, missing: Array, label: str | None) -> Array:
        seen = ~missing[..., :: 1 + is_complex]
        coded = as_real(fill_patches(as_given(grouped), seen, prior, grid.over(seen.shape), label))
        return xp.stack([smooth, grouped, coded, smooth + _agreed(grouped - smooth, coded - smooth)])

    smooth, grouped = _first_fills(parts, missing, "grouping" if progress else None)
    prior = learn_prior(as_given(grouped), usable, atoms, key, grid, steps, progress)
    fills = all_fills(smooth, grouped, missing, "inpainting" if progress else None)

    truth, lacking, hidden = trial(parts, missing)
    priors = _PRIORS.astype(parts.dtype) + _LATTICE_PRIORS.astype(parts.dtype) * aliasing(lacking, parts.dtype) ** 4
    lacking |= hidden
    tried = all_fills(*_first_fills(xp.where(lacking, 0, truth), lacking, None), lacking, None)
    blend = product(weigh(tried - truth[None], hidden, priors), fills.reshape(len(fills), -1)).reshape(parts.shape)
    return as_given(means + blend)


def _first_fills(parts: Float[Array, "*size channels"], missing: Array, label: str | None) -> tuple[Array, Array]:
    """The biharmonic fill, and what passes over groups of similar patches make of it."""
    xp = namespace(parts, missing)
    smooth = fill_smoothly(parts, missing)
    around = spread(missing.astype(parts.dtype)) * (~missing).astype(parts.dtype)
    detail = smooth - blur(smooth, parts.ndim - 1, 4)
    level = xp.sqrt((around * detail**2).sum() / (around.sum() + 1e-12) + 1e-12)

    def fit(estimate: Array, *_: Array) -> Array:
        return xp.where(missing, 0, smooth - estimate)

    return smooth, alternate(fit, smooth, _FIRST_LEVEL * level, _LAST_LEVEL * level, _ROUNDS, label, missing.any(-1))


def _agreed(first: Float[Array, "*size channels"], second: Array) -> Array:
    """The mean of two changes, shrunk where they differ."""
    mean = (first + second) / 2
    alike, total = (spread(products.sum(-1, keepdims=True)) for products in (first * second, mean**2))
    return mean * (0.3 + 0.7 * alike / (total + 1e-15)).clip(0, 1)
