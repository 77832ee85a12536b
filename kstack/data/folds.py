"""Folds: one list of (training rows, validation rows) for every validation scheme."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kstack._typing import Array, Rows, Split
from kstack.data.dataset import Dataset
from kstack.data.ids import as_text
from kstack.data.readers import PARQUET
from kstack.data.tables import column_for, column_named, take
from kstack.exceptions import KstackError
from kstack.messages import count, some

TRAINING, VALIDATION = 1, 2


@dataclass(frozen=True, eq=False, repr=False)
class Folds:
    """The splits of a stack. Iterates as ``(train_rows, valid_rows)``; valid as any ``cv=``."""

    splits: tuple[Split, ...]
    n_rows: int
    #: Rows that a fold column marks -1, which no holdout may take either.
    never_validated: Rows | None = None
    #: Each row's place in time, where that is not its position. Rows may share one.
    times: Rows | None = None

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
        times = np.arange(self.n_rows) if self.times is None else self.times
        return all(times[train].max() <= times[valid].min() for train, valid in self.splits)

    def out_of_fold(self, by_split: Sequence[Array]) -> Array:
        """Each row's mean prediction over the splits that validate it, or NaN if none does."""
        total = np.zeros((self.n_rows, *by_split[0].shape[1:]))
        for (_, valid), values in zip(self.splits, by_split, strict=True):
            total[valid] += values
        return np.asarray(
            (total.T / np.where(self.times_validated, self.times_validated, np.nan)).T
        )

    def in_time_order(self, rows: Rows) -> Rows:
        """Some rows, from the earliest to the latest."""
        return (
            np.sort(rows) if self.times is None else rows[self.times[rows].argsort(kind="stable")]
        )

    @cached_property
    def packed(self) -> "PackedFolds":
        return PackedFolds.of([roles(split, self.n_rows) for split in self.splits])

    @cached_property
    def rows(self) -> Rows:
        """The rows that any split uses."""
        return np.flatnonzero(sum(roles(split, self.n_rows) > 0 for split in self.splits))

    @cached_property
    def times_validated(self) -> Rows:
        """How many splits validate each row."""
        return np.bincount(np.concatenate([v for _, v in self.splits]), minlength=self.n_rows)


@dataclass(frozen=True)
class PackedFolds:
    """Folds at two bits a row and split, to be kept beside each of hundreds of imported members."""

    splits: tuple[tuple[bytes, bytes], ...]

    @classmethod
    def of(cls, by_split: Sequence[Array]) -> "PackedFolds":
        """From each split's `roles`."""
        return cls(tuple((_bits(own == TRAINING), _bits(own == VALIDATION)) for own in by_split))

    def roles(self, n_rows: int) -> list[Array]:
        def flags(bits: bytes) -> Array:
            return np.unpackbits(np.frombuffer(bits, np.uint8), count=n_rows).astype(np.int8)

        return [flags(train) * TRAINING + flags(valid) * VALIDATION for train, valid in self.splits]

    def agrees_with(self, own: "PackedFolds") -> bool:
        """Whether predictions made on these folds saw no label that those on ``own`` did not."""
        if len(self.splits) == len(own.splits) == 1:
            theirs, ours = (np.frombuffer(folds.splits[0][0], np.uint8) for folds in (self, own))
            return not (theirs & ~ours).any()
        # As sets, since people number the same folds differently.
        return set(self.splits) == set(own.splits)


def _bits(flags: Array) -> bytes:
    return np.packbits(flags).tobytes()


def roles(split: Split, n_rows: int) -> Array:
    """What each row is to one split: 0 for unused, `TRAINING` or `VALIDATION`."""
    own = np.zeros(n_rows, np.int8)
    own[split[0]], own[split[1]] = TRAINING, VALIDATION
    return own


_DEFAULT_SPLITS = 5


def names_a_file(cv: Any) -> bool:
    """Whether ``cv=`` is the path of a prediction file, and not a column's name."""
    return isinstance(cv, Path) or (isinstance(cv, str) and cv.lower().endswith(PARQUET))


