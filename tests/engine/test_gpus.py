"""No GPU is needed: these members only report which one they were shown."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from kstack import Model
from kstack.models.settings import gpus_of
from kstack.models.stopping import plan_watch
from tests.helpers import Echo, booster, fit_one, numeric, quiet_stack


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
        (Ridge(), None),
    ],
)
def test_each_librarys_way_of_asking_for_a_gpu(estimator, named):
    assert gpus_of(estimator) == named


def test_catboosts_way_of_stopping_on_a_gpu_sets_training_rows_aside(monkeypatch):
    monkeypatch.setattr("kstack.models.boosters.cat.CatBoost.can_watch_two", lambda *_: False)
    X, y, X_test = numeric("regression")
    rows, model = np.arange(120), booster("catboost", "regression", 300, learning_rate=0.3)
    got = fit_one(Model(model, early_stopping=5), X, y, X_test, cv=[(rows[20:], rows[:20])])
    watch = plan_watch(rows[20:], rows[:20], None, forward=False, cross=False)
    model.set_params(random_seed=42, verbose=False, allow_writing_files=False)
    aside = X.iloc[watch.sets[0]], y[watch.sets[0]]
    model.fit(X.iloc[watch.train], y[watch.train], eval_set=aside, early_stopping_rounds=5)
    assert model.tree_count_ < 300
    assert_allclose(got.test, model.predict(X_test))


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
        patch.setattr("kstack.engine.processes._resting", [])  # Older workers lack the variable.
        stack.add_level({"gpu": Holder("cuda"), "cpu": Holder("cpu")}).run()
    assert Path("met").exists()
    assert set(stack["gpu"].oof) == {3, 5}
