"""Matching a file's rows with a table's: by id, or by a position that digests confirm.

Every join by id in this package, for imports and submissions alike, gives a `Join`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from kstack._typing import Array, Rows, Table
from kstack.data.dataset import Dataset
from kstack.data.ids import as_text, locate, text_of, texts_of
from kstack.exceptions import KstackError
from kstack.messages import count, some

_MAX_HASHED_COLUMNS = 32


@dataclass(frozen=True, eq=False)
class Join:
    """A file's rows, matched by id with those of a table."""

    file_ids: pd.Index
    table_ids: pd.Index
    #: The table's row for each of the file's, or -1.
    rows: Rows

    @property
    def unknown(self) -> pd.Index:
        """The file's ids that the table lacks."""
        return self.file_ids.take(np.flatnonzero(self.rows < 0))

    @property
    def missing(self) -> pd.Index:
        """The table's ids that the file lacks."""
        return self.table_ids.take(np.flatnonzero(self._counts == 0))

    @property
    def repeated(self) -> pd.Index:
        """The table's ids that the file has more than once."""
        return self.table_ids.take(np.flatnonzero(self._counts > 1))

    def reorder(self, values: Array, fill: float = np.nan) -> Array:
        """The file's values in the table's order, with ``fill`` for the missing rows."""
        # Unknown rows are -1, and so land in a spare last row.
        ordered = np.full((len(self.table_ids) + 1, *values.shape[1:]), fill, values.dtype)
        ordered[self.rows] = values
        return ordered[:-1]

    @cached_property
    def _counts(self) -> Array:
        return np.bincount(self.rows + 1, minlength=len(self.table_ids) + 1)[1:]


def join_by_id(file_ids: pd.Index, table_ids: pd.Index) -> Join:
    """Match a file's rows with a table's. The table's ids must be unique.

    >>> join = join_by_id(pd.Index(["9", "7", "5"]), pd.Index([7, 8, 9]))
    >>> join.rows.tolist(), join.unknown.tolist(), join.missing.tolist()
    ([2, 0, -1], ['5'], [8])
    """
    return Join(file_ids, table_ids, locate(file_ids, table_ids))


class RowIds:
    """The ids of the training rows or of the test rows, to be joined with many files.

    A file's ids are given as Arrow strings, which is how a prediction file holds them.
    """

    def __init__(self, ids: pd.Index, part: str) -> None:
        self.ids = ids
        #: "training" or "test", for messages.
        self.part = part
        self._last: tuple[pa.Array, Join] | None = None

    @cached_property
    def texts(self) -> pa.Array:
        return id_texts(self.ids)

    def join(self, texts: pa.Array) -> Join:
        """Match a file's ids with these."""
        # One author's files share their order, and comparing is far cheaper than looking up.
        if self._last is None or not self._last[0].equals(texts):
            self._last = texts, self._look_up(texts)
        return self._last[1]

    def checked_join(self, texts: pa.Array, origin: str) -> Join:
        """As `join`, for a file that must have some of these ids, and none of them twice."""
        join = self.join(texts)
        if len(repeated := join.repeated):
            raise KstackError(
                f"{origin} repeats {count(len(repeated), f'{self.part} id')} "
                f"({some(repeated, 3)}). Average its repeats into one row for each id."
            )
        if (join.rows < 0).all():
            hint = "Is it from this competition?" if self.ids.name else "Give the stack id=."
            raise KstackError(
                f"{origin} has none of the {self.part} ids: its own start "
                f"{some(join.file_ids[:3])}, and the stack's {some(self.ids[:3])}. {hint}"
            )
        return join

    def _look_up(self, texts: pa.Array) -> Join:
        if self.ids.dtype.kind in "iu":
            with suppress(pa.ArrowInvalid):
                numbers = texts.cast(pa.from_numpy_dtype(self.ids[:0].to_numpy().dtype))
                if numbers.cast(pa.string()).equals(texts):  # "007" is not the id 7.
                    file_ids = pd.Index(numbers.to_numpy(), dtype=self.ids.dtype)
                    return join_by_id(file_ids, self.ids)
        # Both sides are canonical texts, so this finds what `locate` would, in half the time.
        rows = pc.index_in(texts, self.texts).fill_null(-1).to_numpy()
        return Join(pd.Index(pd.arrays.ArrowExtensionArray(texts)), self.ids, rows.astype(np.intp))


