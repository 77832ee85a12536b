"""Folds, and how they are made from ``cv=``.

Every validation scheme, from K-fold to a single holdout, is a `Folds`: a list of (training rows,
validation rows). `make_folds` builds those of level 1, `holdout_folds` the split for blending, and
`folds_above` those of an upper level. `PackedFolds` is only their compact storage.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from numbers import Integral
from pathlib import Path
from typing import TypeGuard

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kstack._typing import Array, Rows, Split, Splitter, Table
from kstack.data.dataset import Dataset, join_targets
from kstack.data.ids import as_text
from kstack.data.readers import PARQUET
from kstack.data.tables import column_for, column_named, take
from kstack.exceptions import KstackError
from kstack.messages import count, some

#: A row's role in a split, as prediction files store it. 0 is for a row that is not used.
TRAINING, VALIDATION = 1, 2
_DEFAULT_SPLITS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Folds:
    """The cross-validation splits of a level.

    Iterating yields ``(train_rows, valid_rows)``. It is also a scikit-learn splitter, so it can be
    passed as any ``cv=``.
    """

    splits: tuple[Split, ...]
    n_rows: int
    #: Rows that a fold column marks -1, which no holdout may take either.
    never_validated: Rows | None = None
    #: Each row's rank in time, with ties. None means that the row order is the time order.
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

    def split(self, X: Table = None, y: object = None, groups: object = None) -> Iterator[Split]:
        """The splits, as scikit-learn asks for them."""
        if X is not None and np.shape(X)[0] != self.n_rows:
            raise KstackError(
                f"These folds are for {count(self.n_rows, 'row')}, not {np.shape(X)[0]:,}. "
                "Use them with the table that they were made for."
            )
        return iter(self)

    def get_n_splits(self, X: Table = None, y: object = None, groups: object = None) -> int:
        """The number of splits, as scikit-learn asks for it."""
        return len(self)

    @cached_property
    def forward(self) -> bool:
        """Whether the training rows always precede the validation rows."""
        times = np.arange(self.n_rows) if self.times is None else self.times
        return all(times[train].max() <= times[valid].min() for train, valid in self.splits)

    @property
    def is_cross_validation(self) -> bool:
        """Whether splits train on each other's validation rows, as forward splits do not."""
        return len(self) > 1 and not self.forward

    def out_of_fold(self, by_split: Sequence[Array]) -> Array:
        """Each row's mean prediction over the splits that validate it, or NaN if none does."""
        total = np.zeros((self.n_rows, *by_split[0].shape[1:]))
        for (_, valid), values in zip(self.splits, by_split, strict=True):
            total[valid] += values
        counts = np.where(self.times_validated, self.times_validated, np.nan)
        return np.asarray((total.T / counts).T)

    def in_time_order(self, rows: Rows) -> Rows:
        """Some rows, from the earliest to the latest."""
        if self.times is None:
            return np.sort(rows)
        return rows[self.times[rows].argsort(kind="stable")]

    def roles(self) -> list[Array]:
        """For each split, each row's role: `TRAINING`, `VALIDATION`, or 0 if it is not used."""
        by_split = []
        for train, valid in self.splits:
            roles = np.zeros(self.n_rows, np.int8)
            roles[train] = TRAINING
            roles[valid] = VALIDATION
            by_split.append(roles)
        return by_split

    @cached_property
    def packed(self) -> "PackedFolds":
        """The same splits in compact form."""
        return PackedFolds.of(self.roles())

    @cached_property
    def rows(self) -> Rows:
        """The rows that any split uses."""
        return np.flatnonzero(np.any(self.roles(), axis=0))

    @cached_property
    def times_validated(self) -> Rows:
        """How many splits validate each row."""
        validated = np.concatenate([valid for _, valid in self.splits])
        return np.bincount(validated, minlength=self.n_rows)


