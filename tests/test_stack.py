"""Levels, modes and the verbs, against plain loops."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import mean_squared_error, roc_auc_score
from sklearn.model_selection import (
    KFold,
    RepeatedKFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from kstack import Average, BestWeights, KstackError, Metric, Model, Stack
from tests.helpers import (
    BOOSTERS,
    Broken,
    Constant,
    Echo,
    booster,
    fit_one,
    numeric,
    plain_loop,
    quiet_stack,
    raw,
    sources,
)

TASKS = ["binary", "multiclass", "regression"]


def default_splits(task, X, y):
    splitter = KFold if task == "regression" else StratifiedKFold
    return list(splitter(5, shuffle=True, random_state=42).split(X, y))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("library", [*BOOSTERS, "forest", "linear"])
def test_predictions_equal_a_plain_loop(task, library):
    X, y, X_test = numeric(task)
    if library in BOOSTERS:
        model = booster(library, task, random_state=3)
    elif library == "forest":
        forest = ExtraTreesRegressor if task == "regression" else RandomForestClassifier
        model = forest(5, random_state=3)
    else:
        model = Ridge() if task == "regression" else LogisticRegression()
    result = fit_one(model, X, y, X_test, n_jobs=2)
    oof, test = plain_loop(model, X, y, X_test, default_splits(task, X, y))
    assert_allclose(result.oof, oof, rtol=1e-6)
    assert_allclose(result.test, test, rtol=1e-6)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_several_targets_are_each_stacked_on_their_own(task):
    X, y, X_test = numeric(task)
    targets = pd.DataFrame({"p": y, "q": numeric(task, seed=5)[1]})
    model = Ridge() if task == "regression" else LogisticRegression()
    stack = quiet_stack(X.join(targets), X_test, target=["p", "q"])
    stack.add_level({"base": model}).add_level({"top": model}).run()
    splits, scores = default_splits("regression", X, y), []
    for k, (_, column) in enumerate(targets.items()):
        base = plain_loop(model, X, column.to_numpy(), X_test, splits)
        oof, test = plain_loop(
            model, pd.DataFrame(base[0]), column.to_numpy(), pd.DataFrame(base[1]), splits
        )
        assert_allclose(stack["top"].oof[:, k], oof)
        assert_allclose(stack["top"].test[:, k], test)
        regression = task == "regression"
        scores.append(
            mean_squared_error(column, oof) ** 0.5 if regression else roc_auc_score(column, oof)
        )
    assert stack["top"].score == pytest.approx(np.mean(scores))
    assert list(stack.features(2)[0]) == ["base"]


def test_three_levels_with_inputs_and_passthrough_equal_plain_loops():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y)
    stack.add_level({"r": Ridge(), "s": Ridge(50)}).add_level(
        {"mid": Ridge(3)}, passthrough=True, nested=False
    )
    stack.add_level({"top": LinearRegression()}, inputs=["s", "mid"]).run()

    splits = default_splits("regression", X, y)
    r, s = (plain_loop(Ridge(alpha), X, y, X_test, splits) for alpha in (1, 50))
    second = [pd.DataFrame({"r": r[k], "s": s[k]}).join(own) for k, own in enumerate((X, X_test))]
    mid = plain_loop(Ridge(3), second[0], y, second[1], splits)
    third = [pd.DataFrame({"s": s[k], "mid": mid[k]}) for k in (0, 1)]
    oof, test = plain_loop(LinearRegression(), third[0], y, third[1], splits)
    assert_allclose(stack.final.oof, oof)
    assert_allclose(stack.final.test, test)
    for level, expected in ((2, second), (3, third)):
        for seen, frame in zip(stack.features(level), expected, strict=True):
            pd.testing.assert_frame_equal(seen, frame)
    assert list(stack.features(4)[0]) == ["top"]


def test_blending_equals_a_plain_holdout():
    X, y, X_test = numeric("regression", n=300)
    stack = quiet_stack(X, X_test, target=y).add_level({"base": Ridge()})
    stack.add_level({"top": LinearRegression()}).run("blending", holdout=0.2)
    [(train, held)] = stack.folds
    assert len(held) == 60
    oof, test = plain_loop(Ridge(), X, y, X_test, [(train, held)])
    assert_allclose(stack["base"].oof, oof)
    inside = pd.DataFrame(oof[held])
    splits = default_splits("regression", inside, None)
    top = plain_loop(LinearRegression(), inside, y[held], pd.DataFrame(test), splits)
    assert_allclose(stack["top"].oof[held], top[0])
    assert_allclose(stack["top"].test, top[1])
    assert np.isnan(stack["top"].oof[train]).all()


def test_the_mode_and_the_holdout_stay_as_last_set():
    X, y, _ = numeric(n=200)
    stack = quiet_stack(X, target=y).add_level({"m": LogisticRegression()})

    def rows(*mode, **holdout):
        return stack.run(*mode, **holdout).leaderboard().loc["m", "rows"]

    assert [rows(), rows("blending"), rows(holdout=0.3), rows()] == [200, 20, 60, 60]
    assert [rows("stacking"), rows("blending")] == [200, 60]


def test_out_of_fold_row_i_is_row_i():
    X = pd.DataFrame({"row": np.arange(50.0)})
    assert_array_equal(fit_one(Echo(), X, np.linspace(0, 1, 50)).oof, np.arange(50))


def test_repeated_folds_give_the_mean_of_the_repeats():
    X, y, X_test = numeric("regression")
    cv = RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)
    result, splits = fit_one(Ridge(), X, y, X_test, cv=cv), list(cv.split(X))
    repeats = [plain_loop(Ridge(), X, y, X_test, part) for part in (splits[:3], splits[3:])]
    assert_allclose(result.oof, (repeats[0][0] + repeats[1][0]) / 2)
    assert_allclose(result.test, (repeats[0][1] + repeats[1][1]) / 2)
    expected = -cross_val_score(Ridge(), X, y, cv=cv, scoring="neg_root_mean_squared_error")
    assert_allclose(result.fold_scores, expected)


class LatestSeen(Echo):
    def fit(self, X, y):
        self.latest = max(y)

    def predict(self, X):
        return np.full(len(X), self.latest)


def test_forward_splits_leave_the_first_rows_out_and_never_see_a_later_one():
    time = np.arange(60.0)
    stack = quiet_stack(time[:, None], [[60.0]], target=time, cv=TimeSeriesSplit(5))
    stack.add_level({"one": LatestSeen()}).add_level({"two": LatestSeen()}).run()
    for name, first in (("one", 10), ("two", 20)):
        assert np.isnan(stack[name].oof[:first]).all()
        assert_array_equal(stack[name].oof[first:], time[first:] // 10 * 10 - 1)
        assert stack[name].test == [59]  # By default, from a refit on all rows.


@pytest.mark.parametrize("mode", ["stacking", "blending"])
@pytest.mark.parametrize("grouped", [False, True])
def test_random_labels_score_near_chance_on_every_level(mode, grouped):
    rng = np.random.RandomState(0)
    groups = np.repeat(np.arange(4000), 3 if grouped else 1)
    X, y = (
        rng.randn(4000, 5)[groups] + rng.randn(len(groups), 5) / 1e4,
        rng.rand(4000)[groups] > 0.5,
    )
    stack = quiet_stack(X, target=y, groups=groups if grouped else None)
    for level in "ab":
        memorisers = {f"{level}1": KNeighborsClassifier(1), f"{level}2": DecisionTreeClassifier()}
        # With the features passed through, only blending is free of the leak in docs/stacking.md.
        stack.add_level(memorisers, passthrough=mode == "blending")
    stack.add_level([Average()]).run(mode, holdout=0.5 if mode == "blending" else None)
    assert_allclose(stack.leaderboard()["score"], 0.5, atol=0.04)


def test_final_compares_the_top_level_in_the_direction_of_the_metric():
    X, y, _ = numeric("regression")
    members = {"bad": Constant(0), "good": Ridge(), "worse": Constant(-5)}
    for metric in ("rmse", "r2"):
        stack = quiet_stack(X, target=y, metric=metric).add_level(members).run()
        assert stack.final.name == "good"
        assert list(stack.leaderboard().index) == ["good", "bad", "worse"]
    assert list(stack.leaderboard()) == [
        "level",
        "score",
        "std",
        "rows",
        "source",
        "seconds",
        "note",
    ]


def test_passthrough_keeps_names_and_dtypes():
    X, y, X_test = raw()
    picks = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city"]), ("passthrough", ["base"])
    )
    stack = quiet_stack(X, X_test, target=y).add_level({"base": booster("lightgbm")})
    stack.add_level({"top": make_pipeline(picks, LogisticRegression())}, passthrough=True).run()
    pd.testing.assert_frame_equal(stack.features(2)[0].drop(columns="base"), X)
    assert stack.final.score > 0.7


class WantsSparse(Ridge):
    def fit(self, X, y):
        assert sparse.issparse(X)
        return super().fit(X, y)


def test_sparse_stays_sparse_on_every_level():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(sparse.coo_array(X), sparse.csc_matrix(X_test), target=y)
    stack.add_level({"one": WantsSparse(), **{b: booster(b, "regression") for b in BOOSTERS}})
    stack.add_level({"two": WantsSparse()}, passthrough=True).run()
    assert_allclose(stack["one"].oof, fit_one(Ridge(), X, y).oof, rtol=1e-2)
    assert stack.features(2)[0].shape == (120, 8)


def test_features_above_level_one_may_name_a_multiclass_member():
    X, y, _ = numeric("multiclass")
    base = {"a1": LogisticRegression(), "a2": KNeighborsClassifier()}
    picked = quiet_stack(X, target=y).add_level(base)
    picked.add_level({"top": Model(LogisticRegression(), features=["a2"])}).run()
    named = quiet_stack(X, target=y).add_level(base)
    named.add_level({"top": LogisticRegression()}, inputs=["a2"]).run()
    assert_array_equal(picked.final.oof, named.final.oof)


def test_a_level_may_have_folds_of_its_own():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level({"one": Ridge()}).add_level({"two": Ridge()}, cv=3)
    stack.add_level({"three": Ridge()}).add_level({"four": Ridge()}, cv=KFold(4)).run()
    assert [len(stack[name].fold_scores) for name in ("one", "two", "three", "four")] == [
        5,
        3,
        3,
        4,
    ]


def test_a_cell_run_twice_replaces_its_level(capsys):
    X, y, _ = numeric("regression")
    stack = Stack(X, target=y, cache=None, n_jobs=1)
    stack.add_level({"a1": Constant(1), "a2": Constant(1)}).add_level([Average()])
    stack.add_level({"a2": Constant(4), "a1": Constant(2)}).run()
    assert_allclose(stack.final.oof, 3)
    output = capsys.readouterr().out
    assert "(regression) by rmse" in output
    assert "Added level 2: average." in output
    assert "Replaced level 1: a2, a1." in output
    with pytest.raises(KstackError, match=r"Level 1 already has a1.*level=1"):
        stack.add_level({"a1": Ridge(), "other": Ridge()})
    stack.add_level([Ridge(), Ridge(2)], level=1).run()
    assert set(sources(stack)) == {"ridge", "ridge_2", "average"}


def test_a_change_outdates_the_member_and_the_levels_above():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level({"p": Constant(1), "q": Constant(3)})
    stack.add_level([Average()]).run().add("q", Constant(5))
    assert_allclose(stack["p"].oof, 1)
    for read in (
        lambda: stack["q"],
        lambda: stack.final,
        lambda: stack.features(2),
        stack.leaderboard,
        stack.write_submission,
    ):
        with pytest.raises(KstackError, match=r"Call run\(\)"):
            read()
    assert_allclose(stack.run().final.oof, 3)
    with pytest.raises(KstackError, match=r"Call run\(\)"):
        stack.remove("p").final  # noqa: B018
    assert_allclose(stack.run().final.oof, 5)
    assert stack.remove("average").final.name == "q"


def test_the_users_objects_are_neither_changed_nor_shared():
    X, y, _ = numeric("regression")
    model, X, y = ExtraTreesRegressor(3), X.copy(), y.copy()
    expected = fit_one(model, X, y).oof
    stack = quiet_stack(X, target=y).add_level({"m": model})
    X.iloc[:, :], y[:] = 0.0, 0.0
    assert_array_equal(stack.run()["m"].oof, expected)
    assert model.get_params() == ExtraTreesRegressor(3).get_params()
    assert not hasattr(model, "estimators_")
    with pytest.raises(ValueError, match="read-only"):
        stack["m"].oof[0] = 1


@pytest.mark.parametrize(
    ("top", "message"),
    [
        (Average(), "margins of svm cannot be averaged.*CalibratedClassifierCV"),
        (Model(Ridge(), features=["svn"]), "Did you mean 'svm'"),
        (Model(Ridge(), early_stopping=5), "early_stopping= is for generators"),
    ],
)
def test_a_mistake_on_an_upper_level_shows_before_any_fit(top, message):
    X, y, _ = numeric()
    stack = quiet_stack(X, target=y).add_level({"svm": LinearSVC(), "raises": Broken()})
    with pytest.raises(KstackError, match=f"'top' cannot run.*{message}"):
        stack.add_level({"top": top}).run()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.add_level({"x": Ridge}), r"Pass an instance: Ridge\(\)"),
        (lambda s: s.add_level({}), "at least one member"),
        (lambda s: s.add_level({"x": "ridge"}), "has no fit"),
        (lambda s: s.add_level({"x": Ridge()}, inputs=["rige"]), "Did you mean 'ridge'"),
        (lambda s: s.add("x", Ridge(), level=3), "no level 3"),
        (lambda s: s.add("ridge", Ridge(), level=2), "Level 1 already has ridge"),
        (lambda s: s.remove("rdge"), "Did you mean 'ridge'"),
        (lambda s: s.run("blend"), "Did you mean 'blending'"),
        (lambda s: s.run(holdout=0.2), "is for blending"),
        (lambda s: s.run("blending", holdout=20), "between 0 and 1"),
        (lambda s: s.run(refresh=["other"]), "no member 'other'"),
    ],
)
def test_a_mistake_names_its_cure_and_loses_nothing(mistake, message):
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level([Ridge()]).run()
    with pytest.raises(KstackError, match=message):
        mistake(stack)
    assert sources(stack) == {"ridge": "fitted"}


def test_a_duplicate_that_a_run_left_out_does_not_hold_its_level_open():
    X, y, X_test = numeric("regression")
    quiet_stack(X, X_test, target=y).add_level([Ridge()]).run().export("team")
    stack = quiet_stack(X, X_test, target=y).add_level([Ridge()]).add_predictions("team").run()
    assert list(stack.results.duplicates.values()) == list(stack) == ["ridge"]
    stack.remove("ridge").add_level({"other": Ridge(9)}).run()
    assert stack.leaderboard()["level"].to_dict() == {"other": 1}


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_weights_for_each_target_are_fitted_on_its_own_labels(n_jobs):
    X, y, _ = numeric()
    targets = pd.DataFrame({"p": np.where(y, "yes", "no"), "q": np.where(X["c"] > 0, "z", "a")})

    def error(labels, p):
        return np.mean((np.isin(labels, ["yes", "z"]) - p) ** 2)

    def blend(target):
        metric = Metric(error, greater_is_better=False, needs="probability")
        stack = quiet_stack(X, target=target, metric=metric, cv=KFold(3), n_jobs=n_jobs)
        stack.add_level([LogisticRegression(), LogisticRegression(C=0.01)])
        return stack.add_level([BestWeights(), Echo()]).run()["bestweights"].oof

    assert_allclose(blend(targets)[:, 1], blend(targets["q"]))
