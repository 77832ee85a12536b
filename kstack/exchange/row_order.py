"""Checking the order of test rows that have no ids, by digests of their columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kstack.problem.ids import texts_of
from kstack.problem.types import Array, Rows, Table

_MOST_COLUMNS = 32


def hash_cells(table: Table) -> dict[str, Array]:
    """A hash of each cell, for the first columns of a table."""
    if sparse.issparse(table):
        table = pd.DataFrame({"row sums": np.ravel(table.sum(axis=1))})
    columns = pd.DataFrame(table, copy=False).iloc[:, :_MOST_COLUMNS]
    return {str(name): _hashes(column) for name, column in columns.items()}


def column_digests(hashes: Mapping[str, Array]) -> dict[str, list[str]]:
    """For each column, a digest of its values in any order, and one of them in this order."""
    return {
        name: [f"{cells.sum():x}", f"{cells @ pd.util.hash_array(np.arange(len(cells))):x}"]
        for name, cells in hashes.items()
    }


def same_order(stated: Mapping[str, Any], hashes: Mapping[str, Array], rows: Rows) -> bool | None:
    """Whether ``rows`` are the rows that a file's digests were made of, in the same order.

    None if no column that could tell has the same name and values on both sides.
    """
    varied = {name: cells[rows] for name, cells in hashes.items() if np.ptp(cells)}
    verdicts = [
        stated[name] == digests
        for name, digests in column_digests(varied).items()
        if isinstance(stated.get(name), list) and stated[name][:1] == digests[:1]
    ]
    return all(verdicts) if verdicts else None


def _hashes(column: pd.Series) -> Array:
    if column.dtype.kind in "biuf":
        # In float32, so that neither the column's type nor a CSV's last digit counts.
        with np.errstate(over="ignore"):
            numbers = column.to_numpy(np.float32, na_value=np.nan)
        return pd.util.hash_array(np.nan_to_num(numbers) + np.float32(0))
    try:
        codes, levels = pd.factorize(column)
    except TypeError:  # Its cells hold lists.
        codes, levels = pd.factorize(column.map(str))
    # A missing value has the code -1, and so the last hash.
    return np.asarray(pd.util.hash_array(np.append(texts_of(levels), ""))[codes])
