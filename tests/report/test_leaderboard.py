import numpy as np
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import LinearSVC

from kstack import Average, BestWeights, Model
from tests.helpers import Constant, numeric, quiet_stack

X, y, _ = numeric("regression", n=400)
MEMBERS = {
    "ridge": Ridge(),
    "twin": Ridge(1.01),
    "near": KNeighborsRegressor(15),
    "part": Model(Ridge(), features=["a"]),
    "zero": Constant(),
}


def test_notes_point_out_a_copy_a_weak_member_and_a_level_that_loses():
    stack = quiet_stack(X, target=y).add_level(MEMBERS).add_level([Average(), BestWeights()])
    notes = stack.run().leaderboard()["note"]
    assert notes["twin"] == "nearly a copy of ridge"
    assert notes["zero"] == "far weaker than the rest"
    assert notes["average"] in ("worse than ridge below", "worse than twin below")
    assert set(notes[["ridge", "near", "part"]]) == {""}


def test_correlations_are_those_of_the_residuals():
    stack = quiet_stack(X, target=y).add_level(MEMBERS).add_level([Average()]).run()
    assert_allclose(stack.correlations(), np.corrcoef([stack[name].oof - y for name in stack]))
    assert list(stack.correlations(level=1)) == list(MEMBERS)


def test_margins_are_compared_as_probabilities():
    stack = quiet_stack(X, target=y > 10).add_level([LinearSVC(), LogisticRegression()]).run()
    assert stack.correlations().iloc[0, 1] > 0.99
