"""kstack against vecstack, mlxtend and scikit-learn, on the same five models and folds.

    pip install ".[bench]"
    python benchmarks/stacking.py [--rows 2000 50000] [--repeats 3] [--no-edits]

Every timing is made in a fresh process. Importing the libraries and making the table are not
timed; starting workers is. docs/benchmarks.md has the figures.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing import active_children

import numpy as np
import pandas as pd
import vecstack
from catboost import CatBoostClassifier
from joblib import cpu_count
from lightgbm import LGBMClassifier
from mlxtend.classifier import StackingCVClassifier
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

from kstack import Stack

CORES = cpu_count()
FOLDS = StratifiedKFold(5, shuffle=True, random_state=42)
#: Each base member once, three of them again, and the top level twice.
EDITS = [
    ("lightgbm", {"num_leaves": 24}),
    ("xgboost", {"max_depth": 5}),
    ("top", {"C": 0.3}),
    ("catboost", {"l2_leaf_reg": 6}),
    ("forest", {"min_samples_leaf": 3}),
    ("linear", {"logisticregression__C": 0.3}),
    ("lightgbm", {"learning_rate": 0.07}),
    ("top", {"C": 3.0}),
    ("xgboost", {"learning_rate": 0.2}),
    ("catboost", {"learning_rate": 0.07}),
]


def make_data(rows):
    X, y = make_classification(rows + rows // 4, 20, n_informative=12, flip_y=0.1, random_state=0)
    X = pd.DataFrame(X).add_prefix("f")
    return X[:rows], y[:rows], X[rows:], y[rows:]


def make_models(rows, threads, edits):
    """The members. With ``threads=None``, each library keeps its default thread count."""
    rounds = 300 if rows < 200_000 else 60
    models = {
        "lightgbm": LGBMClassifier(n_estimators=rounds, n_jobs=threads, random_state=0, verbose=-1),
        "xgboost": XGBClassifier(n_estimators=rounds, n_jobs=threads, random_state=0),
        "catboost": CatBoostClassifier(
            rounds, 0.1, thread_count=threads, random_seed=0, verbose=0, allow_writing_files=False
        ),
        "forest": RandomForestClassifier(
            rounds // 3,
            max_depth=10,
            max_samples=min(rows // 2, 20_000),
            n_jobs=threads,
            random_state=0,
        ),
        "linear": make_pipeline(StandardScaler(), LogisticRegression()),
        "top": LogisticRegression(),
    }
    for name, params in edits:
        models[name].set_params(**params)
    return models, models.pop("top")


def floor(models, top, X, y, X_test, cache):
    """Only the base fits and their predictions, one after another on one thread."""
    with threadpool_limits(1):
        for train, valid in FOLDS.split(X, y):
            for name, model in models.items():
                fitted = clone(model).fit(X.iloc[train], y[train])
                options = {"thread_count": 1} if name == "catboost" else {}
                fitted.predict_proba(X.iloc[valid], **options)
                last = fitted.predict_proba(X_test, **options)[:, 1]
    return last


def with_kstack(models, top, X, y, X_test, cache):
    stack = Stack(X, X_test, target=y, cache=cache, verbose=False)
    stack.add_level(models).add_level({"top": top}).run().leaderboard()
    return stack.final.test


def with_vecstack(models, top, X, y, X_test, cache):
    options = {"n_folds": 5, "stratified": True, "shuffle": True, "random_state": 42}
    oof, test = vecstack.stacking(
        list(models.values()), X, y, X_test, regression=False, needs_proba=True, **options
    )
    return top.fit(oof[:, 1::2], y).predict_proba(test[:, 1::2])[:, 1]


def with_mlxtend(models, top, X, y, X_test, cache):
    stack = StackingCVClassifier(list(models.values()), top, use_probas=True, cv=FOLDS)
    return stack.fit(X, y).predict_proba(X_test)[:, 1]


def with_sklearn(models, top, X, y, X_test, cache, n_jobs=None):
    stack = StackingClassifier(list(models.items()), top, cv=FOLDS, n_jobs=n_jobs)
    return stack.fit(X, y).predict_proba(X_test)[:, 1]


#: Each contender's function, and the threads that it gives a model.
CONTENDERS = {
    "floor": (floor, 1),
    "kstack": (with_kstack, None),
    "vecstack": (with_vecstack, None),
    "mlxtend": (with_mlxtend, None),
    "scikit-learn": (with_sklearn, None),
    "vecstack, all threads": (with_vecstack, CORES),
    "scikit-learn, n_jobs": (lambda *given: with_sklearn(*given, n_jobs=CORES), 1),
}


def measure(name, rows, cache, edits):
    """Time one contender in this process: one run, or one after each edit."""
    function, threads = CONTENDERS[name]
    X, y, X_test, y_test = make_data(rows)
    start = time.perf_counter()
    for n_edits in range(1, len(EDITS) + 1) if edits else [0]:
        predicted = function(*make_models(rows, threads, EDITS[:n_edits]), X, y, X_test, cache)
    seconds = (time.perf_counter() - start) / (CORES if name == "floor" else 1)
    auc = roc_auc_score(y_test, np.asarray(predicted))
    return {"seconds": seconds, "auc": auc, "workers": len(active_children())}


def in_fresh_process(*arguments):
    command = [sys.executable, __file__, "--measure", json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(rows, repeats, edits):
    runs = {name: [] for name in (*CONTENDERS, "rerun")}
    with tempfile.TemporaryDirectory() as folder:
        for repeat in range(repeats):
            cache = f"{folder}/{repeat}"
            for name in CONTENDERS:
                runs[name].append(in_fresh_process(name, rows, cache, False))
            runs["rerun"].append(in_fresh_process("kstack", rows, cache, False))
        took = {
            name: statistics.median(run["seconds"] for run in own) for name, own in runs.items()
        }
        peers = list(CONTENDERS)[2:]
        fastest = min(peers, key=took.get)

        def show(name, seconds, remark=""):
            print(f"  {name:24}{seconds:8.2f} s  {remark}")

        print(f"\n{rows:,} rows, {CORES} cores, median of {repeats}")
        show("floor", took["floor"])
        for name in ("kstack", *peers):
            versus = "floor" if name == "kstack" else "kstack"
            ratio, auc = took[name] / took[versus], runs[name][0]["auc"]
            show(name, took[name], f"{ratio:.2f}x the time of {versus}; test AUC {auc:.4f}")
        ratio, workers = took[fastest] / took["rerun"], max(r["workers"] for r in runs["rerun"])
        show("unchanged rerun", took["rerun"], f"{ratio:.0f}x faster; {workers} workers started")
        if edits:
            own, theirs = (
                in_fresh_process(name, rows, cache, True)["seconds"] for name in ("kstack", fastest)
            )
            show("ten edits", own, f"{theirs / own:.2f}x faster than {theirs:.1f} s")
        print(f"  The last lines are against the fastest peer: {fastest}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 50_000, 500_000])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--no-edits", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*json.loads(options.measure))))
    else:
        for rows in options.rows:
            compare(rows, options.repeats, not options.no_edits)
