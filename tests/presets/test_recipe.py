import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import TimeSeriesSplit

from kstack import Average, BestWeights, Linear, presets
from kstack.engine.fingerprint import fingerprint
from tests.helpers import numeric, quiet_stack, raw


def run_recipe(X, y, X_test=None, mode=None, **options):
    """The whole recipe, with few enough rounds and folds to be quick."""
    stack = quiet_stack(X, X_test, target=y, **{"cv": 2, **options})
    members = presets.base_level(stack)
    for member in members.values():
        last = getattr(member.estimator[-1], "regressor", member.estimator[-1])
        if member.early_stopping:
            last.set_params(n_estimators=12, learning_rate=0.3)
        elif hasattr(last, "network"):
            last.network.set_params(max_iter=10)
    stack.add_level({name: replace(member, seeds=1) for name, member in members.items()})
    stack.add_level(presets.top_level(stack)).run(mode)
    assert X_test is None or all(np.isfinite(stack[name].test).all() for name in stack)
    return stack


def chosen(stack):
    return stack[presets.choose(stack)]


@pytest.mark.parametrize(
    ("task", "metric", "low", "high"),
    [
        ("binary", "accuracy", 0.7, 1),
        ("multiclass", "map@3", 0.7, 1),
        ("multiclass", "qwk", 0.5, 1),
        ("regression", "rmsle", 0, 0.45),
        ("regression", "mae", 0, 4.5),
    ],
)
def test_it_learns_from_a_raw_table_under_each_kind_of_metric(task, metric, low, high):
    X, y, X_test = raw(task)
    X, X_test = (t.assign(vast=1e300 * t["b"]).rename(columns={"b": 7}) for t in (X, X_test))
    stack = run_recipe(X, y, X_test, metric=metric)
    assert len(list(stack)) == 14
    assert low < chosen(stack).score < high


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        lambda X: sparse.csr_matrix(X.mask(X > 2, np.nan).mask(X < -2, -np.inf)),
        lambda X: sparse.csr_matrix((X * 3).astype(int)),
    ],
    ids=["array", "sparse with missing values", "sparse counts"],
)
def test_it_takes_matrices_and_keeps_sparse_ones_sparse(form):
    X, y, X_test = numeric()
    stack = run_recipe(form(X), y, form(X_test))
    assert chosen(stack).score > 0.75
    for member in presets.base_level(stack).values():
        made = member.estimator[:-1].fit_transform(form(X), y)
        assert sparse.issparse(made) == sparse.issparse(form(X))


@pytest.mark.parametrize(
    "options",
    [
        {"groups": np.arange(150) // 5},
        {"cv": TimeSeriesSplit(2)},
        {"sample_weight": np.arange(150) % 3},
        {"mode": "blending"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_runs_under_each_validation_scheme(options):
    assert chosen(run_recipe(*raw(), **options)).score > 0.7


def test_it_takes_several_targets():
    X, y, X_test = numeric("regression")
    stack = run_recipe(X.assign(u=y, v=-y), ["u", "v"], X_test, metric="r2")
    assert np.corrcoef(chosen(stack).test.T)[0, 1] < -0.8


@pytest.mark.parametrize("others", [["a"], ["a", "b"]], ids=["binary", "multiclass"])
def test_thirty_rows_with_a_class_of_one(others):
    X, _, X_test = raw(n=30)
    y = np.array(["lone", *np.resize(others, 29)])
    test = chosen(run_recipe(X, y, X_test, metric="logloss")).test
    assert (test if test.ndim == 1 else test[:, -1]).mean() < 0.25


@pytest.mark.parametrize("column", [["x", "y"] * 30, [0.5, 1.5] * 30], ids=["text", "number"])
def test_a_single_column_is_enough(column):
    X = pd.DataFrame({"only": column})
    assert chosen(run_recipe(X, np.arange(60) % 2, X)).score == 1


def test_a_rows_label_does_not_reach_its_own_prediction():
    X, y, _ = raw("regression")
    X["shop"] = (np.arange(150) * 7 % 20).astype(str)
    cv, changed = np.arange(150) % 2, np.append(y[0] * 1.5, y[1:])
    before, after = (run_recipe(X, target, cv=cv) for target in (y, changed))
    for name in presets.base_level(before):
        assert before[name].oof[0] == after[name].oof[0]
        assert (before[name].oof != after[name].oof).any()


def test_ids_and_constants_are_left_out_with_a_notice(capsys):
    X, y, _ = numeric()
    rows = np.arange(len(X))
    X = X.assign(
        serial=rows[::-1] + 500,
        name=[f"n{k}" for k in rows],
        one=1,
        seat=[f"{'ABC'[k % 3]}/{k}" for k in rows],
        price=rows**2,
    )
    for member in presets.base_level(quiet_stack(X, target=y)).values():
        assert member.features == [*"abcd", "seat", "price"]
    notices = capsys.readouterr().err
    assert "serial, name: different in most rows" in notices
    assert "one: constant" in notices


def test_members_are_library_code_and_a_limit_changes_only_their_seeds():
    X, y, _ = raw()
    stack = quiet_stack(X, target=y)
    plain, timed = presets.base_level(stack), presets.base_level(stack, time_limit=30)
    assert timed["lightgbm"].seeds > plain["lightgbm"].seeds
    for name, member in plain.items():
        copy = pickle.loads(pickle.dumps(replace(timed[name], seeds=member.seeds)))
        assert fingerprint(copy) == fingerprint(member)
        assert not fingerprint(member).code


def test_a_large_table_gets_a_quick_booster_right_after_the_forest():
    X = np.random.RandomState(0).randn(30_000, 100).astype(np.float32)
    stack = quiet_stack(X, target=X[:, 0] * X[:, 1] + X[:, 2] > 0, cv=2)
    members = presets.base_level(stack, time_limit=30)
    assert list(members)[:3] == ["forest", "lightgbm_quick", "lightgbm"]
    assert stack.add_level([members["lightgbm_quick"]]).run().final.score > 0.8


def test_steps_keep_their_documented_names():
    X, y, _ = raw()
    members = presets.base_level(quiet_stack(X, target=y))
    names = ["tidy", "ratios", "targetmeans", "scaled", "emphasised", "annealedclassifier"]
    assert list(members["network"].estimator.named_steps) == names


def test_importing_the_transformers_does_not_import_the_engine():
    code = "import sys, kstack.presets.transformers; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"kstack.stack", "kstack.engine"} & set(modules)


def blends(noises, n=2000):
    rng = np.random.RandomState(0)
    y = rng.randn(n)
    stack = quiet_stack(np.zeros((n, 1)), target=y)
    for k, noise in enumerate(noises):
        stack.add_predictions(y + noise * rng.randn(n), name=f"m{k}", cv=stack.folds)
    return stack


def test_choose_keeps_the_mean_unless_it_is_clearly_beaten():
    def run(noises):
        return blends(noises).add_level({"mean": Average(), "weights": BestWeights()}).run()

    close, clear = run([0.5, 0.53]), run([0.5, 1.0])
    assert (close.final.name, presets.choose(close)) == ("weights", "mean")
    assert presets.choose(clear) == "weights"


def test_choose_leaves_a_top_level_of_the_users_own_to_its_score():
    stack = blends([0.5, 1.0]).add_level({"plain": Average(), "mine": Linear()}).run()
    assert presets.choose(stack) == "mine"
