"""One member's predictions, and their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from kstack.messages import KstackError
from kstack.problem.decisions import Decision, decide, default_decision, fit_decision, is_fitted_for
from kstack.problem.folds import Folds
from kstack.problem.kinds import TAKES, gaps_in
from kstack.problem.likeness import correlation, wider_than_test
from kstack.problem.problem import Problem, side_by_side
from kstack.problem.splitting import folds_within
from kstack.problem.types import Array, Kind, Rows

#: The notes on a score that selection has flattered, and on those that are built on it.
TUNING_NOTES = TUNED, BUILT_ON_TUNED = "tuned: selected on these folds", "built on tuned members"
#: How the caveat ends that names features which give the target away.
PERFECT = "alone predicts the target perfectly"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictions:
    """What ``stack[name]`` returns.

    Attributes
    ----------
    oof, test : ndarray
        Read-only, in the row order given: 1-D for a binary or regression target, else a column
        per class or per target. ``oof`` is NaN where no split validates the row, and ``test``
        is None in a stack without test rows.
    kind : {"probability", "margin", "rank", "label", "value"}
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
    source: Literal["fitted", "cached", "imported"]
    threshold: float = 0.5
    weights: pd.Series | None = None
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    #: Notes that also hold for whatever is built on these predictions.
    caveats: tuple[str, ...] = ()
    #: Each split's own predictions, kept where repeated folds make ``oof`` a mean of several.
    by_split: Sequence[Array] | None = None
    #: Where they were kept: for each target, a function that predicts what the member sees,
    #: on so many cores.
    models: Sequence[Callable[[Any, int], Array]] | None = None

    def __post_init__(self) -> None:
        for values in (self.oof, self.test):
            if values is not None:
                values.setflags(write=False)

    def __repr__(self) -> str:
        return f"<Predictions {self.name!r}: {self.summary}>"

    @property
    def summary(self) -> str:
        metric, rows = self.problem.metric.name, np.count_nonzero(self.covered)
        return ", ".join([self.kind, f"{metric} {self.score:.5f} on {rows:,} rows", *self.caveats])

    @property
    def classes(self) -> Array | None:
        """The label of each column, or the negative and the positive class; None for regression."""
        return None if self.problem.task == "regression" else self.problem.targets[0].classes

    @cached_property
    def decision(self) -> Decision | None:
        """What turns predictions into labels, fitted on all out-of-fold rows.

        A threshold, a multiplier for each class, or cut points; one for each of several targets.
        None unless the metric needs labels.
        """
        if self.problem.metric.needs != "label":
            return None
        decisions = self._fit_decisions(np.flatnonzero(self.covered))
        return decisions[0] if len(decisions) == 1 else np.array(decisions)

    @cached_property
    def covered(self) -> Array:
        """Whether each row has an out-of-fold value."""
        return ~gaps_in(self.oof)

    @property
    def scorable(self) -> bool:
        """Whether the metric takes this kind of prediction."""
        return self.kind in TAKES[self.problem.metric.needs]

    @cached_property
    def score(self) -> float:
        """The metric on all out-of-fold rows pooled; NaN where it refuses this kind."""
        return self._score_on(np.flatnonzero(self.covered))

    @cached_property
    def fold_scores(self) -> Array:
        """The metric on each split's validation rows."""
        if self.by_split and self.scorable and self.problem.metric.needs != "label":
            pairs = zip(self.by_split, self.folds.splits, strict=True)
            return np.array([self.problem.score(own, valid) for own, (_, valid) in pairs])
        return np.array([self.score_on(rows[self.covered[rows]]) for _, rows in self.folds.splits])

    @property
    def spread(self) -> float:
        """The standard deviation of the fold scores."""
        scores = self.fold_scores[~np.isnan(self.fold_scores)]
        return float(scores.std()) if len(scores) > 1 else np.nan

    @cached_property
    def unexplained(self) -> float:
        """The share of the target's variance that the predictions miss, whatever their kind."""
        return 1 - correlation(self.oof, self.problem)[0] ** 2

    @cached_property
    def wider_than_test(self) -> bool:
        """Whether the out-of-fold half is clearly more spread out than the test half."""
        return self.test is not None and wider_than_test(self.oof, self.test)

    def score_on(self, rows: Rows) -> float:
        """The metric on some of the covered rows."""
        return self.score if len(rows) == np.count_nonzero(self.covered) else self._score_on(rows)

    def _score_on(self, rows: Rows) -> float:
        if not self.scorable or not len(rows):
            return np.nan
        said = self.oof_labels if self.problem.metric.needs == "label" else self.oof
        return self.problem.score(said[rows], rows)

    @property
    def names_classes(self) -> bool:
        """Whether it has a decision. Ranks get one only from a metric that takes labels."""
        return self.kind != "rank" or self.problem.metric.needs == "label"

    def require_classes(self) -> None:
        if not self.names_classes:
            raise KstackError(
                f"The ranks of {self.name!r} name no class under {self.problem.metric.name}. "
                "Choose another member, or a metric that takes labels."
            )

    def with_test(self, test: Array | None, problem: Problem) -> "Predictions":
        """The same member, on a problem that has other test rows."""
        made = replace(self, test=test, problem=problem)
        if self.models is not None:
            vars(made)["decision"] = self.decision  # It is fitted once, not for each new table.
        return made

    def test_labels(self) -> Array:
        """The test rows' class codes: by the fitted decision, or else the likeliest class."""
        assert self.test is not None
        self.require_classes()
        targets, fitted = self.problem.targets, self.decision
        if fitted is None:
            return self.labels_of(self.test, [default_decision(t, self.threshold) for t in targets])
        return self.labels_of(self.test, [fitted] if len(targets) == 1 else list(np.array(fitted)))

    def labels_of(self, predicted: Array, decisions: Sequence[Decision]) -> Array:
        """Class codes for predictions of this kind, by a decision for each target."""
        each = zip(self.problem.by_target(predicted), decisions, self.problem.targets, strict=True)
        return side_by_side([decide(own, how, target, self.kind) for own, how, target in each])

    @cached_property
    def oof_labels(self) -> Array:
        """Each row's class codes, by any decision that was fitted without that row."""
        self.require_classes()
        problem = self.problem
        plain = [default_decision(target, self.threshold) for target in problem.targets]
        labels = self.labels_of(self.oof, plain).astype(np.int32)
        if problem.metric.needs != "label" or not is_fitted_for(problem.metric, self.kind):
            return labels
        waiting = self.covered.copy()
        for train, valid in folds_within(self.folds, self.covered, problem):
            if len(rows := valid[waiting[valid]]):
                labels[rows] = self.labels_of(self.oof[rows], self._fit_decisions(train))
                waiting[rows] = False
        return labels

    def _fit_decisions(self, rows: Rows) -> list[Decision]:
        problem = self.problem
        weights = None if problem.weights is None else problem.weights[rows]
        return [
            fit_decision(
                own, target.y[rows], weights, target, problem.metric, self.kind, self.threshold
            )
            for target, own in zip(problem.targets, problem.by_target(self.oof[rows]), strict=True)
        ]


def common_rows(members: Sequence[Predictions]) -> Array:
    """Whether each row has an out-of-fold value from every member."""
    return np.asarray(np.logical_and.reduce([member.covered for member in members]))


def best_of(members: Sequence[Predictions]) -> Predictions:
    """The member with the best score on the rows that all of them cover."""
    rows = np.flatnonzero(common_rows(members))
    sign = 1 if members[0].problem.metric.greater_is_better else -1
    scores = [member.score_on(rows) for member in members]
    return members[int(np.nan_to_num(sign * np.array(scores), nan=-np.inf).argmax())]
