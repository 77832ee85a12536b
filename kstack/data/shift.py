"""Train-test shift: later dates, new entities, and columns that test cannot use.

The default folds imitate what is found here. No label is used.
"""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from kstack._typing import Array, Rows
from kstack.data.dates import as_times, compact_date_columns, holds_dates
from kstack.data.ids import TEXT_KINDS, texts_of
from kstack.messages import some

#: With fewer test rows than this, the tables are not compared.
_MIN_TEST_ROWS = 10
#: Text with fewer levels than this is a plain category, and does not name entities.
_MIN_ENTITIES = 5
#: In a column of entities, at least this share of the training rows have a value that repeats,
#: and at most this share of the test rows have a value that training has.
_MIN_SHARE_REPEATED, _MAX_SHARE_SEEN = 0.75, 0.1
_TIME_WORDS = {
    *("date", "datetime", "time", "timestamp", "ts", "dt", "period", "era", "step"),
    *("year", "yr", "season", "quarter", "month", "week", "day", "hour"),
}


@dataclass(frozen=True, eq=False)
class Shift:
    """How the test rows differ from the training rows."""

    #: The columns that tell nothing about the test rows, each with the reason.
    unusable: Mapping[Hashable, str] = field(default_factory=dict)
    #: The column in which the test rows come later, if the folds follow it.
    time: Hashable | None = None
    #: The column in which the test rows have new values, if the folds keep its values whole.
    entity: Hashable | None = None

    @property
    def reason_for_folds(self) -> str:
        """Why the folds are not shuffled. Empty if the test table has not decided that."""
        if self.time is not None:
            reason = f"come later by {self.time!r}, so the folds run forward in time"
        elif self.entity is not None:
            reason = f"have new values of {self.entity!r}, so the folds keep those groups whole"
        else:
            return ""
        return f"The test rows {reason}. cv=5 (--folds 5) shuffles instead."


class CodedColumn(NamedTuple):
    """A column, with each training row's time rank or group code."""

    name: Hashable
    codes: Rows


def unusable_columns(train: pd.DataFrame, test: pd.DataFrame) -> dict[Hashable, str]:
    """The columns that are empty in test or have only unseen levels there, with the reason."""
    if len(test) < _MIN_TEST_ROWS:
        return {}
    found: dict[Hashable, str] = {}
    for name, filled in test.count().items():
        if filled < len(test) / 20:
            share = train[name].count() / (len(train) + 1)
            # `bdtr` is the binomial CDF: the chance of so few values if test were like train.
            if (
                filled / len(test) < share / 20
                and scipy.special.bdtr(filled, len(test), share) < 1e-6
            ):
                found[name] = f"is {'almost ' if filled else ''}empty in the test table"
        elif train[name].dtype.kind in TEXT_KINDS and _has_other_levels(train[name], test[name]):
            seen, new = (some(table[name].dropna().unique()) for table in (train, test))
            found[name] = f"has other levels in the test table ({new}) than in training ({seen})"
    return found


def later_column(train: pd.DataFrame, test: pd.DataFrame) -> CodedColumn | None:
    """The time column in which the test rows come later. Of several, the most fine-grained."""
    found = []
    compact = compact_date_columns(train)
    for name in train.columns:
        column = without_categories(train[name])
        if not (name in compact or _could_be_time(column)):
            continue
        train_times = _as_time_values(column).dropna()
        test_times = _as_time_values(without_categories(test[name])).dropna()
        if len(train_times) < 0.9 * len(train) or len(test_times) < max(
            0.9 * len(test), _MIN_TEST_ROWS
        ):
            continue
        # A few wrong dates are allowed for, and the last training day may be the first test day.
        last = train_times.quantile(0.99, "lower")
        if (
            test_times.quantile(0.01, "higher") >= last
            and test_times.median() > last > train_times.min()
        ):
            found.append(CodedColumn(name, time_ranks(column)))
    return max(found, key=lambda column: column.codes.max(), default=None)