def make_folds(cv: Any, dataset: Dataset, seed: int) -> Folds:
    """The folds for what was passed as ``cv=``. A splitter is asked once, here."""
    never, times = None, dataset.times
    rows = np.arange(dataset.n_rows) if times is None else times.argsort(kind="stable")
    if cv is None or isinstance(cv, Integral):
        n_splits = _DEFAULT_SPLITS if cv is None else int(cv)
        if n_splits < 2:
            raise KstackError(
                f"cv={cv} is too few folds. For a single holdout, use run(mode='blending')."
            )
        if times is None:
            splits = _k_fold(n_splits, dataset, rows, seed)
        else:
            splits = _forward(n_splits, dataset, rows, times)
    elif isinstance(cv, Folds) or hasattr(cv, "test_fold"):  # They name rows by position.
        splits = _ask(cv, replace(dataset, time=None), np.arange(dataset.n_rows))
    elif hasattr(cv, "split") and not isinstance(cv, str):
        splits = _ask(cv, dataset, rows)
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
            splits, never = _from_column(given, dataset)
    if not splits:
        raise KstackError("cv= gave no splits. If it is a generator, was it already used up?")
    checked = tuple(_check(split, number, dataset) for number, split in enumerate(splits))
    if isinstance(cv, Folds):  # It has checked the number of rows, and may know their times.
        return cv
    return Folds(checked, dataset.n_rows, never, times)


