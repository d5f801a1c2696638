"""Estimators with scikit-learn's interface. Needs the `sklearn` extra."""

from .classification import FDDLClassifier, MixedRateClassifier
from .decomposition import DictionaryLearning

__all__ = ["DictionaryLearning", "FDDLClassifier", "MixedRateClassifier"]
