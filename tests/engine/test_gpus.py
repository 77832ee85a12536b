"""No GPU is needed: these members only report which one they were shown."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info

from kstack import Model
from kstack.members.early_stopping import stopping_split
from kstack.members.introspection import gpus_of
from tests.helpers import Echo, booster, fit_one, numeric, quiet_stack


class Threads(Echo):
    """Reports how many threads it may use."""

    def __init__(self, device):
        self.device = device

    def predict(self, X):
        return np.full(len(X), max(pool["num_threads"] for pool in threadpool_info()))


@pytest.mark.parametrize(
    ("estimator", "named"),
    [
        (booster("xgboost"), None),
        (booster("xgboost", device="cuda"), []),
        (make_pipeline(booster("xgboost", device="cuda:1")), [1]),
        (booster("lightgbm"), None),
        (booster("lightgbm", device_type="gpu"), []),
        (booster("lightgbm", device="cuda", gpu_device_id=2), [2]),
        (booster("catboost", task_type="CPU"), None),
        (booster("catboost", task_type="GPU"), []),
        (booster("catboost", task_type="GPU", devices="0:2-3"), [0, 2, 3]),
        (booster("catboost", task_type="GPU", devices=[1]), [1]),
        (booster("catboost", task_type="GPU", devices="-1"), []),
        (booster("lightgbm", device="CUDA", gpu_device_id=None), []),
        (booster("lightgbm", device="cuda", gpu_device_id=-1), []),
        (booster("lightgbm", device="cuda", num_gpu=2), [0, 1]),
        (booster("lightgbm", device="cuda", num_gpu=2, gpu_device_id_list="2,3"), [2, 3]),
        (Threads("auto"), []),
        (Threads(None), []),
        (Threads("cpu"), None),
        (Threads(["cuda:1", "cuda:3"]), [1, 3]),
        (type("Forest", (Echo,), {"__module__": "cuml.ensemble"})(), []),
        (Ridge(), None),
        (lambda fold: None, None),
        (lambda fold, device="auto": None, []),
        (partial(lambda fold, device="cpu": None, device="cuda:1"), [1]),
    ],
)
def test_each_librarys_way_of_asking_for_a_gpu(estimator, named):
    assert gpus_of(estimator) == named


def test_catboosts_way_of_stopping_on_a_gpu_sets_training_rows_aside(monkeypatch):
    monkeypatch.setattr(
        "kstack.members.boosters.catboost.CatBoost.supports_two_eval_sets", lambda *_: False
    )
    X, y, X_test = numeric("regression")
    rows, model = np.arange(120), booster("catboost", "regression", 300, learning_rate=0.3)
    got = fit_one(Model(model, early_stopping=5), X, y, X_test, cv=[(rows[20:], rows[:20])])
    watch = stopping_split(rows[20:], rows[:20], None, forward=False, cross=False)
    model.set_params(random_seed=42, verbose=False, allow_writing_files=False)
    aside = X.iloc[watch.eval_sets[0]], y[watch.eval_sets[0]]
    model.fit(X.iloc[watch.train], y[watch.train], eval_set=aside, early_stopping_rounds=5)
    assert model.tree_count_ < 300
    assert_allclose(got.test, model.predict(X_test))


@pytest.mark.parametrize(("device", "notices"), [("cuda", 1), ("auto", 0)])
def test_without_a_gpu_a_member_gets_all_the_cores(device, notices, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    X, y, _ = numeric("regression")
    rows = np.arange(120)
    model = Model(Threads(device), refit=True)
    assert_allclose(fit_one(model, X, y, X, cv=[(rows[9:], rows[:9])], n_jobs=2).test, 2)
    assert capsys.readouterr().err.count("No GPU was found for 'm'") == notices


def test_without_a_gpu_xgboost_says_so_and_gives_the_cpus_numbers(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    X, y, _ = numeric()
    on_gpu, on_cpu = (fit_one(booster("xgboost", device=d), X, y, cv=2) for d in ("cuda", "cpu"))
    assert_allclose(on_gpu.oof, on_cpu.oof, rtol=1e-5)
    assert capsys.readouterr().err.count("No GPU was found for 'm'") == 1


class Holder(Echo):
    """Holds a place that no other fit may hold, until four places have been held at once."""

    def __init__(self, device):
        self.device = device

    def fit(self, X, y):
        shown = os.environ["CUDA_VISIBLE_DEVICES"]
        self.place = shown if self.device == "cuda" else f"cpu{os.getpid()}"
        held, deadline = Path(f"held-{self.place}"), time.monotonic() + 60
        held.touch(exist_ok=False)
        while not Path("met").exists() and time.monotonic() < deadline:
            if len(list(Path().glob("held-*"))) == 4:
                Path("met").touch()
            time.sleep(0.01)
        held.unlink()

    def predict(self, X):
        return np.full(len(X), float(self.place.removeprefix("cpu")))


def test_fits_run_one_to_a_device_while_others_keep_the_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, n_jobs=2, cv=4)
    with monkeypatch.context() as patch:
        patch.setattr("kstack.engine.backends._idle_workers", [])  # They lack the variable.
        stack.add_level({"gpu": Holder("cuda"), "cpu": Holder("cpu")}).run()
    assert Path("met").exists()
    assert set(stack["gpu"].oof) == {3, 5}
