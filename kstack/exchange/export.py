"""Writing members to prediction files."""

import getpass
import json
import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from kstack.engine.layout import Layout, Member
from kstack.exchange.format import FileRows, PredictionFile, write_file
from kstack.exchange.joining import Joins
from kstack.models.anatomy import describe
from kstack.models.model import Model
from kstack.problem.ids import text_of
from kstack.problem.imported import Imported
from kstack.problem.kinds import narrow
from kstack.problem.predictions import Predictions
from kstack.problem.types import FilePath


def export(
    results: Mapping[str, Predictions], layout: Layout, author: str | None, folder: FilePath
) -> list[Path]:
    """Write one file for each of ``results``, and return the paths."""
    joins, paths = Joins(next(iter(results.values())).problem), []
    for name, predictions in results.items():
        level = layout.number_of(name)
        file = _contents(predictions, layout[level].members[name], level, author or _user(), joins)
        # Named by its content, so that different predictions never overwrite each other.
        digest = sha256(json.dumps(file.header).encode())
        for array in (file.oof, file.test, *file.rows.roles):
            digest.update(array.tobytes())
        parts = _plain(file.header["author"]), _plain(file.header["name"]), digest.hexdigest()[:8]
        paths.append(Path(folder, f"{'-'.join(parts)}.parquet").expanduser())
        write_file(file, paths[-1])
    return paths


def _contents(
    own: Predictions, member: Member, level: int, author: str, joins: Joins
) -> PredictionFile:
    problem, imported = own.problem, member if isinstance(member, Imported) else None
    oof, folds = (imported.oof, imported.folds) if imported else (own.oof, own.folds.packed)
    header: dict[str, Any] = {
        "name": own.name,
        "author": author,
        "level": level,
        "task": problem.task,
        "classes": None if own.classes is None else [text_of(label) for label in own.classes],
        "targets": [target.name for target in problem.targets],
        "columns": problem.columns,
        "kind": own.kind,
        "threshold": own.threshold,
        "metric": problem.metric.name,
        "score": round(own.score, 8) if np.isfinite(own.score) else None,
        "labels_digest": joins.labels_digest(),
        "forward": own.folds.forward and folds == own.folds.packed,
        "caveats": [] if imported else list(own.caveats),
        "estimator": None
        if imported
        else describe(member.estimator if isinstance(member, Model) else member),
    }
    if imported:  # A teammate's file stays theirs when it is passed on.
        header |= {
            k: imported.header[k] for k in ("name", "author", "estimator") if k in imported.header
        }
    rows = own.folds.in_time_order(np.arange(problem.n_rows))
    roles = [] if folds is None else [one[rows] for one in folds.roles(problem.n_rows)]
    test = oof[:0] if own.test is None else own.test
    test_ids = joins.train.texts[:0] if joins.test is None else joins.test.texts
    own_rows = FileRows(joins.train.texts.take(rows), test_ids, roles)
    return PredictionFile(header, own_rows, narrow(oof)[rows], narrow(test))


def _plain(text: str) -> str:
    """Text as part of a file name on any system."""
    return re.sub(r"\W+", "_", text).strip("_")[:30] or "_"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "anonymous"
