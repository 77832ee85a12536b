"""Operations on feature tables, which may be frames, arrays or sparse matrices."""

import os
from collections.abc import Collection, Hashable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kstack._typing import Array, Batch, Rows, Subset, Table
from kstack.data.column_types import ColumnTypes
from kstack.data.ids import TEXT_KINDS, holds_strings, text_of, texts_of
from kstack.data.readers import Parsing, find_column, match_columns, read_table
from kstack.exceptions import KstackError
from kstack.messages import count, some, suggest


def as_table(source: object, where: str, parsing: Parsing | None = None) -> Table:
    """Read or copy ``source``, so that the user's later edits to it change nothing.

    ``where`` names the table in error messages, here and throughout this package.
    """
    table: Table
    if isinstance(source, str | os.PathLike):
        table = read_table(source, parsing)
    elif isinstance(source, pd.DataFrame):
        table = source.copy()
    elif sparse.issparse(source):
        table = sparse.csr_matrix(source, copy=True)
    elif hasattr(source, "to_pandas"):
        table = source.to_pandas()
    elif hasattr(source, "collect_schema") and hasattr(source, "collect"):  # A Polars LazyFrame.
        table = source.collect().to_pandas()
    else:
        table = np.array(source)
        if table.ndim != 2:
            raise KstackError(
                f"{where} must be a DataFrame, a file path, a 2-D array or a sparse matrix; this "
                f"{type(source).__name__} has {count(table.ndim, 'dimension')}."
            )
        if table.dtype.kind not in "biuf":
            table = pd.DataFrame(table).infer_objects()
    if table.shape[0] == 0:
        raise KstackError(f"{where} has no rows. Check the file, or the filter that made it.")
    if isinstance(table, pd.DataFrame):
        refuse_repeated_columns(table, where)
    return table


def refuse_repeated_columns(frame: pd.DataFrame, where: str) -> None:
    """Raise an error if two columns have the same name."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise KstackError(f"{where} has several columns called {some(repeated)}. Rename them.")


def parsing_like(like: Table, types: ColumnTypes, ids: Collection[Hashable] = ()) -> Parsing:
    """How to read another file, so that the text columns of the training table stay text in it."""
    text: dict[Hashable, Collection[str]] = {}
    integers: list[Hashable] = []
    if isinstance(like, pd.DataFrame):
        integers = [name for name, dtype in like.dtypes.items() if dtype.kind in "iu"]
        for name in like.columns[[dtype.kind in TEXT_KINDS for dtype in like.dtypes]]:
            column = like[name]
            values = pd.Series(column.cat.categories) if column.dtype == "category" else column
            if holds_strings(values):
                text[name] = types.levels_like_missing(column)
    return Parsing(
        verbatim=ids, text=text, raw=types.keep_raw, decimal=types.decimal, keep_zeros=integers
    )


def with_types(
    train: Table,
    test: Table | None,
    options: ColumnTypes,
    where: str,
    skip: Collection[Hashable] = (),
) -> tuple[Table, ColumnTypes]:
    """A training table converted to its types, and those types. ``test`` helps to find them."""
    if not isinstance(train, pd.DataFrame):
        return train, options
    names = [
        name
        for name, dtype in train.dtypes.items()
        if dtype.kind in f"{TEXT_KINDS}M" and name not in skip
    ]
    test_columns = {}
    if isinstance(test, pd.DataFrame):
        test_columns = {
            name: test[spelling] for name, spelling in match_columns(names, test).items()
        }
    types = options.inferred(train[names], test_columns)
    return types.convert(train, where), types


def align(table: Table, like: Table, types: ColumnTypes, where: str) -> Table:
    """Give ``table`` the columns of ``like``: the same names, order, types and categories."""
    if not isinstance(like, pd.DataFrame) or not isinstance(table, pd.DataFrame):
        if table.shape[1] != like.shape[1]:
            raise KstackError(
                f"{where} has {count(table.shape[1], 'column')} and the training table has "
                f"{like.shape[1]}. Build both in the same way."
            )
        if sparse.issparse(like):
            return sparse.csr_matrix(table)
        dense = table.toarray() if sparse.issparse(table) else np.asarray(table)
        if not isinstance(like, pd.DataFrame):
            return dense
        table = pd.DataFrame(dense, columns=like.columns).infer_objects()
    found = match_columns(like.columns, table.columns)
    if missing := [name for name in like.columns if name not in found]:
        raise KstackError(
            f"{where} lacks {count(len(missing), 'column')} of the training table: "
            f"{some(missing, 10)}. Drop them from the training table, or add them there."
        )
    table = table[list(found.values())].set_axis(like.columns, axis=1).reset_index(drop=True)
    table = types.convert(table, where, like)
    for name, train_column in like.items():
        # Unordered categoricals compare equal whatever their order, though their codes differ.
        if table[name].dtype != train_column.dtype or train_column.dtype == "category":
            table[name] = _cast(table[name], train_column, where)
    return table


def recode(column: pd.Series, levels: pd.Index) -> Rows:
    """The position of each value's text in ``levels``; -1 for a missing or unknown value."""
    codes, values = pd.factorize(column)
    positions = levels.get_indexer(texts_of(values))
    return np.append(positions, -1)[codes]


