import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from kstack import Average, KstackError
from tests.helpers import Constant, numeric, plain_loop, quiet_stack


@pytest.mark.parametrize("weights", [[1, 3], {"one": 3, "zero": 1}])
def test_constant_members_with_weights_one_and_three(weights):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level({"zero": Constant(0), "one": Constant(1)})
    result = stack.add_level([Average(weights)]).run().final
    assert_allclose(np.r_[result.oof, result.test], 0.75)
    assert result.weights.to_dict() == {"zero": 0.25, "one": 0.75}


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_mean_of_probabilities_is_the_soft_vote(task):
    X, y, X_test = numeric(task)
    members = {"linear": LogisticRegression(), "bayes": GaussianNB()}
    stack = quiet_stack(X, X_test, target=y).add_level(members).add_level([Average([2, 1])]).run()
    vote = VotingClassifier(list(members.items()), voting="soft", weights=[2, 1])
    oof, test = plain_loop(vote, X, y, X_test, stack.folds)
    assert_allclose(stack.final.oof, oof)
    assert_allclose(stack.final.test, test)


def test_under_rmsle_the_mean_is_taken_on_the_log_scale():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, metric="rmsle")
    stack.add_level({"three": Constant(np.log(4)), "fifteen": Constant(np.log(16))})
    assert_allclose(stack.add_level([Average()]).run().final.oof, 7)
    assert_allclose(stack.features(2)[0].iloc[0], [3, 15])


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1], "1 weight for 2 members"), ({"p": 1, "r": 1}, "level sees p, q"), ([0, 0], "positive")],
)
def test_wrong_weights_are_refused(weights, message):
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level({"p": Constant(), "q": Constant()})
    with pytest.raises(KstackError, match=message):
        stack.add_level([Average(weights)]).run()
