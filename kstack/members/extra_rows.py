"""A member's ``extra_rows``, and which of them would leak a fold's validation rows.

Extra rows are matched to training rows once: as copies, by group, or by time. A fold then uses
only those whose matches are all in its training part.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.util import hash_array
from scipy import sparse

from kstack._typing import Array, Rows, Subset, Table
from kstack.data.column_types import ColumnTypes
from kstack.data.dataset import Dataset, meta_of
from kstack.data.ids import texts_of
from kstack.data.readers import find_column
from kstack.data.shift import time_ranks
from kstack.data.tables import (
    align,
    append_rows,
    as_table,
    column_for,
    column_named,
    names_in,
    parsing_like,
    recode,
    select,
    take_subset,
    without,
)
from kstack.data.target import Target
from kstack.data.validation import check_weights
from kstack.exceptions import KstackError
from kstack.members.base import LevelData
from kstack.members.introspection import is_function
from kstack.members.preprocessing import holds_collections, number_reader
from kstack.messages import count

if TYPE_CHECKING:
    from kstack.members.estimator import PreparedEstimator
    from kstack.members.model import Model

#: Values that more training rows than this have in common describe a kind of row, not one row.
_MAX_DUPLICATES = 10
#: Columns form a key if at most this share of the training rows repeat another's values in them.
_MAX_REPEATS_IN_KEY = 0.05
_MAX_KEYS = 5

#: A code for each training row, and one for each extra row. An extra row matches the training
#: rows that have its code, and none if that is -1.
Matches = tuple[Rows, Rows]


@dataclass(frozen=True, eq=False)
class ExtraRows:
    """Rows that join a member's training parts."""

    rows: Subset
    #: The training rows that they repeat, or share a group or a time with.
    matches: Sequence[Matches]
    are_test_rows: bool = False

    def usable_with(self, train: Rows) -> Subset:
        """Those that a fit on ``train`` may learn from."""
        usable = usable_with(train, self.matches, len(self.rows.y))
        return self.rows if usable.all() else take_subset(self.rows, np.flatnonzero(usable))


def usable_with(train: Rows, matches: Sequence[Matches], n_extra: int) -> Array:
    """A mask of the extra rows that match no training row outside ``train``."""
    usable = np.ones(n_extra, bool)
    for codes, extra_codes in matches:
        usable &= ~np.isin(extra_codes, np.delete(codes, train))
    return usable


def read_extra_rows(
    model: "Model", prepared: "PreparedEstimator", level: LevelData, data: Table | None
) -> ExtraRows:
    """Check ``extra_rows=``, and put it in the form of the member's table.

    ``data`` is the training table of ``data=``.
    """
    assert model.extra_rows is not None
    if level.below:
        raise KstackError("extra_rows= is for level 1: the level below has not predicted them.")
    source, y, *weight = model.extra_rows
    dataset, like, where = level.dataset, prepared.X, "extra_rows"
    whole = level.train.table(None, X=data)
    # A member's own tables need not have the stack's types under the same names.
    types = dataset.types if data is None else replace(dataset.types, columns={})
    table = as_table(source, where, parsing_like(whole, types, names_in(dataset.ids.name)))
    X = unselected = without(table, dataset.reserved, dataset.X)
    if dataset.id_parts and data is None and dataset.uses_id_parts(model.features):
        ids = pd.Index(column_for(table, dataset.ids.name, "id", where))
        X = pd.concat([X, dataset.id_parts.table(ids)], axis=1)
    if model.features is not None and not isinstance(X, pd.DataFrame):
        X = select(X, model.features)
    X = align(X, like, types, where)

    # Where they can be, rows are compared on all shared columns, and not only on a member's few.
    if data is None and isinstance(unselected, pd.DataFrame) and isinstance(like, pd.DataFrame):
        are_test_rows = _repeat_test_rows(unselected, dataset.X, dataset.X_test, types)
    else:
        are_test_rows = _repeat_test_rows(X, like, prepared.X_test, types)
    if are_test_rows and not model.allow_test_rows:
        raise KstackError(
            "Its extra_rows are the test rows. If a member labelled them, they carry the labels of "
            "every fold, and flatter the score. Use pseudo_labels='that member' instead, or insist "
            "with allow_test_rows=True, which marks the score."
        )

    rows = Subset(X, _labels(y, dataset, prepared.target, X.shape[0]), None)
    if prepared.log and rows.y.min() <= -1:
        raise KstackError("The y of extra_rows goes below -1, so it has no logarithm.")
    if weight:
        rows = rows._replace(weights=_weights(weight[0], X.shape[0]))
    if is_function(model.estimator):
        meta = meta_of(table, dataset.meta, dataset.types, where)
        rows = rows._replace(groups=_groups(table, dataset, required=False), meta=meta)
    elif prepared.response.ranks:
        rows = rows._replace(groups=_groups(table, dataset, required=True))

    matches = match_copies(whole, unselected, like, X, types) + _match_groups_and_times(
        table, level
    )
    # Matches are part of the cache key, so they are left out where they change no fit.
    all_usable = (usable_with(train, matches, X.shape[0]).all() for train, _ in level.folds.splits)
    if not prepared.spec.patience and all(all_usable):
        matches = []
    return ExtraRows(rows, matches, are_test_rows)


