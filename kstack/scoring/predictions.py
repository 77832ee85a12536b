"""`Predictions`: one member's predictions and scores, and functions that compare members."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from kstack._typing import Array, Kind, Rows
from kstack.data.dataset import Dataset, join_targets
from kstack.data.folds import Folds, decision_splits
from kstack.data.tables import subsample, take_optional
from kstack.exceptions import KstackError
from kstack.scoring.kinds import TAKES, missing_rows
from kstack.scoring.thresholds import (
    Decision,
    decide,
    default_decision,
    fit_decision,
    is_fitted_for,
)

#: The leaderboard's notes on a score that tuning has made optimistic, and on those built on it.
TUNING_NOTES = TUNED, BUILT_ON_TUNED = "tuned: selected on these folds", "built on tuned members"
#: The caveats of a level that sees the features without nesting, and of one that cannot be nested
#: in full.
NOT_NESTED, IMPORTS_NOT_NESTED = "not nested", "imports not nested"
#: The caveat of a member whose extra rows are the test rows.
LEARNS_TEST_ROWS = "learns test rows labelled outside its folds"
#: The end of the caveat about a feature that leaks the target.
PERFECT = "alone predicts the target perfectly"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictions:
    """One member's out-of-fold and test predictions, as ``stack[name]`` returns them.

    Attributes
    ----------
    oof, test : ndarray
        Read-only, in the row order given: 1-D for a binary or regression target, else a column
        per class or per target. ``oof`` is NaN where no split validates the row, and ``test``
        is None in a stack without test rows.
    kind : {"probability", "margin", "rank", "label", "value"}
        Labels are one-hot encoded: 1 for the class that was predicted and 0 for the others.
    weights : Series or None
        A combiner's weights, by member name. With several targets, their mean.
    weights_by_target : DataFrame or None
        The same, with a column for each target.
    """

    name: str
    oof: Array
    test: Array | None
    kind: Kind
    dataset: Dataset
    folds: Folds
    source: Literal["fitted", "cached", "imported"]
    threshold: float = 0.5
    weights: pd.Series | None = None
    weights_by_target: pd.DataFrame | None = None
    seconds: float = 0.0
    #: How many seeds it is the mean of.
    n_seeds: int = 1
    notes: tuple[str, ...] = ()
    #: Notes that also hold for whatever is built on these predictions.
    caveats: tuple[str, ...] = ()
    #: Each split's own predictions, kept where repeated folds make ``oof`` a mean of several.
    by_split: Sequence[Array] | None = None
    #: The value of `decision`, if it has been fitted before.
    fitted_decision: Decision | None = None

    def __post_init__(self) -> None:
        for values in (self.oof, self.test):
            if values is not None:
                values.setflags(write=False)

    def __repr__(self) -> str:
        return f"<Predictions {self.name!r}: {self.summary}>"

    @property
    def summary(self) -> str:
        """The kind, the score and any caveats, on one line."""
        metric, rows = self.dataset.metric.name, np.count_nonzero(self.covered)
        return ", ".join([self.kind, f"{metric} {self.score:.5f} on {rows:,} rows", *self.caveats])

    @property
    def classes(self) -> Array | None:
        """The label of each column, or the negative and the positive class; None for regression."""
        return None if self.dataset.task == "regression" else self.dataset.targets[0].classes

    @cached_property
    def decision(self) -> Decision | None:
        """What turns predictions into labels, fitted on all out-of-fold rows.

        A threshold, a multiplier for each class, or cut points; one for each of several targets.
        None unless the metric needs labels.
        """
        if self.dataset.metric.needs != "label":
            return None
        if self.fitted_decision is not None:
            return self.fitted_decision
        decisions = self._fit_decisions(np.flatnonzero(self.covered))
        return decisions[0] if len(decisions) == 1 else np.array(decisions)

    @cached_property
    def covered(self) -> Array:
        """Whether each row has an out-of-fold value."""
        return ~missing_rows(self.oof)

    @property
    def scorable(self) -> bool:
        """Whether the metric takes this kind of prediction."""
        return self.kind in TAKES[self.dataset.metric.needs]

    @cached_property
    def score(self) -> float:
        """The metric on all out-of-fold rows pooled; NaN where it refuses this kind."""
        return self._score_on(np.flatnonzero(self.covered))

    @property
    def scores_by_target(self) -> pd.Series:
        """The metric for each target, on its labelled rows. `score` is their mean."""
        names, rows = [target.name for target in self.dataset.targets], np.flatnonzero(self.covered)
        if not self.scorable:
            return pd.Series(np.nan, names, name=self.dataset.metric.name)
        scores = self.dataset.target_scores(self._as_scored[rows], rows)
        return pd.Series(scores, names, name=self.dataset.metric.name)

    @cached_property
    def fold_scores(self) -> Array:
        """The metric on each split's validation rows."""
        if self.by_split and self.scorable and self.dataset.metric.needs != "label":
            pairs = zip(self.by_split, self.folds.splits, strict=True)
            return np.array([self.dataset.score(values, valid) for values, (_, valid) in pairs])
        return np.array([self.score_on(rows[self.covered[rows]]) for _, rows in self.folds.splits])

    @property
    def spread(self) -> float:
        """The standard deviation of the fold scores."""
        scores = self.fold_scores[~np.isnan(self.fold_scores)]
        return float(scores.std()) if len(scores) > 1 else np.nan

    @cached_property
    def unexplained(self) -> float:
        """The share of the target's variance that the predictions miss, whatever their kind."""
        return 1 - correlation(self.oof, self.dataset)[0] ** 2

    @cached_property
    def wider_than_test(self) -> bool:
        """Whether ``oof`` has clearly more variance than ``test``, which is a sign of a leak."""
        return self.test is not None and _has_more_variance(self.oof, self.test)

    def score_on(self, rows: Rows) -> float:
        """The metric on some of the covered rows."""
        return self.score if len(rows) == np.count_nonzero(self.covered) else self._score_on(rows)

    @property
    def names_classes(self) -> bool:
        """Whether it can be turned into labels. Ranks can only under a metric that takes labels."""
        return self.kind != "rank" or self.dataset.metric.needs == "label"

    def require_classes(self) -> None:
        """Raise an error unless the predictions can be turned into labels."""
        if not self.names_classes:
            raise KstackError(
                f"The ranks of {self.name!r} name no class under {self.dataset.metric.name}. "
                "Choose another member, or a metric that takes labels."
            )

    def with_test(self, test: Array, dataset: Dataset) -> "Predictions":
        """The same member, with its predictions for a dataset that has other test rows."""
        return replace(self, test=test, dataset=dataset, fitted_decision=self.decision)

    def test_labels(self) -> Array:
        """The test rows' class codes: by the fitted decision, or else the likeliest class."""
        assert self.test is not None
        self.require_classes()
        targets, fitted = self.dataset.targets, self.decision
        if fitted is None:
            return self.labels_of(self.test, self._default_decisions())
        return self.labels_of(self.test, [fitted] if len(targets) == 1 else list(np.array(fitted)))

    def labels_of(self, y_pred: Array, decisions: Sequence[Decision]) -> Array:
        """Class codes for predictions of this kind, by a decision for each target."""
        dataset = self.dataset
        by_target = zip(dataset.by_target(y_pred), decisions, dataset.targets, strict=True)
        return join_targets(
            [decide(values, decision, target, self.kind) for values, decision, target in by_target]
        )

    @cached_property
    def oof_labels(self) -> Array:
        """Each row's class codes. A fitted decision is cross-fitted, so it never saw that row."""
        self.require_classes()
        dataset = self.dataset
        labels = self.labels_of(self.oof, self._default_decisions()).astype(np.int32)
        if dataset.metric.needs != "label" or not is_fitted_for(dataset.metric, self.kind):
            return labels
        unlabelled = self.covered.copy()
        for train, valid in decision_splits(self.folds, self.covered, dataset):
            if len(rows := valid[unlabelled[valid]]):
                labels[rows] = self.labels_of(self.oof[rows], self._fit_decisions(train))
                unlabelled[rows] = False
        return labels

    def _score_on(self, rows: Rows) -> float:
        if not self.scorable or not len(rows):
            return np.nan
        return self.dataset.score(self._as_scored[rows], rows)

    @property
    def _as_scored(self) -> Array:
        return self.oof_labels if self.dataset.metric.needs == "label" else self.oof

    def _default_decisions(self) -> list[Decision]:
        return [default_decision(target, self.threshold) for target in self.dataset.targets]

    def _fit_decisions(self, rows: Rows) -> list[Decision]:
        dataset, decisions = self.dataset, []
        for target, values in zip(dataset.targets, dataset.by_target(self.oof), strict=True):
            known = target.labelled_rows(rows)
            weights, metric = take_optional(dataset.weights, known), dataset.metric_on(known)
            decisions.append(
                fit_decision(
                    values[known],
                    target.y[known],
                    weights,
                    target,
                    metric,
                    self.kind,
                    self.threshold,
                )
            )
        return decisions


