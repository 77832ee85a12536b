"""Writing a submission in the sample's header, ids and order."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kstack.exchange.sample import Sample, class_columns
from kstack.messages import KstackError, count, notice, some
from kstack.problem.columns import column_named
from kstack.problem.decisions import Decision, check_decision
from kstack.problem.files import PARQUET, find_column, written_atomically
from kstack.problem.ids import as_text, check_ids, locate, text_of
from kstack.problem.kinds import GET_PROBABILITIES
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem
from kstack.problem.types import Array, FilePath, Rows


@dataclass(frozen=True, eq=False)
class Form:
    """The shape of a submission, which is settled before there is any prediction to put in it."""

    header: Sequence[Any]
    id_column: Any
    ids: pd.Index
    #: The test row for each line.
    rows: Rows
    #: The column for each target, or for each class.
    columns: Sequence[Any]
    by_class: bool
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
        return Form([id_column, *names], id_column, ids, np.arange(n_test), names, by_class)
    id_name = None if problem.test_ids is None else problem.test_ids.name
    columns, by_class = _match_columns(sample, sample.answers(id_name), problem)
    ids, rows, notices = _match_rows(sample, id_name, problem, n_test)
    return Form(
        list(sample.table), sample.id_column(id_name), ids, rows, columns, by_class, notices
    )


def refuse_overwriting(path: FilePath, inputs: Iterable[Any]) -> None:
    """Keep a submission off the files that the stack was read from."""
    files = {
        Path(one).expanduser().resolve() for one in inputs if isinstance(one, str | os.PathLike)
    }
    if Path(path).expanduser().resolve() in files:
        raise KstackError(f"{path} is the sample or a table of this stack. Write to another path.")


def write_submission(
    member: Predictions, path: FilePath, sample: Sample | None, decision: Any
) -> pd.DataFrame:
    """Write a member's test predictions, and return what was written."""
    form = make_form(member.problem, sample)
    cells = {form.id_column: _plain(form.ids)}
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
    if problem.metric.needs == "label":
        codes = problem.by_target(member.labels_of(test, _decisions(member, decision)))
        return [target.labels[own] for target, own in zip(problem.targets, codes, strict=True)]
    if problem.metric.needs == "top":
        top = np.array(problem.columns, dtype=object)[problem.metric.convert(test)]
        return [np.array([" ".join(row) for row in top.tolist()], dtype=object)]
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
    if ids.dtype.kind not in "iu" and ids.str.fullmatch(r"0|[1-9][0-9]{0,17}").all():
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


def _match_rows(
    sample: Sample, id_name: Any, problem: Problem, n_test: int
) -> tuple[pd.Index, Rows, list[str]]:
    wanted, own = sample.ids(id_name), problem.test_ids
    if own is None and (column := column_named(problem.X_test, wanted.name)) is not None:
        own = check_ids(column, "The test table")
    if own is None:
        if len(wanted) != n_test:
            raise KstackError(
                f"{sample.name} has {count(len(wanted), 'row')} and the test table has {n_test:,}, "
                "with no ids to match them by. Give the stack id=."
            )
        text = (
            f"The test table has no ids, so its rows are taken to be in the order of {sample.name}."
        )
        return wanted, np.arange(n_test), [text]
    rows = locate(wanted, own)
    if len(unknown := wanted[rows < 0]):
        raise KstackError(
            f"{sample.name} has {count(len(unknown), 'id')} that the test table lacks "
            f"({some(unknown)}; the test ids are {some(as_text(own[:3]))} and so on). Is it this "
            "competition's sample, and were ids with leading zeros read as text?"
        )
    if len(wanted) == n_test:
        return wanted, rows, []
    text = (
        f"{sample.name} has {count(len(wanted), 'row')} and the test table has {n_test:,}, "
        "so the submission takes the sample's header and the test table's ids."
    )
    return own, np.arange(n_test), [text]
