"""Reading a kstack prediction file into a stack: its predictions, or only its folds."""

from pathlib import Path
from typing import Any

import numpy as np

from kstack.exchange.format import FileRows, PredictionFile, read_file, read_metadata, read_rows
from kstack.exchange.joining import Joins
from kstack.exchange.row_order import same_order
from kstack.messages import KstackError, count, some
from kstack.problem.files import PARQUET
from kstack.problem.folds import TRAINING, VALIDATION, Folds, PackedFolds
from kstack.problem.ids import text_of
from kstack.problem.imported import Imported
from kstack.problem.kinds import narrow
from kstack.problem.problem import Problem
from kstack.problem.splitting import make_folds, names_a_file
from kstack.problem.types import Array, Rows

_ANOTHER_VERSION = "Was it made from another version of the training table, or with another id?"


def read_native(
    path: Path, header: dict[str, Any], joins: Joins, check: bool
) -> tuple[Imported, bool]:
    """A kstack file's predictions, joined by id and with its classes matched by label.

    Also whether the order of its test rows is certain.
    """
    file, problem = read_file(path, header), joins.problem
    columns = _match_columns(path, header, problem, check)
    rows = _match_rows(path, file, joins, check)
    flipped = _for_other_class(header, problem)
    whole = 0 if header["kind"] == "margin" else 1

    def ordered(values: Array) -> Array:
        values = narrow(values) if columns is None else narrow(values)[:, columns]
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


def _for_other_class(header: dict[str, Any], problem: Problem) -> list[bool]:
    """For each target, whether the file's positive class is the stack's negative one."""
    if problem.task != "binary":
        return [False]
    if not problem.columns:
        return [header.get("classes", [])[::-1] == _labels(problem)]
    # The file lists the classes of its first target, and any other positive class that it chose.
    positive = header.get("positive", {})
    if header.get("classes"):
        positive = {header["columns"][0]: header["classes"][-1], **positive}
    return [
        positive.get(target.name, text_of(target.labels[target.sorted_order[1]]))
        == text_of(target.labels[0])
        for target in problem.targets
    ]


def _check_test_order(path: Path, header: dict[str, Any], rows: Rows, joins: Joins) -> bool:
    """Refuse test rows without ids that are in another order. Say if their order is certain."""
    if joins.problem.test_ids is not None and header.get("test_ids", True):
        return True
    same = same_order(header.get("test_columns", {}), joins.test_hashes, rows[rows >= 0])
    if same is False:
        raise KstackError(
            f"{path} was made for these test rows in another order, and without ids on both sides "
            "they go by position. Give both stacks id=, or put the test table in its first order."
        )
    return bool(same)


def folds_from(cv: Any, problem: Problem, seed: int) -> Folds:
    """The folds for any form of ``cv=``, a prediction file included."""
    if not names_a_file(cv):
        return make_folds(cv, problem, seed)
    path, joins = Path(cv).expanduser(), Joins(problem)
    if not path.is_file():
        raise KstackError(f"cv= names {cv}, which is not a file. Name one prediction file.")
    header = read_metadata(path) if path.suffix.lower() in PARQUET else None
    if header is None or not (file := read_rows(path)).roles:
        raise KstackError(
            f"{path} holds no folds that kstack can adopt. Use a file from export(), or pass a "
            "fold number for each training row."
        )
    rows = joins.train.rows(file.ids, str(path))
    if len(lacking := np.setdiff1d(np.arange(problem.n_rows), rows)):
        raise KstackError(
            f"{path} lacks {len(lacking):,} of the {count(problem.n_rows, 'training id')} "
            f"({some(problem.ids[lacking], 3)}), so it has no fold for them. {_ANOTHER_VERSION}"
        )
    roles = _placed_roles(file, rows, joins)
    splits = [(np.flatnonzero(own == TRAINING), np.flatnonzero(own == VALIDATION)) for own in roles]
    folds = make_folds(splits, problem, seed)
    if header.get("forward") and not folds.forward:
        # A file of forward splits is in time order, which this table is not.
        return Folds(
            folds.splits, folds.n_rows, times=joins.train.place(np.arange(len(rows)), rows, 0)
        )
    return folds


def _placed_roles(file: FileRows, rows: Rows, joins: Joins) -> list[Array]:
    return [joins.train.place(own, rows, 0) for own in file.roles]


def _labels(problem: Problem) -> list[str]:
    return [text_of(label) for label in problem.targets[0].labels]


def _match_columns(
    path: Path, header: dict[str, Any], problem: Problem, check: bool
) -> list[int] | None:
    theirs, ours = header["columns"], problem.columns
    regression = problem.task == "regression"
    if header["task"] != problem.task or (header["kind"] == "value") != regression:
        raise KstackError(
            f"{path} holds {header['kind']}s for a {header['task']} task, and this stack is "
            f"{problem.task}. Agree on task= and the metric."
        )
    if problem.task == "binary" and not ours and not theirs and check:
        theirs, ours = (
            [str(label) for label in header.get("classes", _labels(problem))],
            _labels(problem),
        )
    if sorted(theirs) != sorted(ours):
        one = ["a single target"]
        raise KstackError(
            f"{path} predicts {some(theirs or one, 10)}, and this stack {some(ours or one, 10)}. "
            "Spell the labels and targets alike on both sides."
        )
    return [theirs.index(name) for name in ours] if problem.columns else None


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
            if joins.problem.has_ids
            else "Rows go by position until the stack has id=."
        )
        raise KstackError(
            f"{path} was made with other labels for these ids, or with a transformed target. "
            f"{cause}"
        )
    return rows