def normalize_rows(values: Array, kind: Kind, dataset: Dataset) -> Array:
    """Make class probabilities sum to one. In float32 they miss it by enough to cause warnings."""
    if dataset.task != "multiclass" or kind != "probability":
        return values
    return np.asarray(values / values.sum(axis=1, keepdims=True))


def common_rows(members: Sequence[Predictions]) -> Array:
    """Whether each row has an out-of-fold value from every member."""
    return np.asarray(np.logical_and.reduce([member.covered for member in members]))


def paired_standard_error(first: Array, second: Array) -> float:
    """The standard error of the difference between two members, from their scores on blocks.

    Both are scored on the same blocks of rows. NaN if fewer than three have both scores.
    """
    differences = first - second
    differences = differences[np.isfinite(differences)]
    if len(differences) < 3:
        return np.nan
    return float(differences.std(ddof=1) / np.sqrt(len(differences)))


def best_of(members: Sequence[Predictions]) -> Predictions:
    """The member with the best score on the rows that all of them cover."""
    rows = np.flatnonzero(common_rows(members))
    sign = members[0].dataset.metric.sign
    scores = [member.score_on(rows) for member in members]
    return members[int(np.nan_to_num(sign * np.array(scores), nan=-np.inf).argmax())]


def some_covered(oof: Array) -> Rows:
    """An evenly spaced sample of the rows that have a prediction."""
    return subsample(np.flatnonzero(~missing_rows(oof)))


