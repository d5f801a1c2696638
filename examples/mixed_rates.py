"""Classifies the state of a plant from two time-stamped tables that were logged at different rates.

The data are simulated here, by the function below; they come from no real plant. An electrolysis
cell reports voltage statistics every hour, and its bath is assayed every eight hours. Voltage alone
hardly tells a cold bath from a normal one, but the assay does.
"""

import numpy as np
import pandas as pd
from common import command_line, save
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.model_selection import GroupKFold, cross_val_predict

from jaxdict.sklearn import MixedRateClassifier

arguments = command_line(__doc__).parse_args()


def simulate(days):
    rng = np.random.default_rng(0)
    hours = pd.date_range("2026-01-01", periods=24 * days, freq="h", name="time")
    state = pd.Series(np.repeat(rng.choice(["normal", "cold", "unstable"], days, p=[0.5, 0.3, 0.2]), 24), hours)
    cold, unstable = state == "cold", state == "unstable"
    voltage = pd.DataFrame(
        {
            "volts": 4.1 + 0.05 * cold + rng.normal(0, 0.04, len(hours)),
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
    return voltage.sample(frac=0.97, random_state=0), assay.iloc[::8], state  # The logger drops a few hours.


voltage, assay, state = simulate(days=15 if arguments.small else 90)
table = voltage.join(assay, how="outer")
labels = state[table.index]
print(table.head(10).round(2), end="\n\n")

model = MixedRateClassifier(view_columns=[voltage.columns, assay.columns], random_state=0)
# Hours of one day are alike, so each day stays within one fold.
predicted = cross_val_predict(model, table, labels, groups=table.index.date, cv=GroupKFold(2 if arguments.small else 5))
right = pd.Series(predicted == labels, table.index)
print(f"cross-validated accuracy: {right.mean():.3f}")
print(f"  rows with an assay:     {right[assay.index].mean():.3f}")
print(f"  rows without:           {right.drop(assay.index).mean():.3f}")

display = ConfusionMatrixDisplay.from_predictions(labels, predicted, cmap="Blues", colorbar=False)
display.ax_.set_title("simulated plant, cross-validated")
save(display.figure_, arguments, "mixed_rates.png")
