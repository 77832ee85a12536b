"""Writing a submission in the sample's header, ids and order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kstack.exchange.sample import Sample, class_columns, indicators_in
from kstack.messages import KstackError, count, notice, some
from kstack.problem.columns import without
from kstack.problem.decisions import Decision, check_decision
from kstack.problem.files import PARQUET, find_column, match_columns, written_atomically
from kstack.problem.ids import as_text, check_ids, locate, row_texts, text_of
from kstack.problem.kinds import GET_PROBABILITIES
from kstack.problem.positive_class import label_named
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem
from kstack.problem.tables import align
from kstack.problem.types import Array, FilePath, Rows, Table


@dataclass(frozen=True, eq=False)
class Form:
    """The shape of a submission, which is settled before there is any prediction to put in it."""

    header: Sequence[Any]
    #: The cells of the id, and of any other column that the test table has.
    keys: Mapping[Any, Array]
    #: The test row for each line.
    rows: Rows
    #: The column for each target, or for each class.
    columns: Sequence[Any]
    by_class: bool
    #: The label of a binary target that the one column is named after.
    label: Any = None
    #: How that column writes "no" and "yes", where it does not hold the labels themselves.
    indicators: Sequence[Any] = ()
    notices: Sequence[str] = ()


def make_form(problem: Problem, sample: Sample | None) -> Form:
    """Match a sample with the problem, or make up a header where there is no sample."""
    if problem.X_test is None:
        raise KstackError("A submission needs test rows. Pass them as Stack(train, test, ...).")
    target, n_test = problem.targets[0], problem.X_test.shape[0]
    if sample is None:
        ids = pd.RangeIndex(n_test) if problem.test_ids is None else problem.test_ids
        by_class = target.task == "multiclass" and problem.metric.needs in ("probability", "order")
        names = (
            [text_of(c) for c in target.labels] if by_class else [t.name for t in problem.targets]
        )
        id_column = ids.name or "id"
        return Form(
            [id_column, *names], {id_column: _plain(ids)}, np.arange(n_test), names, by_class
        )
    keys = _test_keys(sample, problem)
    columns, by_class = _match_columns(
        sample, sample.answers(keys or [sample.id_column()]), problem
    )
    cells, rows, notices = _match_rows(sample, keys, problem)
    form = Form(list(sample.table), cells, rows, columns, by_class, notices=notices)
    if target.task != "binary" or len(columns) > 1:
        return form
    labels = target.labels.tolist()
    label = labels[1] if problem.has_pos_label else label_named(columns[0], labels)
    if label is None:
        return form
    return replace(form, label=label, indicators=indicators_in(sample.table[columns[0]], labels))


def write_submission(
    member: Predictions, path: FilePath, sample: Sample | None, decision: Any
) -> pd.DataFrame:
    """Write a member's test predictions, and return what was written."""
    form = make_form(member.problem, sample)
    cells = dict(form.keys)
    cells |= zip(
        form.columns,
        (column[form.rows] for column in _answers(member, form, decision)),
        strict=True,
    )
    frame = pd.DataFrame({name: cells[name] for name in form.header})
    for text in form.notices:
        notice(text)
    with written_atomically(path) as draft:
        if draft.suffix.lower() in PARQUET:
            frame.to_parquet(draft, index=False)
        else:
            frame.to_csv(draft, index=False, lineterminator="\n")
    return frame


def _answers(member: Predictions, form: Form, decision: Any) -> list[Array]:
    problem, test = member.problem, member.test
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
    if decision is not None and (problem.metric.needs != "label" or form.by_class):
        raise KstackError(
            f"decision= turns predictions into labels, and this submission holds none: its metric "
            f"is {problem.metric.name}."
        )
    if form.by_class:
        return [1 - test, test] if test.ndim == 1 else list(test.T)
    other_class = form.label is not None and form.label != problem.targets[0].labels[1]
    if problem.metric.needs == "label":
        codes = problem.by_target(member.labels_of(test, _decisions(member, decision)))
        if form.indicators:
            return [np.array(form.indicators)[1 - codes[0] if other_class else codes[0]]]
        return [target.labels[own] for target, own in zip(problem.targets, codes, strict=True)]
    if problem.metric.needs == "top":
        top = np.array(problem.columns, dtype=object)[problem.metric.convert(test)]
        return [np.array([" ".join(row) for row in top.tolist()], dtype=object)]
    if other_class:
        test = 2 * member.threshold - test if member.kind == "margin" else 1 - test
    return [problem.metric.convert(own) for own in problem.by_target(test)]


def _decisions(member: Predictions, given: Any) -> list[Decision]:
    """One for each target. A single threshold may stand for several."""
    targets = member.problem.targets
    chosen: Any = member.decision if given is None else given
    each = (
        chosen
        if len(targets) > 1 and np.shape(chosen)[:1] == (len(targets),)
        else [chosen] * len(targets)
    )
    return [check_decision(one, target) for one, target in zip(each, targets, strict=True)]


