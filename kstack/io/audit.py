"""The checks that every imported member passes, since one bad file can ruin a blend."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from kstack.data.dataset import Dataset
from kstack.data.tables import subsample
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.io.alignment import Joins
from kstack.io.halves import Halves
from kstack.io.scales import refuse_infinities
from kstack.members.imported import IN_SAMPLE, Imported
from kstack.messages import count, notice, some
from kstack.scoring.kinds import missing_rows
from kstack.scoring.predictions import Predictions, correlation, find_copy, some_covered

#: A correlation must be this many standard errors from zero to count as more than chance.
_SIGNIFICANT = 3.0
_OVERRIDE = "check=False imports it anyway."


def audit(
    member: Imported, joins: Joins, *, joined: bool, test_joined: bool, check: bool
) -> Imported:
    """Refuse what is wrong, fill gaps if that was asked for, and note what is odd.

    ``joined`` and ``test_joined`` say whether ids vouch for the row order of each half.
    """
    dataset = joins.dataset
    refuse_infinities(member.oof, member.test, member.origin)
    member = _settle_gaps(member, joins)
    if member.kind == "probability":
        _check_probabilities(member, dataset)
    if not check:
        return member
    strength, n_rows = correlation(member.oof, dataset)
    evidence = strength * n_rows**0.5
    if dataset.columns:
        _check_column_order(member, dataset)
    if evidence < -_SIGNIFICANT:
        cause = (
            "Is it the other class's probability?"
            if dataset.task == "binary"
            else "Is its sign reversed?"
        )
        raise KstackError(f"{member.origin} runs against the target. {cause} {_OVERRIDE}")
    if evidence < _SIGNIFICANT and not joined:
        raise KstackError(
            f"{member.origin} has no ids and scores at chance, so its rows are probably "
            "misaligned, for instance in fold order. Put them in the training table's order. "
            f"{_OVERRIDE}"
        )
    if dataset.task == "regression":
        _check_scale(member, dataset)
    if not member.header:
        _check_zeros(member, dataset)
        _check_test_scale(member, dataset)
    _check_test_half(member, joins, test_joined)
    if evidence < _SIGNIFICANT:
        return replace(member, notes=(*member.notes, "not clearly above chance"))
    return member


def audit_level(results: Results, number: int) -> None:
    """Compare a level's imports with the members that it has just fitted."""
    level = results.definition.levels[number]
    fitted = {name: results[name] for name in level.own if name in results.predictions}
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
    trusted = [m for m in level.values() if m.source != "imported" or not m.wider_than_test]
    for member in imported:
        rest = [other.unexplained for other in trusted if other is not member]
        far_better = member.unexplained < (0.6 * np.median(rest) if rest else 0.2)
        believable = (0.25 if member.test is None else 0.002) * min(rest, default=0)
        suspect = member.unexplained < believable or (far_better and member.wider_than_test)
        if suspect and IN_SAMPLE not in member.caveats:
            notice(
                f"{member.name!r} looks in-sample: it is too good, or far surer than its test "
                "half. If it was fitted on the rows that it predicts, it will ruin the blend, so "
                "remove it."
            )
            flagged[member.name] = replace(member, caveats=(IN_SAMPLE, *member.caveats))
    return flagged


def _settle_gaps(member: Imported, joins: Joins) -> Imported:
    """Leave each row whole or wholly missing, and no test row missing."""
    oof, test, gaps = member.oof, member.test, missing_rows(member.oof)
    if joins.test is not None and test is None:
        raise KstackError(
            f"{member.origin} has no test predictions, and the stack has test rows. Pass test=, "
            "or put its test half beside it, named like oof_x.npy and test_x.npy."
        )
    test_gaps = np.zeros(0, bool) if test is None else missing_rows(test)
    if joins.test is not None and test_gaps.any() and member.missing != "fill":
        raise KstackError(
            f"{member.origin} has no prediction for {test_gaps.sum():,} of the "
            f"{count(len(test_gaps), 'test row')} (ids {some(joins.test.ids[test_gaps], 3)}). Was "
            "it made from another version of the test table? missing='fill' gives them its mean."
        )
    if not (gaps.any() or test_gaps.any()):
        return member
    if gaps.all():
        raise KstackError(f"{member.origin} has no row with a prediction in every column.")
    # The mean of its own predictions, which unlike the target's mean holds no row's label.
    blank = oof[~gaps].mean(axis=0) if member.missing == "fill" else np.nan
    oof, test = oof.copy(), None if test is None else test.copy()
    oof[gaps] = blank
    if test is not None:
        test[test_gaps] = blank
    filled = (
        (f"{count(gaps.sum() + test_gaps.sum(), 'row')} filled",)
        if member.missing == "fill"
        else ()
    )
    return replace(member, oof=oof, test=test, notes=(*member.notes, *filled))


