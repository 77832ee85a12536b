"""Folds: one list of (training rows, validation rows) for every validation scheme."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kstack.messages import KstackError, count
from kstack.problem.types import Array, Rows, Split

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
