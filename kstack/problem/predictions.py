"""One member's predictions, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from kstack.problem.folds import Folds
from kstack.problem.kinds import TAKES, cut_points
from kstack.problem.problem import Problem
from kstack.problem.types import Array, Kind, Rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictions:
    """What ``stack[name]`` returns.

    Attributes
    ----------
    oof, test : ndarray
        Read-only, in the row order given: 1-D for a binary or regression target, else a column
        per class or per target. ``oof`` is NaN where no split validates the row, and ``test``
        is None in a stack without test rows.
    kind : {"probability", "margin", "label", "value"}
        Labels are held as indicators: 1 for the class that was predicted and 0 for the others.
    weights : Series or None
        A combiner's weights, by member name.
    """

    name: str
    oof: Array
    test: Array | None
    kind: Kind
    problem: Problem
    folds: Folds
    source: Literal["fitted", "cached"]
    threshold: float = 0.5
    weights: pd.Series | None = None
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    #: Each split's own predictions, kept where repeated folds make ``oof`` a mean of several.
    by_split: Sequence[Array] | None = None

    def __post_init__(self) -> None:
        for values in (self.oof, self.test):
            if values is not None:
                values.setflags(write=False)

    def __repr__(self) -> str:
        return (
            f"<Predictions {self.name!r}: {self.kind}, {self.problem.metric.name} "
            f"{self.score:.5f} on {self.covered.sum():,} rows>"
        )

    @property
    def classes(self) -> Array | None:
        """The labels in sorted order, the last being the positive class; None for regression."""
        return None if self.problem.task == "regression" else self.problem.targets[0].classes

    @property
    def decision(self) -> float | Array | None:
        """The threshold or the cut points that turn predictions into labels, if any."""
        if self.problem.metric.needs != "label" or self.problem.task == "multiclass":
            return None
        return self.threshold if self.classes is not None else cut_points(self.problem.targets[0])

    @cached_property
    def covered(self) -> Array:
        """Whether each row has an out-of-fold value."""
        return np.asarray(~np.isnan(self.oof if self.oof.ndim == 1 else self.oof[:, 0]))

    @property
    def scorable(self) -> bool:
        """Whether the metric takes this kind of prediction."""
        return self.kind in TAKES[self.problem.metric.needs]

    @cached_property
    def score(self) -> float:
        """The metric on all out-of-fold rows pooled; NaN where it refuses this kind."""
        return self.score_on(np.flatnonzero(self.covered))

    @cached_property
    def fold_scores(self) -> Array:
        """The metric on each split's validation rows."""
        own: Sequence[Array | None] = self.by_split or [None] * len(self.folds)
        pairs = zip(self.folds.splits, own, strict=True)
        return np.array([self.score_on(valid, predicted) for (_, valid), predicted in pairs])

    def score_on(self, rows: Rows, predicted: Array | None = None) -> float:
        """The metric on some of the covered rows."""
        if not self.scorable:
            return np.nan
        predicted = self.oof[rows] if predicted is None else predicted
        return self.problem.score(predicted, rows, self.threshold)


def common_rows(members: Sequence[Predictions]) -> Array:
    """Whether each row has an out-of-fold value from every member."""
    return np.asarray(np.logical_and.reduce([member.covered for member in members]))


def best_of(members: Sequence[Predictions]) -> Predictions:
    """The member with the best score on the rows that all of them cover."""
    rows = np.flatnonzero(common_rows(members))
    sign = 1 if members[0].problem.metric.greater_is_better else -1
    scores = [m.score if m.covered.sum() == len(rows) else m.score_on(rows) for m in members]
    return members[int(np.nan_to_num(sign * np.array(scores), nan=-np.inf).argmax())]
