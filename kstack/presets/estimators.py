"""The estimators that the default recipe adds: a Gaussian process and an annealed MLP."""

import warnings
from math import ceil
from typing import Self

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
from kstack.presets.transformers import sample_rows, target_matrix

#: How often the search for the kernel's scales may evaluate the likelihood.
_MAX_EVALUATIONS = 25
#: The precision of the prior that holds the logarithms of the scales together.
_PRIOR_PRECISION = 0.5
_BLOCK_ROWS = 2000
#: Each stage of annealing: its share of the epochs, and of the learning rate.
_STAGES = ((0.5, 1.0), (0.3, 0.3), (0.2, 0.05))


class _GaussianProcess(BaseEstimator):  # type: ignore[misc]
    """A Gaussian process on the columns of ``Y``, with a length scale for each feature."""

    def __init__(self, search_rows: int = 600, random_state: int | None = None) -> None:
        self.search_rows = search_rows
        self.random_state = random_state

    def _fit_process(self, X: Array, Y: Array, sample_weight: Array | None) -> Array:
        """Fit, and return the leave-one-out predictions."""
        X = np.asarray(X, np.float64)
        if sample_weight is None:
            noises = np.ones(len(X))
        else:
            noises = 1 / (sample_weight / np.mean(sample_weight) + 1e-9)
        self.mean_ = np.average(Y, axis=0, weights=sample_weight)
        self.deviation_ = (Y - self.mean_).std() or 1.0
        Y = (Y - self.mean_) / self.deviation_
        rows = sample_rows(len(X), self.search_rows, self.random_state)
        # The logarithm of each feature's scale, and last that of the noise.
        start = np.append(np.full(X.shape[1], -np.log(X.var(axis=0).sum() or 1) / 2 - 0.5), -3)
        log_params = minimize(
            negative_log_posterior,
            start,
            args=(X[rows], Y[rows], noises[rows]),
            method="L-BFGS-B",
            jac=True,
            bounds=[(-9, 4)] * X.shape[1] + [(-10, 3)],
            options={"maxfun": _MAX_EVALUATIONS},
        ).x
        self.scales_, self.noise_ = np.exp(log_params[:-1]), np.exp(log_params[-1])
        self.points_ = X * self.scales_
        root = _cholesky_with_noise(_matern(self.points_, self.points_)[0], self.noise_ * noises)
        self.dual_coef_ = cho_solve((root, True), Y)
        precisions = (lapack.dtrtri(root, lower=1)[0] ** 2).sum(axis=0)
        return np.asarray(Y - self.dual_coef_ / precisions[:, None])

    def _predict_standardised(self, X: Array) -> Array:
        starts = range(0, len(X), _BLOCK_ROWS)
        blocks = (np.asarray(X[start : start + _BLOCK_ROWS]) * self.scales_ for start in starts)
        return np.vstack([_matern(block, self.points_)[0] @ self.dual_coef_ for block in blocks])


class KernelRegressor(RegressorMixin, _GaussianProcess):  # type: ignore[misc]
    """Gaussian process regression with a Matérn 3/2 kernel, for up to a few thousand rows.

    Parameters
    ----------
    search_rows : int, default=600
        The scales and the noise are those with the highest likelihood on this many rows.
    random_state : int, optional
        Picks those rows.
    """

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        self._fit_process(X, target_matrix(y, classes=False), sample_weight)
        return self

    def predict(self, X: Array) -> Array:
        return np.asarray(self._predict_standardised(X)[:, 0] * self.deviation_ + self.mean_)


class KernelClassifier(ClassifierMixin, _GaussianProcess):  # type: ignore[misc]
    """`KernelRegressor` on the one-hot classes, calibrated on its leave-one-out predictions."""

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        Y = target_matrix(np.asarray(y), classes=True)
        leave_one_out = self._fit_process(X, Y, sample_weight)
        sample_weight = np.ones(len(X)) if sample_weight is None else sample_weight
        # This is C=3, a parameter whose name differs between scikit-learn's releases.
        sample_weight = 3 * sample_weight / np.mean(sample_weight)
        self.calibration_ = LogisticRegression(max_iter=500).fit(leave_one_out, y, sample_weight)
        self.classes_ = self.calibration_.classes_
        return self

    def predict_proba(self, X: Array) -> Array:
        return np.asarray(self.calibration_.predict_proba(self._predict_standardised(X)))


