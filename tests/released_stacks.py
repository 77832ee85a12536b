"""Stacks of each task and each kind of member, written with only what kstack 0.1.0 offers.

`write` runs on that release, to make the things that a later one must open.
"""

import pickle
from dataclasses import replace
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import mean_absolute_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBClassifier, XGBRegressor

from kstack import Average, BestWeights, Linear, Metric, Model, Shrunk, Stack, Vote, presets

rng = np.random.RandomState(0)
TABLE = pd.DataFrame({"id": range(260), "a": rng.randn(260), "b": rng.randint(0, 9, 260)})
TABLE["c"] = rng.rand(260) * 5
TABLE["city"] = rng.choice(["Oslo", "Lima", "None", "NA", "?"], 260)
TABLE["cabin"] = [f"{'ABC'[k % 3]}/{k % 70}" for k in rng.permutation(260)]
TABLE["day"] = rng.choice(pd.date_range("2024-01-01", periods=90).astype(str), 260)
SIGNAL = (TABLE["a"] + rng.randn(260) / 2).to_numpy()
TEST = TABLE[200:].reset_index(drop=True)
TARGETS = {
    "regression": ("rmsle", {"y": np.exp(SIGNAL)}),
    "binary": ("f1", {"y": np.where(SIGNAL > 0, "yes", "no")}),
    "multiclass": ("neg_log_loss", {"y": np.digitize(SIGNAL, [-0.5, 0.5])}),
    "two targets": (
        Metric(mean_absolute_error, greater_is_better=False, needs="value"),
        {"y": SIGNAL, "z": SIGNAL**2},
    ),
}
RECIPE = {
    "regression": ["linear", "forest", "network_focused", "kernel"],
    "binary": ["lightgbm", "network", "kernel"],
    "multiclass": ["xgboost", "catboost"],
    "two targets": [],
}
POWER = 2


def powers(X):
    return X[["a", "b"]] ** POWER


def empty_stack(case, cache=None):
    metric, targets = TARGETS[case]
    train = TABLE.assign(**targets)[:200]
    options = {"cv": 2, "author": "ana", "cache": cache, "n_jobs": 1, "verbose": False}
    return Stack(train, TEST, target=list(targets), id="id", metric=metric, **options)


def make_stack(case, cache=None, small=False):
    """A ``small`` stack has none of our own code, which would suit only one Python."""
    stack = empty_stack(case, cache)
    regression = stack.task == "regression"
    linear = Ridge if regression else LogisticRegression
    boosters = {
        "lgbm": LGBMRegressor if regression else LGBMClassifier,
        "xgb": XGBRegressor if regression else XGBClassifier,
        "cat": CatBoostRegressor if regression else CatBoostClassifier,
    }
    members = {"line": linear()}
    for name, booster in boosters.items():
        estimator = booster(n_estimators=4 if small else 12, learning_rate=0.3, max_depth=2)
        members[name] = Model(estimator, early_stopping=3, refit=name != "lgbm")
    recipe = presets.base_level(stack)
    for name in RECIPE[case][:1] if small else RECIPE[case]:
        members[f"recipe {name}"] = replace(recipe[name], seeds=1)
    if not small:
        members["own"] = Model(make_pipeline(FunctionTransformer(powers), linear()), seeds=2)
    stack.add_level(members)
    combiners = [Average(), BestWeights(), Linear(), Shrunk()]
    stack.add_level([*combiners, Average(how="median") if regression else Vote()])
    # 0.1.0 had no nesting, and so no option against it.
    as_released = {"nested": False} if "nested" in signature(stack.add_level).parameters else {}
    return stack.add_level(
        {"top": linear()}, inputs=["average", "lgbm"], passthrough=True, **as_released
    )


def tune(stack, n_trials):
    study = stack.tune("lgbm", n_trials=n_trials, goal="stack")
    return [(trial.state.name, trial.params, trial.value) for trial in study.trials]


def summary(stack):
    """What a stack says of its members, and what it predicts for new rows."""
    new = TEST.assign(a=-TEST["a"])
    return {
        name: {
            "oof": stack[name].oof.tolist(),
            "test": stack[name].test.tolist(),
            "new": stack.predict(new, model=name).tolist(),
            "score": stack[name].score if stack[name].scorable else None,
        }
        for name in stack
    }


def write(folder):
    """Write a cache with studies, prediction files, saved stacks, and the numbers in them."""
    folder, expected = Path(folder), {}
    for case in TARGETS:
        stack = make_stack(case, folder / "cache").run(keep_models=True)
        stack.save(folder / f"{case}.kstack")
        stack.export(folder / case)
        expected[case] = summary(stack), tune(stack, 3)
    (folder / "expected.pickle").write_bytes(pickle.dumps(expected))
