"""Folds: one list of (training rows, validation rows) for every validation scheme."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, some
from kstack.problem.columns import column_for
from kstack.problem.ids import as_text
from kstack.problem.problem import Problem
from kstack.problem.types import Array, Rows, Split

_FRESH_SPLITS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Folds:
    """The splits of a stack. Iterates as ``(train_rows, valid_rows)``; valid as any ``cv=``."""

    splits: tuple[Split, ...]
    n_rows: int
    #: Rows that a fold column marks -1, which no holdout may take either.
    never_validated: Rows | None = None

    def __post_init__(self) -> None:
        for split in self.splits:
            for rows in split:
                rows.setflags(write=False)

    def __iter__(self) -> Iterator[Split]:
        return ((train.copy(), valid.copy()) for train, valid in self.splits)

    def __len__(self) -> int:
        return len(self.splits)

    def __getitem__(self, index: int) -> Split:
        return self.splits[index]

    def __repr__(self) -> str:
        forward = ", forward in time" if self.forward else ""
        return f"<Folds: {count(len(self), 'split')} of {count(self.n_rows, 'row')}{forward}>"

    def split(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[Split]:
        """The splits, as scikit-learn asks for them."""
        if X is not None and np.shape(X)[0] != self.n_rows:
            raise KstackError(
                f"These folds are for {count(self.n_rows, 'row')}, not {np.shape(X)[0]:,}. "
                "Use them with the table that they were made for."
            )
        return iter(self)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of splits, as scikit-learn asks for it."""
        return len(self)

    @cached_property
    def forward(self) -> bool:
        """Whether the training rows always precede the validation rows."""
        return all(train.max() < valid.min() for train, valid in self.splits)

    @cached_property
    def times_validated(self) -> Rows:
        """How many splits validate each row."""
        return np.bincount(np.concatenate([v for _, v in self.splits]), minlength=self.n_rows)


def make_folds(cv: Any, problem: Problem, seed: int) -> Folds:
    """The folds for what was passed as ``cv=``. A splitter is asked once, here."""
    never = None
    if isinstance(cv, Integral):
        splits = _k_fold(int(cv), problem, np.arange(problem.n_rows), seed)
    elif hasattr(cv, "split") and not isinstance(cv, str):
        splits = _ask(cv, problem, np.arange(problem.n_rows))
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
    return Folds(checked, problem.n_rows, never)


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
            return Folds(kept, below.n_rows)
    rows = np.flatnonzero(covered)
    units = rows if problem.groups is None else np.unique(problem.groups[rows])
    if len(units) < 2 + below.forward:
        noun = "row" if problem.groups is None else "group"
        raise KstackError(
            f"The level below predicts {count(len(units), noun)}, too few to validate another "
            "level on. Use a larger holdout, more splits or fewer levels."
        )
    if below.forward:
        splits = _forward(n_splits or _FRESH_SPLITS, problem, rows)
    else:
        strata = problem.strata
        most = len(units) if strata is None else min(len(units), np.bincount(strata[rows]).max())
        splits = _k_fold(n_splits or max(2, min(_FRESH_SPLITS, most)), problem, rows, seed)
    return Folds(tuple(splits), below.n_rows)


def holdout_folds(folds: Folds, problem: Problem, share: float) -> Folds:
    """The single split of a blending run. It depends on neither a seed nor the row order."""
    if not 0 < share < 1:
        raise KstackError(f"holdout={share!r} must be a share between 0 and 1, such as 0.1.")
    everything = np.arange(problem.n_rows)
    rows = np.delete(everything, [] if folds.never_validated is None else folds.never_validated)
    if folds.forward:
        held = first_share(rows[::-1], share, problem.groups)
    elif problem.groups is not None:
        order = _hashes(problem.group_names)[problem.groups[rows]].argsort(kind="stable")
        held = first_share(rows[order], share, problem.groups)
    else:
        ranked = rows[_hashes(problem.ids[rows]).argsort(kind="stable")]
        strata = np.zeros(len(rows)) if problem.strata is None else problem.strata[ranked]
        held = np.concatenate([first_share(ranked[strata == k], share) for k in np.unique(strata)])
    if not 0 < len(held) < problem.n_rows:
        raise KstackError(
            f"holdout={share} takes {len(held):,} of the {count(problem.n_rows, 'row')}. "
            "Choose a share that leaves rows on both sides."
        )
    return Folds(((np.delete(everything, held), np.sort(held)),), problem.n_rows)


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


def _forward(n_splits: int, problem: Problem, rows: Rows) -> list[Split]:
    units = rows if problem.groups is None else pd.factorize(problem.groups[rows])[0]
    distinct = np.unique(units)
    blocks = np.array_split(distinct, min(n_splits + 1, len(distinct)))[1:]
    return [(rows[units < block[0]], rows[np.isin(units, block)]) for block in blocks]


def _ask(splitter: Any, problem: Problem, rows: Rows) -> list[Split]:
    X = problem.X if len(rows) == problem.n_rows else rows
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
    column = problem.fold_column
    if not isinstance(given, str) or column is None or given.lower() != str(column.name).lower():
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
    if problem.groups is not None and problem.group_names is not None:
        shared = np.intersect1d(problem.groups[train], problem.groups[valid])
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
