"""What a scout, a small booster fitted on some training rows, says about columns."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kstack.models.anatomy import fresh
from kstack.problem.types import Array, Rows

#: Rarer classes are taken as one, since each class costs a tree or a column.
_MOST_CLASSES = 8
_ROWS_FOR_GAINS = 5000


def some_rows(n_rows: int, most: int, seed: int | None) -> Rows:
    """Up to ``most`` rows, in random order."""
    return np.random.default_rng(seed).choice(n_rows, min(most, n_rows), replace=False)


def simplified(scout: Any, y: Array) -> Array:
    """Values as they are, and classes numbered from the most frequent."""
    if not is_classifier(scout):
        return np.asarray(y, np.float64)
    codes = pd.factorize(np.asarray(y))[0]
    ranks = np.argsort(-np.bincount(codes), kind="stable").argsort()
    return np.asarray(np.minimum(ranks, _MOST_CLASSES - 1)[codes])


def as_columns(y: Array, classes: bool) -> Array:
    """Values in a column, or an indicator for each class. Two classes need only one."""
    if not classes:
        return np.asarray(y, np.float64)[:, None]
    labels = np.unique(y)
    return np.asarray(y[:, None] == labels[int(len(labels) == 2) :], np.float64)


def gains(scout: Any, X: Array, y: Array, seed: int | None) -> Array:
    """How much the scout relies on each column."""
    rows = some_rows(len(X), _ROWS_FOR_GAINS, seed)
    fitted = fresh(scout).fit(X[rows], simplified(scout, y[rows]))
    return np.asarray(fitted.feature_importances_, np.float64)


def residuals(scout: Any, X: Array, y: Array) -> Array:
    """What the scout leaves unexplained in the rows that it is fitted on, as columns."""
    y, classes = simplified(scout, y), is_classifier(scout)
    fitted, wanted = fresh(scout).fit(X, y), as_columns(y, classes)
    said = fitted.predict_proba(X) if classes else fitted.predict(X)[:, None]
    return np.asarray(wanted - said[:, -wanted.shape[1] :])
