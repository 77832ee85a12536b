"""Making folds: from ``cv=``, for a blending holdout, and for the levels above."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, some
from kstack.problem.columns import column_for, column_named
from kstack.problem.files import PARQUET
from kstack.problem.folds import Folds
from kstack.problem.ids import as_text
from kstack.problem.problem import Problem
from kstack.problem.tables import take
from kstack.problem.types import Array, Rows, Split

_DEFAULT_SPLITS = 5


def names_a_file(cv: Any) -> bool:
    """Whether ``cv=`` is the path of a prediction file, and not a column's name."""
    return isinstance(cv, Path) or (isinstance(cv, str) and cv.lower().endswith(PARQUET))


def make_folds(cv: Any, problem: Problem, seed: int) -> Folds:
    """The folds for what was passed as ``cv=``. A splitter is asked once, here."""
    never, times = None, problem.times
    rows = np.arange(problem.n_rows) if times is None else times.argsort(kind="stable")
    if cv is None or isinstance(cv, Integral):
        n_splits = _DEFAULT_SPLITS if cv is None else int(cv)
        if n_splits < 2:
            raise KstackError(
                f"cv={cv} is too few folds. For a single holdout, use run(mode='blending')."
            )
        if times is None:
            splits = _k_fold(n_splits, problem, rows, seed)
        else:
            splits = _forward(n_splits, problem, rows, times)
    elif isinstance(cv, Folds) or hasattr(cv, "test_fold"):  # They name rows by position.
        splits = _ask(cv, replace(problem, time=None), np.arange(problem.n_rows))
    elif hasattr(cv, "split") and not isinstance(cv, str):
        splits = _ask(cv, problem, rows)
    elif not isinstance(cv, str) and not hasattr(cv, "__iter__"):
        raise KstackError(
            f"cv={cv!r} is not a number of folds, a splitter, a list of (train, valid) pairs "
            "or a fold column. For a single holdout, use run(mode='blending')."
        )
    else:
        given = cv if isinstance(cv, str | pd.Series | np.ndarray) else list(cv)
        if isinstance(given, list) and not any(map(np.isscalar, given[:1])):
            splits = given
        else:
            splits, never = _from_column(given, problem)
    if not splits:
        raise KstackError("cv= gave no splits. If it is a generator, was it already used up?")
    checked = tuple(_check(split, number, problem) for number, split in enumerate(splits))
    if isinstance(cv, Folds):  # It has checked the number of rows, and may know their times.
        return cv
    return Folds(checked, problem.n_rows, never, times)


def folds_above(
    below: Folds, covered: Array, problem: Problem, seed: int, n_splits: int | None = None
) -> Folds:
    """The splits of a level whose inputs have values for the ``covered`` rows only.

    They are those of the level below, cut down. Where that leaves none, as after a holdout,
    or where ``n_splits`` asks for it, the covered rows are split afresh.
    """
    if n_splits is None:
        if covered.all():
            return below
        cut = [(train[covered[train]], valid[covered[valid]]) for train, valid in below.splits]
        if kept := tuple(split for split in cut if len(split[0]) and len(split[1])):
            return Folds(kept, below.n_rows, times=below.times)
    rows = np.flatnonzero(covered)
    units = rows if problem.groups is None else np.unique(problem.groups[rows])
    if len(units) < 2 + below.forward:
        noun = "row" if problem.groups is None else "group"
        raise KstackError(
            f"The level below predicts {count(len(units), noun)}, too few to validate another "
            "level on. Use a larger holdout, more splits or fewer levels."
        )
    if below.forward:
        splits = _forward(
            n_splits or _DEFAULT_SPLITS, problem, below.in_time_order(rows), below.times
        )
    else:
        strata = problem.strata
        most = len(units) if strata is None else min(len(units), np.bincount(strata[rows]).max())
        if problem.has_ids and not covered.all():
            # So that blending gives the same stack in any row order, as its holdout does.
            rows = rows[_hashes(problem.ids[rows]).argsort(kind="stable")]
        splits = _k_fold(n_splits or max(2, min(_DEFAULT_SPLITS, most)), problem, rows, seed)
    return Folds(tuple(splits), below.n_rows, times=below.times)


