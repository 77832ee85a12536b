"""Someone else's file, array or frame as a table in the stack's row order."""

import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kstack.exchange.joining import Join, Joins, id_texts
from kstack.exchange.sample import ID_NAME
from kstack.exchange.sources import PICKLES, as_test_half, is_oof
from kstack.messages import KstackError, count, notice, some, suggest
from kstack.problem.amounts import Amounts
from kstack.problem.column_types import ColumnTypes, Numbers
from kstack.problem.delimited import UNNAMED, Parsing
from kstack.problem.files import (
    PARQUET,
    UNREADABLE,
    find_column,
    first_line,
    read_table,
    reading,
)
from kstack.problem.ids import holds_strings
from kstack.problem.types import Rows

_NOT_PREDICTIONS = re.compile(rf"{ID_NAME}|index|row|part|split_\d+|{UNNAMED}", re.I)
_ROW_NUMBER = re.compile(f"index|row|{UNNAMED}", re.I)
#: NumPy parses a file's header as a Python literal, and allocates whatever shape it states.
_BAD_NPY_HEADER = (SyntaxError, TokenError, TypeError, OverflowError, MemoryError)


@dataclass(frozen=True)
class Sheet:
    """A table with one row for each of the stack's, and gaps where the file has none."""

    table: pd.DataFrame
    origin: str
    #: Whether ids vouch for its row order. If not, only the target can.
    joined: bool


def read_sheets(
    source: Any, test: Any, origin: str, joins: Joins, id: Hashable | None
) -> tuple[Sheet, Sheet | None]:
    """The out-of-fold half and the test half, which may also both be in ``source``."""
    oof, inside = _load(source, origin, joins.train, id)
    sheet = _line_up(oof, origin, joins.train, id)
    if joins.test is None or (test is None and inside is None):
        return sheet, None
    origin = str(test) if isinstance(test, str | os.PathLike) else f"The test half of {origin}"
    table = inside if inside is not None else _load(test, origin, joins.test, id)[0]
    return sheet, _line_up(table, origin, joins.test, id if id in table else None)


