"""A user who upgrades from 0.1.0 refits only the members whose predictions change."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from sklearn.linear_model import Ridge

from kstack import Average, BestWeights, Model
from kstack.engine import fingerprint
from kstack.engine.cache import Cache
from kstack.members import base
from tests.helpers import booster, numeric, quiet_stack, sources

#: The first fold's key of each member of `first_keys`, as 0.1.0 made it. Most other
#: estimators' keys differ between their libraries' releases, and are checked by `release`.
KEYS = {
    "cat": "88c3ba777d63cbcd2e2fd0ab264f82006b18ae234ed27c457a9694acc86aa1ca",
    "seeds": "dc1698f534c00737e7f13c65da137823b1cb685aba2cc7365fc568325d4f98b3",
    "mean": "810a3b135a1d336ac7ac2453d7ac72461142243f0c5501b7667286bdb1ef4d6a",
    "best": "7a27b57c4d6d9e66e69e9b3bf59a975343f2c03f7f6639fbfc8d02ed0b3040c4",
}


def first_keys():
    X = pd.DataFrame({"a": np.arange(40.0), "b": list("pqrs") * 10})
    stack = quiet_stack(X, X[:5], target=np.arange(40) / 8, cv=np.arange(40) % 2, cache="cache")
    cat = CatBoostRegressor(iterations=5, learning_rate=0.1)
    stack.add_level(
        {
            "cat": Model(cat, early_stopping=2),
            "seeds": Model(cat, seeds=2, features=["b"], log_target=True),
        }
    )
    stack.add_predictions(np.arange(40.0) % 6, test=np.arange(5.0), name="given", check=False)
    stack.add_level({"mean": Average(), "best": BestWeights()}, inputs=["given"]).run()
    with Cache(Path("cache")) as cache:
        return {name: cache.last_run(name)["keys"][0] for name in stack.members}


def test_keys_are_those_of_the_release(monkeypatch):
    # Less what differs between the libraries' releases.
    monkeypatch.setattr(fingerprint, "version_of", lambda library: None)
    monkeypatch.setattr(fingerprint, "_CONFIG", ("transform_output",))
    assert first_keys() == KEYS


@pytest.mark.parametrize("library", ["lightgbm", "catboost"])
def test_a_raised_version_refits_only_its_kind(library, monkeypatch, capsys):
    X, y, _ = numeric("regression")
    members = {name: booster(name, "regression") for name in ("lightgbm", "catboost")}
    stack = quiet_stack(X, target=y, cv=2, cache="cache", verbose=True)
    stack.add_level({**members, "ridge": Ridge()}).run()
    monkeypatch.setitem(base.VERSIONS, library, base.VERSIONS[library] + 1)
    refitted = [name for name, source in sources(stack.run()).items() if source == "fitted"]
    assert refitted == [library]
    assert f"{library!r} again: the way that kstack fits it changed" in capsys.readouterr().out


ORDINARY = """
    import numpy as np
    import pandas as pd
    from catboost import CatBoostClassifier, CatBoostRegressor
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    from xgboost import XGBClassifier, XGBRegressor
    from kstack import Average, BestWeights, Linear, Model, Shrunk, Stack, presets

    rng = np.random.RandomState(0)
    table = pd.DataFrame({"id": range(260), "a": rng.randn(260), "b": rng.randint(0, 9, 260)})
    table["city"] = rng.choice(["Oslo", "Lima", "None", "NA", "?"], 260)
    table["day"] = rng.choice(pd.date_range("2024-01-01", periods=90).astype(str), 260)
    signal = table["a"] + rng.randn(260) / 2
    POWER = 2

    def powers(X):
        return X[["a", "b"]] ** POWER

    def stacks(cache):
        made = {}
        for metric, y in {
            "rmse": signal,
            "f1": np.where(signal > 0, "yes", "no"),
            "logloss": np.digitize(signal, [-0.5, 0.5]),
        }.items():
            table.assign(y=y)[:200].to_csv("train.csv", index=False)
            table[200:].to_csv("test.csv", index=False)
            stack = Stack(
                "train.csv", "test.csv", target="y", id="id", metric=metric, cv=2, cache=cache,
                n_jobs=1,
            )
            lgbm, xgb, cat, linear = (
                (LGBMRegressor, XGBRegressor, CatBoostRegressor, Ridge)
                if metric == "rmse"
                else (LGBMClassifier, XGBClassifier, CatBoostClassifier, LogisticRegression)
            )
            members = {
                "line": linear(),
                "own": make_pipeline(FunctionTransformer(powers), linear()),
                "recipe": presets.base_level(stack)["linear"],
                "cat": cat(n_estimators=8, depth=3),
            }
            for name, library in {"lgbm": lgbm, "xgb": xgb, "cat": cat}.items():
                estimator = library(n_estimators=12, learning_rate=0.3, max_depth=3)
                members[f"stopped {name}"] = Model(estimator, early_stopping=3, refit=True)
            stack.add_level(members).add_level([Average(), BestWeights(), Linear(), Shrunk()])
            made[metric] = stack
        arrow = table.convert_dtypes(dtype_backend="pyarrow")
        stack = Stack(arrow[:200], arrow[200:], target=signal[:200], cv=2, cache=cache, n_jobs=1)
        made["arrow"] = stack.add_level([Ridge()])
        return made
"""


def test_ordinary_members_are_still_hits(release):
    assert release.refitted_members(ORDINARY) == set()
