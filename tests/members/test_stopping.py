"""A row's label never reaches that row's own base-level prediction."""

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, LeaveOneGroupOut, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from xgboost.callback import EarlyStopping

from kstack import KstackError, Model
from kstack.members.early_stopping import Stopper, stopping_split
from tests.helpers import BOOSTERS, booster, fit_one, numeric, raw

FAST = {"learning_rate": 0.4, "random_state": 0}
SILENT = {
    "xgboost": {},
    "lightgbm": {"verbose": -1},
    "catboost": {"verbose": 0, "allow_writing_files": False},
}


def encoded(last):
    encoder = TargetEncoder(target_type="continuous")
    columns = make_column_transformer((encoder, ["city"]), ("passthrough", ["a", "b"]))
    return make_pipeline(columns, StandardScaler(), last)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("library", [*BOOSTERS, "linear"])
def test_changing_a_label_leaves_that_rows_prediction(library, piped):
    X, y, _ = raw("regression", n=80)
    last = Ridge() if library == "linear" else booster(library, "regression", 40, **FAST)
    model = Model(
        encoded(last) if piped else last, early_stopping=None if library == "linear" else 4
    )
    before = fit_one(model, X, y, cv=KFold(2)).oof
    for row in (0, 1, 2, 41):
        changed = y.copy()
        changed[row] += 300 * (-1) ** row
        after = fit_one(model, X, changed, cv=KFold(2)).oof
        assert after[row] == before[row]
        assert not np.allclose(after, before)


def test_changing_a_groups_labels_leaves_that_groups_predictions():
    X, y, _ = numeric("regression")
    groups = np.arange(120) // 10
    model = Model(booster("lightgbm", "regression", 60, **FAST), early_stopping=4)
    for cv in (2, LeaveOneGroupOut()):
        before = fit_one(model, X, y, cv=cv, groups=groups).oof
        for group in range(4):
            after = fit_one(model, X, np.where(groups == group, -y, y), cv=cv, groups=groups).oof
            assert_array_equal(after[groups == group], before[groups == group])


def best_round(losses, patience):
    best = 0
    for now, loss in enumerate(losses):
        if now - best > patience:
            break
        best = now if loss < losses[best] else best
    return best


@pytest.mark.parametrize("library", BOOSTERS)
def test_each_half_is_predicted_at_the_round_that_the_other_picked(library):
    X, y, X_test = numeric("regression", n=200)
    train, valid, patience = np.arange(1, 200, 2), np.arange(0, 200, 2), 3
    model = make_pipeline(StandardScaler(), booster(library, "regression", 30, **FAST))
    result = fit_one(
        Model(model, early_stopping=patience, refit=True), X, y, X_test, cv=[(train, valid)]
    )
    bagged = fit_one(Model(model, early_stopping=patience), X, y, X_test, cv=[(train, valid)])

    def shorter(rounds, rows=train):
        last = booster(library, "regression", rounds, **FAST, **SILENT[library])
        return make_pipeline(StandardScaler(), last).fit(X.iloc[rows], y[rows])

    models = [shorter(rounds) for rounds in range(1, 31)]
    predicted = np.array([fitted.predict(X) for fitted in models])
    halves = stopping_split(train, valid, None, forward=False, cross=True).eval_sets
    power = 1 if library == "lightgbm" else 0.5  # The others follow the root of the squared error.
    curves = [((predicted - y)[:, half] ** 2).mean(axis=1) ** power for half in halves]
    picks = [best_round(curve, patience) for curve in curves]
    assert picks[0] != picks[1]
    for half, pick in zip(halves, picks[::-1], strict=True):
        assert_allclose(result.oof[half], predicted[pick, half], rtol=1e-5)
    overall = sum(curves)[: max(picks) + patience + 1].argmin()
    assert_allclose(bagged.test, models[overall].predict(X_test), rtol=1e-5)
    assert_allclose(result.test, shorter(overall + 1, np.arange(200)).predict(X_test), rtol=1e-5)


@pytest.mark.parametrize("library", BOOSTERS)
def test_a_boosters_own_patience_means_the_same(library):
    X, y, _ = numeric()
    native = fit_one(booster(library, rounds=60, early_stopping_rounds=3, **FAST), X, y).oof
    plain = booster(library, rounds=60, **FAST)
    assert_array_equal(native, fit_one(Model(plain, early_stopping=3), X, y).oof)
    assert not np.allclose(native, fit_one(plain, X, y).oof)


@pytest.mark.parametrize(
    ("library", "metric"),
    [
        ("xgboost", {"eval_metric": "auc"}),
        ("lightgbm", {"metric": "auc"}),
        ("catboost", {"eval_metric": "AUC"}),
    ],
)
def test_a_metric_to_maximise_is_maximised(library, metric):
    X = np.random.RandomState(0).randn(1500, 8)
    model = booster(library, rounds=60, **FAST, **metric)
    assert fit_one(Model(model, early_stopping=10), X, X.sum(axis=1) > 0, cv=2).score > 0.93


@pytest.mark.parametrize("library", BOOSTERS)
def test_forward_splits_stop_on_the_tail_of_the_training_part(library):
    X, y, X_test = numeric("regression")
    model = Model(booster(library, "regression", 40), early_stopping=3)
    future = np.where(np.arange(120) >= 80, -y, y)
    before, after = (fit_one(model, X, t, X_test, cv=TimeSeriesSplit(2)) for t in (y, future))
    assert_array_equal(after.oof, before.oof)
    split = stopping_split(np.arange(80), np.arange(80, 120), None, forward=True, cross=True)
    assert (list(split.train), list(split.eval_sets[0])) == (list(range(72)), list(range(72, 80)))


