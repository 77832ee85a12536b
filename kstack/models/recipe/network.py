"""scikit-learn's perceptron, trained the way that small tabular networks do best."""

import warnings
from math import ceil
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import has_fit_parameter

from kstack.messages import KstackError
from kstack.models.anatomy import fresh
from kstack.problem.types import Array, Table

#: Each stage's share of the epochs, and of the learning rate.
_STAGES = ((0.5, 1.0), (0.3, 0.3), (0.2, 0.05))


class _Annealed(BaseEstimator):  # type: ignore[misc]
    def __init__(self, network: Any) -> None:
        self.network = network

    def _train(self, X: Table, y: Array, weights: Array | None) -> None:
        if self.network.solver == "lbfgs":
            raise KstackError("lbfgs has no learning rate to lower. Use solver='adam'.")
        network, options = fresh(self.network), {}
        random = np.random.RandomState(network.random_state)
        if weights is not None and has_fit_parameter(network, "sample_weight"):
            # A batch of rows that all weigh nothing would have no loss.
            options["sample_weight"] = np.maximum(weights / np.mean(weights), 1e-9)
        elif weights is not None:  # Before scikit-learn 1.7.
            rows = random.choice(len(y), len(y), p=weights / np.sum(weights))
            X, y = X[rows], y[rows]
        epochs, rate = network.max_iter, network.learning_rate_init
        network.set_params(warm_start=True, n_iter_no_change=epochs, random_state=random)
        for share, factor in _STAGES:
            network.set_params(max_iter=ceil(share * epochs), learning_rate_init=factor * rate)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                network.fit(X, y, **options)
        self.network_ = network


class AnnealedClassifier(ClassifierMixin, _Annealed):  # type: ignore[misc]
    """Train an ``MLPClassifier`` for its ``max_iter`` epochs, at a falling learning rate."""

    def fit(self, X: Table, y: Array, sample_weight: Array | None = None) -> Self:
        self._train(X, np.asarray(y), sample_weight)
        self.classes_ = self.network_.classes_
        return self

    def predict_proba(self, X: Table) -> Array:
        return np.asarray(self.network_.predict_proba(X))


class AnnealedRegressor(RegressorMixin, _Annealed):  # type: ignore[misc]
    """As `AnnealedClassifier`, for an ``MLPRegressor``. It learns the standardised target."""

    def fit(self, X: Table, y: Array, sample_weight: Array | None = None) -> Self:
        self.mean_, self.deviation_ = np.mean(y), np.std(y) or 1.0
        standard = np.asarray((y - self.mean_) / self.deviation_, getattr(X, "dtype", None))
        self._train(X, standard, sample_weight)
        return self

    def predict(self, X: Table) -> Array:
        return np.asarray(
            self.network_.predict(X).astype(np.float64) * self.deviation_ + self.mean_
        )
