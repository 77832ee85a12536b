"""The checks that every imported member passes, since one bad file can ruin a blend.

An import has two halves: its out-of-fold predictions and its test predictions. The first is checked
against the target. The second has no labels, so it is checked against the first.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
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
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.io.alignment import StackRows
from kstack.io.scales import is_on_target_scale, refuse_infinities
from kstack.members.imported import IN_SAMPLE, Imported
from kstack.messages import count, notice, some
from kstack.scoring.kinds import missing_rows
from kstack.scoring.predictions import Predictions, correlation, find_copy, some_covered

#: A correlation must be this many standard errors from zero to count as more than chance.
_Z_SIGNIFICANT = 3.0
_OVERRIDE = "check=False imports it anyway."
#: The size of the feature sample, and how many categories of a text column it one-hot encodes.
_MAX_ROWS, _MAX_COLUMNS, _MAX_CATEGORIES = 2000, 100, 4
#: Halves differ a little in any real competition, so more rows than this add no certainty.
_EFFECTIVE_ROWS = 400
#: A feature drifts if its two distribution functions are this much further apart than by chance.
_DRIFT = 0.1
#: The standard errors that a difference between the halves, or a feature's correlation, needs.
_Z_CERTAIN = 5.0


class Auditor:
    """Audits the members of one import. Without ``check``, it refuses only what is unusable."""

    def __init__(self, stack_rows: StackRows, *, check: bool) -> None:
        self.stack_rows = stack_rows
        self.check = check

    def audit(self, member: Imported, *, oof_by_id: bool, test_by_id: bool) -> Imported:
        """Refuse what is wrong, fill missing rows if that was asked for, and note what is odd.

        ``oof_by_id`` and ``test_by_id`` say whether the row order of each half is certain.
        """
        dataset = self.stack_rows.dataset
        refuse_infinities(member.oof, member.test, member.origin)
        member = _handle_missing(_on_labelled_rows(member, dataset), self.stack_rows)
        if member.kind == "probability":
            _check_probabilities(member, dataset)
        if not self.check:
            return member
        strength, n_rows = correlation(member.oof, dataset)
        z_score = strength * n_rows**0.5
        if dataset.columns:
            _check_column_order(member, dataset)
        _check_correlation(member, dataset, z_score, oof_by_id)
        if member.kind == "value" and dataset.metric.needs != "order":
            _check_target_scale(member, dataset)
        if not member.header:
            _check_zeros(member, dataset)
            _check_test_scale(member, dataset)
        # kstack's own files have both halves in the same named columns.
        if member.test is not None and not (member.header and test_by_id):
            halves = _Halves(member.oof, member.test, self._features)
            _check_test_half(member, dataset, halves, test_by_id)
        if z_score < _Z_SIGNIFICANT:
            return replace(member, notes=(*member.notes, "not clearly above chance"))
        return member

    @cached_property
    def _features(self) -> "_FeatureSample":
        return _FeatureSample.of(self.stack_rows.dataset)


def audit_level(results: Results, number: int) -> None:
    """Compare a level's imports with the members that it has just fitted."""
    level = results.definition.levels[number]
    fitted = {name: results[name] for name in level.to_fit if name in results.predictions}
    arrays = {name: (member.oof, member.test) for name, member in fitted.items()}
    imported = {name: results[name] for name in level.imports if name in results.predictions}
    for name, member in imported.items():
        source = level.imports[name]
        if source.from_glob and (original := find_copy(member.oof, member.test, arrays)):
            notice(f"Leaving out {source.origin}: it is a duplicate of {original!r}.")
            results.duplicates[name] = original
            del results.predictions[name]
    kept = {name: member for name, member in imported.items() if name not in results.duplicates}
    results.predictions.update(flag_in_sample(fitted | kept))


