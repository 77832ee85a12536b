import re

import numpy as np
import optuna
import pytest
from numpy.testing import assert_allclose
from optuna.trial import TrialState
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC
from xgboost import XGBRegressor, XGBRFRegressor

from kstack import Model
from kstack.members.parameters import get_param, with_params
from kstack.presets.estimators import AnnealedRegressor
from kstack.tuning.spaces import built_in
from tests.helpers import BOOSTERS, booster, fit_one, numeric, quiet_stack
from tests.tuning.test_tune import ridge_stack


@pytest.mark.parametrize(
    ("model", "task"),
    [
        *((booster(library, rounds=4), "binary") for library in BOOSTERS),
        (Model(booster("catboost", rounds=6, reg_lambda=2, eta=0.2), early_stopping=2), "binary"),
        (HistGradientBoostingClassifier(max_iter=3), "multiclass"),
        (GradientBoostingClassifier(n_estimators=3), "binary"),
        (ExtraTreesClassifier(3), "multiclass"),
        (RandomForestRegressor(3), "regression"),
        (ElasticNet(), "regression"),
        (make_pipeline(StandardScaler(), LogisticRegression()), "binary"),
        (LogisticRegression(C=np.inf), "binary"),
        (TransformedTargetRegressor(AnnealedRegressor(MLPRegressor(max_iter=3))), "regression"),
        (CalibratedClassifierCV(LinearSVC(), cv=2), "binary"),
        (KNeighborsClassifier(), "binary"),
        (SVC(), "binary"),
        (LinearSVC(), "binary"),
        (SVR(kernel="linear"), "regression"),
        (MLPClassifier(max_iter=3), "multiclass"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_each_built_in_space_runs_and_changes_the_model(model, task):
    X, y, _ = numeric(task, 250)
    stack = quiet_stack(X, target=y, cv=2, cache="cache").add_level({"m": model})
    stack.tune("m", n_trials=2)
    study = stack.tune("m", n_trials=4)
    assert TrialState.FAIL not in {trial.state for trial in study.trials}
    assert len({trial.value for trial in study.trials}) > 1
    assert stack.run().final.score == pytest.approx(study.best_value)


def test_a_lightgbm_alias_does_not_beat_the_tuned_value():
    X, y, _ = numeric()
    stack = quiet_stack(X, target=y, cv=2).add_level(
        {"m": booster("lightgbm", min_data_in_leaf=99)}
    )
    study = stack.tune(
        "m", n_trials=2, space=lambda t: {"min_child_samples": t.suggest_int("n", 2, 9)}
    )
    assert study.trials[0].value < 0.55 < 0.7 < study.trials[1].value


@pytest.mark.parametrize(
    "params",
    [
        {"eta": 0.02, "max_leaves": 5},
        {"min_data": 9, "sub_feature": 0.5, "l2_regularization": 3.0, "lambda": 2.0},
        {"min_data_per_leaf": 9, "bagging": 0.6, "bagging_freq": 1},
    ],
)
def test_the_first_trial_records_the_values_that_lightgbm_used(params):
    X, y, _ = numeric()
    model = booster("lightgbm", rounds=2, verbose=-1, **params)
    stack = quiet_stack(X, target=y, cv=2).add_level({"m": model})
    recorded = stack.tune("m", n_trials=2).trials[0].params
    used = dict(re.findall(r"\[(\w+): (.*)\]", model.fit(X, y).booster_.model_to_string()))
    names = ["learning_rate", "num_leaves", "min_data_in_leaf", "bagging_fraction"]
    names += ["feature_fraction", "lambda_l2"]
    assert list(recorded.values()) == [float(used[name]) for name in names]


def test_a_subsample_that_lightgbm_does_not_use_is_not_recorded():
    X, y, _ = numeric()
    stack = quiet_stack(X, target=y, cv=2).add_level({"m": booster("lightgbm", subsample=0.6)})
    assert stack.tune("m", n_trials=2).trials[0].params["subsample"] == 1


def test_a_tuned_alias_replaces_the_members_own_name_for_it():
    X, y, _ = numeric()
    member = Model(booster("lightgbm", num_iterations=9, num_leaves=9))
    tuned = with_params(member, {"n_estimators": 2, "max_leaves": 3})
    assert get_param(tuned, "num_leaves") == 3
    expected = booster("lightgbm", rounds=2, num_leaves=3)
    assert_allclose(fit_one(tuned, X, y).oof, fit_one(expected, X, y).oof)


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=3, n_jobs=1, booster="gblinear"),
        XGBRFRegressor(n_estimators=3, n_jobs=1),
        booster("lightgbm", "regression", 3, boosting_type="rf", subsample=0.6, subsample_freq=1),
        booster("lightgbm", "regression", 3, boosting_type="GOSS"),
    ],
)
def test_each_parameter_of_a_boosters_space_has_an_effect(model):
    X, y, _ = numeric("regression")
    for name, dimension in built_in("m", Model(model)).dimensions.items():
        ends = (dimension.low, (dimension.low + dimension.high * 9) / 10)
        low, high = (
            clone(model).set_params(**{name: type(dimension.low)(end)}).fit(X, y).predict(X)
            for end in ends
        )
        assert not np.allclose(low, high), name


def test_a_random_forests_learning_rate_is_not_tuned():
    assert "learning_rate" not in built_in("m", Model(XGBRFRegressor())).dimensions


def test_a_space_reaches_any_step_with_any_choices():
    def space(trial):
        scaler = trial.suggest_categorical("scaler", [StandardScaler(), "passthrough"])
        return {"standardscaler": scaler, "ridge__alpha": trial.suggest_int("alpha", 1, 9)}

    X, y, _ = numeric("regression")
    model = make_pipeline(StandardScaler(), Ridge(900))
    for n_trials in (4, 14):
        stack = quiet_stack(X, target=y, cache="cache").add_level({"m": model})
        study = stack.tune("m", n_trials=n_trials, space=space)
    assert stack.run().final.score == pytest.approx(study.best_value)
    assert (study.best_trial.number > 0, model[-1].alpha) == (True, 900)


@pytest.mark.parametrize(
    ("space", "n_trials"),
    [
        (lambda t: {"ridge__max_iter": t.suggest_categorical("ridge__max_iter", [None, 7])}, 3),
        (lambda t: {"ridge__max_iter": t.suggest_categorical("ridge__max_iter", [5, 7])}, 2),
        (lambda t: {"max_iter": t.suggest_categorical("max_iter", [5, 7]), "positive": True}, 3),
    ],
)
def test_the_member_stands_for_a_setting_only_if_it_is_that_setting(space, n_trials):
    stack = ridge_stack().add("ridge", make_pipeline(StandardScaler(), Ridge(max_iter=5)))
    assert len(stack.tune("ridge", n_trials=9, space=space).trials) == n_trials


def test_a_space_may_turn_a_setting_down():
    def space(trial):
        if (alpha := trial.suggest_float("alpha", 0, 9)) < 5:
            raise optuna.TrialPruned
        return {"alpha": alpha}

    trials = ridge_stack().tune("ridge", n_trials=6, space=space).trials
    assert min(trial.params["alpha"] for trial in trials[1:]) >= 5


def test_a_name_that_the_library_ignores_is_pointed_out(capsys):
    stack = ridge_stack().add("m", booster("lightgbm", "regression"))
    stack.tune("m", n_trials=3, space=lambda t: {"num_leafs": t.suggest_int("n", 2, 30)})
    assert "Check the parameters' spelling" in capsys.readouterr().err