@dataclass(frozen=True)
class PackedFolds:
    """The compact storage of `Folds.roles`, at two bits for each row and split.

    Each of hundreds of imported members keeps its folds in this form. `of` packs, and `roles`
    unpacks. The order of the rows within a split is not kept.
    """

    #: For each split, a bit mask of its training rows and one of its validation rows.
    splits: tuple[tuple[bytes, bytes], ...]

    @classmethod
    def of(cls, by_split: Sequence[Array]) -> "PackedFolds":
        """Pack the roles of each split, from `Folds.roles` or from a prediction file."""
        masks = ((_pack(roles == TRAINING), _pack(roles == VALIDATION)) for roles in by_split)
        return cls(tuple(masks))

    def roles(self, n_rows: int) -> list[Array]:
        """Unpack the roles of each split, as `Folds.roles` gives them."""
        return [
            _unpack(train, n_rows) * TRAINING + _unpack(valid, n_rows) * VALIDATION
            for train, valid in self.splits
        ]

    def agrees_with(self, other: "PackedFolds") -> bool:
        """Whether predictions made on these folds saw only labels that ``other`` allows."""
        if len(self.splits) == len(other.splits) == 1:
            # A holdout agrees if its training rows are among the other's.
            train = np.frombuffer(self.splits[0][0], np.uint8)
            other_train = np.frombuffer(other.splits[0][0], np.uint8)
            return not (train & ~other_train).any()
        # As sets, since people number the same folds differently.
        return set(self.splits) == set(other.splits)


def make_folds(cv: object, dataset: Dataset, seed: int) -> Folds:
    """The folds for what was passed as ``cv=``. A splitter is called once, here."""
    never_validated, times = None, dataset.times
    rows = dataset.labelled_rows
    if times is not None:
        rows = rows[times[rows].argsort(kind="stable")]
    splits: Sequence[Sequence[ArrayLike]]
    if cv is None or isinstance(cv, Integral):
        n_splits = _DEFAULT_SPLITS if cv is None else int(cv)
        _check_n_splits(n_splits)
        if times is None:
            splits = _k_fold_splits(n_splits, dataset, rows, seed)
        else:
            splits = _forward_splits(n_splits, dataset, rows, times)
    elif isinstance(cv, str | pd.Series | np.ndarray):
        splits, never_validated = _splits_from_column(cv, dataset)
    elif _is_splitter(cv):
        if isinstance(cv, Folds) or hasattr(cv, "test_fold"):
            # These and `PredefinedSplit` name rows by position, so the rows are not sorted by time.
            splits = _call_splitter(cv, replace(dataset, time=None), np.arange(dataset.n_rows))
        else:
            splits = _call_splitter(cv, dataset, rows)
    elif isinstance(cv, Iterable):
        items = list(cv)
        if items and np.isscalar(items[0]):
            splits, never_validated = _splits_from_column(np.asarray(items), dataset)
        else:
            splits = items
    else:
        raise KstackError(
            f"cv={cv!r} is not a number of folds, a splitter, a list of (train, valid) pairs "
            "or a fold column. For a single holdout, use run(mode='blending')."
        )
    if not splits:
        raise KstackError("cv= gave no splits. If it is a generator, was it already used up?")
    checked = tuple(_check_split(split, number, dataset) for number, split in enumerate(splits))
    if isinstance(cv, Folds):  # It has checked the number of rows, and may know their times.
        return replace(cv, splits=checked)
    return Folds(checked, dataset.n_rows, never_validated, times)


def holdout_folds(folds: Folds, dataset: Dataset, share: float) -> Folds:
    """The single split of a blending run. It depends on neither a seed nor the row order."""
    if not 0 < share < 1:
        raise KstackError(f"holdout={share!r} must be a share between 0 and 1, such as 0.1.")
    rows = dataset.labelled_rows
    if folds.never_validated is not None:
        rows = rows[~np.isin(rows, folds.never_validated)]
    if folds.forward:
        kept_together = folds.times if dataset.groups is None else dataset.groups
        holdout = first_share(folds.in_time_order(rows)[::-1], share, kept_together)
    elif dataset.groups is not None and dataset.group_names is not None:
        order = _id_hashes(dataset.group_names)[dataset.groups[rows]].argsort(kind="stable")
        holdout = first_share(rows[order], share, dataset.groups)
    else:
        ranked = rows[_id_hashes(dataset.ids[rows]).argsort(kind="stable")]
        strata = np.zeros(len(rows)) if dataset.strata is None else dataset.strata[ranked]
        holdout = np.concatenate(
            [first_share(ranked[strata == k], share) for k in np.unique(strata)]
        )
    train = dataset.labelled_rows[~np.isin(dataset.labelled_rows, holdout)]
    if len(holdout) and folds.forward and folds.times is not None and dataset.groups is not None:
        train = _earlier_than(holdout, train, folds.times)
    if not len(holdout) or not len(train):
        raise KstackError(
            f"holdout={share} takes {len(holdout):,} of the {count(dataset.n_rows, 'row')}. "
            "Choose a share that leaves rows on both sides."
        )
    split = folds.in_time_order(train), folds.in_time_order(holdout)
    return Folds((split,), dataset.n_rows, times=folds.times)


