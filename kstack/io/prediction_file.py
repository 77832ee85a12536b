"""kstack's prediction file: writing it, reading it, and matching it with a stack.

docs/teams.md describes the format.
"""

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
from kstack.io.alignment import Join, StackRows, same_order
from kstack.members.imported import Imported
from kstack.messages import count, some
from kstack.scoring.kinds import KINDS, downcast

FORMAT = 1
_METADATA_KEY = b"kstack"
#: The type of each field of the header.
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
_ANOTHER_VERSION = "Was it made from another version of the training table, or with another id?"


@dataclass(frozen=True)
class FileRows:
    """A file's ids, as Arrow strings, and its splits. They can be read without the predictions."""

    ids: pa.Array
    test_ids: pa.Array
    #: For each split, whether each training row is unused (0), for training or for validation.
    roles: Sequence[Array]


@dataclass(frozen=True)
class PredictionFile:
    """A file's contents, in the file's own row and column order."""

    header: dict[str, Any]
    rows: FileRows
    #: 1-D, or with a column for each of the header's ``columns``.
    oof: Array
    test: Array

    @property
    def version(self) -> str:
        """A short hash of the content, with which the file's name ends."""
        content = {
            key: value for key, value in self.header.items() if key not in ("format", *_PROVENANCE)
        }
        digest = sha256(json.dumps(content).encode())
        for array in (self.oof, self.test, *self.rows.roles):
            digest.update(array.tobytes())
        return digest.hexdigest()[:8]


def write_file(file: PredictionFile, path: Path) -> None:
    """Write a prediction file, which appears only once it is whole."""
    rows = file.rows
    n_train, n_test = len(rows.ids), len(rows.test_ids)
    fold = np.full(n_train + n_test, -1, np.int16)
    for number, roles in reversed(list(enumerate(rows.roles))):
        fold[:n_train][roles == VALIDATION] = number
    values = np.concatenate([file.oof, file.test]).reshape(len(fold), -1)
    splits = {
        f"split_{k}": np.append(roles, np.zeros(n_test, np.int8))
        for k, roles in enumerate(rows.roles)
    }
    columns = {
        "id": pa.concat_arrays([rows.ids, rows.test_ids]),
        "part": pa.array(["oof", "test"]).take(np.repeat([0, 1], [n_train, n_test])),
        "fold": fold,
        **dict(zip(_prediction_columns(file.header), values.T, strict=True)),
        **splits,
    }
    metadata = {_METADATA_KEY: json.dumps({"format": FORMAT, **file.header}, allow_nan=False)}
    with written_atomically(path) as draft:
        table = pa.table(columns, metadata=metadata)
        pq.write_table(
            table, draft, use_dictionary=["part", "fold", *splits], write_page_checksum=True
        )


def read_metadata(path: Path) -> dict[str, Any] | None:
    """The checked header of a kstack file, or None for any other Parquet file."""
    with _reading(path):
        text = (pq.read_schema(path).metadata or {}).get(_METADATA_KEY)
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
        return _file_rows(*_read_halves(path, []))


def read_file(path: Path, header: dict[str, Any]) -> PredictionFile:
    """The file that `read_metadata` gave ``header`` for, with its header as it was written."""

    def values(part: pa.Table) -> Array:
        columns = [part[name] for name in _prediction_columns(header)]
        floats = [
            (column if column.type == pa.float32() else column.cast(pa.float64())).to_numpy()
            for column in columns
        ]
        return np.column_stack(floats) if header["columns"] else np.asarray(floats[0])

    with _reading(path):
        oof, test = _read_halves(path, _prediction_columns(header))
        written = load_json(pq.read_schema(path).metadata[_METADATA_KEY])
        return PredictionFile(written, _file_rows(oof, test), values(oof), values(test))