def folds_above(
    below: Folds, covered: Array, dataset: Dataset, seed: int, n_splits: int | None = None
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
    units = rows if dataset.groups is None else np.unique(dataset.groups[rows])
    if len(units) < 2 + below.forward:
        noun = "row" if dataset.groups is None else "group"
        raise KstackError(
            f"The level below predicts {count(len(units), noun)}, too few to validate another "
            "level on. Use a larger holdout, more splits or fewer levels."
        )
    if below.forward:
        splits = _forward(
            n_splits or _DEFAULT_SPLITS, dataset, below.in_time_order(rows), below.times
        )
    else:
        strata = dataset.strata
        most = len(units) if strata is None else min(len(units), np.bincount(strata[rows]).max())
        if dataset.has_ids and not covered.all():
            # So that blending gives the same stack in any row order, as its holdout does.
            rows = rows[_hashes(dataset.ids[rows]).argsort(kind="stable")]
        splits = _k_fold(n_splits or max(2, min(_DEFAULT_SPLITS, most)), dataset, rows, seed)
    return Folds(tuple(splits), below.n_rows, times=below.times)


def folds_within(folds: Folds, covered: Array, dataset: Dataset) -> Sequence[Split]:
    """Splits of a member's covered rows, to cross-fit its decision on. None if they are too few."""
    try:
        return folds_above(folds, covered, dataset, 0).splits
    except KstackError:
        return ()


def holdout_folds(folds: Folds, dataset: Dataset, share: float) -> Folds:
    """The single split of a blending run. It depends on neither a seed nor the row order."""
    if not 0 < share < 1:
        raise KstackError(f"holdout={share!r} must be a share between 0 and 1, such as 0.1.")
    everything = np.arange(dataset.n_rows)
    rows = np.delete(everything, [] if folds.never_validated is None else folds.never_validated)
    if folds.forward:
        whole = folds.times if dataset.groups is None else dataset.groups
        held = first_share(folds.in_time_order(rows)[::-1], share, whole)
    elif dataset.groups is not None:
        order = _hashes(dataset.group_names)[dataset.groups[rows]].argsort(kind="stable")
        held = first_share(rows[order], share, dataset.groups)
    else:
        ranked = rows[_hashes(dataset.ids[rows]).argsort(kind="stable")]
        strata = np.zeros(len(rows)) if dataset.strata is None else dataset.strata[ranked]
        held = np.concatenate([first_share(ranked[strata == k], share) for k in np.unique(strata)])
    train = np.delete(everything, held)
    if len(held) and folds.forward and folds.times is not None and dataset.groups is not None:
        train = _earlier_than(held, train, folds.times)
    if not len(held) or not len(train):
        raise KstackError(
            f"holdout={share} takes {len(held):,} of the {count(dataset.n_rows, 'row')}. "
            "Choose a share that leaves rows on both sides."
        )
    split = folds.in_time_order(train), folds.in_time_order(held)
    return Folds((split,), dataset.n_rows, times=folds.times)


def first_share(ranked: Rows, share: float, groups: Rows | None = None) -> Rows:
    """The first ``share`` of some ranked rows, widened to whole groups."""
    first = ranked[: int(share * len(ranked) + 0.5)]
    return first if groups is None else ranked[np.isin(groups[ranked], groups[first])]


def _hashes(ids: Any) -> Array:
    digests = b"".join(sha256(text.encode()).digest()[:8] for text in as_text(ids).tolist())
    return np.frombuffer(digests, ">u8")


def _k_fold(n_splits: int, dataset: Dataset, rows: Rows, seed: int) -> list[Split]:
    from sklearn import model_selection

    if n_splits < 2:
        raise KstackError(
            f"cv={n_splits} is too few folds. For a single holdout, use run(mode='blending')."
        )
    stratified = "" if dataset.strata is None else "Stratified"
    grouped = "" if dataset.groups is None else "Group"
    splitter = getattr(model_selection, f"{stratified}{grouped}KFold")
    splits = _ask(splitter(n_splits, shuffle=True, random_state=seed), dataset, rows)
    # With few groups, the stratified splitter can leave a fold with no rows.
    return [split for split in splits if len(split[1])]


def _forward(n_splits: int, dataset: Dataset, rows: Rows, times: Rows | None) -> list[Split]:
    """Blocks of some rows in time order. Each but the first is validated on those before it."""
    if dataset.groups is None:
        blocks = _block_numbers(len(rows), n_splits + 1)
        if times is not None and times[rows[0]] < times[rows[-1]]:
            # Rows of one time stay together, in the block of the middle one.
            own = times[rows]
            first, end = own.searchsorted(own, "left"), own.searchsorted(own, "right")
            blocks = blocks[(first + end - 1) // 2]
    else:
        groups, distinct = pd.factorize(dataset.groups[rows])
        blocks = _block_numbers(len(distinct), n_splits + 1)[groups]
    splits = [(rows[blocks < k], rows[blocks == k]) for k in np.unique(blocks)[1:]]
    if times is not None and dataset.groups is not None:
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


def _ask(splitter: Any, dataset: Dataset, rows: Rows) -> list[Split]:
    X: Any = rows
    if len(rows) == dataset.n_rows:
        X = dataset.X if dataset.times is None else take(dataset.X, rows)
    ys = [target.y[rows] for target in dataset.targets]
    groups = None if dataset.groups is None else dataset.groups[rows]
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


def _from_column(given: Any, dataset: Dataset) -> tuple[list[Split], Rows]:
    column = column_named(dataset.fold_columns, given) if isinstance(given, str) else None
    if column is None:
        column = column_for(dataset.X, given if isinstance(given, str) else np.asarray(given), "cv")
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


def _check(split: Sequence[Any], number: int, dataset: Dataset) -> Split:
    where = f"Split {number} of cv="
    if len(split) != 2:
        raise KstackError(f"{where} is not a (training rows, validation rows) pair.")
    train, valid = (_positions(part, where, dataset.n_rows) for part in split)
    seen = np.bincount(valid, minlength=dataset.n_rows)
    if seen.max() > 1:
        raise KstackError(f"{where} validates rows twice ({some(np.flatnonzero(seen > 1))}).")
    if len(both := train[seen[train] > 0]):
        raise KstackError(
            f"{where} trains on rows that it validates ({some(both)}), which would leak their "
            "labels. Keep the two parts apart."
        )
    # Groups that kstack has found by itself do not overrule the user's own splits.
    given_groups = dataset.shift.entity is None
    if given_groups and dataset.groups is not None and dataset.group_names is not None:
        sides = [
            np.bincount(dataset.groups[rows], minlength=len(dataset.group_names))
            for rows in (train, valid)
        ]
        shared = np.flatnonzero(np.minimum(*sides))
        if len(shared):
            raise KstackError(
                f"{where} has groups on both sides ({some(dataset.group_names[shared])}), which "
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