def take(table: Table, rows: Rows) -> Table:
    """A copy of some rows."""
    if isinstance(table, pd.DataFrame):
        return table.take(rows).reset_index(drop=True)
    return table[rows]


def take_optional(table: Table | None, rows: Rows) -> Table | None:
    """As `take`, for a table or an array that may be None."""
    return None if table is None else take(table, rows)


def subsample(values: Array, most: int = 50_000) -> Array:
    """At most ``most`` evenly spread rows, for a coarse comparison."""
    return values[:: max(1, -(-len(values) // most))]


def example_rows(table: Table) -> Table:
    """A few rows that show `align` each column's type: they include its first non-missing value."""
    missing_first = table.columns[table.iloc[0].isna()] if isinstance(table, pd.DataFrame) else ()
    return take(table, np.unique([0, *(table[name].notna().argmax() for name in missing_first)]))


def select(table: Table, features: Sequence[Hashable]) -> Table:
    """Some columns: by name from a frame, by position from a matrix."""
    known = table.columns if isinstance(table, pd.DataFrame) else range(table.shape[1])
    for name in features:
        if name not in known:
            raise KstackError(
                f"features= names {name!r}, which is not a feature. {suggest(name, known)}"
            )
    return table[list(features)] if isinstance(table, pd.DataFrame) else table[:, list(features)]


def append_rows(table: Table, other: Table) -> Table:
    """``table`` followed by the rows of an aligned table."""
    if isinstance(table, pd.DataFrame):
        return pd.concat([table, other], ignore_index=True)
    if sparse.issparse(table):
        return sparse.vstack([table, other], format="csr")
    return np.vstack([table, other])


def concatenate_subsets(parts: Sequence[Subset]) -> Subset:
    """The rows of several parts. Where only some have weights, the others' are 1."""
    first = parts[0]
    if len(parts) == 1:
        return first
    weights = [np.ones(len(part.y)) if part.weights is None else part.weights for part in parts]
    offsets = [part.offset for part in parts if part.offset is not None]
    groups = [part.groups for part in parts if part.groups is not None]
    return Subset(
        X=reduce(append_rows, [part.X for part in parts]),
        y=np.concatenate([part.y for part in parts]),
        weights=np.concatenate(weights) if any(p.weights is not None for p in parts) else None,
        offset=np.concatenate(offsets) if offsets else None,
        groups=np.concatenate(groups) if len(groups) == len(parts) else None,
        meta=None if first.meta is None else reduce(append_rows, [part.meta for part in parts]),
    )


def take_subset(subset: Subset, rows: Rows) -> Subset:
    """Some of a subset's rows."""
    return Subset._make(take_optional(part, rows) for part in subset)


def take_batch(batch: Batch, rows: Rows) -> Batch:
    """Some of a batch's rows."""
    return Batch._make(take_optional(part, rows) for part in batch)


def append_columns(frame: pd.DataFrame, table: Table) -> Table:
    """``frame`` followed by the columns of ``table``. Sparse stays sparse."""
    if sparse.issparse(table):
        return sparse.hstack([sparse.csr_matrix(frame.to_numpy()), table], format="csr")
    other = pd.DataFrame(table).rename(
        columns=lambda name: name if isinstance(name, str) else f"x{name}"
    )
    shared = frame.columns.intersection(other.columns)
    if len(shared):
        raise KstackError(
            f"{some(shared)} names both a member and a feature that is passed through. "
            "Rename the member."
        )
    return pd.concat([frame, other], axis=1)


def names_in(given: object) -> list[Hashable]:
    """The column name in an option that takes a name or values, as a list of one or none."""
    return [given] if isinstance(given, str | int) else []


def target_names(given: object, n_rows: int | None = None) -> list[Hashable]:
    """The column names in ``target=``. A list with a string for each row is values, not names."""
    if not isinstance(given, list | tuple | pd.Index):
        return names_in(given)
    if len(given) != n_rows and all(isinstance(name, str) for name in given):
        return list(dict.fromkeys(given))
    return []


def column_named(table: Table, name: Hashable) -> pd.Series | None:
    """A column, or a level of the index, by name."""
    if not isinstance(table, pd.DataFrame):
        return None
    if (found := find_column(table.columns, name)) is not None:
        return pd.Series(table[found])
    if name in table.index.names:
        return table.index.get_level_values(table.index.names.index(name)).to_series()
    return None


def column_for(table: Table, given: Any, option: str, where: str = "training table") -> pd.Series:
    """The column that ``option=`` names, or the values that it holds."""
    if isinstance(given, str | int):
        if (column := column_named(table, given)) is not None:
            return column
        if not isinstance(table, pd.DataFrame):
            raise KstackError(f"The {where} has no column names, so pass {option}= as an array.")
        raise KstackError(
            f"{option}={given!r} is not a column of the {where}. {suggest(given, table.columns)}"
        )
    if np.shape(given) != (table.shape[0],):
        raise KstackError(
            f"{option}= has shape {np.shape(given)} and the {where} has "
            f"{count(table.shape[0], 'row')}. Pass a column name, or one value for each row."
        )
    column = pd.Series(given, name=getattr(given, "name", None) or option)
    if isinstance(given, pd.Series) and isinstance(table, pd.DataFrame):
        index = table.index
        if not given.index.equals(index) and index.is_unique and index.isin(given.index).all():
            raise KstackError(
                f"{option}= has the index of the {where} in another order, so it is unclear which "
                "value goes with which row. Pass series.loc[table.index] to match by index, or "
                "series.to_numpy() to match by position."
            )
    return column


def without(table: Table, reserved: Sequence[Hashable], like: Table = None) -> Table:
    """The features: a table without its index and its ``reserved`` columns, such as the id.

    A column that has the exact name of a feature in the training table ``like`` stays.
    """
    if not isinstance(table, pd.DataFrame):
        return table
    features = like.columns if isinstance(like, pd.DataFrame) else ()
    found = match_columns(reserved, [name for name in table if name not in features])
    return table.drop(columns=list(set(found.values()))).reset_index(drop=True)


def _cast(column: pd.Series, like: pd.Series, where: str) -> pd.Series:
    """A column in the dtype of the training column ``like``."""
    if isinstance(like.dtype, pd.CategoricalDtype):
        codes = recode(column, pd.Index([text_of(level) for level in like.dtype.categories]))
        return pd.Series(pd.Categorical.from_codes(codes, dtype=like.dtype))
    if holds_strings(like):
        return column.astype(object).map(text_of, na_action="ignore").astype(like.dtype)
    if like.dtype.kind not in "biufM" or column.dtype.kind == like.dtype.kind:
        return column
    dates = like.dtype.kind == "M"
    try:
        if dates:
            return pd.to_datetime(column, format="ISO8601")
        return column if column.dtype.kind in "biuf" else column.astype(object).astype(float)
    except (TypeError, ValueError) as error:
        if not like.count():  # No model can have learned from it.
            return like.reindex(column.index)
        raise KstackError(
            f"Column {column.name!r} holds {'dates' if dates else 'numbers'} in the training table "
            f"but not in {where} ({error}). Clean it, or make it text in both."
        ) from error
