"""A competition's download: which file is which, and what they say about the id and the target."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.exchange.sample import Sample, class_columns
from kstack.messages import KstackError, notice, some
from kstack.problem.columns import column_named, names_in, target_names
from kstack.problem.delimited import Parsing
from kstack.problem.files import (
    PARQUET,
    find_column,
    is_table_file,
    match_columns,
    read_header,
    read_table,
)
from kstack.problem.ids import TEXT_KINDS, as_text
from kstack.problem.intake import read_tables, reading_options
from kstack.problem.positive_class import label_named
from kstack.problem.target import holds_amounts, make_target
from kstack.problem.types import FilePath, Table

_ROLES = ("id", "groups", "time", "sample_weight", "cv")
_READING = ("decimal", "date_order", "keep_raw")
#: Of several copies of one table, the first of these is read.
_ENDINGS = (
    *PARQUET,
    ".csv",
    ".tsv",
    *(f".{t}.{z}" for t in ("csv", "tsv") for z in ("gz", "zip", "bz2", "xz")),
)


class GuessedMetric(str):
    """The name of a metric that nobody gave, which the stack's first line therefore points out."""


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
    train_file, test_file = (_preferred(_find(tables, word, folder)) for word in ("train", "test"))
    sample = _find_sample(tables)
    train_columns, test_columns = read_header(train_file), read_header(test_file)
    shared = match_columns(train_columns, test_columns)
    train_only = [name for name in train_columns if name not in shared]

    options = {
        name: value for name, value in options.items() if value is not None or name == "cache"
    }
    id_is_guessed = "id" not in options
    if id_is_guessed:
        options["id"] = _find_id(sample, test_file, test_columns, names_in(options.get("groups")))
    reading = reading_options(**{k: options[k] for k in _READING if k in options})
    labels = target_names(options.get("target", train_only))
    if sample and _has_class_called_na(sample):
        reading = replace(reading, keep_raw=(*reading.keep_raw, *train_only))
    train, test = read_tables(train_file, test_file, options["id"], labels, reading)
    if sample and id_is_guessed and _is_one_of_several_keys(options["id"], sample, train, test):
        options["id"] = None
        train, test = read_tables(train_file, test_file, None, labels, reading)
    roles = [name for key in _ROLES for name in names_in(options.get(key))]
    spare = [name for name in train_only if find_column(roles, name) is None]
    answers = _answers(sample, options["id"], test, train_only) if sample else []
    if "target" not in options:
        options["target"] = _find_target(train, spare, answers)
    targets = match_columns(target_names(options["target"], len(train)), train).values()
    if unused := [name for name in spare if name in train and name not in targets]:
        notice(f"Leaving out {some(unused, 10)}, which {test_file.name} does not have.")
        train = train.drop(columns=unused)
    download = Download(train, test, options, sample, [train_file, test_file])
    if sample is None or len(targets) != 1:
        return download
    if (column := find_column(answers, *targets)) is not None and len(answers) > 1:
        answers = [column]
    return with_sample_options(download, answers, train[next(iter(targets))])


def with_sample_options(download: Download, answers: Sequence[Any], target: pd.Series) -> Download:
    """Add the metric and the positive class that the sample implies, unless they were given."""
    assert download.sample is not None
    options = dict(download.options)
    if options.get("metric") is None and "task" not in options:
        name = _implied_metric(download.sample, answers, target)
        options["metric"] = name and GuessedMetric(name)
    elif options.get("metric") == "gini" and len(answers) == 1 and target.nunique() > 2:
        options.setdefault("task", "regression")  # Classes would need a column each.
    if len(answers) == 1 and "pos_label" not in options and target.nunique() == 2:
        options["pos_label"] = label_named(answers[0], target.dropna().unique().tolist())
    return replace(download, options=options)


def _tables(folder: Path) -> dict[str, list[Path]]:
    """The table files, by their name without its ending. The preferred format comes first."""
    tables: dict[str, list[Path]] = {}
    files = sorted(filter(is_table_file, folder.iterdir()))
    for ending in _ENDINGS:
        for file in files:
            if file.name.lower().endswith(ending) and not file.name.startswith("."):
                tables.setdefault(file.name.lower().removesuffix(ending), []).append(file)
    return tables


