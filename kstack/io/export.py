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
from kstack.io.alignment import StackRows, column_digests
from kstack.io.prediction_file import FileRows, PredictionFile, read_metadata, write_file
from kstack.io.versions import provenance
from kstack.members.imported import Imported
from kstack.scoring.kinds import downcast
from kstack.scoring.predictions import TUNING_NOTES, Predictions

#: A teammate's file keeps these fields when it is exported again, so it stays theirs.
_KEPT_ON_REEXPORT = ("name", "author", "estimator", "exported", "place", "features", "revision")


def export(results: Results, names: Sequence[str], author: str, folder: FilePath) -> list[Path]:
    """Write one file for each of some members, and return the paths."""
    dataset, levels = results.dataset, results.levels
    stack_rows, paths = StackRows(dataset), []
    shared: dict[str, Any] = {"exported": time.time(), **provenance(dataset)}
    if dataset.X_test is not None:
        shared["test_ids"] = dataset.test_ids is not None
        shared["test_columns"] = column_digests(stack_rows.test_hashes)
    for name in names:
        member = levels.member(name)
        file = _contents(results[name], member, levels.number_of(name), author, stack_rows)
        header = file.header | shared
        if isinstance(member, Imported):
            header |= {key: member.header[key] for key in _KEPT_ON_REEXPORT if key in member.header}
        else:
            header["estimator"] = results.parameters.get(name) or describe_member(member)
        file = replace(file, header=header)
        # Named by its content, so that different predictions never overwrite each other.
        stem = f"{_file_safe(header['author'])}-{_file_safe(header['name'])}"
        paths.append(Path(folder, f"{stem}-{file.version}.parquet").expanduser())
        if _is_revision(paths[-1], stem, header):
            file = replace(file, header=header | {"revision": True})
        write_file(file, paths[-1])
    return paths


def login_name() -> str:
    """The author of a stack that was given none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "anonymous"


def _is_revision(path: Path, stem: str, header: Mapping[str, Any]) -> bool:
    """Whether another version of the member was in the folder before this one."""
    versions = {}
    for other in path.parent.glob(f"{stem}-*.parquet"):
        with suppress(KstackError):  # An import will name the damaged file.
            other_header = read_metadata(other)
            if other_header and all(other_header[key] == header[key] for key in ("author", "name")):
                versions[other] = other_header
    if path in versions:
        return bool(versions[path].get("revision"))
    return bool(versions)


def _contents(
    predictions: Predictions, member: AnyMember, level: int, author: str, stack_rows: StackRows
) -> PredictionFile:
    dataset = predictions.dataset
    if isinstance(member, Imported):
        oof, folds, caveats = member.oof, member.folds, member.header.get("caveats", [])
    else:
        oof, folds, caveats = predictions.oof, predictions.folds.packed, list(predictions.caveats)
    classes = dataset.targets[0].labels if dataset.targets[0].on_positions else predictions.classes
    # The order of these fields is part of the file's version.
    header: dict[str, Any] = {
        "name": predictions.name,
        "author": author,
        "level": level,
        "task": dataset.task,
        "classes": None if classes is None else [text_of(label) for label in classes],
        "targets": [target.name for target in dataset.targets],
        "columns": dataset.columns,
        "kind": predictions.kind,
        "threshold": predictions.threshold,
        "metric": dataset.metric.name,
        "score": round(predictions.score, 8) if np.isfinite(predictions.score) else None,
        "labels_digest": stack_rows.labels_digest(),
        "forward": predictions.folds.forward and folds == predictions.folds.packed,
        "caveats": caveats,
        "estimator": None,
    }
    if dataset.task == "binary" and dataset.columns:
        unsorted = [target for target in dataset.targets if not target.is_sorted]
        if unsorted:
            header["positive"] = {target.name: text_of(target.labels[1]) for target in unsorted}
    for note in TUNING_NOTES:
        if note in predictions.notes:
            header["tuning"] = note
    rows = predictions.folds.in_time_order(np.arange(dataset.n_rows))
    roles = [] if folds is None else [split[rows] for split in folds.roles(dataset.n_rows)]
    test = oof[:0] if predictions.test is None else predictions.test
    test_ids = stack_rows.train.texts[:0] if stack_rows.test is None else stack_rows.test.texts
    file_rows = FileRows(stack_rows.train.texts.take(rows), test_ids, roles)
    return PredictionFile(header, file_rows, downcast(oof)[rows], downcast(test))


def _file_safe(text: str) -> str:
    """Text as part of a file name on any system."""
    return re.sub(r"\W+", "_", text).strip("_")[:30] or "_"
