"""A member's extra rows, and which of them a fold must go without."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.util import hash_array
from scipy import sparse

from kstack.messages import KstackError
from kstack.models.prepare import holds_collections, number_reader
from kstack.problem.column_types import ColumnTypes
from kstack.problem.files import find_column
from kstack.problem.ids import texts_of
from kstack.problem.tables import align, recode
from kstack.problem.types import Array, Rows, Table

#: Values that more training rows than this have in common describe a kind of row, not one row.
_MOST_TWINS = 10

#: A code for each training row, and one for each extra row. An extra row is tied to the training
#: rows that have its code, and to none if that is -1.
Ties = tuple[Rows, Rows]


def usable_with(train: Rows, ties: Sequence[Ties], n_extra: int) -> Array:
    """A mask of the extra rows that are tied to no training row outside ``train``."""
    usable = np.ones(n_extra, bool)
    for codes, extra_codes in ties:
        usable &= ~np.isin(extra_codes, np.delete(codes, train))
    return usable


def find_copies(
    X: Table, extra: Table, features: Table, extra_features: Table, types: ColumnTypes
) -> list[Ties]:
    """Tie the extra rows to the training rows that they repeat.

    Rows are compared on all the columns that ``X`` and ``extra`` share, since distinct rows may
    coincide on the ``features`` that a member sees. Labels take no part, or a row's own label
    would sway its prediction.
    """
    by_features = _equal_rows(features, extra_features, types)
    by_name = isinstance(X, pd.DataFrame) and isinstance(extra, pd.DataFrame)
    tell_rows_apart = by_features[0].max() == X.shape[0] - 1
    if X is features or tell_rows_apart or not (by_name or extra.shape[1] == X.shape[1]):
        ties = by_features
    else:
        ties = _equal_rows(X, extra if by_name else align(extra, X, types, "extra_rows"), types)
    return [ties] if (ties[1] >= 0).any() else []


def find_group_members(groups: Rows, names: pd.Index, column: pd.Series) -> list[Ties]:
    """Tie the extra rows to the training rows of the groups that ``column`` puts them in."""
    texts = texts_of(names)
    codes = recode(column, texts.unique())
    return [(texts.unique().get_indexer(texts)[groups], codes)] if (codes >= 0).any() else []


def _equal_rows(X: Table, extra: Table, types: ColumnTypes) -> Ties:
    if sparse.issparse(X):
        hashes, extra_hashes = _sparse_hashes(X), _sparse_hashes(extra)
    else:
        hashes, extra_hashes = _dense_hashes(pd.DataFrame(X), pd.DataFrame(extra), types)
    codes, distinct = pd.factorize(hashes)
    extra_codes = pd.Index(distinct).get_indexer(pd.Index(extra_hashes))
    counts = np.bincount(codes)
    extra_counts = np.bincount(extra_codes + 1, minlength=len(counts) + 1)[1:]
    if not np.array_equal(counts, extra_counts):  # Or else it repeats the whole table.
        extra_codes[counts[extra_codes] > _MOST_TWINS] = -1
    return codes, extra_codes


def _dense_hashes(X: pd.DataFrame, extra: pd.DataFrame, types: ColumnTypes) -> tuple[Array, Array]:
    hashes = np.zeros(len(X) + len(extra), np.uint64)
    for name, column in X.items():
        found = name if name in extra else find_column(list(extra.columns), name)
        if found is None or holds_collections(column):
            continue
        # A column that the member does not use may hold something else altogether.
        with suppress(KstackError, TypeError, ValueError):
            renamed = extra[[found]].set_axis([name], axis=1)
            other = align(renamed, X[[name]], types, "extra_rows")[name]
            values = _comparable(column, other)
            # A constant may only mark the source of the rows, and an empty column is unknown.
            if (values[: len(X)] != values[0]).any() and extra[found].notna().any():
                hashes = hash_array(hashes + values)
    return hashes[: len(X)], hashes[len(X) :]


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
