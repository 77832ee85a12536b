"""Submissions: the sample, writing one in the sample's form, and checking one against it."""

import os
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kstack._typing import Array, FilePath, Rows, Table
from kstack.data.dataset import Dataset
from kstack.data.ids import as_text, check_ids, row_texts, text_of
from kstack.data.readers import (
    PARQUET,
    Parsing,
    find_column,
    match_columns,
    read_header,
    read_table,
)
from kstack.data.tables import align, without
from kstack.data.target import label_named
from kstack.data.writers import written_atomically
from kstack.exceptions import KstackError
from kstack.io.alignment import join_by_id
from kstack.messages import count, notice, some
from kstack.scoring.kinds import GET_PROBABILITIES
from kstack.scoring.predictions import Predictions
from kstack.scoring.thresholds import Decision, check_decision

#: Matches a column's name such as id, row_id or PassengerId, with re.IGNORECASE.
ID_NAME = r"(.*[_ ])?id|.*(?-i:[a-z]I[dD])"


@dataclass(frozen=True, eq=False)
class Sample:
    """A sample submission, or a submission, with each cell as it is written."""

    table: pd.DataFrame
    #: What messages call it.
    name: str
    path: Path | None = None

    @classmethod
    def of(cls, source: FilePath | pd.DataFrame) -> Self:
        """Read a file or a frame."""
        if isinstance(source, pd.DataFrame):
            sample = cls(source.reset_index(drop=source.index.name is None), "The sample")
        elif isinstance(source, str | os.PathLike):
            table = read_table(source, Parsing(verbatim=read_header(source)))
            sample = cls(table, str(source), Path(source).expanduser().resolve())
        else:
            raise KstackError("sample= takes the path of a sample submission, or a DataFrame.")
        if sample.table.shape[1] < 2:
            raise KstackError(
                f"{sample.name} has the one column {list(sample.table)}. A submission has an id "
                "and at least one prediction, under a first line that names them."
            )
        return sample

    def id_column(self, name: Hashable = None) -> Hashable:
        """The column called ``name``. Else one called like an id, or the first that varies."""
        if name is not None and (found := find_column(self.table.columns, name)) is not None:
            return found
        names = sorted(self.table, key=lambda column: not _is_id_name(column))
        varying = (column for column in names if self.table[column].iloc[:1000].nunique() > 1)
        first = next(varying, names[0])
        return first if self.table[first].is_unique else self.table.columns[0]

    def ids(self, name: Hashable = None) -> pd.Index:
        return check_ids(self.table[self.id_column(name)], self.name)

    def answers(self, keys: Collection[Hashable]) -> list[Hashable]:
        """The columns that take predictions: all but the ``keys``."""
        return [column for column in self.table.columns if column not in keys]

    def matching_id(self, test: pd.DataFrame) -> tuple[Hashable, Hashable] | None:
        """A column of the sample and one of ``test`` that hold the same ids under other names."""
        for key in sorted(self.table, key=lambda name: name != self.id_column()):
            if self.table[key].hasnans or not self.table[key].is_unique:
                continue
            wanted = as_text(self.table[key])
            for name in sorted(test, key=lambda name: not _is_id_name(name)):
                column = test[name]
                if column.hasnans or not column.is_unique or not wanted.isin(as_text(column)).all():
                    continue
                if _counts_rows(wanted) and not _is_id_name(name):
                    if as_text(column)[: len(wanted)].equals(wanted):
                        continue
                    raise KstackError(
                        f"{key!r} in {self.name} may count the test rows or hold the values of "
                        f"{name!r}, which gives another order. Pass id={name!r} (--id) if that is "
                        "the id, and otherwise add the sample's ids to the test table."
                    )
                return key, name
        return None


