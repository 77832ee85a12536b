import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from kstack import KstackError, Vote
from tests.helpers import booster, numeric, quiet_stack

MEMBERS = {
    "linear": LogisticRegression(),
    "bayes": GaussianNB(),
    "svm": LinearSVC(C=0.001),
    "tree": DecisionTreeClassifier(random_state=0),
}


@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4]])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_vote_equals_scikit_learns_hard_vote_ties_included(task, weights):
    X, y, _ = numeric(task, n=200)
    labels = np.array(list("pqr"))[y]
    stack = quiet_stack(X, target=labels, metric="accuracy").add_level(MEMBERS)
    result = stack.add_level([Vote(weights)]).run().final
    theirs = VotingClassifier(list(MEMBERS.items()), weights=weights)
    expected = cross_val_predict(theirs, X, labels, cv=stack.folds)
    codes = result.oof.argmax(axis=1) if task == "multiclass" else result.oof.astype(int)
    assert_array_equal(result.classes[codes], expected)
    assert result.score == np.mean(expected == labels)


def test_alone_it_takes_labels_or_probabilities_and_returns_labels():
    X, y, X_test = numeric("multiclass")
    labels = np.array(list("pqr"))[y]
    members = [(name, model) for name, model in MEMBERS.items() if name != "svm"]
    theirs = VotingClassifier(members, weights=[1, 1, 2]).fit(X, labels)
    picks = [theirs.classes_[model.predict(X_test)] for model in theirs.estimators_]
    assert_array_equal(Vote([1, 1, 2]).predict(picks), theirs.predict(X_test))
    train, test = ([model.predict_proba(t) for model in theirs.estimators_] for t in (X, X_test))
    assert_array_equal(Vote([1, 1, 2]).fit(train, labels).predict(test), theirs.predict(X_test))


@given(votes=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9)), min_size=1, max_size=8))
def test_the_heaviest_class_wins_and_a_tie_goes_to_the_first(votes):
    tally = [sum(weight for pick, weight in votes if pick == k) for k in range(4)]
    won = Vote([weight / 10 for _, weight in votes]).predict([[pick] for pick, _ in votes])
    assert list(won) == [tally.index(max(tally))]


def test_with_catboost_there_is_one_label_for_each_row():
    X, y, X_test = numeric("multiclass")
    stack = quiet_stack(X, X_test, target=y + 1, metric="accuracy")
    stack.add_level({"cat": booster("catboost"), **MEMBERS}).add_level([Vote()]).run()
    submission = stack.write_submission()
    assert submission.shape == (30, 2)
    assert set(submission["target"]) == {1, 2, 3}


def test_values_cannot_vote():
    X, y, _ = numeric("regression")
    with pytest.raises(KstackError, match="how='median'"):
        quiet_stack(X, target=y).add_level([Ridge()]).add_level([Vote()]).run()
