"""An edit refits a member however its code reaches what was edited."""

import importlib
import sys
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor

from kstack.engine.fingerprint import fingerprint
from tests.helpers import fit_one, numeric

X, y, _ = numeric("regression")

HEAD = """
import importlib, sys
import numpy as np, pandas as pd
import src.config, src.fe
from importlib import import_module

K = {power}
FORMULA, NAME, MODULE = "a ** @K", "K", "src.fe"
__POWER = K

def __scale(X):
    return X["a"] ** {power}

def apply(X, config):
    return X["a"] ** config.POWER

def get_config():
    return src.config

class Member:
    formula = "a ** @K"
    def fit(self, X, y): pass
    def predict(self, X): return feature(self, X)

def feature(self, X):
"""
CASES = {
    "a submodule passed on": "return apply(X, src.config)",
    "a submodule returned": "return X['a'] ** get_config().POWER",
    "a submodule in a variable": "config = src.config; return apply(X, config)",
    "a submodule imported inside": "from src import config; return apply(X, config)",
    "a submodule imported as": "import src.config as config; return apply(X, config)",
    "the sibling of an import": "import src.config; return src.fe.build(X)",
    "getattr": "return getattr(src.fe, 'bui' + 'LD'.lower())(X)",
    "vars": "return X['a'] ** vars(src.config)['POWER']",
    "__dict__": "return X['a'] ** src.config.__dict__['POWER']",
    "a module's __getattr__": "return X['a'] ** src.fe.LAZY",
    "a module's dunder": "return X['a'] ** src.config.__power__",
    "importlib.import_module": "return importlib.import_module('src.fe').build(X)",
    "import_module of a global": "return import_module(MODULE).build(X)",
    "__import__": "return __import__('src.fe').fe.build(X)",
    "sys.modules": "return sys.modules['src.fe'].build(X)",
    "a formula in a global": "return X.eval(FORMULA)",
    "a formula in an attribute": "return X.eval(self.formula)",
    "a formula that is built": "return X.eval(f'a ** @{NAME}')",
    "a module in a formula": "return X.eval('a ** @src.config.POWER')",
    "pandas.eval": "return pd.eval('X.a ** K')",
    "a dunder helper": "return __scale(X)",
    "a dunder global": "return X['a'] ** __POWER",
    "a patched method": "return X.patched()",
    "a patched property": "return X['a'].patched",
    "an accessor": "return X.accessor.build()",
    "a patched module": "return np.patched(X)",
}
UNKNOWABLE = {
    "a computed module": "return import_module('src.' + 'FE'.lower()).build(X)",
    "a computed key": "return X['a'] ** sys.modules.get(MODULE[:4] + 'config').POWER",
    "a function's globals": "return X['a'] ** apply.__globals__['K']",
}
PATCHES = """
pd.DataFrame.patched = np.patched = lambda X: X["a"] ** K
pd.Series.patched = property(lambda column: column ** K)

@pd.api.extensions.register_dataframe_accessor("accessor")
class Accessor:
    def __init__(self, X): self.X = X
    def build(self): return self.X["a"] ** K
"""


@pytest.fixture
def make_member(monkeypatch, tmp_path):
    """Writes the package `src` for some power, and runs a script that uses it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("src").mkdir()
    Path("src/__init__.py").touch()

    def undo():
        for name in ("src", "src.config", "src.fe"):
            sys.modules.pop(name, None)
        for owner in (pd.DataFrame, pd.Series, sys.modules["numpy"]):
            for name in {"patched", "accessor"} & vars(owner).keys():
                delattr(owner, name)
        pd.DataFrame._accessors.discard("accessor")

    def make(body, power, unused=0):
        undo()
        Path("src/config.py").write_text(f"POWER = __power__ = {power}\nUNUSED = {unused}")
        Path("src/fe.py").write_text(
            f"def build(X): return X['a'] ** {power}\n"
            f"def __getattr__(name):\n    if name == 'LAZY': return {power}\n"
            "    raise AttributeError(name)"
        )
        importlib.invalidate_caches()
        namespace = {"__name__": "__main__"}
        exec(f"{HEAD.format(power=power)}    {body}\n{PATCHES}", namespace)
        return namespace["Member"]()

    yield make
    undo()


@pytest.mark.parametrize("case", CASES | UNKNOWABLE)
def test_an_edit_refits_whatever_the_route_to_it(case, make_member):
    body, unchanged = (CASES[case], "cached") if case in CASES else (UNKNOWABLE[case], "fitted")
    for power, source in ((1, "fitted"), (2, "fitted"), (2, unchanged)):
        member = fit_one(make_member(body, power), X, y, cache="cache", cv=2)
        assert_allclose(member.oof, X["a"] ** power)
        assert member.source == source


@pytest.mark.parametrize("case", ["a submodule passed on", "__import__", "a patched method"])
def test_workers_never_run_another_version(case, make_member):
    for power in (1, 2):
        member = fit_one(make_member(CASES[case], power), X, y, cache="cache", cv=2, n_jobs=2)
        assert_allclose(member.oof, X["a"] ** power)


@pytest.mark.parametrize(
    "body",
    [
        "return src.config.POWER",
        "config = src.config; return [config.POWER for _ in X]",
        "from src import config; return config.POWER",
    ],
)
def test_the_rest_of_a_module_may_still_be_edited(body, make_member):
    first, second = (fingerprint(make_member(body, 1, unused)) for unused in (0, 1))
    assert first == second


def test_a_method_patched_onto_an_estimators_class_is_part_of_its_code(monkeypatch):
    assert fit_one(DummyRegressor(), X, y, cache="cache").source == "fitted"
    monkeypatch.setattr(DummyRegressor, "predict", lambda self, X: [7.0] * len(X))
    assert_allclose(fit_one(DummyRegressor(), X, y, cache="cache").oof, 7)


ANNOTATED = {
    "an annotated class": "class M(BaseEstimator):\n    k: int = 3",
    "an abstract base": "class M(Ridge, abc.ABC):\n    k: int = 3",
    "a dataclass": "@dataclasses.dataclass\nclass M(BaseEstimator):\n    k: int = 3",
    "a typed method": "class M:\n    def fit(self, X: list) -> 'M': return 3",
    "an inner class": "class M:\n    def fit(self):\n        class N: k: int = 3",
}


@pytest.mark.parametrize("case", ANNOTATED)
def test_annotated_classes_are_keyed_by_their_code_alone(case):
    if case == "an inner class" and sys.version_info[:2] == (3, 13):
        pytest.skip("Python 3.13's keys include the line of a class inside a function")

    def code(source):
        namespace = {"__name__": "__main__"}
        imports = "import abc, dataclasses\nfrom sklearn.base import BaseEstimator\n"
        exec(f"{imports}from sklearn.linear_model import Ridge\n{source}", namespace)
        return fingerprint(namespace["M"]()).code

    source = ANNOTATED[case]
    assert code(source) == code(f"# A comment.\n\n{source}") != code(source.replace("3", "4"))
