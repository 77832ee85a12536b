"""The default recipe's own estimators: a Gaussian process and a multilayer perceptron."""

import warnings
from math import ceil
from typing import Any, Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils.validation import has_fit_parameter

from kstack._typing import Array, Table
from kstack.exceptions import KstackError
from kstack.members.introspection import clone
from kstack.presets.transformers import as_columns, some_rows

_STEPS = 25
#: The precision of the prior that holds the logarithms of the scales together.
_PRIOR = 0.5
_BLOCK = 2000


class _GaussianProcess(BaseEstimator):  # type: ignore[misc]
    def __init__(self, search_rows: int = 600, random_state: int | None = None) -> None:
        self.search_rows = search_rows
        self.random_state = random_state

    def _learn(self, X: Array, aims: Array, weights: Array | None) -> Array:
        """Fit, and return each row's prediction from all the other rows."""
        X = np.asarray(X, np.float64)
        noises = np.ones(len(X)) if weights is None else 1 / (weights / np.mean(weights) + 1e-9)
        self.mean_ = np.average(aims, axis=0, weights=weights)
        self.deviation_ = (aims - self.mean_).std() or 1.0
        aims = (aims - self.mean_) / self.deviation_
        rows = some_rows(len(X), self.search_rows, self.random_state)
        start = np.append(np.full(X.shape[1], -np.log(X.var(axis=0).sum() or 1) / 2 - 0.5), -3)
        found = minimize(
            negative_log_posterior,
            start,
            (X[rows], aims[rows], noises[rows]),
            "L-BFGS-B",
            jac=True,
            bounds=[(-9, 4)] * X.shape[1] + [(-10, 3)],
            options={"maxfun": _STEPS},
        ).x
        self.scales_, self.noise_ = np.exp(found[:-1]), np.exp(found[-1])
        self.points_ = X * self.scales_
        root = _root(_matern(self.points_, self.points_)[0], self.noise_ * noises)
        self.dual_coef_ = cho_solve((root, True), aims)
        precisions = (lapack.dtrtri(root, lower=1)[0] ** 2).sum(axis=0)
        return np.asarray(aims - self.dual_coef_ / precisions[:, None])

    def _standard(self, X: Array) -> Array:
        blocks = (np.asarray(X[k : k + _BLOCK]) * self.scales_ for k in range(0, len(X), _BLOCK))
        return np.vstack([_matern(block, self.points_)[0] @ self.dual_coef_ for block in blocks])


class KernelRegressor(RegressorMixin, _GaussianProcess):  # type: ignore[misc]
    """Gaussian process regression with a Matérn 3/2 kernel, for up to a few thousand rows.

    Parameters
    ----------
    search_rows : int, default=600
        The scales and the noise are those with the highest likelihood on this many rows.
    random_state : int, optional
    """

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        self._learn(X, as_columns(y, classes=False), sample_weight)
        return self

    def predict(self, X: Array) -> Array:
        return np.asarray(self._standard(X)[:, 0] * self.deviation_ + self.mean_)


class KernelClassifier(ClassifierMixin, _GaussianProcess):  # type: ignore[misc]
    """`KernelRegressor` on each class's indicator, calibrated on its leave-one-out predictions."""

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        left_out = self._learn(X, as_columns(np.asarray(y), classes=True), sample_weight)
        weights = np.ones(len(X)) if sample_weight is None else sample_weight
        # Heavier rows are a weaker penalty, whose own name differs between scikit-learn's releases.
        weights = 3 * weights / np.mean(weights)
        self.calibration_ = LogisticRegression(max_iter=500).fit(left_out, y, weights)
        self.classes_ = self.calibration_.classes_
        return self

    def predict_proba(self, X: Array) -> Array:
        return np.asarray(self.calibration_.predict_proba(self._standard(X)))


def negative_log_posterior(
    logs: Array, X: Array, aims: Array, noises: Array
) -> tuple[float, Array]:
    """The negative log posterior of the log scales and the log noise, and its gradient.

    The kernel's amplitude takes its best value, which has a closed form.
    """
    points, noises = X * np.exp(logs[:-1]), noises * np.exp(logs[-1])
    kernel, decay = _matern(points, points)
    root = _root(kernel, noises)
    inverse = lapack.dpotri(root, lower=1)[0]
    inverse += np.tril(inverse, -1).T
    dual = inverse @ aims
    amplitude = (dual * aims).mean() + 1e-12
    slopes = inverse - dual @ dual.T / (amplitude * aims.shape[1])
    by_noise = slopes.diagonal() @ noises / 2
    slopes *= decay
    by_scale = (points * (slopes @ points)).sum(axis=0) - slopes.sum(axis=1) @ points**2
    spread = logs[:-1] - logs[:-1].mean()
    value = len(X) / 2 * np.log(amplitude) + np.log(root.diagonal()).sum()
    return value + _PRIOR * spread @ spread / 2, np.append(by_scale + _PRIOR * spread, by_noise)


def _matern(a: Array, b: Array) -> tuple[Array, Array]:
    """The kernel ``(1 + r) exp(-r)`` at each distance, and ``exp(-r)``."""
    distances = -2 * a @ b.T
    distances += (a * a).sum(axis=1)[:, None]
    distances += (b * b).sum(axis=1)
    np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
    decay = np.exp(-distances)
    distances += 1
    distances *= decay
    return distances, decay


def _root(kernel: Array, noises: Array) -> Array:
    kernel[np.diag_indices_from(kernel)] += noises
    return np.asarray(cholesky(kernel, lower=True, check_finite=False))


#: Each stage's share of the epochs, and of the learning rate.
_STAGES = ((0.5, 1.0), (0.3, 0.3), (0.2, 0.05))


class _Annealed(BaseEstimator):  # type: ignore[misc]
    def __init__(self, network: Any) -> None:
        self.network = network

    def _train(self, X: Table, y: Array, weights: Array | None) -> None:
        if self.network.solver == "lbfgs":
            raise KstackError("lbfgs has no learning rate to lower. Use solver='adam'.")
        network, options = clone(self.network), {}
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