def correlation(oof: Array, dataset: Dataset) -> tuple[float, int]:
    """The correlation with the target, pooled over all columns, and the number of rows used."""
    rows = some_covered(oof)
    y_pred, truth = oof[rows].astype(float), dataset.truth(rows)
    if y_pred.ndim == 2:
        # Each column on its own scale, since several targets need not share one.
        y_pred, truth = (values / (values.std(axis=0) + 1e-12) for values in (y_pred, truth))
    y_pred, truth = (values - values.mean(axis=0) for values in (y_pred, truth))
    spread = np.sqrt(np.sum(y_pred**2) * np.sum(truth**2))
    return float(np.sum(y_pred * truth) / spread) if spread else 0.0, len(rows)


def find_copy(
    oof: Array, test: Array | None, others: Mapping[str, tuple[Array, Array | None]]
) -> str | None:
    """The name of a member with the same predictions, up to rounding."""
    for name, (other_oof, other_test) in others.items():
        # A sample of the rows rules out most members cheaply.
        if all(
            _are_close(oof, other_oof, max_rows) and _are_close(test, other_test, max_rows)
            for max_rows in (200, sys.maxsize)
        ):
            return name
    return None


def _are_close(first: Array | None, second: Array | None, max_rows: int) -> bool:
    if first is None or second is None:
        return first is second
    first, second = subsample(first, max_rows), subsample(second, max_rows)
    return np.allclose(first, second, rtol=1e-6, atol=1e-9, equal_nan=True)


def _has_more_variance(oof: Array, test: Array) -> bool:
    """Whether ``oof`` varies more than ``test``, by over 8% and three standard errors."""
    oof_squares = _squared_deviations(oof[some_covered(oof)])
    test_squares = _squared_deviations(subsample(test))
    error = np.sqrt(oof_squares.var() / len(oof_squares) + test_squares.var() / len(test_squares))
    excess = oof_squares.mean() - test_squares.mean()
    return bool(excess > max(0.08 * oof_squares.mean(), 3 * error))


def _squared_deviations(values: Array) -> Array:
    """Each row's squared distance from the mean prediction."""
    values = values.reshape(len(values), -1).astype(float)
    return np.asarray(((values - values.mean(axis=0)) ** 2).sum(axis=1))
