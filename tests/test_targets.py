"""Several targets, and targets with missing values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import f1_score, precision_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold
from sklearn.tree import DecisionTreeRegressor

import kstack
from kstack import BestWeights, KstackError, Model
from tests.helpers import booster, fit_one, numeric, plain_loop, quiet_stack

ROWS = np.arange(120)


def two_targets(task="binary"):
    X, y, X_test = numeric(task)
    other = X["c"] + X["a"] / 2 + np.random.RandomState(3).randn(120) / 2
    return (
        X,
        pd.DataFrame({"p": y, "q": other if task == "regression" else (other > 0) * 1}),
        X_test,
    )


def with_gaps(Y):
    return Y.assign(p=Y["p"].where(ROWS % 4 > 0), q=Y["q"].where(ROWS % 5 > 0))


@pytest.mark.parametrize("mode", ["stacking", "blending"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_rows_without_the_one_label_are_as_if_dropped(task, mode, capsys):
    X, y, X_test = numeric(task)
    table = X.assign(id=ROWS, y=y if task == "regression" else np.array(list("abc"))[y])
    known, test = ROWS % 6 > 0, X_test.assign(id=np.arange(30))
    table.assign(y=table["y"].where(known)).to_csv("train.csv", index=False)

    def run(train):
        stack = quiet_stack(train, test, target="y", id="id")
        stack.add_level({"m": Model(booster("lightgbm", task), early_stopping=3, refit=True)})
        stack.add_level(
            {"top": Ridge() if task == "regression" else LogisticRegression()}, passthrough=True
        )
        return stack.run(mode, holdout=0.4 if mode == "blending" else None)

    got, dropped = run("train.csv"), run(table[known])
    assert "Leaving out 20 rows without 'y' (id: 0, 6, 12" in capsys.readouterr().err
    for name in got:
        assert np.isnan(got[name].oof[~known]).all()
        assert_allclose(got[name].oof[known], dropped[name].oof, atol=1e-6)
        assert_allclose(got[name].test, dropped[name].test, atol=1e-6)
    got.export("team")
    assert quiet_stack("train.csv", test, target="y", id="id").add_predictions("team").members == {}


@pytest.mark.parametrize("cv", [KFold(4), ROWS % 3, np.where(ROWS % 6, ROWS % 5, np.nan)])
def test_given_folds_go_without_the_unlabelled_rows(cv):
    X, y, _ = numeric("regression")
    got = fit_one(Ridge(), X, np.where(ROWS % 6, y, np.nan), cv=cv)
    assert list(got.folds.rows) == list(ROWS[ROWS % 6 > 0])
    assert got.score == pytest.approx(root_mean_squared_error(y[got.covered], got.oof[got.covered]))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_each_target_is_fitted_combined_and_scored_on_its_labelled_rows(task):
    X, Y, X_test = two_targets(task)
    Y, estimator = with_gaps(Y), Ridge() if task == "regression" else LogisticRegression()
    stack = quiet_stack(X, X_test, target=Y, target_weights={"q": 3, "p": 1})
    stack.add_level({"m": estimator, "d": Model(estimator, features=["d"])})
    stack.add_level([BestWeights("rmse")]).run()
    metric, scores = root_mean_squared_error if task == "regression" else roc_auc_score, []
    for k, name in enumerate(Y):
        y, known = Y[name].to_numpy(), Y[name].notna().to_numpy()
        splits = [(train[known[train]], valid) for train, valid in stack.folds]
        oof, test = plain_loop(estimator, X, y, X_test, splits)
        assert_allclose(stack["m"].oof[:, k], oof, atol=1e-6)
        assert_allclose(stack["m"].test[:, k], test, atol=1e-6)
        scores.append(metric(y[known], oof[known]))
        inputs = [stack[one].oof[:, k] for one in ("m", "d")]
        weights = [
            BestWeights("rmse").fit([a[t] for a in inputs], y[t]).weights_ for t, _ in splits
        ]
        assert_allclose(stack.final.weights_by_target[name], np.mean(weights, axis=0), atol=1e-6)
    assert stack["m"].scores_by_target.to_dict() == pytest.approx(dict(zip(Y, scores, strict=True)))
    assert stack["m"].score == pytest.approx((scores[0] + 3 * scores[1]) / 4)
    assert stack.report().exists()


def test_decisions_and_the_report_ignore_missing_labels():
    X, Y, _ = two_targets()
    Y = with_gaps(Y)
    stack = quiet_stack(X, target=Y, metric="f1").add_level([LogisticRegression()]).run()
    labels, report = stack.final.oof_labels, stack.classification_report()
    for k, name in enumerate(Y):
        known = Y[name].notna()
        y, predicted = Y[name][known], labels[known, k]
        assert stack.final.scores_by_target[name] == pytest.approx(f1_score(y, predicted))
        assert report["precision"][name] == pytest.approx(precision_score(y, predicted))
        assert f"{known.sum()} rows" in stack.plot.confusion_matrix(target=name).get_title()


@pytest.mark.parametrize(
    ("task", "estimator"),
    [
        ("regression", DecisionTreeRegressor(max_depth=3, random_state=0)),
        ("regression", booster("xgboost", "regression", multi_strategy="multi_output_tree")),
        (
            "regression",
            booster("catboost", "regression", random_state=0, loss_function="MultiRMSE"),
        ),
        ("binary", ExtraTreesClassifier(5, random_state=0)),
        ("binary", RidgeClassifier()),
        ("binary", booster("xgboost")),
        ("binary", booster("catboost", random_state=0, loss_function="MultiLogloss")),
    ],
)
def test_one_fit_may_learn_all_the_targets(task, estimator):
    X, Y, X_test = two_targets(task)
    stack = quiet_stack(X, X_test, target=Y)
    stack.add_level({"m": Model(estimator, multi_output=True)}).run(keep_models=True)
    for train, valid in stack.folds:
        fitted = clone(estimator).fit(X.iloc[train], Y.iloc[train].to_numpy())
        methods = (getattr(fitted, name, None) for name in ("predict_proba", "decision_function"))
        expected = next(filter(None, methods), fitted.predict)(X.iloc[valid])
        if isinstance(expected, list):
            expected = np.column_stack([one[:, 1] for one in expected])
        assert_allclose(stack["m"].oof[valid], expected, atol=1e-5)
    stack.save("stack.kstack")
    assert_allclose(kstack.load("stack.kstack", test=X_test)["m"].test, stack["m"].test, atol=1e-6)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("library", ["xgboost", "catboost"])
def test_a_booster_on_all_the_targets_stops_early(library, task):
    X, Y, X_test = two_targets(task)
    estimator = booster(library, task, 10**4, learning_rate=0.3)
    stack = quiet_stack(X, X_test, target=Y, cv=3)
    stack.add_level({"base": Ridge() if task == "regression" else LogisticRegression()})
    offset = "base" if library == "xgboost" else None
    stack.add_level(
        {"m": Model(estimator, multi_output=True, early_stopping=3, offset=offset)}
    ).run()
    assert stack["m"].score == pytest.approx(stack["base"].score, rel=0.25)


def test_a_function_on_all_the_targets_gets_nan_for_a_missing_label():
    def means(fold):
        for share in (0.5, 1, 2):
            yield lambda X, share=share: np.tile(share * np.nanmean(fold.y, axis=0), (len(X), 1))

    X, Y, _ = two_targets("regression")
    Y = with_gaps(Y + 50)
    got = fit_one(Model(means, multi_output=True), X, Y)
    for train, valid in got.folds:
        assert_allclose(got.oof[valid[0]], Y.iloc[train].mean())


def test_a_generator_on_all_the_targets_is_stopped_by_their_weights():
    def one_then_other(fold):
        assert fold.targets == ["p", "q"]
        for errors in ([0, 5], [1, 0]):
            yield lambda X, errors=errors: np.tile(fold.y.mean(axis=0) + errors, (len(X), 1))

    X, Y, X_test = two_targets("regression")
    for weights, expected in (({"p": 1, "q": 1}, [1, 0]), ({"p": 99, "q": 1}, [0, 5])):
        got = fit_one(
            Model(one_then_other, multi_output=True), X, Y / 100, X_test, target_weights=weights
        )
        assert_allclose(got.test[0], expected, atol=0.2)


def test_an_import_and_the_weights_may_lack_what_has_no_label():
    X, Y, _ = two_targets("regression")
    Y = with_gaps(Y)
    weights = np.where(Y.isna().all(axis=1), np.nan, 1.0)
    stack = quiet_stack(X, target=Y, sample_weight=weights)
    noise = np.random.RandomState(0).randn(120, 2)
    stack.add_predictions(Y.to_numpy() + noise, name="m").run()
    expected = np.sqrt(np.nanmean((noise + 0 * Y.to_numpy()) ** 2, axis=0))
    assert_allclose(stack["m"].scores_by_target, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "gaps", "message"),
    [
        (LogisticRegression(), False, "one target at a time"),
        (booster("lightgbm"), False, "one target at a time"),
        (ExtraTreesClassifier(), True, "only rows that have every label"),
    ],
)
def test_an_estimator_that_cannot_learn_all_the_targets_is_refused(estimator, gaps, message):
    X, Y, _ = two_targets()
    with pytest.raises(KstackError, match=message):
        fit_one(Model(estimator, multi_output=True), X, with_gaps(Y) if gaps else Y)


@pytest.mark.parametrize("all_targets", [False, True])
def test_features_shows_what_an_upper_level_gets_for_a_target(all_targets):
    X, Y, X_test = two_targets("regression")
    stack = quiet_stack(X, X_test, target=Y).add_level({"a": Ridge(), "b": Ridge(99)})
    stack.add_level({"top": Ridge()}, all_targets=all_targets).run(keep_models=True)
    for k, name in enumerate(Y):
        train, test = stack.features(2, target=name)
        assert list(train) == (["a_p", "a_q", "b_p", "b_q"] if all_targets else ["a", "b"])
        oof, predicted = plain_loop(Ridge(), train, Y[name].to_numpy(), test, stack.folds)
        assert_allclose(stack.final.oof[:, k], oof)
        assert_allclose(stack.predict(X_test)[:, k], predicted)
