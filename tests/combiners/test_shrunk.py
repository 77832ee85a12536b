import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss

from kstack import KstackError
from kstack.combiners.linear import Shrunk


def classifiers(n_classes, n, seed=0):
    """Labels, and the logits of two underconfident members and of one that is misleading."""
    rng = np.random.RandomState(seed)
    truth = 2 * rng.randn(n, n_classes)
    y = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    return y, np.array(
        [scale * truth + 0.2 * rng.randn(*truth.shape) for scale in (0.3, 0.2, -0.1)]
    )


@pytest.mark.parametrize("n_classes", [2, 4])
def test_classes_reach_the_optimum_that_a_general_solver_finds(n_classes):
    y, logits = classifiers(n_classes, 400)
    weights = np.random.RandomState(1).permutation(np.linspace(0, 2, len(y)))
    binary = n_classes == 2
    logits = logits[..., 1] - logits[..., 0] if binary else logits

    def blend(w):
        scores = np.tensordot(w[:3], logits, 1)
        return expit(scores + w[3]) if binary else softmax(scores, axis=1)

    def objective(w):
        loss = log_loss(y, blend(w), sample_weight=weights, normalize=False)
        return loss + 3 * w[:3].var() / (2 * 0.5**2)

    best = minimize(objective, np.ones(4), bounds=[(0, None)] * 3 + [(None, None)]).x
    members = list(expit(logits) if binary else softmax(logits, axis=2))
    fitted = Shrunk(0.5).fit(members, y, weights)
    np.testing.assert_allclose(fitted.weights_, best[:3], atol=0.01)
    np.testing.assert_allclose(fitted.predict(members), blend(best), atol=0.005)
    assert fitted.weights_.sum() > 2


@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 1e9]))
def test_values_go_from_equal_coefficients_to_positive_least_squares(seed, unit):
    rng = np.random.RandomState(seed)
    y, weights = rng.randn(80), rng.rand(80)
    members = np.array([slope * y + rng.randn(80) + 3 for slope in (1, 0.6, -0.5)])
    loose, tight = (Shrunk(s).fit(list(members * unit), y * unit, weights) for s in (1e3, 1e-4))
    plain = LinearRegression(positive=True).fit(members.T, y, weights)
    np.testing.assert_allclose(
        loose.predict(list(members * unit)) / unit, plain.predict(members.T), atol=1e-4
    )
    assert np.ptp(tight.weights_) < 1e-4


@pytest.mark.parametrize("y", [[0, 1] * 10, np.arange(20.0)], ids=["classes", "values"])
def test_copies_of_a_perfect_member_share_the_weight(y):
    members = [np.array(y, float)] * 2
    fitted = Shrunk().fit(members, y)
    assert fitted.weights_[0] == pytest.approx(fitted.weights_[1])
    np.testing.assert_allclose(fitted.predict(members), y, atol=1e-3)


def test_a_spread_of_zero_is_refused():
    with pytest.raises(KstackError, match="must be above zero"):
        Shrunk(0)
