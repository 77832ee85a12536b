"""Functions and generators of a `Fold` as members."""

import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.svm import LinearSVC

import kstack
from kstack import Average, Fold, KstackError, Model
from kstack.members.early_stopping import validation_halves
from tests.helpers import fit_one, numeric, plain_loop, quiet_stack, raw, run_script, sources


def native(fold, depth=2):
    params = {"objective": "binary:logistic", "max_depth": depth, "subsample": 0.7}
    params |= {"seed": fold.seed, "nthread": fold.n_threads}
    booster = xgb.train(params, xgb.DMatrix(fold.X, fold.y), 10)
    return lambda X: booster.predict(xgb.DMatrix(X))


def seen_by(options, X, y, X_test=None, **stack_options):
    """The folds that a function is given."""
    folds = []

    def spy(fold):
        sys.spied.append(fold)
        return lambda X: np.full(X.shape[0], 0.5)

    sys.spied = folds
    try:
        fit_one(Model(spy, **options), X, y, X_test, **stack_options)
    finally:
        del sys.spied
    return folds


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_native_booster_equals_its_loop_over_folds_and_seeds(n_jobs):
    X, y, X_test = numeric()
    got = fit_one(Model(partial(native, depth=3), seeds=2), X, y, X_test, seed=7, n_jobs=n_jobs)
    oof, test = np.zeros(120), np.zeros(30)
    for train, valid in got.folds:
        for seed in (7, 8):
            predict = native(Fold(X=X.iloc[train], y=y[train], seed=seed), depth=3)
            oof[valid] += predict(X.iloc[valid]) / 2
            test += predict(X_test) / 10
    assert_allclose(got.oof, oof, rtol=1e-6)
    assert_allclose(got.test, test, rtol=1e-6)


@pytest.mark.parametrize(
    ("task", "estimator", "kind"),
    [
        ("binary", LogisticRegression(), "probability"),
        ("binary", LinearSVC(), "margin"),
        ("binary", Ridge(), "margin"),
        ("multiclass", LogisticRegression(), "probability"),
        ("regression", Ridge(), "value"),
    ],
)
def test_it_may_return_a_fitted_estimator(task, estimator, kind):
    X, y, X_test = numeric(task)
    got = fit_one(lambda fold: estimator.fit(fold.X, fold.y), X, y, X_test)
    oof, test = plain_loop(estimator, X, y, X_test, got.folds)
    assert got.kind == kind
    assert_allclose(got.oof, oof, atol=1e-6)
    assert_allclose(got.test, test, atol=1e-6)