@dataclass(frozen=True, eq=False)
class Form:
    """A submission's header, keys and row order. It can be checked before anything is fitted."""

    header: Sequence[Hashable]
    #: The cells of the id, and of any other column that the test table has.
    keys: Mapping[Hashable, Array]
    #: The test row for each line.
    rows: Rows
    #: The column for each target, or for each class.
    columns: Sequence[Hashable]
    by_class: bool
    #: The label of a binary target that the one column is named after.
    label: object = None
    #: How that column writes "no" and "yes", where it does not hold the labels themselves.
    booleans: Sequence[int | str] = ()
    notices: Sequence[str] = ()


def make_form(dataset: Dataset, sample: Sample | None) -> Form:
    """Match a sample with the dataset, or make up a header where there is no sample."""
    if dataset.X_test is None:
        raise KstackError("A submission needs test rows. Pass them as Stack(train, test, ...).")
    target, n_test = dataset.targets[0], dataset.X_test.shape[0]
    if sample is None:
        ids = pd.RangeIndex(n_test) if dataset.test_ids is None else dataset.test_ids
        by_class = target.task == "multiclass" and dataset.metric.needs in ("probability", "order")
        if by_class:
            names = [text_of(label) for label in target.labels]
        else:
            names = [target.name for target in dataset.targets]
        id_column = ids.name or "id"
        return Form(
            [id_column, *names], {id_column: _cells_of(ids)}, np.arange(n_test), names, by_class
        )
    keys = _test_keys(sample, dataset)
    columns, by_class = _match_columns(
        sample, sample.answers(keys or [sample.id_column()]), dataset
    )
    cells, rows, notices = _match_rows(sample, keys, dataset)
    form = Form(list(sample.table), cells, rows, columns, by_class, notices=notices)
    if target.task != "binary" or len(columns) > 1:
        return form
    labels = target.labels.tolist()
    label = labels[1] if dataset.has_pos_label else label_named(columns[0], labels)
    if label is None:
        return form
    return replace(form, label=label, booleans=_boolean_spelling(sample.table[columns[0]], labels))


def write_submission(
    member: Predictions, path: FilePath, sample: Sample | None, decision: ArrayLike | None
) -> pd.DataFrame:
    """Write a member's test predictions, and return what was written."""
    form = make_form(member.dataset, sample)
    cells = dict(form.keys)
    for name, values in zip(form.columns, _prediction_columns(member, form, decision), strict=True):
        cells[name] = values[form.rows]
    frame = pd.DataFrame({name: cells[name] for name in form.header})
    for text in form.notices:
        notice(text)
    with written_atomically(path) as draft:
        if draft.suffix.lower() in PARQUET:
            frame.to_parquet(draft, index=False)
        else:
            frame.to_csv(draft, index=False, lineterminator="\n")
    return frame


def check_submission(submission: Sample, sample: Sample) -> None:
    """Raise an error that lists every way in which the submission does not fit."""
    if problems := list(_problems(submission, sample)):
        lines = "".join(f"\n- {fault}" for fault in problems)
        raise KstackError(f"{submission.name} does not fit {sample.name}:{lines}")


def class_columns(columns: Sequence[Hashable], classes: Sequence[object]) -> list[Hashable] | None:
    """The column for each class, where there is one for each.

    >>> class_columns(["Status_D", "Status_C"], ["C", "D"])
    ['Status_C', 'Status_D']
    """
    labels = [text_of(label) for label in classes]
    found = [find_column(columns, label) for label in labels]
    if None in found:
        # The columns may share a prefix or a suffix, as in class_0 or dog_prob.
        names = [str(column) for column in columns]
        starts, ends = (_shared_start([name[::step] for name in names]) for step in (1, -1))
        for start, end in product(range(starts + 1), range(ends + 1)):
            rest = {
                name[start : len(name) - end]: column
                for name, column in zip(names, columns, strict=True)
            }
            found = [rest.get(str(find_column(rest, label))) for label in labels]
            if None not in found:
                break
    return found if None not in found and len(set(found)) == len(columns) else None


