import numpy as np
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.neural_network import MLPRegressor

from kstack.presets.estimators import (
    AnnealedRegressor,
    KernelClassifier,
    KernelRegressor,
    negative_log_posterior,
)
from tests.helpers import fit_one

RNG = np.random.RandomState(0)
X, NEW, WEIGHTS = RNG.randn(120, 3), RNG.randn(40, 3), RNG.rand(120) + 0.5
Y = np.sin(2 * X[:, 0]) + 0.1 * RNG.randn(120)


def network(cls=MLPRegressor):
    return AnnealedRegressor(
        cls(batch_size=32, learning_rate_init=0.02, max_iter=60, random_state=0)
    )


def test_the_process_predicts_as_scikit_learns_does_at_the_scales_that_it_found():
    ours = KernelRegressor().fit(X, Y, WEIGHTS)
    assert ours.scales_[0] > 5 * ours.scales_[1:].max()
    mean, noises = np.average(Y, weights=WEIGHTS), ours.noise_ * WEIGHTS.mean() / WEIGHTS
    kernel = Matern(3**0.5 / ours.scales_, nu=1.5)
    theirs = GaussianProcessRegressor(kernel, alpha=noises, optimizer=None).fit(X, Y - mean)
    np.testing.assert_allclose(ours.predict(NEW), theirs.predict(NEW) + mean, atol=1e-5)


def test_the_likelihoods_gradient_matches_finite_differences():
    at, given = np.array([0.3, -1, -0.5, -2]), (X, np.column_stack([Y, X[:, 1]]), WEIGHTS)
    expected = approx_fprime(at, lambda logs: negative_log_posterior(logs, *given)[0], 1e-6)
    np.testing.assert_allclose(negative_log_posterior(at, *given)[1], expected, rtol=1e-3)


def test_the_kernel_classifier_is_sure_of_a_pattern_and_unsure_of_noise():
    y_pred = KernelClassifier().fit(X, np.where(X[:, 0] > 0, "up", "down")).predict_proba(NEW)
    assert np.abs(y_pred[:, 1] - (NEW[:, 0] > 0)).mean() < 0.1
    y_pred = KernelClassifier().fit(X, np.arange(120) % 2).predict_proba(NEW)
    assert np.abs(y_pred - 0.5).mean() < 0.15


def test_the_network_learns_a_target_of_any_scale_without_a_convergence_note():
    member = fit_one(network(), X, 1e6 * Y + 1e8, metric="r2")
    assert member.score > 0.6
    assert member.notes == ()


def test_the_network_ignores_rows_that_weigh_nothing():
    kept = np.arange(120) % 2
    fitted = network().fit(X, np.where(kept, 1.0, -1.0), kept)
    assert fitted.predict(X).min() > 0.8
