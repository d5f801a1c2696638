"""Estimators with scikit-learn's interface. Needs the `sklearn` extra."""

from .._core.extras import require_extra

require_extra("sklearn", "sklearn")

from .classification import FDDLClassifier, MixedRateClassifier
from .decomposition import DictionaryLearning, SparseCoder
from .tables.explaining import Explanation

__all__ = ["DictionaryLearning", "Explanation", "FDDLClassifier", "MixedRateClassifier", "SparseCoder"]
