"""Which of a member's extra rows would leak a fold's validation rows, and must be left out.

Extra rows are matched to training rows once: as copies, by group, or by time. A fold then uses
only those whose matches are all in its training part.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from pandas.util import hash_array
from scipy import sparse

from kstack._typing import Array, Rows, Table
from kstack.data.column_types import ColumnTypes
from kstack.data.ids import texts_of
from kstack.data.readers import find_column
from kstack.data.shift import time_ranks
from kstack.data.tables import align, recode
from kstack.exceptions import KstackError
from kstack.members.preprocessing import holds_collections, number_reader

#: Values that more training rows than this have in common describe a kind of row, not one row.
_MAX_DUPLICATES = 10
#: Columns form a key if at most this share of the training rows repeat another's values in them.
_MAX_REPEATS_IN_KEY = 0.05
_MAX_KEYS = 5

#: A code for each training row, and one for each extra row. An extra row matches the training
#: rows that have its code, and none if that is -1.
Matches = tuple[Rows, Rows]


def usable_with(train: Rows, matches: Sequence[Matches], n_extra: int) -> Array:
    """A mask of the extra rows that match no training row outside ``train``."""
    usable = np.ones(n_extra, bool)
    for codes, extra_codes in matches:
        usable &= ~np.isin(extra_codes, np.delete(codes, train))
    return usable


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
