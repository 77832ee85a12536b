"""A fold leaves out the extra rows that would give away its validation rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import TimeSeriesSplit

from kstack import Model
from kstack.data.column_types import ColumnTypes
from kstack.members.extra_rows import match_copies, usable_with
from tests.helpers import fit_one, numeric, quiet_stack, raw, sources

X, y, X_test = numeric("regression")
NEW, NEW_Y, _ = numeric("regression", n=30, seed=9)
COPIED = np.arange(0, 120, 3)
EXTRA, EXTRA_Y = pd.concat([X.iloc[COPIED], NEW], ignore_index=True), np.r_[y[COPIED], NEW_Y]


def assert_like_loop(result, keep, train=X, extra=EXTRA, extra_y=EXTRA_Y):
    """``keep`` gives the mask of extra rows for a fold's training and validation rows."""
    for rows, valid in result.folds:
        kept = keep(rows, valid)
        model = Ridge().fit(
            pd.concat([train.iloc[rows], extra[kept]]), np.r_[y[rows], extra_y[kept]]
        )
        assert_allclose(result.oof[valid], model.predict(train.iloc[valid]), rtol=1e-5)


def without_copies(train, valid):
    return np.r_[np.isin(COPIED, train), np.ones(30, bool)]


def test_copies_of_training_rows_do_not_flatter_random_labels():
    rng = np.random.RandomState(0)
    table, labels = rng.randn(600, 4), rng.randint(0, 2, 600)
    model = Model(ExtraTreesClassifier(10), extra_rows=(table, labels))
    assert fit_one(model, table, labels, cv=3).score < 0.56


@pytest.mark.parametrize(
    ("train", "extra", "options"),
    [
        (X, EXTRA, {}),
        (X, EXTRA[list("dcba")].astype("float32"), {}),
        (X, EXTRA.astype(str), {}),
        (X, EXTRA.to_numpy(), {}),
        (X.to_numpy(), EXTRA.to_numpy("float32"), {}),
        (X.assign(original=0), EXTRA.assign(original=1), {"features": list("abcd")}),
        (X.assign(row=range(120)), EXTRA.assign(row=range(70)), {"features": list("abcd")}),
        (X.assign(e=X["a"] ** 2), EXTRA, {"features": list("abcd")}),
        (X.assign(e=X["a"] ** 2).to_numpy(), EXTRA.to_numpy(), {"features": [0, 1, 2, 3]}),
        (X[["a"]].round(), EXTRA, {"data": (X, None)}),
    ],
)
def test_a_fold_leaves_out_the_copies_of_its_validation_rows(train, extra, options):
    model = Model(Ridge(), extra_rows=(extra, EXTRA_Y), **options)
    assert_like_loop(fit_one(model, train, y, cv=3), without_copies)


def test_copies_are_found_in_a_sparse_matrix():
    train, extra = X.clip(-0.9, None) + 0.9, EXTRA.clip(-0.9, None) + 0.9
    stored = sparse.csr_matrix(extra + 1)
    stored.data = extra.to_numpy("float32").ravel()  # With its zeros written out.
    model = Model(Ridge(tol=1e-12), extra_rows=(stored, EXTRA_Y))
    result = fit_one(model, sparse.csr_matrix(train), y, cv=3)
    assert_like_loop(result, without_copies, train, extra)


def test_copies_are_found_among_text_dates_and_missing_values_that_went_through_a_file():
    table, target, _ = raw("regression")
    table["original"] = 0
    table.assign(original=1).to_csv("extra.csv", index=False)
    split = [(np.arange(100), np.arange(100, 150))]
    copies, none = (
        fit_one(Model(Ridge(), extra_rows=extra), table, target, cv=split).oof
        for extra in (("extra.csv", target), (table[:100].assign(original=1), target[:100]))
    )
    assert_allclose(copies, none)


def test_distinct_rows_that_coincide_on_the_members_features_are_kept():
    train, extra = X.assign(a=X["a"].round(1)), EXTRA.assign(a=EXTRA["a"].round(1))
    result = fit_one(Model(Ridge(), features=["a"], extra_rows=(extra, EXTRA_Y)), train, y, cv=3)
    assert_like_loop(result, without_copies, train[["a"]], extra[["a"]])


def test_values_that_many_rows_have_are_no_copies_unless_the_whole_table_is_repeated():
    train, extra = (X[["a"]] > 0).astype(int), (NEW[["a"]] > 0).astype(int)
    result = fit_one(Model(Ridge(), extra_rows=(extra, NEW_Y)), train, y, cv=3)
    assert_like_loop(result, lambda *_: np.ones(30, bool), train, extra, NEW_Y)
    repeated = fit_one(Model(Ridge(), extra_rows=(train, y)), train, y, cv=3)
    assert_allclose(repeated.oof, fit_one(Ridge(), train, y, cv=3).oof)


