"""Tables, estimators and reference loops that many tests share."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from matplotlib import pyplot
from sklearn.base import BaseEstimator, clone
from xgboost import XGBClassifier, XGBRegressor

from kstack import Stack

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data is not here")
BOOSTERS = ["xgboost", "lightgbm", "catboost"]


def booster(library, task="binary", rounds=15, **params):
    classes, own = {
        "xgboost": ((XGBClassifier, XGBRegressor), {"max_depth": 3, "n_jobs": 1}),
        "lightgbm": ((LGBMClassifier, LGBMRegressor), {"min_child_samples": 5, "n_jobs": 1}),
        "catboost": ((CatBoostClassifier, CatBoostRegressor), {"depth": 3, "thread_count": 1}),
    }[library]
    return classes[task == "regression"](n_estimators=rounds, **own | params)


def numeric(task="binary", n=120, seed=0):
    """Training features, the target and test features."""
    rng = np.random.RandomState(seed)
    X = pd.DataFrame(rng.randn(n + 30, 4), columns=list("abcd"))
    signal = (X["a"] + X["b"] / 2 + rng.randn(len(X)) * 0.7).to_numpy()
    y = {
        "binary": (signal > 0).astype(int),
        "multiclass": np.digitize(signal, [-0.6, 0.6]),
        "regression": np.exp(signal / 2) * 10,
    }[task]
    return X[:n], y[:n], X[n:].reset_index(drop=True)


def raw(task="binary", n=150):
    """As `numeric`, with text, dates, gaps and awkward names."""
    X, y, X_test = numeric(task, n)
    rng = np.random.RandomState(1)
    both = pd.concat([X, X_test], ignore_index=True)
    size = len(both)
    both["city"] = np.where(both["a"] > 0, "Zürich", rng.choice(["Oslo", "Lima"], size))
    both["city"] = both["city"].mask(rng.rand(size) < 0.1)
    both["size [m²]: <x>"] = both.pop("c").mask(rng.rand(size) < 0.2)
    both["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.randint(0, 900, size), "D")
    both["day"] = both["day"].mask(rng.rand(size) < 0.1)
    both["flag"] = pd.Series(rng.choice([True, False, None], size), dtype=object)
    both["grade"] = pd.Categorical(rng.choice([0.5, 1.5, np.nan], size))
    both["count"] = pd.array(rng.choice([1, 2, None], size), dtype="Int64")
    both["ratio"] = np.where(rng.rand(size) < 0.05, np.inf, both.pop("d"))
    both["nothing"] = np.nan
    return both[:n], y, both[n:].reset_index(drop=True)


def quiet_stack(train, test=None, **options):
    return Stack(train, test, **{"cache": None, "n_jobs": 1, "verbose": False, **options})


def fit_one(model, X, y, X_test=None, **options):
    """The predictions of a stack with one member."""
    return quiet_stack(X, X_test, target=y, **options).add_level({"m": model}).run()["m"]


def answer(model, X):
    if not hasattr(model, "predict_proba"):
        return getattr(model, "decision_function", model.predict)(X)
    probabilities = model.predict_proba(X)
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def plain_loop(model, X, y, X_test, splits, weights=None):
    """The K-fold loop that everyone writes by hand."""
    oof, tests = None, []
    for train, valid in splits:
        options = {} if weights is None else {"sample_weight": weights[train]}
        fitted = clone(model).fit(X.iloc[train], y[train], **options)
        predicted = answer(fitted, X.iloc[valid])
        if oof is None:
            oof = np.full((len(X), *predicted.shape[1:]), np.nan)
        oof[valid] = predicted
        tests.append(answer(fitted, X_test))
    return oof, np.mean(tests, axis=0, dtype=float)


def sources(stack):
    return stack.leaderboard()["source"].to_dict()


def run_script(code, name="script.py", **options):
    """Run Python code in a process of its own, and return the finished process."""
    Path(name).write_text(textwrap.dedent(code))
    command = [sys.executable, "-B", name]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def run_recipe(name, pictures=()):
    pyplot.switch_backend("agg")
    found = runpy.run_path(str(ROOT / "recipes" / f"{name}.py"), run_name="__main__")
    pyplot.close("all")
    assert {path.stem for path in Path().glob("*.png")} == {f"{name}_{one}" for one in pictures}
    return found


class Echo:
    """A plain object that predicts its first column."""

    def fit(self, X, y):
        pass

    def predict(self, X):
        return np.asarray(X, dtype=float)[:, 0]


class Constant(BaseEstimator):
    def __init__(self, value=0.0):
        self.value = value

    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.full(X.shape[0], float(self.value))


class Broken(BaseEstimator):
    def fit(self, X, y):
        raise ValueError("no good")

    def predict(self, X):
        return np.zeros(len(X))
