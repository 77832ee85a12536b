"""Checking any submission against a sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from kstack.exchange.sample import Sample
from kstack.messages import KstackError, count, some
from kstack.problem.files import PARQUET
from kstack.problem.ids import check_ids, locate, row_texts


def check_submission(submission: Sample, sample: Sample) -> None:
    """Raise an error that lists every way in which the submission does not fit."""
    if faults := list(_faults(submission, sample)):
        lines = "".join(f"\n- {fault}" for fault in faults)
        raise KstackError(f"{submission.name} does not fit {sample.name}:{lines}")


def _faults(submission: Sample, sample: Sample) -> Iterator[str]:
    # The reader forgives a saved index and other separators. A competition does not.
    header, wanted = _header_as_saved(submission), list(sample.table)
    if header not in (wanted, _header_as_saved(sample)):
        hint = " Save it with index=False." if header[0].startswith("Unnamed: ") else ""
        yield f"Its header is {some(header, 12)}; the sample's is {some(wanted, 12)}.{hint}"
    keys = _key_columns(sample)
    if not set(keys) <= set(submission.table):
        return
    try:
        ids, wanted_ids = (
            check_ids(row_texts(f.table[keys]), f.name) for f in (submission, sample)
        )
    except KstackError as error:
        yield str(error)
        return
    if len(missing := wanted_ids[locate(wanted_ids, ids) < 0]):
        yield f"It lacks {count(len(missing), 'id')} ({some(missing)})."
    if len(extra := ids[locate(ids, wanted_ids) < 0]):
        yield f"It has {count(len(extra), 'id')} that the sample does not ({some(extra)})."
    for name in sample.answers(keys):
        if name in submission.table:
            for what, rows in _bad_cells(submission.table[name], sample.table[name]).items():
                if rows.any():
                    yield f"{name!r} {what} in {count(rows.sum(), 'row')} (ids {some(ids[rows])})."


def _key_columns(sample: Sample) -> list[Any]:
    """The id, or else the first columns that name a row together."""
    names = list(sample.table)
    choices = [[sample.id_column()], *(names[:end] for end in range(2, len(names)))]
    return next((keys for keys in choices if not sample.table.duplicated(keys).any()), choices[0])


def _header_as_saved(file: Sample) -> list[Any]:
    if file.path is None or file.path.suffix.lower() in PARQUET:
        return list(file.table)
    return list(pd.read_csv(file.path, nrows=0))


def _bad_cells(cells: pd.Series, examples: pd.Series) -> dict[str, Any]:
    text, shown = cells.astype(str).str.lower(), examples.dropna().astype(str).str.lower()
    empty = (cells.isna() | text.isin(["", "nan"])).to_numpy()
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(float)
    bad = {"is empty": empty, "is infinite": np.isinf(numbers)}
    if shown.empty:
        return bad
    if pd.to_numeric(shown, errors="coerce").notna().all():
        bad["is not a number"] = np.isnan(numbers) & ~empty
    elif shown.isin(["true", "false"]).all():
        bad["is not True or False"] = ~text.isin(["true", "false"]).to_numpy() & ~empty
    elif np.isfinite(numbers).all():
        bad[f"is a number, not a label like {examples.dropna().iloc[0]!r},"] = ~empty
    return bad
