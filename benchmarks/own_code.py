"""Functions as members against the same loop by hand, and what nesting and pseudo-labels change.

python benchmarks/own_code.py speed [--rows 20000 200000]
python benchmarks/own_code.py nesting [--seeds 3]
python benchmarks/own_code.py pseudo [--seeds 3]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

import numpy as np
import pandas as pd
import xgboost as xgb
from joblib import Parallel, cpu_count, delayed
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import roc_auc_score
from suite import error, split, tables

from kstack import BestWeights, Fold, Model, Stack

NESTING_TABLES = ("amazon", "adult", "california", "house_prices")


def native(fold):
    params = {"objective": "binary:logistic", "seed": fold.seed, "nthread": fold.n_threads}
    booster = xgb.train(params, xgb.DMatrix(fold.X, fold.y, nthread=fold.n_threads), 200)
    return lambda X: booster.predict(xgb.DMatrix(X, nthread=fold.n_threads))


def network(fold):
    import torch

    torch.set_num_threads(fold.n_threads)
    X, y = torch.tensor(fold.X.to_numpy()), torch.tensor(fold.y, dtype=torch.float32)
    nn = torch.nn
    net = nn.Sequential(nn.Linear(X.shape[1], 256), nn.ReLU(), nn.Linear(256, 1))
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(10):
        for rows in torch.randperm(len(X)).split(256):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(net(X[rows])[:, 0], y[rows]).backward()
            optimizer.step()
        yield lambda X: net(torch.tensor(X.to_numpy())).detach().sigmoid().numpy()[:, 0]


def by_hand(function, X, y, X_test, train, valid, n_threads):
    """One fold. Of a network's epochs, the best predicts the test rows, as it is reached."""
    made = function(Fold(X=X.iloc[train], y=y[train], seed=42, n_threads=n_threads))
    X_valid = X.iloc[valid]
    if callable(made):
        return made(X_valid), made(X_test)
    best = -np.inf
    for predict in made:
        predicted = predict(X_valid)
        if (score := roc_auc_score(y[valid], predicted)) > best:
            best, kept = score, (predicted, predict(X_test))
    return kept


def with_kstack(function, X, y, X_test, folds):
    with tempfile.TemporaryDirectory() as cache:
        Stack(X, X_test, target=y, cache=cache, verbose=False).add_level([function]).run()


def in_turn(function, X, y, X_test, folds):
    return [by_hand(function, X, y, X_test, *fold, cpu_count()) for fold in folds]


def side_by_side(function, X, y, X_test, folds):
    return Parallel(-1)(delayed(by_hand)(function, X, y, X_test, *fold, 1) for fold in folds)


def time_runs(way, function, n_rows):
    """Print the seconds of a process's first run, and of the best of its next two."""
    rng = np.random.default_rng(0)
    both = pd.DataFrame(rng.standard_normal((n_rows * 5 // 4, 30), np.float32)).add_prefix("x")
    X, X_test = both[:n_rows], both[n_rows:]
    y = (X["x0"] * X["x1"] + X["x2"] + rng.standard_normal(n_rows) > 0).to_numpy(int)
    folds, seconds = list(Stack(X, target=y, cache=None, verbose=False).folds), []
    for _ in range(3):
        start = time.perf_counter()
        way(function, X, y, X_test, folds)
        seconds.append(time.perf_counter() - start)
    print(seconds[0], min(seconds[1:]))


def speed(sizes):
    """Each way in a process of its own, so that a first run pays for its imports and workers."""
    for function in ["native", "network"] if find_spec("torch") else ["native"]:
        for n_rows in sizes:
            seconds = {}
            for way in ("with_kstack", "in_turn", "side_by_side"):
                command = [sys.executable, __file__, "once", way, function, "--rows", str(n_rows)]
                output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                seconds[way] = list(map(float, output.split()))
            times = pd.DataFrame(seconds, ["first run", "later run"])
            times["ratio"] = times["with_kstack"] / times.iloc[:, 1:].min(axis=1)
            print(f"{function}, {n_rows:,} rows\n{times.round(2)}", flush=True)


def errors(member, table, y):
    """A member's cross-validated and held-out errors."""
    cv = 1 - member.score if table.metric == "auc" else member.score
    return cv, error(table.metric, y, member.test)


def models(table):
    if table.metric == "rmse":
        return LGBMRegressor(), RandomForestRegressor(50, min_samples_leaf=2, max_features=0.3)
    return LGBMClassifier(), RandomForestClassifier(50, min_samples_leaf=2)


def nesting(n_seeds):
    rows = []
    for name in NESTING_TABLES:
        table = tables()[name]
        train, held, y = split(table)
        if name == "amazon":  # Its numbers are the codes of categories.
            train[held.columns], held = train[held.columns].astype(str), held.astype(str)
        lgbm, forest = models(table)
        for seed in range(n_seeds):
            with tempfile.TemporaryDirectory() as cache:
                options = {"target": table.target, "metric": table.metric, "cache": cache}
                stack = Stack(train, held, seed=seed, verbose=False, **options)
                stack.add_level({"lgbm": lgbm, "forest": forest})
                for nested in (False, True):
                    level = {"top": lgbm, "weights": BestWeights()}
                    stack.add_level(level, passthrough=True, nested=nested).run()
                    cv, held_out = errors(stack["top"], table, y)
                    final = errors(stack.final, table, y)[1]
                    rows.append((name, nested, cv, held_out, stack.final.name == "top", final))
        rows.append((name, "level 1", *errors(stack["lgbm"], table, y), np.nan, np.nan))
    columns = ["table", "nested", "top's CV", "top's held-out", "top is final", "final's held-out"]
    board = pd.DataFrame(rows, columns=columns).astype({"nested": str, "top is final": float})
    print(board.groupby(["table", "nested"], sort=False).mean().to_string())


def pseudo(n_seeds):
    """Half of House prices is held out, so that the test rows are as many as the training rows."""
    table = tables()["house_prices"]
    train, held, y = split(table)
    frame, rows = pd.concat([train, held.assign(**{table.target: y})]), []
    lgbm = LGBMRegressor(n_estimators=150, num_leaves=12)
    for seed in range(n_seeds):
        shuffled = frame.sample(frac=1, random_state=seed)
        train, held = shuffled[: len(frame) // 2], shuffled[len(frame) // 2 :].copy()
        y = np.log1p(held.pop(table.target))
        stack = Stack(train, held, target=table.target, metric="rmsle", cache=None, verbose=False)
        labels = stack.add_level({"teacher": lgbm}).run()["teacher"].test
        stack.add("by fold", Model(lgbm, pseudo_labels="teacher"))
        stack.add("as extra rows", Model(lgbm, extra_rows=(held, labels), allow_test_rows=True))
        for name in stack.run():
            rows.append((name, stack[name].score, error("rmse", y, np.log1p(stack[name].test))))
    print(pd.DataFrame(rows, columns=["member", "CV", "held-out"]).groupby("member").mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "nesting", "pseudo", "once"])
    parser.add_argument("names", nargs="*", help="For once: the way and the function to time.")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "speed":
        speed(arguments.rows)
    elif arguments.part == "once":
        time_runs(*(globals()[name] for name in arguments.names), arguments.rows[0])
    else:
        {"nesting": nesting, "pseudo": pseudo}[arguments.part](arguments.seeds)
