"""A target column: its task, its classes, and the features that leak it."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd
from scipy import sparse

from kstack._typing import Array, Rows, Table, TaskType
from kstack.data.amounts import Amounts, is_word_unit
from kstack.data.column_types import is_missing_marker
from kstack.data.ids import as_text, text_of, texts_of
from kstack.data.tables import recode, subsample, take
from kstack.exceptions import KstackError
from kstack.messages import count, some, suggest

#: With nothing else to go on, whole numbers with more distinct values than this are quantities.
_MAX_CLASSES = 20
#: The tasks of a metric that scores labels by their order, as qwk does.
ORDINAL_TASKS: tuple[TaskType, ...] = ("regression", "binary", "multiclass")
#: The tasks of a metric that scores amounts as well as classes, as gini does.
RANKING_TASKS: tuple[TaskType, ...] = ("binary", "regression", "multiclass")
#: The tasks of a metric that scores only the order of the rows, as ndcg does.
ORDER_TASKS: tuple[TaskType, ...] = ("binary", "regression")
_PROBABILITY_WORDS = "p|pr|prob|proba|probability|pred|predicted|prediction|score|likelihood"
#: Words that may stand beside a label in a column's name, and leave its meaning as it is.
_NEUTRAL_WORDS = f"{_PROBABILITY_WORDS}|is|has|was|of|flag|label|target|class|indicator|y"
#: A column with more levels than this, or with fewer rows for each, may be an id of some kind.
_MAX_LEVELS, _MIN_ROWS_PER_LEVEL = 100, 20
#: If fewer rows differ from the target's most frequent value, a column may be perfect by chance.
_MIN_MINORITY_ROWS = 8
#: Columns are screened first on this many rows with that value, and as many without it.
_SCREENING_ROWS = 250


@dataclass(frozen=True, eq=False)
class Target:
    """One column to predict.

    ``y`` holds values for regression, and otherwise positions in ``classes``, the user's labels.
    They are sorted, unless the positive class or an ordered category says otherwise. A regression
    target has ``classes`` only where it is scored as ordered labels. For a fit on all the targets
    at once, ``y`` has a column for each.
    """

    name: str
    task: TaskType
    y: Array
    classes: Array | None
    #: Which rows have a label, if some have none. For those, ``y`` holds an arbitrary one.
    labelled: Array | None = None

    @property
    def labels(self) -> Array:
        """``classes``, for code that runs only where there are some."""
        assert self.classes is not None
        return self.classes

    @property
    def n_outputs(self) -> int:
        """How many numbers a prediction has: one for each of three or more classes, or else one."""
        if self.y.ndim == 2:
            return int(self.y.shape[1])
        return len(self.labels) if self.task == "multiclass" else 1

    @property
    def sorted_order(self) -> Array:
        """The positions in ``classes`` that sort them, as scikit-learn does."""
        return np.argsort(self.labels, kind="stable")

    @property
    def is_sorted(self) -> bool:
        """Whether ``classes`` is in scikit-learn's order."""
        return bool((self.labels[:-1] < self.labels[1:]).all())

    @property
    def on_positions(self) -> bool:
        """Whether it regresses on the positions of ordered labels that are not rising integers."""
        if self.task != "regression" or self.classes is None:
            return False
        return not (self.classes.dtype.kind in "iu" and self.is_sorted)

    @property
    def values(self) -> Array:
        """The number that stands for each label in a regression on ordered labels."""
        return np.arange(len(self.labels)) if self.on_positions else self.labels

    def has_label(self, rows: Rows) -> Array | slice:
        """An index that picks, from an array for ``rows``, those that have a label."""
        return slice(None) if self.labelled is None else self.labelled[rows]

    def labelled_rows(self, rows: Rows) -> Rows:
        """Those of ``rows`` that have a label."""
        return rows[self.has_label(rows)]

    def without_rows(self) -> "Target":
        """The target as a fitted model holds it, since a model may be kept and saved."""
        return replace(self, y=self.y[:0].copy(), labelled=None)

    def codes(self, y: Array) -> Array:
        """Positions in ``classes``, also for a regression on ordered labels."""
        return np.searchsorted(self.values, y) if self.task == "regression" else y

    def encode(self, column: pd.Series, where: str) -> Array:
        """Encode more values of this target, such as those of extra rows, as ``y`` is encoded."""
        _refuse_missing(column, where)
        if self.task == "regression" and not self.on_positions:
            return _as_floats(column, where)
        codes = recode(column, pd.Index([text_of(label) for label in self.labels]))
        if (codes < 0).any():
            raise KstackError(
                f"{where} has labels that {self.name!r} does not: "
                f"{some(column[codes < 0].unique())}. Map them to {some(self.labels)}."
            )
        return codes.astype(np.float64) if self.on_positions else codes


