"""A target column, and the task that it poses."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, some, suggest
from kstack.problem.ids import as_text, text_of
from kstack.problem.tables import recode
from kstack.problem.types import Array, Task

#: With nothing else to go on, whole numbers with more distinct values than this are quantities.
_MOST_CLASSES = 20


@dataclass(frozen=True, eq=False)
class Target:
    """One column to predict.

    ``y`` holds values for regression, and otherwise positions in ``classes``, the user's labels
    in sorted order. A regression target has ``classes`` only where it is scored as ordered labels.
    """

    name: str
    task: Task
    y: Array
    classes: Array | None

    @property
    def labels(self) -> Array:
        """``classes``, for code that runs only where there are some."""
        assert self.classes is not None
        return self.classes

    def codes(self, y: Array) -> Array:
        """Positions in ``classes``, also for a regression on ordered labels."""
        return np.searchsorted(self.labels, y) if self.task == "regression" else y

    def encode(self, column: pd.Series, where: str) -> Array:
        """More values of this target, in the form of ``y``."""
        _refuse_gaps(column, where)
        if self.task == "regression":
            return _values(column, where)
        codes = recode(column, pd.Index([text_of(label) for label in self.labels]))
        if (codes < 0).any():
            raise KstackError(
                f"{where} has labels that {self.name!r} does not: "
                f"{some(column[codes < 0].unique())}. Map them to {some(self.labels)}."
            )
        return codes


def make_target(column: pd.Series, task: str | None, allowed: tuple[Task, ...] | None) -> Target:
    """Read a target. ``allowed`` holds the tasks that the metric scores, the likeliest first."""
    name = str(column.name)
    where = f"The target {name!r}"
    _refuse_gaps(column, where)
    if task is None and allowed and allowed[0] == "regression" and column.iloc[:100].nunique() > 1:
        return Target(name, "regression", _values(column, where), None)  # No need to count values.
    column = _plain(column)
    n_distinct = column.nunique()
    if n_distinct < 2:
        raise KstackError(f"{where} is {column.iloc[0]} in every row. Is it the right column?")
    if task is not None and task not in get_args(Task):
        raise KstackError(f"There is no task {task!r}. {suggest(task, get_args(Task))}")

    if task is not None:
        regression = task == "regression"
    elif allowed is not None:
        regression = allowed[0] == "regression"
    else:
        many = n_distinct > min(_MOST_CLASSES, len(column) // 2)
        kind = column.dtype.kind
        regression = n_distinct > 2 and (kind == "f" or (kind in "iu" and many))
    if regression:
        return Target(name, "regression", _values(column, where), None)

    found: Task = "binary" if n_distinct == 2 else "multiclass"
    if task not in (None, found):
        raise KstackError(
            f"task={task!r}, but {name!r} has {n_distinct:,} distinct values. Use task={found!r}."
        )
    if n_distinct > max(_MOST_CLASSES, len(column) // 2):
        raise KstackError(
            f"{where} has {n_distinct:,} distinct values in {count(len(column), 'row')} "
            f"({some(column.unique(), 3)}), too many to be classes. If it is a quantity, make it "
            "numeric and choose a regression metric such as 'rmse'."
        )
    codes, classes = pd.factorize(column, sort=True)
    return Target(name, found, codes, np.asarray(classes))


def _refuse_gaps(column: pd.Series, where: str) -> None:
    floats = column.dtype == np.float64 or column.dtype == np.float32
    gaps = column.index[~np.isfinite(column) if floats else column.isna()]
    if len(gaps):
        raise KstackError(
            f"{where} is missing or infinite in {count(len(gaps), 'row')} "
            f"({gaps.name or 'rows, counted from 0'}: {some(gaps)}). Drop or fill those rows."
        )


def _plain(column: pd.Series) -> pd.Series:
    """The column as booleans, integers, floats or text, so that a label 1 never becomes 1.0."""
    column = pd.Series(column.to_numpy()).infer_objects()
    if column.dtype.kind == "f" and (column % 1 == 0).all() and column.abs().max() < 2**53:
        return column.astype(np.int64)
    return column if column.dtype.kind in "biuf" else pd.Series(as_text(column), dtype=object)


def _values(column: pd.Series, where: str) -> Array:
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, copy=True)
    if (bad := ~np.isfinite(values)).any():
        raise KstackError(
            f"{where} holds text ({some(column[bad].unique(), 3)}), but regression "
            "needs numbers. Map it to numbers, or choose a classification metric."
        )
    return values
