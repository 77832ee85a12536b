"""Options that take a column's name or its values."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, suggest
from kstack.problem.files import find_column, match_columns
from kstack.problem.types import Table


def names_in(given: Any) -> list[Hashable]:
    """The column name in an option that takes a name or values."""
    return [given] if isinstance(given, str | int) else []


def target_names(given: Any, n_rows: int | None = None) -> list[Hashable]:
    """The column names in ``target=``. A list with a text for each row holds values."""
    texts = isinstance(given, list | tuple | pd.Index) and all(isinstance(t, str) for t in given)
    return list(dict.fromkeys(given)) if texts and len(given) != n_rows else names_in(given)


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
    """The features: a table less its index and the columns that have another role.

    A column that has the exact name of a feature in the training table ``like`` stays.
    """
    if not isinstance(table, pd.DataFrame):
        return table
    features = like.columns if isinstance(like, pd.DataFrame) else ()
    found = match_columns(reserved, [name for name in table if name not in features])
    return table.drop(columns=list(set(found.values()))).reset_index(drop=True)