def stopped_on(library, X, y, train, valid, **params):
    """The number of rounds that the library's own early stopping picks."""
    model = booster(library, early_stopping_rounds=4, **params, **SILENT[library])
    model.fit(X.iloc[train], y[train], eval_set=[(X.iloc[valid], y[valid])])
    if library == "xgboost":
        return model.best_iteration + 1
    return model.best_iteration_ if library == "lightgbm" else model.tree_count_


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", BOOSTERS)
def test_a_forward_fold_is_fitted_again_on_its_whole_training_part(library):
    X, y, _ = numeric("regression", n=300)
    rows, params = np.arange(300), {"task": "regression", **FAST}
    model = Model(booster(library, rounds=40, **params), early_stopping=4)
    result = fit_one(model, X, y, cv=[(rows[:200], rows[200:])])
    rounds = stopped_on(library, X, y, rows[:180], rows[180:200], rounds=40, **params)
    expected = booster(library, rounds=rounds, **params, **SILENT[library]).fit(X[:200], y[:200])
    assert_allclose(result.oof[200:], expected.predict(X[200:]), rtol=1e-5)


def test_rows_of_one_time_are_set_aside_together():
    rows, times = np.arange(100), np.arange(100)[::-1] // 8
    split = stopping_split(rows, rows[:0], None, forward=True, cross=True, times=times)
    assert list(split.eval_sets[0]) == list(range(12))


@pytest.mark.filterwarnings("ignore")
def test_a_tail_with_one_class_is_lengthened_until_it_has_two():
    X, y, _ = numeric(n=300, seed=2)
    y[180:200], rows, params = 0, np.arange(300), {"metric": "auc", **FAST}
    model = Model(booster("lightgbm", rounds=40, **params), early_stopping=4)
    result = fit_one(model, X, y, cv=[(rows[:200], rows[200:])])
    rounds = stopped_on("lightgbm", X, y, rows[:140], rows[140:200], rounds=40, **params)
    expected = booster("lightgbm", rounds=rounds, **params).fit(X[:200], y[:200])
    assert rounds > 1
    assert_allclose(result.oof[200:], expected.predict_proba(X[200:])[:, 1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "metric"),
    [
        ("xgboost", {"eval_metric": "auc"}),
        ("lightgbm", {"metric": "auc"}),
        ("catboost", {"eval_metric": "AUC"}),
    ],
)
def test_a_half_with_one_class_picks_no_round(library, metric):
    X, y, _ = numeric(n=600)
    train, valid, params = np.arange(200, 600), np.arange(200), {**FAST, **metric}
    single_class, both_classes = stopping_split(
        train, valid, None, forward=False, cross=True
    ).eval_sets
    y[single_class] = 0
    model = Model(booster(library, rounds=40, **params), early_stopping=4)
    result = fit_one(model, X, y, X, cv=[(train, valid)])

    def picked_by(learned, eval_rows):
        rounds = stopped_on(library, X, y, learned, eval_rows, rounds=40, **params)
        short = booster(library, rounds=rounds, **params, **SILENT[library])
        return short.fit(X.iloc[train], y[train]).predict_proba(X)[:, 1]

    assert_allclose(result.test, picked_by(train, both_classes), rtol=1e-5)
    assert_allclose(result.oof[single_class], result.test[single_class], rtol=1e-6)
    aside = np.sort(train[np.random.RandomState(0).permutation(400) < 120])
    expected = picked_by(np.setdiff1d(train, aside), aside)
    assert_allclose(result.oof[both_classes], expected[both_classes], rtol=1e-5)

    y[single_class[0]] = 1  # That half now picks a round, but not for its own rows.
    assert_array_equal(
        fit_one(model, X, y, cv=[(train, valid)]).oof[single_class], result.oof[single_class]
    )


losses = st.lists(st.integers(0, 9), min_size=25, max_size=25)


@given(first=losses, second=losses, patience=st.integers(1, 5))
def test_a_halfs_pick_depends_on_its_own_losses_alone(first, second, patience):
    stopper = Stopper(patience, [1, 1])
    any(stopper.done(pair) for pair in zip(first, second, strict=True))
    assert stopper.best == [best_round(first, patience) + 1, best_round(second, patience) + 1]


def test_dart_cannot_be_stopped_early():
    X, y, _ = numeric()
    with pytest.raises(KstackError, match="fixed number of rounds"):
        fit_one(Model(booster("lightgbm", boosting_type="dart"), early_stopping=5), X, y)


def test_a_librarys_own_stopping_callback_is_cross_fitted_too():
    X, y, _ = numeric()
    callbacks = {"callbacks": [lightgbm.early_stopping(3)]}
    for library, native in {
        "lightgbm": Model(booster("lightgbm", rounds=60, **FAST), fit_params=callbacks),
        "xgboost": booster("xgboost", rounds=60, callbacks=[EarlyStopping(rounds=3)], **FAST),
    }.items():
        plain = Model(booster(library, rounds=60, **FAST), early_stopping=3)
        assert_array_equal(fit_one(native, X, y).oof, fit_one(plain, X, y).oof)


def test_a_function_as_the_boosters_metric_decides_the_round():
    X, y, _ = numeric(n=300)

    def auc(truth, y_pred):
        return "own", roc_auc_score(truth, y_pred), True

    def with_lightgbm(metric):
        return Model(
            booster("lightgbm", rounds=60), early_stopping=5, fit_params={"eval_metric": metric}
        )

    def with_xgboost(metric):
        return Model(booster("xgboost", rounds=60, eval_metric=metric), early_stopping=5)

    for make, metric in ((with_lightgbm, auc), (with_xgboost, roc_auc_score)):
        assert_array_equal(
            fit_one(make(metric), X, y, cv=2).oof, fit_one(make("auc"), X, y, cv=2).oof
        )
