"""Time and peak memory as tables grow, and on awkward shapes.

    python benchmarks/size.py [CASE...]

Each case runs in a fresh process. Memory is the peak of the proportional set size of all its
processes, so that a shared page counts once. It needs Linux.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
from catboost import CatBoostClassifier
from joblib import cpu_count
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

from kstack import Average, BestWeights, Stack

rng = np.random.default_rng(0)


def tall(rows):
    X = pd.DataFrame(rng.standard_normal((rows + rows // 5, 50), np.float32)).add_prefix("f")
    y = X["f0"] * X["f1"] + X["f2"] + rng.standard_normal(len(X)) > 0
    return X, y.to_numpy(), [LGBMClassifier(n_estimators=30), LogisticRegression()]


def levels():
    X, y, _ = tall(1_250_000)
    X = X[["f0", "f2"]].assign(text=pd.Series(np.arange(len(X)) % 1_000_000).astype(str) + "x")
    boosters = (LGBMClassifier, XGBClassifier, CatBoostClassifier)
    return X, y, [*(cls(n_estimators=5) for cls in boosters), LogisticRegression()]


def wide():
    X = sparse.random_array((240_000, 10_000), density=0.002, rng=rng, format="csr")
    y = X @ rng.standard_normal(10_000) > 0
    return X, y, [LGBMClassifier(n_estimators=10), SGDClassifier("log_loss", max_iter=5)]


def classes():
    y = rng.integers(100, size=120_000)
    X = rng.standard_normal((100, 10))[y] + rng.standard_normal((len(y), 10))
    return X, y, [GaussianNB(), LogisticRegression(max_iter=10)]


CASES = {
    "500k": lambda: tall(500_000),
    "5m": lambda: tall(5_000_000),
    "levels": levels,
    "wide": wide,
    "classes": classes,
}


def run(case):
    X, y, members = CASES[case]()
    rows = X.shape[0] * 5 // 6
    size = X.data.nbytes * 1.5 if sparse.issparse(X) else pd.DataFrame(X).memory_usage().sum()
    with TemporaryDirectory() as cache:
        start = time.perf_counter()
        given = {"target": y[:rows], "metric": "logloss", "cache": cache, "verbose": False}
        stack = Stack(X[:rows], X[rows:], **given)
        stack.add_level(members).add_level([Average(), BestWeights()]).run().leaderboard()
        seconds = time.perf_counter() - start
    print(f"{size / 1e9:.2f} GB | {seconds:.1f} s", end="")


def floor(case):
    """The bare fit and predictions of one fold on each core at once, scaled to five folds."""
    X, y, members = CASES[case]()
    rows = X.shape[0] * 5 // 6
    train, valid = next(StratifiedKFold(shuffle=True, random_state=0).split(y[:rows], y[:rows]))

    def seconds(model):
        start = time.perf_counter()
        with threadpool_limits(1):  # OpenMP's limit is each thread's own.
            model.set_params(
                **{"n_jobs": 1, "verbosity": -1} if hasattr(model, "num_leaves") else {}
            )
            model.fit(X.iloc[train], y[train]).predict_proba(X.iloc[valid])
            model.predict_proba(X[rows:])
        return time.perf_counter() - start

    with threadpool_limits(1), ThreadPoolExecutor(cpu_count()) as pool:
        each = [
            np.mean(list(pool.map(seconds, [clone(m) for _ in range(cpu_count())])))
            for m in members
        ]
    print(f"{5 * sum(each) / cpu_count():.1f} s")


def watch(case):
    command, peak = [sys.executable, __file__, "--run", case], 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            try:
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            except psutil.Error:
                continue
            time.sleep(1)
        print(f"| {case} | {process.stdout.read()} | {peak / 1e9:.2f} GB | ", end="", flush=True)
    floor(case) if case in ("500k", "5m") else print()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(sys.argv[2])
    else:
        print("| Case | Table | Time | Peak memory | The bare fits' time |")
        for name in sys.argv[1:] or CASES:
            watch(name)
