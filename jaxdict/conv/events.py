"""Turns codes into a list of events."""

import numpy as np
import scipy


def list_events(values: np.ndarray, within: int) -> np.recarray:
    """From codes of `(signals, atoms, *sliding axes)`."""
    signals, atoms, *axes = np.unravel_index(np.flatnonzero(values), values.shape)
    amplitudes = values[signals, atoms, *axes]
    positions = np.stack(axes, 1)
    is_negative = np.isrealobj(values) & (amplitudes.real < 0)
    kinds = 2 * (signals * values.shape[1] + atoms) + is_negative
    runs = _runs(np.column_stack([kinds * (within + 1), positions]), within)

    firsts = np.unique(runs, return_index=True)[1]
    sums = np.zeros(len(firsts), values.dtype)
    np.add.at(sums, runs, amplitudes)
    weights = np.abs(amplitudes).astype(float)
    centres = np.stack([np.bincount(runs, weights * axis) / np.bincount(runs, weights) for axis in axes], 1)

    position = ("position", int) if len(axes) == 1 else ("position", int, (len(axes),))
    events = np.recarray(len(firsts), [("signal", int), ("atom", int), position, ("amplitude", values.dtype)])
    events.signal = signals[firsts]
    events.atom = atoms[firsts]
    events.position = centres.round().reshape(events.position.shape)
    events.amplitude = sums
    return events[np.lexsort([events.atom, *centres.round().T[::-1], events.signal])].view(np.recarray)


def _runs(points: np.ndarray, within: int) -> np.ndarray:
    """Numbers the groups of points that are linked by steps of at most `within` along each axis."""
    pairs = scipy.spatial.KDTree(points).query_pairs(within, p=np.inf, output_type="ndarray")
    links = scipy.sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(points), len(points)))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]
