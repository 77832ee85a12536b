"""Row ids, and the canonical text by which ids, labels and categories are compared.

7, 7.0 and "7" have the same text, and so are one id. "007" is another.
"""

from typing import TypeAlias

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from kstack._typing import Array, Rows
from kstack.exceptions import KstackError
from kstack.messages import count, some

#: The kinds of dtype that may hold text. Arrow's strings are of kind U.
TEXT_KINDS = "OU"
_Values: TypeAlias = pd.Series | pd.Index | ExtensionArray | Array | range


def text_of(value: object) -> str:
    """The canonical text of an id, a label or a category.

    >>> [text_of(value) for value in (7, 7.0, "007", 0.5, True)]
    ['7', '7', '007', '0.5', 'True']
    """
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def texts_of(values: _Values) -> pd.Index:
    """`text_of` each value, in an index of Python strings. Fast if all are strings already."""
    all_strings = pd.api.types.infer_dtype(values) == "string"
    texts = np.asarray(values, object) if all_strings else list(map(text_of, values))
    index: pd.Index = pd.Index(texts, dtype=object)
    return index


def factorize_texts(column: pd.Series) -> tuple[Rows, pd.Series]:
    """Each row's code, or -1 if it is missing, and the text of each distinct value."""
    codes, values = pd.factorize(column)
    return codes, pd.Series(texts_of(values), dtype=object)


def holds_strings(column: pd.Series) -> bool:
    """Whether a column holds strings, and is not categorical."""
    return column.dtype.kind in TEXT_KINDS and pd.api.types.infer_dtype(column) == "string"


def as_text(values: _Values) -> pd.Index:
    """The canonical text of each id, in pandas' default string dtype. None may be missing."""
    index: pd.Index = pd.Index(values)
    if index.dtype.kind in "iuM" or pd.api.types.infer_dtype(index) == "string":
        return index.astype(str)
    return pd.Index([text_of(value) for value in index])


def row_texts(keys: pd.DataFrame) -> pd.Index:
    """One id for each row of a table of keys: the only column, or else all of them joined."""
    if keys.shape[1] == 1:
        return pd.Index(keys.iloc[:, 0].to_numpy())
    columns = [texts_of(column.to_numpy(object, na_value="")) for _, column in keys.items()]
    return pd.Index(["/".join(cells) for cells in zip(*columns, strict=True)])


def check_ids(values: _Values, where: str) -> pd.Index:
    """Check that ids are present and unique. They become text, but integers stay, for speed."""
    ids: pd.Index = pd.Index(values)
    if ids.hasnans:
        missing = np.flatnonzero(ids.isna())
        raise KstackError(
            f"{count(len(missing), 'row')} of {where} lack an id (rows {some(missing)}, counted "
            "from 0). Give every row an id, or drop those rows."
        )
    if ids.dtype.kind == "f" and np.abs(ids.to_numpy()).max(initial=0) > 2**53:
        raise KstackError(
            f"The ids of {where} are floats too large to be exact. Read the column as text."
        )
    if ids.dtype.kind not in "iu":
        ids = as_text(ids)
    if not ids.is_unique:
        repeated = ids[ids.duplicated()].unique()
        raise KstackError(
            f"{where} repeats {count(len(repeated), 'id')} ({some(repeated)}). An id names one "
            "row: drop the copies, or pass a column that rows share as groups= (--groups) instead."
        )
    return ids


def locate(ids: pd.Index, among: pd.Index) -> Rows:
    """The position of each of ``ids`` in ``among``, or -1. Both come from `check_ids`."""
    if ids.dtype != among.dtype:
        ids, among = as_text(ids), as_text(among)
    return among.get_indexer(ids)