def folds_above(
    below: Folds, covered: Array, dataset: Dataset, seed: int, n_splits: int | None = None
) -> Folds:
    """The splits of a level whose inputs have values for the ``covered`` rows only.

    They are those of the level below, restricted to those rows. If that leaves none, as after a
    holdout, or if ``n_splits`` is given, the covered rows are split again.
    """
    if n_splits is None:
        if covered.all():
            return below
        cut = [(train[covered[train]], valid[covered[valid]]) for train, valid in below.splits]
        if kept := tuple(split for split in cut if len(split[0]) and len(split[1])):
            return Folds(kept, below.n_rows, times=below.times)
    rows = np.flatnonzero(covered)
    units = rows if dataset.groups is None else np.unique(dataset.groups[rows])
    if len(units) < (3 if below.forward else 2):
        noun = "row" if dataset.groups is None else "group"
        raise KstackError(
            f"The level below predicts {count(len(units), noun)}, too few to validate another "
            "level on. Use a larger holdout, more splits or fewer levels."
        )
    if below.forward:
        splits = _forward_splits(
            n_splits or _DEFAULT_SPLITS, dataset, below.in_time_order(rows), below.times
        )
    else:
        strata = dataset.strata
        max_splits = (
            len(units) if strata is None else min(len(units), np.bincount(strata[rows]).max())
        )
        if dataset.has_ids and not covered.all():
            # So that blending gives the same stack in any row order, as its holdout does.
            rows = rows[_id_hashes(dataset.ids[rows]).argsort(kind="stable")]
        splits = _k_fold_splits(
            n_splits or max(2, min(_DEFAULT_SPLITS, max_splits)), dataset, rows, seed
        )
    return Folds(tuple(splits), below.n_rows, times=below.times)


def decision_splits(folds: Folds, covered: Array, dataset: Dataset) -> Sequence[Split]:
    """Splits of a member's covered rows, to cross-fit its decision on. Empty if too few."""
    try:
        return folds_above(folds, covered, dataset, 0).splits
    except KstackError:
        return ()


def first_share(ranked: Rows, share: float, groups: Rows | None = None) -> Rows:
    """The first ``share`` of some ranked rows, widened to whole groups."""
    first = ranked[: int(share * len(ranked) + 0.5)]
    return first if groups is None else ranked[np.isin(groups[ranked], groups[first])]


def names_a_file(cv: object) -> bool:
    """Whether ``cv=`` is the path of a prediction file, and not a column's name."""
    return isinstance(cv, Path) or (isinstance(cv, str) and cv.lower().endswith(PARQUET))


def _check_n_splits(n_splits: int) -> None:
    if n_splits < 2:
        raise KstackError(
            f"cv={n_splits} is too few folds. For a single holdout, use run(mode='blending')."
        )


def _k_fold_splits(n_splits: int, dataset: Dataset, rows: Rows, seed: int) -> list[Split]:
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    _check_n_splits(n_splits)
    if dataset.groups is None:
        splitter = KFold if dataset.strata is None else StratifiedKFold
    else:
        splitter = GroupKFold if dataset.strata is None else StratifiedGroupKFold
    splits = _call_splitter(splitter(n_splits, shuffle=True, random_state=seed), dataset, rows)
    # With few groups, the stratified splitter can leave a fold with no rows.
    return [split for split in splits if len(split[1])]


