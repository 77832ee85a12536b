"""Rows join by id, columns by name and classes by label. Bad input fails before any fit."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

from kstack import KstackError, Model, Stack
from tests.helpers import booster, fit_one, numeric, quiet_stack


@pytest.mark.parametrize("index", [np.arange(120)[::-1], [f"r{k}" for k in range(120)], [7] * 120])
def test_the_index_does_not_matter(index):
    X, y, _ = numeric()
    train = X.assign(y=y).set_axis(index)
    expected = fit_one(LogisticRegression(), X, y).oof
    assert_array_equal(fit_one(LogisticRegression(), train, "y").oof, expected)


@given(order=st.permutations(list("abcd")))
def test_test_columns_are_matched_by_name(order):
    X, y, X_test = numeric()
    model = booster("lightgbm", rounds=3)
    shuffled = X_test[order].assign(unrelated=1)
    assert_array_equal(
        fit_one(model, X, y, shuffled, cv=2).test, fit_one(model, X, y, X_test, cv=2).test
    )


def test_columns_with_a_role_are_never_features():
    X, y, X_test = numeric()
    train = X.assign(y=y, id=range(120), g=np.arange(120) % 9, w=1.0)
    test = X_test.assign(id=range(30), y=np.nan)
    for target in ("y", "Y", ["y"], train["y"], train[["y"]]):
        stack = quiet_stack(train, test, target=target, id="id", groups="g", sample_weight="w")
        assert [list(table) for table in stack.features(1)] == [list("abcd")] * 2


def test_a_members_data_joins_by_id_and_loses_the_target():
    X, y, X_test = numeric()
    train, test = X.assign(id=range(120), y=y), X_test.assign(id=range(30))
    own = (train.sample(frac=1, random_state=0).astype({"id": str}), test[::-1])
    joined = fit_one(
        Model(LogisticRegression(), data=own), train[["id", "y", "a"]], "y", test, id="id"
    )
    expected = fit_one(LogisticRegression(), X, y, X_test)
    assert_array_equal(joined.oof, expected.oof)
    assert_array_equal(joined.test, expected.test)


@pytest.mark.parametrize(
    ("values", "options", "task"),
    [
        ([0, 1], {}, "binary"),
        ([0.0, 1.0], {}, "binary"),
        (["a", "b", "c"], {}, "multiclass"),
        ([1, 2, 3], {}, "multiclass"),
        ([1, 2, 3], {"metric": "mae"}, "regression"),
        ([1, 2, 3], {"metric": "qwk"}, "regression"),
        ([1, 2, 3], {"task": "regression"}, "regression"),
        ([0.5, 1.5, 2.5], {}, "regression"),
        (range(30), {}, "regression"),
        (range(30), {"metric": "accuracy"}, "multiclass"),
    ],
)
def test_the_task_follows_from_the_metric_and_the_target(values, options, task):
    y = np.resize(values, 300)
    assert quiet_stack(np.zeros((300, 1)), target=y, **options).task == task


def spoil(column, row, value):
    return lambda table: table.assign(**{column: table[column].mask(table.index == row, value)})


@pytest.mark.parametrize(
    ("train", "test", "options", "message"),
    [
        (spoil("y", 3, np.inf), None, {}, r"missing or infinite in 1 row \(id: 103\)"),
        (spoil("id", 3, 100), None, {}, r"repeats 1 id \(100\)"),
        (spoil("id", 3, np.nan), None, {}, r"rows 3, counted from 0"),
        (lambda t: t[:0], None, {}, "has no rows"),
        (lambda t: t.assign(y=1), None, {}, "is 1 in every row"),
        (lambda t: pd.concat([t, t[["a"]]], axis=1), None, {}, "several columns called a"),
        (None, lambda t: t.drop(columns="b"), {}, "lacks 1 column of the training table: b"),
        (None, lambda t: t.assign(b="x"), {}, "'b' holds numbers, but the test table has 'x'"),
        (None, None, {"target": "yy"}, "Did you mean 'y'"),
        (None, None, {"target": [0, 1]}, "one value for each row"),
        (None, None, {"target": pd.Series(range(120))[::-1]}, "in another order"),
        (None, None, {"sample_weight": "a"}, "none negative"),
        (None, None, {"task": "multiclass"}, "Use task='binary'"),
        (None, None, {"target": "a", "metric": "rmsle"}, "already on a log scale"),
        (None, None, {"seed": None}, "whole number"),
    ],
)
def test_bad_input_is_named_before_any_fit(train, test, options, message):
    X, y, X_test = numeric()
    tables = X.assign(y=y, id=range(100, 220)), X_test.assign(id=range(30))
    tables = [edit(t) if edit else t for edit, t in zip((train, test), tables, strict=True)]
    with pytest.raises(KstackError, match=message):
        quiet_stack(*tables, **{"target": "y", "id": "id", **options})


def test_a_target_passed_as_values_does_not_stay_among_the_features():
    X, y, _ = numeric("regression")
    train = X.assign(price=y)
    for target in (np.log1p(train["price"]), train["price"].to_numpy()):
        assert list(quiet_stack(train, target=target).features(1)[0]) == list("abcd")


def test_texts_given_as_values_are_not_taken_for_column_names():
    X, y, _ = numeric()
    stack = quiet_stack(X, target=list(np.take(list("ab"), y)), groups=list("ABCDEF") * 20)
    assert list(stack.features(1)[0]) == list("abcd")


def test_an_exact_name_wins_over_another_letter_case():
    X, y, X_test = (one.rename(columns={"d": "y"}) if one.ndim == 2 else one for one in numeric())
    X.assign(Y=y).to_csv("train.csv", index=False)
    X_test.to_csv("test.csv", index=False)
    pd.DataFrame({"id": range(30), "Y": 0.5}).to_csv("sample_submission.csv", index=False)
    for stack in (
        quiet_stack(X.assign(Y=y), X_test, target="Y"),
        Stack.from_folder(".", cache=None),
    ):
        assert [list(table) for table in stack.features(1)] == [list("abcy")] * 2
        stack.add_level([LogisticRegression()]).run(keep_models=True)
        assert_allclose(stack.predict_proba(X_test)[:, 1], stack.final.test)


def test_a_fold_column_is_never_a_feature():
    X, y, X_test = numeric()
    train, test = X.assign(fold=np.arange(120) % 3), X_test.assign(fold=0)
    expected = fit_one(LogisticRegression(), X, y, cv=train["fold"].to_numpy()).oof
    assert_array_equal(fit_one(LogisticRegression(), train, y, cv=train["fold"]).oof, expected)
    stack = quiet_stack(train, test, target=y).add_level({"m": LogisticRegression()}).run()
    for _ in range(2):
        stack.add_level({"m": LogisticRegression()}, cv="fold")
    assert_array_equal(stack.run()["m"].oof, expected)
