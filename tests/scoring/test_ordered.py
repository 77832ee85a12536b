"""Targets whose order counts: amounts under gini, levels under qwk, and a chosen positive class."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict

from kstack import (
    Average,
    BestWeights,
    KstackError,
    Linear,
    Metric,
    Model,
    Results,
    Shrunk,
    presets,
)
from kstack.io.prediction_file import read_metadata
from tests.helpers import booster, fit_one, numeric, quiet_stack


def kaggle_gini(actual, predicted):
    def gini(order):
        lorenz = np.cumsum(actual[order]) / actual.sum()
        return (lorenz.sum() - (len(actual) + 1) / 2) / len(actual)

    return gini(np.argsort(-predicted, kind="stable")) / gini(np.argsort(-actual))


@given(seed=st.integers(0, 10**6), ties=st.booleans())
def test_gini_is_kaggles_with_weights_as_repeats_and_ties_in_no_order(seed, ties):
    rng = np.random.RandomState(seed)
    y, weights = np.r_[1:5, rng.poisson(3, 26)], rng.randint(1, 4, 30)
    predicted = rng.randint(4, size=30).astype(float) if ties else rng.randn(30)
    stack = quiet_stack(np.zeros((30, 1)), target=y, metric="gini", sample_weight=weights)
    repeated = np.repeat(y, weights), np.repeat(predicted, weights)
    expected = np.mean([kaggle_gini(*(own[::step] for own in repeated)) for step in (1, -1)])
    assert stack.dataset.score(predicted, np.arange(30)) == pytest.approx(expected)


@pytest.mark.parametrize("task", [None, "regression"])
@pytest.mark.parametrize("whole", [True, False])
def test_gini_on_amounts_runs_from_members_to_submission(whole, task):
    X, y, X_test = numeric("regression")
    y = np.clip(y // 4, 1, 9).astype(int) if whole else y
    stack = quiet_stack(X, X_test, target=y, metric="gini", task=task, cv=3)
    stack.add_level({"m": Ridge(), "recipe": presets.base_level(stack)["linear"]})
    stack.tune("m", n_trials=2)
    stack.add("m", Ridge()).add_level(presets.top_level(stack)).run()
    oof = cross_val_predict(Ridge(), X, y, cv=stack.folds)
    assert stack["m"].score == pytest.approx(kaggle_gini(y, oof))
    assert stack.final.score == pytest.approx(kaggle_gini(y, stack.final.oof))
    assert_allclose(stack.write_submission()["target"], stack.final.test)
    assert BestWeights("gini").fit([oof, X["d"]], y).weights_[0] > 0.5


LEVELS = {"text": ["low", "medium", "high"], "falling": [30, 20, 10], "floats": [0.5, 1.5, 4.5]}


def ordered(levels=LEVELS["text"]):
    X, codes, X_test = numeric("multiclass")
    return X, pd.Series(pd.Categorical.from_codes(codes, levels, ordered=True)), codes, X_test


@pytest.mark.parametrize("levels", LEVELS)
def test_qwk_on_an_ordered_category_is_qwk_on_its_positions(levels):
    X, y, codes, X_test = ordered(LEVELS[levels])
    labels = np.array(LEVELS[levels])

    def run(y):
        stack = quiet_stack(X, X_test, target=y, metric="qwk", cv=3)
        members = {
            "ridge": Model(Ridge(), extra_rows=(X_test[:3] + 1, y[:3])),
            "logistic": LogisticRegression(),
            "booster": Model(booster("xgboost", rounds=5), early_stopping=2),
        }
        top = [Average(), BestWeights(), Linear(), Shrunk()]
        return stack.add_level(members).add_level(top).run(keep_models=True)

    stack, numbered = run(y), run(codes)
    for name in stack:
        assert_allclose(stack[name].oof, numbered[name].oof, atol=1e-3)
    final = stack.final
    kappa = sk.cohen_kappa_score(codes, final.oof_labels, weights="quadratic")
    assert final.score == pytest.approx(kappa)
    expected = labels[np.digitize(final.test, final.decision)]
    assert_array_equal(stack.write_submission()["target"], expected)
    assert_array_equal(stack.predict(X_test), expected)
    assert list(stack.classification_report().index[:3]) == LEVELS[levels]
    path = stack.export("team", models=["ridge"])[0]
    assert read_metadata(path)["classes"] == list(map(str, LEVELS[levels]))
    other = quiet_stack(X, X_test, target=y, metric="qwk", cv=3).add_predictions(path)
    assert other.final.score == pytest.approx(stack["ridge"].score)


class WithoutClasses:
    """A classifier that does not say which class each column is for."""

    def fit(self, X, y):
        self.model = LogisticRegression().fit(X, y)

    def predict_proba(self, X):
        return self.model.predict_proba(X)


@pytest.mark.parametrize("model", [LogisticRegression(), WithoutClasses()])
def test_qwk_on_classes_keeps_the_columns_order(model):
    X, y, codes, _ = ordered()
    member = fit_one(model, X, y, metric="qwk", task="multiclass")
    assert list(member.classes) == LEVELS["text"]
    expected = cross_val_predict(
        LogisticRegression(), X, codes, cv=member.folds, method="predict_proba"
    )
    assert_allclose(member.oof, expected, atol=1e-3)
    kappa = sk.cohen_kappa_score(codes, member.oof_labels, weights="quadratic")
    assert member.score == pytest.approx(kappa)


@pytest.mark.parametrize("task", [None, "multiclass", "regression"])
def test_qwk_on_text_with_no_order_is_refused(task):
    X, y, *_ = ordered()
    with pytest.raises(KstackError, match=r"have none. Replace them by 0, 1, 2.*ordered=True"):
        quiet_stack(X, target=y.astype(str), metric="qwk", task=task)


def test_qwk_orders_numbers_in_text_as_numbers():
    X, _, codes, _ = ordered()
    y = np.array(["2", "9", "10"])[codes]
    member = fit_one(LogisticRegression(), X, y, metric="qwk", task="multiclass")
    assert list(member.classes) == ["2", "9", "10"]


def test_third_party_predictions_of_ordered_labels():
    X, y, _, _ = ordered()
    model = LogisticRegression().fit(X, y.astype(str))
    high, low, medium = (probabilities := model.predict_proba(X)).T

    def imported(oof, **options):
        stack = quiet_stack(X, target=y, metric="qwk", **options)
        return stack.add_predictions(oof, name="m")["m"].oof

    assert_allclose(imported(probabilities, task="multiclass"), np.c_[low, medium, high], atol=1e-6)
    assert_allclose(imported(probabilities), medium + 2 * high, atol=1e-6)
    labels = pd.DataFrame({"truth": y.astype(str), "guess": model.predict(X)})
    assert_array_equal(imported(labels), labels["guess"].map(LEVELS["text"].index))


def with_first_label_positive(stack):
    """The stack with the other class of its last target chosen as the positive one."""
    *rest, target = stack.dataset.targets
    target = replace(target, y=1 - target.y, classes=target.classes[::-1])
    dataset = replace(stack.dataset, targets=(*rest, target))
    stack._results = Results(replace(stack.results.definition, dataset=dataset))
    return stack


FUNCTIONS = {
    "scikit-learn's": (sk.roc_auc_score, sk.roc_auc_score),
    "a loss": (sk.log_loss, sk.log_loss),
    "one that is not symmetric": (sk.average_precision_score, sk.average_precision_score),
    "one that names the positive class": (
        lambda y, p: sk.average_precision_score(y == "a", p),
        sk.average_precision_score,
    ),
    "one that names the other": (lambda y, p: sk.roc_auc_score(y == "b", p), sk.roc_auc_score),
}


@pytest.mark.parametrize("style", FUNCTIONS)
def test_a_users_metric_is_right_when_the_positive_class_sorts_first(style):
    X, y, _ = numeric()
    func, reference = FUNCTIONS[style]
    metric = Metric(func, greater_is_better=style != "a loss", needs="probability")
    stack = quiet_stack(
        X, target=1 - y if "symmetric" in style else np.where(y, "a", "b"), metric=metric
    )
    member = with_first_label_positive(stack).add_level([LogisticRegression()]).run().final
    assert member.score == pytest.approx(reference(y, member.oof))
    assert sk.roc_auc_score(y, member.oof) > 0.8


def test_an_unnamed_pair_of_class_columns_is_in_sorted_order():
    X, y, _ = numeric()
    labels = np.where(y, "fraud", "legit")
    pair = LogisticRegression().fit(X, labels).predict_proba(X)
    stack = with_first_label_positive(quiet_stack(X, target=labels))
    assert_allclose(stack.add_predictions(pair, name="m")["m"].oof, pair[:, 0], atol=1e-6)


@pytest.mark.parametrize("names", [["y"], ["y", "z"]])
def test_teammates_may_choose_other_positive_classes(names):
    X, y, _ = numeric()
    target = pd.DataFrame({"y": np.where(y, "a", "b"), "z": X["c"] + X.pop("d") > 0})[names]
    stacks = [
        quiet_stack(X, target=target),
        with_first_label_positive(quiet_stack(X, target=target)),
    ]
    for number, stack in enumerate(stacks):
        stack.add_level({"m": LogisticRegression()}).run().export(str(number))
    for number, stack in enumerate(stacks):
        own = stack["m"].oof
        stack.remove("m").add_predictions(next(Path(str(1 - number)).iterdir()))
        assert_allclose(stack.final.oof, own, atol=1e-4)