def folds_within(folds: Folds, covered: Array, problem: Problem) -> Sequence[Split]:
    """Splits of a member's covered rows, to cross-fit its decision on. None if they are too few."""
    try:
        return folds_above(folds, covered, problem, 0).splits
    except KstackError:
        return ()


def holdout_folds(folds: Folds, problem: Problem, share: float) -> Folds:
    """The single split of a blending run. It depends on neither a seed nor the row order."""
    if not 0 < share < 1:
        raise KstackError(f"holdout={share!r} must be a share between 0 and 1, such as 0.1.")
    everything = np.arange(problem.n_rows)
    rows = np.delete(everything, [] if folds.never_validated is None else folds.never_validated)
    if folds.forward:
        whole = folds.times if problem.groups is None else problem.groups
        held = first_share(folds.in_time_order(rows)[::-1], share, whole)
    elif problem.groups is not None:
        order = _hashes(problem.group_names)[problem.groups[rows]].argsort(kind="stable")
        held = first_share(rows[order], share, problem.groups)
    else:
        ranked = rows[_hashes(problem.ids[rows]).argsort(kind="stable")]
        strata = np.zeros(len(rows)) if problem.strata is None else problem.strata[ranked]
        held = np.concatenate([first_share(ranked[strata == k], share) for k in np.unique(strata)])
    train = np.delete(everything, held)
    if len(held) and folds.forward and folds.times is not None and problem.groups is not None:
        train = _earlier_than(held, train, folds.times)
    if not len(held) or not len(train):
        raise KstackError(
            f"holdout={share} takes {len(held):,} of the {count(problem.n_rows, 'row')}. "
            "Choose a share that leaves rows on both sides."
        )
    split = folds.in_time_order(train), folds.in_time_order(held)
    return Folds((split,), problem.n_rows, times=folds.times)


def first_share(ranked: Rows, share: float, groups: Rows | None = None) -> Rows:
    """The first ``share`` of some ranked rows, widened to whole groups."""
    first = ranked[: int(share * len(ranked) + 0.5)]
    return first if groups is None else ranked[np.isin(groups[ranked], groups[first])]


def _hashes(ids: Any) -> Array:
    digests = b"".join(sha256(text.encode()).digest()[:8] for text in as_text(ids).tolist())
    return np.frombuffer(digests, ">u8")


def _k_fold(n_splits: int, problem: Problem, rows: Rows, seed: int) -> list[Split]:
    from sklearn import model_selection

    if n_splits < 2:
        raise KstackError(
            f"cv={n_splits} is too few folds. For a single holdout, use run(mode='blending')."
        )
    stratified = "" if problem.strata is None else "Stratified"
    grouped = "" if problem.groups is None else "Group"
    splitter = getattr(model_selection, f"{stratified}{grouped}KFold")
    splits = _ask(splitter(n_splits, shuffle=True, random_state=seed), problem, rows)
    # With few groups, the stratified splitter can leave a fold with no rows.
    return [split for split in splits if len(split[1])]


