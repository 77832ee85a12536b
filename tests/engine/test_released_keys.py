"""What 0.1.0 stored for the user's own code is still used, where its key saw all of that code."""

import os
from pathlib import Path

from tests.helpers import ROOT, run_script

SCRIPT = """
import dataclasses, functools, logging, os, sys
from pathlib import Path
import numpy as np, pandas as pd
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
import src.config, src.fe
from src import config
from kstack import Average, Model, Stack

X = pd.DataFrame(np.random.RandomState(0).randn(60, 2), columns=["a", "b"])
y, K = X["a"].to_numpy() ** 2, 2

def apply(X, settings): return X ** settings.POWER
def attribute(X): return src.fe.build(X) ** src.config.POWER
def whole(X): return apply(X, config)
def alias(X):
    settings = src.config
    return X ** settings.POWER
def inside(X):
    import os.path, src.config
    from src import fe
    from scipy import special
    return special.expit(fe.build(X)) * src.config.POWER
def formula(X): return X.eval("c = a ** @K").assign(d=X.eval(f"b > {K}"))
def library(X):
    logging.getLogger(__name__).debug("colab" in sys.modules)
    return getattr(np, "abs")(X) + StandardScaler().fit_transform(X)
@functools.lru_cache
def power(): return 2
def memoized(X): return X ** power()

@dataclasses.dataclass
class Settings:
    power: int = 2
def annotated(X): return X ** Settings().power

class Counted(BaseEstimator):
    __private = 1
    def __init__(self, shift=3.0): self.shift = shift
    def fit(self, X, y):
        with open("fits", "a") as log:
            log.write(".")
        return self
    def predict(self, X): return np.asarray(X)[:, 0] + self.shift

def from_a_file(X): return X ** int(Path("power").read_text())

def piped(function): return make_pipeline(FunctionTransformer(function), Ridge())
functions = attribute, whole, alias, inside, formula, library, memoized, from_a_file
stack = Stack(X, target=y, cv=2, n_jobs=1, verbose=False)
stack.add_level({function.__name__: piped(function) for function in functions})
stack.add("frozen", make_pipeline(FrozenEstimator(StandardScaler().fit(X)), Ridge()))
stack.add("tables", Model(Ridge(), data=(X * 2, None), extra_rows=(X[:5], y[:5])))
stack.add("weighted", Model(Ridge(), fit_params={"sample_weight": np.arange(60)}))
if sys.version_info < (3, 14):  # There, 0.1.0 keyed an annotated class by its line.
    stack.add("annotated", piped(annotated))
stack.add("counted", Counted())
stack.add_level([Average({"whole": 1, "alias": 2})], inputs=["whole", "alias"]).run()
print([name for name in stack if stack[name].source == "fitted"])

def shifts(trial): return {"shift": trial.suggest_float("shift", -5, 5)}
stack.tune("counted", n_trials=4, space=shifts)
print(stack.tune("from_a_file", n_trials=2).trials[0].value == stack["whole"].score)
"""


def test_an_upgrade_keeps_fits_and_studies_unless_they_read_files_unnoted(release):
    Path("src").mkdir()
    Path("src/__init__.py").touch()
    Path("src/config.py").write_text("POWER = 2")
    Path("src/fe.py").write_text("def build(X): return X + 1")
    Path("power").write_text("1")
    assert release.run(SCRIPT).endswith("False\n")
    fits, studies = Path("fits").read_text(), set(Path(".kstack/studies").glob("counted-*"))

    Path("power").write_text("2")
    done = run_script(SCRIPT, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert done.stdout == "['from_a_file']\nTrue\n", done.stderr
    assert Path("fits").read_text() == fits
    assert set(Path(".kstack/studies").glob("counted-*")) == studies != set()


READERS = """
    import gzip, os, sqlite3
    from glob import glob as find
    from pathlib import Path
    import numpy as np
    from sklearn.base import BaseEstimator
    from kstack import Stack

    class Member(BaseEstimator):
        def __init__(self, compute): self.compute = compute
        def fit(self, X, y): return self
        def predict(self, X): return np.full(len(X), float(self.compute()))

    readers = {
        "open": lambda: next(open("data/value")),
        "open with a mode": lambda: next(open(os.path.join("data", "a"), "r")),
        "open a path": lambda: next(open(os.path.join("data", "a"))),
        "Path.open": lambda: next(Path("data/value").open()),
        "listdir": lambda: len(os.listdir("data")),
        "scandir": lambda: len(list(os.scandir("data"))),
        "iterdir": lambda: len(list(Path("data").iterdir())),
        "glob": lambda: len(find("data/*")),
        "exists": lambda: os.path.exists("data/2"),
        "connect": lambda: sqlite3.connect("db").execute("PRAGMA user_version").fetchone()[0],
    }
    writers = {
        "log": lambda: open(os.path.join(".", "log"), "a").write("."),
        "keywords": lambda: Path("log").open(mode="w", encoding="utf-8").write("."),
        "gzip": lambda: gzip.open("log.gz", "wb").write(b"."),
    }

    X = np.arange(20.0)[:, None]
    stack = Stack(X, target=np.sqrt(X[:, 0]), cv=2, n_jobs=1, verbose=False)
    stack.add_level({name: Member(read) for name, read in (readers | writers).items()}).run()
    print([name for name in readers if stack[name].source == "cached"])
    print([name for name in writers if stack[name].source == "fitted"])
"""


def test_an_upgrade_refits_code_that_reads_and_not_code_that_only_writes(release):
    Path("data").mkdir()
    for name in ("value", "a"):
        Path("data", name).write_text("1")
    release.run(READERS)
    done = run_script(READERS, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert done.stdout == "[]\n[]\n", done.stderr
