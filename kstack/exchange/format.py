"""kstack's prediction file. docs/teams.md describes the format."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kstack.engine.cache import load_json
from kstack.messages import KstackError
from kstack.problem.files import written_atomically
from kstack.problem.folds import VALIDATION
from kstack.problem.types import Array, Kind, Task

FORMAT = 1
_KEY = b"kstack"
_REQUIRED = {"name": str, "author": str, "level": int, "task": str, "kind": str, "columns": list}
_OPTIONAL = {
    "labels_digest": str,
    "metric": str,
    "score": float | int,
    "threshold": float | int,
    "caveats": list,
    "forward": bool,
    "classes": list,
    "positive": dict,
    "test_columns": dict,
    "exported": float | int,
}
#: The fields that say where a file comes from, and are left out of its version.
_PROVENANCE = ("exported", "place", "features", "revision", "test_columns", "test_ids")


@dataclass(frozen=True)
class FileRows:
    """The rows of a file, in its own order. Ids are Arrow strings."""

    ids: Any
    test_ids: Any
    #: For each split, what each training row is to it.
    roles: Sequence[Array]


@dataclass(frozen=True)
class PredictionFile:
    """A file's contents."""

    header: dict[str, Any]
    rows: FileRows
    #: 1-D, or with a column for each of the header's ``columns``.
    oof: Array
    test: Array

    @property
    def version(self) -> str:
        """A short hash of the content, with which the file's name ends."""
        content = {k: v for k, v in self.header.items() if k not in ("format", *_PROVENANCE)}
        digest = sha256(json.dumps(content).encode())
        for array in (self.oof, self.test, *self.rows.roles):
            digest.update(array.tobytes())
        return digest.hexdigest()[:8]


def value_columns(header: dict[str, Any]) -> list[str]:
    return [f"prediction_{name}" for name in header["columns"]] or ["prediction"]


def write_file(file: PredictionFile, path: Path) -> None:
    rows = file.rows
    n_train, n_test = len(rows.ids), len(rows.test_ids)
    fold = np.full(n_train + n_test, -1, np.int16)
    for number, own in reversed(list(enumerate(rows.roles))):
        fold[:n_train][own == VALIDATION] = number
    values = np.concatenate([file.oof, file.test]).reshape(len(fold), -1)
    splits = {
        f"split_{k}": np.append(own, np.zeros(n_test, np.int8)) for k, own in enumerate(rows.roles)
    }
    columns = {
        "id": pa.concat_arrays([rows.ids, rows.test_ids]),
        "part": pa.array(["oof", "test"]).take(np.repeat([0, 1], [n_train, n_test])),
        "fold": fold,
        **dict(zip(value_columns(file.header), values.T, strict=True)),
        **splits,
    }
    metadata = {_KEY: json.dumps({"format": FORMAT, **file.header}, allow_nan=False)}
    with written_atomically(path) as draft:
        table = pa.table(columns, metadata=metadata)
        pq.write_table(
            table, draft, use_dictionary=["part", "fold", *splits], write_page_checksum=True
        )


def read_metadata(path: Path) -> dict[str, Any] | None:
    """What a kstack file says of itself; None for any other Parquet file."""
    with _reading(path):
        text = (pq.read_schema(path).metadata or {}).get(_KEY)
        if text is None:
            return None
        header = load_json(text)
        version = header.get("format") if isinstance(header, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise KstackError(
                f"{path} is in format {version}, and this kstack reads format {FORMAT}. Upgrade "
                "kstack."
            )
        if version != FORMAT:
            raise ValueError("its metadata has no format version")
        header = {name: value for name, value in header.items() if value is not None}
        wrong = [name for name, kind in _REQUIRED.items() if not isinstance(header.get(name), kind)]
        wrong += [
            name
            for name, kind in _OPTIONAL.items()
            if name in header and not isinstance(header[name], kind)
        ]
        wrong += [
            name
            for name, known in (("task", Task), ("kind", Kind))
            if header.get(name) not in get_args(known)
        ]
        if wrong:
            raise ValueError(f"its metadata has no valid {wrong[0]!r}")
        return {**header, "columns": [str(name) for name in header["columns"]]}


def read_rows(path: Path) -> FileRows:
    """A file's ids and splits, without its predictions."""
    with _reading(path):
        return _rows(*_halves(path, []))


def read_file(path: Path, header: dict[str, Any]) -> PredictionFile:
    """The file that `read_metadata` gave ``header`` for, with its header as it was written."""

    def values(part: Any) -> Array:
        columns = [part[name] for name in value_columns(header)]
        floats = [
            (c if c.type == pa.float32() else c.cast(pa.float64())).to_numpy() for c in columns
        ]
        return np.column_stack(floats) if header["columns"] else np.asarray(floats[0])

    with _reading(path):
        oof, test = _halves(path, value_columns(header))
        written = load_json(pq.read_schema(path).metadata[_KEY])
        return PredictionFile(written, _rows(oof, test), values(oof), values(test))


def _halves(path: Path, columns: Sequence[str]) -> tuple[Any, Any]:
    """The training rows and the test rows, with their ids, their splits and ``columns``."""
    with pq.ParquetFile(path, read_dictionary=["part"], page_checksum_verification=True) as file:
        names = file.schema_arrow.names
        wanted = ["id", "part", *columns, *filter(_is_split, names)]
        if missing := [name for name in wanted if name not in names]:
            raise ValueError(f"it has no column {missing[0]!r}")
        table = file.read(wanted)
    oof, test = (_part(table, name) for name in ("oof", "test"))
    if oof.num_rows == 0 or oof.num_rows + test.num_rows != table.num_rows:
        raise ValueError("its column 'part' must hold 'oof', and otherwise only 'test'")
    return oof, test


def _rows(oof: Any, test: Any) -> FileRows:
    splits = filter(_is_split, oof.column_names)
    roles = [oof[name].cast(pa.int8()).fill_null(0).to_numpy() for name in splits]
    if any(own.min() < 0 or own.max() > VALIDATION for own in roles):
        raise ValueError("its split columns must hold 0, 1 or 2")
    ids, test_ids = (part["id"].cast(pa.string()).combine_chunks() for part in (oof, test))
    for own in (ids, test_ids):
        own.validate(full=True)  # Parquet does not check that text is UTF-8.
        if own.null_count:
            raise ValueError("it has rows without an id")
    return FileRows(ids, test_ids, roles)


def _is_split(name: str) -> bool:
    return name.startswith("split_")


def _part(table: Any, name: str) -> Any:
    parts = table["part"].combine_chunks()
    codes = parts.indices.fill_null(-2).to_numpy()
    chosen = codes == parts.dictionary.index(name).as_py()
    first, size = int(chosen.argmax()), int(np.count_nonzero(chosen))
    return table.slice(first, size) if chosen[first : first + size].all() else table.filter(chosen)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        pa.ArrowException,
        OSError,
        ValueError,
        KeyError,
        AttributeError,
    ) as error:
        raise KstackError(
            f"{path} is damaged or cut short ({str(error).strip()}). If it is still syncing, "
            "wait; otherwise ask for it again."
        ) from error
