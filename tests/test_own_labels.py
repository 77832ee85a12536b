"""Change one label, keep the folds, and that row's out-of-fold value stays the same.

The members overfit at once, and a changed label is far off, so that any path from it would show.
"""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMRanker, LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit

from kstack import BestWeights, Linear, Model
from tests.helpers import quiet_stack

N = 60
ROWS = np.arange(N)
RNG = np.random.RandomState(0)
X, X_TEST, X_EXTRA = (pd.DataFrame(RNG.randn(n, 3), columns=list("abc")) for n in (N, 15, 10))
Y = pd.DataFrame({"p": X["a"] + RNG.randn(N), "q": X["b"] + RNG.randn(N)}) + 20
#: With a change this large, each round is better than the last on rows that hold it.
CHANGE = 500


def descent(fold):
    """Gradient descent whose intercept rises with each epoch."""
    X, weights = np.column_stack([fold.X / 20, np.ones(len(fold.y))]), fold.sample_weight
    y = np.nan_to_num(fold.y, nan=20).reshape(len(X), -1)
    weights = np.ones(len(X)) if weights is None else weights
    coef = np.zeros((X.shape[1], y.shape[1]))
    for epoch in range(6):
        coef[:] += 0.1 * (X.T * weights) @ (y - X @ coef) / weights.sum()
        yield lambda rows, up=epoch: np.column_stack([rows / 20, np.ones(len(rows))]) @ coef + up


def boosted(**options):
    booster = LGBMRegressor(n_estimators=8, min_child_samples=2, learning_rate=0.5, num_leaves=4)
    return Model(booster, early_stopping=2, **options)


CODE = {
    "estimator": lambda **options: Model(Ridge(), **options),
    "booster": boosted,
    "generator": lambda **options: Model(descent, early_stopping=2, **options),
}
#: For the member of level 1, and for that of the top level.
LOWER = {
    "train_on": {"train_on": lambda table: table["p"] > table["p"].mean() - 1},
    "target": {"target": "later"},
    "pseudo_labels": {"pseudo_labels": "teacher", "pseudo_weight": 2.0},
    "extra_rows": {"extra_rows": (X_EXTRA, None, 0.5)},
    "multi_output": {"multi_output": True},
    "encode": {"encode": "onehot"},
    "refit": {"refit": True},
    "seeds": {"seeds": 2},
}
UPPER = {
    "offset": {"offset": "below"},
    "upper pseudo_labels": {"pseudo_labels": "below"},
    "upper train_on": LOWER["train_on"],
}
SPLITTERS = {
    "two folds": KFold(2),
    "repeats": RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
    "overlapping": ShuffleSplit(4, test_size=0.4, random_state=0),
    "forward": TimeSeriesSplit(3),
    "groups": GroupKFold(4),
}
TARGETS = ["several", "missing", "all_targets"]
LAYOUTS = [*SPLITTERS, "combiner between", "nested between", "own cv", "blending"]
OPTIONS = [*LOWER, *UPPER, *TARGETS, *LAYOUTS]
#: The pairs that do not go together.
REFUSED = [
    *map(set, combinations(SPLITTERS, 2)),
    {"groups", "own cv"},
    {"target", "pseudo_labels"},
    {"target", "multi_output"},
    {"target", "upper pseudo_labels"},
]


def run(chosen, lower_code, upper_code, Y):
    several = chosen & {"several", "all_targets", "multi_output"}
    table = X.assign(**Y[["p", "q"] if several else ["p"]], later=Y["p"] * 2)
    if "missing" in chosen:
        table["p"] = table["p"].where(ROWS % 7 > 0)
    if "multi_output" in chosen:
        lower_code = "generator"
    cv = next((SPLITTERS[name] for name in SPLITTERS if name in chosen), KFold(4))
    groups = ROWS % 12 if cv is SPLITTERS["groups"] else None
    target = ["p", "q"] if several else "p"
    stack = quiet_stack(table, X_TEST, target=target, meta="later", cv=cv, groups=groups)
    lower, upper = (
        {k: v for name in chosen for k, v in of.get(name, {}).items()} for of in (LOWER, UPPER)
    )
    if "extra_rows" in lower:
        labels = pd.DataFrame(20.0, range(10), ["p", "q", "later"])
        lower["extra_rows"] = X_EXTRA, labels, 0.5
    between = chosen & {"combiner between", "nested between"}
    first = "first" if between else "below"
    stack.add_level({first: CODE[lower_code](**lower), "teacher": CODE[lower_code]()})
    if "nested between" in between:
        stack.add_level({"below": CODE[upper_code]()}, passthrough=True)
    elif between:
        stack.add_level({"below": Linear()})
    stack.add_level(
        {"top": CODE[upper_code](**upper), "weights": BestWeights()},
        passthrough=True,
        all_targets="all_targets" in chosen,
        cv=KFold(3, shuffle=True, random_state=0) if "own cv" in chosen else None,
    )
    return stack.run("blending", holdout=0.6) if "blending" in chosen else stack.run()


def assert_free_of_its_own_label(chosen, lower_code, upper_code, seed):
    before = run(chosen, lower_code, upper_code, Y)
    rows = np.flatnonzero(before["top"].covered & (ROWS % 7 > 0))
    row = rows[seed % len(rows)]
    changed = Y.copy()
    changed.loc[row] += CHANGE
    after = run(chosen, lower_code, upper_code, changed)
    unnested = ["below"] if "combiner between" in chosen and "nested between" not in chosen else []
    for name in set(before) - set(unnested):
        assert_allclose(after[name].oof[row], before[name].oof[row], rtol=1e-9, err_msg=name)
    assert not np.allclose(after["top"].test, before["top"].test)


PAIRS = [
    set(pair) for pair in combinations([*LOWER, *UPPER, *TARGETS], 2) if set(pair) not in REFUSED
]


@pytest.mark.parametrize("code", ["booster", "generator"])
@pytest.mark.parametrize("option", OPTIONS)
def test_with_each_option(option, code):
    assert_free_of_its_own_label({option}, code, code, seed=len(option))


@pytest.mark.parametrize("part", range(4))
def test_with_each_pair_of_options(part):
    for seed, pair in list(enumerate(PAIRS))[part::4]:
        lower_code, upper_code = (list(CODE)[k] for k in (seed % 3, seed // 3 % 3))
        assert_free_of_its_own_label(pair, lower_code, upper_code, seed)


@settings(max_examples=12)
@given(
    st.sets(st.sampled_from(OPTIONS), max_size=5).filter(
        lambda chosen: not any(pair <= chosen for pair in REFUSED)
    ),
    st.sampled_from(list(CODE)),
    st.sampled_from(list(CODE)),
    st.integers(0, N),
)
def test_with_any_options(chosen, lower_code, upper_code, seed):
    assert_free_of_its_own_label(chosen, lower_code, upper_code, seed)


@pytest.mark.parametrize("row", range(0, N, 12))
def test_with_a_stopped_ranker_on_both_levels(row):
    def top(y):
        ranker = LGBMRanker(n_estimators=10, min_child_samples=2, learning_rate=0.5)
        stack = quiet_stack(X, target=y, groups=ROWS % 12, metric="ndcg@3", cv=GroupKFold(3))
        stack.add_level({"below": Model(ranker, early_stopping=2)})
        stack.add_level({"top": Model(ranker, early_stopping=2, offset="below")}, passthrough=True)
        return stack.run().final.oof[row]

    y = np.digitize(Y["p"], [19.5, 20.5])
    assert top(np.where(row == ROWS, 9, y)) == pytest.approx(top(y))
