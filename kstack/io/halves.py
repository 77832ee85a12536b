"""Checking a test half, which has no labels, against the out-of-fold half.

A model's predictions have much the same mean, and follow each feature in much the same way, on
the training rows and on the test rows. Swapped columns and misaligned rows break that.
So does a test table from another population, and then these checks have no say.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from kstack._typing import Array, Rows, Table
from kstack.data.dataset import Dataset
from kstack.data.dates import as_times, holds_dates
from kstack.data.tables import subsample, take
from kstack.scoring.kinds import missing_rows

_MOST_ROWS, _MOST_COLUMNS, _MOST_LEVELS = 2000, 100, 4
#: Halves differ a little in any real competition, so more rows than this add no certainty.
_EFFECTIVE_ROWS = 400
#: A feature drifts if its two distribution functions are this much further apart than by chance.
_DRIFT = 0.1
#: The standard errors that a difference, or a correlation, needs to count.
_CERTAIN = 5.0


@dataclass(frozen=True)
class FeatureSample:
    """Some training and test rows, with their features as numbers."""

    train_rows: Rows
    test_rows: Rows
    train: Array
    test: Array
    #: Whether each feature is distributed otherwise in the test rows.
    drifts: Array

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        train_rows, test_rows = (
            subsample(np.arange(n_rows), _MOST_ROWS) for n_rows in (dataset.n_rows, dataset.n_test)
        )
        size, columns = len(train_rows), []
        if dataset.has_features:
            columns = list(_numbers(take(dataset.X, train_rows), take(dataset.X_test, test_rows)))
        both = np.reshape(columns, (len(columns), size + len(test_rows))).T
        drifts = np.array([_drifts(column[:size], column[size:]) for column in columns], bool)
        return cls(train_rows, test_rows, both[:size], both[size:], drifts)


class Halves:
    """The two halves of one member, each with a column for each class or target."""

    def __init__(self, oof: Array, test: Array, features: FeatureSample) -> None:
        self.oof, by_feature = _correlations(oof[features.train_rows], features.train)
        self.test, by_test_feature = _correlations(test[features.test_rows], features.test)
        n_rows = min(len(self.oof), len(self.test), _EFFECTIVE_ROWS)
        self.error = max(n_rows, 1) ** -0.5
        telling = np.abs(by_feature).max(axis=1, initial=0) > 3 * self.error
        #: Whether the halves should look alike.
        self.comparable = n_rows >= 5 and not features.drifts[telling].any()
        #: Features by columns.
        self.oof_correlations = by_feature[telling]
        self.test_correlations = by_test_feature[telling]

    def swapped_columns(self) -> list[int]:
        """The test columns that clearly look like other out-of-fold columns than their own."""
        means = np.subtract.outer(self.oof.mean(axis=0), self.test.mean(axis=0))
        cost = (means / (self.oof.std(axis=0)[:, None] + 1e-12)) ** 2
        cost += cdist(self.oof_correlations.T, self.test_correlations.T, "sqeuclidean")
        best = linear_sum_assignment(cost)[1]
        moved = np.flatnonzero(best != np.arange(len(best)))
        as_given, swapped = cost[moved, moved].sum(), cost[moved, best[moved]].sum()
        return moved.tolist() if self._fits_better(swapped, as_given, len(moved)) else []

    def mirrored_columns(self, centre: float) -> list[int]:
        """The test columns that are clearly for the other class: reflected about ``centre``."""
        oof, test = self.oof.mean(axis=0) - centre, self.test.mean(axis=0) - centre
        as_given, mirrored = (
            ((oof - sign * test) / (self.oof.std(axis=0) + 1e-12)) ** 2
            + ((self.oof_correlations - sign * self.test_correlations) ** 2).sum(axis=0)
            for sign in (1, -1)
        )
        return [k for k in range(len(oof)) if self._fits_better(mirrored[k], as_given[k], 1)]

    def rows_are_misaligned(self) -> bool:
        """Whether the test half follows none of the features that the other clearly does."""
        strong = np.abs(self.oof_correlations) > _CERTAIN * self.error
        if not strong.any() or not np.ptp(self.test, axis=0).all():
            return False
        expected, found = self.oof_correlations[strong], self.test_correlations[strong]
        follows = (found / expected > 0.5) & (np.abs(found) > 4 * self.error)
        return bool(not follows.any() and expected @ found < 0.3 * expected @ expected)

    def _fits_better(self, cost: float, as_given: float, n_columns: int) -> bool:
        return bool(as_given > 2 * cost + n_columns * (_CERTAIN * self.error) ** 2)


def _numbers(train: Table, test: Table) -> Iterator[Array]:
    """Columns over both tables: ranks of numbers and dates, and indicators of common levels."""
    if sparse.issparse(train):
        fullest = np.argsort(-train.getnnz(axis=0), kind="stable")[:_MOST_COLUMNS]
        train, test = train[:, fullest].toarray(), test[:, fullest].toarray()
    train, test = pd.DataFrame(train), pd.DataFrame(test)
    for name in subsample(np.array(train.columns.to_flat_index()), _MOST_COLUMNS):
        if train[name].dtype.kind in "biuf" and test[name].dtype.kind in "biuf":
            halves = (table[name].to_numpy(float, na_value=np.nan) for table in (train, test))
            yield rankdata(np.nan_to_num(np.concatenate(list(halves)), nan=-np.inf))
        elif holds_dates(train[name]):
            times = pd.concat([as_times(train[name]), as_times(test[name])])
            yield times.rank(na_option="top").to_numpy(float)
        else:
            texts = pd.concat([train[name].astype(str), test[name].astype(str)])
            counts = texts.value_counts().head(_MOST_LEVELS)
            for level in counts.index[counts > len(texts) / 20]:
                yield (texts == level).to_numpy(float, na_value=0)


def _drifts(train: Array, test: Array) -> bool:
    """Whether the Kolmogorov-Smirnov distance is large."""
    values = np.concatenate([train, test])
    below = [np.sort(half).searchsorted(values, "right") / len(half) for half in (train, test)]
    by_chance = 1.5 * np.sqrt(1 / len(train) + 1 / len(test))
    return bool(np.abs(below[0] - below[1]).max() > _DRIFT + by_chance)


def _correlations(predicted: Array, features: Array) -> tuple[Array, Array]:
    """The rows that have predictions, and each feature's rank correlation with each column."""
    known = ~missing_rows(predicted)
    predicted = predicted.reshape(len(predicted), -1)[known].astype(float)
    if not known.any():
        return predicted, np.zeros((features.shape[1], predicted.shape[1]))
    x, y = (
        (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12)
        for values in (features[known], rankdata(predicted, axis=0))
    )
    return predicted, x.T @ y / len(y)
