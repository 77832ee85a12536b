"""Feature tables: frames, arrays and sparse matrices behind one set of operations."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kstack.messages import KstackError, count, notice, some, suggest
from kstack.problem.files import find_column, read_table
from kstack.problem.ids import text_of, texts_of
from kstack.problem.types import Rows, Table

#: Text that models would read as quantities, if the whole column were like it.
_QUANTITIES = {
    "numbers": r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?",
    "dates": r"\d{4}-\d\d-\d\d(?:[T ].*)?",
}
_OTHER_DATE = r"(?:\d\d?[-./]\d\d?[-./]\d{4}|\d{4}[./]\d\d?[./]\d\d?)(?: .*)?"


def as_table(source: Any, where: str, **reading: Any) -> Table:
    """A table of our own, which later edits to ``source`` do not reach."""
    table: Table
    if isinstance(source, str | os.PathLike):
        table = read_table(source, **reading)
    elif isinstance(source, pd.DataFrame):
        table = source.copy()
    elif sparse.issparse(source):
        table = sparse.csr_matrix(source, copy=True)
    elif hasattr(source, "to_pandas"):
        table = source.to_pandas()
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
    if isinstance(table, pd.DataFrame) and not table.columns.is_unique:
        repeated = table.columns[table.columns.duplicated()].unique()
        raise KstackError(f"{where} has several columns called {some(repeated)}. Rename them.")
    return table


def text_columns(table: Table) -> list[Hashable]:
    """The columns that hold strings."""
    if not isinstance(table, pd.DataFrame):
        return []
    return [name for name, column in table.items() if pd.api.types.infer_dtype(column) == "string"]


def point_out_odd_text(train: Table, test: Table | None) -> None:
    """Say where stray text, or the way that dates are written, hides a quantity from the models."""
    for name in text_columns(train):
        halves = [table[name].dropna() for table in (train, test) if table is not None]
        halves = [half for half in halves if len(half)]
        start = pd.concat([half.iloc[:100] for half in halves] or [pd.Series()]).astype(str)
        if len(start) and start.str.fullmatch(_OTHER_DATE).all():
            notice(
                f"Column {name!r} holds dates like {start.iloc[0]!r}, which models take for "
                "categories. Write them as 2024-12-31, or convert them with pandas.to_datetime."
            )
        for what, pattern in _QUANTITIES.items():
            if not start.str.fullmatch(pattern).any():
                continue
            distinct = [pd.Series(half.unique()).astype(str) for half in halves]
            odd = [values[~values.str.fullmatch(pattern)] for values in distinct]
            few = any(
                len(own) < 0.1 * len(values) for own, values in zip(odd, distinct, strict=True)
            )
            if few and len(examples := pd.concat(odd).unique()):
                notice(
                    f"Column {name!r} holds {what}, but also text ({some(examples, 3)}), so models "
                    f"cannot read it as {what}. If that is not meant, mend or empty those cells."
                )


def align(table: Table, like: Table, where: str) -> Table:
    """Give ``table`` the columns of ``like``: the same names, order and categories."""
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
    spare = [name for name in table.columns if name not in like.columns]
    found = {name: name if name in table else find_column(spare, name) for name in like.columns}
    if missing := [name for name, own in found.items() if own is None]:
        raise KstackError(
            f"{where} lacks {count(len(missing), 'column')} of the training table: "
            f"{some(missing, 10)}. Drop them from the training table, or add them there."
        )
    table = table[list(found.values())].set_axis(like.columns, axis=1).reset_index(drop=True)
    for name, model in like.items():
        # Unordered categoricals compare equal whatever their order, though their codes differ.
        if table[name].dtype != model.dtype or model.dtype == "category":
            table[name] = _cast(table[name], model, where)
    return table


def _cast(column: pd.Series, like: pd.Series, where: str) -> pd.Series:
    if isinstance(like.dtype, pd.CategoricalDtype):
        codes = recode(column, pd.Index([text_of(level) for level in like.dtype.categories]))
        return pd.Series(pd.Categorical.from_codes(codes, dtype=like.dtype))
    if pd.api.types.infer_dtype(like) == "string":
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


def recode(column: pd.Series, levels: pd.Index) -> Rows:
    """The position of each value's text in ``levels``; -1 for a gap or an unknown value."""
    codes, values = pd.factorize(column)
    positions = levels.get_indexer(texts_of(values))
    return np.append(positions, -1)[codes]


def take(table: Table, rows: Rows) -> Table:
    """A copy of some rows."""
    if isinstance(table, pd.DataFrame):
        return table.take(rows).reset_index(drop=True)
    return table[rows]


def specimen(table: Table) -> Table:
    """A few rows that show `align` what each column holds: they have a value wherever any has."""
    gappy = table.columns[table.iloc[0].isna()] if isinstance(table, pd.DataFrame) else ()
    return take(table, np.unique([0, *(table[name].notna().argmax() for name in gappy)]))


def select(table: Table, features: Sequence[Hashable]) -> Table:
    """Some columns: by name from a frame, by position from a matrix."""
    known = table.columns if isinstance(table, pd.DataFrame) else range(table.shape[1])
    for name in features:
        if name not in known:
            raise KstackError(
                f"features= names {name!r}, which is not a feature. {suggest(name, known)}"
            )
    return table[list(features)] if isinstance(table, pd.DataFrame) else table[:, list(features)]


def append_rows(table: Table, more: Table) -> Table:
    """``table`` followed by the rows of an aligned table."""
    if isinstance(table, pd.DataFrame):
        return pd.concat([table, more], ignore_index=True)
    if sparse.issparse(table):
        return sparse.vstack([table, more], format="csr")
    return np.vstack([table, more])


def append_columns(frame: pd.DataFrame, table: Table) -> Table:
    """``frame`` followed by the columns of ``table``. Sparse stays sparse."""
    if sparse.issparse(table):
        return sparse.hstack([sparse.csr_matrix(frame.to_numpy()), table], format="csr")
    more = pd.DataFrame(table).rename(
        columns=lambda name: name if isinstance(name, str) else f"x{name}"
    )
    shared = frame.columns.intersection(more.columns)
    if len(shared):
        raise KstackError(
            f"{some(shared)} names both a member and a feature that is passed through. "
            "Rename the member."
        )
    return pd.concat([frame, more], axis=1)
