import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import model_selection as ms
from sklearn.linear_model import Ridge

from kstack import KstackError
from kstack.data.folds import Folds
from tests.helpers import Constant, numeric, quiet_stack


def as_lists(splits):
    return [(list(train), list(valid)) for train, valid in splits]


@pytest.mark.parametrize(
    ("task", "grouped", "splitter"),
    [
        ("binary", False, ms.StratifiedKFold),
        ("regression", False, ms.KFold),
        ("multiclass", True, ms.StratifiedGroupKFold),
        ("regression", True, ms.GroupKFold),
    ],
)
def test_a_count_means_the_usual_shuffled_splitter(task, grouped, splitter):
    X, y, _ = numeric(task)
    groups = np.array([f"g{k % 17}" for k in range(len(y))]) if grouped else None
    stack = quiet_stack(X, target=y, groups=groups, cv=4, seed=7)
    expected = splitter(4, shuffle=True, random_state=7).split(X, y, groups)
    assert as_lists(stack.folds) == as_lists(expected)


def test_an_unseeded_splitter_is_called_once():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, cv=ms.KFold(3, shuffle=True))
    before = as_lists(stack.folds)
    stack.add_level([Ridge(), Ridge(2), Ridge(3)]).run().run()
    assert [as_lists(stack[name].folds) for name in ("ridge", "ridge_2", "ridge_3")] == [before] * 3


def test_every_form_of_cv_gives_the_same_folds():
    X, y, _ = numeric("regression")
    column = np.arange(len(y)) % 4 - 1
    splitter = ms.PredefinedSplit(column)
    expected = as_lists(splitter.split())
    named = quiet_stack(X.assign(fold=column), target=y, cv="fold")
    assert list(named.features(1)[0]) == list(X)
    masks = [(column != k, column == k) for k in range(3)]
    for cv in (splitter, splitter.split(), expected, masks, column, list(column), named.folds):
        assert as_lists(quiet_stack(X, target=y, cv=cv).folds) == expected
    assert len(ms.cross_val_score(Ridge(), X, y, cv=named.folds)) == 3
    blended = named.add_level([Ridge()]).run("blending", holdout=0.5)
    assert (column[blended.folds[0][1]] >= 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "too few folds"),
        ({"cv": 0.2}, "mode='blending'"),
        ({"cv": 500}, "cannot split these 120 rows"),
        ({"cv": "flod"}, "not a column"),
        ({"cv": iter([])}, "already used up"),
        ({"cv": [([0, 1, 2], [2, 3])]}, r"trains on rows that it validates \(2\)"),
        ({"cv": [([0, 1], [500])]}, "positions from 0 to 119"),
        ({"cv": ms.GroupKFold(3)}, "pass groups="),
        ({"cv": ms.KFold(3), "groups": np.arange(120) % 9}, "groups on both sides"),
    ],
)
def test_invalid_folds_are_refused(options, message):
    X, y, _ = numeric("regression")
    with pytest.raises(KstackError, match=message):
        quiet_stack(X, target=y, **options)


def held_out(table, share, **options):
    stack = quiet_stack(table, target="y", id="id", **options).add_level([Constant()])
    return table.iloc[stack.run("blending", holdout=share).folds[0][1]]


@given(seed=st.integers(0, 1000), grouped=st.booleans())
def test_the_holdout_needs_no_seed_and_no_row_order(seed, grouped):
    rows = np.arange(200)
    table = pd.DataFrame({"id": rows + seed, "y": rows % 5 == 0, "x": 0, "g": rows // 4})
    options = {"groups": "g"} if grouped else {}
    theirs = table.sample(frac=1, random_state=seed).astype({"id": str})
    small, large = held_out(table, 0.1, **options), held_out(theirs, 0.2, seed=seed, **options)
    assert set(small.index) == set(held_out(theirs, 0.1, seed=seed, **options).index)
    assert set(small.index) < set(large.index)
    assert (len(small), len(large)) == (20, 40)
    assert (small["g"].value_counts() == 4).all() if grouped else small["y"].sum() == 4


def test_under_forward_splits_the_holdout_is_the_tail_and_is_split_forward():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, cv=ms.TimeSeriesSplit(3))
    stack.add_level({"one": Ridge()}).add_level({"two": Ridge()}).run("blending", holdout=0.25)
    assert as_lists(stack.folds) == [(list(range(90)), list(range(90, 120)))]
    assert all(
        90 <= train.min() <= train.max() < valid.min() for train, valid in stack["two"].folds
    )


def test_packed_folds_unpack_to_the_same_roles():
    splits = (np.array([2, 0]), np.array([3])), (np.array([1]), np.array([8, 0]))
    folds = Folds(splits, n_rows=9)
    expected = [[1, 0, 1, 2, 0, 0, 0, 0, 0], [2, 1, 0, 0, 0, 0, 0, 0, 2]]
    np.testing.assert_array_equal(folds.roles(), expected)
    np.testing.assert_array_equal(folds.packed.roles(9), expected)
