"""A test half is checked against its out-of-fold half."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict

from kstack import KstackError
from tests.helpers import quiet_stack


def case(task, *, seed=0, balanced=True, features=True, n_test=300, drift=0.0):
    """A function that imports a test half, and the true model's own."""
    rng = np.random.RandomState(seed)
    X = rng.randn(600 + n_test, 3)
    X[600:, 0] += drift
    scores = 1.5 * X + (0 if balanced else np.array([1.5, 0, -1.5]))
    if task == "multiclass":
        p, y = softmax(scores, axis=1), (scores + rng.gumbel(size=X.shape)).argmax(axis=1)
    elif task == "values":
        p, y = scores, scores + rng.randn(*X.shape)
    else:
        p = expit(scores[:, 0] if task == "binary" else scores)
        y = (rng.rand(*p.shape) < p).astype(int)
    table = pd.DataFrame(X if features else X * 0)
    if features == "text":
        table = table.map(lambda value: "high" if value > 0 else "low")

    def add(test, pair=False, **options):
        oof = np.c_[1 - p[:600], p[:600]] if pair else p[:600]
        stack = quiet_stack(table[:600], table[600:], target=y[:600])
        return stack.add_predictions(oof, test=test, name="m", **options)

    return add, p[600:]


EVIDENCE = [{"balanced": False, "features": False}, {}, {"features": "text"}]


@pytest.mark.parametrize("evidence", EVIDENCE)
@pytest.mark.parametrize("order", [[2, 1, 0], [1, 0, 2], [1, 2, 0]])
@pytest.mark.parametrize("task", ["multiclass", "several", "values"])
def test_a_test_half_with_swapped_columns_is_refused(task, order, evidence):
    add, test = case(task, **evidence)
    add(test), add(test[:, order], check=False)
    with pytest.raises(KstackError, match=r"test half.*(columns in another order|scale)"):
        add(test[:, order])


@pytest.mark.parametrize("evidence", EVIDENCE)
def test_a_test_half_for_the_other_class_is_refused(evidence):
    add, test = case("binary", **evidence)
    with pytest.raises(KstackError, match=r"test half.*other class"):
        add(1 - test)
    with pytest.raises(KstackError, match=r"test half.*other class"):
        add(np.c_[test, 1 - test], pair=True)


def test_one_of_several_targets_for_the_other_class_is_refused():
    add, test = case("several")
    with pytest.raises(KstackError, match=r"test half.*other class"):
        add(np.c_[test[:, :2], 1 - test[:, 2]])


@pytest.mark.parametrize("task", ["binary", "multiclass", "values"])
def test_a_test_half_without_ids_in_another_row_order_is_refused(task):
    add, test = case(task)
    with pytest.raises(KstackError, match="rows are probably in another order"):
        add(test[::-1])


@given(
    task=st.sampled_from(["binary", "multiclass", "several", "values"]),
    seed=st.integers(0, 10**6),
    balanced=st.booleans(),
    n_test=st.sampled_from([1, 6, 20, 60, 1000]),
    drift=st.sampled_from([-0.6, 0, 0.3]),
)
def test_an_honest_test_half_is_accepted_even_under_drift(task, seed, balanced, n_test, drift):
    add, test = case(task, seed=seed, balanced=balanced, n_test=n_test, drift=drift)
    assert list(add(test)) == ["m"]


def test_a_test_table_of_other_classes_is_no_sign_of_swapped_columns():
    rng = np.random.RandomState(0)
    y = np.r_[rng.choice(3, 600, p=[0.7, 0.2, 0.1]), rng.choice(3, 300, p=[0.1, 0.2, 0.7])]
    X = (y + rng.randn(900) / 5)[:, None]
    p = softmax(-10 * (X - np.arange(3)) ** 2, axis=1)
    stack = quiet_stack(X[:600], X[600:], target=y[:600])
    assert list(stack.add_predictions(p[:600], test=p[600:], name="m")) == ["m"]


@pytest.mark.parametrize(("turn", "period"), [(550, 400), (500, 150)])
@pytest.mark.parametrize("as_text", [True, False])
def test_classes_that_trend_with_a_date_are_no_sign_of_swapped_columns(as_text, turn, period):
    rng = np.random.RandomState(0)
    days = np.arange(900)
    scores = np.outer(days - turn, [-1, 0, 1]) / period
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    dates = pd.date_range("2020-01-01", periods=900)
    table = pd.DataFrame({"day": dates.astype(str) if as_text else dates, "x": rng.randn(900)})
    X = days[:, None] / 100
    oof = cross_val_predict(
        LogisticRegression(),
        X[:600],
        y[:600],
        cv=KFold(5, shuffle=True, random_state=0),
        method="predict_proba",
    )
    test = LogisticRegression().fit(X[:600], y[:600]).predict_proba(X[600:])
    stack = quiet_stack(table[:600], table[600:], target=y[:600])
    assert list(stack.add_predictions(oof, test=test, name="m")) == ["m"]