def test_a_fold_holds_its_training_rows_and_no_other_label():
    X, y, X_test = raw()
    labels, rows = np.array(["spam", "ham"])[y], np.arange(150)
    train, test = X.assign(week=rows % 7, outcome=y), X_test.assign(week=1)
    options = {"groups": rows // 3, "sample_weight": rows + 1.0, "meta": ["week", "outcome"]}
    splits = [(rows[30:], rows[:30])]
    [fold] = seen_by({}, train, labels, test, cv=splits, seed=5, pos_label="ham", **options)
    pd.testing.assert_frame_equal(fold.X, X[30:].reset_index(drop=True))
    assert_array_equal(fold.classes[fold.y], labels[30:])
    assert list(fold.classes) == ["spam", "ham"]
    assert_array_equal(fold.sample_weight, rows[30:] + 1)
    assert_array_equal(fold.groups, rows[30:] // 3)
    assert_array_equal(fold.meta, train[["week", "outcome"]][30:])
    assert_array_equal(fold.X_valid["a"], X["a"][:30])
    assert_array_equal(fold.X_test["a"], X_test["a"])
    assert (fold.index, fold.seed, fold.n_threads) == (0, 5, 1)
    lengths = {len(value) for value in vars(fold).values() if isinstance(value, np.ndarray)}
    assert lengths == {2, 120}


def test_editing_a_folds_tables_harms_no_other_fit():
    def vandal(fold):
        model = Ridge().fit(fold.X, fold.y)
        for table in (fold.X, fold.X_valid, fold.X_test):
            table.iloc[:] = 0
        fold.y[:] = 0
        return model

    X, y, X_test = numeric("regression")
    got = fit_one(vandal, X, y, X_test)
    assert_allclose(got.test, plain_loop(Ridge(), X, y, X_test, got.folds)[1])


def test_split_keeps_groups_whole_and_sets_no_extra_row_aside():
    X, y, _ = numeric()
    extra = numeric(seed=1)[:2]
    fold = seen_by({"extra_rows": extra}, X, y, groups=np.arange(120) // 4)[0]
    train, stop = fold.split(0.25)
    assert len(stop.y) == 24
    assert len(train.y) == len(fold.y) - 24
    assert not set(train.groups) & set(stop.groups)
    assert stop.X["a"].isin(X["a"]).all()
    assert_array_equal(stop.y, pd.Series(y, X["a"])[stop.X["a"]])


def test_split_sets_the_latest_rows_aside_under_forward_folds():
    X, y, _ = numeric()
    X = X.assign(t=np.random.RandomState(0).permutation(120))
    train, stop = seen_by({}, X, y, time="t")[-1].split(0.2)
    assert len(stop.y) == 20
    assert train.X["t"].max() < stop.X["t"].min()


def test_a_class_that_a_fold_lacks_gets_no_probability():
    def frequencies(fold, width):
        shares = np.bincount(fold.y, minlength=3) / len(fold.y)
        return lambda X: np.tile(shares if width == 3 else shares[shares > 0], (len(X), 1))

    X, y, _ = numeric("multiclass")
    splits = [(np.flatnonzero(y != 1), np.flatnonzero(y == 1))]
    for function in (partial(frequencies, width=2), partial(frequencies, width=3)):
        got = fit_one(function, X, y, cv=splits).oof[y == 1][0]
        assert_allclose(got, np.bincount(y[y != 1]) / np.sum(y != 1))


def first_column(fold):
    return lambda X: X["a"].to_numpy()


@pytest.mark.parametrize("kind", ["margin", "rank"])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_kind_says_what_the_numbers_are(task, kind):
    X, y, _ = numeric(task)
    got = fit_one(Model(first_column, kind=kind), X, y, metric="spearman", task=task)
    assert got.kind == kind
    assert_allclose(got.oof, X["a"])


def test_labels_are_class_codes():
    X, y, _ = numeric("multiclass")
    function = lambda fold: lambda X: np.digitize(X["a"], [-0.6, 0.6]) * 1.0  # noqa: E731
    got = fit_one(Model(function, kind="label"), X, np.array(list("xyz"))[y], metric="accuracy")
    assert got.score == pytest.approx(np.mean(np.digitize(X["a"], [-0.6, 0.6]) == y))


def centre(fold):
    return lambda X, meta: X["base"] - X["base"].groupby(meta["day"]).transform("mean")


def test_post_processing_by_a_meta_column_also_serves_new_rows():
    X, y, X_test = numeric("regression")
    train = X.assign(day=np.arange(120) // 6, hidden=y)
    test = X_test.assign(day=np.arange(30) // 6)
    stack = quiet_stack(train, test, target=y, groups="day", meta=["day", "hidden"])
    stack.add_level({"base": Ridge()}).add_level([centre]).run(keep_models=True)
    for got, base, day in (
        (stack["centre"].oof, stack["base"].oof, train["day"]),
        (stack["centre"].test, stack["base"].test, test["day"]),
    ):
        assert_allclose(got, base - pd.Series(base).groupby(day).transform("mean"))
    stack.save("stack.kstack")
    test.to_csv("new.csv", index=False)
    assert_allclose(kstack.load("stack.kstack").predict("new.csv"), stack.final.test)


def test_a_meta_column_that_test_lacks_is_never_shown_to_a_predictor():
    X, y, X_test = numeric("regression")
    with pytest.raises(KstackError, match="reads the meta column 'hidden', which the test rows"):
        fit_one(
            lambda fold: lambda X, meta: meta["hidden"],
            X.assign(hidden=y),
            y,
            X_test,
            meta="hidden",
        )


def test_it_is_cached_by_its_code_its_arguments_its_meta_and_its_seed():
    X, y, X_test = numeric()

    def source(function, week=0, **options):
        return fit_one(function, X.assign(w=week), y, X_test, meta="w", cache="c", **options).source

    assert [source(native), source(native)] == ["fitted", "cached"]
    assert source(partial(native, depth=4)) == source(native, week=1) == "fitted"
    folds = list(fit_one(native, X, y).folds)
    assert source(native, cv=folds) == "cached"
    assert source(native, cv=folds, seed=1) == source(native, cv=folds[::-1]) == "fitted"


def test_it_is_tuned_by_its_keywords_and_exported_with_them():
    def ridge(fold, alpha=1e4):
        return Ridge(alpha).fit(fold.X, fold.y)

    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level([ridge])
    with pytest.raises(KstackError, match=r"a function\. Pass space=.*Its parameters are alpha"):
        stack.tune("ridge")
    space = lambda trial: {"alpha": trial.suggest_float("alpha", 0.1, 1e4, log=True)}  # noqa: E731
    study = stack.tune("ridge", n_trials=6, space=space)
    alpha = study.best_params["alpha"]
    assert study.trials[0].params == {"alpha": 1e4} != {"alpha": alpha}
    assert_allclose(stack.run().final.oof, plain_loop(Ridge(alpha), X, y, X_test, stack.folds)[0])
    [path] = stack.export("team")
    assert f'"class": "ridge", "parameters": {{"alpha": {alpha}'.encode() in path.read_bytes()


SCRIPT = """
    import kstack, numpy as np
    from sklearn.linear_model import Ridge

    def mine(fold):
        model = Ridge().fit(fold.X, fold.y)
        return lambda X: model.predict(X) + {bug}

    if __name__ == "__main__":
        X = np.random.RandomState(0).randn(50, 2)
        stack = kstack.Stack(X, X, target=X.sum(axis=1), n_jobs=2).add_level([mine])
        stack.run(keep_models=True).save("stack.kstack")
        np.save("test.npy", np.column_stack([X, stack.final.test]))
"""


def test_a_scripts_function_is_fitted_in_workers_and_loads_without_the_script():
    assert run_script(SCRIPT.format(bug="fold.index")).returncode == 0
    Path("script.py").unlink()
    saved = np.load("test.npy")
    assert_allclose(kstack.load("stack.kstack").predict(saved[:, :2]), saved[:, 2])
    assert b"kstack.members" not in Path("stack.kstack").read_bytes()


def test_an_error_in_a_worker_shows_the_users_own_line():
    error = run_script(SCRIPT.format(bug="oops")).stderr.partition("Member 'mine' failed")[2]
    first, place, line = error.splitlines()[:3]
    assert first.endswith("NameError: name 'oops' is not defined")
    assert place.endswith('script.py", line 7, in <lambda>')
    assert line.strip() == "return lambda X: model.predict(X) + oops"


def test_a_time_limit_stops_a_function():
    def endless(fold):
        threading.Event().wait(600)

    X, y, _ = numeric()
    stack = quiet_stack(X, target=y).add_level([native, endless]).add_level([Average()])
    assert stack.run(time_limit=8).results.skipped == ["endless"]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda: None, {}, "takes one Fold"),
        (lambda X, y: None, {}, "takes one Fold"),
        (lambda fold: None, {}, "gave NoneType, and must return"),
        (lambda fold: np.zeros(24), {}, "gave ndarray"),
        (lambda fold: lambda X: 0.5, {}, "not an array"),
        (lambda fold: lambda X: np.zeros(3), {}, "3 predictions for 24 rows"),
        (lambda fold: lambda X, meta: X["a"], {}, "Pass meta="),
        (lambda fold: xgb.train({}, xgb.DMatrix(fold.X, fold.y), 1), {}, "that converts it"),
        (first_column, {}, "kind='margin'"),
        (first_column, {"kind": "value"}, "does not suit a binary"),
        (first_column, {"kind": "logit"}, "no kind='logit'"),
        (first_column, {"early_stopping": 5}, "needs a function that yields"),
        (first_column, {"refit": 1.5}, "multiplies the rounds"),
        (lambda fold: descent(fold), {}, "returns a generator"),
        (Ridge(), {"kind": "margin"}, "kind= is for a function"),
    ],
)
def test_a_mistake_is_named(function, options, message):
    X, y, _ = numeric()
    with pytest.raises(KstackError, match=message):
        fit_one(Model(function, **options), X, y)


SHARED = SGDClassifier("log_loss", random_state=0)


def warm(fold):
    return SHARED.partial_fit(fold.X, fold.y, [0, 1])


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_model_in_a_global_or_a_closure_starts_afresh_in_each_fold(n_jobs):
    X, y, X_test = numeric()
    local = clone(SHARED)
    members = {"global": warm, "closure": lambda fold: local.partial_fit(fold.X, fold.y, [0, 1])}
    stack = quiet_stack(X, X_test, target=y, n_jobs=n_jobs).add_level(members).run(keep_models=True)
    for name in members:
        for train, valid in stack.folds:
            fresh = clone(SHARED).partial_fit(X.iloc[train], y[train], [0, 1])
            assert_allclose(stack[name].oof[valid], fresh.predict_proba(X.iloc[valid])[:, 1])
        assert_allclose(stack.predict_proba(X_test, model=name)[:, 1], stack[name].test)
    assert not hasattr(SHARED, "coef_")


def test_under_rmsle_a_function_works_in_the_targets_units_unless_it_asks_for_logs():
    def discount(fold):
        return lambda X: 0.9 * X["base"]

    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, metric="rmsle").add_level({"base": Ridge()})
    stack.add_level({"plain": discount, "logs": Model(discount, log_target=True)}).run()
    assert_allclose(stack["plain"].oof, 0.9 * stack["base"].oof)
    assert_allclose(stack["logs"].oof, (1 + stack["base"].oof) ** 0.9 - 1)


def test_a_frame_is_put_in_order_by_its_index_and_its_columns():
    def shuffling(fold):
        model = LogisticRegression().fit(fold.X, fold.y)

        def predict(X):
            X = X.sort_values("a")
            return pd.DataFrame(model.predict_proba(X), X.index, fold.classes).iloc[:, [2, 0, 1]]

        return predict

    X, y, X_test = numeric("multiclass")
    got = fit_one(shuffling, X, np.array(list("xyz"))[y], X_test)
    assert_allclose(got.test, plain_loop(LogisticRegression(), X, y, X_test, got.folds)[1])


def test_a_callable_object_is_tuned_by_its_attributes_and_a_wrong_name_is_explained():
    @dataclass
    class Trainer:
        alpha: float = 1e4

        def __call__(self, fold):
            return Ridge(self.alpha).fit(fold.X, fold.y)

    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level({"m": Trainer()})
    stack.tune("m", n_trials=2, space=lambda trial: {"alpha": trial.suggest_float("alpha", 0, 1)})
    assert stack.members["m"].estimator.alpha < 1
    with pytest.raises(KstackError, match=r"'alfa'\. Its parameters are: alpha"):
        stack.tune("m", n_trials=2, space=lambda trial: {"alfa": trial.suggest_float("alfa", 0, 1)})


# Generators.


def descent(fold, n_epochs=60):
    """Logistic regression by gradient descent, which overfits its many noise columns."""
    X, coef = fold.X.to_numpy(), np.zeros(fold.X.shape[1])
    for _ in range(n_epochs):
        coef[:] -= X.T @ (1 / (1 + np.exp(-X @ coef)) - fold.y) / len(X)
        yield lambda rows: 1 / (1 + np.exp(-rows.to_numpy() @ coef))


def noisy():
    X, y, X_test = numeric()
    noise = pd.DataFrame(np.random.RandomState(0).randn(150, 25)).add_prefix("n")
    return X.join(noise[:120]), y, X_test.join(noise[120:].reset_index(drop=True))


def by_epoch(X, y, train, table, **options):
    return np.array([one(table) for one in descent(Fold(X=X.iloc[train], y=y[train]), **options)])


def stopped_at(losses, patience):
    """The best epoch and the last, counted from 0."""
    best = 0
    for epoch, loss in enumerate(losses):
        best = epoch if loss < losses[best] else best
        if epoch - best >= patience:
            break
    return best, epoch


@pytest.mark.parametrize(("patience", "metric"), [(3, "logloss"), (None, "logloss"), (3, "f1")])
def test_each_half_gets_the_others_epoch_and_test_rows_get_the_best(patience, metric):
    X, y, X_test = noisy()
    stack = quiet_stack(X, X_test, target=y, metric=metric)
    got = stack.add_level({"m": Model(descent, early_stopping=patience)}).run(keep_models=True)["m"]
    oof, tests, epochs = np.zeros(120), [], []
    for train, valid in got.folds:
        predicted, halves = by_epoch(X, y, train, X), validation_halves(valid, None)
        losses = np.array([[log_loss(y[rows], p[rows]) for p in predicted] for rows in halves])
        best, last = zip(*(stopped_at(one, patience or 99) for one in losses), strict=True)
        for rows, epoch in zip(halves, best[::-1], strict=True):
            oof[rows] = predicted[epoch, rows]
        epochs.append(losses.sum(axis=0)[: max(last) + 1].argmin())
        tests.append(by_epoch(X, y, train, X_test)[epochs[-1]])
    assert 0 < np.median(epochs) < 50
    assert_allclose(got.oof, oof)
    assert_allclose(got.test, np.mean(tests, axis=0))
    assert_allclose(stack.predict_proba(X_test)[:, 1], got.test)


def counting(fold):
    """Predicts the number of its epoch."""
    state = {"epoch": 0}
    while True:
        state["epoch"] += 1
        yield lambda X: np.full(len(X), float(state["epoch"]))


@pytest.mark.parametrize(("refit", "epoch"), [(False, 8), (True, 8), (1.25, 10)])
def test_an_endless_generator_is_stopped_and_refitted_for_its_best_epochs(refit, epoch):
    X, _, X_test = numeric()
    y = 8 + np.linspace(-0.1, 0.1, 120)
    got = fit_one(Model(counting, early_stopping=2, refit=refit), X, y, X_test)
    assert set(got.oof) == {8}
    assert set(got.test) == {epoch}


def test_a_lambda_may_return_a_generator_if_it_has_a_patience():
    X, y, _ = noisy()
    wrapped = fit_one(Model(lambda fold: descent(fold, 20), early_stopping=3), X, y)
    assert_allclose(
        wrapped.oof, fit_one(Model(partial(descent, n_epochs=20), early_stopping=3), X, y).oof
    )


class State:
    epoch = 0


def test_a_predictor_that_cannot_be_copied_is_refused_and_not_taken_at_its_last_epoch():
    def through_class(fold):
        for State.epoch in range(20):
            yield lambda X: np.full(len(X), float(State.epoch))

    def with_lock(fold):
        lock = threading.Lock()
        yield lambda X: np.zeros(len(X)) + lock.locked()

    X, y, _ = numeric("regression")
    for function, message in (
        (through_class, "cannot be restored"),
        (with_lock, "cannot be copied"),
    ):
        with pytest.raises(KstackError, match=message):
            fit_one(function, X, y)


def test_functions_and_estimators_share_a_stack():
    X, y, X_test = noisy()
    stack = quiet_stack(X, X_test, target=y, cache="c", n_jobs=2)
    stack.add_level([native, descent, LogisticRegression()]).add_level([LinearRegression()]).run()
    assert list(stack) == ["native", "descent", "logisticregression", "linearregression"]
    assert set(sources(stack.run()).values()) == {"cached"}
