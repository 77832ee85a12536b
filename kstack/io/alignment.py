"""Putting a file's rows in the stack's order: by id, or by checked position."""

from collections.abc import Mapping
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from kstack._typing import Array, Rows, Table
from kstack.data.dataset import Dataset
from kstack.data.ids import as_text, text_of, texts_of
from kstack.exceptions import KstackError
from kstack.io.halves import FeatureSample
from kstack.messages import count, some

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


def id_texts(ids: Any) -> Any:
    """Ids as an Arrow array of their canonical texts."""
    index = pd.Index(ids)
    texts = pa.array(index.to_numpy() if index.dtype.kind in "iu" else as_text(index))
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    return texts.cast(pa.string())


class Join:
    """The ids of the training rows or of the test rows, ready to be joined with many files."""

    def __init__(self, ids: pd.Index, what: str) -> None:
        self.ids, self.what = ids, what
        self._last: tuple[Any, Rows] | None = None

    @cached_property
    def texts(self) -> Any:
        return id_texts(self.ids)

    def find(self, texts: Any) -> Rows:
        """The stack's row for each id, or -1."""
        # One author's files share their order, and comparing is far cheaper than looking up.
        if self._last is None or not self._last[0].equals(texts):
            self._last = texts, self._look_up(texts)
        return self._last[1]

    def _look_up(self, texts: Any) -> Rows:
        if self.ids.dtype.kind == "i":
            try:
                numbers = texts.cast(pa.int64())
            except pa.ArrowInvalid:
                numbers = None
            if numbers is not None and numbers.cast(pa.string()).equals(texts):
                return self.ids.get_indexer(numbers.to_numpy())
        return np.asarray(pc.index_in(texts, self.texts).fill_null(-1).to_numpy(), np.intp)

    def rows(self, texts: Any, origin: str) -> Rows:
        """As `find`, for a file that must name each row at most once."""
        rows = self.find(texts)
        times = np.bincount(rows + 1, minlength=len(self.ids) + 1)[1:]
        if times.max() > 1:
            raise KstackError(
                f"{origin} repeats {count((times > 1).sum(), f'{self.what} id')} "
                f"({some(self.ids[times > 1], 3)}). Average its repeats into one row for each id."
            )
        if not times.any():
            hint = "Is it from this competition?" if self.ids.name else "Give the stack id=."
            raise KstackError(
                f"{origin} has none of the {self.what} ids: its own start "
                f"{some(texts[:3].to_pylist())}, and the stack's {some(self.ids[:3])}. {hint}"
            )
        return rows

    def place(self, values: Array, rows: Rows, blank: float = np.nan) -> Array:
        """A file's values in the stack's order, with ``blank`` for the rows that it lacks."""
        # Rows that the stack lacks are -1, and so land in a spare last row.
        placed = np.full((len(self.ids) + 1, *values.shape[1:]), blank, values.dtype)
        placed[rows] = values
        return placed[:-1]


class Joins:
    """What all the files of one import or export need to know of the stack's rows."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.train = Join(dataset.ids, "training")
        self.test = None
        if dataset.X_test is not None:
            own = dataset.test_ids
            self.test = Join(pd.RangeIndex(dataset.X_test.shape[0]) if own is None else own, "test")
        self._digests: dict[bytes, str] = {}

    @cached_property
    def test_hashes(self) -> dict[str, Array]:
        return hash_cells(self.dataset.X_test)

    @cached_property
    def features(self) -> FeatureSample:
        return FeatureSample.of(self.dataset)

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
            if target.task == "regression":
                # In float32, so that the last digit of how a CSV was parsed does not count.
                digest.update((target.y[order] + 0.0).astype("<f4").tobytes())
            else:
                digest.update(
                    as_lines(pa.array([text_of(c) for c in target.labels]).take(target.y[order]))
                )
        return digest.hexdigest()


def as_lines(texts: Any) -> bytes:
    everything = pa.ListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(everything, "\n")[0].as_buffer()) + b"\n"
