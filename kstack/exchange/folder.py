"""A competition's download: which file is which, and what they say about the id and the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.exchange.sample import Sample, class_columns
from kstack.messages import KstackError, notice, some
from kstack.problem.columns import names_in
from kstack.problem.files import PARQUET, find_column, read_header
from kstack.problem.ids import as_text
from kstack.problem.intake import read_tables
from kstack.problem.target import make_target
from kstack.problem.types import FilePath, Table

#: Of several copies of one table, the first of these is read.
_ENDINGS = (
    *PARQUET,
    ".csv",
    ".tsv",
    *(f".{t}.{z}" for t in ("csv", "tsv") for z in ("gz", "zip", "bz2", "xz")),
)


@dataclass(frozen=True)
class Download:
    """The arguments for a `Stack`, and the sample that its submission must fit."""

    train: Table
    test: Table
    options: dict[str, Any]
    sample: Sample | None
    files: Sequence[Path]


def read_folder(path: FilePath, options: dict[str, Any]) -> Download:
    """Read a folder. What ``options`` already says is not guessed."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        hint = "Unpack it first." if folder.exists() else f"The working folder is {Path.cwd()}."
        raise KstackError(f"{path} is not a folder. {hint}")
    tables = _tables(folder)
    train_file, test_file = (_find(tables, word, folder) for word in ("train", "test"))
    sample = _find_sample(tables)
    train_columns, test_columns = read_header(train_file), read_header(test_file)
    train_only = [name for name in train_columns if find_column(test_columns, name) is None]

    options = {
        name: value for name, value in options.items() if value is not None or name == "cache"
    }
    if "id" not in options:
        options["id"] = find_column(test_columns, sample.id_column() if sample else "id")
    labels = options.get("target", train_only)
    train, test = read_tables(train_file, test_file, options["id"], labels)
    roles = [
        name
        for key in ("id", "groups", "sample_weight", "cv")
        for name in names_in(options.get(key))
    ]
    spare = [name for name in train_only if find_column(roles, name) is None]
    if "target" not in options:
        options["target"] = _find_target(train, spare, sample, options["id"])
    targets = names_in(options["target"])
    if unused := [name for name in spare if name in train and find_column(targets, name) is None]:
        notice(f"Leaving out {some(unused, 10)}, which {test_file.name} does not have.")
        train = train.drop(columns=unused)
    column = find_column(train.columns, targets[0]) if len(targets) == 1 else None
    if sample and column is not None and not {"metric", "task"} & set(options):
        options["metric"] = implied_metric(sample, options["id"], train[column])
    return Download(train, test, options, sample, [train_file, test_file])


def _tables(folder: Path) -> dict[str, Path]:
    """The table files, by their name without its ending."""
    tables: dict[str, Path] = {}
    files = sorted(file for file in folder.iterdir() if file.is_file())
    for ending in _ENDINGS:
        for file in files:
            if file.name.lower().endswith(ending) and not file.name.startswith("."):
                tables.setdefault(file.name.lower().removesuffix(ending), file)
    return tables


def _find(tables: dict[str, Path], word: str, folder: Path) -> Path:
    found = [file for name, file in tables.items() if word in name and "submission" not in name]
    if word in tables or len(found) == 1:
        return tables.get(word, found[0])
    have = f"several ({some([file.name for file in found])})" if found else "no"
    raise KstackError(
        f"{folder} has {have} {word} tables. Name one {word}.csv, or pass the paths to "
        "Stack(train, test, target=...)."
    )


def _find_sample(tables: dict[str, Path]) -> Sample | None:
    # The user's own submissions may lie in the same folder.
    found = [file for name, file in tables.items() if "sample" in name and "train" not in name] or [
        file
        for name, file in tables.items()
        if name.endswith("submission") and name != "submission"
    ]
    return Sample.of(min(found, key=lambda file: "sub" not in file.name.lower())) if found else None


def _find_target(train: pd.DataFrame, spare: Sequence[str], sample: Sample | None, id: Any) -> Any:
    answers = sample.answers(id) if sample else []
    named = [find_column(train.columns, name) for name in answers]
    if named and None not in named:
        return named[0] if len(named) == 1 else named
    candidates = [name for name in spare if name in train]
    if len(answers) > 1:
        candidates = [
            c for c in candidates if class_columns(answers, list(train[c].dropna().unique()))
        ] or candidates
    if len(candidates) == 1:
        return candidates[0]
    hint = (
        f"It may be one of {some(candidates, 10)}."
        if candidates
        else "Test has all of train's columns."
    )
    raise KstackError(f"Cannot tell which column is the target. {hint} Pass target= (--target).")


def implied_metric(sample: Sample, id: Any, column: pd.Series) -> str | None:
    """A metric whose submissions look like the sample, where the default's would not."""
    answers = sample.answers(id)
    if len(answers) > 1:
        return "logloss" if column.nunique() > 2 else None
    target = make_target(column.dropna(), None, None)
    if target.task == "regression":
        return None
    labels, numbers = set(as_text(target.labels)), target.labels.dtype.kind in "iuf"
    cells = as_text(sample.table[answers[0]].dropna().unique())
    words = [cell.split() for cell in cells]
    if (
        words
        and all(len(one) > 1 and set(one) <= labels for one in words)
        and cells[0] not in labels
    ):
        return f"map@{max(map(len, words))}"
    if target.task == "multiclass":
        return "rmse" if numbers and not set(cells) <= labels else "accuracy"
    # One number throughout is a placeholder. Text, or both classes in turn, can only be labels.
    shown = len(labels.intersection(cells))
    return "accuracy" if shown == len(cells) and shown > numbers else None
