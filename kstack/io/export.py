"""Writing members to prediction files."""

import getpass
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kstack._typing import FilePath
from kstack.data.ids import text_of
from kstack.engine.levels import AnyMember, describe_member
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.io.alignment import Joins, column_digests
from kstack.io.prediction_file import FileRows, PredictionFile, read_metadata, write_file
from kstack.io.versions import provenance
from kstack.members.imported import Imported
from kstack.scoring.kinds import downcast
from kstack.scoring.predictions import TUNING_NOTES, Predictions

#: A teammate's file stays theirs when it is passed on, so it keeps these fields.
_THEIRS = ("name", "author", "estimator", "exported", "place", "features", "revision")


def export(results: Results, names: Sequence[str], author: str, folder: FilePath) -> list[Path]:
    """Write one file for each of some members, and return the paths."""
    dataset, levels = results.dataset, results.levels
    joins, paths = Joins(dataset), []
    origin: dict[str, Any] = {"exported": time.time(), **provenance(dataset)}
    if dataset.X_test is not None:
        origin["test_ids"] = dataset.test_ids is not None
        origin["test_columns"] = column_digests(joins.test_hashes)
    for name in names:
        member = levels.member(name)
        file = _contents(results[name], member, levels.number_of(name), author, joins)
        header = file.header | origin
        if isinstance(member, Imported):
            header |= {key: member.header[key] for key in _THEIRS if key in member.header}
        else:
            header["estimator"] = results.parameters.get(name) or describe_member(member)
        file = replace(file, header=header)
        # Named by its content, so that different predictions never overwrite each other.
        stem = f"{_plain(header['author'])}-{_plain(header['name'])}"
        paths.append(Path(folder, f"{stem}-{file.version}.parquet").expanduser())
        if _is_revision(paths[-1], stem, header):
            file = replace(file, header=header | {"revision": True})
        write_file(file, paths[-1])
    return paths


def _is_revision(path: Path, stem: str, header: Mapping[str, Any]) -> bool:
    """Whether another version of the member was in the folder before this one."""
    versions = {}
    for other in path.parent.glob(f"{stem}-*.parquet"):
        with suppress(KstackError):  # An import will name the damaged file.
            theirs = read_metadata(other)
            if theirs and all(theirs[key] == header[key] for key in ("author", "name")):
                versions[other] = theirs
    return bool(versions[path].get("revision") if path in versions else versions)


def _contents(
    own: Predictions, member: AnyMember, level: int, author: str, joins: Joins
) -> PredictionFile:
    dataset, imported = own.dataset, member if isinstance(member, Imported) else None
    oof, folds = (imported.oof, imported.folds) if imported else (own.oof, own.folds.packed)
    header: dict[str, Any] = {
        "name": own.name,
        "author": author,
        "level": level,
        "task": dataset.task,
        "classes": None if own.classes is None else [text_of(label) for label in own.classes],
        "targets": [target.name for target in dataset.targets],
        "columns": dataset.columns,
        "kind": own.kind,
        "threshold": own.threshold,
        "metric": dataset.metric.name,
        "score": round(own.score, 8) if np.isfinite(own.score) else None,
        "labels_digest": joins.labels_digest(),
        "forward": own.folds.forward and folds == own.folds.packed,
        "caveats": imported.header.get("caveats", []) if imported else list(own.caveats),
        "estimator": None,
    }
    first = dataset.targets[0]
    if first.on_positions:
        header["classes"] = [text_of(label) for label in first.labels]
    if dataset.task == "binary" and dataset.columns:
        unsorted = [target for target in dataset.targets if not target.is_sorted]
        if unsorted:
            header["positive"] = {target.name: text_of(target.labels[1]) for target in unsorted}
    for note in TUNING_NOTES:
        if note in own.notes:
            header["tuning"] = note
    rows = own.folds.in_time_order(np.arange(dataset.n_rows))
    roles = [] if folds is None else [one[rows] for one in folds.roles(dataset.n_rows)]
    test = oof[:0] if own.test is None else own.test
    test_ids = joins.train.texts[:0] if joins.test is None else joins.test.texts
    own_rows = FileRows(joins.train.texts.take(rows), test_ids, roles)
    return PredictionFile(header, own_rows, downcast(oof)[rows], downcast(test))


def _plain(text: str) -> str:
    """Text as part of a file name on any system."""
    return re.sub(r"\W+", "_", text).strip("_")[:30] or "_"


def login_name() -> str:
    """The author of a stack that was given none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "anonymous"