def _test_keys(sample: Sample, dataset: Dataset) -> dict[Hashable, pd.Series]:
    """The test table's cells for each column of the sample that it has, the id first."""
    test = _side_by_side(dataset.test_keys, dataset.X_test)
    answers = match_columns([target.name for target in dataset.targets], sample.table).values()
    names = sample.answers(answers)
    if dataset.test_ids is None:
        keys, found = {}, match_columns(names, test)
        if not any(sample.table[key].is_unique for key in found):
            pair = sample.matching_id(test.drop(columns=list(found.values())))
            if pair is not None:
                found = {pair[0]: pair[1], **found}
    else:
        ids = pd.Series(dataset.test_ids)
        id_column = find_column(names, ids.name)
        if id_column is None:
            pair = sample.matching_id(ids.to_frame("id"))
            id_column = sample.id_column() if pair is None else pair[0]
        keys = {id_column: ids}
        found = match_columns([name for name in names if name != id_column], test)
    target = dataset.targets[0]
    if target.task != "regression":
        # A class may have the name of a feature.
        rest = sample.answers(keys or [sample.id_column()])
        if len(rest) > 1 and class_columns(rest, list(target.labels)):
            found = {key: name for key, name in found.items() if key not in rest}
    keys |= {key: test[name] for key, name in found.items() if test[name].count()}
    return keys


def _side_by_side(first: Table, second: Table) -> pd.DataFrame:
    """The columns of ``first``, and those that only ``second`` has. Only frames have any."""
    first, second = (
        table if isinstance(table, pd.DataFrame) else pd.DataFrame() for table in (first, second)
    )
    rest: pd.DataFrame = without(second, list(first.columns))
    return pd.DataFrame(pd.concat([first, rest], axis=1))


def _match_columns(
    sample: Sample, answers: list[Hashable], dataset: Dataset
) -> tuple[list[Hashable], bool]:
    """The sample's column for each target or class, and whether they are by class."""
    targets, metric = dataset.targets, dataset.metric
    target = targets[0]
    if len(targets) > 1:
        found = [find_column(answers, target.name) for target in targets]
        if None in found or len(answers) != len(targets):
            raise KstackError(
                f"{sample.name} asks for {some(answers, 10)}, and the stack's targets are "
                f"{some([target.name for target in targets], 10)}. Name them alike."
            )
        return found, False
    if len(answers) == 1:
        if target.task == "multiclass" and metric.needs in ("probability", "order"):
            raise KstackError(
                f"{sample.name} has one column for {len(target.labels)} classes, but {metric.name} "
                "needs a probability for each. Use the competition's metric, such as 'accuracy' "
                "or 'map@3'."
            )
        if metric.needs == "top" and (
            spaced := [label for label in target.labels if " " in text_of(label)]
        ):
            raise KstackError(
                f"A top-{metric.top} submission puts spaces between labels, so the labels cannot "
                f"hold any: {some(spaced)}. Spell them in the target as the sample does."
            )
        return answers, False
    by_class = None if target.task == "regression" else class_columns(answers, list(target.labels))
    if by_class is None:
        classes = "" if target.task == "regression" else f" with the classes {some(target.labels)}"
        raise KstackError(
            f"{sample.name} asks for {some(answers, 10)}, and the stack predicts {target.name!r}"
            f"{classes}. Is it this competition's sample?"
        )
    return by_class, True


