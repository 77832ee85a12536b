"""Promise 2: the cache is never stale and never lost."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kstack import Average, KstackError, Model
from kstack.engine.cache import Cache
from tests.helpers import (
    BOOSTERS,
    Broken,
    Echo,
    booster,
    numeric,
    quiet_stack,
    raw,
    run_script,
    sources,
)

X, y, X_test = numeric("regression")


def run(members, train=X, test=X_test, **options):
    options = {"target": y, "cache": "cache", "verbose": True, **options}
    return quiet_stack(train, test, **options).add_level(members).run()


def n_fits():
    with Cache(Path("cache")) as cache:
        return len(cache.entries())


def test_a_rerun_fits_nothing_and_gives_the_same_numbers():
    table, labels, test = raw("multiclass")
    members = {name: Model(booster(name), early_stopping=3, refit=True) for name in BOOSTERS}
    first, second = (
        run(members, table, test, target=labels, cv=2).add_level([Average()]).run() for _ in "12"
    )
    assert set(sources(second).values()) == {"cached"}
    for name in (*BOOSTERS, "average"):
        assert_array_equal(second[name].oof, first[name].oof)
        assert_array_equal(second[name].test, first[name].test)


def test_one_entry_for_each_member_seed_and_fold():
    run({"m": Model(booster("lightgbm", "regression"), seeds=2)})
    assert n_fits() == 10
    run({"m": Model(booster("lightgbm", "regression"), seeds=3, refit=True)})
    assert n_fits() == 15 + 3


def test_a_change_flows_up_and_never_down():
    stack = run({"p": Ridge(), "q": Lasso()}).add_level({"top": Ridge()}).run()
    assert sources(stack.add("top", Ridge(2), level=2).run()) == {
        "p": "cached",
        "q": "cached",
        "top": "fitted",
    }
    assert sources(stack.add("q", Lasso(0.5)).run()) == {
        "p": "cached",
        "q": "fitted",
        "top": "fitted",
    }
    assert sources(stack.run(refresh=["p"])) == {"p": "fitted", "q": "cached", "top": "cached"}


def nudged(table):
    return table.assign(b=table["b"].mask(table.index == 5, 9.0))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"members": {"m": Ridge(2)}}, "its parameters"),
        ({"metric": "rmsle"}, "its parameters"),
        ({"train": nudged(X)}, "its data"),
        ({"test": nudged(X_test)}, "its data"),
        ({"train": X.astype("float32")}, "its data"),
        ({"train": X[list("bacd")]}, "its data"),
        ({"target": y + (np.arange(120) == 3)}, "its data"),
        ({"sample_weight": np.arange(120)}, "its data"),
        ({"members": {"m": Model(Ridge(), extra_rows=(X[:3], y[:3]))}}, "its data"),
        ({"cv": KFold(4)}, "its folds"),
        ({"seed": 1}, "its seeds"),
    ],
)
def test_whatever_changes_a_prediction_refits_and_says_why(change, reason, capsys):
    same = {"members": {"m": Ridge()}, "cv": KFold(3)}
    run(**same)
    assert "again" not in capsys.readouterr().out
    assert sources(run(**same | change)) == {"m": "fitted"}
    assert f"Fitting 'm' again: {reason} changed." in capsys.readouterr().out
    assert sources(run(**same)) == {"m": "cached"}


def test_a_library_upgrade_refits_only_its_members(monkeypatch, capsys):
    members = {"m": booster("lightgbm", "regression"), "other": Ridge()}
    run(members)
    monkeypatch.setattr("lightgbm.__version__", "99.0")
    assert sources(run(members)) == {"m": "fitted", "other": "cached"}
    assert "the library version of lightgbm" in capsys.readouterr().out


def test_settings_outside_get_params_count():
    def piped(first=None):
        return {"m": make_pipeline(first or StandardScaler(), Ridge())}

    stacks = [run(piped()), run(piped(StandardScaler().set_output(transform="pandas")))]
    with sklearn.config_context(transform_output="pandas"):
        stacks.append(run(piped()))
    stacks += [run(piped(FrozenEstimator(StandardScaler().fit(X * k)))) for k in (1, 2, 2)]
    assert [sources(stack)["m"] for stack in stacks] == ["fitted"] * 5 + ["cached"]


def test_what_changes_no_prediction_refits_nothing():
    def members(prefix, **options):
        return {
            prefix + name: Model(
                booster(name, "regression", **options.get(name, {})), features=["a", "b"]
            )
            for name in BOOSTERS
        }

    run(members(""), cache="first")
    shutil.move("first", "moved")
    inert = {
        "xgboost": {"n_jobs": 2, "verbosity": 1},
        "lightgbm": {"num_threads": 2, "verbose": -1},
        "catboost": {"thread_count": 2, "verbose": 0},
    }
    table = X.assign(c=0, new="x").set_axis(range(500, 620))
    stack = run(
        members("new ", **inert),
        table,
        X_test.assign(new="x"),
        cache="moved",
        metric="mae",
        n_jobs=2,
    )
    assert set(sources(stack).values()) == {"cached"}


def test_the_same_table_built_another_way_in_another_process_refits_nothing():
    table = pd.DataFrame({"n": np.arange(40) % 7, "t": list("abcd") * 10, "y": np.arange(40) / 4})
    table["day"] = pd.date_range("2020-01-01", periods=40).as_unit("s")
    run({"m": Ridge()}, table.astype({"t": object}), None, target="y")
    table.to_csv("train.csv", index=False)
    done = run_script("""
        import multiprocessing, threading
        import pandas as pd
        from sklearn.linear_model import Ridge
        from kstack import Stack
        table = pd.read_csv("train.csv", parse_dates=["day"])
        stack = Stack(table, target="y", cache="cache", verbose=False).add_level([Ridge()]).run()
        print(stack["ridge"].source, len(multiprocessing.active_children()))
    """)
    assert done.stdout == "cached 0\n", done.stderr


class Locked(Echo):
    lock = threading.Lock()


def test_what_cannot_be_fingerprinted_runs_uncached_with_a_notice(capsys):
    for expected in ("fitted", "cached"):
        stack = run({"locked": Locked(), "plain": Ridge()}, n_jobs=2)
        assert sources(stack) == {"locked": "fitted", "plain": expected}
        assert "'locked' runs uncached" in capsys.readouterr().err
    assert_array_equal(stack["locked"].oof, X["a"])


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_when_one_member_raises_the_others_are_kept(n_jobs):
    stack = quiet_stack(X, target=y, cache="cache", n_jobs=n_jobs)
    stack.add_level({"m1": Ridge(1), "m2": Ridge(2), "m3": Broken(), "m4": Ridge(4)})
    with pytest.raises(KstackError, match=r"'m3' failed on fold \d: ValueError: no good") as caught:
        stack.run()
    assert "Traceback" in caught.value.__notes__[0]
    assert stack["m4"].source == "fitted"
    assert set(sources(stack.remove("m3").run()).values()) == {"cached"}


def test_a_killed_run_loses_only_the_fold_in_flight():
    script = """
        import os, pathlib
        import numpy as np
        from sklearn.linear_model import Ridge
        from kstack import Stack

        class Fatal(Ridge):
            def fit(self, X, y):
                log = pathlib.Path("fits")
                log.write_text(log.read_text() + "x")
                if log.read_text() == "xxxx":
                    os.kill(os.getpid(), 9)
                return super().fit(X, y)

        X = np.random.RandomState(0).randn(50, 2)
        Stack(X, target=X[:, 0], cache="cache", n_jobs=1).add_level([Fatal()]).run()
    """
    Path("fits").touch()
    assert run_script(script).returncode != 0
    assert n_fits() == 3
    assert run_script(script).returncode == 0
    assert Path("fits").read_text() == "x" * 6


def test_two_processes_share_one_cache():
    Path("script.py").write_text(
        "import numpy as np; from sklearn.linear_model import Ridge; from kstack import Stack\n"
        "X = np.random.RandomState(0).randn(30000, 2)\n"
        "stack = Stack(X, target=X[:, 0], cache='cache', n_jobs=1, verbose=False)\n"
        "print(stack.add_level([Ridge(k) for k in range(15)]).run().leaderboard().score.sum())"
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    both = [subprocess.Popen([sys.executable, "script.py"], **options) for _ in "12"]
    first, second = (float(process.communicate()[0]) for process in both)
    assert first == second
    assert n_fits() == 75


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:-8]),
        lambda file: file.write_bytes(file.read_bytes()[:-8] + b"\0" * 8),
        lambda file: file.unlink(),
        lambda file: shutil.copy(max(Path("cache").glob("*.val")), file),
    ],
)
def test_a_damaged_entry_is_fitted_again_with_a_notice(damage, capsys):
    test = pd.concat([X_test] * 200)  # Large enough for diskcache to keep each fit in a file.
    expected = run({"m": Ridge()}, test=test)["m"].test
    damage(min(Path("cache").glob("*.val")))
    assert_array_equal(run({"m": Ridge()}, test=test)["m"].test, expected)
    assert "'m' has 1 damaged fit" in capsys.readouterr().err
    assert sources(run({"m": Ridge()}, test=test)) == {"m": "cached"}


def test_no_cache_means_no_files(tmp_path):
    run({"m": booster("catboost", "regression")}, cache=None, n_jobs=2)
    assert list(tmp_path.iterdir()) == []