def test_a_forward_fold_leaves_out_the_copies_of_all_later_rows_and_the_refit_has_all():
    model = Model(Ridge(), extra_rows=(EXTRA, EXTRA_Y))
    result = fit_one(model, X, y, X_test, cv=TimeSeriesSplit(3))
    assert_like_loop(result, without_copies)
    refit = Ridge().fit(pd.concat([X, EXTRA]), np.r_[y, EXTRA_Y])
    assert_allclose(result.test, refit.predict(X_test))


def test_a_fold_leaves_out_the_extra_rows_of_its_validation_groups():
    patients, extra_patients = np.arange(120) // 10, np.arange(30) % 15
    model = Model(Ridge(), extra_rows=(NEW.assign(patient=extra_patients * 1.0), NEW_Y))
    result = fit_one(model, X.assign(patient=patients), y, groups="patient", cv=3)
    assert_like_loop(
        result, lambda _, valid: ~np.isin(extra_patients, patients[valid]), X, NEW, NEW_Y
    )


def test_a_column_that_only_tells_copies_apart_is_part_of_the_key():
    train, extra = X.assign(a=X["a"].round(1)), EXTRA.assign(a=EXTRA["a"].round(1))
    for shift in (0, 1):
        model = Model(Ridge(), features=["a"], extra_rows=(extra, EXTRA_Y))
        stack = quiet_stack(train + np.array([0, shift, shift, shift]), target=y, cache="cache")
        assert sources(stack.add_level({"m": model}).run()) == {"m": "fitted"}


rows = st.lists(
    st.tuples(st.sampled_from([0.0, 0.5, 2.0, None]), st.sampled_from(["p", "q", None])), max_size=8
)


@given(train=rows, extra=rows, n_valid=st.integers(1, 9))
def test_exactly_the_extra_rows_that_equal_a_validation_row_are_left_out(train, extra, n_valid):
    train, extra = [(0.0, "p"), (2.0, "q"), *train], [(0.5, "new"), *extra]
    X, more = (pd.DataFrame(table, columns=["number", "text"]) for table in (train, extra))
    usable = usable_with(
        np.arange(n_valid, len(X)), match_copies(X, more, X, more, ColumnTypes()), len(more)
    )
    assert_array_equal(usable, [row not in train[:n_valid] for row in extra])


def with_a_duplicate(table):
    return table.iloc[[1, *range(1, len(table))]].reset_index(drop=True)


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (lambda t: with_a_duplicate(t).assign(row=np.arange(len(t))), {"features": [*X]}),
        (lambda t: t.assign(rank=t["a"].rank(), share=t["b"].rank(pct=True)), {}),
        (lambda t: pd.concat([t["d"].rank().rename("rank"), t], axis=1), {}),
    ],
)
def test_copies_are_found_though_each_table_has_its_own_row_numbers_or_ranks(edit, options):
    rng = np.random.RandomState(0)
    table, labels = pd.DataFrame(rng.randn(600, 4), columns=[*X]), rng.randint(0, 2, 600)
    copied = rng.permutation(600)[:500]
    extra = edit(table.iloc[copied].reset_index(drop=True)), labels[copied]
    model = Model(ExtraTreesClassifier(10), extra_rows=extra, **options)
    assert fit_one(model, edit(table), labels, cv=3).score < 0.56


def test_equal_row_numbers_alone_make_no_copies():
    train, extra = (t.reset_index() for t in (X, NEW))
    result = fit_one(Model(Ridge(), extra_rows=(extra, NEW_Y)), train, y, cv=3)
    assert_like_loop(result, lambda *_: np.ones(30, bool), train, extra, NEW_Y)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d %b %Y"])
def test_a_forward_fold_leaves_out_the_extra_rows_of_its_future(spelling):
    days = pd.date_range("2024-01-01", periods=120, freq="2D")
    extra_days = pd.date_range("2023-12-01", periods=30, freq="11D")
    extra = NEW.assign(day=extra_days.strftime(spelling))
    model = Model(Ridge(), extra_rows=(extra, NEW_Y))
    result = fit_one(model, X.assign(day=days), y, X_test, time="day", cv=3)
    assert_like_loop(result, lambda train, _: extra_days <= days[train].max(), X, NEW, NEW_Y)
    refit = Ridge().fit(pd.concat([X, NEW]), np.r_[y, NEW_Y])
    assert_allclose(result.test, refit.predict(X_test))