def _load(
    source: Any, origin: str, join: Join, id: Hashable | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if set(PICKLES).intersection(suffix.lower() for suffix in path.suffixes[-2:]):
            raise _pickle(origin)
        if path.suffix.lower() in (".npy", ".npz"):
            return _load_numpy(path, origin)
        source = _load_table(path, join, id)
    table = _as_frame(source, origin)
    for name in [name for name, one in table.items() if pd.api.types.infer_dtype(one) == "mixed"]:
        # Parquet can hold a list in a cell, which pandas can neither compare nor count.
        table[name] = table[name].map(str, na_action="ignore")
    part = table.get("part")
    if part is not None and set(part) <= {"oof", "test"}:
        return table[part == "oof"], table[part == "test"] if (part == "test").any() else None
    return table, None


def _pickle(origin: str) -> KstackError:
    return KstackError(
        f"{origin} is a pickle, which can run code, so kstack does not open it. Ask for .npy or "
        "CSV files; or, if you trust it, load it yourself and pass the arrays: "
        "add_predictions(oof, test=test, name=...)."
    )


def _load_numpy(path: Path, origin: str) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"oof": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (*UNREADABLE, *_BAD_NPY_HEADER) as error:
        if "pickle" in str(error):
            raise _pickle(origin) from error
        raise KstackError(f"Cannot read {origin} ({error}). Ask for it again.") from error
    oof = [name for name in arrays if is_oof(name) or len(arrays) == 1]
    test = [name for name in arrays if name not in oof and as_test_half(name) is not None]
    if len(oof) != 1 or len(test) > 1:
        raise KstackError(f"{origin} holds {some(arrays)}. It must have one 'oof' and one 'test'.")
    return _as_frame(arrays[oof[0]], origin), _as_frame(arrays[test[0]], origin) if test else None


def _load_table(path: Path, join: Join, id: Hashable | None) -> pd.DataFrame:
    if path.suffix.lower() in PARQUET:
        return read_table(path, keep_index=True)
    first = first_line(path)
    if len(first) == 1 and re.fullmatch(r"(\S+e[-+]\d\d ?){2,}", first[0]):
        with reading(path):
            return pd.read_csv(path, sep=" ", header=None)  # As numpy.savetxt writes it.
    # pandas names an array's columns 0, 1, 2, and class columns may be numbers too. Any other
    # number on the first line is a prediction, and so is a row that the count needs.
    numbers = pd.to_numeric(pd.Series(first), errors="coerce")
    names = [name for name in (id, join.ids.name) if name is not None]

    def read(header: bool) -> pd.DataFrame:
        options = {"header": header, "keep_index": True}
        table = read_table(path, Parsing(verbatim=names, labels=first), **options)
        named = any(find_column(table.columns, name) is not None for name in names)
        if named or join.ids.dtype.kind in "iu":
            return table
        # The ids are text and may be in any column, where 007 has just become 7.
        whole = [
            name for name, one in table.select_dtypes("number").items() if (one % 1 == 0).all()
        ]
        return (
            read_table(path, Parsing(verbatim=whole, labels=first), **options) if whole else table
        )

    if not (numbers % 1 > 0).any():
        table = read(header=True)
        one_short = len(table) == len(join.ids) - 1 and numbers[1:].notna().all()
        if not (one_short and _is_data(first[0], numbers[0], join)):
            return table
    return read(header=False)


def _is_data(cell: str, number: float, join: Join) -> bool:
    return not np.isnan(number) or join.find(id_texts([cell]))[0] >= 0


def _as_frame(source: Any, origin: str) -> pd.DataFrame:
    if isinstance(source, pd.Series | pd.DataFrame):
        table = pd.DataFrame(source)
        if not table.columns.is_unique:
            repeated = table.columns[table.columns.duplicated()].unique()
            raise KstackError(f"{origin} has several columns called {some(repeated)}. Rename them.")
        # An index that says nothing but the order is dropped. Any other may hold the ids.
        plain = table.index.name is None and table.index.equals(pd.RangeIndex(len(table)))
        return table.reset_index(drop=plain or (table.index.name or "index") in table)
    if isinstance(source, Mapping):
        raise KstackError(f"{origin} is a dict. Pass a DataFrame with a column for each model.")
    values = np.asarray(source)
    if values.ndim not in (1, 2):
        raise KstackError(
            f"{origin} has shape {values.shape}. Predictions have one row for each row of the "
            "table: average over seeds or folds first."
        )
    return pd.DataFrame(values.astype(np.float32) if values.dtype == np.float16 else values)


def _line_up(table: pd.DataFrame, origin: str, join: Join, id: Hashable | None) -> Sheet:
    column = _id_column(table, origin, join, id)
    if column is None:
        if len(table) != len(join.ids):
            raise KstackError(
                f"{origin} has {count(len(table), 'row')} and no ids that the stack knows, and "
                f"there are {count(len(join.ids), f'{join.what} row')}. Without ids, it needs "
                "one row for each, in order."
            )
        rows: Rows = np.arange(len(table))
    else:
        if table[column].hasnans:
            raise KstackError(f"{origin} has rows without an id in {column!r}.")
        ids = id_texts(table[column])
        if (join.find(ids) < 0).all():
            # Ids that shared an array with the predictions were saved as floats.
            ids = pc.replace_substring_regex(ids, r"^(\d{1,15})\.0$", r"\1")
        rows = join.rows(ids, origin)
        if (rows < 0).any():
            notice(f"Ignoring {count((rows < 0).sum(), 'row')} of {origin} that the stack lacks.")
    kept = [name for name in table if name != column and not _NOT_PREDICTIONS.fullmatch(str(name))]
    placed = (
        _with_numbers(table.loc[rows >= 0, kept], origin)
        .set_axis(rows[rows >= 0])
        .reindex(range(len(join.ids)))
    )
    # A saved index of 0, 1, 2 may equal the ids by chance.
    return Sheet(placed, origin, column is not None and not _ROW_NUMBER.fullmatch(str(column)))


def _with_numbers(table: pd.DataFrame, origin: str) -> pd.DataFrame:
    """The table with numbers for text such as 0,25. A prediction's stray text is an error later."""
    texts = [name for name, column in table.items() if holds_strings(column)]
    numeric = [name for name in texts if Amounts(table[name].dropna()).has_digits.all()]
    types = ColumnTypes().inferred(table[numeric], {})
    found = {name: own for name, own in types.columns.items() if isinstance(own, Numbers)}
    return replace(types, columns=found).convert(table, origin)


def _id_column(table: pd.DataFrame, origin: str, join: Join, id: Hashable | None) -> Any:
    if id is not None:
        if (found := find_column(table.columns, id)) is None:
            raise KstackError(f"{origin} has no column {id!r}. {suggest(id, table.columns)}")
        return found
    if join.ids.name is None:
        for name, column in table.items():
            is_id = _NOT_PREDICTIONS.fullmatch(str(name)) and not _ROW_NUMBER.fullmatch(str(name))
            if (
                is_id
                and column.is_unique
                and column.dtype.kind in "iu"
                and not column.is_monotonic_increasing
            ):
                raise KstackError(
                    f"{origin} has its {name!r} out of order, and the stack has no ids to join "
                    "them with. Give the stack id=."
                )
        return None
    if (found := find_column(table.columns, join.ids.name)) is not None:
        return found
    # A saved index comes last, and counts only where it names each row once.
    saved = [name for name in table if _ROW_NUMBER.fullmatch(str(name))]
    candidates = [*table.columns.drop(saved), *(name for name in saved if table[name].is_unique)]
    for name in candidates if table.shape[1] > 1 else ():
        column = table[name]
        whole = column.dtype.kind != "f" or (column % 1 == 0).all()
        if whole and not column.hasnans and column.nunique() > len(column) / 2:
            known = np.mean(join.find(id_texts(column)) >= 0)
            # Row numbers from 0 are nearly all among ids from 1, and would shift every row.
            numbering = column.dtype.kind in "iuf" and (column.min(), column.max()) == (
                0,
                len(column) - 1,
            )
            if (
                known == 1
                and numbering
                and column.is_monotonic_increasing
                and not np.array_equal(join.find(id_texts(column)), column)
            ):
                raise KstackError(
                    f"The column {name!r} of {origin} may be ids or a saved row number, which here "
                    f"give different orders. Pass id={name!r}, or save it without that column."
                )
            if known == 1 or (known > 0.5 and not numbering and name not in saved):
                return name
    return None
