"""The tables for a stack that has only prediction files: ids and a target, with no features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.exchange.folder import Download, implied_metric
from kstack.exchange.format import read_file
from kstack.exchange.inspection import shared_folds
from kstack.exchange.sample import Sample
from kstack.exchange.sources import Found, find_sources
from kstack.messages import KstackError, suggest
from kstack.problem.files import PARQUET, find_column, read_header, read_table


def read_labels(
    files: Sequence[Path],
    train_file: Path,
    targets: Sequence[str],
    id: str | None,
    sample_file: Path | None,
    metric: str | None,
) -> Download:
    """Read the labels, take the test ids from the sample or a file, and adopt the files' folds."""
    found, sample = find_sources(files), None if sample_file is None else Sample.of(sample_file)
    columns = read_header(train_file)
    for name in (*targets, *([id] if id else [])):
        if find_column(columns, name) is None:
            raise KstackError(f"{train_file} has no column {name!r}. {suggest(name, columns)}")
    train = read_table(
        train_file,
        verbatim=[id or columns[0], *([sample.id_column()] if sample else [])],
        labels=targets,
    )
    names: list[Any] = [find_column(columns, name) for name in targets]
    id_name = find_column(columns, id or (sample.id_column() if sample else "id"))
    if (
        id_name is None
        and columns[0] not in names
        and train[columns[0]].is_unique
        and columns[0].lower().endswith("id")
    ):
        id_name = columns[0]
    test_ids = _test_ids(found, id_name)
    if sample and (test_ids is None or len(test_ids) <= len(sample.table)):
        test_ids = sample.table[sample.id_column(id_name)]
    if test_ids is None:
        raise KstackError("Cannot tell the test ids from these files. Pass --sample.")

    id_name = id_name or (sample.id_column() if sample else "id")
    stated = {s.header["metric"] for s in found.sources if s.header and "metric" in s.header}
    metric = metric or (stated.pop() if len(stated) == 1 else None)
    if metric is None and sample and len(names) == 1:
        metric = implied_metric(sample, id_name, train[names[0]])
    options = {
        "target": names,
        "id": id_name,
        "metric": metric,
        "cv": shared_folds(found) or 5,
        "cache": None,
    }
    labels = train[[name for name in (id_name, *names) if name in train]]
    return Download(
        labels, pd.DataFrame({id_name: list(test_ids)}), options, sample, [train_file, *files]
    )


def _test_ids(found: Found, id_name: Any) -> Any:
    for source in found.sources:
        if source.header is not None:
            return read_file(source.path, source.header).test_ids.to_pylist() or None
        if source.test and id_name and {".csv", *PARQUET}.intersection(source.test.suffixes):
            table = read_table(source.test, verbatim=[id_name])
            if (column := find_column(table.columns, id_name)) is not None:
                return table[column]
    return None
