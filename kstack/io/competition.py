"""A competition's files: which is which, and what they say about the id, target and metric."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from kstack._typing import FilePath, Table
from kstack.data.ids import TEXT_KINDS, as_text
from kstack.data.readers import (
    PARQUET,
    Parsing,
    find_column,
    is_table_file,
    match_columns,
    read_header,
    read_table,
)
from kstack.data.tables import column_named, names_in, target_names
from kstack.data.target import holds_amounts, label_named, make_target
from kstack.data.validation import meta_names, read_tables, reading_options
from kstack.exceptions import KstackError
from kstack.io.prediction_file import read_rows
from kstack.io.sources import FoundFiles, find_sources, shared_folds
from kstack.io.submission import Sample, class_columns
from kstack.messages import notice, some, suggest

#: The options of `Stack` that may name a column.
_COLUMN_OPTIONS = ("id", "groups", "time", "sample_weight", "cv")
_READING_OPTIONS = ("decimal", "date_order", "keep_raw")
#: Of several copies of one table, the first of these is read.
_EXTENSIONS = (
    *PARQUET,
    ".csv",
    ".tsv",
    *(f".{text}.{packed}" for text in ("csv", "tsv") for packed in ("gz", "zip", "bz2", "xz")),
)


class GuessedMetric(str):
    """The name of a metric that was guessed from the sample, so that the stack can say so."""


@dataclass(frozen=True)
class Competition:
    """The arguments for a `Stack`, and the sample that its submission must fit."""

    train: Table
    test: Table
    options: dict[str, Any]
    sample: Sample | None
    files: Sequence[Path]


def read_folder(path: FilePath, options: dict[str, Any]) -> Competition:
    """Read a competition folder, and guess the options of `Stack` that ``options`` lacks."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        hint = "Unpack it first." if folder.exists() else f"The working folder is {Path.cwd()}."
        raise KstackError(f"{path} is not a folder. {hint}")
    tables = _table_files(folder)
    train_file, test_file = (
        _preferred(_find_table(tables, word, folder)) for word in ("train", "test")
    )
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
    reading = reading_options(**{key: options[key] for key in _READING_OPTIONS if key in options})
    labels = target_names(options.get("target", train_only))
    if sample and _has_class_called_na(sample):
        reading = replace(reading, keep_raw=(*reading.keep_raw, *train_only))
    train, test = read_tables(train_file, test_file, options["id"], labels, reading)
    if sample and id_is_guessed and _is_one_of_several_keys(options["id"], sample, train, test):
        options["id"] = None
        train, test = read_tables(train_file, test_file, None, labels, reading)
    roles = [name for key in _COLUMN_OPTIONS for name in names_in(options.get(key))]
    roles += _meta_names(options)
    unassigned = [name for name in train_only if find_column(roles, name) is None]
    answers = _answer_columns(sample, options["id"], test, train_only) if sample else []
    if "target" not in options:
        options["target"] = _find_target(train, unassigned, answers)
    targets = match_columns(target_names(options["target"], len(train)), train).values()
    if unused := [name for name in unassigned if name in train and name not in targets]:
        notice(f"Leaving out {some(unused, 10)}, which {test_file.name} does not have.")
        train = train.drop(columns=unused)
    competition = Competition(train, test, options, sample, [train_file, test_file])
    if sample is None or len(targets) != 1:
        return competition
    if (column := find_column(answers, *targets)) is not None and len(answers) > 1:
        answers = [column]
    return _with_sample_options(competition, answers, train[next(iter(targets))])