def read_member(
    path: Path, header: dict[str, Any], stack_rows: StackRows, check: bool
) -> tuple[Imported, bool]:
    """A kstack file as a member, with its rows joined by id and its classes matched by label.

    Also whether the order of its test rows is certain.
    """
    file, dataset = read_file(path, header), stack_rows.dataset
    columns = _match_columns(path, header, dataset, check)
    join = stack_rows.train.checked_join(file.rows.ids, str(path))
    if check:
        _check_labels(path, file, join, stack_rows)
    flipped = _flipped_targets(header, dataset)
    # The two classes' margins sum to 0, and their probabilities to 1.
    total = 0 if header["kind"] == "margin" else 1

    def with_stack_columns(values: Array) -> Array:
        values = downcast(values) if columns is None else downcast(values)[:, columns]
        return np.where(flipped, total - values, values) if any(flipped) else values

    test, test_by_id = None, True
    if stack_rows.test is not None and len(file.test):
        test_join = stack_rows.test.checked_join(file.rows.test_ids, str(path))
        test = test_join.reorder(with_stack_columns(file.test))
        test_by_id = check and _check_test_order(path, header, test_join.rows, stack_rows)
    threshold = float(header.get("threshold", total / 2))
    roles = _reorder_roles(file.rows, join)
    member = Imported(
        name=f"{header['author']}/{header['name']}",
        origin=str(path),
        oof=join.reorder(with_stack_columns(file.oof)),
        test=test,
        kind=header["kind"],
        threshold=total - threshold if all(flipped) else threshold,
        folds=PackedFolds.of(roles) if roles else None,
        header=header,
        version=file.version,
    )
    return member, test_by_id


def folds_from(cv: object, dataset: Dataset, seed: int) -> Folds:
    """The folds for any form of ``cv=``, a prediction file included."""
    if not names_a_file(cv):
        return make_folds(cv, dataset, seed)
    path, stack_rows = Path(str(cv)).expanduser(), StackRows(dataset)
    if not path.is_file():
        raise KstackError(f"cv= names {cv}, which is not a file. Name one prediction file.")
    header = read_metadata(path) if path.suffix.lower() in PARQUET else None
    if header is None or not (file := read_rows(path)).roles:
        raise KstackError(
            f"{path} holds no folds that kstack can adopt. Use a file from export(), or pass a "
            "fold number for each training row."
        )
    join = stack_rows.train.checked_join(file.ids, str(path))
    if len(missing := join.missing):
        raise KstackError(
            f"{path} lacks {len(missing):,} of the {count(dataset.n_rows, 'training id')} "
            f"({some(missing, 3)}), so it has no fold for them. {_ANOTHER_VERSION}"
        )
    splits = [
        (np.flatnonzero(roles == TRAINING), np.flatnonzero(roles == VALIDATION))
        for roles in _reorder_roles(file, join)
    ]
    folds = make_folds(splits, dataset, seed)
    if header.get("forward") and not folds.forward:
        # A file of forward splits is in time order, which this table is not.
        return Folds(folds.splits, folds.n_rows, times=join.reorder(np.arange(len(file.ids)), 0))
    return folds


def _prediction_columns(header: dict[str, Any]) -> list[str]:
    return [f"prediction_{name}" for name in header["columns"]] or ["prediction"]


def _read_halves(path: Path, columns: Sequence[str]) -> tuple[pa.Table, pa.Table]:
    """The training rows and the test rows, with their ids, their splits and ``columns``."""
    with pq.ParquetFile(path, read_dictionary=["part"], page_checksum_verification=True) as file:
        names = file.schema_arrow.names
        wanted = ["id", "part", *columns, *filter(_is_split, names)]
        if missing := [name for name in wanted if name not in names]:
            raise ValueError(f"it has no column {missing[0]!r}")
        table = file.read(wanted)
    oof, test = (_select_part(table, name) for name in ("oof", "test"))
    if oof.num_rows == 0 or oof.num_rows + test.num_rows != table.num_rows:
        raise ValueError("its column 'part' must hold 'oof', and otherwise only 'test'")
    return oof, test


def _select_part(table: pa.Table, name: str) -> pa.Table:
    """The rows of one part, without a copy where they are contiguous."""
    parts = table["part"].combine_chunks()
    codes = parts.indices.fill_null(-2).to_numpy()
    chosen = codes == parts.dictionary.index(name).as_py()
    first, size = int(chosen.argmax()), int(np.count_nonzero(chosen))
    return table.slice(first, size) if chosen[first : first + size].all() else table.filter(chosen)