class StackRows:
    """The stack's ids and digests, computed once for all the files of an import or export."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.train = RowIds(dataset.ids, "training")
        self.test = None
        if dataset.X_test is not None:
            ids = pd.RangeIndex(dataset.n_test) if dataset.test_ids is None else dataset.test_ids
            self.test = RowIds(ids, "test")
        self._digests: dict[bytes, str] = {}

    @cached_property
    def test_hashes(self) -> dict[str, Array]:
        return hash_cells(self.dataset.X_test)

    def labels_digest(self, rows: Rows | None = None) -> str:
        """A digest of the (id, target) pairs of some rows, whatever their order."""
        present = np.ones(self.dataset.n_rows, bool)
        if rows is not None and len(rows) < len(present):
            present = np.bincount(rows, minlength=len(present)) > 0
        key = np.packbits(present).tobytes()
        if key not in self._digests:
            order = pc.sort_indices(self.train.texts).to_numpy()
            self._digests[key] = self._digest(order[present[order]])
        return self._digests[key]

    def _digest(self, order: Rows) -> str:
        digest = sha256(as_lines(self.train.texts.take(order)))
        for target in sorted(self.dataset.targets, key=lambda target: target.name):
            y = target.y[target.labelled_rows(order)]
            if target.labelled is not None and len(y) < len(order):
                digest.update(np.packbits(target.labelled[order]).tobytes())
            if target.task == "regression":
                # In float32, so that the last digit of how a CSV was parsed does not count.
                digest.update((y + 0.0).astype("<f4").tobytes())
            else:
                labels = pa.array([text_of(label) for label in target.labels])
                digest.update(as_lines(labels.take(y)))
        return digest.hexdigest()


def id_texts(ids: pd.Index | pd.Series | list[str]) -> pa.Array:
    """Ids as an Arrow array of their canonical texts."""
    index = pd.Index(ids)
    texts = pa.array(index.to_numpy() if index.dtype.kind in "iu" else as_text(index))
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    return texts.cast(pa.string())


def as_lines(texts: pa.Array) -> bytes:
    """Texts in UTF-8, one on each line."""
    everything = pa.ListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(everything, "\n")[0].as_buffer()) + b"\n"


def hash_cells(table: Table) -> dict[str, Array]:
    """A hash of each cell, for the first columns of a table."""
    if sparse.issparse(table):
        table = pd.DataFrame({"row sums": np.ravel(table.sum(axis=1))})
    columns = pd.DataFrame(table, copy=False).iloc[:, :_MAX_HASHED_COLUMNS]
    return {str(name): _hash_column(column) for name, column in columns.items()}


def column_digests(hashes: Mapping[str, Array]) -> dict[str, list[str]]:
    """For each column, a digest of its values in any order, and one of them in this order."""
    return {
        name: [f"{cells.sum():x}", f"{cells @ pd.util.hash_array(np.arange(len(cells))):x}"]
        for name, cells in hashes.items()
    }


def same_order(
    stated: Mapping[str, object], hashes: Mapping[str, Array], rows: Rows
) -> bool | None:
    """Whether ``rows`` are the rows that a file's digests were made of, in the same order.

    None if no column that could tell has the same name and values on both sides.
    """
    varied = {name: cells[rows] for name, cells in hashes.items() if np.ptp(cells)}
    matches = [
        in_file == digests
        for name, digests in column_digests(varied).items()
        if isinstance(in_file := stated.get(name), list) and in_file[:1] == digests[:1]
    ]
    return all(matches) if matches else None


def _hash_column(column: pd.Series) -> Array:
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
