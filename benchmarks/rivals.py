"""The classifiers that ours are set beside."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler
from sklearn.svm import SVC

SCALERS = StandardScaler, MinMaxScaler, Normalizer
WIDTHS = 0.125, 0.5, 2, 8  # Gamma, times the mean squared distance between rows.
PENALTIES = 1, 10, 100
TUNING_ROWS = 4000


class TunedSVM:
    """An RBF SVM on mean-filled rows, with the best scaler, width and C in three-fold cross-validation."""

    def __init__(self, class_weight=None):
        self.class_weight = class_weight

    def _svm(self, C):
        return SVC(C=C, kernel="precomputed", class_weight=self.class_weight)

    def fit(self, X, y):
        sample = np.random.default_rng(0).permutation(len(y))[:TUNING_ROWS]
        scoring = "balanced_accuracy" if self.class_weight else "accuracy"
        trials = []
        for scaler in SCALERS:
            scaling = make_pipeline(SimpleImputer(), scaler()).fit(X)
            distances = euclidean_distances(scaling.transform(X[sample]), squared=True).astype(float)
            for width in WIDTHS:
                gamma = width / distances.mean()
                kernel = np.exp(-gamma * distances)
                for C in PENALTIES:
                    score = cross_val_score(self._svm(C), kernel, y[sample], cv=KFold(3), scoring=scoring).mean()
                    trials.append((score, scaling, gamma, C))
        _, self.scaling, self.gamma, C = max(trials, key=lambda trial: trial[0])
        self.rows = self.scaling.transform(X)
        self.svm = self._svm(C).fit(self._kernel(X), y)
        return self

    def _kernel(self, X):
        return np.exp(-self.gamma * euclidean_distances(self.scaling.transform(X), self.rows, squared=True))

    def predict(self, X):
        return self.svm.predict(self._kernel(X))


def rivals(class_weight=None):
    return {
        "tuned SVM": TunedSVM(class_weight),
        "boosting": HistGradientBoostingClassifier(class_weight=class_weight, random_state=0),
    }
