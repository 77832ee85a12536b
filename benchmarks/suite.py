"""The ten labelled tables that the benchmarks share, each with a quarter of its rows held out."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

DATA = Path(__file__).parent.parent.parent / "shared" / "data"


def tables():
    """The rows of suite.csv, by name."""
    return {row.name: row for row in pd.read_csv(DATA / "suite.csv").itertuples(index=False)}


def split(table):
    """The training rows, the held-out features and their target."""
    frame = pd.read_csv(DATA / table.file)
    frame = frame if pd.isna(table.drop) else frame.drop(columns=table.drop)
    order = np.random.RandomState(0).permutation(len(frame))
    held, train = (frame.iloc[rows] for rows in np.split(order, [len(frame) // 4]))
    held = held.reset_index(drop=True)
    return train.reset_index(drop=True), held, held.pop(table.target)


def error(metric, y, predicted):
    """1 - AUC, log loss or RMSE. Class columns are in sorted order."""
    if metric == "auc":
        return 1 - roc_auc_score(y, predicted)
    return (log_loss if metric == "logloss" else root_mean_squared_error)(y, predicted)