def time_ranks(column: pd.Series) -> Rows:
    """Each row's dense rank in time, from 0. Missing times come first."""
    codes = pd.factorize(_as_time_values(column), sort=True)[0]
    return np.asarray(codes - codes.min())


def without_categories(column: pd.Series) -> pd.Series:
    """The values of an unordered categorical, which may be dates that were made categories."""
    unordered = isinstance(column.dtype, pd.CategoricalDtype) and not column.dtype.ordered
    return column.astype(object).infer_objects() if unordered else column


def entity_column(
    train: pd.DataFrame, test: pd.DataFrame, later: CodedColumn | None
) -> CodedColumn | None:
    """The coarsest column whose values repeat in training and are new in test.

    If the test rows also come ``later``, entities count only if they span the training period.
    Otherwise forward folds keep them apart already.
    """
    if len(test) < _MIN_TEST_ROWS:
        return None
    found = []
    for name in train.columns:
        groups = _new_groups(train[name], test[name])
        if groups is not None and (later is None or _spans_time(groups, later.codes)):
            found.append(CodedColumn(name, groups))
    return min(found, key=lambda column: column.codes.max(), default=None)


def _has_other_levels(train: pd.Series, test: pd.Series) -> bool:
    if pd.api.types.infer_dtype(train) not in ("string", "categorical"):
        return False
    few = all(part.nunique() < _MIN_ENTITIES for part in (train.iloc[:100], train))
    if not few or train.nunique() < 2 or holds_dates(train):
        return False
    levels, others = (texts_of(column.dropna().unique()) for column in (train, test))
    return not others.isin(levels).any()


def _could_be_time(column: pd.Series) -> bool:
    if column.dtype.kind not in "iuf":
        return holds_dates(column)
    # Numbers that are all higher in test may be row or patient numbers, so the name decides.
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(column.name))
    return not _TIME_WORDS.isdisjoint(map(str.lower, words))


def _as_time_values(column: pd.Series) -> pd.Series:
    return as_times(column) if holds_dates(column) else column


def _new_groups(train: pd.Series, test: pd.Series) -> Rows | None:
    """Each training row's group, if the column's values repeat in train and are new in test."""
    inferred = pd.api.types.infer_dtype(train.iloc[:100])
    if holds_dates(train):
        train, test = (as_times(column).dt.floor("D") for column in (train, test))
    elif inferred == "floating":
        if (train.iloc[:100].astype(float) % 1 > 0).any():
            return None
    elif inferred not in ("integer", "string", "categorical"):
        return None
    # A sample of both tables rules out most columns cheaply.
    train_sample, test_sample = (
        np.asarray(part.array[:: 1 + len(part) // 500]) for part in (train, test)
    )
    filled = test_sample[pd.notna(test_sample)]
    if len(filled) < len(test_sample) / 2 or _share_seen(filled, train_sample) > _MAX_SHARE_SEEN:
        return None
    codes, values = pd.factorize(train, sort=True)
    if _share_seen(filled, np.asarray(values)) > _MAX_SHARE_SEEN:
        return None
    sizes = np.bincount(codes[codes >= 0], minlength=1)
    repeated = sizes[sizes > 1].sum() / len(train)
    if (
        len(values) < _MIN_ENTITIES
        or repeated < _MIN_SHARE_REPEATED
        or sizes.max() > len(train) / 2
    ):
        return None
    missing = codes < 0
    codes[missing] = len(values) + np.arange(missing.sum())  # Each is a group of its own.
    return np.asarray(codes)


def _share_seen(values: Array, known: Array) -> float:
    distinct = set(known.tolist())
    return sum(value in distinct for value in values.tolist()) / len(values)


def _spans_time(groups: Rows, times: Rows) -> bool:
    """Whether most of the latest rows belong to groups that have rows in the earlier half."""
    latest, early = times >= np.quantile(times, 0.8), times < np.median(times)
    return bool(np.isin(groups[latest], groups[early]).mean() > 0.5)
