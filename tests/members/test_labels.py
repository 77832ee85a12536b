"""Targets whose classes are not in sorted order, and folds that have a single class."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from kstack import Model
from kstack.data.target import Target
from kstack.members.base import FoldContext, LevelData
from tests.helpers import BOOSTERS, Echo, booster, fit_one, numeric, quiet_stack

TRAIN, VALID = np.arange(60, 120), np.arange(60)


def predictions_for(model, X, y, classes):
    """One fold's fit, for a target whose ``y`` holds positions in ``classes``."""
    stack = quiet_stack(X, target=y)
    target = Target("y", stack.task, y, np.array(classes))
    level = LevelData(replace(stack.dataset, targets=(target,)), stack.folds)
    [prepared] = (model if isinstance(model, Model) else Model(model)).prepare(level)
    return prepared.fit(FoldContext(train=TRAIN, valid=VALID, index=0))


class Nameless:
    """Has no ``classes_``, and answers in the order of the sorted labels."""

    def fit(self, X, y):
        self.inner = LogisticRegression().fit(X, y)

    def predict_proba(self, X):
        return self.inner.predict_proba(X)


class NamelessMargins:
    fit = Nameless.fit

    def decision_function(self, X):
        return self.inner.decision_function(X)


@pytest.mark.parametrize(
    "classes", [["legit", "fraud"], [1, 0], [1.5, 0.5], ["low", "mid", "high"]], ids=str
)
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (LogisticRegression(), "predict_proba"),
        (Nameless(), "predict_proba"),
        (make_pipeline(None, Nameless()), "predict_proba"),
        (NamelessMargins(), "decision_function"),
    ],
)
def test_columns_follow_the_targets_classes_in_any_order(model, method, classes):
    X, y, _ = numeric("binary" if len(classes) == 2 else "multiclass")
    expected = getattr(LogisticRegression().fit(X[60:], y[60:]), method)(X[:60])
    expected = expected[:, 1] if expected.shape[1:] == (2,) else expected
    assert_allclose(predictions_for(model, X, y, classes).valid, expected, atol=1e-6)


class Scorer:
    """An untagged object that regresses on the labels."""

    def fit(self, X, y):
        self.inner = Ridge().fit(X, y)

    def predict(self, X):
        return self.inner.predict(X)


def test_a_score_on_the_scale_of_the_labels_rises_with_the_positive_class():
    X, y, _ = numeric()
    fit = predictions_for(Scorer(), X, y, [1, 0])
    assert_allclose(fit.valid, Ridge().fit(X[60:], y[60:]).predict(X[:60]))
    assert fit.threshold == 0.5


@pytest.mark.parametrize("library", BOOSTERS)
def test_scale_pos_weight_weighs_the_targets_positive_class(library):
    X, y, _ = numeric()
    model = booster(library, scale_pos_weight=5, random_state=0)
    fit = predictions_for(model, X, y, ["legit", "fraud"])
    assert_allclose(fit.valid, model.fit(X[60:], y[60:]).predict_proba(X[:60])[:, 1])


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"class_weight": {"fraud": 5, "legit": 1}}),
        ("catboost", {"class_weights": {"fraud": 5, "legit": 1}}),
        ("catboost", {"class_weights": [5, 1]}),
        ("catboost", {"class_weights": [1, 5], "class_names": ["legit", "fraud"]}),
        ("catboost", {"class_weights": [5, 1], "class_names": ["fraud", "legit"]}),
    ],
)
def test_class_weights_follow_the_librarys_own_order(library, params):
    X, y, _ = numeric()
    classes, model = np.array(["legit", "fraud"]), booster(library, random_state=0, **params)
    fit = predictions_for(model, X, y, classes)
    expected = model.fit(X[60:], classes[y[60:]]).predict_proba(X[:60])
    assert_allclose(fit.valid, expected[:, list(model.classes_).index("fraud")], atol=1e-6)


def test_a_warm_start_keeps_the_order_of_its_labels():
    X, y, _ = numeric()
    classes = np.array(["legit", "fraud"])
    start = {"init_model": booster("lightgbm").fit(X[90:], classes[y[90:]])}
    fit = predictions_for(Model(booster("lightgbm"), fit_params=start), X, y, classes)
    expected = booster("lightgbm").fit(X[60:], classes[y[60:]], **start).predict_proba(X[:60])
    assert_allclose(fit.valid, expected[:, 0])


CLASSIFIERS = {
    **{library: booster(library) for library in BOOSTERS},
    **{f"stopped {name}": Model(booster(name), early_stopping=3) for name in BOOSTERS},
    "linear": make_pipeline(StandardScaler(), LogisticRegression()),
    "forest": RandomForestClassifier(3),
    "histogram": HistGradientBoostingClassifier(max_iter=3),
    "calibrated": CalibratedClassifierCV(SVC()),
}


@pytest.mark.parametrize(("task", "only"), [("binary", 0), ("binary", 1), ("multiclass", 1)])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_training_fold_with_one_class_predicts_that_class(name, task, only):
    X, y, X_test = numeric(task)
    y[TRAIN] = only
    stack = quiet_stack(X, X_test, target=y, cv=[(TRAIN, VALID)])
    result = stack.add_level({"m": CLASSIFIERS[name]}).run(keep_models=True)["m"]
    for predicted in (result.oof[VALID], result.test, stack.predict_proba(X_test)):
        expected = only if predicted.ndim == 1 else np.eye(predicted.shape[1])[only]
        assert_allclose(predicted - expected, 0)


@pytest.mark.parametrize("only", [0, 1])
@pytest.mark.parametrize("model", [SVC(), RidgeClassifier()])
def test_the_margin_of_a_single_class_is_on_that_classs_side(model, only):
    X, y, _ = numeric()
    y[TRAIN] = only
    result = fit_one(model, X, y, cv=[(TRAIN, VALID)])
    assert (result.kind, set(result.oof[VALID])) == ("margin", {2 * only - 1})


@pytest.mark.parametrize("metric", ["rmse", "rmsle"])
def test_a_constant_regression_fold_predicts_its_value_and_the_refit_goes_by_the_others(metric):
    X, y, X_test = numeric("regression")
    y[TRAIN] = 7.0
    model = Model(booster("catboost", "regression"), early_stopping=3, refit=True)
    result = fit_one(model, X, y, X_test, cv=[(TRAIN, VALID), (VALID, TRAIN)], metric=metric)
    assert_allclose(result.oof[VALID], 7.0)
    assert np.ptp(result.test) > 0


def test_an_estimator_that_can_fit_a_single_class_still_does():
    X, y, _ = numeric()
    y[TRAIN] = 0
    assert_array_equal(fit_one(Echo(), X, y, cv=[(TRAIN, VALID)]).oof[VALID], X["a"][:60])
