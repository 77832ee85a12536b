"""The tables for a stack that has only prediction files: ids and a target, with no features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.exchange.folder import Download, with_sample_options
from kstack.exchange.format import read_rows
from kstack.exchange.inspection import shared_folds
from kstack.exchange.sample import Sample
from kstack.exchange.sources import Found, find_sources
from kstack.messages import KstackError, suggest
from kstack.problem.delimited import Parsing
from kstack.problem.files import find_column, match_columns, read_header, read_table
from kstack.problem.ids import as_text


def read_labels(
    files: Sequence[Path],
    train_file: Path,
    targets: Sequence[str],
    id: str | None,
    sample_file: Path | None,
    metric: str | None,
    pos_label: str | None,
) -> Download:
    """Read the labels, take the test ids from the sample or a file, and adopt the files' folds."""
    found, sample = find_sources(files), None if sample_file is None else Sample.of(sample_file)
    columns = read_header(train_file)
    for name in (*targets, *([id] if id else [])):
        if find_column(columns, name) is None:
            raise KstackError(f"{train_file} has no column {name!r}. {suggest(name, columns)}")
    id_columns = [id or columns[0], *([sample.id_column()] if sample else [])]
    train = read_table(train_file, Parsing(verbatim=id_columns, labels=targets))
    names: list[Any] = [find_column(columns, name) for name in targets]
    id_name = find_column(columns, id or (sample.id_column() if sample else "id"))
    if id_name is None and columns[0] not in names and _could_be_ids(train[columns[0]]):
        id_name = columns[0]
    test_ids, keys = _test_ids(found), pd.DataFrame()
    if sample and (test_ids is None or len(test_ids) <= len(sample.table)):
        # The sample's other columns that train has are keys, which the submission repeats.
        shared = match_columns(sample.table, [name for name in columns if name not in names])
        own_id = sample.id_column(id_name)
        test_ids, keys = sample.table[own_id], sample.table[[n for n in shared if n != own_id]]
    if test_ids is None:
        raise KstackError("These files do not tell the test ids and their order. Pass --sample.")

    id_name = id_name or (sample.id_column() if sample else "id")
    stated = {s.header["metric"] for s in found.sources if s.header and "metric" in s.header}
    options = {
        "target": names,
        "id": id_name,
        "metric": metric or (stated.pop() if len(stated) == 1 else None),
        "cv": shared_folds(found) or 5,
        "cache": None,
    }
    if pos_label is not None:
        options["pos_label"] = pos_label
    labels = train[[name for name in (id_name, *names) if name in train]]
    test = pd.concat([pd.DataFrame({id_name: list(test_ids)}), keys], axis=1)
    download = Download(labels, test, options, sample, [train_file, *files])
    if len(names) > 1:
        return download
    if sample is not None:
        answers = sample.answers([sample.id_column(id_name), *keys])
        download = with_sample_options(download, answers, train[names[0]])
    if download.options.get("pos_label") is None:
        download.options["pos_label"] = _shared_positive_class(found, train[names[0]])
    return download


def _shared_positive_class(found: Found, target: pd.Series) -> str | None:
    """The positive class of kstack's files, if they agree and it does not simply sort last."""
    headers = [s.header for s in found.sources if s.header and s.header["task"] == "binary"]
    orders = {tuple(map(str, header.get("classes") or ())) for header in headers}
    labels = as_text(target.dropna().drop_duplicates().sort_values())
    return labels[0] if len(labels) == 2 and orders == {tuple(labels[::-1])} else None


def _could_be_ids(column: pd.Series) -> bool:
    return bool(
        column.is_unique
        and not column.hasnans
        and not column.astype(str).str.contains(r"\.\d").any()
    )


def _test_ids(found: Found) -> Any:
    """The test ids of kstack's files. Anyone else's may need the sample for their order."""
    if any(source.header is None for source in found.sources):
        return None
    for source in found.sources:
        if source.header is not None:
            return read_rows(source.path).test_ids.to_pylist() or None
    return None
