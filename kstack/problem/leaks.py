"""Finding features that give the target away, such as the column that it was made from."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from kstack.problem.likeness import thin
from kstack.problem.problem import Problem
from kstack.problem.tables import take
from kstack.problem.target import Target
from kstack.problem.types import Array, Table

#: A column with more levels than this, or with fewer rows for each, may be an id of some kind.
_MOST_LEVELS, _ROWS_PER_LEVEL = 100, 20
#: With fewer rows off the target's commonest value, a column may be perfect by chance.
_LEAST_ROWS = 8
#: Columns are tried first on this many rows with that value, and as many without.
_SCREENING_ROWS = 250


def perfect_predictors(X: Table, target: Target, problem: Problem) -> Iterator[Hashable]:
    """The columns of ``X`` from each of which the target follows in every row."""
    y = target.y
    values, counts = np.unique(thin(y), return_counts=True)
    common = y == values[counts.argmax()]
    if np.count_nonzero(~common) < _LEAST_ROWS:
        return
    most_levels = min(_MOST_LEVELS, len(y) // _ROWS_PER_LEVEL)
    if problem.group_names is not None:
        most_levels = min(most_levels, len(problem.group_names) // 2)
    n_classes = 0 if target.classes is None else len(target.classes)
    most_levels = max(most_levels, n_classes)

    rows = np.concatenate(
        [thin(np.flatnonzero(side), _SCREENING_ROWS) for side in (common, ~common)]
    )
    sample = take(X, rows)
    if sparse.issparse(X):
        # A column's zeros can stand for only one value of the target.
        least = len(rows) - np.unique(y[rows], return_counts=True)[1].max()
        full = np.flatnonzero(sample.getnnz(axis=0) >= least)
        sample = pd.DataFrame(sample[:, full].toarray(), columns=full.tolist())
    for name, column in pd.DataFrame(sample).items():
        if _determines(column, y[rows], most_levels, n_classes) and _determines(
            _column(X, name), y, most_levels, n_classes
        ):
            yield name


def _column(X: Table, name: Hashable) -> pd.Series:
    if isinstance(X, pd.DataFrame):
        return pd.Series(X[name])
    return pd.Series(X[:, name].toarray().ravel() if sparse.issparse(X) else X[:, name])


def _determines(column: pd.Series, y: Array, most_levels: int, n_classes: int) -> bool:
    """Whether equal values have equal targets, for a reason other than that few are equal."""
    ordered = column.dtype.kind in "biufmM"
    try:
        codes, levels = pd.factorize(column, sort=ordered)
    except TypeError:  # Its cells hold lists.
        return False
    # The target of each level, with that of the missing values last.
    by_level = np.full(len(levels) + 1, np.nan)
    by_level[codes] = y
    # A copy in float32 makes ties of values that differ in their last digits.
    tolerance = 0 if n_classes else min(1e-6 * np.abs(y).max(), 1e-3 * y.std())
    if np.abs(by_level[codes] - y).max() > tolerance:
        return False
    if len(levels) <= most_levels:
        return True
    if not ordered:
        # It may still tell by whether it is filled in, as a reason for cancelling does.
        return bool(np.ptp(by_level[:-1]) == 0)
    steps = np.diff(by_level[:-1])
    monotone = (steps >= -tolerance).all() or (steps <= tolerance).all()
    return bool(monotone or np.count_nonzero(steps) < n_classes)
