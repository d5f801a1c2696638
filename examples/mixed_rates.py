"""Classifies the state of a plant from two time-stamped tables that were logged at different rates.

It validates a model, stores it, and then explains live rows: one without an assay, one with a dead sensor, and one
from a fault that was never seen.

The data are simulated here, by the function below; they come from no real plant. An electrolysis
cell reports its electrical readings every hour, and its bath is assayed every eight hours. The hourly
readings hardly tell a cold bath from a normal one, but the assay does.
"""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import command_line, save
from sklearn.metrics import ConfusionMatrixDisplay

from jaxdict.sklearn import MixedRateClassifier

arguments = command_line(__doc__).parse_args()


def simulate(days, seed):
    rng = np.random.default_rng(seed)
    hours = pd.date_range("2026-01-01", periods=24 * days, freq="h", name="time")
    shifts = rng.choice(["normal", "cold", "unstable"], 3 * days, p=[0.5, 0.3, 0.2])
    state = pd.Series(np.repeat(shifts, 8), hours)
    cold, unstable = state == "cold", state == "unstable"
    load = rng.normal(0, 1, len(hours))
    electrical = pd.DataFrame(
        {
            "kiloamps": 300 + 5 * load,
            "volts": 4.1 + 0.08 * load + 0.05 * cold + rng.normal(0, 0.04, len(hours)),
            "ripple": 0.02 * np.exp(0.9 * unstable + rng.normal(0, 0.3, len(hours))),
            "drift": rng.normal(0, 1, len(hours)) * (1 + 1.5 * unstable),
        }
    )
    assay = pd.DataFrame(
        {
            "celsius": 960 - 9 * cold + rng.normal(0, 3, len(hours)),
            "alumina": 3 - 0.6 * unstable + rng.normal(0, 0.3, len(hours)),
        }
    )
    return electrical.join(assay.iloc[::8], how="outer"), state


days = 20 if arguments.small else 90
table, labels = simulate(days, seed=0)
print(table.head(10).round(2), end="\n\n")

views = {"electrical": ["kiloamps", "volts", "ripple", "drift"], "assay": ["celsius", "alumina"]}
model = MixedRateClassifier(view_columns=views, class_weight="balanced", progress=True, random_state=0)
model.fit(table, labels)
print(pd.DataFrame(model.choices_), end="\n\n")

later, truth = simulate(days, seed=1)
predicted = model.predict(later)
right = predicted == truth
assayed = later.celsius.notna()
print(f"accuracy on later days: {right.mean():.3f}")
print(f"  rows with an assay:   {right[assayed].mean():.3f}")
print(f"  rows without:         {right[~assayed].mean():.3f}\n")

arguments.output.mkdir(parents=True, exist_ok=True)
stored = arguments.output / "mixed_rates.pickle"
stored.write_bytes(pickle.dumps(model))
model = pickle.loads(stored.read_bytes())

hourly = {"kiloamps": 300, "volts": 4.1, "ripple": 0.02, "drift": 0.2}
live = pd.DataFrame.from_dict(
    {
        "cold bath": hourly | {"volts": 4.15, "celsius": 950, "alumina": 3},
        "no assay yet": hourly | {"ripple": 0.06, "drift": -4},
        "dead voltmeter": hourly | {"volts": 0, "celsius": 950, "alumina": 3},
        "a new fault": hourly | {"kiloamps": 290, "volts": 4.3, "celsius": 975, "alumina": 3},
    },
    orient="index",
)
why = model.explain(live, against="normal")
report = pd.DataFrame({"label": why.label, "against": why.rival, "log odds": why.log_odds}).join(why.views)
report["wild"] = [", ".join(row.index[row]) for _, row in why.wild.iterrows()]
report["novelty"] = model.novelty(live)
print(report.round(1).to_string(), "Novelty over 1 means that a row is like no class.", sep="\n")

figure, (confusion, reasons) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
ConfusionMatrixDisplay.from_predictions(truth, predicted, cmap="Blues", colorbar=False, ax=confusion)
confusion.set_title("simulated plant, later days")
parts = why.columns[:3].rename(index=lambda row: f"{row}: {why.label[row]} over {why.rival[row]}")
parts.T.plot.barh(ax=reasons, title="each reading's part in the decision", xlabel="log odds").invert_yaxis()
save(figure, arguments, "mixed_rates.png")
