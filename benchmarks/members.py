"""Members to blend: simulated ones, and real ones fitted on the tables in ../shared/data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit, softmax
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from xgboost import XGBClassifier, XGBRegressor

from kstack import Stack

DATA = Path(__file__).parents[2] / "shared" / "data"
TABLES = {
    "binary": ("adult/train.csv.gz", "income", []),
    "multiclass": ("dry_bean/Dry_Bean_Dataset.csv.gz", "Class", ["Bean ID"]),
    "regression": ("california_housing/housing.csv", "median_house_value", []),
    "ordinal": ("wine_quality_white/winequality-white.csv", "quality", []),
}


@dataclass
class Members:
    """Predictions to fit a blend on, and predictions for held-out rows."""

    train: list
    y: np.ndarray
    held: list
    y_held: np.ndarray


def simulated(task, rows, count, n_classes=5):
    """Members in five families that share errors, as the models of a real stack do."""
    rng = np.random.default_rng(0)
    total = rows + rows // 2
    shape = (total, n_classes) if task == "multiclass" else (total,)

    def noise(size):
        return size * rng.standard_normal(shape, np.float32)

    signal, shared, families = noise(1.5), noise(0.4), [noise(0.3) for _ in range(5)]
    link = {"binary": lambda s: expit(s - 1), "multiclass": lambda s: softmax(s, axis=1)}
    members = [
        link.get(task, lambda s: s + 3)(
            signal * float(rng.uniform(0.85, 1.05))
            + shared
            + families[k % 5]
            + noise(float(rng.uniform(0.1, 0.5)))
        )
        for k in range(count)
    ]
    if task == "binary":
        y = (rng.random(total) < expit(signal - 1)).astype(int)
    elif task == "multiclass":
        y = (signal + rng.gumbel(size=shape)).argmax(axis=1)
    else:
        y = signal + 3 + rng.standard_normal(total)
        y = y.round().clip(0, 6).astype(int) if task == "ordinal" else y
    return Members([m[:rows] for m in members], y[:rows], [m[rows:] for m in members], y[rows:])


def real(task, cache=".kstack"):
    """30 boosters and forests with random settings. A quarter of the rows is held out."""
    file, target, drop = TABLES[task]
    table = pd.read_csv(DATA / file).drop(columns=drop).sample(frac=1, random_state=0)
    y = table.pop(target).to_numpy()
    y = y if task == "regression" else np.unique(y, return_inverse=True)[1]
    cut, regression = len(y) // 4, task in ("regression", "ordinal")
    rng, models = np.random.RandomState(0), []
    for _ in range(10):
        depth, share = rng.randint(3, 9), rng.uniform(0.3, 0.9)
        boosting = {"n_estimators": 60, "max_depth": depth, "colsample_bytree": share}
        models += [
            (LGBMRegressor if regression else LGBMClassifier)(learning_rate=0.15, **boosting),
            (XGBRegressor if regression else XGBClassifier)(learning_rate=0.2, **boosting),
            (ExtraTreesRegressor if regression else ExtraTreesClassifier)(
                15, min_samples_leaf=depth - 2, max_features=share
            ),
        ]
    task = "regression" if regression else task
    stack = Stack(table[cut:], table[:cut], target=y[cut:], task=task, cache=cache, verbose=False)
    stack.add_level(models).run()
    return Members([stack[n].oof for n in stack], y[cut:], [stack[n].test for n in stack], y[:cut])