def _match_rows(
    sample: Sample, keys: Mapping[Hashable, pd.Series], dataset: Dataset
) -> tuple[dict[Hashable, Array], Rows, list[str]]:
    """The cells of the key columns, the test row for each line, and any notices."""
    n_lines, n_test = len(sample.table), dataset.n_test
    in_order = np.arange(n_test)
    if not keys:
        if n_lines != n_test:
            raise KstackError(
                f"{sample.name} has {count(n_lines, 'row')} and the test table has {n_test:,}, "
                "with no ids to match them by. Give the stack id=."
            )
        text = (
            f"The test table has no ids, so its rows are taken to be in the order of {sample.name}."
        )
        return {sample.id_column(): _cells_of(sample.ids())}, in_order, [text]
    rows = _join_sample(sample, keys, dataset) if n_lines else in_order[:0]
    if n_lines == n_test:
        return {name: _cells_of(pd.Index(sample.table[name])) for name in keys}, rows, []
    text = (
        f"{sample.name} has {count(n_lines, 'row')} and the test table has {n_test:,}, "
        "so the submission takes the sample's header and the test table's ids."
    )
    cells = {name: _cells_of(pd.Index(column)) for name, column in keys.items()}
    return cells, in_order, [text] if n_lines else []


def _join_sample(sample: Sample, keys: Mapping[Hashable, pd.Series], dataset: Dataset) -> Rows:
    """The test row for each line of the sample, by the id or else by all its keys together."""
    if dataset.test_ids is not None:
        test_ids = dataset.test_ids
        join = join_by_id(sample.ids(next(iter(keys))), test_ids)
    else:
        # The sample's cells get the types that the test table's have.
        converted = _side_by_side(dataset.X_test, dataset.test_keys)
        test = converted[
            list(match_columns([key.name for key in keys.values()], converted).values())
        ]
        lines = sample.table[list(keys)].set_axis(test.columns, axis=1)
        lines = align(lines, test, dataset.types, sample.name)
        sample_ids, test_ids = row_texts(lines), row_texts(test)
        if sample_ids.equals(test_ids):
            return np.arange(len(test_ids))
        join = join_by_id(check_ids(sample_ids, sample.name), check_ids(test_ids, "The test table"))
    if len(unknown := join.unknown):
        raise KstackError(
            f"{sample.name} has {count(len(unknown), 'id')} that the test table lacks "
            f"({some(unknown)}; the test ids are {some(as_text(test_ids[:3]))} and so on). Is it "
            "this competition's sample, and were ids with leading zeros read as text?"
        )
    return join.rows


def _cells_of(ids: pd.Index) -> Array:
    """Ids as integers where that changes none of them, as pandas would read them back."""
    if ids.inferred_type == "string" and ids.str.fullmatch("0|[1-9][0-9]{0,17}", na=False).all():
        return ids.to_numpy().astype(np.int64)
    return ids.to_numpy()


def _prediction_columns(member: Predictions, form: Form, decision: ArrayLike | None) -> list[Array]:
    """The cells for each of the form's prediction columns, in the test table's order."""
    dataset, test = member.dataset, member.test
    assert test is not None
    if not member.scorable or (
        form.by_class and member.kind in ("margin", "rank") and test.ndim == 1
    ):
        raise KstackError(
            f"{member.name!r} predicts {member.kind}s, and this submission needs probabilities. "
            f"{GET_PROBABILITIES}, add a level above it, or choose another with model=."
        )
    if not np.isfinite(test).all():
        raise KstackError(
            f"{count((~np.isfinite(test)).sum(), 'test prediction')} of {member.name!r} are "
            "infinite. Look for extreme features in the test rows, or choose another with model=."
        )
    if decision is not None and (dataset.metric.needs != "label" or form.by_class):
        raise KstackError(
            f"decision= turns predictions into labels, and this submission holds none: its metric "
            f"is {dataset.metric.name}."
        )
    if form.by_class:
        return [1 - test, test] if test.ndim == 1 else list(test.T)
    other_class = form.label is not None and form.label != dataset.targets[0].labels[1]
    if dataset.metric.needs == "label":
        by_target = dataset.by_target(member.labels_of(test, _decisions(member, decision)))
        if form.booleans:
            return [np.array(form.booleans)[1 - by_target[0] if other_class else by_target[0]]]
        return [
            target.labels[codes] for target, codes in zip(dataset.targets, by_target, strict=True)
        ]
    if dataset.metric.needs == "top":
        top = np.array(dataset.columns, dtype=object)[dataset.metric.convert(test)]
        return [np.array([" ".join(row) for row in top.tolist()], dtype=object)]
    if other_class:
        test = 2 * member.threshold - test if member.kind == "margin" else 1 - test
    return [dataset.metric.convert(values) for values in dataset.by_target(test)]


