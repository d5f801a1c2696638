"""Estimators with scikit-learn's interface. Needs the `sklearn` extra."""

from .._core.extras import require_extra

require_extra("sklearn", "sklearn")

from .classification import Explanation, FDDLClassifier
from .decomposition import DictionaryLearning, SparseCoder
from .mixed_rates import MixedRateClassifier

__all__ = ["DictionaryLearning", "Explanation", "FDDLClassifier", "MixedRateClassifier", "SparseCoder"]
