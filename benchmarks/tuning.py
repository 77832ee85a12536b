"""`Stack.tune` against a hand-written Optuna objective, and what its options add.

python benchmarks/tuning.py race [TABLE...]
python benchmarks/tuning.py options|second [TABLE...]
"""

import argparse
import time
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import optuna
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from suite import error, split, tables

from kstack import BestWeights, Model, Stack
from kstack.presets.transformers import OneHotImputer
from kstack.tuning.spaces import built_in

TRIALS = 50


def booster(table, seed):
    cls = LGBMRegressor if table.metric == "rmse" else LGBMClassifier
    return cls(n_estimators=150, random_state=seed, n_jobs=1, verbosity=-1)


def by_hand(table, train, folds, seed, peer):
    """Each trial's error and when it was known, with "folds" or "trials" sharing the cores."""
    X, y = train.drop(columns=table.target), train[table.target]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    model, method = booster(table, seed), "predict" if table.metric == "rmse" else "predict_proba"
    space, found, start = built_in("m", Model(model)), [], time.perf_counter()

    def objective(trial):
        own = booster(table, seed).set_params(**space(trial))
        oof = cross_val_predict(own, X, y, cv=folds, method=method, n_jobs=1 + (peer == "folds"))
        own_error = error(table.metric, y, oof[:, 1] if table.metric == "auc" else oof)
        found.append((own_error, time.perf_counter() - start))
        return own_error

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial({name: model.get_params()[name] for name in space.dimensions})
    study.optimize(objective, TRIALS, n_jobs=1 + (peer == "trials"))
    return np.array(found)


def race(table, seed):
    train = split(table)[0]
    with TemporaryDirectory() as cache:
        start = time.perf_counter()
        options = {"metric": table.metric, "seed": seed, "cache": cache, "verbose": False}
        stack = Stack(train, target=table.target, **options).add_level({"m": booster(table, seed)})
        study = stack.tune("m", n_trials=TRIALS)
        seconds, best, trials = time.perf_counter() - start, study.best_value, study.trials
    ours = 1 - best if table.metric == "auc" else best
    errors, times = by_hand(table, train, stack.folds, seed, "folds").T
    return {
        "seconds": seconds,
        "folds a trial": np.mean([len(trial.intermediate_values) for trial in trials]),
        "times faster": times[-1] / seconds,
        "than with two trials at once": by_hand(table, train, stack.folds, seed, "trials")[-1, 1]
        / seconds,
        "error ratio": ours / errors.min(),
        "at equal time": ours / errors[times <= max(seconds, times[0])].min(),
    }


def options(table, seed, second=False):
    """The held-out error of a blend of a booster, a forest and a linear model, over untuned.

    As ``second``, the booster stands beside another that has been tuned already.
    """
    train, test, y = split(table)
    regression = table.metric == "rmse"
    last = Ridge() if regression else LogisticRegression()
    members = {
        "m": booster(table, seed),
        "forest": (ExtraTreesRegressor if regression else ExtraTreesClassifier)(
            40, min_samples_leaf=3
        ),
        "linear": make_pipeline(OneHotImputer(), StandardScaler(), last),
    }
    if second:
        members["first"] = booster(table, seed + 100)
    ways = {"solo": {}, "solo, keep=5": {"keep": 5}, "stack": {"goal": "stack"}}
    ways["stack, keep=5"] = {"goal": "stack", "keep": 5}
    ways = {name: way for name, way in ways.items() if not (second and "keep" in way)}
    with TemporaryDirectory() as cache:
        given = {"metric": table.metric, "seed": seed, "cache": cache, "verbose": False}
        stack = Stack(train, test, target=table.target, **given)

        def held_out(way):
            stack.add_level(members).add_level([BestWeights()])
            if second:
                stack.tune("first", n_trials=TRIALS)
            if way is not None:
                stack.tune("m", n_trials=TRIALS, **way)
            return error(table.metric, y, stack.run().final.test)

        untuned = held_out(None)
        return {name: held_out(way) / untuned for name, way in ways.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["race", "options", "second"])
    parser.add_argument(
        "names", nargs="*", default=["concrete", "spaceship", "california", "adult"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    measure = {"race": race, "options": options, "second": partial(options, second=True)}[
        arguments.what
    ]
    for name in arguments.names:
        runs = [measure(tables()[name], seed) for seed in range(arguments.seeds)]
        means = (f"{key} {np.mean([run[key] for run in runs]):.4f}" for key in runs[0])
        print(f"{name}: {'; '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