def _decisions(member: Predictions, given: ArrayLike | None) -> list[Decision]:
    """A decision for each target. A single threshold may stand for several."""
    targets = member.dataset.targets
    chosen = member.decision if given is None else given
    is_per_target = len(targets) > 1 and np.asarray(chosen).shape[:1] == (len(targets),)
    if is_per_target and isinstance(chosen, Iterable):
        return list(map(check_decision, chosen, targets))
    return [check_decision(chosen, target) for target in targets]


def _problems(submission: Sample, sample: Sample) -> Iterator[str]:
    # `read_table` accepts a saved index and other separators. A competition does not.
    header, wanted = _header_as_saved(submission), list(sample.table)
    if header not in (wanted, _header_as_saved(sample)):
        hint = " Save it with index=False." if str(header[0]).startswith("Unnamed: ") else ""
        yield f"Its header is {some(header, 12)}; the sample's is {some(wanted, 12)}.{hint}"
    keys = _key_columns(sample)
    if not set(keys) <= set(submission.table):
        return
    try:
        ids = check_ids(row_texts(submission.table[keys]), submission.name)
        sample_ids = check_ids(row_texts(sample.table[keys]), sample.name)
    except KstackError as error:
        yield str(error)
        return
    join = join_by_id(ids, sample_ids)
    if len(missing := join.missing):
        yield f"It lacks {count(len(missing), 'id')} ({some(missing)})."
    if len(extra := join.unknown):
        yield f"It has {count(len(extra), 'id')} that the sample does not ({some(extra)})."
    for name in sample.answers(keys):
        if name in submission.table:
            for what, rows in _bad_cells(submission.table[name], sample.table[name]).items():
                if rows.any():
                    yield f"{name!r} {what} in {count(rows.sum(), 'row')} (ids {some(ids[rows])})."


def _key_columns(sample: Sample) -> list[Hashable]:
    """The id, or else the first columns that name a row together."""
    names = list(sample.table)
    choices = [[sample.id_column()], *(names[:end] for end in range(2, len(names)))]
    return next((keys for keys in choices if not sample.table.duplicated(keys).any()), choices[0])


def _header_as_saved(file: Sample) -> list[Hashable]:
    if file.path is None or file.path.suffix.lower() in PARQUET:
        return list(file.table)
    return list(pd.read_csv(file.path, nrows=0))


def _bad_cells(cells: pd.Series, examples: pd.Series) -> dict[str, Array]:
    """For each way in which a cell can be wrong, a mask of the rows where it is."""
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


def _boolean_spelling(cells: pd.Series, labels: Sequence[object]) -> tuple[int | str, ...]:
    """How a column writes "no" and "yes", if it does that in place of holding ``labels``."""
    shown = set(as_text(cells.dropna().unique()))
    if shown and shown.isdisjoint(map(text_of, labels)):
        for pair in ((0, 1), ("False", "True"), ("FALSE", "TRUE"), ("false", "true")):
            if shown <= set(map(str, pair)):
                return pair
    return ()


def _is_id_name(name: Hashable) -> bool:
    """Whether a column is called id, row_id, PassengerId or the like."""
    return bool(re.fullmatch(ID_NAME, str(name), re.IGNORECASE))


def _counts_rows(ids: pd.Index) -> bool:
    """Whether ids count up from 0 or from 1."""
    return any(ids.equals(as_text(range(first, first + len(ids)))) for first in (0, 1))


def _shared_start(names: Sequence[str]) -> int:
    """The length of the names' common prefix."""
    return sum(
        1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    )
