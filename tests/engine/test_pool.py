import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import get_ident

import lightgbm
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC
from threadpoolctl import threadpool_info

from kstack import KstackError, Model, StackingRegressor
from tests.helpers import BOOSTERS, Echo, booster, fit_one, numeric, quiet_stack, raw, run_script


@pytest.mark.parametrize("more", [{}, {"svm": SVC()}], ids=["threads", "processes"])
def test_a_parallel_run_is_silent_and_gives_the_serial_numbers(more, capfd, tmp_path):
    X, y, X_test = raw()
    booster("lightgbm", n_jobs=2, verbose=-1).fit(X[["a"]], y)  # OpenMP is now live in the parent.
    members = {b: Model(booster(b, rounds=40), early_stopping=5, seeds=2) for b in BOOSTERS} | more
    filters = list(warnings.filters)
    serial, parallel = (
        quiet_stack(X, X_test, target=y, n_jobs=n_jobs).add_level(members).run()
        for n_jobs in (1, 2)
    )
    for name in members:
        assert_allclose(parallel[name].oof, serial[name].oof)
        assert_allclose(parallel[name].test, serial[name].test)
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []
    assert warnings.filters == filters


@pytest.fixture
def lightgbm_counts(monkeypatch):
    """For each of LightGBM's fits and predictions, the thread counts in use when it began."""
    running, seen = {}, []

    def observed(function, threads_of):
        def call(*args, **options):
            running[get_ident()] = threads_of(options)
            seen.append(set(running.copy().values()))
            try:
                return function(*args, **options)
            finally:
                del running[get_ident()]

        return call

    # Below the estimator's class, since a patch on that would count as the user's own code.
    train = observed(lightgbm.sklearn.train, lambda options: options["params"]["num_threads"])
    predict = observed(lightgbm.Booster.predict, lambda options: options["num_threads"])
    monkeypatch.setattr(lightgbm.sklearn, "train", train)
    monkeypatch.setattr(lightgbm.Booster, "predict", predict)
    return seen


def test_lightgbm_never_has_two_thread_counts_in_one_process(lightgbm_counts):
    X, y, _ = numeric("regression", 1000)
    members = {f"m{n}": booster("lightgbm", "regression", n) for n in (2, 9, 40)}
    members["goss"] = booster("lightgbm", "regression", 5, data_sample_strategy="goss")
    members["alias"] = booster("lightgbm", "regression", 5, num_threads=7)

    def run(members, n_jobs):
        stack = quiet_stack(X, target=y, cv=2, n_jobs=n_jobs).add_level(members)
        return stack.run(keep_models=True).predict(X)

    run(members, 4)
    with ThreadPoolExecutor() as executor:
        list(executor.map(run, [{"m": members["m40"]}] * 2, (2, 4)))
    assert {len(counts) for counts in lightgbm_counts} == {1}
    assert {1, 2} <= set.union(*lightgbm_counts) <= {1, 2, 3, 4}


def test_nor_has_it_under_scikit_learns_interface(lightgbm_counts):
    X, y, _ = numeric("regression", 1000)
    members = [(f"m{n}", booster("lightgbm", "regression", n_jobs=n)) for n in (1, 2)]
    StackingRegressor(members, cv=2, n_jobs=2).fit(X, y)
    assert set(map(frozenset, lightgbm_counts)) == {frozenset({1}), frozenset({2})}


class Meeting(Echo):
    """Waits for a fit in another process, and reports the threads that it may use."""

    def __init__(self, folder):
        self.folder = folder

    def fit(self, X, y):
        Path(self.folder, str(os.getpid())).touch()
        deadline = time.monotonic() + 60
        while len(list(self.folder.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert sklearn.get_config()["assume_finite"]

    def predict(self, X):
        return np.full(len(X), max(pool["num_threads"] for pool in threadpool_info()))


def test_folds_run_side_by_side_on_one_core_each_with_the_callers_config(tmp_path):
    X, y, _ = numeric("regression")
    with sklearn.config_context(assume_finite=True):
        assert_array_equal(fit_one(Meeting(tmp_path), X, y, cv=2, n_jobs=2).oof, 1)
    assert len({file.name for file in tmp_path.iterdir()} - {str(os.getpid())}) == 2


class Crash(Echo):
    def fit(self, X, y):
        os._exit(1)


def test_a_dead_worker_is_explained_and_the_next_run_works():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, n_jobs=2).add_level([Crash(), Echo(), Ridge()])
    with pytest.raises(
        KstackError, match=r"'crash' failed.*worker died.*\n2 other members finished"
    ):
        stack.run()
    assert stack.remove("crash").run().final.name == "ridge"


def test_a_member_that_does_not_converge_is_noted_and_not_printed(capfd):
    X, y, _ = numeric()
    stack = quiet_stack(X, target=y).add_level(
        {"short": LogisticRegression(max_iter=1), "ok": LogisticRegression()}
    )
    assert stack.run().leaderboard()["note"].to_dict() == {"short": "did not converge", "ok": ""}
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_and_a_script_needs_no_main_guard():
    done = run_script("""
        import os, sys, termios
        import numpy as np
        from sklearn.linear_model import Ridge
        from kstack import Stack

        class Mine(Ridge):
            pass

        screen, terminal = os.openpty()
        termios.tcsetwinsize(terminal, (24, 80))
        sys.stderr = open(terminal, "w")
        Stack(np.eye(20), target=np.arange(20) / 3, n_jobs=2).add_level([Mine()]).run()
        sys.stderr = sys.__stderr__
        os.set_blocking(screen, False)
        print(os.read(screen, 10000).decode())
    """)
    assert "Level 1:" in done.stdout, done.stderr
    assert "0/5" in done.stdout
