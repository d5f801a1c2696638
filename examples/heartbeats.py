"""Finds the kinds of heartbeat in an ECG, and where each occurs, with no labels.

The ECG is your own file, or else a synthetic one with normal and ventricular beats, drift, noise and a gap.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import command_line, save

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("ecg", nargs="?", help="your own .npy or .csv file, with a row for each sample; NaN is a gap")
parser.add_argument("--rate", type=float, default=360, help="its samples a second (360)")
parser.add_argument("--column", type=int, default=-1, help="the column of the lead to use (the last)")
parser.add_argument("--atoms", type=int, default=6, help="the most kinds to look for (6)")
parser.add_argument("--penalty", type=float, default=0.15, help="l1, as a share of a usual stretch's largest (0.15)")
arguments = parser.parse_args()
RATE = arguments.rate
WIDTH = round(0.7 * RATE)

# Each wave's time from the R peak and its width, in seconds, and its height in millivolts.
WAVES = {
    "normal": [(-0.17, 0.025, 0.15), (-0.025, 0.008, -0.15), (0, 0.01, 1.2), (0.03, 0.01, -0.3), (0.24, 0.045, 0.3)],
    "ventricular": [(0, 0.03, 1.3), (0.07, 0.03, -0.6), (0.25, 0.06, -0.55)],
}


def synthetic_ecg(seconds):
    """The signal, and the time and kind of each beat."""
    rng = np.random.default_rng(0)
    times = np.arange(round(seconds * RATE)) / RATE
    kinds = rng.choice(list(WAVES), int(seconds / 0.9) - 4, p=[0.85, 0.15])
    beats = 0.5 + np.cumsum(rng.uniform(0.75, 1.0, len(kinds)))
    signal = 0.5 * np.sin(2 * np.pi * 0.15 * times) - 1 + 0.04 * rng.normal(size=len(times))
    for beat, kind in zip(beats, kinds, strict=True):
        near = np.flatnonzero(np.abs(times - beat) < 0.5)
        size = rng.uniform(0.85, 1.15)
        for delay, width, height in WAVES[kind]:
            signal[near] += size * height * np.exp(-0.5 * ((times[near] - beat - delay) / width) ** 2)
    signal[(times > beats[7] + 0.4) & (times < beats[9] + 0.4)] = np.nan
    return signal, np.delete(beats, [8, 9]), np.delete(kinds, [8, 9])


if arguments.ecg:
    table = np.load(arguments.ecg) if arguments.ecg.endswith(".npy") else np.genfromtxt(arguments.ecg, delimiter=",")
    ecg = table.reshape(len(table), -1)[:, arguments.column]
else:
    ecg, true_times, true_kinds = synthetic_ecg(60 if arguments.small else 600)

key = jax.random.key(0)
mask = np.isfinite(ecg)
x = ecg - np.asarray(jd.conv.baseline(ecg, WIDTH, mask))
D = jd.conv.sample_dictionary(key, x, arguments.atoms, WIDTH, mask)
# The median over stretches of the record, so that one artefact does not set the penalty.
stretches = zip(np.array_split(x, 9), np.array_split(mask, 9), strict=True)
usual = np.median([jd.conv.max_l1(D, part, seen) for part, seen in stretches])
coder = jd.Lasso(arguments.penalty * usual, positive=True)
learner = jd.conv.Alternating(coder)
D = jd.fit(learner, learner.init(D), x, mask=mask, key=key, steps=30)[0].dictionary

# Spare atoms become variants of one beat. Keep an atom for each kind, and let those settle.
D = D[jd.conv.distinct_atoms(D, jd.conv.encode(coder, D, x, mask))]
learner = jd.conv.Alternating(coder, upkeep=None)
D = np.asarray(jd.fit(learner, learner.init(D), x, mask=mask, key=key, steps=10)[0].dictionary)

events = jd.conv.encode(coder, D, x, mask).events(within=WIDTH // 10)
beats = pd.DataFrame(events).drop(columns="signal")
beats["seconds"] = (events.position + np.abs(D).argmax(1)[events.atom]) / RATE
# A far smaller event only touches up the fit of another beat.
is_beat = beats.amplitude > beats.groupby("atom").amplitude.transform("quantile", 0.9) / 3
beats = beats[is_beat]
for atom, own in beats.groupby("atom"):
    print(f"atom {atom}: {len(own)} beats")
    if not arguments.ecg:
        nearest = np.abs(own.seconds.to_numpy()[:, None] - true_times).argmin(1)
        kind = pd.Series(true_kinds[nearest]).mode()[0]
        found = len(np.unique(nearest[true_kinds[nearest] == kind]))
        print(f"  {kind}: recall {found / np.sum(true_kinds == kind):.3f}, precision {found / len(own):.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(15, 4), width_ratios=(1, 3), layout="constrained")
jd.plot.waveforms(D, ax=left)
jd.plot.events(x, events[is_beat], D, ax=right).set(xlim=(0, 20 * RATE), title="the first 20 seconds")
save(figure, arguments, "heartbeats.png")
beats.to_csv(arguments.output / "heartbeats.csv", index=False)
print(f"the beats are in {arguments.output / 'heartbeats.csv'}")
