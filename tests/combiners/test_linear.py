import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.metrics import log_loss

from kstack import Linear
from kstack.combiners import linear
from tests.combiners.simulated import simulate

WEIGHTS = np.random.RandomState(0).exponential(size=400)


def logits(members):
    clipped = np.clip(members, 1e-6, 1 - 1e-6)
    return logit(clipped).T if clipped.ndim == 2 else np.hstack(np.log(clipped))


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("awkward", [None, "duplicate", "constant", "correlated"])
@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_a_fixed_penalty_gives_scikit_learns_model(task, awkward, weights):
    members, y = simulate(task, awkward=awkward)
    ours = Linear(2.0).fit(members, y, weights)
    if task == "regression":
        theirs = Ridge(2.0).fit(np.transpose(members), y, weights)
        expected = theirs.predict(np.transpose(members))
    else:
        theirs = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10).fit(
            logits(members), y, weights
        )
        expected = theirs.predict_proba(logits(members))[:, 1 if task == "binary" else slice(None)]
    assert_allclose(ours.predict(members), expected, atol=1e-5)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)


def test_logits_too_large_to_keep_give_the_same_model(monkeypatch):
    members, y = simulate("multiclass", 6000)
    kept = Linear(1.0).fit(members, y).coef_
    monkeypatch.setattr(linear, "_MAX_BYTES", 0)
    assert_allclose(Linear(1.0).fit(members, y).coef_, kept)


def test_the_chosen_ridge_penalty_is_the_bayesian_one():
    members, y = simulate("regression")
    bayes = BayesianRidge(tol=1e-9).fit(np.transpose(members), y)
    assert Linear().fit(members, y).penalty_ == pytest.approx(
        bayes.lambda_ / bayes.alpha_, rel=0.03
    )


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_chosen_penalty_is_nearly_the_best_on_new_rows(task):
    members, y = simulate(task, 6400, 40)
    train, new = [m[:400] for m in members], [m[400:] for m in members]

    def error(penalty):
        return log_loss(y[400:], Linear(penalty).fit(train, y[:400]).predict(new))

    errors = [error(penalty) for penalty in np.logspace(-2, 4, 13)]
    assert error(None) < 1.01 * min(errors) < 0.97 * errors[0]


def test_members_that_separate_the_classes_give_finite_probabilities():
    y = np.arange(100) % 2
    for penalty in (None, 0.0):
        assert_allclose(
            Linear(penalty).fit([y * 1.0, y * 0.5], y).predict([y * 1.0, y * 0.5]), y, atol=0.01
        )
