"""The default recipe against AutoGluon, by held-out error on the tables of suite.csv.

    python benchmarks/recipe.py [TABLE...]
    other-env/bin/python benchmarks/recipe.py --autogluon [TABLE...]

The second needs autogluon.tabular[lightgbm,catboost,xgboost], and not kstack.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from suite import error, split, tables


def with_kstack(table, train, test, folder, seconds):
    """The whole command, from the start of Python to the written submission."""
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    options = ["--target", table.target, "--metric", table.metric, "--time-limit", str(seconds)]
    start = time.perf_counter()
    command = [sys.executable, "-m", "kstack", "run", ".", *options]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    taken = time.perf_counter() - start
    return pd.read_csv(folder / "submission.csv").iloc[:, 1:].squeeze(), taken


def with_autogluon(table, train, test, folder, seconds):
    """Fitting and predicting, without the imports."""
    from autogluon.tabular import TabularPredictor

    metric = {"auc": "roc_auc", "logloss": "log_loss"}.get(table.metric, table.metric)
    task = {"auc": "binary", "logloss": "multiclass", "rmse": "regression"}[table.metric]
    start = time.perf_counter()
    predictor = TabularPredictor(table.target, task, metric, path=str(folder), verbosity=0)
    predictor.fit(train, presets="best_quality", dynamic_stacking=False, time_limit=seconds)
    if task == "regression":
        predicted = predictor.predict(test)
    else:
        predicted = predictor.predict_proba(test).sort_index(axis=1)
        predicted = predicted.iloc[:, 1] if task == "binary" else predicted
    return predicted, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(tables()))
    parser.add_argument("--autogluon", action="store_true")
    arguments = parser.parse_args()
    fit, seconds = (with_autogluon, 60) if arguments.autogluon else (with_kstack, 30)
    ratios = []
    print("| Table | Error | Of suite.csv's | Seconds |\n|---|---|---|---|")
    for table in map(tables().get, arguments.names):
        train, test, y = split(table)
        with TemporaryDirectory() as folder:
            predicted, taken = fit(table, train, test, Path(folder), seconds)
        own = error(table.metric, y, predicted)
        ratios.append(own / table.autogluon_error)
        print(f"| {table.name} | {own:.5g} | {ratios[-1]:.3f} | {taken:.1f} |", flush=True)
    wins = sum(ratio < 1 for ratio in ratios)
    print(f"Geometric mean {np.exp(np.log(ratios).mean()):.3f}; lower on {wins} of {len(ratios)}.")


if __name__ == "__main__":
    main()
