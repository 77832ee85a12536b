import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import gmean, rankdata
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC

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


def test_the_mean_of_values_equals_voting_regressor():
    X, y, X_test = numeric("regression")
    members = {"weak": Ridge(300), "strong": Ridge()}
    stack = quiet_stack(X, X_test, target=y).add_level(members).add_level([Average([1, 4])]).run()
    vote = VotingRegressor(list(members.items()), weights=[1, 4])
    assert_allclose(stack.final.test, plain_loop(vote, X, y, X_test, stack.folds)[1])


MEMBERS = list(np.random.RandomState(0).rand(4, 50))


@given(weights=st.lists(st.integers(0, 4), min_size=4, max_size=4).filter(any))
def test_a_weighted_median_is_the_median_of_repeated_members(weights):
    expected = np.median(np.repeat(MEMBERS, weights, axis=0), axis=0)
    assert_allclose(Average(weights, how="median").predict(MEMBERS), expected)


def test_a_geometric_mean_of_values_and_of_probabilities():
    weights, average = np.array([[1], [2], [3], [4]]), Average([1, 2, 3, 4], how="geometric")
    positive, negative = (gmean(p, weights=weights) for p in (MEMBERS, 1 - np.array(MEMBERS)))
    assert_allclose(average.predict(MEMBERS), positive)
    binary = average.fit(MEMBERS, np.arange(50) % 2).predict(MEMBERS)
    assert_allclose(binary, positive / (positive + negative))
    two_columns = Average([1, 2, 3, 4], how="geometric").predict([np.c_[1 - p, p] for p in MEMBERS])
    assert_allclose(two_columns[:, 1], binary)


def test_ranks_come_from_the_training_rows_so_one_row_scores_as_in_a_batch():
    tied = [member.round(1) * scale for member, scale in zip(MEMBERS, (1, 5, 90, 2), strict=True)]
    average = Average(how="rank").fit(tied)
    assert_allclose(average.predict(tied), (rankdata(tied, axis=1).mean(axis=0) - 0.5) / 50)
    singly = [average.predict([member[[row]] for member in MEMBERS])[0] for row in range(50)]
    assert_allclose(singly, average.predict(MEMBERS))


def test_a_rank_average_takes_margins_with_probabilities():
    X, y, X_test = numeric()
    stack = quiet_stack(X, X_test, target=y).add_level([LinearSVC(), LogisticRegression()])
    result = stack.add_level([Average(how="rank")]).run().final
    assert result.kind == "rank"
    assert result.score == pytest.approx(stack["linearsvc"].score, abs=0.01)