def make_target(
    column: pd.Series, task: str | None, allowed: tuple[TaskType, ...] | None
) -> Target:
    """Read a target. ``allowed`` holds the tasks that the metric scores, the likeliest first."""
    name = str(column.name)
    where = f"The target {name!r}"
    _refuse_missing(column, where)
    if allowed == ORDINAL_TASKS:
        return _ordinal_target(column, task)
    if task is None and allowed and allowed[0] == "regression" and column.iloc[:100].nunique() > 1:
        # The metric settles the task, so there is no need to count the distinct values.
        return Target(name, "regression", _as_floats(column, where), None)
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    column = _plain_labels(column)
    n_distinct = column.nunique()
    if n_distinct < 2:
        raise KstackError(f"{where} is {column.iloc[0]} in every row. Is it the right column?")
    if task is not None and task not in get_args(TaskType):
        raise KstackError(f"There is no task {task!r}. {suggest(task, get_args(TaskType))}")

    if task is None:
        regression = _looks_like_regression(column, n_distinct, allowed, categorical)
    else:
        regression = task == "regression"
    if regression:
        return Target(name, "regression", _as_floats(column, where), None)

    found: TaskType = "binary" if n_distinct == 2 else "multiclass"
    if task not in (None, found):
        raise KstackError(
            f"task={task!r}, but {name!r} has {n_distinct:,} distinct values. Use task={found!r}."
        )
    if n_distinct > max(_MAX_CLASSES, len(column) // 2):
        raise KstackError(
            f"{where} has {n_distinct:,} distinct values in {count(len(column), 'row')} "
            f"({some(column.unique(), 3)}), too many to be classes. If it is a quantity, make it "
            "numeric and choose a regression metric such as 'rmse'."
        )
    codes, classes = pd.factorize(column, sort=True)
    return Target(name, found, codes, np.asarray(classes))


def make_partial_target(
    column: pd.Series, task: str | None, allowed: tuple[TaskType, ...] | None
) -> Target:
    """As `make_target`, for a column in which some rows may have no label."""
    labelled = column.notna().to_numpy()
    if labelled.all():
        return make_target(column, task, allowed)
    if not labelled.any():
        raise KstackError(f"The target {column.name!r} is missing in every row. Name another.")
    target = make_target(column[labelled], task, allowed)
    y = np.full(len(column), target.y[0])
    y[labelled] = target.y
    return replace(target, y=y, labelled=labelled)


def with_positive_class(target: Target, pos_label: Hashable | None) -> Target:
    """The target with ``pos_label`` as its last class, or else any label that it is named after."""
    if target.task != "binary":
        if pos_label is not None:
            raise KstackError(
                f"pos_label= (--pos-label) is for two classes, and {target.name!r} is read as "
                f"{target.task}. Leave it out."
            )
        return target
    labels = target.labels.tolist()
    if pos_label is None:
        pos_label = label_named(target.name, labels)
    texts = [text_of(label) for label in labels]
    if pos_label is None or text_of(pos_label) == texts[1]:
        return target
    if text_of(pos_label) != texts[0]:
        raise KstackError(
            f"pos_label={pos_label!r} (--pos-label) is not a label of {target.name!r}. Choose "
            f"from: {some(texts)}."
        )
    return replace(target, y=1 - target.y, classes=target.labels[::-1].copy())


def label_named(column: Hashable, labels: Iterable[Hashable]) -> Hashable | None:
    """The label that a column is named after, if there is just one.

    >>> [label_named(name, ["fraud", "legit"]) for name in ("isFraud", "P(legit)", "class")]
    ['fraud', 'legit', None]
    """
    name, found = _words(column), []
    for label in labels:
        text = " ?".join(_words(text_of(label)).split())
        pattern = f"({_PROBABILITY_WORDS})( of)? {text}|{text} ({_PROBABILITY_WORDS})"
        # A column called 0 or is_1 says nothing about the labels 0 and 1.
        if isinstance(label, str) and not label.isdecimal():
            pattern += f"|(({_NEUTRAL_WORDS}) )*(is|has)?{text}( ({_NEUTRAL_WORDS}))*"
        if text and re.fullmatch(pattern, name):
            found.append(label)
    return found[0] if len(found) == 1 else None


def holds_amounts(column: pd.Series, *, classification: bool = False) -> bool:
    """Whether a target of text is a quantity. Labels such as 10% or 12A stay as they are written.

    Under ``classification``, only numbers with markers such as "?" among them are read as numbers.
    """
    texts = pd.Series(texts_of(column.dropna().unique()))
    markers = is_missing_marker(texts)
    amounts = Amounts(texts[~markers][:1000])
    if markers.all() or amounts.has_digits.mean() < 0.9:
        return False
    if not amounts.units and markers.any():
        return True
    if classification:
        return False
    if is_word_unit(amounts.unit):
        return len(texts) > max(_MAX_CLASSES, len(column) // 2)
    return len(texts) > _MAX_CLASSES or bool(not amounts.units and amounts.decimal_marks())


def perfect_predictors(X: Table, target: Target, groups: pd.Index | None) -> Iterator[Hashable]:
    """The columns of ``X`` that leak the target: each alone determines it in every row."""
    y = target.y
    if target.labelled is not None:
        X, y = take(X, np.flatnonzero(target.labelled)), y[target.labelled]
    values, counts = np.unique(subsample(y), return_counts=True)
    common = y == values[counts.argmax()]
    if np.count_nonzero(~common) < _MIN_MINORITY_ROWS:
        return
    max_levels = min(_MAX_LEVELS, len(y) // _MIN_ROWS_PER_LEVEL)
    if groups is not None:
        max_levels = min(max_levels, len(groups) // 2)
    n_classes = 0 if target.classes is None else len(target.classes)
    max_levels = max(max_levels, n_classes)

    rows = np.concatenate(
        [subsample(np.flatnonzero(side), _SCREENING_ROWS) for side in (common, ~common)]
    )
    sample = take(X, rows)
    if sparse.issparse(X):
        # A column's zeros can stand for only one value of the target.
        min_nonzero = len(rows) - np.unique(y[rows], return_counts=True)[1].max()
        candidates = np.flatnonzero(sample.getnnz(axis=0) >= min_nonzero)
        sample = pd.DataFrame(sample[:, candidates].toarray(), columns=candidates.tolist())
    for name, column in pd.DataFrame(sample).items():
        passes_screening = _determines(column, y[rows], max_levels, n_classes)
        if passes_screening and _determines(_dense_column(X, name), y, max_levels, n_classes):
            yield name


def _looks_like_regression(
    column: pd.Series, n_distinct: int, allowed: tuple[TaskType, ...] | None, categorical: bool
) -> bool:
    """Guess the task, where the user gave none, from the metric and the values."""
    kind = column.dtype.kind
    if allowed == RANKING_TASKS:
        # Three whole numbers, such as 0, 1 and 2, are more often classes than amounts.
        max_classes = 2 if kind == "f" else 3
        return n_distinct > max_classes and kind in "iuf" and not categorical
    if allowed == ORDER_TASKS:
        return n_distinct > 2
    if allowed is not None:
        return allowed[0] == "regression"
    many = n_distinct > min(_MAX_CLASSES, len(column) // 2)
    return n_distinct > 2 and (kind == "f" or (kind in "iu" and many))


def _ordinal_target(column: pd.Series, task: str | None) -> Target:
    """Read a target whose labels are in the order of its categories, or else of their numbers."""
    ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
    if not ordered:
        numbers = pd.to_numeric(_plain_labels(column), errors="coerce")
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


def _refuse_missing(column: pd.Series, where: str) -> None:
    floats = column.dtype == np.float64 or column.dtype == np.float32
    missing = column.index[~np.isfinite(column) if floats else column.isna()]
    if len(missing):
        raise KstackError(
            f"{where} is missing or infinite in {count(len(missing), 'row')} "
            f"({missing.name or 'rows, counted from 0'}: {some(missing)}). Drop or fill those rows."
        )


def _plain_labels(column: pd.Series) -> pd.Series:
    """The column as booleans, integers, floats or text, so that a label 1 never becomes 1.0."""
    column = pd.Series(column.to_numpy()).infer_objects()
    if column.dtype.kind == "f" and (column % 1 == 0).all() and column.abs().max() < 2**53:
        return column.astype(np.int64)
    return column if column.dtype.kind in "biuf" else pd.Series(as_text(column), dtype=object)


def _as_floats(column: pd.Series, where: str) -> Array:
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, copy=True)
    if (bad := ~np.isfinite(values)).any():
        raise KstackError(
            f"{where} holds text ({some(column[bad].unique(), 3)}), but regression "
            "needs numbers. Map it to numbers, or choose a classification metric."
        )
    return values


def _words(name: Hashable) -> str:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _dense_column(X: Table, name: Hashable) -> pd.Series:
    if isinstance(X, pd.DataFrame):
        return pd.Series(X[name])
    return pd.Series(X[:, name].toarray().ravel() if sparse.issparse(X) else X[:, name])


def _determines(column: pd.Series, y: Array, max_levels: int, n_classes: int) -> bool:
    """Whether the target is a function of the column, and not just because values are unique."""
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
    if len(levels) <= max_levels:
        return True
    if not ordered:
        # Whether it is missing may still leak the target, as with a cancellation reason.
        return bool(np.ptp(by_level[:-1]) == 0)
    steps = np.diff(by_level[:-1])
    monotone = (steps >= -tolerance).all() or (steps <= tolerance).all()
    return bool(monotone or np.count_nonzero(steps) < n_classes)