def _file_rows(oof: pa.Table, test: pa.Table) -> FileRows:
    splits = filter(_is_split, oof.column_names)
    roles = [oof[name].cast(pa.int8()).fill_null(0).to_numpy() for name in splits]
    if any(split.min() < 0 or split.max() > VALIDATION for split in roles):
        raise ValueError("its split columns must hold 0, 1 or 2")
    ids, test_ids = (part["id"].cast(pa.string()).combine_chunks() for part in (oof, test))
    for texts in (ids, test_ids):
        texts.validate(full=True)  # Parquet does not check that text is UTF-8.
        if texts.null_count:
            raise ValueError("it has rows without an id")
    return FileRows(ids, test_ids, roles)


def _is_split(name: str) -> bool:
    return name.startswith("split_")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report any failure to read the file as damage."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError, AttributeError) as error:
        raise KstackError(
            f"{path} is damaged or cut short ({str(error).strip()}). If it is still syncing, "
            "wait; otherwise ask for it again."
        ) from error


def _match_columns(
    path: Path, header: dict[str, Any], dataset: Dataset, check: bool
) -> list[int] | None:
    """The file's column for each of the stack's, or None where there is only one."""
    theirs, ours = header["columns"], dataset.columns
    if header["task"] != dataset.task or header["kind"] not in KINDS[dataset.task]:
        raise KstackError(
            f"{path} holds {header['kind']}s for a {header['task']} task, and this stack is "
            f"{dataset.task}. Agree on task= and the metric."
        )
    if dataset.task == "binary" and not ours and not theirs and check:
        ours = _label_texts(dataset)
        theirs = [str(label) for label in header.get("classes", ours)]
    if sorted(theirs) != sorted(ours):
        single = ["a single target"]
        raise KstackError(
            f"{path} predicts {some(theirs or single, 10)}, and this stack "
            f"{some(ours or single, 10)}. Spell the labels and targets alike on both sides."
        )
    return [theirs.index(name) for name in ours] if dataset.columns else None


def _flipped_targets(header: dict[str, Any], dataset: Dataset) -> list[bool]:
    """For each target, whether the file's positive class is the stack's negative one."""
    if dataset.task != "binary":
        return [False]
    if not dataset.columns:
        return [header.get("classes", [])[::-1] == _label_texts(dataset)]
    # The file lists the classes of its first target, and any other positive class that it chose.
    positive = header.get("positive", {})
    if header.get("classes"):
        positive = {header["columns"][0]: header["classes"][-1], **positive}
    return [
        positive.get(target.name, text_of(target.labels[target.sorted_order[1]]))
        == text_of(target.labels[0])
        for target in dataset.targets
    ]


def _label_texts(dataset: Dataset) -> list[str]:
    return [text_of(label) for label in dataset.targets[0].labels]


def _check_labels(path: Path, file: PredictionFile, join: Join, stack_rows: StackRows) -> None:
    """Raise unless the file was made with the stack's labels for its rows."""
    if len(unknown := join.unknown):
        raise KstackError(
            f"{path} has {count(len(unknown), 'training id')} that this stack lacks "
            f"({some(unknown[:3])}), so its labels cannot be checked. "
            f"{_ANOTHER_VERSION} check=False takes the rows that they share."
        )
    if file.header.get("labels_digest") not in (None, stack_rows.labels_digest(join.rows)):
        cause = "Rows go by position until the stack has id=."
        if stack_rows.dataset.has_ids:
            cause = _ANOTHER_VERSION
        raise KstackError(
            f"{path} was made with other labels for these ids, or with a transformed target. "
            f"{cause}"
        )


def _check_test_order(
    path: Path, header: dict[str, Any], rows: Rows, stack_rows: StackRows
) -> bool:
    """Refuse test rows without ids that are in another order. Say if their order is certain."""
    if stack_rows.dataset.test_ids is not None and header.get("test_ids", True):
        return True
    same = same_order(header.get("test_columns", {}), stack_rows.test_hashes, rows[rows >= 0])
    if same is False:
        raise KstackError(
            f"{path} was made for these test rows in another order, and without ids on both sides "
            "they go by position. Give both stacks id=, or put the test table in its first order."
        )
    return bool(same)


def _reorder_roles(file: FileRows, join: Join) -> list[Array]:
    return [join.reorder(roles, 0) for roles in file.roles]