def _plain(ids: pd.Index) -> Array:
    """Ids as integers where that changes none of them, as pandas would read them back."""
    if ids.inferred_type == "string" and ids.str.fullmatch("0|[1-9][0-9]{0,17}", na=False).all():
        return ids.to_numpy().astype(np.int64)
    return ids.to_numpy()


def _match_columns(sample: Sample, answers: list[Any], problem: Problem) -> tuple[list[Any], bool]:
    targets, metric = problem.targets, problem.metric
    target = targets[0]
    if len(targets) > 1:
        found = [find_column(answers, one.name) for one in targets]
        if None in found or len(answers) != len(targets):
            raise KstackError(
                f"{sample.name} asks for {some(answers, 10)}, and the stack's targets are "
                f"{some([one.name for one in targets], 10)}. Name them alike."
            )
        return found, False
    if len(answers) == 1:
        if target.task == "multiclass" and metric.needs in ("probability", "order"):
            raise KstackError(
                f"{sample.name} has one column for {len(target.labels)} classes, but {metric.name} "
                "needs a probability for each. Use the competition's metric, such as 'accuracy' "
                "or 'map@3'."
            )
        if metric.needs == "top" and (spaced := [c for c in target.labels if " " in text_of(c)]):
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


def _test_keys(sample: Sample, problem: Problem) -> dict[Any, pd.Series]:
    """The test table's cells for each column of the sample that it has, the id first."""
    test = _joined(problem.test_keys, problem.X_test)
    answers = match_columns([target.name for target in problem.targets], sample.table).values()
    names = sample.answers(answers)
    if problem.test_ids is None:
        keys, found = {}, match_columns(names, test)
        if not any(sample.table[own].is_unique for own in found) and (
            pair := sample.matching_id(test.drop(columns=list(found.values())))
        ):
            found = {pair[0]: pair[1], **found}
    else:
        ids = pd.Series(problem.test_ids)
        own = find_column(names, ids.name)
        if own is None:
            pair = sample.matching_id(ids.to_frame("id"))
            own = sample.id_column() if pair is None else pair[0]
        keys, found = {own: ids}, match_columns([name for name in names if name != own], test)
    target = problem.targets[0]
    if target.task != "regression":
        # A class may have the name of a feature.
        rest = sample.answers(keys or [sample.id_column()])
        if len(rest) > 1 and class_columns(rest, list(target.labels)):
            found = {own: name for own, name in found.items() if own not in rest}
    keys |= {own: test[name] for own, name in found.items() if test[name].count()}
    return keys


def _joined(first: Table, second: Table) -> pd.DataFrame:
    """The columns of ``first``, and those that only ``second`` has. Only frames have any."""
    first, second = (t if isinstance(t, pd.DataFrame) else pd.DataFrame() for t in (first, second))
    rest: pd.DataFrame = without(second, list(first.columns))
    return pd.DataFrame(pd.concat([first, rest], axis=1))


def _match_rows(
    sample: Sample, keys: Mapping[Any, pd.Series], problem: Problem
) -> tuple[dict[Any, Array], Rows, list[str]]:
    """The cells of the key columns, the test row for each line, and any notices."""
    n_lines, n_test = len(sample.table), problem.n_test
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
        return {sample.id_column(): _plain(sample.ids())}, in_order, [text]
    rows = _join(sample, keys, problem) if n_lines else in_order[:0]
    if n_lines == n_test:
        return {own: _plain(pd.Index(sample.table[own])) for own in keys}, rows, []
    text = (
        f"{sample.name} has {count(n_lines, 'row')} and the test table has {n_test:,}, "
        "so the submission takes the sample's header and the test table's ids."
    )
    cells = {own: _plain(pd.Index(column)) for own, column in keys.items()}
    return cells, in_order, [text] if n_lines else []


def _join(sample: Sample, keys: Mapping[Any, pd.Series], problem: Problem) -> Rows:
    """The test row for each line of the sample, by the id or else by all its keys together."""
    if problem.test_ids is not None:
        wanted, own = sample.ids(next(iter(keys))), problem.test_ids
        rows = locate(wanted, own)
    else:
        # The sample's cells get the types that the test table's have.
        converted = _joined(problem.X_test, problem.test_keys)
        test = converted[
            list(match_columns([key.name for key in keys.values()], converted).values())
        ]
        lines = sample.table[list(keys)].set_axis(test.columns, axis=1)
        lines = align(lines, test, problem.types, sample.name)
        wanted, own = (row_texts(table) for table in (lines, test))
        if wanted.equals(own):
            return np.arange(len(own))
        rows = locate(check_ids(wanted, sample.name), check_ids(own, "The test table"))
    if len(unknown := wanted[rows < 0]):
        raise KstackError(
            f"{sample.name} has {count(len(unknown), 'id')} that the test table lacks "
            f"({some(unknown)}; the test ids are {some(as_text(own[:3]))} and so on). Is it this "
            "competition's sample, and were ids with leading zeros read as text?"
        )
    return rows
