"""``pseudo_labels=``: the test rows, labelled by a teacher, as rows to learn from.

`engine.nesting` sees to it that each split's teachers have seen none of its validation labels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import has_fit_parameter

from kstack._typing import Array, Batch, Rows, Subset, Table
from kstack.data.tables import take_batch
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.base import LevelData
from kstack.members.introspection import (
    booster_for,
    is_function,
    is_pipeline,
    iter_estimators,
    last_step,
    may_learn_from_labels,
)
from kstack.members.preprocessing import is_text
from kstack.scoring.kinds import GET_PROBABILITIES, to_log

#: A soft label leaves out the classes that are less likely than this.
_MIN_PROBABILITY = 1e-3


@dataclass(frozen=True, eq=False)
class PseudoRows:
    """Test rows with labels. They are copied out only inside a fit."""

    test: Batch
    #: Positions in ``test``. A row with a soft label is there once for each class.
    rows: Rows
    y: Array
    weights: Array | None

    def subset(self) -> Subset:
        X, offset, meta = take_batch(self.test, self.rows)
        # The test rows' groups are not known, so each is a group that no other row is in.
        return Subset(X, self.y, self.weights, offset, -1 - self.rows, meta)


def teacher_predictions(
    level: LevelData, names: Sequence[str], number: int | None, *, log: bool
) -> Array:
    """The mean of some teachers' test predictions: for target ``number``, or for all."""
    predictions = []
    for name in names:
        teacher = level.teachers[name]
        if teacher.kind in ("margin", "rank"):
            raise KstackError(
                f"Its teacher {name!r} predicts {teacher.kind}s, which are no labels. "
                f"{GET_PROBABILITIES}, or name another."
            )
        assert teacher.test is not None
        values = teacher.test if number is None else level.dataset.by_target(teacher.test)[number]
        predictions.append(to_log(values) if log else values)
    mean = np.mean(predictions, axis=0, dtype=np.float64)
    return np.asarray(np.expm1(mean) if log else mean)


def takes_soft_labels(estimator: BaseEstimator, X: Table, fit_params: Mapping[str, Any]) -> bool:
    """Whether all that learns from the labels goes by the rows' weights, and not their number."""
    last = last_step(estimator)
    if is_function(last) or any(name.endswith("sample_weight") for name in fit_params):
        return False
    steps = [part for part in iter_estimators(estimator) if not is_pipeline(part)]
    if any(may_learn_from_labels(step) for step in steps if step is not last):
        return False
    if getattr(last, "class_weight", None) == "balanced":
        return False
    if booster := booster_for(last):
        columns = X.items() if isinstance(X, pd.DataFrame) else ()
        has_text = last is not estimator or any(is_text(column) for _, column in columns)
        return booster.takes_soft_labels(last, has_text=has_text)
    is_wrapper = len(list(iter_estimators(last))) > 1
    return not is_wrapper and has_fit_parameter(last, "sample_weight")


def pseudo_rows(
    test: Batch,
    predicted: Array,
    target: Target,
    *,
    classifies: bool,
    soft: bool,
    weight: float,
    confidence: float | None,
) -> PseudoRows:
    """The rows that a student learns, from its teachers' predictions for them.

    A classifier gets a ``soft`` label as a weighted copy of the row for each class, which under log
    loss is the same thing. Any other student learns the predictions as they are.
    """
    rows = np.arange(len(predicted))
    if confidence is not None:
        rows = rows[_confidence(predicted, target) >= confidence]
    y, weights = predicted[rows], np.full(len(rows), float(weight))
    if classifies and target.task == "regression":
        y = target.values[np.abs(y[:, None] - target.values).argmin(axis=1)].astype(float)
    elif classifies and soft and target.y.ndim == 1:
        by_class = y if y.ndim == 2 else np.column_stack([1 - y, y])
        kept, y = np.nonzero(by_class >= _MIN_PROBABILITY)
        return PseudoRows(test, rows[kept], y, weight * by_class[kept, y])
    elif classifies:
        y = y.argmax(axis=1) if target.task == "multiclass" else (y > 0.5).astype(np.intp)
    return PseudoRows(test, rows, y, None if weight == 1 else weights)


def _confidence(probabilities: Array, target: Target) -> Array:
    """The probability of each row's likeliest class; of several targets, the least such."""
    if target.task == "multiclass":
        return np.asarray(probabilities.max(axis=1))
    likeliest = np.maximum(probabilities, 1 - probabilities)
    return np.asarray(likeliest.reshape(len(likeliest), -1).min(axis=1))
