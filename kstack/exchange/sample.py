"""A sample submission: its header, its ids, and which column takes which prediction."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.messages import KstackError
from kstack.problem.files import find_column, read_header, read_table
from kstack.problem.ids import check_ids, text_of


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
            table = read_table(source, verbatim=read_header(source))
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
        """The column called ``name``, or else the first."""
        found = None if name is None else find_column(self.table.columns, name)
        return self.table.columns[0] if found is None else found

    def ids(self, name: Hashable = None) -> pd.Index:
        return check_ids(self.table[self.id_column(name)], self.name)

    def answers(self, name: Hashable = None) -> list[Any]:
        """The columns that take predictions."""
        return [column for column in self.table.columns if column != self.id_column(name)]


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