def read_labels(
    files: Sequence[Path],
    train_file: Path,
    targets: Sequence[str],
    id: str | None,
    sample_file: Path | None,
    given: Mapping[str, Any],
) -> Competition:
    """A competition without features, for ``kstack blend``.

    The labels come from ``train_file``, the test ids from the sample or a prediction file, and the
    folds from the prediction ``files``. ``given`` holds options of `Stack`, with None if unset.
    """
    found, sample = find_sources(files), None if sample_file is None else Sample.of(sample_file)
    columns = read_header(train_file)
    for name in (*targets, *([id] if id else [])):
        if find_column(columns, name) is None:
            raise KstackError(f"{train_file} has no column {name!r}. {suggest(name, columns)}")
    id_columns = [id or columns[0], *([sample.id_column()] if sample else [])]
    train = read_table(train_file, Parsing(verbatim=id_columns, labels=targets))
    names: list[Hashable] = [find_column(columns, name) for name in targets]
    id_name = find_column(columns, id or (sample.id_column() if sample else "id"))
    if id_name is None and columns[0] not in names and _could_be_ids(train[columns[0]]):
        id_name = columns[0]
    test_ids, keys = _test_ids(found), pd.DataFrame()
    if sample and (test_ids is None or len(test_ids) <= len(sample.table)):
        # The sample's other columns that train has are keys, which the submission repeats.
        shared = match_columns(sample.table, [name for name in columns if name not in names])
        sample_id = sample.id_column(id_name)
        test_ids = list(sample.table[sample_id])
        keys = sample.table[[key for key in shared if key != sample_id]]
    if test_ids is None:
        raise KstackError("These files do not tell the test ids and their order. Pass --sample.")

    id_name = id_name or (sample.id_column() if sample else "id")
    stated = {header["metric"] for header in found.headers if "metric" in header}
    options = {
        "target": names,
        "id": id_name,
        "metric": stated.pop() if len(stated) == 1 else None,
        "cv": shared_folds(found) or 5,
        "cache": None,
    }
    options |= {name: value for name, value in given.items() if value is not None}
    for_metric = match_columns([*names_in(options.get("groups")), *_meta_names(options)], train)
    kept = dict.fromkeys([id_name, *names, *for_metric.values()])
    labels = train[[name for name in kept if name in train]]
    test = pd.concat([pd.DataFrame({id_name: test_ids}), keys], axis=1)
    competition = Competition(labels, test, options, sample, [train_file, *files])
    if len(names) > 1:
        return competition
    if sample is not None:
        answers = sample.answers([sample.id_column(id_name), *keys])
        competition = _with_sample_options(competition, answers, train[names[0]])
    if competition.options.get("pos_label") is None:
        competition.options["pos_label"] = _shared_positive_class(found, train[names[0]])
    return competition


def _meta_names(options: Mapping[str, Any]) -> list[Hashable]:
    return meta_names(options.get("meta", ()), options.get("metric"))


def _with_sample_options(
    competition: Competition, answers: Sequence[Hashable], target: pd.Series
) -> Competition:
    """Add the metric and the positive class that the sample implies, unless they were given."""
    assert competition.sample is not None
    options = dict(competition.options)
    if options.get("metric") is None and "task" not in options:
        name = _implied_metric(competition.sample, answers, target)
        options["metric"] = name and GuessedMetric(name)
    elif options.get("metric") == "gini" and len(answers) == 1 and target.nunique() > 2:
        options.setdefault("task", "regression")  # Classes would need a column each.
    if len(answers) == 1 and "pos_label" not in options and target.nunique() == 2:
        options["pos_label"] = label_named(answers[0], target.dropna().unique().tolist())
    return replace(competition, options=options)


def _table_files(folder: Path) -> dict[str, list[Path]]:
    """The table files, by their name without its extension. The preferred format comes first."""
    tables: dict[str, list[Path]] = {}
    files = sorted(filter(is_table_file, folder.iterdir()))
    for extension in _EXTENSIONS:
        for file in files:
            if file.name.lower().endswith(extension) and not file.name.startswith("."):
                tables.setdefault(file.name.lower().removesuffix(extension), []).append(file)
    return tables