def _find(tables: dict[str, list[Path]], word: str, folder: Path) -> list[Path]:
    found = [files for name, files in tables.items() if word in name and "submission" not in name]
    if word in tables or len(found) == 1:
        return tables.get(word, found[0])
    have = f"several ({some([files[0].name for files in found])})" if found else "no"
    raise KstackError(
        f"{folder} has {have} {word} tables. Name one {word}.csv, or pass the paths to "
        "Stack(train, test, target=...)."
    )


def _preferred(copies: Sequence[Path]) -> Path:
    """The preferred copy of a table. The others may have been edited, so say which it is."""
    chosen, *others = copies
    if others:
        newer = [file.name for file in others if file.stat().st_mtime > chosen.stat().st_mtime + 60]
        age = f" {some(newer)} was changed later." if newer else ""
        notice(
            f"Reading {chosen.name}, and not {some([file.name for file in others])}.{age} To read "
            f"another, move {chosen.name} out of the folder."
        )
    return chosen


def _find_id(
    sample: Sample | None, test_file: Path, test_columns: Sequence[str], groups: Sequence[Hashable]
) -> Hashable | None:
    """The test table's column that names its rows as the sample does."""
    if sample is None:
        return find_column(test_columns, "id")
    shared = match_columns(sample.table, test_columns)
    for own in sorted(shared, key=lambda name: name != sample.id_column()):
        if sample.table[own].is_unique:
            return shared[own]
    if len(shared) > 1 or find_column(shared.values(), next(iter(groups), None)):
        return None  # Several keys name a row together, or the rows of a group share an id.
    pair = sample.matching_id(read_table(test_file, Parsing(verbatim=test_columns)))
    return pair[1] if pair else shared.get(sample.id_column())


def _is_one_of_several_keys(name: Hashable, sample: Sample, train: Table, test: Table) -> bool:
    """Whether a column names test rows only because they share the other keys, such as a day."""
    column = None if name is None else column_named(train, name)
    if column is None or len(match_columns(sample.table, test)) < 2:
        return False
    return bool(column.nunique() <= len(column) / 2)


def _answers(sample: Sample, id: Any, test: Table, train_only: Sequence[str]) -> list[Any]:
    """The sample's columns that take predictions. Those that the test table has are keys."""
    shared = match_columns(sample.answers(train_only), test)
    keys = [own for own, name in shared.items() if test[name].count()]
    id_name = next(iter(names_in(id)), None)
    if find_column(keys, id_name) is None and (id_name is not None or not keys):
        pair = None if id_name not in test else sample.matching_id(test[[id_name]])
        keys.append(sample.id_column() if pair is None else pair[0])
    if answers := sample.answers(keys):
        return answers
    # The test table has the target too, so only the sample's placeholders tell it from a key.
    rest = sample.answers([sample.id_column(id_name)])
    return [name for name in rest if sample.table[name].nunique() == 1] or rest


def _has_class_called_na(sample: Sample) -> bool:
    """Whether NA heads a column, or is one of several labels. Alone it is a placeholder."""
    cells = [set(column.iloc[:1000].dropna()) for _, column in sample.table.items()]
    return "NA" in sample.table or any("NA" in own and len(own) > 1 for own in cells)


def _find_sample(tables: dict[str, list[Path]]) -> Sample | None:
    # The user's own submissions may lie in the same folder.
    names = [name for name in tables if "sample" in name and "train" not in name] or [
        name for name in tables if name.endswith("submission") and name != "submission"
    ]
    if not names:
        return None
    return Sample.of(_preferred(tables[min(names, key=lambda name: "sub" not in name)]))


def _find_target(train: pd.DataFrame, spare: Sequence[str], answers: Sequence[Any]) -> Any:
    named = [find_column(spare, name) or find_column(train.columns, name) for name in answers]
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


def _implied_metric(sample: Sample, answers: Sequence[Any], column: pd.Series) -> str | None:
    """A metric whose submissions look like the sample, where the default's would not."""
    if len(answers) > 1:
        return "logloss" if column.nunique() > 2 else None
    if column.dtype.kind in TEXT_KINDS and holds_amounts(column):
        return None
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
