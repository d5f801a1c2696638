"""Pictures of dictionaries, training and codes. Needs the `plot` extra."""

import math
from collections.abc import Sequence

from ._core.extras import require_extra

require_extra("plot", "matplotlib")

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from ._core.checks import Data, as_array, as_shape, require_instance
from ._core.codes import Codes
from .conv.geometry import Geometry
from .conv.signals import as_atoms
from .learners.base import Info
from .metrics import atom_usage, usage_concentration


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _tiles(D: Data, patch_shape: int | Sequence[int] | None) -> np.ndarray:
    """The atoms as curves, grey tiles or colour tiles, each scaled to fill -1 to 1."""
    atoms = np.asarray(as_atoms("D", D))
    if atoms.ndim > 2 and patch_shape is None:
        patch_shape = atoms.shape[1:]
    atoms = atoms.reshape(len(atoms), -1)
    atoms = np.abs(atoms) if np.iscomplexobj(atoms) else atoms.astype(float)
    features = atoms.shape[1]
    side = math.isqrt(atoms.shape[1])
    square = (side, side) if side**2 == features else (features,)
    shape = square if patch_shape is None else as_shape("patch_shape", patch_shape)
    if features % math.prod(shape):
        raise ValueError(f"patch_shape {shape} does not fit atoms of {features} features")
    if features > math.prod(shape):
        shape += (features // math.prod(shape),)
    peaks = np.abs(atoms).max(1, keepdims=True)
    tiles = (atoms / np.where(peaks > 0, peaks, 1)).reshape(-1, *shape)
    if len(shape) == 2 and shape[1] <= 4 < shape[0] // 4:  # A sound's channels, end to end.
        return tiles.swapaxes(1, 2).reshape(len(tiles), -1)
    if len(shape) == 4 or (len(shape) == 3 and shape[2] != 3):  # Frames, or channels, side by side.
        return np.concatenate(np.moveaxis(tiles, 3 if len(shape) == 3 and shape[2] <= 4 else 1, 0), axis=2)
    return tiles


def atoms(D: Data, patch_shape: int | Sequence[int] | None = None, ax: Axes | None = None) -> Axes:
    """A mosaic of the atoms, each scaled on its own, with zero as mid-grey.

    Atoms of one axis are drawn as curves, and complex ones by their magnitude.

    Args:
        D: The dictionary, `(atoms, features)`, or convolutional filters such as `(atoms, height, width)`.
        patch_shape: It may leave out the channels. By default it is square if it can be.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Examples:
        >>> len(jd.plot.atoms(jd.dct_dictionary((4, 4), 16)).images)
        1
    """
    tiles = _tiles(D, patch_shape)
    ax = _axes(ax)
    ax.set_axis_off()
    if tiles.ndim == 2:
        columns = math.ceil(math.sqrt(len(tiles) / 2))
        row, column = np.divmod(np.arange(len(tiles)), columns)
        times = np.linspace(0, 0.9, tiles.shape[1])[:, None]
        ax.plot(times + column, 0.45 * tiles.T - row, color="C0", linewidth=0.7)
        return ax
    count, height, width, *colour = tiles.shape
    columns = min(math.ceil(math.sqrt(count * height / width)), count)
    padding = [(0, -count % columns), (1, 0), (1, 0)] + [(0, 0)] * len(colour)
    cells = np.pad((tiles + 1) / 2, padding, constant_values=1).reshape(-1, columns, height + 1, width + 1, *colour)
    mosaic = cells.swapaxes(1, 2).reshape(-1, columns * (width + 1), *colour)[1:, 1:]
    ax.imshow(mosaic, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    return ax


def waveforms(D: Data, time_axis: int | None = None, ax: Axes | None = None) -> Axes:
    """Convolutional atoms as numbered curves, in the colours that `events` gives them. Channels are stacked.

    Args:
        D: The dictionary, `(atoms, *support)`. Complex atoms are drawn by their real parts.
        time_axis: The axis along which an atom slides. By default it is the longest.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Examples:
        >>> [text.get_text() for text in jd.plot.waveforms(np.eye(2, 8)).texts]
        ['atom 0', 'atom 1']
    """
    atoms = np.asarray(as_atoms("D", D)).real.astype(float)
    axis = np.argmax(atoms.shape[1:]) if time_axis is None else range(atoms.ndim - 1)[time_axis]
    traces = np.moveaxis(atoms, 1 + axis, -1).reshape(len(atoms), -1, atoms.shape[1 + axis])
    count, channels, length = traces.shape
    columns = count if channels > 1 and count <= 8 else math.ceil(math.sqrt(count))
    ax = _axes(ax)
    ax.set_axis_off()
    for number, atom in enumerate(traces):
        row, column = divmod(number, columns)
        heights = 0.5 * atom / (np.abs(atom).max() or 1) - np.arange(channels)[:, None] - 0.5
        colour = _colour(number)
        ax.plot(column + np.linspace(0, 0.9, length), 0.85 * heights.T / channels - row, color=colour, linewidth=1)
        ax.text(column, -row, f"atom {number}", color=colour, verticalalignment="bottom")
    ax.set_ylim(-row - 0.9, 0.1 * (row + 1))
    return ax


def events(x: Data, events: np.recarray, D: Data, ax: Axes | None = None) -> Axes:
    """One signal in grey, with its events over it in a colour for each atom.

    Along one sliding axis, each event is its atom at its amplitude, under a mark, and channels are stacked. In a
    picture it is a dot at the atom's centre. To look at a part of a long signal, call `set_xlim` on the result.

    Args:
        x: The signal.
        events: Those of that signal, from `codes.events()`, or some of them.
        D: The dictionary, `(atoms, *support)`.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Examples:
        >>> x, D = [0, 0, 3, -3, 0], [[1, -1]]
        >>> ax = jd.plot.events(x, jd.conv.encode(jd.Lasso(1.0), D, x).events(), D)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['atom 0']
    """
    signal = np.asarray(as_array("x", x))
    atoms = np.asarray(as_atoms("D", D))
    require_instance("events", events, np.recarray, "codes.events()")
    geometry = Geometry.checked(atoms.shape[1:], signal.shape, "x")
    if signal.shape != geometry.size or len(geometry.sliding) > 2:
        raise ValueError(
            f"x must be one signal with one or two sliding axes, got {signal.shape} for atoms of {geometry.support}"
        )
    if len(np.unique(events.signal)) > 1:
        raise ValueError("events must be those of one signal, such as codes[0].events(), got several signals'")
    signal = geometry.arrange(signal, geometry.size)[0].real
    atoms = geometry.arrange(atoms, geometry.support)
    ax = _axes(ax)
    (_draw_on_traces if signal.ndim == 2 else _draw_on_picture)(ax, signal, events, atoms)
    if 0 < len(np.unique(events.atom)) <= 10:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _colour(atom: int) -> str:
    return f"C{atom % 10}"


def _draw_on_traces(ax: Axes, signal: np.ndarray, events: np.recarray, atoms: np.ndarray) -> None:
    spread = float(np.nanmax(signal)) - float(np.nanmin(signal)) or 1.0
    levels = -spread * np.arange(len(signal))[:, None]
    ax.plot((signal + levels).T, color="0.7", linewidth=0.8, zorder=1)
    for number in np.unique(events.atom):
        own = events[events.atom == number]
        heights = (own.amplitude[:, None, None] * atoms[number]).real + levels
        times = np.broadcast_to(own.position[:, None, None] + np.arange(atoms.shape[2]), heights.shape)
        curves = np.stack([times, heights], -1).reshape(-1, atoms.shape[2], 2)
        ax.add_collection(LineCollection(list(curves), color=_colour(number), linewidth=1))
        peaks = own.position + np.abs(atoms[number]).sum(0).argmax()
        marks = np.full(len(own), np.nanmax(signal[0]) + 0.1 * spread)
        ax.plot(peaks, marks, "v", color=_colour(number), label=f"atom {number}")
    ax.set(xlabel="sample", xlim=(0, signal.shape[1]))
    if len(signal) > 1:
        ax.set_yticks(levels[:, 0], map(str, range(len(signal))))  # type: ignore[arg-type]
        ax.set_ylabel("channel")


def _draw_on_picture(ax: Axes, signal: np.ndarray, events: np.recarray, atoms: np.ndarray) -> None:
    ax.imshow(signal.mean(0), cmap="gray")
    for number in np.unique(events.atom):
        own = events[events.atom == number]
        rows, columns = (own.position + (np.array(atoms.shape[2:]) - 1) / 2).T
        areas = 30 * np.abs(own.amplitude) / np.abs(events.amplitude).max()
        ax.scatter(columns, rows, areas, _colour(number), linewidths=0, label=f"atom {number}")


def history(history: Info, ax: Axes | None = None) -> Axes:
    """The training loss at each step, and the validation loss if there is one.

    Args:
        history: From `fit` or `fit_stream`.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Examples:
        >>> figures = np.array([3.0, 2.0, 1.5])
        >>> jd.plot.history(jd.Info(figures, figures, figures, np.zeros(3))).get_ylabel()
        'loss'
    """
    ax = _axes(ax)
    for label, curve in (("training", history.loss), ("validation", history.validation)):
        if curve is not None:
            losses = np.asarray(curve)
            steps = np.flatnonzero(np.isfinite(losses))
            ax.plot(steps + 1, losses[steps], label=label, marker="." if len(steps) < 50 else None)
    ax.set(xlabel="step", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def sparsity(codes: Codes, ax: Axes | None = None) -> Axes:
    """A histogram of the number of atoms in each code.

    Args:
        codes: From `encode`.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Examples:
        >>> jd.plot.sparsity(jd.encode(jd.OMP(1), np.eye(2), [[3, 1], [2, 0]])).get_xlabel()
        'non-zeros'
    """
    ax = _axes(ax)
    counts = np.bincount(np.ravel(codes.nonzeros()))
    ax.bar(np.arange(len(counts)), counts)
    ax.set(xlabel="non-zeros", ylabel="signals")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def usage(codes: Codes, ax: Axes | None = None) -> Axes:
    """How many signals use each atom, from the most used to the least.

    Args:
        codes: From `encode`.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Examples:
        >>> jd.plot.usage(jd.encode(jd.OMP(1), np.eye(2), [[3, 1], [2, 0]])).get_title()
        'top fifth of the atoms: 100% of uses'
    """
    ax = _axes(ax)
    ax.stairs(np.sort(atom_usage(codes))[::-1], fill=True)
    title = f"top fifth of the atoms: {float(usage_concentration(codes)):.0%} of uses"
    ax.set(xlabel="atoms, by use", ylabel="signals", title=title)
    return ax