def _forward_splits(n_splits: int, dataset: Dataset, rows: Rows, times: Rows | None) -> list[Split]:
    """Expanding-window splits of ``rows``, which are in time order, like `TimeSeriesSplit`'s."""
    if dataset.groups is None:
        blocks = _block_numbers(len(rows), n_splits + 1)
        if times is not None and times[rows[0]] < times[rows[-1]]:
            # Rows of one time stay together, in the block of the middle one.
            row_times = times[rows]
            first, end = (
                row_times.searchsorted(row_times, "left"),
                row_times.searchsorted(row_times, "right"),
            )
            blocks = blocks[(first + end - 1) // 2]
    else:
        groups, distinct = pd.factorize(dataset.groups[rows])
        blocks = _block_numbers(len(distinct), n_splits + 1)[groups]
    splits = [(rows[blocks < k], rows[blocks == k]) for k in np.unique(blocks)[1:]]
    if times is not None and dataset.groups is not None:
        n_train_before = len(splits[-1][0]) if splits else 0
        splits = [(_earlier_than(valid, train, times), valid) for train, valid in splits]
        splits = [(train, valid) for train, valid in splits if len(train)]
        if not splits or len(splits[-1][0]) < n_train_before / 2:
            raise KstackError(
                "The groups overlap in time, so folds that both run forward and keep groups whole "
                "would have few rows to learn from. Pass time= (--time) or groups= (--groups), "
                "but not both."
            )
    return splits


def _earlier_than(valid: Rows, train: Rows, times: Rows) -> Rows:
    """The training rows that precede all validation rows. Groups may overlap in time."""
    return np.asarray(train[times[train] < times[valid].min()])


def _block_numbers(size: int, n_blocks: int) -> Rows:
    lengths = [len(block) for block in np.array_split(np.arange(size), n_blocks)]
    return np.repeat(np.arange(n_blocks), lengths)


def _is_splitter(cv: object) -> TypeGuard[Splitter]:
    return hasattr(cv, "split")


def _call_splitter(splitter: Splitter, dataset: Dataset, rows: Rows) -> list[Split]:
    """Split ``rows``. The splitter sees their features if they are all that have labels."""
    X: Table = rows
    if len(rows) == dataset.n_rows and dataset.times is None:
        X = dataset.X
    elif len(rows) >= len(dataset.labelled_rows):
        X = take(dataset.X, rows)
    y = join_targets([target.y[rows] for target in dataset.targets])
    groups = None if dataset.groups is None else dataset.groups[rows]
    try:
        # Splitters warn of rare classes and of unused groups. Both are dealt with here.
        with warnings.catch_warnings(action="ignore"):
            splits = splitter.split(X, y, groups)
            return [(rows[train], rows[valid]) for train, valid in splits]
    except (ValueError, IndexError) as error:
        raise KstackError(
            f"{type(splitter).__name__} cannot split these {count(len(rows), 'row')}: {error} "
            "Change cv=, or pass groups= if it needs them."
        ) from error


def _splits_from_column(
    given: str | pd.Series | Array, dataset: Dataset
) -> tuple[list[Split], Rows]:
    """The splits for a fold column, and the rows that it marks as never validated."""
    column = column_named(dataset.fold_columns, given) if isinstance(given, str) else None
    if column is None:
        column = column_for(dataset.X, given if isinstance(given, str) else np.asarray(given), "cv")
    if column.iloc[dataset.labelled_rows].hasnans:
        raise KstackError(
            f"The fold column has missing values (rows {some(np.flatnonzero(column.isna()))}). "
            "Mark rows that are never validated with -1."
        )
    codes, _ = pd.factorize(column.mask(column.isin([-1, "-1"])), sort=True)
    numbers = np.unique(codes[dataset.labelled_rows])
    splits = [
        (np.flatnonzero(codes != k), np.flatnonzero(codes == k)) for k in numbers[numbers >= 0]
    ]
    return splits, np.flatnonzero(codes < 0)


def _check_split(split: Sequence[ArrayLike], number: int, dataset: Dataset) -> Split:
    where = f"Split {number} of cv="
    if len(split) != 2:
        raise KstackError(f"{where} is not a (training rows, validation rows) pair.")
    train, valid = (_row_positions(part, where, dataset.n_rows) for part in split)
    if len(dataset.labelled_rows) < dataset.n_rows:
        train, valid = (rows[np.isin(rows, dataset.labelled_rows)] for rows in (train, valid))
        if not (len(train) and len(valid)):
            raise KstackError(f"{where} has no labelled row on one side. Leave that split out.")
    seen = np.bincount(valid, minlength=dataset.n_rows)
    if seen.max() > 1:
        raise KstackError(f"{where} validates rows twice ({some(np.flatnonzero(seen > 1))}).")
    if len(both := train[seen[train] > 0]):
        raise KstackError(
            f"{where} trains on rows that it validates ({some(both)}), which would leak their "
            "labels. Keep the two parts apart."
        )
    # Groups that kstack inferred from the test table do not overrule the user's own splits.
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


def _row_positions(part: ArrayLike, where: str, n_rows: int) -> Rows:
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


def _id_hashes(ids: pd.Index) -> Array:
    """A pseudo-random number for each id, which depends only on its text."""
    digests = b"".join(sha256(text.encode()).digest()[:8] for text in as_text(ids).tolist())
    return np.frombuffer(digests, ">u8")


def _pack(mask: Array) -> bytes:
    return np.packbits(mask).tobytes()


def _unpack(bits: bytes, n_rows: int) -> Array:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=n_rows).astype(np.int8)