def match_copies(
    X: Table, extra: Table, features: Table, extra_features: Table, types: ColumnTypes
) -> list[Matches]:
    """Match the extra rows to the training rows that they repeat.

    Rows are compared on all the columns that ``X`` and ``extra`` share. Some of those may differ
    in a copy, as a row number or a frequency encoding does, so rows are also compared on smaller
    keys, such as the ``features`` that a member sees. Labels take no part, or a row's own label
    would affect its prediction.
    """
    n_rows = X.shape[0]
    by_features, keys = _row_hashes(features, extra_features, types)
    by_name = isinstance(X, pd.DataFrame) and isinstance(extra, pd.DataFrame)
    if X is features or not (by_name or extra.shape[1] == X.shape[1]):
        by_all = by_features
    else:
        if not by_name:
            extra = align(extra, X, types, "extra_rows")
        by_all, more_keys = _row_hashes(X, extra, types)
        keys += more_keys
    matches = [_equal_rows(by_all, n_rows)]
    # Add the one key that finds the most copies beyond those.
    best, best_gain = None, 0.0
    for key in (by_features, *keys):
        if (repeats := _share_repeated(key[:n_rows])) > _MAX_REPEATS_IN_KEY:
            continue
        by_key = _equal_rows(key, n_rows)
        # Distinct rows coincide on a key about as often as the training rows do.
        gain = _share_matched(by_key) - _share_matched(matches[0]) - 3 * repeats
        if gain > best_gain:
            best, best_gain = by_key, gain
    if best is not None:
        matches.append(best)
    return [match for match in matches if _share_matched(match)]


def match_by_time(time: pd.Series, column: pd.Series) -> list[Matches]:
    """Match each extra row to the training rows of its time, or else of the next or last time."""
    ranks = time_ranks(pd.concat([time, column], ignore_index=True))
    distinct, codes = np.unique(ranks[: len(time)], return_inverse=True)
    return [(codes, distinct.searchsorted(ranks[len(time) :]).clip(max=len(distinct) - 1))]


def match_by_group(groups: Rows, names: pd.Index, column: pd.Series) -> list[Matches]:
    """Match the extra rows to the training rows of the groups that ``column`` puts them in."""
    texts = texts_of(names)
    codes = recode(column, texts.unique())
    if not (codes >= 0).any():
        return []
    return [(texts.unique().get_indexer(texts)[groups], codes)]


def _labels(y: Table, dataset: Dataset, target: Target, n_rows: int) -> Array:
    """The extra rows' labels for a member's target, encoded as the stack's are."""
    if target.y.ndim == 2:
        return np.column_stack([_labels(y, dataset, one, n_rows) for one in dataset.targets])
    if isinstance(y, pd.DataFrame):
        y = column_named(y, target.name)
        if y is None:
            raise KstackError(f"The y of extra_rows lacks the column {target.name!r}.")
    if target in dataset.targets and np.shape(y)[1:] == (len(dataset.targets),):
        y = np.asarray(y)[:, dataset.targets.index(target)]
    if np.shape(y) != (n_rows,):
        raise KstackError(f"extra_rows has {count(n_rows, 'row')} and a y of shape {np.shape(y)}.")
    return target.encode(pd.Series(np.asarray(y)), "The y of extra_rows")


def _groups(table: Table, dataset: Dataset, *, required: bool) -> Rows | None:
    """Each extra row's group. A group that the stack lacks gets a number beyond the stack's."""
    if (names := dataset.group_names) is None:
        return None
    column = _extra_column(table, names.name, dataset)
    if column is not None and not column.hasnans:
        known = recode(column, texts_of(names).unique())
        return np.where(known >= 0, known, len(names) + pd.factorize(column)[0])
    if required:
        raise KstackError(
            f"A ranker needs each extra row's query. Give them the column {names.name!r}."
        )
    return np.arange(len(names), len(names) + table.shape[0])


def _weights(given: Any, n_rows: int) -> Array:
    if np.shape(given) not in ((), (n_rows,)):
        raise KstackError(
            f"extra_rows has {count(n_rows, 'row')} and a weight of shape {np.shape(given)}. "
            "Give one number, or one for each row."
        )
    return check_weights(pd.Series(np.broadcast_to(given, n_rows)), "The weight of extra_rows")


def _repeat_test_rows(extra: Table, X: Table, X_test: Table | None, types: ColumnTypes) -> bool:
    """Whether the extra rows are mostly test rows, or hold most of those.

    Where a table has few distinct rows, any rows coincide, as the training rows then show.
    """
    if X_test is None:
        return False
    hashes, _ = _row_hashes(append_rows(X, X_test), extra, types)
    train, test, added = np.split(hashes, np.cumsum([X.shape[0], X_test.shape[0]]))
    by_chance = 1 - (1 - np.isin(test, train).mean()) ** (len(added) / len(train))
    if np.isin(test, added).mean() - by_chance > 0.5:
        return True
    distinct, counts = np.unique(train, return_counts=True)
    if np.isin(added, distinct[counts == 1]).mean() > 0.5:
        return False  # They are copies of training rows, which folds leave out as they must.
    if len(added) == len(test) and np.array_equal(np.sort(added), np.sort(test)):
        return not np.array_equal(np.sort(train), np.sort(test))
    return bool(np.isin(added, test).mean() - np.isin(train, test).mean() > 0.5)


