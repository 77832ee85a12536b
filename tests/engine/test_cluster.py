"""A real scheduler and two worker processes, on loopback."""

import os
from collections import Counter
from pathlib import Path

import joblib
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from kstack import BestWeights, Model
from kstack.cli import main
from tests.helpers import BOOSTERS, ROOT, booster, numeric, quiet_stack, raw


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


def arrived(log):
    with Path(log).open("a") as file:
        print(os.getpid(), file=file)
    return Stowaway(log)


class Stowaway:
    """Rides in a frame's attrs, and logs each process that unpickles it."""

    def __init__(self, log):
        self.log = str(log)

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return arrived, (self.log,)


def test_a_cluster_gives_the_local_numbers_and_gets_the_table_once_a_worker(client, tmp_path):
    X, y, X_test = raw()
    X = X.copy()
    X.attrs["stowaway"] = Stowaway(tmp_path / "log")
    members = {b: Model(booster(b), early_stopping=3, refit=True) for b in BOOSTERS}
    local, remote = (
        quiet_stack(X, X_test, target=y).add_level(members | {"svm": LinearSVC()}) for _ in range(2)
    )
    local.add_level([BestWeights()]).run()
    with joblib.parallel_config(backend="dask"):
        remote.add_level([BestWeights()]).run(keep_models=True)
    for name in local:
        assert_allclose(remote[name].oof, local[name].oof)
        assert_allclose(remote[name].test, local[name].test)
    assert_allclose(remote.predict_proba(X_test)[:, 1], local.final.test, rtol=1e-6)
    arrivals = Counter(map(int, (tmp_path / "log").read_text().split()))
    assert [arrivals[pid] for pid in client.run(os.getpid).values()] == [1, 1]
    assert client.amm.running()


def test_tuning_gives_the_local_study(client):
    X, y, _ = numeric()

    def tuned():
        study = (
            quiet_stack(X, target=y).add_level({"m": LogisticRegression()}).tune("m", n_trials=14)
        )
        return [(trial.params, trial.state, trial.value) for trial in study.trials]

    local = tuned()
    with joblib.parallel_config(backend="dask"):
        assert tuned() == local


def test_the_command_takes_a_schedulers_address(client):
    folder, address = str(ROOT / "data" / "diabetes"), client.scheduler.address
    before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    command = ["run", folder, "--folds", "2", "--time-limit", "0.01", "--dask", address]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
    assert len(pd.read_csv("submission.csv")) == len(pd.read_csv(f"{folder}/test.csv"))


class DiesOnce(Ridge):
    def __init__(self, mark):
        super().__init__()
        self.mark = mark

    def fit(self, X, y):
        try:
            Path(self.mark).touch(exist_ok=False)
        except FileExistsError:
            return super().fit(X, y)
        os._exit(1)


def test_losing_a_worker_loses_nothing(client, tmp_path):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level([DiesOnce(tmp_path / "died"), Ridge()])
    before = set(client.run(os.getpid).values())
    with joblib.parallel_config(backend="dask", client=client):
        stack.run()
    assert before - set(client.run(os.getpid).values())
    assert_allclose(stack["diesonce"].oof, stack["ridge"].oof)


def test_a_generator_and_a_nested_level_give_the_local_numbers(client):
    def shrinking(fold):
        for alpha in (1000, 10, 0.1):
            yield Ridge(alpha).fit(fold.X, fold.y)

    def run():
        X, y, X_test = numeric("regression")
        stack = quiet_stack(X, X_test, target=y, cv=3).add_level([shrinking])
        stack.add_level([Model(Ridge(), pseudo_labels="shrinking")], passthrough=True)
        return stack.run(keep_models=True).final.oof, stack.predict(X_test)

    with joblib.parallel_config(backend="dask"):
        remote = run()
    for got, expected in zip(remote, run(), strict=True):
        assert_allclose(got, expected)