def _forward(n_splits: int, problem: Problem, rows: Rows, times: Rows | None) -> list[Split]:
    """Blocks of some rows in time order. Each but the first is validated on those before it."""
    if problem.groups is None:
        blocks = _block_numbers(len(rows), n_splits + 1)
        if times is not None and times[rows[0]] < times[rows[-1]]:
            # Rows of one time stay together, in the block of the middle one.
            own = times[rows]
            first, end = own.searchsorted(own, "left"), own.searchsorted(own, "right")
            blocks = blocks[(first + end - 1) // 2]
    else:
        groups, distinct = pd.factorize(problem.groups[rows])
        blocks = _block_numbers(len(distinct), n_splits + 1)[groups]
    splits = [(rows[blocks < k], rows[blocks == k]) for k in np.unique(blocks)[1:]]
    if times is not None and problem.groups is not None:
        before = len(splits[-1][0]) if splits else 0
        splits = [(_earlier_than(valid, train, times), valid) for train, valid in splits]
        splits = [(train, valid) for train, valid in splits if len(train)]
        if not splits or len(splits[-1][0]) < before / 2:
            raise KstackError(
                "The groups overlap in time, so folds that both run forward and keep groups whole "
                "would have few rows to learn from. Pass time= (--time) or groups= (--groups), "
                "but not both."
            )
    return splits


def _earlier_than(valid: Rows, train: Rows, times: Rows) -> Rows:
    """A group may go on after the next has begun, and those rows are the validation's future."""
    return np.asarray(train[times[train] < times[valid].min()])


def _block_numbers(size: int, n_blocks: int) -> Rows:
    lengths = [len(block) for block in np.array_split(np.arange(size), n_blocks)]
    return np.repeat(np.arange(n_blocks), lengths)


def _ask(splitter: Any, problem: Problem, rows: Rows) -> list[Split]:
    X: Any = rows
    if len(rows) == problem.n_rows:
        X = problem.X if problem.times is None else take(problem.X, rows)
    ys = [target.y[rows] for target in problem.targets]
    groups = None if problem.groups is None else problem.groups[rows]
    try:
        # Splitters warn of rare classes and of unused groups. Both are dealt with here.
        with warnings.catch_warnings(action="ignore"):
            splits = splitter.split(X, ys[0] if len(ys) == 1 else np.column_stack(ys), groups)
            return [(rows[train], rows[valid]) for train, valid in splits]
    except (ValueError, IndexError) as error:
        raise KstackError(
            f"{type(splitter).__name__} cannot split these {count(len(rows), 'row')}: {error} "
            "Change cv=, or pass groups= if it needs them."
        ) from error


def _from_column(given: Any, problem: Problem) -> tuple[list[Split], Rows]:
    column = column_named(problem.fold_columns, given) if isinstance(given, str) else None
    if column is None:
        column = column_for(problem.X, given if isinstance(given, str) else np.asarray(given), "cv")
    if column.hasnans:
        raise KstackError(
            f"The fold column has gaps (rows {some(np.flatnonzero(column.isna()))}). "
            "Mark rows that are never validated with -1."
        )
    codes, _ = pd.factorize(column.mask(column.isin([-1, "-1"])), sort=True)
    splits = [
        (np.flatnonzero(codes != k), np.flatnonzero(codes == k)) for k in range(max(codes) + 1)
    ]
    return splits, np.flatnonzero(codes < 0)


def _check(split: Sequence[Any], number: int, problem: Problem) -> Split:
    where = f"Split {number} of cv="
    if len(split) != 2:
        raise KstackError(f"{where} is not a (training rows, validation rows) pair.")
    train, valid = (_positions(part, where, problem.n_rows) for part in split)
    seen = np.bincount(valid, minlength=problem.n_rows)
    if seen.max() > 1:
        raise KstackError(f"{where} validates rows twice ({some(np.flatnonzero(seen > 1))}).")
    if len(both := train[seen[train] > 0]):
        raise KstackError(
            f"{where} trains on rows that it validates ({some(both)}), which would leak their "
            "labels. Keep the two parts apart."
        )
    # Groups that kstack has found by itself do not overrule the user's own splits.
    given_groups = problem.shift.entity is None
    if given_groups and problem.groups is not None and problem.group_names is not None:
        sides = [
            np.bincount(problem.groups[rows], minlength=len(problem.group_names))
            for rows in (train, valid)
        ]
        shared = np.flatnonzero(np.minimum(*sides))
        if len(shared):
            raise KstackError(
                f"{where} has groups on both sides ({some(problem.group_names[shared])}), which "
                "would flatter every score. Pass a number of folds or a group splitter as cv=, "
                "or leave out groups=."
            )
    return train, valid


def _positions(part: Any, where: str, n_rows: int) -> Rows:
    rows = np.asarray(part)
    if rows.dtype == bool and rows.shape == (n_rows,):
        rows = np.flatnonzero(rows)
    if rows.size == 0:
        raise KstackError(f"{where} has an empty side. Each split needs rows to fit and to score.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n_rows:
        raise KstackError(
            f"{where} must hold row positions from 0 to {n_rows - 1}, not ids or index labels."
        )
    return rows.astype(np.intp)