def _find_table(tables: dict[str, list[Path]], word: str, folder: Path) -> list[Path]:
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
    for key in sorted(shared, key=lambda name: name != sample.id_column()):
        if sample.table[key].is_unique:
            return shared[key]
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


def _answer_columns(
    sample: Sample, id: object, test: Table, train_only: Sequence[str]
) -> list[Hashable]:
    """The sample's columns that take predictions. Those that the test table has are keys."""
    shared = match_columns(sample.answers(train_only), test)
    keys = [key for key, name in shared.items() if test[name].count()]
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
    return "NA" in sample.table or any("NA" in values and len(values) > 1 for values in cells)


def _find_sample(tables: dict[str, list[Path]]) -> Sample | None:
    # The user's own submissions may lie in the same folder.
    names = [name for name in tables if "sample" in name and "train" not in name]
    if not names:
        names = [name for name in tables if name.endswith("submission") and name != "submission"]
    if not names:
        return None
    return Sample.of(_preferred(tables[min(names, key=lambda name: "sub" not in name)]))


def _find_target(
    train: pd.DataFrame, unassigned: Sequence[str], answers: Sequence[Hashable]
) -> Hashable | list[Hashable]:
    named = [find_column(unassigned, name) or find_column(train.columns, name) for name in answers]
    if named and None not in named:
        return named[0] if len(named) == 1 else named
    candidates = [name for name in unassigned if name in train]
    if len(answers) > 1:
        fitting = [
            name
            for name in candidates
            if class_columns(answers, list(train[name].dropna().unique()))
        ]
        candidates = fitting or candidates
    if len(candidates) == 1:
        return candidates[0]
    hint = "Test has all of train's columns."
    if candidates:
        hint = f"It may be one of {some(candidates, 10)}."
    raise KstackError(f"Cannot tell which column is the target. {hint} Pass target= (--target).")


def _implied_metric(sample: Sample, answers: Sequence[Hashable], column: pd.Series) -> str | None:
    """A metric whose submissions look like the sample, where the default's would not."""
    if len(answers) > 1:
        return "logloss" if column.nunique() > 2 else None
    if column.dtype.kind in TEXT_KINDS and holds_amounts(column):
        return None
    target = make_target(column.dropna(), None, None)
    if target.task == "regression":
        return None
    labels, is_numeric = set(as_text(target.labels)), target.labels.dtype.kind in "iuf"
    cells = as_text(sample.table[answers[0]].dropna().unique())
    words = [cell.split() for cell in cells]
    if (
        words
        and all(len(cell) > 1 and set(cell) <= labels for cell in words)
        and cells[0] not in labels
    ):
        return f"map@{max(map(len, words))}"
    if target.task == "multiclass":
        return "rmse" if is_numeric and not set(cells) <= labels else "accuracy"
    # One number throughout is a placeholder. Text, or both classes in turn, can only be labels.
    shown = len(labels.intersection(cells))
    needed = 2 if is_numeric else 1
    return "accuracy" if shown == len(cells) and shown >= needed else None


def _shared_positive_class(found: FoundFiles, target: pd.Series) -> str | None:
    """The positive class of kstack's files, if they agree and it does not simply sort last."""
    headers = [header for header in found.headers if header["task"] == "binary"]
    orders = {tuple(map(str, header.get("classes") or ())) for header in headers}
    labels = as_text(target.dropna().drop_duplicates().sort_values())
    return labels[0] if len(labels) == 2 and orders == {tuple(labels[::-1])} else None


def _could_be_ids(column: pd.Series) -> bool:
    return bool(
        column.is_unique
        and not column.hasnans
        and not column.astype(str).str.contains(r"\.\d").any()
    )


def _test_ids(found: FoundFiles) -> list[str] | None:
    """The test ids of kstack's files. Anyone else's may need the sample for their order."""
    if not found.sources or any(source.header is None for source in found.sources):
        return None
    return read_rows(found.sources[0].path).test_ids.to_pylist() or None
