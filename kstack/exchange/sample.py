"""A sample submission: its header, its ids, and which column takes which prediction."""

import os
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.messages import KstackError
from kstack.problem.delimited import Parsing
from kstack.problem.files import find_column, read_header, read_table
from kstack.problem.ids import as_text, check_ids, text_of

ID_NAME = r"(.*[_ ])?id|.*(?-i:[a-z]I[dD])"


@dataclass(frozen=True, eq=False)
class Sample:
    """A sample submission, or a submission, with each cell as it is written."""

    table: pd.DataFrame
    #: How to speak of it in a message.
    name: str
    path: Path | None = None

    @classmethod
    def of(cls, source: Any) -> "Sample":
        """Read a file or a frame."""
        if isinstance(source, pd.DataFrame):
            sample = cls(source.reset_index(drop=source.index.name is None), "The sample")
        elif isinstance(source, str | os.PathLike):
            table = read_table(source, Parsing(verbatim=read_header(source)))
            sample = cls(table, str(source), Path(source).expanduser().resolve())
        else:
            raise KstackError("sample= takes the path of a sample submission, or a DataFrame.")
        if sample.table.shape[1] < 2:
            raise KstackError(
                f"{sample.name} has the one column {list(sample.table)}. A submission has an id "
                "and at least one prediction, under a first line that names them."
            )
        return sample

    def id_column(self, name: Hashable = None) -> Any:
        """The column called ``name``. Else one called like an id, or the first that varies."""
        if name is not None and (found := find_column(self.table.columns, name)) is not None:
            return found
        names = sorted(self.table, key=lambda own: not is_id_name(own))
        varying = (own for own in names if self.table[own].iloc[:1000].nunique() > 1)
        first = next(varying, names[0])
        return first if self.table[first].is_unique else self.table.columns[0]

    def ids(self, name: Hashable = None) -> pd.Index:
        return check_ids(self.table[self.id_column(name)], self.name)

    def answers(self, keys: Collection[Hashable]) -> list[Any]:
        """The columns that take predictions: all but the ``keys``."""
        return [column for column in self.table.columns if column not in keys]

    def matching_id(self, test: pd.DataFrame) -> tuple[Any, Hashable] | None:
        """A column of the sample and one of ``test`` that hold the same ids under other names."""
        for own in sorted(self.table, key=lambda name: name != self.id_column()):
            if self.table[own].hasnans or not self.table[own].is_unique:
                continue
            wanted = as_text(self.table[own])
            for name in sorted(test, key=lambda name: not is_id_name(name)):
                column = test[name]
                if column.hasnans or not column.is_unique or not wanted.isin(as_text(column)).all():
                    continue
                if _counts_rows(wanted) and not is_id_name(name):
                    if as_text(column)[: len(wanted)].equals(wanted):
                        continue
                    raise KstackError(
                        f"{own!r} in {self.name} may count the test rows or hold the values of "
                        f"{name!r}, which gives another order. Pass id={name!r} (--id) if that is "
                        "the id, and otherwise add the sample's ids to the test table."
                    )
                return own, name
        return None


def indicators_in(cells: pd.Series, labels: Sequence[Any]) -> tuple[Any, ...]:
    """How a column writes "no" and "yes", if it does that in place of holding ``labels``."""
    shown = set(as_text(cells.dropna().unique()))
    if shown and shown.isdisjoint(map(text_of, labels)):
        for pair in ((0, 1), ("False", "True"), ("FALSE", "TRUE"), ("false", "true")):
            if shown <= set(map(str, pair)):
                return pair
    return ()


def is_id_name(name: Hashable) -> bool:
    """Whether a column is called id, row_id, PassengerId or the like."""
    return bool(re.fullmatch(ID_NAME, str(name), re.IGNORECASE))


def _counts_rows(ids: pd.Index) -> bool:
    return any(ids.equals(as_text(range(first, first + len(ids)))) for first in (0, 1))


def class_columns(columns: Sequence[Any], classes: Sequence[Any]) -> list[Any] | None:
    """The column for each class, where there is one for each.

    >>> class_columns(["Status_D", "Status_C"], ["C", "D"])
    ['Status_C', 'Status_D']
    """
    labels = [text_of(label) for label in classes]
    found = [find_column(columns, label) for label in labels]
    if None in found:
        # The columns may share a prefix or a suffix, as in class_0 or dog_prob.
        names = [str(column) for column in columns]
        starts, ends = (_shared_start([name[::step] for name in names]) for step in (1, -1))
        for start, end in product(range(starts + 1), range(ends + 1)):
            rest = {
                name[start : len(name) - end]: own for name, own in zip(names, columns, strict=True)
            }
            found = [rest.get(str(find_column(rest, label))) for label in labels]
            if None not in found:
                break
    return found if None not in found and len(set(found)) == len(columns) else None


def _shared_start(names: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(lambda own: len(set(own)) == 1, zip(*names, strict=False)))