def _match_groups_and_times(table: Table, level: LevelData) -> list[Matches]:
    """Match the extra rows by the columns that split the folds, where they have those."""
    dataset, matches = level.dataset, []
    groups, names = dataset.groups, dataset.group_names
    if groups is not None and names is not None:
        column = _extra_column(table, names.name, dataset)
        if column is not None:
            matches += match_by_group(groups, names, column)
    if dataset.time is not None and level.folds.forward:
        column = _extra_column(table, dataset.time.name, dataset)
        if column is not None:
            like = dataset.time.to_frame()
            times = align(column.to_frame(dataset.time.name), like, dataset.types, "extra_rows")
            matches += match_by_time(dataset.time, times.iloc[:, 0])
    return matches


def _extra_column(table: Table, name: Hashable, dataset: Dataset) -> pd.Series | None:
    """A column of the extra rows, or a part of their ids."""
    if name is None:
        return None
    if dataset.id_parts and name in dataset.id_parts.names:
        ids = column_named(table, dataset.ids.name)
        return None if ids is None else dataset.id_parts.table(pd.Index(ids))[name]
    return column_named(table, name)


def _share_repeated(hashes: Array) -> float:
    return 1 - len(pd.unique(hashes)) / len(hashes)


def _share_matched(matches: Matches) -> float:
    return float(np.mean(matches[1] >= 0))


def _equal_rows(hashes: Array, n_rows: int) -> Matches:
    codes, distinct = pd.factorize(hashes[:n_rows])
    extra_codes = pd.Index(distinct).get_indexer(pd.Index(hashes[n_rows:]))
    counts = np.bincount(codes)
    extra_counts = np.bincount(extra_codes + 1, minlength=len(counts) + 1)[1:]
    if not np.array_equal(counts, extra_counts):  # If equal, they repeat the whole table.
        extra_codes[counts[extra_codes] > _MAX_DUPLICATES] = -1
    return codes, extra_codes


def _row_hashes(X: Table, extra: Table, types: ColumnTypes) -> tuple[Array, list[Array]]:
    """Hashes of the training rows and then the extra rows: on all columns, and on some keys.

    A key is a run of two or more columns that tells nearly all the training rows apart.
    """
    if sparse.issparse(X):
        return np.concatenate([_sparse_hashes(X), _sparse_hashes(extra)]), []
    hashes = key = empty = np.zeros(len(X) + len(extra), np.uint64)
    keys: list[Array] = []
    for values in _column_hashes(pd.DataFrame(X), pd.DataFrame(extra), types):
        hashes = hash_array(hashes + values)
        if len(keys) < _MAX_KEYS:
            has_two_columns = key is not empty
            key = hash_array(key + values)
            if has_two_columns and _share_repeated(key[: len(X)]) <= _MAX_REPEATS_IN_KEY:
                keys.append(key)
                key = empty
    return hashes, keys


def _column_hashes(X: pd.DataFrame, extra: pd.DataFrame, types: ColumnTypes) -> Iterator[Array]:
    for name, column in X.items():
        found = name if name in extra else find_column(list(extra.columns), name)
        if found is None or holds_collections(column):
            continue
        # A column that the member does not use may hold something else altogether.
        try:
            renamed = extra[[found]].set_axis([name], axis=1)
            values = _comparable(column, align(renamed, X[[name]], types, "extra_rows")[name])
        except (KstackError, TypeError, ValueError):
            continue
        # A constant may only mark the source of the rows, and an empty column is unknown.
        if (values[: len(X)] != values[0]).any() and extra[found].notna().any():
            yield values


def _comparable(column: pd.Series, other: pd.Series) -> Array:
    """A hash of each value of two aligned columns, which does not depend on their dtypes."""
    read = number_reader(column)
    if read is None:
        levels = texts_of(column.dropna().unique()).unique()
        codes = np.r_[recode(column, levels), recode(other, levels)]
        codes[np.r_[column.isna(), other.isna()]] = len(levels)
        return hash_array(codes)
    values = np.concatenate([read(column), read(other)])
    return hash_array(values) if values.dtype.kind in "iu" else _float_hashes(values)


def _float_hashes(values: Array) -> Array:
    """Hashes in single precision, since one of the tables may have been stored in that."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32) + np.float32(0)  # Adding zero turns -0.0 into 0.0.
    return hash_array(np.where(np.isnan(single), np.float32("nan"), single))


def _sparse_hashes(matrix: Table) -> Array:
    matrix = matrix.copy()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    cells = hash_array(_float_hashes(matrix.data) + matrix.indices.astype(np.uint64))
    totals = np.concatenate([np.zeros(1, np.uint64), cells.cumsum()])
    return np.asarray(np.diff(totals[matrix.indptr]))
