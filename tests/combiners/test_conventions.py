"""Combiners are scikit-learn estimators."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.metrics import brier_score_loss
from sklearn.utils.validation import check_is_fitted

from kstack import Average, BestWeights, KstackError, Linear, Metric, Shrunk, Vote
from kstack.io.prediction_file import read_metadata
from tests.combiners.simulated import simulate
from tests.helpers import numeric, quiet_stack

MEMBERS, Y = simulate("binary", m=3)
BRIER = Metric(brier_score_loss, greater_is_better=False, needs="probability")
CASES = [
    (Average, {"weights": [1, 2, 3], "how": "rank"}),
    (Vote, {"weights": [1, 2, 2]}),
    (BestWeights, {"metric": "auc", "negative": True}),
    (BestWeights, {"metric": BRIER, "negative": False}),
    (Linear, {"penalty": None}),
    (Shrunk, {"spread": 0.5}),
]
each_combiner = pytest.mark.parametrize(("cls", "params"), CASES)


def two_ridges(**options):
    X, y, X_test = numeric("regression")
    return quiet_stack(X, X_test, target=y, **options).add_level({"p": Ridge(), "q": Ridge(400)})


@each_combiner
def test_fit_returns_self_keeps_the_parameters_and_adds_only_fitted_attributes(cls, params):
    combiner = cls(**copy.deepcopy(params))
    assert vars(combiner) == combiner.get_params() == params
    assert combiner.fit(MEMBERS, Y) is combiner
    assert combiner.get_params() == params
    assert all(name.endswith("_") for name in vars(combiner).keys() - params.keys())


@each_combiner
def test_the_clone_of_a_fitted_combiner_is_unfitted_and_fits_alike(cls, params):
    fitted = cls(**params).fit(MEMBERS, Y)
    check_is_fitted(fitted)
    cloned = clone(fitted)
    assert vars(cloned) == params
    with pytest.raises(NotFittedError):
        check_is_fitted(cloned)
    with pytest.raises(NotFittedError, match="Call fit"):
        cloned.predict(MEMBERS)
    assert_array_equal(cloned.fit(MEMBERS, Y).predict(MEMBERS), fitted.predict(MEMBERS))


@each_combiner
def test_set_params_and_a_new_fit_leave_no_trace_of_the_last_fit(cls, params):
    reused = cls().fit(*simulate("multiclass"))
    assert reused.set_params(**params) is reused
    expected = cls(**params).fit(MEMBERS, Y).predict(MEMBERS)
    assert_array_equal(reused.fit(MEMBERS, Y).predict(MEMBERS), expected)


@pytest.mark.parametrize("cls", [Average, Vote, BestWeights, Linear, Shrunk])
def test_a_fitted_combiner_can_be_pickled(cls):
    fitted = cls().fit(MEMBERS, Y)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(MEMBERS), fitted.predict(MEMBERS))


def test_repr_shows_the_parameters_that_are_not_defaults():
    assert repr(Linear().fit(MEMBERS, Y)) == "Linear()"
    assert repr(Average([1, 2])) == "Average(weights=[1, 2])"
    assert repr(BestWeights().set_params(metric="auc")) == "BestWeights(metric='auc')"


@pytest.mark.parametrize(
    ("cls", "params"),
    [
        (Average, {"how": "meen"}),
        (BestWeights, {"metric": "acu"}),
        (Linear, {"penalty": -1}),
        (Linear, {"penalty": "auto"}),
        (Shrunk, {"spread": 0}),
        (Shrunk, {"spread": None}),
    ],
)
def test_a_bad_value_gets_one_error_from_the_constructor_from_fit_and_from_a_stack(cls, params):
    with pytest.raises(KstackError) as at_once:
        cls(**params)
    combiner, message = cls().set_params(**params), re.escape(str(at_once.value))
    with pytest.raises(KstackError, match=message):
        combiner.fit(MEMBERS, Y)
    with pytest.raises(KstackError, match=message):
        two_ridges().add_level([combiner]).run()


def test_a_failed_fit_does_not_count_as_a_fit():
    average = Average([1, 1, -1], how="median")
    with pytest.raises(KstackError, match="no negative weights"):
        average.fit(MEMBERS)
    with pytest.raises(NotFittedError):
        check_is_fitted(average)


def test_a_vote_on_labels_counts_as_fitted_and_forgets_earlier_classes():
    labels = [["cat", "dog"], ["cat", "owl"], ["dog", "owl"]]
    vote = Vote().fit(MEMBERS, Y).fit(labels)
    check_is_fitted(vote)
    assert vote.predict(labels).tolist() == ["cat", "owl"]


def test_frames_are_joined_by_their_column_names():
    frame = pd.DataFrame({"a": [0.1], "b": [0.2], "c": [0.7]})
    np.testing.assert_allclose(Average().predict([frame, frame[["c", "a", "b"]]]), frame)


def test_a_stack_leaves_the_parameters_alone_and_ignores_an_earlier_fit():
    average = Average({"p": 1, "q": 3})
    stack = two_ridges(cache="cache").add_level({"mean": average, "best": BestWeights()}).run()
    assert average.weights == stack.members["mean"].weights == {"p": 1, "q": 3}
    fitted = BestWeights().fit(MEMBERS, Y)
    assert two_ridges(cache="cache").add_level([fitted]).run().final.source == "cached"


def test_a_fitted_combiner_can_be_tuned():
    stack = two_ridges().add_level({"top": Linear(1e4).fit(MEMBERS, Y)})
    stack.tune("top", n_trials=5)
    assert stack.members["top"].penalty < 1e4


def test_an_export_names_only_a_combiners_class():
    two_ridges().add_level({"top": Shrunk(0.3)}).run().export("team", models=["top"])
    (path,) = Path("team").iterdir()
    assert read_metadata(path)["estimator"] == {"class": "Shrunk"}