def _check_probabilities(member: Imported, dataset: Dataset) -> None:
    for values in (member.oof, member.test):
        if values is None:
            continue
        outside = np.nanmin(values) < -1e-6 or np.nanmax(values) > 1 + 1e-6
        if outside or (
            dataset.task == "multiclass"
            and np.nanmax(np.abs(subsample(values).sum(axis=1) - 1), initial=0) > 0.02
        ):
            raise KstackError(
                f"{member.origin} is said to hold probabilities, but they "
                f"{'leave the range 0 to 1' if outside else 'do not sum to one'}."
            )


def _check_column_order(member: Imported, dataset: Dataset) -> None:
    rows = some_covered(member.oof)
    y_pred, truth = (
        (v - v.mean(axis=0)) / (v.std(axis=0) + 1e-12)
        for v in (member.oof[rows].astype(float), dataset.truth(rows))
    )
    evidence = truth.T @ y_pred / len(rows) ** 0.5
    best = linear_sum_assignment(evidence, maximize=True)[1]
    moved = np.flatnonzero(best != np.arange(len(best)))
    own, other = evidence[moved, moved].sum(), evidence[moved, best[moved]].sum()
    if len(moved) and other - max(2 * own, own) > _SIGNIFICANT * len(moved):
        raise KstackError(
            f"The columns of {member.origin} seem to be in another order: those for "
            f"{some([dataset.columns[k] for k in moved])} fit each other's better. Name each "
            f"column after its class or target, or put classes in sorted order and targets in the "
            f"stack's. {_OVERRIDE}"
        )


def _check_scale(member: Imported, dataset: Dataset) -> None:
    truth = dataset.truth(subsample(np.arange(dataset.n_rows)))
    middle, spread = np.nanmedian(subsample(member.oof), axis=0), truth.std(axis=0)
    low, high = np.quantile(truth, [0.01, 0.99], axis=0)
    if np.any((middle < low - spread / 2) | (middle > high + spread / 2)):
        raise KstackError(
            f"{member.origin} is not on the target's scale: its median is "
            f"{np.ravel(middle)[0]:.4g}, and the target's "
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
    there, noise = truth[zero], truth[zero].std() / zero.sum() ** 0.5
    if abs(there.mean()) > 0.6 * abs(truth.mean()) and abs(there.mean()) > _SIGNIFICANT * noise:
        raise KstackError(
            f"{member.origin} is exactly zero in {zero.mean():.0%} of its rows, as if a fold was "
            f"never filled in. Make such rows NaN, and see missing=. {_OVERRIDE}"
        )


def _check_test_half(member: Imported, joins: Joins, joined: bool) -> None:
    # kstack's own files have both halves in the same named columns.
    if member.test is None or (member.header and joined):
        return
    dataset, halves = joins.dataset, Halves(member.oof, member.test, joins.features)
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
    if not joined and halves.rows_are_misaligned():
        raise KstackError(
            f"The test half of {member.origin} has no ids, and does not follow the features as the "
            "other half does, so its rows are probably in another order. Give it ids, or put it "
            f"in the test table's order. {_OVERRIDE}"
        )


def _check_test_scale(member: Imported, dataset: Dataset) -> None:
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
        low, high = (np.nanquantile(half, [0.1, 0.9], axis=0) for half in (oof, test))
        own, other = low[1] - low[0], high[1] - high[0]
        apart = ((other > 3.5 * own) & (own > spread / 2)) | (
            (other < own / 3) & (shift > spread / 2)
        )
    if np.any(apart):
        raise KstackError(
            f"The test half of {member.origin} is not on the scale of the other: its mean is "
            f"{test.mean():.4g} against {np.nanmean(oof):.4g}. Was it summed over the folds, "
            f"transformed, or taken for the other class? {_OVERRIDE}"
        )
