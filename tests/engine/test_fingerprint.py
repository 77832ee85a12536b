import importlib
import itertools
import os
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Ridge

from kstack.engine.fingerprint import UnreadableError, fingerprint
from tests.helpers import numeric, quiet_stack, run_script, sources

CELL = """
import dataclasses, enum, functools, re
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

SCALE = 2
COLUMNS = {"a", "b", "c"}
UNUSED = 0
TABLE = np.arange(3)
PATTERN = re.compile("x+")

class Mode(enum.Enum):
    FAST = 10

@dataclasses.dataclass
class Settings:
    depth: int = 11

@functools.lru_cache
def cached(x):
    return x + 12

def helper(x, power=3):
    '''Docs.'''
    return [cached(v) ** power * SCALE for v in x if v in {"p", "q"} or helper]

CUT = 17
named = functools.update_wrapper(functools.partial(helper, power=18), helper)

def make(shift):
    return lambda x: x + shift

class Base:
    limit = 13
    @property
    def size(self):
        return 14
    @staticmethod
    def tool():
        return 15

class Step(Base, TransformerMixin, BaseEstimator):
    def __init__(self, func):
        self.func = func
    def transform(self, X):
        # A comment.
        X.eval("a > @CUT"), named
        return helper(X), COLUMNS, TABLE, PATTERN, Mode.FAST, Settings(), np.log(X)

member = Step(make(16))
"""


def of_cell(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    mark = fingerprint(namespace["member"])
    return mark.parameters, mark.code


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 2.0"),
        ('"c"}', '"d"}'),
        ("arange(3)", "arange(4)"),
        ("x+", "x*"),
        ("power=3", "power=4"),
        ('"q"', '"r"'),
        ("x + shift", "x - shift"),
        ("np.log", "np.exp"),
        *((str(number), "99") for number in range(10, 19)),
    ],
)
def test_any_edit_that_the_member_can_reach_changes_its_code(old, new):
    assert of_cell(CELL.replace(old, new))[1] != of_cell(CELL)[1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 0", "UNUSED = 1"),
        ("A comment", "Another"),
        ("Docs", "More"),
        ("\n\n", "\n\n\n\n"),
    ],
)
def test_other_edits_change_nothing(old, new):
    assert of_cell(CELL.replace(old, new)) == of_cell(CELL)


def test_code_has_one_fingerprint_in_every_process():
    script = (
        CELL + "from kstack.engine.fingerprint import fingerprint\nprint(fingerprint(member).code)"
    )
    runs = [run_script(script, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12"]
    assert {done.stdout.strip() for done in runs} == {of_cell(CELL)[1]}


def test_code_that_looks_up_names_at_run_time_cannot_be_read():
    with pytest.raises(UnreadableError, match="globals"):
        fingerprint(lambda: globals()["x"])


def test_values_that_print_alike_differ():
    long = np.zeros(5000)
    values = [
        *(
            1,
            1.0,
            True,
            "1",
            [1],
            (1,),
            {1},
            {1: 1},
            None,
            np.float32(1),
            partial(max, 1),
            partial(max, 2),
        ),
        *(
            long,
            long + (np.arange(5000) == 2500),
            long.reshape(50, 100),
            sparse.eye(3),
            sparse.eye(3) * 2,
        ),
        *(
            np.random.RandomState(0),
            np.random.RandomState(1),
            np.random.default_rng(0),
            np.log,
            np.exp,
        ),
        *(
            pd.Series([1, "1"]),
            pd.Series(["1", 1]),
            pd.Series([1, True]),
            pd.Series([1, 1], dtype=object),
        ),
        *(
            pd.Series(["a", None]),
            pd.Series(["a", "None"]),
            pd.Series(["a", ""]),
            pd.Series(["ab", ""]),
        ),
        *(pd.Series(pd.Categorical(["a"], list(order))) for order in ("ab", "ba")),
        *(pd.DataFrame({name: [1]}, index=[row]) for name in "ab" for row in (0, 1)),
        *(pd.Series(pd.to_datetime([0], utc=utc)) for utc in (False, True)),
        pd.Series(pd.to_datetime([1])),
    ]
    marks = [fingerprint(value).parameters for value in values]
    assert [
        (values[i], values[j])
        for i, j in itertools.combinations(range(len(marks)), 2)
        if marks[i] == marks[j]
    ] == []


nested = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("a,'", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=5,
)


@given(first=nested, second=nested)
def test_fingerprints_are_equal_exactly_when_the_values_are(first, second):
    assert (fingerprint(first) == fingerprint(second)) == (repr(first) == repr(second))


MODULES = {
    "an attribute of a module": "import my_helpers\ndef shift(): return my_helpers.amount()",
    "an imported name": "from my_helpers import amount\ndef shift(): return amount()",
    "an import inside": "def shift():\n    from my_helpers import amount\n    return amount()",
}
MEMBER = """
class Shifted:
    def fit(self, X, y): pass
    def predict(self, X): return X["a"] * 0 + shift()
"""


@pytest.mark.parametrize("how", MODULES)
def test_workers_run_the_modules_that_the_caller_has_loaded(how, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_member.py").write_text(MODULES[how] + textwrap.dedent(MEMBER))
    X, y, _ = numeric("regression")

    def run(amount, other=0, reload=True):
        Path("my_helpers.py").write_text(
            f"def amount(): return {amount}\ndef other(): return {other}"
        )
        for name in ("my_member", "my_helpers") if reload else ():
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        members = {"own": importlib.import_module("my_member").Shifted(), "other": Ridge()}
        stack = quiet_stack(X, target=y, cache="cache", n_jobs=2).add_level(members)
        return stack.run(refresh=() if reload else ["own"])

    assert_allclose(run(1)["own"].oof, 1)
    assert sources(run(1, other=5)) == {"own": "cached", "other": "cached"}
    edited = run(2)
    assert sources(edited) == {"own": "fitted", "other": "cached"}
    assert_allclose(edited["own"].oof, 2)
    assert_allclose(run(3, reload=False)["own"].oof, 2)