def flag_in_sample(level: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """Mark the imported members that seem to have been fitted on the rows that they predict.

    They are far better than the rest, and distributed unlike their own test half.
    """
    flagged = dict(level)
    imported = [member for member in level.values() if member.source == "imported"]
    trusted = [
        member
        for member in level.values()
        if member.source != "imported" or not member.wider_than_test
    ]
    for member in imported:
        rest = [other.unexplained for other in trusted if other is not member]
        far_better = member.unexplained < (0.6 * np.median(rest) if rest else 0.2)
        lowest_plausible = (0.25 if member.test is None else 0.002) * min(rest, default=0)
        suspect = member.unexplained < lowest_plausible or (far_better and member.wider_than_test)
        if suspect and IN_SAMPLE not in member.caveats:
            notice(
                f"{member.name!r} looks in-sample: it is too good, or far more confident than its "
                "test half. If it was fitted on the rows that it predicts, it will ruin the blend, "
                "so remove it."
            )
            flagged[member.name] = replace(member, caveats=(IN_SAMPLE, *member.caveats))
    return flagged


def _on_labelled_rows(member: Imported, dataset: Dataset) -> Imported:
    """A member with NaN in the rows that have no label, and with no gap where one target has none.

    Such a gap gets the column's mean, which is never scored.
    """
    if all(target.labelled is None for target in dataset.targets):
        return member
    oof = member.oof.copy()
    if len(dataset.targets) > 1:
        for target, column in zip(dataset.targets, oof.T, strict=True):
            if target.labelled is not None:
                column[~target.labelled & np.isnan(column)] = np.nanmean(column)
    oof[np.delete(np.arange(len(oof)), dataset.labelled_rows)] = np.nan
    return replace(member, oof=oof)


def _handle_missing(member: Imported, stack_rows: StackRows) -> Imported:
    """Apply ``missing=``, so that each row is whole or all NaN, and no test row is missing."""
    missing = missing_rows(member.oof)
    if stack_rows.test is not None and member.test is None:
        raise KstackError(
            f"{member.origin} has no test predictions, and the stack has test rows. Pass test=, "
            "or put its test half beside it, named like oof_x.npy and test_x.npy."
        )
    missing_test = np.zeros(0, bool) if member.test is None else missing_rows(member.test)
    if stack_rows.test is not None and missing_test.any() and member.missing != "fill":
        raise KstackError(
            f"{member.origin} has no prediction for {missing_test.sum():,} of the "
            f"{count(len(missing_test), 'test row')} "
            f"(ids {some(stack_rows.test.ids[missing_test], 3)}). Was it made from another version "
            "of the test table? missing='fill' gives them its mean."
        )
    if not (missing.any() or missing_test.any()):
        return member
    if missing.all():
        raise KstackError(f"{member.origin} has no row with a prediction in every column.")
    fill, notes = np.nan, member.notes
    if member.missing == "fill":
        # The mean of its own predictions, which unlike the target's mean holds no row's label.
        fill = member.oof[~missing].mean(axis=0)
        notes += (f"{count(missing.sum() + missing_test.sum(), 'row')} filled",)
    oof, test = member.oof.copy(), None
    oof[missing] = fill
    if member.test is not None:
        test = member.test.copy()
        test[missing_test] = fill
    return replace(member, oof=oof, test=test, notes=notes)


def _check_probabilities(member: Imported, dataset: Dataset) -> None:
    claim = f"{member.origin} is said to hold probabilities"
    for values in (member.oof, member.test):
        if values is None:
            continue
        if np.nanmin(values) < -1e-6 or np.nanmax(values) > 1 + 1e-6:
            raise KstackError(f"{claim}, but they leave the range 0 to 1.")
        if dataset.task == "multiclass":
            sums = subsample(values).sum(axis=1)
            if np.nanmax(np.abs(sums - 1), initial=0) > 0.02:
                raise KstackError(f"{claim}, but they do not sum to one.")


def _check_column_order(member: Imported, dataset: Dataset) -> None:
    """Raise if the columns correlate clearly better with the target in another order."""
    rows = some_covered(member.oof)
    y_pred, truth = _standardize(member.oof[rows].astype(float)), _standardize(dataset.truth(rows))
    z_scores = truth.T @ y_pred / len(rows) ** 0.5
    best = linear_sum_assignment(z_scores, maximize=True)[1]
    moved = np.flatnonzero(best != np.arange(len(best)))
    as_given, swapped = z_scores[moved, moved].sum(), z_scores[moved, best[moved]].sum()
    if len(moved) and swapped - max(2 * as_given, as_given) > _Z_SIGNIFICANT * len(moved):
        raise KstackError(
            f"The columns of {member.origin} seem to be in another order: those for "
            f"{some([dataset.columns[k] for k in moved])} fit each other's better. Name each "
            f"column after its class or target, or put classes in sorted order and targets in the "
            f"stack's. {_OVERRIDE}"
        )


def _check_correlation(member: Imported, dataset: Dataset, z_score: float, by_id: bool) -> None:
    """Raise if the correlation with the target is negative, or is nil for rows without ids."""
    if z_score < -_Z_SIGNIFICANT:
        cause = "Is its sign reversed?"
        if dataset.task == "binary":
            cause = "Is it the other class's probability?"
        raise KstackError(f"{member.origin} runs against the target. {cause} {_OVERRIDE}")
    if z_score < _Z_SIGNIFICANT and not by_id:
        raise KstackError(
            f"{member.origin} has no ids and scores at chance, so its rows are probably "
            "misaligned, for instance in fold order. Put them in the training table's order. "
            f"{_OVERRIDE}"
        )


def _check_target_scale(member: Imported, dataset: Dataset) -> None:
    if not is_on_target_scale(member.oof, dataset):
        truth = dataset.truth(subsample(np.arange(dataset.n_rows)))
        median = np.nanmedian(subsample(member.oof), axis=0)
        raise KstackError(
            f"{member.origin} is not on the target's scale: its median is "
            f"{np.ravel(median)[0]:.4g}, and the target's "
            f"{np.ravel(np.median(truth, axis=0))[0]:.4g}. Convert it. {_OVERRIDE}"
        )


def _check_zeros(member: Imported, dataset: Dataset) -> None:
    """Look for the rows of an ``np.zeros`` array that a fold never filled."""
    rows = some_covered(member.oof)
    zero = ~member.oof[rows].reshape(len(rows), -1).any(axis=1)
    if member.kind == "label" or zero.mean() < 0.04 or zero.all():
        return
    truth = dataset.truth(rows).reshape(len(rows), -1).sum(axis=1)
    # Where a model really says zero, the target is near zero too.
    mean, standard_error = abs(truth[zero].mean()), truth[zero].std() / zero.sum() ** 0.5
    if mean > 0.6 * abs(truth.mean()) and mean > _Z_SIGNIFICANT * standard_error:
        raise KstackError(
            f"{member.origin} is exactly zero in {zero.mean():.0%} of its rows, as if a fold was "
            f"never filled in. Make such rows NaN, and see missing=. {_OVERRIDE}"
        )


def _check_test_scale(member: Imported, dataset: Dataset) -> None:
    """Raise if the test half has another mean or spread than the out-of-fold half."""
    if member.test is None or len(member.test) < 50 or member.kind == "label":
        return
    oof, test = subsample(member.oof), subsample(member.test)
    shift, spread = np.abs(test.mean(axis=0) - np.nanmean(oof, axis=0)), np.nanstd(oof, axis=0)
    if member.kind == "probability":
        if dataset.task == "multiclass":  # Its rows sum to one, so it has no other scale.
            return
        mirrored = np.abs(1 - test.mean(axis=0) - np.nanmean(oof, axis=0))
        apart = (shift > spread) & (mirrored < shift / 4)
    else:
        low, high = np.nanquantile(oof, [0.1, 0.9], axis=0)
        test_low, test_high = np.nanquantile(test, [0.1, 0.9], axis=0)
        width, test_width = high - low, test_high - test_low
        too_wide = (test_width > 3.5 * width) & (width > spread / 2)
        too_narrow = (test_width < width / 3) & (shift > spread / 2)
        apart = too_wide | too_narrow
    if np.any(apart):
        raise KstackError(
            f"The test half of {member.origin} is not on the scale of the other: its mean is "
            f"{test.mean():.4g} against {np.nanmean(oof):.4g}. Was it summed over the folds, "
            f"transformed, or taken for the other class? {_OVERRIDE}"
        )


def _check_test_half(member: Imported, dataset: Dataset, halves: "_Halves", by_id: bool) -> None:
    if not halves.comparable:
        return
    if dataset.columns and (swapped := halves.swapped_columns()):
        raise KstackError(
            f"The test half of {member.origin} seems to have its columns in another order than the "
            f"other half: see those for {some([dataset.columns[k] for k in swapped])}. Name each "
            f"column after its class or target, or put both halves in one order. {_OVERRIDE}"
        )
    if dataset.task == "binary" and halves.mirrored_columns(member.threshold):
        raise KstackError(
            f"The test half of {member.origin} seems to be for the other class than the other "
            f"half. Take the positive class's column for both. {_OVERRIDE}"
        )
    if not by_id and halves.rows_are_misaligned():
        raise KstackError(
            f"The test half of {member.origin} has no ids, and does not follow the features as the "
            "other half does, so its rows are probably in another order. Give it ids, or put it "
            f"in the test table's order. {_OVERRIDE}"
        )


@dataclass(frozen=True)
class _FeatureSample:
    """Some training and test rows, with their features as numbers."""

    train_rows: Rows
    test_rows: Rows
    train: Array
    test: Array
    #: Whether each feature has another distribution in the test rows.
    drifts: Array

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        train_rows, test_rows = (
            subsample(np.arange(n_rows), _MAX_ROWS) for n_rows in (dataset.n_rows, dataset.n_test)
        )
        size, columns = len(train_rows), []
        if dataset.has_features:
            columns = list(
                _numeric_features(take(dataset.X, train_rows), take(dataset.X_test, test_rows))
            )
        both = np.reshape(columns, (len(columns), size + len(test_rows))).T
        drifts = np.array([_drifts(column[:size], column[size:]) for column in columns], bool)
        return cls(train_rows, test_rows, both[:size], both[size:], drifts)


class _Halves:
    """A comparison of one member's two halves, each with a column for each class or target.

    A model's predictions have much the same mean, and follow each feature in much the same way, on
    the training rows and on the test rows. Swapped columns and misaligned rows break that. So does
    a test table from another population, and then the halves are not ``comparable``.
    """

    def __init__(self, oof: Array, test: Array, features: _FeatureSample) -> None:
        self.oof, by_feature = _correlations(oof[features.train_rows], features.train)
        self.test, by_test_feature = _correlations(test[features.test_rows], features.test)
        n_rows = min(len(self.oof), len(self.test), _EFFECTIVE_ROWS)
        self.standard_error = max(n_rows, 1) ** -0.5
        informative = np.abs(by_feature).max(axis=1, initial=0) > 3 * self.standard_error
        #: Whether the halves should look alike.
        self.comparable = n_rows >= 5 and not features.drifts[informative].any()
        #: Of each informative feature with each column of the predictions.
        self.oof_correlations = by_feature[informative]
        self.test_correlations = by_test_feature[informative]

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
        strong = np.abs(self.oof_correlations) > _Z_CERTAIN * self.standard_error
        if not strong.any() or not np.ptp(self.test, axis=0).all():
            return False
        expected, found = self.oof_correlations[strong], self.test_correlations[strong]
        follows = (found / expected > 0.5) & (np.abs(found) > 4 * self.standard_error)
        return bool(not follows.any() and expected @ found < 0.3 * expected @ expected)

    def _fits_better(self, cost: float, as_given: float, n_columns: int) -> bool:
        return bool(as_given > 2 * cost + n_columns * (_Z_CERTAIN * self.standard_error) ** 2)


def _numeric_features(train: Table, test: Table) -> Iterator[Array]:
    """Columns over both tables: ranks of numbers and dates, and common categories one-hot."""
    if sparse.issparse(train):
        fullest = np.argsort(-train.getnnz(axis=0), kind="stable")[:_MAX_COLUMNS]
        train, test = train[:, fullest].toarray(), test[:, fullest].toarray()
    train, test = pd.DataFrame(train), pd.DataFrame(test)
    for name in subsample(np.array(train.columns.to_flat_index()), _MAX_COLUMNS):
        if train[name].dtype.kind in "biuf" and test[name].dtype.kind in "biuf":
            halves = (table[name].to_numpy(float, na_value=np.nan) for table in (train, test))
            yield rankdata(np.nan_to_num(np.concatenate(list(halves)), nan=-np.inf))
        elif holds_dates(train[name]):
            times = pd.concat([as_times(train[name]), as_times(test[name])])
            yield times.rank(na_option="top").to_numpy(float)
        else:
            texts = pd.concat([train[name].astype(str), test[name].astype(str)])
            counts = texts.value_counts().head(_MAX_CATEGORIES)
            for category in counts.index[counts > len(texts) / 20]:
                yield (texts == category).to_numpy(float, na_value=0)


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
    x, y = _standardize(features[known]), _standardize(rankdata(predicted, axis=0))
    return predicted, x.T @ y / len(y)


def _standardize(values: Array) -> Array:
    return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12))
