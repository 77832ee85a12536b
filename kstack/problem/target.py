"""A target column, and the task that it poses."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, some, suggest
from kstack.problem.amounts import Amounts, is_word
from kstack.problem.column_types import is_marker
from kstack.problem.ids import as_text, text_of, texts_of
from kstack.problem.tables import recode
from kstack.problem.types import Array, Task

#: With nothing else to go on, whole numbers with more distinct values than this are quantities.
_MOST_CLASSES = 20
#: The tasks of a metric that scores labels by their order, as qwk does.
ORDINAL_TASKS: tuple[Task, ...] = ("regression", "binary", "multiclass")
#: The tasks of a metric that scores amounts as well as classes, as gini does.
RANKING_TASKS: tuple[Task, ...] = ("binary", "regression", "multiclass")


@dataclass(frozen=True, eq=False)
class Target:
    """One column to predict.

    ``y`` holds values for regression, and otherwise positions in ``classes``, the user's labels.
    They are sorted, unless the positive class or an ordered category says otherwise. A regression
    target has ``classes`` only where it is scored as ordered labels.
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

    @property
    def sorted_order(self) -> Array:
        """The positions in ``classes`` that sort them, as scikit-learn does."""
        return np.argsort(self.labels, kind="stable")

    @property
    def is_sorted(self) -> bool:
        return bool((self.labels[:-1] < self.labels[1:]).all())

    @property
    def on_positions(self) -> bool:
        """Whether it is a regression on ordered labels that are not rising integers."""
        if self.task != "regression" or self.classes is None:
            return False
        return not (self.classes.dtype.kind in "iu" and self.is_sorted)

    @property
    def values(self) -> Array:
        """The number that stands for each label in a regression on ordered labels."""
        return np.arange(len(self.labels)) if self.on_positions else self.labels

    def codes(self, y: Array) -> Array:
        """Positions in ``classes``, also for a regression on ordered labels."""
        return np.searchsorted(self.values, y) if self.task == "regression" else y

    def encode(self, column: pd.Series, where: str) -> Array:
        """More values of this target, in the form of ``y``."""
        _refuse_gaps(column, where)
        if self.task == "regression" and not self.on_positions:
            return _values(column, where)
        codes = recode(column, pd.Index([text_of(label) for label in self.labels]))
        if (codes < 0).any():
            raise KstackError(
                f"{where} has labels that {self.name!r} does not: "
                f"{some(column[codes < 0].unique())}. Map them to {some(self.labels)}."
            )
        return codes.astype(np.float64) if self.on_positions else codes


def make_target(column: pd.Series, task: str | None, allowed: tuple[Task, ...] | None) -> Target:
    """Read a target. ``allowed`` holds the tasks that the metric scores, the likeliest first."""
    name = str(column.name)
    where = f"The target {name!r}"
    _refuse_gaps(column, where)
    if allowed == ORDINAL_TASKS:
        return _ordinal_target(column, task)
    if task is None and allowed and allowed[0] == "regression" and column.iloc[:100].nunique() > 1:
        return Target(name, "regression", _values(column, where), None)  # No need to count values.
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    column = _plain(column)
    n_distinct = column.nunique()
    if n_distinct < 2:
        raise KstackError(f"{where} is {column.iloc[0]} in every row. Is it the right column?")
    if task is not None and task not in get_args(Task):
        raise KstackError(f"There is no task {task!r}. {suggest(task, get_args(Task))}")

    if task is not None:
        regression = task == "regression"
    elif allowed == RANKING_TASKS:
        # Three whole numbers, such as 0, 1 and 2, are more often classes than amounts.
        amounts = n_distinct > (2 if column.dtype.kind == "f" else 3)
        regression = amounts and column.dtype.kind in "iuf" and not categorical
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


def holds_amounts(column: pd.Series, *, classification: bool = False) -> bool:
    """Whether a target of text is a quantity. Labels such as 10% or 12A stay as they are written.

    Under ``classification``, only numbers with markers such as "?" among them are read as numbers.
    """
    texts = pd.Series(texts_of(column.dropna().unique()))
    markers = is_marker(texts)
    amounts = Amounts(texts[~markers][:1000])
    if markers.all() or amounts.has_digits.mean() < 0.9:
        return False
    if not amounts.units and markers.any():
        return True
    if classification:
        return False
    if is_word(amounts.unit):
        return len(texts) > max(_MOST_CLASSES, len(column) // 2)
    return len(texts) > _MOST_CLASSES or bool(not amounts.units and amounts.decimal_marks())


def _ordinal_target(column: pd.Series, task: str | None) -> Target:
    """Read a target whose labels are in the order of its categories, or else of their numbers."""
    ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
    if not ordered:
        numbers = pd.to_numeric(_plain(column), errors="coerce")
        if numbers.hasnans and column.nunique() > 2:
            raise KstackError(
                f"The metric scores labels by their order, and those of {column.name!r} "
                f"({some(column.unique())}) have none. Replace them by 0, 1, 2 and so on, or make "
                "it pd.Categorical(column, categories=[lowest, ..., highest], ordered=True)."
            )
        if task == "regression" or (task is None and not numbers.hasnans):
            return make_target(column, task, ("regression",))
    target = make_target(column, None if task == "regression" else task, ("binary", "multiclass"))
    if target.task == "binary" and (task == "binary" or not ordered):
        return target  # Two classes score the same in either order.
    ranks = column.cat.codes if ordered else numbers
    order = np.argsort(ranks.groupby(target.y).first().to_numpy(), kind="stable")
    target = replace(target, y=np.argsort(order)[target.y], classes=target.labels[order])
    if task == "multiclass":
        return target
    target = replace(target, task="regression")
    return replace(target, y=target.values[target.y].astype(np.float64))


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
