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

from kstack._typing import Array, Kind, Rows, TaskType
from kstack.data.dataset import Dataset
from kstack.data.folds import TRAINING, VALIDATION, Folds, PackedFolds, make_folds, names_a_file
from kstack.data.ids import text_of
from kstack.data.readers import PARQUET
from kstack.data.writers import written_atomically
from kstack.engine.cache import load_json
from kstack.exceptions import KstackError
from kstack.io.alignment import Joins, same_order
from kstack.members.imported import Imported
from kstack.messages import count, some
from kstack.scoring.kinds import downcast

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
            for name, known in (("task", TaskType), ("kind", Kind))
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


_ANOTHER_VERSION = "Was it made from another version of the training table, or with another id?"


def read_native(
    path: Path, header: dict[str, Any], joins: Joins, check: bool
) -> tuple[Imported, bool]:
    """A kstack file's predictions, joined by id and with its classes matched by label.

    Also whether the order of its test rows is certain.
    """
    file, dataset = read_file(path, header), joins.dataset
    columns = _match_columns(path, header, dataset, check)
    rows = _match_rows(path, file, joins, check)
    flipped = _for_other_class(header, dataset)
    whole = 0 if header["kind"] == "margin" else 1

    def ordered(values: Array) -> Array:
        values = downcast(values) if columns is None else downcast(values)[:, columns]
        return np.where(flipped, whole - values, values) if any(flipped) else values

    oof, test, test_joined = joins.train.place(ordered(file.oof), rows), None, True
    if joins.test is not None and len(file.test):
        test_rows = joins.test.rows(file.rows.test_ids, str(path))
        test = joins.test.place(ordered(file.test), test_rows)
        test_joined = check and _check_test_order(path, header, test_rows, joins)
    threshold = float(header.get("threshold", whole / 2))
    roles = _placed_roles(file.rows, rows, joins)
    member = Imported(
        name=f"{header['author']}/{header['name']}",
        origin=str(path),
        oof=oof,
        test=test,
        kind=header["kind"],
        threshold=whole - threshold if all(flipped) else threshold,
        folds=PackedFolds.of(roles) if roles else None,
        header=header,
        version=file.version,
    )
    return member, test_joined


def _for_other_class(header: dict[str, Any], dataset: Dataset) -> list[bool]:
    """For each target, whether the file's positive class is the stack's negative one."""
    if dataset.task != "binary":
        return [False]
    if not dataset.columns:
        return [header.get("classes", [])[::-1] == _labels(dataset)]
    # The file lists the classes of its first target, and any other positive class that it chose.
    positive = header.get("positive", {})
    if header.get("classes"):
        positive = {header["columns"][0]: header["classes"][-1], **positive}
    return [
        positive.get(target.name, text_of(target.labels[target.sorted_order[1]]))
        == text_of(target.labels[0])
        for target in dataset.targets
    ]


def _check_test_order(path: Path, header: dict[str, Any], rows: Rows, joins: Joins) -> bool:
    """Refuse test rows without ids that are in another order. Say if their order is certain."""
    if joins.dataset.test_ids is not None and header.get("test_ids", True):
        return True
    same = same_order(header.get("test_columns", {}), joins.test_hashes, rows[rows >= 0])
    if same is False:
        raise KstackError(
            f"{path} was made for these test rows in another order, and without ids on both sides "
            "they go by position. Give both stacks id=, or put the test table in its first order."
        )
    return bool(same)


def folds_from(cv: Any, dataset: Dataset, seed: int) -> Folds:
    """The folds for any form of ``cv=``, a prediction file included."""
    if not names_a_file(cv):
        return make_folds(cv, dataset, seed)
    path, joins = Path(cv).expanduser(), Joins(dataset)
    if not path.is_file():
        raise KstackError(f"cv= names {cv}, which is not a file. Name one prediction file.")
    header = read_metadata(path) if path.suffix.lower() in PARQUET else None
    if header is None or not (file := read_rows(path)).roles:
        raise KstackError(
            f"{path} holds no folds that kstack can adopt. Use a file from export(), or pass a "
            "fold number for each training row."
        )
    rows = joins.train.rows(file.ids, str(path))
    if len(lacking := np.setdiff1d(np.arange(dataset.n_rows), rows)):
        raise KstackError(
            f"{path} lacks {len(lacking):,} of the {count(dataset.n_rows, 'training id')} "
            f"({some(dataset.ids[lacking], 3)}), so it has no fold for them. {_ANOTHER_VERSION}"
        )
    roles = _placed_roles(file, rows, joins)
    splits = [(np.flatnonzero(own == TRAINING), np.flatnonzero(own == VALIDATION)) for own in roles]
    folds = make_folds(splits, dataset, seed)
    if header.get("forward") and not folds.forward:
        # A file of forward splits is in time order, which this table is not.
        return Folds(
            folds.splits, folds.n_rows, times=joins.train.place(np.arange(len(rows)), rows, 0)
        )
    return folds


def _placed_roles(file: FileRows, rows: Rows, joins: Joins) -> list[Array]:
    return [joins.train.place(own, rows, 0) for own in file.roles]


def _labels(dataset: Dataset) -> list[str]:
    return [text_of(label) for label in dataset.targets[0].labels]


def _match_columns(
    path: Path, header: dict[str, Any], dataset: Dataset, check: bool
) -> list[int] | None:
    theirs, ours = header["columns"], dataset.columns
    regression = dataset.task == "regression"
    if header["task"] != dataset.task or (header["kind"] == "value") != regression:
        raise KstackError(
            f"{path} holds {header['kind']}s for a {header['task']} task, and this stack is "
            f"{dataset.task}. Agree on task= and the metric."
        )
    if dataset.task == "binary" and not ours and not theirs and check:
        theirs, ours = (
            [str(label) for label in header.get("classes", _labels(dataset))],
            _labels(dataset),
        )
    if sorted(theirs) != sorted(ours):
        one = ["a single target"]
        raise KstackError(
            f"{path} predicts {some(theirs or one, 10)}, and this stack {some(ours or one, 10)}. "
            "Spell the labels and targets alike on both sides."
        )
    return [theirs.index(name) for name in ours] if dataset.columns else None


def _match_rows(path: Path, file: PredictionFile, joins: Joins, check: bool) -> Rows:
    rows = joins.train.rows(file.rows.ids, str(path))
    if not check:
        return rows
    if (unknown := rows < 0).any():
        examples = file.rows.ids.filter(unknown)[:3].to_pylist()
        raise KstackError(
            f"{path} has {count(unknown.sum(), 'training id')} that this stack lacks "
            f"({some(examples)}), so its labels cannot be checked. "
            f"{_ANOTHER_VERSION} check=False takes the rows that they share."
        )
    if file.header.get("labels_digest") not in (None, joins.labels_digest(rows)):
        cause = (
            _ANOTHER_VERSION
            if joins.dataset.has_ids
            else "Rows go by position until the stack has id=."
        )
        raise KstackError(
            f"{path} was made with other labels for these ids, or with a transformed target. "
            f"{cause}"
        )
    return rows
