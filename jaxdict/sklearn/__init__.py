"""Estimators with scikit-learn's interface. Needs the `sklearn` extra."""

from .decomposition import DictionaryLearning

__all__ = ["DictionaryLearning"]