class _Annealed(BaseEstimator):  # type: ignore[misc]
    """Trains one of scikit-learn's MLPs in stages, each at a lower learning rate."""

    def __init__(self, network: BaseEstimator) -> None:
        self.network = network

    def _fit_network(self, X: Table, y: Array, sample_weight: Array | None) -> None:
        if self.network.solver == "lbfgs":
            raise KstackError("lbfgs has no learning rate to lower. Use solver='adam'.")
        network = clone(self.network)
        fit_params = {}
        random = np.random.RandomState(network.random_state)
        if sample_weight is not None and has_fit_parameter(network, "sample_weight"):
            # A batch of rows that all weigh nothing would have no loss.
            fit_params["sample_weight"] = np.maximum(sample_weight / np.mean(sample_weight), 1e-9)
        elif sample_weight is not None:  # Before scikit-learn 1.7.
            rows = random.choice(len(y), len(y), p=sample_weight / np.sum(sample_weight))
            X, y = X[rows], y[rows]
        epochs, rate = network.max_iter, network.learning_rate_init
        network.set_params(warm_start=True, n_iter_no_change=epochs, random_state=random)
        for share, factor in _STAGES:
            network.set_params(max_iter=ceil(share * epochs), learning_rate_init=factor * rate)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                network.fit(X, y, **fit_params)
        self.network_ = network


class AnnealedClassifier(ClassifierMixin, _Annealed):  # type: ignore[misc]
    """Train a neural network for all of its ``max_iter`` epochs, at a falling learning rate.

    Parameters
    ----------
    network : MLPClassifier
        Its ``learning_rate_init`` holds for the first half of the epochs.
    """

    def fit(self, X: Table, y: Array, sample_weight: Array | None = None) -> Self:
        self._fit_network(X, np.asarray(y), sample_weight)
        self.classes_ = self.network_.classes_
        return self

    def predict_proba(self, X: Table) -> Array:
        return np.asarray(self.network_.predict_proba(X))


class AnnealedRegressor(RegressorMixin, _Annealed):  # type: ignore[misc]
    """As `AnnealedClassifier`, for an ``MLPRegressor``. It learns the standardised target."""

    def fit(self, X: Table, y: Array, sample_weight: Array | None = None) -> Self:
        self.mean_, self.deviation_ = np.mean(y), np.std(y) or 1.0
        standardised = np.asarray((y - self.mean_) / self.deviation_, getattr(X, "dtype", None))
        self._fit_network(X, standardised, sample_weight)
        return self

    def predict(self, X: Table) -> Array:
        return np.asarray(
            self.network_.predict(X).astype(np.float64) * self.deviation_ + self.mean_
        )


def negative_log_posterior(
    log_params: Array, X: Array, Y: Array, noises: Array
) -> tuple[float, Array]:
    """The negative log posterior of the log scales and the log noise, and its gradient.

    The kernel's amplitude takes its best value, which has a closed form.
    """
    points, noises = X * np.exp(log_params[:-1]), noises * np.exp(log_params[-1])
    kernel, decay = _matern(points, points)
    root = _cholesky_with_noise(kernel, noises)
    inverse = lapack.dpotri(root, lower=1)[0]
    inverse += np.tril(inverse, -1).T
    dual = inverse @ Y
    amplitude = (dual * Y).mean() + 1e-12
    by_kernel = inverse - dual @ dual.T / (amplitude * Y.shape[1])
    by_noise = by_kernel.diagonal() @ noises / 2
    by_kernel *= decay
    by_scale = (points * (by_kernel @ points)).sum(axis=0) - by_kernel.sum(axis=1) @ points**2
    centred = log_params[:-1] - log_params[:-1].mean()
    value = len(X) / 2 * np.log(amplitude) + np.log(root.diagonal()).sum()
    from_prior = _PRIOR_PRECISION * centred
    return value + from_prior @ centred / 2, np.append(by_scale + from_prior, by_noise)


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


def _cholesky_with_noise(kernel: Array, noises: Array) -> Array:
    kernel[np.diag_indices_from(kernel)] += noises
    return np.asarray(cholesky(kernel, lower=True, check_finite=False))
